"""Dropout whose mask comes from an integer hash."""

import keras
from keras import ops

from tfreq.layers.ops.masking import Tensor

# The shifts and multipliers of MurmurHash3's finalizer. Its last shift is omitted, because that
# changes only the low bits.
MURMUR3_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))


@keras.saving.register_keras_serializable(package="tfreq")
class HashDropout(keras.layers.Dropout):
    """Dropout that draws one random seed per call, and hashes it with each element's index.

    One generator draw per element would take a third of a training step on a CPU. The hash is a
    few integer operations, which XLA fuses with the adjacent operations.
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        """Applies dropout in training, and otherwise returns `inputs` unchanged."""
        if not training or self.rate == 0:
            return inputs
        seed = keras.random.randint((), 0, 2**31 - 1, seed=self.seed_generator)
        indices = ops.reshape(ops.arange(ops.size(inputs), dtype="int32"), ops.shape(inputs))
        return apply_hash_dropout(inputs, indices, seed, self.rate)


def apply_hash_dropout(values: Tensor, indices: Tensor, seed: Tensor, rate: float) -> Tensor:
    """Zeroes a pseudorandom fraction `rate` of `values`, and scales the rest by `1 / (1 - rate)`.

    Args:
        values: A float tensor.
        indices: Integers that broadcast to `values`. Values with equal indices are kept or dropped
            together.
        seed: A random integer scalar.
        rate: The dropout rate.
    """
    hashes = ops.cast(indices, "uint32") + ops.cast(seed, "uint32")
    for shift, multiplier in MURMUR3_ROUNDS:
        hashes = ops.bitwise_xor(hashes, ops.right_shift(hashes, _as_uint32(shift)))
        hashes = hashes * _as_uint32(multiplier)
    is_kept = hashes >= _as_uint32(int(rate * 2**32))
    return ops.where(is_kept, values * (1 / (1 - rate)), ops.zeros((), values.dtype))


def _as_uint32(value: int) -> Tensor:
    """Converts a Python integer to a uint32 scalar tensor."""
    return ops.convert_to_tensor(value, "uint32")
