"""The HSTU baseline for next-item prediction."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.residual import LayerNorm
from tfreq.layers.ops.masking import Tensor
from tfreq.layers.ops.packing import Packing
from tfreq.models.base import Inputs
from tfreq.models.baselines.hstu_block import HSTUBlock, compute_elapsed_buckets
from tfreq.models.next_item_model import NextItemModel
from tfreq.utils.ids import FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class HSTU(NextItemModel):
    """Gated causal attention without a softmax (Zhai et al., 2024). Training uses every position.

    The attention has a learned bias for the distance between two positions. A `timed` model has
    another for the time from an event to the prediction, which is summed from the bucketed `gaps`.

    Args:
        num_blocks: The number of encoder blocks.
        num_heads: The number of attention heads.
        dropout: The dropout rate.

    Example:
        >>> HSTU(num_items=100)(np.array([[0, 7, 12]])).shape
        TensorShape([1, 100])
    """

    objective = "all_positions"

    def __init__(
        self,
        num_items: int,
        width: int = 64,
        max_length: int = 50,
        num_blocks: int = 2,
        num_heads: int = 2,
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
        # The blocks normalize only their inputs.
        self.output_norm = LayerNorm(dtype=self.dtype_policy)
        self.output_norm.build((None, width))
        self.stack(
            lambda _: HSTUBlock(num_heads, dropout, timed=self.timed, dtype=self.dtype_policy),
            num_blocks,
            dropout,
        )

    def compute_states(
        self,
        inputs: Inputs,
        training: bool,
        packing: Packing | None,
        newest_only: bool = False,
        **block_inputs: Tensor,
    ) -> Tensor:
        """Embeds the histories, and returns the layer-normalized hidden states of HSTU's encoder.

        The result has a state for every position, or with `newest_only` just that of each history's
        newest position, `[batch, width]`. If the model reads the times between events (`timed`),
        each block also gets the bucketed time from each event to each later predicted event, for
        its attention bias.
        """
        if self.timed:
            delta_buckets = ops.cast(self.align_history_ids(inputs)[..., -1:], "int32")
            if packing:
                delta_buckets = packing.pack(delta_buckets)
            block_inputs["elapsed_buckets"] = compute_elapsed_buckets(delta_buckets[..., 0])
        hidden = super().compute_states(inputs, training, packing, newest_only, **block_inputs)
        return self.output_norm(hidden)
