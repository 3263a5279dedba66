"""The base class of encoder blocks."""

from collections.abc import Callable
from typing import Any

import keras

from tfreq.layers.common.checks import Shape, check_rate, get_sequence_width
from tfreq.layers.common.dense import apply_gelu, build_linear
from tfreq.layers.common.residual import AddAndNorm
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.masking import Tensor, mask_padding
from tfreq.layers.ops.packing import Packing


class Block(StoredKeysMixin, keras.layers.Layer):
    """An encoder block: a subclass's `combine_positions`, followed by a feed-forward network.

    Args:
        dropout: The dropout rate.
    """

    # The hidden width of the feed-forward network, as a multiple of the input width.
    expansion_factor = 4
    activation: Callable[[Tensor], Tensor] = staticmethod(apply_gelu)

    feed_forward_hidden = StoredAs("expand")
    feed_forward_output = StoredAs("contract")
    feed_forward_add_norm = StoredAs("after_feed_forward")

    def __init__(self, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_rate(dropout=dropout)
        self.dropout = dropout
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        """Creates the feed-forward network."""
        width = get_sequence_width(input_shape)
        hidden_width = self.expansion_factor * width
        self.feed_forward_hidden = build_linear(width, hidden_width, self.dtype_policy)
        self.feed_forward_output = build_linear(hidden_width, width, self.dtype_policy)
        self.feed_forward_add_norm = self.build_add_norm(input_shape)

    def build_add_norm(self, input_shape: Shape) -> AddAndNorm:
        """Returns a built residual layer that computes `LayerNorm(inputs + Dropout(update))`.

        It has this block's dropout rate and dtype policy.
        """
        layer = AddAndNorm(self.dropout, dtype=self.dtype_policy)
        layer.build(input_shape)
        return layer

    def combine_positions(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool,
        packing: Packing | None,
        newest_only: bool,
    ) -> Tensor:
        """Mixes information across the positions of each history. A subclass must override it.

        This is the block's token-mixing step, before its feed-forward network. Self-attention is an
        example. The output has the shape of `inputs`, `[batch, length, width]`, or is
        `[batch, width]` with `newest_only`, which computes only each history's newest position.
        """
        raise NotImplementedError

    def apply_feed_forward(self, inputs: Tensor, training: bool) -> Tensor:
        """Applies the position-wise feed-forward network, with its residual connection."""
        update = self.feed_forward_output(self.activation(self.feed_forward_hidden(inputs)))
        return self.feed_forward_add_norm(inputs, update, training=training)

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        training: bool = False,
        packing: Packing | None = None,
        newest_only: bool = False,
    ) -> Tensor:
        """Applies the encoder block: token mixing across positions, then a feed-forward network.

        Args:
            inputs: The hidden states of the histories, `[batch, length, width]`.
            mask: `[batch, length]`, False at padding.
            training: Whether to apply dropout.
            packing: The sequence packing layout, if each tensor row holds several histories.
            newest_only: Whether to compute only each history's newest position, which is cheaper.

        Returns:
            The shape of `inputs` with zeros at padding, or `[batch, width]` with `newest_only`.
        """
        mixed = self.combine_positions(inputs, mask, training, packing, newest_only)
        outputs = self.apply_feed_forward(mixed, training)
        return outputs if newest_only else mask_padding(outputs, mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Returns the output shape, which equals the input shape."""
        return input_shape

    def compute_output_spec(
        self, inputs: Tensor, newest_only: bool = False, **unused_arguments: Any
    ) -> keras.KerasTensor:
        """Returns a symbolic `KerasTensor` with the shape and dtype of the block's output.

        The shape is `[batch, length, width]`, or `[batch, width]` with `newest_only`, which keeps
        only each history's newest position. Other arguments are ignored.
        """
        batch_size, length, width = inputs.shape
        shape = (batch_size, width) if newest_only else (batch_size, length, width)
        return keras.KerasTensor(shape, dtype=self.compute_dtype)
