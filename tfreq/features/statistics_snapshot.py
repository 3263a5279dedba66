"""The item statistics that a reranker stores: as NumPy arrays, and as tables in a graph."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.recency import POPULARITY_HALF_LIVES
from tfreq.features.aggregates import EVENT, Aggregate, DecayWindow
from tfreq.features.covisitation import rank_within_rows
from tfreq.features.item_statistics import ItemStatistics
from tfreq.tensors.constant_tables import create_constant_table
from tfreq.tensors.named_columns import NamedColumns
from tfreq.utils.ids import PADDING, UNKNOWN

# The co-visitation neighbors that are stored for each item.
NEIGHBOR_COUNT = 24
# The popular items are this many by total count, and as many by the count with this half-life.
POPULAR_ITEM_COUNT = 40
TRENDING_HALF_LIFE = 0.03
# Added to a count before its logarithm is taken.
COUNT_SMOOTHING = 0.3

POPULARITY = Aggregate("item", EVENT, "count").name
RECENT_POPULARITY_NAMES = {
    half_life: Aggregate("item", EVENT, "count", DecayWindow(100 * half_life, "percent")).name
    for half_life in POPULARITY_HALF_LIVES
}
EVENTS_PER_USER = Aggregate("item", EVENT, "count_per_user").name
# The columns of `StatisticsSnapshot.log_statistics`.
STATISTIC_NAMES = (POPULARITY, *RECENT_POPULARITY_NAMES.values(), EVENTS_PER_USER)
ITEM_COLUMN_NAMES = ("is_retrievable", "has_embedding", *STATISTIC_NAMES)


class StatisticsSnapshot(NamedTuple):
    """Item statistics as they stood at the end of training.

    Attributes:
        log_statistics: `[items, STATISTIC_NAMES]`, the logarithm of each statistic.
        popular_items: The sorted indices of the most popular items, and `PADDING`.
        neighbor_rows: For each item index, its row in the next two arrays. Row 0 is empty.
        neighbors: `[rows, NEIGHBOR_COUNT]`, the item indices of the co-visitation neighbors.
        neighbor_weights: `[rows, NEIGHBOR_COUNT]`, their co-visitation weights.
        popularity_scales: For each half-life, the decayed count of a typical event's item.
    """

    log_statistics: np.ndarray
    popular_items: np.ndarray
    neighbor_rows: np.ndarray
    neighbors: np.ndarray
    neighbor_weights: np.ndarray
    popularity_scales: np.ndarray

    @classmethod
    def from_statistics(
        cls, statistics: ItemStatistics, previous: "StatisticsSnapshot | None" = None
    ) -> "StatisticsSnapshot":
        """Computes the item statistics, popular items and co-visited items that a reranker stores.

        The statistics are logarithms of smoothed event counts and of events per user. If
        `previous`, an earlier result of this method, is given, the time-decayed counts are rescaled
        to its typical magnitude, on which a ranker was fitted. Otherwise a busy last day would make
        all items look trending.
        """
        decayed_counts = list(statistics.decayed_counts.values())
        current_scales = np.array([_compute_popularity_scale(counts) for counts in decayed_counts])
        scales = previous.popularity_scales if previous else current_scales
        popularity = statistics.popularity
        columns = [np.log(popularity + COUNT_SMOOTHING)]
        for counts, factor in zip(decayed_counts, scales / current_scales, strict=True):
            columns.append(np.log(counts * factor + COUNT_SMOOTHING))
        columns.append(np.log(statistics.events_per_user))
        popular_items = [
            PADDING,
            *find_most_popular(popularity),
            *find_most_popular(statistics.decayed_counts[TRENDING_HALF_LIFE]),
        ]
        neighbor_rows, neighbors, neighbor_weights = _build_neighbor_tables(statistics)
        return cls(
            log_statistics=np.stack(columns, axis=1, dtype="float32"),
            popular_items=np.unique(popular_items).astype("int32"),
            neighbor_rows=neighbor_rows,
            neighbors=neighbors,
            neighbor_weights=neighbor_weights,
            popularity_scales=scales,
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "StatisticsSnapshot":
        """Restores the item statistics from `arrays`, the contents of a saved reranker file."""
        return cls(
            log_statistics=arrays["statistics"],
            popular_items=arrays["popular"],
            neighbor_rows=arrays["partner_row"],
            neighbors=arrays["partners"],
            neighbor_weights=arrays["strengths"],
            popularity_scales=arrays["levels"],
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the item statistics as named arrays, for the reranker's file `memory.npz`."""
        return {
            "statistics": self.log_statistics,
            "popular": self.popular_items,
            "partner_row": self.neighbor_rows,
            "partners": self.neighbors,
            "strengths": self.neighbor_weights,
            "levels": self.popularity_scales,
        }

    def drop_tables(self) -> "StatisticsSnapshot":
        """Returns a copy with all per-item arrays emptied, to save memory.

        Only `popularity_scales` remains: the typical magnitude of the time-decayed item counts, to
        which recomputed statistics are rescaled.
        """
        empty = StatisticsSnapshot(*(array[:0].copy() for array in self))
        return empty._replace(popularity_scales=self.popularity_scales)

    def count_events(self) -> float:
        """Returns the number of events behind these item statistics, by summing the item counts.

        The counts are recovered from their stored float32 logarithms, so the sum is approximate.
        """
        log_counts = self.log_statistics[:, STATISTIC_NAMES.index(POPULARITY)]
        return float(np.sum(np.exp(log_counts.astype("float64")) - COUNT_SMOOTHING))

    def remap_items(self, index_map: np.ndarray, item_count: int) -> "StatisticsSnapshot":
        """Returns the statistics re-indexed for a new catalog of `item_count` item indices.

        Item `i` becomes `index_map[i]`. All other items get the statistics of the unknown item.
        """
        return self._replace(
            log_statistics=remap_item_rows(self.log_statistics, index_map, item_count),
            popular_items=np.sort(index_map[self.popular_items]).astype("int32"),
            neighbor_rows=remap_item_rows(self.neighbor_rows, index_map, item_count),
            neighbors=index_map[self.neighbors].astype("int32"),
        )


