"""An input table in DuckDB, SQL that reads its columns as text, and errors with line numbers."""

import contextlib
import csv
import dataclasses
import functools
import itertools
import json
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.features import Feature
from tfreq.data.id_normalization import MISSING_VALUE_TOKENS
from tfreq.data.readers.detection.column_names import find_column
from tfreq.data.readers.formats import unpacking
from tfreq.errors import BadValueError, TfreqError

DECODING_ERRORS = UnicodeError, csv.Error, json.JSONDecodeError, zlib.error, *unpacking.ERRORS
ENCODING_HINT = (
    "Save the file as UTF-8, or name its encoding, as in --set \"Source.encoding = 'cp1252'\". "
    "Files from Windows are usually 'cp1252' or 'utf-16'."
)
# The number of rows in a table's head, from which the roles of its columns are inferred.
HEAD_ROW_COUNT = 5000
LIST_TYPES = ("list", "array")
NESTED_TYPES = (*LIST_TYPES, "struct", "map")
FRACTIONAL_TYPES = ("float", "double", "decimal")
DATABASE_NULL_TOKENS = ("", "NULL", "\\N")


@dataclasses.dataclass(frozen=True)
class Workspace:
    """A DuckDB connection, and a temporary directory for downloaded and unpacked files."""

    connection: duckdb.DuckDBPyConnection
    scratch_directory: Path


@contextlib.contextmanager
def open_workspace() -> Iterator[Workspace]:
    """Context manager that yields a DuckDB connection in UTC and a temporary directory.

    They are the fields of one `Workspace`, and both are disposed of on exit.
    """
    with (
        tempfile.TemporaryDirectory(prefix="tfreq-") as scratch_directory,
        duckdb.connect(config={"autoinstall_known_extensions": False}) as connection,
    ):
        connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false")
        # This optimizer turns a long `in (...)` into a join, which does not preserve row order.
        connection.execute("set disabled_optimizers = 'in_clause'")
        yield Workspace(connection, Path(scratch_directory))


