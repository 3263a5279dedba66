"""Parses serialized `tf.Example`s into a request."""

from collections.abc import Sequence

import tensorflow as tf

from tfreq.data.inputs import Input
from tfreq.serving.context import Request
from tfreq.serving.limits import assert_shape_limits, build_time_unit_rules, enforce_rules


def parse_examples(examples: tf.Tensor, inputs: Sequence[Input]) -> Request:
    """Parses serialized `tf.Example`s `[B]` into dense request tensors, by input name.

    A feature that an example lacks gets its input's missing value. The graph fails if a list
    exceeds the size limits, or if a timestamp's magnitude exceeds `MAX_TIME`, which is too large
    for Unix seconds.

    Args:
        examples: Serialized `tf.Example`s.
        inputs: The inputs to parse. Each must come after the item list that it is aligned with.
    """
    features = {
        # An example's floats are float32, which is too coarse for times.
        spec.name: tf.io.RaggedFeature(
            "int64" if spec.dtype == "float64" else spec.dtype, row_splits_dtype=tf.int32
        )
        for spec in inputs
    }
    ragged_values = tf.io.parse_example(examples, features)
    request: Request = {}
    for spec in inputs:
        values = tf.cast(ragged_values[spec.name], spec.dtype)
        request[spec.name] = _to_dense_input(spec, values, request)
    return enforce_rules(build_time_unit_rules(request), request, for_onnx=False)


def _to_dense_input(spec: Input, values: tf.RaggedTensor, request: Request) -> tf.Tensor:
    """Converts one parsed `tf.Example` feature `[B, (n)]` into the dense tensor of input `spec`.

    An input with one value per item is padded or cut to the shape of its item list in `request`. A
    multi-valued feature is split at its separator into a last axis of tokens.
    """
    # An example has no nested lists, so a multi-valued feature's tokens are joined as in a log.
    separator = spec.feature.separator if spec.feature and spec.is_list else None
    if spec.aligned_with:
        dense = values.to_tensor(spec.missing_value, shape=tf.shape(request[spec.aligned_with]))
    elif separator:
        dense = tf.strings.reduce_join(values, axis=1, separator=separator)
    elif spec.is_list:
        dense = _pad_lists(spec, values)
    else:
        dense = values.to_tensor(spec.missing_value, shape=[None, 1])[:, 0]
    if separator:
        return tf.strings.strip(_pad_lists(spec, tf.strings.split(dense, separator)))
    return dense


def _pad_lists(spec: Input, lists: tf.RaggedTensor) -> tf.Tensor:
    """Converts the ragged string `lists` of the input `spec` to a dense tensor padded with "".

    It first asserts the request size limits, because one long list determines the padded length of
    all batch entries.
    """
    shape = lists.bounding_shape(out_type=tf.int32)
    with assert_shape_limits({spec: shape}):
        return lists.to_tensor("", shape=tf.unstack(tf.identity(shape), len(lists.shape)))
