"""The BERT4Rec baseline for next-item prediction."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfreq.layers.common.attention import AttentionBlock
from tfreq.layers.common.dense import create_normal_initializer
from tfreq.layers.ops.masking import Tensor
from tfreq.layers.ops.packing import Packing
from tfreq.models.base import Inputs
from tfreq.models.next_item_model import NextItemModel
from tfreq.utils.ids import PADDING, FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class BERT4Rec(NextItemModel):
    """Bidirectional self-attention, trained to predict masked items (Sun et al., 2019).

    A mask token follows the history, and its output is the user embedding. In training, the input
    `masked` `[B, max_length + 1]` marks the other positions that are replaced by that token.

    Args:
        num_blocks: The number of encoder blocks.
        num_heads: The number of attention heads.
        dropout: The dropout rate.
        mask_rate: The fraction of the items that training masks.

    Example:
        >>> BERT4Rec(num_items=100)(np.array([[0, 7, 12]])).shape
        TensorShape([1, 100])
    """

    objective = "cloze"
    num_extra_positions = 1

    def __init__(
        self,
        num_items: int,
        width: int = 64,
        max_length: int = 50,
        num_blocks: int = 2,
        num_heads: int = 2,
        dropout: float = 0.5,
        mask_rate: float = 0.2,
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
        if not 0 < mask_rate <= 1:
            raise ValueError(f"`mask_rate` must be in (0, 1]. Received: {mask_rate=}")
        self.mask_rate = mask_rate
        self.mask_token = self.add_weight((width,), create_normal_initializer(), name="mask_token")
        self.stack(
            lambda _: AttentionBlock(num_heads, dropout, causal=False, dtype=self.dtype_policy),
            num_blocks,
            dropout,
        )

    def embed_history(self, inputs: Inputs, packing: Packing | None) -> tuple[Tensor, Tensor]:
        """Embeds each history, and appends BERT4Rec's mask token, at which the item is predicted.

        The token also replaces the events that the optional `inputs["masked"]` flags. Returns the
        embeddings `[batch, max_length + 1, width]` and a mask that is False at padding and at the
        appended token. With `packing` (sequence packing), each tensor row holds several histories,
        and the leading axes are `[rows, row_length]`.
        """
        ids = ops.pad(self.align_history_ids(inputs), [(0, 0), (0, 1), (0, 0)])
        is_appended = np.arange(self.max_length + 1) == self.max_length
        is_mask_token = ops.zeros_like(ids[:, :, 0]) + is_appended
        if "masked" in inputs:
            is_mask_token = ops.maximum(is_mask_token, inputs["masked"])
        # As one more slot, the flag is packed together with the ids.
        ids = ops.concatenate([ids, is_mask_token[..., None]], axis=-1)
        if packing:
            ids = packing.pack(ids)
        embeddings = self.embed_events(ids[..., :-1])
        mask_token = ops.cast(self.mask_token, embeddings.dtype)
        embeddings = ops.where(ids[..., -1:] > 0, mask_token, embeddings)
        return embeddings, ops.not_equal(ids[:, :, 0], PADDING)