@dataclasses.dataclass(frozen=True)
class Table:
    """A file, sheet or data frame as a lazy DuckDB relation.

    Attributes:
        name: The name in messages, which is usually the path.
        iterate_line_numbers: For a text file, yields the line number of each row.
        is_csv: Whether it is delimited text, which may have been written for a spreadsheet.
        explain_error: Rewrites a parser's error message, to add the location and the fix.
    """

    name: str
    relation: duckdb.DuckDBPyRelation
    iterate_line_numbers: Callable[[], Iterator[int]] | None = None
    is_csv: bool = False
    explain_error: Callable[[str], str] = str

    @functools.cached_property
    def columns(self) -> list[str]:
        """The column names."""
        return self.relation.columns

    @functools.cached_property
    def _type_ids(self) -> dict[str, str]:
        """The DuckDB type id of each column."""
        type_ids = [sql_type.id for sql_type in self.relation.types]
        return dict(zip(self.columns, type_ids, strict=True))

    def get_type(self, column: str) -> str:
        """Returns the DuckDB type id of `column`, such as "varchar" or "list"."""
        return self._type_ids[column]

    def has_timestamp_type(self, column: str) -> bool:
        """Returns whether `column` has a SQL timestamp or date type."""
        return self.get_type(column).startswith(("timestamp", "date"))

    def apply_query(self, query: str) -> "Table":
        """Returns a copy of this table that holds the lazy result of the SQL `query`.

        The query refers to this table by the name `rows`.
        """
        return dataclasses.replace(self, relation=self.relation.query("rows", query))

    def translate_errors(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager that turns this table's parser errors into `TfreqError`."""
        return translate_read_errors(self.name, self.explain_error)

    def read_head(self, columns: Sequence[str]) -> dict[str, pa.Array]:
        """Returns the first `HEAD_ROW_COUNT` values of each of `columns`, by column name.

        The values are trimmed text, with null for tokens such as "NULL" and "N/A". The elements of
        a list are joined with "^".
        """
        if not columns:
            return {}
        # Arrow replaces the missing values: DuckDB is slow to plan that for thousands of columns.
        expressions = [
            f"trim({self._build_cast_sql(column, '^')}) as c{index}"
            for index, column in enumerate(columns)
        ]
        with self.translate_errors():
            rows = (
                self.relation.limit(HEAD_ROW_COUNT).project(", ".join(expressions)).to_arrow_table()
            )
        missing_tokens = pa.array(MISSING_VALUE_TOKENS)
        null = pa.scalar(None, pa.string())
        return {
            name: pc.if_else(pc.is_in(values, missing_tokens), null, values).combine_chunks()
            for name, values in zip(columns, rows.columns, strict=True)
        }

    def read_column_head(self, column: str) -> pa.Array:
        """Returns the first `HEAD_ROW_COUNT` values of `column` as text, with null if missing."""
        return self.read_head([column])[column]

    def locate_value(self, column: str, value: str) -> str | None:
        """Returns where `value` first occurs in `column`, such as "log.csv, line 7", or None.

        It scans the whole table. A table that is not a text file gives a row number.
        """
        text_sql = self.build_text_sql(column)
        rows = self.relation.project(f"row_number() over () as row, {text_sql} as value")
        is_match = duckdb.ColumnExpression("value") == duckdb.ConstantExpression(value)
        matches = rows.filter(is_match).limit(1).fetchall()
        if not matches:
            return None
        row_number = matches[0][0]
        if not self.iterate_line_numbers:
            return f"{self.name}, row {row_number}"
        line_number = next(itertools.islice(self.iterate_line_numbers(), row_number - 1, None))
        return f"{self.name}, line {line_number}"

    def build_text_sql(
        self, column: str, separator: str = "|", null_tokens: Sequence[str] = DATABASE_NULL_TOKENS
    ) -> str:
        """Returns SQL for `column` as trimmed text.

        A float or decimal column loses a zero fraction (7.0 gives "7"), and only its NaN becomes
        NULL, whatever `null_tokens` is.

        Args:
            separator: Joins the elements of a list column.
            null_tokens: The values that become NULL.
        """
        if self.get_type(column) in FRACTIONAL_TYPES:
            null_tokens = ["nan"]
        text = self._build_cast_sql(column, separator)
        value = f"trim({text})"
        is_null = f"list_contains([{', '.join(map(quote_literal, null_tokens))}], {value})"
        # Most values start with a digit, and that test is much cheaper than the list search.
        return f"if(ascii({text}) between 48 and 57, {value}, if({is_null}, null, {value}))"

    def build_value_sql(self, column: str, separator: str = "|") -> str:
        """Returns SQL for `column` as trimmed text, with NULL for `MISSING_VALUE_TOKENS`.

        Those are strings such as "", "N/A" and "None". `separator` joins the elements of a list.
        """
        return self.build_text_sql(column, separator, null_tokens=MISSING_VALUE_TOKENS)

    def build_feature_sql(self, column: str, feature: Feature) -> str:
        """Returns SQL for the raw values of `feature`, with lists joined by its separator."""
        text = self.build_text_sql(column, feature.separator)
        # RecBole joins the values of its `_seq` columns with spaces.
        if feature.kind == "multi" and column.lower().endswith("_seq") and ":" in column:
            return f"replace({text}, ' ', {quote_literal(feature.separator)})"
        return text

    def _build_cast_sql(self, column: str, separator: str) -> str:
        """Returns SQL that casts `column` to text, and joins a list with `separator`.

        A float or decimal loses a zero fraction, so 7.0 gives "7".
        """
        identifier = quote_identifier(column)
        if self.get_type(column) in LIST_TYPES:
            return f"array_to_string({identifier}, {quote_literal(separator)})::varchar"
        if self.get_type(column) in FRACTIONAL_TYPES:
            # One missing value makes pandas store 7 as 7.0.
            return f"regexp_replace({identifier}::varchar, '\\.0+$', '')"
        return f"{identifier}::varchar"


@contextlib.contextmanager
def locate_bad_values(columns: Iterable[tuple[Table, str | None]]) -> Iterator[None]:
    """Context manager that adds the file, line and column to an error about an invalid value.

    On a `BadValueError`, it searches the (table, column name) pairs of `columns` for the value, and
    raises a `TfreqError` with its location. It re-raises the original error if none has it.
    """
    try:
        yield
    except BadValueError as error:
        for table, name in columns:
            column = find_column(table.columns, [name or ""])
            if column and (location := table.locate_value(column, error.value)):
                raise TfreqError(f"{location}, column {column}: {error}") from None
        raise


def quote_identifier(name: str) -> str:
    """Returns `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def quote_literal(text: str) -> str:
    """Returns `text` as a SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


@contextlib.contextmanager
def translate_read_errors(
    name: object, explain_error: Callable[[str], str] = str
) -> Iterator[None]:
    """Context manager that converts parser and I/O errors to a `TfreqError`.

    The message has the input's `name` and the cause. `explain_error` rewrites the text of the
    cause, unless that is an encoding error.
    """
    try:
        yield
    except (duckdb.Error, OSError, EOFError, *DECODING_ERRORS) as error:
        cause = re.split(r"\n\s*(?:Possible|LINE \d)", str(error))[0].strip()
        cause = re.sub(r"^([A-Za-z ]+ Error: )+", "", cause)
        # DuckDB quotes the whole row before it states the cause.
        cause = re.sub(r"(?s)(Original Line: [^\n]{0,200}).*(\n[^\n]+)$", r"\1\2", cause)[:1000]
        if isinstance(error, UnicodeError) or re.search("Invalid unicode|UTF-?8", cause, re.I):
            raise TfreqError(f"Cannot read {name}: {cause}\n{ENCODING_HINT}") from None
        raise TfreqError(f"Cannot read {name}: {explain_error(cause)}") from None
