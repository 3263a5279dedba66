"""Reads `Source.target` and `Source.value` into the row arrays `IS_TARGET` and `VALUE`."""

from collections.abc import Sequence

from tfreq.data.features import Feature
from tfreq.data.log import IS_TARGET, VALUE, InteractionLog
from tfreq.data.readers.detection.column_names import find_column
from tfreq.data.readers.detection.target_features import NON_FEATURE_ROLES
from tfreq.data.readers.item_versions import look_up_row_values
from tfreq.data.readers.layouts.nested import ROW_ROLE_COLUMN
from tfreq.data.readers.rules.conditions import build_condition_sql
from tfreq.data.readers.selection import InputTable
from tfreq.data.readers.side_tables import SideTable, SideTables
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import NESTED_TYPES
from tfreq.errors import TfreqError


def find_value_column(first: InputTable, side_tables: SideTables, source: Source) -> str | None:
    """Returns the column `source.value` of the log's first table.

    The result is None if the setting is unset, or if only the item table has that column.

    Raises:
        TfreqError: If neither table has the column, if it holds lists or records, or if it has
            a role such as user or time.
    """
    if not source.value:
        return None
    columns = [name for name in first.events.columns if name != ROW_ROLE_COLUMN]
    if column := find_column(columns, [source.value]):
        if first.events.get_type(column) in NESTED_TYPES:
            raise TfreqError(f"--value needs a number in each row, but {column} holds lists.")
        for role in NON_FEATURE_ROLES:
            if first.role_columns.get(role) == column:
                raise TfreqError(f"--value needs an amount, but {column} is the {role} column.")
        return column
    item_columns = side_tables["item"].table.columns if "item" in side_tables else []
    if find_column(item_columns, [source.value]):
        return None
    suffix = f" Those of the item table are: {', '.join(item_columns)}." if item_columns else ""
    raise TfreqError(
        f"--value names the column {source.value!r}, which {first.original.name} does not have. "
        f"Its columns are: {', '.join(columns)}.{suffix}"
    )


def is_label_condition(role_columns: dict[str, str], source: Source) -> bool:
    """Returns whether the condition `source.target` names the label among `role_columns`.

    Raises:
        TfreqError: If it names other columns too, which leaves open which non-clicks it selects.
    """
    label = role_columns.get("label")
    is_label = [bool(label and find_column([label], [name])) for name in source.target_columns]
    if any(is_label) and not all(is_label):
        raise TfreqError(
            f"--target {source.target!r} combines the label column {label} with other columns. A "
            "click model predicts its label, so leave that out of the condition."
        )
    return any(is_label)


def build_target_expressions(
    table_input: InputTable, value_column: str | None, source: Source
) -> dict[str, str]:
    """Returns SQL for the scanned columns `IS_TARGET` (boolean) and `VALUE` (text).

    A row for which `source.target` is NULL, because of a blank cell, is no target. Clicks from
    before the log have no other columns, so they are no targets and have no value.

    Raises:
        TfreqError: If the condition is invalid, or if the table lacks one of the columns.
    """
    table = table_input.events
    expressions = {}
    if source.target and table_input.has_prior_clicks:
        expressions[IS_TARGET] = "false"
    elif source.target:
        time_column = table_input.role_columns.get("time")
        condition = build_condition_sql(table, source.target, "--target", source, time_column)
        expressions[IS_TARGET] = f"({condition}) is true"
    if value_column and table_input.has_prior_clicks:
        expressions[VALUE] = "null::varchar"
    elif value_column:
        if not (column := find_column(table.columns, [value_column])):
            raise TfreqError(
                f"{table.name} has no column {value_column!r}, which the first file has."
            )
        expressions[VALUE] = table.build_value_sql(column)
    return expressions


def apply_item_values(
    log: InteractionLog, item_table: SideTable, features: Sequence[Feature], name: str
) -> None:
    """Multiplies each row's `VALUE` in place by its item's cell in the column `name`.

    Until then, `VALUE` is the number of input lines that were collapsed into the row. An item that
    the table lacks gives NaN. A table is read as of each row's time if it dates that column or one
    of the log's `features`.
    """
    log.rows[VALUE] *= look_up_row_values(log, item_table, features, name)
