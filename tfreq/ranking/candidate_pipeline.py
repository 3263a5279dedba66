"""Generates, describes and filters a reranker's candidates. Fitting and serving share it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfreq.data.examples.schema import Schema
from tfreq.errors import TfreqError
from tfreq.features.event_types import find_event_slots
from tfreq.features.ranking_feature import NETWORK_GENERATOR, Candidates
from tfreq.features.registry import VALUE_FEATURES
from tfreq.features.request import MAX_HISTORY_LENGTH
from tfreq.features.statistics_snapshot import StatisticsTables
from tfreq.features.user_history import UserHistory
from tfreq.features.value_features import ValueFeatures
from tfreq.ranking.reranker_spec import list_proposal_features
from tfreq.ranking.reranker_state import FeatureState
from tfreq.retrieval.brute_force import Retriever
from tfreq.retrieval.candidate_set import CandidateSet
from tfreq.retrieval.filters import EligibilityFilter
from tfreq.retrieval.generators import EmptyGenerator, RetrievalRequest
from tfreq.tensors.named_columns import ColumnBlocks, NamedColumns


class CandidateBatch(NamedTuple):
    """The ranker's input for B requests with C candidates each.

    Attributes:
        items: Item indices `[B, C]`, with padding at the end.
        is_eligible: `[B, C]`, whether the request may be given the item.
        features: `[B, C, F]`, in the order of the spec's `feature_names`.
    """

    items: tf.Tensor
    is_eligible: tf.Tensor
    features: tf.Tensor


class CandidatePipeline:
    """Runs the candidate generators, the feature groups and the eligibility filter of a reranker.

    Args:
        searches_network: If False, the network's generator proposes nothing.

    Attributes:
        variables: The tables that an export must store.
    """

    def __init__(
        self,
        state: FeatureState,
        schema: Schema,
        retriever: Retriever,
        searches_network: bool = True,
    ) -> None:
        self._spec = state.spec
        self._retriever = retriever
        self._statistics = StatisticsTables(state.statistics, schema.catalog)
        self._generators = state.spec.create_generators()
        if not searches_network:
            self._generators[NETWORK_GENERATOR] = EmptyGenerator()
        self._feature_groups = state.spec.create_feature_groups(schema)
        self.variables = list(self._statistics.variables)
        for name, component in {**self._feature_groups, **self._generators}.items():
            component.build(schema, state.item_tables.get(name, {}))
            self.variables.extend(component.variables)

    def run(
        self,
        user_embeddings: tf.Tensor,
        history: UserHistory,
        k: tf.Tensor,
        excluded: tf.Tensor,
        allowed: tf.Tensor | None = None,
        attribute_filter: tf.Tensor | None = None,
    ) -> CandidateBatch:
        """Returns the candidates of a batch of requests, with their eligibility and features.

        Args:
            user_embeddings: `[B, D]`, the network's output.
            history: The users' events. An item index beyond the catalog is an unknown item id.
            k: `[B]`, how many items each request asks for.
            excluded, allowed, attribute_filter: The excluded and the allowed (request, item)
                pairs, and each request's 0/1 row of accepted attribute values.
        """
        eligibility = EligibilityFilter(
            excluded, allowed, self._retriever.item_filter, attribute_filter
        )
        request = RetrievalRequest(
            user_embeddings=user_embeddings,
            history=history.truncate(MAX_HISTORY_LENGTH),
            statistics=self._statistics,
            k=k,
            eligibility=eligibility,
            retriever=self._retriever,
        )
        candidate_set = self._generate_candidates(request)
        items = candidate_set.items
        candidates = Candidates(request, items, candidate_set, self._retriever.embed_items)
        features = self._compute_features(candidates)
        return CandidateBatch(items, eligibility.compute_mask(items), features)

    def look_up_values(self, items: tf.Tensor, time: tf.Tensor) -> tf.Tensor:
        """Returns the values of `items` `[B, C]` as of `time` `[B]`, if the spec `has_values`."""
        group = self._feature_groups[VALUE_FEATURES]
        assert isinstance(group, ValueFeatures)
        return group.look_up_values(items, time)

    def _generate_candidates(self, request: RetrievalRequest) -> CandidateSet:
        """Runs every candidate generator on `request`, and returns the union of their items.

        Raises `TfreqError` if a generator's output does not have rank 2.
        """
        proposals = {}
        for name, generator in self._generators.items():
            items = tf.cast(generator.generate(request), tf.int32)
            if items.shape.rank not in (2, None):
                raise TfreqError(
                    f"{name}.generate must return [B, n], not the shape {items.shape}."
                )
            proposals[name] = items
        return CandidateSet(proposals)

    def _compute_features(self, candidates: Candidates) -> tf.Tensor:
        """Computes the ranker's input features `[B, C, F]`, in the order of its feature names.

        Raises `TfreqError` if no feature group computes one of the names, or if a group returns a
        tensor of the wrong rank.
        """
        blocks: dict[str | tuple[str, ...], tf.Tensor] = {}
        for name, group in self._feature_groups.items():
            blocks |= _check_feature_ranks(name, group.compute(candidates.request, candidates))
        for feature_name, generator in list_proposal_features(self._spec.generator_names).items():
            blocks[feature_name] = candidates.sources.is_proposed_by(generator)
        columns = NamedColumns({key: tf.cast(block, tf.float32) for key, block in blocks.items()})
        missing_names = [name for name in self._spec.feature_names if name not in columns.names]
        if missing_names:
            raise TfreqError(
                f"The reranker reads the feature {missing_names[0]!r}, which neither tfreq nor any "
                f"of the classes {list(self._spec.feature_classes)} computes."
            )
        return _concat_over_candidates(columns.slice_blocks(self._spec.feature_names), candidates)


def trace_for_requests(
    function: Callable[..., Any], filter_count: int = 1, *, schema: Schema
) -> Callable[..., Any]:
    """Wraps `function` in a `tf.function` that is traced once for all batch sizes and lengths.

    Its arguments are the user embeddings, a `UserHistory`, `k`, and the first `filter_count` of the
    filters `excluded`, `allowed` and `attribute_filter`. The history has the event features of
    `schema`.
    """
    history_spec = UserHistory(
        items=tf.TensorSpec([None, None], "int32"),
        times=tf.TensorSpec([None, None], "float64"),
        now=tf.TensorSpec([None], "float64"),
        attribute_time=tf.TensorSpec([None], "float64"),
        feature_ids=tuple(tf.TensorSpec([None, None], "int32") for _ in find_event_slots(schema)),
    )
    pairs_spec = tf.TensorSpec([None, 2], "int32")
    filter_specs = [pairs_spec, pairs_spec, tf.TensorSpec([None, None], "int32")]
    signature = [
        tf.TensorSpec([None, None], "float32"),
        history_spec,
        tf.TensorSpec([None], "int32"),
        *filter_specs[:filter_count],
    ]
    return tf.function(
        lambda *arguments: function(*arguments), input_signature=signature, autograph=False
    )


def _check_feature_ranks(group_name: str, blocks: ColumnBlocks) -> ColumnBlocks:
    """Returns `blocks`, the tensors that a feature group computed, after checking their ranks.

    Raises `TfreqError` unless the rank is 2 for a single feature name, and 3 for a tuple of names.
    """
    for key, block in blocks.items():
        expected_rank = 2 if isinstance(key, str) else 3
        if block.shape.rank not in (expected_rank, None):
            raise TfreqError(
                f"{group_name}.compute returned the shape {block.shape} for {key!r}. Expected "
                "[B, C] or [B, 1] for a name, and [B, C, n] for a tuple of n names."
            )
    return blocks


def _concat_over_candidates(blocks: Sequence[tf.Tensor], candidates: Candidates) -> tf.Tensor:
    """Concatenates the feature tensors `blocks` on their last axis, to `[B, C, F]`.

    A per-request tensor `[B, 1, n]` is first broadcast to all C candidates.
    """
    zeros = tf.zeros_like(candidates.items[..., None], tf.float32)
    return tf.concat([block + zeros if block.shape[1] == 1 else block for block in blocks], axis=-1)
