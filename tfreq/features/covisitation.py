"""Counts which items users have close together, in linear time and bounded memory.

The events are processed in *segments* of whole users, and a segment in *blocks* of consecutive
item indices. A block has all pairs of its rows, so only each row's largest entries need be kept.
"""

import itertools

import numpy as np
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view

# Two events of a user are co-visited if they are at most this many events apart.
WINDOW_SIZE = 10
# An item's predecessors are less informative than its successors.
PREDECESSOR_WEIGHT = 0.5
# A segment takes about 20 bytes for each event. The result is exact for a log of one segment.
SEGMENT_EVENT_COUNT = 2**24
# The pairs of a block fit the CPU cache.
BLOCK_EVENT_COUNT = 2**12
# Between segments, each row keeps an equal share of this many entries, and at least
# `MIN_RETAINED_RATIO` times as many as in the result.
RETAINED_ENTRY_COUNT = 2**24
MIN_RETAINED_RATIO = 4
# Pruning keeps the entries whose sort key is this close to the row's last, so it breaks no tie.
TIE_TOLERANCE = 1e-7

# The position of each slot relative to an event: the successors, and then the predecessors.
_DISTANCES = range(1, WINDOW_SIZE + 1)
_SLOT_OFFSETS = np.array([*_DISTANCES, *(-distance for distance in _DISTANCES)])
_SLOT_BIT_COUNT = len(_SLOT_OFFSETS).bit_length()

type SparseMatrix = scipy.sparse.csr_array


