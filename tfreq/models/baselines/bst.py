"""The Behavior Sequence Transformer baseline for click prediction."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfreq.layers.common.attention import AttentionBlock
from tfreq.layers.common.checks import check_positive
from tfreq.layers.common.target_layer import unflatten_like_target
from tfreq.layers.ops.masking import Tensor
from tfreq.models.click_model import ClickModel, broadcast_to_candidates
from tfreq.utils.ids import FieldSize


class LeakyBlock(AttentionBlock):
    """A Transformer block whose feed-forward network has width D and a leaky ReLU."""

    expansion_factor = 1
    activation = staticmethod(functools.partial(ops.leaky_relu, negative_slope=0.01))


@keras.saving.register_keras_serializable(package="tfreq")
class BST(ClickModel):
    """A Transformer over the history and the candidate, pooled by the mean (Chen et al., 2019).

    Args:
        num_blocks: The number of encoder blocks.
        num_heads: The number of attention heads.

    Example:
        >>> inputs = {"history": np.array([[[7, 3]]]), "candidates": np.array([[[5, 3], [8, 2]]])}
        >>> BST(item_sizes=(10, 5))(inputs).shape
        TensorShape([1, 2])
    """

    def __init__(
        self,
        item_sizes: Sequence[FieldSize],
        context_sizes: Sequence[FieldSize] = (),
        event_sizes: Sequence[FieldSize] = (),
        candidate_sizes: Sequence[FieldSize] = (),
        field_width: int = 32,
        head_units: Sequence[int] = (512, 256, 128),
        dropout: float = 0.1,
        max_length: int = 100,
        num_blocks: int = 1,
        num_heads: int = 4,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            item_sizes=item_sizes,
            context_sizes=context_sizes,
            event_sizes=event_sizes,
            candidate_sizes=candidate_sizes,
            field_width=field_width,
            head_units=head_units,
            dropout=dropout,
            max_length=max_length,
            **kwargs,
        )
        check_positive(num_blocks=num_blocks)
        num_tokens = max_length + 1
        self.position_embeddings = self.add_weight(
            shape=(num_tokens, field_width),
            initializer=keras.initializers.Constant(_compute_sinusoids(num_tokens, field_width)),
            name="positions",
        )
        self.blocks = [
            LeakyBlock(num_heads, dropout, causal=False, dtype=self.dtype_policy)
            for _ in range(num_blocks)
        ]
        for block in self.blocks:
            block.build((None, num_tokens, self.interest_width()))
        self.build()

    def interest_width(self) -> int:
        """Returns the width of BST's pooled output: an item embedding plus a position embedding.

        That is the user's representation for one candidate, which the `interest` method returns and
        the final MLP reads.
        """
        return self.items.output_width + self.items.width

    def summarise(self, history: Tensor, mask: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        """Returns the embedded `history` unchanged, and its `mask` extended for the candidate.

        This method is the candidate-independent step, which runs once per request. The float mask
        is `[batch, length + 1]`, with 1 in the last position, where BST appends the candidate.
        """
        token_mask = ops.pad(ops.cast(mask, history.dtype), [(0, 0), (0, 1)], constant_values=1)
        return history, token_mask

    def interest(self, summary: Any, candidates: Tensor, training: bool) -> Tensor:
        """Runs BST's Transformer on the history plus each candidate, and mean-pools the tokens.

        This method computes the user's representation for each candidate, which the final MLP
        reads. `summary` is the embedded history and its token mask. The result is
        `[batch, candidates, interest_width]`.
        """
        history, token_mask = summary
        num_tokens = self.max_length + 1
        token_mask = broadcast_to_candidates(candidates, token_mask)
        # Adding zeros broadcasts to the candidate axis.
        histories = history[:, None] + ops.zeros_like(token_mask[:, :, 1:, None])
        tokens = ops.concatenate([histories, candidates[:, :, None]], axis=2)
        positions = ops.cast(self.position_embeddings, tokens.dtype)
        positions = positions + ops.zeros_like(token_mask[..., None])

        hidden = ops.concatenate([tokens, positions], axis=-1)
        hidden = ops.reshape(hidden, (-1, num_tokens, self.interest_width()))
        flat_mask = ops.reshape(token_mask, (-1, num_tokens)) > 0
        for block in self.blocks:
            hidden = block(hidden, mask=flat_mask, training=training)
        token_sum = unflatten_like_target(ops.sum(hidden, axis=1), candidates)
        return token_sum / ops.sum(token_mask, axis=-1, keepdims=True)


def _compute_sinusoids(length: int, width: int) -> np.ndarray:
    """Computes the Transformer's sinusoidal position encodings `[length, width]`."""
    channels = np.arange(width)
    angles = np.arange(length)[:, None] / 10_000 ** (channels // 2 * 2 / width)
    return np.where(channels % 2, np.cos(angles), np.sin(angles)).astype("float32")
