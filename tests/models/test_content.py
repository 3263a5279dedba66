"""Text and vector features, and recommendations of items that have no events."""

import dataclasses
import importlib.util

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA

import tfreq
from tests.helpers import build_tiny_bindings, create_task_and_network, write_csv
from tests.serving.runtimes import run_onnx, run_saved_model
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config import read_config
from tfreq.data.examples.item_tables import ItemTable
from tfreq.data.examples.schema_fitting import extend_schema, fit_schema
from tfreq.data.features import Feature
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.data.readers.values import text_encoder
from tfreq.errors import TfreqError
from tfreq.retrieval.brute_force import Retriever
from tfreq.serving import saved_model
from tfreq.serving.serving_module import ServingModule
from tfreq.utils.ids import NUM_RESERVED_IDS

VECTOR_FEATURE = {"name": "image", "scope": "item", "kind": "vector"}
TEXT_FEATURE = {"name": "title", "scope": "item", "kind": "text"}
NUM_TOPICS = 6
NUM_ITEMS_WITH_EVENTS = 60


def generate_item_table(num_items):
    """Returns an item table in which only its vector shows item i's topic, `i % NUM_TOPICS`."""
    noise = np.random.default_rng(0).normal(0, 0.05, (num_items, NUM_TOPICS))
    vectors = np.eye(NUM_TOPICS)[np.arange(num_items) % NUM_TOPICS] + noise
    return pd.DataFrame({"item": [f"i{i}" for i in range(num_items)], "image": list(vectors)})


def generate_events(num_users=150, num_items=NUM_ITEMS_WITH_EVENTS, time_offset=0):
    """Returns a log in which each user clicks 7 items of one topic."""
    rng = np.random.default_rng(time_offset)
    rows = []
    for user in range(num_users):
        items = rng.permutation(num_items // NUM_TOPICS)[:7] * NUM_TOPICS + user % NUM_TOPICS
        times = 1_700_000_000 + time_offset + rng.choice(9999, 7)
        rows += [(f"u{user}", f"i{item}", time) for item, time in zip(items, times, strict=True)]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def load_log_with_values(values, feature=VECTOR_FEATURE):
    """Returns a log with one item for each of the feature's raw `values`."""
    frame = pd.DataFrame({"user": 1, "item": range(len(values)), feature["name"]: values})
    return load_log(Source(features=[feature]), frame)


def fit_schema_on_values(values, feature=VECTOR_FEATURE, num_training_rows=None):
    """Fits a schema on the first `num_training_rows` of `values`, by default on all."""
    is_training_row = np.arange(len(values)) < (num_training_rows or len(values))
    return fit_schema(load_log_with_values(values, feature), is_training_row, 1)


def get_item_content(schema):
    """Returns the reduced content vector of each item of `schema`."""
    return schema.get_content_tables()[0][schema.catalog.attributes[NUM_RESERVED_IDS:, 0]]


def test_vectors_are_projected_on_principal_components_of_training_items(monkeypatch):
    monkeypatch.setattr("tfreq.data.examples.content.MAX_DIMENSIONS", 3)
    vectors = np.random.default_rng(0).normal(2, [5, 1, 3, 0.1, 2], (30, 5))
    vectors[20:] *= 10
    pca = PCA(3).fit(vectors[:20])
    expected = pca.transform(vectors) / np.sqrt(pca.transform(vectors[:20]).var(axis=0).sum())

    with_held_out_items = fit_schema_on_values([*vectors, None], num_training_rows=20)
    with_added_items = extend_schema(
        fit_schema_on_values(list(vectors[:20])), load_log_with_values([*vectors, None])
    )
    for schema in (with_held_out_items, with_added_items):
        assert_allclose(get_item_content(schema), [*expected, [0, 0, 0]], atol=1e-4)
        norms = np.linalg.norm(schema.build_content_vectors(), axis=1)
        assert_allclose(norms, [0, 0, *[1] * 30, 0], atol=1e-6)
    assert dataclasses.replace(schema, encoders=()).build_content_vectors() is None


def test_vector_text_formats_parse_equally():
    equal_values = ["[1, -0.25]", "1|-0.25", "[ 1.e+00 -2.5e-01 ]", "{1,-.25}", "(1.0, -0.25)"]
    missing_values = ["", "[]", "NULL", "nan"]
    vectors = get_item_content(fit_schema_on_values([*equal_values, "3 3", *missing_values]))
    assert (vectors[:5] == vectors[0]).all()
    assert vectors[0] != vectors[5]
    assert not vectors[6:].any()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[1, 2, 3]", "line 2, column image: .* has 3 numbers, but other .* have 2"),
        ("[1, nan]", "line 2, .*'nan' is not a finite number"),
        ("[1, 1e99]", "'1e99' is not a finite number"),
        ("0,5|0,25", "'0,5' is not a finite number"),
        ("1||2", "'' is not a finite number"),
    ],
)
def test_malformed_vector_is_rejected(value, message, tmp_path):
    table = pd.DataFrame({"item": ["i0", "i1", "i2"], "image": [value, "1|2", "3|4"]})
    source = Source(features=[VECTOR_FEATURE], item_table=write_csv(table, tmp_path / "items.csv"))
    with pytest.raises(TfreqError, match=message):
        load_log(source, generate_events())


