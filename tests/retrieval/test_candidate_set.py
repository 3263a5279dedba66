"""The union of several generators' proposals, against a plain loop."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tfreq.retrieval.candidate_set import CandidateSet
from tfreq.tensors.named_columns import NamedColumns
from tfreq.utils.ids import PADDING, UNKNOWN


@pytest.mark.parametrize("empty_row", range(3))
def test_candidates_and_aggregates_match_plain_loop(empty_row):
    rng = np.random.default_rng(empty_row)
    history = rng.integers(9, size=(6, 12), dtype="int32")
    popular = rng.integers(14, size=(6, 4), dtype="int32")
    history[empty_row] = PADDING
    popular[empty_row] = UNKNOWN
    values = rng.random((6, 12, 2)).astype("float32")
    candidates = CandidateSet({"popular": tf.constant(popular), "history": tf.constant(history)})
    aggregates = candidates.aggregate("history", NamedColumns({("a", "b"): tf.constant(values)}))
    sums, first_values = (columns.select("a", "b").numpy() for columns in aggregates)
    is_in_history = candidates.is_proposed_by("history").numpy()

    for row, items in enumerate(candidates.items.numpy()):
        expected_items = {*history[row], *popular[row]} - {PADDING, UNKNOWN}
        assert sorted(items[items > PADDING]) == sorted(expected_items)
        for column, item in enumerate(items):
            entries = values[row, (history[row] == item) & (item > PADDING)]
            assert is_in_history[row, column] == (len(entries) > 0)
            assert_allclose(sums[row, column], entries.sum(axis=0), atol=1e-6)
            assert_allclose(first_values[row, column], entries[:1].sum(axis=0))
