"""Selects the test requests of a next-item model whose whole lists are scored, with their labels.

Under a horizon, each user makes one request at the start of the test period. Otherwise a request is
the rows of one user and time.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.log import Split
from tfreq.evaluation.list_evaluation import LabelWindow, RequestLabels
from tfreq.tasks.next_item.horizon import (
    get_event_times,
    get_target_times,
    mask_request_features,
    search_events,
)

# The calibration of the expected value predicts at most this many requests without a target.
MAX_UNLABELED_REQUESTS = 5000


class CalibrationSample(NamedTuple):
    """A stratified sample of all requests, with or without a target.

    Attributes:
        unlabeled: A subset of the requests without a target.
        weights: How many requests each labeled request, and then each `unlabeled` one, represents.
    """

    unlabeled: Samples
    weights: np.ndarray


class ListRequests(NamedTuple):
    """The requests that have a target.

    Attributes:
        samples: One for each request. Their field `target` has no meaning.
        labels: Their targets.
        test_indices: The index of each request among the test samples. None under a horizon.
        calibration: None without values, or if the requests without a target are not known.
        window: Under a horizon, the period of the labels.
    """

    samples: Samples
    labels: RequestLabels
    test_indices: np.ndarray | None
    calibration: CalibrationSample | None
    window: LabelWindow | None


def build_cutoff_requests(dataset: Dataset, horizon_seconds: float) -> ListRequests:
    """Builds one request at the start of the test period for each user with an earlier event.

    A request has the history before that cutoff, and the user features of its newest event. Its
    labels are the user's test targets in `[cutoff, cutoff + horizon_seconds)`.
    """
    recent = dataset.recent_samples
    cutoff = dataset.test_start_time
    assert recent is not None
    assert cutoff is not None
    events = dataset.events
    recent_times = get_target_times(events, recent)
    requests = recent[recent_times < cutoff]
    cutoffs = np.full(len(requests), cutoff)
    ends = search_events(events, requests.end, dataset.events_end[requests.user], cutoffs)
    requests = dataclasses.replace(
        requests, end=ends.astype(requests.end.dtype), request_time=cutoffs
    )
    requests = mask_request_features(dataset.schema, requests)

    end_time = cutoff + horizon_seconds
    targets = dataset.splits[Split.TEST]
    targets = targets[get_target_times(events, targets) < end_time]
    has_request = np.isin(targets.user, requests.user)
    new_user_count = len(np.unique(targets.user[~has_request]))
    targets = targets[has_request]
    labels = _group_labels(targets.user, targets)
    labeled = requests[np.searchsorted(requests.user, labels.users)]
    calibration = None
    if events.values is not None:
        in_window = (recent_times >= cutoff) & (recent_times < end_time)
        has_target = np.isin(requests.user, recent.user[in_window & _get_target_mask(recent)])
        calibration = _sample_for_calibration(dataset, requests, has_target, labeled)
    covered_seconds = min(
        _measure_period(recent_times[recent_times >= cutoff], cutoff), horizon_seconds
    )
    window = LabelWindow(
        cutoff=cutoff,
        horizon_seconds=horizon_seconds,
        covered_seconds=covered_seconds,
        is_truncated=covered_seconds < horizon_seconds,
        new_users=new_user_count,
    )
    return ListRequests(labeled, labels, None, calibration, window)


def build_basket_requests(dataset: Dataset) -> ListRequests:
    """Builds one request for the test samples that share a user and a history."""
    targets = dataset.splits[Split.TEST]
    keys = _build_history_keys(targets)
    labels = _group_labels(keys, targets)
    _, test_indices = np.unique(keys, return_index=True)
    labeled = targets[test_indices]
    recent = dataset.recent_samples
    calibration = None
    if dataset.events.is_target is None:
        calibration = CalibrationSample(labeled[test_indices[:0]], np.ones(len(labeled)))
    elif recent is not None:
        rows = recent[get_target_times(dataset.events, recent) >= dataset.test_start_time]
        _, first_rows, row_requests = np.unique(
            _build_history_keys(rows), return_index=True, return_inverse=True
        )
        has_target = np.bincount(row_requests, _get_target_mask(rows)) > 0
        calibration = _sample_for_calibration(dataset, rows[first_rows], has_target, labeled)
    return ListRequests(labeled, labels, test_indices, calibration, None)


def _build_history_keys(samples: Samples) -> np.ndarray:
    """Returns an integer for each sample, which is equal for the same user and history."""
    return samples.user.astype("int64") << 32 | samples.end


def _get_target_mask(samples: Samples) -> np.ndarray:
    """Returns whether each sample's row is a target."""
    return np.ones(len(samples), bool) if samples.is_target is None else samples.is_target


def _group_labels(request_keys: np.ndarray, targets: Samples) -> RequestLabels:
    """Groups the samples `targets` into requests. Without values, each target is worth 0."""
    values = np.zeros(len(targets)) if targets.value is None else targets.value
    return RequestLabels.from_rows(request_keys, targets.user, targets.target, values)


def _measure_period(times: np.ndarray, start_time: float) -> float:
    """Returns the seconds from `start_time` to the end of the last tick of the clock of `times`.

    A tick is the smallest difference between two of the `times`, such as a day in a log of dates.
    """
    distinct_times = np.unique(times)
    ticks = np.diff(distinct_times)
    return float(distinct_times[-1] - start_time + (ticks.min() if len(ticks) else 0))


def _sample_for_calibration(
    dataset: Dataset, requests: Samples, has_target: np.ndarray, labeled: Samples
) -> CalibrationSample:
    """Samples the `requests` without a target, and weights them and the scored `labeled` ones.

    Most of the expected value is in a few requests that follow an event closely. Half of the sample
    is therefore the requests with the newest events, and the other half is random.

    Only the users of `Dataset.complete_user_count` count.
    """
    user_limit = dataset.complete_user_count
    is_included = requests.user < user_limit
    unlabeled_indices = np.flatnonzero(is_included & ~has_target)
    newest_times = get_event_times(dataset.events)[requests.end[unlabeled_indices] - 1]
    by_recency = unlabeled_indices[np.argsort(-newest_times, kind="stable")]
    newest, others = np.split(by_recency, [MAX_UNLABELED_REQUESTS // 2])
    drawn = np.random.default_rng(0).permutation(others)[: MAX_UNLABELED_REQUESTS // 2]
    weights = np.zeros(len(requests))
    weights[newest] = 1
    weights[drawn] = len(others) / max(len(drawn), 1)
    is_scored = labeled.user < user_limit
    labeled_weights = is_scored * np.sum(is_included & has_target) / max(is_scored.sum(), 1)
    is_selected = weights > 0
    return CalibrationSample(
        requests[is_selected], np.concatenate([labeled_weights, weights[is_selected]])
    )
