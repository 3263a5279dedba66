"""The GRU of GRU4Rec and DIEN."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.checks import Shape, check_positive, get_sequence_width
from tfreq.layers.common.dense import Linear, apply_affine
from tfreq.layers.common.dropout import HashDropout
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.masking import Tensor
from tfreq.layers.ops.packing import Packing, gather_newest


class GRU(StoredKeysMixin, keras.layers.Layer):
    """A GRU whose update gate is scaled by a weight for each step.

    With the mask as weights, it is a plain GRU that skips padding. With attention weights, it is
    DIEN's AUGRU. The update gate weights the new state, whereas Keras's weights the previous one.
    """

    input_projection = StoredAs("from_input")
    rnn = StoredAs("loop")

    def build(self, input_shape: Shape) -> None:
        """Creates the input projection and the recurrent cell."""
        width = get_sequence_width(input_shape)
        policy = self.dtype_policy
        self.input_projection = Linear(3 * width, dtype=policy)
        self.input_projection.build(input_shape)
        cell = _GRUCell(width, dtype=policy)
        self.rnn = keras.layers.RNN(cell, return_sequences=True, dtype=policy)
        self.rnn.build((None, None, 3 * width + 2))

    def call(self, inputs: Tensor, weights: Tensor, packing: Packing | None = None) -> Tensor:
        """Runs the GRU over `inputs` `[batch, length, width]`, and returns the state at every step.

        `weights` `[batch, length]` scales each step's update gate: a mask skips padding, and
        attention weights give DIEN's AUGRU. With `packing` (sequence packing), each tensor row
        holds several histories, and the state is reset at the start of each.
        """
        weights = ops.cast(weights, inputs.dtype)[..., None]
        if packing:
            # A history starts from a zero state, and not from the previous history in its row.
            previous_reverse_positions = ops.roll(packing.reverse_positions, 1, axis=1)
            keeps_state = ops.cast(previous_reverse_positions > 0, inputs.dtype)[..., None]
        else:
            keeps_state = ops.ones_like(weights)
        cell_inputs = [self.input_projection(inputs), weights, keeps_state]
        return self.rnn(ops.concatenate(cell_inputs, axis=-1))


class _GRUCell(keras.layers.Layer):
    """One step of `GRU`."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.state_size = width

    def build(self, input_shape: Shape) -> None:
        """Creates the recurrent kernel and bias."""
        width = self.state_size
        self.kernel = self.add_weight((width, 3 * width), "orthogonal", name="kernel")
        self.bias = self.add_weight((3 * width,), "zeros", name="bias")

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Runs one GRU step with a weighted update gate, and returns `(state, [state])`.

        Args:
            inputs: `[B, 3 * D + 2]`: the projected input, the step's weight, and a flag that is 0
                to reset the state.
            states: The previous state `[B, D]`, in a list.
        """
        previous_state = states[0] * inputs[:, -1:]
        input_update, input_reset, input_candidate = ops.split(inputs[:, :-2], 3, axis=-1)
        projected_state = apply_affine(previous_state, self.kernel, self.bias)
        state_update, state_reset, state_candidate = ops.split(projected_state, 3, axis=-1)
        update_gate = ops.sigmoid(input_update + state_update)
        reset_gate = ops.sigmoid(input_reset + state_reset)
        candidate_state = ops.tanh(input_candidate + reset_gate * state_candidate)
        step_weight = inputs[:, -2:-1]
        state = previous_state + step_weight * update_gate * (candidate_state - previous_state)
        return state, [state]


class RecurrentEncoder(StoredKeysMixin, keras.layers.Layer):
    """A sequence encoder of dropout, GRU layers and a linear layer.

    Args:
        num_layers: The number of GRU layers.
        width: The width D of the inputs and outputs.
        dropout: The dropout rate of the inputs.
    """

    dropout_layer = StoredAs("drop")

    def __init__(self, num_layers: int, width: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(num_layers=num_layers)
        self.dropout_layer = HashDropout(dropout, dtype=self.dtype_policy)
        self.grus = [GRU(dtype=self.dtype_policy) for _ in range(num_layers)]
        self.dense = Linear(width, dtype=self.dtype_policy)
        for layer in (self.dropout_layer, *self.grus, self.dense):
            layer.build((None, None, width))
        self.supports_masking = True
        self.built = True

    def call(
        self,
        inputs: Tensor,
        mask: Tensor,
        training: bool = False,
        packing: Packing | None = None,
        newest_only: bool = False,
    ) -> Tensor:
        """Encodes embedded histories with dropout, the stacked GRUs and a linear layer.

        The GRUs skip the positions where `mask` is False. The output has the shape of `inputs`, or
        with `newest_only` is each history's last position, `[batch, width]`. With `packing`
        (sequence packing), each tensor row of `inputs` holds several histories.
        """
        hidden = self.dropout_layer(inputs, training=training)
        for gru in self.grus:
            hidden = gru(hidden, mask, packing=packing)
        if newest_only:
            hidden = gather_newest(hidden, packing)
        return self.dense(hidden)
