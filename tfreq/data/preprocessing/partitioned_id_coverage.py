"""The check of `id_coverage`, for a log that is stored in partitions."""

import functools
from collections.abc import Callable, Sequence

import pyarrow as pa

from tfreq.data.examples import id_coverage
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import InteractionLog
from tfreq.data.preprocessing.aggregation import aggregate_by_key
from tfreq.data.preprocessing.executors import Executor


def check_partitioned_id_coverage(
    executor: Executor,
    read_partition: Callable[[int], InteractionLog],
    partitions: Sequence[int],
    schema: Schema,
    trained_rows: TrainedRows,
) -> id_coverage.IdCoverage:
    """Reports the fractions of item ids and feature values that `schema` does not know.

    The ids are counted over all `partitions` of a stored log. Raises `TfreqError` if the item ids
    appear to have another format than the model's (`7` for `007`), or if nearly all items from the
    time of `trained_rows` are unknown.
    """
    names = [id_coverage.ITEMS, *(feature.name for feature in schema.features)]
    period_end = id_coverage.get_period_end(trained_rows)
    count_partition = functools.partial(_count_partition_ids, read_partition, period_end, names)
    summed_tables = aggregate_by_key(executor, count_partition, partitions, len(names))
    tables = {
        name: table for name, table in zip(names, summed_tables, strict=True) if table is not None
    }
    return id_coverage.check_id_counts(tables, schema)


def _count_partition_ids(
    read_partition: Callable[[int], InteractionLog],
    period_end: float | None,
    names: list[str],
    partition: int,
) -> list[pa.Table]:
    """Returns one partition's row counts by item id or feature value, a table for each of `names`.

    `names` has `id_coverage.ITEMS` and feature names; a feature that is not categorical gives an
    empty table. Item rows before `period_end`, the end of the model's training log, are also
    counted separately.
    """
    tables = id_coverage.count_ids(read_partition(partition), period_end)
    return [tables.get(name, pa.table({})) for name in names]
