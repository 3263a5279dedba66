"""A very large item embedding table in float16, which changes a score in its fourth digit."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tfreq.models import SequenceModel
from tfreq.tensors.constant_tables import create_constant_table, gather_rows


class HalfPrecisionTable:
    """A float16 copy of the item id embeddings of `model`, callable like its embedding layer."""

    def __init__(self, model: SequenceModel) -> None:
        self._model_tables = model.items.tables
        embeddings = tf.cast(self._model_tables[0].embeddings.value, "float16")
        self._embeddings = create_constant_table(embeddings, "float16")
        self.variables = [self._embeddings]

    def __call__(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the float32 embeddings `[..., width]` of `ids`."""
        return tf.cast(gather_rows(self._embeddings, ids), tf.float32)

    @contextlib.contextmanager
    def replace_embeddings(self) -> Iterator[None]:
        """Context manager in which the model reads a float16 copy of its item id embeddings.

        The model reads the float32 embeddings again on exit.
        """
        original_table = self._model_tables[0]
        self._model_tables[0] = self
        try:
            yield
        finally:
            self._model_tables[0] = original_table
