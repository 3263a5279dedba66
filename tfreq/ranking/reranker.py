"""The second stage of a next-item model: scores the candidates, and returns the top k."""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfreq.data.examples.schema import Schema
from tfreq.features.user_history import UserHistory
from tfreq.ranking.candidate_pipeline import CandidatePipeline, trace_for_requests
from tfreq.ranking.reranker_state import RerankerState
from tfreq.ranking.top_k import select_top_k
from tfreq.retrieval.brute_force import Retriever
from tfreq.retrieval.filters import NO_SCORE
from tfreq.utils.ids import PADDING

# Keeps an expected value finite.
MAX_LOG_COUNT = 20.0


class Reranker:
    """A fitted reranker as a graph.

    Its scores are logits, or with `Source.value` expected values: the ranker's output is then the
    logarithm of the expected number of target events, which is multiplied by the item's value.

    Attributes:
        variables: The tables that an export must store.
    """

    def __init__(self, state: RerankerState, schema: Schema, retriever: Retriever) -> None:
        self._pipeline = CandidatePipeline(state.features, schema, retriever)
        self._score = state.ranker_weights.create_scorer()
        self._schema = schema
        self._has_values = state.features.spec.has_values
        self.variables = self._pipeline.variables
        # The graph is large, so all signatures with the same number of filters share it.
        self._get_graph = functools.cache(self._trace_graph)

    def rerank(
        self,
        user_embeddings: tf.Tensor,
        history: UserHistory,
        k: tf.Tensor,
        *filters: tf.Tensor,
        with_features: bool = False,
    ) -> tuple[tf.Tensor, ...]:
        """Generates and scores candidates, and returns each request's top item indices and scores.

        Both are `[B, max(k)]`, best first. After its k results, or if too few candidates are
        eligible, a row ends with `PADDING` and `NO_SCORE`. `filters` are the `excluded` (request,
        item) pairs, and optionally the `allowed` pairs and the attribute filter. With
        `with_features`, the items' ranking features `[B, max(k), F]` are a third result.
        """
        return self._get_graph(len(filters), with_features)(user_embeddings, history, k, *filters)

    def _trace_graph(
        self, filter_count: int, with_features: bool
    ) -> Callable[..., tuple[tf.Tensor, ...]]:
        """Returns `_rank` as a `tf.function` that takes `filter_count` filters."""
        return trace_for_requests(
            functools.partial(self._rank, with_features), filter_count, schema=self._schema
        )

    def _rank(
        self,
        with_features: bool,
        user_embeddings: tf.Tensor,
        history: UserHistory,
        k: tf.Tensor,
        *filters: tf.Tensor,
    ) -> tuple[tf.Tensor, ...]:
        """Generates and scores candidates, and returns the top eligible item indices and scores.

        Both are `[B, max(k)]`. It is the untraced body of `rerank`.
        """
        candidates = self._pipeline.run(user_embeddings, history, k, *filters)
        scores = self._score(candidates.features)
        if self._has_values:
            expected_counts = tf.exp(tf.minimum(scores, MAX_LOG_COUNT))
            values = self._pipeline.look_up_values(candidates.items, history.attribute_time)
            scores = expected_counts * values
        top = select_top_k(scores, candidates.is_eligible, k)
        outputs = (top.gather(candidates.items, PADDING), top.gather(scores, NO_SCORE))
        return (*outputs, top.gather_features(candidates.features)) if with_features else outputs
