"""The items of a request's newest impressions, as further candidates and as ranking columns."""

from typing import NamedTuple

import tensorflow as tf

from tfreq.data.inputs import CANDIDATES, HISTORY, IMPRESSION_TIMES, IMPRESSIONS, NOW
from tfreq.features.funnel_features import (
    IMPRESSION_PREFIX,
    IS_IN_IMPRESSIONS,
    NEWEST_IMPRESSION_COUNT,
)
from tfreq.ranking.top_k import select_top_k
from tfreq.serving.click_signatures import compute_eligibility_mask
from tfreq.serving.context import Request, assign_oov_indices
from tfreq.serving.serving_module import ServingModule
from tfreq.tensors.rowwise import is_listed, replace_nan, to_row_pairs
from tfreq.utils.ids import PADDING

HALF_LIFE_IMPRESSIONS = 10
HALF_LIFE_SECONDS = {"1_hour": 3600, "1_day": 86_400}
COUNT_NAMES = tuple(
    f"{IMPRESSION_PREFIX}count.half_life_{name}"
    for name in (f"{HALF_LIFE_IMPRESSIONS}_impressions", *HALF_LIFE_SECONDS)
)


class _NewestImpressions(NamedTuple):
    """The raw `items` and the `times` of each user's newest impressions, newest first.

    Both are `[B, NEWEST_IMPRESSION_COUNT]`, and `items` is padded with "".
    """

    items: tf.Tensor
    times: tf.Tensor


def has_impressions(request: Request) -> bool:
    """Returns whether `request` has the user's impressions, and not only a feature of that name."""
    return IMPRESSIONS.name in request and IMPRESSION_TIMES.name in request


def select_impression_candidates(
    retrieval: ServingModule, request: Request, retrieved_items: tf.Tensor
) -> tf.Tensor:
    """Returns the raw ids `[B, NEWEST_IMPRESSION_COUNT]` of the shown items that are eligible.

    They are the distinct items of the newest impressions that pass the request's filters, as the
    model `retrieval` applies them, and that its `retrieved_items` `[B, C]` lack. "" is padding.
    """
    impression_items = _select_newest_impressions(retrieval, request).items
    row_count = tf.shape(request[HISTORY.name])[0]
    no_items = tf.fill([row_count, 1], "")
    defaults = {
        "allow": no_items,
        "block": no_items,
        "exclude_seen": tf.fill([row_count], retrieval.exclude_seen),
    }
    candidates = {CANDIDATES.name: tf.concat([retrieved_items, impression_items], axis=1)}
    mask = compute_eligibility_mask(retrieval, defaults | request | candidates)
    is_eligible = mask[:, tf.shape(retrieved_items)[1] :]
    counts = tf.fill([row_count], NEWEST_IMPRESSION_COUNT)
    return select_top_k(tf.zeros(tf.shape(impression_items)), is_eligible, counts).gather(
        impression_items, ""
    )


def compute_impression_columns(
    stage: ServingModule, request: Request, candidates: tf.Tensor
) -> Request:
    """Returns the columns `[B, C]` that count the impressions of the raw ids `candidates`, by name.

    `IS_IN_IMPRESSIONS` covers all impressions of `request`, and the counts only the newest.
    """
    newest = _select_newest_impressions(stage, request)
    raw_ids = {"candidates": candidates, "all": request[IMPRESSIONS.name], "newest": newest.items}
    catalog_indices = {name: stage.lookup_items(ids) for name, ids in raw_ids.items()}
    indices, _ = assign_oov_indices(catalog_indices, raw_ids, stage.catalog.size)
    impression_pairs = to_row_pairs(indices["all"], indices["all"] > PADDING)
    is_in_impressions = is_listed(indices["candidates"], impression_pairs)

    ages, has_age = replace_nan(tf.cast(request[NOW.name][:, None] - newest.times, tf.float32))
    positions = tf.cumsum(tf.ones_like(ages), axis=1, exclusive=True)
    weights = [0.5 ** (positions / HALF_LIFE_IMPRESSIONS)]
    for half_life in HALF_LIFE_SECONDS.values():
        weights.append(0.5 ** (tf.maximum(ages, 0) / half_life) * tf.cast(has_age, tf.float32))
    is_match = tf.equal(indices["candidates"][:, :, None], indices["newest"][:, None])
    is_match &= indices["newest"][:, None] > PADDING
    counts = tf.matmul(tf.cast(is_match, tf.float32), tf.stack(weights, axis=-1))
    count_columns = tf.unstack(tf.math.log(1 + counts), len(COUNT_NAMES), axis=-1)
    columns = dict(zip(COUNT_NAMES, count_columns, strict=True))
    return columns | {IS_IN_IMPRESSIONS: tf.cast(is_in_impressions, tf.float32)}


def _select_newest_impressions(stage: ServingModule, request: Request) -> _NewestImpressions:
    """Returns the last `NEWEST_IMPRESSION_COUNT` impressions of the sorted `request`."""
    items = request[IMPRESSIONS.name]
    row_count, length = tf.unstack(tf.shape(items), 2)
    positions = tf.cast(tf.range(length), tf.float32) + tf.zeros([row_count, 1])
    counts = tf.fill([row_count], NEWEST_IMPRESSION_COUNT)
    newest = select_top_k(positions, stage.lookup_items(items) > PADDING, counts)
    return _NewestImpressions(
        newest.gather(items, ""), newest.gather(request[IMPRESSION_TIMES.name], 0.0)
    )
