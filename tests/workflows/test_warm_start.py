"""A warm start exports its own weights only if they beat those of its parent on unseen rows."""

import shutil

import numpy as np
import pandas as pd
import pytest

import tfreq
from tests.helpers import build_tiny_bindings, evaluate_run, read_metrics
from tfreq import TfreqError
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config import read_config
from tfreq.metrics.estimates import estimate_mean
from tfreq.serving.recommender import Recommender
from tfreq.utils.console import Console
from tfreq.workflows import prepare
from tfreq.workflows.data_source import open_data_source
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.refresh import refresh_counts
from tfreq.workflows.run_context import create_run_context
from tfreq.workflows.run_steps import create_training_task
from tfreq.workflows.update_gate import decide_update, has_enough_validation_samples

pytestmark = pytest.mark.usefixtures("no_export", "no_xla")

START_TIMESTAMP = 1_704_067_200
PARENT_ROW_COUNT = 3000
ITEM_COUNT = 40
COLUMNS = {"user": "buyer", "item": "article"}
HISTORIES = [["i3", "i4"], ["i20", "new", "i21"], []]


def generate_ring_log(row_count):
    """Returns a log whose users step through the items by 1, and by 7 after the parent's rows."""
    rng = np.random.default_rng(0)
    last_items = rng.integers(ITEM_COUNT, size=200)
    rows = []
    for index in range(row_count):
        user = rng.integers(200)
        last_items[user] += 1 if index < PARENT_ROW_COUNT else 7
        item = "new" if index == PARENT_ROW_COUNT else f"i{last_items[user] % ITEM_COUNT}"
        rows.append((f"u{user}", item, START_TIMESTAMP + 60 * index))
    return pd.DataFrame(rows, columns=["buyer", "article", "time"])


def generate_impression_log(row_count):
    """Returns a labeled log in which items with an even index are clicked more.

    The rows after the parent's have a new item and a new device.
    """
    rng = np.random.default_rng(0)
    items, users, noise = rng.random((row_count, 3)).T
    items = (items * ITEM_COUNT).astype(int)
    log = pd.DataFrame({"user": (users * 100).astype(int), "item": [f"i{item}" for item in items]})
    log["time"] = START_TIMESTAMP + 60 * np.arange(row_count)
    log["label"] = (noise < np.where(items % 2, 0.15, 0.6)).astype(int)
    log["device"] = "phone"
    log.loc[PARENT_ROW_COUNT::5, ["item", "device"]] = ["new", "watch"]
    return log


def fit_next_item(log, output_directory, *bindings, **options):
    """Trains a tiny next-item model with a reranker and a refit, and returns the metrics."""
    settings = build_tiny_bindings(
        "sasrec", "Run.refit = True", "NextItem.times = False", *bindings
    )
    return tfreq.fit(log, "next_item", output_directory, bindings=settings, quiet=True, **options)


def fit_click(log, output_directory, *bindings, **options):
    """Trains a tiny click model with count features and a refit, and returns the metrics."""
    settings = build_tiny_bindings("sumpooling", "Run.refit = True", *bindings, epochs=1)
    return tfreq.fit(log, "click", output_directory, bindings=settings, quiet=True, **options)


def load_with_fresh_counts(run, log):
    """Returns the model that `export --data` would write."""
    run_directory = RunDirectory(run)
    finished_run = FinishedRun(run_directory, run_directory.load_model(), log, quiet=True)
    return Recommender(*refresh_counts([finished_run], Console(quiet=True)))


def assert_same_recommendations(model, expected_model):
    """Asserts that both models return the same items and scores for `HISTORIES`."""
    items, scores = model.recommend(HISTORIES, 5)
    expected_items, expected_scores = expected_model.recommend(HISTORIES, 5)
    assert items.tolist() == expected_items.tolist()
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)


@pytest.fixture(scope="module")
def next_item_parent(tmp_path_factory, no_export):
    run = tmp_path_factory.mktemp("next_item_parent")
    fit_next_item(generate_ring_log(PARENT_ROW_COUNT), run, columns=COLUMNS, epochs=4)
    return run