class StatisticsTables:
    """A `StatisticsSnapshot` as lookup tables in a graph, with a row for each item of `catalog`."""

    def __init__(self, snapshot: StatisticsSnapshot, catalog: Catalog) -> None:
        self.item_count = catalog.size
        self.popular_items = snapshot.popular_items
        indices = np.arange(catalog.size)
        has_embedding = catalog.has_embedding(indices) & (indices > UNKNOWN)
        statistics = extend_item_rows(snapshot.log_statistics, catalog.size)
        columns = [catalog.is_recommendable, has_embedding, *statistics.T]
        self._item_columns = create_constant_table(
            np.stack(columns, axis=1, dtype="float32"), "float32"
        )
        neighbor_rows = extend_item_rows(snapshot.neighbor_rows, catalog.size)
        self._neighbor_rows = create_constant_table(neighbor_rows, "int32")
        self._neighbors = create_constant_table(snapshot.neighbors, "int32")
        self._neighbor_weights = create_constant_table(snapshot.neighbor_weights, "float32")
        self.variables = [
            self._item_columns,
            self._neighbor_rows,
            self._neighbors,
            self._neighbor_weights,
        ]

    def look_up_item_columns(self, items: tf.Tensor) -> NamedColumns:
        """Returns the stored statistics of `items`, such as popularity, as named columns.

        The columns are `ITEM_COLUMN_NAMES`: 0/1 flags for whether the network can score the item
        and has an embedding for it, and the logarithms of its smoothed event counts and events per
        user. The indices must be within the catalog.
        """
        return NamedColumns({ITEM_COLUMN_NAMES: tf.gather(self._item_columns.value, items)})

    def look_up_neighbors(self, items: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the co-visitation neighbors of `items` and their weights, `[..., neighbors]`."""
        rows = tf.gather(self._neighbor_rows.value, items)
        return tf.gather(self._neighbors.value, rows), tf.gather(self._neighbor_weights.value, rows)


def replace_oov_indices(items: tf.Tensor, item_count: int) -> tf.Tensor:
    """Returns `items` with each out-of-vocabulary index (>= `item_count`) set to `UNKNOWN`."""
    return tf.where(items < item_count, items, UNKNOWN)


def extend_item_rows(table: np.ndarray, item_count: int) -> np.ndarray:
    """Returns the per-item `table` with `item_count` rows. New rows are copies of row `UNKNOWN`."""
    indices = np.arange(item_count)
    return table[np.where(indices < len(table), indices, UNKNOWN)]


def remap_item_rows(table: np.ndarray, index_map: np.ndarray, item_count: int) -> np.ndarray:
    """Returns a table of `item_count` rows in which row `index_map[i]` is row `i` of `table`.

    All other rows are copies of the unknown item's row.
    """
    source_rows = np.full(item_count, UNKNOWN)
    source_rows[index_map[: len(table)]] = np.arange(len(table))
    return table[source_rows]


def _build_neighbor_tables(statistics: ItemStatistics) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Builds dense tables of each item's `NEIGHBOR_COUNT` most strongly co-visited items.

    Returns each item's row in the tables `[items]`, then the neighbors' item indices and their
    weights, `[rows, NEIGHBOR_COUNT]` each. Items without neighbors share the empty row 0.
    """
    entries = statistics.covisitation_matrix.tocoo()
    ranks = rank_within_rows(entries.row, entries.data)
    is_kept = ranks < NEIGHBOR_COUNT
    items, rows = np.unique(entries.row[is_kept], return_inverse=True)
    neighbor_rows = np.zeros(statistics.item_count, dtype="int32")
    neighbor_rows[items] = 1 + np.arange(len(items))
    neighbors = np.full((len(items) + 1, NEIGHBOR_COUNT), PADDING, dtype="int32")
    neighbors[rows + 1, ranks[is_kept]] = entries.col[is_kept]
    weights = np.zeros(neighbors.shape, dtype="float32")
    weights[rows + 1, ranks[is_kept]] = entries.data[is_kept]
    return neighbor_rows, neighbors, weights


def _compute_popularity_scale(counts: np.ndarray) -> float:
    """Computes the geometric mean of the per-item event `counts`, weighted by those counts.

    That is the popularity of a typical event's item, by which the counts of two logs are made
    comparable. Unlike a total, it does not grow with the catalog. It is 1 if no count is positive.
    """
    counts = counts[counts > 0].astype("float64")
    if not len(counts):
        return 1.0
    return float(np.exp(np.average(np.log(counts), weights=counts)))


def find_most_popular(counts: np.ndarray) -> np.ndarray:
    """Returns the indices of the `POPULAR_ITEM_COUNT` largest positive `counts`."""
    indices = np.argsort(-counts, kind="stable")[:POPULAR_ITEM_COUNT]
    return indices[counts[indices] > 0]
