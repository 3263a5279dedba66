"""Selects the features of a log whose source does not list them."""

import pyarrow.compute as pc

from tfreq.data.features import Feature
from tfreq.data.readers import side_tables
from tfreq.data.readers.detection.column_names import (
    detect_attribute_features,
    find_feature_column,
    find_role_column,
    normalize_name,
)
from tfreq.data.readers.detection.column_statistics import (
    Head,
    count_distinct,
    is_variable_within_key,
)
from tfreq.data.readers.layouts import impression_lists, prejoined
from tfreq.data.readers.selection import InputTable
from tfreq.data.readers.source import Source

# Fewer changes of an attribute's value than this may be corrections.
MIN_ATTRIBUTE_CHANGE_COUNT = 3
# In a dated item table, columns with these normalized names are features too. A price is numeric, a
# state is categorical, so that requests can filter by it, and a quantity may be either.
PRICE_NAMES = "price unitprice listprice saleprice currentprice regularprice"
QUANTITY_NAMES = "stock stocklevel stockcount inventory onhand available discount"
STATE_NAMES = (
    "instock outofstock stockstatus isavailable availability status onsale promo promotion"
)


def select_features(
    first: InputTable, head: Head, side_tables_by_scope: side_tables.SideTables, source: Source
) -> list[Feature]:
    """Returns the log's features: `source.features` if it is set, or else those detected by name.

    Detected features are the columns named like user or item attributes, such as `age` or `brand`,
    that are nearly constant per user or item in the log, or are in an attribute table. A dated item
    table also gives its columns that are named like a price or a stock level.

    If each log row stores its own history, attribute tables are ignored, and the item features are
    the columns that have a history column, as `category` has `category_his`. Such a log also gets
    context columns, such as `device`, if it has click labels.

    Args:
        first: The log's first table.
        head: The values of each column in its first rows.
        side_tables_by_scope: The separate attribute tables, keyed by "user" and "item".
    """
    configured_features = source.parse_features()
    if configured_features is not None:
        return configured_features
    used_columns = {
        *first.role_columns.values(),
        *first.history_columns,
        *first.history_columns.values(),
    }
    features = detect_attribute_features(name for name in head if name not in used_columns)
    features = [
        feature for feature in features if _is_static_attribute(feature, first, head, source)
    ]
    if first.history_columns:
        return prejoined.select_features(
            list(head), first.role_columns, first.history_columns, features
        )
    for scope, side_table in side_tables_by_scope.items():
        attributes = detect_attribute_features(side_table.table.columns)
        features += [feature for feature in attributes if feature.scope == scope]
    if item_table := side_tables_by_scope.get("item"):
        features += _detect_dated_features(item_table, features, source)
    return list({feature.name: feature for feature in features}.values())


def _detect_dated_features(
    item_table: side_tables.SideTable, features: list[Feature], source: Source
) -> list[Feature]:
    """Returns a feature for each column like `price` or `stock`, if `item_table` is dated.

    A change in those columns, in the item `features` or in `source.value` makes the table dated.
    """
    if not item_table.time_column:
        return []
    names = f"{PRICE_NAMES} {QUANTITY_NAMES} {STATE_NAMES}".split()
    columns = [column for column in item_table.table.columns if normalize_name(column) in names]
    # They are compared as text, so that a table which is not dated may hold anything in them.
    compared_columns = filter(None, [*columns, source.value])
    compared_features = [Feature.from_column(column, "item") for column in compared_columns]
    compared_features += [feature for feature in features if feature.scope == "item"]
    if not item_table.is_dated(compared_features):
        return []
    return [
        Feature.from_column(
            column, "item", "numeric" if _is_numeric(item_table, column) else "categorical"
        )
        for column in columns
    ]


def _is_numeric(item_table: side_tables.SideTable, column: str) -> bool:
    """Returns whether `column` is a price, or a quantity whose first values are mostly numbers."""
    name = normalize_name(column)
    if name not in QUANTITY_NAMES.split():
        return name in PRICE_NAMES.split()
    values = item_table.table.read_column_head(column)
    number_fraction = pc.mean(pc.match_substring_regex(values, r"^[-+.]?\d")).as_py()
    return number_fraction is None or number_fraction > 0.5


def _is_static_attribute(feature: Feature, first: InputTable, head: Head, source: Source) -> bool:
    """Returns whether the column of a user or item `feature` is nearly constant per user or item.

    This is judged on `head`, the first rows of the log table `first`, and allows occasional
    changes. The name is no proof: the tags of an order and the category of a page are named like
    attributes too. An item feature gives False if the rows were unnested from lists of displayed
    items, because its column then describes only the clicked item.
    """
    has_item_column = bool(
        find_role_column(first.original.columns, "item", source.configured_columns)
    )
    is_expanded = impression_lists.get_expanded_column(first.original, first.events)
    if feature.scope == "item" and has_item_column and is_expanded:
        return False  # it describes only the clicked item
    values = head[find_feature_column(list(head), feature) or ""]
    # A blank is usually an unknown value. Beside a single other value, it is the second value.
    if count_distinct(values) == 1 and "label" not in first.role_columns:
        values = values.fill_null("")
    keys = head[first.role_columns[feature.scope]]
    return not is_variable_within_key(keys, values, MIN_ATTRIBUTE_CHANGE_COUNT)
