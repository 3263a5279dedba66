"""DIFF's block: filtered ids and attributes, fused before the attention and inside it."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.attention import (
    AttentionBlock,
    apply_attention_weights,
    compute_attention_scores,
    compute_attention_weights,
)
from tfreq.layers.common.checks import Shape, get_sequence_width, resolve_max_length
from tfreq.layers.common.dense import MLP, build_linear
from tfreq.layers.common.stored_keys import StoredAs
from tfreq.layers.hytifrec.window_hybrid_filter import WindowHybridFilter
from tfreq.layers.ops.masking import Tensor, mask_padding
from tfreq.models.baselines.filter_blocks import Filtering, get_low_pass_window

FUSION_MODES = ("sum", "concat", "gate")


class Fusion(keras.layers.Layer):
    """Combines several tensors `[..., width]` into one of the same shape.

    Args:
        mode: `sum` adds them, `concat` projects their concatenation, and `gate` takes their mean
            with learned softmax weights.
        num_inputs: The number of tensors.
        width: The size of their last axis.
    """

    def __init__(self, mode: str, num_inputs: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if mode not in FUSION_MODES:
            raise ValueError(f"`fusion` must be one of {FUSION_MODES}. Received: fusion={mode!r}")
        self.mode = mode
        if mode == "concat":
            self.linear = build_linear(num_inputs * width, width, self.dtype_policy)
        elif mode == "gate":
            self.gate = MLP((width, 1), dtype=self.dtype_policy)
            self.gate.build((None, width))
        self.built = True

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        """Combines the equally shaped tensors in `inputs` into one of that shape, by `self.mode`.

        "sum" adds them, "concat" projects their concatenation, and "gate" takes their mean with
        learned softmax weights.
        """
        if self.mode == "concat":
            return self.linear(ops.concatenate(inputs, axis=-1))
        if self.mode == "gate":
            gate_logits = ops.concatenate([self.gate(tensor) for tensor in inputs], axis=-1)
            weights = ops.softmax(gate_logits)
            inputs = [tensor * weights[..., i : i + 1] for i, tensor in enumerate(inputs)]
        return sum(inputs[1:], start=inputs[0])


class _Rescale(WindowHybridFilter):
    """A band-pass filter that rescales the rejected frequencies by one weight for all channels."""

    has_alpha_per_channel = False


class DIFFBlock(AttentionBlock):
    """Updates DIFF's fused stream and its id stream, which share the feed-forward network.

    The fused stream uses ordinary self-attention. The id stream's attention scores are a fusion of
    the scores of the ids, of each attribute and of the positions.

    Args:
        num_attributes: The number of item attributes.
        num_heads, dropout, cutoff, fusion: As for `DIFF`.
    """

    expansion_factor = 1

    query_key_projections = StoredAs("queries_keys")
    value_projection = StoredAs("value")
    output_projection = StoredAs("combine")
    id_attention_add_norm = StoredAs("after_id_attention")

    def __init__(
        self,
        num_attributes: int,
        num_heads: int,
        dropout: float,
        cutoff: int,
        fusion: str,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, dropout, causal=True, **kwargs)
        self.num_attributes = num_attributes
        self.window = get_low_pass_window(cutoff)
        self.fusion_mode = fusion

    def build(self, input_shape: Shape) -> None:
        """Creates the low-pass filters, two attention sublayers and a shared feed-forward network.

        One attention sublayer is for the item id sequence, and one for the sequence in which ids
        and attributes are fused.
        """
        max_length = resolve_max_length(None, input_shape)
        width = get_sequence_width(input_shape)
        policy = self.dtype_policy
        num_inputs = self.num_attributes + 2
        # For the fused stream, the id stream and each attribute.
        self.filters = [
            Filtering(_Rescale(self.window, dtype=policy), self.dropout) for _ in range(num_inputs)
        ]
        for layer in self.filters:
            layer.build(input_shape)
        # For the id stream, each attribute and the positions.
        self.query_key_projections = [
            build_linear(width, 2 * width, policy) for _ in range(num_inputs)
        ]
        self.fusion = Fusion(self.fusion_mode, num_inputs, width=max_length, dtype=policy)
        self.value_projection = build_linear(width, width, policy)
        self.output_projection = build_linear(width, width, policy)
        self.id_attention_add_norm = self.build_add_norm(input_shape)
        super().build(input_shape)

    def call(  # type: ignore[override]
        self,
        streams: Sequence[Tensor],
        attributes: Sequence[Tensor],
        positions: Tensor,
        valid_mask: Tensor,
        training: bool = False,
        newest_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Applies one DIFF encoder block to its two sequences of hidden states, or streams.

        The id stream comes from the item ids, and the fused stream from ids, attributes and
        positions together. Both streams and the attributes are low-pass filtered, and their high
        frequencies are added back with a learned weight. Each stream then passes through its own
        causal attention and the shared feed-forward network.

        Args:
            streams: The fused stream and the id stream, each `[B, L, D]`.
            attributes: The embeddings of each attribute, `[B, L, D]`.
            positions: The position embeddings `[B, L, D]`.
            valid_mask: `[B, L]`, False at padding.
            training: Whether to apply dropout.
            newest_only: Whether to compute only the newest position.

        Returns:
            The fused stream and the id stream, each `[B, L, D]`, or `[B, D]` with `newest_only`.
        """
        fused_stream, id_stream, *attributes = (
            layer(sequence, mask=valid_mask, training=training)
            for layer, sequence in zip(self.filters, (*streams, *attributes), strict=True)
        )
        id_stream = self._apply_id_attention(
            id_stream, [*attributes, positions], valid_mask, training, newest_only
        )
        fused_stream = self.combine_positions(
            fused_stream, valid_mask, training, packing=None, newest_only=newest_only
        )
        fused_stream = self.apply_feed_forward(fused_stream, training)
        id_stream = self.apply_feed_forward(id_stream, training)
        return fused_stream, id_stream

    def _apply_id_attention(
        self,
        id_stream: Tensor,
        side_inputs: Sequence[Tensor],
        mask: Tensor,
        training: bool,
        newest_only: bool,
    ) -> Tensor:
        """Applies causal self-attention to the item id states `id_stream`, using side information.

        Attention logits are computed separately from `id_stream` and from each of `side_inputs`,
        the attribute and position embeddings, and are then fused. The values come from `id_stream`
        alone. A residual addition and layer normalization follow. With `newest_only`, the result is
        only the last position, `[batch, width]`.
        """
        query_positions = slice(-1 if newest_only else 0, None)
        scores = []
        sequences = [id_stream, *side_inputs]
        for projection, sequence in zip(self.query_key_projections, sequences, strict=True):
            query, key = ops.split(projection(sequence), 2, axis=-1)
            # A fusion may mix the scores of all keys, so those of padding must be zero.
            key = mask_padding(key, mask)
            query = query[:, query_positions]
            scores.append(compute_attention_scores(query, key, self.attention.num_heads))
        weights = compute_attention_weights(self.fusion(scores), mask, causal=True)
        weights = self.attention.dropout_layer(weights, training=training)
        attended = apply_attention_weights(weights, self.value_projection(id_stream))
        outputs = self.id_attention_add_norm(
            id_stream[:, query_positions], self.output_projection(attended), training=training
        )
        return outputs[:, 0] if newest_only else outputs
