"""Click baselines whose interest is a sum over the history, with or without an encoder."""

from collections.abc import Sequence
from typing import Any

import keras

from tfreq.layers.common.attention import AttentionBlock
from tfreq.layers.common.encoder import SequenceEncoder
from tfreq.layers.ops.masking import Tensor
from tfreq.layers.ops.packing import Packing, sum_valid_positions
from tfreq.models.base import Inputs
from tfreq.models.baselines.recurrence import RecurrentEncoder
from tfreq.models.click_model import ClickModel, broadcast_to_candidates
from tfreq.utils.ids import FieldSize


class PooledModel(ClickModel):
    """A click model whose interest is the sum of its encoder's outputs over the valid positions."""

    def apply_encoder(
        self, history: Tensor, mask: Tensor, training: bool, packing: Packing | None
    ) -> Tensor:
        """Runs the sequence encoder on the embedded `history`, and returns states of its shape.

        `mask` is False at padding. With `packing` (sequence packing), each tensor row holds several
        histories.
        """
        return self.encoder(history, mask=mask, training=training, packing=packing)

    def encode(self, inputs: Inputs, training: bool = False, packing: Packing | None = None) -> Any:
        """Embeds and encodes each history, and sum-pools its valid positions to `[batch, width]`.

        This is the candidate-independent step of scoring, which runs once per request.
        """
        history, mask = self.embed_history(inputs, packing)
        hidden = self.apply_encoder(history, mask, training, packing)
        return sum_valid_positions(hidden, mask, packing)

    def interest(self, summary: Any, candidates: Tensor, training: bool) -> Tensor:
        """Repeats the sum-pooled history `summary` for each candidate.

        This method computes the user's representation for each candidate, which the final MLP
        reads. Here it is the same for all candidates. The result is `[batch, candidates, width]`.
        """
        return broadcast_to_candidates(candidates, summary)

    def build_attention_encoder(
        self, num_blocks: int, num_heads: int, dropout: float, causal: bool
    ) -> None:
        """Sets `self.encoder` to a stack of `num_blocks` attention blocks, and builds the model.

        The last normalization's initial scale is multiplied by the embeddings' initial standard
        deviation, so that the pooled output does not dominate the candidate's embedding.
        """
        self.encoder = SequenceEncoder(
            lambda _: AttentionBlock(num_heads, dropout, causal, dtype=self.dtype_policy),
            num_blocks=num_blocks,
            max_length=self.max_length,
            width=self.items.output_width,
            dropout=dropout,
            dtype=self.dtype_policy,
        )
        # The outputs start at the scale of the embeddings. At scale 1, their sum dominates the
        # candidate's embedding, and the head's ReLU units die before it learns anything.
        output_scale = self.encoder.blocks[-1].feed_forward_add_norm.norm.gamma
        output_scale.assign(self.items.stddev * output_scale.value)
        self.build()


@keras.saving.register_keras_serializable(package="tfreq")
class SumPooling(PooledModel):
    """The sum of the history's embeddings.

    Example:
        >>> inputs = {"history": np.array([[[7, 3]]]), "candidates": np.array([[[5, 3], [8, 2]]])}
        >>> SumPooling(item_sizes=(10, 5))(inputs).shape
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
        self.build()

    def apply_encoder(
        self, history: Tensor, mask: Tensor, training: bool, packing: Packing | None
    ) -> Tensor:
        """Returns `history` unchanged, as this model has no encoder. Ignores other arguments."""
        return history


@keras.saving.register_keras_serializable(package="tfreq")
class SASRecClick(PooledModel):
    """SASRec's encoder with a click head.

    Args:
        num_blocks: The number of encoder blocks.
        num_heads: The number of attention heads.

    Example:
        >>> inputs = {"history": np.array([[[7, 3]]]), "candidates": np.array([[[5, 3], [8, 2]]])}
        >>> SASRecClick(item_sizes=(10, 5))(inputs).shape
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
        num_heads: int = 2,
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
        self.build_attention_encoder(num_blocks, num_heads, dropout, causal=True)


@keras.saving.register_keras_serializable(package="tfreq")
class BERT4RecClick(PooledModel):
    """BERT4Rec's encoder with a click head.

    Args:
        num_blocks: The number of encoder blocks.
        num_heads: The number of attention heads.

    Example:
        >>> inputs = {"history": np.array([[[7, 3]]]), "candidates": np.array([[[5, 3], [8, 2]]])}
        >>> BERT4RecClick(item_sizes=(10, 5))(inputs).shape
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
        num_heads: int = 2,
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
        self.build_attention_encoder(num_blocks, num_heads, dropout, causal=False)


@keras.saving.register_keras_serializable(package="tfreq")
class GRU4RecClick(PooledModel):
    """GRU4Rec's encoder with a click head.

    Args:
        num_layers: The number of GRU layers.

    Example:
        >>> inputs = {"history": np.array([[[7, 3]]]), "candidates": np.array([[[5, 3], [8, 2]]])}
        >>> GRU4RecClick(item_sizes=(10, 5))(inputs).shape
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
        num_layers: int = 1,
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
        width = self.items.output_width
        self.encoder = RecurrentEncoder(num_layers, width, dropout, dtype=self.dtype_policy)
        self.build()
