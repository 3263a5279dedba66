"""Samples, the array of events that their histories are ranges of, and the dataset of both.

A history is only copied out of the events when a batch is built.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from tfreq.data.examples.impression_log import ImpressionLog
from tfreq.data.examples.recency import (
    POPULARITY_HALF_LIVES,
    compute_decayed_counts,
    find_recency_period,
)
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import Split
from tfreq.data.time_range import TimeHistogram
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN
from tfreq.utils.time_delta_buckets import bucketize_time_deltas

# The sample index of a padding position in a batch.
NO_SAMPLE = -1
# Checkpoints store these names as part of a dataset's identity.
SPLIT_NAMES = {Split.TRAIN: "train", Split.VALID: "valid", Split.TEST: "test"}
CHUNK_EVENT_COUNT = 2**20
# Vocabularies are hashed in chunks of this size, so the fingerprint depends on it.
FINGERPRINT_CHUNK_SIZE = 100_000

# Encoded features, by the name of their group in the input spec.
type Features = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Events:
    """All history events, sorted by user and time.

    Attributes:
        items: `[events]`, the item indices.
        features: `[events, slots]` for each group of the input spec that runs along the history.
        is_visible: `[events]`. If set, the item of an event whose entry is False is read as
            unknown.
        times: `[events]`, in seconds, if the log has times.
        has_request_time: Whether the event at the `end` of a clicked sample has the sample's time.
            This is False for pre-joined examples, where the log gives each sample its history.
        is_target: `[events]`, whether the event meets `Source.target`. None if every event does.
        weights: `[events]`, the weight column, if the log has one.
        values: `[events]`, the column `Source.value`, with NaN where it is blank.
        item_attributes: `[events, slots]`, the ids of the item's attributes as of the event's time.
            None if no attribute is dated.
    """

    items: np.ndarray
    features: Features
    is_visible: np.ndarray | None = None
    times: np.ndarray | None = None
    has_request_time: bool = False
    is_target: np.ndarray | None = None
    values: np.ndarray | None = None
    weights: np.ndarray | None = None
    item_attributes: np.ndarray | None = None

    def gather_histories(
        self, start: np.ndarray, end: np.ndarray, length: int
    ) -> tuple[np.ndarray, Features]:
        """Gathers the newest `length` events of each range `[start, end)`, padded on the left.

        The features are a dict of id arrays, and `slots` is an array's number of id columns.

        Returns:
            The item indices, `[ranges, length]`, and the features, `[ranges, length, slots]`.
        """
        positions, mask = compute_newest_positions(start, end, length)
        features = {
            name: gather_padded(ids, positions, mask) for name, ids in self.features.items()
        }
        items = gather_padded(self.items, positions, mask)
        if self.is_visible is not None:
            is_masked = mask > gather_padded(self.is_visible, positions, mask)
            np.putmask(items, is_masked, UNKNOWN)
        return items, features

    @functools.cached_property
    def time_delta_buckets(self) -> np.ndarray:
        """`[events]`: the bucket id of the time difference from each event to the next one.

        The entry of a user's last event is meaningless.
        """
        assert self.times is not None
        buckets = np.empty(len(self.times), "uint8")
        for start in range(0, len(self.times), CHUNK_EVENT_COUNT):
            end = start + CHUNK_EVENT_COUNT
            seconds = np.floor(self.times[start : end + 1])
            time_deltas = np.diff(seconds, append=seconds[-1])
            buckets[start:end] = bucketize_time_deltas(time_deltas)[:CHUNK_EVENT_COUNT]
        return buckets

    def list_history_items(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Returns a `(range index, item index)` row for each event in the ranges `[start, end)`.

        The item of an event that is masked from training is `UNKNOWN`.
        """
        range_indices = np.repeat(np.arange(len(start), dtype="int32"), end - start)
        positions = expand_ranges(start, end)
        items = self.items[positions]
        if self.is_visible is not None:
            items = np.where(self.is_visible[positions], items, UNKNOWN)
        return np.stack([range_indices, items], axis=1)


