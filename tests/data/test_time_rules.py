"""One rule for times: formats, time zones, outliers and the times of requests."""

import datetime
import zoneinfo

import numpy as np
import pandas as pd
import pytest

from tfreq.data.examples.recency import find_recency_period
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.rules.time_outliers import drop_time_outliers
from tfreq.data.readers.source import Source
from tfreq.data.time_range import TimeHistogram, find_activity_end, find_time_range
from tfreq.data.times import parse_request_times
from tfreq.errors import TfreqError

pytestmark = pytest.mark.usefixtures("reuse_database")

DAY = 86_400
YEAR = 365 * DAY
START = 1_704_067_200
TIME_1900 = -2_208_988_800
TIME_2099 = 4_070_908_800
TIME_9999 = 253_402_214_400
TIMES = START + 1200 * np.arange(2000)
# These cover both seasons of daylight saving time.
SEASONAL_TIMES = START + 9 * DAY * np.arange(40) + 60 * np.arange(40)


def build_frame(times):
    """Returns a log of 50 users with one row, and one distinct item, for each of `times`."""
    indices = np.arange(len(times))
    return pd.DataFrame({"user": indices % 50, "item": indices, "time": times})


def read_times(times, **settings):
    """Loads a log with `times`, and returns the sorted Unix seconds of the kept rows."""
    log = load_log(Source(**settings), build_frame(times))
    assert len(log) + sum(log.dropped_row_counts.values()) == len(times)
    return sorted(log.rows["time"])


def format_times(times, pattern, zone="UTC"):
    """Formats Unix `times` by `pattern`, in the time zone `zone`."""
    zone = zoneinfo.ZoneInfo(zone)
    return [datetime.datetime.fromtimestamp(time, zone).strftime(pattern) for time in times]


@pytest.mark.parametrize(
    ("pattern", "zone"),
    [
        ("%Y-%m-%d %H:%M:%S %z", "America/New_York"),
        ("%Y-%m-%d %H:%M:%S %:z", "Asia/Kolkata"),
        ("%Y-%m-%dT%H:%M:%S.000Z", "UTC"),
        ("%Y-%m-%d %H:%M:%S Z", "UTC"),
        ("%Y-%m-%d %H:%M:%S UTC", "UTC"),
        ("%Y-%m-%d %H:%M GMT+2", "Africa/Johannesburg"),
        ("%Y-%m-%d %H:%M (UTC%:z)", "America/St_Johns"),
        ("%Y-%m-%d %H:%M:%S %Z", "America/Chicago"),
        ("%Y-%m-%d %H:%M:%S %Z", "Europe/London"),
        ("%Y-%m-%d %H:%M:%S %z %Z", "Asia/Kolkata"),
        ("%Y-%m-%d %H:%M:%S America/New_York", "America/New_York"),
        ("%Y-%m-%dT%H:%M:%S%:z[Europe/Paris]", "Europe/Paris"),
        ("%Y%m%dT%H%M%SZ", "UTC"),
        ("%a, %d %b %Y %H:%M:%S %z", "America/Los_Angeles"),
        ("%a %b %d %H:%M:%S %Z %Y", "Europe/Berlin"),
        ("%a %b %d %Y %H:%M:%S GMT%z (Central European Time)", "Europe/Berlin"),
        ("%d/%b/%Y:%H:%M:%S %z", "America/Denver"),
        ("%m/%d/%Y %I:%M %p %Z", "America/New_York"),
        ("%b %d, %Y %I:%M:%S %p PT", "America/Los_Angeles"),
        ("%Y-%m-%d %I:%M:%S %p", "UTC"),
    ],
)
def test_time_zones_are_applied(pattern, zone):
    texts = format_times(SEASONAL_TIMES, pattern, zone)
    assert read_times(texts) == list(SEASONAL_TIMES)
    assert parse_request_times(texts, "times") == list(SEASONAL_TIMES)


def test_time_format_may_omit_the_zone():
    texts = format_times(SEASONAL_TIMES, "%d/%m/%Y %H:%M %z", "Europe/Berlin")
    assert read_times(texts, time_format="%d/%m/%Y %H:%M") == list(SEASONAL_TIMES)


@pytest.mark.parametrize("zone", ["IST", "CST", "BST", "Mars/Olympus"])
def test_ambiguous_time_zone_is_rejected(zone):
    pattern = f"%Y-%m-%d %H:%M:%S {zone}"
    texts = format_times(SEASONAL_TIMES, pattern)
    with pytest.raises(TfreqError, match=f"time zone '{zone}', which is ambiguous"):
        read_times(texts)
    assert read_times(texts, time_format=pattern) == list(SEASONAL_TIMES)


@pytest.mark.parametrize(
    "outliers",
    [
        [0],
        [-1, 0, TIME_1900, 946_684_800, 2**31 - 1, TIME_2099, TIME_9999],
        [0] * 100,
        [946_684_800] * 100,
        [TIME_9999] * 100,
        list(range(0, 5000, 100)),
        [START - YEAR, START + YEAR],
        [TIMES[-1] + 5 * DAY],
        [TIMES[-1] + 20 * DAY] * 8,
        TIMES[-1] + DAY * np.array([5, 7, 11, 12, 20]),
    ],
)
def test_outliers_are_dropped_and_counted(outliers):
    assert read_times([*TIMES, *outliers]) == list(TIMES)


