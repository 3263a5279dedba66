"""The embedding of several categorical, multi-valued or content fields."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import Shape
from tfreq.layers.common.content_embedding import ContentEmbedding
from tfreq.layers.common.dense import create_normal_initializer
from tfreq.layers.ops.masking import Tensor, mask_padding
from tfreq.utils.ids import PADDING, FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class FieldEmbedding(keras.layers.Layer):
    """Embeds ids `[..., num_slots]` as `[..., output_width]`, with one table for each field.

    A slot is one entry of the last axis. The size of a field decides how it is embedded:

    - `rows`: one slot, which is looked up.
    - `(rows, n)`: n slots, in which 0 is padding. The embedding is the sum of the other ids'
      vectors, divided by the square root of their count.
    - `(rows, 1, dimensions)`: one slot. The embedding is a learned projection of the vectors that
      `set_content` assigns.

    Args:
        sizes: The size of each field.
        width: The width of each field's embedding.
        summed: Whether to sum the fields' embeddings instead of concatenating them.
        stddev: The initial standard deviation of the embeddings.
    """

    def __init__(
        self,
        sizes: Sequence[FieldSize],
        width: int,
        summed: bool = False,
        stddev: float = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sizes = tuple(
            tuple(size) if isinstance(size, Sequence) else int(size) for size in sizes
        )
        self.width = width
        self.summed = summed
        self.stddev = stddev
        self.num_slots = sum(size[1] if isinstance(size, Sequence) else 1 for size in sizes)
        self.output_width = width if summed else width * len(sizes)
        self.tables = [self._create_table(size) for size in self.sizes]
        self.build()

    def _create_table(self, size: int | tuple[int, ...]) -> keras.layers.Layer:
        """Creates the unbuilt embedding layer of one feature field, of a class chosen by `size`.

        `(vocabulary size, 1, dimensions)` gives a `ContentEmbedding`, which projects frozen vectors
        such as text embeddings. A plain vocabulary size, or `(vocabulary size, number of values)`
        for a multi-valued field, gives a trainable Keras `Embedding`.
        """
        if isinstance(size, tuple) and len(size) == 3:
            num_rows, _, dimensions = size
            return ContentEmbedding(
                num_rows, dimensions, self.width, self.stddev, dtype=self.dtype_policy
            )
        return keras.layers.Embedding(
            input_dim=size[0] if isinstance(size, tuple) else size,
            output_dim=self.width,
            embeddings_initializer=create_normal_initializer(self.stddev),
            dtype=self.dtype_policy,
        )

    def set_content(self, vectors: Sequence[Tensor]) -> None:
        """Assigns the frozen vectors of the content fields, such as text or image embeddings.

        `vectors` has one array `[rows, dimensions]` for each content field, in field order.
        """
        content_tables = [table for table in self.tables if isinstance(table, ContentEmbedding)]
        for table, values in zip(content_tables, vectors, strict=True):
            table.embeddings.assign(values)

    def build(self, input_shape: Shape | None = None) -> None:
        """Creates the weights of each feature field's embedding table."""
        for table in self.tables:
            table.build()

    def call(self, ids: Tensor) -> Tensor:
        """Embeds each feature field in `ids`, and sums or concatenates the fields' embeddings.

        The last axis of `ids` holds the ids of all fields in order, with several for a multi-valued
        field. Raises a `ValueError` if its size is not `num_slots`, the fields' total id count.
        """
        if ids.shape[-1] != self.num_slots:
            raise ValueError(
                f"The last axis must hold {self.num_slots} ids, for fields of sizes {self.sizes}. "
                f"Received: shape={ids.shape}"
            )
        embeddings = []
        slot = 0
        for table, size in zip(self.tables, self.sizes, strict=True):
            if isinstance(size, Sequence) and len(size) == 2:
                embeddings.append(_embed_multi_valued(table, ids[..., slot : slot + size[1]]))
                slot += size[1]
            else:
                embeddings.append(table(ids[..., slot]))
                slot += 1
        if self.summed:
            return sum(embeddings[1:], start=embeddings[0])
        return ops.concatenate(embeddings, axis=-1)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {
            "sizes": self.sizes,
            "width": self.width,
            "summed": self.summed,
            "stddev": self.stddev,
        }


def _embed_multi_valued(table: keras.layers.Embedding, ids: Tensor) -> Tensor:
    """Pools the embeddings of a multi-valued feature's `ids` `[..., n]` into one vector.

    The result is the sum over the non-padding ids, divided by the square root of their count.
    """
    mask = ops.not_equal(ids, PADDING)
    embedding_sum = ops.sum(mask_padding(table(ids), mask), axis=-2)
    id_count = ops.sum(ops.cast(mask, embedding_sum.dtype), axis=-1, keepdims=True)
    return embedding_sum * ops.rsqrt(ops.maximum(id_count, 1))
