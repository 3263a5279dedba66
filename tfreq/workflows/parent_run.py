"""The parent run of a warm start, and the settings that the warm start inherits from it."""

import dataclasses
from typing import Any

from tfreq.artifacts import migrations
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import Config, parse_config
from tfreq.config.objective import HORIZON_KEY, describe_objective_change, get_horizon
from tfreq.data.readers.detection.column_names import find_role_column
from tfreq.data.readers.rules.condition_syntax import list_condition_columns
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError
from tfreq.utils import storage
from tfreq.workflows.prepared_settings import can_start_from, has_fixed_settings
from tfreq.workflows.stored_rows import restore_row_keys

# These select a log and its period, and so say nothing about a newer log. The features and the
# decisions are taken from the parent's model, which has them as they were detected.
NOT_INHERITED = (
    "path",
    "dataset",
    "since",
    "until",
    "stated",
    "keeps_label",
    "features",
    "earlier_decisions",
)


def load_parent(config: Config) -> TrainedModel:
    """Loads the model that a warm start continues, from the run directory `Run.init_from`.

    That is normally the run's final model. Shards that an older `tfreq.prepare` wrote (format 1)
    may match only the run's tested model, from before it trained on the held-out rows. That model
    is then returned instead.
    """
    run = RunDirectory(config.run.init_from)
    parent = run.load_model()
    if not can_start_from(config, parent):
        before_refit = run.load_before_refit()
        if before_refit and can_start_from(config, before_refit):
            return before_refit
    return dataclasses.replace(parent, rows=restore_row_keys(parent.rows, run))


def get_inherited_settings(
    config: Config, parent: TrainedModel, output_directory: RunDirectory | None = None
) -> dict[str, Any]:
    """Returns the settings, by `Name.setting`, that a warm start takes from the model `parent`.

    They are the shape of the network, how it uses impression and click counts, and the horizon and
    `Source` settings (how the log is read) that `config` does not set itself. Shards of
    `tfreq.prepare` keep their own `Source` settings, and an unfinished run in `output_directory`
    keeps those that it began with. A row filter (`Source.where`) that mentions the time column is
    not inherited, because it might exclude all new log rows.

    Raises:
        TfreqError: If `config` has another target, value or horizon than `parent`.
    """
    inherited = migrations.get_retained_model_settings(parent.model, config.get_values())
    inherited |= parent.get_inherited_task_settings(config.task)
    if parent.task is not config.task:
        raise TfreqError(
            f"{config.run.init_from} holds a {parent.task.name} model, so a {config.task.name} "
            "model cannot start from it."
        )
    parent_config = _read_stored_config(RunDirectory(config.run.init_from), config)
    if (horizon := get_horizon(parent_config)) and HORIZON_KEY not in config.explicit_values:
        inherited[HORIZON_KEY] = horizon
    if not has_fixed_settings(config):  # prepared data has its own `Source` settings
        source = parent_config.source
        if output_directory and storage.exists(output_directory.config_path):
            source = _read_stored_config(output_directory, config).source
        elif _filters_on_time_column(source, parent):
            source = dataclasses.replace(source, where=None)
        inherited |= _get_inherited_source_settings(config, source)
    if change := describe_objective_change(parent_config, config.override_settings(inherited)):
        raise TfreqError(
            f"The run in {config.run.init_from} was trained with {change}. A warm start may keep "
            "that model, so it must predict the same. Keep the setting, or train without "
            "--init-from."
        )
    return inherited


def _read_stored_config(run: RunDirectory, config: Config) -> Config:
    """Reads the config of `run` with the model of `config`, so that no other one is imported."""
    return parse_config(run.read_config(), values={"Run.model": config.run.model})


def apply_detected_settings(config: Config, parent: TrainedModel) -> Config:
    """Returns `config`, set to read a log as the log of the model `parent` was read.

    It gets the feature definitions and the detected options, such as column roles, unless it has
    its own. They are not part of the config's text: each run passes them on through its stored
    model.
    """
    source = config.source
    if source.features is None:
        source = dataclasses.replace(source, features=parent.schema.features)
    if source.earlier_decisions is None:
        source = dataclasses.replace(source, earlier_decisions=parent.decisions)
    return dataclasses.replace(config, source=source)


def _get_inherited_source_settings(config: Config, parent_source: Source) -> dict[str, Any]:
    """Returns the `Source.<name>` settings that a warm start takes from its parent's config.

    They are those of `parent_source` that differ from `config`, unless `config` sets them
    explicitly or they are in `NOT_INHERITED`, as the log's path and time range are. The two column
    mappings are merged, and `config` wins.
    """
    settings = {}
    for field in dataclasses.fields(Source):
        key = f"Source.{field.name}"
        value = getattr(parent_source, field.name)
        config_value = getattr(config.source, field.name)
        if field.name == "columns" and value:
            value = {**value, **(config_value or {})}
        elif key in config.explicit_values or field.name in NOT_INHERITED:
            continue
        if value != config_value:
            settings[key] = value
    return settings


def _filters_on_time_column(source: Source, parent: TrainedModel) -> bool:
    """Returns whether the row filter `source.where` mentions the log's time column.

    Such a filter might exclude all new rows of a warm start. `parent` has the detected columns.
    """
    columns = {**parent.decisions.get("columns", {}), **(source.columns or {})}
    return bool(find_role_column(list_condition_columns(source.where or ""), "time", columns))
