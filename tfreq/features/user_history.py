"""Users' whole histories with their timestamps, and the time deltas between their events.

Times are whole seconds, because a `tf.Example` can hold no finer ones. NaN is an unknown time.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import Events, Samples, compute_newest_positions, gather_padded
from tfreq.tensors.rowwise import find_indices_newest_first, gather_in_rows, gather_with_padding
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING, UNKNOWN
from tfreq.utils.time_delta_buckets import TIME_DELTA_BOUNDARIES, bucketize_time_deltas

# Training masks only the request time in the first fraction of the histories, and all times in the
# second, so that the model also learns to score requests without them.
REQUEST_TIME_DROPOUT_RATE = 0.1
TIMESTAMP_DROPOUT_RATE = 0.15
# The fraction of the histories that lose their request time in either way.
TIME_DROPOUT_RATE = TIMESTAMP_DROPOUT_RATE + REQUEST_TIME_DROPOUT_RATE


class UserHistory(NamedTuple):
    """A batch of user histories, newest event first.

    Attributes:
        items: Item indices `[B, W]`, with padding at the end. W is at least 1.
        times: The times of these events, float64 `[B, W]`.
        now: The time of each request, float64 `[B]`.
        attribute_time: The time `[B]` as of which item attributes are read. It is `now`, but time
            dropout keeps it, because a request without a time reads the versions of its own day.
        feature_ids: The ids `[B, W]` of each single-valued event feature, such as the event type.
    """

    items: tf.Tensor
    times: tf.Tensor
    now: tf.Tensor
    attribute_time: tf.Tensor
    feature_ids: tuple[tf.Tensor, ...] = ()

    @classmethod
    def from_samples(
        cls,
        events: Events,
        samples: Samples,
        length: int,
        now: float | None = None,
        feature_slots: Iterable[int] = (),
    ) -> "UserHistory":
        """Returns the items and timestamps of each sample's last `length` events, in NumPy.

        The newest event is first. `now` is the request time of all samples. By default, it is each
        sample's own time. Timestamps are whole seconds, or NaN if they are not available.
        `feature_slots` are the columns of the event features to include.
        """
        positions = samples.end[:, None] - 1 - np.arange(length)
        mask = positions >= samples.start[:, None]
        items = np.full(positions.shape, PADDING, dtype="int32")
        items[mask] = events.items[positions[mask]]
        times = np.full(positions.shape, np.nan)
        request_times = np.full(len(samples), np.nan)
        if events.times is not None and events.has_request_time and len(events.times):
            times[mask] = np.floor(events.times[positions[mask]])
            request_times[:] = np.floor(get_request_times(events, samples) if now is None else now)
        feature_ids = tuple(
            gather_padded(events.features["events"], positions, mask)[..., slot]
            for slot in feature_slots
        )
        return cls(items, times, request_times, request_times, feature_ids)

    @classmethod
    def from_request(
        cls,
        history: tf.Tensor,
        times: tf.Tensor | None,
        now: tf.Tensor | None,
        feature_ids: Iterable[tf.Tensor] = (),
    ) -> "UserHistory":
        """Returns a serving request's histories as tensors, newest first and then padding.

        Timestamps are floored to seconds. All are NaN if either `times` or `now` is None.

        Args:
            history: Item indices `[B, L]`, oldest first, with padding anywhere.
            times: The times of these events `[B, L]`, or None.
            now: The request times `[B]`, or None.
            feature_ids: The ids `[B, L]` of each single-valued event feature.
        """
        indices = find_indices_newest_first(history > PADDING)
        items = gather_with_padding(history, indices)
        sorted_ids = tuple(gather_with_padding(ids, indices) for ids in feature_ids)
        if times is None or now is None:
            unknown_times = tf.fill(tf.shape(items), tf.constant(np.nan, tf.float64))
            return cls(items, unknown_times, unknown_times[:, 0], unknown_times[:, 0], sorted_ids)
        sorted_times = tf.floor(gather_with_padding(times, indices))
        return cls(items, sorted_times, tf.floor(now), tf.floor(now), sorted_ids)

    def truncate(self, length: int) -> "UserHistory":
        """Returns the newest `length` events of each history."""
        feature_ids = tuple(ids[:, :length] for ids in self.feature_ids)
        return self._replace(
            items=self.items[:, :length], times=self.times[:, :length], feature_ids=feature_ids
        )

    def mask_times(self, uniform_samples: np.ndarray) -> "UserHistory":
        """Returns these NumPy histories with some timestamps replaced by NaN, as dropout.

        `uniform_samples` has a number in [0, 1) for each history. Below `TIME_DROPOUT_RATE` it
        masks the request time, and below `TIMESTAMP_DROPOUT_RATE` the event timestamps too.
        """
        times = np.where(uniform_samples[:, None] < TIMESTAMP_DROPOUT_RATE, np.nan, self.times)
        now = np.where(uniform_samples < TIME_DROPOUT_RATE, np.nan, self.now)
        return self._replace(times=times, now=now)

    def compute_time_delta_buckets(self, history: tf.Tensor, length: int) -> tf.Tensor:
        """Computes the bucketed time after each event, `[B, L]`, with TensorFlow operations.

        It is the network's input `gaps`: the time until the next event, or until the request for
        the newest one. The result is aligned with `history`, and is `UNKNOWN` where a time is
        missing.

        Args:
            history: The item indices `[B, L]` that these histories were built from.
            length: How many of the newest events the network reads. Only theirs are exact.
        """
        times = self.times[:, :length]
        next_times = tf.concat([self.now[:, None], times], axis=1)[:, :-1]
        seconds = tf.cast(next_times - times, tf.float32)
        exceeds_bound = tf.cast(
            seconds[..., None] >= TIME_DELTA_BOUNDARIES.astype("float32"), tf.int32
        )
        buckets = NUM_RESERVED_IDS + tf.reduce_sum(exceeds_bound, -1)
        buckets = tf.where(tf.math.is_nan(seconds), UNKNOWN, buckets)
        mask = tf.cast(history > PADDING, tf.int32)
        event_ages = tf.reduce_sum(mask, 1, keepdims=True) - tf.cumsum(mask, 1)
        return gather_in_rows(buckets, tf.minimum(event_ages, length - 1)) * mask


def get_request_times(events: Events, samples: Samples) -> np.ndarray:
    """Returns each sample's `request_time`, or else the timestamp of its own row."""
    assert events.times is not None
    if samples.request_time is not None:
        return samples.request_time
    return events.times.take(samples.end, mode="clip")