class CovisitationCounter:
    """Accumulates the co-visitation weights of the events that are passed to `add_events`.

    Args:
        item_count: The number of item indices.
        neighbor_count: The number of entries that each row of the result keeps.
    """

    def __init__(self, item_count: int, neighbor_count: int) -> None:
        self._item_count = item_count
        self._neighbor_count = neighbor_count
        self._event_counts = np.zeros(item_count, "int64")
        self._pair_weights = scipy.sparse.csr_array((item_count, item_count))
        self._pending_items = [np.zeros(0, "int32")]
        self._pending_user_starts = [np.zeros(0, bool)]

    def add_events(self, users: np.ndarray, items: np.ndarray) -> None:
        """Adds all events of some users, as user and item indices sorted by user and time."""
        if sum(map(len, self._pending_items)) >= SEGMENT_EVENT_COUNT:
            row_share = RETAINED_ENTRY_COUNT // self._item_count
            self._count_segment(max(row_share, MIN_RETAINED_RATIO * self._neighbor_count))
        self._pending_items.append(items.astype("int32"))
        self._pending_user_starts.append(np.diff(users, prepend=-1) != 0)

    def build_matrix(self) -> SparseMatrix:
        """Returns the matrix `[items, items]` whose row i weights the neighbors of item i.

        Weights fall with distance and item frequency, and a row keeps its `neighbor_count`
        largest. Call it once, after all events have been added.
        """
        self._count_segment(self._neighbor_count)
        entries = self._pair_weights.tocoo()
        row_factors, column_factors = self._compute_frequency_factors()
        weights = entries.data / (row_factors[entries.row] * column_factors[entries.col])
        return select_largest_entries(
            entries.row, entries.col, weights, self._item_count, self._neighbor_count
        )

    def _compute_frequency_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the divisors of each row and each column, from the event counts so far.

        Frequent items co-occur with all others, so the weights are normalized by frequency.
        """
        frequencies = self._event_counts + 10
        return frequencies**0.75, frequencies**0.25

    def _count_segment(self, neighbor_count: int) -> None:
        """Adds the pairs of the pending events, and prunes each row to `neighbor_count` entries."""
        segment = _Segment(
            np.concatenate(self._pending_items),
            np.concatenate(self._pending_user_starts),
            self._item_count,
        )
        del self._pending_items[1:], self._pending_user_starts[1:]
        self._event_counts += segment.event_counts
        _, column_factors = self._compute_frequency_factors()
        earlier_weights = self._pair_weights
        row_sizes = segment.event_counts + np.diff(earlier_weights.indptr) // len(_SLOT_OFFSETS)
        blocks = []
        for start, stop in _divide_into_blocks(row_sizes):
            block = segment.sum_pair_weights(start, stop)
            if earlier_weights.nnz:
                block += earlier_weights[start:stop]
            blocks.append(_prune_rows(block, column_factors, neighbor_count))
        self._pair_weights = scipy.sparse.vstack(blocks, format="csr")


class _Segment:
    """The events of some users, indexed by item.

    Args:
        items: The item index of each event, sorted by user and time.
        is_user_start: Whether each event is its user's first.
        item_count: The number of item indices.

    Attributes:
        event_counts: The number of events of each item index.
    """

    def __init__(self, items: np.ndarray, is_user_start: np.ndarray, item_count: int) -> None:
        self.event_counts = np.bincount(items, minlength=item_count)
        self._item_starts = np.append(0, np.cumsum(self.event_counts))
        # The padding has the item index -1. A window has too few users for their numbers to wrap.
        self._items = np.pad(items, (WINDOW_SIZE, WINDOW_SIZE + 1), constant_values=-1)
        self._users = np.pad(
            np.cumsum(is_user_start, dtype="uint8"), (WINDOW_SIZE, WINDOW_SIZE + 1)
        )
        # The events' positions, grouped by item, are the column indices of a one-hot matrix.
        one_hot = np.ones(len(items), bool), items, np.arange(len(items) + 1, dtype="int32")
        self._positions = scipy.sparse.csc_array(one_hot, (item_count, len(items))).tocsr().indices

    def sum_pair_weights(self, start: int, stop: int) -> SparseMatrix:
        """Returns the rows `start:stop` of the matrix of summed pair weights, unnormalized."""
        item_count = len(self.event_counts)
        positions = self._positions[self._item_starts[start] : self._item_starts[stop]]
        if stop - start == 1 and len(positions) >= max(item_count, BLOCK_EVENT_COUNT):
            return self._sum_dense_row(positions)
        items, neighbors, is_pair = self._gather_pairs(positions)
        column_bit_count = item_count.bit_length()
        keys = neighbors | (items - start).astype("int64") << column_bit_count
        keys <<= _SLOT_BIT_COUNT
        keys |= np.arange(len(_SLOT_OFFSETS))
        keys = keys[is_pair]
        keys.sort()
        run_starts = np.flatnonzero(_mark_run_starts(keys))
        pair_counts = np.diff(run_starts, append=len(keys))
        keys = keys[run_starts]
        slots = keys & (1 << _SLOT_BIT_COUNT) - 1
        keys >>= _SLOT_BIT_COUNT
        is_new_entry = _mark_run_starts(keys)
        keys = keys[is_new_entry]
        weights = _sum_entry_weights(np.cumsum(is_new_entry) - 1, slots, pair_counts, len(keys))
        row_starts = np.searchsorted(keys, np.arange(stop - start + 1) << column_bit_count)
        columns = keys & (1 << column_bit_count) - 1
        return scipy.sparse.csr_array(
            (weights, columns.astype("int32"), row_starts.astype("int32")),
            shape=(stop - start, item_count),
        )

    def _sum_dense_row(self, positions: np.ndarray) -> SparseMatrix:
        """Returns the row of a frequent item, whose events are at `positions`, without a sort."""
        item_count = len(self.event_counts)
        counts = np.zeros((item_count, len(_SLOT_OFFSETS)), "int32")
        for chunk in np.array_split(positions, len(positions) // BLOCK_EVENT_COUNT):
            _, neighbors, is_pair = self._gather_pairs(chunk)
            keys = neighbors * np.int64(len(_SLOT_OFFSETS)) + np.arange(len(_SLOT_OFFSETS))
            np.add.at(counts.reshape(-1), keys[is_pair], np.int32(1))
        columns, slots = np.nonzero(counts)
        weights = _sum_entry_weights(columns, slots, counts[columns, slots], item_count)
        return scipy.sparse.csr_array(weights[None])

    def _gather_pairs(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the items `[n, 1]` at `positions`, their neighbors `[n, slots]`, and a mask.

        The mask is True where the neighbor is an event of the same user, on another item.
        """
        items = sliding_window_view(self._items, 2 * WINDOW_SIZE + 1)[positions]
        users = sliding_window_view(self._users, 2 * WINDOW_SIZE + 1)[positions]
        own_items = items[:, WINDOW_SIZE, None]
        is_pair = (users == users[:, WINDOW_SIZE, None]) & (items != own_items) & (items >= 0)
        slots = WINDOW_SIZE + _SLOT_OFFSETS
        return own_items, items.take(slots, axis=1), is_pair.take(slots, axis=1)


