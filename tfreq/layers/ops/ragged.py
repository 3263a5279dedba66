"""Padding of variable-length sequences, given as lists or as a ragged tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from tfreq.layers.ops.masking import Tensor


def is_ragged(sequences: Any) -> bool:
    """Returns whether `sequences` is a list, a tuple or a ragged tensor. Ignores the lengths."""
    return isinstance(sequences, list | tuple) or hasattr(sequences, "row_lengths")


def pad_sequences(sequences: Any, dtype: str) -> tuple[Tensor, Tensor]:
    """Pads sequences with trailing zeros to a common length L, which is at least 1.

    Args:
        sequences: A ragged tensor, or a list of B tensors, arrays or lists.
        dtype: The output dtype for arrays and lists. Tensors keep their dtype.

    Returns:
        The padded sequences `[B, L, ...]` and their mask `[B, L]`.
    """
    if hasattr(sequences, "row_lengths"):
        values, lengths = _pad_ragged_tensor(sequences)
    elif any(map(ops.is_tensor, sequences)):
        # A conversion to NumPy would stop their gradients.
        values, lengths = _pad_tensors(sequences)
    else:
        values, lengths = _pad_arrays(sequences, dtype)
    mask = ops.arange(ops.shape(values)[1]) < lengths[:, None]
    return ops.convert_to_tensor(values), mask


def _pad_ragged_tensor(sequences: Any) -> tuple[Tensor, Tensor]:
    """Pads a ragged tensor with trailing zeros, and returns `(dense tensor, sequence lengths)`.

    The dense tensor is `[batch, length, ...]`, with a length of at least 1.
    """
    values = sequences.to_tensor()
    padded_length = ops.maximum(ops.shape(values)[1], 1)
    lengths = ops.cast(sequences.row_lengths(), "int32")
    return _pad_axis(values, padded_length, axis=1), lengths


def _pad_tensors(sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Pads tensors with trailing zeros, and returns `(stacked tensor, original lengths)`.

    The stacked tensor is `[batch, length, ...]`, with a length of at least 1.
    """
    lengths = ops.stack([ops.convert_to_tensor(ops.shape(row)[0], "int32") for row in sequences])
    padded_length = ops.maximum(ops.max(lengths), 1)
    return ops.stack([_pad_axis(row, padded_length, axis=0) for row in sequences]), lengths


def _pad_arrays(sequences: Sequence[Any], dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Pads arrays or lists with trailing zeros, and returns `(stacked array, original lengths)`.

    The stacked array is `[batch, length, ...]` of `dtype`, with a length of at least 1.
    """
    rows = [np.asarray(row) for row in sequences]
    lengths = np.array([len(row) for row in rows], "int32")
    # An empty row has no feature axes, so it takes those of the other rows.
    feature_shape = max((row.shape[1:] for row in rows), default=())
    values = np.zeros((len(rows), lengths.max(initial=1), *feature_shape), dtype)
    for row_index, row in enumerate(rows):
        values[row_index, : len(row)] = row.reshape(len(row), *feature_shape)
    return values, lengths


def _pad_axis(values: Tensor, length: Tensor, axis: int) -> Tensor:
    """Appends zeros to `values` along `axis`, until that axis has `length` entries."""
    pad_widths = [(0, 0)] * len(values.shape)
    pad_widths[axis] = (0, length - ops.shape(values)[axis])
    return ops.pad(values, pad_widths)
