"""Computes the columns of a funnel's ranker from a request and the outputs of its two models."""

from typing import NamedTuple

import tensorflow as tf

from tfreq.data.inputs import HISTORY, IMPRESSIONS, TIMES
from tfreq.features import funnel_features
from tfreq.features.funnel_features import CLICK_LOGIT, CLICK_PREFIX
from tfreq.retrieval.filters import NO_SCORE
from tfreq.serving.context import Request
from tfreq.serving.impression_items import COUNT_NAMES, compute_impression_columns, has_impressions
from tfreq.serving.serving_module import ServingModule
from tfreq.tensors.rowwise import gather_with_padding
from tfreq.utils.ids import PADDING


class Candidates(NamedTuple):
    """The C candidates of B requests: the retriever's in its order, and then any shown items.

    Attributes:
        items: `[B, C]`, the raw ids.
        scores: `[B, C]`, the retriever's scores. Padding has `NO_SCORE`, and a shown item has the
            lowest score of its request.
        is_retrieved: `[B, C]`, False for padding and for shown items.
        features: `[B, C, F]`, the features of the retriever's reranker, if they are read. They are
            0 where `is_retrieved` is False.
    """

    items: tf.Tensor
    scores: tf.Tensor
    is_retrieved: tf.Tensor
    features: tf.Tensor | None

    @property
    def mask(self) -> tf.Tensor:
        """`[B, C]`, False for padding."""
        return self.scores > NO_SCORE

    def append_impression_items(self, items: tf.Tensor, mask: tf.Tensor) -> "Candidates":
        """Returns these candidates followed by `items` `[B, n]`, where `mask` is True."""
        counts = tf.reduce_sum(tf.cast(self.is_retrieved, tf.int32), axis=1, keepdims=True)
        lowest_scores = gather_with_padding(self.scores, counts)
        impression_scores = tf.where(mask, lowest_scores + tf.zeros(tf.shape(mask)), NO_SCORE)
        features = self.features
        if features is not None:
            features = tf.pad(features, [[0, 0], [0, tf.shape(items)[1]], [0, 0]])
        return Candidates(
            items=tf.concat([self.items, items], axis=1),
            scores=tf.concat([self.scores, impression_scores], axis=1),
            is_retrieved=tf.concat([self.is_retrieved, tf.zeros_like(mask)], axis=1),
            features=features,
        )


def compute_score_columns(
    score_name: str, candidates: Candidates, click_outputs: Request
) -> Request:
    """Returns the columns `[B, C]` that come from the scores of both models, by name.

    Args:
        score_name: `RETRIEVAL_SCORE`, or `LOG_RETRIEVAL_VALUE` if the scores are expected values.
        click_outputs: The click model's probabilities for each label, and its expected values.
    """
    is_retrieved = candidates.is_retrieved
    scores = tf.where(candidates.mask, candidates.scores, 0.0)
    if score_name == funnel_features.LOG_RETRIEVAL_VALUE:
        scores = funnel_features.compute_signed_log(scores)
    columns = {score_name: scores, funnel_features.IS_RETRIEVED: tf.cast(is_retrieved, tf.float32)}
    for name, values in click_outputs.items():
        if name.startswith("probabilities"):
            logits = funnel_features.compute_logits(values)
            columns[f"{CLICK_PREFIX}{name}.logit"] = tf.where(candidates.mask, logits, 0.0)
        else:
            columns[f"{CLICK_PREFIX}{name}.log"] = funnel_features.compute_signed_log(values)
    for name in score_name, CLICK_LOGIT:
        columns |= funnel_features.compute_relative_columns(name, columns[name], is_retrieved)
    return columns


def compute_request_columns(
    retrieval: ServingModule, request: Request, items: tf.Tensor
) -> Request:
    """Returns the columns `[B, C]` that come from the optional inputs of `request`, by name.

    An omitted input and one that has only missing values give the same columns, because ONNX cannot
    tell them apart. `retrieval` is the next-item model, and `items` has the candidates' raw ids.
    """
    zeros = tf.zeros(tf.shape(items))
    names = (*funnel_features.INPUT_FLAG_NAMES, funnel_features.IS_IN_IMPRESSIONS, *COUNT_NAMES)
    columns = dict.fromkeys(names, zeros)
    if retrieval.optional_groups:
        # An empty history lacks no time, so a new user's request can be complete.
        lacks_time = retrieval.lookup_items(request[HISTORY.name]) > PADDING
        if TIMES.name in request:
            lacks_time &= tf.math.is_nan(request[TIMES.name])
        columns[funnel_features.HAS_TIMES] = zeros + 1 - _mark_nonempty_rows(lacks_time)
    if has_impressions(request):
        is_impression = retrieval.lookup_items(request[IMPRESSIONS.name]) > PADDING
        columns[funnel_features.HAS_IMPRESSIONS] = zeros + _mark_nonempty_rows(is_impression)
        columns |= compute_impression_columns(retrieval, request, items)
    return columns


def _mark_nonempty_rows(mask: tf.Tensor) -> tf.Tensor:
    """Returns float32 `[B, 1]`: 1 for each row of `mask` `[B, L]` with a true entry, else 0."""
    return tf.minimum(tf.reduce_sum(tf.cast(mask, tf.float32), axis=1, keepdims=True), 1)
