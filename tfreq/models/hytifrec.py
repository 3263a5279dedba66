"""HyTiFRec, the default next-item model."""

from collections.abc import Sequence
from typing import Any

import keras

from tfreq.layers import HyTiFBlock
from tfreq.models.base import AttributeOverride
from tfreq.models.next_item_model import NextItemModel
from tfreq.utils.ids import FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class HyTiFRec(NextItemModel):
    """Next-item model with a hybrid time-frequency encoder.

    The input is item ids `[B, L]`, oldest first, with 0 as padding at any position. The output is
    one logit for each item, `[B, num_items]`. A history longer than `max_length` is truncated to
    its newest items. See `NextItemModel` for inputs with features.

    Args:
        num_blocks: The number of `HyTiFBlock` layers.
        num_heads: The number of attention heads. It must divide the width.
        gamma: The weight of the learnable filter's branch. The window filter's has `1 - gamma`.
        window: The band `(U, V)` of the window filter, which passes the frequency bins U <= k < V.
        dropout: The dropout rate.
        use_attention: Whether the blocks have attention. False is the paper's "w/o EA".
        use_learnable_filter: Whether they have the learnable filter. False is "w/o LHF".
        use_window_filter: Whether they have the window filter. False is "w/o WHF".
        use_filter_residual: Whether the filters add their input back. False is "w/o RIAdd".
        learn_window: Whether the edges of the band are learned. They start at `window`.
        use_shortcut: Whether to add a skip connection: the sum of the history's embeddings, with a
            learned weight for each position, is added to the user embedding. The paper has none.

    Example:
        >>> HyTiFRec(num_items=100)(np.array([[0, 0, 7, 12], [3, 9, 0, 0]])).shape
        TensorShape([2, 100])
    """

    def __init__(
        self,
        num_items: int,
        width: int = 64,
        max_length: int = 50,
        num_blocks: int = 2,
        num_heads: int = 2,
        gamma: float = 0.3,
        window: Sequence[float] = (0, 3),
        dropout: float = 0.5,
        use_attention: bool = True,
        use_learnable_filter: bool = True,
        use_window_filter: bool = True,
        use_filter_residual: bool = True,
        attribute_sizes: Sequence[FieldSize] = (),
        event_sizes: Sequence[FieldSize] = (),
        context_sizes: Sequence[FieldSize] = (),
        learn_window: bool = False,
        use_shortcut: bool = False,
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

        def create_block(block_index: int) -> HyTiFBlock:
            """Creates one HyTiFRec encoder block. All are alike, so `block_index` is ignored."""
            return HyTiFBlock(
                num_heads=num_heads,
                gamma=gamma,
                window=window,
                dropout=dropout,
                use_attention=use_attention,
                use_learnable_filter=use_learnable_filter,
                use_window_filter=use_window_filter,
                use_filter_residual=use_filter_residual,
                learn_window=learn_window,
                dtype=self.dtype_policy,
            )

        self.stack(create_block, num_blocks, dropout, use_skip_connection=use_shortcut)

    def get_branch_overrides(self) -> dict[str, list[AttributeOverride]]:
        """Maps "learnable" and "window" to the overrides that select only that branch of HyTiFRec.

        An override is a temporary `(layer, attribute, value)` assignment, for ablation. It sets a
        block's mixing weight `gamma`: to 1 for "learnable", the branch with the learned frequency
        filter, and to 0 for "window", the branch with the band-pass filter.
        """
        return {
            "learnable": [AttributeOverride(block, "gamma", 1.0) for block in self.encoder.blocks],
            "window": [AttributeOverride(block, "gamma", 0.0) for block in self.encoder.blocks],
        }
