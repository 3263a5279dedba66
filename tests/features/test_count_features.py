"""Each named column of the count feature layer has the value that the reference computes."""

import numpy as np
import pytest

from tests.features import count_features_reference as reference
from tfreq.features.count_feature_names import build_count_feature_names
from tfreq.layers.common.count_features import CountFeatureLayer

TABLE_SIZES = {"item": 6, "category": 4, "device": 5}
BASE_RATES = {"click": 0.3, "like": 0.08, "purchase": 0.01}
CANDIDATE_COUNT = 8
IMPRESSION_COUNTS = (0, 1, 2, 3, 12, 40)
PADDED_LENGTH = 45
# These include both thresholds of a long-term outcome, and an age beyond the recency's range.
AGES_SECONDS = (0, 30, 900, 4999, 5000, 40_000, 172_799, 172_800, 900_000, 20_000_000)


def generate_counts(rng, labels):
    """Returns random `Counts` by window. A label may have more positives than impressions."""
    counts_by_window = {}
    for window in reference.WINDOW_NAMES:
        impressions = rng.choice([0, 1, 7.5, 300, 2_000_000])
        positives = {label: impressions * rng.choice([0, 0.125, 0.5, 1.25]) for label in labels}
        counts_by_window[window] = reference.Counts(impressions, positives)
    return counts_by_window


def generate_snapshot(rng, key_count, label_count, max_staleness_seconds):
    """Returns a snapshot with random counts."""
    base_rates = dict(list(BASE_RATES.items())[:label_count])
    tables = {}
    for key_name, size in list(TABLE_SIZES.items())[:key_count]:
        tables[key_name] = [generate_counts(rng, base_rates) for _ in range(size)]
    return reference.Snapshot(tables, base_rates, max_staleness_seconds)


def generate_keys(rng, snapshot):
    """Returns keys that may be unknown or OOV. A feature may be padding, as an empty list is."""
    keys = {name: int(rng.integers(len(table))) for name, table in snapshot.tables.items()}
    keys["item"] = int(rng.integers(reference.UNKNOWN_INDEX, TABLE_SIZES["item"] + 2))
    return keys


def generate_request(rng, snapshot, impression_count):
    """Returns a request with random impressions and a random staleness."""
    impressions = []
    for age_seconds in sorted(rng.choice(AGES_SECONDS, impression_count), reverse=True):
        outcomes = {label: int(rng.integers(2)) for label in snapshot.base_rates}
        impressions.append(
            reference.Impression(generate_keys(rng, snapshot), outcomes, age_seconds)
        )
    staleness_seconds = rng.choice([-50, 700, 9000, 5_000_000])
    return reference.Request(impressions, True, staleness_seconds)


def generate_candidates(rng, snapshot, has_global_counts=False, has_realtime_counts=False):
    """Returns random candidates, of which some lack the real-time counts."""
    candidates = []
    for _ in range(CANDIDATE_COUNT):
        candidate = reference.Candidate(generate_keys(rng, snapshot))
        if has_global_counts:
            candidate.global_counts = {
                name: generate_counts(rng, snapshot.base_rates) for name in snapshot.tables
            }
        if has_realtime_counts and rng.random() < 0.7:
            candidate.realtime_counts = generate_counts(rng, ["click"])
        candidates.append(candidate)
    return candidates


def stack_counts(counts_by_window):
    """Returns an array of shape `[windows, 1 + labels]`."""
    rows = [
        [counts.impressions, *counts.positives.values()] for counts in counts_by_window.values()
    ]
    return np.float32(rows)


def build_layer(snapshot, use_realtime_counts):
    """Returns a count feature layer that stores `snapshot`."""
    tables = [np.stack([stack_counts(row) for row in table]) for table in snapshot.tables.values()]
    sizes = [len(table) for table in tables]
    layer = CountFeatureLayer(sizes, num_labels=len(snapshot.base_rates), live=use_realtime_counts)
    layer.set_snapshot(tables, max_staleness_seconds=snapshot.max_staleness_seconds)
    layer.base_rates.assign(list(snapshot.base_rates.values()))
    return layer


