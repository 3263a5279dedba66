"""Model construction that neither reads nor changes the caller's global state."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from tfreq.models.base import SequenceModel

_GLOBAL_STATE_LOCK = threading.RLock()


@contextlib.contextmanager
def isolate_global_state(seed: int = 0, policy: str = "float32") -> Iterator[None]:
    """Context manager that sets the global random seeds and Keras's dtype policy in its block.

    It seeds Python's and NumPy's generators, holds a lock against other threads, and restores the
    previous state on exit. Keras draws the seeds of initializers and dropout layers from Python's
    global generator.
    """
    with _GLOBAL_STATE_LOCK:
        python_random_state = random.getstate()
        numpy_random_state = np.random.get_state()
        previous_policy = keras.config.dtype_policy()
        random.seed(seed)
        np.random.seed(seed)
        keras.config.set_dtype_policy(policy)
        try:
            yield
        finally:
            random.setstate(python_random_state)
            np.random.set_state(numpy_random_state)
            keras.config.set_dtype_policy(previous_policy)


def construct_model(create: Callable[..., SequenceModel], seed: int, policy: str) -> SequenceModel:
    """Returns a model with all its weights, initialized from `seed`.

    Args:
        create: Returns the model, given the keyword arguments `dtype` and `name`.
        seed: The seed of the initializers and the dropout layers.
        policy: The name of a Keras dtype policy.
    """
    with isolate_global_state(seed, policy):
        model = create(dtype=policy, name="model")
        if not model.built:
            model.build()
            # An error in a user's model is raised here, and not later inside XLA.
            model.call(model.create_example_inputs())
    return model


def clone_untrained(model: SequenceModel, **config_overrides: Any) -> SequenceModel:
    """Returns a newly initialized float32 model with the class and configuration of `model`.

    `config_overrides` replace constructor arguments. The weights are initialized from seed 0.
    """
    config = model.get_config() | config_overrides
    return construct_model(
        lambda **keras_arguments: type(model).from_config(config | keras_arguments),
        seed=0,
        policy="float32",
    )


def clone_as_float32(model: SequenceModel) -> SequenceModel:
    """Returns a copy of `model`, with the same weights, that computes in float32."""
    clone = clone_untrained(model)
    for source, target in zip(model.weights, clone.weights, strict=True):
        target.assign(source.value)  # Going through NumPy would copy each table twice.
    return clone
