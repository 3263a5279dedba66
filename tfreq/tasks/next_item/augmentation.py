"""Augmentation of training samples, which keeps a network from memorizing a small log.

It uses only training samples of the same user. Held-out samples are never augmented.
"""

import numpy as np

from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.samples import Samples
from tfreq.data.inputs import HISTORY, get_aligned_groups
from tfreq.tasks.next_item.baskets import Targets
from tfreq.tensors.batch import Batch
from tfreq.utils.ids import PADDING, UNKNOWN
from tfreq.utils.time_delta_buckets import bucketize_time_deltas

# The weights of the three samples after a basket, relative to the first of them.
LOOKAHEAD_WEIGHTS = 0.7 ** np.arange(3, dtype="float32")


def add_lookahead_targets(
    targets: Targets, baskets: Samples, samples: Samples, weight: float
) -> Targets:
    """Appends the items of each user's next three training samples to `targets`.

    This augmentation also trains on later items, with weights that fall by `LOOKAHEAD_WEIGHTS`. A
    basket is the targets that share one history.

    Args:
        targets: `[B, M]`, the targets of `baskets`.
        baskets: The B baskets of a batch.
        samples: All training samples, sorted by the end of their history.
        weight: The weight of the first appended item, as a fraction of its basket's weight.

    Returns:
        Targets `[B, M + 3]`. Where the user has no such sample, the weight is 0.
    """
    first_indices = np.searchsorted(samples.end, baskets.end, "right")
    indices = first_indices[:, None] + np.arange(len(LOOKAHEAD_WEIGHTS))
    following = samples[np.minimum(indices, len(samples) - 1)]
    mask = (indices < len(samples)) & (following.user == baskets.user[:, None])
    mask &= following.start == baskets.start[:, None]
    if following.weight is not None:
        mask &= following.weight > 0
    items = np.where(mask, following.target, targets.items[:, :1])
    basket_weights = targets.weights.sum(axis=1, keepdims=True)
    weights = mask * LOOKAHEAD_WEIGHTS * basket_weights * np.float32(weight)
    return targets.concatenate(Targets(items, weights))


def split_baskets(
    inputs: Batch, targets: Targets, split_mask: np.ndarray, uniform: np.ndarray, catalog: Catalog
) -> tuple[Batch, Targets]:
    """Augments a batch by moving random targets of each selected basket into its history.

    A basket is a user's targets with one timestamp. The remaining targets are rescaled to the
    basket's total weight. The moved items have a time delta of 0, by which the network
    distinguishes them from earlier events. They displace as many of the oldest events, at most half
    of the history, because a packed history cannot grow.

    Args:
        inputs: The model's inputs for B baskets.
        targets: `[B, M]`, their targets.
        split_mask: `[B]`, which baskets to split.
        uniform: `[B, M + 1]` random numbers. The first column decides how many targets move, and
            the others decide which.
        catalog: Provides the fields of the moved items.

    Returns:
        The new inputs, and the shuffled targets, of which the moved ones have weight 0.
    """
    order = np.argsort(uniform[:, 1:] + (targets.weights == 0), axis=1)  # padding sorts last
    items = np.take_along_axis(targets.items, order, axis=1)
    weights = np.take_along_axis(targets.weights, order, axis=1)
    basket_width = items.shape[1]

    history_mask = inputs[HISTORY.name][..., 0] != PADDING
    moved_counts = (split_mask * uniform[:, 0] * np.count_nonzero(weights, axis=1)).astype(int)
    moved_counts = np.minimum(moved_counts, history_mask.sum(axis=1) // 2)[:, None]
    remaining_weights = weights * (np.arange(basket_width) >= moved_counts)
    remaining_sums = np.maximum(remaining_weights.sum(axis=1, keepdims=True), 1e-30)
    remaining_weights *= weights.sum(axis=1, keepdims=True) / remaining_sums

    new_events: Batch = {
        group.name: UNKNOWN for group in get_aligned_groups(HISTORY.name) if group.name in inputs
    }
    new_events[HISTORY.name] = catalog.gather_fields(items)
    new_events["gaps"] = bucketize_time_deltas(np.zeros(1))
    new_inputs = dict(inputs)
    for name, values in new_events.items():
        new_inputs[name] = _shift_in_events(inputs[name], values, basket_width, moved_counts)
        new_inputs[name][~history_mask] = PADDING
    return new_inputs, Targets(items, remaining_weights)


def _shift_in_events(
    sequences: np.ndarray, new_events: np.ndarray | int, width: int, counts: np.ndarray
) -> np.ndarray:
    """Returns `sequences` shifted left, with the first `counts[b]` new events appended to row b.

    As many of the oldest events are dropped, so the shape stays the same.

    Args:
        sequences: `[B, L, ...]`.
        new_events: Broadcastable to `[B, width, ...]`.
        width: The number of new events for each sequence.
        counts: `[B, 1]`.
    """
    batch_size, length = sequences.shape[:2]
    extended = np.empty((batch_size, length + width, *sequences.shape[2:]), sequences.dtype)
    extended[:, :length] = sequences
    extended[:, length:] = new_events
    return extended[np.arange(batch_size)[:, None], counts + np.arange(length)]
