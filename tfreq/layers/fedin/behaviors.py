"""One history, normalized separately for each of C targets without making C copies."""

from typing import NamedTuple, Self

from keras import ops

from tfreq.layers.ops import fourier
from tfreq.layers.ops.masking import Tensor


class TransformedHistory(NamedTuple):
    """A history and its orthonormal spectra along time. Nothing here depends on a target."""

    values: Tensor  # [B, L, D], right-aligned, zero at padding
    mask: Tensor  # [B, 1, L]: 1 or 0, in the dtype of `values`
    spectrum: Tensor  # [B, 1, D, 2 * num_bins]
    mask_spectrum: Tensor  # [B, 1, 1, 2 * num_bins]

    @classmethod
    def from_values(cls, values: Tensor, mask: Tensor) -> Self:
        """Creates an instance that holds a history, its mask, and the FFT of each along time.

        `values` is `[batch, length, width]`, with zero padding in front, and `mask` is
        `[batch, length]`. Both transforms are real and orthonormal.
        """
        length = values.shape[1]
        mask = ops.cast(mask, values.dtype)[:, None]
        spectrum = fourier.compute_rfft(ops.transpose(values, (0, 2, 1)), length, orthonormal=True)
        mask_spectrum = fourier.compute_rfft(mask, length, orthonormal=True)
        return cls(values, mask, spectrum[:, None], mask_spectrum[:, None])


class Behaviors(NamedTuple):
    """A history that equals `values * scale[:, c] + shift[:, c]` for target c, except at padding.

    RevIN's statistics include the target, so each target has its own normalized history. Operations
    that are linear along time still run once, on `values`, and are then scaled and shifted.
    """

    history: TransformedHistory
    scale: Tensor  # [B, C, D]
    shift: Tensor  # [B, C, D]
    targets: Tensor  # [B, C, D]

    def compute_scores(self) -> Tensor:
        """Computes each target item's attention logit for each event of the history.

        The logits `[batch, targets, length]` are the scaled dot products of a target with the
        history as normalized for that target, `values * scale + shift`. They are 0 at padding.
        """
        query = self.targets * self.targets.shape[-1] ** -0.5
        offset = ops.sum(query * self.shift, axis=-1, keepdims=True) * self.history.mask
        return ops.einsum("bcd,bld->bcl", query * self.scale, self.history.values) + offset

    def apply_weights(self, weights: Tensor) -> Tensor:
        """Multiplies each event of the normalized history by its weight for each target item.

        The history is normalized separately for each target, as `values * scale + shift`. `weights`
        is `[batch, targets, length]`, and must be 0 at padding. The result is not summed over the
        events: it is `[batch, targets, length, width]`.
        """
        behaviors = self.history.values[:, None] * self.scale[:, :, None] + self.shift[:, :, None]
        return behaviors * weights[..., None]

    def compute_spectrum(self) -> Tensor:
        """Computes the Fourier spectrum along time of the normalized history, for each target item.

        Instance normalization gives each target its own scale and shift of the history. They are
        applied to a precomputed orthonormal real FFT, so no new transform runs. The result is
        `[batch, targets, width, 2 * num_bins]`: the real parts, then the imaginary parts.
        """
        scaled = self.history.spectrum * self.scale[..., None]
        return scaled + self.history.mask_spectrum * self.shift[..., None]
