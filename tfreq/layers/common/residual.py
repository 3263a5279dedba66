"""Layer normalization, and the residual connection of a post-norm block."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import Shape
from tfreq.layers.common.dropout import HashDropout
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.masking import Tensor


@keras.saving.register_keras_serializable(package="tfreq")
class LayerNorm(keras.layers.Layer):
    """Layer normalization of the last axis, computed in float32.

    Keras's `LayerNormalization` first broadcasts its scale and shift to the full shape, which costs
    a sixth of a training step on a CPU. This form is also the one that onnxruntime fuses into one
    kernel.

    Args:
        epsilon: Added to the variance.
    """

    def __init__(self, epsilon: float = 1e-12, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        """Creates the scale `gamma` and the shift `beta`."""
        self.gamma = self.add_weight(input_shape[-1:], "ones", autocast=False, name="gamma")
        self.beta = self.add_weight(input_shape[-1:], "zeros", autocast=False, name="beta")

    def call(self, inputs: Tensor) -> Tensor:
        """Normalizes the last axis of `inputs`, and keeps their dtype."""
        values = ops.cast(inputs, "float32")
        centered = values - ops.mean(values, axis=-1, keepdims=True)
        variance = ops.mean(ops.square(centered), axis=-1, keepdims=True)
        normalized = centered * ops.rsqrt(variance + self.epsilon)
        return ops.cast(normalized * self.gamma + self.beta, inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {"epsilon": self.epsilon}


@keras.saving.register_keras_serializable(package="tfreq")
class AddAndNorm(StoredKeysMixin, keras.layers.Layer):
    """A post-norm residual connection: `LayerNorm(inputs + Dropout(update))`.

    Args:
        dropout: The dropout rate of the update.
        epsilon: Added to the variance in the normalization.
    """

    dropout_layer = StoredAs("drop")

    def __init__(self, dropout: float = 0.0, epsilon: float = 1e-12, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dropout = dropout
        self.epsilon = epsilon
        self.supports_masking = True

    def build(self, inputs_shape: Shape) -> None:
        """Creates the dropout and normalization layers."""
        self.dropout_layer = HashDropout(self.dropout, dtype=self.dtype_policy)
        self.norm = LayerNorm(self.epsilon, dtype=self.dtype_policy)
        self.norm.build((None, inputs_shape[-1]))

    def call(self, inputs: Tensor, update: Tensor, training: bool = False) -> Tensor:
        """Adds `update`, after dropout, to `inputs` of the same shape, and normalizes the sum."""
        return self.norm(inputs + self.dropout_layer(update, training=training))

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {"dropout": self.dropout, "epsilon": self.epsilon}
