"""Builds an IVF index, and tunes how many items a query must score to reach a recall."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.retrieval.brute_force import Retriever
from tfreq.retrieval.filters import ItemFilter
from tfreq.retrieval.ivf_clustering import InvertedLists, build_inverted_lists
from tfreq.retrieval.ivf_index import (
    MIN_INDEXED_ITEMS,
    RECALL_CUTOFF,
    TUNING_QUERY_COUNT,
    IVFIndex,
    check_recall,
)
from tfreq.retrieval.ivf_search import ApproximateRetriever
from tfreq.utils.console import Console
from tfreq.utils.ids import PADDING

# A list's score bias is its radius times one of these.
RADIUS_MULTIPLIERS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
# The cost of approximate search, in items of an exact search: for each scanned item, and fixed.
COST_PER_ITEM = 5
COST_PER_QUERY = 30_000


def build_tuned_index(trained: TrainedModel, recall: float, console: Console) -> IVFIndex | None:
    """Builds an IVF index of the items that scans as few as possible to reach `recall`.

    `recall` is the fraction of the exact top `RECALL_CUTOFF` items to find. Returns None, which
    means exact search, for a click model, for fewer than `MIN_INDEXED_ITEMS` items, for a `recall`
    of 1, and if exact search is estimated to be as fast. The index is tuned on half of the run's
    stored user embeddings, or of synthetic ones if it has none, and its recall is measured on the
    other half, where it may be below `recall`.
    """
    check_recall(recall)
    catalog = trained.schema.catalog
    if not trained.task.retrieves or catalog.num_ranked < MIN_INDEXED_ITEMS or recall == 1:
        return None
    item_filter = ItemFilter(trained.availability) if trained.availability else None
    exact = Retriever.from_model(catalog, trained.model, item_filter)
    items = np.flatnonzero(exact.is_returnable).astype("int32")
    with console.track_progress("Indexing the items", None):
        queries = trained.query_embeddings
        if queries is None:
            queries = _generate_synthetic_queries(trained, items)
        tuning_queries, test_queries = np.array_split(queries, 2)
        lists = build_inverted_lists(
            lambda indices: exact.embed_items(indices).numpy(), items, tuning_queries
        )
        exact_results = _search_top_items(exact, tuning_queries)
        index = _select_cheapest_index(lists, tuning_queries, exact_results, recall)
        scanned_text = f"{min(index.scan_budget, len(items)):,} of {len(items):,} items"
        query_cost = COST_PER_ITEM * index.scan_budget + len(index.items) + COST_PER_QUERY
        if query_cost >= catalog.num_ranked:
            console.log_info(
                f"The search is exact, because an index that scores {scanned_text} would be no "
                "faster"
            )
            return None
        index = dataclasses.replace(index, recall=_measure_recall(exact, index, test_queries))
    user_kind = "synthetic users" if trained.query_embeddings is None else "users"
    console.log_info(
        f"The search is approximate. It scores {scanned_text}, and finds {index.recall:.1%} of the "
        f"best {RECALL_CUTOFF}, as measured on {len(test_queries):,} {user_kind}"
    )
    return index


def _search_top_items(retriever: Retriever, queries: np.ndarray) -> np.ndarray:
    """Returns the indices of the top `RECALL_CUTOFF` items for each user embedding in `queries`.

    The items of a user's history are not excluded. Only items that `retriever` can never return,
    such as unavailable ones, are.
    """

    @tf.function(autograph=False)
    def search(query_tensor: tf.Tensor) -> tf.Tensor:
        """Returns the top `RECALL_CUTOFF` item indices for each query embedding, in a graph."""
        items, _ = retriever.retrieve_top_k(
            query_tensor, RECALL_CUTOFF, excluded=tf.zeros([0, 2], tf.int32)
        )
        return items

    return search(queries).numpy()


def _measure_recall(exact: Retriever, index: IVFIndex, queries: np.ndarray) -> float:
    """Returns the recall of approximate top-k search with the IVF `index`, against exact search.

    That is the fraction of the top `RECALL_CUTOFF` items of the retriever `exact` that approximate
    search also returns, over the user embeddings `queries`.
    """
    approximate_results = _search_top_items(ApproximateRetriever.from_index(exact, index), queries)
    exact_results = _search_top_items(exact, queries)
    return float(np.mean(list(map(np.isin, exact_results, approximate_results))))


def _select_cheapest_index(
    lists: InvertedLists, queries: np.ndarray, exact_results: np.ndarray, recall: float
) -> IVFIndex:
    """Returns the IVF index over the clusters `lists` that scans the fewest items for `recall`.

    A query probes clusters in the order of their centroid's score plus a multiple of their radius.
    Each multiple in `RADIUS_MULTIPLIERS` is tried on the user embeddings `queries`.

    Args:
        exact_results: The items `[queries, RECALL_CUTOFF]` of an exact search for the `queries`.
    """
    list_count, list_length = lists.items.shape
    list_by_item = np.zeros(lists.items.max() + 1, "int32")
    list_by_item[lists.items] = np.arange(list_count)[:, None]
    centroid_scores = queries @ lists.centroids.T
    indexes = []
    for multiplier in RADIUS_MULTIPLIERS:
        score_biases = multiplier * lists.radii
        # For each exact result, how many lists must be probed to find it.
        probe_counts = []
        for list_scores, items in zip(centroid_scores + score_biases, exact_results, strict=True):
            result_scores = list_scores[list_by_item[items[items > PADDING]]]
            probe_counts.append(list_count - np.searchsorted(np.sort(list_scores), result_scores))
        probe_count = np.quantile(np.concatenate(probe_counts), recall, method="higher")
        scan_budget = int(probe_count * list_length)
        indexes.append(IVFIndex(lists.items, lists.centroids, score_biases, scan_budget))
    return min(indexes, key=lambda index: index.scan_budget)


def _generate_synthetic_queries(trained: TrainedModel, items: np.ndarray) -> np.ndarray:
    """Returns embeddings of `TUNING_QUERY_COUNT` synthetic users with one random item each.

    The items are drawn from `items`. The embeddings tune the IVF index of a run that stored no real
    user embeddings.
    """
    histories = np.random.default_rng(0).choice(items, (TUNING_QUERY_COUNT, 1))
    inputs = {
        name: np.repeat(values, len(histories), axis=0)
        for name, values in trained.model.create_example_inputs().items()
    }
    inputs["history"] = trained.schema.catalog.gather_fields(histories)
    return trained.model.encode(inputs).numpy()