def compute_newest_positions(
    start: np.ndarray, end: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Computes the last `length` positions of each range `[start, end)`.

    Returns:
        The positions, and a mask that is False before `start`. Both are `[ranges, length]`.
    """
    positions = end[:, None].astype(int) + np.arange(-length, 0)
    return positions, positions >= start[:, None]


def gather_padded(values: np.ndarray, positions: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Gathers `values` at `positions`, with `PADDING`, which is 0, where `mask` is False."""
    if not values.size:
        return np.zeros((*positions.shape, *values.shape[1:]), values.dtype)
    gathered = values.take(positions, axis=0, mode="clip")
    gathered *= mask if values.ndim == 1 else mask[..., None]
    return gathered


def expand_ranges(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Returns all positions of the ranges `[start, end)`, concatenated."""
    lengths = end - start
    return np.arange(lengths.sum()) + np.repeat(end - np.cumsum(lengths), lengths)


@dataclasses.dataclass(frozen=True)
class Samples:
    """A table of samples. Sample i has the item `target[i]` and the history `[start[i], end[i])`.

    Attributes:
        user: `[n]`, the user indices.
        start, end: `[n]`, positions in `Events`.
        target: `[n]`, the item indices.
        features: `[n, slots]` for each group of the input spec that is read from the sample's row,
            and for each scope that only training reads.
        label: Whether the target was clicked. None if the log holds only positives.
        weight: The sample weights, if the log has any.
        attributes_unavailable: Whether the target's label-dependent attributes were still
            unavailable.
        row: The sample's row in the log. Training and validation samples keep it only if the user
            or the request has features.
        basket_range: `[n, 2]`, if each sample represents a basket: the range of the basket's
            samples.
        impression_range: `[n, 2]`, the range of the user's earlier impressions, if the log has any.
        time: In seconds, if the log has impressions or dated attributes.
        key: In prepared data, an id of the sample that does not depend on which shards are read.
        staleness: In prepared data, the age of `snapshot_counts`, in seconds.
        snapshot_counts, realtime_counts: In prepared data, the snapshot counts and the real-time
            counts. They are precomputed, because they depend on the rows of other partitions.
        negatives: In prepared data, the item indices that negatives are drawn from.
        is_target: Whether the sample's row meets `Source.target`. None if every row does. Only
            training samples can be False.
        value: The column `Source.value` of the sample's row, with NaN where it is blank.
        request_time: In seconds, if the request precedes the sample's row, as under a horizon. The
            history then ends before that time.
    """

    user: np.ndarray
    start: np.ndarray
    end: np.ndarray
    target: np.ndarray
    features: Features
    label: np.ndarray | None = None
    weight: np.ndarray | None = None
    attributes_unavailable: np.ndarray | None = None
    row: np.ndarray | None = None
    basket_range: np.ndarray | None = None
    impression_range: np.ndarray | None = None
    time: np.ndarray | None = None
    key: np.ndarray | None = None
    staleness: np.ndarray | None = None
    snapshot_counts: np.ndarray | None = None
    realtime_counts: np.ndarray | None = None
    negatives: np.ndarray | None = None
    is_target: np.ndarray | None = None
    value: np.ndarray | None = None
    request_time: np.ndarray | None = None

    def __len__(self) -> int:
        """Returns the number of samples."""
        return len(self.user)

    def __getitem__(self, selection: np.ndarray) -> "Samples":
        """Returns a copy of the samples that `selection` has, as a boolean mask or as indices."""

        def select_rows(values: np.ndarray) -> np.ndarray:
            """Returns the entries of the per-sample array `values` for the selected samples.

            For an index selection it uses `take`, which is faster than indexing.
            """
            return values[selection] if selection.dtype == bool else values.take(selection, axis=0)

        columns = {
            name: select_rows(values)
            for name, values in vars(self).items()
            if isinstance(values, np.ndarray)
        }
        features = {name: select_rows(ids) for name, ids in self.features.items()}
        return Samples(**columns, features=features)

    @property
    def lengths(self) -> np.ndarray:
        """`[n]`: the number of events in each history."""
        return self.end - self.start

    @property
    def attribute_time(self) -> np.ndarray | None:
        """`[n]`: the time as of which a candidate's dated attributes are read, if it is known."""
        return self.time if self.request_time is None else self.request_time

    @property
    def outcomes(self) -> np.ndarray:
        """`[samples, labels]`, 0 or 1: the click label, followed by the auxiliary labels.

        The log must have labels. Auxiliary labels are binary labels other than the click, such as a
        purchase.
        """
        assert self.label is not None
        return np.column_stack([self.label, self.features["label"] == NUM_RESERVED_IDS])

    @property
    def base_rates(self) -> np.ndarray:
        """`[labels]`: each label's positive rate, add-one smoothed to never be 0 or 1."""
        return (self.outcomes.sum(axis=0) + 1) / (len(self) + 2)

    def get_random_keys(self, indices: np.ndarray) -> np.ndarray:
        """Returns an integer for each sample in `indices` that seeds its stateless random numbers.

        It is the sample's stored row key in sharded data, and otherwise the index itself.
        `NO_SAMPLE` (padding) stays as it is.
        """
        if self.key is None:
            return indices
        return np.where(indices == NO_SAMPLE, NO_SAMPLE, self.key[indices])

    def gather_batch(self, indices: np.ndarray) -> "Samples":
        """Returns the samples at `indices`. The padding index `NO_SAMPLE` gets an empty history."""
        samples = self[indices]
        is_padding = indices == NO_SAMPLE
        samples.start[is_padding] = samples.end[is_padding]
        return samples


def concatenate_samples(*tables: Samples) -> Samples:
    """Concatenates `tables`, each of which must have the arrays and features of the first."""
    columns = {
        name: np.concatenate([getattr(table, name) for table in tables])
        for name, values in vars(tables[0]).items()
        if isinstance(values, np.ndarray)
    }
    features = {
        name: np.concatenate([table.features[name] for table in tables])
        for name in tables[0].features
    }
    return Samples(**columns, features=features)


@dataclasses.dataclass(frozen=True)
class UserEvents:
    """The events and impressions of all users, of which samples hold ranges.

    Attributes:
        events_end: `[users]`, the position in `events` after each user's last event.
        impressions: The impressions, if the log has labels and times.
    """

    schema: Schema
    events: Events
    events_end: np.ndarray
    impressions: ImpressionLog | None


@dataclasses.dataclass(frozen=True)
class CountTables:
    """The snapshot of the count features over all training impressions.

    Attributes:
        tables: `[ids, windows, 1 + labels]` for each count key.
        max_staleness_seconds: The largest age of the counts that a training sample has.
    """

    tables: list[np.ndarray]
    max_staleness_seconds: float


@dataclasses.dataclass(frozen=True)
class Dataset(UserEvents):
    """A log that is split into training, validation and test samples.

    Totals, sample counts and the fingerprint describe the whole log. The samples and events in
    memory may be those of a subset of the users, so training reads its samples with
    `read_partition`. This class holds a log of one partition. Prepared data has a subclass.

    Attributes:
        splits: The samples in memory, by split.
        popularity: `[item indices]`, the clicks in the rows that training sees.
        in_training: `[item indices]`, whether the rows that vocabularies come from have the item.
        in_log: `[item indices]`, whether any row has the item.
        repeat_fraction: The fraction of training events whose user had the item before.
        train_event_mask: `[events]`, whether training may see the event.
        train_impression_mask: `[impressions]`, whether training may see the impression.
        trained_rows: The rows that a model has seen after training on this dataset.
        test_start_time: The time of the oldest test row, or None if the log has no times.
        summary: Lines that say what was read, dropped and split.
        count_tables: The count features, if preprocessing has computed them.
        recent_samples: With a split by time, a sample for each event of the test period, and for
            each user's last event before it.
    """

    splits: dict[Split, Samples]
    popularity: np.ndarray
    in_training: np.ndarray
    in_log: np.ndarray
    repeat_fraction: float
    train_event_mask: np.ndarray
    train_impression_mask: np.ndarray | None
    trained_rows: TrainedRows
    test_start_time: float | None
    summary: list[str]
    count_tables: CountTables | None = None
    recent_samples: Samples | None = None

    @property
    def partition_count(self) -> int:
        """The number of partitions (user subsets) of the training data: 1 if in memory."""
        return 1

    @property
    def shard_count(self) -> int:
        """The number of separately readable shards of each partition: 1 for a log in memory."""
        return 1

    def read_partition(self, index: int, shards: Sequence[int]) -> "Dataset":
        """Returns the dataset of the partition (subset of users) `index`.

        A log in memory is one partition, so this returns `self`. Prepared data overrides it.
        Prepared data is a log that was preprocessed to files ahead of training.

        Args:
            shards: The shards that the caller needs. A partition in memory is returned whole.
        """
        return self

    @functools.cached_property
    def complete_user_count(self) -> int:
        """How many of the first users in memory are there whether or not they have a target.

        Prepared data has all users of its first partition, and others only for a held-out target.
        """
        return len(self.read_partition(0, range(self.shard_count)).events_end)

    def count_samples(self, split: Split, usable_samples: Samples | None = None) -> int:
        """Counts the samples of `split`, including those of partitions that are not in memory.

        A split is streamed if its samples are read from preprocessed files on demand.

        Args:
            usable_samples: The samples that a task has kept of those in memory. They are counted
                instead, unless the split is streamed.
        """
        return len(self.splits[split] if usable_samples is None else usable_samples)

    @functools.cached_property
    def training_events(self) -> Events:
        """The history events as training reads them: the items of held-out events are `UNKNOWN`.

        With predefined split files, a held-out event can be in the history of a training sample.
        """
        return dataclasses.replace(self.events, is_visible=self.train_event_mask)

    def compute_recent_counts(self) -> dict[float, np.ndarray]:
        """Computes each item's time-decayed count of training events, for each half-life.

        A half-life is a fraction of the training period. The undecayed `popularity` is also
        returned if there is no training event.

        Returns:
            `[item indices]` for each half-life. Without timestamps, all of them are `popularity`.
        """
        if self.events.times is None or not self.train_event_mask.any():
            return dict.fromkeys(POPULARITY_HALF_LIVES, self.popularity)
        return self._count_recent_events(self.events.times)

    def count_training_clicks(self) -> tuple[np.ndarray, np.ndarray]:
        """Counts the clicks and the impressions of each item index in the training samples.

        Returns the arrays `(clicks, impressions)`. Without labels, every sample is a click.
        """
        samples = self.splits[Split.TRAIN]
        size = self.schema.catalog.size
        click_counts = np.bincount(samples.target, weights=samples.label, minlength=size)
        return click_counts, np.bincount(samples.target, minlength=size)

    @property
    def provenance(self) -> dict[str, str]:
        """Extra entries for the run's `metrics.json` report that identify the preprocessed files.

        It is empty for a log in memory.
        """
        return {}

    def compute_identity(self) -> str:
        """Returns the summary lines, the sample counts and the fingerprint as one text.

        Checkpoints store it, to detect that the dataset has changed and to show how.
        """
        counts = [
            f"{self.count_samples(split):,} {SPLIT_NAMES[split]} samples" for split in self.splits
        ]
        return "\n".join([*self.summary, *counts, f"digest {self.compute_fingerprint()}"])

    def compute_fingerprint(self) -> str:
        """Returns 16 hex digits of a SHA-256 of the events, samples, catalog and vocabularies.

        It does not cover timestamps, impressions that are only counted and never predicted, or the
        values of text and vector features.
        """
        digest = hashlib.sha256()
        for array in self._iterate_fingerprint_arrays():
            if array is not None:
                digest.update(np.ascontiguousarray(array).ravel().data)
        vocabularies = [encoder.vocabulary for encoder in self.schema.encoders]
        for vocabulary in [self.schema.catalog.ids, *vocabularies]:
            for start in range(0, len(vocabulary), FINGERPRINT_CHUNK_SIZE):
                chunk = vocabulary[start : start + FINGERPRINT_CHUNK_SIZE]
                digest.update(repr(chunk.to_pylist()).encode())
        return digest.hexdigest()[:16]

    def _count_recent_events(self, event_times: np.ndarray) -> dict[float, np.ndarray]:
        """Returns each item's time-decayed count of training events, in a dict by half-life."""
        times = event_times[self.train_event_mask]
        period = find_recency_period(TimeHistogram.from_times(times))
        items = self.events.items[self.train_event_mask]
        return compute_decayed_counts(items, times, period, self.schema.catalog.size)

    def _iterate_fingerprint_arrays(self) -> Iterator[np.ndarray | None]:
        """Yields the event, item attribute and sample arrays that the dataset's fingerprint hashes.

        An absent array is None. Checkpoints store the fingerprint, so the order is fixed.
        """
        yield self.events.items
        yield from self.events.features.values()
        yield from (self.events.is_target, self.events.values)
        catalog = self.schema.catalog
        yield from (catalog.attributes, catalog.values)
        if versions := catalog.versions:
            for timeline in *versions.ids.values(), *versions.numbers.values():
                yield from (timeline.offsets, timeline.times, timeline.values)
        for samples in self.splits.values():
            yield from (samples.user, samples.start, samples.end, samples.target)
            yield from samples.features.values()
            yield from (samples.label, samples.weight, samples.attributes_unavailable)
            yield from (samples.is_target, samples.value)
