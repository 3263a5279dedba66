"""The heuristic next-item baselines, against reference loops over the log."""

import collections

import numpy as np
import pandas as pd
import pytest

from tests.helpers import generate_click_log, generate_feature_log, generate_sequential_log
from tests.tasks.cases import create_next_item_task, prepare_dataset
from tfreq.data.log import Split
from tfreq.evaluation import next_item_baselines
from tfreq.evaluation.baseline_summary import build_baseline_section
from tfreq.evaluation.next_item_baselines import HeuristicBaselines
from tfreq.evaluation.registry import create_evaluation
from tfreq.features import item_statistics
from tfreq.utils.ids import NUM_RESERVED_IDS

K = 20
# A fraction of the training period.
POPULARITY_HALF_LIFE = 0.1
# In events.
HISTORY_HALF_LIFE = 3
COVISITATION_HALF_LIFE = 5


def prepare_click_dataset(log, **settings):
    """Returns the dataset of the clicks in `log`, without features."""
    return prepare_dataset(log, features=(), clicks_only=True, **settings)


def compute_covisitation_weights(train_rows):
    """Returns the co-visitation weights of `train_rows`, as `weights[item][neighbor]`."""
    frequencies = train_rows["item"].value_counts() + 10
    weights = collections.defaultdict(collections.Counter)

    def add_pair(item, neighbor, weight):
        normalizer = frequencies[item] ** 0.75 * frequencies[neighbor] ** 0.25
        weights[item][neighbor] += weight / normalizer

    for items in train_rows.groupby("user")["item"].agg(list):
        for index, earlier_item in enumerate(items):
            for distance, later_item in enumerate(items[index + 1 : index + 11], start=1):
                if earlier_item != later_item:
                    add_pair(earlier_item, later_item, distance**-0.5)
                    add_pair(later_item, earlier_item, 0.5 * distance**-0.5)
    return weights


def compute_recent_popularity(train_rows):
    """Returns each item's event count, with exponential decay over time."""
    times = train_rows["time"]
    relative_ages = (times.max() - times) / np.ptp(times)
    return (0.5 ** (relative_ages / POPULARITY_HALF_LIFE)).groupby(train_rows["item"]).sum()


def score_by_history(history, fallback_scores):
    """Returns `fallback_scores` plus each item's decayed count in `history`."""
    scores = collections.Counter(fallback_scores)
    for reverse_position, item in enumerate(reversed(history)):
        scores[item] += 0.5 ** (reverse_position / HISTORY_HALF_LIFE)
    return pd.Series(scores)


def score_by_covisitation(history, covisitation_weights, fallback_scores):
    """Returns `fallback_scores` plus each item's decayed weights as a neighbor of `history`."""
    scores = collections.Counter(fallback_scores)
    for reverse_position, item in enumerate(reversed(history)):
        decay = 0.5 ** (reverse_position / COVISITATION_HALF_LIFE)
        for neighbor, weight in covisitation_weights[item].items():
            scores[neighbor] += decay * weight
    return pd.Series(scores)


def compute_capped_rank(scores, target):
    """Returns the rank of `target` by `scores`, last among ties, or K + 1 if that is worse."""
    if target not in scores:
        return K + 1
    return min(np.sum(scores >= scores[target]), K + 1)


def evaluate_new_item_oracle(log):
    """Compares the baselines with a model that predicts exactly the targets new to their user.

    Returns:
        The results by group of samples, and the report's section for them.
    """
    task = create_next_item_task(prepare_click_dataset(log))
    samples = task.splits[Split.TEST]
    items = samples.target[:, None].copy()
    for index, (start, end) in enumerate(zip(samples.start, samples.end, strict=True)):
        if samples.target[index] in task.dataset.events.items[start:end]:
            items[index] = 0
    evaluation = create_evaluation(task)
    outputs = {"items": items, "scores": np.ones(items.shape)}
    groups = evaluation.compare_with_baselines(samples, outputs)
    return groups, build_baseline_section(groups, evaluation.primary_metrics)


