"""The layer that stores what a click on each item is worth."""

from typing import Any

import keras
import numpy as np
from keras import ops

from tfreq.layers.ops.masking import Tensor
from tfreq.utils.ids import UNKNOWN


class ItemValues(keras.layers.Layer):
    """Looks up the value of items, in the unit of `Source.value`. It is not trainable.

    Args:
        item_count: The number of item indices, also of items without an embedding.

    Attributes:
        logit_offset: Is added to a logit before it weights a value. It corrects a model that was
            trained on sampled negatives, and is otherwise 0.
    """

    def __init__(self, item_count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        # With this name, the table may grow in a copy of the model.
        self.table = self.add_weight((item_count, 1), "zeros", trainable=False, name="embeddings")
        self.logit_offset = self.add_weight((), "zeros", trainable=False, name="logit_offset")
        self.built = True

    def get_values(self) -> np.ndarray:
        """Returns a copy of the stored values, `[item indices]`."""
        return self.table.numpy()[:, 0].copy()

    def set_values(self, values: np.ndarray) -> None:
        """Stores `values`, which has an entry for each item index."""
        self.table.assign(values[:, None])

    def compute_expected_values(self, logits: Tensor, values: Tensor) -> Tensor:
        """Returns the click probabilities of `logits` times the items' `values`, of one shape."""
        # Not `sigmoid`, whose approximation in onnxruntime cannot order tiny probabilities.
        return values / (1 + ops.exp(-(logits + self.logit_offset)))

    def call(self, items: Tensor) -> Tensor:
        """Returns the value of each item index in `items`. One beyond the table is `UNKNOWN`."""
        rows = ops.where(items < self.table.shape[0], items, UNKNOWN)
        return ops.take(self.table, rows, axis=0)[..., 0]
