"""Successive runs on one root: a push, a cached run, rejections, a warm start, and bad data."""

import json
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tfreq
from tests.helpers import generate_click_log, read_metrics
from tfreq import TfreqError


def parse_step_states(output):
    return dict(re.findall(r"^(\w+) +(ran|cached|skipped|failed)\b", output, re.MULTILINE))


def test_gate_decides_each_push_over_successive_spans(pipeline, tmp_path):
    log = generate_click_log(users=400, events=30)
    root = tmp_path / "root"
    log.loc[log["time"].idxmax(), "item"] = "newest"
    early = log["time"] < log["time"].quantile(0.7)
    min_count_binding = ["Data.min_count = 1"]

    def list_versions():
        return sorted(path.name for path in (root / "serving").iterdir())

    output = pipeline(log[early], bindings=min_count_binding)
    assert set(parse_step_states(output).values()) == {"ran"}
    assert "Verdict: blessed" in output
    assert f"Pushed: {root}/serving/1" in output
    assert (root / "serving/1/assets.extra/tf_serving_warmup_requests").exists()
    training_metrics = read_metrics(re.search(r"Run directory: (.*)", output)[1])["test"]
    tfma_scores = re.search(r"All, .* AUC (\S+) +GAUC (\S+)", output).groups()
    assert list(map(float, tfma_scores)) == pytest.approx(
        [training_metrics["AUC"], training_metrics["GAUC"]], abs=1e-3
    )

    record = (root / "blessed.json").read_text()
    (root / "blessed.json").unlink()  # as in a root that is older than this file
    states = parse_step_states(pipeline(bindings=min_count_binding))
    checks = {"CuratedSchema", "ExampleValidator", "StopOnAnomalies", "Pusher"}
    assert {name for name, state in states.items() if state != "cached"} == checks
    assert (root / "blessed.json").read_text() == record

    untrained = ["Training.learning_rate = 0.0"]
    lenient = "--floor", "AUC=0", "--floor", "GAUC=0", "--max-drop", "1"
    output = pipeline(None, "--baseline-margin", "0", *lenient, bindings=untrained)
    assert re.search(r"loses to popularity: AUC is .*\nVerdict: not blessed\nNothing", output)
    assert parse_step_states(output)["Refit"] == "skipped"

    output = pipeline(None, "--floor", "AUC=0.7", bindings=untrained)
    assert "Verdict: not blessed" in output
    assert re.search(r"All: AUC is .* below the floor of 0.7", output)
    assert re.search(r"History 0\+: AUC is .* below the blessed model's", output)
    assert re.search(r"The candidate loses to the blessed model: AUC .* -0\.\d+ to -0\.", output)
    assert parse_step_states(output)["Pusher"] == "skipped"
    assert (root / "blessed.json").read_text() == record
    assert list_versions() == ["1"]

    output = pipeline(
        log[~early], "--partitions", "2", "--max-drop", "0.05", bindings=min_count_binding
    )
    assert "Warm start from the blessed model" in output
    assert list_versions() == ["1", "2"]
    run = re.search(r"Run directory: (.*)", output)[1]
    assert json.loads(tf.io.gfile.GFile(f"{run}/run.json").read())["trained_until"] == max(log.time)
    signatures = tf.saved_model.load(str(root / "serving/2")).signatures
    catalog = signatures["catalogue"](index=tf.range(101))["items"].numpy()
    assert b"newest" in catalog
    request = {"history": [["i1", "i2"]], "candidates": [["newest", "i3"]]}
    served = signatures["serving_default"](**{k: tf.constant(x) for k, x in request.items()})
    expected = tfreq.load(run).rank(*request.values())
    np.testing.assert_allclose(served["probabilities"], expected, atol=1e-5)

    with pytest.raises(TfreqError, match="has trained on this log's test period"):
        pipeline(bindings=[*min_count_binding, "Source.until = '2023-11-30'"])

    broken = log.tail(2000).assign(time=log["time"].max() + np.arange(2000), category=None)
    broken["item"] = [f"new{i}" if i % 2 else None for i in range(2000)]
    with pytest.raises(TfreqError, match="The data has anomalies") as error:
        pipeline(broken, "--stream", bindings=min_count_binding)
    assert "Too many rows of one file have no user, item" in str(error.value)
    assert "feature_category, in newest events" in str(error.value)
    assert list_versions() == ["1", "2"]

    shutil.rmtree(root / "artifacts")
    with pytest.raises(TfreqError, match="The blessed model is no longer in"):
        pipeline()
