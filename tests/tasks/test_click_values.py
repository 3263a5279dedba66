"""A click model with `target` and `value`: its positives, its inputs and its expected values."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tfreq
from tests.helpers import (
    build_tiny_bindings,
    create_task_and_network,
    disable_xla,
    limit_signatures,
    skip_exports,
    write_csv,
)
from tests.serving.runtimes import run_onnx
from tfreq.data.log import Split
from tfreq.tasks.click.values import (
    build_value_arguments,
    compute_expected_values,
    initialize_item_values,
)
from tfreq.training.prediction_runner import PredictionRunner
from tfreq.workflows.options import build_config

TARGET = "event = 'purchase'"
PRICES = {f"i{index}": 5.0 * (index + 1) for index in range(20)}
CANDIDATES = [*PRICES, "new"]
HISTORY = {"history": [["i1", "i2"]], "event": [["view", "cart"]]}


def generate_shop_log(prices=PRICES):
    """Returns 1,200 views, carts and purchases, each with the price of its item."""
    rng = np.random.default_rng(0)
    log = pd.DataFrame(
        {
            "user": rng.integers(60, size=1200),
            "item": rng.choice(list(prices), 1200),
            "time": 1_700_000_000 + 600 * np.arange(1200),
            "event": rng.choice(["view", "view", "cart", "purchase"], 1200),
        }
    )
    return log.assign(price=log["item"].map(prices))


def correct_for_sampling(probabilities):
    """Converts probabilities against one uniform negative to those among all items."""
    odds = probabilities / (1 - probabilities) / len(PRICES)
    return odds / (1 + odds)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("click_values")
    path = write_csv(generate_shop_log(), directory / "log.csv")
    options = {"target": TARGET, "value": "price", "quiet": True}
    bindings = build_tiny_bindings("fedin", epochs=1)
    with skip_exports(), disable_xla():
        tfreq.fit(path, "click", directory / "run", bindings=bindings, **options)
    return tfreq.load(directory / "run")


@pytest.fixture(scope="module")
def outputs(model):
    """The outputs for `HISTORY` and `CANDIDATES`, by name."""
    responses = model.rank_labels(HISTORY["history"], [CANDIDATES], event=HISTORY["event"])
    return {name: values[0] for name, values in responses.items()}


def test_targets_are_the_positives_and_all_rows_are_history(tmp_path, strategy, no_xla):
    log = generate_shop_log()
    bindings = build_tiny_bindings("fedin", f'Source.target = "{TARGET}"', "Source.value = 'price'")
    config = build_config(write_csv(log, tmp_path / "log.csv"), "click", bindings=bindings)
    task, network = create_task_and_network(config, tmp_path / "run")
    events = task.dataset.events
    assert len(events.items) == len(log)
    assert sum(map(len, task.dataset.splits.values())) == (log["event"] == "purchase").sum()
    assert all(events.is_target[samples.end].all() for samples in task.splits.values())

    samples = task.splits[Split.TEST]
    batch = task.build_batch(samples, np.arange(len(samples)), length=8)
    assert len(np.unique(batch["inputs"]["events"][:, -1])) == 3
    results = PredictionRunner(strategy, task.create_predictor(), network, samples, 64).run()
    item_ids = task.catalog.get_raw_ids(batch["inputs"]["candidates"][..., 0].ravel()).to_pylist()
    probabilities = correct_for_sampling(tf.sigmoid(results["logits"]).numpy().ravel())
    expected = probabilities * [PRICES[item] for item in item_ids]
    np.testing.assert_allclose(results["expected_values"].ravel(), expected, rtol=1e-5)

    initialize_item_values(network, task.dataset, negative_count=0)
    assert compute_expected_values(network, np.float32([0]), np.float32([8])) == [4]

    network.item_values = None
    with pytest.raises(tfreq.TfreqError, match="cannot add or remove --value"):
        build_value_arguments(task.dataset, network)


def test_recommend_ranks_by_value_and_rank_returns_probabilities(model, outputs):
    probabilities = model.rank(HISTORY["history"], [CANDIDATES], event=HISTORY["event"])[0]
    values = outputs["expected_values"] / correct_for_sampling(probabilities)
    np.testing.assert_allclose(values[:-1], list(PRICES.values()), rtol=1e-5)
    assert 30 < values[-1] < 75  # A new item gets the mean value of a purchase.

    items, scores = model.recommend(
        HISTORY["history"], 5, candidates=[CANDIDATES], event=HISTORY["event"], exclude_seen=False
    )
    best_indices = np.argsort(-outputs["expected_values"])[:5]
    assert items[0].tolist() == [CANDIDATES[index] for index in best_indices]
    np.testing.assert_allclose(scores[0], outputs["expected_values"][best_indices], rtol=1e-5)


def test_event_types_change_the_scores(model, outputs):
    probabilities = model.rank(HISTORY["history"], [CANDIDATES], event=[["view", "purchase"]])[0]
    assert not np.array_equal(probabilities, outputs["probabilities"])


def test_predict_needs_no_value_column_and_agrees_with_serving(model, outputs, no_xla):
    history = pd.DataFrame({"user": 1, "item": ["i1", "i2"], "event": ["view", "cart"]})
    history["time"] = [1_800_000_000, 1_800_000_600]
    candidates = pd.DataFrame({"user": 1, "item": CANDIDATES})
    table = model.predict(history, candidates=candidates, quiet=True)
    np.testing.assert_allclose(table["expected_value"], outputs["expected_values"], rtol=1e-4)


def test_export_refreshes_the_values_from_a_newer_log(model, outputs, tmp_path):
    prices = {item: 2 * price for item, price in PRICES.items()} | {"new": 7.0}
    with limit_signatures("serving_default"):
        path = model.export(tmp_path / "export", data=generate_shop_log(prices), quiet=True)
    signature = tf.saved_model.load(path).signatures["serving_default"]
    request = HISTORY | {"candidates": [CANDIDATES]}
    actual = signature(**{name: tf.constant(values) for name, values in request.items()})
    expected = correct_for_sampling(outputs["probabilities"]) * list(prices.values())
    np.testing.assert_allclose(actual["expected_values"][0], expected, rtol=1e-4)


def test_onnx_agrees_with_serving(model, outputs, tmp_path):
    path = model.export(tmp_path / "model.onnx", "onnx", quiet=True)
    actual = run_onnx(path, HISTORY | {"candidates": [CANDIDATES]})
    np.testing.assert_allclose(actual["expected_values"][0], outputs["expected_values"], rtol=1e-4)
