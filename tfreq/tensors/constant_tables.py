"""Lookup tables that a graph reads beside the model's weights."""

import keras
import numpy as np
import tensorflow as tf

# The variable name of every such table.
CONSTANT_TABLE_NAME = "constant"


def create_constant_table(values: np.ndarray | tf.Tensor, dtype: str) -> keras.Variable:
    """Creates a non-trainable table, which an export stores with the weights, not in the graph."""
    return keras.Variable(
        tf.convert_to_tensor(values, dtype), dtype=dtype, trainable=False, name=CONSTANT_TABLE_NAME
    )


def gather_rows(table: keras.Variable, indices: tf.Tensor | slice) -> tf.Tensor:
    """Returns the rows of `table` at `indices`. `slice(None)` returns it whole, without a copy."""
    if isinstance(indices, slice):
        return table.value if indices == slice(None) else table.value[indices]
    # Without the identity, TensorFlow would copy the table for each later read of all of it.
    return tf.gather(tf.identity(table.value), indices)
