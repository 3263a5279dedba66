"""The reranker's candidates and feature values equal those of `reranker_reference`."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from tests.features import reranker_reference as reference
from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.feature_encoders import ContentEncoder, FeatureEncoder
from tfreq.data.examples.schema import Schema
from tfreq.data.features import Feature
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.statistics_snapshot import NEIGHBOR_COUNT, STATISTIC_NAMES, StatisticsSnapshot
from tfreq.features.user_history import UserHistory
from tfreq.ranking.candidate_pipeline import CandidatePipeline
from tfreq.ranking.reranker_spec import create_base_spec, create_spec
from tfreq.ranking.reranker_state import FeatureState
from tfreq.retrieval.brute_force import Retriever
from tfreq.tensors.constant_tables import create_constant_table
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING, UNKNOWN

CATALOG_SIZE = 180
# Items from this index on were added after the statistics were computed.
COUNTED_SIZE = 170
# Items from this index on have no embedding row. The even ones are retrievable by their attributes.
EMBEDDED_SIZE = 150
EMBEDDING_WIDTH = 4
ATTRIBUTE_VALUE_COUNT = 4
START_TIME = 1_700_000_000


def generate_catalog(rng, attribute_names, content_widths):
    """Returns a random `reference.Item` for each item index."""
    catalog = []
    for index in range(CATALOG_SIZE):
        is_item = index >= NUM_RESERVED_IDS
        is_counted = is_item and index < COUNTED_SIZE
        has_embedding = is_item and index < EMBEDDED_SIZE
        is_retrievable = has_embedding or (is_item and index % 2 == 0)
        attributes = dict.fromkeys(attribute_names)
        for name in attribute_names:
            if is_item and rng.random() < 0.8:
                attributes[name] = int(rng.integers(ATTRIBUTE_VALUE_COUNT))
        content_vectors = [
            rng.normal(size=width) * (is_item and rng.random() < 0.8) for width in content_widths
        ]
        statistics = {name: rng.normal() for name in reference.ITEM_STATISTIC_NAMES}
        neighbor_count = rng.choice([0, 3, NEIGHBOR_COUNT]) if is_counted else 0
        neighbors = rng.choice(range(NUM_RESERVED_IDS, COUNTED_SIZE), neighbor_count, replace=False)
        item = reference.Item(
            embedding=rng.normal(size=EMBEDDING_WIDTH) if is_retrievable else None,
            has_embedding=has_embedding,
            attributes=attributes,
            content_vectors=content_vectors,
            statistics=statistics if index < COUNTED_SIZE else catalog[UNKNOWN].statistics,
            covisitation_weights={int(neighbor): rng.uniform(0.01, 1) for neighbor in neighbors},
            is_popular=is_counted and rng.random() < 0.1,
        )
        catalog.append(item)
    return catalog


def generate_request(rng, length):
    """Returns a request with repeats, baskets, fractional seconds, and unknown and OOV items."""
    special_indices = [UNKNOWN, EMBEDDED_SIZE, EMBEDDED_SIZE + 1, COUNTED_SIZE]
    oov_indices = [CATALOG_SIZE, CATALOG_SIZE + 1]
    item_pool = [
        *rng.integers(NUM_RESERVED_IDS, CATALOG_SIZE, size=10),
        *special_indices,
        *oov_indices,
    ]
    time_deltas = rng.choice([0, 0, 0.4, 3, 200, 5000, 90_000], size=length)
    times = START_TIME + np.cumsum(time_deltas)
    return reference.Request(
        user_embedding=rng.normal(size=EMBEDDING_WIDTH),
        history=rng.choice(item_pool, size=length).tolist(),
        times=times.tolist(),
        now=times.max(initial=START_TIME) + rng.choice([-30, 0, 45.5, 4000, 500_000]),
        k=rng.choice([10, 120]),
        excluded=frozenset(rng.integers(NUM_RESERVED_IDS, CATALOG_SIZE, size=20).tolist()),
    )


def build_schema(catalog):
    """Returns the `Schema` of `catalog`, with two more attributes that no feature may read."""
    vocabulary = pa.array([str(value) for value in range(ATTRIBUTE_VALUE_COUNT)])
    encoders = [
        FeatureEncoder(Feature("tags", "item", "multi"), vocabulary, slot_count=2),
        FeatureEncoder(Feature("price", "item", "numeric"), pa.array([1.0])),
    ]
    columns = [np.full((CATALOG_SIZE, 3), NUM_RESERVED_IDS)]
    for name in catalog[0].attributes:
        encoders.append(FeatureEncoder(Feature(name, "item"), vocabulary))
        values = [item.attributes[name] for item in catalog]
        columns.append([UNKNOWN if value is None else NUM_RESERVED_IDS + value for value in values])
    for feature_index in range(len(catalog[0].content_vectors)):
        feature = Feature(f"content_{feature_index}", "item", "vector")
        vectors = np.float32([item.content_vectors[feature_index] for item in catalog])
        encoders.append(ContentEncoder(feature, pa.array([]), projection=None, vectors=vectors))
        columns.append(np.arange(CATALOG_SIZE))
    catalogue = Catalog(
        ids=pa.array([f"i{index}" for index in range(NUM_RESERVED_IDS, CATALOG_SIZE)]),
        num_embedded=EMBEDDED_SIZE - NUM_RESERVED_IDS,
        attributes=np.column_stack(columns).astype("int32"),
        in_item_table=np.array([item.embedding is not None for item in catalog]),
    )
    return Schema(catalogue, tuple(encoders))


def build_snapshot(catalog):
    """Returns the statistics and neighbors of `catalog`, read from the arrays that a run stores."""
    statistics = np.zeros((COUNTED_SIZE, len(reference.ITEM_STATISTIC_NAMES)), "float32")
    neighbor_rows = np.zeros(COUNTED_SIZE, "int32")
    neighbors = np.zeros((COUNTED_SIZE, NEIGHBOR_COUNT), "int32")
    weights = np.zeros((COUNTED_SIZE, NEIGHBOR_COUNT), "float32")
    for index, item in enumerate(catalog[:COUNTED_SIZE]):
        statistics[index] = [item.statistics[name] for name in reference.ITEM_STATISTIC_NAMES]
        row = COUNTED_SIZE - index
        for column, (neighbor, weight) in enumerate(item.covisitation_weights.items()):
            neighbor_rows[index] = row
            neighbors[row, column] = neighbor
            weights[row, column] = weight
    popular_indices = [index for index, item in enumerate(catalog) if item.is_popular]
    arrays = {
        "statistics": statistics,
        "popular": np.int32([PADDING, *popular_indices]),
        "partner_row": neighbor_rows,
        "partners": neighbors,
        "strengths": weights,
        "levels": np.ones(3),
    }
    return StatisticsSnapshot.from_arrays(arrays)


def extract_candidates(catalog, requests, spec):
    """Returns tfreq's item indices, eligibility and features for `requests`, as one batch."""
    schema = build_schema(catalog)
    # The row of an item that is not retrievable must never be used, so it is not zero.
    embeddings = np.full((schema.catalog.num_ranked, EMBEDDING_WIDTH), 9, "float32")
    for index, item in enumerate(catalog):
        if item.embedding is not None:
            embeddings[index] = item.embedding
    retriever = Retriever.from_table(schema.catalog, create_constant_table(embeddings, "float32"))

    shape = (len(requests), 1 + max(len(request.history) for request in requests))
    histories = np.full(shape, PADDING, "int32")
    times = np.full(shape, np.nan)
    excluded_pairs = []
    for row, request in enumerate(requests):
        histories[row, : len(request.history)] = request.history
        times[row, : len(request.history)] = request.times
        excluded_pairs.extend((row, index) for index in request.excluded)
    now = np.float64([request.now for request in requests])
    pipeline = CandidatePipeline(FeatureState(spec, build_snapshot(catalog)), schema, retriever)
    candidates = pipeline.run(
        user_embeddings=tf.constant([request.user_embedding for request in requests], "float32"),
        history=UserHistory.from_request(
            tf.constant(histories), tf.constant(times), tf.constant(now)
        ),
        k=tf.constant([request.k for request in requests], "int32"),
        excluded=tf.constant(excluded_pairs, "int32"),
    )
    return [tensor.numpy() for tensor in candidates]


