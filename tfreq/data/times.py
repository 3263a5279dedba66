"""Parses timestamps in their common forms as Unix seconds. A time without a zone is in UTC."""

import contextlib
import dataclasses
import datetime
import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from tfreq.data.id_normalization import MISSING_VALUE_TOKENS
from tfreq.data.time_formats import describe_unreadable_text, infer_text_format
from tfreq.errors import BadValueError, TfreqError

# The Unix seconds of 1990 to 2040. A numeric time has the unit that puts it into this range.
CALENDAR_TIME_RANGE = (6.3e8, 2.2e9)
UNITS_PER_SECOND = (1.0, 1e3, 1e6, 1e9)
# A spreadsheet counts days, and this is the number of 1970-01-01.
EPOCH_DAY_NUMBER = 25_569
# Day numbers outside 1971 to 2064 are placeholders, which do not decide a column's format.
DAY_NUMBER_RANGE = (26_000, 60_000)
# The formats of packed dates, by their number of two-digit fields after the day.
PACKED_TIME_FORMATS = ("", "%H", "%H%M", "%H%M%S")
PACKED_DATE_RANGE = (1990_01_01, 2039_12_31)
# From here on, Unix seconds can look like dates packed with an hour.
MIN_PACKED_HOUR = 100 * PACKED_DATE_RANGE[0]
NUMBER_TYPES = (int, float, np.integer, np.floating)


@dataclasses.dataclass(frozen=True)
class NumberFormat:
    """How a column writes times as numbers. The default is Unix seconds, or a counter.

    Attributes:
        packed_format: The `strptime` format of dates without separators, such as 20240131.
        is_day_number: Whether the numbers count days, as a spreadsheet does.
        unit: The number of units in a second. A value that is plausible in another has that one.
        is_calendar: False for counters.
    """

    packed_format: str | None = None
    is_day_number: bool = False
    unit: float = 1.0
    is_calendar: bool = True

    def parse_numbers(
        self, connection: duckdb.DuckDBPyConnection, numbers: np.ndarray
    ) -> np.ndarray:
        """Converts numeric timestamps in this format to Unix seconds; may overwrite `numbers`.

        The format is dates such as 20240131, spreadsheet serial dates, or Unix time in some unit.
        Unless the numbers are sequence counters, mixed Unix time units are corrected: a millisecond
        value in a column of seconds, for example, is read as milliseconds if that gives a date from
        1990 to 2040.
        """
        if self.packed_format:
            return self._parse_packed_dates(connection, numbers)
        if self.is_day_number:
            return convert_day_numbers(numbers)
        numbers /= self.unit
        for other_unit in UNITS_PER_SECOND:
            low, high = (bound * other_unit / self.unit for bound in CALENDAR_TIME_RANGE)
            if self.is_calendar and other_unit != self.unit:
                numbers[(numbers > low) & (numbers < high)] *= self.unit / other_unit
        return numbers

    def build_seconds_sql(self, number: str) -> str:
        """Returns SQL that converts the numeric time expression `number` to Unix seconds.

        It applies this format: dates such as 20240131, spreadsheet day numbers, or Unix time in
        seconds, milliseconds, microseconds or nanoseconds.
        """
        if self.packed_format:
            text = f"try_cast({number} as bigint)::varchar"
            seconds = f"epoch(try_strptime({text}, '{self.packed_format}'))"
            return f"coalesce({seconds}, {number})"
        if self.is_day_number:
            return f"round(({number} - {EPOCH_DAY_NUMBER}) * 86400)"
        cases = " ".join(
            f"when {number} between {CALENDAR_TIME_RANGE[0] * unit:e} "
            f"and {CALENDAR_TIME_RANGE[1] * unit:e} then {unit}"
            for unit in (UNITS_PER_SECOND if self.is_calendar else [self.unit])
        )
        return f"({number} / case {cases} else {self.unit} end)"

    def _parse_packed_dates(
        self, connection: duckdb.DuckDBPyConnection, numbers: np.ndarray
    ) -> np.ndarray:
        """Converts dates written as numbers, such as 20240131, to Unix seconds.

        A placeholder such as 0 is returned unchanged. An invalid date within `PACKED_DATE_RANGE`,
        such as 20240231, raises `BadValueError`.
        """
        dates, indices = np.unique(numbers, return_inverse=True)
        seconds = f"coalesce({self.build_seconds_sql('number')}, 'nan'::double) as seconds"
        relation = connection.from_arrow(pa.table({"number": dates})).project(seconds)
        parsed = np.asarray(relation.fetchnumpy()["seconds"])
        scale = 100 ** PACKED_TIME_FORMATS.index(str(self.packed_format).removeprefix("%Y%m%d"))
        low, high = (bound * scale for bound in PACKED_DATE_RANGE)
        if len(invalid := dates[(parsed == dates) & (dates >= low) & (dates <= high)]):
            raise BadValueError(f"{invalid[0]:.0f}", "is not a time, but the other rows are dates.")
        return parsed[indices]


