"""A sequence encoder: position embeddings and a stack of blocks."""

from collections.abc import Callable
from typing import Any

import keras

from tfreq.layers.common.block import Block
from tfreq.layers.common.checks import check_positive
from tfreq.layers.common.dense import create_normal_initializer
from tfreq.layers.common.dropout import HashDropout
from tfreq.layers.common.residual import LayerNorm
from tfreq.layers.common.skip_connection import SkipConnection
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.masking import Tensor
from tfreq.layers.ops.packing import Packing, get_reverse_positions


class SequenceEncoder(StoredKeysMixin, keras.layers.Layer):
    """`Dropout(LayerNorm(inputs + position embeddings))`, followed by a stack of blocks.

    Positions count back from the newest event, so padding does not change them.

    Args:
        create_block: Returns the unbuilt block for a block index.
        num_blocks: The number of blocks.
        max_length: The maximum length of a history.
        width: The width D of the inputs and outputs.
        dropout: The dropout rate.
        use_skip_connection: Whether to add a `SkipConnection` around the whole encoder. It only
            applies to calls with `newest_only`.
    """

    position_embedding = StoredAs("ages")
    dropout_layer = StoredAs("drop")
    skip_connection = StoredAs("shortcut")

    def __init__(
        self,
        create_block: Callable[[int], Block],
        num_blocks: int,
        max_length: int,
        width: int,
        dropout: float,
        use_skip_connection: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(num_blocks=num_blocks)
        policy = self.dtype_policy
        self.position_embedding = keras.layers.Embedding(
            max_length, width, embeddings_initializer=create_normal_initializer(), dtype=policy
        )
        self.norm = LayerNorm(dtype=policy)
        self.blocks = [create_block(block_index) for block_index in range(num_blocks)]
        self.dropout_layer = HashDropout(dropout, dtype=policy)
        self.skip_connection = None
        if use_skip_connection:
            self.skip_connection = SkipConnection(max_length, dropout, dtype=policy)
        for layer in (self.position_embedding, self.norm, *self.blocks):
            layer.build((None, max_length, width))
        self.supports_masking = True
        self.built = True

    def call(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool = False,
        packing: Packing | None = None,
        newest_only: bool = False,
        **block_inputs: Tensor,
    ) -> Tensor:
        """Encodes embedded histories: adds position embeddings, normalizes, and runs the blocks.

        The output has the shape of `inputs`, `[batch, length, width]`, or is `[batch, width]` with
        `newest_only`, which computes only each history's newest position. If the encoder has a skip
        connection, it is added only with `newest_only`. With `packing` (sequence packing), each
        tensor row of `inputs` holds several histories. Every block also receives `block_inputs` as
        keyword arguments.
        """
        hidden = inputs + self.position_embedding(get_reverse_positions(inputs, packing))
        hidden = self.dropout_layer(self.norm(hidden), training=training)
        for block in self.blocks:
            is_last_block = block is self.blocks[-1]
            hidden = block(
                hidden,
                mask=mask,
                training=training,
                packing=packing,
                newest_only=newest_only and is_last_block,
                **block_inputs,
            )
        if self.skip_connection and newest_only:
            hidden += self.skip_connection(inputs, mask=mask, training=training, packing=packing)
        return hidden