def test_content_feature_requires_item_scope():
    with pytest.raises(TfreqError, match="scope must be 'item'"):
        Feature("bio", "user", "text")


def test_content_feature_requires_a_value_in_training_rows():
    with pytest.raises(TfreqError, match="No item of the training rows has a value"):
        fit_schema_on_values(["", "1|2"], num_training_rows=1)


def test_added_vectors_must_have_the_trained_length():
    with pytest.raises(TfreqError, match=r"have 3 numbers, but .* vectors of 2"):
        extend_schema(fit_schema_on_values(["1|2"]), load_log_with_values(["", "1|2|3"]))


def test_encoder_directory_without_tokenizer_is_rejected(tmp_path):
    with pytest.raises(TfreqError, match=r"Cannot get tokenizer\.json"):
        fit_schema_on_values(["soap"], TEXT_FEATURE | {"encoder": str(tmp_path)})


def test_missing_text_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TfreqError, match=r"\[text\]"):
        fit_schema_on_values(["soap"], TEXT_FEATURE)


def test_text_embeddings_equal_published_values_and_are_cached(monkeypatch):
    feature = Feature(**TEXT_FEATURE)
    texts = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    vectors = text_encoder.TextEncoder(feature.encoder).encode([*texts, "word " * 999])
    # The cosines in the quick start of Sentence Transformers.
    cosines = (vectors @ vectors.T)[[0, 0, 1], [1, 2, 2]]
    assert_allclose(cosines, [0.6660, 0.1046, 0.1411], atol=2e-4)

    # From here on, the embeddings can only come from the cache.
    monkeypatch.delattr("onnxruntime.InferenceSession")
    schema = fit_schema_on_values([*texts, ""], TEXT_FEATURE)
    reduced = get_item_content(schema)
    assert np.argmax(reduced[1:3] @ reduced[0]) == 0
    assert not reduced[3].any()
    with pytest.raises(TfreqError, match="differs from the one that the run used"):
        schema.encoders[0].projection._replace(fingerprint="other").load_embedder(feature)


def create_bindings(directory, num_items, model_name, *bindings, epochs=1):
    """Writes an item table, with one item that has no vector, and returns bindings that read it."""
    items = pd.concat([generate_item_table(num_items), pd.DataFrame({"item": ["blank"]})])
    path = directory / "items.parquet"
    items.to_parquet(path)
    return build_tiny_bindings(
        model_name,
        f"Source.features = [{VECTOR_FEATURE}]",
        f"Source.item_table = '{path}'",
        *bindings,
        epochs=epochs,
    )


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, no_export):
    """A next-item run whose item table has one item without events for each topic."""
    directory = tmp_path_factory.mktemp("content")
    bindings = create_bindings(directory, 66, "hytifrec", "NextItem.memory = False", epochs=8)
    tfreq.fit(generate_events(), "next_item", directory / "run", bindings=bindings, quiet=True)
    return directory / "run"


def test_item_without_events_is_recommended_to_users_of_its_topic(run_directory):
    model = tfreq.load(run_directory)
    histories = [[f"i{topic + NUM_TOPICS * i}" for i in range(5)] for topic in range(NUM_TOPICS)]
    recommendations, _ = model.recommend(histories, k=6)
    for topic, items in enumerate(recommendations):
        new_items = [item for item in items if int(item[1:]) >= NUM_ITEMS_WITH_EVENTS]
        assert new_items == [f"i{NUM_ITEMS_WITH_EVENTS + topic}"]
    assert "blank" not in model.items


