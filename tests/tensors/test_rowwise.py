"""Row-wise tensor operations, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from tfreq.tensors.rowwise import compute_blockwise_top_k


@pytest.mark.parametrize(("length", "k"), [(5, 5), (64, 3), (1000, 21), (1000, 100)])
def test_blockwise_top_k_equals_stable_sort(length, k):
    scores = np.random.default_rng(0).integers(60, size=(7, length)).astype("float32")
    values, indices = compute_blockwise_top_k(tf.constant(scores), k)
    np.testing.assert_array_equal(indices, np.argsort(-scores, kind="stable")[:, :k])
    np.testing.assert_array_equal(values, -np.sort(-scores)[:, :k])
