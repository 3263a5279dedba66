"""The specification of the reranker's features, in plain Python and NumPy.

A stored reranker has one weight for each feature, so their names and values are part of the run
format. The constants are repeated here on purpose: nothing is imported from tfreq.

Item index 0 is padding and 1 is the unknown item. An index beyond the catalog is an
out-of-vocabulary (OOV) id of the request, which has the catalog entry of the unknown item.
"""

import dataclasses
import math

import numpy as np

UNKNOWN_INDEX = 1
MAX_HISTORY_LENGTH = 1000
RECENT_EVENT_COUNT = 16
MIN_RETRIEVED_COUNT = 100
# In events. They weight the recent events for co-visitation and for all similarities.
RECENT_HALF_LIVES = {"short": 0.7, "long": 5}
COVISITATION_SMOOTHING = 0.003
REPEAT_COUNT_SCALE = 20
MAX_LOG_DWELL_TIME = 6
MISSING_LOGIT = -10

# A run stored without names has this column order: these, then those of each attribute, of the
# content and of the user.
CANDIDATE_FEATURE_NAMES = (
    "retrieval_logit",
    "user_item.event.count.half_life_30_events",
    "covisitation_long",
    "item.event.count.half_life_3_percent",
    "user_item.event.count.half_life_3_events",
    "user_item.event.count.half_life_300_events",
    "user_item.event.count.half_life_1_basket",
    "user_item.event.count.half_life_10_baskets",
    "user_item.event.count.half_life_30_minutes",
    "user_item.event.count.half_life_1_day",
    "user_item.event.count.half_life_14_days",
    "user_item.event.count.all_time",
    "is_repeat",
    "last_log_age_events",
    "last_log_age_baskets",
    "last_log_age_seconds",
    "mean_log_age_baskets",
    "mean_log_age_seconds",
    "total_dwell_time",
    "log_count_after_newest_item",
    "log_count_before_newest_item",
    "last_dwell_time",
    "last_is_after_newest_item",
    "last_is_before_newest_item",
    "covisitation_short",
    "is_retrievable",
    "has_embedding",
    "item.event.count.all_time",
    "item.event.count.half_life_10_percent",
    "item.event.count.half_life_1_percent",
    "item.event.count_per_user.all_time",
    "embedding_similarity_short",
    "embedding_similarity_long",
)
CONTENT_FEATURE_NAMES = (
    "content_similarity_short",
    "content_similarity_long",
    "content_near_duplicate_short",
    "content_near_duplicate_long",
    "max_content_similarity",
)
USER_FEATURE_NAMES = (
    "user.event.count.all_time",
    "distinct_item_fraction",
    "log_basket_count",
    "log_seconds_since_last_event",
    "has_timestamps",
    "log_last_time_delta",
    "log_newest_item_count",
    "has_request_time",
)
# The columns of `statistics` in memory.npz. The half-lives are fractions of the training period.
ITEM_STATISTIC_NAMES = (
    "item.event.count.all_time",
    "item.event.count.half_life_10_percent",
    "item.event.count.half_life_3_percent",
    "item.event.count.half_life_1_percent",
    "item.event.count_per_user.all_time",
)


@dataclasses.dataclass
class Item:
    """One catalog entry.

    Attributes:
        embedding: The vector that retrieval scores, or None if the item is not retrievable.
        has_embedding: Whether it has its own row in the embedding table, and not only attributes.
        attributes: The value of each single-valued categorical attribute, or None if unknown.
        content_vectors: One vector for each text or vector feature, all zeros if it is missing.
        statistics: The values of `ITEM_STATISTIC_NAMES`.
        covisitation_weights: The weight of each co-visitation neighbor, by item index.
        is_popular: Whether it is a candidate of every request.
    """

    embedding: np.ndarray | None
    has_embedding: bool
    attributes: dict[str, int | None]
    content_vectors: list[np.ndarray]
    statistics: dict[str, float]
    covisitation_weights: dict[int, float]
    is_popular: bool


