"""A next-item run with a reranker, times and a refit, on repeats, baskets and new items."""

import datetime
import shutil

import numpy as np
import pandas as pd
import pytest

import tfreq
from tests.helpers import build_tiny_bindings, evaluate_run, read_metrics, write_csv
from tfreq import TfreqError
from tfreq.artifacts.run_directory import RunDirectory

pytestmark = pytest.mark.slow

START_TIMESTAMP = 1_704_067_200
DAY_SECONDS = 86_400
# Two sessions of user 3, a day apart.
HISTORY = ["favorite 3", "sale 5", "item 1", "item 1", "favorite 3", "sale 5", "item 2"]
TIMES = START_TIMESTAMP + np.array([0, 0, 60, 120, DAY_SECONDS, DAY_SECONDS, DAY_SECONDS + 60])


def generate_shop_log():
    """Returns a log of sessions, in which the next item depends on the time since the last event.

    A session starts with a basket of the user's favorite and the item on sale, which changes every
    10 days. Then one random item occurs up to three times, a minute apart.
    """
    rng = np.random.default_rng(0)
    rows = []
    for user in range(150):
        for day in np.sort(rng.choice(60, 8, replace=False)):
            start_time = START_TIMESTAMP + DAY_SECONDS * day + rng.integers(3600)
            item = f"item {rng.integers(40)}"
            rows.append((user, f"favorite {user}", start_time))
            rows.append((user, f"sale {day // 10}", start_time))
            for minute in range(1, 1 + rng.integers(1, 4)):
                rows.append((user, item, start_time + 60 * minute))
    return pd.DataFrame(rows, columns=["user", "item", "time"])


@pytest.fixture(scope="module")
def run(tmp_path_factory, no_export):
    directory = tmp_path_factory.mktemp("shop")
    log_path = write_csv(generate_shop_log(), directory / "log.csv")
    bindings = build_tiny_bindings("hytifrec", "HyTiFRec.max_length = 2", "Run.refit = True")
    tfreq.fit(log_path, "next_item", directory / "run", bindings=bindings, quiet=True)
    return directory / "run"


@pytest.fixture(scope="module")
def model(run):
    return tfreq.load(run)


def test_model_beats_every_baseline(run):
    metrics_by_name = read_metrics(run)["baselines"]["all"]["scores"]
    scores = {name: metrics["NDCG@10"] for name, metrics in metrics_by_name.items()}
    model_score = scores.pop("model")
    assert model_score > 1.1 * max(scores.values())


def test_unknown_item_beyond_max_length_is_recommended_unless_filtered(model):
    history = []
    for index in range(4):
        history += ["unknown", "sale 4", f"item {index}", f"item {index}"]
    items, scores = model.recommend([history], k=3)
    (unfiltered_score,) = scores[items == "unknown"]
    for options in {"block": [["unknown"]]}, {"exclude_seen": True}, {"allow": [["item 1"]]}:
        items, _ = model.recommend([history], k=3, **options)
        assert "unknown" not in items
    items, scores = model.recommend([history], k=3, allow=[["other", "unknown"]])
    assert items.tolist() == [["unknown", "", ""]]
    assert scores[0, 0] == pytest.approx(unfiltered_score, abs=1e-5)


def test_request_time_changes_the_top_item(model):
    request_times = TIMES[-1] + np.array([60, 5 * DAY_SECONDS])
    items, _ = model.recommend([HISTORY] * 2, k=2, times=[TIMES] * 2, now=request_times)
    assert items[0, 0] == "item 2"
    assert items[1, 0] in ("favorite 3", "sale 5")


def test_dates_give_the_scores_of_unix_seconds(model):
    _, expected_scores = model.recommend([HISTORY], k=2, times=[TIMES], now=[TIMES[-1] + 60])
    dates = pd.to_datetime(TIMES, unit="s")
    request_date = datetime.datetime(2024, 1, 2, 0, 2)
    for times, now in [(dates, request_date), (dates.to_numpy(), [request_date.isoformat()])]:
        _, scores = model.recommend([HISTORY], k=2, times=[times], now=now)
        np.testing.assert_allclose(scores, expected_scores, atol=1e-5)


@pytest.mark.parametrize(
    ("times", "message"),
    [(["soon"] * len(HISTORY), "`times` has a wrong value"), (TIMES[1:], "one value for")],
)
def test_invalid_times_are_rejected(model, times, message):
    with pytest.raises(TfreqError, match=message):
        model.recommend([HISTORY], k=2, times=[times])


def test_refit_learns_newest_items_and_metrics_are_from_before_it(run, model):
    tested_catalog = RunDirectory(run).load_before_refit().schema.catalog
    assert "sale 5" not in tested_catalog.ids[: tested_catalog.num_embedded].tolist()
    assert "sale 5" in model.items
    assert evaluate_run(run, quiet=True) == pytest.approx(read_metrics(run)["test"], abs=1e-6)


def test_rows_that_trained_the_reranker_are_never_scored(run):
    log = generate_shop_log()
    end_time = RunDirectory(run).load_before_refit().rows.with_validation.end_time
    assert log["time"].quantile(0.85) < end_time < log["time"].quantile(0.91)
    with pytest.raises(TfreqError, match="rows that the model has trained on are not scored"):
        evaluate_run(run, log[log["time"] <= end_time], quiet=True)


def test_corrupt_reranker_state_is_rejected(run, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    state_path = run_copy / "memory.npz"
    content = bytearray(state_path.read_bytes())
    content[len(content) // 2] ^= 1
    state_path.write_bytes(content)
    with pytest.raises(TfreqError, match="damaged"):
        tfreq.load(run_copy)
