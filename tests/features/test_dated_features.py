"""The reranker's features of dated attributes, against values that are computed by hand."""

import types

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from tfreq.data.examples.catalog import Catalog, ItemVersions
from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.schema import Schema
from tfreq.data.features import Feature
from tfreq.data.timeline import VALUE_KEY, Timeline
from tfreq.features.dated_features import DatedAttributeFeatures, ItemValueLookup
from tfreq.features.ranking_feature import HISTORY_GENERATOR
from tfreq.retrieval.candidate_set import CandidateSet
from tfreq.tensors.named_columns import NamedColumns

ITEM = 2
OUT_OF_VOCABULARY_ITEM = 9


def create_timeline(values, dtype):
    """Returns versions of `ITEM` at the times 100, 130, 140 and 200."""
    times = np.array([100.0, 130, 140, 200])
    return Timeline.from_rows(np.full(4, ITEM), times, np.array(values, dtype), key_count=3)


PRICES = create_timeline([10, 20, 5, 8], "float32")
STATUSES = create_timeline([[2], [3], [3], [2]], "int32")
VERSIONS = ItemVersions(
    ids={"price": STATUSES, "status": STATUSES},
    numbers={"price": PRICES, VALUE_KEY: PRICES},
    catalog_time=210,
)
SCHEMA = Schema(
    Catalog(pa.array(["a"]), 1, np.ones((3, 2), "int32"), versions=VERSIONS),
    (
        FeatureEncoder(Feature("price", "item", "numeric"), pa.array([9.0])),
        FeatureEncoder(Feature("status", "item"), pa.array(["in stock", "sold out"])),
    ),
)


def compute_features(event_times, request_time):
    """Returns the features of `ITEM` by name, for a user with two events of it."""
    history = types.SimpleNamespace(
        items=tf.constant([[OUT_OF_VOCABULARY_ITEM, ITEM, ITEM]]),
        times=tf.constant([[event_times[0], *event_times]], tf.float64),
        attribute_time=tf.constant([request_time], tf.float64),
    )
    sources = CandidateSet({HISTORY_GENERATOR: history.items})
    candidates = types.SimpleNamespace(items=sources.items, sources=sources)
    group = DatedAttributeFeatures()
    group.build(SCHEMA, {})
    names = group.list_names(SCHEMA)
    columns = NamedColumns(group.compute(types.SimpleNamespace(history=history), candidates))
    unknown_item_row, item_row = columns.select(*names).numpy()[0]
    assert not unknown_item_row.any()
    return {name.removeprefix("dated."): value for name, value in zip(names, item_row, strict=True)}


def test_features_read_versions_of_request_and_of_newest_event():
    usual_price = (30 * 10 + 10 * 20 + 20 * 5) / 60
    assert compute_features([110, 50], request_time=160) == pytest.approx(
        {
            "price.is_known": 1,
            "price.log_level": np.log(6),
            "price.is_positive": 1,
            "price.change_from_previous": (5 - 20) / 12.5,
            "price.change_from_usual": (5 - usual_price) / ((5 + usual_price) / 2),
            "price.change_since_seen": (5 - 10) / 7.5,
            "status.is_known": 1,
            "status.has_changed_since_seen": 1,
            "status.is_value_0": 0,
            "status.is_value_1": 1,
        },
        rel=1e-5,
    )


def test_request_before_first_version_has_zero_features():
    assert not any(compute_features([60, 50], request_time=99).values())


def test_masked_times_read_request_version_and_missing_times_read_newest():
    features = compute_features([np.nan, np.nan], request_time=160)
    assert features["price.log_level"] == pytest.approx(np.log(6))
    assert features["price.change_since_seen"] == features["status.has_changed_since_seen"] == 0
    features = compute_features([np.nan, np.nan], request_time=np.nan)
    assert features["price.log_level"] == pytest.approx(np.log(9))


def test_values_are_read_as_of_request_time():
    times = tf.constant([99, 135, np.nan], tf.float64)
    values, is_known = ItemValueLookup(SCHEMA.catalog).look_up(tf.fill([3, 1], ITEM), times)
    assert values.numpy().ravel().tolist() == [0, 20, 8]
    assert is_known.numpy().ravel().tolist() == [False, True, True]


def test_group_has_no_names_without_versions():
    catalog = Catalog(pa.array(["a"]), 1, np.ones((3, 2), "int32"))
    assert DatedAttributeFeatures().list_names(Schema(catalog, SCHEMA.encoders)) == ()
