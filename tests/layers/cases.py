"""Factories for every public layer and for its inputs."""

import inspect

import numpy as np

from tfreq import layers

WIDTH = 8


def requires_target(layer):
    """Returns whether `layer` is called with a history and a target."""
    return "target" in inspect.signature(layer.call).parameters


def create_layer(class_name, **arguments):
    """Returns an unbuilt public layer whose output can be as wide as `WIDTH`."""
    if class_name == "ComplexDense":
        arguments["units"] = WIDTH // 2
    return getattr(layers, class_name)(**arguments)


def apply_layer(layer, sequences, targets, mask):
    """Calls any public layer with the inputs that it takes, and returns its main output."""
    if requires_target(layer):
        return layer(sequences, targets, mask=mask)
    if isinstance(layer, layers.ComplexDense):
        return layer(sequences)
    outputs = layer(sequences, mask=mask)
    return outputs[0] if isinstance(layer, layers.RevIN) else outputs


def randomize_weights(layer, rng):
    """Assigns random weights, because initial values such as 0 or 1 could hide an error."""
    for weight in layer.weights:
        mean = 1.0 if weight.name == "gamma" else 0.0
        weight.assign(rng.normal(mean, 0.3, weight.shape))


def create_padded_batch(rng, length):
    """Returns sequences, targets and a mask. The padding holds noise.

    The sequences are full, left-padded, right-padded, padded on both sides, of length 1, and empty.
    """
    spans = [(0, length), (3, length), (0, length - 3), (1, length - 2), (2, 3), (0, 0)]
    mask = np.array([[start <= i < stop for i in range(length)] for start, stop in spans])
    sequences = rng.normal(size=(len(spans), length, WIDTH)).astype("float32")
    targets = rng.normal(size=(len(spans), WIDTH)).astype("float32")
    return sequences, targets, mask
