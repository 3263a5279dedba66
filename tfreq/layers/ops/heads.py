"""Conversions between a channel axis and attention heads."""

from keras import ops

from tfreq.layers.ops.masking import Tensor


def check_num_heads(width: int, num_heads: int) -> None:
    """Raises a `ValueError` unless `num_heads` divides `width`."""
    if width % num_heads:
        raise ValueError(f"`num_heads` must divide the width. Received: {num_heads=}, {width=}")


def split_heads(sequence: Tensor, num_heads: int) -> Tensor:
    """Splits the channels of `sequence` `[batch, length, width]` among the attention heads.

    The result is `[batch, num_heads, length, width / num_heads]`.
    """
    batch_size, length, width = ops.shape(sequence)
    heads = ops.reshape(sequence, (batch_size, length, num_heads, width // num_heads))
    return ops.transpose(heads, (0, 2, 1, 3))


def merge_heads(heads: Tensor) -> Tensor:
    """Concatenates heads `[B, num_heads, L, D / num_heads]` into `[B, L, D]`."""
    batch_size, num_heads, length, head_width = ops.shape(heads)
    heads_by_position = ops.transpose(heads, (0, 2, 1, 3))
    return ops.reshape(heads_by_position, (batch_size, length, num_heads * head_width))