def parse_iso_time(text: str) -> float:
    """Parses an ISO 8601 time from a setting as Unix seconds, or raises `TfreqError`."""
    try:
        time = datetime.datetime.fromisoformat(text)
    except (TypeError, ValueError):
        raise TfreqError(
            f"{text!r} is not an ISO time, such as '2017-12-03T00:00+08:00'."
        ) from None
    return time.replace(tzinfo=time.tzinfo or datetime.UTC).timestamp()


def parse_request_times(
    values: Iterable[Any], argument_name: str, reference_time: float | None = None
) -> list[float]:
    """Converts the timestamps that a caller passed to Unix seconds, with NaN for a missing one.

    `values` may hold numbers, strings and datetimes, in the forms that a log's time column accepts.
    An invalid one raises a `TfreqError` that names `argument_name`.

    `reference_time` is any timestamp of the model's training log. If it is before 1990, that log's
    timestamps are sequence counters and not dates, and numbers are returned unchanged.
    """
    values = list(values)
    if all(map(_is_unix_time, values)):
        return [float(value) for value in values]
    has_counters = reference_time is not None and reference_time < CALENDAR_TIME_RANGE[0]
    try:
        return _parse_raw_times([_convert_to_raw_time(value) for value in values], has_counters)
    except (TypeError, ValueError, OverflowError) as error:
        # The rest of the message recommends a setting that only a log has.
        cause = str(error).partition(". ")[0].removesuffix(".")
        raise TfreqError(
            f"`{argument_name}` has a wrong value: {cause}. Pass Unix seconds, a datetime, or an "
            "ISO 8601 time such as '2024-01-31T10:30:00+01:00'."
        ) from None


def _is_unix_time(value: Any) -> bool:
    """Returns whether `value` is a number that can only be Unix seconds, from 1990 to 2033.

    The upper bound is `MIN_PACKED_HOUR`, from which a number could also be a date as YYYYMMDDHH.
    """
    if not isinstance(value, NUMBER_TYPES):
        return False
    return bool(CALENDAR_TIME_RANGE[0] < value < MIN_PACKED_HOUR)


def _convert_to_raw_time(value: Any) -> float | str | datetime.datetime:
    """Converts one time `value` of any type to a float, a zone-aware datetime or a string.

    Numbers and numeric strings give a float, and missing values NaN. Datetimes and ISO 8601 strings
    give a datetime, in UTC by default. Any other string is returned for format inference.
    """
    if isinstance(value, NUMBER_TYPES):
        return float(value)
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip()
    if text in MISSING_VALUE_TOKENS:
        return math.nan
    if isinstance(value, np.datetime64):
        text = str(value.astype("datetime64[s]"))
    with contextlib.suppress(ValueError):
        return float(text)
    try:
        time = datetime.datetime.fromisoformat(text)
    except ValueError:
        return text if isinstance(value, str | bytes) else float(value)
    return time.replace(tzinfo=time.tzinfo or datetime.UTC)


