"""The function of the step Trainer, which trains and tests the candidate."""

import posixpath

from tfx.components.trainer.fn_args_utils import FnArgs
from tfx.utils import io_utils

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config import Config, parse_config
from tfreq.errors import TooFewRowsError
from tfreq.utils import storage
from tfreq.utils.console import Console
from tfreq.workflows.data_source import DataSource, open_data_source
from tfreq.workflows.prepare import write_prepared
from tfreq.workflows.run_context import create_run_context
from tfreq.workflows.training_run import run_training
from tfx_pipeline.log_snapshot import LogSnapshot
from tfx_pipeline.model_registry import ORIGIN_FILE, find_latest_blessed, get_run_directory
from tfx_pipeline.training_plan import TrainingPlan, plan_from_scratch, plan_training


def train_candidate(arguments: FnArgs) -> None:
    """Trains and tests a new model as the TFX Trainer's `run_fn`, and writes its model artifact.

    It warm-starts from the last blessed model if possible. It trains from scratch otherwise, and
    also if the warm start has too few new rows to be tested.
    """
    snapshot = LogSnapshot(posixpath.dirname(posixpath.dirname(arguments.train_files[0])))
    config = parse_config(arguments.custom_config["config"], may_import=True)
    root = arguments.custom_config["root"]
    recipe = arguments.custom_config["recipe"]
    model_uri = posixpath.dirname(arguments.serving_model_dir)
    directory = get_run_directory(model_uri)
    # Not in the model's artifact, which Kubeflow copies to the disk of each later step.
    prepared_path = storage.join(arguments.model_run_dir, "prepared")
    blessed_uri = find_latest_blessed(root, recipe)
    plan = plan_training(root, blessed_uri, config, snapshot) if blessed_uri else TrainingPlan()
    try:
        _train_and_test(config, plan, snapshot, prepared_path, directory)
    except TooFewRowsError as error:
        if not (blessed_uri and plan.is_warm_start):
            raise
        Console().log_info(f"Training from scratch, because a warm start cannot be tested. {error}")
        storage.remove(prepared_path)
        plan = plan_from_scratch(get_run_directory(blessed_uri).load_model().rows.end_time)
        _train_and_test(config, plan, snapshot, prepared_path, directory)
    origin = {
        "recipe": recipe,
        "blessed": blessed_uri,
        "later_rows": snapshot.count_rows_after(directory.load_model().rows.end_time),
    }
    storage.write_json(storage.join(model_uri, ORIGIN_FILE), origin)
    copy_export(directory.saved_model_directory, arguments.serving_model_dir)


def _train_and_test(
    config: Config,
    plan: TrainingPlan,
    snapshot: LogSnapshot,
    prepared_path: str,
    directory: RunDirectory,
) -> None:
    """Trains and tests a model in the run `directory`, and never trains on the held-out rows.

    `plan` says whether it is a warm start, and after which time the log is split. `snapshot` is the
    pipeline's stored copy of the log. A log that is read by partition (streamed) is instead first
    written as shards to `prepared_path`.
    """
    config = config.override_settings(plan.settings)
    if streaming := snapshot.read_streaming_options():
        write_prepared(
            config.override_settings({"Run.refit": True}),
            None,
            prepared_path,
            streaming.spark,
            streaming.partitions,
            Console(),
            plan.split_after,
        )
        snapshot.check_unchanged(config.source)
        config = config.override_settings({"Source.path": prepared_path})
    config = config.override_settings({"Run.refit": False})
    context = create_run_context(config, directory.path, split_after=plan.split_after)
    run_training(context, open_run_data(config, snapshot), require_training=True)


def open_run_data(config: Config, snapshot: LogSnapshot) -> DataSource:
    """Returns the `DataSource` of the run with `config`, normally the log copy in `snapshot`.

    If the log was read by partition (streamed), that copy has only a sample of the users, so the
    training shards that `config` names are opened instead.
    """
    is_streamed = snapshot.read_streaming_options() is not None
    return open_data_source(config, None if is_streamed else snapshot.read_log())


def copy_export(export_base: str, destination: str) -> None:
    """Copies the only SavedModel version in `export_base` to the directory `destination`."""
    (version,) = storage.list_names(export_base)
    io_utils.copy_dir(storage.join(export_base, version), destination)
