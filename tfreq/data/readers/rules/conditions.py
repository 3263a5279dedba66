"""Translates a `--where` or `--target` condition to SQL. No input reaches DuckDB verbatim."""

import functools
import re
from collections.abc import Callable

from tfreq.data.readers.detection.column_names import find_column
from tfreq.data.readers.rules.condition_syntax import (
    CONSTANT_PATTERN,
    NUMBER_PATTERN,
    TOKEN_PATTERN,
    is_column_comparison,
    is_ordering_comparison,
    strip_identifier_quotes,
)
from tfreq.data.readers.rules.time_conditions import DATE_PATTERN, TimeColumn
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import Table, quote_literal
from tfreq.data.readers.values.decimal_commas import UNAMBIGUOUS_COMMA_NUMBER
from tfreq.errors import TfreqError


def build_condition_sql(
    table: Table, condition: str, flag: str, source: Source, time_column: str | None
) -> str:
    """Translates `condition` to an SQL predicate on the rows of `table`.

    Values are compared as timestamps if both sides are timestamps. Otherwise a quoted literal is
    compared as text and an unquoted one as a number, and two columns as numbers if possible.

    Args:
        flag: `--where` or `--target`, for error messages.
        source: Gives the format of `time_column`.
        time_column: The name of the log's time column.

    Raises:
        TfreqError: If `condition` is malformed, names an unknown column or mixes incompatible
            values.
    """

    @functools.cache
    def infer_times(name: str) -> TimeColumn | None:
        """Returns the time format of the column `name`, or None if it holds no timestamps."""
        return TimeColumn.infer(table, name, source if name == time_column else None, flag)

    sql_tokens = []
    index = 0
    while index < len(condition):
        if not (token := TOKEN_PATTERN.match(condition, index)):
            raise TfreqError(
                f"Cannot understand this part of {flag}: {condition[index:].strip()!r}. A valid "
                "condition looks like "
                "\"quantity > 0 and country in ('DE', 'FR') and coupon is not null\"."
            )
        sql_tokens.append(
            token["connective"]
            or _build_time_comparison(table, token, flag, time_column, infer_times)
            or _build_value_comparison(table, token, flag)
        )
        index = token.end()
    if not _is_well_formed(sql_tokens):
        raise TfreqError(
            f"{flag} {condition!r} is incomplete. It lacks a bracket, a comparison, or an 'and' "
            "or 'or' between two comparisons."
        )
    return " ".join(sql_tokens)


def _is_well_formed(sql_tokens: list[str]) -> bool:
    """Returns whether `sql_tokens` form one complete boolean expression.

    Each token is `and`, `or`, `not`, a parenthesis or a whole comparison.
    """
    symbols = {"and": "&", "or": "&", "not": "!", "(": "(", ")": ")"}
    # Each comparison becomes "x", and each valid combination is reduced to "x" in turn.
    expression = "".join(symbols.get(token.lower(), "x") for token in sql_tokens)
    reduction_count = 1
    while reduction_count:
        expression, reduction_count = re.subn(r"\(x\)|!x|x&x", "x", expression)
    return expression == "x"


def build_number_sql(text: str) -> str:
    """Returns SQL that casts `text` to a number, so that "4.0" equals 4 and "true" equals 1.

    `text` is an SQL expression. A decimal comma is accepted where it cannot separate thousands, as
    in "4,5". Any other non-numeric value gives NULL.
    """
    with_point = f"replace(regexp_extract({text}, '{UNAMBIGUOUS_COMMA_NUMBER}'), ',', '.')"
    return (
        f"coalesce(try_cast({text} as double), try_cast({text} as boolean)::double, "
        f"try_cast({with_point} as double))"
    )


