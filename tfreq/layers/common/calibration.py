"""The layer that holds a click model's Platt scaling."""

from typing import Any

import keras
import numpy as np

from tfreq.layers.ops.masking import Tensor


class Calibration(keras.layers.Layer):
    """An affine map of each logit on the last axis. Its weights are assigned, and not trainable.

    Args:
        num_labels: The size of the last axis.
    """

    def __init__(self, num_labels: int, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.scale = self.add_weight((num_labels,), "ones", trainable=False, name="scale")
        self.shift = self.add_weight((num_labels,), "zeros", trainable=False, name="shift")
        self.built = True

    def call(self, logits: Tensor) -> Tensor:
        """Applies Platt scaling to `logits` `[..., num_labels]`: returns `logits * scale + shift`.

        Each predicted label, such as the click, has its own scale and shift.
        """
        return logits * self.scale + self.shift

    def compose_affine(self, scale: np.ndarray | float, shift: np.ndarray | float) -> None:
        """Updates the stored calibration in place, by applying another affine map after it.

        Afterwards, the layer returns `scale * previous_output + shift`.
        """
        self.shift.assign(self.shift.numpy() * scale + shift)
        self.scale.assign(self.scale.numpy() * scale)
