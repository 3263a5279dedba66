import dataclasses
import re

import numpy as np
import pytest
import tensorflow as tf

import tfreq
from tests.helpers import (
    build_tiny_bindings,
    generate_click_log,
    generate_feature_log,
    read_metrics,
    skip_exports,
    write_csv,
)
from tfreq import TfreqError
from tfreq.data.readers.source import Source
from tfreq.tasks.click.task import ClickTask
from tfx_pipeline.event_examples import group_rows_by_user
from tfx_pipeline.gate import Gate
from tfx_pipeline.held_out_requests import assign_slice_names
from tfx_pipeline.load_check import check_export, check_metrics
from tfx_pipeline.log_snapshot import LogSnapshot, StreamingOptions


def test_streamed_snapshot_has_whole_users_with_all_features(tmp_path):
    frame, features = generate_feature_log(labelled=True)
    items = frame.drop_duplicates("item")[["item", "category"]]
    path = tmp_path / "log.csv"
    table = write_csv(items, tmp_path / "items.csv")
    source = Source(str(write_csv(frame.drop(columns="category"), path)), None, item_table=table)
    source = dataclasses.replace(source, features=features)
    whole = LogSnapshot(str(tmp_path / "whole")).capture(source, None)
    snapshot = LogSnapshot(str(tmp_path / "sample"))
    snapshot.capture(source, StreamingOptions(None, 3))

    def format_users(log):
        (examples,) = group_rows_by_user(log, np.arange(len(log)))
        return {x["user"][0]: repr(sorted((x | {"row": 0}).items())) for x in examples.to_pylist()}

    assert format_users(snapshot.read_log()).items() < format_users(whole).items()
    assert len(snapshot.read_log()) == pytest.approx(len(whole) / 3, rel=0.3)
    middle = np.median(whole.rows["time"])
    assert snapshot.count_rows_after(middle) == np.sum(whole.rows["time"] > middle)
    snapshot.check_unchanged(source)
    write_csv(frame.tail(), path)
    with pytest.raises(TfreqError, match="The log has changed since it was checked"):
        snapshot.check_unchanged(source)


def test_funnel_is_pushed_with_the_metrics_of_a_plain_run(pipeline, tmp_path):
    log, features = generate_feature_log(labelled=False)
    features = [x for x in features if x["name"] in ("category", "age", "moods")]
    bindings = [f"Source.features = {features!r}", "NextItem.exclude_seen = True"]
    log["price"] = log["size"]
    path = write_csv(log, tmp_path / "log.csv")
    objective = {"target": "action = 'buy'", "value": "price", "horizon": "1d"}
    ranker = tmp_path / "sumpooling"
    with skip_exports():
        for name, model_bindings, model_options in (
            ("hytifrec", bindings, objective),
            ("sumpooling", ["Source.features = []"], {}),
        ):
            tfreq.fit(
                path,
                "click",
                tmp_path / name,
                bindings=build_tiny_bindings(name, *model_bindings, epochs=3),
                quiet=True,
                **model_options,
            )
    options = ["--rerank", str(ranker), "--num-candidates", "30"]
    options += [f"--{name}={setting}" for name, setting in objective.items()]
    output = pipeline(log, *options, model="hytifrec", bindings=bindings)
    assert f"Pushed: {tmp_path}/root/serving/1" in output
    run = re.search(r"Run directory: (.*)", output)[1]
    plain = read_metrics(tmp_path / "hytifrec")["test"]
    assert read_metrics(run)["test"] == plain
    tfma_scores = re.search(r"All, .* HR@10 (\S+) +NDCG@10 (\S+)", output).groups()
    assert list(map(float, tfma_scores)) == pytest.approx(
        [plain["HR@10"], plain["NDCG@10"]], abs=1e-4
    )
    assert re.search(r"The funnel .*: value@10 is", output)

    example = tf.train.Example()
    example.features.feature["history"].bytes_list.value.extend([b"i1", b"i2"])
    pushed = str(tmp_path / "root/serving/1")
    examples = [example.SerializeToString()]
    with pytest.raises(TfreqError, match="disagrees with the trained model"):
        check_export(pushed, tfreq.load(tmp_path / "hytifrec").reranked_by(ranker, 30), examples)
    (tmp_path / "root/serving/1/variables/variables.index").write_bytes(b"damaged")
    with pytest.raises(TfreqError, match="does not serve"):
        check_export(pushed, None, examples)


def test_check_metrics_rejects_export_that_differs_from_training():
    check_metrics({"AUC": 0.801, "GAUC": 0.0, "count": 9}, {"AUC": 0.8, "GAUC": None}, 0.005)
    with pytest.raises(TfreqError, match=r"its AUC is 0\.7900, and the model's is 0\.8000"):
        check_metrics({"AUC": 0.79}, {"AUC": 0.8}, 0.005)


def test_span_without_clicks_stops_the_pipeline(pipeline):
    log = generate_feature_log(labelled=True)[0]
    log.loc[log["time"] > log["time"].quantile(0.8), "label"] = 0
    with pytest.raises(TfreqError, match="label, in newest events: The labels are all the same"):
        pipeline(log)


def test_small_span_without_items_stops_the_pipeline(pipeline, tmp_path):
    log = generate_click_log(users=400)
    write_csv(log, tmp_path / "data/good.csv")
    with pytest.raises(TfreqError, match="Too many rows of one file"):
        pipeline(log.tail(50).assign(item=None))


def test_small_slices_are_merged():
    names = assign_slice_names(np.repeat([0, 7, 30, 500], [10, 2000, 1500, 20]))
    assert list(np.unique(names, return_counts=True)[1]) == [2010, 1520]
    assert (names[0], names[-1]) == ("0-19", "20+")


def test_gate_rejects_floor_of_the_other_task():
    with pytest.raises(TfreqError, match="floors for AUC and GAUC, not HR@10"):
        Gate.create(ClickTask, {"HR@10": 0.1}, None)
