"""Ranking features from the user's history: of each user-item pair, and of the user."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfreq.features.aggregates import EVENT, Aggregate, DecayWindow
from tfreq.features.ranking_feature import HISTORY_GENERATOR, Candidates, RankingFeature
from tfreq.features.request import AGE_UNITS, HistoryTimeline, RankingRequest
from tfreq.tensors.named_columns import ColumnBlocks, NamedColumns

DECAY_WINDOWS = (
    DecayWindow(3, "events"),
    DecayWindow(30, "events"),
    DecayWindow(300, "events"),
    DecayWindow(1, "baskets"),
    DecayWindow(10, "baskets"),
    DecayWindow(30 * 60, "seconds"),
    DecayWindow(86_400, "seconds"),
    DecayWindow(14 * 86_400, "seconds"),
)
# A count enters as `log(1 + COUNT_SCALE * count)`, which separates small decayed counts from 0.
COUNT_SCALE = 20
MIN_LOG_WEIGHT = -30.0
MAX_LOG_DWELL_TIME = 6.0

DECAYED_COUNTS = tuple(
    Aggregate("user_item", EVENT, "count", window).name for window in DECAY_WINDOWS
)
TOTAL_COUNT = Aggregate("user_item", EVENT, "count").name
COUNTS = (*DECAYED_COUNTS, TOTAL_COUNT)
LAST_AGES = ("last_log_age_events", "last_log_age_baskets", "last_log_age_seconds")
MEAN_AGES = ("mean_log_age_baskets", "mean_log_age_seconds")
CONTEXT_TOTALS = ("total_dwell_time", "log_count_after_newest_item", "log_count_before_newest_item")
LAST_CONTEXT = ("last_dwell_time", "last_is_after_newest_item", "last_is_before_newest_item")
HISTORY_LENGTH = Aggregate("user", EVENT, "count").name

# Values of single events, which the features above aggregate.
_EVENT_CONTEXT = ("dwell_time", "is_after_newest_item", "is_before_newest_item")
_EVENT_LOG_AGES = ("log_age_events", "log_age_baskets", "log_age_seconds")


class UserItemFeatures(RankingFeature):
    """How often and how recently the user had the candidate, and what surrounded those events."""

    names = (*COUNTS, "is_repeat", *LAST_AGES, *MEAN_AGES, *CONTEXT_TOTALS, *LAST_CONTEXT)

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Computes how often and how recently each candidate occurs in the user's history.

        Returns tensors by feature name: log-scaled decayed and total counts, a repeat flag, log
        ages, log dwell times (seconds until the next event), and adjacency to the user's newest
        item. All are 0 for a candidate that is not in the history.
        """
        timeline = request.timeline
        sums, newest = candidates.sources.aggregate(
            HISTORY_GENERATOR, _compute_event_columns(timeline)
        )
        # A count that decays by the second is 0 for a history without timestamps.
        is_timed = [window.unit == "seconds" for window in DECAY_WINDOWS]
        needs_times = np.array([*is_timed, False], "float32")
        is_defined = 1 - needs_times * (1 - timeline.has_timestamps[..., None])
        event_counts = tf.maximum(sums.select(TOTAL_COUNT), 1.0)
        return {
            COUNTS: tf.math.log(1 + COUNT_SCALE * sums.select(*COUNTS)) * is_defined,
            "is_repeat": candidates.sources.is_proposed_by(HISTORY_GENERATOR),
            LAST_AGES: newest.select(*_EVENT_LOG_AGES),
            MEAN_AGES: sums.select("log_age_baskets", "log_age_seconds") / event_counts,
            CONTEXT_TOTALS: tf.math.log(1 + sums.select(*_EVENT_CONTEXT)),
            LAST_CONTEXT: newest.select(*_EVENT_CONTEXT),
        }


class UserFeatures(RankingFeature):
    """The length, variety and timing of the user's history, which all candidates share."""

    names = (
        HISTORY_LENGTH,
        "distinct_item_fraction",
        "log_basket_count",
        "log_seconds_since_last_event",
        "has_timestamps",
        "log_last_time_delta",
        "log_newest_item_count",
        "has_request_time",
    )

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Computes the length, item variety and timing of each user's history, `[B, 1, features]`.

        Counts and durations are `log(1 + x)`, the fraction of distinct items is smoothed, and two
        flags say whether the timestamps and the request time are known. The tensor is keyed by the
        tuple of its feature names, and all candidates share it.
        """
        timeline = request.timeline
        lengths = tf.reduce_sum(timeline.mask, axis=1, keepdims=True)
        is_repeat = tf.cast(candidates.sources.is_proposed_by(HISTORY_GENERATOR), tf.float32)
        distinct_counts = tf.reduce_sum(is_repeat, axis=1, keepdims=True)
        max_basket_ages = tf.reduce_max(timeline.basket_ages, axis=1, keepdims=True)
        newest_item_counts = tf.reduce_sum(timeline.has_newest_item, axis=1, keepdims=True)
        features = {
            HISTORY_LENGTH: tf.math.log(1 + lengths),
            "distinct_item_fraction": (distinct_counts + 2) / (lengths + 2),
            "log_basket_count": tf.math.log(1 + max_basket_ages),
            "log_seconds_since_last_event": tf.math.log(1 + timeline.idle_seconds),
            "has_timestamps": timeline.has_timestamps,
            "log_last_time_delta": tf.pad(timeline.log_dwell_times, [[0, 0], [0, 1]])[:, 1:2],
            "log_newest_item_count": tf.math.log(1 + newest_item_counts),
            "has_request_time": timeline.has_request_time,
        }
        # One block is cheaper to broadcast over the candidates than each column by itself.
        return {tuple(features): tf.concat(list(features.values()), axis=1)[:, None]}


def compute_decay_weights(timeline: HistoryTimeline, windows: Sequence[DecayWindow]) -> tf.Tensor:
    """Computes the weight `[B, events, windows]` of each history event in each of `windows`."""
    decay_rates = np.zeros((len(AGE_UNITS), len(windows)), "float32")
    for column, window in enumerate(windows):
        decay_rates[AGE_UNITS.index(window.unit), column] = window.log_decay_rate
    return tf.exp(tf.maximum(tf.matmul(timeline.ages, decay_rates), MIN_LOG_WEIGHT))


def _compute_event_columns(timeline: HistoryTimeline) -> NamedColumns:
    """Computes the per-event values `[B, events, columns]` that user-item features aggregate.

    They are each history event's weight in every decayed count and in the total count, its log age
    in events, baskets and seconds, its log dwell time (seconds until the next event) capped at
    `MAX_LOG_DWELL_TIME`, and whether it directly follows or precedes an event with the user's
    newest item.
    """
    has_newest_item = tf.pad(timeline.has_newest_item, [[0, 0], [1, 1]])
    dwell_times = tf.minimum(timeline.log_dwell_times, MAX_LOG_DWELL_TIME)
    is_after_newest_item = has_newest_item[:, 2:]
    is_before_newest_item = has_newest_item[:, :-2]
    context = tf.stack([dwell_times, is_after_newest_item, is_before_newest_item], axis=-1)
    return NamedColumns(
        {
            _EVENT_CONTEXT: context,
            DECAYED_COUNTS: compute_decay_weights(timeline, DECAY_WINDOWS),
            TOTAL_COUNT: timeline.mask,
            _EVENT_LOG_AGES: tf.math.log(1 + tf.maximum(timeline.ages, 0.0)),
        }
    )
