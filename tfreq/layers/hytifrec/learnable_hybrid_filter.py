"""HyTiFRec's filter with a learned frequency response."""

import keras

from tfreq.layers.common.checks import Shape
from tfreq.layers.common.dense import create_normal_initializer
from tfreq.layers.hytifrec.hybrid_filter import HybridFilter
from tfreq.layers.ops import fourier
from tfreq.layers.ops.masking import Tensor


@keras.saving.register_keras_serializable(package="tfreq")
class LearnableHybridFilter(HybridFilter):
    """A learned complex weight for each frequency and channel (HyTiFRec, equations 7 to 10).

    With `f = irfft(K * rfft(x))` along time, the output is `f + alpha * (x - f)`, where `alpha` is
    learned for each channel. The layer is not causal.

    The input and the output are `[B, L, D]`. Padding, on either side, is read as zeros, and the
    output is zero there.

    Args:
        max_length: The period of the transform. It defaults to the length of the build shape.
            Shorter inputs are aligned to its end, and longer ones raise a `ValueError`.
        use_residual: Whether to add the residual. If False, the output is `f`.

    Call arguments:
        inputs: `[B, L, D]`, or a list or ragged tensor of sequences.
        mask: `[B, L]`, False at padding. It defaults to the Keras mask of `inputs`.
        packing, newest_only: As for `HyTiFBlock`.

    Example:
        >>> LearnableHybridFilter(max_length=50)(keras.random.normal((4, 10, 16))).shape
        TensorShape([4, 10, 16])
    """

    def build(self, input_shape: Shape) -> None:
        """Creates `kernel`, the trainable complex gain of each channel and frequency bin.

        With `use_residual`, it also creates the weight that adds the filtered-out signal back.
        """
        super().build(input_shape)
        self.kernel = self.add_weight(
            shape=(self.width, 2 * fourier.count_bins(self.period)),
            initializer=create_normal_initializer(),
            name="kernel",
        )

    def compute_frequency_response(self) -> Tensor:
        """Returns the learned complex gain of each channel and frequency bin.

        The shape is `[width, 2 * num_bins]`: the real parts, then the imaginary parts.
        """
        return self.kernel
