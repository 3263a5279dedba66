"""The refit: a tested model goes on to train on the held-out rows, before it is exported."""

import dataclasses
import gc
from typing import Any

from tfreq.data.log import Split
from tfreq.models import SequenceModel
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tasks.task import Task
from tfreq.training.settings import Training
from tfreq.workflows.data_source import DataSource
from tfreq.workflows.fitted_model import build_trained_model, fit_model_stages
from tfreq.workflows.run_context import RunContext
from tfreq.workflows.run_steps import add_retrieved_negatives, create_network, train_network
from tfreq.workflows.run_storage import RunResult
from tfreq.workflows.warm_start import is_update_rejected, refresh_parent

# A refit on all rows trains on about this fraction of the samples that the tested model has seen.
REFIT_BUDGET_FRACTION = 0.2


@dataclasses.dataclass(frozen=True)
class RefitJob:
    """All that a refit needs. It does not refer to the tested model, whose tables may be large.

    Attributes:
        task: The task on the refit's rows.
        network: A copy of the tested network, with tables for the items of all rows.
        settings: The training settings, with the refit's epoch count.
        reranker_state: The reranker's weights, without statistics.
        metrics: The metrics of the tested model.
        resumed_seconds: The time that earlier processes spent on the run.
        data_decisions: How the log was read.
    """

    task: Task
    network: SequenceModel
    settings: Training
    reranker_state: RerankerState | None
    metrics: dict[str, Any]
    resumed_seconds: float
    data_decisions: dict[str, Any]


def prepare_refit(
    context: RunContext, data_source: DataSource, tested: RunResult
) -> RefitJob | RunResult:
    """Builds the job that continues training the model `tested` after its test (the refit).

    The `RefitJob` has the task, network and training settings. It trains either on all log rows, or
    for one epoch on only the held-out (validation and test) rows, as `data_source` decides. A warm
    start that has kept its initial weights trains no further. For it, the final `RunResult` is
    returned instead: that model, with its item statistics, such as popularity, recomputed if the
    log is new and large enough.
    """
    metrics = _label_metrics_as_before_refit(tested.metrics)
    if is_update_rejected(metrics):
        model = refresh_parent(context, tested.model, data_source)
        return RunResult(model, metrics, tested.resumed_seconds)
    reranker_state = tested.model.reranker_state
    if reranker_state:  # its tables are freed before the refit's dataset is built
        reranker_state = reranker_state.drop_tables()
        model = dataclasses.replace(tested.model, reranker_state=reranker_state)
        tested = tested._replace(model=model)
    config = context.config
    dataset = data_source.build_refit_dataset(config, tested.model)
    task = config.task(dataset, config.task_settings, tested.model.exclude_seen)
    task = add_retrieved_negatives(context, task, data_source)
    if data_source.is_refit_on_all_rows(config):
        rows = "all rows"
        epochs = _compute_refit_epoch_count(tested.metrics, task.count_samples(Split.TRAIN))
        settings = dataclasses.replace(config.training, epochs=epochs)
    else:
        rows = "the held-out rows"
        settings = dataclasses.replace(config.training.adjust_for_warm_start(), epochs=1)
    duration = "1 epoch" if settings.epochs == 1 else f"{settings.epochs} epochs"
    context.console.log_info(f"Refitting on {rows}, for {duration}")
    return RefitJob(
        task=task,
        network=create_network(context, task, tested.model),
        settings=settings,
        reranker_state=reranker_state,
        metrics=metrics,
        resumed_seconds=tested.resumed_seconds,
        data_decisions=data_source.decisions,
    )


def finish_refit(context: RunContext, job: RefitJob | RunResult) -> RunResult:
    """Runs the refit `job`, and returns the model to export with the metrics of its earlier test.

    A refit continues training after the test, on the held-out (validation and test) rows or on all
    log rows. The reranker's item statistics, such as popularity, are then recomputed. A `job` that
    is already a `RunResult` is returned as is.
    """
    if isinstance(job, RunResult):
        return job
    gc.collect()  # frees the tested network, which is in reference cycles
    training = train_network(context, job.task, job.network, job.settings, phase="refit")
    fitted = fit_model_stages(
        context, job.task, job.network, job.reranker_state, use_validation=False
    )
    model = build_trained_model(context, fitted, job.data_decisions)
    return RunResult(model, job.metrics, job.resumed_seconds + training.resumed_seconds)


def _label_metrics_as_before_refit(metrics: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of `metrics` that is labeled as measured before the refit.

    The refit is the further training after the test. The label is the entry `figures_of`, a text
    that names the scored model: `exported model` in it becomes `model before the refit`.
    """
    scored_model = metrics["figures_of"].replace("exported model", "model before the refit")
    return metrics | {"figures_of": scored_model}


def _compute_refit_epoch_count(metrics: dict[str, Any], sample_count: int) -> int:
    """Computes the epochs of the refit (further training after the test) on `sample_count` samples.

    It processes about `REFIT_BUDGET_FRACTION` of the samples that the main training did, by the
    run's `metrics`. The result is at least 1, and at most that training's best epoch.
    """
    sample_budget = REFIT_BUDGET_FRACTION * metrics["epochs"] * metrics["train_samples"]
    return max(min(round(sample_budget / sample_count), metrics["best_epoch"]), 1)
