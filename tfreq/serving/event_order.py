"""Sorts the events of a request by their times, and rejects times that would be misread."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfreq.data.id_normalization import MISSING_VALUE_TOKENS
from tfreq.data.inputs import IMPRESSION_TIMES, NOW, TIMES, Input
from tfreq.data.times import CALENDAR_TIME_RANGE, DAY_NUMBER_RANGE, PACKED_DATE_RANGE
from tfreq.serving.context import Request
from tfreq.serving.limits import MAX_TIME, enforce_rules
from tfreq.tensors.rowwise import gather_in_rows

# The clock of the caller may be this far behind the clock that stamped the events.
MAX_CLOCK_SKEW_SECONDS = 60
# Days, hours and minutes since 1970 are below this. In seconds it is the year 1973.
MAX_COARSE_TIME = 1e8
# Sorts after every valid time. It is finite, because tf2onnx turns `tf.where` into products.
UNTIMED_SORT_KEY = 2 * MAX_TIME


@dataclasses.dataclass(frozen=True)
class _Timeline:
    """The timed events of one list of items, such as `history`.

    Attributes:
        source_indices: `[B, L]`, the index of the event that belongs at each index.
        oldest, newest: `[B]`, the extreme times, or `UNTIMED_SORT_KEY` unless `has_times`.
    """

    source_indices: tf.Tensor
    oldest: tf.Tensor
    newest: tf.Tensor
    has_times: tf.Tensor


def sort_events(
    request: Request, inputs: Sequence[Input], has_unix_times: bool, for_onnx: bool
) -> Request:
    """Returns `request` with each user's history and impressions sorted by time, oldest first.

    A list is sorted only if its timestamps are among `inputs`, and all inputs with one value per
    event are reordered with it. With `has_unix_times`, the graph fails if the timestamps appear to
    be in another unit than seconds. It also fails if `now` is before the newest history event, with
    a tolerance of `MAX_CLOCK_SKEW_SECONDS` for Unix timestamps.

    Args:
        request: Tensors whose shapes have been checked.
        inputs: The specifications of those tensors.
        has_unix_times: False if the model was trained on relative times, which may be any number.
        for_onnx: Whether only ONNX operations may be used.
    """
    sorted_request = dict(request)
    for time_spec in TIMES, IMPRESSION_TIMES:
        if time_spec not in inputs:
            continue
        list_name = str(time_spec.aligned_with)
        item_ids = request[list_name]
        if NOW in inputs:
            now = request[NOW.name]
        else:
            now = tf.fill(tf.shape(item_ids)[:1], tf.constant(NOW.missing_value, NOW.dtype))
        compute_order = _trace_argsort(time_spec, has_unix_times, for_onnx)
        event_indices = compute_order(item_ids, request[time_spec.name], now)
        for spec in inputs:
            if list_name in (spec.name, spec.aligned_with):
                sorted_request[spec.name] = _gather_events(request[spec.name], event_indices)
    return sorted_request


@functools.cache
def _trace_argsort(
    time_spec: Input, has_unix_times: bool, for_onnx: bool
) -> Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]:
    """Returns a cached `tf.function(item_ids, times, now)` that argsorts events by time.

    The function validates the timestamps of the input `time_spec`, and returns indices `[B, L]`
    into the flattened events that order each user's events oldest first. All signatures share it,
    because tracing it for each would prolong every export by seconds.
    """

    def compute_order(item_ids: tf.Tensor, times: tf.Tensor, now: tf.Tensor) -> tf.Tensor:
        """Validates the timestamps `times`, and returns indices that sort each user's events.

        The result is `[B, L]`, and indexes the flattened `B * L` events, oldest first.
        """
        timeline = _build_timeline(item_ids, times)
        row_count, length = tf.unstack(tf.shape(times))
        indices = timeline.source_indices + length * tf.range(row_count)[:, None]
        rules = _build_time_rules(time_spec, timeline, now, has_unix_times)
        return enforce_rules(rules, {"indices": indices}, for_onnx)["indices"]

    input_signature = [
        tf.TensorSpec([None, None], tf.string),
        tf.TensorSpec([None, None], tf.float64),
        tf.TensorSpec([None], tf.float64),
    ]
    return tf.function(compute_order, input_signature=input_signature, autograph=False)


def _gather_events(values: tf.Tensor, event_indices: tf.Tensor) -> tf.Tensor:
    """Returns per-event `values`, `[B, L]` or `[B, L, n]`, reordered by `event_indices`.

    `event_indices` `[B, L]` index the flattened `B * L` events. It flattens `values`, because
    `tf.gather_nd` fails if n is 0.
    """
    value_indices = event_indices
    if len(values.shape) == 3:
        value_count = tf.shape(values)[2]
        value_indices = event_indices[:, :, None] * value_count + tf.range(value_count)
    return tf.gather(tf.reshape(values, [-1]), value_indices)


def _build_timeline(item_ids: tf.Tensor, times: tf.Tensor) -> _Timeline:
    """Computes the chronological order of each user's events from the timestamps `times` `[B, L]`.

    Returns the indices `[B, L]` that sort each list oldest first, and per list its oldest and
    newest timestamp and whether it has any. The sort is stable, and padding (per `item_ids`) and
    events without a timestamp keep their positions. As an exception, a newest-first list is
    reversed as a whole, so that ties and missing timestamps are ordered as if it had been sent
    oldest first.
    """
    length = tf.shape(times)[1]
    indices = tf.range(length)
    is_timed = _compute_non_padding_mask(item_ids) & ~tf.math.is_nan(tf.cast(times, tf.float32))
    timed_flags = tf.cast(is_timed, tf.int32)
    ranks = tf.cumsum(timed_flags, axis=1) * timed_flags  # from 1; 0 for the others
    timed_count = tf.reduce_sum(_insert_first_column(timed_flags, 0), axis=1, keepdims=True)

    # Column 0 is a sentinel that sorts last. It also keeps an empty list from being a special case.
    sentinel_indices = _insert_first_column(timed_flags * (indices + 1), 0)
    keys = gather_in_rows(_insert_first_column(times, UNTIMED_SORT_KEY), sentinel_indices)
    ascending = tf.math.top_k(-keys, length + 1)
    sorted_times = -ascending.values
    stable_indices = gather_in_rows(ascending.indices, tf.maximum(ranks - 1, 0)) - 1
    stable_indices = tf.where(is_timed, stable_indices, indices)

    oldest = sorted_times[:, :1]
    newest = gather_in_rows(sorted_times, tf.maximum(timed_count - 1, 0))
    times_if_descending = gather_in_rows(sorted_times, timed_count - ranks)
    is_not_descending = is_timed & (tf.abs(keys[:, 1:] - times_if_descending) > 0)
    violations = _insert_first_column(tf.cast(is_not_descending, tf.int32), 0)
    is_descending = (tf.reduce_sum(violations, axis=1, keepdims=True) < 1) & (newest > oldest)
    return _Timeline(
        source_indices=tf.where(is_descending, length - 1 - indices, stable_indices),
        oldest=oldest[:, 0],
        newest=newest[:, 0],
        has_times=timed_count[:, 0] > 0,
    )


def _compute_non_padding_mask(item_ids: tf.Tensor) -> tf.Tensor:
    """Returns a mask `[B, L]` of the raw `item_ids` that are not in `MISSING_VALUE_TOKENS`.

    It uses `tf.unique`, because ONNX cannot compare strings.
    """
    row_count, length = tf.unstack(tf.shape(item_ids))
    codes = tf.unique(tf.concat([MISSING_VALUE_TOKENS, tf.reshape(item_ids, [-1])], axis=0))[1]
    flat_indices = (
        len(MISSING_VALUE_TOKENS) + length * tf.range(row_count)[:, None] + tf.range(length)
    )
    return tf.gather(codes, flat_indices) >= len(MISSING_VALUE_TOKENS)


def _insert_first_column(values: tf.Tensor, value: float) -> tf.Tensor:
    """Returns `values` `[B, L]` with a first column of `value`."""
    column = tf.fill([tf.shape(values)[0], 1], tf.constant(value, values.dtype))
    return tf.concat([column, values], axis=1)


def _build_time_rules(
    time_spec: Input, timeline: _Timeline, now: tf.Tensor, has_unix_times: bool
) -> dict[str, tf.Tensor]:
    """Returns the checks of a request's timestamps, as {error message: whether any user fails}.

    With `has_unix_times`, they reject event timestamps or a `now` that look like spreadsheet day
    numbers or YYYYMMDD, and a positive newest event timestamp below `MAX_COARSE_TIME` (probably
    days, hours or minutes) if `now` is in Unix seconds. For the history they also reject a `now`
    before the newest event, with a tolerance of `MAX_CLOCK_SKEW_SECONDS` for Unix timestamps. NaN
    passes every check.
    """
    violations = {}
    if has_unix_times:
        rule = "{} must be in Unix seconds, not in day numbers or YYYYMMDD"
        violations[rule.format(time_spec.name)] = _is_date_range(timeline.oldest, timeline.newest)
        violations[rule.format(NOW.name)] = _is_date_range(now, now)
        is_coarse = (timeline.newest > 0) & (timeline.newest < MAX_COARSE_TIME)
        is_now_in_seconds = now > CALENDAR_TIME_RANGE[0]
        violations[f"{time_spec.name} must have the unit of now"] = is_coarse & is_now_in_seconds
    if time_spec == TIMES:  # impressions after `now` are valid, and are not counted
        allowed_skew = MAX_CLOCK_SKEW_SECONDS if has_unix_times else 0
        is_early = tf.floor(timeline.newest) - tf.floor(now) > allowed_skew
        violations["now must not be before the newest of times"] = timeline.has_times & is_early
    return {rule: tf.reduce_sum(tf.cast(rows, tf.int32)) > 0 for rule, rows in violations.items()}


def _is_date_range(oldest: tf.Tensor, newest: tf.Tensor) -> tf.Tensor:
    """Returns `[B, 2]`: whether each user's timestamps look like dates, not Unix seconds.

    Column 0 tells whether `oldest` and `newest` are both in `DAY_NUMBER_RANGE` (spreadsheet day
    numbers), and column 1 whether both are in `PACKED_DATE_RANGE` (YYYYMMDD).
    """
    lower_bounds, upper_bounds = np.array([DAY_NUMBER_RANGE, PACKED_DATE_RANGE], "float64").T
    return (oldest[:, None] > lower_bounds - 1) & (newest[:, None] < upper_bounds + 1)
