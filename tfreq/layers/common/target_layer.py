"""The base class and shape helpers of layers that read a history with respect to a target."""

from typing import Any

from keras import ops

from tfreq.layers.common.checks import Shape, get_sequence_width
from tfreq.layers.common.sequence_layer import SequenceLayer
from tfreq.layers.ops.masking import Tensor, resolve_mask


class TargetLayer(SequenceLayer):
    """A layer that is called as `layer(history, target)`. Subclasses define `compute_outputs`.

    The history is `[B, L, D]`. The target is `[B, D]`, or `[B, C, D]` for C candidates. As for
    every other layer, the mask is the history's Keras mask or the argument `mask`.
    """

    def call(
        self,
        history: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        training: bool = False,
        history_mask: Tensor | None = None,
    ) -> Tensor:
        """Applies the layer to the embedded `history` and the `target` (candidate) embeddings.

        It passes both to the subclass's `compute_outputs`, with a boolean padding mask: `mask`, or
        else `history_mask`, or else all True. In a call with several tensors, Keras passes the
        history's mask as `history_mask`.
        """
        mask = resolve_mask(history, history_mask if mask is None else mask)
        return self.compute_outputs(history, mask, target, training)

    def compute_outputs(
        self, history: Tensor, mask: Tensor, target: Tensor, training: bool
    ) -> Tensor:
        """Computes the output for a `history` and a `target` item. A subclass must override it.

        `history` is `[batch, length, width]`, and `mask` is always a boolean tensor
        `[batch, length]`. `target` is `[batch, width]` or `[batch, candidates, width]`.
        """
        raise NotImplementedError

    def compute_mask(self, history: Tensor, previous_mask: Any) -> None:
        """Returns no mask, because the output has no time axis."""
        return None


def get_common_width(history_shape: Shape, target_shape: Shape) -> int:
    """Returns the embedding width, the last axis, that the history and the target shapes share.

    Raises a `ValueError` unless they are `[batch, length, width]` and either `[batch, width]` or
    `[batch, candidates, width]`, with the same known width.
    """
    width = get_sequence_width(history_shape)
    if len(target_shape) not in (2, 3) or target_shape[-1] != width:
        raise ValueError(
            f"The target must be [batch, {width}] or [batch, candidates, {width}], as wide as the "
            f"history. Received: shape={target_shape}"
        )
    return width


def ensure_candidate_axis(target: Tensor) -> Tensor:
    """Returns the item embeddings `target` as `[batch, candidates, width]`.

    A `target` of the shape `[batch, width]` gets a candidate axis of size 1.
    """
    return target[:, None] if len(target.shape) == 2 else target


def unflatten_like_target(rows: Tensor, target: Tensor) -> Tensor:
    """Splits the first axis of `rows` `[batch * candidates, ...]` into its two factors.

    The result has the leading axes of the item embeddings `target`: `[batch, candidates]`, or only
    `[batch]` if `target` is `[batch, width]`.
    """
    return ops.reshape(rows, (*ops.shape(target)[:-1], *rows.shape[1:]))
