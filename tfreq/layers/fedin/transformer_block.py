"""The Transformer block of FEDIN's time branch."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.attention import (
    apply_attention_weights,
    compute_attention_scores,
    compute_attention_weights,
)
from tfreq.layers.common.checks import Shape, get_sequence_width
from tfreq.layers.common.dense import MLP, Linear
from tfreq.layers.common.residual import AddAndNorm
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.heads import check_num_heads
from tfreq.layers.ops.masking import Tensor, resolve_mask


@keras.saving.register_keras_serializable(package="tfreq")
class TransformerBlock(StoredKeysMixin, keras.layers.Layer):
    """A bidirectional post-norm Transformer block, with a ReLU feed-forward network of width D.

    Args:
        num_heads: The number of attention heads. It must divide D.
        dropout: The dropout rate of the residual connections and the feed-forward network.
    """

    output_projection = StoredAs("combine")
    attention_add_norm = StoredAs("after_attention")
    feed_forward_add_norm = StoredAs("after_feed_forward")

    def __init__(self, num_heads: int = 2, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.dropout = dropout
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        """Creates the attention projections and the feed-forward network."""
        width = get_sequence_width(input_shape)
        check_num_heads(width, self.num_heads)
        policy = self.dtype_policy
        self.query_key_value = Linear(3 * width, dtype=policy)
        self.output_projection = Linear(width, dtype=policy)
        self.attention_add_norm = AddAndNorm(self.dropout, epsilon=1e-5, dtype=policy)
        self.feed_forward = MLP((width, width), self.dropout, dtype=policy)
        self.feed_forward_add_norm = AddAndNorm(self.dropout, epsilon=1e-5, dtype=policy)
        self.query_key_value.build(input_shape)
        self.output_projection.build(input_shape)
        self.attention_add_norm.build(input_shape)
        self.feed_forward.build(input_shape)
        self.feed_forward_add_norm.build(input_shape)

    def call(self, inputs: Tensor, mask: Tensor | None = None, training: bool = False) -> Tensor:
        """Applies a bidirectional post-norm Transformer block to `inputs`, and keeps their shape.

        It attends only to the positions where `mask` is True.
        """
        query, key, value = ops.split(self.query_key_value(inputs), 3, axis=-1)
        scores = compute_attention_scores(query, key, self.num_heads)
        weights = compute_attention_weights(scores, resolve_mask(inputs, mask))
        attended = self.output_projection(apply_attention_weights(weights, value))
        hidden = self.attention_add_norm(inputs, attended, training=training)
        update = self.feed_forward(hidden, training=training)
        return self.feed_forward_add_norm(hidden, update, training=training)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {"num_heads": self.num_heads, "dropout": self.dropout}