@pytest.mark.parametrize("exclude_seen", [False, True])
@pytest.mark.parametrize("has_labels", [False, True])
def test_baseline_ranks_equal_reference(has_labels, exclude_seen, monkeypatch):
    monkeypatch.setattr(next_item_baselines, "CHUNK_SAMPLE_COUNT", 50)
    monkeypatch.setattr(item_statistics, "MAX_NEIGHBOR_COUNT", 1000)
    log, _ = generate_feature_log(has_labels)
    dataset = prepare_click_dataset(log, min_count=3)
    samples = dataset.splits[Split.TEST]
    catalog = dataset.schema.catalog
    item_ids = [""] * NUM_RESERVED_IDS + catalog.ids.to_pylist()
    embedded_ids = item_ids[NUM_RESERVED_IDS : catalog.num_embedding_rows]
    train_rows = log[log["time"] <= dataset.trained_rows.end_time]
    if has_labels:
        train_rows = train_rows[train_rows["label"] > 0]
    popularity = train_rows["item"].value_counts()
    recent_popularity = compute_recent_popularity(train_rows)
    covisitation_weights = compute_covisitation_weights(train_rows)
    fallback_scores = (1e-30 * popularity).to_dict()

    expected_ranks = collections.defaultdict(list)
    expected_repeats = []
    for start, end, target in zip(samples.start, samples.end, samples.target, strict=True):
        history = [item_ids[item] for item in dataset.events.items[start:end]]
        scores_by_baseline = {
            "popularity": popularity.reindex(embedded_ids, fill_value=0),
            "recent": recent_popularity,
            "history": score_by_history(history, fallback_scores),
            "covisitation": score_by_covisitation(history, covisitation_weights, fallback_scores),
        }
        for name, scores in scores_by_baseline.items():
            excluded_items = history if exclude_seen and name != "history" else []
            eligible_scores = scores.drop(excluded_items, errors="ignore")
            expected_ranks[name].append(compute_capped_rank(eligible_scores, item_ids[target]))
        expected_repeats.append(item_ids[target] in history)

    baselines = HeuristicBaselines(create_next_item_task(dataset, exclude_seen=exclude_seen), K)
    ranks_by_baseline = {
        "popularity": baselines.rank_by_popularity(samples),
        "recent": baselines.rank_by_recent_popularity(samples, POPULARITY_HALF_LIFE),
        "history": baselines.rank_by_history(samples, HISTORY_HALF_LIFE),
        "covisitation": baselines.rank_by_covisitation(samples, COVISITATION_HALF_LIFE),
    }
    for name, ranks in ranks_by_baseline.items():
        assert np.minimum(ranks, K + 1).tolist() == expected_ranks[name], name
    assert baselines.find_repeats(samples).tolist() == expected_repeats


def test_summary_splits_repeats_and_names_the_baseline_that_wins():
    log = generate_sequential_log()
    log["item"] = np.where(log.index % 5, log["user"] + 100, log["item"])
    groups, section = evaluate_new_item_oracle(log)
    repeated_group = groups["repeated"]
    new_group = groups["new to the user"]
    assert repeated_group["samples"] + new_group["samples"] == groups["all"]["samples"]
    assert repeated_group["scores"]["model"]["HR@10"] == 0
    assert new_group["scores"]["model"]["HR@10"] == 1
    assert repeated_group["scores"]["own history"]["HR@10"] == 1
    assert section.note.startswith("The model loses to the best baseline, own history")
    assert len(section.table[0]) == 5


def test_summary_without_times_or_repeats_omits_their_rows_and_columns():
    groups, section = evaluate_new_item_oracle(generate_sequential_log().drop(columns="time"))
    assert groups["all"]["scores"]["co-visitation"]["HR@10"] == 1
    header, *rows = section.table
    assert header == ["", "HR@10", "NDCG@10"]
    assert [row[0] for row in rows] == ["model", "popularity", "own history", "co-visitation"]


def test_baselines_do_not_count_held_out_rows():
    log = generate_click_log()
    is_held_out = log["time"] > prepare_click_dataset(log).trained_rows.end_time
    user_indices, _ = log.loc[is_held_out, "user"].factorize()
    log.loc[is_held_out, "item"] = [f"hit{index % 2}" for index in user_indices]
    groups, _ = evaluate_new_item_oracle(log)
    model_metrics, *baseline_metrics = groups["new to the user"]["scores"].values()
    assert model_metrics["HR@20"] == 1
    assert [metrics["HR@20"] for metrics in baseline_metrics] == [0, 0, 0, 0]
