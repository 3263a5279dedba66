"""The count feature layer's inputs for the samples of a log, as an export would build them."""

import dataclasses
import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfreq.data.examples.impression_log import ImpressionLog
from tfreq.data.examples.point_in_time_counts import PointInTimeCounter, index_times
from tfreq.data.examples.samples import Samples
from tfreq.data.examples.schema import Schema
from tfreq.data.inputs import CANDIDATE_FEATURES, CANDIDATES, CONTEXT
from tfreq.data.time_range import TimeRange
from tfreq.features.count_inputs import (
    CountInputReader,
    FeatureKey,
    UserImpressions,
    assemble_count_inputs,
    list_feature_keys,
)
from tfreq.layers.common.count_features import CountInputs
from tfreq.utils.count_windows import MAX_IMPRESSION_COUNT
from tfreq.utils.ids import UNKNOWN


@dataclasses.dataclass(frozen=True)
class OfflineCountInputBuilder:
    """Builds count inputs from each user's impressions before the sample, for evaluation.

    Attributes:
        schema: The model's vocabularies.
        impression_log: The log's impressions, or None if it has no labels or no times.
        snapshot_time: The time of the newest row in the model's snapshot.
        live: Whether the inputs include the items' real-time counts at each sample's time.
        time_range: Impressions outside it are outliers, which the real-time counts omit.
    """

    schema: Schema
    impression_log: ImpressionLog | None
    snapshot_time: float | None
    live: bool
    time_range: TimeRange = dataclasses.field(default_factory=TimeRange)

    def build_inputs(self, samples: Samples) -> CountInputs:
        """Returns the inputs of the impression and click count features for logged `samples`.

        Each sample's item is its one candidate. The dict has the ids of that item and its features,
        the user's earlier impressions, and the item's real-time counts if `self.live` is true.
        """
        return self._assemble_inputs(samples, use_realtime_counts=self.live)

    def build_user_inputs(self, samples: Samples) -> CountInputs:
        """Returns the inputs of the impression and click count features, without real-time counts.

        The dict has the ids of each sample's item and features, and its user's earlier impressions.
        """
        return self._assemble_inputs(samples, use_realtime_counts=False)

    def _assemble_inputs(self, samples: Samples, use_realtime_counts: bool) -> CountInputs:
        """Returns the inputs of the impression and click count features, as serving builds them.

        The dict has the ids of each sample's item and features, its user's earlier impressions, and
        the item's real-time counts if `use_realtime_counts` is true.
        """
        reader = _SampleReader(self, samples)
        return assemble_count_inputs(
            reader, self._feature_keys, self.snapshot_time, use_realtime_counts
        )

    def compute_realtime_counts(self, samples: Samples) -> np.ndarray:
        """Counts the impressions and clicks of each sample's item by all users, before its time.

        The shape is `[B, time windows, 2]`. Precomputed counts in `samples` are returned as they
        are. Otherwise impressions with an outlier timestamp, outside `self.time_range`, are
        omitted.
        """
        assert samples.time is not None
        if samples.realtime_counts is not None:
            return samples.realtime_counts
        return self._realtime_counter.count_before(samples.target, samples.time)

    @functools.cached_property
    def preceding_impressions(self) -> UserImpressions:
        """For each index of the impression log, the impressions that directly precede it.

        Their ids, labels and whole-second timestamps are each a sliding-window view
        `[impressions + 1, MAX_IMPRESSION_COUNT, ...]`. A window may include impressions of other
        users.
        """
        log = self.impression_log
        assert log
        return UserImpressions(
            keys=build_preceding_view(self.schema.build_count_keys(log.items, log.features)),
            outcomes=build_preceding_view(log.outcomes),
            times=build_preceding_view(np.floor(log.times)),
        )

    @functools.cached_property
    def _feature_keys(self) -> list[FeatureKey]:
        """The features, other than the item itself, by which impressions are counted."""
        return list_feature_keys(self.schema)

    @functools.cached_property
    def _realtime_counter(self) -> PointInTimeCounter:
        """The cached index that counts an item's impressions and clicks before any given time.

        It omits the impressions outside `self.time_range`, whose timestamps are outliers.
        """
        log = self.impression_log
        assert log
        items = np.where(self.time_range.contains(log.times), log.items, UNKNOWN)
        time_indices, distinct_times = index_times(log.times)
        return PointInTimeCounter(items, time_indices, distinct_times, log.outcomes[:, :1])


