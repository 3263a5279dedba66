"""Runs, checkpoints and prepared data of the released commit 053a9a6 still give its answers.

scripts/store_format_5_runs.py wrote tests/runs/format_5 with that commit's code, and describes the
files. They must never be written with later code. These tests use only the public API.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tfreq

STORED_DIRECTORY = Path(__file__).parents[1] / "runs/format_5"
MAX_MASKED_SCORE = -1e30

pytestmark = [
    pytest.mark.usefixtures("no_export"),
    pytest.mark.filterwarnings("ignore::tfreq.UnknownValueWarning"),
]


@pytest.fixture(autouse=True)
def extract_runs(tmp_path, monkeypatch):
    """Extracts the stored runs and their logs into the current directory."""
    shutil.unpack_archive(STORED_DIRECTORY / "runs.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_eagerly():
    """Skips XLA compilation, which takes longer than these few steps. Requests are still traced."""
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


def read_expected(run_name):
    """Returns the `fit_arguments`, `metrics` and `calls` that the released code recorded."""
    return json.loads((STORED_DIRECTORY / f"{run_name}.json").read_text())


def assert_outputs_match(actual, expected, tolerance):
    """Compares an array, or a tuple or dict of arrays, with its recorded JSON form."""
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        for name, array in actual.items():
            assert_outputs_match(array, expected[name], tolerance)
    elif isinstance(actual, tuple):
        for array, expected_array in zip(actual, expected, strict=True):
            assert_outputs_match(array, expected_array, tolerance)
    elif actual.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, atol=tolerance)
    else:
        assert actual.tolist() == expected


def assert_calls_match(model, calls, tolerance):
    """Repeats the recorded `calls` on `model`, and compares their outputs."""
    for call in calls:
        outputs = getattr(model, call["method"])(**call["arguments"])
        assert_outputs_match(outputs, call["outputs"], tolerance)


def assert_metrics_match(actual, expected, tolerance=1e-3):
    """Compares the metrics that the released code reported. `actual` may have additional ones."""
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=tolerance)


def assert_training_matches(metrics, expected_metrics):
    """Compares the choice of the best epoch, and the loss and metrics of every epoch."""
    for name in "monitored", "best_epoch", "epochs":
        assert metrics[name] == expected_metrics[name]
    for actual, expected in zip(metrics["history"], expected_metrics["history"], strict=True):
        assert_metrics_match(actual, expected)


@pytest.mark.parametrize("run_name", ["next_item", "click_live", "click_prepared"])
def test_finished_run_returns_recorded_outputs(run_name):
    assert_calls_match(tfreq.load(run_name), read_expected(run_name)["calls"], tolerance=1e-4)


@pytest.mark.usefixtures("run_eagerly")
@pytest.mark.parametrize(
    ("run_name", "bindings"),
    [
        ("next_item", ["Source.item_table = 'items.csv'"]),  # evaluates `before_refit/`
        ("click_live", []),
        ("click_prepared", []),
    ],
)
def test_evaluate_reproduces_recorded_test_metrics(run_name, bindings):
    expected = read_expected(run_name)
    data = expected["fit_arguments"]["data"]
    table = tfreq.load(run_name).evaluate(data, bindings=bindings, quiet=True)
    assert_metrics_match(table.to_pylist()[0], expected["metrics"]["test"])


@pytest.mark.slow
def test_unfinished_click_run_still_stops_by_gauc(capsys):
    expected = read_expected("click_unfinished")
    auc_by_epoch = [epoch["AUC"] for epoch in expected["metrics"]["history"]]
    assert 1 + np.argmax(auc_by_epoch) != expected["metrics"]["best_epoch"]

    metrics = tfreq.fit(out="click_unfinished", **expected["fit_arguments"])

    assert "Resuming from epoch 2, step 1" in capsys.readouterr().out
    assert_training_matches(metrics, expected["metrics"])
    assert_metrics_match(metrics["test"], expected["metrics"]["test"])
    assert_calls_match(tfreq.load("click_unfinished"), expected["calls"], tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("run_eagerly")
def test_unfinished_next_item_run_resumes_to_recorded_outputs(capsys):
    expected = read_expected("next_item_unfinished")
    user_vectors_call, recommend_call = expected["calls"]

    metrics = tfreq.fit(out="next_item_unfinished", **expected["fit_arguments"])

    assert "Resuming from epoch 2, step 1" in capsys.readouterr().out
    assert_training_matches(metrics, expected["metrics"])
    model = tfreq.load("next_item_unfinished")
    assert_calls_match(model, [user_vectors_call], tolerance=1e-3)

    # The reranker is fitted after the resume, by another optimizer than the release's. Its scores
    # are therefore close to the recorded ones, but not equal.
    assert_metrics_match(metrics["test"], expected["metrics"]["test"], tolerance=0.05)
    outputs = model.recommend(**recommend_call["arguments"])
    for items, scores, expected_items, expected_scores in zip(
        *outputs, *recommend_call["outputs"], strict=True
    ):
        expected_by_item = dict(zip(expected_items, expected_scores, strict=True))
        # A run with an item table no longer recommends an unknown id if it finishes today.
        expected_by_item.pop("unknown", None)
        assert set(items) == expected_by_item.keys()
        expected_scores = np.array([expected_by_item[item] for item in items])
        is_eligible = expected_scores > MAX_MASKED_SCORE
        np.testing.assert_array_equal(scores > MAX_MASKED_SCORE, is_eligible)
        correlation = np.corrcoef(scores[is_eligible], expected_scores[is_eligible])[0, 1]
        assert correlation > 0.99


@pytest.mark.slow
@pytest.mark.usefixtures("run_eagerly")
def test_warm_start_continues_from_stored_weights():
    log = pd.read_csv("events.csv")
    newer_rows = log.assign(time=log["time"] + np.ptp(log["time"]) + 1)
    newer_rows["item"] = newer_rows["item"].replace("i0", "i40")  # i40 has no embedding yet
    bindings = read_expected("next_item")["fit_arguments"]["bindings"]

    metrics = tfreq.fit(
        pd.concat([log, newer_rows]),
        "next_item",
        "update",
        init_from="next_item",
        bindings=[*bindings, "Training.batch_size = 512"],
        epochs=1,
        quiet=True,
    )

    assert metrics["update"]["accepted"]
    assert metrics["test"]["NDCG@10"] > metrics["popularity"]["NDCG@10"]
    parent = tfreq.load("next_item")
    parent_vectors = parent.item_vectors(parent.items)
    updated_vectors = tfreq.load("update").item_vectors(parent.items)
    relative_change = np.linalg.norm(updated_vectors - parent_vectors) / np.linalg.norm(
        parent_vectors
    )
    assert 0 < relative_change < 0.5
