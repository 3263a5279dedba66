"""Metrics of a request that has several targets: recall, average precision and value."""

from collections.abc import Sequence

import numpy as np

RECALL = "recall"
MAP = "MAP"
VALUE = "value"


def compute_list_gains(
    request_indices: np.ndarray, ranks: np.ndarray, values: np.ndarray, ks: Sequence[int]
) -> dict[str, np.ndarray]:
    """Computes each request's recall, average precision and value at each cutoff in `ks`.

    The average precision at k is divided by the smaller of k and the request's number of targets.

    Args:
        request_indices: `[targets]`, the request of each distinct target item. Every request from
            0 to the largest has at least one.
        ranks: `[targets]`, the item's rank in its request, from 1. It is infinite for a miss.
        values: `[targets]`, what the item is worth in its request.

    Returns:
        Arrays `[requests]` by metric name: `recall@k`, `MAP@k` and `value@k`.
    """
    target_counts = np.bincount(request_indices)
    order = np.lexsort((ranks, request_indices))
    sorted_requests = request_indices[order]
    hit_counts = np.empty(len(ranks))
    hit_counts[order] = (
        np.arange(len(ranks)) - np.searchsorted(sorted_requests, sorted_requests) + 1
    )

    def sum_by_request(weights: np.ndarray | float, k: int) -> np.ndarray:
        """Sums `weights` over each request's targets with a rank up to `k`."""
        return np.bincount(request_indices, np.where(ranks <= k, weights, 0.0))

    gains = {f"{RECALL}@{k}": sum_by_request(1.0, k) / target_counts for k in ks}
    for k in ks:
        gains[f"{MAP}@{k}"] = sum_by_request(hit_counts / ranks, k) / np.minimum(target_counts, k)
    return gains | {f"{VALUE}@{k}": sum_by_request(values, k) for k in ks}


def rank_within_requests(request_indices: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the rank `[n]` of each of the `scores` in its request, from 1 for the highest.

    `request_indices` `[n]` is sorted. Ties get a fixed random order, because the order of the rows
    may depend on their labels. A score that is not finite gets an infinite rank.
    """
    tie_breakers = np.random.default_rng(0).random(len(scores))
    order = np.lexsort((tie_breakers, -scores, request_indices))
    ranks = np.empty(len(scores))
    ranks[order] = np.arange(len(scores)) - np.searchsorted(request_indices, request_indices) + 1
    return np.where(np.isfinite(scores), ranks, np.inf)
