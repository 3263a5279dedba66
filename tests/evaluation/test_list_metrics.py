"""Recall, MAP and value of whole lists, against reference loops over the raw log."""

import collections

import numpy as np
import pandas as pd
import pytest

from tests.evaluation.cases import HOUR, PURCHASE_CONDITION, create_shop_task, generate_shop_log
from tests.helpers import write_csv
from tests.preprocessing.cases import load_dataset
from tests.tasks.cases import create_click_task, create_next_item_task
from tfreq.data.examples.splitters import LeaveOneOut
from tfreq.data.log import Split
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.evaluation import next_item_requests
from tfreq.evaluation.held_out_predictions import HeldOutPredictions
from tfreq.evaluation.list_summary import build_list_section
from tfreq.evaluation.next_item_target_baselines import TargetBaselines
from tfreq.evaluation.registry import create_evaluation
from tfreq.utils.ids import NUM_RESERVED_IDS
from tfreq.workflows.prepare import prepare

K = 10
ITEM_COUNT = 40
SCORES = np.linspace(2, 1, 21)


def recommend_items(history_length):
    """Returns the raw ids of the top items of a stub model, which reads the history's length."""
    order = np.random.default_rng(history_length).permutation(ITEM_COUNT)
    return [f"i{item}" for item in order[: len(SCORES)]]


def predict_with_stub(task):
    """Returns the predictions of the stub model for the test period of `task`."""
    item_indices = {
        item: index for index, item in enumerate(task.catalog.ids.to_pylist(), NUM_RESERVED_IDS)
    }

    def run_model(samples):
        items = [[item_indices[item] for item in recommend_items(n)] for n in samples.lengths]
        return {"items": np.array(items), "scores": np.tile(SCORES, (len(samples), 1))}

    return HeldOutPredictions.predict(create_evaluation(task), run_model)


def score_request(history, rows):
    """Returns the stub's metrics for one request, whose labels are the purchases among `rows`."""
    purchases = rows[rows["event"] == "purchase"]
    targets = set(purchases["item"])
    top_items = recommend_items(len(history))[:K]
    precisions = [
        len(targets.intersection(top_items[:rank])) / rank
        for rank, item in enumerate(top_items, start=1)
        if item in targets
    ]
    return {
        "has_target": bool(targets),
        "recall@10": len(precisions) / max(len(targets), 1),
        "MAP@10": sum(precisions) / min(max(len(targets), 1), K),
        "value@10": purchases.loc[purchases["item"].isin(top_items), "price"].sum(),
    }


def assert_metrics_equal_reference(predictions, reference, names):
    """Asserts that the list metrics equal the means of `reference`, which has all requests."""
    metrics = predictions.compute_metrics()
    labeled = reference[reference["has_target"]]
    assert 20 < len(labeled) < len(reference)
    for name in names:
        assert metrics[name] == pytest.approx(labeled[name].mean())
    assert metrics["total_value@10"] == pytest.approx(labeled["value@10"].sum())
    expected_calibration = SCORES[:K].sum() / reference["value@10"].mean()
    assert metrics["value_calibration@10"] == pytest.approx(expected_calibration)


@pytest.fixture(scope="module")
def log():
    """The shop's log with blank prices, purchases that a basket has twice, and new users."""
    log = generate_shop_log().drop_duplicates(["user", "item", "time"])
    log.loc[log.index[::17], "price"] = np.nan
    is_new_user = (log["time"] > log["time"].quantile(0.93)) & (log["user"] < 10)
    log.loc[is_new_user, "user"] += 1000
    repeated = log[log["event"] == "purchase"][::5]
    return pd.concat([log, repeated.assign(price=repeated["price"] + 1)], ignore_index=True)


