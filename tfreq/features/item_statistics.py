"""Popularity, repeat rates and co-visitation of items, from the events that training may read."""

import functools
from collections.abc import Iterator

import numpy as np
import scipy.sparse

from tfreq.data.examples.recency import (
    POPULARITY_HALF_LIVES,
    compute_decayed_counts,
    find_recency_period,
)
from tfreq.data.examples.samples import Dataset
from tfreq.data.time_range import TimeHistogram
from tfreq.features.cooccurrence import CooccurrenceCounter
from tfreq.features.covisitation import CovisitationCounter, SparseMatrix
from tfreq.features.training_events import TrainingEventReader, TrainingEvents

MAX_NEIGHBOR_COUNT = 50


class ItemStatistics:
    """The item statistics of the training events. Each is computed on first use, and cached.

    They cover all partitions of prepared data, and not only the users in memory.

    Attributes:
        end_time: If set, only events with an earlier timestamp are counted. The log needs times.
        item_count: The number of item indices.
    """

    def __init__(self, dataset: Dataset, end_time: float | None = None) -> None:
        if end_time is not None and dataset.events.times is None:
            raise ValueError(f"end_time={end_time} needs a dataset with timestamps.")
        self.dataset = dataset
        self.end_time = end_time
        self.item_count = dataset.schema.catalog.size
        self._reader = TrainingEventReader(dataset)

    def select_before(self, end_time: float | None) -> "ItemStatistics":
        """Returns the statistics of the same dataset with another `end_time`.

        The two share the events that they have read from prepared data.
        """
        statistics = ItemStatistics(self.dataset, end_time)
        statistics._reader = self._reader
        return statistics

    def iterate_events(self) -> Iterator[TrainingEvents]:
        """Yields the training events before `end_time`, in one or more chunks of whole users."""
        return self._reader.iterate_chunks(self.end_time)

    @property
    def has_times(self) -> bool:
        """Whether the dataset has training events with timestamps, whatever `end_time` is."""
        return self.dataset.events.times is not None and bool(self.dataset.train_event_mask.any())

    @property
    def popularity(self) -> np.ndarray:
        """Each item's number of events, `[item indices]`."""
        if self.end_time is None:
            return self.dataset.popularity
        counts, _ = self._counts_and_period
        return counts

    @property
    def recency_period(self) -> tuple[float, float] | None:
        """The start and end time of the events, without outliers, or None if none has a time."""
        if self.dataset.events.times is None:
            return None
        _, period = self._counts_and_period
        return period

    @functools.cached_property
    def decayed_counts(self) -> dict[float, np.ndarray]:
        """A dict from each half-life to an array of every item's time-decayed event count.

        A half-life is a fraction of `recency_period`. Without timestamps, the counts are not
        decayed.
        """
        if self.end_time is None:
            return self.dataset.compute_recent_counts()
        totals = {half_life: np.zeros(self.item_count) for half_life in POPULARITY_HALF_LIVES}
        if period := self.recency_period:
            for events in self.iterate_events():
                assert events.times is not None
                counts = compute_decayed_counts(events.items, events.times, period, self.item_count)
                for half_life, total in totals.items():
                    total += counts[half_life]
        return totals

    @property
    def events_per_user(self) -> np.ndarray:
        """Each item's repeat rate: (its events + 1) / (its distinct users + 1)."""
        repeat_rates, _ = self._repeat_rates_and_covisitation
        return repeat_rates

    @property
    def covisitation_matrix(self) -> SparseMatrix:
        """The sparse co-visitation matrix `[items, items]`. Row i weights the neighbors of item i.

        Two items are co-visited if a user has them at most `covisitation.WINDOW_SIZE` training
        events apart. Weights fall with distance and item frequency, and a row keeps its
        `MAX_NEIGHBOR_COUNT` largest.
        """
        _, matrix = self._repeat_rates_and_covisitation
        return matrix

    @functools.cached_property
    def cooccurrence_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """For each item, the items that its users had too, and their weights, `[items, n]` each."""
        counter = CooccurrenceCounter(self.item_count, self.recency_period)
        for events in self.iterate_events():
            counter.add_events(events)
        return counter.build_tables()

    def build_item_matrix(
        self, values: np.ndarray, rows: np.ndarray, items: np.ndarray, row_count: int
    ) -> SparseMatrix:
        """Builds a sparse `[row_count, item count]` matrix with `values` at (`rows`, `items`).

        Values at the same coordinates add up.
        """
        return scipy.sparse.csr_array((values, (rows, items)), shape=(row_count, self.item_count))

    @functools.cached_property
    def _counts_and_period(self) -> tuple[np.ndarray, tuple[float, float] | None]:
        """Each item's event count, and `recency_period`, from one pass. The log needs times."""
        counts = np.zeros(self.item_count, "int64")
        histograms = []
        for events in self.iterate_events():
            assert events.times is not None
            counts += np.bincount(events.items, minlength=self.item_count)
            histograms.append(TimeHistogram.from_times(events.times))
        histogram = TimeHistogram.merge(histograms)
        return counts, find_recency_period(histogram) if histogram.row_count else None

    @functools.cached_property
    def _repeat_rates_and_covisitation(self) -> tuple[np.ndarray, SparseMatrix]:
        """`events_per_user` and `covisitation_matrix`, from one pass over the events."""
        counter = CovisitationCounter(self.item_count, MAX_NEIGHBOR_COUNT)
        event_counts = np.zeros(self.item_count, "int64")
        user_counts = np.zeros(self.item_count, "int64")
        for events in self.iterate_events():
            counter.add_events(events.users, events.items)
            event_counts += np.bincount(events.items, minlength=self.item_count)
            user_counts += events.count_distinct_users()
        return (event_counts + 1) / (user_counts + 1), counter.build_matrix()
