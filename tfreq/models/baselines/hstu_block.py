"""HSTU's block, and the elapsed times that its attention reads."""

from typing import Any

import numpy as np
from keras import ops

from tfreq.layers.common.attention import apply_attention_weights
from tfreq.layers.common.block import Block
from tfreq.layers.common.checks import Shape, check_positive, get_sequence_width, resolve_max_length
from tfreq.layers.common.dense import Linear, build_linear, create_normal_initializer
from tfreq.layers.common.dropout import HashDropout
from tfreq.layers.common.residual import LayerNorm
from tfreq.layers.common.stored_keys import StoredAs
from tfreq.layers.ops.heads import check_num_heads, split_heads
from tfreq.layers.ops.masking import Tensor, apply_in_float32, mask_padding
from tfreq.layers.ops.packing import Packing, gather_newest
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN
from tfreq.utils.time_delta_buckets import TIME_DELTA_BOUNDARIES, TIME_DELTA_ROW_COUNT

# The authors' value. It matters, because the attention's output starts far below its square root.
NORM_EPSILON = 1e-6
# The midpoint of each time delta bucket, in whole seconds.
BUCKET_MIDPOINT_SECONDS = np.pad(1.5 * TIME_DELTA_BOUNDARIES, (NUM_RESERVED_IDS + 1, 0)).astype(
    "int32"
)


def compute_elapsed_buckets(delta_buckets: Tensor) -> Tensor:
    """Computes the bucketed elapsed time between pairs of events, for HSTU's attention bias.

    Each time delta is approximated by 1.5 times the lower bound of its bucket, in whole seconds.
    That is the midpoint, except in the first bucket and in the unbounded last one.

    Args:
        delta_buckets: `[B, L]`, the bucket of the time from each event to the next.

    Returns:
        `[B, L, L]`. The entry `(i, j)`, for j <= i, is the bucket of the sum of the deltas j to i:
        the time from event j to the event that position i predicts. It is unknown if any of those
        deltas is. A sum must stay below 68 years, the range of int32.
    """
    seconds = _sum_spans(ops.take(BUCKET_MIDPOINT_SECONDS, delta_buckets, axis=0))
    unknown_counts = _sum_spans(ops.cast(ops.equal(delta_buckets, UNKNOWN), "int32"))
    # Comparisons replace a logarithm, which runtimes round differently.
    buckets = sum(ops.cast(seconds >= int(bound), "int32") for bound in TIME_DELTA_BOUNDARIES)
    return ops.where(unknown_counts > 0, UNKNOWN, NUM_RESERVED_IDS + buckets)


def _sum_spans(values: Tensor) -> Tensor:
    """Computes the sum of every contiguous span of the integers `values` `[batch, length]`.

    The result is `[batch, length, length]`. Its entry `(i, j)`, for j <= i, is the sum of
    `values[:, j : i + 1]`. It is a difference of two prefix sums, which is exact even if those
    overflow in a long sequence.
    """
    prefix_sums = ops.cumsum(values, axis=1)
    return prefix_sums[:, :, None] - (prefix_sums - values)[:, None]


def _apply_silu(inputs: Tensor) -> Tensor:
    """Applies the SiLU activation in float32."""
    return apply_in_float32(lambda x: x * ops.sigmoid(x), inputs)