@dataclasses.dataclass
class Request:
    """One user's request. `history` and `times` are oldest first, and NaN is an unknown time."""

    user_embedding: np.ndarray
    history: list[int]
    times: list[float]
    now: float
    k: int = 10
    excluded: frozenset[int] = frozenset()


@dataclasses.dataclass
class Event:
    """One event of a history. All ages are 0 for the newest event, except `age_seconds`.

    Attributes:
        age_baskets: Events of one second are a basket. Without timestamps, each event is one.
        age_seconds: Until `now`, or else until the newest event. It is 0 without timestamps.
        dwell_seconds: Until the next event. It is 0 for the newest event, also with `now`.
        is_after_newest_item: Whether the event just before it has the history's newest item.
        is_before_newest_item: Whether the event just after it has that item.
    """

    item_index: int
    age_events: int
    age_baskets: int
    age_seconds: float
    dwell_seconds: float
    is_after_newest_item: bool
    is_before_newest_item: bool


def list_feature_names(attribute_names, has_content):
    """Returns the names of all features, in stored column order."""
    names = list(CANDIDATE_FEATURE_NAMES)
    for attribute in attribute_names:
        names.append(f"attribute_similarity_{attribute}_short")
        names.append(f"attribute_similarity_{attribute}_long")
    if has_content:
        names.extend(CONTENT_FEATURE_NAMES)
    names.extend(USER_FEATURE_NAMES)
    return names


def compute_features(catalog, request):
    """Returns the features of each candidate, as `{item index: {feature name: value}}`.

    Args:
        catalog: An `Item` for each item index.
        request: A `Request`. Its excluded items are only left out of retrieval.
    """
    events = build_events(request)
    recent_items = [get_item(catalog, event.item_index) for event in events[:RECENT_EVENT_COUNT]]
    history_indices = {event.item_index for event in events} - {UNKNOWN_INDEX}
    heuristic_indices = {index for index, item in enumerate(catalog) if item.is_popular}
    for item in recent_items:
        heuristic_indices.update(item.covisitation_weights)
    reference_items = [catalog[index] for index in heuristic_indices - history_indices]
    log_normalizer = compute_log_normalizer(reference_items, request.user_embedding)
    user_features = compute_user_features(request, events)

    features_by_index = {}
    for index in history_indices | heuristic_indices | retrieve_top_items(catalog, request):
        item = get_item(catalog, index)
        item_events = [event for event in events if event.item_index == index]
        features_by_index[index] = {
            **item.statistics,
            **user_features,
            **compute_retrieval_features(item, request.user_embedding, log_normalizer),
            **compute_repeat_features(item_events, has_timestamps(request)),
            **compute_covisitation_features(index, recent_items),
            **compute_embedding_similarities(item, recent_items),
            **compute_attribute_similarities(item, recent_items),
            **compute_content_similarities(item, recent_items),
        }
    return features_by_index


def get_item(catalog, index):
    """Returns the catalog entry of `index`, which is that of the unknown item for an OOV index."""
    return catalog[index if index < len(catalog) else UNKNOWN_INDEX]


def retrieve_top_items(catalog, request):
    """Returns the indices of the items with the highest dot products, apart from excluded ones."""
    logits = {}
    for index, item in enumerate(catalog):
        if item.embedding is not None and index not in request.excluded:
            logits[index] = request.user_embedding @ item.embedding
    ranked_indices = sorted(logits, key=logits.get, reverse=True)
    return set(ranked_indices[: max(request.k, MIN_RETRIEVED_COUNT)])


def has_timestamps(request):
    """Returns whether the history has timestamps. One unknown time discards all of them."""
    times = request.times[-MAX_HISTORY_LENGTH:]
    return bool(times) and not any(math.isnan(time) for time in times)


def has_request_time(request):
    """Returns whether the request has a time, which counts only beside timestamps."""
    return has_timestamps(request) and not math.isnan(request.now)


