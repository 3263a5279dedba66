"""Reversible instance normalization."""

from typing import Any, NamedTuple

import keras
from keras import ops

from tfreq.layers.common.checks import Shape, get_sequence_width
from tfreq.layers.common.sequence_layer import SequenceLayer
from tfreq.layers.ops.masking import Tensor, mask_padding, resolve_mask


class Moments(NamedTuple):
    """The mean and variance of each sequence and channel over its valid positions, in float32."""

    centered: Tensor  # [B, L, D]: the sequence minus its mean, zero at padding
    length: Tensor  # [B, 1, 1]: the number of valid positions
    mean: Tensor  # [B, 1, D]
    variance: Tensor  # [B, 1, D]


@keras.saving.register_keras_serializable(package="tfreq")
class RevIN(SequenceLayer):
    """Reversible instance normalization (Kim et al., ICLR 2022).

    The layer computes `gamma * (x - mean) / std + beta`, with learned `gamma` and `beta`. The
    statistics are those of each sequence and channel over the valid positions, and have no
    gradient.

    The input is `[B, L, D]`. The outputs are the normalized sequence `[B, L, D]`, which is zero at
    padding, and the statistics `[B, 2, D]` (mean, std), which `inverse` takes.

    Args:
        epsilon: Added to the variance.

    Call arguments:
        inputs: `[B, L, D]`, or a list or ragged tensor of sequences.
        mask: `[B, L]`, False at padding. It defaults to the Keras mask of `inputs`.
        statistics: If set, the call denormalizes `inputs`, as `inverse` does.

    Example:
        >>> revin = RevIN()
        >>> inputs = keras.random.normal((4, 10, 16))
        >>> normalized, statistics = revin(inputs)
        >>> bool(ops.max(ops.abs(revin.inverse(normalized, statistics) - inputs)) < 1e-5)
        True
    """

    def __init__(self, epsilon: float = 1e-5, **kwargs: Any) -> None:
        # The statistics stay in float32 under mixed precision.
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        if epsilon <= 0:
            raise ValueError(f"`epsilon` must be positive. Received: {epsilon=}")
        self.epsilon = epsilon
        self.supports_masking = True

    def build(self, inputs_shape: Shape) -> None:
        """Creates the scale `gamma` and the shift `beta`."""
        width = get_sequence_width(inputs_shape)
        self.gamma = self.add_weight((width,), "ones", autocast=False, name="gamma")
        self.beta = self.add_weight((width,), "zeros", autocast=False, name="beta")

    def call(
        self, inputs: Tensor, mask: Tensor | None = None, statistics: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Instance-normalizes `inputs` over time, or reverses that if `statistics` is passed.

        Without `statistics`, returns the normalized sequence, which is zero at padding, and each
        channel's mean and standard deviation `[batch, 2, width]`. With them, returns only the
        denormalized sequence.
        """
        if statistics is not None:
            mean, std = ops.split(statistics, 2, axis=1)
            unshifted = ops.cast(inputs, "float32") - self.beta
            standardized = unshifted / (self.gamma + self.epsilon**2)
            return ops.cast(standardized * std + mean, self.compute_dtype)
        moments = compute_moments(inputs, mask)
        std = ops.sqrt(moments.variance + self.epsilon)
        normalized = mask_padding(moments.centered * (self.gamma / std) + self.beta, mask)
        statistics = ops.concatenate([moments.mean, std], axis=1)
        return ops.cast(normalized, self.compute_dtype), statistics

    def inverse(self, inputs: Tensor, statistics: Tensor) -> Tensor:
        """Reverses the instance normalization of `inputs` `[batch, any length, width]`.

        `statistics` `[batch, 2, width]` is each channel's mean and standard deviation, which the
        layer returned when it normalized.
        """
        return self(inputs, statistics=statistics)

    def normalize_with_targets(
        self, moments: Moments, targets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Instance-normalizes a history and each of C target items, with their joint statistics.

        The mean and standard deviation are over the history's events plus that one target. For
        target c, the normalized history is `moments.centered * scale[:, c] + shift[:, c]` at its
        valid positions, so all targets share one pass over the history.

        Args:
            moments: The moments of the history.
            targets: `[B, C, D]`.

        Returns:
            `scale`, `shift` and the normalized targets, each `[B, C, D]`, and the statistics
            `[B * C, 2, D]`.
        """
        length = moments.length
        targets = ops.cast(targets, "float32")
        # Welford's update of the history's moments by one more value.
        mean_delta = (ops.stop_gradient(targets) - moments.mean) / (length + 1)
        mean = moments.mean + mean_delta
        variance = length * (moments.variance / (length + 1) + mean_delta * mean_delta)
        std = ops.sqrt(variance + self.epsilon)

        scale = self.gamma / std
        shift = self.beta - mean_delta * scale
        normalized_targets = (targets - mean) * scale + self.beta
        statistics = ops.reshape(ops.stack([mean, std], axis=2), (-1, 2, targets.shape[-1]))
        return (
            ops.cast(scale, self.compute_dtype),
            ops.cast(shift, self.compute_dtype),
            ops.cast(normalized_targets, self.compute_dtype),
            statistics,
        )

    def compute_output_shape(
        self, inputs_shape: Shape, statistics_shape: Shape | None = None
    ) -> Shape | tuple[Shape, Shape]:
        """Returns the shapes of the layer's outputs.

        When it normalizes, they are `inputs_shape` and `[batch, 2, width]` for the mean and
        standard deviation. With a `statistics_shape` it denormalizes, and the result is only
        `inputs_shape`.
        """
        if statistics_shape:
            return inputs_shape
        batch_size, _, width = inputs_shape
        return inputs_shape, (batch_size, 2, width)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> list[Tensor | None]:
        """Returns the Keras masks of the layer's two outputs, `[previous_mask, None]`.

        The normalized sequence keeps its padding mask. Its mean and standard deviation have none.
        """
        return [previous_mask, None]

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {"epsilon": self.epsilon}


def compute_moments(sequence: Tensor, mask: Tensor | None) -> Moments:
    """Computes each channel's mean and variance over the valid positions of each sequence.

    `sequence` is `[batch, length, width]`. The float32 result also holds the mean-centered sequence
    and the number of valid positions. The mean and the variance have no gradient.
    """
    float_mask = ops.cast(resolve_mask(sequence, mask), "float32")[:, None]
    length = ops.sum(float_mask, axis=2, keepdims=True)
    mean_weights = float_mask / ops.maximum(length, 1)
    values = ops.cast(sequence, "float32")
    mean = ops.stop_gradient(ops.matmul(mean_weights, values))
    centered = mask_padding(values - mean, mask)
    variance = ops.stop_gradient(ops.matmul(mean_weights, centered * centered))
    return Moments(centered, length, mean, variance)
