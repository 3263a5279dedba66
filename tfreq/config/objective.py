"""The settings that define what a model predicts: its target, its value and its horizon."""

import re

from tfreq.config.settings import Config
from tfreq.data.readers.rules.condition_syntax import STRING_PATTERN

HORIZON_KEY = "NextItem.horizon"


def get_horizon(config: Config) -> str | None:
    """Returns the setting `NextItem.horizon`, which is None for a click model."""
    return config.get_values().get(HORIZON_KEY)


def describe_objective_change(earlier: Config, config: Config) -> str | None:
    """Describes the first of target, value and horizon in which `config` differs from `earlier`.

    The result is text such as "--value 'price', and not 'margin'", with the setting of `earlier`
    first, or None if both predict the same. Spacing and the unit of a duration do not count.
    """
    if _list_tokens(earlier.source.target) != _list_tokens(config.source.target):
        return _format_change("--target", earlier.source.target, config.source.target)
    if _list_tokens(earlier.source.value) != _list_tokens(config.source.value):
        return _format_change("--value", earlier.source.value, config.source.value)
    if _get_horizon_seconds(earlier) != _get_horizon_seconds(config):
        return _format_change("--horizon", get_horizon(earlier), get_horizon(config))
    return None


def _list_tokens(text: str | None) -> list[str]:
    """Splits a condition or a column name into string literals and other non-space characters."""
    return re.findall(rf"{STRING_PATTERN}|\S", text or "")


def _get_horizon_seconds(config: Config) -> float | None:
    """Returns the horizon of `config` in seconds, or None if it has none."""
    return config.task_settings.horizon_seconds if get_horizon(config) else None


def _format_change(flag: str, earlier_setting: str | None, setting: str | None) -> str:
    """Returns the phrase for a `flag` that was `earlier_setting`, and is now `setting`."""
    if not earlier_setting:
        return f"no {flag}, and not {setting!r}"
    return f"{flag} {earlier_setting!r}, and not {setting or None!r}"
