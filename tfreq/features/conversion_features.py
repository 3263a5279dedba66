"""Ranking features that count all users' events by type, such as an item's conversion rate."""

from collections.abc import Sequence

import numpy as np

from tfreq.data.examples.schema import Schema
from tfreq.features.aggregates import ALL_TIME, Aggregate, DecayWindow, Window
from tfreq.features.components import ItemTables
from tfreq.features.event_types import EventType, compute_type_mask
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.ranking_feature import Candidates, RankingFeature
from tfreq.features.request import RankingRequest
from tfreq.features.similarity_features import find_categorical_slots
from tfreq.features.statistics_snapshot import COUNT_SMOOTHING
from tfreq.tensors.named_columns import ColumnBlocks

# The event type of the rows that meet `Source.target`.
TARGET = "target"
RATE_WINDOWS = (ALL_TIME, DecayWindow(10, "percent"), DecayWindow(1, "percent"))
# A rate is smoothed with this many events at the rate of all items.
PRIOR_EVENT_COUNT = 20


class ConversionFeatures(RankingFeature):
    """How many of the candidate's events have each type, and which fraction of them.

    The fraction is also given for each of its attribute values, which says more for a rare item.

    Args:
        has_targets: Whether the targets count as one more type.
    """

    def __init__(self, event_types: Sequence[EventType], has_targets: bool) -> None:
        self._event_types = event_types
        self._has_targets = has_targets
        self._type_names = [event_type.name for event_type in event_types]
        if has_targets:
            self._type_names.append(TARGET)

    def list_names(self, schema: Schema) -> tuple[str, ...]:
        """Returns the feature names: four for each type, and one more for each item attribute."""
        aggregates: list[tuple[str, str, Window]] = [("item", "count", ALL_TIME)]
        aggregates += [("item", "rate", window) for window in RATE_WINDOWS]
        aggregates += [
            (f"{name}_attribute", "rate", ALL_TIME) for name in find_categorical_slots(schema)
        ]
        return tuple(
            Aggregate(key, type_name, statistic, window).name
            for key, statistic, window in aggregates
            for type_name in self._type_names
        )

    def compute_tables(self, statistics: ItemStatistics) -> ItemTables:
        """Computes the table `columns`, with all features of each item, as logarithms."""
        counts = self._count_events(statistics)
        columns = [np.log(counts[0, :, 1:] + COUNT_SMOOTHING)]
        columns += [_compute_log_rates(window_counts) for window_counts in counts]
        schema = statistics.dataset.schema
        for slot in find_categorical_slots(schema).values():
            values = schema.catalog.attributes[:, slot]
            value_counts = np.stack([np.bincount(values, column) for column in counts[0].T], axis=1)
            columns.append(_compute_log_rates(value_counts)[values])
        return {"columns": np.concatenate(columns, axis=1, dtype="float32")}

    def build(self, schema: Schema, item_tables: ItemTables) -> None:
        """Creates the lookup table of the features."""
        super().build(schema, item_tables)
        self._names = self.list_names(schema)

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Returns the candidates' stored features `[B, C, n]`, keyed by their n names."""
        return {self._names: self.look_up("columns", candidates.items)}

    def _count_events(self, statistics: ItemStatistics) -> np.ndarray:
        """Returns the counts `[RATE_WINDOWS, items, 1 + types]`: of all events, then by type."""
        item_count = statistics.item_count
        counts = np.zeros((len(RATE_WINDOWS), item_count, 1 + len(self._type_names)), "float32")
        period = statistics.recency_period
        for events in statistics.iterate_events():
            masks = [slice(None), *compute_type_mask(self._event_types, events).T]
            if self._has_targets:
                masks.append(slice(None) if events.is_target is None else events.is_target)
            for window, window_counts in zip(RATE_WINDOWS, counts, strict=True):
                half_life = window.half_life / 100 if isinstance(window, DecayWindow) else None
                weights = events.compute_recency_weights(period, half_life)
                for column, mask in enumerate(masks):
                    window_counts[:, column] += np.bincount(
                        events.items[mask], weights[mask], item_count
                    )
        return counts


def _compute_log_rates(counts: np.ndarray) -> np.ndarray:
    """Returns the log of each key's smoothed rate of each type, relative to that of all keys.

    `counts` is `[keys, 1 + types]`, with the count of all events first. The result is `[keys,
    types]`, and 0 for a key without events.
    """
    totals = counts.sum(axis=0, dtype="float64")
    overall_rates = (totals[1:] + 1) / (totals[0] + 1)
    expected_counts = overall_rates * (counts[:, :1] + PRIOR_EVENT_COUNT)
    return np.log((counts[:, 1:] + overall_rates * PRIOR_EVENT_COUNT) / expected_counts)