@pytest.mark.parametrize(
    ("new_items", "expected_ids"), [(True, ["0", "1", "new"]), (False, ["0", "1"])]
)
def test_item_without_events_is_recommendable_only_from_item_table(
    new_items, expected_ids, tmp_path
):
    log = load_log_with_values(["1|2", "2|1", "3|3"])
    schema = fit_schema(log, np.array([True, True, False]), 1, recommend_new_items=new_items)
    path = write_csv(pd.DataFrame({"item": ["1", "new"], "image": "0|1"}), tmp_path / "items.csv")
    catalog = ItemTable.read(schema, Source(), path).apply_to_schema(schema).catalog
    assert catalog.get_raw_ids(np.flatnonzero(catalog.is_recommendable)).to_pylist() == expected_ids

    retriever = Retriever(catalog, tf.ones((catalog.num_ranked, 1)).__getitem__)
    top_items = retriever.retrieve_top_k(tf.ones((1, 1)), 4, tf.zeros((0, 2), "int32"))[0].numpy()
    assert catalog.get_raw_ids(top_items[top_items > 0]).to_pylist() == expected_ids


@pytest.mark.slow
def test_exports_equal_python_api_for_items_added_after_training(run_directory, tmp_path):
    model = tfreq.load(run_directory)
    request = {"history": np.array([["i3", "i9", "i15", "i21", "i27"]], object)}
    (items,), (scores,) = model.recommend(request["history"], k=9)

    # The added item's vector is distinct from, but almost equal to, that of i63.
    vector = generate_item_table(66)["image"][63] + 1e-6
    added_items = pd.DataFrame({"item": ["added"], "image": [vector]})
    response = run_onnx(model.export(tmp_path / "model.onnx", items=added_items), request)
    rank = list(items).index("i63")
    assert sorted(response["items"][0]) == sorted([*items, "added"])
    assert_allclose(response["scores"][0], np.insert(scores, rank, scores[rank]), atol=1e-3)

    service = ServingModule(RunDirectory(run_directory).load_model())
    signatures = service.build_signatures()
    assert "with_attributes" not in signatures
    saved_model.write(service, {"serving_default": signatures["serving_default"]}, tmp_path / "tf")
    response = run_saved_model(tf.saved_model.load(tmp_path / "tf"), request)
    assert list(response["items"][0, :9]) == list(items)
    assert_allclose(response["scores"][0, :9], scores, atol=1e-5)


def test_warm_start_keeps_content_vectors_and_appends_new_ones(run_directory, tmp_path):
    bindings = create_bindings(tmp_path, 72, "hytifrec", f"Run.init_from = '{run_directory}'")
    events = pd.concat([generate_events(), generate_events(num_items=72, time_offset=10_000)])
    task, network = create_task_and_network(
        read_config("next_item", bindings), tmp_path / "child", events
    )
    parent = RunDirectory(run_directory).load_model()
    parent_table = parent.model.items.tables[1]
    child_table = network.items.tables[1]
    assert child_table.embeddings.shape[0] == NUM_RESERVED_IDS + 72
    assert_array_equal(child_table.embeddings, task.schema.get_content_tables()[0])
    assert_array_equal(child_table.embeddings[: NUM_RESERVED_IDS + 66], parent_table.embeddings)
    assert_array_equal(parent_table.embeddings, parent.schema.get_content_tables()[0])
    assert_array_equal(child_table.kernel, parent_table.kernel)


def test_click_model_scores_items_added_after_training(tmp_path, no_export):
    bindings = create_bindings(tmp_path, 62, "din")
    tfreq.fit(generate_events(), "click", tmp_path / "run", bindings=bindings, quiet=True)
    items = generate_item_table(62)
    # The vectors of a and b almost equal those of i60 and i61.
    added_items = pd.DataFrame({"item": ["a", "b"], "image": list(items["image"][60:] + 1e-6)})
    pd.concat([items, added_items]).to_parquet(tmp_path / "items.parquet")
    candidates = pd.DataFrame({"user": "u2", "item": ["i60", "i61", "a", "b"]})
    model = tfreq.load(tmp_path / "run")
    predictions = model.predict(generate_events(), candidates=candidates, quiet=True)
    probabilities = predictions["probability"].to_numpy()
    assert_allclose(probabilities[2:], probabilities[:2], atol=1e-5)
    assert abs(probabilities[0] - probabilities[1]) > 1e-4
