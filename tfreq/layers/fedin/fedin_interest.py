"""FEDIN's interest extractor, which combines its time and frequency branches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from tfreq.layers.common.checks import Shape, check_length, resolve_max_length
from tfreq.layers.common.stored_keys import StoredAs
from tfreq.layers.common.target_layer import (
    TargetLayer,
    ensure_candidate_axis,
    get_common_width,
    unflatten_like_target,
)
from tfreq.layers.fedin.behaviors import Behaviors, TransformedHistory
from tfreq.layers.fedin.patching_transformer import PatchingTransformer
from tfreq.layers.fedin.revin import Moments, RevIN, compute_moments
from tfreq.layers.fedin.target_aware_spectral_filter import TargetAwareSpectralFilter
from tfreq.layers.fedin.top_k_target_attention import TopKTargetAttention
from tfreq.layers.ops.masking import Tensor, align_right, compute_masked_softmax


class HistorySummary(NamedTuple):
    """The part of FEDIN's computation that does not depend on the target."""

    moments: Moments
    centered_history: TransformedHistory


@keras.saving.register_keras_serializable(package="tfreq")
class FEDINInterest(TargetLayer):
    """The user's interest in a target: all of FEDIN between its embeddings and its head.

    `RevIN` normalizes the history and the target together. The time branch weights the history by
    target attention (equation 1) and applies a `PatchingTransformer`. The frequency branch is a
    `TargetAwareSpectralFilter`. Their sum is denormalized and pooled by `TopKTargetAttention`.

    The inputs are a history `[B, L, D]` and a target `[B, D]` or `[B, C, D]`. The output has the
    shape of the target. Whatever depends only on the history is computed once for all C candidates.
    Padding may be on either side.

    Args:
        patch_size: The number of positions in a patch of the time branch.
        num_heads: The number of attention heads in the time branch.
        patch_units: The hidden width of the MLP along the patches.
        spectral_units: The hidden widths of the frequency branch's complex MLP.
        boost: The `boost` of the `TargetAwareSpectralFilter`.
        num_interests: The number of interest vectors that each branch outputs.
        top_k: The number of interest vectors that are pooled.
        max_length: The maximum length of a history. It defaults to the length of the build shape.
        use_time_branch: False is the ablation "w/o Time-Domain Branch".
        use_frequency_branch: False is the ablation "w/o Freq-Domain Branch".
        use_target_spectrum: False is the ablation "w/o Freq-Domain TA".
        use_gate: False is the ablation "w/o Freq-Domain Scaling".

    Call arguments:
        history: `[B, L, D]`, or a list or ragged tensor of sequences.
        target: `[B, D]` or `[B, C, D]`.
        mask: `[B, L]`, False at padding. It defaults to the Keras mask of `history`.

    Example:
        >>> history = keras.random.normal((2, 10, 16))
        >>> targets = keras.random.normal((2, 7, 16))
        >>> FEDINInterest()(history, targets).shape
        TensorShape([2, 7, 16])
    """

    top_k_attention = StoredAs("pool")

    def __init__(
        self,
        patch_size: int = 5,
        num_heads: int = 2,
        patch_units: int = 64,
        spectral_units: Sequence[int] = (32, 32),
        boost: float | None = 0.4,
        num_interests: int = 5,
        top_k: int = 3,
        max_length: int | None = None,
        use_time_branch: bool = True,
        use_frequency_branch: bool = True,
        use_target_spectrum: bool = True,
        use_gate: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not (use_time_branch or use_frequency_branch):
            raise ValueError("`use_time_branch` and `use_frequency_branch` cannot both be False.")
        self.patch_size = patch_size
        self.num_heads = num_heads
        self.patch_units = patch_units
        self.spectral_units = tuple(spectral_units)
        self.boost = boost
        self.num_interests = num_interests
        self.top_k = top_k
        self.max_length = max_length
        self.use_time_branch = use_time_branch
        self.use_frequency_branch = use_frequency_branch
        self.use_target_spectrum = use_target_spectrum
        self.use_gate = use_gate

        self.revin = RevIN(dtype=self.dtype_policy)
        if use_time_branch:
            self.time_branch = PatchingTransformer(
                patch_size=patch_size,
                num_interests=num_interests,
                num_heads=num_heads,
                hidden_units=patch_units,
                max_length=max_length,
                dtype=self.dtype_policy,
            )
        if use_frequency_branch:
            self.frequency_branch = TargetAwareSpectralFilter(
                num_interests=num_interests,
                hidden_units=spectral_units,
                boost=boost,
                max_length=max_length,
                use_target=use_target_spectrum,
                use_gate=use_gate,
                dtype=self.dtype_policy,
            )
        self.top_k_attention = TopKTargetAttention(top_k, dtype=self.dtype_policy)

    def build(self, history_shape: Shape, target_shape: Shape) -> None:
        """Sets the maximum history length, and builds the sublayers of FEDIN's interest module.

        They are the instance normalization, the enabled time and frequency branches, and the
        pooling.
        """
        width = get_common_width(history_shape, target_shape)
        self.history_length = resolve_max_length(self.max_length, history_shape)
        self.revin.build(history_shape)
        if self.use_time_branch:
            self.time_branch.build(history_shape)
        if self.use_frequency_branch:
            self.frequency_branch.build(history_shape, target_shape)
        self.top_k_attention.build((None, self.num_interests, width), (None, width))

    def compute_outputs(
        self, history: Tensor, mask: Tensor, target: Tensor, training: bool
    ) -> Tensor:
        """Computes FEDIN's user interest vector for each `target` item, in the shape of `target`.

        `history` `[batch, length, width]` may have padding anywhere, where `mask` is False. Raises
        a `ValueError` if it is longer than the layer's maximum length.
        """
        check_length(history.shape, self.history_length)
        history, mask = align_right(history, mask, self.history_length)
        return self.compute_interest(self.summarize_history(history, mask), target, training)

    def summarize_history(self, history: Tensor, mask: Tensor) -> HistorySummary:
        """Precomputes the part of FEDIN that does not depend on the target item.

        Returns each channel's mean and variance over time, and the mean-centered history with its
        Fourier spectrum. `history` is `[batch, max_length, width]`, with the padding in front.
        """
        moments = compute_moments(history, mask)
        centered = ops.cast(moments.centered, self.compute_dtype)
        return HistorySummary(moments, TransformedHistory.from_values(centered, mask))

    def compute_interest(
        self, summary: HistorySummary, target: Tensor, training: bool = False
    ) -> Tensor:
        """Computes FEDIN's user interest vector for each `target` item, in the shape of `target`.

        `summary` has the history's precomputed mean, variance and spectrum. The history is
        normalized, and passed through the enabled time and frequency branches. The sum of their
        outputs is denormalized, and pooled by top-k target attention.
        """
        behaviors, statistics = self.normalize_behaviors(summary, target)
        scores = behaviors.compute_scores()
        branch_outputs = []
        if self.use_time_branch:
            branch_outputs.append(self._apply_time_branch(behaviors, scores, training))
        if self.use_frequency_branch:
            branch_outputs.append(self.frequency_branch.extract_interests(behaviors, scores))
        interests = self.revin.inverse(sum(branch_outputs[1:], start=branch_outputs[0]), statistics)
        flat_targets = ops.reshape(target, (-1, target.shape[-1]))
        return unflatten_like_target(self.top_k_attention(interests, flat_targets), target)

    def normalize_behaviors(
        self, summary: HistorySummary, target: Tensor
    ) -> tuple[Behaviors, Tensor]:
        """Instance-normalizes (RevIN) the behavior history, jointly with each target item.

        `summary` has the history's precomputed mean, variance and mean-centered embeddings.

        Returns:
            A pair. First, a `Behaviors` with the centered history, the scale and shift that
            normalize it for each target, and the normalized targets. Second, the mean and standard
            deviation `[batch * targets, 2, width]`, for later denormalization.
        """
        scale, shift, targets, statistics = self.revin.normalize_with_targets(
            summary.moments, ensure_candidate_axis(target)
        )
        return Behaviors(summary.centered_history, scale, shift, targets), statistics

    def _apply_time_branch(self, behaviors: Behaviors, scores: Tensor, training: bool) -> Tensor:
        """Runs FEDIN's time-domain branch: target attention, then a Transformer over patches.

        Each event of the normalized history `behaviors` is weighted by the softmax of the attention
        logits `scores`. Returns the interest vectors `[batch * targets, num_interests, width]`.
        """
        mask = behaviors.history.mask + ops.zeros_like(scores) > 0  # Broadcast to [B, C, L].
        weighted = behaviors.apply_weights(compute_masked_softmax(scores, mask))
        return self.time_branch(
            ops.reshape(weighted, (-1, *weighted.shape[2:])),
            mask=ops.reshape(mask, (-1, self.history_length)),
            training=training,
            aligned=True,
        )

    def compute_output_shape(self, history_shape: Shape, target_shape: Shape) -> Shape:
        """Returns the output shape, which equals the target's."""
        return target_shape

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {
            "patch_size": self.patch_size,
            "num_heads": self.num_heads,
            "patch_units": self.patch_units,
            "spectral_units": self.spectral_units,
            "boost": self.boost,
            "num_interests": self.num_interests,
            "top_k": self.top_k,
            "max_length": self.max_length,
            "use_time_branch": self.use_time_branch,
            "use_frequency_branch": self.use_frequency_branch,
            "use_target_spectrum": self.use_target_spectrum,
            "use_gate": self.use_gate,
        }