def _parse_raw_times(
    raw_times: list[float | str | datetime.datetime], has_counters: bool
) -> list[float]:
    """Converts a list of numbers, date strings and zone-aware datetimes to Unix seconds.

    The format of the strings and of the numbers (milliseconds, YYYYMMDD, ...) is inferred. With
    `has_counters`, numbers are sequence counters and not dates, and are returned unchanged. So are
    NaN and numbers that are not positive.
    """
    seconds = np.array(
        [raw_time if isinstance(raw_time, float) else math.nan for raw_time in raw_times]
    )
    is_text = np.array([isinstance(raw_time, str) for raw_time in raw_times])
    is_unix_time = (seconds > CALENDAR_TIME_RANGE[0]) & (seconds < MIN_PACKED_HOUR)
    needs_format = (seconds > 0) & ~is_unix_time & (not has_counters)
    if needs_format.any() or is_text.any():
        with open_connection() as connection:
            seconds[needs_format] = parse_numeric_times(connection, seconds[needs_format])
            if texts := [raw_time for raw_time in raw_times if isinstance(raw_time, str)]:
                seconds[is_text] = parse_text_times(connection, pa.array(texts))
    return [
        raw_time.timestamp() if isinstance(raw_time, datetime.datetime) else value
        for raw_time, value in zip(raw_times, seconds.tolist(), strict=True)
    ]


def open_connection() -> duckdb.DuckDBPyConnection:
    """Opens a cursor on the process's shared in-memory DuckDB database, whose time zone is UTC.

    It is for parsing timestamps, and avoids the cost of creating a new database.
    """
    return _get_database().cursor()


@functools.cache
def _get_database() -> duckdb.DuckDBPyConnection:
    """Returns the process's in-memory DuckDB database for parsing timestamps in UTC."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    database.execute("set global TimeZone = 'UTC'")
    return database


def format_time(seconds: float) -> str:
    """Formats Unix seconds as `YYYY-MM-DD HH:MM:SS` in UTC.

    A value outside about 1980 to 2109 is assumed to be a sequence number and not a date, and is
    formatted as a plain number.
    """
    if not CALENDAR_TIME_RANGE[0] / 2 < seconds < 2 * CALENDAR_TIME_RANGE[1]:
        return f"{seconds:.15g}"
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M:%S}"


def parse_numeric_times(connection: duckdb.DuckDBPyConnection, numbers: np.ndarray) -> np.ndarray:
    """Converts numeric timestamps to Unix seconds, with their format inferred from the values.

    They may be Unix time in any unit, dates such as 20240131, or spreadsheet day numbers. `numbers`
    may be overwritten.
    """
    return infer_number_format(numbers).parse_numbers(connection, numbers)


def infer_number_format(numbers: np.ndarray) -> NumberFormat:
    """Infers how `numbers` encodes timestamps, from at most 10,000 evenly spaced values.

    The returned format is one of: dates such as 20240131, spreadsheet serial dates, Unix time with
    its unit, or sequence numbers that are not dates. Values that are not positive and finite, such
    as the placeholder 0, are ignored. It raises `TfreqError` for dates with an ambiguous field
    order, such as 31012024.
    """
    sample = numbers[:: len(numbers) // 10_000 + 1]
    sample = sample[(sample > 0) & np.isfinite(sample)]
    if not len(sample):
        return NumberFormat(is_calendar=False)
    if packed_format := _infer_packed_format(sample):
        return NumberFormat(packed_format=packed_format)
    days = sample[(sample > DAY_NUMBER_RANGE[0]) & (sample < DAY_NUMBER_RANGE[1])]
    if 2 * len(days) > len(sample) and all(map(is_day_number, np.quantile(days, [0.01, 0.99]))):
        return NumberFormat(is_day_number=True)
    median = np.median(sample)
    unit = max(unit for unit in UNITS_PER_SECOND if unit == 1 or median >= 100 * unit * 1e6)
    return NumberFormat(unit=unit, is_calendar=is_calendar_time(median / unit))


def is_calendar_time(seconds: float) -> bool:
    """Returns whether `seconds`, read as Unix time, is a date from 1990 to 2040."""
    return bool(CALENDAR_TIME_RANGE[0] < seconds < CALENDAR_TIME_RANGE[1])


def is_day_number(number: float) -> bool:
    """Returns whether `number`, as a spreadsheet's serial date, is a day from 1990 to 2040."""
    return is_calendar_time(convert_day_numbers(number))


