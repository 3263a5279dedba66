"""Reports a run's scores: on the console, for `metrics.json`, and in `report.html`."""

import functools
from typing import Any

from tfreq.data.examples.item_tables import read_item_titles
from tfreq.data.log import Split
from tfreq.evaluation.baseline_summary import build_baseline_section
from tfreq.evaluation.held_out_predictions import LISTS_KEY, HeldOutPredictions
from tfreq.evaluation.list_summary import build_list_section
from tfreq.evaluation.report import render_report
from tfreq.evaluation.sections import format_markdown_table
from tfreq.evaluation.task_evaluation import (
    TaskEvaluation,
    select_serving_default_metrics,
)
from tfreq.metrics.scores import Metrics
from tfreq.serving.task_serving import get_task_serving
from tfreq.tensors.batch import Outputs
from tfreq.training.checkpoints import TrainingState
from tfreq.training.early_stopping import select_monitor
from tfreq.utils import storage
from tfreq.utils.console import format_metrics
from tfreq.workflows.fitted_model import (
    FittedModel,
    convert_for_export,
    predict_default_requests,
)
from tfreq.workflows.run_context import RunContext


def report_test_scores(
    context: RunContext, fitted: FittedModel, predictions: HeldOutPredictions, state: TrainingState
) -> dict[str, Any]:
    """Computes and prints the test metrics and the baselines, and returns `metrics.json`'s content.

    The chief also writes `report.html`, if `Run.report` is set. All workers must call it, because
    it may predict again for the signature `serving_default`, which takes no timestamps or past
    impressions.

    Args:
        context: The run.
        fitted: The tested model.
        predictions: Its predictions for the test period.
        state: The final state of the training loop.
    """
    task = fitted.task
    evaluation = predictions.evaluation
    samples = predictions.samples
    test_metrics = predictions.compute_metrics()
    input_spec = task.build_input_spec(task.schema)
    if get_task_serving(type(task)).select_optional_inputs(input_spec, fitted.network):
        default_outputs = predict_default_requests(context, fitted)
        test_metrics |= evaluation.compute_serving_default_metrics(samples, default_outputs)
    scored_model = "the exported model"
    if context.config.training.mixed_precision:
        scored_model += ", in bfloat16"
    samples_per_second = state.timed_samples / state.timed_seconds if state.timed_seconds else None
    metrics = {
        "test": test_metrics,
        **predictions.compare_with_baselines(),
        "figures_of": scored_model,
        "train_samples": task.count_samples(Split.TRAIN),
        "train_samples_per_second": samples_per_second,
        **summarize_validation(evaluation, state),
        **task.dataset.provenance,
    }
    context.console.log_info(*_format_test_summary(evaluation, metrics))
    if context.is_chief and context.config.run.report:
        _write_report(context, fitted, evaluation, predictions.outputs, metrics)
    return metrics


def summarize_validation(evaluation: TaskEvaluation, state: TrainingState) -> dict[str, Any]:
    """Returns the entries of `metrics.json` that describe the training loop's `state`.

    They are the best epoch's validation metrics (`valid`), the name of the early stopping metric
    (`monitored`), `best_epoch`, `epochs`, and each epoch's metrics (`history`).
    """
    best_epoch_metrics = state.history[state.best_epoch - 1]
    validation = {name: value for name, value in best_epoch_metrics.items() if name != "loss"}
    return {
        "valid": validation,
        "monitored": select_monitor(validation, evaluation.monitored_metrics),
        "best_epoch": state.best_epoch,
        "epochs": state.epoch,
        "history": state.history,
    }


def _format_test_summary(evaluation: TaskEvaluation, metrics: dict[str, Any]) -> list[str]:
    """Formats the console lines with the best epoch, the test metrics and the baselines' table.

    The last line says whether the model is significantly ahead of the best baseline. If the test
    metric is undefined, it says so, and there is no table. A horizon or a value adds a table of the
    list metrics.
    """
    baselines = build_baseline_section(metrics["baselines"], evaluation.primary_metrics)
    lines = [
        f"Best epoch {metrics['best_epoch']} of {metrics['epochs']}",
        f"Test        {format_metrics(metrics['test'], evaluation.primary_metrics)}",
        *_format_serving_default_metrics(metrics["test"]),
    ]
    if baselines.table:
        lines += ["", format_markdown_table(baselines.table), ""]
    if LISTS_KEY in metrics:
        lists = build_list_section(metrics[LISTS_KEY])
        lines += lists.note.splitlines()
        if lists.table:
            lines += ["", format_markdown_table(lists.table), ""]
    return [*lines, baselines.note]


def _format_serving_default_metrics(test_metrics: Metrics) -> list[str]:
    """Formats the test metrics of requests without timestamps or impressions as a console line.

    The list is empty if `test_metrics` has no metric with the prefix `serving_default_`.
    """
    scores = select_serving_default_metrics(test_metrics)
    if not scores:
        return []
    explanation = "for serving_default, which takes no times or impressions"
    return [f"            {format_metrics(scores, scores)}  {explanation}"]


def _write_report(
    context: RunContext,
    fitted: FittedModel,
    evaluation: TaskEvaluation,
    outputs: Outputs,
    metrics: dict[str, Any],
) -> None:
    """Renders the run's test report, and writes it to `report.html`.

    Only rendering errors are caught, on purpose: they are printed and no report is written, so that
    they cannot lose the trained model. An error in writing the file is raised.
    """
    try:
        page = render_report(
            convert_for_export(context, fitted.network),
            evaluation,
            evaluation.build_results(fitted.task.splits[Split.TEST], outputs),
            metrics,
            functools.partial(read_item_titles, context.config.source),
        )
    except Exception as error:
        context.console.log_info(f"The report could not be written: {error!r}")
    else:
        storage.write_bytes(context.directory.report_path, page)
