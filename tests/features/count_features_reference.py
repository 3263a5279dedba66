"""The specification of a click model's count features, in plain Python.

A stored network has weights for each feature, so their order and values are part of the run format.
Each function returns `{feature name: value}`, in stored column order. The names and the constants
are repeated here on purpose: nothing is imported from tfreq.

A candidate and an impression have *keys*: a dict of the item index, under "item", and then of the
value index of each counted feature. Index 0 is padding and 1 is unknown.
"""

import dataclasses
import math

UNKNOWN_INDEX = 1
WINDOW_NAMES = ("last_10_minutes", "last_1_hour", "last_1_day", "all_time")
# In seconds. They weight the user's impressions by age.
HALF_LIVES = {"all_time": math.inf, "half_life_15_minutes": 900, "half_life_12_hours": 43_200}
MAX_RECENT_SECONDS = 2 * 86_400
PRIOR_IMPRESSION_COUNT = 3
MAX_LOG_AGE = 16
LAST_IMPRESSION_COUNT = 3


@dataclasses.dataclass
class Counts:
    """A possibly weighted number of impressions, and of the positive outcomes of each label."""

    impressions: float
    positives: dict[str, float]


@dataclasses.dataclass
class Snapshot:
    """What the model stores.

    Attributes:
        tables: All users' `Counts`, as `tables[key name][value index][window name]`.
        base_rates: The positive rate of each label in the training rows. The first is "click".
        max_staleness_seconds: The largest age of a snapshot that training has sampled.
    """

    tables: dict[str, list[dict[str, Counts]]]
    base_rates: dict[str, float]
    max_staleness_seconds: float


@dataclasses.dataclass
class Impression:
    """One impression of the user, with its outcomes by label name."""

    keys: dict[str, int]
    outcomes: dict[str, int]
    age_seconds: float


@dataclasses.dataclass
class Request:
    """The inputs of one user, with `impressions` oldest first and the age of the snapshot."""

    impressions: list[Impression]
    has_impressions: bool
    staleness_seconds: float


@dataclasses.dataclass
class Candidate:
    """One candidate's inputs. Both kinds of counts are by window name.

    Attributes:
        global_counts: By key name. Training passes these in place of the snapshot's.
        realtime_counts: The item's current impressions and clicks, or None if any is missing.
    """

    keys: dict[str, int]
    global_counts: dict[str, dict[str, Counts]] | None = None
    realtime_counts: dict[str, Counts] | None = None


def compute_long_term_features(snapshot, request, candidate, use_realtime_counts):
    """Returns the first output, which every tower reads.

    It has the user's recent outcomes only for the candidate's own item.
    """
    base_rates = snapshot.base_rates
    staleness_seconds = min(max(request.staleness_seconds, 0), snapshot.max_staleness_seconds)
    log_staleness = math.log1p(staleness_seconds / 3600) / 2
    features = {
        "user.impression.is_available.all_time": request.has_impressions,
        "snapshot.impression.age_seconds.all_time": log_staleness if request.has_impressions else 0,
    }
    for rank, impression in list_last_impressions(request):
        features[f"user.impression.recency.newest_{rank}"] = compute_recency(impression)

    groups = group_impressions(request, candidate)
    for key_name in candidate.keys:
        recencies = [compute_recency(impression) for impression in groups[f"user_{key_name}"]]
        features[f"user_{key_name}.impression.recency.all_time"] = max(recencies, default=0)

    min_age_seconds = min(snapshot.max_staleness_seconds / 2, MAX_RECENT_SECONDS)
    for group_name, impressions in groups.items():
        old_impressions = [
            impression for impression in impressions if impression.age_seconds >= min_age_seconds
        ]
        counts = count_impressions(old_impressions, base_rates, half_life=math.inf)
        features |= encode_counts(group_name, "excluding_recent", counts, base_rates)

    for group_name, impressions in groups.items():
        for decay_name, half_life in HALF_LIVES.items():
            counts = count_impressions(impressions, labels=[], half_life=half_life)
            features |= encode_counts(group_name, decay_name, counts, base_rates)

    # The impression counts of this block repeat those of "user_item" in the previous block.
    for decay_name, half_life in HALF_LIVES.items():
        counts = count_impressions(groups["user_item"], base_rates, half_life)
        features |= encode_counts("user_item", decay_name, counts, base_rates, "repeat_count")

    for key_name in candidate.keys:
        counts_by_window = get_global_counts(snapshot, candidate, key_name)
        for window in WINDOW_NAMES:
            features |= encode_counts(key_name, window, counts_by_window[window], base_rates)

    if use_realtime_counts:
        is_available = candidate.realtime_counts is not None
        features["realtime_item.impression.is_available.all_time"] = is_available
        for window in WINDOW_NAMES:
            counts = Counts(impressions=0, positives={"click": 0})
            if is_available:
                counts = candidate.realtime_counts[window]
            features |= encode_counts("realtime_item", window, counts, base_rates)
    return features


