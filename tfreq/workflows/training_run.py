"""A whole run, as a sequence of steps: train, fit the second stage, test, refit, and save.

A log, its samples and a model's tables can each fill much of the RAM. Where one step's result is
passed directly to the next, that frees whatever the next step does not return.
"""

import contextlib
import dataclasses
import functools
from typing import Any

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.readers.loading import is_demo, load_log
from tfreq.errors import TooFewRowsError
from tfreq.training.second_stage import refit_second_stage
from tfreq.utils import storage
from tfreq.workflows import warm_start
from tfreq.workflows.data_source import DataSource, open_data_source
from tfreq.workflows.fitted_model import (
    FittedModel,
    build_trained_model,
    fit_model_stages,
    predict_held_out,
)
from tfreq.workflows.refit import finish_refit, prepare_refit
from tfreq.workflows.run_context import RunContext, initialize_run_directory, lock_run_directory
from tfreq.workflows.run_metrics import report_test_scores, summarize_validation
from tfreq.workflows.run_steps import (
    create_network,
    create_run_evaluation,
    create_training_task,
    get_training_settings,
    train_network,
)
from tfreq.workflows.run_storage import RunResult, copy_report, save_run, save_tested_model
from tfreq.workflows.update_gate import has_enough_validation_samples


@dataclasses.dataclass
class _RunData:
    """Holds the data source of a run, so that it can be freed before the run ends.

    Attributes:
        frame: As `run_training` takes it.
    """

    context: RunContext
    frame: Any

    @functools.cached_property
    def source(self) -> DataSource:
        """The run's `DataSource`, an in-memory log or prepared shards, opened on first use."""
        with self.context.console.track_progress("Reading", None):
            return open_data_source(self.context.config, self.frame)

    def release_source(self) -> None:
        """Drops the cached `DataSource`, which may hold the whole log, to free memory.

        A log takes as much memory as the samples that were built from it.
        """
        del self.source


def run_training(
    context: RunContext, frame: Any = None, require_training: bool = False
) -> dict[str, Any]:
    """Trains, tests, refits, stores and exports a model, and returns the run's metrics.

    The refit, if `Run.refit` is set, continues training after the test, on the held-out (validation
    and test) rows or on all log rows.

    Args:
        context: The run's config, directory and devices.
        frame: A table, a log or a `DataSource` that takes the place of the config's source.
        require_training: Whether a warm start with too few new log rows raises `TooFewRowsError`.
            Otherwise it stores its initial model, with item statistics such as popularity updated.
    """
    parent = context.parent
    if frame is None and is_demo(context.config.source):
        context.console.log_info("This is a synthetic log. Its scores say nothing about real data")
    data = _RunData(context, frame)
    id_metrics = data.source.check_ids(parent, context.console) if parent else {}
    # The lock creates the directory, so it is taken only after the data has been accepted.
    with contextlib.ExitStack() as locks:
        try:
            result = _train_test_and_refit(context, data, locks)
        except TooFewRowsError as error:
            if not parent or require_training:
                raise
            locks.enter_context(lock_run_directory(context))
            result = warm_start.skip_update(context, parent, data.source, reason=str(error))
        return save_run(context, result._replace(metrics=result.metrics | id_metrics))


def run_refit(context: RunContext, data_source: DataSource, tested_run: RunDirectory) -> None:
    """Refits the model of the finished `tested_run`, and saves it as the run of `context`.

    The refit continues training on the held-out (validation and test) rows or on all log rows. A
    warm start that has kept its initial weights trains no further. `tested_run` must have the same
    settings and log, and its metrics and report are copied.
    """
    with lock_run_directory(context):
        initialize_run_directory(context)
        job = prepare_refit(context, data_source, _import_tested_run(context, tested_run))
        result = finish_refit(context, job)
        copy_report(context, tested_run)
        save_run(context, result)


