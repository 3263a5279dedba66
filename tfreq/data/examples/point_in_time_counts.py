"""Point-in-time counts of all users' impressions and outcomes, and the staleness of snapshots."""

import numpy as np

from tfreq.utils.count_windows import COUNT_WINDOWS
from tfreq.utils.ids import UNKNOWN

# A model is expected to serve for as long as this newest fraction of its training rows took.
SERVING_FRACTION = 0.25


class PointInTimeCounter:
    """Counts the impressions and outcomes of each value of one key, as they stood at any time.

    Args:
        values: `[n]`, the key's value in each impression.
        time_indices: `[n]`, the index of each impression's time in `distinct_times`.
        distinct_times: The sorted distinct times. `index_times` returns both arrays.
        outcomes: `[n, labels]`, 0 or 1.
        weights: `[n]`, the weight of each impression, which is 1 by default. Outcomes are not
            weighted.
    """

    def __init__(
        self,
        values: np.ndarray,
        time_indices: np.ndarray,
        distinct_times: np.ndarray,
        outcomes: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> None:
        self._distinct_times = distinct_times
        sort_keys = pack_sort_keys(values, time_indices)
        order = np.argsort(sort_keys)
        self._sort_keys = sort_keys[order]
        self._cumulative_outcomes = np.zeros((len(order) + 1, outcomes.shape[1]), dtype="int32")
        np.cumsum(outcomes[order], axis=0, out=self._cumulative_outcomes[1:])
        self._cumulative_weights = None
        if weights is not None:
            self._cumulative_weights = np.append(0, np.cumsum(weights[order]))

    def count_before(self, values: np.ndarray, times: np.ndarray | float) -> np.ndarray:
        """Counts the impressions and positive labels of each key value strictly before its time.

        `values` `[m]` are ids, such as item indices, and `times` has one time for each or for all.
        If the counter has impression weights, the impression counts are sums of those. There is one
        count for each lookback window in `COUNT_WINDOWS`.

        Returns:
            `[m, windows, 1 + labels]`. The counts of padding and of the unknown id are 0.
        """
        # The common end of the windows, and then the start of each.
        boundaries = np.reshape(times, (-1, 1)) - np.array([0, *COUNT_WINDOWS.values()])
        boundary_indices = np.searchsorted(self._distinct_times, boundaries)
        query_keys = pack_sort_keys(values[:, None], boundary_indices)
        indices = np.searchsorted(self._sort_keys, query_keys) * (values > UNKNOWN)[:, None]
        weights = self._cumulative_weights
        impressions = indices if weights is None else weights[indices]
        outcomes = self._cumulative_outcomes[indices]
        totals = np.concatenate([impressions[..., None], outcomes], axis=-1)
        return (totals[:, :1] - totals[:, 1:]).astype("float32")


def pack_sort_keys(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns int64 keys that sort by `values`, and then by `indices`. Both must fit 32 bits."""
    return values.astype("int64") << 32 | indices


def index_times(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index of each time among the sorted distinct times, and those distinct times."""
    distinct_times, time_indices = np.unique(times, return_inverse=True)
    return time_indices.astype("int32"), distinct_times


def estimate_serving_start(times: np.ndarray) -> float:
    """Returns the `1 - SERVING_FRACTION` quantile of the training impressions' `times`.

    The span from there to the newest time estimates how long a model serves without a refresh, and
    so the maximum age of its count features. Count features are past impression and click counts by
    item or feature value.
    """
    return float(np.quantile(times, 1 - SERVING_FRACTION, method="lower"))


def sample_staleness(max_staleness_seconds: float, uniform_samples: np.ndarray) -> np.ndarray:
    """Returns simulated ages of count features: `max_staleness_seconds * uniform_samples**2`.

    `uniform_samples` are in [0, 1). Count features are past impression and click counts by item or
    feature value.

    Small ages are the most likely, because a model that is refreshed often mostly reads those.
    """
    return (max_staleness_seconds * uniform_samples**2).astype("float32")