@pytest.mark.parametrize(("hours", "is_truncated"), [(24, False), (100, True)])
def test_metrics_from_one_cutoff_equal_reference(log, hours, is_truncated, monkeypatch):
    monkeypatch.setattr(next_item_requests, "MAX_UNLABELED_REQUESTS", 30)
    task = create_shop_task(log, horizon=f"{hours}h")
    cutoff = task.dataset.test_start_time
    in_window = log["time"].between(cutoff, cutoff + hours * HOUR, inclusive="left")
    reference = pd.DataFrame(
        score_request(history, log[in_window & (log["user"] == user)])
        for user, history in log[log["time"] < cutoff].groupby("user")
    )
    predictions = predict_with_stub(task)
    assert_metrics_equal_reference(predictions, reference, ["recall@10", "MAP@10", "value@10"])

    entries = predictions.compare_with_baselines()
    summary = entries["lists"]
    buyers = set(log.loc[in_window & (log["event"] == "purchase"), "user"])
    assert summary["requests"] == reference["has_target"].sum()
    assert summary["window"]["new_users"] == len(buyers) - summary["requests"] > 0
    assert summary["window"]["is_truncated"] == is_truncated
    assert ("is shorter than the horizon" in build_list_section(summary).note) == is_truncated
    verdict = entries["baselines"]["all"]["verdict"]
    assert verdict["metric"] == "value@10"
    assert verdict["reference_score"] == pytest.approx(
        max(scores["value@10"] for name, scores in summary["scores"].items() if name != "model")
    )
    chance_value = log.loc[in_window & (log["event"] == "purchase") & (log["user"] < 1000), "price"]
    assert entries["baselines"]["all"]["chance_verdict"]["reference_score"] == pytest.approx(
        chance_value.sum() * K / ITEM_COUNT / summary["requests"]
    )


def test_value_without_a_horizon_equals_reference(log):
    task = create_shop_task(log)
    test_rows = log[log["time"] >= task.dataset.test_start_time]
    reference = pd.DataFrame(
        score_request(log[(log["user"] == user) & (log["time"] < time)], rows)
        for (user, time), rows in test_rows.groupby(["user", "time"])
    )
    assert_metrics_equal_reference(predict_with_stub(task), reference, ["value@10"])


def test_prepared_data_gives_the_same_lists_and_an_unbiased_calibration(tmp_path):
    log = generate_shop_log(user_count=600).drop_duplicates(["user", "item", "time"])
    path = write_csv(log, tmp_path / "log.csv")
    options = {"target": PURCHASE_CONDITION, "value": "price", "partitions": 3, "quiet": True}
    prepare(path, "next_item", tmp_path / "prepared", **options)
    dataset = load_dataset(tmp_path / "prepared")
    prepared = predict_with_stub(create_next_item_task(dataset, horizon="1d", exclude_seen=False))
    in_memory = predict_with_stub(create_shop_task(log, horizon="1d"))
    expected = in_memory.compare_with_baselines()["lists"]["scores"]
    actual = prepared.compare_with_baselines()["lists"]["scores"]
    for method in "model", "popularity", "total value":
        assert actual[method] == pytest.approx(expected[method]), method

    def compute_labeled_fraction(predictions):
        lists = predictions.evaluation.list_evaluation
        weights = lists.requests.calibration.weights
        return weights[: len(lists.labels.users)].sum() / weights.sum()

    expected_fraction = compute_labeled_fraction(in_memory)
    assert compute_labeled_fraction(prepared) == pytest.approx(expected_fraction, rel=0.35)


def test_calibration_is_omitted_if_only_requests_with_a_target_are_known(log):
    metrics = predict_with_stub(create_shop_task(log, split=LeaveOneOut())).compute_metrics()
    assert metrics["value@10"] > 0
    assert "value_calibration@10" not in metrics


def test_list_metrics_are_undefined_if_every_test_user_is_new():
    log = generate_shop_log()
    log["user"] = log["time"]
    predictions = predict_with_stub(create_shop_task(log, horizon="1d"))
    assert predictions.compute_metrics()["recall@10"] is None
    assert predictions.estimate_decision_metric() is None
    entries = predictions.compare_with_baselines()
    assert "verdict" not in entries["baselines"]["all"]
    assert not build_list_section(entries["lists"]).table


