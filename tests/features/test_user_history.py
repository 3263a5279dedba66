"""The time deltas between events, in training batches and in serving requests."""

import numpy as np
import pandas as pd
import pytest

from tfreq.data.log import Split
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.features.user_history import UserHistory, compute_time_delta_buckets
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING, UNKNOWN

LENGTH = 5
MAX_BUCKET = 26
# A request may have padding anywhere. It is inserted before these columns.
PADDING_COLUMNS = [2, LENGTH]


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"user": rng.integers(9, size=200), "item": rng.integers(30, size=200)})
    log["time"] = 1e9 + np.cumsum(rng.choice([0, 0.5, 1, 7, 4000, 2**21], 200))
    return Data().prepare_training(load_log(Source(features=()), log), clicks_only=True)


def compute_request_buckets(dataset, has_request_time):
    """Returns the buckets that a serving request gets for the training samples' histories."""
    history = UserHistory.from_samples(dataset.events, dataset.splits[Split.TRAIN], LENGTH)
    items = np.insert(history.items[:, ::-1], PADDING_COLUMNS, PADDING, axis=1)
    times = np.insert(history.times[:, ::-1], PADDING_COLUMNS, 0, axis=1)
    now = history.now if has_request_time else history.now * np.nan
    return (
        UserHistory.from_request(items, times, now)
        .compute_time_delta_buckets(items, LENGTH)
        .numpy()
    )


def test_batch_buckets_are_bit_lengths_of_time_deltas(dataset):
    samples = dataset.splits[Split.TRAIN]
    all_buckets = compute_time_delta_buckets(dataset.events, samples, LENGTH, None, None)
    for buckets, start, end in zip(all_buckets, samples.start, samples.end, strict=True):
        deltas = np.diff(np.floor(dataset.events.times[max(start, end - LENGTH) : end + 1]))
        expected = [NUM_RESERVED_IDS + min(int(delta).bit_length(), MAX_BUCKET) for delta in deltas]
        assert buckets[buckets > PADDING].tolist() == expected


def test_request_buckets_equal_batch_buckets(dataset):
    buckets = compute_time_delta_buckets(
        dataset.events, dataset.splits[Split.TRAIN], LENGTH, None, None
    )
    expected = np.insert(buckets, PADDING_COLUMNS, PADDING, axis=1)
    np.testing.assert_array_equal(compute_request_buckets(dataset, has_request_time=True), expected)


def test_newest_bucket_is_unknown_without_request_time(dataset):
    buckets = compute_request_buckets(dataset, has_request_time=False)
    expected = np.where(dataset.splits[Split.TRAIN].lengths > 0, UNKNOWN, PADDING)
    np.testing.assert_array_equal(buckets[:, LENGTH], expected)
