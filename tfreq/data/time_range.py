"""Finds the period that a log covers, without the outliers on either side.

The rule reads only a histogram of the times. Histograms of partitions can be merged exactly, so a
log in memory and a log in partitions get the same period.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfreq.data.times import CALENDAR_TIME_RANGE, is_calendar_time

DAY = 86_400
CHUNK_ROW_COUNT = 2**20
# A bin holds the float64 values that differ only in these low bits: 18 hours of Unix time.
BIN_BIT_COUNT = 38
# A log with fewer rows does not show which plausible times are outliers.
MIN_ROW_COUNT = 100
# Beyond this gap, a few distinct times are placeholders, even if many rows share them.
PLACEHOLDER_GAP = 5 * 365 * DAY
MAX_PLACEHOLDER_TIME_COUNT = 10
MAX_PLACEHOLDER_FRACTION = 0.1
# Beyond this gap, or one that is longer than the rest of the log, a few rows are mistyped.
TYPO_GAP = 180 * DAY
MAX_TYPO_COUNT = 3
MAX_TYPO_FRACTION = 0.005
# A few late rows beyond this gap must not set the time of everyone's predictions, nor the time up
# to which a run counts as trained.
TRAILING_GAP = 2 * DAY
# A gap is normal unless it is twice as long as this many adjacent rows span (up to TYPO_GAP), and
# as each of this many adjacent gaps, which may be weekends.
NEIGHBOR_ROW_COUNT = 100
NEIGHBOR_GAP_COUNT = 20


class TimeRange(NamedTuple):
    """A closed interval of times. An end is infinite if that side has no outliers."""

    start: float = -np.inf
    end: float = np.inf

    def contains(self, times: np.ndarray) -> np.ndarray:
        """Returns a mask of the timestamps `times` that lie within this closed interval."""
        return (times >= self.start) & (times <= self.end)


@dataclasses.dataclass(frozen=True)
class TimeHistogram:
    """The earliest time, the latest time and the row count of each non-empty bin, in order."""

    lows: np.ndarray
    highs: np.ndarray
    row_counts: np.ndarray

    @classmethod
    def from_times(cls, times: np.ndarray) -> Self:
        """Builds a sparse histogram of the timestamps `times`, in chunks to limit memory.

        A bin covers about 18 hours of Unix time, and records its minimum, maximum and number of log
        rows.
        """
        histograms = []
        for start in range(0, len(times), CHUNK_ROW_COUNT):
            # Adding 0.0 converts integers to floats, and -0.0 to 0.0.
            chunk = np.sort(times[start : start + CHUNK_ROW_COUNT]) + 0.0
            rows = cls(lows=chunk, highs=chunk, row_counts=np.ones(len(chunk), "int64"))
            histograms.append(rows._combine_bins())
        return cls.merge(histograms)

    @classmethod
    def merge(cls, histograms: Iterable[Self]) -> Self:
        """Merges several timestamp `histograms` into one, and combines the bins that they share."""
        histograms = [cls(np.zeros(0), np.zeros(0), np.zeros(0, "int64")), *histograms]
        merged = cls(
            lows=np.concatenate([histogram.lows for histogram in histograms]),
            highs=np.concatenate([histogram.highs for histogram in histograms]),
            row_counts=np.concatenate([histogram.row_counts for histogram in histograms]),
        )
        return merged.select_bins(np.argsort(merged.lows))._combine_bins()

    @property
    def row_count(self) -> int:
        """The number of log rows in all bins of this timestamp histogram."""
        return int(self.row_counts.sum())

    def select_bins(self, selection: np.ndarray) -> Self:
        """Returns a histogram of the bins that `selection`, a mask or an index array, selects."""
        return type(self)(self.lows[selection], self.highs[selection], self.row_counts[selection])

    def select_range(self, time_range: TimeRange) -> Self:
        """Returns a histogram of the bins whose earliest timestamp lies within `time_range`."""
        return self.select_bins(time_range.contains(self.lows))

    def reverse_time_axis(self) -> Self:
        """Returns the histogram of the negated timestamps, so that the latest bin comes first."""
        return type(self)(-self.highs[::-1], -self.lows[::-1], self.row_counts[::-1])

    def find_quantile_bin(self, fraction: float) -> int:
        """Returns the index of the bin that holds the `fraction` quantile of the timestamps."""
        return int(np.searchsorted(np.cumsum(self.row_counts), fraction * self.row_count))

    def _combine_bins(self) -> Self:
        """Returns this sorted histogram with the entries that fall into one bin merged.

        Timestamps share a bin if their float64 values differ only in the low `BIN_BIT_COUNT` bits.
        """
        if not len(self.lows):
            return self
        keys = self.lows.view("int64") >> BIN_BIT_COUNT
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        highs = np.maximum.reduceat(self.highs, starts)
        return type(self)(self.lows[starts], highs, np.add.reduceat(self.row_counts, starts))


@dataclasses.dataclass(frozen=True)
class _Gaps:
    """The gaps between the bins on one side of the median, from the median outward.

    Attributes:
        is_calendar, is_late, row_count: Whether the times are no counters, whether this is the side
            of the newest times, and the rows of the whole histogram.
        inner_times, outer_times: The times at both ends of each gap.
        outer_row_counts, outer_time_counts: The rows beyond each gap, and at most how many distinct
            times they have.
        spans: The length of the log up to each gap.
        is_abrupt: Whether the gap is over twice the adjacent gaps and the adjacent rows' span.
    """

    is_calendar: bool
    is_late: bool
    row_count: int
    inner_times: np.ndarray
    outer_times: np.ndarray
    outer_row_counts: np.ndarray
    outer_time_counts: np.ndarray
    spans: np.ndarray
    is_abrupt: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        """The duration of each gap between consecutive non-empty bins of the time histogram."""
        return np.abs(self.outer_times - self.inner_times)


def find_time_range(histogram: TimeHistogram) -> TimeRange:
    """Returns the interval of a log's timestamps that excludes suspected outliers at both ends.

    Outliers lie beyond a long gap without events. Three heuristics are applied in turn: dates
    outside 1990 to 2040 beyond a five-year gap; at most 10 distinct timestamps beyond such a gap,
    which may be default values; and at most 3 log rows, or 0.5% of them, beyond a gap longer than
    180 days or than the rest of the log. An end without outliers is infinite.
    """
    time_range = TimeRange()
    for rule in (
        _mark_gaps_to_implausible_times,
        _mark_gaps_to_placeholder_times,
        _mark_gaps_to_mistyped_times,
    ):
        remaining = histogram.select_range(time_range)
        start = max(time_range.start, _find_outlier_cutoff(remaining, rule, is_late=False))
        end = min(time_range.end, _find_outlier_cutoff(remaining, rule, is_late=True))
        time_range = TimeRange(start, end)
    return time_range


def find_activity_end(histogram: TimeHistogram) -> float:
    """Returns the log's latest timestamp, ignoring a few sparse log rows after all others.

    Such rows follow a gap without events that exceeds `TRAILING_GAP` (two days) and twice the
    preceding gaps. They number at most 3, or else at most one per day and 0.5% of the log. No row
    is ignored in a log with fewer than `MIN_ROW_COUNT` rows, or whose median timestamp is not from
    1990 to 2040.
    """
    limit = _find_outlier_cutoff(histogram, _mark_gaps_to_trailing_rows, is_late=True)
    return min(limit, float(histogram.highs[-1]))


def _mark_gaps_to_implausible_times(gaps: _Gaps) -> np.ndarray:
    """Returns a mask of the gaps between a log's timestamps that lead outside 1990 to 2040.

    Such a gap exceeds `PLACEHOLDER_GAP` (five years), and its end away from the median time is
    outside those years. No gap qualifies unless the median itself is from 1990 to 2040.
    """
    is_implausible = ~TimeRange(*CALENDAR_TIME_RANGE).contains(gaps.outer_times)
    return gaps.is_calendar & is_implausible & (gaps.lengths > PLACEHOLDER_GAP)


def _mark_gaps_to_placeholder_times(gaps: _Gaps) -> np.ndarray:
    """Returns a mask of the gaps between a log's timestamps that isolate suspected default dates.

    These are placeholders for an unknown timestamp, such as 2000-01-01. The gap is abrupt and
    exceeds five years (`PLACEHOLDER_GAP`). On its side away from the median are at most 10 distinct
    timestamps (`MAX_PLACEHOLDER_TIME_COUNT`) and 10% of the log rows. The log must have
    `MIN_ROW_COUNT` rows and a median timestamp from 1990 to 2040.

    An abrupt gap is over twice as long as each of the 20 adjacent gaps toward the median, and as
    the time span (capped at 180 days) of the 100 adjacent log rows on that side.
    """
    is_few = gaps.outer_time_counts <= MAX_PLACEHOLDER_TIME_COUNT
    is_few &= gaps.outer_row_counts <= MAX_PLACEHOLDER_FRACTION * gaps.row_count
    is_distant = gaps.is_calendar & gaps.is_abrupt & (gaps.lengths > PLACEHOLDER_GAP)
    return is_few & is_distant & (gaps.row_count >= MIN_ROW_COUNT)


def _mark_gaps_to_mistyped_times(gaps: _Gaps) -> np.ndarray:
    """Returns a mask of the gaps that isolate a few outlier timestamps, such as a wrong year.

    The log must have `MIN_ROW_COUNT` rows. On the gap's side away from the median are at most 3 log
    rows or 0.5% of them, whichever is more, with at most 3 distinct timestamps. The gap must also
    meet one of two conditions. Either it is longer than the non-zero time span of the rest of the
    log, without the 1% of rows at the opposite end; after the median, any number of distinct
    timestamps is then allowed. Or it is abrupt and exceeds `TYPO_GAP` (180 days), and the median is
    from 1990 to 2040.

    An abrupt gap is over twice as long as each of the 20 adjacent gaps toward the median, and as
    the time span (capped at 180 days) of the 100 adjacent log rows on that side.
    """
    # A log often begins with a sparse period, so the early side allows only a few distinct times.
    has_few_times = gaps.is_late | (gaps.outer_time_counts <= MAX_TYPO_COUNT)
    exceeds_span = (gaps.lengths > gaps.spans) & (gaps.spans > 0)
    is_isolated = _mark_isolating_gaps(gaps, TYPO_GAP) & (gaps.outer_time_counts <= MAX_TYPO_COUNT)
    return (_mark_gaps_with_few_outer_rows(gaps) & has_few_times & exceeds_span) | is_isolated


def _mark_gaps_to_trailing_rows(gaps: _Gaps) -> np.ndarray:
    """Returns a mask of the gaps between timestamps after which only a few sparse log rows follow.

    Such a gap is abrupt and exceeds `TRAILING_GAP` (two days). The rows after it number at most 3,
    or else at most 0.5% of the log and one per day since the gap's start. Their distinct timestamps
    number at most 3, or else one per day since the gap's end. The log must have `MIN_ROW_COUNT`
    rows and a median timestamp from 1990 to 2040.

    An abrupt gap is over twice as long as each of the 20 adjacent gaps toward the median, and as
    the time span (capped at 180 days) of the 100 adjacent log rows on that side.
    """
    # A log that resumes after an outage has more than one time, and one row, for each day.
    last_time = gaps.outer_times[-1:]
    max_time_counts = np.maximum((last_time - gaps.outer_times) / DAY, MAX_TYPO_COUNT)
    max_row_counts = np.maximum((last_time - gaps.inner_times) / DAY, MAX_TYPO_COUNT)
    is_sparse = gaps.outer_time_counts <= max_time_counts
    is_sparse &= gaps.outer_row_counts <= max_row_counts
    return is_sparse & _mark_isolating_gaps(gaps, TRAILING_GAP)


def _mark_isolating_gaps(gaps: _Gaps, min_length: float) -> np.ndarray:
    """Returns a mask of the gaps between a log's timestamps that isolate a few outlying log rows.

    Such a gap is abrupt and exceeds `min_length` seconds. On its side away from the median are at
    most 3 log rows or 0.5% of them, whichever is more. The log must have `MIN_ROW_COUNT` rows and a
    median timestamp from 1990 to 2040.

    An abrupt gap is over twice as long as each of the 20 adjacent gaps toward the median, and as
    the time span (capped at 180 days) of the 100 adjacent log rows on that side.
    """
    return (
        _mark_gaps_with_few_outer_rows(gaps)
        & gaps.is_calendar
        & gaps.is_abrupt
        & (gaps.lengths > min_length)
    )


def _mark_gaps_with_few_outer_rows(gaps: _Gaps) -> np.ndarray:
    """Returns a mask of the gaps between timestamps that have only a few log rows beyond them.

    These are the rows on the gap's side away from the median. The limit is 0.5% of all rows
    (`MAX_TYPO_FRACTION`) or 3 rows (`MAX_TYPO_COUNT`), whichever is larger. No gap qualifies in a
    log with fewer than `MIN_ROW_COUNT` rows.
    """
    max_row_count = max(MAX_TYPO_FRACTION * gaps.row_count, MAX_TYPO_COUNT)
    return (gaps.outer_row_counts <= max_row_count) & (gaps.row_count >= MIN_ROW_COUNT)


def _find_outlier_cutoff(
    histogram: TimeHistogram, rule: Callable[[_Gaps], np.ndarray], is_late: bool
) -> float:
    """Returns the latest timestamp that is not an outlier if `is_late`, else the earliest.

    `rule` receives statistics of the gaps between timestamps on that side of the median, and
    returns a mask of the gaps beyond which rows are outliers. The cutoff is at the first such gap
    from the median. Without one, the result is infinity, negative unless `is_late`.
    """
    if histogram.row_count:
        gaps = _measure_gaps(histogram, is_late)
        if len(limits := gaps.inner_times[rule(gaps)]):
            return float(limits[0])
    return np.inf if is_late else -np.inf


def _measure_gaps(histogram: TimeHistogram, is_late: bool) -> _Gaps:
    """Returns statistics of the gaps between non-empty timestamp bins, for outlier detection.

    It covers the gaps after the median timestamp if `is_late`, and otherwise those before it, from
    the median outward. Each has its end points, the number of log rows beyond it, an upper bound on
    their distinct timestamps, the log's time span up to it (without the 1% of rows at the opposite
    end), and whether it is abrupt.

    An abrupt gap is over twice as long as each of the 20 adjacent gaps toward the median, and as
    the time span (capped at 180 days) of the 100 adjacent log rows on that side.
    """
    sign = 1 if is_late else -1
    bins = histogram if is_late else histogram.reverse_time_axis()
    median_bin = bins.find_quantile_bin(0.5)
    inner = np.arange(median_bin, len(bins.lows) - 1)
    time_totals = np.cumsum(np.where(bins.lows == bins.highs, 1, bins.row_counts))
    row_totals = np.cumsum(bins.row_counts)
    neighbors = np.searchsorted(row_totals, row_totals[inner] - NEIGHBOR_ROW_COUNT, side="right")
    neighbor_spans = bins.highs[inner] - bins.lows[np.maximum(neighbors, median_bin)]
    neighbor_spans = np.minimum(neighbor_spans, TYPO_GAP)
    lengths = bins.lows[inner + 1] - bins.highs[inner]
    windows = sliding_window_view(np.pad(lengths, (NEIGHBOR_GAP_COUNT, 0)), NEIGHBOR_GAP_COUNT)
    neighbor_lengths = windows[:-1].max(axis=1)
    return _Gaps(
        is_calendar=is_calendar_time(sign * bins.lows[median_bin]),
        is_late=is_late,
        row_count=bins.row_count,
        inner_times=sign * bins.highs[inner],
        outer_times=sign * bins.lows[inner + 1],
        outer_row_counts=bins.row_count - row_totals[inner],
        outer_time_counts=time_totals[-1] - time_totals[inner],
        spans=bins.highs[inner] - bins.lows[bins.find_quantile_bin(0.01)],
        is_abrupt=lengths > 2 * np.maximum(neighbor_spans, neighbor_lengths),
    )
