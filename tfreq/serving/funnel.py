"""The signatures of a funnel: one model retrieves candidates, and a second model ranks them."""

from contextlib import AbstractContextManager
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.inputs import (
    CANDIDATES,
    COUNT_TIME_KEY,
    HISTORY,
    IMPRESSIONS,
    NOW,
    NUM_CANDIDATES,
    REQUEST_OPTIONS,
    Input,
    K,
)
from tfreq.errors import TfreqError
from tfreq.features.funnel_features import RETRIEVER_PREFIX
from tfreq.ranking.funnel_ranker import FunnelRanker
from tfreq.ranking.top_k import select_top_k
from tfreq.retrieval.brute_force import check_k
from tfreq.retrieval.filters import NO_SCORE
from tfreq.retrieval.ivf_index import IVFIndex
from tfreq.serving.context import Request
from tfreq.serving.funnel_columns import Candidates, compute_request_columns, compute_score_columns
from tfreq.serving.impression_items import has_impressions, select_impression_candidates
from tfreq.serving.limits import validate_request
from tfreq.serving.next_item_signatures import recommend_items
from tfreq.serving.serving_module import ServingModule
from tfreq.serving.signature import DEFAULT_SIGNATURE, RECOMMEND_SIGNATURE, Servable, merge_inputs
from tfreq.tasks.click.values import EXPECTED_VALUES
from tfreq.tasks.task import Task
from tfreq.tensors.named_columns import NamedColumns
from tfreq.tensors.rowwise import compute_max_count, gather_in_rows
from tfreq.utils.ids import PADDING

DEFAULT_CANDIDATE_COUNT = 200

# What sorts the candidates: a fitted ranker, the retriever alone, or the click model alone.
type FunnelOrder = FunnelRanker | Literal["retrieval", "click"]