def build_request_inputs(rng, snapshot, request):
    """Returns the inputs of one user, with padding at random indices that has arbitrary values."""
    keys = np.full((PADDED_LENGTH, len(snapshot.tables)), 2, "int32")
    keys[:, 0] = 0
    outcomes = np.ones((PADDED_LENGTH, len(snapshot.base_rates)), "float32")
    ages = np.full(PADDED_LENGTH, 10, "float32")
    indices = sorted(rng.choice(PADDED_LENGTH, len(request.impressions), replace=False))
    for index, impression in zip(indices, request.impressions, strict=True):
        keys[index] = list(impression.keys.values())
        outcomes[index] = list(impression.outcomes.values())
        ages[index] = impression.age_seconds
    return {
        "impressions": keys,
        "outcomes": outcomes,
        "ages": ages,
        "has_impressions": np.float32(request.has_impressions),
        "staleness": np.float32(request.staleness_seconds),
    }


def build_candidate_inputs(rng, candidate):
    """Returns the inputs of one candidate. Missing real-time counts lack one of eight values."""
    inputs = {"keys": np.int32(list(candidate.keys.values()))}
    if candidate.global_counts is not None:
        inputs["counts"] = np.stack(
            [stack_counts(counts) for counts in candidate.global_counts.values()]
        )
    if candidate.realtime_counts is not None:
        inputs["live"] = stack_counts(candidate.realtime_counts)
    else:
        inputs["live"] = np.full((len(reference.WINDOW_NAMES), 2), 5, "float32")
        inputs["live"].flat[rng.integers(inputs["live"].size)] = -1
    return inputs


def stack_inputs(rows):
    """Stacks dicts of arrays along a new first axis."""
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def assert_outputs_match(layer, inputs, snapshot, requests, candidate_lists):
    """Compares both outputs of `layer` with the reference, for each request and candidate."""
    names = build_count_feature_names(list(snapshot.tables), list(snapshot.base_rates), layer.live)
    features = np.concatenate(layer(inputs), axis=-1)
    for row, request in enumerate(requests):
        for column, candidate in enumerate(candidate_lists[row]):
            long_term = reference.compute_long_term_features(
                snapshot, request, candidate, use_realtime_counts=layer.live
            )
            recent = reference.compute_recent_features(snapshot, request, candidate)
            expected = {f"long_term.{name}": float(value) for name, value in long_term.items()}
            expected |= {f"recent.{name}": float(value) for name, value in recent.items()}
            assert layer.output_width == len(long_term)
            assert names == list(expected)
            actual = dict(zip(names, features[row, column].tolist(), strict=True))
            assert actual == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("max_staleness_seconds", [10_000, 1_000_000])
@pytest.mark.parametrize(
    ("key_count", "label_count", "use_realtime_counts", "has_global_counts"),
    [(1, 1, False, False), (3, 1, True, False), (2, 3, True, False), (3, 2, False, True)],
    ids=["item_only", "realtime", "three_labels", "training_counts"],
)
def test_features_match_reference(
    key_count, label_count, use_realtime_counts, has_global_counts, max_staleness_seconds
):
    rng = np.random.default_rng(0)
    snapshot = generate_snapshot(rng, key_count, label_count, max_staleness_seconds)
    requests = [generate_request(rng, snapshot, count) for count in IMPRESSION_COUNTS]
    requests.append(reference.Request([], has_impressions=False, staleness_seconds=700))
    candidate_lists = []
    rows = []
    for request in requests:
        candidates = generate_candidates(rng, snapshot, has_global_counts, use_realtime_counts)
        candidate_lists.append(candidates)
        candidate_inputs = stack_inputs(
            [build_candidate_inputs(rng, candidate) for candidate in candidates]
        )
        rows.append(candidate_inputs | build_request_inputs(rng, snapshot, request))
    layer = build_layer(snapshot, use_realtime_counts)
    assert_outputs_match(layer, stack_inputs(rows), snapshot, requests, candidate_lists)


def test_omitted_inputs_count_as_missing():
    rng = np.random.default_rng(1)
    snapshot = generate_snapshot(rng, key_count=3, label_count=2, max_staleness_seconds=10_000)
    request = reference.Request([], has_impressions=False, staleness_seconds=0)
    candidates = generate_candidates(rng, snapshot)
    inputs = {"keys": np.int32([[list(candidate.keys.values()) for candidate in candidates]])}
    layer = build_layer(snapshot, use_realtime_counts=True)
    assert_outputs_match(layer, inputs, snapshot, [request], [candidates])
