"""Chooses the requests that the ranker trains on, by the task's horizon and values."""

import numpy as np

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.log import Split
from tfreq.tasks.next_item.calibration_requests import build_calibration_requests, find_usable_end
from tfreq.tasks.next_item.horizon import (
    get_event_times,
    get_target_times,
    has_consecutive_splits,
    move_requests,
    replace_request_times,
)
from tfreq.tasks.next_item.labeled_requests import (
    Period,
    RankingRequests,
    RequestLabeler,
    build_basket_requests,
    concatenate_requests,
)

# Under a horizon, each basket draws up to this many leads, until a target is on average a label of
# `LABELS_PER_TARGET` requests.
MAX_LEAD_DRAW_COUNT = 8
LABELS_PER_TARGET = 6
# The weight of those labels against the ranker's penalties. They overlap, and so say less than as
# many independent ones.
HORIZON_LABEL_WEIGHT = 0.3
# The shortest lead, as a fraction of the horizon: 5 minutes of a week.
MIN_LEAD_FRACTION = 1 / 2000
# The fraction of the requests without a history that are kept.
EMPTY_HISTORY_RATE = 0.03


def find_split_period(dataset: Dataset, split: Split) -> Period | None:
    """Returns the period of the held-out `split`, or None unless the splits are consecutive."""
    if dataset.test_start_time is None or not has_consecutive_splits(dataset):
        return None
    event_times = get_event_times(dataset.events)
    if split == Split.TEST:
        end_time = np.nextafter(event_times.max(), np.inf)
        return Period(dataset.test_start_time, end_time, end_time)
    first_target_time = get_target_times(dataset.events, dataset.splits[split]).min()
    is_unseen = event_times > (dataset.trained_rows.end_time or np.inf)
    start_time = event_times.min(where=is_unseen, initial=first_target_time)
    return Period(start_time, dataset.test_start_time, dataset.test_start_time)


def can_fit_ranker(dataset: Dataset, period: Period | None, horizon_seconds: float | None) -> bool:
    """Returns False if the ranker predicts counts in a horizon that is too long for `period`."""
    if dataset.events.values is None or not horizon_seconds or period is None:
        return True
    return find_usable_end(dataset, period, horizon_seconds) is not None


def build_ranking_requests(
    dataset: Dataset, samples: Samples, period: Period | None, horizon_seconds: float | None
) -> RankingRequests:
    """Builds the ranker's requests for the target `samples` of `period`.

    Without a horizon they are its baskets. With one, they precede their targets by a random time.
    If the log has values, requests are drawn without regard to their targets instead, so that the
    ranker also learns how many targets to expect.

    Args:
        samples: Targets of `dataset`, whose requests have not been moved.
        period: None if the splits are not consecutive. `can_fit_ranker` must accept it.
    """
    baskets = build_basket_requests(samples)
    if samples.weight is not None and baskets.weights.any():
        baskets.weights[:] /= baskets.weights[baskets.weights > 0].mean()
    has_values = dataset.events.values is not None
    if not horizon_seconds and not has_values:
        return baskets
    if period is None or not (horizon_seconds or _can_draw_non_targets(dataset)):
        # Each basket also stands for its fraction of the requests that no target follows.
        is_target = dataset.splits[Split.TRAIN].is_target
        target_rate = 1 if is_target is None else (is_target.sum() + 1) / (len(is_target) + 1)
        exposures = baskets.weights.max(axis=1) / target_rate
        return baskets._replace(exposures=exposures.astype("float32"))
    labeler = RequestLabeler(dataset, period, horizon_seconds)
    if has_values:
        parts = build_calibration_requests(labeler, label_weight=float(baskets.weights.sum()))
    else:
        parts = _build_horizon_requests(labeler, baskets)
    return concatenate_requests(parts)


def _can_draw_non_targets(dataset: Dataset) -> bool:
    """Returns whether some events are no targets, and their timestamps determine their requests.

    They do not if requests have features, or if another column orders the events of one time.
    """
    if dataset.events.is_target is None or dataset.schema.get_encoders("request"):
        return False
    samples = dataset.splits[Split.TRAIN]
    event_times = get_event_times(dataset.events)
    ends = samples.end[samples.lengths > 0]
    return not np.any(event_times[ends - 1] == event_times[ends])


def _build_horizon_requests(
    labeler: RequestLabeler, baskets: RankingRequests
) -> list[RankingRequests]:
    """Returns requests that precede the `baskets` by random times within the horizon.

    Each basket gets one request as in evaluation. Most of those are minutes before their target and
    easy, so further ones precede it by a lead that is uniform on a logarithmic scale. A basket's
    requests share its weight. A user's requests have much the same labels, so their total weight
    grows only with the root of the user's baskets.
    """
    assert labeler.horizon_seconds
    samples = baskets.samples
    random = StatelessRandom(seed=0, epoch=0)
    moved = move_requests(labeler.dataset, samples, labeler.horizon_seconds, random)
    parts = [labeler.label_requests(moved)]
    basket_indices = [np.arange(len(samples))]
    max_label_count = LABELS_PER_TARGET * np.count_nonzero(baskets.weights)
    for _ in range(MAX_LEAD_DRAW_COUNT):
        if sum(np.count_nonzero(part.weights) for part in parts) >= max_label_count:
            break
        moved, indices = _draw_lead_requests(labeler, samples)
        parts.append(labeler.label_requests(moved))
        basket_indices.append(indices)
    basket_weights = baskets.weights.sum(axis=1) / np.sqrt(np.bincount(samples.user)[samples.user])
    basket_weights *= HORIZON_LABEL_WEIGHT / len(parts)
    for part, indices in zip(parts, basket_indices, strict=True):
        label_sums = np.maximum(part.weights.sum(axis=1, keepdims=True), 1e-9)
        part.weights[:] *= basket_weights[indices, None] / label_sums
    return parts


def _draw_lead_requests(labeler: RequestLabeler, baskets: Samples) -> tuple[Samples, np.ndarray]:
    """Moves each basket's request back by a random lead, and returns those that are kept.

    A request before the period is dropped, and so are most that have no history. The second result
    has the indices of the kept ones among `baskets`.
    """
    assert labeler.horizon_seconds
    leads = labeler.horizon_seconds * MIN_LEAD_FRACTION ** (1 - labeler.rng.random(len(baskets)))
    times = get_target_times(labeler.dataset.events, baskets) - leads
    requests = replace_request_times(labeler.dataset, baskets, times)
    is_kept = (requests.lengths > 0) | (labeler.rng.random(len(baskets)) < EMPTY_HISTORY_RATE)
    indices = np.flatnonzero(is_kept & (times >= labeler.period.start))
    return requests[indices], indices