class FunnelService(Servable):
    """Serves a retriever and a ranker as one model.

    The stages exchange raw ids, so their catalogs may differ. A request cannot have features of the
    candidates, so the ranker reads those as missing.

    Args:
        retriever: A next-item model.
        ranker: A click model.
        order: What sorts the candidates.
        k, num_candidates: The defaults for the signatures that do not take them as inputs.
        for_onnx: Whether to use only operations that ONNX has.
        index: The retriever's index for approximate search.

    Attributes:
        retriever_feature_names: The column names of the features of the retriever's reranker.
    """

    def __init__(
        self,
        retriever: TrainedModel,
        ranker: TrainedModel,
        order: FunnelOrder,
        k: int = 10,
        num_candidates: int = DEFAULT_CANDIDATE_COUNT,
        for_onnx: bool = False,
        index: IVFIndex | None = None,
    ) -> None:
        self.k = k
        self.num_candidates = num_candidates
        self.for_onnx = for_onnx
        self._order = order
        self._score_columns = order.create_scorer() if isinstance(order, FunnelRanker) else None
        self._reads_features = isinstance(order, FunnelRanker)
        self._adds_impression_items = (
            isinstance(order, FunnelRanker) and order.adds_impression_items
        )
        state = retriever.reranker_state
        feature_names = state.features.spec.feature_names if state else ()
        self.retriever_feature_names = tuple(RETRIEVER_PREFIX + name for name in feature_names)
        retrieval = ServingModule(retriever, k, for_onnx, index)
        ranking = ServingModule(ranker, k, for_onnx, previous_stage=retrieval.vocabularies)
        self.retrieval_stage = retrieval
        self.ranking_stage = ranking
        self.stage_vocabularies = retrieval.stage_vocabularies + ranking.stage_vocabularies
        self.trained_until = retrieval.trained_until or ranking.trained_until
        self.signature_functions = dict.fromkeys(
            (DEFAULT_SIGNATURE, RECOMMEND_SIGNATURE), self._recommend
        )
        self.request_options = (*REQUEST_OPTIONS, NUM_CANDIDATES)
        self.filter_inputs = retrieval.filter_inputs
        self.required_inputs = merge_inputs(
            retrieval.required_inputs, _drop_candidate_inputs(ranking.required_inputs)
        )
        ranking_groups = map(_drop_candidate_inputs, ranking.optional_groups)
        self.optional_groups = tuple(dict.fromkeys((*retrieval.optional_groups, *ranking_groups)))
        _check_input_names(
            *retrieval.required_inputs,
            *ranking.required_inputs,
            *self.request_options,
            *self.filter_inputs,
            *retrieval.optional_inputs,
            *ranking.optional_inputs,
        )

    @property
    def variables(self) -> list[keras.Variable]:
        """The TensorFlow variables of both the retrieval model and the ranking (click) model."""
        return self.retrieval_stage.variables + self.ranking_stage.variables

    def create_tracing_context(self) -> AbstractContextManager[None]:
        """Returns the retrieval model's context manager for tracing a serving signature.

        Inside it, that model reads its float16 item embeddings, if it has such a copy.
        """
        return self.retrieval_stage.create_tracing_context()

    def _recommend(self, request: Request) -> Request:
        """Retrieves candidates with the next-item model, and returns the top k in the final order.

        The outputs are `items`, the retrieval `scores` and the outputs of the click model, all `[B,
        max(k)]`. Ties keep the retriever's order.
        """
        k = _get_request_option(request, K, default=self.k)
        candidates = self._collect_candidates(request)
        click_outputs = self._rank(request, candidates.items)
        final_scores = self._compute_final_scores(request, candidates, click_outputs)
        top_k = select_top_k(final_scores, candidates.mask, k)
        return {name: top_k.gather(values, 0.0) for name, values in click_outputs.items()} | {
            "items": top_k.gather(candidates.items, ""),
            "scores": top_k.gather(candidates.scores, NO_SCORE),
        }

    def _compute_final_scores(
        self, request: Request, candidates: Candidates, click_outputs: Request
    ) -> tf.Tensor:
        """Returns the scores `[B, C]` by which the response is sorted."""
        if self._order == "retrieval":
            return tf.zeros_like(candidates.scores)
        if self._order == "click":
            return click_outputs.get(EXPECTED_VALUES, click_outputs["probabilities"])
        assert self._score_columns
        score_name = self._order.feature_names[0]
        blocks: dict[str | tuple[str, ...], tf.Tensor] = {}
        blocks.update(self._compute_columns(score_name, request, candidates, click_outputs))
        if candidates.features is not None:
            blocks[self.retriever_feature_names] = candidates.features
        return self._score_columns(NamedColumns(blocks))

    def _compute_columns(
        self, score_name: str, request: Request, candidates: Candidates, click_outputs: Request
    ) -> Request:
        """Returns the ranker's columns `[B, C]` by name, apart from the retriever's features.

        `score_name` names the column of the retriever's scores.
        """
        columns = compute_score_columns(score_name, candidates, click_outputs)
        return columns | compute_request_columns(self.retrieval_stage, request, candidates.items)

    def _collect_candidates(self, request: Request) -> Candidates:
        """Returns the next-item model's top items, and the shown items if the ranker takes them.

        It retrieves `num_candidates` items, or `k` if that is more. In the retriever's order, no
        later candidate can be returned, so it retrieves only `k`.
        """
        k = _get_request_option(request, K, default=self.k)
        candidate_counts = _get_request_option(request, NUM_CANDIDATES, default=self.num_candidates)
        candidate_counts = tf.maximum(candidate_counts, k)
        retrieval_inputs = {
            HISTORY.name: self._validate_size(request, candidate_counts),
            K.name: k if self._order == "retrieval" else candidate_counts,
        }
        retrieval = self.retrieval_stage
        outputs = recommend_items(retrieval, request | retrieval_inputs, self._reads_features)
        scores = outputs["scores"]
        candidates = Candidates(
            outputs["items"], scores, scores > NO_SCORE, outputs.get("features")
        )
        if not (self._adds_impression_items and has_impressions(request)):
            return candidates
        items = select_impression_candidates(retrieval, request, candidates.items)
        return candidates.append_impression_items(items, retrieval.lookup_items(items) > PADDING)

    def _validate_size(self, request: Request, candidate_counts: tf.Tensor) -> tf.Tensor:
        """Returns the request's `history`, once its `candidate_counts` `[B]` are within the limits.

        The graph thus fails on the click model's size limits before the retriever does any work.
        """
        history = request[HISTORY.name]
        shape = tf.stack([tf.shape(history)[0], compute_max_count(candidate_counts)])
        item_lists = {HISTORY.name: history, CANDIDATES.name: tf.zeros(shape, tf.bool)}
        return validate_request(item_lists, (HISTORY, CANDIDATES), self.for_onnx)[HISTORY.name]

    def _rank(self, request: Request, candidates: tf.Tensor) -> Request:
        """Scores the retrieved `candidates`, raw item ids `[B, C]`, with the click model.

        Returns its outputs `[B, C]` by name, such as each label's probabilities. Features with one
        value per candidate are passed as missing, since the request has none. If the click model
        reads impressions, the time of its counts is also passed as missing for a user without any.
        """
        ranking_request = request | {CANDIDATES.name: candidates}
        for spec in self.ranking_stage.required_inputs:
            if spec.aligned_with == CANDIDATES.name:
                # A multi-valued feature has a third axis.
                shape = [*tf.unstack(tf.shape(candidates), 2), 1][: spec.rank]
                ranking_request[spec.name] = tf.fill(shape, spec.missing_value)
        if has_impressions(request):
            ranking_request[COUNT_TIME_KEY] = self._mask_now_without_impressions(request)
        return self.ranking_stage.signature_functions[DEFAULT_SIGNATURE](ranking_request)

    def _mask_now_without_impressions(self, request: Request) -> tf.Tensor:
        """Returns the request times `now` `[B]`, with NaN for each user without impressions.

        The click model would read a time without impressions as "this user has had none", but the
        caller may have sent it only for the retrieval model.
        """
        item_indices = self.ranking_stage.lookup_items(request[IMPRESSIONS.name])
        counts = tf.reduce_sum(tf.cast(item_indices > PADDING, tf.int32), axis=1, keepdims=True)
        # A gather, because tf2onnx turns `tf.where` into products, which would spread the NaN.
        nan_and_now = tf.pad(request[NOW.name][:, None], [[0, 0], [1, 0]], constant_values=np.nan)
        return gather_in_rows(nan_and_now, tf.minimum(counts, 1))[:, 0]