def build_events(request):
    """Returns the newest `MAX_HISTORY_LENGTH` events, newest first, with times in whole seconds."""
    indices = request.history[-MAX_HISTORY_LENGTH:][::-1]
    is_timed = has_timestamps(request)
    times = [0] * len(indices)
    if is_timed:
        times = [math.floor(time) for time in request.times[-MAX_HISTORY_LENGTH:][::-1]]
    now = max(times, default=0)
    if has_request_time(request):
        now = max(now, math.floor(request.now))

    events = []
    age_baskets = 0
    for age, index in enumerate(indices):
        has_next = age > 0
        has_previous = age + 1 < len(indices)
        dwell_seconds = times[age - 1] - times[age] if has_next else 0
        if has_next and (dwell_seconds > 0 or not is_timed):
            age_baskets += 1
        event = Event(
            item_index=index,
            age_events=age,
            age_baskets=age_baskets,
            age_seconds=now - times[age],
            dwell_seconds=dwell_seconds,
            is_after_newest_item=has_previous and indices[age + 1] == indices[0],
            is_before_newest_item=has_next and indices[age - 1] == indices[0],
        )
        events.append(event)
    return events


def compute_user_features(request, events):
    """Returns the features that all candidates of a request share."""
    indices = [event.item_index for event in events]
    distinct_count = len(set(indices) - {UNKNOWN_INDEX})
    basket_count = len({event.age_baskets for event in events})
    return {
        "user.event.count.all_time": math.log1p(len(events)),
        "distinct_item_fraction": (distinct_count + 2) / (len(events) + 2),
        "log_basket_count": math.log(basket_count) if events else 0,
        "log_seconds_since_last_event": math.log1p(events[0].age_seconds) if events else 0,
        "has_timestamps": has_timestamps(request),
        "log_last_time_delta": math.log1p(events[1].dwell_seconds) if len(events) > 1 else 0,
        "log_newest_item_count": math.log1p(indices.count(indices[0])) if events else 0,
        "has_request_time": has_request_time(request),
    }


def compute_log_normalizer(reference_items, user_embedding):
    """Returns the log-sum-exp of a logit of 0 and those of the retrievable `reference_items`.

    These are the popular items and co-visitation neighbors that are not in the history, so they
    depend on neither k nor a filter.
    """
    embeddings = [item.embedding for item in reference_items if item.embedding is not None]
    return math.log1p(sum(math.exp(user_embedding @ embedding) for embedding in embeddings))


def compute_retrieval_features(item, user_embedding, log_normalizer):
    """Returns the network's normalized logit, and whether the network knows `item`."""
    is_retrievable = item.embedding is not None
    logit = user_embedding @ item.embedding - log_normalizer if is_retrievable else MISSING_LOGIT
    return {
        "retrieval_logit": logit,
        "is_retrievable": is_retrievable,
        "has_embedding": item.has_embedding,
    }


