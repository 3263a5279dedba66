"""Applies one range of times to all partitions, so that they drop what a log in memory would."""

from collections.abc import Sequence
from typing import NamedTuple

from tfreq.data.log import InteractionLog
from tfreq.data.readers.rules import time_outliers
from tfreq.data.readers.source import Source
from tfreq.data.time_range import TimeHistogram, TimeRange


class PartitionTimes(NamedTuple):
    """The times of one partition before any were dropped, and the range that it kept."""

    histogram: TimeHistogram
    kept_range: TimeRange


def drop_partition_outliers(
    log: InteractionLog, source: Source, kept_range: TimeRange | None
) -> PartitionTimes:
    """Drops the rows of `log` whose time is outside `kept_range`, in place.

    If `kept_range` is None, it is estimated from this partition's timestamps. Returns the histogram
    of the timestamps before the drop, and the range that was used.
    """
    histogram = time_outliers.build_time_histogram(log, source)
    if kept_range is None:
        kept_range = time_outliers.find_training_range(histogram, source)
    time_outliers.drop_rows_outside(log, kept_range)
    return PartitionTimes(histogram, kept_range)


def find_corrected_range(partitions: Sequence[PartitionTimes], source: Source) -> TimeRange | None:
    """Returns the whole log's range of non-outlier timestamps, if a partition must be read again.

    The result is None if every partition's own range has kept the same rows. Raises `TfreqError` if
    too many rows are outliers.
    """
    histogram = TimeHistogram.merge(partition.histogram for partition in partitions)
    kept_range = time_outliers.find_training_range(histogram, source)
    time_outliers.check_outlier_count(histogram, kept_range)
    for partition in partitions:
        times = partition.histogram.lows
        if (partition.kept_range.contains(times) != kept_range.contains(times)).any():
            return kept_range
    return None
