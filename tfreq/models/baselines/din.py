"""The Deep Interest Network baseline for click prediction."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers.ops.masking import Tensor
from tfreq.models.baselines.din_attention import ActivationUnit
from tfreq.models.click_model import ClickModel
from tfreq.utils.ids import FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class DIN(ClickModel):
    """The sum of the history, with weights that depend on the candidate (Zhou et al., 2018).

    Args:
        attention_units: The hidden width of the network that computes the weights.

    Example:
        >>> inputs = {"history": np.array([[[7, 3]]]), "candidates": np.array([[[5, 3], [8, 2]]])}
        >>> DIN(item_sizes=(10, 5))(inputs).shape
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
        attention_units: int = 64,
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
        self.attention = ActivationUnit(attention_units, dtype=self.dtype_policy)
        self.attention.build((None, max_length, self.items.output_width))
        self.build()

    def interest(self, summary: Any, candidates: Tensor, training: bool) -> Tensor:
        """Returns DIN's attention-weighted sum of the history for each candidate.

        This method computes the user's representation for each candidate, which the final MLP
        reads. `summary` is the embedded history and its mask. The result is
        `[batch, candidates, width]`.
        """
        history, mask = summary
        weights = self.attention(history, candidates, mask, training=training)
        return ops.matmul(weights, history)
