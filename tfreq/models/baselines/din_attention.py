"""DIN's local activation unit."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import Shape, check_positive, get_sequence_width
from tfreq.layers.common.dense import Linear
from tfreq.layers.ops.masking import Tensor

DICE_MOMENTUM = 0.9
DICE_EPSILON = 1e-8


class ActivationUnit(keras.layers.Layer):
    """The attention weight `MLP([q, x, q - x, q * x])` of each behavior x for each candidate q.

    The one hidden layer has the Dice activation, whose batch statistics exclude padding.

    Args:
        units: The width of the hidden layer.
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(units=units)
        self.units = units

    def build(self, history_shape: Shape) -> None:
        """Creates the attention MLP's two linear layers, and the weights of its Dice activation.

        Dice, DIN's variant of PReLU, has a learned slope, a moving mean and a moving variance.
        """
        self.hidden = Linear(self.units, dtype=self.dtype_policy)
        self.hidden.build((None, 4 * get_sequence_width(history_shape)))
        self.slope = self.add_weight((self.units,), "zeros", name="slope")
        self.moving_mean = self._add_moving_statistic("zeros", name="mean")
        self.moving_variance = self._add_moving_statistic("ones", name="variance")
        self.output_layer = Linear(1, dtype=self.dtype_policy)
        self.output_layer.build((None, self.units))

    def _add_moving_statistic(self, initializer: str, name: str) -> keras.Variable:
        """Adds a non-trainable float32 variable `[units]` for a moving mean or variance.

        In distributed training, each replica keeps its own value.
        """
        return self.add_weight(
            shape=(self.units,),
            initializer=initializer,
            trainable=False,
            autocast=False,
            aggregation="none",
            name=name,
        )

    def call(
        self, history: Tensor, candidates: Tensor, valid_mask: Tensor, training: bool = False
    ) -> Tensor:
        """Computes DIN's attention weight of each history event for each candidate, by an MLP.

        The result is `[B, C, L]`, with 0 at padding. No softmax is applied.

        Args:
            history: `[B, L, D]`.
            candidates: `[B, C, D]`.
            valid_mask: `[B, L]`, False at padding.
            training: Whether Dice uses and records the statistics of this batch.
        """
        candidate_kernel, behavior_kernel, difference_kernel, product_kernel = ops.split(
            self.hidden.kernel, 4
        )
        # For a fixed candidate, the layer is linear in x. That needs a quarter of the products.
        kernels = behavior_kernel - difference_kernel + candidates[..., None] * product_kernel
        offsets = ops.matmul(candidates, candidate_kernel + difference_kernel) + self.hidden.bias
        hidden = ops.einsum("bld,bcdu->bclu", history, kernels) + offsets[:, :, None]
        # Adding zeros broadcasts to the candidate axis.
        mask = ops.cast(valid_mask, hidden.dtype)[:, None] + ops.zeros_like(hidden[..., 0])
        activated = self._apply_dice(ops.reshape(hidden, (-1, self.units)), mask, training)
        return ops.reshape(self.output_layer(activated), ops.shape(mask)) * mask

    def _apply_dice(self, inputs: Tensor, mask: Tensor, training: bool) -> Tensor:
        """Applies Dice, DIN's PReLU with a sigmoid gate on the batch-normalized `inputs`.

        `inputs` is `[N, units]`. Training normalizes by the mean and variance of those N vectors
        where the flattened `mask` is 1, and updates the moving statistics, which inference uses.
        """
        values = ops.cast(inputs, "float32")
        if training:
            row_weights = ops.cast(ops.reshape(mask, (1, -1)), "float32")
            row_weights = row_weights / ops.maximum(ops.sum(row_weights), 1)
            mean = ops.matmul(row_weights, values)[0]
            variance = ops.matmul(row_weights, ops.square(values - mean))[0]
            _update_moving_average(self.moving_mean, mean)
            _update_moving_average(self.moving_variance, variance)
        else:
            mean = self.moving_mean
            variance = self.moving_variance
        standardized = (values - mean) * ops.rsqrt(variance + DICE_EPSILON)
        gate = ops.cast(ops.sigmoid(standardized), inputs.dtype)
        return inputs * (self.slope + gate * (1 - self.slope))


def _update_moving_average(average: keras.Variable, value: Tensor) -> None:
    """Updates the exponential moving `average` in place with `value`, at decay `DICE_MOMENTUM`."""
    average.assign(DICE_MOMENTUM * average + (1 - DICE_MOMENTUM) * value)
