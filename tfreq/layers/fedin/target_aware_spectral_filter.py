"""FEDIN's frequency branch."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfreq.layers.common.checks import Shape, check_length, check_positive, resolve_max_length
from tfreq.layers.common.dense import MLP
from tfreq.layers.common.target_layer import (
    TargetLayer,
    ensure_candidate_axis,
    get_common_width,
    unflatten_like_target,
)
from tfreq.layers.fedin.behaviors import Behaviors, TransformedHistory
from tfreq.layers.fedin.complex_dense import ComplexDense
from tfreq.layers.ops import fourier
from tfreq.layers.ops.masking import Tensor, align_right


@keras.saving.register_keras_serializable(package="tfreq")
class TargetAwareSpectralFilter(TargetLayer):
    """FEDIN's frequency branch, with its gate (equations 2 to 5).

        w      = softmax(|rfft(history @ target / sqrt(D))|)
        z      = (1 + boost * w) * rfft(history)
        output = sigmoid(MLP(w)) * irfft(ComplexMLP(z))

    The transforms of the history are orthonormal. The complex MLP runs along the frequency axis,
    and all channels share it.

    A history `[B, L, D]` and a target `[B, D]` give `[B, num_interests, D]`. Targets `[B, C, D]`
    give `[B, C, num_interests, D]`. Padding may be on either side.

    Args:
        num_interests: The number of output vectors, which is the length of the inverse transform.
        hidden_units: The hidden widths of the complex MLP, in complex numbers.
        gate_units: The hidden width of the gate.
        boost: The weight of `w` in `z`. None gives `z = w * rfft(history)`, as in the paper.
        max_length: The period of the transform. It defaults to the length of the build shape.
        use_target: If False, a learned complex filter replaces `w` in `z` ("w/o Freq-Domain TA").
        use_gate: Whether to apply the gate. False is the ablation "w/o Freq-Domain Scaling".

    Call arguments:
        history: `[B, L, D]`, or a list or ragged tensor of sequences.
        target: `[B, D]` or `[B, C, D]`.
        mask: `[B, L]`, False at padding. It defaults to the Keras mask of `history`.

    Example:
        >>> history = keras.random.normal((2, 10, 16))
        >>> target = keras.random.normal((2, 16))
        >>> TargetAwareSpectralFilter()(history, target).shape
        TensorShape([2, 5, 16])
    """

    def __init__(
        self,
        num_interests: int = 5,
        hidden_units: Sequence[int] = (32, 32),
        gate_units: int = 64,
        boost: float | None = 0.4,
        max_length: int | None = None,
        use_target: bool = True,
        use_gate: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(num_interests=num_interests, gate_units=gate_units, max_length=max_length)
        check_positive(hidden_units=min(hidden_units, default=None))
        self.num_interests = num_interests
        self.hidden_units = tuple(hidden_units)
        self.gate_units = gate_units
        self.boost = boost
        self.max_length = max_length
        self.use_target = use_target
        self.use_gate = use_gate

    def build(self, history_shape: Shape, target_shape: Shape) -> None:
        """Sets the FFT length, and creates the complex-valued MLP that reads the filtered spectrum.

        If `use_target` is False, it also creates a learned frequency filter that all target items
        share. If `use_gate` is True, it creates the MLP of a sigmoid gate on the layer's output.
        """
        width = get_common_width(history_shape, target_shape)
        policy = self.dtype_policy
        self.period = resolve_max_length(self.max_length, history_shape)
        num_bins = fourier.count_bins(self.period)

        hidden_layers = [ComplexDense(units, "relu", dtype=policy) for units in self.hidden_units]
        output_layer = ComplexDense(fourier.count_bins(self.num_interests), dtype=policy)
        self.complex_mlp = [*hidden_layers, output_layer]
        for layer, num_inputs in zip(self.complex_mlp, (num_bins, *self.hidden_units), strict=True):
            layer.build((None, 2 * num_inputs))
        if not self.use_target:
            all_pass = np.tile(np.repeat([1.0, 0.0], num_bins), (width, 1))
            self.fixed_filter = self.add_weight(
                shape=all_pass.shape,
                initializer=lambda _, dtype: ops.cast(all_pass, dtype),
                name="fixed_filter",
            )
        if self.use_gate:
            self.gate = MLP((self.gate_units, 1), dtype=policy)
            self.gate.build((None, num_bins))

    def compute_outputs(
        self, history: Tensor, mask: Tensor, target: Tensor, training: bool
    ) -> Tensor:
        """Runs FEDIN's frequency-domain branch on `history`, without instance normalization.

        Returns `num_interests` interest vectors for each `target` item:
        `[batch, num_interests, width]`, or `[batch, candidates, num_interests, width]`. Raises a
        `ValueError` if `history` is longer than the layer's maximum length.
        """
        check_length(history.shape, self.period)
        history, mask = align_right(history, mask, self.period)
        targets = ensure_candidate_axis(target)
        behaviors = Behaviors(
            history=TransformedHistory.from_values(history, mask),
            scale=ops.ones_like(targets),
            shift=ops.zeros_like(targets),
            targets=targets,
        )
        interests = self.extract_interests(behaviors, behaviors.compute_scores())
        return unflatten_like_target(interests, target)

    def extract_interests(self, behaviors: Behaviors, scores: Tensor) -> Tensor:
        """Filters the history in the frequency domain, to get interest vectors for each target.

        `scores` `[batch, targets, length]` are the attention logits of the targets for the history
        `behaviors`. The softmax of their amplitude spectrum weights the frequency bins of the
        history, unless `use_target` is False. The gain is `1 + boost * softmax`, or the softmax
        alone if `boost` is None. A complex MLP, an inverse FFT and an optional sigmoid gate, which
        reads that softmax, then give `[batch * targets, num_interests, width]`.
        """
        score_spectrum = fourier.compute_rfft(ops.cast(scores, "float32"), self.period)
        bin_weights = ops.softmax(fourier.compute_amplitude(score_spectrum))
        bin_weights = ops.cast(bin_weights, self.compute_dtype)

        spectrum = self._filter_spectrum(behaviors.compute_spectrum(), bin_weights)
        width = spectrum.shape[2]
        spectrum = ops.reshape(spectrum, (-1, spectrum.shape[-1]))
        for layer in self.complex_mlp:
            spectrum = layer(spectrum)

        interests = fourier.compute_irfft(spectrum, self.num_interests, orthonormal=True)
        interests = ops.reshape(interests, (-1, width, self.num_interests))
        interests = ops.transpose(interests, (0, 2, 1))
        if not self.use_gate:
            return interests
        return interests * ops.reshape(ops.sigmoid(self.gate(bin_weights)), (-1, 1, 1))

    def _filter_spectrum(self, spectrum: Tensor, bin_weights: Tensor) -> Tensor:
        """Multiplies each frequency bin of the history's `spectrum` by a gain, and keeps the shape.

        `bin_weights` has each target item's attention weight for each bin. The gain is
        `1 + self.boost * bin_weights`, or `bin_weights` if `self.boost` is None. If
        `self.use_target` is False, `bin_weights` is ignored, and the gain is a learned complex
        filter that all target items share.
        """
        if not self.use_target:
            return fourier.multiply_spectra(spectrum, ops.cast(self.fixed_filter, spectrum.dtype))
        gain = bin_weights if self.boost is None else 1 + self.boost * bin_weights
        return spectrum * ops.concatenate([gain, gain], axis=-1)[:, :, None]

    def compute_output_shape(self, history_shape: Shape, target_shape: Shape) -> Shape:
        """Returns the shape of the interest vectors: `[..., num_interests, width]`.

        The other axes are those of `target_shape`, `[batch]` or `[batch, candidates]`.
        """
        return (*target_shape[:-1], self.num_interests, target_shape[-1])

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {
            "num_interests": self.num_interests,
            "hidden_units": self.hidden_units,
            "gate_units": self.gate_units,
            "boost": self.boost,
            "max_length": self.max_length,
            "use_target": self.use_target,
            "use_gate": self.use_gate,
        }
