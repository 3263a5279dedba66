"""Candidate generators: the interface, and the built-in ones."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfreq.data.examples.schema import Schema
from tfreq.features.components import ItemTables, RerankerComponent
from tfreq.features.cooccurrence import NEIGHBOR_COUNT
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.ranking_feature import (
    COOCCURRENCE_GENERATOR,
    COVISITATION_GENERATOR,
    HISTORY_GENERATOR,
    NETWORK_GENERATOR,
    POPULARITY_GENERATOR,
)
from tfreq.features.request import RECENT_EVENT_COUNT, RankingRequest
from tfreq.features.statistics_snapshot import find_most_popular
from tfreq.retrieval.brute_force import Retriever
from tfreq.retrieval.filters import EligibilityFilter
from tfreq.utils.ids import PADDING

# The network proposes this many items, or k if that is more.
MIN_RETRIEVED_COUNT = 100
BEST_SELLER_GENERATOR = "best_sellers"
# The half-life of a best seller's events, as a fraction of the training period.
BEST_SELLER_HALF_LIFE = 0.1


@dataclasses.dataclass(frozen=True)
class RetrievalRequest(RankingRequest):
    """A batch of requests, with what only candidate generators may read.

    Attributes:
        k: `[B]`, how many items each request asks for.
        eligibility: The requests' filter. It is applied to all candidates later, so a generator
            needs it only to avoid proposals that will be dropped.
        retriever: Searches the network's item embeddings.
    """

    k: tf.Tensor
    eligibility: EligibilityFilter
    retriever: Retriever


class CandidateGenerator(RerankerComponent):
    """Proposes items for the ranker to score."""

    def generate(self, request: RetrievalRequest) -> tf.Tensor:
        """Returns the candidate item indices `[B, n]` of each request.

        Subclasses must implement it. Duplicates and `PADDING` are allowed anywhere.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement generate().")


class EmptyGenerator(CandidateGenerator):
    """Proposes nothing. It takes the place of a generator that is turned off."""

    def generate(self, request: RetrievalRequest) -> tf.Tensor:
        """Returns `[B, 1]` padding."""
        return tf.fill([request.batch_size, 1], PADDING)


class UserHistoryGenerator(CandidateGenerator):
    """Proposes the items of the user's history, even those that the catalog lacks."""

    def generate(self, request: RetrievalRequest) -> tf.Tensor:
        """Returns the item index of each history event as a candidate, `[B, events]`, newest first.

        It covers the newest `MAX_HISTORY_LENGTH` events. The history features rely on that order,
        and on repeats being kept.
        """
        return request.history.items


class CovisitationGenerator(CandidateGenerator):
    """Proposes the items that other users had close to the user's recent items."""

    def generate(self, request: RetrievalRequest) -> tf.Tensor:
        """Returns the items co-visited with each user's recent items as candidates, `[B, n]`."""
        neighbors, _ = request.covisitation_neighbors
        return neighbors


class CooccurrenceGenerator(CandidateGenerator):
    """Proposes the items that the users of the user's recent items had too, at any time."""

    item_index_tables = ("neighbors",)

    def compute_tables(self, statistics: ItemStatistics) -> ItemTables:
        """Computes the table `neighbors`, with those of each item."""
        neighbors, _ = statistics.cooccurrence_tables
        return {"neighbors": neighbors}

    def generate(self, request: RetrievalRequest) -> tf.Tensor:
        """Returns the neighbors of each user's recent items as candidates, `[B, n]`."""
        neighbors = self.look_up("neighbors", request.recent_items)
        return tf.reshape(neighbors, [request.batch_size, RECENT_EVENT_COUNT * NEIGHBOR_COUNT])


class PopularityGenerator(CandidateGenerator):
    """Proposes the items that are most popular overall, and lately."""

    def generate(self, request: RetrievalRequest) -> tf.Tensor:
        """Returns the most popular and the trending items `[B, n]`, for every request."""
        return tf.tile(request.statistics.popular_items[None], [request.batch_size, 1])


class BestSellerGenerator(CandidateGenerator):
    """Proposes the items with the most target events lately, or with the most value of them."""

    def compute_tables(self, statistics: ItemStatistics) -> ItemTables:
        """Computes the table `totals`: each item's time-decayed count or value of target events."""
        totals = np.zeros(statistics.item_count)
        period = statistics.recency_period
        for events in statistics.iterate_events():
            weights = events.compute_recency_weights(period, BEST_SELLER_HALF_LIFE)
            if events.is_target is not None:
                weights = weights * events.is_target
            if events.values is not None:
                weights = weights * np.nan_to_num(events.values)
            totals += np.bincount(events.items, weights, statistics.item_count)
        return {"totals": totals}

    def build(self, schema: Schema, item_tables: ItemTables) -> None:
        """Selects the best sellers. They enter the graph as a constant."""
        super().build(schema, {})
        self._items = np.append(find_most_popular(item_tables["totals"]), PADDING).astype("int32")

    def generate(self, request: RetrievalRequest) -> tf.Tensor:
        """Returns the best sellers `[B, n]`, for every request."""
        return tf.tile(self._items[None], [request.batch_size, 1])


class NetworkGenerator(CandidateGenerator):
    """Proposes the eligible items that the network scores highest."""

    def generate(self, request: RetrievalRequest) -> tf.Tensor:
        """Returns the eligible items that the network scores highest as candidates, `[B, n]`.

        A request gets up to `MIN_RETRIEVED_COUNT` items, or its k if that is more, and then
        padding.
        """
        counts = tf.maximum(request.k, MIN_RETRIEVED_COUNT)
        max_count = tf.reduce_max(tf.concat([counts, [MIN_RETRIEVED_COUNT]], axis=0))
        items, _ = request.retriever.search(request.user_embeddings, max_count, request.eligibility)
        return tf.where(tf.range(max_count) < counts[:, None], items, PADDING)


BUILT_IN_GENERATORS: dict[str, type[CandidateGenerator]] = {
    HISTORY_GENERATOR: UserHistoryGenerator,
    COVISITATION_GENERATOR: CovisitationGenerator,
    POPULARITY_GENERATOR: PopularityGenerator,
    NETWORK_GENERATOR: NetworkGenerator,
    BEST_SELLER_GENERATOR: BestSellerGenerator,
    COOCCURRENCE_GENERATOR: CooccurrenceGenerator,
}