def _sum_entry_weights(
    entries: np.ndarray, slots: np.ndarray, pair_counts: np.ndarray, entry_count: int
) -> np.ndarray:
    """Returns the weight of each of `entry_count` matrix entries.

    The three arrays say how many pairs an entry has in a slot, and are sorted by entry and slot.
    The floating-point sums have a fixed order, so they do not depend on the order of the users.
    """
    slot_weights = np.array([abs(int(offset)) ** -0.5 for offset in _SLOT_OFFSETS])
    # Row n has each slot's weight added up n + 1 times, which rounds differently from a product.
    repeated_sums = np.cumsum(np.tile(slot_weights, (pair_counts.max(initial=1), 1)), axis=0)
    weights = repeated_sums.take((pair_counts - 1) * len(slot_weights) + slots)
    sums = np.bincount(2 * entries + (slots >= WINDOW_SIZE), weights, 2 * entry_count)
    return sums[::2] + PREDECESSOR_WEIGHT * sums[1::2]


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Returns a mask of the first entry of each run of equal `values`."""
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def _divide_into_blocks(row_sizes: np.ndarray) -> list[tuple[int, int]]:
    """Returns consecutive ranges of rows whose `row_sizes` add up to about `BLOCK_EVENT_COUNT`.

    A larger row has a range of its own.
    """
    large_rows = np.flatnonzero(row_sizes >= BLOCK_EVENT_COUNT)
    starts = np.flatnonzero(_mark_run_starts(np.cumsum(row_sizes) // BLOCK_EVENT_COUNT))
    boundaries = np.unique(np.concatenate([starts, large_rows + 1, [len(row_sizes)]]))
    return list(itertools.pairwise(boundaries.tolist()))


def _prune_rows(
    block: SparseMatrix, column_factors: np.ndarray, neighbor_count: int
) -> SparseMatrix:
    """Returns `block` with each row's `neighbor_count` largest entries, and any that tie with them.

    The entries are compared after a division by their column's `column_factors`.
    """
    row_sizes = np.diff(block.indptr)
    if row_sizes.max() <= neighbor_count:
        return block
    rows = np.repeat(np.arange(len(row_sizes)), row_sizes)
    sort_keys = _compute_sort_keys(rows, block.data / column_factors.take(block.indices))
    last_positions = block.indptr[:-1] + np.minimum(row_sizes, neighbor_count) - 1
    limits = np.sort(sort_keys)[last_positions] + TIE_TOLERANCE
    kept_positions = np.flatnonzero(sort_keys <= np.repeat(limits, row_sizes))
    row_starts = np.searchsorted(kept_positions, block.indptr).astype(block.indptr.dtype)
    return scipy.sparse.csr_array(
        (block.data[kept_positions], block.indices[kept_positions], row_starts), shape=block.shape
    )


def _compute_sort_keys(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns keys that sort matrix entries by their `rows`, and then by descending `weights`."""
    return rows - weights / (2 * weights.max(initial=1))


def select_largest_entries(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, item_count: int, count: int
) -> SparseMatrix:
    """Returns the matrix `[item_count, item_count]` of each row's `count` largest `weights`."""
    is_kept = rank_within_rows(rows, weights) < count
    coordinates = rows[is_kept], columns[is_kept]
    return scipy.sparse.csr_array((weights[is_kept], coordinates), shape=(item_count, item_count))


def rank_within_rows(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the 0-based rank of each sparse matrix entry within its row, largest weight first.

    `rows` has the row index of each entry, and `weights` its positive value.
    """
    order = np.argsort(_compute_sort_keys(rows, weights), kind="stable")
    row_sizes = np.bincount(rows)
    ranks = np.empty(len(rows), dtype=int)
    ranks[order] = np.arange(len(rows)) - np.repeat(np.cumsum(row_sizes) - row_sizes, row_sizes)
    return ranks
