"""Builds the SQL that selects the columns of one input table, and the rows that are dropped."""

import dataclasses

from tfreq.data.features import Feature
from tfreq.data.log import RowRole, Split
from tfreq.data.readers.detection.column_names import find_column, find_role_columns
from tfreq.data.readers.layouts import nested, prejoined
from tfreq.data.readers.layouts.history_padding import Padding
from tfreq.data.readers.layouts.nested import ROW_ROLE_COLUMN
from tfreq.data.readers.rules.conditions import build_condition_sql, build_number_sql
from tfreq.data.readers.rules.time_conditions import build_unfiltered_seconds_sql
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import NESTED_TYPES, Table, quote_identifier, quote_literal
from tfreq.errors import TfreqError

# The roles that every log must have a column for.
KEY_ROLES = ("user", "item")
WHERE_REASON = "that do not meet --where"
MISSING_USER_REASON = "without a user"


@dataclasses.dataclass(frozen=True)
class InputTable:
    """One table of a log, with the roles of its columns.

    Attributes:
        original: The table as it is in the file.
        events: The table with one event per row.
        role_columns: The column of `events` that has each role.
        history_columns: For pre-joined examples, the history column of each column that has one.
        split: The split that the file's name assigns to its rows.
        has_prior_clicks: Whether it holds only prior clicks, from before the rows of the other
            tables.
    """

    original: Table
    events: Table
    role_columns: dict[str, str]
    history_columns: dict[str, str]
    split: Split | None = None
    has_prior_clicks: bool = False

    def build_role_sql(self) -> dict[str, str]:
        """Maps each column role (user, item, time, ...) to SQL that reads its column as text.

        Missing values are NULL. A role whose column the event table lacks is left out.
        """
        return {
            role: self.events.build_value_sql(column)
            for role, column in self.role_columns.items()
            if column in self.events.columns
        }


def convert_to_events(
    table: Table, source: Source, history_padding: Padding | None = None
) -> InputTable:
    """Converts a raw input `table` to one event per row, and detects its user, item, ... columns.

    Nested lists are flattened. If each row holds a target item and a list of the user's earlier
    items, those become rows too, except for the padding id in `history_padding`. Returns an
    `InputTable` with the original table, the converted table and the detected column names.
    """
    table_input = inspect_table(table, source)
    if not table_input.history_columns:
        return table_input
    with table.translate_errors():
        events = prejoined.flatten_examples(
            table_input.events,
            role_columns=table_input.role_columns,
            history_columns=table_input.history_columns,
            padding=history_padding,
        )
    return dataclasses.replace(table_input, events=events)


def inspect_table(table: Table, source: Source) -> InputTable:
    """Flattens nested `table` rows, and detects the user, item, time, label and other columns.

    Returns an `InputTable` with the original table, the flattened table and the column names. A row
    that holds a target item and a list of earlier items stays one row, and the names of such
    history columns are recorded. It raises `TfreqError` if the user or item column is not found, or
    if a detected column holds lists or records.
    """
    with table.translate_errors():
        events = nested.flatten_table(table, source)
        columns = [name for name in events.columns if name != ROW_ROLE_COLUMN]
        role_columns = find_role_columns(columns, source.configured_columns, KEY_ROLES, table.name)
        history_columns = prejoined.find_history_columns(events, role_columns, source)
        role_columns.pop("history", None)
        for name in role_columns.values():
            if events.get_type(name) in NESTED_TYPES:
                raise TfreqError(
                    f"The column {name} of {table.name} holds lists or records, but it must have a "
                    "single value in each row."
                )
    return InputTable(table, events, role_columns, history_columns)


def build_column_expressions(
    table_input: InputTable, feature_columns: dict[Feature, str], source: Source
) -> dict[str, str]:
    """Returns the SQL expressions that read one log file's columns, keyed by internal column name.

    The keys are "user", "item", "time" and so on, and "feature <name>". Where they apply, there are
    also "time number" (numeric timestamps, for which "time" is NULL), "use" (whether a row is a
    history event or a prediction target), "window" (history length) and "part" (predefined train,
    validation or test split). It raises `TfreqError` if a file without nested lists lacks one of
    `feature_columns`.
    """
    table = table_input.events
    expressions = table_input.build_role_sql()
    if "time" in expressions:
        # Times are usually numbers, and nearly all distinct, so only other values are kept as text.
        number_sql = _build_time_number_sql(table, table_input.role_columns["time"], source)
        expressions["time number"] = number_sql
        expressions["time"] = f"if(isfinite({number_sql}), null, {expressions['time']})"
    if ROW_ROLE_COLUMN in table.columns:
        expressions["use"] = f"{quote_identifier(ROW_ROLE_COLUMN)}::tinyint"
    if prejoined.HISTORY_LENGTH_COLUMN in table.columns:
        expressions["window"] = f"{quote_identifier(prejoined.HISTORY_LENGTH_COLUMN)}::int"
    if table_input.split is not None:
        expressions["part"] = f"{table_input.split.value}::tinyint"
    for feature, name in feature_columns.items():
        if column := find_column(table.columns, [name]):
            expressions[f"feature {feature.name}"] = table.build_feature_sql(column, feature)
        elif ROW_ROLE_COLUMN in table.columns:
            expressions[f"feature {feature.name}"] = "null::varchar"
        else:
            raise TfreqError(f"{table.name} has no column {name!r}, which the first file has.")
    return expressions


