"""The vocabulary statistics and the item totals of all stored partitions."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.examples.datasets import count_item_rows
from tfreq.data.examples.recency import compute_decayed_counts
from tfreq.data.examples.splitters import SplitAssignment
from tfreq.data.examples.vocabulary_statistics import (
    EarliestValues,
    ValueCounts,
    VocabularyStatistics,
    compute_vocabulary_statistics,
)
from tfreq.data.features import Feature
from tfreq.data.log import MISSING, Column, InteractionLog, RowRole, Split
from tfreq.data.preprocessing import stage_totals
from tfreq.data.preprocessing.aggregation import FROM_VOCABULARY_ROW, aggregate_by_key
from tfreq.data.preprocessing.directories import StageDirectory
from tfreq.data.preprocessing.executors import Executor
from tfreq.data.preprocessing.partitioning import Partitioning

# The values of a numeric feature may all differ. A partition reports about this many quantiles.
MAX_NUMERIC_VALUE_COUNT = 10_000

# The first and the last time of the period that half-lives are fractions of.
type Period = tuple[float, float]


def compute_merged_statistics(
    executor: Executor,
    stage: StageDirectory,
    partitions: Sequence[int],
    *,
    partitioning: Partitioning,
    log_metadata: InteractionLog,
    recency_period: Period | None,
    label_dependent_features: set[str],
) -> tuple[VocabularyStatistics, pa.Table]:
    """Aggregates item and feature value counts over all `partitions`, to fit vocabularies.

    It also sums per-item totals: popularity, row counts, impressions, clicks and time-decayed
    counts. `recency_period` is the start and end time that scale the decay.

    Returns:
        The statistics, and a table with a column for each total. Its rows are the first items of
        the statistics' log, whose remaining items occur only in an item table.
    """
    plan = partitioning.plan
    features = partitioning.get_row_features()
    compute_tables = functools.partial(_compute_partition_tables, stage, features, recency_period)
    item_totals, *tables = aggregate_by_key(executor, compute_tables, partitions, 1 + len(features))
    assert item_totals
    log = partitioning.add_item_table(log_metadata, item_totals["key"].chunk(0))
    no_values = pa.array([], pa.string())
    value_counts = {}
    earliest_values = {}
    for feature, table in zip(features, tables, strict=True):
        if feature.scope == "item":
            earliest_values[feature.name] = _parse_earliest_values(table, len(log.items))
        elif table:
            values = table["key"].chunk(0)
            value_counts[feature.name] = ValueCounts(values, table["count"].to_numpy())
        else:
            value_counts[feature.name] = ValueCounts(no_values, np.zeros(0))
    empty_column = Column(no_values, np.zeros(0, "int32"))
    log.features = {feature: log.features.get(feature, empty_column) for feature in plan.features}
    padding = (0, len(log.items) - len(item_totals))
    item_counts = np.pad(item_totals[stage_totals.VOCABULARY_ROWS], padding)
    statistics = VocabularyStatistics(
        log, item_counts, value_counts, earliest_values, label_dependent_features
    )
    return statistics, item_totals.drop_columns("key")


def _compute_partition_tables(
    stage: StageDirectory,
    features: Sequence[Feature],
    recency_period: Period | None,
    partition: int,
) -> Iterator[pa.Table]:
    """Yields one partition's statistics as Arrow tables with a `key` column, for aggregation.

    The first has the per-item counts. One follows for each of `features`: each item's earliest
    value for an item attribute (log rows that vocabularies are fitted on take precedence), and
    otherwise the count of each value.
    """
    log, assignment = stage.read_partition(partition)
    yield pa.table({"key": log.items, **_compute_item_totals(log, assignment, recency_period)})
    statistics = compute_vocabulary_statistics(log, assignment.vocabulary_mask)
    for feature in features:
        if feature.scope == "item":
            yield _build_earliest_value_table(log.items, statistics.earliest_values[feature.name])
        else:
            yield _build_value_count_table(feature, statistics.value_counts[feature.name])


def _compute_item_totals(
    log: InteractionLog, assignment: SplitAssignment, recency_period: Period | None
) -> dict[str, np.ndarray]:
    """Returns per-item count arrays for `log`, by their name in the totals file.

    They count the training clicks (popularity), the rows that vocabularies are fitted on, and all
    rows. With labels, they also count the training split's impressions and clicks, and with a
    `recency_period` (start and end time) the time-decayed events. The dict has the file's order.
    """
    row_items = log.rows["item"]
    row_counts = count_item_rows(log, assignment, row_items, len(log.items))
    totals = {
        stage_totals.POPULARITY: row_counts.popularity,
        stage_totals.VOCABULARY_ROWS: row_counts.vocabulary_rows,
    }
    if "label" in log.rows:
        is_training = assignment.splits == Split.TRAIN
        totals[stage_totals.IMPRESSIONS] = log.count_rows("item", is_training)
        totals[stage_totals.CLICKS] = log.count_rows("item", is_training & (log.rows["label"] > 0))
    if recency_period:
        is_event = assignment.train_visible_mask & log.get_role_mask(RowRole.HISTORY)
        times = log.rows["time"][is_event]
        recent_counts = compute_decayed_counts(
            row_items[is_event], times, recency_period, len(log.items)
        )
        for half_life, counts in recent_counts.items():
            totals[stage_totals.format_recent_total_name(half_life)] = counts.astype("float64")
    totals[stage_totals.ALL_ROWS] = row_counts.all_rows
    return totals


def _build_value_count_table(feature: Feature, value_counts: ValueCounts) -> pa.Table:
    """Returns the positive `value_counts` as a table with the columns `key` and `count`.

    A numeric feature with more than `MAX_NUMERIC_VALUE_COUNT` values is downsampled by a fixed
    stride over the cumulative counts. Each kept value gets about the counts of the values skipped
    before it.
    """
    values, counts = value_counts
    if feature.kind == "numeric" and len(values) > MAX_NUMERIC_VALUE_COUNT:
        stride = max(counts.sum() // MAX_NUMERIC_VALUE_COUNT, 1)
        counts = np.diff(np.cumsum(counts) // stride, prepend=0) * stride
    return pa.table({"key": values, "count": counts.astype("float64")}).filter(counts > 0)


def _build_earliest_value_table(item_ids: pa.Array, earliest: EarliestValues) -> pa.Table:
    """Returns a table of each item's attribute value from its earliest log row.

    Log rows that vocabularies are fitted on take precedence over earlier ones. The columns are
    `key` (the item id), `value`, `time`, and `FROM_VOCABULARY_ROW`: whether vocabularies are fitted
    on that row.
    """
    values, codes = earliest.column
    item_values = values.take(pa.array(codes, mask=codes == MISSING))
    return pa.table(
        {
            "key": item_ids,
            "value": item_values,
            FROM_VOCABULARY_ROW: earliest.from_vocabulary_row,
            "time": earliest.time,
        }
    )


def _parse_earliest_values(table: pa.Table, item_count: int) -> EarliestValues:
    """Converts a table of each item's earliest attribute value and its time to `EarliestValues`.

    The arrays are padded to `item_count` with missing values, for the items that only an item table
    has.
    """
    padding = (0, item_count - len(table))
    item_values = table["value"].chunk(0)
    values = pc.unique(item_values).drop_null().sort()
    codes = pc.index_in(item_values, values).fill_null(MISSING).to_numpy()
    return EarliestValues(
        column=Column(values, np.pad(codes, padding, constant_values=MISSING)),
        from_vocabulary_row=np.pad(table[FROM_VOCABULARY_ROW], padding),
        time=np.pad(table["time"], padding),
    )
