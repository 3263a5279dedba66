"""Inputs that a caller of an ONNX file may omit. An omitted input arrives without rows."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from tfreq.data.inputs import COUNT_TIME_KEY, HISTORY, IMPRESSIONS, NOW, Input
from tfreq.serving.context import Request
from tfreq.serving.limits import enforce_rules


def fill_omitted_inputs(request: Request, groups: Sequence[Sequence[Input]]) -> Request:
    """Returns an ONNX `request` with each omitted optional input filled with missing values.

    An omitted input arrives with a batch size of 0, and is filled as the Python API fills it. The
    graph fails if an input is present without another one that it depends on.

    Args:
        request: All inputs of a signature.
        groups: The optional inputs, in groups that are sent together, such as `times` and `now`.
            `now` is treated as omitted unless the first input of some group is present.
    """
    specs = {spec.name: spec for group in groups for spec in group}
    is_present = {name: tf.shape(request[name])[0] > 0 for name in specs}
    rules = {
        f"{name} needs {dependency} too": is_present[name] & ~is_present[dependency]
        for name, spec in specs.items()
        for dependency in (spec.aligned_with, *spec.dependencies)
        if dependency in specs
    }
    if NOW.name in specs:
        # A request time alone would mean that the user has had no impression.
        has_events = functools.reduce(
            tf.logical_or, (is_present[group[0].name] for group in groups)
        )
        is_present[NOW.name] &= has_events
    filled = request | enforce_rules(rules, {HISTORY.name: request[HISTORY.name]}, for_onnx=True)
    row_count = tf.shape(filled[HISTORY.name])[0]
    for name, spec in specs.items():
        leading_shape = (
            tf.unstack(tf.shape(filled[spec.aligned_with])) if spec.aligned_with else [row_count]
        )
        shape = [*leading_shape, 1][: spec.rank]
        missing_values = tf.fill(shape, tf.constant(spec.missing_value, spec.dtype))
        filled[name] = _select_tensor(is_present[name], request[name], missing_values)
    if IMPRESSIONS.name in specs and len(groups) > 1:
        unknown_times = tf.fill([row_count], tf.constant(NOW.missing_value, NOW.dtype))
        filled[COUNT_TIME_KEY] = _select_tensor(
            is_present[IMPRESSIONS.name], filled[NOW.name], unknown_times
        )
    return filled


def _select_tensor(condition: tf.Tensor, if_true: tf.Tensor, if_false: tf.Tensor) -> tf.Tensor:
    """Selects between tensors of different shapes, which `tf.where` cannot."""
    return tf.cond(condition, lambda: if_true, lambda: if_false)