def compute_recent_features(snapshot, request, candidate):
    """Returns the second output, which only the recent feedback tower reads.

    Its counts cover all of the user's impressions, and not only the recent ones.
    """
    features = {}
    for group_name, impressions in group_impressions(request, candidate).items():
        for decay_name, half_life in HALF_LIVES.items():
            counts = count_impressions(impressions, snapshot.base_rates, half_life)
            features |= encode_counts(group_name, decay_name, counts, snapshot.base_rates)
    for rank, impression in list_last_impressions(request):
        click = impression.outcomes["click"] if impression else 0
        features[f"user.click.count.newest_{rank}"] = click
    return features


def list_last_impressions(request):
    """Returns pairs of a rank, 1 for the newest, and that impression, or None if there is none."""
    newest_first = request.impressions[::-1] + [None] * LAST_IMPRESSION_COUNT
    return list(enumerate(newest_first[:LAST_IMPRESSION_COUNT], start=1))


def group_impressions(request, candidate):
    """Returns all of the user's impressions, and those that share each key with `candidate`.

    An OOV index matches itself, but the unknown index and padding match nothing.
    """
    groups = {"user": request.impressions}
    for key_name, index in candidate.keys.items():
        matches = [
            impression for impression in request.impressions if impression.keys[key_name] == index
        ]
        groups[f"user_{key_name}"] = matches if index > UNKNOWN_INDEX else []
    return groups


def get_global_counts(snapshot, candidate, key_name):
    """Returns all users' counts by window. An OOV index has those of the unknown index."""
    if candidate.global_counts is not None:
        return candidate.global_counts[key_name]
    table = snapshot.tables[key_name]
    index = candidate.keys[key_name]
    return table[index if index < len(table) else UNKNOWN_INDEX]


def compute_recency(impression):
    """Returns 4 at age 0, falling to 0 at about 100 days. Without an impression it is 0."""
    if impression is None:
        return 0
    return max(MAX_LOG_AGE - math.log1p(impression.age_seconds), 0) / 4


def count_impressions(impressions, labels, half_life):
    """Returns the `Counts` of `impressions`, whose weights halve every `half_life` seconds."""
    counts = Counts(impressions=0, positives=dict.fromkeys(labels, 0))
    for impression in impressions:
        weight = 0.5 ** (impression.age_seconds / half_life)
        counts.impressions += weight
        for label in labels:
            counts.positives[label] += weight * impression.outcomes[label]
    return counts


def encode_counts(key_name, window, counts, base_rates, count_name="count"):
    """Returns the scaled log count, and each label's smoothed log odds minus its base log odds."""
    features = {f"{key_name}.impression.{count_name}.{window}": math.log1p(counts.impressions) / 2}
    for label, positives in counts.positives.items():
        base_rate = base_rates[label]
        negatives = max(counts.impressions - positives, 0)
        smoothed_positives = positives + PRIOR_IMPRESSION_COUNT * base_rate
        smoothed_negatives = negatives + PRIOR_IMPRESSION_COUNT * (1 - base_rate)
        odds = smoothed_positives / smoothed_negatives
        base_odds = base_rate / (1 - base_rate)
        features[f"{key_name}.{label}.log_odds.{window}"] = math.log(odds / base_odds)
    return features
