"""Splitters, which decide which rows are training, validation and test targets.

Checkpoints store an assignment's summary as part of the dataset's identity, so the wording of the
descriptions is fixed.
"""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np

from tfreq.data.log import InteractionLog, Split, count_later_rows
from tfreq.data.times import format_time, parse_iso_time
from tfreq.errors import TfreqError, TooFewRowsError

# With only training and test files, the training rows from this quantile of their times validate.
VALIDATION_START_QUANTILE = 0.9


class SplitAssignment(NamedTuple):
    """The split of each row of a log.

    Attributes:
        splits: `[rows]`, the split that each row is a target of.
        vocabulary_mask: `[rows]`, whether vocabularies and statistics are taken from the row.
        description: How the rows were split.
        train_from_window: Whether a training history starts at its user's first training target.
        unused_row_counts: The number of rows that are in no split, by the clause that says why.
        target_count: The number of rows that meet `Source.target`, or None if that is unset.
    """

    splits: np.ndarray
    vocabulary_mask: np.ndarray
    description: str
    train_from_window: bool = False
    unused_row_counts: Mapping[str, int] = MappingProxyType({})
    target_count: int | None = None

    @property
    def summary(self) -> list[str]:
        """The lines that describe the split and its unused rows."""
        counts = self.unused_row_counts
        notes = [f"{count:,} rows {reason}" for reason, count in counts.items() if count]
        if self.target_count is not None:
            notes.insert(0, f"{self.target_count:,} rows are targets")
        return [f"Split {self.description}", *notes]

    @property
    def train_visible_mask(self) -> np.ndarray:
        """The mask of the log rows that training may read, as targets, history or statistics.

        These are the rows that vocabularies are fitted on, without any validation or test target.
        """
        return self.vocabulary_mask & (self.splits <= Split.TRAIN)

    @property
    def held_out_mask(self) -> np.ndarray:
        """The mask of the validation and test targets."""
        return self.splits > Split.TRAIN


class Splitter(Protocol):
    """A rule that divides the rows of a log into training, validation and test targets."""

    def assign(self, log: InteractionLog, target_mask: np.ndarray) -> SplitAssignment:
        """Assigns each row in `target_mask` to a split, or to none."""


def fit_splitter(splitter: Splitter, log: InteractionLog, target_mask: np.ndarray) -> Splitter:
    """Returns `splitter` with its global parameters, such as the split times, fixed from `log`.

    The result splits any subset of the users consistently. Only `TimeSplit` and `PredefinedSplit`
    need fitting; others are returned unchanged.

    Args:
        log: The whole log, or a sample of its rows.
    """
    if isinstance(splitter, TimeSplit | PredefinedSplit):
        return splitter.fit(log, target_mask)
    return splitter


def choose_default_splitter(log: InteractionLog) -> Splitter:
    """Returns `PredefinedSplit` for train/test files, else `TimeSplit`, else `LeaveOneOut`.

    `TimeSplit` needs a time column. Raises `TfreqError` for pre-joined examples (rows that come
    with their own history) without such files.
    """
    if "part" in log.rows:
        return PredefinedSplit()
    if "window" in log.rows:
        raise TfreqError(
            "Pre-joined examples cannot be split, because the history of one example may hold the "
            "target of another. Pass a directory that has them in files named train, valid and "
            "test. If the rows are plain events, pass --column history= to ignore that column."
        )
    return TimeSplit() if "time" in log.rows else LeaveOneOut()


@dataclasses.dataclass(frozen=True)
class PredefinedSplit:
    """Takes the splits from files named train, valid and test. Of two splits, the second tests.

    Attributes:
        split_count: The number of splits that the files have. None until `fit` is called.
        validation_start_time: With two splits, the time from which the rows of the first validate.
            It is infinite if times cannot separate them.
    """

    split_count: int | None = None
    validation_start_time: float = np.inf

    def fit(self, log: InteractionLog, target_mask: np.ndarray) -> "PredefinedSplit":
        """Returns a splitter with the number of splits in the files, and a validation start time.

        The time is the `VALIDATION_START_QUANTILE` of the training targets' times. It is used if
        the files have only two splits, and is infinite if timestamps cannot separate the rows.
        """
        file_splits = log.rows["part"]
        split_count = len(np.unique(file_splits))
        if "time" in log.rows:
            times = log.rows["time"][target_mask & (file_splits == Split.TRAIN)]
            if len(times):
                start_time = float(np.quantile(times, VALIDATION_START_QUANTILE, method="higher"))
                if start_time > times.min():
                    return PredefinedSplit(split_count, start_time)
        return PredefinedSplit(split_count)

    def assign(self, log: InteractionLog, target_mask: np.ndarray) -> SplitAssignment:
        """Assigns each log row in `target_mask` to the split that its file's name gives it.

        If the files have only two splits, the second is the test split, and the validation split is
        taken from the training file.
        """
        if self.split_count is None:
            return self.fit(log, target_mask).assign(log, target_mask)
        splits = log.rows["part"]
        description = "as the files are named"
        if self.split_count == 2:
            in_first_split = splits == Split.TRAIN
            is_validation, rule = self._select_validation_rows(log, target_mask & in_first_split)
            first_splits = np.where(is_validation, Split.VALID, Split.TRAIN)
            splits = np.where(in_first_split, first_splits, Split.TEST)
            description += f": the second part tests, and of the first, {rule}"
        return SplitAssignment(
            _mask_splits(splits, target_mask), splits == Split.TRAIN, description
        )

    def _select_validation_rows(
        self, log: InteractionLog, train_mask: np.ndarray
    ) -> tuple[np.ndarray, str]:
        """Selects validation rows for files that have none. Returns their mask and a description.

        They are the rows from `validation_start_time`, if it is finite; else every tenth user, for
        a log with labels or pre-joined histories; else each user's last of at least two events.
        """
        start_time = self.validation_start_time
        if start_time < np.inf:
            rule = f"the rows from {format_time(start_time)} validate"
            return log.rows["time"] >= start_time, rule
        if "label" in log.rows or "window" in log.rows:
            return log.rows["user"] % 10 == 9, "every tenth user validates"
        later_counts, can_hold_out = _count_later_targets(log, train_mask, held_out_count=1)
        return (later_counts == 0) & can_hold_out, "each user's last event validates"


