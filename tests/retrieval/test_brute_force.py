"""Exact top-k retrieval, and the ranking metrics of its results, against a full sort."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from sklearn.metrics import ndcg_score

from tfreq.data.examples.catalog import Catalog
from tfreq.metrics.scores import compute_ranking_metrics, find_target_ranks
from tfreq.retrieval import brute_force
from tfreq.utils.ids import NUM_RESERVED_IDS

NO_EXCLUSIONS = np.zeros((0, 2), "int32")


def create_retriever(item_vectors, use_chunks=True, catalog_class=Catalog):
    """Creates a retriever over `item_vectors`, whose first rows belong to the reserved ids."""
    ids = pa.array(range(len(item_vectors) - NUM_RESERVED_IDS))
    catalog = catalog_class(ids, len(ids), np.zeros((len(item_vectors), 0)))
    table = tf.constant(item_vectors, "float32")
    return brute_force.Retriever(catalog, table.__getitem__, use_chunks)


def compute_metrics_at_10(user_vectors, item_vectors, targets):
    """Retrieves items for each user, and returns the ranking metrics of `targets` at 10."""
    retriever = create_retriever(item_vectors)
    items, scores = retriever.retrieve_top_k(
        tf.constant(user_vectors, "float32"), 11, NO_EXCLUSIONS
    )
    ranks = find_target_ranks(items.numpy(), scores.numpy(), targets)
    return compute_ranking_metrics(ranks, [10])


def generate_user_item_pairs(rng, user_count, item_count, pair_count):
    """Returns random pairs of a user index and an item index, of shape [pair_count, 2]."""
    users = rng.integers(user_count, size=pair_count)
    items = rng.integers(item_count, size=pair_count)
    return np.stack([users, items], axis=1).astype("int32")


def test_ranking_metrics_equal_those_of_full_sort():
    rng = np.random.default_rng(0)
    user_vectors = rng.normal(size=(300, 4))
    item_vectors = rng.normal(size=(NUM_RESERVED_IDS + 40, 4))
    target_columns = rng.integers(40, size=300)
    scores = user_vectors @ item_vectors[NUM_RESERVED_IDS:].T
    ranks = 1 + np.argmax(np.argsort(-scores) == target_columns[:, None], axis=1)
    expected = {
        "HR@10": np.mean(ranks <= 10),
        "NDCG@10": ndcg_score(np.eye(40)[target_columns], scores, k=10),
        "MRR@10": np.mean((ranks <= 10) / ranks),
    }
    metrics = compute_metrics_at_10(user_vectors, item_vectors, NUM_RESERVED_IDS + target_columns)
    assert metrics == pytest.approx(expected)


@pytest.mark.parametrize("score", [0.0, 1.0, np.nan, np.inf])
def test_constant_and_non_finite_scores_get_no_hits(score):
    targets = NUM_RESERVED_IDS + np.arange(40)
    item_vectors = np.ones((NUM_RESERVED_IDS + 40, 1))
    assert compute_metrics_at_10(np.full((40, 1), score), item_vectors, targets)["HR@10"] == 0


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("use_chunks", [False, True])
def test_top_k_respects_exclusions_and_allow_lists(seed, use_chunks, monkeypatch):
    monkeypatch.setattr(brute_force, "MAX_UNCHUNKED_ITEMS", 10)
    monkeypatch.setattr(brute_force, "SCORE_BUDGET", 10)
    rng = np.random.default_rng(seed)
    item_count = 2500
    k = 30
    user_vectors = rng.normal(size=(4, 8)).astype("float32")
    item_vectors = rng.normal(size=(item_count, 8)).astype("float32")
    # Both filters also name items beyond the catalog. Only two users have an allow list.
    excluded = generate_user_item_pairs(rng, 4, item_count + 50, pair_count=3000)
    allowed = generate_user_item_pairs(rng, 2, item_count + 50, pair_count=40)
    items, scores = create_retriever(item_vectors, use_chunks).retrieve_top_k(
        user_vectors, k, tf.constant(excluded), tf.constant(allowed)
    )
    for user, user_scores in enumerate(user_vectors @ item_vectors.T):
        eligible = set(range(NUM_RESERVED_IDS, item_count))
        eligible -= set(excluded[excluded[:, 0] == user, 1])
        if allow_list := set(allowed[allowed[:, 0] == user, 1]):
            eligible &= allow_list
        expected = sorted(eligible, key=lambda item: -user_scores[item])[:k]
        padding = [0] * (k - len(expected))
        assert items[user].numpy().tolist() == expected + padding
        assert np.allclose(scores[user, : len(expected)], user_scores[expected], atol=1e-5)


def test_only_recommendable_items_of_the_catalog_are_retrieved():
    class CatalogWithoutItem4(Catalog):
        is_recommendable = np.array([0, 0, 1, 1, 0, 1], bool)

    retriever = create_retriever(np.arange(6.0)[:, None], catalog_class=CatalogWithoutItem4)
    items, _ = retriever.retrieve_top_k(tf.ones([2, 1]), 4, NO_EXCLUSIONS)
    assert items.numpy().tolist() == [[5, 3, 2, 0]] * 2
