"""Report sections that break the test scores down, to show where a model is strong or weak."""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy.special

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.log import Split
from tfreq.evaluation.click_results import ClickResults
from tfreq.evaluation.results import Results
from tfreq.evaluation.sections import Chart, Section, Series
from tfreq.metrics.estimates import Estimate, estimate_mean
from tfreq.tasks.task import Task

CALIBRATION_BIN_COUNT = 10
# A slice with fewer rows is only counted, because its scores would be noise.
MIN_SLICE_ROWS = 30


def format_bucket_names(bucket_starts: Sequence[int]) -> list[str]:
    """Formats the ranges that begin at `bucket_starts`, such as `0`, `1-4` and `5+`."""
    names = [
        f"{start}-{end - 1}" if end > start + 1 else str(start)
        for start, end in itertools.pairwise(bucket_starts)
    ]
    return [*names, f"{bucket_starts[-1]}+"]


def slice_by_history_length(results: Results) -> Section:
    """Builds the report section of test metrics sliced by the length of the user's history."""
    return _build_slice_section(
        results,
        title="By history length",
        axis_label="Earlier events",
        values=results.samples.lengths[results.sample_indices],
        bucket_starts=(0, 1, 5, 20, 100),
    )


def slice_by_popularity(results: Results) -> Section:
    """Builds the report section of test metrics sliced by the item's clicks in training."""
    return _build_slice_section(
        results,
        title="By item popularity",
        axis_label="The item's clicks in training",
        values=results.dataset.popularity[results.items],
        bucket_starts=(0, 1, 10, 100, 1000),
    )


def slice_by_transition_frequency(task: Task, results: Results) -> Section:
    """Builds the report section of test metrics sliced by transition frequency.

    That is how often the pair (last item of the history, evaluated item) occurs among the positive
    training samples, or among a subsample of them if the data has several partitions. This is
    HyTiFRec's figure 5. Where a transition is new, a model cannot have memorized it.
    """
    dataset = task.dataset
    train_samples = task.splits[Split.TRAIN]
    if train_samples.label is not None:
        train_samples = train_samples[train_samples.label > 0]
    # A transition's key has the newest item in its high bits and the next item in its low bits.
    train_keys = np.sort(_get_newest_items(dataset, train_samples) << 32 | train_samples.target)
    newest_items = _get_newest_items(dataset, results.samples)[results.sample_indices]
    test_keys = newest_items << 32 | results.items
    range_starts = np.searchsorted(train_keys, test_keys)
    counts = np.searchsorted(train_keys, test_keys, "right") - range_starts
    source = "a sample of the training rows" if dataset.partition_count > 1 else "training"
    return _build_slice_section(
        results,
        title="By transition frequency",
        axis_label=f"Times that the item followed the newest one in {source}",
        values=counts,
        bucket_starts=(0, 1, 2, 5, 20),
    )


def build_calibration_section(results: ClickResults, notes: Sequence[str]) -> Section:
    """Builds the chart of observed against predicted click rates, with `notes` above it.

    The result is a report section. Each point is one of up to `CALIBRATION_BIN_COUNT` equally sized
    bins of the impressions in `results`, sorted by predicted probability.
    """
    probabilities = scipy.special.expit(results.logits)
    users = results.get_users()
    bins = np.array_split(np.argsort(probabilities), min(CALIBRATION_BIN_COUNT, len(probabilities)))
    predicted_rates = [probabilities[rows].mean() for rows in bins]
    observed_rates = [estimate_mean(results.labels[rows], users[rows], 0) for rows in bins]
    model_series = Series(
        x=predicted_rates,
        y=[rate.value for rate in observed_rates],
        margin=[rate.margin for rate in observed_rates],
    )
    series = {"the model": model_series, "ideal": Series(predicted_rates, predicted_rates)}
    note = "\n".join(["Each point is a tenth of the impressions.", *notes])
    return Section("Calibration", note, [Chart("Predicted probability", "Click rate", series)])


def _get_newest_items(dataset: Dataset, samples: Samples) -> np.ndarray:
    """Returns the item index of the newest event in each sample's history, as int64.

    An empty history gives the padding index.
    """
    items, _ = dataset.events.gather_histories(samples.start, samples.end, 1)
    return items[:, 0].astype("int64")


def _build_slice_section(
    results: Results, title: str, axis_label: str, values: np.ndarray, bucket_starts: Sequence[int]
) -> Section:
    """Builds a report section with a table and bar charts of the test metrics in each bucket.

    `values` has a number, such as the history length, for each scored item in `results`. It assigns
    the item to one of the ranges that begin at `bucket_starts`. A bucket with fewer than
    `MIN_SLICE_ROWS` scored items shows its size and no metrics.
    """
    bucket_indices = np.searchsorted(bucket_starts, values, "right") - 1
    metric_names = list(results.estimate_metrics())
    table = [[axis_label, "Rows", *metric_names]]
    bars_by_metric: dict[str, dict[str, Estimate]] = {name: {} for name in metric_names}
    for bucket_index, bucket_name in enumerate(format_bucket_names(bucket_starts)):
        in_bucket = bucket_indices == bucket_index
        row_count = np.sum(in_bucket)
        if not row_count:
            continue
        estimates = results.estimate_metrics(in_bucket) if row_count >= MIN_SLICE_ROWS else {}
        cells = [format(estimates[name]) if name in estimates else "n/a" for name in metric_names]
        table.append([bucket_name, f"{row_count:,}", *cells])
        for name in bars_by_metric.keys() & estimates.keys():
            bars_by_metric[name][bucket_name] = estimates[name]
    charts = [
        Chart(axis_label, name, {name: Series.from_estimates(bars)}, "bar")
        for name, bars in bars_by_metric.items()
        if len(bars) > 1
    ]
    return Section(title, charts=charts, table=table)
