"""The inputs of batch prediction that depend on all partitions: new items and live counts."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data import attributes, hashing
from tfreq.data.array_files import read_arrays, write_arrays
from tfreq.data.examples.point_in_time_counts import PointInTimeCounter, index_times
from tfreq.data.id_normalization import resolve_id_aliases
from tfreq.data.log import MISSING, InteractionLog, RowRole
from tfreq.data.preprocessing import user_subsets
from tfreq.data.preprocessing.executors import Executor, RoutedTables, route_rows
from tfreq.data.readers import side_tables
from tfreq.data.readers.planning import ReadPlan
from tfreq.data.readers.reading import add_derived_features
from tfreq.data.readers.tables import open_workspace
from tfreq.data.time_range import TimeHistogram, TimeRange, find_time_range
from tfreq.data.vocabulary import extend_vocabulary
from tfreq.utils import storage
from tfreq.utils.count_windows import COUNT_WINDOWS
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN

# The driver holds the new items of this many partitions before it deduplicates them.
PARTITIONS_PER_MERGE = 256


@dataclasses.dataclass(frozen=True)
class PartitionedLog:
    """A log that is stored in partitions, as a model with the items `catalog_ids` reads it.

    Attributes:
        read_partition: Returns the rows of the partition with an index, always in the same order.
        indices: The indices of the partitions that have rows.
        catalog_ids: The raw ids of the model's items.
    """

    read_partition: Callable[[int], InteractionLog]
    indices: Sequence[int]
    catalog_ids: pa.Array


def collect_item_log(executor: Executor, log: PartitionedLog, plan: ReadPlan) -> InteractionLog:
    """Collects, from all partitions of `log`, a small log of the items outside a model's catalog.

    For each item that is not in `log.catalog_ids`, it holds one log row, and those from which the
    item's attributes are taken. It also has the items and the features of the item table. Extending
    the catalog with it has the same result as with the whole `log`.
    """
    merged: list[InteractionLog] = []
    for indices in itertools.batched(log.indices, PARTITIONS_PER_MERGE, strict=False):
        item_logs = executor.map_tasks(functools.partial(_read_new_item_rows, log), indices)
        combined_log = user_subsets.concat_logs(merged + item_logs)
        merged = [_select_new_item_rows(combined_log, log.catalog_ids)]
    return _join_item_table(merged[0], plan, log.catalog_ids)


def _read_new_item_rows(log: PartitionedLog, index: int) -> InteractionLog:
    """Reads the partition `index` of `log`, and keeps only the log rows that define new items.

    An item is new if it is not in `log.catalog_ids`, the trained model's catalog. Each keeps its
    first log row in storage order, and the log rows from which its attributes are taken.
    """
    return _select_new_item_rows(log.read_partition(index), log.catalog_ids)


def _select_new_item_rows(log: InteractionLog, catalog_ids: pa.Array) -> InteractionLog:
    """Reduces `log` to the log rows that define the items that are not in `catalog_ids`.

    Each such item keeps its first log row in storage order, which need not be its earliest. For
    each attribute, it also keeps the earliest log row that is a prediction target or has a value.
    `log` is modified, and the result also drops the users without log rows.
    """
    rows = [np.unique(log.rows["item"], return_index=True)[1]]
    for feature in log.features:
        if feature.scope == "item":
            first_rows = attributes.find_first_rows(log, feature)
            rows.append(first_rows[first_rows != MISSING])
    selected_rows = np.unique(np.concatenate(rows))
    is_in_catalog = np.asarray(pc.is_in(resolve_id_aliases(log.items, catalog_ids), catalog_ids))
    log.select_rows(selected_rows[~is_in_catalog[log.rows["item"][selected_rows]]])
    has_rows = np.bincount(log.rows["user"], minlength=len(log.users)) > 0
    return user_subsets.select_users(log, has_rows)


def _join_item_table(log: InteractionLog, plan: ReadPlan, catalog_ids: pa.Array) -> InteractionLog:
    """Returns `log` joined with the item attribute table that the read plan `plan` names.

    It gains the table's items, and the item features that are not columns of the log. The table's
    ids are checked against those of `log` and the model's `catalog_ids`.
    """
    features = [
        feature
        for feature in plan.features
        if feature.scope == "item" and feature not in plan.feature_columns
    ]
    table_log = dataclasses.replace(
        log, features={}, side_table_features=list(log.side_table_features)
    )
    with open_workspace() as workspace:
        tables = side_tables.open_side_tables(
            workspace, dataclasses.replace(plan.source, user_table=None)
        )
        all_items = extend_vocabulary(catalog_ids, log.items)
        side_tables.check_id_coverage(dataclasses.replace(log, items=all_items, notes=[]), tables)
        add_derived_features(table_log, plan, features, tables, ("item",))
    return dataclasses.replace(table_log, features=log.features | table_log.features)


def write_live_counts(executor: Executor, log: PartitionedLog, directory: str) -> None:
    """Computes the real-time count features of each row of `log`, and stores them in `directory`.

    They are all users' earlier impressions and clicks of the log row's item, in each time window of
    `COUNT_WINDOWS`. Impressions with outlier timestamps are not counted. The log rows are shuffled
    by item to be counted, and then back to their partitions.
    """
    histograms = executor.map_tasks(
        functools.partial(_build_impression_histogram, log), log.indices
    )
    time_range = find_time_range(TimeHistogram.merge(histograms))
    group_count = max(log.indices) + 1
    executor.shuffle_tables(
        log.indices,
        functools.partial(_route_rows_by_item, log, time_range, group_count),
        _count_earlier_impressions,
        functools.partial(_write_partition_counts, directory),
        group_count=group_count,
    )


def read_live_counts(directory: str, index: int) -> np.ndarray:
    """Reads the stored real-time count features of the partition `index`, `[rows, windows, 2]`.

    They are the earlier impressions and clicks of each log row's item, in each of `COUNT_WINDOWS`.
    """
    arrays, _ = read_arrays(_get_counts_path(directory, index))
    return arrays["live"]


def _build_impression_histogram(log: PartitionedLog, index: int) -> TimeHistogram:
    """Returns the histogram of the impression timestamps in the partition `index`."""
    partition = log.read_partition(index)
    return TimeHistogram.from_times(partition.rows["time"][partition.get_role_mask(RowRole.TARGET)])


def _route_rows_by_item(
    log: PartitionedLog, time_range: TimeRange, group_count: int, index: int
) -> RoutedTables:
    """Splits the partition `index` into `group_count` shuffle groups by a hash of the item id.

    The tables have each log row's item, timestamp and label, its partition and row index, and
    `is_counted`: whether it is an impression within `time_range`.
    """
    partition = log.read_partition(index)
    rows = partition.rows
    item_ids = resolve_id_aliases(partition.items, log.catalog_ids)
    is_counted = partition.get_role_mask(RowRole.TARGET) & time_range.contains(rows["time"])
    table = pa.table(
        {
            "item": item_ids.take(rows["item"]),
            "time": rows["time"],
            "label": rows["label"],
            "is_counted": is_counted,
            "partition": np.full(len(partition), index, "int32"),
            "row": np.arange(len(partition), dtype="int32"),
        }
    )
    return route_rows(table, hashing.hash_to_buckets(item_ids, group_count)[rows["item"]])


def _count_earlier_impressions(_group: int, table: pa.Table) -> RoutedTables:
    """Counts the earlier impressions and clicks of each row's item, in each of `COUNT_WINDOWS`.

    `table` has all log rows of some items, and only those with `is_counted` set are counted. The
    counts are returned with their row indices, grouped by the partition that each row came from.
    `_group` is not used.
    """
    items = table["item"].combine_chunks().dictionary_encode().indices.to_numpy() + NUM_RESERVED_IDS
    times = table["time"].to_numpy()
    counted_items = np.where(table["is_counted"].to_numpy(), items, UNKNOWN)
    counter = PointInTimeCounter(
        counted_items, *index_times(times), table["label"].to_numpy()[:, None]
    )
    counts = counter.count_before(items, times)
    flat_counts = pa.FixedSizeListArray.from_arrays(counts.ravel(), counts[0].size)
    result = pa.table({"row": table["row"], "live": flat_counts})
    return route_rows(result, table["partition"].to_numpy())


def _write_partition_counts(directory: str, index: int, table: pa.Table) -> None:
    """Writes the impression and click counts in `table` to the file of the partition `index`.

    They are sorted by row index, and stored as an array `[rows, time windows, 2]`.
    """
    counts = table.sort_by("row")["live"].combine_chunks().flatten().to_numpy()
    write_arrays(
        _get_counts_path(directory, index), {"live": counts.reshape(-1, len(COUNT_WINDOWS), 2)}
    )


def _get_counts_path(directory: str, index: int) -> str:
    """Returns the path of the file with the real-time count features of the partition `index`."""
    return storage.join(directory, f"{index:05}.arrays")
