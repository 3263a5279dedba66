"""Event types, such as view, cart and purchase: the frequent values of the event features."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.samples import Dataset
from tfreq.data.examples.schema import Schema
from tfreq.features.training_events import TrainingEvents
from tfreq.utils.ids import NUM_RESERVED_IDS

MAX_TYPE_COUNT = 10
# The buckets of a numeric feature are merged into at most this many types.
MAX_TYPES_PER_NUMERIC_FEATURE = 5


@dataclasses.dataclass(frozen=True)
class EventType:
    """The events whose id of one event feature is in a range.

    Attributes:
        name: Its part of a ranking feature's name, such as `action=purchase`.
        feature_name: The event feature.
        first_id, last_id: The range, with both ends. They are equal for a categorical feature.
    """

    name: str
    feature_name: str
    first_id: int
    last_id: int


def find_event_slots(schema: Schema) -> dict[str, int]:
    """Returns the column of each single-valued feature among the event features, by name."""
    return {
        encoder.feature.name: slots.start
        for encoder, slots in schema.iterate_slots("event")
        if encoder.feature.kind != "multi"
    }


def compute_type_mask(event_types: Sequence[EventType], events: TrainingEvents) -> np.ndarray:
    """Returns the mask `[events, types]` of the types that each of the `events` has."""
    slots = find_event_slots(events.schema)
    mask = np.empty((len(events.items), len(event_types)), bool)
    for column, event_type in enumerate(event_types):
        ids = events.event_features[:, slots[event_type.feature_name]]
        mask[:, column] = (ids >= event_type.first_id) & (ids <= event_type.last_id)
    return mask


def select_event_types(dataset: Dataset) -> tuple[EventType, ...]:
    """Selects up to `MAX_TYPE_COUNT` event types by the training events in memory.

    A type ranks by its fraction of all events or of the targets, whichever is larger, so that a
    rare target is never left out. A type that no event has is.
    """
    slots = find_event_slots(dataset.schema)
    if not slots:
        return ()
    events = TrainingEvents.from_dataset(dataset)
    scored_types = []
    for encoder in dataset.schema.get_encoders("event"):
        if encoder.feature.name not in slots:
            continue
        ids = events.event_features[:, slots[encoder.feature.name]]
        fractions = np.bincount(ids, minlength=encoder.id_count) / max(len(ids), 1)
        if events.is_target is not None:
            target_counts = np.bincount(ids[events.is_target], minlength=encoder.id_count)
            fractions = np.maximum(fractions, target_counts / max(int(target_counts.sum()), 1))
        for event_type in _list_feature_types(encoder, fractions):
            score = fractions[event_type.first_id : event_type.last_id + 1].sum()
            if score > 0:
                scored_types.append((score, event_type))
    scored_types.sort(key=lambda entry: -entry[0])
    selected = [event_type for _, event_type in scored_types[:MAX_TYPE_COUNT]]
    return tuple(sorted(selected, key=lambda entry: (entry.feature_name, entry.first_id)))


def convert_types_to_arrays(event_types: Sequence[EventType]) -> dict[str, np.ndarray]:
    """Returns `event_types` as named arrays for the reranker's file. No types give none."""
    if not event_types:
        return {}
    return {
        "event_type_names": np.array([(entry.name, entry.feature_name) for entry in event_types]),
        "event_type_ids": np.array([(entry.first_id, entry.last_id) for entry in event_types]),
    }


def restore_event_types(arrays: Mapping[str, np.ndarray]) -> tuple[EventType, ...]:
    """Restores the event types from `arrays`, the contents of a saved reranker file."""
    if "event_type_names" not in arrays:
        return ()
    rows = zip(arrays["event_type_names"].tolist(), arrays["event_type_ids"].tolist(), strict=True)
    return tuple(EventType(*names, *ids) for names, ids in rows)


def _list_feature_types(encoder: FeatureEncoder, fractions: np.ndarray) -> list[EventType]:
    """Lists the types of one feature: its most frequent values, or ranges of numeric buckets.

    `fractions` has the frequency of each of its ids.
    """
    name = encoder.feature.name
    ids = NUM_RESERVED_IDS + np.flatnonzero(fractions[NUM_RESERVED_IDS:])
    if encoder.feature.kind == "categorical":
        frequent_ids = ids[np.argsort(-fractions[ids], kind="stable")[:MAX_TYPE_COUNT]].tolist()
        return [
            EventType(f"{name}={encoder.vocabulary[index - NUM_RESERVED_IDS]}", name, index, index)
            for index in frequent_ids
        ]
    id_ranges = [part for part in np.array_split(ids, MAX_TYPES_PER_NUMERIC_FEATURE) if len(part)]
    return [
        EventType(f"{name}=range_{number}", name, int(part[0]), int(part[-1]))
        for number, part in enumerate(id_ranges, 1)
    ]
