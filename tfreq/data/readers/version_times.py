"""Finds and parses the column that says from when each row of an item table is valid."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data import times
from tfreq.data.id_normalization import NUMBER_PATTERN
from tfreq.data.readers.detection.column_names import find_column
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import Table, quote_identifier
from tfreq.errors import BadValueError, TfreqError

# The normalized names that are detected, in order of preference. Names such as `created_at` and
# `release_date` are left out, because they date the item and not a version.
VERSION_TIME_NAMES = (
    "validfrom effectivefrom effectiveat effectivedate effectivetime asof asofdate asoftime "
    "snapshotat snapshotdate snapshottime updatedat updatetime updatedate updated lastupdated "
    "modifiedat lastmodified changedat startdate starttime timestamp datetime eventtime date time "
    "ts day dt"
)


def find_version_time_column(table: Table, source: Source) -> str | None:
    """Returns the column of the item `table` that has the time of each version, or None.

    It is `source.item_table_time`, and otherwise one with a usual name or with the name of the
    log's time column. Raises `TfreqError` if the table lacks the column that the setting names.
    """
    if not source.item_table_time:
        log_time_names = filter(None, [source.configured_columns.get("time")])
        return find_column(table.columns, [*VERSION_TIME_NAMES.split(), *log_time_names])
    column = find_column(table.columns, [source.item_table_time])
    if not column:
        raise TfreqError(
            f"Source.item_table_time is {source.item_table_time!r}, but {table.name} has no such "
            f"column. Its columns are: {', '.join(table.columns)}."
        )
    return column


def build_version_time_sql(table: Table, column: str) -> str:
    """Returns SQL for `column` as text. A SQL timestamp or date becomes Unix seconds."""
    if table.has_timestamp_type(column):
        return f"epoch({quote_identifier(column)})::varchar"
    return table.build_value_sql(column)


def parse_version_times(texts: pa.Array, source: Source, is_seconds: bool) -> np.ndarray:
    """Parses the non-null `texts` as Unix seconds, in the forms that a log's times may have.

    `source.time_format` is the log's, so a table that does not match it has its format inferred.
    An unreadable text raises `BadValueError`.

    Args:
        is_seconds: Whether `texts` are Unix seconds already.
    """
    if is_seconds:
        return texts.cast(pa.float64()).to_numpy()
    encoded = texts.dictionary_encode()
    codes = encoded.indices.to_numpy()
    texts = encoded.dictionary
    with times.open_connection() as connection:
        if source.time_format:
            with contextlib.suppress(BadValueError):
                seconds = times.parse_text_times(connection, texts, source.time_format, source.year)
                return seconds[codes]
        # A spreadsheet's 1.5E+09 has lost its digits, so it is parsed as text, and rejected.
        is_number = pc.and_not(
            pc.match_substring_regex(texts, NUMBER_PATTERN), pc.match_substring(texts, "E+")
        ).to_numpy(zero_copy_only=False)
        seconds = np.empty(len(texts))
        numbers = np.array(texts.filter(is_number).cast(pa.float64()))
        seconds[is_number] = times.parse_numeric_times(connection, numbers)
        if not is_number.all():
            seconds[~is_number] = times.parse_text_times(connection, texts.filter(~is_number))
    return seconds[codes]
