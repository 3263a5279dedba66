"""The partitions of a preprocessing job as shards on a disk or in an object store."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, override

import numpy as np
import pyarrow as pa

from tfreq.data.examples.schema import Schema
from tfreq.data.examples.split_assigner import check_targets, find_targets, select_new_rows
from tfreq.data.examples.splitters import (
    SplitAssignment,
    Splitter,
    choose_default_splitter,
    fit_splitter,
)
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import InteractionLog
from tfreq.data.preprocessing.directories import (
    PreparedDirectory,
    StageDirectory,
    get_stored_assignment,
)
from tfreq.data.preprocessing.executors import Executor
from tfreq.data.preprocessing.job import PartitionFunction, Partitions
from tfreq.data.preprocessing.manifest import TESTED
from tfreq.data.preprocessing.partitioning import Partitioner
from tfreq.data.preprocessing.requirements import PreprocessingRequirements
from tfreq.data.preprocessing.stored_stage import StageContext, StageResult, StoredStage
from tfreq.data.readers.source import Source

# A splitter is fitted on about this many rows.
SPLITTER_SAMPLE_ROW_COUNT = 2_000_000
# The columns that a splitter is chosen by and fitted on.
SPLITTER_COLUMNS = frozenset({"user", "time", "part", "window"})


class _WrittenPartition(NamedTuple):
    """What is kept in memory of a partition whose shards have been written.

    Attributes:
        checksum: That of the shards.
        decisions: The reader's decisions.
        has_targets: Whether any row can be a target.
        target_sample: `SPLITTER_COLUMNS` for evenly spaced rows among those that are to be split.
    """

    checksum: int
    decisions: dict[str, Any]
    has_targets: bool
    target_sample: dict[str, np.ndarray]


@dataclasses.dataclass
class StoredPartitions(Partitions[StageResult]):
    """Partitions that an executor reads a few at a time. The result of a stage is its files."""

    context: StageContext
    written: Sequence[_WrittenPartition]
    is_divided = True

    @classmethod
    def write(
        cls,
        source: Source,
        directory: PreparedDirectory,
        executor: Executor,
        *,
        partition_count: int | None,
        requirements: PreprocessingRequirements,
        split_after: float | None,
        max_eval_samples: int,
        log_info: Callable[[str], None],
    ) -> Self:
        """Reads the log of `source`, divides it by user, and writes the shards to `directory`.

        Args:
            partition_count: None chooses it by the number of rows.
            split_after: If set, the splitter will be fitted on the rows after this time.
            log_info: Is called with a line as each step begins.
        """
        partitioner = Partitioner(executor, source, partition_count)
        partitioning = partitioner.partitioning
        row_count = partitioning.row_count
        count = partitioning.partition_count
        noun = "partition" if count == 1 else "partitions"
        log_info(f"Dividing {row_count:,} rows by user into {count:,} {noun}")
        write_partition = functools.partial(
            _write_partition,
            directory=directory,
            clicks_only=requirements.clicks_only,
            split_after=split_after,
            sample_stride=max(row_count - 1, 0) // SPLITTER_SAMPLE_ROW_COUNT + 1,
        )
        log_metadata, written = partitioner.apply(write_partition)
        context = StageContext(
            executor=executor,
            directory=directory,
            partitions=list(written),
            shard_checksums=[partition.checksum for partition in written.values()],
            partitioning=partitioning,
            log_metadata=log_metadata,
            requirements=requirements,
            max_eval_samples=max_eval_samples,
            log_info=log_info,
        )
        return cls(context, list(written.values()))

    @property
    def decisions(self) -> dict[str, Any]:
        """The data-dependent choices made in reading and cleaning the first partition.

        An example is whether pairs of rows that record one event are merged.
        """
        return self.written[0].decisions

    @override
    def describe(self) -> list[str]:
        """Returns summary lines on how many log rows were read and dropped in all partitions."""
        return self.context.log_metadata.describe()

    @override
    def fit_splitter(self, splitter: Splitter | None, split_after: float | None) -> Splitter:
        """Fits `splitter`, or the default one, on a sample of the targets of all partitions."""
        samples = [partition.target_sample for partition in self.written]
        rows = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
        no_ids = pa.array([], pa.string())
        log = InteractionLog(
            no_ids, no_ids, rows, features={}, read_row_count=0, dropped_row_counts={}, notes=[]
        )
        has_targets = any(partition.has_targets for partition in self.written)
        check_targets(has_targets, has_new_targets=len(log) > 0, split_after=split_after)
        return fit_splitter(
            splitter or choose_default_splitter(log), log, np.ones(len(log), dtype=bool)
        )

    @override
    def assign_splits(
        self,
        stage_name: str,
        assign: PartitionFunction[SplitAssignment],
        base: Schema | None,
        with_validation: bool,
        assign_hashes_rows: bool = False,
    ) -> StoredStage:
        """Assigns each partition's rows to splits with `assign`, and stores the assignment.

        `stage_name` is `TESTED` or `REFIT`. `Partitions.assign_splits` describes the other
        arguments. A stage is one version of the preprocessed data: `tested` has validation and test
        splits, and `refit` is for further training after the test.
        """
        self.context.log_info("Splitting" if stage_name == TESTED else "Preparing the refit")
        return StoredStage(
            self.context, stage_name, assign, base, with_validation, assign_hashes_rows
        )

    @override
    def create_trained_mask_function(
        self, tested_rows: TrainedRows
    ) -> PartitionFunction[np.ndarray]:
        """Returns a function `(log, partition) -> mask` of the rows trained on before the refit.

        It reads the stored splits of the stage `TESTED`. `tested_rows` is unused, because its
        hashes would be too large to send to every task. A refit is further training after the test,
        with no held-out rows. The stage `TESTED` is the data of the training before it.
        """
        return functools.partial(_read_trained_mask, StageDirectory(self.context.directory, TESTED))


def _write_partition(
    partition: int,
    log: InteractionLog,
    *,
    directory: PreparedDirectory,
    clicks_only: bool,
    split_after: float | None,
    sample_stride: int,
) -> _WrittenPartition:
    """Writes the shards of one partition, and samples its targets for fitting the splitter.

    The sample has every `sample_stride`-th target after the time `split_after`. Returns it with the
    shards' checksum, the reader's decisions, and whether the partition has any target. The
    decisions are the data-dependent choices made in parsing and cleaning the rows.
    """
    checksum = directory.write_partition(partition, log)
    target_mask, _ = find_targets(log, clicks_only)
    rows = np.flatnonzero(select_new_rows(log, target_mask, split_after))[::sample_stride]
    sample = {name: column[rows] for name, column in log.rows.items() if name in SPLITTER_COLUMNS}
    return _WrittenPartition(checksum, log.decisions, bool(target_mask.any()), sample)


def _read_trained_mask(stage: StageDirectory, log: InteractionLog, partition: int) -> np.ndarray:
    """Returns the mask of the partition's log rows that training read, as stored in `stage`.

    It includes the rows that were read only as history or for statistics. `log` is unused.
    """
    return get_stored_assignment(stage.read_columns(partition)).train_visible_mask