@dataclasses.dataclass(frozen=True)
class TimeSplit:
    """Splits all users' events on one timeline. This is the default for a log with times.

    Args:
        valid_share: The fraction of the events in the validation split. They come just before
            those of the test split.
        test_share: The fraction of the events in the test split, which has the newest ones.
    """

    valid_share: float = 0.1
    test_share: float = 0.1

    def assign(self, log: InteractionLog, target_mask: np.ndarray) -> SplitAssignment:
        """Assigns each target to a split by the quantile of its time."""
        return self.fit(log, target_mask).assign(log, target_mask)

    def fit(self, log: InteractionLog, target_mask: np.ndarray) -> "TimestampSplitter":
        """Returns a splitter with the timestamps at which validation and test begin in `log`.

        They are quantiles of the timestamps in `target_mask`, moved if a split would be empty.
        Raises `TfreqError` for invalid split fractions, or fewer than 3 distinct timestamps.
        """
        held_out_fraction = self.valid_share + self.test_share
        if min(self.valid_share, self.test_share) <= 0 or held_out_fraction >= 1:
            raise TfreqError(
                f"The validation and test shares must be positive and sum to less than 1: {self}."
            )
        times = _get_times(log, self)[target_mask]
        quantiles = [1 - held_out_fraction, 1 - self.test_share]
        start_times = np.quantile(times, quantiles, method="higher", overwrite_input=True)
        splitter = TimestampSplitter(*start_times.tolist())
        if times.min() < splitter.validation_start_time < splitter.test_start_time:
            return splitter
        return _adjust_for_coarse_times(splitter, np.unique(times))


@dataclasses.dataclass(frozen=True)
class TimestampSplitter:
    """Splits all users' events at two fixed times, in seconds."""

    validation_start_time: float
    test_start_time: float

    def assign(self, log: InteractionLog, target_mask: np.ndarray) -> SplitAssignment:
        """Assigns each target to the split that its time falls in."""
        times = log.rows["time"]
        splits = (times >= self.validation_start_time).astype("int8")
        splits += times >= self.test_start_time
        description = (
            f"by time: validation from {format_time(self.validation_start_time)}, "
            f"test from {format_time(self.test_start_time)}"
        )
        return SplitAssignment(
            _mask_splits(splits, target_mask), splits == Split.TRAIN, description
        )


@dataclasses.dataclass(frozen=True)
class LeaveOneOut:
    """Tests on each user's last event or basket, and validates on the one before it.

    This is the default for a log without times.

    Args:
        window: If set, training uses only each user's last `window` training events.
        all_items_known: Every item of the log gets an embedding, also one that occurs only in
            held-out rows. HyTiFRec's protocol does this.
    """

    window: int | None = None
    all_items_known: bool = False

    def assign(self, log: InteractionLog, target_mask: np.ndarray) -> SplitAssignment:
        """Assigns each target to a split by leave-one-out.

        A user's last timestamp is for testing, the one before for validation, and the others for
        training. With `self.window`, only that many of the newest training timestamps are targets.
        A user with fewer than 3 target timestamps has only training rows. Under `Source.target`,
        only timestamps with a row that meets it are counted, and any earlier row may train.
        """
        later_counts, can_hold_out = _count_later_targets(log, target_mask, held_out_count=2)
        splits = np.where(can_hold_out, Split.TEST - np.minimum(later_counts, 2), Split.TRAIN)
        splits = splits.astype("int8")
        if self.window:
            target_mask = target_mask & (later_counts < self.window + 2)
        return SplitAssignment(
            splits=_mask_splits(splits, target_mask),
            vocabulary_mask=(splits == Split.TRAIN) | self.all_items_known,
            description="leave-one-out: each user's last event tests, the one before validates",
            train_from_window=bool(self.window),
        )


