"""Builds the typed settings of a run from gin files. No other package knows gin."""

from tfreq.config.reading import (
    SHIPPED_CONFIG_DIRECTORY,
    parse_config,
    parse_stored_values,
    read_config,
)
from tfreq.config.resume import ResolvedConfig, check_same_config, resolve_run_config
from tfreq.config.settings import Config, Run

__all__ = [
    "SHIPPED_CONFIG_DIRECTORY",
    "Config",
    "ResolvedConfig",
    "Run",
    "check_same_config",
    "parse_config",
    "parse_stored_values",
    "read_config",
    "resolve_run_config",
]
