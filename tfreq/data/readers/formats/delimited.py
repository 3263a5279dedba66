"""Opens CSV and other delimited files as tables of text columns. A malformed row is an error."""

import contextlib
import csv
import dataclasses
import functools
import glob
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import duckdb

from tfreq.data.readers.detection.column_names import find_role_column
from tfreq.data.readers.formats import csv_syntax, files, limits
from tfreq.data.readers.formats.csv_syntax import OPEN_QUOTE, Layout
from tfreq.data.readers.formats.unpacking import InputFile
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import (
    ENCODING_HINT,
    Table,
    Workspace,
    quote_literal,
    translate_read_errors,
)
from tfreq.errors import TfreqError

MAX_TITLE_LINES = 50
MAX_HEADER_CHARACTERS = 2 * limits.MEGABYTE
# DuckDB's default is 16 times the line limit, and each query for a few rows fills one buffer.
BUFFER_BYTES = 2 * limits.MAX_LINE_BYTES
QUOTING_HINT = (
    "If quotes are ordinary characters in this file, set Source.quote = ''. If a backslash escapes "
    "them, set Source.escape = '\\\\'."
)

# These datasets' files have no header and no quoting: their separator and columns.
RATING_COLUMNS = ("user", "item", "rating", "timestamp")
MOVIELENS_LAYOUTS: dict[str, tuple[str, Sequence[str]]] = {
    "u.data": ("\t", RATING_COLUMNS),
    "u.user": ("|", ("user", "age", "gender", "occupation", "zip")),
    "ratings.dat": ("::", RATING_COLUMNS),
    "movies.dat": ("::", ("item", "title", "genres")),
    "users.dat": ("::", ("user", "gender", "age", "occupation", "zip")),
}
MIND_COLUMNS = {"behaviors.tsv": ("impression_id", "user", "time", "history", "impressions")}


class _SplitLine(NamedTuple):
    """One of a file's first lines, split at one of the possible separators."""

    separator: str
    cells: list[str]
    line_number: int


def get_default_encoding(file: InputFile) -> str:
    """Returns the default encoding of `file`: UTF-8, but Latin-1 for MovieLens 1M's titles."""
    return "latin-1" if _get_base_name(file) == "movies.dat" else "utf-8"


def _get_base_name(file: InputFile) -> str:
    """Returns the lowercase name of `file`, without its compression suffix."""
    return files.strip_compression_suffix(file.name).name.lower()


def open_delimited(
    workspace: Workspace, file: InputFile, source: Source, key_roles: Sequence[str]
) -> Table:
    """Opens a CSV or other delimited file as a lazy DuckDB table whose columns are all text.

    The separator, the header line and backslash escapes are detected. MovieLens and MIND files,
    which have no header, are recognized by file name.

    Args:
        key_roles: The roles whose column names identify the header line, as `("user", "item")`.
    """
    profile = csv_syntax.profile_text(file, source.quote)
    name = _get_base_name(file)
    if name in MOVIELENS_LAYOUTS:
        separator, default_names = MOVIELENS_LAYOUTS[name]
        names = source.column_names or default_names
        skip = 0
    else:
        separator, names, skip = _find_header(file, source, key_roles, MIND_COLUMNS.get(name))
    # Titles in MovieLens and RecBole files may start with a quote.
    quote = (
        "" if name in MOVIELENS_LAYOUTS or _is_unquoted_recbole(file, names, skip) else source.quote
    )
    escape = (source.escape or quote) if quote else ""
    layout = Layout(file, separator, names, skip, quote, escape)
    if quote and not source.escape and profile.has_backslash_quotes:
        layout = _detect_escape(workspace.connection, layout)
    may_have_quotes = bool(quote) and profile.has_quotes
    explain = functools.partial(_explain_error, layout, may_have_quotes)
    # Irregular lines need no repair if they are all within quoted cells.
    if profile.has_irregular_lines and not (
        may_have_quotes and _can_parse_without_normalizing(workspace, layout)
    ):
        with translate_read_errors(file.name, explain):
            layout = layout.normalize_lines(workspace.scratch_directory)
    relation = _read_csv(workspace.connection, layout)
    if may_have_quotes and len(names) > 1:
        relation = relation.filter(layout.build_open_quote_filter())
    return Table(
        str(file.name),
        relation,
        iterate_line_numbers=layout.iterate_row_line_numbers,
        is_csv=True,
        explain_error=explain,
    )


