"""Tests whether two files share more rows than repeated events explain, in any row order."""

import functools
from typing import NamedTuple, Self

import numpy as np

from tfreq.data import hashing

# Files overlap if this fraction of the smaller one are copies,
MIN_COPY_FRACTION = 0.3
# or this fraction of the rows of the users that are in both.
MIN_COMMON_USER_COPY_FRACTION = 0.9
# Items that a user repeats often dominate that estimate. So it is also made of only the rows that
# occur at most twice in both files together, where real logs stay below 0.1.
MAX_RARE_OCCURRENCE_COUNT = 2
MIN_RARE_COPY_FRACTION = 0.15
# Files also overlap if this fraction of users have a sequence that ends one and starts the next.
MIN_CONTINUED_USER_FRACTION = 0.5
# The number of standard deviations by which the copies must exceed the expected repeats.
MIN_Z_SCORE = 4
# Fewer copies or users than this are no evidence, unless the rows have times.
MIN_COPY_COUNT = 16
MIN_USER_COUNT = 8


class FileRows(NamedTuple):
    """The user code and the hash of each row of a file, in file order."""

    users: np.ndarray
    hashes: np.ndarray

    def select_rows(self, selection: np.ndarray) -> Self:
        """Returns the rows that `selection`, a mask or an index array, selects."""
        return type(self)(self.users[selection], self.hashes[selection])


class _CopyFractions(NamedTuple):
    """The estimated copies, as a fraction of the smaller file and of the common users' rows."""

    of_file: float = 0.0
    of_common_users: float = 0.0


def detect_timed_overlap(
    first: FileRows, second: FileRows, first_times: np.ndarray, second_times: np.ndarray
) -> bool:
    """Returns whether two log files with timestamps seem to hold copies of the same rows.

    They must have significantly more equal rows in common than users who repeat an event would
    cause. Only the rows in the time range that both files cover are compared.
    """
    start = max(first_times.min(), second_times.min())
    end = min(first_times.max(), second_times.max())
    first = first.select_rows((first_times >= start) & (first_times <= end))
    second = second.select_rows((second_times >= start) & (second_times <= end))
    return _detect_copies(first, second, baseline_files=None)


def detect_untimed_overlap(first: FileRows, second: FileRows) -> bool:
    """Returns whether two log files without timestamps seem to hold copies of the same rows.

    Two statistics are tested: the fraction of rows that the files share, and the fraction of users
    whose rows in one file start with their last rows in the other. Each is compared with a baseline
    without copies: the same statistic between the older and the newer half of each user's rows in
    the larger file. The first must exceed it significantly, or the second by
    `MIN_CONTINUED_USER_FRACTION`.
    """
    first = first.select_rows(np.argsort(first.users, kind="stable"))
    second = second.select_rows(np.argsort(second.users, kind="stable"))
    older, newer = _split_in_halves(max(first, second, key=lambda rows: len(rows.users)))
    if _detect_copies(first, second, baseline_files=(older, newer)):
        return True
    continued_fraction = max(
        _compute_continued_fraction(first, second), _compute_continued_fraction(second, first)
    )
    baseline = _compute_continued_fraction(older, newer)
    return continued_fraction - baseline >= MIN_CONTINUED_USER_FRACTION


def _detect_copies(
    first: FileRows, second: FileRows, baseline_files: tuple[FileRows, FileRows] | None
) -> bool:
    """Returns whether the estimated fraction of rows copied between two files is above a baseline.

    The margin is `MIN_COPY_FRACTION` of the smaller file, `MIN_RARE_COPY_FRACTION` of its rarely
    repeated rows, or `MIN_COMMON_USER_COPY_FRACTION` of the rows of the users in both files.

    Args:
        baseline_files: Two sets of rows without copies, whose estimate is the baseline. It is None
            if the rows have timestamps, and the baseline is then 0.
    """
    has_times = baseline_files is None
    criteria = (np.inf, MIN_COPY_FRACTION), (MAX_RARE_OCCURRENCE_COUNT, MIN_RARE_COPY_FRACTION)
    for max_occurrence_count, min_fraction in criteria:
        estimate = functools.partial(
            _estimate_copies, has_times=has_times, max_occurrence_count=max_occurrence_count
        )
        copies = estimate(first, second)
        baseline = estimate(*baseline_files) if baseline_files else _CopyFractions()
        if copies.of_file - baseline.of_file >= min_fraction:
            return True
        if copies.of_common_users - baseline.of_common_users >= MIN_COMMON_USER_COPY_FRACTION:
            return True
    return False