def _build_time_comparison(
    table: Table,
    token: re.Match[str],
    flag: str,
    time_column: str | None,
    infer_times: Callable[[str], TimeColumn | None],
) -> str | None:
    """Returns SQL for one comparison of timestamps, or None for any other comparison.

    Null tests and `like` give None, and so do two numeric columns unless one is `time_column`.

    Args:
        token: The regex match of the comparison, such as `day >= '2024-01-31'`.
        time_column: The name of the log's time column.
        infer_times: Returns the time format of a column, or None if it holds no times.

    Raises:
        TfreqError: If a time column is ordered against text that is no time, or a column of
            counters is compared with anything but a number.
    """
    if token["null"] or "like" in (token["operator"] or "").lower():
        return None
    name = _resolve_column(table, token["column"], flag)
    if is_column_comparison(token):
        other_name = _resolve_column(table, token["value"], flag)
        if not (left := infer_times(name)) or not (right := infer_times(other_name)):
            return None
        if left.is_numeric and right.is_numeric and time_column not in (name, other_name):
            return None
        return f"({left.seconds_sql} {token['operator']} {right.seconds_sql})"
    literals = _list_literals(token)
    constants = [literal.strip("' ") for literal in literals]
    is_quoted = literals[0].startswith("'")
    has_dates = is_quoted and all(re.search(DATE_PATTERN, constant) for constant in constants)
    may_be_time = has_dates or table.has_timestamp_type(name) or name == time_column
    if not may_be_time or not (column := infer_times(name)):
        return None
    seconds = [column.parse_constant(constant, flag) for constant in constants]
    if None in seconds:
        is_ordering = is_ordering_comparison(token)
        if is_ordering and not all(re.fullmatch(NUMBER_PATTERN, value) for value in constants):
            raise TfreqError(
                f"{flag} compares the times in {name} with a value that is no time, in "
                f"{token[0].strip()!r}. Write a time such as '2024-01-31' or '2024-01-31 10:30'."
            )
        return None
    return _join_comparison(token, column.seconds_sql, [f"'{time!r}'::double" for time in seconds])


def _build_value_comparison(table: Table, token: re.Match[str], flag: str) -> str:
    """Returns SQL for one comparison of numbers or text, given its regex match `token`.

    Quoted literals are compared as text. Unquoted ones are compared as numbers, and the SQL raises
    an error for a non-numeric cell. Two columns are compared as numbers if both cells are numeric.

    Raises:
        TfreqError: If a column is unknown, or quoted and unquoted literals are mixed.
    """
    column = table.build_value_sql(_resolve_column(table, token["column"], flag))
    if token["null"]:
        return f"({column} {token['null']})"
    if is_column_comparison(token):
        other_column = table.build_value_sql(_resolve_column(table, token["value"], flag))
        operator = token["operator"]
        numeric_sql = f"{build_number_sql(column)} {operator} {build_number_sql(other_column)}"
        return f"coalesce({numeric_sql}, {column} {operator} {other_column})"
    literals = _list_literals(token)
    is_string = [literal.startswith("'") for literal in literals]
    if all(is_string):
        strings = [quote_literal(literal[1:-1].replace("''", "'")) for literal in literals]
        return _join_comparison(token, column, strings)
    if any(is_string):
        raise TfreqError(
            f"{flag} mixes numbers and text in {token[0].strip()!r}. Put either all of these "
            "values in single quotes, or none."
        )
    problem = f" in {token['column']} is not a number, but {flag} compares it with one."
    error_sql = f"error('''' || {column} || '''' || {quote_literal(problem)})"
    number_sql = f"if({column} is null, null, coalesce({build_number_sql(column)}, {error_sql}))"
    return _join_comparison(token, number_sql, [f"({literal})::double" for literal in literals])


def _join_comparison(token: re.Match[str], column: str, values: list[str]) -> str:
    """Returns the SQL comparison of the SQL expressions `column` and `values`.

    The operator, such as `<`, `in` or `between`, comes from `token`, the regex match of one
    comparison.
    """
    if token["within"]:
        return f"({column} {token['within']} ({', '.join(values)}))"
    return f"({column} {token['operator'] or token['between']} {' and '.join(values)})"


def _list_literals(token: re.Match[str]) -> list[str]:
    """Returns the literals on the right side of the comparison `token`, with their quotes."""
    return re.findall(CONSTANT_PATTERN, token["value"] or token["values"] or token["ends"], re.I)


def _resolve_column(table: Table, identifier: str, flag: str) -> str:
    """Returns the column of `table` that `identifier` refers to, or raises `TfreqError`."""
    name = strip_identifier_quotes(identifier)
    if not (column := find_column(table.columns, [name])):
        raise TfreqError(
            f"{flag} names the column {name!r}, which {table.name} does not have. Its columns "
            f"are: {', '.join(table.columns)}. If you meant a text value, put it in single quotes."
        )
    return column
