"""The FMLP-Rec baseline for next-item prediction."""

from collections.abc import Sequence
from typing import Any

import keras

from tfreq.models.baselines.filter_blocks import FMLPBlock
from tfreq.models.next_item_model import NextItemModel
from tfreq.utils.ids import FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class FMLPRec(NextItemModel):
    """A learned filter instead of attention (Zhou et al., 2022).

    Args:
        num_blocks: The number of encoder blocks.
        dropout: The dropout rate.

    Example:
        >>> FMLPRec(num_items=100)(np.array([[0, 7, 12]])).shape
        TensorShape([1, 100])
    """

    def __init__(
        self,
        num_items: int,
        width: int = 64,
        max_length: int = 50,
        num_blocks: int = 2,
        dropout: float = 0.5,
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
        self.stack(lambda _: FMLPBlock(dropout, dtype=self.dtype_policy), num_blocks, dropout)
