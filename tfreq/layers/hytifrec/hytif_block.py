"""HyTiFRec's encoder block."""

from collections.abc import Sequence
from typing import Any

import keras

from tfreq.layers.common.block import Block
from tfreq.layers.common.checks import Shape, check_fraction, check_positive
from tfreq.layers.common.residual import AddAndNorm
from tfreq.layers.common.sequence_layer import SequenceLayer
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.hytifrec.efficient_attention import EfficientAttention
from tfreq.layers.hytifrec.hybrid_filter import HybridFilter
from tfreq.layers.hytifrec.learnable_hybrid_filter import LearnableHybridFilter
from tfreq.layers.hytifrec.window_hybrid_filter import WindowHybridFilter, check_window
from tfreq.layers.ops.masking import Tensor
from tfreq.layers.ops.packing import Packing, gather_newest


@keras.saving.register_keras_serializable(package="tfreq")
class HyTiFBlock(Block, SequenceLayer):
    """One encoder block of HyTiFRec (equations 5 to 16).

    Two branches each apply efficient attention and then a hybrid filter. Their outputs are mixed as
    `gamma * learnable + (1 - gamma) * window`, and pass through a feed-forward network of width 4D.
    Every step is wrapped as `LayerNorm(x + Dropout(step(x)))`. The block is not causal, so a loss
    at every position would see its own label.

    The input and the output are `[B, L, D]`. The output is zero at padding.

    Args:
        num_heads: The number of attention heads. It must divide D.
        gamma: The weight of the learnable filter's branch, in `[0, 1]`.
        window: The frequency bins `(U, V)` that the window filter passes.
        dropout: The rate of every dropout layer.
        max_length: The period of the filters. It defaults to the length of the build shape.
        use_attention: Whether the branches have attention. False is the ablation "w/o EA".
        use_learnable_filter: False is the ablation "w/o LHF". The branch keeps its attention.
        use_window_filter: False is the ablation "w/o WHF". The branch keeps its attention.
        use_filter_residual: Whether the filters have a residual. False is "w/o RIAdd".
        learn_window: Whether to learn the edges of the window. They start at `window`.

    Call arguments:
        inputs: `[B, L, D]`, or a list or ragged tensor of sequences.
        mask: `[B, L]`, False at padding. It defaults to the Keras mask of `inputs`.
        training: Whether to apply dropout.
        packing: The layout of `inputs`, if its rows hold several histories.
        newest_only: Whether to return only the last position, `[B, D]`, which is much cheaper.

    Example:
        >>> HyTiFBlock(num_heads=2)(keras.random.normal((4, 10, 16))).shape
        TensorShape([4, 10, 16])
    """

    def __init__(
        self,
        num_heads: int = 1,
        gamma: float = 0.3,
        window: Sequence[float] = (0, 3),
        dropout: float = 0.5,
        max_length: int | None = None,
        use_attention: bool = True,
        use_learnable_filter: bool = True,
        use_window_filter: bool = True,
        use_filter_residual: bool = True,
        learn_window: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(dropout, **kwargs)
        check_positive(num_heads=num_heads, max_length=max_length)
        check_window(window)
        check_fraction(gamma=gamma)
        self.num_heads = num_heads
        self.gamma = gamma
        self.window = tuple(window)
        self.max_length = max_length
        self.use_attention = use_attention
        self.use_learnable_filter = use_learnable_filter
        self.use_window_filter = use_window_filter
        self.use_filter_residual = use_filter_residual
        self.learn_window = learn_window

    def build(self, input_shape: Shape) -> None:
        """Creates the block's two parallel branches, and its feed-forward network.

        Each branch is attention and then a frequency-domain filter, where enabled. The filter is
        learned in the first branch, and is a band-pass filter in the second.
        """
        learnable_filter = None
        if self.use_learnable_filter:
            learnable_filter = LearnableHybridFilter(
                max_length=self.max_length,
                use_residual=self.use_filter_residual,
                dtype=self.dtype_policy,
            )
        self.learnable_branch = self._create_branch(learnable_filter)

        window_filter = None
        if self.use_window_filter:
            window_filter = WindowHybridFilter(
                window=self.window,
                max_length=self.max_length,
                use_residual=self.use_filter_residual,
                learn_window=self.learn_window,
                dtype=self.dtype_policy,
            )
        self.window_branch = self._create_branch(window_filter)

        self.learnable_branch.build(input_shape)
        self.window_branch.build(input_shape)
        super().build(input_shape)

    def _create_branch(self, hybrid_filter: HybridFilter | None) -> "_Branch":
        """Creates one of the block's two unbuilt branches: linear attention, then `hybrid_filter`.

        Each branch has its own attention layer, or none if `use_attention` is False.
        `hybrid_filter` is a frequency-domain filter, or None to omit that step.
        """
        attention = None
        if self.use_attention:
            attention = EfficientAttention(self.num_heads, dtype=self.dtype_policy)
        return _Branch(attention, hybrid_filter, self.dropout, dtype=self.dtype_policy)

    def combine_positions(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool,
        packing: Packing | None,
        newest_only: bool,
    ) -> Tensor:
        """Mixes the outputs of the block's two branches, with the weights `gamma` and `1 - gamma`.

        Each branch applies attention and then a frequency-domain filter, which is learned in the
        first and a band-pass filter in the second. A step that the constructor's flags disable is
        skipped. This is the block's token-mixing step, before its feed-forward network. The output
        has the shape of `inputs`, `[batch, length, width]`, or is `[batch, width]` with
        `newest_only`, which computes only each history's newest position.
        """
        learnable_outputs = self.learnable_branch(
            inputs, mask=mask, training=training, packing=packing, newest_only=newest_only
        )
        window_outputs = self.window_branch(
            inputs, mask=mask, training=training, packing=packing, newest_only=newest_only
        )
        return self.gamma * learnable_outputs + (1 - self.gamma) * window_outputs

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | {
            "num_heads": self.num_heads,
            "gamma": self.gamma,
            "window": self.window,
            "learn_window": self.learn_window,
            "dropout": self.dropout,
            "max_length": self.max_length,
            "use_attention": self.use_attention,
            "use_learnable_filter": self.use_learnable_filter,
            "use_window_filter": self.use_window_filter,
            "use_filter_residual": self.use_filter_residual,
        }


class _Branch(StoredKeysMixin, keras.layers.Layer):
    """A branch of a `HyTiFBlock`: attention, then a filter. Either is None in an ablation."""

    attention_add_norm = StoredAs("after_attention")
    filter_add_norm = StoredAs("after_filter")

    def __init__(
        self,
        attention: EfficientAttention | None,
        hybrid_filter: HybridFilter | None,
        dropout: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.attention = attention
        self.hybrid_filter = hybrid_filter
        if attention:
            self.attention_add_norm = AddAndNorm(dropout, dtype=self.dtype_policy)
        if hybrid_filter:
            self.filter_add_norm = AddAndNorm(dropout, dtype=self.dtype_policy)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        """Builds the branch's attention layer and frequency-domain filter, skipping an absent one.

        Each is built with the residual and normalization layer that follows it.
        """
        if self.attention:
            self.attention.build(input_shape)
            self.attention_add_norm.build(input_shape)
        if self.hybrid_filter:
            self.hybrid_filter.build(input_shape)
            self.filter_add_norm.build(input_shape)

    def call(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        training: bool = False,
        packing: Packing | None = None,
        newest_only: bool = False,
    ) -> Tensor:
        """Applies linear self-attention and then a frequency-domain filter, each where present.

        Dropout, a residual addition and layer normalization follow each step. The output has the
        shape of `inputs`, `[batch, length, width]`, or is `[batch, width]` with `newest_only`,
        which computes only each history's newest position.
        """
        hidden = inputs
        if self.attention:
            attended = self.attention(hidden, mask=mask, packing=packing)
            hidden = self.attention_add_norm(hidden, attended, training=training)
        residual = gather_newest(hidden, packing) if newest_only else hidden
        if not self.hybrid_filter:
            return residual
        filtered = self.hybrid_filter(hidden, mask=mask, packing=packing, newest_only=newest_only)
        return self.filter_add_norm(residual, filtered, training=training)
