"""The embedding of a content feature, such as a text or an image vector."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import Shape
from tfreq.layers.common.dense import create_normal_initializer
from tfreq.layers.ops.masking import Tensor


@keras.saving.register_keras_serializable(package="tfreq")
class ContentEmbedding(keras.layers.Layer):
    """A frozen table of vectors with a learned projection: `embeddings[ids] @ kernel`.

    The caller assigns `embeddings`. Only `kernel` is trained.

    Args:
        rows: The number of rows of the table.
        dimensions: The width of the table's vectors.
        width: The width of the output.
        stddev: The initial standard deviation of the output, for vectors of about unit length.
    """

    def __init__(
        self, rows: int, dimensions: int, width: int, stddev: float = 0.01, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rows = rows
        self.dimensions = dimensions
        self.width = width
        self.stddev = stddev

    def build(self, input_shape: Shape | None = None) -> None:
        """Creates a frozen table for pretrained vectors, and a trainable projection of them.

        The table starts as zeros. Does nothing if the layer is built. `input_shape` is ignored.
        """
        if self.built:
            return
        # Without autocast, mixed precision converts only the rows that are looked up.
        self.embeddings = self.add_weight(
            shape=(self.rows, self.dimensions),
            initializer="zeros",
            trainable=False,
            autocast=False,
            name="embeddings",
        )
        self.kernel = self.add_weight(
            shape=(self.dimensions, self.width),
            initializer=create_normal_initializer(self.stddev),
            name="kernel",
        )

    def call(self, ids: Tensor) -> Tensor:
        """Looks up the frozen pretrained vectors of `ids`, and projects them to `[..., width]`."""
        vectors = ops.take(self.embeddings, ops.reshape(ids, (-1,)), axis=0)
        projected = ops.matmul(ops.cast(vectors, self.compute_dtype), self.kernel)
        return ops.reshape(projected, (*ops.shape(ids), self.width))

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {
            "rows": self.rows,
            "dimensions": self.dimensions,
            "width": self.width,
            "stddev": self.stddev,
        }
