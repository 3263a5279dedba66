"""Comparisons of a condition that involve times, which are read as the log's own times are."""

import contextlib
import dataclasses
import re
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data import times
from tfreq.data.id_normalization import NUMBER_PATTERN
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import Table, locate_bad_values, quote_identifier, quote_literal
from tfreq.data.time_formats import TextFormat, infer_text_format
from tfreq.errors import BadValueError, TfreqError

SAMPLE_ROW_COUNT = 10_000
# The time of day does not affect the inferred format, so one text for each date and zone suffices.
TIME_OF_DAY_PATTERN = r"\d\d?:\d\d(:\d\d(\.\d+)?)?"
# Outside the log's time column, only a text with a four-digit year is taken for a date.
DATE_PATTERN = r"(19|20)\d\d[-/.]\d\d?([-/.]\d|$)|\w[-/., ]+\w+[-/., ]+(19|20)\d\d\b"
MIN_READABLE_FRACTION = 0.9


@dataclasses.dataclass(frozen=True)
class TimeColumn:
    """A column that holds times.

    Attributes:
        seconds_sql: SQL for a cell's Unix seconds. It raises an error for an unreadable cell.
        is_calendar: False if the times are counters.
        is_numeric: Whether the column has only numbers.
    """

    name: str
    seconds_sql: str
    text_format: TextFormat = dataclasses.field(default_factory=TextFormat)
    is_calendar: bool = True
    is_numeric: bool = False

    @classmethod
    def infer(cls, table: Table, name: str, source: Source | None, flag: str) -> Self | None:
        """Returns the time format of the column `name`, with SQL that converts it to seconds.

        It serves comparisons in `--where` and `--target`. For a column other than the log's time
        column, the result is None if under `MIN_READABLE_FRACTION` of its first rows are dates or
        numbers, or if the numbers are not calendar times, as sequence numbers are not. A column of
        a timestamp type is always accepted.

        Args:
            source: The log's settings if this is its time column, and otherwise None.
            flag: `--where` or `--target`, for error messages.
        """
        if table.has_timestamp_type(name):
            return cls(name, f"epoch({quote_identifier(name)})")
        text = table.build_value_sql(name)
        head = table.read_column_head(name).drop_null()
        is_number = pc.match_substring_regex(head, NUMBER_PATTERN).to_numpy(zero_copy_only=False)
        is_date = pc.match_substring_regex(head, DATE_PATTERN).to_numpy(zero_copy_only=False)
        if not source and np.sum(is_number | is_date) < MIN_READABLE_FRACTION * len(head):
            return None
        text_format = TextFormat(source.time_format, source.year) if source else TextFormat()
        if text_format.time_format:
            is_number[:] = False
        is_numeric = bool(len(head) and is_number.all())
        number_format = times.NumberFormat()
        with table.translate_errors(), locate_bad_values([(table, name)]):
            if is_number.any():
                number_format = times.infer_number_format(_sample_numbers(table, text))
            if not is_numeric:
                text_format = _infer_text_format(table, text, text_format)
        is_calendar = number_format.is_calendar or not is_numeric
        if not is_calendar and not source:
            return None
        problem = quote_literal(f"' in {name} is not a time, but {flag} compares it with one.")
        options = [
            text_format.build_seconds_sql("cell"),
            f"if(cell is null, null, error('''' || cell || {problem}))",
        ]
        if not text_format.time_format:
            options.insert(0, number_format.build_seconds_sql("try_cast(cell as double)"))
        seconds_sql = f"list_transform([{text}], lambda cell: coalesce({', '.join(options)}))[1]"
        return cls(name, seconds_sql, text_format, is_calendar, is_numeric)

    def parse_constant(self, constant: str, flag: str) -> float | None:
        """Parses a literal that the condition of `flag` compares with this column, as Unix seconds.

        If the column has counters (sequence numbers, not calendar times), it returns the number
        itself. It returns None if `constant` is not a time.

        Raises:
            TfreqError: If `constant` is an invalid date, or is not a number and the column has
                counters.
        """
        is_number = bool(re.fullmatch(NUMBER_PATTERN, constant))
        if not self.is_calendar and is_number:
            return float(constant)
        if not self.is_calendar:
            raise TfreqError(
                f"{flag} compares {self.name} with {constant!r}, but that column holds counters "
                "and no calendar times. Compare it with a number."
            )
        if re.fullmatch(r"(19|20)\d\d(-\d\d)?", constant) and not self.text_format.time_format:
            return times.parse_iso_time(f"{constant}-01-01"[:10])
        if not re.match(r"\d{4}-\d\d-\d\d", constant):
            with times.open_connection() as connection:
                (seconds,) = self.text_format.parse_texts(connection, pa.array([constant]))
            if times.is_calendar_time(seconds):
                return float(seconds)
        if not re.search(r"\d", constant):
            return None
        (seconds,) = times.parse_request_times([constant], flag)
        return seconds if not is_number or times.is_calendar_time(seconds) else None


def build_unfiltered_seconds_sql(table: Table, name: str) -> str:
    """Returns SQL that parses dates such as `03/04/2024` in the time column `name` as Unix seconds.

    The rows that `--where` keeps may fit both day first and month first, so the order is inferred
    from the unfiltered table. The SQL is `null` if the first rows have no such dates or no format
    fits. Cells that give NULL are parsed after filtering, as usual.
    """
    head = table.read_column_head(name)
    if not pc.any(pc.match_substring_regex(head, r"^\d\d?[-/. ]\w+[-/. ]")).as_py():
        return "null"
    with table.translate_errors(), contextlib.suppress(BadValueError):
        text = table.build_value_sql(name)
        return _infer_text_format(table, text, TextFormat()).build_seconds_sql(text)
    return "null"


def _sample_numbers(table: Table, text: str) -> np.ndarray:
    """Evaluates the SQL expression `text` as numbers, on up to `SAMPLE_ROW_COUNT` random rows.

    The sample is reproducible. A value that is not a number gives NaN.
    """
    numbers = table.relation.project(f"try_cast({text} as double) as number")
    sampling = f"using sample reservoir({SAMPLE_ROW_COUNT} rows) repeatable (0)"
    sample = numbers.query("time_numbers", f"select number from time_numbers {sampling}")
    return sample.to_arrow_table()["number"].to_numpy()


def _infer_text_format(table: Table, text: str, configured_format: TextFormat) -> TextFormat:
    """Infers the format of the timestamps in the SQL expression `text`, from all rows of `table`.

    A format string or year in `configured_format` is kept. Without a format string, numeric cells
    are ignored.
    """
    cells = table.relation.project(f"{text} as cell").filter("cell is not null")
    if not configured_format.time_format:
        cells = cells.filter("try_cast(cell as double) is null")
    examples = cells.aggregate(
        "min(cell) as cell", f"regexp_replace(cell, '{TIME_OF_DAY_PATTERN}', '')"
    )
    texts = examples.to_arrow_table()["cell"].combine_chunks().sort()
    with times.open_connection() as connection:
        return infer_text_format(
            connection, texts, configured_format.time_format, configured_format.year
        )[0]
