"""The base class of HyTiFRec's frequency filters."""

from typing import Any

from keras import ops

from tfreq.layers.common.checks import (
    Shape,
    check_length,
    check_positive,
    get_sequence_width,
    resolve_max_length,
)
from tfreq.layers.common.dense import create_normal_initializer
from tfreq.layers.common.sequence_layer import SequenceLayer
from tfreq.layers.ops import fourier
from tfreq.layers.ops.masking import Tensor, mask_padding
from tfreq.layers.ops.packing import Packing, gather_newest


class HybridFilter(SequenceLayer):
    """A circular filter with a learned residual: `f + alpha * (x - f)`.

    Here `f = irfft(response * rfft(x))` along time. Subclasses define `compute_frequency_response`.

    Args:
        max_length: The period of the transform. It defaults to the length of the build shape.
        use_residual: Whether to add the residual. If False, the output is `f`.
    """

    # Whether each channel has its own alpha, or all share one.
    has_alpha_per_channel = True

    def __init__(
        self, max_length: int | None = None, use_residual: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_positive(max_length=max_length)
        self.max_length = max_length
        self.use_residual = use_residual
        self.supports_masking = True

    def compute_frequency_response(self) -> Tensor:
        """Returns the filter's complex gain for each frequency bin. A subclass must override it.

        The shape is `[width or 1, 2 * num_bins]`: the real parts, then the imaginary parts.
        """
        raise NotImplementedError

    def build(self, input_shape: Shape) -> None:
        """Sets the FFT length `period`, and creates the residual's weight if `use_residual` is set.

        The residual is the part of the input that the filter removes. It is added back to the
        output, multiplied by the square of the trainable weight `sqrt_alpha`.
        """
        self.width = get_sequence_width(input_shape)
        self.period = resolve_max_length(self.max_length, input_shape)
        if self.use_residual:
            self.sqrt_alpha = self.add_weight(
                shape=(self.width if self.has_alpha_per_channel else 1,),
                initializer=create_normal_initializer(stddev=1.0),
                name="sqrt_alpha",
            )

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        packing: Packing | None = None,
        newest_only: bool = False,
    ) -> Tensor:
        """Filters each history along time in the frequency domain, reading padding as zeros.

        Raises a `ValueError` if `inputs` is longer than the FFT length `period`. With
        `use_residual`, the part that the filter removes is added back with a learned weight. The
        output has the shape of `inputs`, `[batch, length, width]`, or is `[batch, width]` with
        `newest_only`, which computes only each history's newest position. With `packing` (sequence
        packing), each tensor row of `inputs` holds several histories.
        """
        check_length(inputs.shape, self.period)
        inputs = mask_padding(inputs, mask)
        response = ops.cast(self.compute_frequency_response(), self.compute_dtype)
        if newest_only:
            newest_inputs = gather_newest(inputs, packing)
            return self._add_residual(newest_inputs, self._filter_newest(inputs, response, packing))
        filtered = filter_histories(inputs, response, self.period, packing)
        return mask_padding(self._add_residual(inputs, filtered), mask)

    def _add_residual(self, inputs: Tensor, filtered: Tensor) -> Tensor:
        """Adds back the part of `inputs` that the filter removed, with the learned weight alpha.

        Returns `filtered + alpha * (inputs - filtered)`, or `filtered` if `use_residual` is False.
        Alpha is the square of the trainable `sqrt_alpha`.
        """
        if not self.use_residual:
            return filtered
        return filtered + ops.square(self.sqrt_alpha) * (inputs - filtered)

    def _filter_newest(self, inputs: Tensor, response: Tensor, packing: Packing | None) -> Tensor:
        """Computes the filter's output `[batch, width]` at each history's newest position only.

        It is the sum of `inputs` over time, weighted by the impulse response of the frequency
        response `response`. With `packing` (sequence packing), each tensor row of `inputs` holds
        several histories.
        """
        impulse_response = fourier.compute_impulse_response(response, self.period)
        if packing:
            weights = ops.take(impulse_response, packing.reverse_positions, axis=0)
            return packing.sum_histories(inputs * weights)
        weights = ops.flip(impulse_response[: ops.shape(inputs)[1]], axis=0)
        return ops.sum(inputs * weights, axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Returns the output shape, which equals the input shape."""
        return input_shape

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {
            "max_length": self.max_length,
            "use_residual": self.use_residual,
        }


def filter_histories(
    inputs: Tensor, response: Tensor, period: int, packing: Packing | None
) -> Tensor:
    """Computes `irfft(response * rfft(history))` along time for each history in `inputs`.

    `response` is the filter's frequency response, and `period` is the FFT length. With `packing`
    (sequence packing), each tensor row of `inputs` holds several histories. Padding must be zero.
    The result has the shape of `inputs`.
    """
    if not packing:
        return fourier.filter_sequence(inputs, response, period)
    if response.shape[0] > 1:
        return packing.map_histories(
            lambda histories: fourier.filter_sequence(histories, response, period), inputs
        )
    # All channels share one matrix, so masking it for each packed row avoids unpacking.
    matrix = fourier.build_convolution_matrix(response, period, packing.row_length)[:, :, 0]
    return ops.matmul(packing.create_same_history_mask(inputs.dtype) * matrix, inputs)
