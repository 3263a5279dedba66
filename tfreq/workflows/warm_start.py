"""The steps that a warm start adds to a run."""

import dataclasses
from typing import Any

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import check_same_config
from tfreq.data.examples.samples import Dataset
from tfreq.evaluation.held_out_predictions import HeldOutPredictions
from tfreq.training import cluster
from tfreq.utils import storage
from tfreq.workflows.data_source import DataSource
from tfreq.workflows.fitted_model import (
    FittedModel,
    build_trained_model,
    fit_model_stages,
    predict_held_out,
)
from tfreq.workflows.parent_model import (
    build_parent_dataset,
    can_refresh_counts,
    remap_reranker,
    restore_parent_weights,
)
from tfreq.workflows.run_context import RunContext, initialize_run_directory
from tfreq.workflows.run_steps import create_network
from tfreq.workflows.run_storage import RunResult, copy_report, save_tested_model
from tfreq.workflows.update_gate import UpdateDecision, decide_update


def compare_with_parent(
    context: RunContext, parent: TrainedModel, update: FittedModel, predictions: HeldOutPredictions
) -> tuple[FittedModel, HeldOutPredictions, UpdateDecision]:
    """Tests `parent` on the test samples of the warm-started model `update`, and selects one.

    `predictions` are those of `update`, which wins only if it is significantly better.

    Returns:
        The model that wins, its test predictions, and the decision.
    """
    adapted_parent = _adapt_parent_to_dataset(context, parent, update.task.dataset)
    parent_predictions = predict_held_out(context, adapted_parent)
    decision = decide_update(
        predictions.evaluation.decision_metric,
        score=predictions.estimate_decision_metric(),
        parent_score=parent_predictions.estimate_decision_metric(),
    )
    # All workers follow the first, because their devices may round differently.
    accepted = bool(cluster.gather_from_replicas(context.strategy, int(decision.accepted))[0])
    decision = dataclasses.replace(decision, accepted=accepted)
    if accepted:
        return update, predictions, decision
    return adapted_parent, parent_predictions, decision


def refresh_parent(
    context: RunContext, parent: TrainedModel, data_source: DataSource
) -> TrainedModel:
    """Returns the model `parent` with the same weights, and its item statistics recomputed.

    They are popularity and co-visitation, or impression and click counts. A warm start from
    `parent` exports the result when its own model is rejected or cannot be trained. The statistics
    are kept if the log of `data_source` ends before the one that they came from, or has fewer than
    `MIN_COUNT_COVERAGE` times its clicks.
    """
    dataset = data_source.build_recount_dataset(context.config, parent)
    if not can_refresh_counts(parent, dataset):
        context.console.log_info(
            "The counts are the parent's too, because this log is older or much shorter than the "
            "one that they were taken from. Pass the whole log to refresh them"
        )
        return parent
    adapted_parent = _adapt_parent_to_dataset(context, parent, dataset)
    return build_trained_model(context, adapted_parent, data_source.decisions)


def skip_update(
    context: RunContext, parent: TrainedModel, data_source: DataSource, reason: str
) -> RunResult:
    """Returns the result of a warm start that has too few new log rows to train or to test on.

    It has the weights and the metrics of the initial model `parent`, with item statistics such as
    popularity recomputed unless the log ends earlier than before or has fewer than
    `MIN_COUNT_COVERAGE` times as many clicks. The parent run's tested model and report are copied
    into the run directory, whose lock the caller holds. `reason` is printed and stored.
    """
    parent_directory = RunDirectory(context.config.run.init_from)
    decision = UpdateDecision(accepted=False, reason=reason)
    context.console.log_info(*decision.describe())
    metrics = storage.read_json(parent_directory.metrics_path) | {
        "figures_of": "the parent run, because too few rows are new",
        "train_samples": 0,
        "update": decision.to_dict(),
    }
    if storage.exists(context.directory.checkpoint_directory):
        check_same_config(context.directory, context.resolved_config.text)
    model = refresh_parent(context, parent, data_source)
    initialize_run_directory(context)
    save_tested_model(context, parent_directory.load_before_refit() or parent)
    if context.config.run.report:
        copy_report(context, parent_directory)
    return RunResult(model, metrics, resumed_seconds=0.0)


def is_update_rejected(metrics: dict[str, Any]) -> bool:
    """Returns whether `metrics` belong to a warm start that kept its initial model's weights.

    That happens if the new weights are not significantly better, or too few log rows are new.
    """
    return "update" in metrics and not metrics["update"]["accepted"]


def _adapt_parent_to_dataset(
    context: RunContext, parent: TrainedModel, dataset: Dataset
) -> FittedModel:
    """Returns a copy of the model `parent` that works with the larger vocabularies of `dataset`.

    It reads the added ids as unknown. Popularity and other counts are recomputed from `dataset`,
    unless its log ends before the one that they came from, or has fewer than `MIN_COUNT_COVERAGE`
    times its clicks.
    """
    config = context.config
    parent_dataset = build_parent_dataset(parent, dataset)
    task = config.task(parent_dataset, config.task_settings, parent.exclude_seen)
    network = create_network(context, task, parent)
    refresh_counts = can_refresh_counts(parent, dataset)
    restore_parent_weights(network, parent.model, refresh_counts)
    fitted = fit_model_stages(context, task, network, parent.reranker_state, use_validation=False)
    if refresh_counts or fitted.second_stage.reranker_state is None:
        return fitted
    second_stage = fitted.second_stage.replace_reranker(remap_reranker(parent, task.catalog))
    return dataclasses.replace(fitted, second_stage=second_stage)
