"""`examples/own_ranking_feature.py`, through training, both exports and a request."""

import importlib
import re
import sys

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tfreq
from tests.helpers import ROOT, build_tiny_bindings, limit_signatures, read_metrics
from tests.serving.runtimes import run_onnx, run_saved_model

EXAMPLE_PATH = ROOT / "examples/own_ranking_feature.py"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_PATH.parent)
    yield importlib.import_module(EXAMPLE_PATH.stem)
    sys.modules.pop(EXAMPLE_PATH.stem, None)


@pytest.mark.slow
@pytest.mark.usefixtures("no_xla")
def test_example_components_improve_ranking_and_serve(example, tmp_path, capsys):
    run_directory = tmp_path / "run"
    with limit_signatures("with_times"):
        example.main(
            str(run_directory), bindings=build_tiny_bindings("hytifrec", epochs=1), quiet=True
        )
    assert re.fullmatch(r"At 7:30:( h7-\d+){5}\n", capsys.readouterr().out)
    # 10 of the hour's 20 items hit half of the time. No built-in feature reads the hour.
    metrics = read_metrics(run_directory)
    assert metrics["test"]["HR@10"] > 0.4
    assert metrics["popularity"]["HR@10"] < 0.05

    last_event_time = example.MIDNIGHT + 30 * 86_400
    request = {
        "history": np.array([["h0-1"], ["h0-1"]], object),
        "times": np.full((2, 1), last_event_time, "float64"),
        "now": last_event_time + 3600 * np.array([7.5, 21.5]),
    }
    (export_path,) = (run_directory / "saved_model").iterdir()
    response = run_saved_model(tf.saved_model.load(export_path), request, "with_times")
    hours = [{item.split("-")[0] for item in items} for items in response["items"]]
    assert hours == [{"h7"}, {"h21"}]
    onnx_path = tfreq.load(run_directory).export(tmp_path / "model.onnx")
    onnx_response = run_onnx(onnx_path, request)
    assert onnx_response["items"].tolist() == response["items"].tolist()
    assert_allclose(onnx_response["scores"], response["scores"], atol=1e-3)

    del sys.modules[example.__name__]
    with pytest.raises(tfreq.TfreqError, match="import own_ranking_feature first"):
        tfreq.load(run_directory)


def test_manual_quotes_example():
    page = (ROOT / "docs/extending.md").read_text()
    excerpts = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    assert excerpts
    for excerpt in excerpts:
        assert excerpt in EXAMPLE_PATH.read_text()
