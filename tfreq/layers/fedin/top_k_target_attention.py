"""FEDIN's top-k attention pooling."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import Shape, check_positive
from tfreq.layers.common.target_layer import TargetLayer, ensure_candidate_axis, get_common_width
from tfreq.layers.ops.masking import MASKED_LOGIT, Tensor, compute_masked_softmax


@keras.saving.register_keras_serializable(package="tfreq")
class TopKTargetAttention(TargetLayer):
    """Attention over the k positions that best match the target (FEDIN, equation 6).

    The layer computes `softmax(top_k(history @ target / sqrt(D))) @ history`.

    The inputs are a history `[B, L, D]` and a target `[B, D]` or `[B, C, D]`. The output has the
    shape of the target. Padding is never selected, and an empty history gives zeros.

    Args:
        k: The number of positions to attend to. A shorter history uses all of its positions.

    Call arguments:
        history: `[B, L, D]`, or a list or ragged tensor of sequences.
        target: `[B, D]` or `[B, C, D]`.
        mask: `[B, L]`, False at padding. It defaults to the Keras mask of `history`.

    Example:
        >>> history = keras.random.normal((2, 10, 16))
        >>> target = keras.random.normal((2, 16))
        >>> TopKTargetAttention(k=3)(history, target).shape
        TensorShape([2, 16])
    """

    def __init__(self, k: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(k=k)
        self.k = k

    def build(self, history_shape: Shape, target_shape: Shape) -> None:
        """Validates the shapes. The layer has no weights."""
        get_common_width(history_shape, target_shape)

    def compute_outputs(
        self, history: Tensor, mask: Tensor, target: Tensor, training: bool
    ) -> Tensor:
        """Pools `history` by attention over the k events that best match each `target` item.

        The scores are scaled dot products, and padding is never selected. A history with fewer than
        k events uses all of them, and an empty one gives zeros. The result has the shape of
        `target`.
        """
        mask = mask[:, None]
        query = ensure_candidate_axis(target) * history.shape[-1] ** -0.5
        scores = ops.einsum("bcd,bld->bcl", query, history)

        sort_keys = ops.where(mask, ops.cast(ops.stop_gradient(scores), "float32"), MASKED_LOGIT)
        # k more masked entries make any history long enough for `top_k`.
        sort_keys = ops.pad(sort_keys, [(0, 0), (0, 0), (0, self.k)], constant_values=MASKED_LOGIT)
        _, top_positions = ops.top_k(sort_keys, self.k)
        positions = ops.arange(ops.shape(history)[1])
        is_top_k = ops.any(ops.equal(top_positions[..., None], positions), axis=2)

        weights = compute_masked_softmax(scores, ops.logical_and(is_top_k, mask))
        return ops.reshape(ops.matmul(weights, history), ops.shape(target))

    def compute_output_shape(self, history_shape: Shape, target_shape: Shape) -> Shape:
        """Returns the output shape, which equals the target's."""
        return target_shape

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {"k": self.k}
