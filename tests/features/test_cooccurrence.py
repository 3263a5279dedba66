"""The co-occurrence tables, against loops over each user's items."""

import collections
import itertools

import numpy as np
import pytest

from tfreq.features.cooccurrence import (
    HALF_LIFE,
    MAX_USER_ITEM_COUNT,
    NEIGHBOR_COUNT,
    CooccurrenceCounter,
)
from tfreq.features.training_events import TrainingEvents

ITEM_COUNT = 60


@pytest.mark.parametrize("chunk_count", [1, 3])
def test_tables_have_the_largest_weights_of_all_pairs(chunk_count):
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(30), rng.integers(1, 90, size=30))
    items = rng.integers(2, ITEM_COUNT, size=len(users))
    times = np.concatenate([np.sort(rng.random(count)) for count in np.bincount(users)])
    pair_weights = collections.Counter()
    user_counts = collections.Counter()
    for user in range(30):
        last_times = dict(zip(items[users == user], times[users == user], strict=True))
        newest_items = sorted(last_times, key=last_times.get)[-MAX_USER_ITEM_COUNT:]
        user_counts.update(newest_items)
        for item, neighbor in itertools.permutations(newest_items, 2):
            recency_weight = 0.5 ** ((1 - last_times[neighbor]) / HALF_LIFE)
            pair_weights[item, neighbor] += recency_weight / np.sqrt(len(newest_items) + 2)

    counter = CooccurrenceCounter(ITEM_COUNT, period=(0, 1))
    for chunk in range(chunk_count):
        mask = users % chunk_count == chunk
        counter.add_events(TrainingEvents(users[mask], items[mask], times[mask], None, None))
    neighbors, weights = counter.build_tables()
    for item in range(2, ITEM_COUNT):
        expected = collections.Counter()
        for neighbor, count in user_counts.items():
            divisor = (user_counts[item] + 3) ** 0.9 * (count + 3) ** 0.1
            expected[neighbor] = pair_weights[item, neighbor] / divisor
        actual = dict(zip(neighbors[item], weights[item], strict=True))
        assert actual == pytest.approx(dict(expected.most_common(NEIGHBOR_COUNT)), rel=1e-5)
