"""Sorts a log by user and time. The result is independent of file order, unless that is used."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data import hashing
from tfreq.data.log import IS_TARGET, MISSING, VALUE, Column, InteractionLog

# Times are sorted in blocks of whole users with about this many rows, which fit the CPU cache.
BLOCK_ROW_COUNT = 50_000
# A block's sort key packs the user, the rank of the time and the row index into 63 bits.
INDEX_BIT_COUNT = 20
USER_BIT_COUNT = 23


def sort_log(log: InteractionLog) -> None:
    """Sorts the rows of `log` by user, time and the `order` column, in place.

    Unless `log.uses_file_order`, the result does not depend on the order in the files: ids and
    feature values are recoded in sorted order, and a user's simultaneous rows are ordered by a
    hash.
    """
    if not log.uses_file_order:
        log.users, log.rows["user"] = _sort_dictionary(log.users, log.rows["user"])
        log.items, log.rows["item"] = _sort_dictionary(log.items, log.rows["item"])
        for feature, column in log.features.items():
            log.features[feature] = _sort_dictionary(column.values, column.codes)
    log.select_rows(_compute_row_order(log))
    if not log.uses_file_order:
        _shuffle_baskets(log)


def compute_user_item_keys(
    log: InteractionLog, rows: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Returns an int64 key for the user and item of each of `rows`, which sorts by user first.

    `rows` selects log rows, by default all. The key packs the user code above the item code.
    """
    return log.rows["user"][rows].astype("int64") << 32 | log.rows["item"][rows]


def mark_repeated_values(values: np.ndarray) -> np.ndarray:
    """Returns a mask of the `values` that equal their predecessor."""
    return np.append(False, values[1:] == values[:-1])[: len(values)]


def _sort_dictionary(values: pa.Array, codes: np.ndarray) -> Column:
    """Returns a dictionary-encoded column with its `values` sorted and its `codes` remapped.

    Values that no code refers to are removed, and the code `MISSING` is preserved.
    """
    # The extra last entry of both arrays is for the code `MISSING`.
    is_used = np.zeros(len(values) + 1, dtype=bool)
    is_used[codes] = True
    order = pc.sort_indices(values).to_numpy().astype("int64")
    order = order[is_used[order]]
    new_codes = np.full(len(values) + 1, MISSING, dtype="int32")
    new_codes[order] = np.arange(len(order))
    return Column(values.take(order), new_codes[codes])


def _compute_row_order(log: InteractionLog) -> np.ndarray:
    """Returns the permutation that sorts the log rows stably by user, timestamp and `order`.

    `order` is the optional column of sequence numbers. An absent column is skipped.
    """
    # With the row index in the low bits, a value sort is stable, and several times faster.
    keys = log.rows["user"].astype("int64") << 32
    keys |= np.arange(len(log), dtype="int32")
    keys.sort()
    order = keys.astype("int32")
    users = (keys >> 32).astype("int32")
    del keys
    time_columns = [log.rows[name] for name in ("order", "time") if name in log.rows]
    if not time_columns or not len(log):
        return order
    block_starts = np.unique(np.searchsorted(users, users[::BLOCK_ROW_COUNT]))[1:]
    blocks = zip(np.split(order, block_starts), np.split(users, block_starts), strict=True)
    for block_rows, block_users in blocks:
        ranks = [np.unique(column[block_rows], return_inverse=True)[1] for column in time_columns]
        block_rows[:] = block_rows[_compute_block_order(block_users - block_users[0], ranks)]
    return order


def _compute_block_order(users: np.ndarray, ranks: list[np.ndarray]) -> np.ndarray:
    """Returns the permutation that sorts a chunk of rows stably by user and then by time.

    Args:
        users: The user code of each row, ascending and starting at 0.
        ranks: For each time column, the rank of each row. As in `np.lexsort`, the last one has
            priority.
    """
    if len(ranks) > 1 or len(users) >= 2**INDEX_BIT_COUNT or users[-1] >= 2**USER_BIT_COUNT:
        return np.lexsort((*ranks, users))
    keys = users.astype("int64") << 2 * INDEX_BIT_COUNT
    keys |= ranks[0] << INDEX_BIT_COUNT
    keys |= np.arange(len(users))
    return np.sort(keys) & (2**INDEX_BIT_COUNT - 1)


def _shuffle_baskets(log: InteractionLog) -> None:
    """Reorders each basket (a user's simultaneous log rows) of a sorted `log` in place, by a hash.

    The hash is of the item and any timestamp, so the order is deterministic and a model cannot
    learn it.
    """
    is_start = log.mark_timestamp_group_starts()
    basket_rows = np.flatnonzero(~is_start | np.append(~is_start[1:], False))
    if not len(basket_rows):
        return
    hashed_columns = [hashing.hash_strings(log.items)[log.rows["item"][basket_rows]]]
    if "time" in log.rows:
        hashed_columns.append(log.rows["time"][basket_rows])
    # The high bits hold the basket's index, so rows move only within their basket.
    keys = hashing.hash_columns(*hashed_columns) >> np.uint64(32)
    keys |= np.cumsum(is_start[basket_rows], dtype="uint64") << np.uint64(32)
    order = np.argsort(keys)
    source_rows = basket_rows[order]
    _sort_tied_rows(log, source_rows, sorted_keys=keys[order])
    feature_codes = [column.codes for column in log.features.values()]
    for column in *log.rows.values(), *feature_codes:
        column[basket_rows] = column[source_rows]


def _sort_tied_rows(log: InteractionLog, rows: np.ndarray, sorted_keys: np.ndarray) -> None:
    """Reorders the row indices `rows` in place wherever their `sorted_keys` are equal.

    Ties are broken by item, features, label and the other columns of `log`, so that duplicate rows
    are adjacent.
    """
    equals_previous = mark_repeated_values(sorted_keys)
    tied = np.flatnonzero(equals_previous | np.append(equals_previous[1:], False))
    # The last column is the primary sort key.
    names = [name for name in (VALUE, "row", "part", "weight", "use", "label") if name in log.rows]
    columns = [log.rows[name] for name in names]
    columns += [codes for feature, (_, codes) in log.features.items() if feature.scope != "event"]
    if IS_TARGET in log.rows:
        columns.append(log.rows[IS_TARGET])
    columns += [codes for feature, (_, codes) in log.features.items() if feature.scope == "event"]
    columns.append(log.rows["item"])
    tied_rows = rows[tied]
    sort_keys = [column[tied_rows] for column in columns]
    rows[tied] = tied_rows[np.lexsort([*sort_keys, sorted_keys[tied]])]