def compute_time_delta_buckets(
    events: Events,
    samples: Samples,
    length: int,
    now: float | None,
    uniform_samples: np.ndarray | None,
) -> np.ndarray:
    """Computes the bucketed time `[B, length]` from each history event to the next one.

    For the newest event, it is the time until the request. This is the network's input `gaps`.

    Args:
        length: How many of each sample's newest events are read. They come oldest first.
        now: The request time of all samples. By default, it is each sample's own time.
        uniform_samples: A number in [0, 1) for each sample, for time dropout. None disables it.
    """
    positions, mask = compute_newest_positions(samples.start, samples.end, length)
    if events.times is None or not events.has_request_time or not len(events.times):
        return mask * np.int32(UNKNOWN)
    buckets = gather_padded(events.time_delta_buckets, positions, mask).astype("int32")
    if now is not None or samples.request_time is not None:
        request_times = get_request_times(events, samples)[:, None] if now is None else now
        newest_times = events.times.take(positions[:, -1:], mode="clip")
        idle_seconds = np.floor(request_times) - np.floor(newest_times)
        buckets[:, -1:] = bucketize_time_deltas(idle_seconds) * mask[:, -1:]
    if uniform_samples is not None:
        lacks_times = uniform_samples < TIMESTAMP_DROPOUT_RATE
        buckets[lacks_times] = UNKNOWN * mask[lacks_times]
        lacks_request_time = uniform_samples < TIME_DROPOUT_RATE
        buckets[lacks_request_time, -1:] = UNKNOWN * mask[lacks_request_time, -1:]
    return buckets
