"""Reads the count feature layer's inputs from the tensors of a request."""

import functools
from collections.abc import Mapping

import tensorflow as tf

from tfreq.data.inputs import (
    CANDIDATES,
    COUNT_TIME_KEY,
    IMPRESSION_TIMES,
    IMPRESSIONS,
    LIVE_COUNTS,
    NOW,
    OUTCOMES,
    get_aligned_input_name,
)
from tfreq.features.count_inputs import (
    CountInputReader,
    UserImpressions,
    assemble_count_inputs,
    list_feature_keys,
)
from tfreq.layers.common.count_features import MISSING_COUNT, CountInputs
from tfreq.serving.context import Request, ServingContext, assign_oov_indices
from tfreq.tensors.rowwise import find_indices_newest_first, gather_with_padding, replace_nan
from tfreq.utils.ids import PADDING


def build_request_count_inputs(
    context: ServingContext, request: Request, network_inputs: Request, candidate_indices: tf.Tensor
) -> CountInputs:
    """Returns the tensors from which a click model computes count features for `request`.

    Count features count past impressions and clicks, such as the user's of each candidate.

    Args:
        context: The model and its vocabularies.
        request: The raw inputs. Impressions and real-time counts are optional.
        network_inputs: The encoded request.
        candidate_indices: `[B, C]`, the candidates' item indices.
    """
    reader = _RequestReader(context, request, network_inputs, candidate_indices)
    return assemble_count_inputs(
        reader,
        reader.feature_keys,
        snapshot_time=context.trained_until,
        use_realtime_counts=context.model.counters.live,
    )


class _RequestReader(CountInputReader):
    """Reads a request with operations that ONNX also has."""

    array_module = tf

    def __init__(
        self,
        context: ServingContext,
        request: Request,
        network_inputs: Request,
        candidate_indices: tf.Tensor,
    ) -> None:
        self._context = context
        self._request = request
        self._network_inputs = network_inputs
        self.feature_keys = list_feature_keys(context.schema)
        self._item_indices = {CANDIDATES.name: candidate_indices}
        self._item_keys = self._item_indices
        if IMPRESSIONS.name in request:
            self._item_indices[IMPRESSIONS.name] = context.lookup_items(request[IMPRESSIONS.name])
            # A user's impressions of an item count even if the item is not in the catalog.
            self._item_keys, _ = assign_oov_indices(
                self._item_indices, request, context.catalog.size
            )

    def read_candidates(self) -> tuple[tf.Tensor, Mapping[str, tf.Tensor]]:
        """Returns the request's candidates, encoded for impression and click count lookups.

        The result is a pair: the candidates' item indices `[B, C]`, and the network's input tensors
        of encoded ids, by name. A candidate outside the catalog has the index `UNKNOWN`, or a
        temporary index past the catalog's end if the request has `impressions`.
        """
        return self._item_keys[CANDIDATES.name], self._network_inputs

    def read_request_times(self) -> tf.Tensor | None:
        """Returns the request times `now` `[B]`, or None if the request has no `impressions`."""
        if IMPRESSIONS.name not in self._request:
            return None
        return self._request.get(COUNT_TIME_KEY, self._request[NOW.name])

    def read_impressions(self, now: tf.Tensor, max_count: int) -> UserImpressions:
        """Returns the ids, labels and timestamps of each user's newest `max_count` impressions.

        They are oldest first. Impressions without a timestamp, or after `now`, are left out.
        Timestamps are rounded down to whole seconds, and a label is 1 if its input value is
        positive.
        """
        times = tf.floor(self._request[IMPRESSION_TIMES.name])
        ages, has_age = self.subtract_times(now, times)
        is_valid = (self._item_keys[IMPRESSIONS.name] > PADDING) & has_age & (ages >= 0)
        indices = find_indices_newest_first(is_valid)[:, :max_count][:, ::-1]
        gather_newest = functools.partial(gather_with_padding, indices=indices)
        outcome_names = self._context.schema.format_label_names(OUTCOMES.name)
        outcomes = [tf.cast(self._request[name] > 0, tf.float32) for name in outcome_names]
        return UserImpressions(
            keys=tf.stack([gather_newest(key) for key in self._encode_impression_keys()], axis=-1),
            outcomes=tf.stack([gather_newest(outcome) for outcome in outcomes], axis=-1),
            times=gather_newest(times),
        )

    def _encode_impression_keys(self) -> list[tf.Tensor]:
        """Returns the ids that the request's impressions are counted by, each as `[B, n]`.

        The first is the item index. One follows for each feature that counts are grouped by, such
        as an item's category.
        """
        vocabularies = self._context.vocabularies
        item_indices = self._item_indices[IMPRESSIONS.name]
        item_fields = vocabularies.get_item_fields(item_indices, self._request, IMPRESSIONS.name)
        keys = [self._item_keys[IMPRESSIONS.name]]
        for key in self.feature_keys:
            if key.input_name == CANDIDATES.name:
                keys.append(item_fields[:, :, key.column])
            else:
                name = get_aligned_input_name(IMPRESSIONS.name, key.encoder.feature)
                keys.append(vocabularies.encode_feature(key.encoder, self._request[name])[..., 0])
        return keys

    def read_realtime_counts(self) -> tf.Tensor | None:
        """Returns each candidate's recent impression and click counts, as sent with the request.

        They come from the inputs `live_impressions_<window>` and `live_clicks_<window>`. The shape
        is `[B, C, time windows, 2]`, with impressions before clicks, and NaN becomes
        `MISSING_COUNT`. Returns None if the request has no such inputs.
        """
        if LIVE_COUNTS[0].name not in self._request:
            return None
        counts = []
        for spec in LIVE_COUNTS:
            values, is_available = replace_nan(self._request[spec.name])
            counts.append(values + MISSING_COUNT * tf.cast(~is_available, values.dtype))
        # `LIVE_COUNTS` alternates between the impressions and the clicks of each window.
        impressions = tf.stack(counts[0::2], axis=-1)
        clicks = tf.stack(counts[1::2], axis=-1)
        return tf.stack([impressions, clicks], axis=-1)

    def cast_to_float32(self, values: tf.Tensor) -> tf.Tensor:
        """Returns `values` in float32."""
        return tf.cast(values, tf.float32)

    def subtract_times(
        self, now: tf.Tensor, times: tf.Tensor | float
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the ages `now - times` of the timestamps `times` in float32, and a validity mask.

        Where either operand is NaN, the age is 0 and the mask is False.
        """
        return replace_nan(tf.cast(now - times, tf.float32))
