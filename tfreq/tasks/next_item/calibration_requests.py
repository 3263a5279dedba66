"""Requests that are drawn without regard to their targets, so that a ranker can learn counts."""

import numpy as np

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.inputs import CONTEXT
from tfreq.data.log import Split
from tfreq.tasks.next_item.horizon import (
    get_event_times,
    mask_request_features,
    search_events,
)
from tfreq.tasks.next_item.labeled_requests import Period, RankingRequests, RequestLabeler

# Calibration draws up to this many requests of each kind, and at most a few for each user. Of those
# with a target, and of those without one, it keeps up to `MAX_CALIBRATION_REQUESTS` each.
CALIBRATION_POOL_SIZE = 200_000
CALIBRATION_REQUESTS_PER_USER = 4
MAX_CALIBRATION_REQUESTS = 10_000
# This fraction of the calibration requests after an event is delayed by up to a horizon.
DELAYED_FRACTION = 0.5
# The labels of a request must cover this fraction of its horizon. Targets come in bursts, so the
# count in a much shorter time says little about that in the horizon.
MIN_COVERED_FRACTION = 0.8
# A period is used only if requests with such labels can be in this fraction of it.
MIN_USABLE_FRACTION = 0.1


def find_usable_end(dataset: Dataset, period: Period, horizon_seconds: float) -> float | None:
    """Returns the time before which a request in `period` has the labels of most of its horizon.

    It is None if that leaves less than `MIN_USABLE_FRACTION` of the period.
    """
    last_time = _find_last_label_time(dataset, period)
    end_time = min(period.end, last_time - MIN_COVERED_FRACTION * horizon_seconds)
    period_seconds = max(min(period.end, last_time) - period.start, 0)
    return end_time if end_time - period.start > MIN_USABLE_FRACTION * period_seconds else None


def build_calibration_requests(
    labeler: RequestLabeler, label_weight: float
) -> list[RankingRequests]:
    """Returns requests of the labeler's period, with exposures: after events, and at random times.

    With a horizon, `find_usable_end` must find an end. The labels of each kind of request add up to
    at most `label_weight`.
    """
    pools = _draw_calibration_pools(labeler, labeler.dataset.complete_user_count)
    return [_subsample_by_outcome(labeler, pool, label_weight) for pool in pools]


def _find_last_label_time(dataset: Dataset, period: Period) -> float:
    """Returns the time of the newest event before `period.label_end`."""
    event_times = get_event_times(dataset.events)
    return float(event_times.max(where=event_times < period.label_end, initial=-np.inf))


def _draw_calibration_pools(labeler: RequestLabeler, user_count: int) -> list[Samples]:
    """Draws requests without regard to their targets: after events, and at random times.

    Without a horizon, a request is an event's own, and there are none at random times. Only the
    first `user_count` users are drawn.
    """
    dataset = labeler.dataset
    rng = labeler.rng
    start_time = labeler.period.start
    end_time: float | None = labeler.period.end
    if labeler.horizon_seconds:
        end_time = find_usable_end(dataset, labeler.period, labeler.horizon_seconds)
    assert end_time is not None
    event_times = get_event_times(dataset.events)[: dataset.events_end[user_count - 1]]
    positions = np.flatnonzero((event_times >= start_time) & (event_times < end_time))
    users = np.searchsorted(dataset.events_end, positions, "right")
    times = event_times[positions]
    starts_basket = (np.diff(users, prepend=-1) != 0) | (np.diff(times, prepend=np.nan) != 0)
    selected = rng.permutation(np.flatnonzero(starts_basket))[:CALIBRATION_POOL_SIZE]
    if not labeler.horizon_seconds:
        return [_create_requests(dataset, users[selected], times[selected])]
    delays = np.expm1(rng.random(len(selected)) * np.log1p(labeler.horizon_seconds))
    delays *= rng.random(len(selected)) < DELAYED_FRACTION
    request_times = np.nextafter(times[selected] + delays, np.inf)
    is_before_end = request_times < end_time
    post_event_requests = _create_requests(
        dataset, users[selected][is_before_end], request_times[is_before_end]
    )
    all_users = np.repeat(np.arange(user_count), CALIBRATION_REQUESTS_PER_USER)
    random_users = rng.permutation(all_users)[:CALIBRATION_POOL_SIZE]
    random_times = rng.uniform(start_time, end_time, len(random_users))
    random_time_requests = _create_requests(dataset, random_users, random_times)
    # A user without a history is in the log only because of later events.
    return [post_event_requests, random_time_requests[random_time_requests.lengths > 0]]


def _create_requests(dataset: Dataset, users: np.ndarray, times: np.ndarray) -> Samples:
    """Creates a request for each of `users`, with the user's events before its entry of `times`.

    A user's attributes are those of the last training sample, or missing if there is none.
    """
    ends = dataset.events_end[users]
    starts = np.append(0, dataset.events_end)[users]
    missing_ids = [
        encoder.missing_id
        for encoder in dataset.schema.get_encoders(*CONTEXT.scopes)
        for _ in range(encoder.slot_count)
    ]
    user_context = np.tile(np.array(missing_ids, "int32"), (len(dataset.events_end), 1))
    training_samples = dataset.splits[Split.TRAIN]
    user_context[training_samples.user] = training_samples.features[CONTEXT.name]
    requests = Samples(
        user=users,
        start=starts,
        end=search_events(dataset.events, starts, ends, times),
        target=np.zeros(len(users), "int32"),
        features={CONTEXT.name: user_context[users]},
        request_time=times,
    )
    return mask_request_features(dataset.schema, requests)


def _subsample_by_outcome(
    labeler: RequestLabeler, pool: Samples, label_weight: float
) -> RankingRequests:
    """Keeps the requests of the shuffled `pool` that have a target, and about as many others.

    Each kind is limited to `MAX_CALIBRATION_REQUESTS`. Inverse probability weights correct for
    that. They are scaled so that all labels add up to at most `label_weight`.
    """
    has_target = np.diff(labeler.find_ranges(pool))[:, 0] > 0
    request_weights = np.zeros(len(pool), "float32")
    max_count = np.clip(has_target.sum(), MAX_CALIBRATION_REQUESTS // 10, MAX_CALIBRATION_REQUESTS)
    for mask in has_target, ~has_target:
        indices = np.flatnonzero(mask)[:max_count]
        request_weights[indices] = mask.sum() / max(len(indices), 1)
    requests = labeler.label_requests(pool[request_weights > 0])
    request_weights = request_weights[request_weights > 0]
    weight_sum = float(request_weights @ requests.weights.sum(axis=1))
    request_weights *= min(label_weight / max(weight_sum, 1), 1)
    exposures = request_weights
    if labeler.horizon_seconds:
        last_time = _find_last_label_time(labeler.dataset, labeler.period)
        remaining_seconds = last_time - np.asarray(requests.samples.request_time)
        exposures = exposures * np.minimum(remaining_seconds / labeler.horizon_seconds, 1)
    return requests._replace(
        weights=requests.weights * request_weights[:, None], exposures=exposures.astype("float32")
    )
