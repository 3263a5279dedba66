"""`--target`, `--value`, `--horizon` and `--no-export` through the commands and the Python API."""

import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfreq
from tests.helpers import (
    build_tiny_bindings,
    disable_xla,
    format_set_flags,
    generate_click_log,
    limit_signatures,
    read_metrics,
    write_csv,
)
from tfreq import TfreqError, train
from tfreq.workflows.options import build_config
from tfreq.workflows.run_context import create_run_context

pytestmark = pytest.mark.usefixtures("no_xla")

TARGET = "clicked = 1"
BINDINGS = build_tiny_bindings("sasrec", epochs=1)


@pytest.fixture(scope="module")
def log():
    """A log of impressions, of which the clicked ones have a price."""
    frame = generate_click_log().drop(columns="category")
    rng = np.random.default_rng(0)
    frame["clicked"] = rng.integers(2, size=len(frame))
    frame["price"] = np.where(frame["clicked"], rng.integers(1, 9, len(frame)), np.nan)
    return frame


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("targets")
    argv = ["train", "--config", "next_item", "--data", str(write_csv(log, directory / "log.csv"))]
    argv += ["--target", TARGET, "--value", "price", "--horizon", "1d", "--no-export"]
    argv += ["--out", str(directory / "run"), *format_set_flags(BINDINGS)]
    with disable_xla(), mock.patch.object(sys, "argv", argv):
        train.main()
    return directory / "run"


@pytest.mark.slow
def test_run_without_export_is_evaluated_and_exported_later(run, log, tmp_path):
    assert not (run / "saved_model").exists()
    model = tfreq.load(run)
    (metrics,) = model.evaluate(log, quiet=True).to_pylist()
    assert metrics["NDCG@10"] == pytest.approx(read_metrics(run)["test"]["NDCG@10"])
    with limit_signatures("serving_default"):
        signature = tf.saved_model.load(model.export(tmp_path, quiet=True)).signatures
    inputs = signature["serving_default"].structured_input_signature[1]
    assert "price" not in inputs


@pytest.mark.slow
def test_prediction_reads_all_rows_and_needs_no_value_column(run, log, tmp_path):
    model = tfreq.load(run)
    is_skipped_only = log["user"] == "u0"
    scored_log = log.drop(columns="price").assign(clicked=log["clicked"].mask(is_skipped_only, 0))
    now = int(log["time"].max()) + 3600
    predictions = model.predict(scored_log, k=3, now=now, quiet=True).to_pandas()
    skipped_items = log.loc[is_skipped_only].sort_values("time")
    items, scores = model.recommend(
        [skipped_items["item"].tolist()],
        k=3,
        clicked=[["0"] * len(skipped_items)],
        times=[skipped_items["time"].tolist()],
        now=[now],
    )
    user_predictions = predictions[predictions["user"] == "u0"]
    assert user_predictions["item"].tolist() == items[0].tolist()
    np.testing.assert_allclose(user_predictions["score"], scores[0], rtol=1e-3)


@pytest.mark.slow
def test_warm_start_inherits_the_objective_and_rejects_another(run, log, tmp_path):
    def start_warm(**options):
        values = {"Run.init_from": str(run)}
        config = build_config(log, "next_item", values, bindings=BINDINGS, **options)
        return create_run_context(config, tmp_path, quiet=True).config

    config = start_warm()
    assert (config.source.target, config.source.value) == (TARGET, "price")
    assert config.task_settings.horizon == "1d"
    assert start_warm(target="clicked=1", horizon="24h").task_settings.horizon == "24h"
    for name, setting in ("target", "clicked = 0"), ("value", "cost"), ("horizon", "2d"):
        with pytest.raises(TfreqError, match=f"trained with --{name} '.*', and not '{setting}'"):
            start_warm(**{name: setting})


def test_click_model_rejects_a_horizon(log, tmp_path):
    with pytest.raises(TfreqError, match="`horizon` needs a next-item model"):
        tfreq.fit(log, "click", tmp_path, horizon="7d")