def _estimate_copies(
    first: FileRows, second: FileRows, has_times: bool, max_occurrence_count: float
) -> _CopyFractions:
    """Estimates the fraction of rows that are copies between two files, and not repeated events.

    The copies are the pairs of equal rows across the files minus their expected number: without
    copies, two rows of a user are equal as often across the files as within them. Rows that occur
    more than `max_occurrence_count` times are ignored.

    Returns:
        The copies as a fraction of the smaller file, and of the rows of the users in both files.
        Both are 0 unless the excess is significant (`MIN_Z_SCORE`) and reaches `MIN_COPY_COUNT`.
        That minimum is waived with `has_times` (the rows have timestamps) if no row is ignored.
    """
    if not len(first.users) or not len(second.users):
        return _CopyFractions()
    split_index = len(first.users)
    users = np.unique(np.concatenate([first.users, second.users]), return_inverse=True)[1]
    _, example_rows, codes = np.unique(
        np.concatenate([first.hashes, second.hashes]), return_index=True, return_inverse=True
    )
    first_counts, second_counts = _count_by_file(codes, split_index)
    first_sizes, second_sizes = _count_by_file(users, split_index)
    is_counted = first_counts + second_counts <= max_occurrence_count
    first_counts *= is_counted
    second_counts *= is_counted
    equal_pairs_across = np.bincount(users[example_rows], first_counts * second_counts)
    equal_pairs_within = np.bincount(
        users[example_rows], _count_pairs(first_counts) + _count_pairs(second_counts)
    )
    pairs_within = _count_pairs(first_sizes) + _count_pairs(second_sizes)
    expected_pairs = first_sizes * second_sizes * equal_pairs_within / np.maximum(pairs_within, 1)
    # One row in each file says nothing about a user's repeats, unless it has a time.
    is_informative = (pairs_within > 0) | has_times
    copy_count = np.sum(equal_pairs_across - expected_pairs, where=is_informative)
    if copy_count <= MIN_Z_SCORE * np.sqrt(2 * expected_pairs.sum()):
        return _CopyFractions()
    if copy_count < MIN_COPY_COUNT and not (has_times and is_counted.all()):
        return _CopyFractions()
    is_common = ((first_sizes > 0) & (second_sizes > 0))[users[example_rows]]
    common_row_count = min(first_counts[is_common].sum(), second_counts[is_common].sum())
    return _CopyFractions(
        of_file=copy_count / min(first_counts.sum(), second_counts.sum()),
        of_common_users=copy_count / common_row_count,
    )


def _count_by_file(codes: np.ndarray, split_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns how often each integer code occurs in the first file, and in the second file.

    `codes` concatenates both files, and the second one starts at `split_index`.
    """
    total_counts = np.bincount(codes).astype("float64")
    first_counts = np.bincount(codes[:split_index], minlength=len(total_counts)).astype("float64")
    return first_counts, total_counts - first_counts


def _count_pairs(counts: np.ndarray) -> np.ndarray:
    """Returns `n * (n - 1) / 2`, the number of unordered pairs, for each `n` in `counts`."""
    return counts * (counts - 1) / 2


def _find_user_ranges(sorted_users: np.ndarray, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and the exclusive end index of each of `users` in `sorted_users`."""
    starts = np.searchsorted(sorted_users, users, side="left")
    return starts, np.searchsorted(sorted_users, users, side="right")


def _split_in_halves(rows: FileRows) -> tuple[FileRows, FileRows]:
    """Splits `rows`, which are sorted by user, into the older and the newer half of each user."""
    starts, ends = _find_user_ranges(rows.users, rows.users)
    is_older = np.arange(len(rows.users)) < (starts + ends) // 2
    return rows.select_rows(is_older), rows.select_rows(~is_older)


def _compute_continued_fraction(older: FileRows, newer: FileRows) -> float:
    """Returns the fraction of users whose rows in `newer` start with their last rows in `older`.

    Both are sorted by user. The shared sequence must have two different rows, because an immediate
    repeat is a usual event.

    Only users with at least two rows in `older` and two different rows in `newer` count. With fewer
    than `MIN_USER_COUNT` of them, the result is 0.
    """
    older_starts, older_ends = _find_user_ranges(older.users, newer.users)
    newer_starts, newer_ends = _find_user_ranges(newer.users, newer.users)
    prefix_lengths = np.arange(1, len(newer.users) + 1) - newer_starts
    change_counts = np.cumsum(np.diff(newer.hashes, prepend=newer.hashes[:1]) != 0)
    has_different_rows = change_counts > change_counts[newer_starts]
    is_comparable = (older_ends - older_starts > 1) & has_different_rows
    user_count = np.sum(is_comparable & (prefix_lengths == newer_ends - newer_starts))
    if user_count < MIN_USER_COUNT:
        return 0.0
    rows = np.flatnonzero(is_comparable & (prefix_lengths <= older_ends - older_starts))
    suffix_ends = older_ends[rows]
    suffix_starts = suffix_ends - prefix_lengths[rows]
    # Equal sums of hashes mean equal rows, and each sum takes constant time.
    older_sums = np.cumulative_sum(hashing.hash_columns(older.hashes), include_initial=True)
    newer_sums = np.cumulative_sum(hashing.hash_columns(newer.hashes), include_initial=True)
    suffix_sums = older_sums[suffix_ends] - older_sums[suffix_starts]
    is_match = suffix_sums == newer_sums[rows + 1] - newer_sums[newer_starts[rows]]
    is_match &= newer.hashes[rows] == older.hashes[suffix_ends - 1]
    return float(len(np.unique(newer.users[rows[is_match]])) / user_count)
