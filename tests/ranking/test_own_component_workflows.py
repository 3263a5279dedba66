"""The classes of `examples/own_ranking_feature.py`, in the workflows that follow a first run."""

import contextlib
import importlib
import sys
import types

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tfreq
from tests.helpers import ROOT, build_tiny_bindings, limit_signatures
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.preprocessing.executors import LocalExecutor
from tfreq.serving import saved_model
from tfreq.workflows import predict_in_partitions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_xla")]

MODULE_NAME = "own_ranking_feature"
# 10 of the hour's 20 items hit half of the time. Popularity stays below 0.05.
MIN_HIT_RATE = 0.3


def fit_with_components(example, log, run_directory, **options):
    with limit_signatures("item_vectors"):
        return tfreq.fit(
            log,
            "next_item",
            run_directory,
            ranking_features=[example.HourlyPopularity],
            candidate_generators=[example.HourlyBestsellers],
            bindings=build_tiny_bindings("hytifrec", epochs=1),
            refit=True,
            quiet=True,
            **options,
        )


def count_table_events(trained):
    """Returns the number of events in the item table of the candidate generator."""
    item_tables = trained.reranker_state.features.item_tables
    return item_tables[f"{MODULE_NAME}.HourlyBestsellers"]["counts"].sum()


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A run with a refit, on the first 5,000 events of a log of 6,000."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(ROOT / "examples")
        example = importlib.import_module(MODULE_NAME)
        log = example.generate_log()
        directory = tmp_path_factory.mktemp("own_components") / "run"
        fit_with_components(example, log[:5000], directory)
        yield types.SimpleNamespace(
            example=example, log=log, directory=directory, model=tfreq.load(directory)
        )
    sys.modules.pop(MODULE_NAME, None)


def test_refit_recomputes_item_tables_from_all_rows(case):
    directory = RunDirectory(case.directory)
    assert count_table_events(directory.load_before_refit()) < 5000
    assert count_table_events(directory.load_model()) == 5000


def test_evaluation_on_newer_rows_beats_popularity(case):
    assert case.model.evaluate(case.log, quiet=True)["HR@10"][0].as_py() > MIN_HIT_RATE


def test_spark_worker_imports_components_and_predicts_as_in_memory(case, tmp_path, monkeypatch):
    options = {"k": 5, "now": case.example.MIDNIGHT + 30 * 86_400 + 7.5 * 3600, "quiet": True}
    expected = case.model.predict(case.log, **options).to_pandas()
    assert expected["item"].str.startswith("h7-").mean() > 0.95

    executor = contextlib.nullcontext(LocalExecutor())
    monkeypatch.setattr(predict_in_partitions, "open_executor", lambda master: executor)
    monkeypatch.delitem(sys.modules, MODULE_NAME)  # as in a new worker process
    case.model.predict(case.log, out=tmp_path / "out", spark="local", partitions=1, **options)
    actual = pd.read_parquet(tmp_path / "out").sort_values(["user", "rank"])
    expected = expected.sort_values(["user", "rank"])
    assert actual["item"].tolist() == expected["item"].tolist()
    assert_allclose(actual["score"], expected["score"], atol=1e-4)


def test_export_recomputes_item_tables_from_newer_log(case, monkeypatch):
    monkeypatch.setattr(saved_model, "export", lambda servable, path: servable)
    monkeypatch.setattr("tfreq.workflows.model.ServingModule", lambda trained, **options: trained)
    assert count_table_events(case.model.export("unused", data=case.log, quiet=True)) == 6000


def test_warm_start_keeps_components_and_recomputes_item_tables(case, tmp_path):
    metrics = fit_with_components(case.example, case.log, tmp_path, init_from=case.directory)
    assert metrics["test"]["HR@10"] > MIN_HIT_RATE
    assert count_table_events(RunDirectory(tmp_path).load_model()) == 6000
