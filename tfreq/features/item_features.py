"""Ranking features from all users' events: item statistics, co-visitation and co-occurrence."""

import tensorflow as tf

from tfreq.features.components import ItemTables
from tfreq.features.cooccurrence import NEIGHBOR_COUNT
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.ranking_feature import (
    COOCCURRENCE_GENERATOR,
    COVISITATION_GENERATOR,
    Candidates,
    RankingFeature,
)
from tfreq.features.request import (
    RECENT_EVENT_COUNT,
    RECENT_WEIGHTS,
    RankingRequest,
    list_recent_names,
)
from tfreq.features.statistics_snapshot import ITEM_COLUMN_NAMES
from tfreq.tensors.named_columns import ColumnBlocks, NamedColumns

# Added to a sum of co-visitation weights before its logarithm is taken.
COVISITATION_SMOOTHING = 0.003


class ItemStatisticFeatures(RankingFeature):
    """The candidate's popularity and repeat rate, and whether the network knows it."""

    names = ITEM_COLUMN_NAMES

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Returns the candidates' stored item statistics `[B, C, n]`, keyed by their n names.

        They are two 0/1 flags, for whether the network can score the item and has an embedding for
        it, then the logarithms of its smoothed all-time and time-decayed event counts, and the
        logarithm of its smoothed number of events per distinct user.
        """
        return {self.names: candidates.item_columns.select(*self.names)}


class CovisitationFeatures(RankingFeature):
    """How strongly the candidate is co-visited with the user's recent items."""

    names = list_recent_names("covisitation")

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Computes how strongly each candidate is co-visited with the user's recent items.

        The value is the log of the smoothed, recency-weighted sum of co-visitation weights. It is
        `[B, C, 2]`, for a short and a long half-life, and keyed by the two feature names.
        """
        _, weights = request.covisitation_neighbors
        return _sum_neighbor_weights(self.names, weights, candidates, COVISITATION_GENERATOR)


class CooccurrenceFeatures(RankingFeature):
    """How often the users of the recent items had the candidate too, at any time."""

    names = list_recent_names("cooccurrence")

    def compute_tables(self, statistics: ItemStatistics) -> ItemTables:
        """Computes the table `weights`, of the neighbors that the generator of that name stores."""
        _, weights = statistics.cooccurrence_tables
        return {"weights": weights}

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Returns the log of the recency-weighted sums of the weights, `[B, C, 2]`."""
        weights = self.look_up("weights", request.recent_items)[..., None] * RECENT_WEIGHTS[:, None]
        shape = [request.batch_size, RECENT_EVENT_COUNT * NEIGHBOR_COUNT, len(self.names)]
        return _sum_neighbor_weights(
            self.names, tf.reshape(weights, shape), candidates, COOCCURRENCE_GENERATOR
        )


def _sum_neighbor_weights(
    names: tuple[str, ...], weights: tf.Tensor, candidates: Candidates, generator_name: str
) -> ColumnBlocks:
    """Returns the log of each candidate's smoothed sum of `weights` `[B, proposals, names]`."""
    sums, _ = candidates.sources.aggregate(generator_name, NamedColumns({names: weights}))
    totals = tf.maximum(sums.select(*names), 0.0)
    return {names: tf.math.log(totals + COVISITATION_SMOOTHING)}