def assert_features_match(catalog, requests, spec=None):
    """Compares the candidates of each request, and their features by name, with the reference.

    `spec` is that of a new reranker by default.
    """
    spec = spec or create_spec(build_schema(catalog))
    names = spec.feature_names
    all_indices, all_eligible, all_features = extract_candidates(catalog, requests, spec)
    assert all_features.shape[-1] == len(names)
    for row, request in enumerate(requests):
        expected = reference.compute_features(catalog, request)
        is_candidate = all_indices[row] != PADDING
        indices = all_indices[row, is_candidate].tolist()
        assert sorted(indices) == sorted(expected)
        assert set(all_indices[row, all_eligible[row]]) == expected.keys() - request.excluded
        for column, name in enumerate(names):
            np.testing.assert_allclose(
                all_features[row, is_candidate, column],
                [float(expected[index][name]) for index in indices],
                atol=2e-5,
                err_msg=f"Column {column} ({name}) of request {row}",
            )


@pytest.mark.parametrize(
    ("attribute_names", "content_widths"),
    [([], []), (["category"], []), ([], [3]), (["category", "brand"], [3, 2])],
    ids=["ids_only", "attribute", "content", "two_of_each"],
)
def test_features_of_timed_requests_match_reference(attribute_names, content_widths):
    rng = np.random.default_rng(0)
    catalog = generate_catalog(rng, attribute_names, content_widths)
    requests = [generate_request(rng, length) for length in (0, 1, 2, 5, 15, 16, 17, 60)]
    assert_features_match(catalog, requests)


