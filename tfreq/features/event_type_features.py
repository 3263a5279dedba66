"""Ranking features that count the user's own events by type, such as carts of the candidate."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfreq.data.examples.schema import Schema
from tfreq.features.aggregates import ALL_TIME, Aggregate, DecayWindow, Window
from tfreq.features.components import ItemTables
from tfreq.features.event_types import EventType, find_event_slots
from tfreq.features.history_features import COUNT_SCALE, compute_decay_weights
from tfreq.features.ranking_feature import HISTORY_GENERATOR, Candidates, RankingFeature
from tfreq.features.request import RECENT_EVENT_COUNT, RECENT_HALF_LIVES, RankingRequest
from tfreq.features.similarity_features import find_categorical_slots, match_recent_attributes
from tfreq.tensors.named_columns import ColumnBlocks, NamedColumns

USER_ITEM_WINDOWS = (DecayWindow(3, "events"), DecayWindow(86_400, "seconds"))
NEWEST_EVENT = Window("newest_event")
RECENT_EVENTS = DecayWindow(RECENT_HALF_LIVES["long"], "events")


class UserEventTypeFeatures(RankingFeature):
    """The user's events of each type: with the candidate, with its attribute values, and in all."""

    def __init__(self, event_types: Sequence[EventType]) -> None:
        self._event_types = event_types

    def list_names(self, schema: Schema) -> tuple[str, ...]:
        """Returns the feature names: six for each type, and one more for each item attribute."""
        attribute_names = [
            name
            for attribute in find_categorical_slots(schema)
            for name in self._format_names(f"user_{attribute}_attribute", RECENT_EVENTS)
        ]
        return (
            *self._format_names("user_item", *USER_ITEM_WINDOWS, ALL_TIME),
            *self._format_names("user_item", NEWEST_EVENT),
            *attribute_names,
            *self._format_names("user", ALL_TIME, NEWEST_EVENT),
        )

    def build(self, schema: Schema, item_tables: ItemTables) -> None:
        """Creates the lookup table of the items' categorical attributes, if they have any."""
        super().build(schema, item_tables)
        self._event_feature_names = list(find_event_slots(schema))
        slots = find_categorical_slots(schema)
        self._attribute_names = list(slots)
        if slots:
            self.add_table(
                "attributes", schema.catalog.attributes[:, list(slots.values())], "int32"
            )

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Counts the history's events by type, and flags the types of the newest ones.

        Counts by item and by user are log-scaled. Those by attribute value cover the newest
        `RECENT_EVENT_COUNT` events.
        """
        timeline = request.timeline
        has_type = self._compute_type_flags(request)
        weights = compute_decay_weights(timeline, USER_ITEM_WINDOWS)
        # A count that decays by the second is 0 for a history without timestamps.
        weighted_flags = [
            has_type * weights[..., :1],
            has_type * (weights[..., 1:] * timeline.has_timestamps[..., None]),
            has_type,
        ]
        count_names = self._format_names("user_item", *USER_ITEM_WINDOWS, ALL_TIME)
        sums, newest = candidates.sources.aggregate(
            HISTORY_GENERATOR, NamedColumns({count_names: tf.concat(weighted_flags, axis=-1)})
        )
        user_counts = tf.math.log(1 + tf.reduce_sum(has_type, axis=1, keepdims=True))
        blocks: dict[str | tuple[str, ...], tf.Tensor] = {
            count_names: tf.math.log(1 + COUNT_SCALE * tf.maximum(sums.select(*count_names), 0.0)),
            self._format_names("user_item", NEWEST_EVENT): newest.select(
                *self._format_names("user_item", ALL_TIME)
            ),
            self._format_names("user", ALL_TIME, NEWEST_EVENT): tf.concat(
                [user_counts, has_type[:, :1]], axis=-1
            ),
        }
        if self._attribute_names:
            blocks |= self._count_by_attribute(request, candidates, has_type)
        return blocks

    def _compute_type_flags(self, request: RankingRequest) -> tf.Tensor:
        """Returns `[B, W, types]`, which is 1 where a history event has the type, and else 0."""
        ids_by_name = dict(zip(self._event_feature_names, request.history.feature_ids, strict=True))
        ids = tf.stack([ids_by_name[entry.feature_name] for entry in self._event_types], axis=-1)
        first_ids = [entry.first_id for entry in self._event_types]
        last_ids = [entry.last_id for entry in self._event_types]
        return tf.cast((ids >= first_ids) & (ids <= last_ids), tf.float32)

    def _count_by_attribute(
        self, request: RankingRequest, candidates: Candidates, has_type: tf.Tensor
    ) -> ColumnBlocks:
        """Counts, by type, the recent events that share each attribute value of a candidate."""
        recent_flags = tf.pad(has_type, [[0, 0], [0, RECENT_EVENT_COUNT], [0, 0]])
        weights = np.exp(RECENT_EVENTS.log_decay_rate * np.arange(RECENT_EVENT_COUNT))
        weighted_flags = recent_flags[:, :RECENT_EVENT_COUNT] * np.float32(weights[:, None])
        matches = match_recent_attributes(
            self.look_up("attributes", candidates.items),
            self.look_up("attributes", request.recent_items),
        )
        return {
            self._format_names(f"user_{attribute}_attribute", RECENT_EVENTS): tf.matmul(
                is_match, weighted_flags
            )
            for attribute, is_match in zip(self._attribute_names, matches, strict=True)
        }

    def _format_names(self, key: str, *windows: Window) -> tuple[str, ...]:
        """Returns the name of the count by `key` for each of `windows` and each event type."""
        return tuple(
            Aggregate(key, event_type.name, "count", window).name
            for window in windows
            for event_type in self._event_types
        )
