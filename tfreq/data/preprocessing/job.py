"""The steps of preprocessing, for any list of partitions. A log in memory is a list of one."""

import abc
import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from tfreq.data.examples.samples import SPLIT_NAMES
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.schema_fitting import build_schema
from tfreq.data.examples.split_assigner import SplitAssigner, check_update_size
from tfreq.data.examples.splitters import SplitAssignment, Splitter
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.examples.vocabulary_statistics import VocabularyStatistics
from tfreq.data.log import InteractionLog, Split
from tfreq.data.preprocessing import target_checks
from tfreq.data.preprocessing.manifest import REFIT, TESTED
from tfreq.data.preprocessing.split_summary import (
    SplitSummary,
    build_trained_rows,
    hash_seen_rows,
)
from tfreq.errors import TooFewRowsError

# Computes a value for the rows of one partition, from its log and its index.
type PartitionFunction[T] = Callable[[InteractionLog, int], T]


class AssignedPartitions[R](abc.ABC):
    """Partitions whose rows have been assigned to splits, for one stage of a run.

    Attributes:
        summary: The splits of all partitions.
    """

    summary: SplitSummary

    @abc.abstractmethod
    def map[T](self, function: Callable[[InteractionLog, SplitAssignment], T]) -> list[T]:
        """Returns `function(log, split assignment)` for each partition (subset of users)."""

    @abc.abstractmethod
    def compute_vocabulary_statistics(self) -> VocabularyStatistics:
        """Counts the items and feature values in the rows that vocabularies are fitted on.

        The counts cover all partitions.
        """

    @abc.abstractmethod
    def build_result(self, schema: Schema, trained_rows: TrainedRows) -> R:
        """Encodes the split log with `schema`, and returns it as a dataset or as stored files.

        `trained_rows`, the record of the rows that a model will train on, is kept in the result.
        """


class Partitions[R](abc.ABC):
    """A log that is divided by user. `R` is the result of a stage: a dataset, or stored files.

    Attributes:
        is_divided: Whether a partition may lack rows that other partitions have.
    """

    is_divided: bool

    @abc.abstractmethod
    def describe(self) -> list[str]:
        """Returns summary lines on how many rows of the log were read and dropped."""

    @abc.abstractmethod
    def fit_splitter(self, splitter: Splitter | None, split_after: float | None) -> Splitter | None:
        """Returns a splitter that splits each partition (user subset) as it would the whole log.

        Global parameters, such as the split timestamps, come from the rows after the time
        `split_after`. A `splitter` of None means the default one.
        """

    @abc.abstractmethod
    def assign_splits(
        self,
        stage_name: str,
        assign: PartitionFunction[SplitAssignment],
        base: Schema | None,
        with_validation: bool,
        assign_hashes_rows: bool = False,
    ) -> AssignedPartitions[R]:
        """Assigns the rows of each partition (subset of users) to splits with `assign`.

        `stage_name` is `TESTED`, for a training with held-out rows, or `REFIT`. A refit is further
        training after the test, with no held-out rows.

        Args:
            base: An earlier schema, in whose format the item ids are rewritten before any row
                is hashed.
            with_validation: Whether to also record the time boundary between validation and test.
            assign_hashes_rows: Whether `assign` hashes rows, and so needs the rewritten ids.
        """

    @abc.abstractmethod
    def create_trained_mask_function(
        self, tested_rows: TrainedRows
    ) -> PartitionFunction[np.ndarray]:
        """Returns a function `(log, partition) -> mask` of the rows that a model has trained on.

        `tested_rows` is the record of those rows, from before the model's refit.
        """


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreprocessingJob[R]:
    """Assigns the splits, records the trained rows, fits the schema and builds a stage's result.

    Attributes:
        clicks_only: Whether an impression that was not clicked is no target. A reranker is fitted
            on the validation rows of such a task, so these are recorded too.
        splitter, replay, min_count, recommend_new_items: The settings of `Data`.
    """

    partitions: Partitions[R]
    clicks_only: bool
    splitter: Splitter | None
    replay: float
    min_count: int
    recommend_new_items: bool

    def prepare_training(
        self,
        base: Schema | None = None,
        split_after: float | None = None,
        parent_rows: TrainedRows | None = None,
        check_sizes: bool = False,
    ) -> R:
        """Splits the log, fits the schema, and builds the training, validation and test data.

        Returns a `Dataset` for a log in memory, or the schema and manifest of the stored files.

        Args:
            base: The schema of a warm start's parent, whose ids are kept.
            split_after: If set, only the rows after this time are split.
            parent_rows: What the parent has learned from. Their end replaces `split_after`, and
                none of them is held out.
            check_sizes: Whether to raise `TooFewRowsError` early if a split is too small.
        """
        split_after = get_split_start(split_after, parent_rows)
        assign = functools.partial(
            _assign_for_training,
            splitter=self.partitions.fit_splitter(self.splitter, split_after),
            clicks_only=self.clicks_only,
            is_partition=self.partitions.is_divided,
            split_after=split_after,
            replay=self.replay,
            parent_rows=parent_rows,
        )
        stage = self.partitions.assign_splits(
            TESTED,
            assign,
            base,
            with_validation=self.clicks_only,
            assign_hashes_rows=parent_rows is not None and parent_rows.row_hashes is not None,
        )
        held_out_splits = Split.VALID, Split.TEST
        if splits := target_checks.find_splits_without_targets(stage.summary, held_out_splits):
            value_counts = stage.map(target_checks.count_event_values)
            raise target_checks.build_no_targets_error(stage.summary, splits, value_counts)
        if check_sizes:
            self._check_split_sizes(stage.summary, is_warm_start=parent_rows is not None)
        records = _record_trained_rows(stage, parent_rows)
        trained_rows = dataclasses.replace(
            records[0],
            log_end_time=stage.summary.log_end_time,
            split_after=split_after,
            with_validation=records[1] if self.clicks_only else None,
        )
        return stage.build_result(self._fit_schema(stage, base), trained_rows)

    def prepare_refit(self, schema: Schema, tested_rows: TrainedRows, all_rows: bool) -> R:
        """Builds the data for a refit: further training after the test, with no held-out rows.

        The vocabularies of `schema` are extended from all log rows, and keep their ids. Unless
        `all_rows`, only the targets that the model has not trained on, such as the former
        validation and test targets, become samples. Returns a `Dataset` for a log in memory, or the
        schema and manifest of the stored files.

        Args:
            schema, tested_rows: Those of the tested model.
            all_rows: Whether all rows train, or only those that the model has not trained on.
        """
        stage, trained_rows = self.assign_refit_splits(schema, tested_rows, all_rows)
        return stage.build_result(self._fit_schema(stage, schema), trained_rows)

    def assign_refit_splits(
        self, base: Schema | None, tested_rows: TrainedRows, all_rows: bool
    ) -> tuple[AssignedPartitions[R], TrainedRows]:
        """Assigns targets to the training split for a refit, which has no held-out rows.

        Unless `all_rows`, the rows in `tested_rows`, which the model has already trained on, are
        left out. Returns the assigned partitions, and a record that marks all rows as trained on.
        Item ids are converted to their format (`7` for `7.0`) in the schema `base`. A refit is
        further training after the test.
        """
        partitions = self.partitions
        find_excluded = None if all_rows else partitions.create_trained_mask_function(tested_rows)
        assign = functools.partial(
            _assign_for_refit,
            clicks_only=self.clicks_only,
            is_partition=partitions.is_divided,
            find_excluded=find_excluded,
        )
        stage = partitions.assign_splits(REFIT, assign, base, with_validation=False)
        (trained_rows,) = _record_trained_rows(stage, tested_rows)
        return stage, dataclasses.replace(
            trained_rows, log_end_time=trained_rows.end_time, is_refit=True
        )

    def _fit_schema(self, stage: AssignedPartitions[R], base: Schema | None) -> Schema:
        """Fits the schema to the split log `stage`, keeping the ids of the schema `base`."""
        statistics = stage.compute_vocabulary_statistics()
        cutoff = stage.summary.cutoff_times[0]
        return build_schema(
            statistics,
            self.min_count,
            base,
            self.recommend_new_items,
            cutoff_time=cutoff.newest_seen,
            held_out_time=cutoff.oldest_held_out,
        )

    def _check_split_sizes(self, summary: SplitSummary, is_warm_start: bool) -> None:
        """Raises `TooFewRowsError` if a split is empty, or too small to test a warm start."""
        if is_warm_start:
            check_update_size(summary.sample_counts)
        for split, count in summary.sample_counts.items():
            if not count:
                cause = f"The log is too small: it has no {SPLIT_NAMES[split]} sample."
                lines = [cause, *self.partitions.describe(), *summary.assignment.summary]
                raise TooFewRowsError("\n".join(lines))


