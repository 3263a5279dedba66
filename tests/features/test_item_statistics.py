"""Item statistics cover every training event before a time, in memory and in prepared data."""

import collections
import dataclasses

import numpy as np
import pandas as pd
import pytest

from tests.helpers import write_csv
from tests.preprocessing.cases import load_dataset
from tfreq.data.preprocessing.prepared_data import ShardedDataset
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.features import covisitation, training_events
from tfreq.features.components import RerankerComponent, compute_checked_tables
from tfreq.features.item_statistics import ItemStatistics
from tfreq.utils.ids import NUM_RESERVED_IDS
from tfreq.workflows import prepare

START_TIME = 1_700_000_000
END_TIME = START_TIME + 600 * 700


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    items = rng.zipf(1.3, 2000) % 80
    times = START_TIME + 600 * np.arange(2000)
    return pd.DataFrame({"user": rng.integers(300, size=2000), "item": items, "time": times})


@pytest.fixture(scope="module")
def dataset(log):
    return Data().prepare_training(load_log(Source(features=()), log), clicks_only=True)


@pytest.fixture(scope="module")
def prepared_dataset(log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("statistics")
    path = write_csv(log, directory / "log.csv")
    bindings = ["Data.max_eval_samples = 20"]
    prepare(path, "next_item", directory / "data", partitions=3, bindings=bindings)
    return load_dataset(directory / "data")


def compute_reference_weights(users, items, item_count):
    """Returns the dense, unpruned co-visitation matrix, by a loop over all pairs of events."""
    weights = np.zeros((item_count, item_count))
    for first in range(len(items)):
        for second in range(first + 1, min(first + 11, len(items))):
            if users[first] == users[second] and items[first] != items[second]:
                weights[items[first], items[second]] += (second - first) ** -0.5
                weights[items[second], items[first]] += (second - first) ** -0.5 / 2
    frequencies = np.bincount(items, minlength=item_count) + 10
    return weights / np.outer(frequencies**0.75, frequencies**0.25)


def count_covisitation(users, items, item_count, neighbor_count):
    """Returns the dense co-visitation matrix of events that are added in chunks of 50 users."""
    counter = covisitation.CovisitationCounter(item_count, neighbor_count)
    for chunk in np.unique(users // 50):
        counter.add_events(users[users // 50 == chunk], items[users // 50 == chunk])
    return counter.build_matrix().toarray()


@pytest.mark.parametrize("seed", range(12))
def test_covisitation_keeps_the_largest_reference_weights(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(covisitation, "BLOCK_EVENT_COUNT", rng.choice([8, 100, 4096]))
    monkeypatch.setattr(covisitation, "SEGMENT_EVENT_COUNT", rng.choice([200, 10**6]))
    event_count = rng.choice([1, 15, 1500, 1500])
    users = np.sort(rng.integers(rng.choice([2, 100, 700]), size=event_count))
    items = rng.zipf(1.3, event_count) % 40
    weights = compute_reference_weights(users, items, item_count=45)

    actual = count_covisitation(users, items, item_count=45, neighbor_count=5)

    np.testing.assert_allclose(actual[actual > 0], weights[actual > 0])
    np.testing.assert_allclose(np.sort(actual)[:, -5:], np.sort(weights)[:, -5:])
    assert np.count_nonzero(actual, axis=1).max() <= 5


def test_pruning_between_segments_keeps_strong_neighbors(monkeypatch):
    monkeypatch.setattr(covisitation, "SEGMENT_EVENT_COUNT", 1000)
    monkeypatch.setattr(covisitation, "RETAINED_ENTRY_COUNT", 1)
    rng = np.random.default_rng(0)
    users = np.sort(rng.integers(1000, size=10_000))
    items = np.where(rng.random(10_000) < 0.6, users % 25 * 4, rng.integers(25, size=10_000) * 4)
    items += rng.integers(4, size=10_000)
    weights = compute_reference_weights(users, items, item_count=100)

    actual = count_covisitation(users, items, item_count=100, neighbor_count=3)

    is_strongest = weights >= np.sort(weights)[:, -3, None]
    np.testing.assert_allclose(actual, weights * is_strongest, rtol=0.05)


def test_statistics_before_a_time_equal_those_of_the_earlier_rows(log, dataset, monkeypatch):
    monkeypatch.setattr(training_events, "CHUNK_EVENT_COUNT", 300)
    statistics = ItemStatistics(dataset, END_TIME)
    rows = log[log["time"] < END_TIME]
    assert statistics.recency_period == (START_TIME, END_TIME - 600)
    for index, item_id in enumerate(dataset.schema.catalog.ids.to_pylist(), NUM_RESERVED_IDS):
        item_rows = rows[rows["item"] == int(item_id)]
        ages = (END_TIME - 600 - item_rows["time"]) / (END_TIME - 600 - START_TIME)
        repeat_rate = (len(item_rows) + 1) / (item_rows["user"].nunique() + 1)
        assert statistics.popularity[index] == len(item_rows)
        assert statistics.decayed_counts[0.1][index] == pytest.approx((0.5 ** (ages / 0.1)).sum())
        assert statistics.events_per_user[index] == repeat_rate


def test_statistics_before_the_first_event_are_empty(dataset):
    statistics = ItemStatistics(dataset, START_TIME)
    assert statistics.recency_period is None
    assert not statistics.popularity.any()
    assert not statistics.decayed_counts[0.1].any()
    assert statistics.covisitation_matrix.nnz == 0


def test_end_time_needs_timestamps(dataset):
    events = dataclasses.replace(dataset.events, times=None)
    with pytest.raises(ValueError, match="needs a dataset with timestamps"):
        ItemStatistics(dataclasses.replace(dataset, events=events), END_TIME)


@pytest.mark.parametrize("end_time", [None, END_TIME])
def test_prepared_data_has_the_statistics_of_the_log_in_memory(end_time, dataset, prepared_dataset):
    assert len(prepared_dataset.events.items) < len(dataset.events.items) / 2
    actual = ItemStatistics(prepared_dataset, end_time)
    expected = ItemStatistics(dataset, end_time)
    assert actual.recency_period == expected.recency_period
    np.testing.assert_equal(actual.popularity, expected.popularity)
    np.testing.assert_equal(actual.events_per_user, expected.events_per_user)
    np.testing.assert_allclose(actual.decayed_counts[0.1], expected.decayed_counts[0.1], rtol=1e-6)
    np.testing.assert_equal(
        actual.covisitation_matrix.toarray(), expected.covisitation_matrix.toarray()
    )


@pytest.mark.parametrize(("cache_size", "expected_read_count"), [(10**6, 1), (0, 2)])
def test_partitions_are_read_once_if_they_fit_the_cache(
    cache_size, expected_read_count, prepared_dataset, monkeypatch
):
    read_counts = collections.Counter()
    read_partition = ShardedDataset.read_partition

    def count_read(self, index, shards):
        read_counts[index] += 1
        return read_partition(self, index, shards)

    monkeypatch.setattr(ShardedDataset, "read_partition", count_read)
    monkeypatch.setattr(training_events, "MAX_CACHED_BYTE_COUNT", cache_size)
    statistics = ItemStatistics(prepared_dataset)
    assert statistics.covisitation_matrix.nnz
    assert statistics.select_before(END_TIME).popularity.sum() == 700
    assert list(read_counts.values()) == [expected_read_count] * 3


def test_item_table_hook_gets_only_the_events_before_the_end_time(dataset):
    class EventCounts(RerankerComponent):
        def compute_item_tables(self, events):
            return {"counts": np.bincount(events.items, minlength=events.item_count)}

    statistics = ItemStatistics(dataset, END_TIME)
    tables = compute_checked_tables(EventCounts(), statistics)
    np.testing.assert_equal(tables["counts"], statistics.popularity)
