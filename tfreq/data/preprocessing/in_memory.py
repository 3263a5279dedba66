"""A log in memory as the only partition of a preprocessing job. Nothing here touches a disk."""

import dataclasses
from collections.abc import Callable
from typing import override

import numpy as np

from tfreq.data.examples.datasets import build_dataset
from tfreq.data.examples.encoded_log import EncodedLog, align_item_ids
from tfreq.data.examples.samples import Dataset
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.splitters import SplitAssignment, Splitter
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.examples.vocabulary_statistics import (
    VocabularyStatistics,
    compute_vocabulary_statistics,
)
from tfreq.data.log import InteractionLog
from tfreq.data.preprocessing.job import AssignedPartitions, PartitionFunction, Partitions
from tfreq.data.preprocessing.split_summary import SplitSummary, summarize_splits


@dataclasses.dataclass
class InMemoryPartitions(Partitions[Dataset]):
    """A whole log as one partition. The result of a stage is its dataset."""

    log: InteractionLog
    max_eval_samples: int
    is_divided = False

    @override
    def describe(self) -> list[str]:
        """Returns summary lines on how many rows of the log were read and dropped."""
        return self.log.describe()

    @override
    def fit_splitter(self, splitter: Splitter | None, split_after: float | None) -> Splitter | None:
        """Returns `splitter` unchanged, because it fits itself when it assigns a whole log."""
        return splitter

    @override
    def assign_splits(
        self,
        stage_name: str,
        assign: PartitionFunction[SplitAssignment],
        base: Schema | None,
        with_validation: bool,
        assign_hashes_rows: bool = False,
    ) -> AssignedPartitions[Dataset]:
        """Assigns the log's rows to splits with `assign`, and returns the log with that assignment.

        Item ids are first converted to their format (`7` for `7.0`) in the earlier schema `base`,
        if given. `with_validation` also records the time boundary between validation and test rows.
        `stage_name` and `assign_hashes_rows` are unused.
        """
        log = align_item_ids(base, self.log) if base else self.log
        assignment = assign(log, 0)
        summary = summarize_splits(log, assignment, with_validation)
        return _AssignedLog(log, assignment, summary, self.max_eval_samples)

    @override
    def create_trained_mask_function(
        self, tested_rows: TrainedRows
    ) -> PartitionFunction[np.ndarray]:
        """Returns a function `(log, partition) -> mask` of the rows that a model has trained on.

        `tested_rows` is the model's record of those rows, which identifies them by time or by hash.
        """
        return lambda log, _: tested_rows.compute_trained_mask(log)


@dataclasses.dataclass
class _AssignedLog(AssignedPartitions[Dataset]):
    """A log in memory with the splits of one stage."""

    log: InteractionLog
    assignment: SplitAssignment
    summary: SplitSummary
    max_eval_samples: int

    @override
    def map[T](self, function: Callable[[InteractionLog, SplitAssignment], T]) -> list[T]:
        """Returns `[function(log, assignment)]`, because a log in memory is a single partition."""
        return [function(self.log, self.assignment)]

    @override
    def compute_vocabulary_statistics(self) -> VocabularyStatistics:
        """Counts the items and feature values in the rows that vocabularies are fitted on."""
        return compute_vocabulary_statistics(self.log, self.assignment.vocabulary_mask)

    @override
    def build_result(self, schema: Schema, trained_rows: TrainedRows) -> Dataset:
        """Encodes the log with `schema`, and builds its dataset."""
        encoded = EncodedLog.from_log(self.log, schema)
        return build_dataset(encoded, self.assignment, trained_rows, self.max_eval_samples)
