"""The types of a model's batches and outputs, and the compilation of functions of a batch."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# The model's `inputs`, and beside them the entries that the loss or the metrics need.
type Batch = dict[str, Any]
# Arrays by name, each with one row for each sample.
type Outputs = dict[str, np.ndarray]

_is_xla_enabled = contextvars.ContextVar("is_xla_enabled", default=True)


def compile_with_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` in a `tf.function` that XLA compiles, without AutoGraph.

    Within `configure_compilation(use_xla=False)`, the result is a plain graph instead.
    """
    return tf.function(function, autograph=False, jit_compile=_is_xla_enabled.get())


def cache_on_model[Model: keras.Model, Layout, Function](
    build_function: Callable[[Model, Layout], Function],
) -> Callable[[Model, Layout], Function]:
    """Decorates `build_function(model, packing)`, so that it repeats its last result if it can.

    Consecutive predictions for the same samples have equal packings, and then trace and compile
    only once. The result may depend only on the model's variables and its `isolated_branch`.
    """

    @functools.wraps(build_function)
    def get_function(model: Model, packing: Layout) -> Function:
        """Returns the function of the model's previous call if that was equal, or builds it."""
        # The function refers to the model, so a cache elsewhere would keep its tables in memory.
        # Keras neither tracks nor saves an entry of `vars` that is not a container.
        attribute = f"_cached_{build_function.__name__}"
        if attribute not in vars(model):
            vars(model)[attribute] = functools.lru_cache(maxsize=1)(
                lambda packing, _uses_xla, _branch: build_function(model, packing)
            )
        return vars(model)[attribute](packing, _is_xla_enabled.get(), model.isolated_branch)

    return get_function


@contextlib.contextmanager
def configure_compilation(use_xla: bool) -> Iterator[None]:
    """Context manager in which to create and to call the functions of `compile_with_xla`.

    With `use_xla`, it changes nothing. Otherwise they are plain graphs for one CPU, which start
    quickly because Grappler does not optimize them. Their operations run one at a time: the order
    in which `AddN` sums would otherwise depend on the timing of threads, and so would the results.
    """
    if use_xla:
        yield
        return
    token = _is_xla_enabled.set(False)
    try:
        with (
            disable_graph_optimizer(),
            tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"),
        ):
            yield
    finally:
        _is_xla_enabled.reset(token)


@contextlib.contextmanager
def disable_graph_optimizer() -> Iterator[None]:
    """Context manager in which graphs run without Grappler, which takes seconds for a large one."""
    option = "disable_meta_optimizer"
    was_disabled = tf.config.optimizer.get_experimental_options().get(option, False)
    tf.config.optimizer.set_experimental_options({option: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({option: was_disabled})
