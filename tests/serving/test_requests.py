"""Requests are never misread: event order, time units, unknown values and unknown ids."""

import dataclasses
import json
import shutil
import warnings
from math import nan
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_equal

import tfreq
from tests.helpers import ROOT, generate_click_log, write_csv
from tfreq import TfreqError, UnknownValueWarning
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.examples.item_tables import ItemTable, close_catalog
from tfreq.data.examples.schema_files import read_schema, write_schema
from tfreq.data.examples.schema_fitting import extend_schema
from tfreq.data.inputs import HISTORY, NOW, TIMES
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.models.construction import clone_untrained
from tfreq.serving import onnx, onnx_size
from tfreq.serving.event_order import sort_events
from tfreq.serving.recommender import Recommender
from tfreq.serving.serving_module import ServingModule
from tfreq.serving.unknown_values import MAX_DISTINCT_WARNINGS_PER_INPUT, UnknownValueChecker
from tfreq.workflows.export import ExportJob

NEXT_ITEM_RUN = ROOT / "tests/runs/stored/v5-next_item"
CLICK_RUN = ROOT / "tests/runs/stored/v5-click"
START = 1_704_067_200
# Longer than the models' max_length of 6.
EVENTS = pd.DataFrame(
    {
        "history": [f"i{index}" for index in range(12)],
        "times": START + 3 ** np.arange(12),
        "action": ["view", "buy", "buy"] * 4,
        "history_category": ["c1", "c2", "c3", ""] * 3,
    }
)
REQUEST_TIME = START + 200_000
# More than the count features read.
IMPRESSIONS = pd.DataFrame(
    {
        "impressions": [f"i{index % 7}" for index in range(300)],
        "impression_times": START + 600 * np.arange(300),
        "outcomes": np.arange(300) % 3 == 0,
    }
)


@pytest.fixture(scope="module")
def next_item_model():
    return tfreq.load(NEXT_ITEM_RUN)


@pytest.fixture(scope="module")
def click_model():
    """The stored click run, with a network that has count features and random weights."""
    trained = RunDirectory(CLICK_RUN).load_model()
    network = clone_untrained(trained.model, counter_sizes=trained.schema.count_table_sizes)
    rng = np.random.default_rng(0)
    for weight in network.trainable_weights:
        weight.assign_add(rng.normal(scale=0.05, size=weight.shape))
    trained = dataclasses.replace(trained, model=network)
    with mock.patch.object(RunDirectory, "load_model", return_value=trained):
        return tfreq.load(CLICK_RUN)


def build_rows_in_three_orders(table):
    """Returns the columns as three request rows: oldest first, newest first and shuffled."""
    orders = table, table[::-1], table.sample(frac=1, random_state=0)
    return {name: [order[name].tolist() for order in orders] for name in table}


def assert_rows_equal(scores):
    """Asserts that all rows of `scores` are close to the first."""
    assert_allclose(scores, np.broadcast_to(scores[0], scores.shape), atol=1e-5)


def sort_history(item_ids, times, now=nan, has_unix_times=True):
    """Sorts one history in the graph, and returns its concatenated ids."""
    request = {
        "history": tf.constant([item_ids], tf.string),
        "times": tf.constant([times], tf.float64),
        "now": tf.constant([now], tf.float64),
    }
    history = sort_events(request, (HISTORY, TIMES, NOW), has_unix_times, False)["history"]
    return b"".join(history.numpy()[0]).decode()


@pytest.mark.parametrize(
    ("item_ids", "times", "expected"),
    [
        ([], [], ""),
        (list("cab"), [3, 1, 2], "abc"),
        (list("cab"), [START + 0.3, START + 0.1, START + 0.2], "abc"),
        (list("abcd"), [1, 2, 2, 3], "abcd"),
        (list("abc"), [5, 5, 5], "abc"),
        (list("bcad"), [2, 2, 1, 3], "abcd"),
        (list("dcba"), [3, 2, 2, 1], "abcd"),
        (list("abcd"), [nan, 1, nan, 2], "abcd"),
        (list("dcba"), [2, nan, 1, nan], "abcd"),
        (list("cbad"), [2, nan, 1, 3], "abcd"),
        (list("abc"), [nan, nan, nan], "abc"),
        (["a", "b", "c", "", "NULL"], [7, nan, 7, 0, 0], "abcNULL"),
    ],
)
def test_events_are_sorted_stably_around_missing_times(item_ids, times, expected):
    assert sort_history(item_ids, times) == expected


