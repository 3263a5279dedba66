"""Masking operations that exclude padding from sums, softmaxes and positions.

A mask is True at valid positions and False at padding.
"""

from collections.abc import Callable
from typing import Any

from keras import ops

# A tensor of the active Keras backend.
type Tensor = Any

# The logit of a masked entry. It is finite, so that a fully masked row gives no NaN.
MASKED_LOGIT = -1e30


def resolve_mask(sequence: Tensor, mask: Tensor | None) -> Tensor:
    """Returns `mask` as booleans `[batch, length]`, or if it is None, all True for `sequence`."""
    if mask is None:
        return ops.ones_like(sequence[:, :, 0], dtype="bool")
    return ops.cast(mask, "bool")


def mask_padding(sequence: Tensor, mask: Tensor | None) -> Tensor:
    """Returns `sequence` `[..., L, D]` with zeros where `mask` `[..., L]` is False."""
    if mask is None:
        return sequence
    return ops.where(ops.cast(mask, "bool")[..., None], sequence, ops.zeros((), sequence.dtype))


def apply_in_float32(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Applies `function` in float32, and casts the result back to the dtype of `inputs`.

    In bfloat16, exponentials and similar functions are less precise and, on a CPU, slower.
    """
    return ops.cast(function(ops.cast(inputs, "float32")), inputs.dtype)


def compute_masked_softmax(scores: Tensor, mask: Tensor, axis: int = -1) -> Tensor:
    """Computes the softmax of `scores` over the entries where `mask` is True.

    Masked entries get the weight 0, also in a row that is fully masked.
    """
    logits = ops.where(mask, ops.cast(scores, "float32"), MASKED_LOGIT)
    weights = ops.softmax(logits, axis=axis)
    return ops.cast(weights * ops.cast(mask, "float32"), scores.dtype)


def align_right(sequence: Tensor, mask: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Left-pads each sequence with zeros, keeping its last `length` valid entries in order.

    Args:
        sequence: `[B, L, ...]`, with padding anywhere.
        mask: `[B, L]`.
        length: The output length. It may be larger or smaller than L.

    Returns:
        The aligned sequence `[B, length, ...]` and its mask `[B, length]`.
    """
    # The prepended zeros are the source of all output padding, and make any L long enough.
    prefix_padding = [(0, 0), (length, 0)]
    feature_padding = [(0, 0)] * (len(sequence.shape) - 2)
    padded_sequence = ops.pad(sequence, prefix_padding + feature_padding)
    padded_mask = ops.pad(ops.cast(mask, "float32"), prefix_padding)
    batch_size, padded_length = ops.shape(padded_mask)

    valid_positions = padded_mask * ops.cast(ops.arange(padded_length), "float32")
    newest_positions, _ = ops.top_k(valid_positions, length)
    source_positions = ops.cast(ops.flip(newest_positions, axis=1), "int32")

    flat_sequence = ops.reshape(padded_sequence, (-1, *sequence.shape[2:]))
    flat_indices = source_positions + padded_length * ops.arange(batch_size)[:, None]
    return ops.take(flat_sequence, flat_indices, axis=0), source_positions > 0
