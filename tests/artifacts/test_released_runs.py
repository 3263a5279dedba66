"""Runs that earlier releases stored still load, and return the outputs that were recorded then.

The `v1-` and `v5-` directories hold runs of those formats. Later code must never rewrite them.
"""

import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest

import tfreq
from tests.helpers import CONFIGS, ROOT, build_tiny_bindings, generate_click_log, write_csv
from tfreq import TfreqError, predict
from tfreq.artifacts.migrations import FORMAT_VERSION
from tfreq.artifacts.migrations.settings import FORMAT_1_IMPLIED_SETTINGS
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config import read_config

STORED_DIRECTORY = ROOT / "tests/runs/stored"
FINISHED_RUNS = sorted(path.parent for path in STORED_DIRECTORY.glob("*/metrics.json"))


def read_expected(run_name):
    """Returns the request and the outputs that the release recorded for a run."""
    return json.loads((STORED_DIRECTORY / run_name / "answers.json").read_text())


@pytest.mark.parametrize("run_path", FINISHED_RUNS, ids=lambda path: path.name)
def test_run_returns_recorded_recommendations(run_path):
    expected = read_expected(run_path.name)
    model = tfreq.load(run_path)
    items, scores = model.recommend(**expected["request"])
    assert items.tolist() == expected["items"]
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-4)
    assert read_config(run_path / "config.gin").model is type(model.model)


@pytest.mark.parametrize("run_name", ["v1-hytifrec", "v1-fedin"])
def test_format_1_run_returns_recorded_predictions(run_name, command, tmp_path):
    log_path = write_csv(generate_click_log(), tmp_path / "log.csv")
    output_path = tmp_path / "predictions.parquet"
    run_path = STORED_DIRECTORY / run_name

    command(predict, "--run", run_path, "--data", log_path, "--out", output_path, "--k", 2)

    expected = pd.DataFrame(read_expected(run_name)["predictions"])
    key_columns = [name for name in expected if name not in ("score", "probability")]
    actual = expected[key_columns].merge(pd.read_parquet(output_path))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-4)


@pytest.mark.usefixtures("no_export")
def test_unfinished_format_1_run_resumes_to_recorded_scores(tmp_path):
    run_path = shutil.copytree(STORED_DIRECTORY / "v1-unfinished", tmp_path / "run")

    tfreq.fit(
        generate_click_log(),
        "click",
        run_path,
        bindings=build_tiny_bindings("sumpooling"),
        quiet=True,
    )

    expected = read_expected("v1-sumpooling")
    _, scores = tfreq.load(run_path).recommend(**expected["request"])
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-3)
    assert json.loads((run_path / "run.json").read_text())["format_version"] == FORMAT_VERSION
    assert RunDirectory(run_path).read_format().version == 1


def test_comparison_with_format_1_runs_does_not_resume(tmp_path):
    shutil.copytree(STORED_DIRECTORY / "v1-sumpooling", tmp_path / "sumpooling/seed-0")
    (tmp_path / "data.txt").write_text("digest of the samples of format 1")
    format_1_bindings = [
        f"{key} = {value!r}"
        for key, value in FORMAT_1_IMPLIED_SETTINGS.items()
        if not key.startswith("NextItem.")
    ]
    bindings = build_tiny_bindings("sumpooling", *format_1_bindings, "Training.min_gain = 0.0")
    with pytest.raises(TfreqError, match=r"(?s)^tfreq 0.1.0 began.*choose another `out`.*digest"):
        tfreq.workflows.compare(
            generate_click_log(),
            "click",
            tmp_path,
            sweep={"Training.patience": [1]},
            bindings=bindings,
        )


def test_custom_model_with_every_layer_returns_recorded_outputs():
    expected = read_expected("v1-layers")
    model = keras.saving.load_model(STORED_DIRECTORY / "v1-layers/model.keras")
    assert set(tfreq.layers.__all__) <= {type(layer).__name__ for layer in model.layers}
    outputs = model([np.array(values) for values in expected["inputs"]])
    np.testing.assert_allclose(outputs, expected["outputs"], atol=1e-4)


def test_every_model_and_released_format_has_a_stored_run():
    run_names = {path.name for path in FINISHED_RUNS}
    assert run_names >= {"v1-next_item", "v1-click", "v5-next_item", "v5-click"}
    assert {name.partition("-")[2] for name in run_names} >= set(CONFIGS)
