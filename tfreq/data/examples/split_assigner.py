"""Assigns rows to splits, given a splitter and what an earlier model has already seen.

Training, evaluation and the TFX pipeline all use this module, so they hold out the same rows.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from tfreq.data.examples import histories
from tfreq.data.examples.splitters import (
    LeaveOneOut,
    NoSplit,
    SplitAssignment,
    Splitter,
    choose_default_splitter,
)
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import IS_TARGET, InteractionLog, RowRole, Split
from tfreq.data.times import format_time
from tfreq.errors import TfreqError, TooFewRowsError

# With fewer test samples, an interval cannot show that a warm start is better than its parent.
MIN_UPDATE_TEST_SAMPLES = 30


@dataclasses.dataclass(frozen=True)
class SplitAssigner:
    """Assigns the rows of one log, or of one partition, to the splits.

    Attributes:
        splitter: None chooses one by the columns of the log.
        clicks_only: Whether an impression that was not clicked is no target.
        is_partition: Whether the log has only a subset of the users, and so may lack targets.
    """

    log: InteractionLog
    splitter: Splitter | None
    clicks_only: bool
    is_partition: bool = False

    @property
    def splits_by_time(self) -> bool:
        """Whether rows are split by global time: the log has times and no predefined split files.

        It is False with `LeaveOneOut`.
        """
        rows = self.log.rows
        return "time" in rows and "part" not in rows and not isinstance(self.splitter, LeaveOneOut)

    def assign_for_training(
        self, split_after: float | None, replay: float, parent_rows: TrainedRows | None
    ) -> SplitAssignment:
        """Assigns the rows to the training, validation and test splits.

        `replay` applies only with `split_after` and a log with timestamps. Held-out log rows that
        are in `parent_rows` move to the training split.

        Args:
            split_after: If set, only the rows after this time are split.
            replay: How many of the older samples train beside each new one.
            parent_rows: What the parent of a warm start has seen. These rows are never held out.
        """
        assignment = self._apply_splitter(self.splitter, split_after, replay)
        if not parent_rows:
            return assignment
        is_trained = assignment.held_out_mask & parent_rows.compute_trained_mask(self.log)
        return _move_trained_rows(assignment, is_trained, Split.TRAIN)

    def assign_for_refit(self) -> SplitAssignment:
        """Assigns all log rows that can be targets to the training split.

        A refit is further training after the test, with no held-out rows.
        """
        return self._apply_splitter(NoSplit(Split.TRAIN))

    def assign_for_testing(
        self, trained_rows: TrainedRows, check_rows: bool = True
    ) -> SplitAssignment:
        """Assigns the rows for the test of a trained model.

        With a split by global time, the test rows are the targets newer than the model's whole log,
        if any log row is. Otherwise they are the splitter's test split, except that log rows with
        their own history column and no split files are all tested. `trained_rows` records the log
        rows that the model has trained on.

        Args:
            check_rows: Whether to leave out the rows that the model has trained on.
        """
        assignment = self._assign_test_rows(trained_rows)
        if not check_rows:
            return assignment
        is_trained = assignment.held_out_mask & trained_rows.compute_trained_mask(self.log)
        if reranker_rows := trained_rows.with_validation:
            is_test = assignment.splits == Split.TEST
            is_trained |= is_test & reranker_rows.compute_trained_mask(self.log)
        return _move_trained_rows(assignment, is_trained, Split.NONE)

    def _assign_test_rows(self, trained_rows: TrainedRows) -> SplitAssignment:
        """Chooses the test rows for a trained model, without excluding rows that it has trained on.

        With a split by time, they are the rows newer than the model's whole log, if there are any.
        Otherwise the splitter decides, except that pre-joined examples without split files are all
        tested. A pre-joined example is a log row that comes with its own history.
        """
        rows = self.log.rows
        log_end_time = trained_rows.log_end_time
        if self.splits_by_time and log_end_time is not None and rows["time"].max() > log_end_time:
            return self._apply_splitter(NoSplit(Split.TEST), log_end_time)
        split_after = None if trained_rows.is_refit else trained_rows.split_after
        if "window" in rows and "part" not in rows:  # pre-joined examples cannot be split
            return self._apply_splitter(NoSplit(Split.TEST), split_after)
        return self._apply_splitter(self.splitter, split_after)

    def _apply_splitter(
        self, splitter: Splitter | None, split_after: float | None = None, replay: float = 0
    ) -> SplitAssignment:
        """Assigns the possible targets after the time `split_after` to splits with `splitter`.

        None selects the default splitter. For each new training row, up to `replay` random older
        targets also train. `split_after` and `replay` are ignored for a log without timestamps. The
        result counts the unused rows by reason. Raises if there is no target to split, unless the
        log is only one partition.
        """
        log = self.log
        target_mask, excluded_counts = find_targets(log, self.clicks_only)
        new_mask = select_new_rows(log, target_mask, split_after)
        if not self.is_partition:
            check_targets(bool(target_mask.any()), bool(new_mask.any()), split_after)
        assignment = (splitter or choose_default_splitter(log)).assign(log, new_mask)
        if IS_TARGET in log.rows:
            assignment, is_excluded = self._exclude_non_targets(assignment, target_mask)
            excluded_counts["that are no targets"] = int(is_excluded.sum())
            target_mask &= ~is_excluded
        if split_after is not None and "time" in log.rows:
            _replay_old_targets(assignment, target_mask & ~new_mask, replay)
            suffix = f" (of the rows after {format_time(split_after)})"
            assignment = assignment._replace(description=assignment.description + suffix)
        is_left_out = target_mask & (assignment.splits == Split.NONE)
        excluded_counts["that the split leaves out"] = int(is_left_out.sum())
        unused_row_counts = {
            f"{reason} are not used as samples": count for reason, count in excluded_counts.items()
        }
        return assignment._replace(unused_row_counts=unused_row_counts)

    def _exclude_non_targets(
        self, assignment: SplitAssignment, row_mask: np.ndarray
    ) -> tuple[SplitAssignment, np.ndarray]:
        """Takes rows that do not meet `Source.target` out of the splits.

        Held-out ones are also hidden from training and vocabularies, as are the rows of a held-out
        basket that are no samples. The others stay training samples with `clicks_only`, and are
        otherwise only history.

        Returns:
            The new assignment, and the mask of the rows in `row_mask` that can be no samples.
        """
        is_target = self.log.rows[IS_TARGET]
        baskets = np.cumsum(self.log.mark_timestamp_group_starts(), dtype="int32")
        in_held_out_basket = np.bincount(baskets, assignment.held_out_mask).astype(bool)[baskets]
        is_excluded = (assignment.held_out_mask if self.clicks_only else row_mask) & ~is_target
        assignment.splits[is_excluded] = Split.NONE
        is_hidden = in_held_out_basket & (assignment.splits == Split.NONE)
        assignment = assignment._replace(
            vocabulary_mask=assignment.vocabulary_mask & ~is_hidden,
            target_count=int(np.sum(row_mask & is_target)),
        )
        return assignment, is_excluded


def find_targets(log: InteractionLog, clicks_only: bool) -> tuple[np.ndarray, dict[str, int]]:
    """Returns a mask of the rows that can be targets, and the number of other rows by reason.

    History-only rows are excluded, and so are non-clicks if `clicks_only`. With `clicks_only` or
    without labels, so are repeats of an item at the same user and time.
    """
    target_mask = log.get_role_mask(RowRole.TARGET)
    excluded_counts = {"that are only history": int(np.sum(~target_mask))}
    if clicks_only and "label" in log.rows:
        excluded_counts["without a click"] = int(np.sum(target_mask & (log.rows["label"] == 0)))
        target_mask &= log.rows["label"] > 0
    if clicks_only or "label" not in log.rows:
        is_duplicate = histories.find_basket_duplicates(log, target_mask)
        excluded_counts["whose item is in their basket twice"] = int(is_duplicate.sum())
        target_mask &= ~is_duplicate
    return target_mask, excluded_counts


def select_new_rows(
    log: InteractionLog, row_mask: np.ndarray, split_after: float | None
) -> np.ndarray:
    """Returns `row_mask` without the rows up to the time `split_after`, if there are timestamps."""
    if split_after is None or "time" not in log.rows:
        return row_mask
    return row_mask & (log.rows["time"] > split_after)


def subsample_users(users: np.ndarray, row_mask: np.ndarray, row_count: int) -> np.ndarray:
    """Subsamples `row_mask` to about `row_count` rows, by keeping a fixed random set of users.

    Whole users are kept, so that the GAUC is that of random users. `users` must be sorted.
    """
    user_row_counts = np.bincount(users[row_mask], minlength=users[-1] + 1)
    order = np.random.default_rng(0).permutation(len(user_row_counts))
    earlier_row_counts = np.cumsum(user_row_counts[order]) - user_row_counts[order]
    user_mask = np.zeros(len(user_row_counts), dtype=bool)
    user_mask[order] = earlier_row_counts < row_count
    return row_mask & user_mask[users]


def check_targets(has_targets: bool, has_new_targets: bool, split_after: float | None) -> None:
    """Raises if a log has no target, or none after the time `split_after`."""
    if not has_targets:
        raise TfreqError(
            "The log has no row that can be a target: all rows are only history, or have no "
            "click. Check --column label."
        )
    if not has_new_targets and split_after is not None:
        raise TooFewRowsError(
            "No row is newer than the last one that the run has seen, of "
            f"{format_time(split_after)}."
        )


def check_update_size(sample_counts: Mapping[Split, int]) -> None:
    """Raises `TooFewRowsError` if the new rows of a warm start give too few samples.

    No split may be empty, and the test split needs `MIN_UPDATE_TEST_SAMPLES`.
    """
    if not all(sample_counts.values()) or sample_counts[Split.TEST] < MIN_UPDATE_TEST_SAMPLES:
        raise TooFewRowsError(
            f"The new rows give {sample_counts[Split.VALID]:,} validation and "
            f"{sample_counts[Split.TEST]:,} test samples, but an update needs at least 1 and "
            f"{MIN_UPDATE_TEST_SAMPLES}."
        )


def _replay_old_targets(assignment: SplitAssignment, old_mask: np.ndarray, replay: float) -> None:
    """Adds random rows of `old_mask` to the training split, in place, as warm-start replay data.

    Their number is `replay` times the number of training rows, or all of them if there are fewer.
    """
    old_rows = np.flatnonzero(old_mask)
    count = min(round(replay * np.sum(assignment.splits == Split.TRAIN)), len(old_rows))
    assignment.splits[np.random.default_rng(0).choice(old_rows, count, replace=False)] = Split.TRAIN


def _move_trained_rows(
    assignment: SplitAssignment, is_trained: np.ndarray, split: Split
) -> SplitAssignment:
    """Reassigns held-out rows that the model has already trained on to `split`, in place.

    `is_trained` is their mask. Returns `assignment` with their number in `unused_row_counts`.

    `assignment.splits` has the split of each log row. `Split.NONE` means that it is no sample.
    """
    assignment.splits[is_trained] = split
    count = {"that the model has trained on are not scored": int(is_trained.sum())}
    return assignment._replace(unused_row_counts={**assignment.unused_row_counts, **count})