def _format_csv_arguments(layout: Layout) -> str:
    """Returns the path and dialect arguments for DuckDB's `read_csv` and `sniff_csv`, as SQL."""
    pattern = glob.escape(str(layout.file.path))
    return (
        f"{quote_literal(pattern)}, header = false, skip = {layout.skip}, "
        f"sep = {quote_literal(layout.separator)}, quote = {quote_literal(layout.quote)}, "
        f"max_line_size = {limits.MAX_LINE_BYTES}, buffer_size = {BUFFER_BYTES}, "
        "hive_partitioning = false"
    )


def _read_csv(connection: duckdb.DuckDBPyConnection, layout: Layout) -> duckdb.DuckDBPyRelation:
    """Returns a lazy DuckDB relation that reads a CSV file, with all columns as text.

    `layout` holds the file, its column names and its dialect, such as separator and quote.
    """
    types = ", ".join(f"{quote_literal(name)}: 'varchar'" for name in layout.names)
    return connection.sql(
        f"from read_csv({_format_csv_arguments(layout)}, escape = {quote_literal(layout.escape)}, "
        f"auto_detect = false, columns = {{{types}}})"
    )


def _can_parse_without_normalizing(workspace: Workspace, layout: Layout) -> bool:
    """Returns whether DuckDB can read a CSV file as it is, without normalized line endings.

    `layout` holds the file and its dialect. The lines before the first data row must have one kind
    of line ending, and a query that counts all rows must succeed.
    """
    # Among the lines that it skips, DuckDB miscounts mixed endings instead of rejecting them.
    skipped_lines = itertools.islice(layout.file.iterate_lines(newline=""), layout.skip)
    if len({line.removeprefix(line.rstrip("\r\n")) for line in skipped_lines}) > 1:
        return False
    try:
        _read_csv(workspace.connection, layout).count("*").fetchall()
    except duckdb.Error:
        return False
    return True


def _explain_error(layout: Layout, may_have_quotes: bool, cause: str) -> str:
    """Returns a user-facing message for the CSV parser's error text `cause`.

    For an unmatched quote, it gives the line number and the quoting settings to change. For a row
    with too few or too many cells, it adds the expected number. Other errors keep their text.
    """
    is_syntax_error = re.search(f"{OPEN_QUOTE}|CSV Error|state machine|field limit", cause)
    if may_have_quotes and is_syntax_error and (line_number := layout.find_open_quote()):
        return (
            f"{OPEN_QUOTE} in line {line_number}, or is closed before the end of its cell. "
            f"{QUOTING_HINT}"
        )
    hint = QUOTING_HINT if may_have_quotes and is_syntax_error else ""
    if "Number of Col" in cause:
        hint = f"Every row must have {len(layout.names)} cells. Correct or delete this line. {hint}"
    return f"{cause}\n{hint}".strip()


def _is_unquoted_recbole(file: InputFile, names: Sequence[str], header_line: int) -> bool:
    """Returns whether `file` seems to be a RecBole dataset file, in which quotes are plain text.

    One of the column `names` must have RecBole's type suffix `:token`, and the header line no
    double quote. RecBole quotes nothing, but a program that saves its file again may quote every
    cell.

    Args:
        header_line: The 1-based line number of the header, or 0 if there is none.
    """
    if not any(":token" in name.lower() for name in names):
        return False
    lines = list(itertools.islice(file.iterate_lines(), header_line))
    return not any('"' in line for line in lines[-1:])


