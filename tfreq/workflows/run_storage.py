"""The last step of a run: storing the model, its export and its metrics."""

import time
from typing import Any, NamedTuple

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.serving import saved_model
from tfreq.serving.index_tuning import build_tuned_index
from tfreq.serving.serving_module import ServingModule
from tfreq.training import cluster
from tfreq.utils import storage
from tfreq.workflows.run_context import RunContext


class RunResult(NamedTuple):
    """What a run stores.

    Attributes:
        model: The model to export.
        metrics: The content of `metrics.json`, without the run's duration.
        resumed_seconds: The time that earlier processes spent on the run.
    """

    model: TrainedModel
    metrics: dict[str, Any]
    resumed_seconds: float


def save_run(context: RunContext, result: RunResult) -> dict[str, Any]:
    """Stores the model of `result`, exports it as a SavedModel, and returns the run's metrics.

    Without `Run.export`, no SavedModel is written. Only the chief worker writes. `metrics.json` is
    written last, because it marks the run as finished, and the checkpoints are then deleted.
    """
    cluster.wait_for_all_workers(context.strategy)
    metrics = dict(result.metrics)
    if not context.is_chief:
        return metrics
    directory = context.directory
    directory.save_model(result.model)
    export_directory = directory.saved_model_directory
    if storage.exists(export_directory):  # from a process that was killed after the export
        storage.remove(export_directory)
    if context.config.run.export:
        index = build_tuned_index(result.model, context.config.run.recall, context.console)
        if index:
            metrics["figures_of"] += ", with exact search"
        version = 1
        if parent_path := context.config.run.init_from:
            version = saved_model.get_next_version(RunDirectory(parent_path).saved_model_directory)
        saved_model.export(ServingModule(result.model, index=index), export_directory, version)
    metrics["train_seconds"] = result.resumed_seconds + time.perf_counter() - context.start_time
    storage.write_json(directory.metrics_path, metrics)
    storage.remove(directory.checkpoint_directory)
    context.console.log_info(f"Saved in {directory.path}, after {metrics['train_seconds']:.0f} s")
    return metrics


def save_tested_model(context: RunContext, model: TrainedModel) -> None:
    """Stores `model`, which gave the test metrics, separately from the run's final model.

    The final one is refit: it goes on to train on the test rows. Only the chief worker writes.
    """
    if context.is_chief:
        context.directory.before_refit.save_model(model)


def copy_report(context: RunContext, source: RunDirectory) -> None:
    """Copies the report of the run in `source`, if it has one, into this run's directory."""
    if context.is_chief and storage.exists(source.report_path):
        storage.write_bytes(context.directory.report_path, storage.read_bytes(source.report_path))
