"""Builds listwise training examples: a request's targets, and a sample of its other candidates."""

from collections.abc import Sequence

import numpy as np

from tfreq.ranking.candidate_pipeline import CandidateBatch
from tfreq.ranking.listwise_loss import RankingExamples
from tfreq.ranking.reranker_spec import PRIMARY_FEATURE_NAMES

CANDIDATES_PER_EXAMPLE = 96
# A candidate's sampling weight is the sum of `1 / (rank + RANK_OFFSET)` over the primary features.
RANK_OFFSET = 5
# Removes a candidate from the softmax.
MASKED_LOGIT = -1e4


def count_example_candidates(target_count: int, negative_count: int | None) -> int:
    """Returns the number of candidates of each example that `sample_examples` builds."""
    return target_count + negative_count if negative_count else CANDIDATES_PER_EXAMPLE


def sample_examples(
    candidates: CandidateBatch,
    feature_names: Sequence[str],
    targets: np.ndarray,
    target_weights: np.ndarray,
    rng: np.random.Generator,
    exposures: np.ndarray | None = None,
    negative_count: int | None = None,
) -> RankingExamples:
    """Returns a listwise training example for each request with a target among its eligible items.

    An example has these targets, and negatives drawn by priority sampling, which favors the hard
    ones. The logarithms of their importance weights correct the softmax for that.

    Args:
        candidates: The candidates of B requests, as NumPy arrays.
        feature_names: The columns of their features.
        targets: Item indices `[B, M]`.
        target_weights: `[B, M]`, with 0 for padding.
        exposures: `[B]`, as in `RankingExamples`. A request with one needs no target.
        negative_count: If set, an example has M plus this many candidates. By default it has
            `CANDIDATES_PER_EXAMPLE`.
    """
    items, is_eligible, features = candidates
    labels = is_eligible * _sum_target_weights(items, targets, target_weights)
    sample_size = count_example_candidates(targets.shape[1], negative_count)
    # Priority sampling reads the priority of one more candidate than it keeps.
    missing_count = sample_size + 1 - items.shape[1]
    if missing_count > 0:
        labels = np.pad(labels, [(0, 0), (0, missing_count)])
        is_eligible = np.pad(is_eligible, [(0, 0), (0, missing_count)])
        features = np.pad(features, [(0, 0), (0, missing_count), (0, 0)])

    is_kept = labels.any(axis=1)
    if exposures is not None:
        is_kept |= (exposures > 0) & is_eligible.any(axis=1)
    requests = np.flatnonzero(is_kept)
    labels = labels[requests]
    is_eligible = is_eligible[requests]
    primary_columns = [feature_names.index(name) for name in PRIMARY_FEATURE_NAMES]
    weights = _compute_sampling_weights(features[..., primary_columns][requests], is_eligible)
    columns, importance_weights = _sample_by_priority(
        np.where(labels > 0, np.inf, weights), sample_size, rng
    )
    is_sample_eligible = np.take_along_axis(is_eligible, columns, axis=1)
    logit_offsets = np.where(is_sample_eligible, np.log(importance_weights), MASKED_LOGIT)
    return RankingExamples(
        features=features[requests[:, None], columns],
        labels=np.take_along_axis(labels, columns, axis=1),
        logit_offsets=logit_offsets.astype("float32"),
        exposures=None if exposures is None else exposures[requests],
    )


def concatenate_examples(batches: Sequence[RankingExamples]) -> RankingExamples:
    """Concatenates `batches` of ranking examples, and pads them to one number of candidates."""
    width = max(batch.labels.shape[1] for batch in batches)
    padded = [_pad_candidates(batch, width) for batch in batches]
    exposures = [batch.exposures for batch in batches if batch.exposures is not None]
    return RankingExamples(
        features=np.concatenate([batch.features for batch in padded]),
        labels=np.concatenate([batch.labels for batch in padded]),
        logit_offsets=np.concatenate([batch.logit_offsets for batch in padded]),
        exposures=np.concatenate(exposures) if exposures else None,
    )


def _pad_candidates(examples: RankingExamples, width: int) -> RankingExamples:
    """Returns `examples` with `width` candidates each, of which the new ones are masked."""
    paddings = [(0, 0), (0, width - examples.labels.shape[1])]
    if not paddings[1][1]:
        return examples
    return examples._replace(
        features=np.pad(examples.features, [*paddings, (0, 0)]),
        labels=np.pad(examples.labels, paddings),
        logit_offsets=np.pad(examples.logit_offsets, paddings, constant_values=MASKED_LOGIT),
    )


def _sum_target_weights(items: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns, for `items` `[B, C]`, the sum of the `weights` of the equal `targets` `[B, M]`."""
    matches = (items[..., None] == targets[:, None]).astype("float32")
    return np.matmul(matches, weights[..., None].astype("float32"))[..., 0]


def _compute_sampling_weights(features: np.ndarray, is_eligible: np.ndarray) -> np.ndarray:
    """Computes negative sampling weights `[B, C]` by reciprocal rank fusion.

    A candidate's weight is the sum of `1 / (rank + RANK_OFFSET)` over the n `features` `[B, C, n]`,
    or 0 if it is not eligible.
    """
    values = np.where(is_eligible[..., None], features, -np.inf).transpose(0, 2, 1)
    ranks = np.empty(values.shape, "int32")
    np.put_along_axis(ranks, np.argsort(-values), np.arange(values.shape[-1]), axis=-1)
    return is_eligible * np.sum(1 / (ranks + RANK_OFFSET), axis=1)


def _sample_by_priority(
    weights: np.ndarray, sample_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Samples `sample_size` candidates per request by weight, without replacement.

    It is priority sampling, with `weights` `[B, C]` for the C candidates of B requests.

    Returns:
        The candidates' indices, and the inverse of their inclusion probabilities. An infinite
        weight is always drawn.
    """
    priorities = weights / (1 - rng.random(weights.shape))
    order = np.argsort(-priorities)
    columns = order[:, :sample_size]
    thresholds = np.take_along_axis(priorities, order[:, sample_size, None], axis=1)
    sampled_weights = np.take_along_axis(weights, columns, axis=1)
    return columns, np.maximum(thresholds / np.maximum(sampled_weights, 1e-9), 1)
