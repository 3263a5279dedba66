"""A run's `report.html`. It reuses the test predictions, and so takes only seconds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfreq.evaluation import slices, spectra
from tfreq.evaluation.baseline_summary import build_baseline_section
from tfreq.evaluation.held_out_predictions import LISTS_KEY
from tfreq.evaluation.list_summary import build_list_section
from tfreq.evaluation.page import render_page
from tfreq.evaluation.results import Results
from tfreq.evaluation.sections import Chart, Section, Series
from tfreq.evaluation.task_evaluation import (
    SERVING_DEFAULT_PREFIX,
    TaskEvaluation,
    select_serving_default_metrics,
)
from tfreq.models import SequenceModel
from tfreq.utils.ids import NUM_RESERVED_IDS

EXAMPLE_USER_COUNT = 4
MAX_EXAMPLE_ITEMS = 5

# Returns the titles of those raw item ids that have one.
type TitleLookup = Callable[[Sequence[str]], Mapping[str, str]]


def render_report(
    model: SequenceModel,
    evaluation: TaskEvaluation,
    results: Results,
    metrics: Mapping[str, Any],
    look_up_titles: TitleLookup,
) -> str:
    """Returns the HTML of a run's report.

    Args:
        model: The trained network, in float32 on one device.
        evaluation: The evaluation of the run's task.
        results: The model's results on the test samples.
        metrics: The content of `metrics.json`.
        look_up_titles: Gives the titles for the table of example users.
    """
    task = evaluation.task
    sections = [
        _build_metrics_section(evaluation, results, metrics),
        build_baseline_section(metrics["baselines"], evaluation.primary_metrics),
        *([build_list_section(metrics[LISTS_KEY])] if LISTS_KEY in metrics else []),
        _build_learning_curve_section(metrics),
        Section("Data", "\n".join(task.describe())),
        slices.slice_by_history_length(results),
        slices.slice_by_popularity(results),
        evaluation.build_diagnostic_section(results),
        *spectra.build_attention_entropy_sections(model, task, results),
        *spectra.build_filter_response_sections(model),
        _build_example_users_section(results, look_up_titles),
    ]
    return render_page(f"{type(model).__name__}: {task.name.replace('_', ' ')}", sections)


def _build_metrics_section(
    evaluation: TaskEvaluation, results: Results, metrics: Mapping[str, Any]
) -> Section:
    """Builds the report's table of test metrics, beside those of popularity and of validation.

    `metrics` is the content of `metrics.json`. Ranking metrics are listed at one cutoff k only. The
    signature `serving_default` gets its own column if it was tested separately.
    """
    test_metrics = metrics["test"]
    estimates = results.estimate_metrics()
    # Such as `@10`. It is empty for click metrics, which have no cutoff.
    cutoff_suffix = "".join(evaluation.primary_metrics[0].partition("@")[1:])
    default_metrics = select_serving_default_metrics(test_metrics)
    counted_rows = "clicks" if results.dataset.events.is_target is None else "targets"
    note = (
        f"These are the scores at epoch {metrics['best_epoch']} of {metrics['epochs']}, before any "
        f"refit. Popularity ranks the items by their {counted_rows} in training. ± is a 95% "
        "confidence interval over users."
    )
    if "window" in metrics.get(LISTS_KEY, {}):
        note += (
            " HR, NDCG and MRR are for one request at a random time within the horizon before each "
            "target. The other metrics are from one cutoff."
        )
    other_columns = {"Popularity": metrics["popularity"], "Validation": metrics["valid"]}
    if default_metrics:
        other_columns = {"Test, serving_default": default_metrics} | other_columns
        note += (
            " Test is for full requests. The signature serving_default takes no times and no "
            "impressions."
        )
    table = [["Metric", "Test", *other_columns]]
    for name, value in test_metrics.items():
        if name.startswith(SERVING_DEFAULT_PREFIX) or not name.endswith(cutoff_suffix):
            continue
        test_cell = format(estimates[name]) if name in estimates else _format_score(value)
        other_cells = [_format_score(column.get(name)) for column in other_columns.values()]
        table.append([name, test_cell, *other_cells])
    return Section("Scores", note, table=table)


def _format_score(score: float | None) -> str:
    """Formats `score` with four decimals, or as an empty cell if it is undefined."""
    return "" if score is None else f"{score:.4f}"


def _build_learning_curve_section(metrics: Mapping[str, Any]) -> Section:
    """Builds the charts of the training loss and of the monitored validation metric by epoch."""
    history = metrics["history"]
    epochs = range(1, len(history) + 1)
    labels = {"loss": "Training loss", metrics["monitored"]: f"Validation {metrics['monitored']}"}
    charts = []
    for name, label in labels.items():
        values = [epoch_metrics[name] for epoch_metrics in history]
        charts.append(Chart("Epoch", label, {name: Series(epochs, values)}))
    return Section("Learning curves", charts=charts)


def _build_example_users_section(results: Results, look_up_titles: TitleLookup) -> Section:
    """Builds the report's table of `EXAMPLE_USER_COUNT` random test users.

    Each table row is for that user's first test sample. It has up to `MAX_EXAMPLE_ITEMS` of the
    newest history events, and the model's predictions with the ground truth.
    """
    samples = results.samples
    _, first_sample_indices = np.unique(samples.user, return_index=True)
    sample_indices = np.random.default_rng(0).permutation(first_sample_indices)[:EXAMPLE_USER_COUNT]
    histories, _ = results.dataset.events.gather_histories(
        samples.start[sample_indices], samples.end[sample_indices], MAX_EXAMPLE_ITEMS
    )
    rows = []
    for sample_index, history in zip(sample_indices, histories, strict=True):
        row = {"Newest events": [(item, "") for item in history]}
        rows.append(row | results.describe_sample(sample_index, MAX_EXAMPLE_ITEMS))
    items = np.array([item for row in rows for cell in row.values() for item, _ in cell])
    labels = _build_item_labels(
        results, np.unique(items[items >= NUM_RESERVED_IDS]), look_up_titles
    )
    table = [list(rows[0])]
    for row in rows:
        table.append(
            [
                "\n".join(labels[item] + suffix for item, suffix in cell if item in labels)
                for cell in row.values()
            ]
        )
    return Section("Example users", "They are drawn at random from the test samples.", table=table)


def _build_item_labels(
    results: Results, items: np.ndarray, look_up_titles: TitleLookup
) -> dict[int, str]:
    """Maps each of the item indices `items` to its title and raw id, or to its raw id alone."""
    raw_ids = results.dataset.schema.catalog.get_raw_ids(items).to_pylist()
    titles = look_up_titles(raw_ids)
    return {
        item: f"{titles[raw_id]} ({raw_id})" if raw_id in titles else raw_id
        for item, raw_id in zip(items, raw_ids, strict=True)
    }
