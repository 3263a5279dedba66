"""The DIFF baseline for click prediction."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import check_fraction, check_positive
from tfreq.layers.common.dense import create_normal_initializer
from tfreq.layers.common.dropout import HashDropout
from tfreq.layers.common.residual import LayerNorm
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.masking import Tensor
from tfreq.models.base import Inputs
from tfreq.models.baselines.diff_block import DIFFBlock, Fusion
from tfreq.models.click_model import ClickModel, broadcast_to_candidates
from tfreq.utils.ids import PADDING, FieldSize

ALIGNMENT_TEMPERATURE = 0.1


@keras.saving.register_keras_serializable(package="tfreq")
class DIFF(StoredKeysMixin, ClickModel):
    """Filtered ids and attributes in two streams, with an alignment loss (Kim et al., 2025).

    Args:
        num_blocks: The number of encoder blocks.
        num_heads: The number of attention heads.
        alpha: The weight of the id stream in the output.
        cutoff: The cutoff of the low-pass filter, as in `BSARec`.
        fusion: How ids and attributes are combined: `sum`, `concat` or `gate`.
        alignment_weight: The weight of the loss that aligns a history's ids with their attributes.

    Example:
        >>> inputs = {"history": np.array([[[7, 3]]]), "candidates": np.array([[[5, 3], [8, 2]]])}
        >>> DIFF(item_sizes=(10, 5))(inputs).shape
        TensorShape([1, 2])
    """

    dropout_layer = StoredAs("drop")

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
        num_blocks: int = 2,
        num_heads: int = 2,
        alpha: float = 0.3,
        cutoff: int = 5,
        fusion: str = "concat",
        alignment_weight: float = 0.1,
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
        check_fraction(alpha=alpha)
        self.alpha = alpha
        self.alignment_weight = alignment_weight
        policy = self.dtype_policy
        num_attributes = len(item_sizes) - 1
        self.position_embeddings = self.add_weight(
            (max_length, field_width), create_normal_initializer(), name="positions"
        )
        self.norm = LayerNorm(dtype=policy)
        self.dropout_layer = HashDropout(dropout, dtype=policy)
        # Its inputs are the ids, each attribute and the positions.
        self.fusion = Fusion(fusion, num_inputs=num_attributes + 2, width=field_width, dtype=policy)
        self.blocks = [
            DIFFBlock(num_attributes, num_heads, dropout, cutoff, fusion, dtype=policy)
            for _ in range(num_blocks)
        ]
        sequence_shape = (None, max_length, field_width)
        self.norm.build(sequence_shape)
        for block in self.blocks:
            block.build(sequence_shape)
        self.build()

    def interest_width(self) -> int:
        """Returns the width of DIFF's interest vector, twice that of one field's embedding.

        That is the user's representation for one candidate, which the `interest` method returns and
        the final MLP reads.
        """
        return 2 * self.items.width

    def summarise(self, history: Tensor, mask: Tensor, training: bool) -> Tensor:
        """Encodes the embedded `history` as DIFF's user embedding `[batch, field_width]`.

        This method is the candidate-independent step, which runs once per request. The blocks
        encode two sequences: the item id embeddings, and their fusion with the attribute and
        position embeddings. The result mixes the newest states of both, with the weights `alpha`
        and `1 - alpha`.
        """
        id_stream, *attributes = ops.split(history, len(self.items.sizes), axis=-1)
        id_stream = self.dropout_layer(self.norm(id_stream), training=training)
        positions = ops.cast(self.position_embeddings, id_stream.dtype) + ops.zeros_like(id_stream)
        fused_stream = self.fusion([id_stream, *attributes, positions])
        for block in self.blocks:
            fused_stream, id_stream = block(
                (fused_stream, id_stream),
                attributes,
                positions,
                mask,
                training=training,
                newest_only=block is self.blocks[-1],
            )
        return (1 - self.alpha) * fused_stream + self.alpha * id_stream

    def interest(self, summary: Any, candidates: Tensor, training: bool) -> Tensor:
        """Concatenates the user embedding `summary` and its product with each candidate.

        This method computes the user's representation for each candidate, which the final MLP
        reads. The product is elementwise, with the embedding of the candidate's item id, and the
        result is `[batch, candidates, 2 * field_width]`.
        """
        user_embeddings = broadcast_to_candidates(candidates, summary)
        id_embeddings = candidates[..., : self.items.width]
        return ops.concatenate([user_embeddings, user_embeddings * id_embeddings], axis=-1)

    def compute_auxiliary_loss(self, inputs: Inputs, summary: Any) -> Tensor | float:
        """Computes DIFF's loss `[batch]` that aligns item id embeddings with attribute embeddings.

        It is a contrastive loss in both directions, over the events of each history, on the cosine
        similarity of an id embedding and a sum of attribute embeddings. The positive pairs are the
        events whose attributes are all equal, including each event with itself. The sum over those
        pairs is divided by the history's event count and by `max_length`, and is scaled by
        `alignment_weight`. It is 0 if the items have no attributes. `summary` is ignored.
        """
        num_fields = len(self.items.sizes)
        if num_fields == 1:
            return 0.0
        ids = self.align_history_ids(inputs)[..., : self.items.num_slots]
        embeddings = ops.cast(self.embed_items(ids), "float32")
        id_embeddings, *attributes = ops.split(embeddings, num_fields, axis=-1)
        id_embeddings = _normalize_l2(id_embeddings)
        attribute_embeddings = _normalize_l2(sum(attributes[1:], start=attributes[0]))
        similarities = ops.einsum("btd,bsd->bts", id_embeddings, attribute_embeddings)
        logits = similarities / ALIGNMENT_TEMPERATURE

        mask = ops.cast(ops.not_equal(ids[:, :, 0], PADDING), "float32")
        has_same_attributes = ops.all(ops.equal(ids[:, :, None, 1:], ids[:, None, :, 1:]), axis=-1)
        is_positive = ops.cast(has_same_attributes, "float32") * mask[:, :, None] * mask[:, None]
        # The logits are bounded, so the softmaxes along both axes can share one exponential.
        exponentials = ops.exp(logits) * mask[:, :, None] * mask[:, None]
        log_normalizers = sum(ops.log(ops.sum(exponentials, axis) + 1 - mask) for axis in (1, 2))
        normalizer_sum = ops.sum(ops.sum(is_positive, axis=2) * log_normalizers, axis=1)
        loss_sum = normalizer_sum - 2 * ops.sum(is_positive * logits, axis=(1, 2))
        denominator = self.max_length * ops.maximum(ops.sum(mask, axis=1), 1)
        return self.alignment_weight * loss_sum / denominator


def _normalize_l2(vectors: Tensor) -> Tensor:
    """Scales `vectors` to unit length along the last axis."""
    return vectors * ops.rsqrt(ops.sum(ops.square(vectors), axis=-1, keepdims=True) + 1e-12)
