"""A skip connection from a history's embeddings to the user embedding."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.dropout import HashDropout
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.masking import Tensor
from tfreq.layers.ops.packing import Packing, get_reverse_positions, sum_valid_positions


class SkipConnection(StoredKeysMixin, keras.layers.Layer):
    """The sum of a history's embeddings, with a learned weight for each reverse position.

    Added to an encoder's output, it lets an item raise the scores of similar items directly,
    without passing through a block.

    Args:
        max_length: The maximum length of a history.
        dropout: The dropout rate of the embeddings.
    """

    dropout_layer = StoredAs("drop")

    def __init__(self, max_length: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.position_weights = self.add_weight(
            shape=(max_length, 1),
            initializer=keras.initializers.Constant(0.02),
            name="position_weights",
        )
        self.dropout_layer = HashDropout(dropout, dtype=self.dtype_policy)
        self.supports_masking = True
        self.built = True

    def call(
        self, inputs: Tensor, mask: Tensor, training: bool = False, packing: Packing | None = None
    ) -> Tensor:
        """Sums each history's embeddings to `[batch, width]`, with a learned weight per position.

        Positions count back from the newest event, and padding is excluded. In training, dropout
        applies to the embeddings. With `packing` (sequence packing), each tensor row of `inputs`
        holds several histories.
        """
        weights = ops.take(self.position_weights, get_reverse_positions(inputs, packing), axis=0)
        weighted = weights * self.dropout_layer(inputs, training=training)
        return sum_valid_positions(weighted, mask, packing)
