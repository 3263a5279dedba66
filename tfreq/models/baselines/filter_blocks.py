"""The blocks of FMLP-Rec and BSARec, which reuse HyTiFRec's two filters."""

from typing import Any

import keras

from tfreq.layers.common.attention import AttentionBlock
from tfreq.layers.common.block import Block
from tfreq.layers.common.checks import Shape, check_positive
from tfreq.layers.common.residual import AddAndNorm
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.hytifrec.hybrid_filter import HybridFilter
from tfreq.layers.hytifrec.learnable_hybrid_filter import LearnableHybridFilter
from tfreq.layers.hytifrec.window_hybrid_filter import WindowHybridFilter
from tfreq.layers.ops.masking import Tensor
from tfreq.layers.ops.packing import Packing, gather_newest


def get_low_pass_window(cutoff: int) -> tuple[int, int]:
    """Returns the range `(0, stop)` of the real FFT bins that a low-pass filter keeps.

    `cutoff` is BSARec's `c`, which counts frequencies on both sides of 0, so `stop` is
    `cutoff // 2 + 1`. Raises a `ValueError` unless `cutoff` is a positive integer.
    """
    check_positive(cutoff=cutoff)
    return 0, cutoff // 2 + 1


class Filtering(StoredKeysMixin, keras.layers.Layer):
    """A filter with a post-norm residual connection: `LayerNorm(x + Dropout(filter(x)))`."""

    filter_add_norm = StoredAs("after_filter")

    def __init__(self, hybrid_filter: HybridFilter, dropout: float) -> None:
        super().__init__(dtype=hybrid_filter.dtype_policy)
        self.hybrid_filter = hybrid_filter
        self.filter_add_norm = AddAndNorm(dropout, dtype=self.dtype_policy)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        """Builds the frequency-domain filter, and the residual and normalization layer after it."""
        self.hybrid_filter.build(input_shape)
        self.filter_add_norm.build(input_shape)

    def call(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool = False,
        packing: Packing | None = None,
        newest_only: bool = False,
    ) -> Tensor:
        """Computes `LayerNorm(inputs + Dropout(filter(inputs)))`, with a frequency-domain filter.

        The filter runs along time. The output has the shape of `inputs`, `[batch, length, width]`,
        or is `[batch, width]` with `newest_only`, which computes only each history's newest
        position. With `packing` (sequence packing), each tensor row of `inputs` holds several
        histories.
        """
        filtered = self.hybrid_filter(inputs, mask=mask, packing=packing, newest_only=newest_only)
        residual = gather_newest(inputs, packing) if newest_only else inputs
        return self.filter_add_norm(residual, filtered, training=training)


class FMLPBlock(Block):
    """FMLP-Rec's block: a learned filter, followed by the feed-forward network."""

    def __init__(self, dropout: float, **kwargs: Any) -> None:
        super().__init__(dropout, **kwargs)
        learnable_filter = LearnableHybridFilter(use_residual=False, dtype=self.dtype_policy)
        self.filtering = Filtering(learnable_filter, dropout)

    def build(self, input_shape: Shape) -> None:
        """Creates the filter's weights and the feed-forward network."""
        self.filtering.build(input_shape)
        super().build(input_shape)

    def combine_positions(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool,
        packing: Packing | None,
        newest_only: bool,
    ) -> Tensor:
        """Applies FMLP-Rec's learned frequency-domain filter, with a post-norm residual addition.

        This is the block's token-mixing step, before its feed-forward network. The output has the
        shape of `inputs`, `[batch, length, width]`, or is `[batch, width]` with `newest_only`,
        which computes only each history's newest position.
        """
        return self.filtering(
            inputs, mask=mask, training=training, packing=packing, newest_only=newest_only
        )


class BSABlock(AttentionBlock):
    """BSARec's block: a rescaled low-pass filter in parallel with causal attention."""

    def __init__(
        self, num_heads: int, dropout: float, alpha: float, cutoff: int, **kwargs: Any
    ) -> None:
        super().__init__(num_heads, dropout, causal=True, **kwargs)
        self.alpha = alpha
        low_pass_filter = WindowHybridFilter(get_low_pass_window(cutoff), dtype=self.dtype_policy)
        self.filtering = Filtering(low_pass_filter, dropout)

    def build(self, input_shape: Shape) -> None:
        """Creates the weights of the filter, the attention and the feed-forward network."""
        self.filtering.build(input_shape)
        super().build(input_shape)

    def combine_positions(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool,
        packing: Packing | None,
        newest_only: bool,
    ) -> Tensor:
        """Returns `alpha` times a low-pass filter's output plus `1 - alpha` times self-attention's.

        This is the block's token-mixing step, before its feed-forward network. The filter adds the
        high frequencies back with a learned weight. The attention is causal, and each of the two
        has its own post-norm residual connection. The output has the shape of `inputs`,
        `[batch, length, width]`, or is `[batch, width]` with `newest_only`, which computes only
        each history's newest position.
        """
        filtered = self.filtering(
            inputs, mask=mask, training=training, packing=packing, newest_only=newest_only
        )
        attended = super().combine_positions(inputs, mask, training, packing, newest_only)
        return self.alpha * filtered + (1 - self.alpha) * attended
