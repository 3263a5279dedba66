"""The BSARec baseline for next-item prediction."""

from collections.abc import Sequence
from typing import Any

import keras

from tfreq.layers.common.checks import check_fraction
from tfreq.models.baselines.filter_blocks import BSABlock
from tfreq.models.next_item_model import NextItemModel
from tfreq.utils.ids import FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class BSARec(NextItemModel):
    """Causal self-attention in parallel with a rescaled low-pass filter (Shin et al., 2024).

    Args:
        num_blocks: The number of encoder blocks.
        num_heads: The number of attention heads.
        dropout: The dropout rate.
        alpha: The weight of the low-pass filter's branch.
        cutoff: The paper's c. It counts frequencies on both sides of zero, so 5 passes 3 bins.

    Example:
        >>> BSARec(num_items=100)(np.array([[0, 7, 12]])).shape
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
        alpha: float = 0.7,
        cutoff: int = 5,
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
        check_fraction(alpha=alpha)
        self.stack(
            lambda _: BSABlock(num_heads, dropout, alpha, cutoff, dtype=self.dtype_policy),
            num_blocks,
            dropout,
        )