def compute_repeat_features(item_events, is_timed):
    """Returns the features of a candidate's `item_events`, newest first. All are 0 without any."""
    ages = {
        "events": [event.age_events for event in item_events],
        "baskets": [event.age_baskets for event in item_events],
        "seconds": [event.age_seconds for event in item_events],
    }
    features = {
        "is_repeat": bool(item_events),
        "user_item.event.count.all_time": math.log1p(REPEAT_COUNT_SCALE * len(item_events)),
    }
    for name, unit, half_life in [
        ("3_events", "events", 3),
        ("30_events", "events", 30),
        ("300_events", "events", 300),
        ("1_basket", "baskets", 1),
        ("10_baskets", "baskets", 10),
        ("30_minutes", "seconds", 30 * 60),
        ("1_day", "seconds", 86_400),
        ("14_days", "seconds", 14 * 86_400),
    ]:
        count = sum(0.5 ** (age / half_life) for age in ages[unit])
        if unit == "seconds" and not is_timed:
            count = 0
        features[f"user_item.event.count.half_life_{name}"] = math.log1p(REPEAT_COUNT_SCALE * count)

    log_ages = {unit: [math.log1p(age) for age in ages[unit]] for unit in ages}
    for unit in "events", "baskets", "seconds":
        features[f"last_log_age_{unit}"] = log_ages[unit][0] if item_events else 0
    for unit in "baskets", "seconds":
        features[f"mean_log_age_{unit}"] = np.mean(log_ages[unit]) if item_events else 0

    dwell_times = [
        min(math.log1p(event.dwell_seconds), MAX_LOG_DWELL_TIME) for event in item_events
    ]
    is_after = [event.is_after_newest_item for event in item_events]
    is_before = [event.is_before_newest_item for event in item_events]
    return features | {
        "total_dwell_time": math.log1p(sum(dwell_times)),
        "log_count_after_newest_item": math.log1p(sum(is_after)),
        "log_count_before_newest_item": math.log1p(sum(is_before)),
        "last_dwell_time": dwell_times[0] if item_events else 0,
        "last_is_after_newest_item": is_after[0] if item_events else 0,
        "last_is_before_newest_item": is_before[0] if item_events else 0,
    }


def compute_decayed_sums(name, values):
    """Returns `name`_short and `name`_long: weighted sums of the recent events' `values`."""
    sums = {}
    for suffix, half_life in RECENT_HALF_LIVES.items():
        weighted_values = [0.5 ** (age / half_life) * value for age, value in enumerate(values)]
        sums[f"{name}_{suffix}"] = sum(weighted_values)
    return sums


def compute_covisitation_features(index, recent_items):
    """Returns the logs of the decayed weights of item `index` as a recent item's neighbor."""
    weights = [item.covisitation_weights.get(index, 0) for item in recent_items]
    sums = compute_decayed_sums("covisitation", weights)
    return {name: math.log(total + COVISITATION_SMOOTHING) for name, total in sums.items()}


def normalize_vector(vector):
    """Returns `vector` with length 1, unless it is all zeros."""
    return vector / (np.linalg.norm(vector) or 1)


def compute_embedding_similarities(item, recent_items):
    """Returns the cosines with the recent profiles, which are decayed sums of unit embeddings."""
    directions = [
        0 if recent.embedding is None else normalize_vector(recent.embedding)
        for recent in recent_items
    ]
    features = {}
    for name, profile in compute_decayed_sums("embedding_similarity", directions).items():
        features[name] = 0
        if item.embedding is not None and np.any(profile):
            features[name] = normalize_vector(item.embedding) @ normalize_vector(profile)
    return features


def compute_attribute_similarities(item, recent_items):
    """Returns decayed counts of the recent events with the same, known value of each attribute."""
    features = {}
    for name, value in item.attributes.items():
        matches = [value is not None and value == other.attributes[name] for other in recent_items]
        features |= compute_decayed_sums(f"attribute_similarity_{name}", matches)
    return features


def concatenate_content(item):
    """Returns one unit vector for all content features of `item`, in which each counts equally."""
    unit_vectors = [normalize_vector(vector) for vector in item.content_vectors]
    return normalize_vector(np.concatenate(unit_vectors))


def compute_content_similarities(item, recent_items):
    """Returns aggregates of the content cosines between `item` and the recent events."""
    if not item.content_vectors:
        return {}
    content = concatenate_content(item)
    cosines = [content @ concatenate_content(recent) for recent in recent_items]
    near_duplicate_scores = [max(cosine, 0) ** 4 for cosine in cosines]
    # Padding has cosine 0, so the maximum is negative only if there are enough recent events.
    padding = [0] * (RECENT_EVENT_COUNT - len(cosines))
    return {
        **compute_decayed_sums("content_similarity", cosines),
        **compute_decayed_sums("content_near_duplicate", near_duplicate_scores),
        "max_content_similarity": max(cosines + padding),
    }
