"""Linear layers, a multilayer perceptron, and their initializer and activation."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import Shape
from tfreq.layers.common.dropout import HashDropout
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.masking import Tensor, apply_in_float32


def create_normal_initializer(stddev: float = 0.02) -> keras.Initializer:
    """Returns a zero-mean normal initializer."""
    return keras.initializers.RandomNormal(stddev=stddev)


def apply_gelu(inputs: Tensor) -> Tensor:
    """Applies the exact GELU through `erf`. Keras's own uses `erfc`, which ONNX lacks."""
    return apply_in_float32(lambda x: 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5))), inputs)


def apply_affine(inputs: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Computes `inputs @ kernel + bias` as one 2D product, which is faster than a batched one."""
    outputs = ops.matmul(ops.reshape(inputs, (-1, kernel.shape[0])), kernel) + bias
    return ops.reshape(outputs, (*ops.shape(inputs)[:-1], kernel.shape[1]))


@keras.saving.register_keras_serializable(package="tfreq")
class Linear(keras.layers.Dense):
    """A `Dense` layer without an activation, computed by `apply_affine`."""

    def call(self, inputs: Tensor) -> Tensor:
        """Projects the last axis of `inputs` to `units` channels."""
        return apply_affine(inputs, self.kernel, self.bias)


def build_linear(input_width: int, units: int, policy: keras.DTypePolicy) -> Linear:
    """Returns a built `Linear` layer whose kernel is drawn with standard deviation 0.02."""
    layer = Linear(units, kernel_initializer=create_normal_initializer(), dtype=policy)
    layer.build((None, input_width))
    return layer


@keras.saving.register_keras_serializable(package="tfreq")
class MLP(StoredKeysMixin, keras.layers.Layer):
    """Linear layers along the last axis, with ReLU and dropout between them.

    Args:
        units: The output width of each layer.
        dropout: The dropout rate after each hidden layer.
    """

    dropout_layer = StoredAs("drop")

    def __init__(self, units: Sequence[int], dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = tuple(units)
        self.dropout = dropout
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        """Creates the linear layers and the dropout layer."""
        self.linears = [Linear(units, dtype=self.dtype_policy) for units in self.units]
        input_widths = (input_shape[-1], *self.units[:-1])
        for linear, input_width in zip(self.linears, input_widths, strict=True):
            linear.build((None, input_width))
        self.dropout_layer = HashDropout(self.dropout, dtype=self.dtype_policy)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        """Applies the MLP to `inputs` `[..., width]`, and returns `[..., units[-1]]`.

        ReLU and, in training, dropout follow every linear layer but the last.
        """
        hidden = ops.reshape(inputs, (-1, inputs.shape[-1]))
        for linear in self.linears[:-1]:
            hidden = self.dropout_layer(ops.relu(linear(hidden)), training=training)
        outputs = self.linears[-1](hidden)
        return ops.reshape(outputs, (*ops.shape(inputs)[:-1], self.units[-1]))

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {"units": self.units, "dropout": self.dropout}
