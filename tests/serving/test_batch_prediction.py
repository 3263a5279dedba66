"""A log gets the same predictions in memory and in partitions."""

import contextlib
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import tfreq
from tests.helpers import (
    ROOT,
    add_label_and_position,
    build_tiny_bindings,
    generate_feature_log,
    skip_exports,
    write_csv,
)
from tfreq import TfreqError
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.preprocessing.executors import LocalExecutor
from tfreq.workflows import partition_statistics, predict_in_partitions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_xla")]

NEXT_ITEM_RUN = ROOT / "tests/runs/stored/v5-next_item"


@pytest.fixture
def local_workers(monkeypatch):
    """Runs the tasks of a Spark job in threads, which load the run as workers do."""
    engine = contextlib.nullcontext(LocalExecutor())
    monkeypatch.setattr(predict_in_partitions, "open_executor", lambda master: engine)


def add_new_items(log):
    """Returns `log` with new ids for some items of its newer half, and conflicting attributes."""
    log = log.copy()
    is_new = (log["time"] > log["time"].median()) & log["item"].str.endswith(("1", "2"))
    log.loc[is_new, "item"] += "-new"
    log.loc[is_new, "category"] = np.random.default_rng(0).choice(["c0", "c1"], is_new.sum())
    return log


def assert_same_predictions(model, log, output_directory, spark=None, **options):
    """Asserts that two partitions give the predictions of the log in memory, and returns them."""
    expected = model.predict(log, quiet=True, **options).to_pandas()
    model.predict(log, out=output_directory, partitions=2, quiet=True, spark=spark, **options)
    assert (output_directory / "_SUCCESS").exists()
    actual = pd.concat(map(pd.read_parquet, output_directory.glob("part-*.parquet")))
    keys = ["user", "rank"] if "rank" in expected else ["user", "time", "item"]
    pd.testing.assert_frame_equal(
        actual.sort_values(keys, ignore_index=True),
        expected.sort_values(keys, ignore_index=True),
        atol=1e-4,
    )
    return expected


def test_click_partitions_match_memory_with_new_items_and_live_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(partition_statistics, "PARTITIONS_PER_MERGE", 1)
    log, features = add_label_and_position(*generate_feature_log(labelled=True))
    bindings = build_tiny_bindings(
        "sumpooling", f"Source.features = {features}", "Click.counters = 'live'", epochs=1
    )
    with skip_exports():
        tfreq.fit(log, "click", tmp_path / "run", bindings=bindings, quiet=True)
    model = tfreq.load(tmp_path / "run")
    assert model.model.counters.live
    predictions = assert_same_predictions(model, add_new_items(log), tmp_path / "out")
    assert predictions["item"].str.endswith("-new").any()


def test_worker_partitions_match_memory_with_a_changed_item_table(tmp_path, local_workers):
    log = add_new_items(generate_feature_log(labelled=False)[0])
    items = log.drop_duplicates("item")[["item"]].assign(category=lambda table: table.index % 2)
    items["category"] = "c" + items["category"].astype(str)
    bindings = [f"Source.item_table = {write_csv(items, tmp_path / 'items.csv')!r}"]
    model = tfreq.load(NEXT_ITEM_RUN)
    log = log.drop(columns="category")
    predictions = assert_same_predictions(
        model, log, tmp_path / "out", spark="local", bindings=bindings
    )
    without_table = model.predict(log, quiet=True)
    assert not np.allclose(predictions["score"], without_table["score"], atol=1e-3)


@pytest.mark.parametrize("model_name", [None, "hytifrec"])
def test_worker_imports_only_a_model_that_the_user_named(model_name, tmp_path, local_workers):
    model = tfreq.load(NEXT_ITEM_RUN, model_name)
    log, _ = generate_feature_log(labelled=False)
    with (
        mock.patch.object(
            RunDirectory, "load_model", side_effect=TfreqError("worker failed")
        ) as load,
        pytest.raises(TfreqError, match="worker failed"),
    ):
        model.predict(log, out=tmp_path / "out", spark="local", partitions=1, quiet=True)
    load.assert_called_once_with(model_name)
    assert not list((tmp_path / "out").glob("[!.]*"))
