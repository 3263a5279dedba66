"""Turns the columns of a `--target` condition into event features."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.features import Feature, Kind
from tfreq.data.readers.detection.column_names import find_column, find_feature_column
from tfreq.data.readers.detection.column_statistics import Head
from tfreq.data.readers.rules.condition_syntax import list_matched_columns
from tfreq.data.readers.selection import InputTable
from tfreq.data.readers.source import Source
from tfreq.data.readers.values import raw_values
from tfreq.errors import BadValueError

# A request has these as its own inputs, so they become no features.
NON_FEATURE_ROLES = ("user", "item", "time", "order")
# A rating scale has at most this many levels, which are multiples of 0.5 up to `MAX_RATING`.
MAX_RATING_LEVEL_COUNT = 21
MAX_RATING = 10


def add_target_features(
    features: list[Feature], first: InputTable, head: Head, source: Source
) -> list[Feature]:
    """Returns `features`, followed by an event feature for each column of `source.target`.

    A column gets none if it is already an input feature, or if it has one of `NON_FEATURE_ROLES`.
    A feature is named after its column, with the prefix `event_` if another one has that name.

    Args:
        first: The log's first table.
        head: The values of each column in its first rows.
    """
    if not source.target:
        return features
    columns = list(head)
    used_columns = {first.role_columns.get(role) for role in NON_FEATURE_ROLES}
    used_columns |= {
        find_feature_column(columns, feature)
        for feature in features
        if feature.scope not in ("label", "position")
    }
    matched_columns = {find_column(columns, [name]) for name in list_matched_columns(source.target)}
    has_item = head[first.role_columns["item"]].is_valid()  # A row of totals has none.
    features = list(features)
    for name in source.target_columns:
        column = find_column(columns, [name])
        if not column or column in used_columns:  # The scan reports an unknown column.
            continue
        used_columns.add(column)
        texts = head[column].filter(has_item)
        kind = "categorical" if column in matched_columns else _infer_kind(texts)
        feature = Feature.from_column(column.split(":")[0], "event", kind)
        feature = dataclasses.replace(feature, column=column)
        while any(other.name == feature.name for other in features):
            feature = dataclasses.replace(feature, name=f"event_{feature.name}")
        features.append(feature)
    return features


def _infer_kind(texts: pa.Array) -> Kind:
    """Returns "categorical" if a column's first values `texts` are text or ratings, or "numeric".

    Fewer than two distinct numbers do not show a rating scale, because a file may be sorted.
    """
    try:
        numbers = raw_values.parse_numbers(pc.unique(texts).drop_null())
    except BadValueError:
        return "categorical"
    numbers = np.unique(numbers[np.isfinite(numbers)])
    is_rating = (np.abs(numbers) <= MAX_RATING) & (numbers % 0.5 == 0)
    is_scale = 2 <= len(numbers) <= MAX_RATING_LEVEL_COUNT and is_rating.all()
    return "categorical" if is_scale else "numeric"
