"""FEDIN, the default click model."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfreq.layers import FEDINInterest
from tfreq.layers.fedin.fedin_interest import HistorySummary
from tfreq.layers.ops.masking import Tensor
from tfreq.models.base import AttributeOverride, Inputs
from tfreq.models.click_model import ClickModel
from tfreq.utils.ids import FieldSize


@keras.saving.register_keras_serializable(package="tfreq")
class FEDIN(ClickModel):
    """Click model with a time branch and a target-aware frequency branch.

    An item is F ids: its own, then those of its attributes. The model maps a dict of `history`
    `[B, L, F]` (oldest first, with item id 0 as padding anywhere) and `candidates` `[B, C, F]` to
    click logits `[B, C]`. See `ClickModel` for inputs with more features.

    Args:
        patch_size: The number of events in one patch of the time branch.
        num_heads: The number of attention heads in the time branch.
        patch_units: The hidden width of the MLP along the patches.
        spectral_units: The hidden widths of the complex MLP in the frequency branch.
        boost: The spectrum is multiplied by `1 + boost * softmax`, as in the authors' code. None
            multiplies it by the softmax alone, as the paper's equation 3 does.
        num_interests: The number of interest vectors that each branch outputs.
        top_k: The number of interest vectors that are pooled for a candidate.
        use_time_branch: False is the paper's ablation "w/o Time-Domain Branch".
        use_frequency_branch: False is "w/o Freq-Domain Branch".
        use_target_spectrum: False is "w/o Freq-Domain TA".
        use_gate: False is "w/o Freq-Domain Scaling".

    Example:
        >>> history = [[[0, 0], [7, 3], [9, 4]]]
        >>> candidates = [[[5, 3], [8, 2]]]
        >>> inputs = {"history": np.array(history), "candidates": np.array(candidates)}
        >>> FEDIN(item_sizes=(10, 5))(inputs).shape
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
        patch_size: int = 5,
        num_heads: int = 2,
        patch_units: int = 64,
        spectral_units: Sequence[int] = (32, 32),
        boost: float | None = 0.4,
        num_interests: int = 5,
        top_k: int = 3,
        use_time_branch: bool = True,
        use_frequency_branch: bool = True,
        use_target_spectrum: bool = True,
        use_gate: bool = True,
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
        self.interests = FEDINInterest(
            patch_size=patch_size,
            num_heads=num_heads,
            patch_units=patch_units,
            spectral_units=spectral_units,
            boost=boost,
            num_interests=num_interests,
            top_k=top_k,
            max_length=max_length,
            use_time_branch=use_time_branch,
            use_frequency_branch=use_frequency_branch,
            use_target_spectrum=use_target_spectrum,
            use_gate=use_gate,
            dtype=self.dtype_policy,
        )
        width = self.items.output_width
        self.interests.build((None, max_length, width), (None, width))
        self.build()

    def interest_width(self) -> int:
        """Returns the width of FEDIN's interest vector, twice that of an item embedding.

        That is the user's representation for one candidate, which the `interest` method returns and
        the final MLP reads.
        """
        return 2 * self.items.output_width

    def summarise(self, history: Tensor, mask: Tensor, training: bool) -> HistorySummary:
        """Computes the embedded `history`'s mean and variance over time, and its Fourier spectrum.

        This method is the candidate-independent step, which runs once per request. The spectrum is
        that of the mean-centered history, which the result holds too.
        """
        return self.interests.summarize_history(history, mask)

    def interest(self, summary: HistorySummary, candidates: Tensor, training: bool) -> Tensor:
        """Returns FEDIN's user representation for each candidate, which the final MLP reads.

        It concatenates an interest vector and that vector's elementwise product with the
        candidate's embedding, to `[batch, candidates, 2 * width]`. The interest vector is pooled
        from FEDIN's time-domain and frequency-domain branches, which read `summary`, the history
        with its precomputed mean, variance and Fourier spectrum.
        """
        interest = self.interests.compute_interest(summary, candidates, training)
        return ops.concatenate([interest, interest * candidates], axis=-1)

    def compute_target_scores(self, inputs: Inputs) -> Tensor:
        """Computes each candidate's attention logit for each history event, for analysis.

        They are scaled dot products after instance normalization (RevIN),
        `[batch, candidates, max_length]`, with 0 at padding.
        """
        candidates = self.embed_items(inputs["candidates"])
        behaviors, _ = self.interests.normalize_behaviors(self.encode(inputs), candidates)
        return behaviors.compute_scores()

    def get_branch_overrides(self) -> dict[str, list[AttributeOverride]]:
        """Maps "time" and "frequency" to the overrides that run only that branch of FEDIN.

        An override is a temporary `(layer, attribute, value)` assignment, for ablation. The dict is
        empty if the model has only one of the time-domain and frequency-domain branches.
        """
        if not (self.interests.use_time_branch and self.interests.use_frequency_branch):
            return {}
        return {
            "time": [AttributeOverride(self.interests, "use_frequency_branch", False)],
            "frequency": [AttributeOverride(self.interests, "use_time_branch", False)],
        }
