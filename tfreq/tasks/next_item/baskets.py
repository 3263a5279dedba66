"""Baskets: samples with the same history and context, which one forward pass predicts together."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tfreq.data.examples.samples import Samples

# A basket with more targets is split into several training examples.
MAX_BASKET_SIZE = 32


class Targets(NamedTuple):
    """The item indices of B baskets and their weights, `[B, M]` each."""

    items: np.ndarray
    weights: np.ndarray

    def exclude_items(self, items: np.ndarray, mask: np.ndarray) -> "Targets":
        """Returns the targets with weight 0 for the `items` `[B, n]` of their basket in `mask`."""
        is_excluded = ((self.items[:, :, None] == items[:, None]) & mask[:, None]).any(axis=2)
        return Targets(self.items, self.weights * ~is_excluded)

    def concatenate(self, other: "Targets") -> "Targets":
        """Returns each basket's targets followed by those that `other` has for it."""
        items = np.hstack([self.items, other.items])
        return Targets(items, np.hstack([self.weights, other.weights]))


def find_basket_boundaries(samples: Samples, max_size: int | None = None) -> np.ndarray:
    """Returns the index of each basket's first sample, followed by `len(samples)`.

    A basket is a run of samples with the same user, history, request time and features.

    Args:
        samples: Sorted, so that the samples of a basket are adjacent.
        max_size: If given, larger baskets are split.
    """
    is_start = np.ones(len(samples), dtype=bool)
    history_keys = [samples.user, samples.start, samples.end]
    if samples.request_time is not None:
        history_keys.append(samples.request_time)
    is_start[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in history_keys])
    for ids in samples.features.values():
        is_start[1:] |= (ids[1:] != ids[:-1]).any(axis=1)
    if max_size and not is_start.all():
        indices = np.arange(len(is_start), dtype="int32")
        offsets = indices - np.maximum.accumulate(indices * is_start)
        is_start = offsets % max_size == 0
    return np.flatnonzero(np.append(is_start, True))


def group_by_basket(samples: Samples, width: int | None = None) -> Samples:
    """Groups `samples` into baskets of at most `width` targets, by default `MAX_BASKET_SIZE`.

    A basket is a run of samples with the same user, history and features. A longer run is split.

    Returns:
        The first sample of each basket, with its `basket_range` set. If every basket has one
        target and `width` asks for no more, the result is `samples` itself.
    """
    boundaries = find_basket_boundaries(samples, width or MAX_BASKET_SIZE).astype("int32")
    basket_count = len(boundaries) - 1
    if basket_count == len(samples) and width in (None, 1):
        return samples
    members = np.stack([boundaries[:-1], boundaries[1:]], axis=1)
    return dataclasses.replace(samples[boundaries[:-1]], basket_range=members)


def gather_basket_targets(baskets: Samples, samples: Samples, width: int) -> Targets:
    """Returns the target item indices and the weights of each of the `baskets`, `[B, width]` each.

    Each basket holds an index range of `samples`. Padding repeats its first target, with weight 0.
    Ungrouped `baskets`, which have no `basket_range`, give `[B, 1]`.
    """
    if baskets.basket_range is None:
        samples = baskets
        indices = np.arange(len(baskets))[:, None]
        mask = np.ones(indices.shape, dtype=bool)
    else:
        indices = baskets.basket_range[:, :1] + np.arange(width)
        mask = indices < baskets.basket_range[:, 1:]
        indices = np.where(mask, indices, indices[:, :1])
    weights = mask if samples.weight is None else mask * samples.weight[indices]
    return Targets(samples.target[indices], weights.astype("float32"))


def get_max_basket_size(baskets: Samples) -> int:
    """Returns the largest number of targets that share one history (a basket) in `baskets`."""
    return 1 if baskets.basket_range is None else int(np.diff(baskets.basket_range).max())