class HSTUBlock(Block):
    """HSTU's block: `x + Linear(Dropout(U * LayerNorm(A @ V)))`.

    The attention weights are `A = SiLU(Q @ K.T + biases) / max_length`. The gate U replaces the
    feed-forward network.

    Args:
        num_heads: The number of attention heads.
        dropout: The dropout rate.
        timed: Whether the attention has a bias for elapsed time. Calls then need `elapsed_buckets`.
    """

    input_projection = StoredAs("project")
    output_projection = StoredAs("combine")
    dropout_layer = StoredAs("drop")

    def __init__(self, num_heads: int, dropout: float, timed: bool, **kwargs: Any) -> None:
        super().__init__(dropout, **kwargs)
        check_positive(num_heads=num_heads)
        self.num_heads = num_heads
        self.timed = timed

    def build(self, input_shape: Shape) -> None:
        """Creates the projections, the normalizations and the attention biases."""
        width = get_sequence_width(input_shape)
        check_num_heads(width, self.num_heads)
        policy = self.dtype_policy
        self.max_length = resolve_max_length(None, input_shape)
        self.input_norm = LayerNorm(NORM_EPSILON, dtype=policy)
        self.input_projection = build_linear(width, 4 * width, policy)
        self.attended_norm = LayerNorm(NORM_EPSILON, dtype=policy)
        self.dropout_layer = HashDropout(self.dropout, dtype=policy)
        self.output_projection = Linear(width, dtype=policy)
        for layer in (self.input_norm, self.attended_norm, self.output_projection):
            layer.build(input_shape)
        # Without autocast, the many gradients of one bias are summed in float32.
        initializer = create_normal_initializer()
        self.position_bias = self.add_weight(
            (self.max_length,), initializer, autocast=False, name="position_bias"
        )
        if self.timed:
            self.time_bias = self.add_weight(
                (TIME_DELTA_ROW_COUNT,), initializer, autocast=False, name="time_bias"
            )

    def _compute_attention_weights(
        self, scores: Tensor, mask: Tensor, packing: Packing | None, elapsed_buckets: Tensor | None
    ) -> Tensor:
        """Computes HSTU's causal attention weights, `SiLU(scores + biases) / max_length`.

        `scores` is `[batch, heads, T, length]`, for the last T queries. One learned bias is for the
        distance between two positions, and another for the bucketed time from the key's event to
        the event that the query predicts, if `elapsed_buckets` is passed. Padding, later positions
        and other histories in the same tensor row (with `packing`) get the weight 0.
        """
        num_queries, num_keys = scores.shape[2:]
        positions = ops.arange(num_keys)
        distances = positions[-num_queries:, None] - positions
        bias = ops.take(self.position_bias, ops.maximum(distances, 0), axis=0)
        if elapsed_buckets is not None:
            bias = bias + ops.take(self.time_bias, elapsed_buckets[:, None, -num_queries:], axis=0)
        attention_mask = ops.cast(mask, "float32")[:, None] * ops.cast(distances >= 0, "float32")
        if packing:
            attention_mask = attention_mask * packing.create_same_history_mask("float32")
        weights = _apply_silu(ops.cast(scores, "float32") + bias)
        return ops.cast(weights * (attention_mask / self.max_length)[:, None], scores.dtype)

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        training: bool = False,
        packing: Packing | None = None,
        newest_only: bool = False,
        elapsed_buckets: Tensor | None = None,
    ) -> Tensor:
        """Applies HSTU's gated causal attention to `inputs`, and adds the result to them.

        The output has the shape of `inputs`, `[batch, length, width]`, or is `[batch, width]` with
        `newest_only`, which computes only each history's newest position. `elapsed_buckets`
        `[batch, length, length]` has the bucketed time from each event to the event that each
        position predicts, which selects an attention bias. With `packing` (sequence packing), each
        tensor row of `inputs` holds several histories.
        """
        projected = _apply_silu(self.input_projection(self.input_norm(inputs)))
        gate, value, query, key = ops.split(projected, 4, axis=-1)
        if newest_only and not packing:
            query = query[:, -1:]
        scores = ops.einsum(
            "bhtk,bhsk->bhts", split_heads(query, self.num_heads), split_heads(key, self.num_heads)
        )
        weights = self._compute_attention_weights(scores, mask, packing, elapsed_buckets)
        attended = apply_attention_weights(weights, value)
        if newest_only:
            inputs = gather_newest(inputs, packing)
            gate = gather_newest(gate, packing)
            attended = gather_newest(attended, packing)
        gated = self.dropout_layer(gate * self.attended_norm(attended), training=training)
        outputs = inputs + self.output_projection(gated)
        return outputs if newest_only else mask_padding(outputs, mask)
