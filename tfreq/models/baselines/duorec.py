"""The DuoRec baseline for next-item prediction, and its contrastive loss."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.attention import AttentionBlock
from tfreq.layers.ops.masking import MASKED_LOGIT, Tensor
from tfreq.models.next_item_model import NextItemModel
from tfreq.utils.ids import FieldSize


class ContrastiveModel(NextItemModel):
    """A model whose loss also pulls together the embeddings of histories with the same next item.

    Subclasses set `temperature` and `contrast_weight`.
    """

    objective = "contrastive"

    def compute_contrastive_loss(self, anchors: Tensor, positives: Tensor, mask: Tensor) -> Tensor:
        """Computes the symmetric InfoNCE loss `[batch]`, scaled by `contrast_weight`.

        The logits are dot products divided by `temperature`. The negatives are the anchors and the
        positives of the batch's other samples, apart from padding samples.

        Args:
            anchors: The user embeddings `[batch, width]`.
            positives: For each anchor, the embedding of a history with the same next item.
            mask: `[batch]`, False at the samples that only pad the batch. They get the loss 0.
        """
        views = ops.cast(ops.concatenate([anchors, positives]), "float32")
        logits = ops.matmul(views, ops.transpose(views)) / self.temperature
        pair_mask = ops.tile(ops.cast(mask, "float32"), [2]) * (1 - ops.eye(views.shape[0]))
        log_normalizers = ops.logsumexp(logits + (1 - pair_mask) * MASKED_LOGIT, axis=1)
        positive_logits = ops.diagonal(logits, offset=anchors.shape[0])
        losses = ops.mean(ops.reshape(log_normalizers, (2, -1)), axis=0) - positive_logits
        return self.contrast_weight * ops.where(mask, losses, 0)


@keras.saving.register_keras_serializable(package="tfreq")
class DuoRec(ContrastiveModel):
    """SASRec's encoder with a contrastive loss (Qiu et al., 2022).

    Args:
        num_blocks: The number of encoder blocks.
        num_heads: The number of attention heads.
        dropout: The dropout rate.
        contrast_weight: The weight of the contrastive loss, the paper's lambda.
        temperature: The temperature of that loss, the paper's tau.

    Example:
        >>> DuoRec(num_items=100)(np.array([[0, 7, 12]])).shape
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
        contrast_weight: float = 0.1,
        temperature: float = 1.0,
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
        self.temperature = temperature
        self.contrast_weight = contrast_weight
        self.stack(
            lambda _: AttentionBlock(num_heads, dropout, causal=True, dtype=self.dtype_policy),
            num_blocks,
            dropout,
        )
