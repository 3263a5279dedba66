"""Detects which column holds the event's timestamp, where the names alone are ambiguous."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data import times
from tfreq.data.id_normalization import NUMBER_PATTERN
from tfreq.data.readers.detection.column_names import (
    DEFAULT_COLUMN_NAMES,
    format_column_option,
    normalize_name,
)
from tfreq.data.readers.detection.column_statistics import (
    Head,
    compute_fraction,
    count_distinct,
    is_constant_per_key,
)
from tfreq.data.readers.selection import KEY_ROLES
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError

DATE_PATTERN = (
    r"^([A-Za-z]{3,9},? )?(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ]\w{1,9}[-/. ]\d{4}|"
    r"\d\d?[-/]\w{1,3}[-/]\d\d\b|[A-Za-z]{3,9} \d\d?,? (\d{4}|\d\d:))"
)
# Names of counters that often stand in for a time.
COUNTER_NAMES = ("t", "dt", "day", "dayid", "week", "weekno", "weekid", "period", "step")
DAY = 86_400
# A date may be local, up to this far from UTC.
MAX_ZONE_OFFSET = 14 * 3600
# Words of the normalized names of columns that date an interaction,
EVENT_NAME_PATTERN = re.compile(
    "event|occur|happen|interact|action|activity|impress|view|click|purchas|bought|order|invoice"
    "|watch|play|listen|visit|rated|rating|checkin|sale|sold|served|shown"
)
# of columns that date a later step of the same record,
RECORD_STEP_PATTERN = re.compile("updat|modif|ingest|insert|generat|receiv|process|paid|approv")
# and of columns that date a shipment, an export, or a property of the user or item.
OTHER_NAME_PATTERN = re.compile(
    "ship|deliver|fulfil|cancel|refund|return|expir|delet|^due|^load|etl|export|sync"
    "|end(ed)?(at|time|date|ts)|first|last|prev|next|until|estimat|expect|promis|schedul"
    "|birth|^dob|signup|signedup|regist|join|since|releas|publish|upload|launch"
)
# Names of numbers that are no times, even if they are as large as Unix times.
ID_NAME_PATTERN = re.compile("(?!.*(date|day|time)).*(id|key|no|nr|num|number|code|phone)")
# Default names that often date something other than the event, such as the account.
GENERIC_NAMES = "createdat", "date", "time"
MIN_COMPARISON_COUNT = 10
# A column with fewer values may be constant for each user because the first rows span few days.
MIN_DISTINCT_TIME_COUNT = 5
# Most columns of a wide table are ruled out by this many of their values.
PREFILTER_ROW_COUNT = 20
NUMERIC_TIME_PATTERN = r"^\d{8,19}(\.\d+)?$"


def resolve_time_column(
    connection: duckdb.DuckDBPyConnection,
    table_name: str,
    head: Head,
    role_columns: dict[str, str],
    source: Source,
) -> Source:
    """Checks the time column that was detected by name against the table's other time columns.

    Returns `source`, or a copy that configures another column if that has the same timestamps at a
    finer precision. A time column that is already configured is not checked.

    Args:
        head: The values of each column in the table's first rows.
        role_columns: The detected column of each role, such as "user", "item" and "time".

    Raises:
        TfreqError: If no time column was detected but one may hold timestamps, or if another column
            disagrees with the detected one and may be the time of the event.
    """
    if "time" in source.configured_columns:
        return source
    default_column = role_columns.get("time")
    names = [name for name in head if name not in role_columns.values()]
    names = [name for name in names if _is_time_candidate(name, head[name])]

    @functools.cache
    def get_seconds(name: str) -> np.ndarray | None:
        """Returns the first rows of the column `name` as Unix seconds, or None if it has no dates.

        Numeric Unix timestamps count as dates. Missing values are NaN, and all values are if
        parsing fails, as for dates that need an explicit format. The result is cached.
        """
        return _parse_seconds(connection, head[name], source)

    def has_times(name: str) -> bool:
        """Returns whether the first rows of the column `name` are dates or Unix timestamps."""
        return get_seconds(name) is not None

    def is_event_time(name: str) -> bool:
        """Returns whether the column `name` may hold the time at which each event happened.

        This is a heuristic on its name and first rows, which is meant to exclude dates of the user,
        the item or a shipment, such as a signup or release date.
        """
        return _is_event_time_candidate(head, role_columns, name, has_times)

    if not default_column:
        candidates = sorted(filter(has_times, names), key=is_event_time, reverse=True)
        if not candidates:
            candidates = [name for name in head if normalize_name(name) in COUNTER_NAMES]
        if candidates:
            raise TfreqError(
                f"{table_name} has no column with a default name for the time, but "
                f"{', '.join(candidates)} may hold it. If so, pass "
                f"{format_column_option('time', candidates[0])}. If the log has no times and its "
                "rows are oldest first, pass --column time= with no name."
            )
        return source

    distinct_counts = {name: count_distinct(head[name]) for name in (default_column, *names)}
    finer_columns = []
    if not source.time_format:
        default_count = distinct_counts[default_column]
        finer_columns = [name for name in names if distinct_counts[name] > default_count]
        finer_columns = sorted(filter(has_times, finer_columns), key=distinct_counts.__getitem__)
    for name in reversed(finer_columns):
        if _is_refinement(get_seconds(name), get_seconds(default_column)):
            return dataclasses.replace(source, columns={**source.configured_columns, "time": name})

    conflicts = [name for name in finer_columns if _has_default_time_name(name)]
    conflicts += [
        name
        for name in names
        if name not in conflicts
        and _is_better_time_column(head, role_columns, name, get_seconds)
        and is_event_time(name)
    ]
    if conflicts:
        raise TfreqError(
            f"{table_name} has times in {default_column} and in {', '.join(conflicts)}, and they "
            "disagree. Name the column that says when the event happened: pass "
            f"{format_column_option('time', conflicts[0])} or "
            f"{format_column_option('time', default_column)}."
        )
    return source


def _is_event_time_candidate(
    head: Head, role_columns: dict[str, str], name: str, has_times: Callable[[str], bool]
) -> bool:
    """Guesses whether the column `name` holds event times, and not a date of the user or item.

    `has_times(name)` must say that it holds dates or timestamps. In `head`, the first rows, it must
    not be nearly constant per item, nor per user unless it has a name such as `viewed_at`. A name
    such as `ship_date` or `birthday` rules it out, except if the current time column is named
    `time` and has no dates, and so may be a duration.
    """
    default_column = role_columns.get("time", "")
    may_be_duration = normalize_name(default_column) == "time" and not has_times(default_column)
    if OTHER_NAME_PATTERN.search(normalize_name(name)) and not may_be_duration:
        return False
    if _has_event_name(name):  # It is constant for each user who has only one order.
        items = head[role_columns["item"]]
        is_attribute = is_constant_per_key(items, head[name], MIN_COMPARISON_COUNT)
    else:
        is_attribute = any(
            is_constant_per_key(head[role_columns[key]], head[name]) for key in KEY_ROLES
        )
    return not is_attribute and has_times(name)


def _is_better_time_column(
    head: Head,
    role_columns: dict[str, str],
    name: str,
    get_seconds: Callable[[str], np.ndarray | None],
) -> bool:
    """Guesses whether the column `name` is a better event time than `role_columns["time"]`.

    `head` has the table's first rows. `get_seconds` returns a column as Unix seconds, or None if it
    has no dates. There are three cases in which `name` may be better:

    - The current column has no dates, and sorts the rows differently from `name`.
    - The current column is constant per user or item, like a signup date, and `name` is not.
    - `name` is more specific, as `viewed_at` against `date`, and their times are days apart.
    """
    default_column = role_columns["time"]
    default_seconds = get_seconds(default_column)
    if default_seconds is None:
        seconds = get_seconds(name)
        return seconds is not None and not _has_same_order(head[default_column], seconds)
    has_event_name = _has_event_name(name)
    is_generic = normalize_name(default_column) in GENERIC_NAMES
    has_many_times = count_distinct(head[default_column]) >= MIN_DISTINCT_TIME_COUNT
    if has_event_name or (is_generic and has_many_times):
        for keys in head[role_columns["user"]], head[role_columns["item"]]:
            is_property = is_constant_per_key(keys, head[default_column], MIN_COMPARISON_COUNT)
            if is_property and not is_constant_per_key(keys, head[name]):
                is_distant = _is_days_apart(get_seconds(name), default_seconds, if_unknown=True)
                return is_distant or (has_event_name and has_many_times)
    if is_generic:
        has_better_name = has_event_name or (
            _has_default_time_name(name) and normalize_name(name) != "createdat"
        )
    else:
        has_better_name = (
            _has_default_time_name(name)
            and "event" in normalize_name(name)
            and "event" not in normalize_name(default_column)
        )
    # The time of a click or purchase that only some rows have is not the time of the row.
    is_filled = head[name].null_count <= head[default_column].null_count + 0.05 * len(head[name])
    if not has_better_name or not is_filled:
        return False
    return _is_days_apart(get_seconds(name), default_seconds, if_unknown=False)


def _has_event_name(column: str) -> bool:
    """Returns whether the name `column` refers to an interaction, as `viewed_at` does.

    A name that also refers to a later processing step, as `order_updated_at` does, does not count.
    """
    name = normalize_name(column)
    return bool(EVENT_NAME_PATTERN.search(name)) and not RECORD_STEP_PATTERN.search(name)


def _is_days_apart(first: np.ndarray | None, second: np.ndarray, if_unknown: bool) -> bool:
    """Returns whether two arrays of Unix seconds differ by more than rounding and time zones can.

    The 75th percentile of their absolute differences must exceed a day plus `MAX_ZONE_OFFSET`. The
    result is `if_unknown` if no row has both timestamps.
    """
    differences = np.abs(first - second) if first is not None else np.empty(0)
    differences = differences[np.isfinite(differences)]
    if not len(differences):
        return if_unknown
    return bool(np.quantile(differences, 0.75) > DAY + MAX_ZONE_OFFSET)


def _has_same_order(values: pa.Array, seconds: np.ndarray) -> bool:
    """Returns whether sorting the rows by the numbers in `values` nearly sorts `seconds` too.

    `seconds` may decrease in at most 5% of the steps. The result is True if under half of `values`
    are numbers, and otherwise False if none of those rows has a time.
    """
    is_number = pc.match_substring_regex(values, NUMBER_PATTERN).fill_null(False)
    if compute_fraction(is_number) < 0.5:
        return True  # parsing the column reports its values
    numbers = np.asarray(values.filter(is_number).cast(pa.float64()))
    seconds = seconds[np.asarray(is_number)]
    is_known = np.isfinite(seconds)
    if not is_known.any():
        return False
    ordered = seconds[np.lexsort((seconds, numbers))]
    ordered = ordered[np.isfinite(ordered)]
    return bool(np.mean(np.diff(ordered, prepend=ordered[0]) < 0) <= 0.05)


def _has_default_time_name(name: str) -> bool:
    """Returns whether `name` is a standard name of a time column, such as `timestamp` or `ts`.

    The names are those of `DEFAULT_COLUMN_NAMES`, with an optional suffix such as `_ms` or `_utc`.
    """
    without_unit = re.sub("(ms|us|ns|s|millis|utc)$", "", normalize_name(name))
    return not {normalize_name(name), without_unit}.isdisjoint(DEFAULT_COLUMN_NAMES["time"].split())


def _is_time_candidate(name: str, values: pa.Array) -> bool:
    """Returns whether the column `name` may hold timestamps, by a cheap test of its `values`.

    Over half must be non-null, and one of the first `PREFILTER_ROW_COUNT` non-null strings must
    look like a date, or have 8 to 19 digits in a column that is not named like an id.
    """
    if 2 * values.null_count >= len(values):
        return False
    first_values = values.drop_null()[:PREFILTER_ROW_COUNT].to_pylist()
    if any(re.match(DATE_PATTERN, value) for value in first_values):
        return True
    is_id = ID_NAME_PATTERN.fullmatch(normalize_name(name))
    return not is_id and any(re.match(NUMERIC_TIME_PATTERN, value) for value in first_values)


def _parse_seconds(
    connection: duckdb.DuckDBPyConnection, values: pa.Array, source: Source
) -> np.ndarray | None:
    """Parses the text `values` of a column, which may be dates or numbers, as Unix seconds.

    Returns:
        The seconds, with NaN for nulls, or all NaN if parsing fails, as when dates need an explicit
        format. None if at least half are null, or they are neither dates nor numeric times from
        1990 to 2040.
    """
    filled = values.drop_null()
    seconds = np.full(len(values), np.nan)
    if 2 * len(filled) <= len(values):
        return None
    if source.time_format:
        with contextlib.suppress(TfreqError, duckdb.Error):
            parsed = times.parse_text_times(connection, filled, source.time_format, source.year)
            seconds[np.asarray(values.is_valid())] = parsed
            return seconds
    are_dates = compute_fraction(pc.match_substring_regex(filled, DATE_PATTERN)) > 0.9
    if not are_dates and not pc.all(pc.match_substring_regex(filled, r"^-?\d+(\.\d+)?$")).as_py():
        return None
    try:
        if are_dates:
            parsed = times.parse_text_times(connection, filled)
        else:
            parsed = times.parse_numeric_times(
                connection, filled.cast(pa.float64()).to_numpy().copy()
            )
    except TfreqError:
        return seconds
    low, high = np.quantile(parsed, [0.05, 0.95], method="nearest")
    if not are_dates and not (times.is_calendar_time(low) and times.is_calendar_time(high)):
        return None
    seconds[values.is_valid().to_numpy(zero_copy_only=False)] = parsed
    return seconds


def _is_refinement(fine: np.ndarray | None, coarse: np.ndarray | None) -> bool:
    """Returns whether `coarse` is `fine`, truncated to the day, hour, minute or second.

    Both are Unix seconds, and None gives False. A constant time zone offset up to
    `MAX_ZONE_OFFSET`, daylight saving time and 1% of outliers are tolerated.
    """
    if fine is None or coarse is None:
        return False
    is_comparable = np.isfinite(fine) & np.isfinite(coarse)
    if not is_comparable.any():
        return False
    step = next((unit for unit in (DAY, 3600, 60) if not (coarse[is_comparable] % unit).any()), 1)
    low, high = np.quantile((fine - coarse)[is_comparable], [0.005, 0.995])
    # Daylight saving time moves a zone by an hour.
    max_spread = step + 3600 if step >= 3600 else step
    return bool(high - low <= max_spread and -MAX_ZONE_OFFSET <= low < step + MAX_ZONE_OFFSET)
