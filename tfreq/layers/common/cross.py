"""The cross network of DCNv2."""

from typing import Any

import keras

from tfreq.layers.common.checks import Shape
from tfreq.layers.common.dense import build_linear
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.masking import Tensor


class CrossNetwork(StoredKeysMixin, keras.layers.Layer):
    """DCNv2's low-rank cross layers along the last axis: `x = inputs * up(down(x)) + x`.

    Args:
        num_layers: The number of cross layers. With 0, the output is the input.
        rank: The width of each layer's low-rank projection.
    """

    down_projections = StoredAs("downs")
    up_projections = StoredAs("ups")

    def __init__(self, num_layers: int, rank: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_layers = num_layers
        self.rank = rank

    def build(self, input_shape: Shape) -> None:
        """Creates the low-rank down and up projections of each DCNv2 cross layer."""
        width = input_shape[-1] or 0
        self.down_projections = [
            build_linear(width, self.rank, self.dtype_policy) for _ in range(self.num_layers)
        ]
        self.up_projections = [
            build_linear(self.rank, width, self.dtype_policy) for _ in range(self.num_layers)
        ]

    def call(self, inputs: Tensor) -> Tensor:
        """Applies DCNv2's cross layers, `x = inputs * up(down(x)) + x`, and keeps the shape."""
        outputs = inputs
        for down, up in zip(self.down_projections, self.up_projections, strict=True):
            outputs = inputs * up(down(outputs)) + outputs
        return outputs
