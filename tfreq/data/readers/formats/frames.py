"""Data frames as DuckDB tables, with the columns that they would have as files."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

import duckdb
import pyarrow as pa

from tfreq.data.readers.detection.column_names import find_role_column
from tfreq.data.readers.tables import HEAD_ROW_COUNT
from tfreq.errors import TfreqError

VIEW_NAME = "frame"


def check_is_frame(frame: Any, argument_name: str) -> None:
    """Raises `TfreqError`, naming `argument_name`, unless `frame` looks like a data frame.

    Its type must have the attribute `columns` or implement the Arrow stream protocol.
    """
    if not any(hasattr(type(frame), name) for name in ("columns", "__arrow_c_stream__")):
        raise TfreqError(
            f"The {argument_name} must be one path, or a pandas, Polars or Arrow table, and not a "
            f"{type(frame).__name__}. For several files, pass their directory or a glob."
        )


def register_frame(connection: duckdb.DuckDBPyConnection, frame: Any) -> duckdb.DuckDBPyRelation:
    """Returns `frame` as a relation of `connection`, without modifying `frame`.

    The named levels of a pandas index become columns, and so does an unnamed datetime level if
    there is no time column. Columns of a type that DuckDB cannot read, such as the intervals of
    `pd.cut`, become text.
    """
    with warnings.catch_warnings(action="ignore"):
        if _is_frame_of("pandas", frame):
            frame = _convert_pandas_columns(connection, _move_index_to_columns(frame))
        elif _is_frame_of("polars", frame):
            frame = _convert_polars_columns(connection, frame)
        elif isinstance(frame, pa.Table):
            frame = _convert_arrow_columns(connection, frame)
        connection.register(VIEW_NAME, frame)
        return connection.table(VIEW_NAME)


def _is_frame_of(library_name: str, frame: Any) -> bool:
    """Returns whether `frame` is a `DataFrame` of the library `library_name`."""
    library = sys.modules.get(library_name)  # neither library is a dependency
    return library is not None and isinstance(frame, library.DataFrame)


def _move_index_to_columns(frame: Any) -> Any:
    """Returns a shallow copy of a pandas `frame` with its index levels turned into columns.

    A named level is added unless a column has its name. An unnamed level of dates or times becomes
    `timestamp` unless there is a time column. Other levels are dropped.
    """
    frame = frame.copy(deep=False)
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        column_names = [str(column) for column in frame.columns]
        is_time = values.inferred_type in ("datetime64", "datetime", "date", "period")
        if name is None and is_time and not find_role_column(column_names, "time", {}):
            frame["timestamp"] = values
        elif name is not None and str(name) not in column_names:
            frame[name] = values
    return frame.reset_index(drop=True)


def _convert_pandas_columns(connection: duckdb.DuckDBPyConnection, frame: Any) -> Any:
    """Converts the unsupported columns of a pandas `frame` to text in place, and returns `frame`.

    They are those that DuckDB or Arrow cannot read. Nothing is converted if DuckDB can read the
    first rows of the whole frame.
    """
    if _is_readable(connection, frame):
        return frame
    for index in range(frame.shape[1]):
        column = frame.iloc[:, index]
        if str(column.dtype) in ("bool", "int32", "int64", "float32", "float64", "str"):
            continue
        # DuckDB converts all columns to Arrow if one of them has an Arrow type.
        if not _is_readable(connection, column.to_frame()) or not _is_arrow_compatible(column):
            frame.isetitem(index, column.astype(object).map(str, na_action="ignore"))
    return frame


def _convert_polars_columns(connection: duckdb.DuckDBPyConnection, frame: Any) -> Any:
    """Returns a Polars `frame` after converting the columns that DuckDB cannot read to text."""
    if _is_readable(connection, frame):
        return frame
    columns = {}
    for column in frame.get_columns():
        is_readable = _is_readable(connection, column.to_frame())
        columns[column.name] = column if is_readable else _convert_to_text(column.to_list())
    return type(frame)(columns)


def _convert_arrow_columns(connection: duckdb.DuckDBPyConnection, table: pa.Table) -> pa.Table:
    """Returns an Arrow `table` after converting the columns that DuckDB cannot read to text."""
    if _is_readable(connection, table):
        return table
    for index, name in enumerate(table.column_names):
        if not _is_readable(connection, table.select([index])):
            table = table.set_column(index, name, _convert_to_text(table[index].to_pylist()))
    return table


def _is_readable(connection: duckdb.DuckDBPyConnection, frame: Any) -> bool:
    """Returns whether DuckDB can read the first `HEAD_ROW_COUNT` rows of `frame`."""
    try:
        connection.register(VIEW_NAME, frame)
        connection.table(VIEW_NAME).limit(HEAD_ROW_COUNT).to_arrow_table()
    except duckdb.Error:
        return False
    return True


def _is_arrow_compatible(column: Any) -> bool:
    """Returns whether the pandas series `column` can be converted to an Arrow array."""
    try:
        pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return False
    return True


def _convert_to_text(values: Iterable[Any]) -> pa.Array:
    """Returns `values` as an Arrow array of strings, with null for None."""
    return pa.array([None if value is None else str(value) for value in values], pa.string())
