"""The network that scores candidates from dense features, in the second stage of both tasks."""

from collections.abc import Sequence
from typing import Any

import keras

from tfreq.layers.common.cross import CrossNetwork
from tfreq.layers.common.dense import MLP, build_linear
from tfreq.layers.ops.masking import Tensor


class RankingTower(keras.layers.Layer):
    """The sum of an MLP and a linear term: `mlp(features) + linear(cross_network(features))`.

    With cross layers it is the parallel form of DCNv2. Without them, the linear term reads the
    features directly. The constructor creates all weights.

    Args:
        input_width: The number of features.
        hidden_units: The widths of the MLP's hidden layers.
        output_width: The number of logits for each candidate.
        dropout: The dropout rate after each hidden layer.
        num_crosses: The number of cross layers.
    """

    def __init__(
        self,
        input_width: int,
        hidden_units: Sequence[int],
        output_width: int = 1,
        dropout: float = 0.0,
        num_crosses: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        # The order of these statements fixes the order of the weights in a checkpoint, and the
        # seed that each initializer draws.
        self.mlp = MLP((*hidden_units, output_width), dropout, dtype=self.dtype_policy)
        self.cross_network = CrossNetwork(num_crosses, dtype=self.dtype_policy)
        self.linear = build_linear(input_width, output_width, self.dtype_policy)
        self.mlp.build((None, input_width))
        self.cross_network.build((None, input_width))
        self.built = True

    def call(self, features: Tensor, training: bool = False) -> Tensor:
        """Scores `features` `[..., input_width]` as logits `[..., output_width]`.

        The logits are the sum of an MLP and a linear layer on top of any DCNv2 cross layers.
        """
        return self.mlp(features, training=training) + self.linear(self.cross_network(features))
