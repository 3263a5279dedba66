"""Aggregates tables by key over all partitions, so that no process holds all partial results."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data import hashing
from tfreq.data.preprocessing.executors import Executor, RoutedTables, route_rows

FROM_VOCABULARY_ROW = "from_vocabulary_row"


def aggregate_by_key(
    executor: Executor,
    compute_tables: Callable[[int], Iterable[pa.Table]],
    partitions: Sequence[int],
    table_count: int,
) -> list[pa.Table | None]:
    """Runs a distributed GROUP BY `key` over all partitions, for each of `table_count` tables.

    The other columns are summed. If a table has the columns `time` and `FROM_VOCABULARY_ROW`, each
    key keeps its earliest row instead, and rows where the latter is True take precedence.

    Args:
        compute_tables: Returns `table_count` tables for a partition, with a string column `key`.

    Returns:
        The tables, sorted by key. An entry is None if no partition had a row for it.
    """
    groups_per_table = len(partitions)
    route = functools.partial(_route_by_key, compute_tables, groups_per_table)
    merged_groups = executor.shuffle_tables(
        partitions, route, _merge_rows_by_key, group_count=groups_per_table
    )
    chunks_by_table: list[list[pa.Table]] = [[] for _ in range(table_count)]
    for group, chunk in merged_groups.items():
        chunks_by_table[group // groups_per_table].append(chunk)
    return [
        pa.concat_tables(chunks).sort_by("key").combine_chunks() if chunks else None
        for chunks in chunks_by_table
    ]


def _route_by_key(
    compute_tables: Callable[[int], Iterable[pa.Table]], groups_per_table: int, partition: int
) -> RoutedTables:
    """Yields `(shuffle group, rows)` for the tables of `compute_tables(partition)`.

    Each table has its own `groups_per_table` groups, and the hash of the column `key` selects one,
    so that equal keys from all partitions meet in one group.
    """
    for table_index, table in enumerate(compute_tables(partition)):
        if len(table):
            buckets = hashing.hash_to_buckets(table["key"].combine_chunks(), groups_per_table)
            yield from route_rows(table, buckets + table_index * groups_per_table)


def _merge_rows_by_key(group: int, table: pa.Table) -> pa.Table:
    """Returns `table` with one row for each `key`, and the other columns summed.

    If it has a `time` column, each key keeps its earliest row instead, and rows where
    `FROM_VOCABULARY_ROW` is True take precedence. The shuffle index `group` is unused.
    """
    keys = table["key"].combine_chunks().dictionary_encode()
    codes = keys.indices.to_numpy()
    if "time" in table.column_names:
        order = np.lexsort((table["time"], pc.invert(table[FROM_VOCABULARY_ROW]), codes))
        first_of_key = np.flatnonzero(np.diff(codes[order], prepend=-1))
        return table.take(order[first_of_key])
    sums = {name: np.bincount(codes, table[name]) for name in table.column_names if name != "key"}
    return pa.table({"key": keys.dictionary, **sums})
