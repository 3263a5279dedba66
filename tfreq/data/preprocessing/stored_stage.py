"""One stage of prepared data, while it is written: splits, vocabularies, totals and features."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, override

import numpy as np
import pyarrow as pa

from tfreq.data.examples.datasets import build_summary, find_test_start_time
from tfreq.data.examples.encoded_log import align_item_ids
from tfreq.data.examples.point_in_time_counts import estimate_serving_start
from tfreq.data.examples.recency import find_recency_period
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.splitters import SplitAssignment
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.examples.vocabulary_statistics import (
    VocabularyStatistics,
    compute_vocabulary_statistics,
)
from tfreq.data.id_normalization import resolve_id_aliases
from tfreq.data.log import InteractionLog, RowRole, Split
from tfreq.data.log_files import write_log
from tfreq.data.preprocessing.count_job import CountJob
from tfreq.data.preprocessing.directories import (
    PreparedDirectory,
    StageDirectory,
    combine_checksums,
)
from tfreq.data.preprocessing.executors import Executor
from tfreq.data.preprocessing.job import AssignedPartitions, PartitionFunction
from tfreq.data.preprocessing.manifest import StageManifest
from tfreq.data.preprocessing.merged_statistics import compute_merged_statistics
from tfreq.data.preprocessing.partitioning import Partitioning
from tfreq.data.preprocessing.precomputed_columns import (
    find_attribute_availability_times,
    store_precomputed_columns,
)
from tfreq.data.preprocessing.requirements import PreprocessingRequirements
from tfreq.data.preprocessing.split_summary import (
    SplitSummary,
    find_max_time,
    merge_split_summaries,
    summarize_splits,
)
from tfreq.data.preprocessing.stage_totals import TOTALS_FILE, StageTotals, write_totals
from tfreq.data.preprocessing.user_sample import SAMPLE_FILE, sample_users
from tfreq.data.time_range import TimeHistogram
from tfreq.data.vocabulary import lookup_ids


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageContext:
    """What the stages of one directory of prepared data have in common.

    Attributes:
        partitions: The indices of the partitions that have rows.
        shard_checksums: The checksum of each partition's shards.
        log_metadata: A log without rows, which says what was read and dropped.
        log_info: Is called with a line as each step begins.
    """

    executor: Executor
    directory: PreparedDirectory
    partitions: list[int]
    shard_checksums: list[int]
    partitioning: Partitioning
    log_metadata: InteractionLog
    requirements: PreprocessingRequirements
    max_eval_samples: int
    log_info: Callable[[str], None]


class StageResult(NamedTuple):
    """The schema and the manifest of a stage whose files have been written."""

    schema: Schema
    manifest: StageManifest


class _PartitionReport(NamedTuple):
    """What one partition reports when its rows have been assigned.

    Attributes:
        checksum: That of the files with the assignment.
        event_times: The times of the events that training sees.
        newest_impression_time: Among the impressions that training sees.
        serving_start_time: The time from which the largest staleness of the counts is measured.
        label_dependent_features: Only the first partition reports them.
    """

    splits: SplitSummary
    checksum: int
    event_times: TimeHistogram
    newest_impression_time: float | None
    serving_start_time: float
    test_start_time: float | None
    label_dependent_features: set[str]


class StoredStage(AssignedPartitions[StageResult]):
    """Stored partitions with the splits of one stage. Creating it assigns and stores the splits."""

    def __init__(
        self,
        context: StageContext,
        name: str,
        assign: PartitionFunction[SplitAssignment],
        base: Schema | None,
        with_validation: bool,
        assign_hashes_rows: bool,
    ) -> None:
        """Takes the arguments of `Partitions.assign_splits`."""
        self._context = context
        self._directory = StageDirectory(context.directory, name)
        self._base = base
        self._base_item_ids = base.catalog.ids if base else None
        assign_partition = functools.partial(
            _assign_partition,
            stage=self._directory,
            assign=assign,
            # The catalog can be large, so it is sent to the tasks only if they need it.
            base_item_ids=self._base_item_ids if assign_hashes_rows else None,
            with_validation=with_validation,
            first_partition=context.partitions[0],
        )
        self._reports = context.executor.map_tasks(assign_partition, context.partitions)
        self.summary = merge_split_summaries([report.splits for report in self._reports])

    @override
    def map[T](self, function: Callable[[InteractionLog, SplitAssignment], T]) -> list[T]:
        """Returns `function(log, assignment)` for each stored partition, computed by the executor.

        Item ids are first converted to their format (`7` for `7.0`) in the earlier model's schema,
        if there is one.
        """
        apply = functools.partial(
            _apply_to_partition, self._directory, self._base_item_ids, function
        )
        return self._context.executor.map_tasks(apply, self._context.partitions)

    @override
    def compute_vocabulary_statistics(self) -> VocabularyStatistics:
        """Returns the item and feature value counts of all partitions, to fit vocabularies on."""
        statistics, _ = self._statistics_and_item_totals
        return statistics

    @override
    def build_result(self, schema: Schema, trained_rows: TrainedRows) -> StageResult:
        """Writes the remaining files of the prepared data, and returns its schema and manifest.

        They hold the schema, the precomputed negatives and count features, the per-item counts, and
        the subset of users that is used for evaluation. Count features are past impression and
        click counts by item or feature value.
        """
        statistics, _ = self._statistics_and_item_totals
        # The stage's fingerprint depends on the order of these checksums.
        checksums = [*self._context.shard_checksums]
        checksums += [report.checksum for report in self._reports]
        checksums.append(self._directory.write_schema(schema))
        checksums += self._write_negatives_and_masks(schema, statistics)
        count_tables, count_checksums = self._write_count_features(schema)
        checksums += count_checksums
        totals = StageTotals(self._index_item_totals(schema), count_tables, trained_rows)
        checksums.append(write_totals(self._directory.get_path(TOTALS_FILE), totals))
        checksums.append(self._write_user_sample())
        test_start_times = [
            report.test_start_time for report in self._reports if report.test_start_time is not None
        ]
        manifest = StageManifest(
            sample_counts=self.summary.sample_counts,
            summary=build_summary(statistics.log, self.summary.assignment, schema),
            train_from_window=self.summary.assignment.train_from_window,
            trained_rows=trained_rows,
            test_start_time=min(test_start_times, default=None),
            max_staleness_seconds=self._max_staleness_seconds,
            fingerprint=f"{combine_checksums(checksums):08x}",
        )
        return StageResult(schema, manifest)

    @functools.cached_property
    def _statistics_and_item_totals(self) -> tuple[VocabularyStatistics, pa.Table]:
        """The counts to fit vocabularies on, and a table of per-item counts, over all partitions.

        Item ids have their format (`7` for `7.0`) in the earlier model's schema, if there is one.
        """
        context = self._context
        context.log_info("Counting items and feature values")
        event_times = TimeHistogram.merge(report.event_times for report in self._reports)
        statistics, item_totals = compute_merged_statistics(
            context.executor,
            self._directory,
            context.partitions,
            partitioning=context.partitioning,
            log_metadata=context.log_metadata,
            recency_period=find_recency_period(event_times) if event_times.row_count else None,
            label_dependent_features=self._reports[0].label_dependent_features,
        )
        if self._base:
            log = align_item_ids(self._base, statistics.log)
            statistics = dataclasses.replace(statistics, log=log)
        return statistics, item_totals

    @property
    def _newest_impression_time(self) -> float:
        """The timestamp of the newest impression that training may read, or 0 if there is none."""
        return find_max_time(report.newest_impression_time for report in self._reports) or 0.0

    @property
    def _max_staleness_seconds(self) -> float:
        """The largest simulated age of a training row's impression and click counts.

        It imitates outdated counts in serving, and is estimated on the first partition.
        """
        return self._newest_impression_time - self._reports[0].serving_start_time

    @property
    def _has_times(self) -> bool:
        """Whether the log has a time column."""
        return self.summary.log_end_time is not None

    @property
    def _has_labels(self) -> bool:
        """Whether the log has a label column."""
        return "label" in self._context.partitioning.plan.role_columns

    def _index_item_totals(self, schema: Schema) -> dict[str, np.ndarray]:
        """Returns each per-item count, such as popularity, as an array by catalog item index."""
        statistics, totals = self._statistics_and_item_totals
        catalog = schema.catalog
        item_indices = lookup_ids(statistics.log.items[: len(totals)], catalog.ids)
        return {
            name: np.bincount(item_indices, weights=totals[name], minlength=catalog.size)
            for name in totals.column_names
        }

    def _write_negatives_and_masks(
        self, schema: Schema, statistics: VocabularyStatistics
    ) -> Sequence[int]:
        """Stores presampled negatives and label-leakage masks. Returns the partitions' checksums.

        Negatives are stored if the task needs them and the log has timestamps but no labels. Masks
        are stored if an item attribute is suspected of label leakage. If neither applies, the
        result is empty. An attribute is suspected if it varies within an item in over 1% of the
        labeled training rows, or if its missing rate differs between clicks and non-clicks.
        """
        context = self._context
        requirements = context.requirements
        if self._has_labels or not self._has_times:
            requirements = requirements._replace(negative_count=0)
        if requirements.negative_count:
            context.log_info("Drawing negatives")
        elif not all(encoder.is_static for encoder in schema.get_encoders("item")):
            context.log_info("Finding the items' first rows")
        else:
            return []
        first_times = find_attribute_availability_times(statistics, schema)
        write = functools.partial(
            store_precomputed_columns, self._directory, requirements, first_times
        )
        return context.executor.map_tasks(write, context.partitions)

    def _write_count_features(self, schema: Schema) -> tuple[list[np.ndarray], list[int]]:
        """Computes and stores each row's point-in-time impression and click counts.

        A training row's counts are as of its timestamp minus a random delay, which simulates
        serving. Held-out log rows get only the optional real-time item counts. Returns the count
        tables at the end of training, and each partition's checksum. Both lists are empty if count
        features are off, or if the log lacks timestamps or labels.
        """
        context = self._context
        mode = context.requirements.count_mode
        if mode == "none" or not (self._has_times and self._has_labels):
            return [], []
        context.log_info("Computing the count features")
        count_job = CountJob(
            self._directory,
            context.partitions,
            sizes=schema.count_table_sizes,
            label_count=1 + len(schema.auxiliary_labels),
            live=mode == "live",
            max_staleness_seconds=self._max_staleness_seconds,
            end_time=self._newest_impression_time,
        )
        return count_job.run(context.executor)

    def _write_user_sample(self) -> int:
        """Writes the log of the subset of users that every worker loads, and returns its checksum.

        It has at least the whole first partition. Users are added until validation and test each
        have `max_eval_samples` samples, or all of theirs.
        """
        context = self._context
        held_out_counts = {
            split: min(self.summary.sample_counts[split], context.max_eval_samples)
            for split in (Split.VALID, Split.TEST)
        }
        sample = sample_users(self._directory, context.partitions, held_out_counts)
        return write_log(self._directory.get_path(SAMPLE_FILE), sample)


def _assign_partition(
    partition: int,
    *,
    stage: StageDirectory,
    assign: PartitionFunction[SplitAssignment],
    base_item_ids: pa.Array | None,
    with_validation: bool,
    first_partition: int,
) -> _PartitionReport:
    """Assigns one stored partition's rows to splits with `assign`, and writes the assignment.

    Returns its split summary, its checksum and statistics of its timestamps. Only `first_partition`
    also reports which features are suspected of label leakage. Item ids are first converted to
    their format (`7` for `7.0`) in `base_item_ids`, if given.
    """
    log = stage.parent.read_partition(partition)
    assignment = assign(_align_partition_item_ids(log, base_item_ids), partition)
    event_times = _select_training_times(log, assignment, RowRole.HISTORY)
    impression_times = _select_training_times(log, assignment, RowRole.TARGET)
    has_impressions = len(impression_times) > 0
    label_dependent_features = set()
    if partition == first_partition:
        statistics = compute_vocabulary_statistics(log, assignment.vocabulary_mask)
        label_dependent_features = statistics.label_dependent_features
    return _PartitionReport(
        splits=summarize_splits(log, assignment, with_validation),
        checksum=stage.write_assignment(partition, log, assignment),
        event_times=TimeHistogram.from_times(event_times),
        newest_impression_time=float(impression_times.max()) if has_impressions else None,
        serving_start_time=estimate_serving_start(impression_times) if has_impressions else 0.0,
        test_start_time=find_test_start_time(log, assignment),
        label_dependent_features=label_dependent_features,
    )


def _select_training_times(
    log: InteractionLog, assignment: SplitAssignment, role: RowRole
) -> np.ndarray:
    """Returns the timestamps of the log rows that training may read and that have the row `role`.

    A role says whether a row is a history event or a possible target. The result is empty without
    timestamps.
    """
    if "time" not in log.rows:
        return np.zeros(0)
    return log.rows["time"][assignment.train_visible_mask & log.get_role_mask(role)]


def _apply_to_partition[T](
    stage: StageDirectory,
    base_item_ids: pa.Array | None,
    function: Callable[[InteractionLog, SplitAssignment], T],
    partition: int,
) -> T:
    """Reads one stored partition, and returns `function(log, split assignment)` for it.

    `stage` is the directory of the split data. Item ids are first converted to their format (`7`
    for `7.0`) in `base_item_ids`, if given.
    """
    log, assignment = stage.read_partition(partition)
    return function(_align_partition_item_ids(log, base_item_ids), assignment)


def _align_partition_item_ids(
    log: InteractionLog, base_item_ids: pa.Array | None
) -> InteractionLog:
    """Returns `log` with its item ids rewritten to their spelling in `base_item_ids`, if given.

    Shards keep the ids as the log has them, but a row's hash depends on its item id's format.
    """
    if base_item_ids is None:
        return log
    return dataclasses.replace(log, items=resolve_id_aliases(log.items, base_item_ids))
