"""What a click model learns from synthetic impressions with known click probabilities."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import tfreq
from tests.helpers import build_tiny_bindings
from tfreq.config import read_config
from tfreq.workflows.run_context import create_run_context

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_export", "no_xla")]

ROW_COUNT = 20_000
USER_COUNT = 400


def fit_and_refit(log, output_directory, binding):
    """Trains and refits a tiny click model with one more `binding`, and returns its metrics."""
    bindings = build_tiny_bindings(
        "sumpooling", "Training.batch_size = 256", "Run.refit = True", binding, epochs=4
    )
    return tfreq.fit(log, "click", output_directory, bindings=bindings, quiet=True)


def generate_impressions(rng, item_count):
    """Returns impressions of random items to random users, one a minute, without labels."""
    users = rng.integers(USER_COUNT, size=ROW_COUNT)
    items = rng.integers(item_count, size=ROW_COUNT)
    return pd.DataFrame({"user": users, "item": items, "time": 1.7e9 + 60 * np.arange(ROW_COUNT)})


def test_served_scores_follow_relevance_and_not_position(tmp_path):
    rng = np.random.default_rng(0)
    log = generate_impressions(rng, item_count=30)
    relevance = rng.normal(0, 0.6, 30)
    usual_slots = rng.integers(5, size=30)
    is_in_usual_slot = rng.random(ROW_COUNT) < 0.6
    random_slots = rng.integers(5, size=ROW_COUNT)
    log["slot"] = np.where(is_in_usual_slot, usual_slots[log["item"]], random_slots)
    log["label"] = rng.random(ROW_COUNT) < expit(relevance[log["item"]] + 0.5 - 0.8 * log["slot"])

    fit_and_refit(log, tmp_path, "Source.features = [{'name': 'slot', 'scope': 'position'}]")

    scores = tfreq.load(tmp_path).rank([[]], [range(30)])[0]
    click_rates = log.groupby("item")["label"].mean()
    assert scores.mean() == pytest.approx(log["label"].mean(), abs=0.06)
    assert np.corrcoef(logit(scores), relevance)[0, 1] > 0.93
    assert np.corrcoef(logit(click_rates), relevance)[0, 1] < 0.85


def test_count_features_capture_click_rates_of_users_and_new_items(tmp_path):
    rng = np.random.default_rng(0)
    log = generate_impressions(rng, item_count=5)
    log["item"] += log.index // 50
    user_effects = rng.normal(0, 1, USER_COUNT)[log["user"]]
    item_effects = rng.normal(0, 1.5, 500)[log["item"]]
    log["label"] = rng.random(ROW_COUNT) < expit(user_effects + item_effects - 1)
    # The brands change among the held-out rows, which must not make the refit fail.
    random_brands = rng.integers(3, size=ROW_COUNT)
    log["brand"] = np.where(log.index < 0.85 * ROW_COUNT, log["item"] % 3, random_brands)

    metrics = fit_and_refit(log, tmp_path / "live", "Click.counters = 'live'")

    assert metrics["test"]["AUC"] > 0.78
    assert metrics["test"]["ECE"] < 0.04
    baselines = metrics["baselines"]["all"]["scores"]
    assert baselines["counters"]["AUC"] > 0.78
    assert baselines["click rate"]["AUC"] < 0.55
    warm_config = read_config("click", [], {"Run.init_from": str(tmp_path / "live")})
    assert (
        create_run_context(warm_config, tmp_path / "warm").config.task_settings.counters == "live"
    )