def run_validation(context: RunContext, data_source: DataSource) -> None:
    """Trains a network, and stores only its validation metrics. It never scores a test sample."""
    task = create_training_task(context, data_source)
    network = create_network(context, task, context.parent)
    with lock_run_directory(context):
        training = train_network(context, task, network, get_training_settings(context))
        summary = summarize_validation(create_run_evaluation(context, task), training.state)
        storage.write_json(context.directory.validation_path, summary)
        storage.remove(context.directory.checkpoint_directory)


def _train_test_and_refit(
    context: RunContext, data: _RunData, locks: contextlib.ExitStack
) -> RunResult:
    """Trains and tests a model, refits it if `Run.refit` is set, and returns it with its metrics.

    The refit continues training on the held-out (validation and test) rows or on all log rows,
    unless a warm start has kept its initial weights. The run directory's lock is entered on the
    exit stack `locks`, so that the caller keeps holding it.
    """
    if not context.config.run.refit:
        return _train_and_test(context, data, locks)
    job = prepare_refit(context, data.source, _train_and_test(context, data, locks))
    return finish_refit(context, job)


def _train_and_test(context: RunContext, data: _RunData, locks: contextlib.ExitStack) -> RunResult:
    """Trains the network and its reranker or calibration, and returns them with the test metrics.

    A warm start returns its initial model instead, unless the new one is significantly better. If a
    refit (further training with the held-out rows) follows, the tested model is stored, and the
    returned one has its reranker, if that was fitted on the validation samples, retrained with the
    test samples too. The run directory's lock is entered on the exit stack `locks`.
    """
    parent = context.parent
    with context.console.track_progress("Building samples", None):
        task = create_training_task(context, data.source)
    data_decisions = data.source.decisions
    data.source.check_refit(context.config)  # not earlier, because a skipped update has no refit
    if not context.config.run.refit:
        data.release_source()
    context.console.log_info(*task.describe())
    network = create_network(context, task, parent)
    locks.enter_context(lock_run_directory(context))
    training = train_network(context, task, network, get_training_settings(context))
    fitted = fit_model_stages(
        context,
        task,
        network,
        previous_state=parent.reranker_state if parent else None,
        use_validation=not parent or has_enough_validation_samples(task, parent),
    )
    tested = _rebuild_test_samples(context, fitted, data.frame)
    predictions = predict_held_out(context, tested)
    decision = None
    if parent and tested is fitted:
        fitted, predictions, decision = warm_start.compare_with_parent(
            context, parent, fitted, predictions
        )
        tested = fitted
    metrics = report_test_scores(context, tested, predictions, training.state)
    if decision:
        context.console.log_info(*decision.describe())
        metrics["update"] = decision.to_dict()
    model = build_trained_model(context, fitted, data_decisions)
    if context.config.run.refit:
        save_tested_model(context, model)
        reranker_state = refit_second_stage(
            fitted.task,
            fitted.network,
            fitted.second_stage,
            predictions.outputs,
            context.config.training.seed,
        )
        model = dataclasses.replace(model, reranker_state=reranker_state)
    return RunResult(model, metrics, training.resumed_seconds)


def _rebuild_test_samples(context: RunContext, fitted: FittedModel, frame: Any) -> FittedModel:
    """Returns `fitted`, with its test split rebuilt by this release's rules where they differ.

    That only applies to a resumed run that an older release began, whose log is then read again.
    For any other run, `fitted` itself is returned.
    """
    config = context.resolved_config.test_config
    if config is None:
        return fitted
    task = fitted.task
    log = load_log(config.source, frame)
    dataset = config.data.prepare_test(
        log, task.clicks_only, task.schema, task.dataset.trained_rows, check_rows=False
    )
    return dataclasses.replace(fitted, task=config.task(dataset, config.task_settings))


def _import_tested_run(context: RunContext, tested_run: RunDirectory) -> RunResult:
    """Loads the model and the metrics of the finished `tested_run`, to continue its training.

    The model is also stored in the run directory of `context`, as the one that gave the test
    metrics, because the refit that follows trains on the test rows.
    """
    model = tested_run.load_model()
    save_tested_model(context, model)
    metrics = storage.read_json(tested_run.metrics_path)
    return RunResult(model, metrics, resumed_seconds=metrics["train_seconds"])