@dataclasses.dataclass(frozen=True)
class DateCut:
    """Splits at one date, as FEDIN's protocol does.

    Of a user's events after the date, the first half validates and the rest tests.

    Args:
        cut: A date or a time in ISO form, such as `2017-12-03T00:00+08:00`.
        before: How many of a user's last events before the date are training samples.
        after: How many of a user's last events after the date are held out.
    """

    cut: str
    before: int
    after: int

    def assign(self, log: InteractionLog, target_mask: np.ndarray) -> SplitAssignment:
        """Splits each user's targets at the date `self.cut`.

        The last `self.before` targets before it are for training. Of the last `self.after` targets
        from that date on, the older half is for validation and the newer half for testing.
        """
        users = log.rows["user"]
        is_early = _get_times(log, self) < parse_iso_time(self.cut)
        train_mask = target_mask & is_early
        train_mask &= count_later_rows(users, train_mask) < self.before
        held_out_mask = log.restrict_to_targets(target_mask & ~is_early)
        later_counts = count_later_rows(users, held_out_mask)
        held_out_mask &= later_counts < self.after
        test_counts = (np.bincount(users, held_out_mask)[users] + 1) // 2
        held_out_splits = np.where(later_counts < test_counts, Split.TEST, Split.VALID)
        splits = np.where(is_early, Split.TRAIN, held_out_splits)
        description = (
            f"at {self.cut}: up to {self.before} targets a user before, {self.after} after"
        )
        return SplitAssignment(
            _mask_splits(splits, train_mask | held_out_mask), is_early, description
        )


@dataclasses.dataclass(frozen=True)
class NoSplit:
    """Puts every row in `split`: to refit on all of a log, or to test on all of a new one."""

    split: Split

    def assign(self, log: InteractionLog, target_mask: np.ndarray) -> SplitAssignment:
        """Assigns all targets to `self.split`, and marks all log rows for vocabulary fitting."""
        splits = np.full(len(log), self.split, dtype="int8")
        vocabulary_mask = np.ones(len(log), dtype=bool)
        return SplitAssignment(_mask_splits(splits, target_mask), vocabulary_mask, "none: all rows")


def _adjust_for_coarse_times(
    splitter: TimestampSplitter, distinct_times: np.ndarray
) -> TimestampSplitter:
    """Returns `splitter` with its validation and test start times moved so that no split is empty.

    That is needed if many rows share a timestamp; such rows stay in one split. Raises
    `TooFewRowsError` with fewer than 3 `distinct_times`.
    """
    if len(distinct_times) < 3:
        raise TooFewRowsError(
            f"The rows to split have only {len(distinct_times)} different times, but a split by "
            "time needs 3. If they are the whole log, check the time column, or set "
            "Data.split = @LeaveOneOut()."
        )
    test_index = max(int(np.searchsorted(distinct_times, splitter.test_start_time)), 2)
    validation_index = np.searchsorted(distinct_times, splitter.validation_start_time)
    validation_index = np.clip(validation_index, 1, test_index - 1)
    return TimestampSplitter(
        validation_start_time=distinct_times[validation_index].item(),
        test_start_time=distinct_times[test_index].item(),
    )


def _count_later_targets(
    log: InteractionLog, row_mask: np.ndarray, held_out_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns by log row the user's number of later target baskets, and whether to hold any out.

    A basket is the rows of one user at one time. A target basket has a row in `row_mask` that meets
    `Source.target`. A user's last `held_out_count` target baskets can be held out only if an
    earlier row in `row_mask` is left to train on.
    """
    users = log.rows["user"]
    starts_group = log.mark_timestamp_group_starts()
    row_groups = np.cumsum(starts_group) - 1
    has_target = np.bincount(row_groups, log.restrict_to_targets(row_mask)) > 0
    later_counts = count_later_rows(users[starts_group], has_target)[row_groups]
    can_hold_out = np.bincount(users, row_mask & (later_counts >= held_out_count)) > 0
    return later_counts, can_hold_out[users]


def _mask_splits(splits: np.ndarray, target_mask: np.ndarray) -> np.ndarray:
    """Returns each row's `Split` value as int8, with `Split.NONE` outside `target_mask`."""
    return np.where(target_mask, splits.astype("int8"), np.int8(Split.NONE))


def _get_times(log: InteractionLog, splitter: Splitter) -> np.ndarray:
    """Returns the timestamps of `log`, and raises an error that names `splitter` if it has none."""
    if "time" not in log.rows:
        raise TfreqError(
            f"{type(splitter).__name__} needs a time column. Name it with --column time=NAME."
        )
    return log.rows["time"]
