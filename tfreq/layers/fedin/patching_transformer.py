"""FEDIN's time branch."""

import math
from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import (
    Shape,
    check_length,
    check_positive,
    check_rate,
    get_sequence_width,
    resolve_max_length,
)
from tfreq.layers.common.dense import MLP, Linear, create_normal_initializer
from tfreq.layers.common.sequence_layer import SequenceLayer
from tfreq.layers.common.stored_keys import StoredAs
from tfreq.layers.fedin.transformer_block import TransformerBlock
from tfreq.layers.ops.masking import Tensor, align_right, mask_padding, resolve_mask


@keras.saving.register_keras_serializable(package="tfreq")
class PatchingTransformer(SequenceLayer):
    """A Transformer over the patches of a sequence (FEDIN, section 2.2).

    The sequence is split into patches, counting back from the newest position. Each patch is
    flattened, projected to width D, and added to a learned position embedding. A Transformer block
    encodes the patches, and an MLP along the patch axis turns them into `num_interests` vectors.

    The input is `[B, L, D]` and the output `[B, num_interests, D]`. Padding may be on either side.
    Patches that hold only padding are masked.

    Args:
        patch_size: The number of positions in a patch.
        num_interests: The number of output vectors.
        num_heads: The number of attention heads. It must divide D.
        hidden_units: The hidden width of the MLP along the patches.
        dropout: The dropout rate in the Transformer block.
        max_length: The maximum input length. It defaults to the length of the build shape.

    Call arguments:
        inputs: `[B, L, D]`, or a list or ragged tensor of sequences.
        mask: `[B, L]`, False at padding. It defaults to the Keras mask of `inputs`.
        training: Whether to apply dropout.
        aligned: Whether `inputs` already has `max_length` positions, with all padding in front and
            zero. True saves a copy.

    Example:
        >>> PatchingTransformer(patch_size=4)(keras.random.normal((2, 10, 16))).shape
        TensorShape([2, 5, 16])
    """

    patch_projection = StoredAs("project")
    interest_mlp = StoredAs("along_patches")

    def __init__(
        self,
        patch_size: int = 5,
        num_interests: int = 5,
        num_heads: int = 2,
        hidden_units: int = 64,
        dropout: float = 0.0,
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(patch_size=patch_size, num_interests=num_interests, num_heads=num_heads)
        check_positive(hidden_units=hidden_units, max_length=max_length)
        check_rate(dropout=dropout)
        self.patch_size = patch_size
        self.num_interests = num_interests
        self.num_heads = num_heads
        self.hidden_units = hidden_units
        self.dropout = dropout
        self.max_length = max_length

    def build(self, input_shape: Shape) -> None:
        """Creates the patch projection, the position embeddings, the encoder and the MLP."""
        width = get_sequence_width(input_shape)
        self.history_length = resolve_max_length(self.max_length, input_shape)
        self.num_patches = math.ceil(self.history_length / self.patch_size)
        self.patch_projection = Linear(width, dtype=self.dtype_policy)
        self.patch_projection.build((None, self.patch_size * width))
        # They start small, because the patches are weighted by a softmax over the whole history.
        self.position_embeddings = self.add_weight(
            (self.num_patches, width), create_normal_initializer(), name="positions"
        )
        self.encoder = TransformerBlock(self.num_heads, self.dropout, dtype=self.dtype_policy)
        self.encoder.build((None, self.num_patches, width))
        self.interest_mlp = MLP((self.hidden_units, self.num_interests), dtype=self.dtype_policy)
        self.interest_mlp.build((None, self.num_patches))

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        training: bool = False,
        aligned: bool = False,
    ) -> Tensor:
        """Encodes a history `[batch, length, width]` as vectors `[batch, num_interests, width]`.

        A Transformer block encodes patches of `patch_size` consecutive positions, and an MLP along
        the patch axis produces the interest vectors. `aligned` says that `inputs` already has
        `max_length` positions with zero padding in front, which saves a copy if `patch_size`
        divides `max_length`. Raises a `ValueError` if `inputs` is longer than the layer's maximum
        length.
        """
        check_length(inputs.shape, self.history_length)
        patch_width = self.patch_size * inputs.shape[-1]
        padded_length = self.num_patches * self.patch_size
        mask = resolve_mask(inputs, mask)
        if not aligned or padded_length != self.history_length:
            inputs, mask = align_right(inputs, mask, padded_length)
        patches = ops.reshape(inputs, (-1, self.num_patches, patch_width))
        # Padding is in front, so a patch is valid if its last position is.
        patch_mask = mask[:, self.patch_size - 1 :: self.patch_size]
        hidden = self.patch_projection(patches) + self.position_embeddings
        hidden = self.encoder(hidden, mask=patch_mask, training=training)
        interests = self.interest_mlp(ops.transpose(mask_padding(hidden, patch_mask), (0, 2, 1)))
        return ops.transpose(interests, (0, 2, 1))

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        """Returns no mask, because every interest vector is valid."""
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Returns the output shape `[B, num_interests, D]`."""
        return (input_shape[0], self.num_interests, input_shape[2])

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {
            "patch_size": self.patch_size,
            "num_interests": self.num_interests,
            "num_heads": self.num_heads,
            "hidden_units": self.hidden_units,
            "dropout": self.dropout,
            "max_length": self.max_length,
        }
