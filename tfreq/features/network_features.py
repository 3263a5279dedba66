"""Ranking features from the retrieval network's embeddings."""

import tensorflow as tf

from tfreq.features.ranking_feature import (
    COVISITATION_GENERATOR,
    HISTORY_GENERATOR,
    POPULARITY_GENERATOR,
    Candidates,
    RankingFeature,
)
from tfreq.features.request import RECENT_WEIGHTS, RankingRequest, list_recent_names
from tfreq.tensors.named_columns import ColumnBlocks, NamedColumns

RETRIEVAL_LOGIT = "retrieval_logit"
EMBEDDING_SIMILARITIES = list_recent_names("embedding_similarity")
# The logit of an item that the network cannot score.
MISSING_LOGIT = -10.0
# Removes an item from a log-sum-exp.
MASKED_LOGIT = -1e4


class NetworkFeatures(RankingFeature):
    """The network's normalized logit, and the cosines with the embeddings of the recent items."""

    names = (RETRIEVAL_LOGIT, *EMBEDDING_SIMILARITIES)

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Computes each candidate's retrieval logit, and embedding similarity to recent items.

        Returns tensors by feature name: the network's logit minus a per-request log normalizer, and
        the cosines with two recency-weighted means of the user's recent item embeddings. A
        candidate that the network cannot score gets `MISSING_LOGIT` and cosines of 0.
        """
        profiles = _compute_recent_profiles(request, candidates)
        queries = tf.concat([request.user_embeddings[:, None], profiles], axis=1)
        embeddings = candidates.embeddings
        products = NamedColumns({self.names: tf.matmul(embeddings, queries, transpose_b=True)})
        is_retrievable = candidates.is_retrievable
        logits = products.select(RETRIEVAL_LOGIT)
        logits -= _compute_log_normalizer(logits, candidates)
        cosines = products.select(*EMBEDDING_SIMILARITIES) * _compute_inverse_norms(embeddings)
        return {
            (RETRIEVAL_LOGIT,): tf.where(is_retrievable, logits, MISSING_LOGIT),
            EMBEDDING_SIMILARITIES: cosines * tf.cast(is_retrievable, tf.float32),
        }


def _compute_recent_profiles(request: RankingRequest, candidates: Candidates) -> tf.Tensor:
    """Computes recency-weighted means of the embeddings of each user's recent items.

    The result is `[B, half-lives, D]`. The embeddings and the means are scaled to length 1, and
    items that the network cannot score are skipped.
    """
    items = request.recent_items
    is_retrievable = request.statistics.look_up_item_columns(items).select("is_retrievable")
    retrievable_items = items * tf.cast(is_retrievable[..., 0], tf.int32)
    embeddings = candidates.embed_items(retrievable_items) * is_retrievable
    return _normalize_vectors(
        tf.einsum("brd,rh->bhd", _normalize_vectors(embeddings), RECENT_WEIGHTS)
    )


def _compute_log_normalizer(logits: tf.Tensor, candidates: Candidates) -> tf.Tensor:
    """Computes a per-request baseline `[B, 1, 1]` to subtract from the retrieval `logits`.

    It is the log-sum-exp of 0 and the logits of the popular and the co-visited candidates that the
    network can score and that are not in the history. Those candidates depend on neither k nor a
    filter, so the baseline does not either.
    """
    sources = candidates.sources
    is_reference = sources.is_proposed_by(POPULARITY_GENERATOR)
    is_reference |= sources.is_proposed_by(COVISITATION_GENERATOR)
    is_reference &= ~sources.is_proposed_by(HISTORY_GENERATOR)
    logits = tf.where(is_reference[..., None] & candidates.is_retrievable, logits, MASKED_LOGIT)
    logits = tf.pad(logits, [[0, 0], [1, 0], [0, 0]])
    maxima = tf.reduce_max(logits, axis=1, keepdims=True)
    return maxima + tf.math.log(tf.reduce_sum(tf.exp(logits - maxima), axis=1, keepdims=True))


def _compute_inverse_norms(vectors: tf.Tensor) -> tf.Tensor:
    """Computes the reciprocal length `[..., 1]` of each vector. It is finite for a zero vector."""
    return tf.math.rsqrt(tf.reduce_sum(tf.square(vectors), axis=-1, keepdims=True) + 1e-12)


def _normalize_vectors(vectors: tf.Tensor) -> tf.Tensor:
    """Scales each vector to length 1. A zero vector stays zero."""
    return vectors * _compute_inverse_norms(vectors)