@pytest.mark.parametrize(
    ("times", "now", "message"),
    [
        ([START, START + 100], START, "now must not be before"),
        ([45_330, 45_331.5], START, "times must be in Unix seconds"),
        ([20_240_208, 20_240_209], nan, "times must be in Unix seconds"),
        ([19_760, 19_761], START, "times must have the unit of now"),
        ([nan, nan], 20_240_209, "now must be in Unix seconds"),
    ],
)
def test_graph_rejects_times_in_wrong_unit_or_after_now(times, now, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        sort_history(["a", "b"], times, now)


def test_graph_accepts_clock_skew_and_relative_times():
    assert sort_history(["a", "b", ""], [START, START + 100, 2e9], START + 95) == "ab"
    assert sort_history(["b", "a"], [45_331, 45_330], 45_332, has_unix_times=False) == "ab"


def test_next_item_outputs_do_not_depend_on_event_order(next_item_model):
    request = build_rows_in_three_orders(EVENTS)
    history = request.pop("history")
    items, scores = next_item_model.recommend(history, now=REQUEST_TIME, **request)
    assert_equal(items, [items[0]] * 3)
    assert_rows_equal(scores)
    with pytest.raises(TfreqError, match="now must not be before the newest of times"):
        next_item_model.recommend(history, now=START - 1, **request)


def test_python_parses_times_as_a_log_does(next_item_model):
    def recommend(times, now):
        """Returns the scores for a padded history of two events."""
        history = [["i1", "i2", "", "", ""]]
        padded_times = [[*times, 0, 0, 0]]
        return next_item_model.recommend(history, 10, padded_times, now, history_category=None)[1]

    expected = recommend([START, START + 86_400], START + 2 * 86_400)
    assert_equal(recommend([START * 1000, (START + 86_400) * 1000], "20240103"), expected)
    assert_equal(recommend([45_292, 45_293], 45_294), expected)
    assert_equal(recommend(["1 Jan 2024", "2 Jan 2024"], pd.Timestamp("2024-01-03")), expected)
    with pytest.raises(TfreqError, match="`now` has a wrong value"):
        recommend([START, START], "soon")


def test_click_outputs_do_not_depend_on_event_order(click_model):
    request = build_rows_in_three_orders(EVENTS) | build_rows_in_three_orders(IMPRESSIONS)
    history = request.pop("history")
    candidates = [["i3", "i4"]] * 3
    probabilities = click_model.rank(history, candidates, now=REQUEST_TIME, **request)
    assert_rows_equal(probabilities)
    request["outcomes"] = np.logical_not(request["outcomes"])
    with_other_outcomes = click_model.rank(history, candidates, now=REQUEST_TIME, **request)
    assert not np.allclose(with_other_outcomes, probabilities, atol=1e-4)


def test_funnel_outputs_do_not_depend_on_event_order(next_item_model, click_model):
    request = build_rows_in_three_orders(EVENTS[["history", "times", "action"]])
    request |= build_rows_in_three_orders(IMPRESSIONS)
    funnel = next_item_model.reranked_by(click_model, num_candidates=20)
    items, probabilities, _ = funnel.recommend(request.pop("history"), now=REQUEST_TIME, **request)
    assert_equal(items, [items[0]] * 3)
    assert_rows_equal(probabilities)


def test_examples_are_sorted_and_their_time_unit_is_checked(click_model):
    def serialize_example(history, times):
        """Returns a serialized `tf.Example` with one candidate."""
        features = {
            "history": {"bytes_list": {"value": [item.encode() for item in history]}},
            "times": {"int64_list": {"value": times}},
            "candidates": {"bytes_list": {"value": [b"i3"]}},
        }
        return tf.train.Example(features={"feature": features}).SerializeToString()

    rows = build_rows_in_three_orders(EVENTS)
    examples = list(map(serialize_example, rows["history"], rows["times"]))
    assert_rows_equal(click_model.run_examples(examples)["probabilities"])
    with pytest.raises(TfreqError, match="times must be Unix times in seconds"):
        click_model.run_examples([serialize_example(["i1"], [START * 1000])])


def test_python_warns_about_unknown_values(next_item_model):
    def recommend(action="view", only_category=None):
        """Returns the items for one event with this feature value and filter."""
        arguments = {"action": [[action]], "only_category": [only_category]}
        return next_item_model.recommend([["i1"]], **arguments)[0].tolist()

    with warnings.catch_warnings(action="error"):
        expected = recommend(only_category=["c1"])
        assert recommend(action=None, only_category=[]) == [[""] * 10]
    with pytest.warns(UnknownValueWarning, match=r"`action`.*'BUY'.*'buy', 'view'") as caught:
        recommend(action="BUY")
    assert caught[0].filename == __file__
    with pytest.warns(UnknownValueWarning, match=r"`only_category`.*'C1'"):
        assert recommend(only_category=["c1", "C1"]) == expected
    with pytest.warns(UnknownValueWarning, match=r"`only_category`.*'new'"):
        assert recommend(only_category=["new"]) == [[""] * 10]
    with pytest.raises(TfreqError, match=r"`only_category`.*'C1'.*'c1'"):
        recommend(only_category=["C1"])


def test_distinct_warnings_are_limited(next_item_model):
    service = next_item_model._servable
    checker = UnknownValueChecker(service)
    inputs = [spec for spec in service.required_inputs if spec.name == "action"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for index in range(100):
            checker.check_request({"action": np.array([[f"a{index}"]], object)}, inputs)
    assert len(caught) == MAX_DISTINCT_WARNINGS_PER_INPUT


def test_item_table_closes_catalog(tmp_path):
    log = generate_click_log().drop(columns="category")
    table = pd.DataFrame({"item": ["i1", "i2", "listed"], "category": "c"})
    source = Source(write_csv(log, tmp_path / "log.csv"))
    assert not Data().prepare_training(load_log(source)).schema.catalog.is_closed
    source = dataclasses.replace(source, item_table=write_csv(table, tmp_path / "items.csv"))
    schema = Data().prepare_training(load_log(source)).schema
    schema = read_schema(write_schema(schema, str(tmp_path)), str(tmp_path))
    assert schema.catalog.is_closed
    assert ItemTable(pa.array(["added"]), {}).apply_to_schema(schema).catalog.is_closed

    later_source = Source(
        write_csv(log.replace({"i3": "garbage", "i4": "added"}), tmp_path / "later.csv"),
        item_table=write_csv(table.replace("listed", "added"), tmp_path / "later_items.csv"),
    )
    catalog = extend_schema(schema, load_log(later_source)).catalog
    assert catalog.get_raw_ids(np.flatnonzero(catalog.is_unverified)).to_pylist() == ["garbage"]


def test_closed_catalog_never_recommends_unknown_id(next_item_model, tmp_path):
    run = shutil.copytree(NEXT_ITEM_RUN, tmp_path / "run")
    description = json.loads((run / "run.json").read_text())
    # The last item becomes one that has no embedding.
    description |= {"closed_catalogue": True, "known_items": description["known_items"] - 1}
    (run / "run.json").write_text(json.dumps(description))
    rare_item = next_item_model.items[-1]
    model = tfreq.load(run)
    history = ["garbage"] * 3 + [rare_item]
    assert rare_item not in model.items
    assert "garbage" in next_item_model.recommend([history], k=200)[0]
    served = set(model.recommend([history], k=200)[0][0])
    log = pd.DataFrame({"user": "u", "item": history, "time": START + np.arange(4)})
    log = pd.concat([log, generate_click_log()[:200].assign(time=START)]).assign(
        age=30, action="view"
    )
    predicted = model.predict(log, k=200, quiet=True).to_pandas().query("user == 'u'")
    for items in served, set(predicted["item"]):
        assert rare_item in items
        assert "garbage" not in items


def test_closed_click_model_scores_but_does_not_recommend_unknown_id():
    trained = RunDirectory(CLICK_RUN).load_model()
    model = Recommender(dataclasses.replace(trained, schema=close_catalog(trained.schema)))
    items, _ = model.recommend([["i1"]], k=2, candidates=[["garbage", "i3"]])
    assert items.tolist() == [["i3", ""]]
    assert model.rank([["i1"]], [["garbage"]])[0, 0] > 0


def test_oversized_onnx_export_is_rejected_before_conversion(click_model, tmp_path, monkeypatch):
    service = ServingModule(RunDirectory(CLICK_RUN).load_model(), for_onnx=True)
    signature = service.build_signatures()["item_vectors"]
    monkeypatch.setattr(onnx.saved_model, "write", None)
    total_bytes = onnx_size.count_variable_bytes(service.variables)
    monkeypatch.setattr(onnx_size, "MAX_FILE_BYTES", total_bytes)
    onnx_size.check_signature_size(service, signature)  # it reads only some of the variables
    embedding_bytes = onnx_size.count_variable_bytes([service.model.items.tables[0].embeddings])
    monkeypatch.setattr(onnx_size, "MAX_FILE_BYTES", embedding_bytes)
    with pytest.raises(TfreqError, match="too large for ONNX's 2 GB"):
        onnx.export(service, str(tmp_path / "model.onnx"), "item_vectors")
    monkeypatch.setattr(onnx_size, "MAX_FILE_BYTES", embedding_bytes - 1)
    monkeypatch.setattr(ExportJob, "_refresh_models", None)
    with pytest.raises(TfreqError, match="too large for ONNX's 2 GB"):
        click_model.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
