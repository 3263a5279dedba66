"""Two custom models. In a checkout, train, compare and export them like any other:

python -m tfreq.train --config demo --model examples.own_model.RecentItems --out runs/own
python -m tfreq.compare --config demo --models fedin examples.own_model.BestMatch
python -m tfreq.export --run runs/own --model examples.own_model.RecentItems --out served
"""

import keras
from keras import ops

from tfreq.models import ClickModel, NextItemModel


class RecentItems(NextItemModel):
    """The user embedding is the sum of the history, with exponentially decaying weights."""

    # Each argument is a setting, as in --set 'RecentItems.decay = 0.5'. The base class takes the
    # rest, such as `width` and the sizes of the tables.
    def __init__(self, decay: float = 0.8, dropout: float = 0.1, **kwargs) -> None:
        super().__init__(**kwargs)
        self.decay = decay
        self.dropout_layer = keras.layers.Dropout(dropout)
        self.projection = keras.layers.Dense(self.width)

    def summarise(self, history, mask, training):
        """Maps `history` `[B, max_length, width]`, newest event last, to `[B, width]`."""
        reverse_positions = ops.flip(ops.arange(self.max_length, dtype="float32"), axis=0)
        weights = ops.cast(mask, "float32") * self.decay**reverse_positions
        history_sum = ops.sum(history * ops.cast(weights, history.dtype)[:, :, None], axis=1)
        return self.projection(self.dropout_layer(history_sum, training=training))


class BestMatch(ClickModel):
    """The interest in a candidate is dot-product attention over the history."""

    def __init__(self, inverse_temperature: float = 10.0, **kwargs) -> None:
        super().__init__(**kwargs)
        self.inverse_temperature = inverse_temperature

    def interest(self, summary, candidates, training):
        """Returns the attended history times each of the `candidates` `[B, C, D]`."""
        history, mask = summary
        scores = self.inverse_temperature * ops.einsum("bcd,bld->bcl", candidates, history)
        weights = ops.softmax(ops.where(mask[:, None], scores, -1e9))
        return ops.matmul(weights, history) * candidates
