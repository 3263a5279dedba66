"""Which events and impressions belong to each row's history."""

import numpy as np

from tfreq.data import hashing
from tfreq.data.log import (
    IS_TARGET,
    VALUE,
    InteractionLog,
    RowRole,
    compute_prefix_counts,
    sum_values,
)
from tfreq.errors import TfreqError

# Pre-joined examples leak their targets if, of at least this many clicks, more than this fraction
# have the target at the end of their history.
MIN_LEAK_CHECK_CLICK_COUNT = 20
MAX_TRAILING_TARGET_FRACTION = 0.9


def compute_history_ranges(
    log: InteractionLog, is_event: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the arrays `(start, end)`: each log row's history, as a range of `is_event` rows.

    A history has the user's events before the row's timestamp. If the input file has a history
    column, that history is used instead. `TfreqError` is then raised if more than
    `MAX_TRAILING_TARGET_FRACTION` of at least `MIN_LEAK_CHECK_CLICK_COUNT` clicks have their target
    as the last history item.
    """
    earlier_counts = compute_prefix_counts(is_event)
    if "window" not in log.rows:
        return _compute_earlier_ranges(log, earlier_counts, log.mark_timestamp_group_starts())
    ends = earlier_counts[:-1]
    _check_targets_not_in_histories(log, ends, is_event)
    return ends - log.rows["window"], ends


def compute_impression_ranges(log: InteractionLog) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each row, the start and the end of its user's strictly older impressions.

    The column `order` does not separate impressions, because it may be the order within a list.
    """
    users = log.rows["user"]
    times = log.rows["time"]
    starts_group = np.append(True, (users[1:] != users[:-1]) | (times[1:] != times[:-1]))
    earlier_counts = compute_prefix_counts(log.get_role_mask(RowRole.TARGET))
    return _compute_earlier_ranges(log, earlier_counts, starts_group)


def find_basket_duplicates(log: InteractionLog, row_mask: np.ndarray) -> np.ndarray:
    """Returns a mask of the rows in `row_mask` that repeat an item of their basket.

    A basket is the rows of one user with the same timestamp. Of its rows of one item, the first
    that meets `Source.target` is no duplicate, or else the first. A log that is ordered by its file
    order has no duplicates.
    """
    is_duplicate = np.zeros(len(log), dtype=bool)
    rows, groups = _group_basket_items(log, row_mask)
    if IS_TARGET in log.rows:
        rows = rows[np.lexsort((~log.rows[IS_TARGET][rows], groups))]
    is_duplicate[rows[1:]] = groups[1:] == groups[:-1]
    return is_duplicate


def compute_sample_values(log: InteractionLog, sample_mask: np.ndarray) -> np.ndarray | None:
    """Returns the value of each row in `sample_mask`, or None if the log has no values.

    A sample also gets the values of its duplicates that are not in `sample_mask`: the rows of its
    basket with the same item, target flag and label.
    """
    if VALUE not in log.rows:
        return None
    values = log.rows[VALUE].copy()
    rows, groups = _group_basket_items(log, log.get_role_mask(RowRole.TARGET))
    for name in IS_TARGET, "label":
        if name in log.rows:
            groups = 2 * groups + log.rows[name][rows]
    is_sample = sample_mask[rows]
    sample_groups, first_indices = np.unique(groups[is_sample], return_index=True)
    is_summed = ~is_sample & np.isin(groups, sample_groups)
    first_rows = rows[is_sample][first_indices]
    values[first_rows] = sum_values(
        np.append(values[first_rows], values[rows[is_summed]]),
        np.searchsorted(sample_groups, np.append(sample_groups, groups[is_summed])),
        len(first_rows),
    )
    return values[sample_mask]


def _group_basket_items(log: InteractionLog, row_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows in `row_mask` whose basket has several rows, and a group index for each.

    The rows of one basket and item form a group, and the group indices ascend. Both arrays are
    empty for a log that is ordered by its file order.
    """
    starts_basket = log.mark_timestamp_group_starts()
    if log.uses_file_order or starts_basket.all():
        return np.zeros(0, dtype="int64"), np.zeros(0, dtype="int64")
    in_larger_basket = ~starts_basket | np.append(~starts_basket[1:], False)
    rows = np.flatnonzero(row_mask & in_larger_basket)
    items = log.rows["item"][rows]
    baskets = np.searchsorted(np.flatnonzero(starts_basket), rows, "right")
    # The log's sort order makes equal items of one basket adjacent.
    starts_group = np.ones(len(rows), dtype=bool)
    starts_group[1:] = (items[1:] != items[:-1]) | (baskets[1:] != baskets[:-1])
    return rows, np.cumsum(starts_group)


def find_held_out_clicks(log: InteractionLog, held_out_mask: np.ndarray) -> np.ndarray:
    """Returns a mask over the history events that are copies of a validation or test click.

    It applies to pre-joined examples (rows that come with their own history). They have no
    timestamps, so a click is identified by its user, its item and the two items before it. A
    held-out click with fewer than two history items is not matched.
    """
    is_event = log.get_role_mask(RowRole.HISTORY)
    items = log.rows["item"]
    is_held_out_click = held_out_mask & (log.rows["window"] >= 2) & (log.rows.get("label", 1) > 0)
    history_hashes = hashing.hash_histories(items, np.full(len(log), 2), is_event)
    click_hashes = hashing.hash_columns(log.rows["user"], items, history_hashes)
    return hashing.is_in(click_hashes[is_event], np.sort(click_hashes[is_held_out_click]))


def _compute_earlier_ranges(
    log: InteractionLog, earlier_counts: np.ndarray, starts_group: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each row, the `(start, end)` range of its user's earlier events or impressions.

    The range indexes the subset of rows that `earlier_counts` counts. It excludes the row's
    timestamp group: the rows of the same user and time.

    Args:
        earlier_counts: `[rows + 1]`, the number of counted rows before each row.
        starts_group: `[rows]`, whether a row is the first of its timestamp group.
    """
    users = log.rows["user"]
    first_row_of_user = np.searchsorted(users, np.arange(len(log.users), dtype="int32"))
    starts = earlier_counts[first_row_of_user][users]
    ends = np.maximum.accumulate(np.where(starts_group, earlier_counts[:-1], 0))
    return starts, ends


def _check_targets_not_in_histories(
    log: InteractionLog, ends: np.ndarray, is_event: np.ndarray
) -> None:
    """Raises `TfreqError` if the histories that a file supplies with its rows leak the targets.

    That is assumed if more than `MAX_TRAILING_TARGET_FRACTION` of the clicked rows have their
    target as the last history item. Fewer than `MIN_LEAK_CHECK_CLICK_COUNT` clicked rows with a
    history are not checked. `ends` has each row's history end among the `is_event` rows.
    """
    is_click = ~is_event & (log.rows["window"] > 0) & (log.rows.get("label", 1) > 0)
    items = log.rows["item"]
    ends_with_target = items[is_event][ends[is_click] - 1] == items[is_click]
    if len(ends_with_target) < MIN_LEAK_CHECK_CLICK_COUNT:
        return
    if (fraction := ends_with_target.mean()) > MAX_TRAILING_TARGET_FRACTION:
        raise TfreqError(
            f"{fraction:.0%} of the clicked samples have their own item at the end of their "
            "history, which leaks the target. A history must end before its sample."
        )
