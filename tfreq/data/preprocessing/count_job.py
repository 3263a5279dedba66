"""Precomputes each training row's point-in-time counts, which depend on all users' impressions.

Impressions are shuffled by the value of a key and counted, and the counts are shuffled back to the
partitions of their rows.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from tfreq.data import hashing
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.point_in_time_counts import (
    PointInTimeCounter,
    index_times,
    pack_sort_keys,
    sample_staleness,
)
from tfreq.data.log import RowRole, Split
from tfreq.data.preprocessing.directories import PREPROCESSING_RANDOM, StageDirectory
from tfreq.data.preprocessing.executors import TO_CALLER, Executor, RoutedTables, route_rows
from tfreq.utils.count_windows import COUNT_WINDOWS

# A value with more impressions than this is *salted*: divided at random among several shuffle
# groups. Each group counts its fraction, and multiplies the counts by the number of groups.
MAX_GROUP_ROW_COUNT = 2_000_000
CHUNK_ROW_COUNT = 2**17

# The columns of one shuffle group, by name.
type Columns = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class CountJob:
    """The preprocessing job that adds counts to every partition, and computes the snapshot.

    Attributes:
        stage: The directory that holds the partitions.
        partitions: The indices of the partitions.
        sizes: The row count of each key's snapshot table.
        label_count: The number of labels, including the click.
        live: Whether rows also get their item's real-time counts.
        max_staleness_seconds: The maximum staleness of a row's counts, in seconds.
        end_time: The time of the newest impression that training may read.
    """

    stage: StageDirectory
    partitions: Sequence[int]
    sizes: Sequence[int]
    label_count: int
    live: bool
    max_staleness_seconds: float
    end_time: float

    def run(self, executor: Executor) -> tuple[list[np.ndarray], list[int]]:
        """Computes the point-in-time count features of log rows, and stores them in each partition.

        Returns the counts at the end of training, as one `[ids, windows, 1 + labels]` table for
        each count key (the item id or a feature), and the checksum of each partition. Count
        features are past impression and click counts by item or feature value.
        """
        route = functools.partial(self._route_impressions, self._find_salted_values())
        results = executor.shuffle_tables(
            self.partitions,
            route,
            self._count_group,
            self._write_partition,
            group_count=len(self.partitions),
        )
        tables = self._build_snapshot_tables(results.pop(TO_CALLER))
        # A partition without a training row has received no counts, and is not written yet.
        checksums = [
            results.get(partition) or self._write_partition(partition, pa.table({}))
            for partition in self.partitions
        ]
        return tables, checksums

    def _build_snapshot_tables(self, group_counts: pa.Table) -> list[np.ndarray]:
        """Returns the impression and label counts at the end of training, one array per count key.

        A count key is the item id or a feature. `group_counts` has partial counts in the columns
        `key`, `value` and `counts`, which are summed into `[ids, time windows, 1 + labels]`.
        """
        key_indices = group_counts["key"].to_numpy()
        values = group_counts["value"].to_numpy()
        counts = _from_nested_column(group_counts["counts"])
        tables = []
        for key_index, row_count in enumerate(self.sizes):
            mask = (key_indices == key_index) & (values < row_count)
            table = np.zeros((row_count, *counts.shape[1:]), "float32")
            np.add.at(table, values[mask], counts[mask])
            tables.append(table)
        return tables

    def _find_salted_values(self) -> list[dict[int, int]]:
        """Finds the skewed key values whose impressions must be spread over several shuffle groups.

        Returns a dict from value to group count for each count key (the item id or a feature). It
        has the values with at least `MAX_GROUP_ROW_COUNT` impressions, as estimated from the first
        partition. A group count is at most the number of partitions, so a single partition gives
        empty dicts.
        """
        encoded, _ = self.stage.read_encoded_partition(self.partitions[0])
        partition_count = len(self.partitions)
        salted_values = []
        for values in _get_impression_keys(encoded).T:
            frequencies = np.bincount(values) * partition_count
            salt_counts = np.minimum(frequencies // MAX_GROUP_ROW_COUNT + 1, partition_count)
            salted_values.append(
                {int(value): int(salt_counts[value]) for value in np.flatnonzero(salt_counts > 1)}
            )
        return salted_values

    def _route_impressions(
        self, salted_values: list[dict[int, int]], partition: int
    ) -> RoutedTables:
        """Yields `(shuffle group, rows)` that send each impression to one group per count key.

        A count key is the item id or a feature, and the hash of its value selects the group.
        `salted_values` gives, for each key, the number of groups that a very frequent value is
        spread over.
        """
        encoded, assignment = self.stage.read_encoded_partition(partition)
        impressions = encoded.impressions
        assert impressions
        partition_count = len(self.partitions)
        rows = np.flatnonzero(encoded.log.get_role_mask(RowRole.TARGET)).astype("int32")
        is_visible = assignment.train_visible_mask[rows]
        weights = np.ones(len(rows), "float32")
        if (position_weights := impressions.compute_position_weights(is_visible)) is not None:
            weights[is_visible] = position_weights
        row_keys = encoded.log.rows["key"][rows]
        columns = {
            "partition": np.full(len(rows), partition, "int32"),
            "row": rows,
            "time": impressions.times,
            "staleness": self._sample_staleness(row_keys),
            "is_visible": is_visible,
            "split": assignment.splits[rows],
            "weight": weights,
            "outcomes": _to_nested_column(impressions.outcomes.astype("int8")[:, None]),
        }
        for key_index, values in enumerate(_get_impression_keys(encoded).T):
            salt_counts = _lookup_salt_counts(values, salted_values[key_index])
            hashes = hashing.hash_columns(values) + hashing.hash_columns(row_keys) % salt_counts
            groups = hashes % partition_count + key_index * partition_count
            table = pa.table({"value": values, "salt_count": salt_counts, **columns})
            yield from route_rows(table, groups.astype("uint32"))

    def _sample_staleness(self, row_keys: np.ndarray) -> np.ndarray:
        """Returns a random age in seconds for each row's count features, seeded by its row key.

        The age simulates the stale counts of serving, and is at most `max_staleness_seconds`. Count
        features are past impression and click counts by item or feature value.
        """
        uniform_samples = PREPROCESSING_RANDOM.draw_uniform("counters", row_keys)
        return sample_staleness(self.max_staleness_seconds, uniform_samples)

    def _count_group(self, group: int, table: pa.Table) -> RoutedTables:
        """Computes point-in-time counts for the impressions in `table`, one shuffle group.

        Yields `(partition, table)` with the counts of each training row, as of its time minus its
        staleness. The counts at the end of training go to `TO_CALLER`, the driver. With `live`, the
        real-time item counts of training and held-out rows are yielded too. With display positions,
        the delayed impression counts are weighted by position bias. Staleness is the simulated age
        of a row's impression and click counts at serving time. `live` is the job's flag for also
        computing counts without that delay.
        """
        key_index = group // len(self.partitions)
        time_indices, distinct_times = index_times(table["time"].to_numpy())
        # In this order, the binary searches stay in the CPU cache.
        order = np.argsort(pack_sort_keys(table["value"].to_numpy(), time_indices))
        table = table.take(order)
        time_indices = time_indices[order]
        outcomes = _from_nested_column(table["outcomes"])[:, 0]
        columns = {
            name: table[name].to_numpy() for name in table.column_names if name != "outcomes"
        }
        values = columns["value"]
        is_visible = columns["is_visible"]
        is_training = columns["split"] == Split.TRAIN

        counter = PointInTimeCounter(
            values[is_visible],
            time_indices[is_visible],
            distinct_times,
            outcomes[is_visible],
            weights=columns["weight"][is_visible].astype("float64"),
        )
        snapshot_times = columns["time"] - columns["staleness"]
        yield from self._route_counts(key_index, counter, columns, is_training, snapshot_times)
        yield TO_CALLER, self._count_at_end(key_index, counter, np.unique(values))

        if self.live and key_index == 0:
            # A held-out row reads all earlier impressions, as a request does.
            is_held_out = columns["split"] > Split.TRAIN
            for counted_rows, mask in ((is_visible, is_training), (slice(None), is_held_out)):
                counter = PointInTimeCounter(
                    values[counted_rows],
                    time_indices[counted_rows],
                    distinct_times,
                    outcomes[counted_rows, :1],
                )
                # Real-time counts travel as one more key.
                yield from self._route_counts(
                    len(self.sizes), counter, columns, mask, columns["time"]
                )

    def _route_counts(
        self,
        key_index: int,
        counter: PointInTimeCounter,
        columns: Columns,
        mask: np.ndarray,
        times: np.ndarray,
    ) -> RoutedTables:
        """Looks up the counts before `times` for the rows in `mask`, grouped by source partition.

        Returns `(partition, table)` pairs with the columns `key` (`key_index`), `row` and `counts`.
        The counts of a value that is spread over several shuffle groups are multiplied by their
        number.
        """
        rows = np.flatnonzero(mask)
        counts = np.zeros((len(rows), len(COUNT_WINDOWS), 1 + self.label_count), "float32")
        for start in range(0, len(rows), CHUNK_ROW_COUNT):
            chunk = rows[start : start + CHUNK_ROW_COUNT]
            chunk_counts = counter.count_before(columns["value"][chunk], times[chunk])
            chunk_counts = chunk_counts * columns["salt_count"][chunk, None, None]
            counts[start : start + len(chunk), :, : chunk_counts.shape[2]] = chunk_counts
        table = pa.table(
            {
                "key": np.full(len(rows), key_index, "int16"),
                "row": columns["row"][rows],
                "counts": _to_nested_column(counts),
            }
        )
        return route_rows(table, columns["partition"][rows])

    def _count_at_end(
        self, key_index: int, counter: PointInTimeCounter, values: np.ndarray
    ) -> pa.Table:
        """Returns the impression and label counts of `values` as of the end of the training data.

        The table has the columns `key` (`key_index`, which identifies the counted feature), `value`
        and `counts`.
        """
        counts = counter.count_before(values, np.nextafter(self.end_time, np.inf))
        key_indices = np.full(len(values), key_index)
        return pa.table({"key": key_indices, "value": values, "counts": _to_nested_column(counts)})

    def _write_partition(self, partition: int, row_counts: pa.Table) -> int:
        """Stores each row's count features and their age in `partition`, and returns its checksum.

        `row_counts` has the columns `row`, `key` (the index of the counted feature) and `counts`.
        Rows that it lacks get zeros. Count features are past impression and click counts by item or
        feature value.
        """
        columns = self.stage.read_columns(partition)
        key_count = len(self.sizes)
        shape = (
            len(columns["key"]),
            key_count + self.live,
            len(COUNT_WINDOWS),
            1 + self.label_count,
        )
        counts = np.zeros(shape, "float32")
        for batch in row_counts.to_batches():
            rows = batch["row"].to_numpy()
            counts[rows, batch["key"].to_numpy()] = _from_nested_column(batch["counts"])
        columns["counts"] = counts[:, :key_count]
        columns["staleness"] = self._sample_staleness(columns["key"])
        if self.live:
            columns["live"] = counts[:, key_count, :, :2]
        return self.stage.write_columns(partition, columns)


def _get_impression_keys(encoded: EncodedLog) -> np.ndarray:
    """Returns the ids by which each impression is counted, as `[impressions, count keys]`.

    The columns are the item index, and then the ids of the counted features.
    """
    assert encoded.impressions
    return encoded.schema.build_count_keys(encoded.impressions.items, encoded.impressions.features)


def _lookup_salt_counts(values: np.ndarray, salted_values: Mapping[int, int]) -> np.ndarray:
    """Returns, for each of `values`, the number of shuffle groups that its rows are spread over.

    It is the value's entry in `salted_values`, which has the very frequent values, or else 1.
    """
    max_value = max(values.max(initial=0), *salted_values, 0)
    salt_counts = np.ones(max_value + 1, "uint32")
    salt_counts[list(salted_values)] = list(salted_values.values())
    return salt_counts[values]


def _to_nested_column(values: np.ndarray) -> pa.Array:
    """Converts an array `[n, a, b]` to an Arrow column of nested fixed-size lists."""
    inner_lists = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[2])
    return pa.FixedSizeListArray.from_arrays(inner_lists, values.shape[1])


def _from_nested_column(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Converts an Arrow column of nested fixed-size lists to an array `[n, a, b]`."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    shape = (len(column), column.type.list_size, column.type.value_type.list_size)
    return column.flatten().flatten().to_numpy().reshape(shape)
