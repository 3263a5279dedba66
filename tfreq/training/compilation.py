"""Decides whether a network's training step or predictor is compiled with XLA."""

import keras
import tensorflow as tf

from tfreq.models import SequenceModel

# On a CPU, XLA at best halves the time of a step, but compiles for 5 to 20 seconds. It saves that
# much once the network has read about this many history positions.
MIN_XLA_POSITION_COUNT = 4_000_000


def should_use_xla(
    strategy: tf.distribute.Strategy, model: SequenceModel, sample_count: float
) -> bool:
    """Returns whether to compile a function that will run `model` on `sample_count` samples in all.

    The result depends on no timing, so a resumed run computes what an uninterrupted one does.
    """
    is_large = sample_count * model.max_length >= MIN_XLA_POSITION_COUNT
    return is_large or requires_xla(strategy, model)


def requires_xla(strategy: tf.distribute.Strategy, model: keras.Model) -> bool:
    """Returns whether `model` needs XLA for a job of any size: unless it is float32 on one CPU."""
    return (
        strategy.num_replicas_in_sync > 1
        or model.compute_dtype != "float32"
        or tf.DeviceSpec.from_string(model.weights[0].value.device).device_type != "CPU"
    )
