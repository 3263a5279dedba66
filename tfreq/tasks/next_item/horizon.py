"""A horizon: requests that precede their targets, and the targets that follow a request."""

import dataclasses
import itertools

import numpy as np

from tfreq.data.examples.samples import Dataset, Events, Samples, UserEvents
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.examples.schema import Schema
from tfreq.data.inputs import CONTEXT
from tfreq.data.log import compute_prefix_counts
from tfreq.errors import TfreqError
from tfreq.tasks.next_item.baskets import Targets

# This fraction of the requests directly follows an event, as on a page view. The others are at a
# uniformly random time, as an email is.
EVENT_REQUEST_FRACTION = 0.5


def get_event_times(events: Events) -> np.ndarray:
    """Returns the timestamps of `events`, which must have some."""
    assert events.times is not None
    return events.times


def get_target_times(events: Events, samples: Samples) -> np.ndarray:
    """Returns the timestamp of each sample's own row. Its request must not have been moved."""
    return get_event_times(events)[samples.end]


def search_events(
    events: Events, starts: np.ndarray, ends: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Returns the first position in each range `[start, end)` whose event is not before `times`.

    It is `end` if there is none. Each range must be within one user's events.
    """
    event_times = get_event_times(events)
    lows = starts.astype("int64")
    highs = ends.astype("int64")
    while (is_open := lows < highs).any():
        middles = (lows + highs) // 2
        is_before = is_open & (event_times.take(middles, mode="clip") < times)
        lows = np.where(is_before, middles + 1, lows)
        highs = np.where(is_before, highs, middles)
    return lows


def has_consecutive_splits(dataset: Dataset) -> bool:
    """Returns whether the samples have timestamps, and each split ends before the next begins."""
    if not dataset.events.has_request_time:
        return False
    split_times = [
        get_target_times(dataset.events, samples)
        for samples in dataset.splits.values()
        if len(samples)
    ]
    return all(earlier.max() < later.min() for earlier, later in itertools.pairwise(split_times))


def check_horizon_supported(dataset: Dataset) -> None:
    """Raises `TfreqError` unless `dataset` has timestamps, and splits that follow one another."""
    if not dataset.events.has_request_time:
        raise TfreqError(
            "--horizon needs a log of single events with timestamps. Name their column with "
            "--column time=NAME."
        )
    if not has_consecutive_splits(dataset):
        raise TfreqError(
            "--horizon needs a split by time, but the periods of these splits overlap, so labels "
            "would reach across them. Set Data.split = @TimeSplit()."
        )


def mask_request_features(schema: Schema, samples: Samples) -> Samples:
    """Returns `samples` with the features of the scope `request` set to missing."""
    context = samples.features[CONTEXT.name].copy()
    for encoder, slots in schema.iterate_slots(*CONTEXT.scopes):
        if encoder.feature.scope == "request":
            context[:, slots] = encoder.missing_id
    return dataclasses.replace(samples, features=samples.features | {CONTEXT.name: context})


def replace_request_times(histories: UserEvents, samples: Samples, times: np.ndarray) -> Samples:
    """Returns `samples` as requests at the earlier `times`, with only the events before those.

    The features of a sample's own request are masked, because they are not known yet.
    """
    ends = search_events(histories.events, samples.start, samples.end, times)
    moved = dataclasses.replace(samples, end=ends.astype(samples.end.dtype), request_time=times)
    return mask_request_features(histories.schema, moved)


def move_requests(
    histories: UserEvents, samples: Samples, horizon_seconds: float, random: StatelessRandom
) -> Samples:
    """Returns `samples` with each request at a random time within the horizon before its target.

    A request precedes neither the oldest of `samples`, which keeps it in its split, nor the user's
    first event. The history ends before the request. Features of the target's own request are
    masked. The samples of a basket get the same request.
    """
    if not len(samples):
        return samples
    events = histories.events
    event_times = get_event_times(events)
    target_times = get_target_times(events, samples)
    earliest_times = np.maximum(
        np.nextafter(target_times - horizon_seconds, np.inf), target_times.min()
    )
    earliest_times = np.maximum(earliest_times, event_times[samples.start])
    # The keys do not depend on which other users are in memory.
    keys = (target_times * 1000).astype("int64") + 1_000_003 * samples.lengths.astype("int64")
    kind_uniform, time_uniform = random.draw_uniform("request time", keys, 2).T
    request_times = earliest_times + time_uniform * (target_times - earliest_times)

    first_positions = search_events(events, samples.start, samples.end, earliest_times)
    event_counts = samples.end - first_positions
    follows_event = (kind_uniform < EVENT_REQUEST_FRACTION) & (event_counts > 0)
    positions = first_positions + (time_uniform * event_counts).astype("int64")
    request_times = np.where(follows_event, event_times[positions], request_times)
    request_times = np.minimum(np.nextafter(request_times, np.inf), target_times)
    return replace_request_times(histories, samples, request_times)


class TargetEvents:
    """The target events that may be labels, for looking up those that follow a request.

    Args:
        event_mask: `[events]`, which events may be labels, such as those of one split.

    Attributes:
        positions: The position of each of them in the events, in ascending order.
    """

    def __init__(self, histories: UserEvents, event_mask: np.ndarray) -> None:
        self._histories = histories
        is_target = histories.events.is_target
        label_mask = event_mask if is_target is None else event_mask & is_target
        self._prefix_counts = compute_prefix_counts(label_mask)
        self.positions = np.flatnonzero(label_mask)

    def find_ranges(self, requests: Samples, end_times: np.ndarray) -> np.ndarray:
        """Returns the range `[n, 2]` in `positions` of the targets that follow each request.

        They are the user's targets after the request's history, and before its `end_times`.
        """
        user_ends = self._histories.events_end[requests.user]
        ends = search_events(self._histories.events, requests.end, user_ends, end_times)
        return self._prefix_counts[np.stack([requests.end, ends], axis=1)]

    def sample_positions(
        self, ranges: np.ndarray, uniform: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to `width` evenly spaced event positions of each range, and their weights.

        Both are `[n, width]`. A weight is the number of targets that the position represents, times
        the event's own weight, and 0 for padding. `uniform` `[n]` has random numbers in [0, 1).
        """
        counts = np.diff(ranges)
        strides = np.maximum(counts / width, 1)
        offsets = ((np.arange(width) + uniform[:, None].astype("float64")) * strides).astype(int)
        weights = np.where(offsets < counts, strides, 0).astype("float32")
        if not len(self.positions):
            return np.zeros(weights.shape, int), weights
        positions = self.positions.take(ranges[:, :1] + offsets, mode="clip")
        if (event_weights := self._histories.events.weights) is not None:
            weights *= event_weights[positions]
        return positions, weights


class HorizonLabeler:
    """Samples the targets within the horizon of a training sample, as further labels."""

    # The number of targets that each basket gains.
    LABEL_COUNT = 8

    def __init__(self, dataset: Dataset, horizon_seconds: float) -> None:
        self._events = dataset.events
        self._horizon_seconds = horizon_seconds
        has_embedding = dataset.schema.catalog.has_embedding(dataset.events.items)
        self._target_events = TargetEvents(dataset, dataset.train_event_mask & has_embedding)

    def sample_targets(self, targets: Targets, baskets: Samples, uniform: np.ndarray) -> Targets:
        """Returns `[B, LABEL_COUNT]` targets from the training events in the horizon of `baskets`.

        Without a weight column, their weights add up to the number of the basket's own `targets`,
        or to 0 if the horizon has none. `uniform` `[B]` has random numbers in [0, 1).
        """
        end_times = get_target_times(self._events, baskets) + self._horizon_seconds
        ranges = self._target_events.find_ranges(baskets, end_times)
        positions, weights = self._target_events.sample_positions(ranges, uniform, self.LABEL_COUNT)
        items = np.where(weights > 0, self._events.items[positions], targets.items[:, :1])
        basket_sizes = np.count_nonzero(targets.weights, axis=1, keepdims=True)
        weights *= (basket_sizes / np.maximum(np.diff(ranges), 1)).astype("float32")
        return Targets(items, weights)