def convert_day_numbers(days: Any) -> Any:
    """Converts spreadsheet serial dates (days since 1899-12-30) to whole Unix seconds.

    `days` is a number or an array.
    """
    return np.round((days - EPOCH_DAY_NUMBER) * 86_400)


def parse_text_times(
    connection: duckdb.DuckDBPyConnection,
    texts: pa.Array,
    time_format: str | None = None,
    year: int | None = None,
) -> np.ndarray:
    """Parses the timestamp strings `texts` as Unix seconds.

    The format is inferred unless the `strptime` pattern `time_format` is given, and `year` is for a
    pattern without one. A placeholder such as "0000-00-00" gives 0. Any other unreadable or
    ambiguous text raises `BadValueError`.
    """
    text_format, seconds = infer_text_format(connection, texts, time_format, year)
    if np.isnan(seconds).any():
        text = texts[np.argmax(np.isnan(seconds))].as_py()
        raise BadValueError(text, describe_unreadable_text(connection, text, text_format))
    return seconds


def _infer_packed_format(sample: np.ndarray) -> str | None:
    """Returns the `strptime` format if over half of `sample` are dates like 20240131, or None.

    The date may be followed by hours, minutes and seconds. Unless every number is such a date, it
    raises `TfreqError` if all of them look like dates with the year last, or with a two-digit year.
    """
    median = np.median(sample)
    fractions = {
        "%Y%m%d" + time_format: _is_packed_date(np.round(sample), field_count).mean()
        for field_count, time_format in enumerate(PACKED_TIME_FORMATS)
        if PACKED_DATE_RANGE[0] <= median // 100**field_count <= PACKED_DATE_RANGE[1]
    }
    if 1 not in fractions.values():
        _reject_ambiguous_dates(sample)
    return next((name for name, fraction in fractions.items() if fraction > 0.5), None)


def _is_packed_date(numbers: np.ndarray, time_field_count: int) -> np.ndarray:
    """Returns a mask of the `numbers` that look like YYYYMMDD dates from 1990 to 2039.

    The date must be followed by `time_field_count` two-digit fields (hour, minute, second), each
    below 60.
    """
    date = numbers // 100**time_field_count
    is_date = (date >= PACKED_DATE_RANGE[0]) & (date <= PACKED_DATE_RANGE[1])
    is_date &= np.isin(date // 100 % 100, range(1, 13)) & np.isin(date % 100, range(1, 32))
    for index in range(time_field_count):
        is_date &= numbers // 100**index % 100 < 60
    return is_date


def _reject_ambiguous_dates(sample: np.ndarray) -> None:
    """Raises `TfreqError` if all numbers in `sample` look like dates that need a `time_format`.

    These are dates with the year last (31012024), or with a two-digit year first (240131). The
    latter needs at least three distinct values, and three distinct days if it includes minutes.
    """
    numbers = np.unique(sample)
    month = "(0[1-9]|1[012])"
    day = "(0[1-9]|[12][0-9]|3[01])"
    year_last = day + day + "(199[0-9]|20[0-3][0-9])"
    if all(re.fullmatch(year_last, f"{number:08.0f}") for number in numbers):
        raise TfreqError(
            f"Times such as {numbers[0]:08.0f} look like dates with the year last. State the "
            "format, as in --set 'Source.time_format = \"%d%m%Y\"'."
        )
    for field_count, time_format in enumerate(PACKED_TIME_FORMATS):
        hour = r"([01]\d|2[0-3])" if field_count else ""
        short_year = r"[0-3]\d" + month + day + hour + r"[0-5]\d" * (field_count - 1)
        is_match = (re.fullmatch(short_year, f"{number:.0f}") for number in numbers)
        if len(numbers) < 3 or not all(is_match):
            continue
        # Unix seconds can look like this too, but not for long.
        if field_count < 2 or len({f"{number:.0f}"[:6] for number in numbers}) > 2:
            raise TfreqError(
                f"Times such as {numbers[0]:.0f} look like dates with a year of two digits. State "
                f"the format, as in --set 'Source.time_format = \"%y%m%d{time_format}\"'."
            )
