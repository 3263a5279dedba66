"""Requests with the targets that follow each of them, as the ranker trains on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfreq.data.examples.samples import Dataset, Samples, concatenate_samples
from tfreq.tasks.next_item.baskets import (
    gather_basket_targets,
    get_max_basket_size,
    group_by_basket,
)
from tfreq.tasks.next_item.horizon import (
    TargetEvents,
    get_event_times,
)

# A request keeps a sample of its targets, whose size is this quantile of the requests' target
# counts, within the two bounds.
LABEL_COUNT_QUANTILE = 0.9
MIN_LABEL_COUNT = 8
MAX_LABEL_COUNT = 128


class RankingRequests(NamedTuple):
    """n requests, each with up to M targets.

    Attributes:
        samples: The histories and the features of the requests.
        items: `[n, M]`, the item indices of the targets.
        weights: `[n, M]`, their weights, with 0 for padding.
        values: `[n, M]`, their values, with NaN where there is none.
        exposures: `[n]`, as in `RankingExamples`. It is 0 for a request that was chosen because it
            has a target.
    """

    samples: Samples
    items: np.ndarray
    weights: np.ndarray
    values: np.ndarray
    exposures: np.ndarray


class Period(NamedTuple):
    """The time of some requests and of their labels, in seconds.

    Attributes:
        start, end: A request is at `start` or later, and before `end`.
        label_end: A label is before this time, which is not after the end of the split.
    """

    start: float
    end: float
    label_end: float


def build_basket_requests(samples: Samples) -> RankingRequests:
    """Returns a request for each basket of `samples`, whose targets are the basket's items."""
    baskets = group_by_basket(samples)
    width = get_max_basket_size(baskets)
    items, weights = gather_basket_targets(baskets, samples, width)
    values = np.full(items.shape, np.nan, "float32")
    if samples.value is not None:
        first_indices = get_first_sample_indices(baskets)
        values = samples.value.take(first_indices[:, None] + np.arange(width), mode="clip")
    return RankingRequests(baskets, items, weights, values, np.zeros(len(baskets), "float32"))


def get_first_sample_indices(baskets: Samples) -> np.ndarray:
    """Returns the index of each basket's first sample, among the samples that were grouped."""
    return np.arange(len(baskets)) if baskets.basket_range is None else baskets.basket_range[:, 0]


class RequestLabeler:
    """Finds the targets of requests: those within their horizon, or at their time without one."""

    def __init__(self, dataset: Dataset, period: Period, horizon_seconds: float | None) -> None:
        self.dataset = dataset
        self.period = period
        self.horizon_seconds = horizon_seconds
        self.rng = np.random.default_rng(0)
        self._target_events = TargetEvents(
            dataset, get_event_times(dataset.events) < period.label_end
        )

    def find_ranges(self, requests: Samples) -> np.ndarray:
        """Returns the range `[n, 2]` of each request's targets, among all target events."""
        assert requests.request_time is not None
        if self.horizon_seconds:
            end_times = requests.request_time + self.horizon_seconds
        else:
            end_times = np.nextafter(requests.request_time, np.inf)
        return self._target_events.find_ranges(requests, end_times)

    def label_requests(self, requests: Samples) -> RankingRequests:
        """Returns `requests` with their targets. A weight counts the targets it represents."""
        ranges = self.find_ranges(requests)
        counts = np.diff(ranges)[:, 0]
        quantile_count = np.quantile(np.append(counts[counts > 0], 1), LABEL_COUNT_QUANTILE)
        width = int(np.clip(quantile_count, MIN_LABEL_COUNT, MAX_LABEL_COUNT))
        uniform = self.rng.random(len(requests))
        positions, weights = self._target_events.sample_positions(ranges, uniform, width)
        events = self.dataset.events
        values = np.full(weights.shape, np.nan, "float32")
        if events.values is not None:
            values = events.values[positions]
        if events.weights is not None:
            weights /= events.weights.mean() or 1
        exposures = np.zeros(len(requests), "float32")
        return RankingRequests(requests, events.items[positions], weights, values, exposures)


def concatenate_requests(parts: Sequence[RankingRequests]) -> RankingRequests:
    """Concatenates the requests of all `parts`, and pads their targets to one width."""
    width = max(part.items.shape[1] for part in parts)

    def concatenate_targets(name: str) -> np.ndarray:
        """Concatenates the field `name` of all parts, padded with zeros to `[n, width]`."""
        arrays = [getattr(part, name) for part in parts]
        return np.concatenate([np.pad(x, [(0, 0), (0, width - x.shape[1])]) for x in arrays])

    return RankingRequests(
        samples=concatenate_samples(*(part.samples for part in parts)),
        items=concatenate_targets("items"),
        weights=concatenate_targets("weights"),
        values=concatenate_targets("values"),
        exposures=np.concatenate([part.exposures for part in parts]),
    )
