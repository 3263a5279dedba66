"""The limits on the size of a request, which a graph checks before it does any work."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import tensorflow as tf

from tfreq.data.inputs import CANDIDATES, NUM_CANDIDATES, Input, K
from tfreq.retrieval.brute_force import MAX_K
from tfreq.serving.context import Request

MAX_BATCH_SIZE = 1_024
# The candidates of all rows together.
MAX_PAIRS = 100_000
# The values of one input.
MAX_VALUES = 30_000_000
# Allows TF Serving to merge any ten rows; see export/batching.config.
MAX_ROW_VALUES = MAX_VALUES // 10
# In seconds this is the year 5138. In milliseconds it is 1973.
MAX_TIME = 1e11

# The dynamic shape of each input.
type Shapes = dict[Input, tf.Tensor]
# For the message of each rule, a boolean scalar that is true if the request violates it.
type Rules = dict[str, tf.Tensor]


def validate_request(request: Request, inputs: Sequence[Input], for_onnx: bool) -> Request:
    """Returns `request` with in-graph checks of its shapes, sizes, time units and `k`.

    Computing any returned tensor fails if the request violates one of them. The range of
    `num_candidates` is checked like that of `k`. With `for_onnx`, an empty batch fails too.

    Args:
        request: The input tensors.
        inputs: The specifications of the tensors to check.
        for_onnx: Whether only ONNX operations may be used.
    """
    shapes = {spec: tf.shape(request[spec.name]) for spec in inputs}
    rules = _build_shape_rules(shapes) | build_time_unit_rules(request) | _build_k_rules(request)
    if for_onnx:
        # onnxruntime would divide by the number of rows, and crash the process.
        row_counts = [tf.shape(tensor)[0] for tensor in request.values()]
        rules["a request needs at least one row"] = tf.reduce_min(row_counts) < 1
    return enforce_rules(rules, request, for_onnx)


def enforce_rules(rules: Rules, tensors: Request, for_onnx: bool) -> Request:
    """Returns copies of `tensors` whose computation fails if any check in `rules` is violated.

    Without any rules, `tensors` itself is returned.

    Args:
        rules: For the message of each rule, whether the request violates it.
        tensors: The tensors whose values must not be computed if a rule is violated.
        for_onnx: Whether only ONNX operations may be used.
    """
    if not rules:
        return tensors
    if not for_onnx:
        with _assert_rules(rules):
            return {name: tf.identity(tensor) for name, tensor in tensors.items()}
    # ONNX has no assertion, but it rejects an index out of range, and names the node in the error.
    zeros = []
    for message, is_violated in rules.items():
        node_name = "_".join(message.replace(",", "").split())
        zeros.append(tf.gather([0], tf.cast(is_violated, tf.int32), name=node_name))
    zero = tf.reduce_sum(zeros)
    return {
        name: tf.reshape(tensor, [size + zero for size in tf.unstack(tf.shape(tensor))])
        for name, tensor in tensors.items()
    }


def assert_shape_limits(shapes: Shapes) -> AbstractContextManager[None]:
    """Returns a context manager whose TensorFlow ops run only if a request is within size limits.

    `shapes` has the shape of each request input. An in-graph assertion fails if they disagree, or
    exceed the maximum batch size, list length, candidate count or value count.
    """
    return _assert_rules(_build_shape_rules(shapes))


def _assert_rules(rules: Rules) -> AbstractContextManager[None]:
    """Returns a context manager whose TensorFlow ops run only after asserting the checks `rules`.

    `rules` maps an error message to a boolean scalar that is true on a violation. The assertion
    fails with the first such message.
    """
    is_violated = tf.stack(list(rules.values()))
    message = tf.gather(tf.constant(list(rules)), tf.argmax(tf.cast(is_violated, tf.int32)))
    assertion = tf.raw_ops.Assert(condition=~tf.reduce_any(is_violated), data=[message])
    return tf.control_dependencies([assertion])


def _build_shape_rules(shapes: Shapes) -> Rules:
    """Returns the checks of a request's input `shapes`, as {error message: is violated}.

    All inputs must have the same batch size, and an input with one value per item must be as long
    as its item list. The batch size, the list lengths, the candidate count and the value count must
    not exceed their maximums.
    """
    row_counts = tf.stack([shape[0] for shape in shapes.values()])
    max_row_count = tf.reduce_max(row_counts)
    rules = {
        f"a request may have at most {MAX_BATCH_SIZE:,} rows": max_row_count > MAX_BATCH_SIZE,
        "all inputs must have the same number of rows": max_row_count > tf.reduce_min(row_counts),
    }
    lengths = {spec.name: shape[1] for spec, shape in shapes.items() if spec.rank > 1}
    for spec in shapes:
        if spec.max_length:
            is_too_long = lengths[spec.name] > spec.max_length
            rules[f"{spec.name} may have at most {spec.max_length:,} ids a row"] = is_too_long
        if spec.aligned_with in lengths:
            is_misaligned = tf.not_equal(lengths[spec.name], lengths[spec.aligned_with])
            rules[f"{spec.name} must have the shape of {spec.aligned_with}"] = is_misaligned
    if CANDIDATES in shapes:
        has_too_many_pairs = tf.reduce_prod(shapes[CANDIDATES]) > MAX_PAIRS
        rules[f"a request may have at most {MAX_PAIRS:,} candidates in all"] = has_too_many_pairs
    sizes = tf.stack([tf.reduce_prod(tf.cast(shape, tf.float32)) for shape in shapes.values()])
    rules[f"an input may have at most {MAX_VALUES:,} values"] = tf.reduce_max(sizes) > MAX_VALUES
    is_too_wide = tf.reduce_max(sizes - MAX_ROW_VALUES * tf.cast(row_counts, tf.float32)) > 0
    rules[f"an input may have at most {MAX_ROW_VALUES:,} values a row"] = is_too_wide
    return rules


def _build_k_rules(request: Request) -> Rules:
    """Returns checks that the request's `k` and `num_candidates`, if present, are 1 to `MAX_K`.

    The result maps an error message to a boolean scalar that is true on a violation.
    """
    rules = {}
    for name in K.name, NUM_CANDIDATES.name:
        # A feature may have one of these names, but it is never int32.
        if (counts := request.get(name)) is not None and counts.dtype == tf.int32:
            is_out_of_range = tf.reduce_any((counts < 1) | (counts > MAX_K))
            rules[f"{name} must be from 1 to {MAX_K:,}"] = is_out_of_range
    return rules


def build_time_unit_rules(request: Request) -> Rules:
    """Returns checks that reject timestamps in milliseconds or finer, as {message: is violated}.

    Each float64 input of `request` holds timestamps, and fails if a magnitude exceeds `MAX_TIME`.
    """
    rules = {}
    for name, values in request.items():
        if values.dtype == tf.float64:
            too_large_count = tf.reduce_sum(tf.cast(tf.abs(values) > MAX_TIME, tf.int32))
            rules[f"{name} must be Unix times in seconds"] = too_large_count > 0
    return rules
