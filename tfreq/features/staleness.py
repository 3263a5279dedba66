"""Count inputs for training, which are as stale and as often missing as they are in serving."""

import functools
from collections.abc import Sequence

import numpy as np

from tfreq.data.examples.point_in_time_counts import (
    PointInTimeCounter,
    estimate_serving_start,
    index_times,
    sample_staleness,
)
from tfreq.data.examples.samples import CountTables, Samples
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.inputs import CANDIDATES, HISTORY
from tfreq.features.offline_count_inputs import OfflineCountInputBuilder, build_preceding_view
from tfreq.layers.common.count_features import MISSING_COUNT, CountInputs
from tfreq.tensors.batch import Batch
from tfreq.utils.ids import PADDING, UNKNOWN

# Training drops the impressions, and independently the real-time counts, from this fraction of the
# samples, so that the model also learns to score requests without them.
FEATURE_DROPOUT_RATE = 0.1
# An id with this many impressions is dropped from half of the samples, and a rarer one from more.
RARE_ID_IMPRESSION_COUNT = 300


class StalenessSampler:
    """Builds count inputs in which each sample reads a snapshot from a random earlier time.

    Args:
        input_builder: Builds the inputs that do not depend on the snapshot.
        train_visible_mask: For each impression, whether training may read it.
        count_tables: The snapshot of prepared data, whose samples hold precomputed counts.

    Attributes:
        max_staleness_seconds: The maximum staleness of a sample's snapshot, in seconds.
        tables: For each key, its counts over all impressions that training may read.
    """

    def __init__(
        self,
        input_builder: OfflineCountInputBuilder,
        train_visible_mask: np.ndarray,
        count_tables: CountTables | None,
    ) -> None:
        self.input_builder = input_builder
        self._preceding_visible_mask = build_preceding_view(train_visible_mask)
        if count_tables:
            self.max_staleness_seconds = count_tables.max_staleness_seconds
            self.tables = count_tables.tables
            return
        log = input_builder.impression_log
        assert log
        times = log.times[train_visible_mask]
        items = log.items[train_visible_mask]
        outcomes = log.outcomes[train_visible_mask]
        weights = log.compute_position_weights(train_visible_mask)
        keys = input_builder.schema.build_count_keys(items, log.features[train_visible_mask])
        time_indices, distinct_times = index_times(times)
        self._key_counters = [
            PointInTimeCounter(values, time_indices, distinct_times, outcomes, weights)
            for values in keys.T
        ]
        if input_builder.live:
            self._realtime_counter = PointInTimeCounter(
                items, time_indices, distinct_times, outcomes[:, :1]
            )
        self._end_time = np.nextafter(distinct_times[-1], np.inf)
        self.max_staleness_seconds = float(distinct_times[-1] - estimate_serving_start(times))
        self.tables = self.compute_snapshot_tables(input_builder.schema.count_table_sizes)

    def compute_snapshot_tables(self, sizes: Sequence[int]) -> list[np.ndarray]:
        """Counts the impressions and positive labels of each id, as of the end of training.

        Returns one table `[ids, time windows, 1 + labels]` for the items, and one for each counted
        feature. `sizes` has the number of ids of each table. Impressions are weighted by display
        position, if the log has positions.
        """
        return [
            counter.count_before(np.arange(row_count), self._end_time)
            for counter, row_count in zip(self._key_counters, sizes, strict=True)
        ]

    def sample_inputs(
        self, samples: Samples, sample_keys: np.ndarray, random: StatelessRandom
    ) -> CountInputs:
        """Returns impression and click counts for training `samples`, made as stale as in serving.

        The result is the dict of inputs of the layer that turns them into features. It also has the
        user's earlier impressions, without the held-out ones. Each sample reads all users' counts
        from a random earlier time. The user's impressions, and independently the real-time counts,
        are dropped with probability `FEATURE_DROPOUT_RATE`.

        Args:
            samples: The samples of one batch.
            sample_keys: The key of each sample's random numbers.
            random: The epoch's random numbers.
        """
        assert samples.impression_range is not None
        uniform = random.draw_uniform("counters", sample_keys, 3)
        staleness_uniform, impression_uniform, realtime_uniform = uniform.T
        staleness = samples.staleness
        if staleness is None:
            staleness = sample_staleness(self.max_staleness_seconds, staleness_uniform)
        inputs = self.input_builder.build_user_inputs(samples)
        inputs["staleness"] = staleness
        counts = self._count_at_snapshot(samples, inputs["keys"][:, 0], staleness)
        inputs["counts"] = counts[:, None]

        drops_impressions = impression_uniform < FEATURE_DROPOUT_RATE
        inputs["has_impressions"][drops_impressions] = 0
        # With a predefined split, held-out impressions may precede a training sample.
        is_visible = self._preceding_visible_mask[samples.impression_range[:, 1]]
        is_visible[drops_impressions] = False
        inputs["impressions"][..., 0] *= is_visible

        if self.input_builder.live:
            inputs["live"] = self._count_in_real_time(samples)[:, None].copy()
            inputs["live"][realtime_uniform < FEATURE_DROPOUT_RATE] = MISSING_COUNT
        return inputs

    def _count_at_snapshot(
        self, samples: Samples, keys: np.ndarray, staleness: np.ndarray
    ) -> np.ndarray:
        """Returns all users' impression and label counts `staleness` seconds before each sample.

        `keys` `[B, K]` has each sample's item index and feature ids. The result is
        `[B, K, time windows, 1 + labels]`, and 0 for an id beyond its count table. Only impressions
        that training may read count. If `samples` has precomputed counts, they are used and
        `staleness` is ignored.
        """
        assert samples.time is not None
        keys = np.where(keys < self.input_builder.schema.count_table_sizes, keys, UNKNOWN)
        if samples.snapshot_counts is not None:
            return samples.snapshot_counts * (keys > UNKNOWN)[..., None, None]
        snapshot_times = samples.time - staleness
        counts = [
            counter.count_before(values, snapshot_times)
            for counter, values in zip(self._key_counters, keys.T, strict=True)
        ]
        return np.stack(counts, axis=1)

    def _count_in_real_time(self, samples: Samples) -> np.ndarray:
        """Returns the training impressions and clicks of each sample's item, before its time.

        The shape is `[B, time windows, 2]`. Precomputed counts in `samples` are returned as they
        are.
        """
        assert samples.time is not None
        if samples.realtime_counts is not None:
            return samples.realtime_counts
        return self._realtime_counter.count_before(samples.target, samples.time)

    def drop_rare_ids(
        self, inputs: Batch, sample_keys: np.ndarray, random: StatelessRandom
    ) -> None:
        """Randomly replaces rare item and attribute ids in `inputs` by `UNKNOWN`, in place.

        It applies to the history and the candidates. An id with `RARE_ID_IMPRESSION_COUNT`
        impressions is dropped from half of the samples, and a rarer one from more. Their embeddings
        would overfit, and their impression and click counts describe them instead.
        """
        attribute_columns = [
            1 + slot for _, slot in self.input_builder.schema.list_count_key_features("item")
        ]
        # One number for the whole sample, so that some samples keep all their ids, as requests do.
        uniform = random.draw_uniform("rare", sample_keys, 1)
        for name in (HISTORY.name, CANDIDATES.name):
            for key_index, column in enumerate([0, *attribute_columns]):
                ids = inputs[name][..., column]
                frequencies = self._smoothed_frequencies[key_index].take(ids)
                is_dropped = (uniform * frequencies < RARE_ID_IMPRESSION_COUNT) & (ids != PADDING)
                np.copyto(ids, UNKNOWN, where=is_dropped)

    @functools.cached_property
    def _smoothed_frequencies(self) -> list[np.ndarray]:
        """Each id's training impression count plus `RARE_ID_IMPRESSION_COUNT`.

        The list has one array for the items, and one for each counted feature.
        """
        return [RARE_ID_IMPRESSION_COUNT + table[:, -1, 0] for table in self.tables]
