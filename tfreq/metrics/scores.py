"""Exact ranking and classification metrics. Neither a tie nor a NaN counts for the model."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

# Values by metric name. None stands for an undefined metric, such as the AUC of one class.
type Metrics = dict[str, float | None]


def build_metrics_table(metrics: Metrics) -> pa.Table:
    """Returns `metrics` as an Arrow table with one row and a float64 column for each metric."""
    return pa.table({name: pa.array([value], "float64") for name, value in metrics.items()})


def compute_rank_gains(ranks: np.ndarray, ks: Sequence[int]) -> dict[str, np.ndarray]:
    """Computes each target's contribution to HR, NDCG and MRR at each cutoff.

    Args:
        ranks: `[n]`, each target's rank among all items, from 1. It is infinite for a miss.
        ks: The cutoffs.

    Returns:
        Arrays `[n]` by metric name, such as `NDCG@10`.
    """
    gains_by_metric = {"HR": np.ones(len(ranks)), "NDCG": 1 / np.log2(ranks + 1), "MRR": 1 / ranks}
    return {
        f"{name}@{k}": gains * (ranks <= k) for name, gains in gains_by_metric.items() for k in ks
    }


def compute_ranking_metrics(ranks: np.ndarray, ks: Sequence[int]) -> Metrics:
    """Computes the mean HR, NDCG and MRR of the targets' `ranks` `[n]` at each cutoff in `ks`."""
    return {name: float(np.mean(gains)) for name, gains in compute_rank_gains(ranks, ks).items()}


def find_target_ranks(items: np.ndarray, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Finds the rank of each target in its top list, from 1. A tie counts against the target.

    Args:
        items: `[n, k + 1]`, the top items. The extra column reveals a tie at rank k.
        scores: `[n, k + 1]`, their scores.
        targets: `[n]`.

    Returns:
        `[n]`. The rank is infinite if the target is not listed or its score is not finite.
    """
    is_target = items == targets[:, None]
    target_scores = np.where(is_target, scores, 0).sum(axis=1, keepdims=True)
    ranks = np.sum(~(scores < target_scores), axis=1)
    is_ranked = is_target.any(axis=1) & np.isfinite(target_scores[:, 0])
    return np.where(is_ranked, ranks, np.inf)


def compute_auc(
    labels: np.ndarray, scores: np.ndarray, groups: np.ndarray | None = None
) -> float | None:
    """Computes the AUC of `scores` `[n]` for the binary `labels` `[n]`.

    With `groups` `[n]` it computes the GAUC: the mean over the groups that have both classes,
    weighted by their sizes. The result is None if it is undefined or a score is not finite.
    """
    if not np.isfinite(scores).all():
        return None
    if groups is None:
        groups = np.zeros(len(labels), dtype=int)
    _, aucs, group_sizes = compute_group_aucs(labels, scores, groups)
    return float(np.average(aucs, weights=group_sizes)) if len(aucs) else None


def compute_group_aucs(
    labels: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the indices of the groups that have both classes, their AUCs and their sizes."""
    group_sizes = np.bincount(groups)
    positive_counts = np.bincount(groups, labels)
    positive_rank_sums = np.bincount(groups, compute_midranks(scores, groups) * labels)
    ordered_pair_counts = positive_rank_sums - positive_counts * (positive_counts - 1) / 2
    pair_counts = positive_counts * (group_sizes - positive_counts)
    mixed_groups = np.flatnonzero(pair_counts)
    aucs = ordered_pair_counts[mixed_groups] / pair_counts[mixed_groups]
    return mixed_groups, aucs, group_sizes[mixed_groups]


def compute_midranks(scores: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Returns each score's ascending rank `[n]` from 0, where tied scores share their mean rank.

    With `groups` `[n]`, the scores are ranked within each group.
    """
    if groups is None:
        groups = np.zeros(len(scores), dtype=int)
    order = np.lexsort((scores, groups))
    sorted_scores = scores[order]
    sorted_groups = groups[order]
    starts_group = np.append(True, sorted_groups[1:] != sorted_groups[:-1])
    starts_tie = starts_group | np.append(True, sorted_scores[1:] != sorted_scores[:-1])
    tie_indices = np.cumsum(starts_tie) - 1
    group_starts = np.flatnonzero(starts_group)[np.cumsum(starts_group) - 1]
    ranks_in_group = np.arange(len(scores)) - group_starts
    tie_midranks = np.bincount(tie_indices, ranks_in_group) / np.bincount(tie_indices)
    midranks = np.empty(len(scores))
    midranks[order] = tie_midranks[tie_indices]
    return midranks


def compute_click_metrics(labels: np.ndarray, logits: np.ndarray, users: np.ndarray) -> Metrics:
    """Computes the AUC, GAUC, log loss, calibration and ECE of impressions, given arrays `[n]`.

    The calibration is the predicted click count divided by the observed one. ECE is the expected
    calibration error. The calibration is None without a click, and an undefined AUC or GAUC is
    None.
    """
    logits = logits.astype("float64")
    probabilities = np.exp(-np.logaddexp(0, -logits))
    return {
        "AUC": compute_auc(labels, logits),
        "GAUC": compute_auc(labels, logits, users),
        "logloss": float(np.mean(np.logaddexp(0, logits) - labels * logits)),
        "calibration": float(probabilities.sum() / labels.sum()) if labels.any() else None,
        "ECE": compute_calibration_error(labels, probabilities),
    }


def compute_calibration_error(
    labels: np.ndarray, probabilities: np.ndarray, bin_count: int = 10
) -> float:
    """Computes the expected calibration error (ECE) over `bin_count` quantile bins.

    It is the absolute gap between a bin's mean of `probabilities` and of `labels`, averaged with
    the bin sizes as weights. Equal probabilities share a bin.
    """
    bin_indices = (compute_midranks(probabilities) * bin_count // len(labels)).astype(int)
    bin_errors = np.bincount(bin_indices, probabilities - labels)
    return float(np.abs(bin_errors).sum() / len(labels))
