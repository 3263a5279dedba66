"""Our layers and models on Keras's JAX backend, beside the PyTorch baseline on the same device.

It reports samples a second. It needs JAX and Keras, and no TensorFlow. Ids are random, histories
are full, and no input pipeline runs on either side. A model's step includes Adam; a layer's is its
forward and backward pass.
"""

import argparse
import itertools
import os
import statistics
from collections.abc import Callable
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the baseline needs memory too

import jax
import keras
import numpy as np

from benchmarks.measurement import add_torch_option, run_torch_baseline, time_calls
from benchmarks.recording import Recorder, create_parser
from tfreq import layers
from tfreq.layers.ops import fourier
from tfreq.models import FEDIN, HyTiFRec

WIDTH = 64
CATEGORY_COUNT = 400
ITEM_COUNTS = {"hytifrec": 12_101, "fedin": 3_416}
LAYER_NAMES = ("LearnableHybridFilter", "WindowHybridFilter", "TargetAwareSpectralFilter")
FOURIER_METHODS = ("fft", "matrix")
DTYPE_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16"}


def build_model_step(name: str, length: int, batch_size: int, policy: str) -> Callable[[], Any]:
    """Returns a function that runs one compiled training step of the model `name`, and waits."""
    item_count = ITEM_COUNTS[name]
    ids = np.random.default_rng(0).integers(1, item_count, size=(batch_size, length + 1))
    model: keras.Model
    inputs: Any
    if name == "hytifrec":
        model = HyTiFRec(item_count, max_length=length, dtype=policy)
        inputs = ids[:, :-1]
        targets = ids[:, -1]
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    else:
        model = FEDIN((item_count, CATEGORY_COUNT), max_length=length, dtype=policy)
        fields = np.stack([ids, ids % CATEGORY_COUNT], axis=-1)
        inputs = {"history": fields[:, :-1], "candidates": fields[:, -1:]}
        targets = ids[:, :1] % 2
        model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    model.train_on_batch(inputs, targets)  # builds the optimizer and the metrics
    variable_groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in group] for group in variable_groups)
    train_step = jax.jit(model.train_step, donate_argnums=0)
    batch = jax.device_put((inputs, targets))

    def run_step() -> float:
        """Updates `state`, and returns the loss."""
        nonlocal state
        logs, state = train_step(state, batch)
        return float(logs["loss"])

    return run_step


def build_layer_step(name: str, length: int, batch_size: int, policy: str) -> Callable[[], Any]:
    """Returns a function that runs a forward and a backward pass of the layer `name`, and waits."""
    layer = getattr(layers, name)(dtype=policy)
    inputs = [keras.random.normal((batch_size, length, WIDTH))]
    if name == "TargetAwareSpectralFilter":
        inputs.append(inputs[0][:, 0])
    layer.build(*(tensor.shape for tensor in inputs))

    def compute_loss(weights: list[Any], inputs: list[Any]) -> Any:
        """Computes the mean square of the layer's output."""
        outputs, _ = layer.stateless_call(weights, [], *inputs)
        return (outputs.astype("float32") ** 2).mean()

    compute_gradients = jax.jit(jax.grad(compute_loss, argnums=(0, 1)))
    weights = [variable.value for variable in layer.weights]
    return lambda: jax.block_until_ready(compute_gradients(weights, inputs))


def measure_throughputs(name: str, length: int, arguments: argparse.Namespace) -> dict[str, float]:
    """Measures samples a second for each Fourier method and precision, and for PyTorch."""
    is_model = name in ITEM_COUNTS
    build_step = build_model_step if is_model else build_layer_step
    throughputs = {}
    for method, precision in itertools.product(arguments.methods, arguments.precisions):
        with fourier.force_method(method):
            run_step = build_step(name, length, arguments.batch, DTYPE_POLICIES[precision])
            step_seconds = statistics.median(time_calls(run_step, arguments.seconds))
        throughputs[f"{method}_{precision}"] = arguments.batch / step_seconds
    if arguments.torch and is_model:
        baseline = run_torch_baseline(
            arguments.torch,
            name,
            items=ITEM_COUNTS[name],
            length=length,
            batch=arguments.batch,
            device="cpu" if jax.default_backend() == "cpu" else "cuda",
        )
        throughputs["torch_float32"] = baseline["train_samples_per_second"]
    return throughputs


def main() -> None:
    """Records `accelerator`."""
    parser = create_parser(__doc__)
    add_torch_option(parser)
    names = [*ITEM_COUNTS, *LAYER_NAMES]
    parser.add_argument("--names", nargs="+", default=names, choices=names)
    parser.add_argument("--lengths", type=int, nargs="+", default=[50, 200, 1000, 2000])
    parser.add_argument("--methods", nargs="+", default=FOURIER_METHODS, choices=FOURIER_METHODS)
    parser.add_argument(
        "--precisions", nargs="+", default=[*DTYPE_POLICIES], choices=DTYPE_POLICIES
    )
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure")
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save, hardware=jax.devices()[0].device_kind)
    for name, length in itertools.product(arguments.names, arguments.lengths):
        values = measure_throughputs(name, length, arguments) | {"batch_size": arguments.batch}
        recorder.record("accelerator", {"name": name, "length": length}, values)


if __name__ == "__main__":
    main()
