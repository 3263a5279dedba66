"""What prepared data fixes for all runs on it: some settings, and the parent of a warm start."""

from collections.abc import Mapping
from typing import Any

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import Config, parse_stored_values
from tfreq.config.gin_syntax import format_gin_text
from tfreq.config.objective import HORIZON_KEY, get_horizon
from tfreq.config.settings import SPLITTER_CLASSES
from tfreq.data.preprocessing.manifest import compute_parent_fingerprint
from tfreq.data.preprocessing.prepared_data import PreparedData
from tfreq.data.readers.loading import is_prepared
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError

# The prefixes of the settings that prepared data fixes for all runs on it, and the exceptions.
FIXED_SETTING_PREFIXES = (
    "Source.",
    "Data.",
    "Run.init_from",
    *(f"{splitter.__name__}." for splitter in SPLITTER_CLASSES),
)
FREE_SETTINGS = "Source.path", "Data.max_eval_samples"


def has_fixed_settings(config: Config) -> bool:
    """Returns whether `config` reads shards written by `tfreq.prepare`, and not a raw log.

    The settings for reading and splitting the log (`Source`, `Data`) can then no longer change.
    """
    return is_prepared(config.source.path)


def can_start_from(config: Config, parent: TrainedModel) -> bool:
    """Returns whether a warm start on the data of `config` can begin with the model `parent`.

    A raw log accepts any model. Shards of `tfreq.prepare` accept only the one they were written
    for.
    """
    prepared = open_prepared_data(config)
    return prepared is None or is_prepared_for(prepared, parent)


def format_fixed_settings(config: Config) -> str:
    """Formats, as gin text, the settings of `config` that `tfreq.prepare` stores with its shards.

    They are those of reading, preprocessing and splitting, which no run on that data can change,
    and any horizon, which is only the default of those runs.
    """
    values = _select_fixed_settings(config.get_values())
    if horizon := get_horizon(config):
        values[HORIZON_KEY] = horizon
    return format_gin_text(values)


def apply_prepared_settings(config: Config) -> Config:
    """Returns `config` with the reading and splitting settings stored with its prepared data.

    Prepared data is a directory of shards written by `tfreq.prepare`. A config that reads a plain
    log is returned unchanged. A stored horizon applies unless `config` sets its own.

    Raises:
        TfreqError: If `config` sets one of these settings to another value, has a model of the
            other task (next-item or click), or sets `Run.negatives_from`.
    """
    prepared = open_prepared_data(config)
    if prepared is None:
        return config
    path = str(config.source.path)
    current = config.get_values()
    if prepared.manifest.requirements.clicks_only != config.task.clicks_only:
        raise build_settings_error(path, "a model of the other task")
    stored_values = parse_stored_values(prepared.manifest.settings)
    stored = _select_fixed_settings(stored_values)
    # A setting that was added after the data was prepared counts as having had its default.
    expected = {f"Source.{name}": value for name, value in vars(Source()).items()} | stored
    for key, value in _select_fixed_settings(current).items():
        is_different = format_gin_text({key: value}) != format_gin_text({key: expected.get(key)})
        if is_different and key in config.explicit_values:
            raise build_settings_error(path, f"{key} = {expected.get(key)!r}, and not {value!r}")
    changes = {key: value for key, value in stored.items() if value is not None or key in current}
    if HORIZON_KEY in stored_values and HORIZON_KEY not in config.explicit_values:
        changes[HORIZON_KEY] = stored_values[HORIZON_KEY]
    config = config.override_settings(changes)
    if config.run.negatives_from:
        raise TfreqError("Negatives from a retriever need the log itself, and not prepared data.")
    return config


def open_prepared_data(config: Config) -> PreparedData | None:
    """Opens the shards of `tfreq.prepare` that `config` names, or returns None for a raw log."""
    path = config.source.path
    return PreparedData(str(path)) if is_prepared(path) else None


def is_prepared_for(prepared: PreparedData, parent: TrainedModel) -> bool:
    """Returns whether the shards `prepared` were written for a warm start from model `parent`."""
    fingerprint = compute_parent_fingerprint(parent.schema, parent.rows)
    return fingerprint == prepared.manifest.parent_fingerprint


def _select_fixed_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings in `values` that cannot change once `tfreq.prepare` has written shards.

    They are those of reading, preprocessing and splitting the log. Their keys begin with one of
    `FIXED_SETTING_PREFIXES`, and are not in `FREE_SETTINGS`.
    """
    return {
        key: value
        for key, value in values.items()
        if key.startswith(FIXED_SETTING_PREFIXES) and key not in FREE_SETTINGS
    }


def build_settings_error(path: str, difference: str) -> TfreqError:
    """Returns the `TfreqError` for a config that conflicts with the prepared shards at `path`.

    `difference` is the text that names the setting with which `tfreq.prepare` wrote them.
    """
    return TfreqError(
        f"{path} was prepared with {difference}. Train with the settings that it was prepared "
        "with, or prepare the log again."
    )
