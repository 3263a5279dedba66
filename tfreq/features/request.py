"""A batch of requests, as candidate generators and ranking features read it."""

import dataclasses
import functools

import numpy as np
import tensorflow as tf

from tfreq.features.statistics_snapshot import (
    NEIGHBOR_COUNT,
    StatisticsTables,
    replace_oov_indices,
)
from tfreq.features.user_history import UserHistory
from tfreq.tensors.rowwise import replace_nan
from tfreq.utils.ids import PADDING

AGE_UNITS = ("events", "baskets", "seconds")
# The reranker reads this many of a history's newest events.
MAX_HISTORY_LENGTH = 1000
# Co-visitation and the similarities read this many.
RECENT_EVENT_COUNT = 16
# The half-lives, in events, with which the recent events are weighted.
RECENT_HALF_LIVES = {"short": 0.7, "long": 5}
# `[RECENT_EVENT_COUNT, half-lives]`, newest event first.
RECENT_WEIGHTS = (
    0.5 ** (np.arange(RECENT_EVENT_COUNT)[:, None] / list(RECENT_HALF_LIVES.values()))
).astype("float32")


def list_recent_names(prefix: str) -> tuple[str, ...]:
    """Returns `PREFIX_short` and `PREFIX_long`: feature names for two recency half-lives."""
    return tuple(f"{prefix}_{suffix}" for suffix in RECENT_HALF_LIVES)


@dataclasses.dataclass(frozen=True)
class HistoryTimeline:
    """The timing of the events of `W`-long histories. All tensors are float32, and 0 for padding.

    One unknown time discards all times of its history. Each event is then a basket of its own.

    Attributes:
        mask: `[B, W]`, 1 for an event.
        basket_ages: `[B, W]`, how many baskets are newer than the event's.
        seconds_before_newest: `[B, W]`, the time from the event to the newest one.
        log_dwell_times: `[B, W]`, `log(1 + seconds)` until the next event, and 0 for the newest.
        has_newest_item: `[B, W]`, 1 if the event has the same item as the newest event.
        idle_seconds: `[B, 1]`, the time from the newest event to the request.
        has_timestamps: `[B, 1]`, 1 if the history is not empty and all its times are known.
        has_request_time: `[B, 1]`, 1 if the request time is known too.
    """

    mask: tf.Tensor
    basket_ages: tf.Tensor
    seconds_before_newest: tf.Tensor
    log_dwell_times: tf.Tensor
    has_newest_item: tf.Tensor
    idle_seconds: tf.Tensor
    has_timestamps: tf.Tensor
    has_request_time: tf.Tensor

    @functools.cached_property
    def ages(self) -> tf.Tensor:
        """The age of each event at the request, in each of the `AGE_UNITS`, `[B, W, units]`."""
        ages_by_unit = {
            "events": tf.cumsum(self.mask, axis=1) - 1,
            "baskets": self.basket_ages,
            "seconds": self.seconds_before_newest + self.idle_seconds,
        }
        return tf.stack([ages_by_unit[unit] for unit in AGE_UNITS], axis=-1)

    @classmethod
    def from_history(cls, history: UserHistory) -> "HistoryTimeline":
        """Computes the ages and dwell times of the events in `history`.

        A dwell time is `log(1 + seconds)` until the next event. The result also has the time from
        the newest event to the request. An age counts seconds, or baskets (events with one
        timestamp). One unknown timestamp discards all timestamps of its history, and each event
        then counts as a basket.
        """
        mask = tf.cast(history.items > PADDING, tf.float32)
        newest_times = history.times[:, :1]
        seconds, has_time = replace_nan(tf.cast(newest_times - history.times, tf.float32))
        untimed_counts = tf.reduce_sum(mask * tf.cast(~has_time, tf.float32), axis=1, keepdims=True)
        is_timed = (untimed_counts < 1) & (mask[:, :1] > 0)
        has_timestamps = tf.cast(is_timed, tf.float32)
        seconds = tf.maximum(seconds, 0.0) * mask * has_timestamps

        idle_seconds = tf.cast(history.now[:, None] - newest_times, tf.float32)
        idle_seconds, has_now = replace_nan(idle_seconds)
        has_request_time = tf.cast(is_timed & has_now, tf.float32)

        next_event_seconds = tf.pad(seconds, [[0, 0], [1, 0]])[:, :-1]
        ends_basket = tf.cast((seconds > next_event_seconds) | ~is_timed, tf.float32) * mask
        has_newest_item = tf.cast(tf.equal(history.items, history.items[:, :1]), tf.float32)
        return cls(
            mask=mask,
            basket_ages=tf.cumsum(ends_basket, axis=1) - ends_basket[:, :1],
            seconds_before_newest=seconds,
            log_dwell_times=tf.math.log(1 + tf.maximum(seconds - next_event_seconds, 0.0)),
            has_newest_item=mask * has_newest_item,
            idle_seconds=tf.maximum(idle_seconds, 0.0) * has_request_time,
            has_timestamps=has_timestamps,
            has_request_time=has_request_time,
        )


@dataclasses.dataclass(frozen=True)
class RankingRequest:
    """A batch of B requests. Derived tensors are computed once, on first use.

    An item index beyond the catalog stands for an id that only the request has.

    Attributes:
        user_embeddings: `[B, D]`, the network's output.
        history: Each user's newest `MAX_HISTORY_LENGTH` events.
        statistics: The stored item statistics.
    """

    user_embeddings: tf.Tensor
    history: UserHistory
    statistics: StatisticsTables

    @property
    def batch_size(self) -> tf.Tensor:
        """The number of requests in the batch, as a scalar tensor."""
        return tf.shape(self.user_embeddings)[0]

    @functools.cached_property
    def timeline(self) -> HistoryTimeline:
        """The ages and log dwell times of the history's events, and the time since the newest."""
        return HistoryTimeline.from_history(self.history)

    @functools.cached_property
    def time(self) -> tf.Tensor:
        """The request time in seconds, float64 `[B]`. It is 0 where the request has none."""
        return replace_nan(self.history.now[:, None])[0][:, 0]

    @functools.cached_property
    def recent_items(self) -> tf.Tensor:
        """The catalog indices `[B, RECENT_EVENT_COUNT]` of the newest events, newest first."""
        items = replace_oov_indices(self.history.items, self.statistics.item_count)
        return tf.pad(items, [[0, 0], [0, RECENT_EVENT_COUNT]])[:, :RECENT_EVENT_COUNT]

    @functools.cached_property
    def covisitation_neighbors(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The items `[B, n]` co-visited with a user's recent items, and their weights `[B, n, 2]`.

        Each co-visitation weight is decayed by the age of the recent event, with a short and a long
        half-life. An item may occur several times.
        """
        neighbors, weights = self.statistics.look_up_neighbors(self.recent_items)
        decayed_weights = weights[..., None] * RECENT_WEIGHTS[:, None]
        shape = [self.batch_size, RECENT_EVENT_COUNT * NEIGHBOR_COUNT]
        return (
            tf.reshape(neighbors, shape),
            tf.reshape(decayed_weights, [*shape, len(RECENT_HALF_LIVES)]),
        )
