"""An inverted-file (IVF) index of the item embeddings, for approximate search."""

import dataclasses

import numpy as np

from tfreq.errors import TfreqError

# Recall is measured on this many top items.
RECALL_CUTOFF = 100
# The default recall that an index is tuned to.
DEFAULT_RECALL = 0.96
# With fewer items, no index is faster than exact search.
MIN_INDEXED_ITEMS = 50_000
# The number of user embeddings on which an index is tuned and measured.
TUNING_QUERY_COUNT = 1024


def check_recall(recall: float) -> None:
    """Raises `TfreqError` unless `recall`, the target recall of an IVF index, is from 0.5 to 1."""
    if not 0.5 <= recall <= 1:
        raise TfreqError(f"The recall must be from 0.5 to 1, not {recall}.")


@dataclasses.dataclass(frozen=True)
class IVFIndex:
    """Inverted lists of items. A query probes them by centroid dot product plus score bias.

    Attributes:
        items: Item indices `[lists, length]`, with padding at the end.
        centroids: `[lists, D]`, the mean embedding of each list.
        score_biases: `[lists]`, which favor lists with a large radius.
        scan_budget: How many items a query for up to `RECALL_CUTOFF` results scores.
        recall: The recall on other queries than those that the index was tuned on.
    """

    items: np.ndarray
    centroids: np.ndarray
    score_biases: np.ndarray
    scan_budget: int
    recall: float = float("nan")
