"""Decision metrics are at chance on noise, and a verdict needs an interval that excludes 0."""

import numpy as np
import pandas as pd
import pytest

from tests.tasks.cases import create_click_task, create_next_item_task, prepare_dataset
from tfreq.config import read_config
from tfreq.data.log import Split
from tfreq.evaluation.baseline_summary import build_baseline_section
from tfreq.evaluation.registry import create_evaluation
from tfreq.evaluation.verdicts import build_verdict, classify_interval, describe_verdict
from tfreq.metrics import estimates
from tfreq.ranking.ensemble_weights import WEIGHT_GRID, select_ensemble_weights
from tfreq.training.early_stopping import select_monitor

ROW_COUNT = 40_000


def generate_noise_log(row_count=ROW_COUNT):
    """Returns a log of independent random users, items, clicks and likes."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": rng.integers(row_count // 50, size=row_count),
            "item": rng.integers(50, size=row_count),
            "time": 1.7e9 + 30 * np.arange(row_count),
            "label": (rng.random(row_count) < 0.1).astype(int),
            "like": (rng.random(row_count) < 0.2).astype(int),
        }
    )


def estimate_mean(values):
    """Returns the estimated mean of `values`, each of which belongs to another user."""
    return estimates.estimate_mean(np.array(values, float), np.arange(len(values)), len(values))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("dropped_columns", "features", "settings"),
    [
        ([], [], {}),
        ([], [], {"counters": "none"}),
        (["time"], [], {}),
        (["label"], [], {}),
        ([], [{"name": "like", "scope": "label"}], {}),
    ],
    ids=["default", "no count features", "no times", "no labels", "two labels"],
)
def test_monitored_metric_is_at_chance_for_click_counts(dropped_columns, features, settings, sign):
    dataset = prepare_dataset(generate_noise_log().drop(columns=dropped_columns), features)
    task = create_click_task(dataset, **settings)
    samples = task.splits[Split.VALID]
    candidate_count = 1 if task.has_labels else 2
    shape = (len(samples), candidate_count, 1 + len(features))
    logits = np.broadcast_to(sign * samples.lengths[:, None, None], shape).astype("float32")
    evaluation = create_evaluation(task)
    metrics = evaluation.compute_metrics(samples, {"logits": logits[..., 0], "all_labels": logits})
    name = select_monitor(metrics, evaluation.monitored_metrics)
    assert name != "GAUC"
    assert metrics[name] == pytest.approx(0.5, abs=0.06)
    if task.has_labels and "time" not in dropped_columns:
        assert abs(metrics["GAUC"] - 0.5) > 0.15


@pytest.mark.parametrize(
    ("config_name", "bindings", "expected"),
    [
        ("click", [], "AUC"),
        ("taobao", [], "GAUC"),
        ("click", ["include 'protocols/plain.gin'"], "GAUC"),
    ],
)
def test_paper_configs_stop_by_gauc(config_name, bindings, expected):
    config = read_config(config_name, bindings)
    dataset = prepare_dataset(generate_noise_log(2000).drop(columns="label"))
    evaluation = create_evaluation(config.task(dataset, config.task_settings))
    assert evaluation.monitored_metrics[0] == expected
    assert evaluation.decision_metric == "AUC"


def test_click_verdict_on_noise_is_within_noise():
    task = create_click_task(prepare_dataset(generate_noise_log()), counters="none")
    samples = task.splits[Split.TEST]
    evaluation = create_evaluation(task)
    groups = evaluation.compare_with_baselines(samples, {"logits": -1.0 * samples.lengths[:, None]})
    assert groups["all"]["scores"]["model"]["GAUC"] > 0.65
    assert groups["all"]["verdict"]["outcome"] == "within_noise"
    assert groups["all"]["chance_verdict"]["outcome"] == "within_noise"
    note = build_baseline_section(groups, evaluation.primary_metrics).note
    assert note.startswith("The model is within noise of the best baseline")
    oracle = evaluation.compare_with_baselines(samples, {"logits": 1.0 * samples.label[:, None]})
    assert oracle["all"]["verdict"]["outcome"] == "ahead"


def test_random_ranking_is_within_noise_of_chance():
    log = generate_noise_log(10_000).drop(columns="label")
    task = create_next_item_task(prepare_dataset(log, clicks_only=True))
    samples = task.splits[Split.TEST]
    all_items = np.tile(np.flatnonzero(task.catalog.is_recommendable), (len(samples), 1))
    items = np.random.default_rng(0).permuted(all_items, axis=1)[:, :21]
    scores = np.broadcast_to(-np.arange(21.0), items.shape)
    outputs = {"items": items, "scores": scores}
    group = create_evaluation(task).compare_with_baselines(samples, outputs)["all"]
    expected = np.sum(1 / np.log2(np.arange(2, 12))) / 50
    assert group["chance_verdict"]["reference_score"] == pytest.approx(expected)
    assert group["chance_verdict"]["outcome"] == "within_noise"
    assert group["verdict"]["outcome"] == "within_noise"


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([1], "too_few_users"),
        ([1] * 5, "too_few_users"),
        ([1] * 6, "ahead"),
        ([-1] * 6, "behind"),
        ([0] * 100, "within_noise"),
        ([1e-16] * 100, "within_noise"),
        ([1, 1, *[0] * 1000], "within_noise"),
    ],
)
def test_outcome_needs_six_users_and_an_interval_that_excludes_zero(differences, expected):
    estimate = estimate_mean(differences)
    assert classify_interval(estimate.interval) == expected
    assert estimate.is_positive == (expected == "ahead")
    assert estimate.is_negative == (expected == "behind")


@pytest.mark.parametrize("largest_user_fraction", [0.0, 0.8])
def test_false_positive_rate_is_at_most_nominal(largest_user_fraction):
    rng = np.random.default_rng(0)
    users = rng.integers(100, size=500) * (rng.random(500) >= largest_user_fraction)
    differences = [
        estimates.estimate_mean(values, users, 100) for values in rng.normal(size=(1000, 500))
    ]
    is_significant = [estimate.is_positive or estimate.is_negative for estimate in differences]
    assert np.mean(is_significant) < 0.07


def test_description_has_the_interval():
    verdict = build_verdict("NDCG@10", "popularity", 0.0043, 0.0042, margin=0.001)
    assert describe_verdict("The model", verdict) == (
        "The model is within noise of popularity: NDCG@10 is 0.0043 against 0.0042 "
        "(95% interval of the difference: -0.0009 to +0.0011)."
    )


@pytest.mark.parametrize(("feedback_effect", "is_used"), [(0.0, False), (0.05, False), (2.0, True)])
def test_recent_feedback_tower_needs_a_clear_auc_gain(feedback_effect, is_used):
    rng = np.random.default_rng(0)
    relevance, feedback, noise = rng.normal(size=(3, 5000))
    labels = (relevance + feedback_effect * feedback + noise > 0).astype(int)
    logits = [
        relevance + weight * max(feedback_effect, 0.05) * feedback for _, weight in WEIGHT_GRID
    ]
    index = select_ensemble_weights(labels, logits, users=np.arange(5000) // 5)
    assert (WEIGHT_GRID[index][1] > 0) == is_used


def test_chance_level_excludes_seen_items():
    rng = np.random.default_rng(0)
    items = np.concatenate([rng.permutation(100)[:30] for _ in range(200)])
    log = pd.DataFrame({"user": np.repeat(np.arange(200), 30), "item": items})
    task = create_next_item_task(prepare_dataset(log, clicks_only=True))
    samples = task.splits[Split.TEST]
    outputs = {"items": np.zeros((len(samples), 21), int), "scores": np.zeros((len(samples), 21))}
    groups = create_evaluation(task).compare_with_baselines(samples, outputs)
    verdict = groups["all"]["chance_verdict"]
    expected = np.sum(1 / np.log2(np.arange(2, 12))) / (100 - 29)
    assert verdict["reference_score"] == pytest.approx(expected)
