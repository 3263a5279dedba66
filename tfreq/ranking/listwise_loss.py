"""Listwise training examples for a ranker, and their losses."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

# Keeps a predicted total finite in float32.
MAX_LOG_TOTAL = 60.0


class RankingExamples(NamedTuple):
    """For each of n requests, a sample of C of its candidates.

    Attributes:
        features: `[n, C, F]`, the ranking features of each candidate.
        labels: `[n, C]`, the weight of each candidate that is a target, and 0 for the others.
        logit_offsets: `[n, C]`, the logarithm of each candidate's importance weight, which is the
            number of candidates that it represents. It is very negative for padding.
        exposures: `[n]`, if the ranker predicts counts: the weight of each request, times the
            fraction of its horizon that the log covers. It is 0 for a request that was chosen
            because it has a target, and so teaches only the order of its candidates.
    """

    features: np.ndarray
    labels: np.ndarray
    logit_offsets: np.ndarray
    exposures: np.ndarray | None = None


def compute_listwise_loss(
    scores: tf.Tensor, labels: tf.Tensor, logit_offsets: tf.Tensor
) -> tf.Tensor:
    """Computes the softmax cross-entropy of each request's candidates, weighted by `labels`.

    Args:
        scores: `[B, C]`, the ranker's output.
        labels: `[B, C]`, the weight of each candidate that is a target, and 0 for the others.
        logit_offsets: `[B, C]`, log importance weights, which are added to `scores` to correct
            for negative sampling. They are very negative for padding.

    Returns:
        `[B]`, the loss of each request, summed over its targets.
    """
    log_probabilities = tf.nn.log_softmax(scores + logit_offsets)
    return -tf.reduce_sum(labels * log_probabilities, axis=1)


def compute_count_loss(
    scores: tf.Tensor, labels: tf.Tensor, logit_offsets: tf.Tensor, exposures: tf.Tensor
) -> tf.Tensor:
    """Computes the Poisson loss `[B]` of each request's total label, or 0 if it has no exposure.

    The prediction is the sum of `exp(score)` over the candidates, times the exposure. Added to
    `compute_listwise_loss`, which takes the same arguments, it gives the Poisson loss of each
    candidate, so that `exp(score)` becomes an expected count.
    """
    log_totals = tf.reduce_logsumexp(scores + logit_offsets, axis=1)
    expected_totals = exposures * tf.exp(tf.minimum(log_totals, MAX_LOG_TOTAL))
    losses = expected_totals - tf.reduce_sum(labels, axis=1) * log_totals
    return tf.where(exposures > 0, losses, 0.0)