@pytest.mark.parametrize(
    ("times", "placeholders"),
    [
        (1000 * TIMES, [0, 1000 * TIME_9999]),
        (TIMES / DAY + 25_569, [0] * 50 + [25_569, 2_958_465]),
        (list(map(int, format_times(TIMES, "%Y%m%d%H%M"))), [0, 190001010000, 999912310000]),
        (format_times(TIMES, "%F %T"), ["0000-00-00 00:00:00", "0001-01-01T00:00:00"]),
        (format_times(TIMES, "%d.%m.%Y %H:%M"), ["01.01.1900 00:00", "31.12.9999 00:00"]),
    ],
)
def test_placeholders_do_not_change_the_inferred_format(times, placeholders):
    assert read_times([*times, *placeholders]) == list(TIMES)


@pytest.mark.parametrize(
    "times",
    [
        [*TIMES, *(START - 73 * DAY * np.arange(1, 11))],
        [*TIMES, *(START - YEAR * np.arange(1, 9))],
        [*TIMES, *(TIMES[:60] - 8 * YEAR)],
        [*TIMES, *[START - YEAR] * 60],
        [*TIMES, TIMES[-1] + DAY],
        [*TIMES, *(TIMES[-1] + 20 * DAY + 60 * np.arange(8))],
        np.arange(2000),
        np.arange(2000) % 3,
        np.arange(2000) ** 2,
        [START - 9 * YEAR, *TIMES[:5]],
    ],
)
def test_sparse_periods_and_counters_are_kept(times):
    assert read_times(times) == sorted(times)


def test_small_and_long_logs_drop_outliers():
    assert read_times([0, *TIMES[:10], TIME_2099]) == list(TIMES[:10])
    long_times = START - 5 * DAY * np.arange(2000)[::-1]
    assert read_times([0, *long_times, START + YEAR]) == list(long_times)


def test_log_of_weekdays_keeps_a_monday_and_drops_a_row_dated_next_month():
    days = np.repeat([day for day in range(56) if day % 7 < 5], 50)
    times = [*(START + DAY * days), START + 56 * DAY]
    assert read_times([*times, START + 86 * DAY]) == times


def test_prediction_keeps_a_trailing_row():
    log = load_log(Source(), build_frame([*TIMES, TIMES[-1] + 5 * DAY]), keep_all_rows=True)
    drop_time_outliers(log, Source())
    assert not log.dropped_row_counts


def test_since_and_until_each_replace_one_side():
    times = [0, *TIMES, TIME_2099]
    assert read_times(times, since="1970-01-01") == times[:-1]
    assert read_times(times, until="2100-01-01") == times[1:]


def test_large_fraction_of_placeholders_is_rejected():
    with pytest.raises(TfreqError, match=r"500 of 2,500 rows have a time such as 0.*Source\.since"):
        read_times([*TIMES, *[0] * 500])


def test_merged_histograms_give_the_range_of_the_whole_log():
    times = np.array([*TIMES, 0, TIME_1900, START + YEAR], "float64")
    parts = [TimeHistogram.from_times(times[index::40]) for index in range(40)]
    assert find_time_range(TimeHistogram.merge(parts)) == (TIMES[0], TIMES[-1])


def test_sparse_start_and_trailing_row_do_not_stretch_the_recency_period():
    assert find_recency_period(TimeHistogram.from_times(TIMES * 1.0)) == (TIMES[0], TIMES[-1])
    times = np.array([*TIMES, *(START - YEAR * np.arange(1, 6)), TIMES[-1] + 20 * DAY], "float64")
    assert find_recency_period(TimeHistogram.from_times(times)) == (TIMES[0], TIMES[-1])


def test_trailing_row_does_not_move_the_activity_end():
    for delay, expected_end in [(20 * DAY, TIMES[-1]), (DAY, TIMES[-1] + DAY)]:
        times = np.array([*TIMES, TIMES[-1] + delay], "float64")
        assert find_activity_end(TimeHistogram.from_times(times)) == expected_end


@pytest.mark.parametrize(
    "now",
    [
        1_707_436_800,
        "1707436800",
        1_707_436_800_000,
        np.int64(1_707_436_800 * 10**9),
        "20240209",
        20_240_209,
        20_240_209_000_000,
        45_331,
        b"2024-02-09",
        "9 Feb 2024",
        "2024-02-08 19:00 EST",
        datetime.date(2024, 2, 9),
        np.datetime64("2024-02-09"),
        pd.Timestamp("2024-02-09 09:00", tz="Asia/Tokyo"),
    ],
)
def test_request_times_follow_the_rule_of_a_log(now):
    seconds = parse_request_times([now, None, pd.NaT, np.nan, START], "now")
    np.testing.assert_array_equal(seconds, [1_707_436_800, np.nan, np.nan, np.nan, START])


@pytest.mark.parametrize("now", ["soon", "09.02.2024", 9_022_024, 20_240_231, [START]])
def test_unreadable_request_time_names_the_argument(now):
    with pytest.raises(TfreqError, match="`now` has a wrong value"):
        parse_request_times([now], "now")


def test_counters_in_requests_are_not_converted():
    assert parse_request_times([45_331, "20240209"], "now", 50_000) == [45_331, 20_240_209]
    assert parse_request_times([0, 60, 120], "times") == [0, 60, 120]