class FunnelFeatureService(FunnelService):
    """A funnel whose signatures return all candidates with the ranker's columns, for fitting it.

    Args:
        score_name: The name of the column of the retriever's scores.
    """

    def __init__(self, retriever: TrainedModel, ranker: TrainedModel, score_name: str) -> None:
        super().__init__(retriever, ranker, order="click")
        self._reads_features = True
        self._adds_impression_items = True
        self._score_name = score_name

    def _recommend(self, request: Request) -> Request:
        """Returns the candidates' `items` and each of their columns, as `[B, C]`.

        The columns `retriever_feature_names`, if any, are the one output `features` `[B, C, F]`.
        """
        candidates = self._collect_candidates(request)
        click_outputs = self._rank(request, candidates.items)
        outputs = self._compute_columns(self._score_name, request, candidates, click_outputs)
        if candidates.features is not None:
            outputs["features"] = candidates.features
        return outputs | {"items": candidates.items}


def check_stages(retriever: type[Task], ranker: type[Task], num_candidates: int) -> None:
    """Validates the tasks of a two-stage recommender, which retrieves candidates and ranks them.

    Raises `TfreqError` unless `retriever` is the next-item task, `ranker` is the click task, and
    `num_candidates` is an integer from 1 to `MAX_K`.
    """
    check_k(num_candidates, NUM_CANDIDATES.name)
    if not retriever.retrieves:
        raise TfreqError(
            "The first stage must be a next-item run, which ranks all items, but this is a click "
            "run. A click run can only be the one that reranks."
        )
    if ranker.retrieves:
        raise TfreqError("The run that reranks must be a click run, but this is a next-item run.")


def _get_request_option(request: Request, option: Input, default: int) -> tf.Tensor:
    """Returns the per-user values `[B]` of a request `option`, such as `k`.

    If `request` lacks that input, every user gets `default`.
    """
    if option.name in request:
        return request[option.name]
    return tf.fill(tf.shape(request[HISTORY.name])[:1], default)


def _drop_candidate_inputs(inputs: tuple[Input, ...]) -> tuple[Input, ...]:
    """Returns `inputs` without `candidates` and without the inputs with one value per candidate."""
    return tuple(spec for spec in inputs if CANDIDATES.name not in (spec.name, spec.aligned_with))


def _check_input_names(*inputs: Input) -> None:
    """Raises `TfreqError` if two of the request `inputs` share a name but differ in definition.

    They differ if their dtypes do, if they are aligned with different item lists, or if only one is
    list-valued or a model feature. The retrieval model and the ranking model read the same request,
    so each name must have one meaning.
    """
    types_by_name: dict[str, object] = {}
    for spec in inputs:
        input_type = (spec.dtype, spec.aligned_with, spec.is_list, spec.feature is None)
        if types_by_name.setdefault(spec.name, input_type) != input_type:
            raise TfreqError(
                f"The two runs have different inputs that are both called {spec.name!r}. Give the "
                "feature the same scope and kind in both, or train one of them with another name."
            )
