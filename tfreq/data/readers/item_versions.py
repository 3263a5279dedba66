"""Joins the dated columns of an item table, and its column `Source.value`, to a log."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from tfreq.data.features import Feature
from tfreq.data.log import MISSING, InteractionLog
from tfreq.data.readers.side_tables import SideTable, SideTables
from tfreq.data.readers.tables import locate_bad_values
from tfreq.data.readers.values import raw_values
from tfreq.data.timeline import VALUE_KEY, VersionedColumn


def read_item_versions(
    table: SideTable, features: Sequence[Feature], value_column: str | None
) -> dict[str, VersionedColumn]:
    """Reads the versions of the item `features` that `table` has, by feature name.

    There are none unless the table is dated. Its column `value_column`, if it has one, is returned
    under `VALUE_KEY`, dated or not.
    """
    features_by_key = {feature.name: feature for feature in features if feature.scope == "item"}
    if value_column:
        features_by_key[VALUE_KEY] = _create_value_feature(value_column)
    features_by_key = {
        key: feature for key, feature in features_by_key.items() if table.has_feature(feature)
    }
    is_dated = table.is_dated(list(features_by_key.values()))
    return {
        key: table.read_versions(feature, is_dated)
        for key, feature in features_by_key.items()
        if is_dated or key == VALUE_KEY
    }


def add_item_versions(
    log: InteractionLog, tables: SideTables, features: Sequence[Feature], value_column: str | None
) -> None:
    """Sets `log.item_versions` from the item table among `tables`, if there is one.

    For a dated table, it appends a line to `log.notes`. `value_column` is the name of the table's
    column `Source.value`, or None if the values do not come from there.
    """
    if "item" not in tables:
        return
    log.item_versions = read_item_versions(tables["item"], features, value_column)
    if any(column.is_dated for column in log.item_versions.values()):
        log.notes = [
            *log.notes,
            f"The item table is joined as of each row's time, by {tables['item'].time_column}",
        ]


def look_up_row_values(
    log: InteractionLog, table: SideTable, features: Sequence[Feature], value_column: str
) -> np.ndarray:
    """Returns the item table's `value_column` for each row of `log` as of its time, or NaN.

    The log's `features` decide with that column whether `table` is dated. A log without times
    gets the newest versions. A value that is no finite number raises `TfreqError`.
    """
    value_feature = _create_value_feature(value_column)
    item_features = [feature for feature in features if feature.scope == "item"]
    column = table.read_versions(value_feature, table.is_dated([value_feature, *item_features]))
    with locate_bad_values([(table.table, value_column)]):
        numbers = raw_values.parse_values(column.values)
    timeline = column.timeline.replace_values(numbers[column.timeline.values])
    table_indices = pc.index_in(log.items, column.ids).fill_null(MISSING).to_numpy()
    row_indices = table_indices[log.rows["item"]]
    values = timeline.look_up(np.maximum(row_indices, 0), log.rows.get("time", np.inf), np.nan)
    values[row_indices == MISSING] = np.nan
    return values


def parse_item_numbers(column: VersionedColumn) -> np.ndarray:
    """Returns the float32 number of each version of `column`, with NaN unless it is finite."""
    with np.errstate(over="ignore"):
        numbers = raw_values.parse_numbers(column.values).astype("float32")
    numbers[~np.isfinite(numbers)] = np.nan
    return numbers[column.timeline.values]


def _create_value_feature(column: str) -> Feature:
    """Creates the numeric item feature by which `Source.value` is read. No model has it."""
    return Feature("value", "item", "numeric", column)
