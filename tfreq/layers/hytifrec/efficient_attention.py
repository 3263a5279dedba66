"""HyTiFRec's linear-time self-attention."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import Shape, check_positive, get_sequence_width
from tfreq.layers.common.dense import build_linear
from tfreq.layers.common.sequence_layer import SequenceLayer
from tfreq.layers.common.stored_keys import StoredAs
from tfreq.layers.ops.heads import check_num_heads, merge_heads, split_heads
from tfreq.layers.ops.masking import (
    Tensor,
    apply_in_float32,
    compute_masked_softmax,
    mask_padding,
    resolve_mask,
)
from tfreq.layers.ops.packing import Packing


@keras.saving.register_keras_serializable(package="tfreq")
class EfficientAttention(SequenceLayer):
    """Self-attention whose cost is linear in the length (HyTiFRec, equations 3 and 5).

    Each head computes `softmax(Q) @ (softmax(K).T @ V)`, with the first softmax over the channels
    and the second over the valid positions. The layer is not causal.

    The input and the output are `[B, L, D]`. The output is zero at padding.

    Args:
        num_heads: The number of heads. It must divide D.

    Call arguments:
        inputs: `[B, L, D]`, or a list or ragged tensor of sequences.
        mask: `[B, L]`, False at padding. It defaults to the Keras mask of `inputs`.
        packing: The layout of `inputs`, if its rows hold several histories.

    Example:
        >>> EfficientAttention()(keras.random.normal((4, 10, 16))).shape
        TensorShape([4, 10, 16])
    """

    output_projection = StoredAs("combine")

    def __init__(self, num_heads: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(num_heads=num_heads)
        self.num_heads = num_heads
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        """Creates the input and output projections."""
        width = get_sequence_width(input_shape)
        check_num_heads(width, self.num_heads)
        self.query_key_value = build_linear(width, 3 * width, self.dtype_policy)
        self.output_projection = build_linear(width, width, self.dtype_policy)

    def call(
        self, inputs: Tensor, mask: Tensor | None = None, packing: Packing | None = None
    ) -> Tensor:
        """Applies linear self-attention, `softmax(Q) @ (softmax(K).T @ V)`, which is not causal.

        The first softmax is over each head's channels, and the second over the valid positions. The
        result has the shape of `inputs`, with zeros at padding. With `packing` (sequence packing),
        each tensor row of `inputs` holds several histories.
        """
        valid_mask = resolve_mask(inputs, mask)
        query, key, value = ops.split(self.query_key_value(inputs), 3, axis=-1)
        if packing:
            key = packing.compute_softmax(key, valid_mask)
        else:
            key = compute_masked_softmax(key, valid_mask[..., None], axis=1)
        query = split_heads(query, self.num_heads)
        key = split_heads(key, self.num_heads)
        value = split_heads(value, self.num_heads)
        query = apply_in_float32(ops.softmax, query)
        if packing:
            # The same product as `(Q @ K.T) @ V`, in which a mask can separate the histories.
            weights = ops.einsum("bhtk,bhsk->bhts", query, key)
            weights = weights * packing.create_same_history_mask(weights.dtype)[:, None]
            heads = ops.matmul(weights, value)
        else:
            heads = ops.matmul(query, ops.einsum("bhsk,bhsv->bhkv", key, value))
        return mask_padding(self.output_projection(merge_heads(heads)), mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Returns the output shape, which equals the input shape."""
        return input_shape

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {"num_heads": self.num_heads}
