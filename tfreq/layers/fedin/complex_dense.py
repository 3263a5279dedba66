"""A dense layer on complex numbers."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import Shape, check_positive
from tfreq.layers.common.dense import apply_affine
from tfreq.layers.ops.masking import Tensor


@keras.saving.register_keras_serializable(package="tfreq")
class ComplexDense(keras.layers.Layer):
    """A dense layer `z @ W + b` on complex numbers (Trabelsi et al., ICLR 2018).

    A stack of these layers is a complex MLP.

    The input is `[..., 2 * n]` and the output `[..., 2 * units]`. The last axis holds the real
    parts and then the imaginary parts, as `keras.ops.concatenate(keras.ops.rfft(x), -1)` does.

    Args:
        units: The number of complex outputs.
        activation: The activation, applied to the real and the imaginary parts separately.

    Example:
        >>> spectrum = ops.concatenate(ops.rfft(keras.random.normal((4, 10))), -1)
        >>> ComplexDense(3, activation="relu")(spectrum).shape
        TensorShape([4, 6])
    """

    def __init__(
        self, units: int, activation: str | Callable[[Tensor], Tensor] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_positive(units=units)
        self.units = units
        self.activation = keras.activations.get(activation)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        """Creates the real and imaginary kernels and the bias.

        Raises a `ValueError` if the size of the last axis of `input_shape` is odd or unknown.
        """
        input_width = input_shape[-1]
        if input_width is None or input_width % 2:
            raise ValueError(
                "The last axis must hold the real parts and then as many imaginary parts. "
                f"Received: shape={input_shape}"
            )
        self.real_kernel = self._add_kernel(input_width // 2, name="real_kernel")
        self.imaginary_kernel = self._add_kernel(input_width // 2, name="imaginary_kernel")
        self.bias = self.add_weight((2 * self.units,), "zeros", name="bias")

    def _add_kernel(self, num_inputs: int, name: str) -> keras.Variable:
        """Adds a weight `[num_inputs, units]`: the real or imaginary part of the complex kernel.

        Its initial variance is half that of Glorot initialization, so the two parts sum to it.
        """
        initializer = keras.initializers.VarianceScaling(0.5, "fan_avg", "uniform")
        return self.add_weight((num_inputs, self.units), initializer, name=name)

    def call(self, inputs: Tensor) -> Tensor:
        """Computes `activation(inputs @ W + b)` on complex numbers, as one real matrix product.

        The last axis of `inputs` and of the result holds the real parts, then the imaginary parts.
        """
        real_rows = ops.concatenate([self.real_kernel, self.imaginary_kernel], axis=1)
        imaginary_rows = ops.concatenate([-self.imaginary_kernel, self.real_kernel], axis=1)
        kernel = ops.concatenate([real_rows, imaginary_rows], axis=0)
        return self.activation(apply_affine(inputs, kernel, self.bias))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Returns the output shape `[..., 2 * units]`."""
        return (*input_shape[:-1], 2 * self.units)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {
            "units": self.units,
            "activation": keras.activations.serialize(self.activation),
        }
