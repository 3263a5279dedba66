"""The count feature layer's inputs in training, in evaluation and in serving."""

import math

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from tests.features.impression_logs import FEATURES, build_dataset, generate_impressions
from tests.helpers import TINY_MODELS
from tfreq import TfreqError
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.log import Split
from tfreq.features.count_feature_names import list_count_feature_names
from tfreq.features.count_features import CountFeatures, get_count_mode
from tfreq.models import SumPooling
from tfreq.serving.count_inputs import build_request_count_inputs
from tfreq.serving.serving_module import ServingModule
from tfreq.tasks.click.task import ClickTask

WINDOW_SECONDS = (600, 3600, 86_400, math.inf)


@pytest.fixture(scope="module")
def table():
    """Two users, who have more impressions than the layer reads, and none at the same time."""
    return generate_impressions(1500, user_count=2).drop_duplicates(["user", "time"])


@pytest.fixture(scope="module")
def dataset(table):
    return build_dataset(table)


def create_count_features(dataset, mode):
    """Returns the count features of a click task on `dataset`."""
    return CountFeatures(dataset, mode, ClickTask.build_input_spec(dataset.schema))


def build_model(dataset, mode):
    """Returns an untrained model with two labels, and with the snapshot of `dataset`."""
    count_features = create_count_features(dataset, mode)
    model = SumPooling(
        **ClickTask.get_size_arguments(dataset.schema),
        **count_features.build_model_arguments(parent_model=None),
        **TINY_MODELS["sumpooling"],
        num_labels=2,
    )
    count_features.initialize_snapshot(model)
    return model


def count_item_rows(table, item, end_time):
    """Returns the impressions, clicks and likes of `item` in each window before `end_time`."""
    item_rows = table[(table["item"] == int(item)) & (table["time"] < end_time)]
    windows = [item_rows[item_rows["time"] >= end_time - seconds] for seconds in WINDOW_SECONDS]
    return np.array([[len(rows), rows["label"].sum(), rows["liked"].sum()] for rows in windows])


def test_training_counts_are_as_old_as_their_staleness(table, dataset):
    indices = np.arange(0, 600, 6)
    samples = dataset.splits[Split.TRAIN][indices]
    sampler = create_count_features(dataset, "live").staleness_sampler
    inputs = sampler.sample_inputs(samples, indices, StatelessRandom(0, 0))
    items = dataset.schema.catalog.get_raw_ids(samples.target).to_pylist()
    for index, (item, now) in enumerate(zip(items, samples.time, strict=True)):
        snapshot_time = now - float(inputs["staleness"][index])
        assert_array_equal(
            inputs["counts"][index, 0, 0], count_item_rows(table, item, snapshot_time)
        )
        realtime_counts = count_item_rows(table, item, now)[:, :2]
        assert inputs["live"][index, 0].tolist() in (realtime_counts.tolist(), [[-1, -1]] * 4)
    time_span = np.ptp(dataset.splits[Split.TRAIN].time)
    assert 0.15 * time_span < inputs["staleness"].max() < 0.3 * time_span
    assert 0 < np.mean(inputs["has_impressions"] == 0) < 0.25


def test_request_and_log_give_same_inputs_for_truncated_impressions(table, dataset):
    model = build_model(dataset, "frozen")
    count_features = create_count_features(dataset, "frozen")
    user_rows = table[table["user"] == 0].sort_values("time", kind="stable")
    sample = dataset.splits[Split.TEST][np.array([0])]
    (now,) = sample.time
    (item,) = dataset.schema.catalog.get_raw_ids(sample.target).to_pylist()
    row = user_rows[(user_rows["time"] == now) & (user_rows["item"] == int(item))].iloc[0]
    # The request also has impressions after `now`, which must not count.
    times = np.where(user_rows["time"] < now, user_rows["time"], user_rows["time"] + 1)
    assert 256 < np.sum(times < now) < len(times)
    request = {
        "history": [[""]],
        "candidates": [[item]],
        "tab": [str(int(row["tab"]))],
        "now": np.array([now + 0.9]),
        "impressions": [user_rows["item"].astype(str).tolist()],
        "impressions_tab": [user_rows["tab"].astype(str).tolist()],
        "impression_times": times[None],
        "outcomes": np.float32([user_rows["label"]]),
        "outcomes_liked": np.float32([user_rows["liked"]]),
    }
    request = {name: tf.constant(values) for name, values in request.items()}
    service = ServingModule(
        TrainedModel(ClickTask, model, dataset.schema, False, dataset.trained_rows)
    )
    network_inputs, item_indices = service.encode_request(request)

    online = build_request_count_inputs(
        service, request, network_inputs, item_indices["candidates"]
    )
    offline = count_features.input_builder.build_inputs(sample)

    assert online.keys() == offline.keys()
    for name, values in offline.items():
        assert_array_equal(online[name], values, err_msg=name)


@pytest.mark.parametrize("mode", ["frozen", "live"])
def test_every_column_has_unique_name(dataset, mode):
    model = build_model(dataset, mode)
    names = list_count_feature_names(model, dataset.schema)
    assert (
        len(set(names)) == len(names) == model.counters.output_width + model.counters.recent_width
    )
    assert "recent.user_tab.liked.log_odds.half_life_12_hours" in names
    assert ("long_term.realtime_item.click.log_odds.last_1_hour" in names) == (mode == "live")


def test_model_without_count_features_has_no_names(dataset):
    assert list_count_feature_names(build_model(dataset, "none"), dataset.schema) == []


@pytest.mark.parametrize("parent_mode", ["none", "frozen", "live"])
def test_warm_start_keeps_mode_of_parent(dataset, parent_mode):
    parent_model = build_model(dataset, parent_mode)
    assert get_count_mode(parent_model) == parent_mode
    arguments = create_count_features(dataset, "frozen").build_model_arguments(parent_model)
    assert arguments == {name: parent_model.get_config()[name] for name in arguments}


def test_feature_named_like_input_disables_count_features(table, dataset):
    features = [*FEATURES, {"name": "outcomes", "scope": "request", "column": "tab"}]
    count_features = create_count_features(build_dataset(table, features), "frozen")
    assert not count_features.is_enabled
    assert "a feature has the name of one of their inputs" in count_features.describe()[0]
    with pytest.raises(TfreqError, match="labels and times"):
        count_features.refresh_snapshot(build_model(dataset, "frozen"))
