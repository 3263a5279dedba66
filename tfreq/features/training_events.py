"""The events that training may read, as flat arrays from which statistics are computed."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from tfreq.data.examples.recency import compute_decay_weights
from tfreq.data.examples.samples import Dataset
from tfreq.data.examples.schema import Schema
from tfreq.utils.ids import NUM_RESERVED_IDS

# Events are read in chunks of whole users, of about this size.
CHUNK_EVENT_COUNT = 2**21
# The events of prepared data are kept in memory up to this size, and the rest is read in each pass.
MAX_CACHED_BYTE_COUNT = 2**28


@dataclasses.dataclass(frozen=True)
class TrainingEvents:
    """The events that the network has trained on, sorted by user and then by time.

    Attributes:
        users: The user index of each event. In prepared data, it is unique only in its partition.
        items: The item index of each event.
        times: The time of each event in seconds, or None if the log has no times.
        event_features: `[events, slots]`, the ids of the event features, such as the event type.
        is_target: Whether each event meets `Source.target`. None if every event does.
        values: The column `Source.value` of each event, with NaN where it is blank, or None.
    """

    users: np.ndarray
    items: np.ndarray
    times: np.ndarray | None
    schema: Schema
    event_features: np.ndarray
    is_target: np.ndarray | None = None
    values: np.ndarray | None = None

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, end_time: float | None = None, event_range: slice = slice(0, None)
    ) -> Self:
        """Returns the events that `dataset` has in memory and that are not held out.

        Args:
            end_time: If given, only the events with an earlier timestamp are returned.
            event_range: The positions in `dataset.events` to read.
        """
        events = dataset.events
        is_selected = dataset.train_event_mask[event_range]
        if end_time is not None:
            assert events.times is not None
            is_selected = is_selected & (events.times[event_range] < end_time)
        positions = np.flatnonzero(is_selected) + event_range.start
        return cls(
            users=np.searchsorted(dataset.events_end, positions, "right"),
            items=events.items[positions],
            times=None if events.times is None else events.times[positions],
            schema=dataset.schema,
            event_features=events.features["events"][positions],
            is_target=None if events.is_target is None else events.is_target[positions],
            values=None if events.values is None else events.values[positions],
        )

    def select_before(self, end_time: float | None) -> Self:
        """Returns the events with a timestamp before `end_time`, or all of them if it is None."""
        if end_time is None:
            return self
        assert self.times is not None
        is_selected = self.times < end_time
        return dataclasses.replace(
            self, **{name: array[is_selected] for name, array in self._arrays.items()}
        )

    def compute_recency_weights(
        self, period: tuple[float, float] | None, half_life: float | None
    ) -> np.ndarray:
        """Returns each event's time-decayed weight, for a `half_life` as a fraction of `period`.

        All weights are 1 without timestamps, or if either argument is None.
        """
        if period is None or half_life is None or self.times is None:
            return np.ones(len(self.items))
        return compute_decay_weights(self.times, period, half_life)

    def count_distinct_users(self) -> np.ndarray:
        """Returns the number of users who have an event on each item, `[item indices]`."""
        pairs = np.sort(self.users * self.item_count + self.items)
        distinct_pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        return np.bincount(distinct_pairs % self.item_count, minlength=self.item_count)

    @property
    def byte_count(self) -> int:
        """The memory that the per-event arrays take."""
        return sum(array.nbytes for array in self._arrays.values())

    @property
    def _arrays(self) -> dict[str, Any]:
        """The per-event arrays that the log has, by attribute name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def item_count(self) -> int:
        """The number of item indices in the catalog, including padding and the unknown item."""
        return self.schema.catalog.size

    @property
    def item_ids(self) -> list[str | None]:
        """The raw item id of each item index, with None for padding and for the unknown item."""
        return [None] * NUM_RESERVED_IDS + self.schema.catalog.ids.to_pylist()


class TrainingEventReader:
    """Reads the training events of all partitions of `dataset`, in any number of passes."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._cached_chunks: dict[int, list[TrainingEvents]] = {}
        self._cached_byte_count = 0

    def iterate_chunks(self, end_time: float | None) -> Iterator[TrainingEvents]:
        """Yields the events before `end_time`, or all if it is None, in chunks of whole users."""
        if self._dataset.partition_count == 1:
            yield from _iterate_chunks_in_memory(self._dataset, end_time)
            return
        for index in range(self._dataset.partition_count):
            for chunk in self._read_partition(index):
                yield chunk.select_before(end_time)

    def _read_partition(self, index: int) -> list[TrainingEvents]:
        """Returns the training events of the partition `index`, and caches them if they fit."""
        if index in self._cached_chunks:
            return self._cached_chunks[index]
        partition = read_whole_partition(self._dataset, index)
        chunks = list(_iterate_chunks_in_memory(partition, end_time=None))
        byte_count = self._cached_byte_count + sum(chunk.byte_count for chunk in chunks)
        if byte_count <= MAX_CACHED_BYTE_COUNT:
            self._cached_chunks[index] = chunks
            self._cached_byte_count = byte_count
        return chunks


def read_whole_partition(dataset: Dataset, index: int) -> Dataset:
    """Returns all shards of the partition `index`. A dataset's only partition is in memory."""
    if dataset.partition_count == 1:
        return dataset
    return dataset.read_partition(index, range(dataset.shard_count))


def _iterate_chunks_in_memory(dataset: Dataset, end_time: float | None) -> Iterator[TrainingEvents]:
    """Yields the training events that `dataset` has in memory, in at least one chunk of users."""
    event_count = len(dataset.events.items)
    min_ends = np.arange(CHUNK_EVENT_COUNT, event_count, CHUNK_EVENT_COUNT)
    ends = np.union1d(
        dataset.events_end[np.searchsorted(dataset.events_end, min_ends)], event_count
    )
    for start, end in itertools.pairwise([0, *ends]):
        yield TrainingEvents.from_dataset(dataset, end_time, slice(start, end))