def _detect_escape(connection: duckdb.DuckDBPyConnection, layout: Layout) -> Layout:
    """Returns the CSV dialect `layout`, with backslash as its escape if DuckDB detects that.

    Spark's files escape quotes with a backslash. If the sniffer finds another escape character or
    fails, `layout` is returned unchanged.
    """
    with contextlib.suppress(duckdb.Error):  # reading the file gives the better message
        arguments = f"{_format_csv_arguments(layout)}, all_varchar = true, ignore_errors = true"
        if connection.sql(f"select Escape from sniff_csv({arguments})").fetchall() == [("\\",)]:
            return dataclasses.replace(layout, escape="\\")
    return layout


def _find_header(
    file: InputFile, source: Source, key_roles: Sequence[str], default_names: Sequence[str] | None
) -> tuple[str, Sequence[str], int]:
    """Detects the header of a delimited file among its first `MAX_TITLE_LINES` lines.

    The header is the first line that names a column for each of `key_roles`, such as user and item.
    Without such a line, `source.column_names` applies if it is set. The next choices are a line
    that names the first role's column, `default_names`, and the first line with several cells.
    DuckDB's sniffer is not used: one malformed row makes it take another separator, or skip all
    rows above it as a title.

    Args:
        default_names: The columns of a well-known file that has no header.

    Returns:
        The separator, the column names, and the number of lines before the first data row.
    """
    candidates = []
    for line in _split_first_lines(file):
        if line.line_number == 1 and not source.column_names:
            limits.check_column_count(file.name, len(line.cells))
        if len(line.cells) > limits.MAX_COLUMN_COUNT:
            continue
        if all(find_role_column(line.cells, role, source.configured_columns) for role in key_roles):
            return _parse_header(line)
        candidates.append(line)
    if not candidates:
        raise TfreqError(f"{file.name} is empty.")
    multicolumn_lines = [line for line in candidates if sum(map(bool, line.cells)) > 1]
    if not source.column_names:
        # A table of lists has no item column yet, and one with an index may have none either.
        for line in multicolumn_lines:
            if find_role_column(line.cells, key_roles[0], source.configured_columns):
                return _parse_header(line)
    names = source.column_names or default_names
    if not names:
        # This suits a table whose key is `id`, and the error message that lists the columns.
        return _parse_header((multicolumn_lines or candidates)[0])
    matching_lines = (line for line in candidates if len(line.cells) == len(names))
    return next(matching_lines, candidates[0]).separator, names, 0


def _parse_header(line: _SplitLine) -> tuple[str, Sequence[str], int]:
    """Returns the separator, the deduplicated column names and the line number of a header `line`.

    The 1-based line number equals the number of lines before the first data row.
    """
    return line.separator, _deduplicate_names(line.cells), line.line_number


def _split_first_lines(file: InputFile) -> Iterator[_SplitLine]:
    """Yields the first `MAX_TITLE_LINES` lines of `file`, split into cells, as header candidates.

    Each line is cut to `MAX_HEADER_CHARACTERS` and, unless all its cells are empty, yielded once
    for each of the separators comma, semicolon, tab and `|`.

    Raises:
        TfreqError: If one of these lines has a NUL byte.
    """
    first_lines = itertools.islice(file.iterate_lines(), MAX_TITLE_LINES)
    lines = [line[:MAX_HEADER_CHARACTERS] for line in first_lines]
    if any("\0" in line for line in lines):
        raise TfreqError(
            f"{file.name} contains NUL bytes, so it is corrupt or is not UTF-8 text. "
            f"{ENCODING_HINT}"
        )
    csv.field_size_limit(limits.MAX_LINE_BYTES)
    for line_number, line in enumerate(lines, 1):
        for separator in ",;\t|":
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
            if any(cells):
                yield _SplitLine(separator, cells, line_number)


def _deduplicate_names(names: list[str]) -> list[str]:
    """Returns unique column `names`, by appending " (column N)" to empty and repeated ones.

    The comparison ignores letter case, and the first occurrence of a name is unchanged.
    """
    seen_names = {""}
    unique_names = []
    for column_number, name in enumerate(names, 1):
        is_taken = name.lower() in seen_names
        unique_names.append(f"{name} (column {column_number})".strip() if is_taken else name)
        seen_names.add(name.lower())
    return unique_names
