"""Executors, which run the steps of preprocessing locally or on Spark with the same result."""

import abc
import collections
import concurrent.futures
import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, override

import numpy as np
import pyarrow as pa

from tfreq.data.array_files import write_arrow_stream
from tfreq.utils import storage

# Tables, each with the index of the group that receives it.
type RoutedTables = Iterator[tuple[int, pa.Table]]
# A serialized table, after its origin: the index of its sender and its position in that sender's
# output. Blocks are sorted by origin, so a group's rows have the same order on any executor.
type ShuffleBlock = tuple[tuple[int, int], bytes]
# Blocks, each with the index of the group that receives it.
type RoutedBlocks = Iterable[tuple[int, ShuffleBlock]]
# The index of a group, and all its blocks.
type BlockGroup = tuple[int, Iterable[ShuffleBlock]]

# The tables of this group skip the remaining steps, and are returned to the caller.
TO_CALLER = -1
# Each thread holds a partition in memory.
MAX_THREAD_COUNT = 4


class Executor(abc.ABC):
    """Runs functions on many tasks. A task may be retried, so functions must be idempotent."""

    @abc.abstractmethod
    def map_tasks[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        """Applies `function` to each of `tasks`, and returns the results in order."""

    def shuffle_tables[T](
        self,
        tasks: Sequence[T],
        produce: Callable[[T], RoutedTables],
        *steps: Callable[[int, pa.Table], Any],
        group_count: int,
    ) -> dict[int, Any]:
        """Runs a MapReduce job: `produce` maps each task to tables, and `steps` reduce them.

        `produce` yields `(group index, table)` pairs, and the rows are regrouped by that index
        before each step. Rows for the group `TO_CALLER` skip the steps, and are returned as one
        table.

        Args:
            steps: Each is called with a group's index and all rows that were routed to that group.
                All but the last route their results again.
            group_count: The number of tasks that each step is divided into on a cluster.

        Returns:
            The results of the last step, by group index in ascending order.
        """
        results = self._run_shuffle(
            tasks=list(enumerate(tasks)),
            first_step=functools.partial(_run_first_step, produce),
            middle_steps=[functools.partial(_run_middle_step, step) for step in steps[:-1]],
            last_step=functools.partial(_run_last_step, steps[-1]),
            parallelism=group_count,
        )
        return dict(sorted(results, key=lambda result: result[0]))

    @abc.abstractmethod
    def _run_shuffle(
        self,
        tasks: Sequence[Any],
        first_step: Callable[[Any], RoutedBlocks],
        middle_steps: Sequence[Callable[[BlockGroup], RoutedBlocks]],
        last_step: Callable[[BlockGroup], Any],
        parallelism: int,
    ) -> list[Any]:
        """Runs `first_step` on each task and the later steps on each group, with shuffles between.

        All steps but the last yield `(group index, serialized table)` pairs, which are grouped by
        index for the next. Returns the results of `last_step`. `parallelism` is the task count of a
        step on a cluster.
        """


def route_rows(table: pa.Table, groups: np.ndarray) -> RoutedTables:
    """Splits `table` by the per-row index `groups`, and yields `(group, rows)` for each group.

    Empty groups are skipped, row order is kept, and dictionary columns are decoded.
    """
    # NumPy sorts integers of up to 16 bits in linear time.
    narrow_groups = groups.astype(np.min_scalar_type(groups.max(initial=0)))
    table = table.take(np.argsort(narrow_groups, kind="stable"))
    decoded_columns = [
        column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        for column in table
    ]
    table = pa.table(decoded_columns, names=table.column_names)
    row_counts = np.bincount(groups)
    for group, end in enumerate(np.cumsum(row_counts)):
        if row_counts[group]:
            yield group, table[end - row_counts[group] : end]


class LocalExecutor(Executor):
    """Runs tasks on threads of this process, and spills shuffled rows to temporary files."""

    @override
    def map_tasks[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        """Applies `function` to each of `tasks` in a thread pool."""
        thread_count = min(os.process_cpu_count() or 1, MAX_THREAD_COUNT)
        with concurrent.futures.ThreadPoolExecutor(thread_count) as pool:
            return list(pool.map(function, tasks))

    @override
    def _run_shuffle(
        self,
        tasks: Sequence[Any],
        first_step: Callable[[Any], RoutedBlocks],
        middle_steps: Sequence[Callable[[BlockGroup], RoutedBlocks]],
        last_step: Callable[[BlockGroup], Any],
        parallelism: int,
    ) -> list[Any]:
        """Runs a multi-step MapReduce job on threads, and returns the results of `last_step`.

        Each earlier step's output is spilled to a temporary file, from which the next step reads it
        by group index. `parallelism` is unused.
        """
        with contextlib.ExitStack() as stack:
            spill = stack.enter_context(contextlib.closing(_SpillFile()))
            self.map_tasks(lambda task: spill.write_blocks(first_step(task)), tasks)
            for step in middle_steps:
                next_spill = stack.enter_context(contextlib.closing(_SpillFile()))
                self.map_tasks(
                    functools.partial(spill.transform_group, step, next_spill), spill.groups
                )
                spill.close()
                spill = next_spill
            return self.map_tasks(lambda group: last_step(spill.read_group(group)), spill.groups)


class _BlockLocation(NamedTuple):
    """The origin of a shuffle block, and its range of bytes in a spill file."""

    origin: tuple[int, int]
    size: int
    offset: int


class _SpillFile:
    """A temporary file of shuffle blocks, with an index by group. Threads may share it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._locations: dict[int, list[_BlockLocation]] = collections.defaultdict(list)

    @property
    def groups(self) -> list[int]:
        """The sorted indices of the shuffle groups that have data in this spill file."""
        return sorted(self._locations)

    def write_blocks(self, blocks: RoutedBlocks) -> None:
        """Appends serialized tables to the spill file, and indexes them by shuffle group."""
        for group, (origin, content) in blocks:
            with self._lock, storage.translate_io_errors("write to", tempfile.gettempdir()):
                location = _BlockLocation(origin, size=len(content), offset=self._file.tell())
                self._locations[group].append(location)
                self._file.write(content)
                self._file.flush()

    def read_group(self, group: int) -> BlockGroup:
        """Returns `group`, and the `(origin, bytes)` pair of each table spilled for that group."""
        blocks = [
            (location.origin, os.pread(self._file.fileno(), location.size, location.offset))
            for location in self._locations[group]
        ]
        return group, blocks

    def transform_group(
        self, step: Callable[[BlockGroup], RoutedBlocks], destination: "_SpillFile", group: int
    ) -> None:
        """Applies `step` to one shuffle group's data, and spills the output to `destination`."""
        destination.write_blocks(step(self.read_group(group)))

    def close(self) -> None:
        """Closes and deletes the file."""
        self._file.close()


def _run_first_step(
    produce: Callable[[Any], RoutedTables], indexed: tuple[int, Any]
) -> RoutedBlocks:
    """Runs the map step of a shuffle: yields the tables of `produce(task)`, serialized.

    `indexed` is `(task index, task)`. Each table keeps the index of its destination group.
    """
    index, task = indexed
    return _serialize_tables(index, produce(task))


def _run_middle_step(
    step: Callable[[int, pa.Table], RoutedTables], inputs: BlockGroup
) -> RoutedBlocks:
    """Runs an intermediate shuffle step on one group, and yields its output tables, serialized.

    `inputs` is the group's index and its serialized tables. The group `TO_CALLER` bypasses `step`.
    """
    group, blocks = inputs
    table = _deserialize_blocks(blocks)
    tables = iter([(group, table)]) if group == TO_CALLER else step(group, table)
    return _serialize_tables(group, tables)


def _run_last_step(step: Callable[[int, pa.Table], Any], inputs: BlockGroup) -> tuple[int, Any]:
    """Runs the final shuffle step on one group, and returns `(group index, result)`.

    `inputs` is the group's index and its serialized tables. For the group `TO_CALLER`, the result
    is the concatenated table itself.
    """
    group, blocks = inputs
    table = _deserialize_blocks(blocks)
    return group, table if group == TO_CALLER else step(group, table)


def _serialize_tables(sender: int, tables: RoutedTables) -> RoutedBlocks:
    """Serializes each `(group, table)` pair as an LZ4-compressed Arrow stream, for a shuffle.

    Yields `(group, ((sender, position), bytes))`. The index of the sending task and the table's
    position in its output let the receiver restore a deterministic order.
    """
    for position, (group, table) in enumerate(tables):
        sink = pa.BufferOutputStream()
        write_arrow_stream(sink, table, compression="lz4")
        content = sink.getvalue().to_pybytes()
        del sink
        yield group, ((sender, position), content)


def _deserialize_blocks(blocks: Iterable[ShuffleBlock]) -> pa.Table:
    """Deserializes `((sender, position), bytes)` shuffle blocks into one Arrow table.

    They are sorted by sender and position, so the row order is the same on any executor.
    """
    return pa.concat_tables(pa.ipc.open_stream(content).read_all() for _, content in sorted(blocks))
