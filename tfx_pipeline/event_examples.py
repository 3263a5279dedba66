"""Converts a log to examples for the data checks: one for each user, with its events as lists."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.features import Feature
from tfreq.data.log import IS_TARGET, VALUE, Column, InteractionLog

ALL_SPLIT = "all"
# The newest events are a split of their own, where a fault of a new span is not diluted.
NEWEST_SPLIT = "newest"
# An example has no float64, so it holds times as integer microseconds.
TICKS_PER_SECOND = 1_000_000
CHUNK_EVENT_COUNT = 200_000
# Stored schemas have these two names.
BLANK_FRACTION_COLUMN = "largest_share_of_blank_rows"
FEATURE_PREFIX = "feature_"


def convert_feature_column(feature: Feature, column: Column) -> pa.Array:
    """Decodes the dictionary-encoded `column` to a float or a string for each entry.

    A missing or empty value gives null. A text or vector feature is too long to repeat, so it gives
    its dictionary index as a string.
    """
    values, codes = column
    is_blank = np.append(pc.equal(values, "").to_numpy(zero_copy_only=False), True)
    if feature.is_content:  # too long to repeat in every event, so its index stands for it
        values = pa.array(np.arange(len(values))).cast(pa.string())
    elif feature.kind == "numeric":
        values = values.cast(pa.float64()).cast(pa.float32())
    return values.take(pa.array(codes, mask=is_blank[codes]))


def build_list_array(values: pa.Array | np.ndarray, offsets: np.ndarray) -> pa.Array:
    """Groups `values` into an Arrow list array, whose list i is `offsets[i]:offsets[i + 1]`.

    The values are cast to a type of `tf.Example`: int64, float32 or bytes. A missing float becomes
    NaN, and a missing string becomes empty.
    """
    values = pa.array(values)
    if pa.types.is_integer(values.type):
        values = values.cast(pa.int64())
    elif pa.types.is_floating(values.type):
        values = values.cast(pa.float32()).fill_null(np.nan)
    else:
        values = values.fill_null("").cast(pa.large_binary())
    return pa.LargeListArray.from_arrays(offsets, values)


def group_rows_by_user(log: InteractionLog, rows: np.ndarray) -> Iterator[pa.Table]:
    """Yields the events of `log` at the indices `rows` as tables with one row for each user.

    Each column holds a list of that user's values. A table has about `CHUNK_EVENT_COUNT` events.
    """
    users = log.rows["user"][rows]
    chunk_starts = np.unique(np.searchsorted(users, users[::CHUNK_EVENT_COUNT]))
    for chunk_rows in np.split(rows, chunk_starts[1:]):
        yield _build_user_table(log, chunk_rows)


def _build_user_table(log: InteractionLog, rows: np.ndarray) -> pa.Table:
    """Builds a table with one row for each user, whose list columns hold that user's events.

    `rows` are the indices of the events in `log`, sorted by user. The columns are the user, the row
    indices, the item, time and other roles, any target flag and value, each feature, and the
    largest fraction of a log file's rows that have an empty user, item, time, label or weight.
    """
    users, user_starts = np.unique(log.rows["user"][rows], return_index=True)
    event_offsets = np.append(user_starts, len(rows))
    scalar_offsets = np.arange(len(users) + 1)
    blank_fractions = np.full(len(users), log.blank_fraction)
    columns = {
        "user": build_list_array(log.users.take(users), scalar_offsets),
        BLANK_FRACTION_COLUMN: build_list_array(blank_fractions, scalar_offsets),
        "row": build_list_array(rows, event_offsets),
    }
    for role in log.rows.keys() - {"user", VALUE}:
        columns[role] = build_list_array(_convert_role_column(log, role, rows), event_offsets)
    if VALUE in log.rows:
        columns[VALUE] = _build_optional_lists(pa.array(log.rows[VALUE][rows]), event_offsets)
    for feature in log.features:
        values = _get_feature_values(log, feature, rows)
        columns[FEATURE_PREFIX + feature.name] = _build_optional_lists(values, event_offsets)
    return pa.table(columns)


def _build_optional_lists(values: pa.Array, offsets: np.ndarray) -> pa.Array:
    """Groups `values` into one list for each user, which is null if all its values are missing.

    Data validation then sees how often the column is present. `offsets` delimits the lists.
    """
    is_present = ~np.asarray(values.is_null(nan_is_null=True))
    has_value = np.logical_or.reduceat(is_present, offsets[:-1])
    user_indices = pa.array(np.arange(len(has_value)), mask=~has_value)
    return build_list_array(values, offsets).take(user_indices)


def _get_feature_values(log: InteractionLog, feature: Feature, rows: np.ndarray) -> pa.Array:
    """Returns the values of `feature` in `rows`, whether it is in the log or in a side table.

    `rows` are log row indices. Missing values are null, and a text or vector feature gives its
    dictionary index as a string.
    """
    values, codes = log.features[feature]
    indices = log.rows[feature.scope][rows] if feature.name in log.side_table_features else rows
    return convert_feature_column(feature, Column(values, codes[indices]))


def _convert_role_column(log: InteractionLog, role: str, rows: np.ndarray) -> pa.Array | np.ndarray:
    """Returns the log's column `role` at the indices `rows`, converted for data validation.

    Items become raw ids, timestamps integer microseconds, labels strings, and target flags 0 or 1.
    Others are unchanged.
    """
    values = log.rows[role][rows]
    if role == "item":
        return log.items.take(values)
    if role == "time":
        return np.round(values * TICKS_PER_SECOND).astype("int64")
    if role == "label":  # validation counts the distinct values only of strings
        return pa.array(values).cast(pa.string())
    if role == IS_TARGET:
        return values.astype("int8")
    return values
