"""FEARec's block: attention within one frequency band, and over the most correlated time lags."""

import math
from typing import Any

import numpy as np
from keras import ops

from tfreq.layers.common.attention import AttentionBlock
from tfreq.layers.common.checks import Shape, resolve_max_length
from tfreq.layers.hytifrec.hybrid_filter import filter_histories
from tfreq.layers.ops import fourier
from tfreq.layers.ops.masking import Tensor, mask_padding
from tfreq.layers.ops.packing import Packing, gather_newest


def compute_block_band(
    block_index: int, num_blocks: int, num_bins: int, band_ratio: float
) -> tuple[int, int]:
    """Returns the range `(start, stop)` of frequency bins that one FEARec encoder block reads.

    Of the `num_bins` bins, the first block has the highest, and the last the lowest. `band_ratio`
    is the fraction of the bins in each band, if it exceeds `1 / num_blocks`, and the bands then
    overlap. Otherwise they partition the bins. A single block reads all bins.
    """
    if num_blocks == 1:
        return 0, num_bins
    if band_ratio > 1 / num_blocks:
        band_fraction = band_ratio
        stride: float = math.floor(num_bins * (1 - band_ratio) / (num_blocks - 1))
    else:
        band_fraction = 1 / num_blocks
        stride = num_bins / num_blocks
    start = math.floor(num_bins * (1 - band_fraction) - block_index * stride)
    stop = math.floor(num_bins - block_index * stride)
    return max(start, 0), stop


class FEABlock(AttentionBlock):
    """FEARec's block: band-limited causal attention, mixed with autocorrelation attention.

    Args:
        band: The frequency bins `(start, stop)` that the block reads.
        num_heads, dropout, gamma, lag_factor: As for `FEARec`.
    """

    def __init__(
        self,
        num_heads: int,
        dropout: float,
        band: tuple[int, int],
        gamma: float,
        lag_factor: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, dropout, causal=True, **kwargs)
        self.band = band
        self.gamma = gamma
        self.lag_factor = lag_factor

    def build(self, input_shape: Shape) -> None:
        """Creates the attention and feed-forward weights, and sets the FFT length and lag count.

        The FFT length `period` is the input length. Autocorrelation attention uses the top
        `lag_factor * ln(period)` time lags, at least 1 and at most `period`.
        """
        self.period = resolve_max_length(None, input_shape)
        self.num_lags = int(np.clip(self.lag_factor * math.log(self.period), 1, self.period))
        super().build(input_shape)

    def combine_positions(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool,
        packing: Packing | None,
        newest_only: bool,
    ) -> Tensor:
        """Applies FEARec's hybrid attention, with a residual addition and layer normalization.

        Causal self-attention on band-pass filtered projections has the weight `gamma`.
        Autocorrelation attention, which sums the values at the most correlated time lags, has
        `1 - gamma`. This is the block's token-mixing step, before its feed-forward network. The
        output has the shape of `inputs`, `[batch, length, width]`, or is `[batch, width]` with
        `newest_only`, which computes only each history's newest position.
        """
        projected = mask_padding(self.attention.query_key_value(inputs), mask)
        response = ops.cast(fourier.create_band_response(self.band, self.period), inputs.dtype)
        band_limited = filter_histories(projected, response, self.period, packing)
        query, key, value = ops.split(band_limited, 3, axis=-1)
        if packing:
            lag_outputs = packing.map_histories(self._aggregate_top_lags, projected)
        else:
            lag_outputs = self._aggregate_top_lags(projected)
        if newest_only and not packing:
            query = query[:, -1:]
        time_outputs = self.attention.compute_attention(query, key, value, mask, training, packing)
        if newest_only:
            inputs = gather_newest(inputs, packing)
            lag_outputs = gather_newest(lag_outputs, packing)
            time_outputs = gather_newest(time_outputs, packing)
        mixed = (1 - self.gamma) * lag_outputs + self.gamma * time_outputs
        update = self.attention.output_projection(mixed)
        return self.attention_add_norm(inputs, update, training=training)

    def _aggregate_top_lags(self, projected: Tensor) -> Tensor:
        """Computes autocorrelation attention: a weighted sum of circularly time-shifted values.

        The shifts are the `num_lags` lags at which each history's queries and keys correlate most,
        within the block's frequency band. The values are not filtered, and no causal mask applies.

        Args:
            projected: The concatenated queries, keys and values `[B, L, 3 * D]`, zero at padding.

        Returns:
            `[B, L, D]`. The lags are weighted by the softmax of their correlations.
        """
        query, key, value = ops.split(projected, 3, axis=-1)
        positions = np.arange(projected.shape[1], dtype="int32")
        pair_lags = (positions - positions[:, None]) % self.period
        # The sum of the products at each lag is the correlation, which the band then filters.
        products = ops.einsum("btd,bsd->bts", key, query) / query.shape[-1]
        one_hot_lags = ops.one_hot(pair_lags.ravel(), self.period, dtype=products.dtype)
        correlation = ops.matmul(ops.reshape(products, (-1, pair_lags.size)), one_hot_lags)
        correlation = ops.cast(correlation, "float32")[..., None]
        response = fourier.create_band_response(self.band, self.period)
        correlation = fourier.filter_sequence(correlation, response, self.period)[..., 0]

        top_correlations, top_lags = ops.top_k(correlation, self.num_lags)
        lag_weights = ops.einsum(
            "bk,bkg->bg", ops.softmax(top_correlations), ops.one_hot(top_lags, self.period)
        )
        pair_weights = ops.take(ops.cast(lag_weights, value.dtype), pair_lags, axis=1)
        return ops.matmul(pair_weights, value)
