"""Reads what earlier releases stored. No other package knows the old formats.

The released run formats are 1 (commit 44d6dd3) and 5 (commit 053a9a6). `run_formats` describes
how their runs behave, `settings` converts their configs, and `stored_values` converts the
contents of their files to today's structures.
"""

from tfreq.artifacts.migrations.run_formats import (
    CURRENT_FORMAT,
    FORMAT_VERSION,
    RunFormat,
    check_format_version,
    explain_incomparable_runs,
    get_run_format,
)
from tfreq.artifacts.migrations.settings import get_retained_model_settings, migrate_config_values
from tfreq.artifacts.migrations.stored_values import (
    align_time_units,
    get_stored_feature_names,
    migrate_checkpoint_array,
    migrate_manifest,
    migrate_reranker_arrays,
    migrate_schema,
)

__all__ = [
    "CURRENT_FORMAT",
    "FORMAT_VERSION",
    "RunFormat",
    "align_time_units",
    "check_format_version",
    "explain_incomparable_runs",
    "get_retained_model_settings",
    "get_run_format",
    "get_stored_feature_names",
    "migrate_checkpoint_array",
    "migrate_config_values",
    "migrate_manifest",
    "migrate_reranker_arrays",
    "migrate_schema",
]
