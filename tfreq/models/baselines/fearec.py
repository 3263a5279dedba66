"""The FEARec baseline for next-item prediction."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import check_fraction
from tfreq.layers.ops import fourier
from tfreq.layers.ops.masking import Tensor
from tfreq.models.baselines.duorec import ContrastiveModel
from tfreq.models.baselines.fearec_block import FEABlock, compute_block_band
from tfreq.utils.ids import FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class FEARec(ContrastiveModel):
    """Attention in frequency bands and over time lags, with DuoRec's loss (Du et al., 2023).

    Args:
        num_blocks: The number of encoder blocks.
        num_heads: The number of attention heads.
        dropout: The dropout rate.
        band_ratio: The fraction of the frequency bins that each block reads.
        gamma: The weight of the time-domain attention. The lag attention has `1 - gamma`.
        lag_factor: The `lag_factor * ln(max_length)` lags with the highest correlation are used.
        contrast_weight: The weight of the contrastive loss.
        temperature: The temperature of that loss.
        spectral_weight: The weight of the distance between the spectra of a contrastive pair.

    Example:
        >>> FEARec(num_items=100)(np.array([[0, 7, 12]])).shape
        TensorShape([1, 100])
    """

    def __init__(
        self,
        num_items: int,
        width: int = 64,
        max_length: int = 50,
        num_blocks: int = 2,
        num_heads: int = 2,
        dropout: float = 0.5,
        band_ratio: float = 0.6,
        gamma: float = 0.1,
        lag_factor: float = 10.0,
        contrast_weight: float = 0.1,
        temperature: float = 1.0,
        spectral_weight: float = 0.1,
        attribute_sizes: Sequence[FieldSize] = (),
        event_sizes: Sequence[FieldSize] = (),
        context_sizes: Sequence[FieldSize] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_items=num_items,
            width=width,
            max_length=max_length,
            attribute_sizes=attribute_sizes,
            event_sizes=event_sizes,
            context_sizes=context_sizes,
            **kwargs,
        )
        check_fraction(band_ratio=band_ratio, gamma=gamma)
        self.contrast_weight = contrast_weight
        self.temperature = temperature
        self.spectral_weight = spectral_weight

        def create_block(block_index: int) -> FEABlock:
            """Creates FEARec's encoder block at `block_index`, which attends to one frequency band.

            The first block gets the highest frequencies, and the last the lowest.
            """
            num_bins = fourier.count_bins(max_length)
            band = compute_block_band(block_index, num_blocks, num_bins, band_ratio)
            return FEABlock(num_heads, dropout, band, gamma, lag_factor, dtype=self.dtype_policy)

        self.stack(create_block, num_blocks, dropout)

    def compute_contrastive_loss(self, anchors: Tensor, positives: Tensor, mask: Tensor) -> Tensor:
        """Computes FEARec's contrastive loss `[batch]`: InfoNCE plus a frequency-domain distance.

        `anchors` and `positives` are the user embeddings of pairs of histories with the same next
        item. The distance is the mean Fourier amplitude of their difference, times
        `spectral_weight`. `mask` excludes the samples that only pad the batch from the InfoNCE term
        only.
        """
        spectrum = fourier.compute_rfft(anchors - positives, self.width, orthonormal=True)
        spectral_loss = self.spectral_weight * ops.mean(fourier.compute_amplitude(spectrum), axis=1)
        return super().compute_contrastive_loss(anchors, positives, mask) + spectral_loss
