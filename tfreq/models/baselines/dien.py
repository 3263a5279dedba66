"""The Deep Interest Evolution Network baseline for click prediction."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.target_layer import unflatten_like_target
from tfreq.layers.ops.masking import Tensor, compute_masked_softmax
from tfreq.layers.ops.packing import sum_valid_positions
from tfreq.models.base import Inputs
from tfreq.models.baselines.recurrence import GRU
from tfreq.models.click_model import ClickModel, broadcast_to_candidates
from tfreq.utils.ids import FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class DIEN(ClickModel):
    """One GRU extracts interests, and one evolves them for the candidate (Zhou et al., 2019).

    Args:
        auxiliary_weight: The weight of the loss that trains each state to score the next item above
            a random one. In training, the input `other_items` holds those, shaped like `history`.

    Example:
        >>> inputs = {"history": np.array([[[7, 3]]]), "candidates": np.array([[[5, 3], [8, 2]]])}
        >>> DIEN(item_sizes=(10, 5))(inputs).shape
        TensorShape([1, 2])
    """

    objective = "with_other_items"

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
        auxiliary_weight: float = 1.0,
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
        self.auxiliary_weight = auxiliary_weight
        width = self.items.output_width
        self.extraction = GRU(dtype=self.dtype_policy)
        self.evolution = GRU(dtype=self.dtype_policy)
        self.extraction.build((None, max_length, width))
        self.evolution.build((None, max_length, width))
        self.attention_kernel = self.add_weight((width, width), "identity", name="bilinear")
        self.build()

    def interest_width(self) -> int:
        """Returns the width of DIEN's interest vector, three times that of an item embedding.

        That is the user's representation for one candidate, which the `interest` method returns and
        the final MLP reads.
        """
        return 3 * self.items.output_width

    def summarise(
        self, history: Tensor, mask: Tensor, training: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Runs DIEN's interest extraction GRU, and returns `(GRU states, history, mask)`.

        This method is the candidate-independent step, which runs once per request. The states have
        the shape of the embedded `history`, `[batch, length, width]`.
        """
        return self.extraction(history, mask), history, mask

    def interest(self, summary: Any, candidates: Tensor, training: bool) -> Tensor:
        """Computes DIEN's evolved interest in each candidate, `[batch, candidates, 3 * width]`.

        This method computes the user's representation for each candidate, which the final MLP
        reads. `summary` is the first GRU's states, the embedded history and its mask. A second GRU
        reads those states, with its update gate scaled by their attention to the candidate (AUGRU).
        The result concatenates its last state, the sum of the history, and that sum times the
        candidate.
        """
        hidden, history, mask = summary
        queries = ops.matmul(candidates, ops.cast(self.attention_kernel, candidates.dtype))
        scores = ops.einsum("bcd,bld->bcl", queries, hidden)
        weights = compute_masked_softmax(scores, mask[:, None])
        # Adding zeros broadcasts to the candidate axis.
        hidden_per_candidate = hidden[:, None] + ops.zeros_like(weights[..., None])
        evolved = self.evolution(
            ops.reshape(hidden_per_candidate, (-1, *hidden.shape[1:])),
            ops.reshape(weights, (-1, self.max_length)),
        )
        last_state = unflatten_like_target(evolved[:, -1], candidates)
        history_sum = broadcast_to_candidates(
            candidates, sum_valid_positions(history, mask, packing=None)
        )
        return ops.concatenate([last_state, history_sum, history_sum * candidates], axis=-1)

    def compute_auxiliary_loss(self, inputs: Inputs, summary: Any) -> Tensor | float:
        """Computes DIEN's auxiliary next-item loss `[batch]`, scaled by `auxiliary_weight`.

        It is a binary cross-entropy, averaged over the valid steps: each GRU state in `summary`
        must score the history's next item as positive, and the sampled item in
        `inputs["other_items"]` as negative.
        """
        hidden, _, mask = summary
        # The positives are embedded without their event features, which the negatives lack.
        positives = self.embed_items(self.align_history_ids(inputs)[..., : self.items.num_slots])
        negatives = self.embed_items(inputs["other_items"])
        positive_logits = _score_next_items(hidden, positives)
        negative_logits = _score_next_items(hidden, negatives)
        # Padding comes first, so the position after a valid one is valid.
        step_mask = ops.cast(mask[:, :-1], "float32")
        step_losses = ops.softplus(-positive_logits) + ops.softplus(negative_logits)
        loss_sum = ops.sum(step_losses * step_mask, axis=1)
        return self.auxiliary_weight * loss_sum / ops.maximum(ops.sum(step_mask, axis=1), 1)


def _score_next_items(hidden: Tensor, item_embeddings: Tensor) -> Tensor:
    """Returns the dot product of each GRU state `hidden[:, t]` with `item_embeddings[:, t + 1]`.

    The result is float32 logits `[batch, length - 1]`.
    """
    return ops.cast(ops.sum(hidden[:, :-1] * item_embeddings[:, 1:], axis=-1), "float32")
