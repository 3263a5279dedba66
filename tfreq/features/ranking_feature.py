"""The interface of a group of ranking features, and the candidates that it describes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Protocol

import tensorflow as tf

from tfreq.data.examples.schema import Schema
from tfreq.features.components import RerankerComponent
from tfreq.features.request import RankingRequest
from tfreq.features.statistics_snapshot import replace_oov_indices
from tfreq.tensors.named_columns import ColumnBlocks, NamedColumns
from tfreq.utils.ids import PADDING

# The names of the built-in candidate generators, as a run stores them.
HISTORY_GENERATOR = "user_history"
COVISITATION_GENERATOR = "covisitation"
POPULARITY_GENERATOR = "popularity"
NETWORK_GENERATOR = "network"
COOCCURRENCE_GENERATOR = "cooccurrence"


class CandidateSources(Protocol):
    """Tells which generator proposed which candidate. `retrieval.CandidateSet` implements it."""

    def is_proposed_by(self, generator_name: str) -> tf.Tensor:
        """Returns the mask `[B, C]` of the items that the named candidate generator proposed."""

    def aggregate(
        self, generator_name: str, values: NamedColumns
    ) -> tuple[NamedColumns, NamedColumns]:
        """Groups `values` `[B, n, F]`, one row per item that a generator proposed, by candidate.

        Returns each candidate's sum over its proposals, and the values of its first proposal,
        `[B, C, F]` each. Both are 0 for a candidate that the generator did not propose.
        """


@dataclasses.dataclass(frozen=True)
class Candidates:
    """The C candidates of each of B requests. Derived tensors are computed once, on first use.

    Attributes:
        items: Their item indices `[B, C]`, with padding at the end.
        sources: Which generator proposed which of them.
        embed_items: Returns the network's embeddings of retrievable items.
    """

    request: RankingRequest
    items: tf.Tensor
    sources: CandidateSources
    embed_items: Callable[[tf.Tensor], tf.Tensor]

    @functools.cached_property
    def item_columns(self) -> NamedColumns:
        """The candidates' stored item statistics, such as popularity, as columns `[B, C, n]`.

        Counts are smoothed logarithms. An index beyond the catalog gets the unknown item's values.
        """
        statistics = self.request.statistics
        return statistics.look_up_item_columns(
            replace_oov_indices(self.items, statistics.item_count)
        )

    @functools.cached_property
    def is_retrievable(self) -> tf.Tensor:
        """The mask `[B, C, 1]` of the candidates that the network can score."""
        return self.item_columns.select("is_retrievable") > 0

    @functools.cached_property
    def embeddings(self) -> tf.Tensor:
        """The candidates' embeddings `[B, C, D]`, valid only for items the network can score."""
        return self.embed_items(tf.where(self.is_retrievable[..., 0], self.items, PADDING))


class RankingFeature(RerankerComponent):
    """A group of named numbers that describe a candidate to the ranker.

    Fitting and serving run the same graph. A value must depend neither on a filter nor on the other
    candidates, so that an item's score does not change with them.

    Attributes:
        names: The names of the group's features.
    """

    names: ClassVar[tuple[str, ...]] = ()

    def list_names(self, schema: Schema) -> tuple[str, ...]:
        """Returns the feature names. Override it only if they depend on the `schema`."""
        return self.names

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Computes this group's ranking features of the `candidates`. Subclasses must implement it.

        It runs in a graph, so it must use TensorFlow operations.

        Returns:
            A tensor `[B, C]` for each name, or `[B, 1]` for a feature of the request. A tuple of n
            names may stand for one tensor `[B, C, n]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement compute().")