def get_split_start(split_after: float | None, parent_rows: TrainedRows | None) -> float | None:
    """Returns the time after which rows are split, or None to split all rows.

    For a warm start, it is the time of the newest row that the parent model has trained on, from
    `parent_rows`. Otherwise it is `split_after`.
    """
    return parent_rows.end_time if parent_rows else split_after


def _record_trained_rows(
    stage: AssignedPartitions, earlier_rows: TrainedRows | None
) -> list[TrainedRows]:
    """Returns records of the rows that a model trains on, so that no later test scores them.

    The first covers the log rows of `stage` outside its validation and test splits, also those that
    are only history. If the splits were assigned `with_validation`, for a reranker, a second one
    adds the validation rows. A record has the newest timestamp that training reads. Unless that
    precedes all held-out rows, it also has row hashes, merged with any of `earlier_rows`.
    """
    cutoffs = stage.summary.cutoff_times
    indices = [index for index, cutoff in enumerate(cutoffs) if not cutoff.separates_rows]
    hashes = stage.map(functools.partial(hash_seen_rows, cutoff_indices=indices)) if indices else []
    return [
        build_trained_rows(
            cutoff,
            row_hashes=[by_cutoff.pop(index) for by_cutoff in hashes if index in by_cutoff],
            earlier_rows=earlier_rows,
        )
        for index, cutoff in enumerate(cutoffs)
    ]


def _assign_for_training(
    log: InteractionLog,
    partition: int,
    *,
    splitter: Splitter | None,
    clicks_only: bool,
    is_partition: bool,
    split_after: float | None,
    replay: float,
    parent_rows: TrainedRows | None,
) -> SplitAssignment:
    """Assigns the rows of one partition to the training, validation and test splits.

    A partition holds the log rows of a subset of the users. The index `partition` is unused.
    """
    assigner = SplitAssigner(log, splitter, clicks_only, is_partition)
    return assigner.assign_for_training(split_after, replay, parent_rows)


def _assign_for_refit(
    log: InteractionLog,
    partition: int,
    *,
    clicks_only: bool,
    is_partition: bool,
    find_excluded: PartitionFunction[np.ndarray] | None,
) -> SplitAssignment:
    """Assigns all targets of one partition to the training split, for a refit.

    If given, `find_excluded(log, partition)` returns a mask of rows that get no split. A refit is
    further training after the test, with no held-out rows.
    """
    assignment = SplitAssigner(log, None, clicks_only, is_partition).assign_for_refit()
    if find_excluded:
        assignment.splits[find_excluded(log, partition)] = Split.NONE
    return assignment
