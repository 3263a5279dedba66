"""Drops the rows whose timestamp is far outside the period of the log."""

from collections.abc import Callable

import numpy as np

from tfreq.data import time_range
from tfreq.data.log import InteractionLog
from tfreq.data.readers.source import Source
from tfreq.data.time_range import TimeHistogram, TimeRange
from tfreq.data.times import format_time, parse_iso_time
from tfreq.errors import TfreqError

EARLY_REASON = "with a time far before the rest of the log (to keep them, set Source.since)"
LATE_REASON = "with a time far after the rest of the log (to keep them, set Source.until)"


def drop_time_outliers(log: InteractionLog, source: Source, keep_all_rows: bool = False) -> None:
    """Drops the rows of `log` with outlying timestamps, such as mistyped dates, for a prediction.

    `log` is the whole log, and is modified in place. Early outliers are kept if `source.since` is
    set, late ones if `source.until` is set, and all with `keep_all_rows`. It raises `TfreqError` if
    the outliers exceed both `time_range.MAX_PLACEHOLDER_FRACTION` of the rows and the count
    `time_range.MAX_TYPO_COUNT`.
    """
    if not keep_all_rows:
        _drop_outliers(log, source, find_kept_range)


def drop_training_outliers(log: InteractionLog, source: Source) -> None:
    """Drops the rows of `log` with outlying timestamps, before training or evaluation.

    These are timestamps such as mistyped dates and, unless resuming a run that predates this rule,
    a few rows that come days after all others. `log` is the whole log, and is modified in place.
    Early outliers are kept if `source.since` is set, and late ones if `source.until` is set. It
    raises `TfreqError` if the outliers exceed both `time_range.MAX_PLACEHOLDER_FRACTION` of the
    rows and the count `time_range.MAX_TYPO_COUNT`.
    """
    _drop_outliers(log, source, find_training_range)


def _drop_outliers(
    log: InteractionLog, source: Source, find_range: Callable[[TimeHistogram, Source], TimeRange]
) -> None:
    """Drops the rows of `log` whose time is outside the range that `find_range` returns.

    Raises:
        TfreqError: If they exceed both `time_range.MAX_PLACEHOLDER_FRACTION` of the rows and
            `time_range.MAX_TYPO_COUNT`.
    """
    histogram = build_time_histogram(log, source)
    kept_range = find_range(histogram, source)
    check_outlier_count(histogram, kept_range)
    drop_rows_outside(log, kept_range)


def build_time_histogram(log: InteractionLog, source: Source) -> TimeHistogram:
    """Returns the histogram of the timestamps of `log` from `source.since` to `source.until`.

    An unset bound does not filter. The histogram is empty if `log` has no timestamps.
    """
    times = log.rows.get("time", np.zeros(0))
    if source.since:
        times = times[times >= parse_iso_time(source.since)]
    if source.until:
        times = times[times <= parse_iso_time(source.until)]
    return TimeHistogram.from_times(times)


def find_kept_range(histogram: TimeHistogram, source: Source) -> TimeRange:
    """Returns the range of the timestamps in `histogram`, without outliers such as mistyped dates.

    The range has no start if `source.since` is set, and no end if `source.until` is set.
    """
    start, end = time_range.find_time_range(histogram)
    return TimeRange(-np.inf if source.since else start, np.inf if source.until else end)


def find_training_range(histogram: TimeHistogram, source: Source) -> TimeRange:
    """Returns the time range of the log rows to train on, from the `histogram` of their timestamps.

    It excludes outliers, such as mistyped dates, and a few stray rows days after all others. A
    model would count as trained up to such a stray row, so a later warm start would skip new rows
    before it. (For a prediction, it is only its user's newest event.) Stray rows are kept when
    resuming a training run that predates this rule. The range has no start if `source.since` is
    set, and no end if `source.until` is set.
    """
    kept_range = find_kept_range(histogram, source)
    remaining = histogram.select_range(kept_range)
    if source.until or source.get_earlier_decisions().is_final or not remaining.row_count:
        return kept_range
    end = time_range.find_activity_end(remaining)
    return kept_range._replace(end=end) if end < remaining.highs[-1] else kept_range


def check_outlier_count(histogram: TimeHistogram, kept_range: TimeRange) -> None:
    """Raises `TfreqError` if too many rows have a time outside `kept_range` to drop them silently.

    The limit is the larger of `time_range.MAX_PLACEHOLDER_FRACTION` of the rows in `histogram` and
    `time_range.MAX_TYPO_COUNT`.
    """
    is_kept = kept_range.contains(histogram.lows)
    outliers = histogram.select_bins(~is_kept)
    max_count = time_range.MAX_PLACEHOLDER_FRACTION * histogram.row_count
    if outliers.row_count <= max(max_count, time_range.MAX_TYPO_COUNT):
        return
    example = outliers.lows[np.argmax(outliers.row_counts)]
    raise TfreqError(
        f"{outliers.row_count:,} of {histogram.row_count:,} rows have a time such as "
        f"{format_time(example)}, far outside the period of the other rows, which is "
        f"{format_time(histogram.lows[is_kept][0])} to {format_time(histogram.highs[is_kept][-1])}"
        ". Correct these times, or set Source.since and Source.until to the period to keep, as in "
        "--set \"Source.since = '2020-01-01'\"."
    )


def count_outliers(histogram: TimeHistogram, kept_range: TimeRange) -> dict[str, int]:
    """Counts the rows in `histogram` whose time is before `kept_range`, and those after it.

    Returns:
        The non-zero counts, keyed by the messages `EARLY_REASON` and `LATE_REASON`.
    """
    counts = {
        EARLY_REASON: histogram.select_bins(histogram.lows < kept_range.start).row_count,
        LATE_REASON: histogram.select_bins(histogram.lows > kept_range.end).row_count,
    }
    return {reason: count for reason, count in counts.items() if count}


def drop_rows_outside(log: InteractionLog, kept_range: TimeRange) -> None:
    """Drops the rows of `log` whose timestamp is outside `kept_range`, if it has timestamps."""
    if "time" in log.rows:
        log.drop_rows(log.rows["time"] < kept_range.start, EARLY_REASON)
        log.drop_rows(log.rows["time"] > kept_range.end, LATE_REASON)
