"""Items that the same users had, however far apart. Co-visitation counts only nearby events."""

import numpy as np
import scipy.sparse

from tfreq.features.covisitation import SparseMatrix, rank_within_rows, select_largest_entries
from tfreq.features.training_events import TrainingEvents

NEIGHBOR_COUNT = 32
# Only each user's newest distinct items are paired, which keeps the time linear in the events.
MAX_USER_ITEM_COUNT = 32
# Between chunks of users, each item keeps this many neighbors.
RETAINED_NEIGHBOR_COUNT = 4 * NEIGHBOR_COUNT
# The half-life of a neighbor's weight, as a fraction of the training period.
HALF_LIFE = 0.15


class CooccurrenceCounter:
    """Accumulates the pairs of items of the users that are passed to `add_events`.

    Args:
        period: The start and end time of all events, or None without timestamps.
    """

    def __init__(self, item_count: int, period: tuple[float, float] | None) -> None:
        self._period = period
        self._user_counts = np.zeros(item_count)
        self._pair_weights = scipy.sparse.csr_array((item_count, item_count))

    def add_events(self, events: TrainingEvents) -> None:
        """Adds all events of some users. A pair counts less if its user has many items."""
        item_count = len(self._user_counts)
        keys = events.users.astype("int64") * item_count + events.items
        _, reversed_positions = np.unique(keys[::-1], return_index=True)
        positions = np.sort(len(keys) - 1 - reversed_positions)
        users = events.users[positions]
        newer_counts = np.searchsorted(users, users, "right") - 1 - np.arange(len(users))
        positions = positions[newer_counts < MAX_USER_ITEM_COUNT]
        users = events.users[positions]
        items = events.items[positions]
        recency_weights = events.compute_recency_weights(self._period, HALF_LIFE)[positions]
        user_weights = (np.bincount(users)[users] + 2) ** -0.5
        shape = (users.max(initial=0) + 1, item_count)
        sources = scipy.sparse.csr_array((user_weights, (users, items)), shape=shape)
        neighbors = scipy.sparse.csr_array((recency_weights, (users, items)), shape=shape)
        self._user_counts += np.bincount(items, minlength=item_count)
        retained_weights = _prune_neighbors(self._pair_weights, RETAINED_NEIGHBOR_COUNT)
        self._pair_weights = retained_weights + sources.T @ neighbors

    def build_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each item's neighbors and their weights, `[items, NEIGHBOR_COUNT]` each.

        The weights are divided by the user counts, mostly by that of the item itself. Padding is 0.
        """
        frequencies = self._user_counts[:, None] + 3
        matrix = self._pair_weights * frequencies**-0.9 * frequencies.T**-0.1
        entries = _prune_neighbors(matrix, NEIGHBOR_COUNT).tocoo()
        ranks = rank_within_rows(entries.row, entries.data)
        neighbors = np.zeros((len(frequencies), NEIGHBOR_COUNT), "int32")
        weights = np.zeros(neighbors.shape, "float32")
        neighbors[entries.row, ranks] = entries.col
        weights[entries.row, ranks] = entries.data
        return neighbors, weights


def _prune_neighbors(matrix: SparseMatrix, count: int) -> SparseMatrix:
    """Returns `matrix` with only the `count` largest entries of each row, and no diagonal."""
    entries = matrix.tocoo()
    is_pair = entries.row != entries.col
    return select_largest_entries(
        entries.row[is_pair], entries.col[is_pair], entries.data[is_pair], matrix.shape[0], count
    )