@pytest.fixture(scope="module")
def small_update(next_item_parent, tmp_path_factory):
    run = tmp_path_factory.mktemp("small_update")
    fit_next_item(generate_ring_log(PARENT_ROW_COUNT + 44), run, init_from=next_item_parent)
    return run


@pytest.fixture(scope="module")
def click_parent(tmp_path_factory, no_export):
    run = tmp_path_factory.mktemp("click_parent")
    features = "Source.features = [{'name': 'device', 'scope': 'request'}]"
    fit_click(generate_impression_log(PARENT_ROW_COUNT), run, features, where="user > 0")
    return run


@pytest.mark.slow
def test_small_update_exports_parent_with_fresh_counts(next_item_parent, small_update):
    log = generate_ring_log(PARENT_ROW_COUNT + 44)
    metrics = read_metrics(small_update)
    assert not metrics["update"]["accepted"]
    assert metrics["test"] == read_metrics(next_item_parent)["test"]
    assert "parent" in metrics["figures_of"]
    expected_model = load_with_fresh_counts(next_item_parent, log)
    assert_same_recommendations(tfreq.load(small_update), expected_model)
    assert RunDirectory(small_update).load_model().rows.end_time == log["time"].max()


@pytest.mark.slow
def test_next_update_learns_skipped_rows_and_keeps_reranker(small_update, tmp_path):
    log = generate_ring_log(PARENT_ROW_COUNT + 1500)
    bindings = ["Training.warm_start_rate = 1.0", "Data.replay = 0.0"]
    metrics = fit_next_item(log, tmp_path, *bindings, init_from=small_update, epochs=8)
    assert metrics["update"]["accepted"]
    verdict = metrics["update"]["verdict"]
    assert verdict["score"] == pytest.approx(metrics["test"]["NDCG@10"])
    assert verdict["score"] > verdict["reference_score"] + 0.05
    assert metrics["train_samples"] == 0.8 * 1500
    updated_model = RunDirectory(tmp_path).load_model()
    assert updated_model.rows.learned is None
    np.testing.assert_equal(
        updated_model.reranker_state.ranker_weights.to_arrays(),
        RunDirectory(small_update).load_model().reranker_state.ranker_weights.to_arrays(),
    )


@pytest.mark.slow
def test_log_of_new_rows_alone_keeps_parent_counts(next_item_parent, tmp_path):
    new_rows = generate_ring_log(PARENT_ROW_COUNT + 44)[PARENT_ROW_COUNT:]
    fit_next_item(new_rows, tmp_path, init_from=next_item_parent)
    assert_same_recommendations(tfreq.load(tmp_path), tfreq.load(next_item_parent))


@pytest.mark.slow
def test_rejected_update_on_prepared_data_can_be_evaluated(next_item_parent, tmp_path):
    log = generate_ring_log(PARENT_ROW_COUNT + 400)
    data = tmp_path / "prepared"
    prepare(log, "next_item", data, init_from=next_item_parent, refit=False, quiet=True)
    run = tmp_path / "run"
    bindings = ["Training.warm_start_rate = 0.0", "Run.refit = False"]
    metrics = fit_next_item(data, run, *bindings, init_from=next_item_parent, epochs=1)
    assert not metrics["update"]["accepted"]
    assert evaluate_run(run, quiet=True) == pytest.approx(metrics["test"], abs=1e-6)


@pytest.mark.slow
def test_new_rows_alone_do_not_refit_calibration(click_parent, tmp_path):
    config = read_config("click", [], {"Run.init_from": str(click_parent)})
    context = create_run_context(config, tmp_path, quiet=True)
    new_rows = generate_impression_log(PARENT_ROW_COUNT + 400)[PARENT_ROW_COUNT:]
    task = create_training_task(context, open_data_source(context.config, new_rows))
    assert not has_enough_validation_samples(task, context.parent)