@pytest.mark.parametrize(
    ("attribute_names", "content_widths"), [([], []), (["category", "brand"], [3])]
)
def test_base_spec_has_column_order_of_runs_stored_without_names(attribute_names, content_widths):
    catalog = generate_catalog(np.random.default_rng(0), attribute_names, content_widths)
    expected = reference.list_feature_names(attribute_names, has_content=bool(content_widths))
    assert list(create_base_spec(build_schema(catalog)).feature_names) == expected


def test_columns_follow_any_selection_and_order_of_stored_names():
    rng = np.random.default_rng(6)
    catalog = generate_catalog(rng, ["category"], [3])
    spec = create_spec(build_schema(catalog))
    names = tuple(rng.permutation(spec.feature_names)[:20].tolist())
    spec = dataclasses.replace(spec, feature_names=names)
    assert_features_match(catalog, [generate_request(rng, length=20)], spec)


def test_features_with_missing_times_match_reference():
    rng = np.random.default_rng(1)
    catalog = generate_catalog(rng, ["category"], [3])
    requests = []
    for length in 1, 4, 40:
        timed = generate_request(rng, length)
        unknown_times = [math.nan] * length
        requests += [
            dataclasses.replace(timed, now=math.nan),
            dataclasses.replace(timed, times=unknown_times),
            dataclasses.replace(timed, times=unknown_times, now=math.nan),
            dataclasses.replace(timed, times=[math.nan, *timed.times[1:]]),
            dataclasses.replace(timed, times=[*timed.times[:-1], math.nan]),
        ]
    assert_features_match(catalog, requests)


def test_features_ignore_events_before_newest_thousand():
    rng = np.random.default_rng(2)
    catalog = generate_catalog(rng, [], [])
    request = generate_request(rng, length=1010)
    request.history[9] = CATALOG_SIZE + 5
    request.history[10] = CATALOG_SIZE + 6
    request.times[9] = math.nan
    assert_features_match(catalog, [request])


def test_max_content_similarity_is_negative_only_without_padding():
    rng = np.random.default_rng(3)
    catalog = generate_catalog(rng, [], [3])
    catalog[NUM_RESERVED_IDS].content_vectors = [np.ones(3)]
    requests = [
        dataclasses.replace(generate_request(rng, length), history=[NUM_RESERVED_IDS] * length)
        for length in (15, 16)
    ]
    assert_features_match(catalog, requests)


def test_retrieval_logit_without_reference_items_matches_reference():
    rng = np.random.default_rng(5)
    catalog = generate_catalog(rng, [], [])
    for item in catalog:
        item.is_popular = False
        item.covisitation_weights = {}
    assert_features_match(catalog, [generate_request(rng, length=5)])


def test_item_statistics_match_their_names():
    rng = np.random.default_rng(4)
    log = pd.DataFrame({"user": rng.integers(20, size=400), "item": rng.integers(12, size=400)})
    log["time"] = START_TIME + 600 * np.arange(len(log))
    dataset = Data().prepare_training(load_log(Source(features=()), log), clicks_only=True)
    statistics = StatisticsSnapshot.from_statistics(ItemStatistics(dataset)).log_statistics

    training_log = log[log["time"] <= dataset.trained_rows.end_time]
    newest_time = training_log["time"].max()
    period_seconds = newest_time - START_TIME
    for index, item_id in enumerate(dataset.schema.catalog.ids.to_pylist(), start=NUM_RESERVED_IDS):
        rows = training_log[training_log["item"] == int(item_id)]
        expected = {
            "item.event.count.all_time": math.log(len(rows) + 0.3),
            "item.event.count_per_user.all_time": math.log(
                (len(rows) + 1) / (rows["user"].nunique() + 1)
            ),
        }
        for percent in 10, 3, 1:
            half_life = period_seconds * percent / 100
            count = sum(0.5 ** ((newest_time - time) / half_life) for time in rows["time"])
            expected[f"item.event.count.half_life_{percent}_percent"] = math.log(count + 0.3)
        actual = dict(zip(STATISTIC_NAMES, statistics[index], strict=True))
        assert actual == pytest.approx(expected, abs=1e-5)
