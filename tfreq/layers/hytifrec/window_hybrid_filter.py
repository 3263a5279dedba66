"""HyTiFRec's band-pass filter."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfreq.layers.common.checks import Shape
from tfreq.layers.hytifrec.hybrid_filter import HybridFilter
from tfreq.layers.ops import fourier
from tfreq.layers.ops.masking import Tensor

# The gain of a learned edge goes from 12% to 88% between its two adjacent bins.
EDGE_STEEPNESS = 4.0
# Bins per unit of `edge_offsets`. Adam's step of about 1e-3 would move an unscaled edge too slowly.
EDGE_OFFSET_SCALE = 10.0


@keras.saving.register_keras_serializable(package="tfreq")
class WindowHybridFilter(HybridFilter):
    """A band-pass filter with a learned residual (HyTiFRec, equations 11 to 14).

    With `f` the component of `x` in the frequency bins `U <= k < V` along time, the output is
    `f + beta * (x - f)`, where `beta` is learned for each channel. The layer is not causal.

    The input and the output are `[B, L, D]`. Padding, on either side, is read as zeros, and the
    output is zero there.

    Args:
        window: The bins `(U, V)`, out of `max_length // 2 + 1`. The default is a low-pass filter.
        max_length: The period of the transform. It defaults to the length of the build shape.
            Shorter inputs are aligned to its end, and longer ones raise a `ValueError`.
        use_residual: Whether to add the residual. If False, the output is `f`.
        learn_window: Whether the band has soft, learned edges. They start at `window`.

    Call arguments:
        inputs: `[B, L, D]`, or a list or ragged tensor of sequences.
        mask: `[B, L]`, False at padding. It defaults to the Keras mask of `inputs`.
        packing, newest_only: As for `HyTiFBlock`.

    Example:
        >>> WindowHybridFilter(window=(0, 2))(keras.random.normal((4, 10, 16))).shape
        TensorShape([4, 10, 16])
    """

    def __init__(
        self,
        window: Sequence[float] = (0, 3),
        max_length: int | None = None,
        use_residual: bool = True,
        learn_window: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_length, use_residual, **kwargs)
        check_window(window)
        self.window = tuple(window)
        self.learn_window = learn_window

    def build(self, input_shape: Shape) -> None:
        """Sets the band-pass filter's FFT length, and creates its optional trainable weights.

        `use_residual` adds a weight for adding the filtered-out signal back, and `learn_window`
        adds an offset for each of the two cutoff frequencies. Raises a `ValueError` if the pass
        band `window` starts beyond the last frequency bin.
        """
        super().build(input_shape)
        num_bins = fourier.count_bins(self.period)
        if self.window[0] >= num_bins:
            raise ValueError(
                f"window={self.window} contains none of the {num_bins} frequency bins "
                f"of max_length={self.period}."
            )
        if self.learn_window:
            self.edge_offsets = self.add_weight((2,), "zeros", autocast=False, name="edge_offsets")

    def compute_edges(self) -> Tensor:
        """Returns the learned lower and upper cutoffs of the pass band, in frequency bins.

        They are the initial `window` plus `EDGE_OFFSET_SCALE` times the trained offsets, which
        exist only if `learn_window` is set.
        """
        return EDGE_OFFSET_SCALE * self.edge_offsets + np.array(self.window, "float32")

    def compute_frequency_response(self) -> Tensor:
        """Returns the band-pass filter's gain for each frequency bin, which all channels share.

        It is 1 inside the band and 0 outside, with sigmoid edges if `learn_window` is set. The
        shape is `[1, 2 * num_bins]`: the real parts, then the imaginary parts, which are zero.
        """
        if not self.learn_window:
            return fourier.create_band_response(self.window, self.period)
        bin_centers = np.arange(fourier.count_bins(self.period), dtype="float32") + 0.5
        above_edges = ops.sigmoid(EDGE_STEEPNESS * (bin_centers - self.compute_edges()[:, None]))
        gain = above_edges[:1] * (1 - above_edges[1:])
        return ops.concatenate([gain, ops.zeros_like(gain)], axis=1)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {"window": self.window, "learn_window": self.learn_window}


def check_window(window: Sequence[float]) -> None:
    """Raises a `ValueError` unless `window` is a valid pass band of a band-pass filter.

    That is a pair `(start, stop)` of frequency bins with `0 <= start < stop`.
    """
    if len(window) != 2 or not 0 <= window[0] < window[1]:
        raise ValueError(f"`window` must be (U, V) with 0 <= U < V. Received: {window=}")
