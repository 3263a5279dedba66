"""Negative sampling from the *active* items: those that any user clicked shortly before a time.

A model could distinguish a negative from any other time from the click by its age alone.
"""

import numpy as np

from tfreq.data.examples.point_in_time_counts import pack_sort_keys

# A period ends when its items have this many events each, so that nearly all active items occur.
EVENTS_PER_ITEM = 5
# A period has at most this fraction of the events before it, or else the initial maximum.
MAX_PERIOD_FRACTION = 0.1
INITIAL_MAX_PERIOD_LENGTH = 1000
MIN_PERIOD_LENGTH = 50
# The events that are first scanned for the end of the first period.
INITIAL_SCAN_LENGTH = 1024
# The draws for one negative, because a draw may hit the target.
ATTEMPT_COUNT = 3


class TimeAwareNegativeSampler:
    """Samples items from about one period of the newest events. No draw depends on a later event.

    Args:
        items: `[n]`, the item index of each event.
        times: `[n]`, the time of each event.
        by_popularity: Whether an item's probability is proportional to its events. Otherwise all
            items of the period are equally likely.
    """

    def __init__(self, items: np.ndarray, times: np.ndarray, by_popularity: bool) -> None:
        order = np.argsort(times, kind="stable")
        items = items[order]
        times = times[order]
        previous_indices = _find_previous_occurrences(items)
        period_starts = _find_period_starts(previous_indices)
        period_lengths = np.diff(period_starts, append=len(items))
        is_first_in_period = previous_indices < np.repeat(period_starts, period_lengths)
        kept_indices = np.flatnonzero(is_first_in_period | by_popularity)
        self._items = items[kept_indices]
        self._times = times[kept_indices]
        self._period_starts = np.searchsorted(kept_indices, period_starts)
        self._previous_period_lengths = np.diff(self._period_starts, prepend=0)
        # The indices at which the next event has another item.
        self._change_indices = np.flatnonzero(self._items[1:] != self._items[:-1])

    def can_sample(self, times: np.ndarray) -> np.ndarray:
        """Returns, for each of `times`, whether at least two distinct items have older events."""
        if not len(self._change_indices):
            return np.zeros(len(times), dtype=bool)
        return times > self._times[self._change_indices[0] + 1]

    def sample(
        self, times: np.ndarray, targets: np.ndarray, uniform_samples: np.ndarray
    ) -> np.ndarray:
        """Samples negatives `[B, n]` from the items of the events shortly before `times` `[B]`.

        They differ from `targets` `[B]`. `uniform_samples` `[B, n, ATTEMPT_COUNT]` are in [0, 1).
        If every attempt hits the target, the negative is the newest other item.
        """
        ends = np.searchsorted(self._times, times)
        periods = np.searchsorted(self._period_starts, ends - 1, "right") - 1
        lengths = np.maximum(
            self._previous_period_lengths[periods], ends - self._period_starts[periods]
        )
        offsets = (uniform_samples * lengths[:, None, None]).astype(int)
        attempts = self._items[ends[:, None, None] - 1 - offsets]

        newest_items = self._items[ends - 1]
        last_changes = self._change_indices[np.searchsorted(self._change_indices, ends - 1) - 1]
        fallback_items = np.where(newest_items != targets, newest_items, self._items[last_changes])
        negatives = fallback_items[:, None]
        for attempt in np.moveaxis(attempts, -1, 0):
            negatives = np.where(attempt != targets[:, None], attempt, negatives)
        return negatives


def _find_previous_occurrences(items: np.ndarray) -> np.ndarray:
    """Returns the index of the previous event with each event's item, or -1 if there is none."""
    # The cast keeps the lower 32 bits, which are the event indices.
    order = np.sort(pack_sort_keys(items, np.arange(len(items)))).astype("int32")
    is_same_item = items[order[1:]] == items[order[:-1]]
    previous_indices = np.full(len(items), -1, dtype="int32")
    previous_indices[order[1:]] = np.where(is_same_item, order[:-1], -1)
    return previous_indices


def _find_period_starts(previous_indices: np.ndarray) -> np.ndarray:
    """Divides time-sorted events into consecutive periods, and returns their start indices.

    A period is a pool to sample negatives from. It ends once it has `EVENTS_PER_ITEM` events per
    distinct item and at least `MIN_PERIOD_LENGTH` events. Its maximum length is the larger of
    `INITIAL_MAX_PERIOD_LENGTH` and `MAX_PERIOD_FRACTION` of the events before it.
    `previous_indices` has, for each event, the index of the previous event with the same item, or
    -1.
    """
    starts = [0]
    scan_length = INITIAL_SCAN_LENGTH
    while True:
        start = starts[-1]
        max_length = max(int(MAX_PERIOD_FRACTION * start), INITIAL_MAX_PERIOD_LENGTH)
        scanned = previous_indices[start : start + min(scan_length, max_length)]
        distinct_item_counts = np.cumsum(scanned < start)
        lengths = np.arange(1, len(scanned) + 1)
        min_lengths = np.maximum(EVENTS_PER_ITEM * distinct_item_counts, MIN_PERIOD_LENGTH)
        can_end = (lengths >= min_lengths) | (lengths == max_length)
        has_end = can_end.any()
        length = int(np.argmax(can_end)) + 1 if has_end else len(scanned)
        if start + length >= len(previous_indices):
            return np.array(starts)
        if has_end:
            starts.append(start + length)
        scan_length = 2 * length