def test_target_and_value_baselines_equal_reference(log):
    log = log.drop_duplicates(["user", "item", "time"])
    task = create_shop_task(log, horizon="2d")
    samples = task.splits[Split.TEST]
    events = task.dataset.events
    item_ids = np.array([""] * NUM_RESERVED_IDS + task.catalog.ids.to_pylist())
    train_rows = log[log["time"] <= task.dataset.trained_rows.end_time]
    train_purchases = train_rows[train_rows["event"] == "purchase"]
    counts = train_purchases["item"].value_counts()
    totals = train_purchases.groupby("item")["price"].sum()

    expected_ranks = collections.defaultdict(list)
    for index, start in enumerate(samples.start):
        user_positions = np.arange(start, task.dataset.events_end[samples.user[index]])
        positions = user_positions[events.times[user_positions] < samples.request_time[index]]
        purchases = positions[events.is_target[positions]]
        scores = {
            "popularity": counts.to_dict(),
            "total value": totals.to_dict(),
            "own targets": collections.Counter((1e-30 * counts).to_dict()),
            "own non-targets": collections.Counter((1e-30 * counts).to_dict()),
            "own value": collections.Counter((1e-30 * totals).to_dict()),
        }
        for age, position in enumerate(purchases[::-1]):
            item = item_ids[events.items[position]]
            scores["own targets"][item] += 0.5 ** (age / 7)
            scores["own value"][item] += 0.5 ** (age / 7) * np.nan_to_num(events.values[position])
        for age, position in enumerate(positions[::-1]):
            if events.items[position] not in events.items[purchases]:
                scores["own non-targets"][item_ids[events.items[position]]] += 0.5 ** (age / 7)
        for name, item_scores in scores.items():
            target_score = item_scores[item_ids[samples.target[index]]]
            expected_ranks[name].append(sum(x >= target_score for x in item_scores.values()))

    baselines = TargetBaselines(task, max_rank=20).list_baselines()
    for name, expected in expected_ranks.items():
        half_life = 7 if name.startswith("own") else None
        assert baselines[name].rank_targets(samples, half_life).tolist() == expected, name


def create_impression_evaluation(log):
    """Creates the evaluation of a click model on `log`, whose purchases are the clicks."""
    log = log.assign(label=(log["event"] == "purchase").astype(int)).drop(columns="event")
    dataset = Data().prepare_training(load_log(Source(value="price", features=()), log))
    return create_evaluation(create_click_task(dataset))


def test_value_of_impression_lists_equals_reference():
    log = generate_shop_log().drop_duplicates(["user", "item", "time"])
    evaluation = create_impression_evaluation(log)
    item_ids = evaluation.task.catalog.get_raw_ids(evaluation.task.splits[Split.TEST].target)
    scores = np.array([[float(item[1:])] for item in item_ids.to_pylist()])
    predictions = HeldOutPredictions(evaluation, {"logits": scores, "expected_values": scores})

    rows = log[log["time"] >= evaluation.task.dataset.test_start_time]
    rows = rows.assign(score=rows["item"].str[1:].astype(float))
    rows["value"] = rows["price"] * (rows["event"] == "purchase")
    rows = rows.groupby(["user", "time"]).filter(lambda impressions: len(impressions) > 1)
    lists = rows.groupby(["user", "time"])["value"].agg(["sum", "mean"])
    top_rows = rows.sort_values("score").groupby(["user", "time"]).last()
    entries = predictions.compare_with_baselines()
    overall = entries["baselines"]["all"]
    assert overall["verdict"]["metric"] == "value@1"
    has_click = lists["sum"] > 0
    assert overall["verdict"]["score"] == pytest.approx(top_rows["value"][has_click].mean())
    chance_value = lists["mean"][has_click].mean()
    assert overall["chance_verdict"]["reference_score"] == pytest.approx(chance_value)
    calibration = entries["lists"]["calibration"]
    assert calibration["expected"] == pytest.approx(top_rows["score"].mean())
    assert calibration["realized"] == pytest.approx(top_rows["value"].mean())


def test_single_impressions_with_values_are_compared_by_auc():
    log = generate_shop_log().drop_duplicates(["user", "time"])
    assert create_impression_evaluation(log).decision_metric == "AUC"
