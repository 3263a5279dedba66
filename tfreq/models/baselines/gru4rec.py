"""The GRU4Rec baseline for next-item prediction."""

from collections.abc import Sequence
from typing import Any

import keras

from tfreq.models.baselines.recurrence import RecurrentEncoder
from tfreq.models.next_item_model import NextItemModel
from tfreq.utils.ids import FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class GRU4Rec(NextItemModel):
    """GRU layers over the history (Hidasi et al., 2016). Training uses every position.

    Args:
        num_layers: The number of GRU layers.
        dropout: The dropout rate.

    Example:
        >>> GRU4Rec(num_items=100)(np.array([[0, 7, 12]])).shape
        TensorShape([1, 100])
    """

    objective = "all_positions"

    def __init__(
        self,
        num_items: int,
        width: int = 64,
        max_length: int = 50,
        num_layers: int = 2,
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
        self.encoder = RecurrentEncoder(num_layers, width, dropout, dtype=self.dtype_policy)
        self.build()
