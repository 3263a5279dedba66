"""Fits a funnel's ranker on validation requests, and keeps it only where it beats the retriever."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfreq.features.funnel_features import (
    HAS_IMPRESSIONS,
    INPUT_FLAG_NAMES,
    IS_RETRIEVED,
    RELATIVE_PREFIX,
)
from tfreq.metrics.estimates import MIN_USER_COUNT, Estimate, estimate_mean
from tfreq.metrics.scores import compute_rank_gains
from tfreq.ranking.example_sampling import MASKED_LOGIT
from tfreq.ranking.funnel_ranker import FunnelRanker
from tfreq.ranking.listwise_loss import RankingExamples, compute_listwise_loss
from tfreq.ranking.ranking_mlp import RankerWeights, create_initial_weights
from tfreq.training.ranker_training import fit_ranker

# The users are divided into this many folds, and each is scored by a ranker fitted on the others.
FOLD_COUNT = 2
SEED = 0


@dataclasses.dataclass(frozen=True)
class CandidateLists:
    """The C candidates of each of n requests, the retriever's in its order, then shown items.

    Attributes:
        feature_names: The names of the F columns. The first is the retriever's score.
        features: `[n, C, F]`.
        is_candidate: `[n, C]`, False for padding.
        target_columns: `[n]`, the index of each request's target. If `is_candidate` is False there,
            no order finds the target.
        weights: `[n]`, the value of each target, or 1.
        users: `[n]`, the user indices.
    """

    feature_names: tuple[str, ...]
    features: np.ndarray
    is_candidate: np.ndarray
    target_columns: np.ndarray
    weights: np.ndarray
    users: np.ndarray

    def select_features(self, names: Sequence[str]) -> np.ndarray:
        """Returns a copy of the columns `names`, as `[n, C, len(names)]`."""
        columns = [self.feature_names.index(name) for name in names]
        return self.features.take(columns, axis=2)

    def drop_impression_items(self) -> "CandidateLists":
        """Returns the same requests with only the candidates that the retriever has retrieved."""
        return dataclasses.replace(
            self, is_candidate=self.select_features([IS_RETRIEVED])[..., 0] > 0
        )

    def compute_gains(self, scores: np.ndarray, cutoff: int) -> np.ndarray:
        """Returns the NDCG `[n]` at `cutoff` of the order of `scores` `[n, C]`, by weight."""
        order = np.argsort(np.where(self.is_candidate, -scores, np.inf), axis=1, kind="stable")
        ranks = 1 + np.argmax(order == self.target_columns[:, None], axis=1)
        is_found = self.is_candidate[np.arange(len(ranks)), self.target_columns]
        gains = compute_rank_gains(ranks, [cutoff])[f"NDCG@{cutoff}"]
        return gains * is_found * self.weights / self.weights.mean()

    def build_examples(self, names: Sequence[str]) -> RankingExamples:
        """Returns a listwise training example for each request, with the columns `names`."""
        is_target = np.arange(self.is_candidate.shape[1]) == self.target_columns[:, None]
        is_target &= self.is_candidate
        labels = (is_target * self.weights[:, None] / self.weights.mean()).astype("float32")
        logit_offsets = np.where(self.is_candidate, 0, MASKED_LOGIT).astype("float32")
        return RankingExamples(self.select_features(names), labels, logit_offsets)

    def estimate_mean(self, values: np.ndarray, mask: np.ndarray | None = None) -> Estimate:
        """Returns the mean of `values` `[n]` within `mask`, with an interval over users."""
        selection = slice(None) if mask is None else mask
        return estimate_mean(values[selection], self.users[selection], self.users.max() + 1)


class ValidatedRanker(NamedTuple):
    """The result of `fit_funnel_ranker`.

    Attributes:
        ranker: None if it beats the retriever's order on no kind of request.
        gains: For the kinds `complete` and `incomplete`, if there are such requests: the ranker's
            held-out NDCG minus the retriever's, weighted by the targets' values.
    """

    ranker: FunnelRanker | None
    gains: dict[str, Estimate]


class _Variant(NamedTuple):
    """One choice of candidates and columns, with its results from cross-validation.

    Attributes:
        lists: The requests with those candidates.
        names: The columns.
        losses, gains: `[n]`, each request's listwise loss and its weighted NDCG, from a ranker
            that was fitted without its user.
    """

    lists: CandidateLists
    names: tuple[str, ...]
    losses: np.ndarray
    gains: np.ndarray


def fit_funnel_ranker(lists: CandidateLists, cutoff: int) -> ValidatedRanker:
    """Fits a ranker on `lists`, after cross-validation over users has decided what it serves.

    It starts from the retriever's order. With impressions, it ranks shown items if they raise the
    held-out NDCG at `cutoff`, and reads the columns that depend on the other candidates if they
    lower the held-out loss. It serves a kind of request only if its held-out NDCG is above the
    retriever's. Each of these differences must be significant.
    """
    if len(np.unique(lists.users)) < MIN_USER_COUNT:
        return ValidatedRanker(None, {})
    flag_names = tuple(name for name in INPUT_FLAG_NAMES if lists.select_features([name]).any())
    retrieved_lists = lists.drop_impression_items()
    best = _evaluate_variant(retrieved_lists, cutoff, with_relative=False)
    if (lists.is_candidate != retrieved_lists.is_candidate).any():
        variant = _evaluate_variant(lists, cutoff, with_relative=False)
        if lists.estimate_mean(variant.gains - best.gains).is_positive:
            best = variant
    if HAS_IMPRESSIONS in flag_names:
        variant = _evaluate_variant(best.lists, cutoff, with_relative=True)
        if lists.estimate_mean(best.losses - variant.losses).is_positive:
            best = variant

    equal_scores = np.zeros(lists.is_candidate.shape)
    differences = best.gains - retrieved_lists.compute_gains(equal_scores, cutoff)
    is_complete = lists.select_features(flag_names)[:, 0].all(axis=1)
    masks = {"complete": is_complete, "incomplete": ~is_complete}
    gains = {
        kind: lists.estimate_mean(differences, mask) for kind, mask in masks.items() if mask.any()
    }
    won_kinds = {kind for kind, gain in gains.items() if gain.is_positive}
    if not won_kinds:
        return ValidatedRanker(None, gains)
    ranker = FunnelRanker(
        feature_names=best.names,
        weights=_fit_weights(best.lists.build_examples(best.names)),
        input_flag_names=flag_names,
        ranks_complete="complete" in won_kinds,
        ranks_incomplete="incomplete" in won_kinds,
    )
    return ValidatedRanker(ranker, gains)


def _list_varying_features(lists: CandidateLists) -> tuple[str, ...]:
    """Returns the name of the first column, and those of the others that are not constant.

    The ranker cannot learn what another value of a constant column would mean in a request.
    """
    mask = lists.is_candidate[..., None]
    minima = lists.features.min(axis=(0, 1), where=mask, initial=np.inf)
    maxima = lists.features.max(axis=(0, 1), where=mask, initial=-np.inf)
    is_kept = minima < maxima
    is_kept[0] = True
    return tuple(np.array(lists.feature_names)[is_kept].tolist())


def _evaluate_variant(lists: CandidateLists, cutoff: int, with_relative: bool) -> _Variant:
    """Scores each request with a ranker that is fitted on other users.

    It reads the columns that depend on the other candidates only `with_relative`.
    """
    names = _list_varying_features(lists)
    if not with_relative:
        names = tuple(name for name in names if not name.startswith(RELATIVE_PREFIX))
    examples = lists.build_examples(names)
    user_codes = np.unique(lists.users, return_inverse=True)[1]
    user_folds = np.random.default_rng(SEED).permutation(user_codes.max() + 1) % FOLD_COUNT
    folds = user_folds[user_codes]
    scores = np.empty(examples.labels.shape, "float32")
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        weights = _fit_weights(
            RankingExamples(
                features=examples.features[~is_held_out],
                labels=examples.labels[~is_held_out],
                logit_offsets=examples.logit_offsets[~is_held_out],
            )
        )
        scores[is_held_out] = weights.create_scorer()(tf.constant(examples.features[is_held_out]))
    losses = compute_listwise_loss(scores, examples.labels, examples.logit_offsets).numpy()
    return _Variant(lists, names, losses, lists.compute_gains(scores, cutoff))


def _fit_weights(examples: RankingExamples) -> RankerWeights:
    """Fits the shared ranker on `examples`, from weights that rank by the first column alone."""
    initial_weights = create_initial_weights(examples.features, SEED, coefficients=(1,))
    return fit_ranker(examples, initial_weights, SEED)