def _build_time_number_sql(table: Table, column: str, source: Source) -> str:
    """Returns SQL for the timestamp in `column` as a number, or NaN if it must be parsed as text.

    A SQL timestamp gives Unix seconds, and a numeric value keeps its unit. With
    `source.time_format`, every value that is not a SQL timestamp gives NaN. Otherwise, with the row
    filter `source.where`, dates such as 03/04/2024 give Unix seconds too, in the field order
    inferred from the unfiltered table.
    """
    identifier = quote_identifier(column)
    # A spreadsheet's 1.5E+09 has lost its digits, so it is passed on as text, to be rejected.
    number = f"if(contains({identifier}::varchar, 'E+'), null, try_cast({identifier} as double))"
    if table.has_timestamp_type(column):
        number = f"epoch({identifier})"
    elif source.time_format:
        number = "null"
    elif source.where:
        number = f"coalesce({number}, {build_unfiltered_seconds_sql(table, column)})"
    return f"coalesce({number}, 'nan')::double"


def build_drop_conditions(table_input: InputTable, source: Source) -> dict[str, str]:
    """Maps each reason to drop a log row to its SQL condition, in order of precedence.

    The reasons are an empty row, a repeated CSV header, the user's filters `source.keep` (allowed
    column values) and `source.where`, and a missing user, item, timestamp, order (the tie-breaker
    of equal timestamps) or weight. A missing label is not among them, because it may mean "no
    click". The filters do not apply to a file of clicks from before the log. A missing weight does
    not drop a history-only row, nor a row of a labeled file that has one event per row.
    """
    table = table_input.events
    null_conditions = {role: f"{sql} is null" for role, sql in table_input.build_role_sql().items()}
    conditions = {"empty": " and ".join(null_conditions.values())}
    if table is table_input.original and table.is_csv:
        conditions["that repeat the header"] = " and ".join(
            _build_repeated_header_condition(table_input.role_columns[role]) for role in KEY_ROLES
        )
    if not table_input.has_prior_clicks:
        conditions |= _build_filter_conditions(table, source, table_input.role_columns.get("time"))
    for role, condition in null_conditions.items():
        if role == "label":
            continue
        if role == "weight" and ROW_ROLE_COLUMN in table.columns:
            condition += f" and {quote_identifier(ROW_ROLE_COLUMN)} != {RowRole.HISTORY.value}"
        elif role == "weight" and "label" in null_conditions:
            continue  # A click may take the weight of its impression's row, so `cleaning` decides.
        article = "an" if role in ("item", "order") else "a"
        conditions[f"without {article} {role}"] = condition
    return conditions


def _build_repeated_header_condition(column: str) -> str:
    """Returns a SQL condition that is true where the value of `column` is the column's name.

    This detects the header lines inside concatenated CSV files, also after a byte order mark.
    """
    with_byte_order_mark = quote_literal("\ufeff" + column)
    return f"{quote_identifier(column)} in ({quote_literal(column)}, {with_byte_order_mark})"


def _build_filter_conditions(
    table: Table, source: Source, time_column: str | None
) -> dict[str, str]:
    """Returns SQL conditions for the rows that the filters `source.keep` and `source.where` drop.

    Each key is the drop reason that is shown to the user. It raises `TfreqError` if `source.keep`
    names a column that `table` lacks.
    """
    conditions = {}
    for name, setting in (source.keep or {}).items():
        column = find_column(table.columns, [name])
        if not column:
            raise TfreqError(
                f"Source.keep names the column {name!r}, which {table.name} does not have. Its "
                f"columns are: {', '.join(table.columns)}."
            )
        values = setting if isinstance(setting, list | tuple) else [setting]
        comparisons = [_build_equality_sql(table.build_text_sql(column), value) for value in values]
        reason = f"with {column} other than {', '.join(map(str, values))}"
        conditions[reason] = f"({' or '.join(comparisons) or 'false'}) is not true"
    if source.where:
        where_sql = build_condition_sql(table, source.where, "--where", source, time_column)
        conditions[WHERE_REASON] = f"({where_sql}) is not true"
    return conditions


def _build_equality_sql(text_sql: str, value: object) -> str:
    """Returns SQL that compares `text_sql` with `value`, numerically if that is a number."""
    if isinstance(value, int | float):
        return f"{build_number_sql(text_sql)} = {float(value)}"
    return f"{text_sql} = {quote_literal(str(value))}"
