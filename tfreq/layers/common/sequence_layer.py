"""The base class of layers that accept variable-length sequences."""

import inspect
from typing import Any

import keras

from tfreq.layers.common.stored_keys import StoredKeysMixin
from tfreq.layers.ops.ragged import is_ragged, pad_sequences


class SequenceLayer(StoredKeysMixin, keras.layers.Layer):
    """A layer whose first input is a batch of sequences `[B, L, D]`.

    Its mask is the input's Keras mask or the argument `mask`. Sequences of different lengths, as a
    list or a ragged tensor, are padded at their end and masked.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Pads and masks a ragged first input, and then calls the layer."""
        first_parameter = next(iter(inspect.signature(self.call).parameters))
        if not args and first_parameter in kwargs:
            args = (kwargs.pop(first_parameter),)
        if args and is_ragged(args[0]):
            sequences, mask = pad_sequences(args[0], "float32")
            kwargs["mask"] = mask
            return super().__call__(sequences, *args[1:], **kwargs)
        return super().__call__(*args, **kwargs)