@pytest.mark.slow
def test_new_rows_without_clicks_keep_parent(click_parent, tmp_path):
    new_rows = generate_impression_log(PARENT_ROW_COUNT + 10)[PARENT_ROW_COUNT:].assign(label=0)
    assert not fit_click(new_rows, tmp_path, init_from=click_parent)["update"]["accepted"]
    histories = [["i2"]]
    candidates = [["i4", "i5"]]
    expected = tfreq.load(click_parent).rank(histories, candidates)
    np.testing.assert_equal(tfreq.load(tmp_path).rank(histories, candidates), expected)


@pytest.mark.slow
def test_warm_start_does_not_inherit_condition_on_time(click_parent, tmp_path):
    parent = shutil.copytree(click_parent, tmp_path / "parent")
    config_path = parent / "config.gin"
    config_path.write_text(config_path.read_text().replace("user > 0", "user > 0 and time < 2e9"))
    config = read_config("click", [], {"Run.init_from": str(parent)})
    assert create_run_context(config, tmp_path / "run", quiet=True).config.source.where is None


@pytest.mark.slow
def test_loading_before_refit_names_its_run(next_item_parent):
    with pytest.raises(TfreqError, match=f"is not a run.*refit of the run in {next_item_parent},"):
        tfreq.load(next_item_parent / "before_refit")


@pytest.mark.slow
@pytest.mark.parametrize(("new_row_count", "is_prepared"), [(600, False), (600, True), (2, True)])
def test_rejected_click_update_scores_as_parent(click_parent, new_row_count, is_prepared, tmp_path):
    log = generate_impression_log(PARENT_ROW_COUNT + new_row_count)
    log.loc[PARENT_ROW_COUNT + 1, ["user", "item"]] = [1, "new"]
    data = log
    if is_prepared:
        data = tmp_path / "prepared"
        prepare(log, "click", data, partitions=2, init_from=click_parent, quiet=True)
    run = tmp_path / "run"
    metrics = fit_click(data, run, "Training.warm_start_rate = 100.0", init_from=click_parent)
    assert not metrics["update"]["accepted"]
    histories = [["i2", "new"]]
    candidates = [["i4", "i5", "new"]]
    expected_model = load_with_fresh_counts(click_parent, log)
    expected = expected_model.rank(histories, candidates, device=["phone"])
    probabilities = tfreq.load(run).rank(histories, candidates, device=["phone"])
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)
    rows = RunDirectory(run).load_model().rows
    parent_end_time = RunDirectory(click_parent).load_model().rows.end_time
    assert rows.learned.end_time == parent_end_time
    assert rows.end_time > parent_end_time
    if verdict := metrics["update"]["verdict"]:
        auc = metrics["test"]["AUC"]
        assert auc == pytest.approx(verdict["reference_score"])
        assert evaluate_run(run, data, quiet=True)["AUC"] == pytest.approx(auc, abs=1e-6)


@pytest.mark.slow
def test_warm_start_inherits_source_settings_unless_overridden(click_parent, tmp_path):
    def get_source(**values):
        config = read_config("click", [], {"Run.init_from": str(click_parent), **values})
        return create_run_context(config, tmp_path, quiet=True).config.source

    assert get_source().where == "user > 0"
    assert [feature.name for feature in get_source().features] == ["device"]
    assert get_source(**{"Source.where": ""}).where == ""


@pytest.mark.parametrize(("gain", "is_accepted"), [(0.5, True), (0.01, False), (-0.5, False)])
def test_gate_accepts_only_significant_gains(gain, is_accepted):
    rng = np.random.default_rng(0)
    users = np.arange(100)
    parent_values = rng.random(100)
    noise = rng.permutation(np.linspace(-1, 1, 100))
    score = estimate_mean(parent_values + gain + noise, users, 100)
    decision = decide_update("NDCG@10", score, estimate_mean(parent_values, users, 100))
    assert decision.accepted is is_accepted