@dataclasses.dataclass(frozen=True)
class _SampleReader(CountInputReader):
    """Reads a batch of samples as requests with one candidate each."""

    builder: OfflineCountInputBuilder
    samples: Samples
    array_module = np

    def read_candidates(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Returns the samples' item indices `[B, 1]`, and the network's id inputs by name.

        Item attributes that are suspected of label leakage are masked for a sample at whose time
        they were not yet available.
        """
        samples = self.samples
        schema = self.builder.schema
        fields = schema.gather_fields(samples.target, samples.attribute_time)
        if (mask := samples.attributes_unavailable) is not None:
            fields[mask] = schema.mask_label_dependent_attributes(fields[mask])
        network_inputs = {
            CANDIDATES.name: fields[:, None],
            CONTEXT.name: samples.features[CONTEXT.name],
            CANDIDATE_FEATURES.name: samples.features[CANDIDATE_FEATURES.name][:, None],
        }
        return samples.target[:, None], network_inputs

    def read_request_times(self) -> np.ndarray | None:
        """Returns the samples' timestamps `[B]` in seconds, or None without impressions."""
        return None if self.samples.impression_range is None else self.samples.time

    def read_impressions(self, now: np.ndarray, max_count: int) -> UserImpressions:
        """Returns the user's last `max_count` impressions before each sample.

        Their ids, labels and timestamps are oldest first, with item index 0 as padding. `now` is
        unused, because each sample holds the range of its earlier impressions.
        """
        assert self.samples.impression_range is not None
        start, end = self.samples.impression_range.T
        keys, outcomes, times = (
            view[end, -max_count:] for view in self.builder.preceding_impressions
        )
        offsets = np.arange(-max_count, 0, dtype="int32")
        # Entries before the start of the range belong to other users, and become padding.
        keys[..., 0] *= offsets >= (start - end)[:, None]
        return UserImpressions(keys, outcomes.astype("float32"), times)

    def read_realtime_counts(self) -> np.ndarray | None:
        """Returns the impressions and clicks of each sample's item, before its time.

        The shape is `[B, 1, time windows, 2]`. The result is None if the log has no impressions.
        """
        if self.read_request_times() is None:
            return None
        return self.builder.compute_realtime_counts(self.samples)[:, None]

    def cast_to_float32(self, values: np.ndarray) -> np.ndarray:
        """Returns a copy of `values` in float32."""
        return values.astype("float32")

    def subtract_times(
        self, now: np.ndarray, times: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `now - times` in float32, and a mask of True, because a log has no NaN times."""
        seconds = np.empty(np.broadcast(now, times).shape, "float32")
        np.subtract(now, times, out=seconds)
        return seconds, np.broadcast_to(True, seconds.shape)


def build_preceding_view(values: np.ndarray) -> np.ndarray:
    """Returns a view of the `MAX_IMPRESSION_COUNT` entries that precede each index of `values`.

    For `values` `[n, ...]` it is `[n + 1, MAX_IMPRESSION_COUNT, ...]`, with zeros in front.
    """
    padding = np.zeros((MAX_IMPRESSION_COUNT, *values.shape[1:]), values.dtype)
    padded_values = np.concatenate([padding, values])
    return np.moveaxis(sliding_window_view(padded_values, MAX_IMPRESSION_COUNT, axis=0), -1, 1)
