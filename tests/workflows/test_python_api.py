"""The Python API does on data frames what the commands do on files."""

import json
import os
import random

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf

import tfreq
from tests.helpers import (
    CONFIGS,
    build_tiny_bindings,
    generate_click_log,
    generate_sequential_log,
    limit_signatures,
    read_metrics,
    skip_exports,
    write_csv,
)
from tests.serving.runtimes import run_saved_model
from tfreq import TfreqError, evaluate, predict

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_xla")]

CANDIDATES = pd.DataFrame({"user": ["u1", "new"], "item": ["i3", "i4"]})
WITHOUT_RERANKER_AND_TIMES = ("NextItem.memory = False", "NextItem.times = False")


def fit_tiny_model(output_directory, *bindings, model="sumpooling", data=None, **options):
    """Trains one epoch on `data`, by default a click log's data frame, and returns the metrics."""
    if data is None:
        data = generate_click_log()
    bindings = build_tiny_bindings(model, *bindings, epochs=1)
    return tfreq.fit(
        data, CONFIGS[model], output_directory, bindings=bindings, quiet=True, **options
    )


def draw_from_global_generators():
    """Returns the next number of the global generators of Python, NumPy, TensorFlow and Keras."""
    return [
        random.random(),
        np.random.random(),
        float(tf.random.uniform(())),
        float(keras.random.uniform(())),
    ]


@pytest.fixture(scope="module")
def next_item_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("next_item")
    with skip_exports():
        fit_tiny_model(directory, *WITHOUT_RERANKER_AND_TIMES, model="gru4rec")
    return directory


@pytest.fixture(scope="module")
def click_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("click")
    with skip_exports():
        fit_tiny_model(directory)
    return directory


@pytest.fixture(params=["next_item_run", "click_run"])
def run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def log_path(tmp_path):
    return write_csv(generate_click_log(), tmp_path / "log.csv")


def test_evaluate_on_frame_equals_command_on_file(run, log_path, command):
    (metrics,) = tfreq.load(run).evaluate(pl.from_pandas(generate_click_log())).to_pylist()
    assert metrics == json.loads(command(evaluate, "--run", run, "--data", log_path))
    assert metrics == pytest.approx(read_metrics(run)["test"], abs=1e-5)


def test_evaluate_requires_one_log_after_training_on_frame(run, log_path):
    model = tfreq.load(run)
    with pytest.raises(TfreqError, match="trained on a data frame"):
        model.evaluate()
    with pytest.raises(TfreqError, match="must be one path"):
        model.evaluate([log_path])


def test_run_on_frame_is_never_evaluated_on_the_log_of_its_config(tmp_path):
    bindings = build_tiny_bindings("sumpooling", epochs=1)
    with skip_exports():
        tfreq.fit(generate_click_log(), "demo", tmp_path, bindings=bindings, quiet=True)
    with pytest.raises(TfreqError, match="trained on a data frame"):
        tfreq.load(tmp_path).evaluate()


def test_predict_on_frame_equals_command_on_file(run, log_path, command, tmp_path):
    condition = "category != 'c1'"
    output_path = tmp_path / "out.parquet"
    flags = ["--run", run, "--data", log_path, "--where", condition]
    command(predict, *flags, "--k", 3, "--out", output_path)
    table = tfreq.load(run).predict(generate_click_log().query(condition), k=3)
    pd.testing.assert_frame_equal(table.to_pandas(), pd.read_parquet(output_path))


def test_next_item_predict_rejects_candidates(next_item_run):
    with pytest.raises(TfreqError, match="Candidates are for click models"):
        tfreq.load(next_item_run).predict(generate_click_log(), candidates=CANDIDATES)


def test_click_predict_on_candidates_equals_rank(click_run):
    model = tfreq.load(click_run)
    log = generate_click_log()
    histories = [log.query("user == 'u1'")["item"], []]
    expected = model.rank(histories, CANDIDATES[["item"]])[:, 0]
    table = model.predict(log, candidates=CANDIDATES)
    np.testing.assert_allclose(table["probability"], expected, atol=1e-5)


