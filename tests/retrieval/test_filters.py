"""The eligibility filter gives one answer for candidate lists, dense scores and sparse scores."""

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import tensorflow as tf
from numpy.testing import assert_array_equal

from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.item_tables import ItemAvailability
from tfreq.data.examples.schema import Schema
from tfreq.data.features import Feature
from tfreq.retrieval.filters import NO_SCORE, EligibilityFilter, ItemFilter

ITEMS = np.arange(2, 8, dtype="int32")
EXCLUDED = np.int32([[2, 4], [0, 3], [1, 5], [0, 3]])
# Row 0 excludes item 3. Row 1 allows 5 to 7, but excludes 5. Row 2 excludes 4, and accepts only
# red items, which are the even ones.
EXPECTED_ITEMS = [[2, 4, 5, 6, 7], [6, 7], [2, 6]]
EXPECTED_MASK = np.array([np.isin(ITEMS, items) for items in EXPECTED_ITEMS])


@pytest.fixture(scope="module")
def eligibility():
    red_id = 2
    colors = np.int32([0, 1, *(red_id + ITEMS % 2)])[:, None]
    catalog = Catalog(pa.array(ITEMS).cast(pa.string()), len(ITEMS), colors)
    schema = Schema(catalog, (FeatureEncoder(Feature("color", "item"), pa.array(["red", "blue"])),))
    item_filter = ItemFilter(ItemAvailability(schema))
    return EligibilityFilter(
        excluded=tf.constant(EXCLUDED),
        allowed=tf.constant([[1, 5], [1, 6], [1, 7]]),
        item_filter=item_filter,
        attribute_filter=item_filter.build_attribute_filter([tf.constant([[0], [0], [red_id]])]),
    )


def test_candidate_mask_applies_all_conditions(eligibility):
    assert_array_equal(eligibility.compute_mask(tf.constant([ITEMS] * 3)), EXPECTED_MASK)


def test_dense_scores_are_masked_like_candidates(eligibility):
    scores = eligibility.mask_scores(tf.ones([3, len(ITEMS)]), start=ITEMS[0])
    assert_array_equal(scores, np.where(EXPECTED_MASK, 1, NO_SCORE))


def test_row_filters_match_batch_filter(eligibility):
    get_row_filter = eligibility.split_by_row(tf.constant(3))
    for row, expected in enumerate(EXPECTED_MASK):
        assert_array_equal(get_row_filter(row).compute_mask(tf.constant([ITEMS]))[0], expected)


def test_sparse_scores_lose_excluded_pairs():
    scores = scipy.sparse.csr_array(np.ones((3, 8)))
    expected = np.ones((3, 8))
    expected[EXCLUDED[:, 0], EXCLUDED[:, 1]] = 0
    assert_array_equal(EligibilityFilter(EXCLUDED).mask_sparse_scores(scores).toarray(), expected)
