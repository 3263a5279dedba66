"""Scaled dot-product attention, and the Transformer block of the baselines."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.block import Block
from tfreq.layers.common.checks import Shape, check_positive, get_sequence_width
from tfreq.layers.common.dense import build_linear
from tfreq.layers.common.dropout import HashDropout
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.heads import check_num_heads, merge_heads, split_heads
from tfreq.layers.ops.masking import MASKED_LOGIT, Tensor
from tfreq.layers.ops.packing import Packing, gather_newest


def compute_attention_scores(query: Tensor, key: Tensor, num_heads: int) -> Tensor:
    """Computes the multi-head scaled dot-product attention logits, before any mask or softmax.

    `query` is `[batch, queries, width]` and `key` is `[batch, keys, width]`. The result is
    `[batch, num_heads, queries, keys]`.
    """
    head_width = key.shape[-1] // num_heads
    query_heads = split_heads(query * head_width**-0.5, num_heads)
    return ops.einsum("bhtk,bhsk->bhts", query_heads, split_heads(key, num_heads))


def compute_attention_weights(
    scores: Tensor, mask: Tensor, causal: bool = False, packing: Packing | None = None
) -> Tensor:
    """Computes the softmax of `scores` over the keys that each query may attend to.

    Args:
        scores: The logits `[batch, num_heads, queries, keys]`. A single query is taken to be the
            newest position.
        mask: `[batch, keys]`, False at padding. If it is all False, the weights are uniform.
        causal: Whether to hide later keys from a query.
        packing: The sequence packing layout, if each tensor row holds several histories. A query
            then attends only to its own history.

    Returns:
        The weights, in the shape and dtype of `scores`.
    """
    attention_mask = ops.cast(mask, "float32")[:, None]
    if packing:
        attention_mask = attention_mask * packing.create_same_history_mask("float32")
    if causal and scores.shape[2] != 1:
        positions = ops.arange(ops.shape(mask)[1])
        attention_mask = attention_mask * ops.cast(positions[:, None] >= positions, "float32")
    # An additive mask is cheaper than `where`.
    mask_bias = ((1 - attention_mask) * MASKED_LOGIT)[:, None]
    return ops.cast(ops.softmax(ops.cast(scores, "float32") + mask_bias), scores.dtype)


def apply_attention_weights(weights: Tensor, value: Tensor) -> Tensor:
    """Returns each attention head's weighted sum of `value`, with the heads concatenated.

    `weights` is `[batch, num_heads, queries, keys]` and `value` is `[batch, keys, width]`. The
    result is `[batch, queries, width]`.
    """
    num_heads = weights.shape[1]
    return merge_heads(ops.matmul(weights, split_heads(value, num_heads)))


class SelfAttention(StoredKeysMixin, keras.layers.Layer):
    """Multi-head self-attention over the valid positions of each history.

    Args:
        num_heads: The number of heads. It must divide the width.
        dropout: The dropout rate of the attention weights.
        causal: Whether to hide later positions from each query.
    """

    dropout_layer = StoredAs("drop")
    output_projection = StoredAs("combine")

    def __init__(self, num_heads: int, dropout: float, causal: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(num_heads=num_heads)
        self.num_heads = num_heads
        self.causal = causal
        self.dropout_layer = HashDropout(dropout, dtype=self.dtype_policy)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        """Creates the attention layer's query, key, value and output projections.

        Raises a `ValueError` unless `num_heads` divides the input width.
        """
        width = get_sequence_width(input_shape)
        check_num_heads(width, self.num_heads)
        self.query_key_value = build_linear(width, 3 * width, self.dtype_policy)
        self.output_projection = build_linear(width, width, self.dtype_policy)

    def compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        training: bool,
        packing: Packing | None,
    ) -> Tensor:
        """Computes masked multi-head attention from already projected queries, keys and values.

        The result is `[batch, queries, width]`, before the output projection. In training, dropout
        applies to the attention weights. With `packing` (sequence packing), each tensor row holds
        several histories, and a query attends only to its own history.
        """
        scores = compute_attention_scores(query, key, self.num_heads)
        weights = compute_attention_weights(scores, mask, self.causal, packing)
        return apply_attention_weights(self.dropout_layer(weights, training=training), value)

    def call(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool = False,
        packing: Packing | None = None,
        newest_only: bool = False,
    ) -> Tensor:
        """Applies multi-head self-attention over the positions where `mask` is True.

        The output has the shape of `inputs`, `[batch, length, width]`, or is `[batch, width]` with
        `newest_only`, which computes only each history's newest position. With `packing` (sequence
        packing), each tensor row of `inputs` holds several histories.
        """
        query, key, value = ops.split(self.query_key_value(inputs), 3, axis=-1)
        if newest_only and not packing:
            query = query[:, -1:]
        attended = self.compute_attention(query, key, value, mask, training, packing)
        if newest_only:
            attended = gather_newest(attended, packing)
        return self.output_projection(attended)


class AttentionBlock(Block):
    """A post-norm Transformer block: causal in SASRec, and bidirectional in BERT4Rec.

    The arguments are those of `SelfAttention`.
    """

    attention_add_norm = StoredAs("after_attention")

    def __init__(self, num_heads: int, dropout: float, causal: bool, **kwargs: Any) -> None:
        super().__init__(dropout, **kwargs)
        self.attention = SelfAttention(num_heads, dropout, causal, dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        """Builds the block's self-attention layer, its normalization and the feed-forward MLP."""
        self.attention.build(input_shape)
        self.attention_add_norm = self.build_add_norm(input_shape)
        super().build(input_shape)

    def combine_positions(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool,
        packing: Packing | None,
        newest_only: bool,
    ) -> Tensor:
        """Applies self-attention, followed by dropout, a residual addition and layer normalization.

        This is the block's token-mixing step, before its feed-forward network. The output has the
        shape of `inputs`, `[batch, length, width]`, or is `[batch, width]` with `newest_only`,
        which computes only each history's newest position.
        """
        attended = self.attention(
            inputs, mask=mask, training=training, packing=packing, newest_only=newest_only
        )
        residual = gather_newest(inputs, packing) if newest_only else inputs
        return self.attention_add_norm(residual, attended, training=training)
