"""Operations within each row of a batch, built only from operations that ONNX supports."""

import math

import tensorflow as tf

# The number of adjacent scores over which the blockwise top-k takes one maximum.
BLOCK_SIZE = 32


def gather_in_rows(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gathers from each row of `values` `[B, L]` the entries at that row's `indices` `[B, n]`."""
    row_count, length = tf.unstack(tf.shape(values))
    return tf.gather(tf.reshape(values, [-1]), indices + length * tf.range(row_count)[:, None])


def gather_with_padding(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gathers from each row of `values` `[B, L]` by 1-based `indices` `[B, n]`; index 0 gives 0."""
    return gather_in_rows(tf.pad(values, [[0, 0], [1, 0]]), indices)


def compute_blockwise_top_k(scores: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the values and indices `[B, k]` of `tf.math.top_k`, faster for very long rows.

    The top k lie in the k blocks that have the highest maxima, and a maximum is cheap. Ties are
    broken as in `tf.math.top_k`.
    """
    row_count, length = tf.unstack(tf.shape(scores))
    block_count = (length + BLOCK_SIZE - 1) // BLOCK_SIZE
    paddings = [[0, 0], [0, block_count * BLOCK_SIZE - length]]
    padded_scores = tf.pad(scores, paddings, constant_values=-math.inf)
    blocks = tf.reshape(padded_scores, [row_count, block_count, BLOCK_SIZE])
    top_blocks = tf.math.top_k(tf.reduce_max(blocks, axis=2), tf.minimum(k, block_count))
    block_indices = tf.sort(top_blocks.indices)
    block_scores = tf.gather(blocks, block_indices, batch_dims=1)
    flat_shape = [row_count, tf.shape(block_indices)[1] * BLOCK_SIZE]
    top = tf.math.top_k(tf.reshape(block_scores, flat_shape), k)
    block_starts = gather_in_rows(block_indices, top.indices // BLOCK_SIZE) * BLOCK_SIZE
    return top.values, block_starts + top.indices % BLOCK_SIZE


def compute_max_count(counts: tf.Tensor) -> tf.Tensor:
    """Returns the maximum of `counts` `[B]`, and at least 1, also for an empty batch."""
    return tf.reduce_max(tf.concat([counts, [1]], axis=0))


def find_indices_newest_first(mask: tf.Tensor) -> tf.Tensor:
    """Returns the 1-based indices of the true entries of `mask` `[B, L]`, last entry first.

    The result is `[B, L + 1]`, padded with zeros, as `gather_with_padding` takes it.
    """
    length = tf.shape(mask)[1] + 1
    indices = tf.pad(tf.cast(mask, tf.int32), [[0, 0], [1, 0]]) * tf.range(length)
    return tf.math.top_k(indices, length).values


def replace_nan(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `values` `[B, L]` with NaN replaced by 0, and a mask that is False where it was NaN.

    It gathers, because tf2onnx turns `tf.where` into products, which propagate NaN.
    """
    is_number = ~tf.math.is_nan(values)
    indices = tf.cast(is_number, tf.int32) * (1 + tf.range(tf.shape(values)[1]))
    return gather_with_padding(values, indices), is_number


def to_row_pairs(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns the pairs `(b, values[b, j])`, as `[n, 2]`, where `mask` `[B, L]` is true."""
    coordinates = tf.where(mask)
    rows = tf.cast(coordinates[:, 0], tf.int32)
    return tf.stack([rows, tf.gather_nd(values, coordinates)], axis=1)


def is_listed(values: tf.Tensor, row_pairs: tf.Tensor) -> tf.Tensor:
    """Returns a mask `[B, L]` that is true where `(b, values[b, j])` is in `row_pairs` `[n, 2]`."""
    row_count = tf.cast(tf.shape(values)[0], tf.int64)
    row_pairs = tf.cast(row_pairs, tf.int64)
    listed_keys = row_pairs[:, 1] * row_count + row_pairs[:, 0]
    value_keys = tf.cast(values, tf.int64) * row_count + tf.range(row_count)[:, None]
    # `tf.unique` numbers keys by first appearance, so the listed keys get the lowest codes.
    codes = tf.unique(tf.concat([listed_keys, tf.reshape(value_keys, [-1])], axis=0))[1]
    pair_count = tf.shape(row_pairs)[0]
    max_listed_code = tf.reduce_max(tf.concat([codes[:pair_count], [-1]], axis=0))
    return tf.reshape(codes[pair_count:] <= max_listed_code, tf.unstack(tf.shape(values)))
