"""What partitions report about their splits, and the record of trained rows that follows from it.

A *cutoff* separates the rows that a model has seen from those that must stay new to it. Cutoff 0
holds after training. Cutoff 1 holds after a reranker has been fitted on the validation rows too.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfreq.data.examples.splitters import SplitAssignment
from tfreq.data.examples.trained_rows import TrainedRows, hash_rows
from tfreq.data.log import IS_TARGET, InteractionLog, Split

# By cutoff index, the last split that a model has seen.
LAST_SEEN_SPLITS = Split.TRAIN, Split.VALID


class CutoffTimes(NamedTuple):
    """The times on both sides of a cutoff.

    Attributes:
        newest_seen: The time of the newest row that the model has seen, if there is one.
        oldest_held_out: The time of the oldest row that is still held out, or infinity.
    """

    newest_seen: float | None
    oldest_held_out: float

    @property
    def separates_rows(self) -> bool:
        """Whether all rows that a model has trained on are older than all held-out rows.

        It is False without timestamps or trained rows.
        """
        return self.newest_seen is not None and self.newest_seen < self.oldest_held_out


@dataclasses.dataclass(frozen=True)
class SplitSummary:
    """The splits of one partition, or of all of them, without their rows.

    Attributes:
        assignment: Has the description and the counts of unused rows, and empty arrays.
        sample_counts: By split.
        cutoff_times: By cutoff index.
        log_end_time: The time of the newest row, if there are times.
    """

    assignment: SplitAssignment
    sample_counts: dict[Split, int]
    cutoff_times: list[CutoffTimes]
    log_end_time: float | None


def summarize_splits(
    log: InteractionLog, assignment: SplitAssignment, with_validation: bool
) -> SplitSummary:
    """Returns one partition's sample counts by split, its unused row counts and its end time.

    The summary also has the timestamps of the newest training row and the oldest held-out row.
    `with_validation` adds a second such pair, for which validation rows count as trained on.
    """
    splits = assignment.splits
    seen_mask = assignment.train_visible_mask
    cutoff_times = [_find_cutoff_times(log, seen_mask, assignment.held_out_mask)]
    if with_validation:
        seen_mask |= splits == Split.VALID
        cutoff_times.append(_find_cutoff_times(log, seen_mask, splits == Split.TEST))
    return SplitSummary(
        assignment=assignment._replace(
            splits=splits[:0].copy(), vocabulary_mask=seen_mask[:0].copy()
        ),
        sample_counts={
            split: int(np.count_nonzero(splits == split.value))
            for split in (Split.TRAIN, Split.VALID, Split.TEST)
        },
        cutoff_times=cutoff_times,
        log_end_time=float(log.rows["time"].max()) if "time" in log.rows else None,
    )


def merge_split_summaries(summaries: Sequence[SplitSummary]) -> SplitSummary:
    """Merges the summaries of all partitions into that of the whole log."""
    unused_row_counts = collections.Counter[str]()
    sample_counts = collections.Counter[Split]()
    for summary in summaries:
        unused_row_counts.update(summary.assignment.unused_row_counts)
        sample_counts.update(summary.sample_counts)
    cutoff_times = [
        CutoffTimes(
            newest_seen=find_max_time(times.newest_seen for times in partition_times),
            oldest_held_out=min(times.oldest_held_out for times in partition_times),
        )
        for partition_times in zip(*(summary.cutoff_times for summary in summaries), strict=True)
    ]
    assignment = summaries[0].assignment._replace(unused_row_counts=unused_row_counts)
    if assignment.target_count is not None:
        target_count = sum(summary.assignment.target_count or 0 for summary in summaries)
        assignment = assignment._replace(target_count=target_count)
    return SplitSummary(
        assignment=assignment,
        sample_counts=dict(sample_counts),
        cutoff_times=cutoff_times,
        log_end_time=find_max_time(summary.log_end_time for summary in summaries),
    )


def hash_seen_rows(
    log: InteractionLog, assignment: SplitAssignment, cutoff_indices: Sequence[int]
) -> dict[int, np.ndarray]:
    """Returns the hashes of the log rows that are not held out, for each of `cutoff_indices`.

    They count as trained on, also if they are no sample. The result is a dict by index. Index 0
    excludes the validation and test rows. Index 1 excludes only the test rows, for a reranker that
    is fitted on the validation rows. Both exclude the rows of the held-out periods that do not
    meet `Source.target`, so that a refit trains on them.
    """
    hashes = hash_rows(log)
    splits = assignment.splits
    if IS_TARGET in log.rows:
        is_hidden = (splits == Split.NONE) & ~assignment.vocabulary_mask
        splits = np.where(is_hidden & ~log.rows[IS_TARGET], Split.TEST, splits)
    return {index: hashes[splits <= LAST_SEEN_SPLITS[index]] for index in cutoff_indices}


def build_trained_rows(
    cutoff: CutoffTimes, row_hashes: Sequence[np.ndarray], earlier_rows: TrainedRows | None
) -> TrainedRows:
    """Builds the record of the rows that a model has trained on, so that no test scores them.

    `cutoff` has the timestamps of the newest trained row and the oldest held-out row. If the first
    is earlier, the record is only that time. Otherwise it also has the sorted distinct row hashes.

    Args:
        row_hashes: Those of the seen rows of each partition. They are needed only if times do not
            separate the rows.
        earlier_rows: What the model had seen before.
    """
    if cutoff.separates_rows:
        return TrainedRows(cutoff.newest_seen)
    if earlier_rows and earlier_rows.row_hashes is not None:
        row_hashes = [*row_hashes, earlier_rows.row_hashes]
    hashes = np.concatenate(row_hashes)
    del row_hashes
    hashes.sort()  # `np.unique` would take six times the memory
    is_first = np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]
    return TrainedRows(cutoff.newest_seen, hashes[is_first])


def find_max_time(times: Iterable[float | None]) -> float | None:
    """Returns the largest of `times` that is not None, or None if there is none."""
    return max((time for time in times if time is not None), default=None)


def _find_cutoff_times(
    log: InteractionLog, seen_mask: np.ndarray, held_out_mask: np.ndarray
) -> CutoffTimes:
    """Finds the newest timestamp of the trained rows, and the oldest of the held-out rows.

    `seen_mask` and `held_out_mask` select those log rows. Without a time column or without such
    rows, they are None and infinity.
    """
    if "time" not in log.rows:
        return CutoffTimes(None, np.inf)
    times = log.rows["time"]
    newest_seen = None
    if seen_mask.any():
        newest_seen = float(np.max(times, where=seen_mask, initial=-np.inf))
    return CutoffTimes(newest_seen, float(np.min(times, where=held_out_mask, initial=np.inf)))