def test_predict_output_is_valid_input_for_candidates(command, tmp_path):
    """The ids start with characters that a CSV output escapes, and the log is in UTF-16."""
    log = generate_sequential_log().rename(columns={"user": "Buyer", "item": "Code"})
    log["Buyer"] = "@é" + log["Buyer"].astype(str)
    log["Code"] = "-x" + log["Code"].astype(str)
    log_path = tmp_path / "log.csv"
    log.to_csv(log_path, index=False, encoding="utf-16")
    retriever = tmp_path / "retriever"
    ranker = tmp_path / "ranker"
    encoding = "Source.encoding = 'utf-16'"
    options = {"data": log_path, "columns": {"user": "Buyer", "item": "Code"}}
    with skip_exports():
        fit_tiny_model(retriever, encoding, *WITHOUT_RERANKER_AND_TIMES, model="sasrec", **options)
        fit_tiny_model(ranker, encoding, **options)

    candidates_path = tmp_path / "candidates.csv"
    command(predict, "--run", retriever, "--data", log_path, "--k", 2, "--out", candidates_path)
    assert pd.read_csv(candidates_path)["item"].str.startswith("'-x").all()

    scores_path = tmp_path / "scores.parquet"
    flags = ["--run", ranker, "--data", log_path, "--candidates", candidates_path]
    command(predict, *flags, "--out", scores_path)
    table = pd.read_parquet(scores_path)
    histories = log.groupby("Buyer")["Code"].agg(list)[table["user"]]
    expected = tfreq.load(ranker).rank(histories, table[["item"]].to_numpy())[:, 0]
    np.testing.assert_allclose(table["probability"], expected, atol=1e-5)


def test_export_takes_item_attributes_from_frame(run, tmp_path):
    model = tfreq.load(run)
    items = pd.DataFrame({"item": ["x", "y"], "category": ["c1", "c2"]})
    with limit_signatures("item_vectors"):
        assert model.export(tmp_path, items=items) == str(tmp_path / "1")
    request = {"items": np.array(["x", "y"], object)}
    outputs = run_saved_model(tf.saved_model.load(tmp_path / "1"), request, "item_vectors")
    first_vector, second_vector = outputs["vectors"]
    assert not np.allclose(first_vector, second_vector)
    with pytest.raises(TfreqError, match=r"^the table of items has none of"):
        model.export(tmp_path, items=items[["item"]])
    with pytest.raises(TfreqError, match="must be 'saved_model' or 'onnx'"):
        model.export(tmp_path, "tflite")


def test_tune_returns_trials_sorted_by_score(tmp_path, capsys):
    trials = tfreq.workflows.tune(
        generate_click_log(),
        "click",
        tmp_path,
        space={"Training.learning_rate": np.array([0.0, 0.05])},
        bindings=build_tiny_bindings("sumpooling", epochs=1),
        quiet=True,
    ).to_pandas()
    assert sorted(trials["Training.learning_rate"]) == [0.0, 0.05]
    assert trials["score"].is_monotonic_decreasing
    assert trials["score"].is_unique
    assert not capsys.readouterr().out


def test_compare_and_analyse_return_tables_of_a_sweep(tmp_path, capsys):
    sweep_directory = tmp_path / "compare"
    with skip_exports():
        table = tfreq.workflows.compare(
            generate_click_log(),
            "click",
            sweep_directory,
            sweep={"SumPooling.field_width": [np.int64(2)]},
            seeds=1,
            bindings=build_tiny_bindings("sumpooling", epochs=1),
            quiet=True,
        )
    reference_row, variant_row = table.to_pylist()
    for row in reference_row, variant_row:
        metrics = read_metrics(sweep_directory / row["variant"] / "seed-0")["test"]
        assert row["GAUC"] == pytest.approx(metrics["GAUC"])
        assert row["GAUC_margin"] > 0
    assert reference_row["delta"] is None
    assert variant_row["delta"] == variant_row["AUC"] - reference_row["AUC"]

    tables = tfreq.workflows.analyse(out=tmp_path / "page.html", sweep=sweep_directory, quiet=True)
    ((title, curve),) = tables
    assert title == "Sensitivity to SumPooling.field_width"
    assert curve[0].to_pylist() == ["2", "4"]
    assert not capsys.readouterr().out


def test_fit_affects_neither_later_fits_nor_global_state(click_run, tmp_path):
    expected_environment = dict(os.environ)
    keras.utils.set_random_seed(3)
    expected_numbers = draw_from_global_generators()

    keras.utils.set_random_seed(3)
    keras.config.set_dtype_policy("mixed_float16")
    try:
        with limit_signatures("serving_default"):
            bindings = ["Training.mixed_precision = True", "NextItem.times = False"]
            fit_tiny_model(tmp_path / "other", *bindings, model="sasrec", seed=5)
            repeated_metrics = fit_tiny_model(tmp_path / "repeated")
        tfreq.load(tmp_path / "repeated").evaluate(generate_click_log(), quiet=True)
        assert draw_from_global_generators() == expected_numbers
        assert keras.config.dtype_policy().name == "mixed_float16"
    finally:
        keras.config.set_dtype_policy("float32")
    assert repeated_metrics["test"] == read_metrics(click_run)["test"]
    assert dict(os.environ) == expected_environment
