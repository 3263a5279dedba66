"""The layer that turns counts of impressions and labels into a click model's input features.

Shapes use B for requests, C for candidates, H for a user's impressions and K for count keys.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import keras
import numpy as np
from keras import ops

from tfreq.layers.ops.masking import Tensor
from tfreq.utils.count_windows import COUNT_WINDOWS
from tfreq.utils.ids import PADDING, UNKNOWN

# The half-lives of a user's decayed counts.
HALF_LIVES_SECONDS = (900.0, 43_200.0)
# An impression is long-term once its age reaches half the maximum staleness, or else this limit.
MAX_RECENT_SECONDS = 172_800.0
# A rate is smoothed towards the label's base rate by this many pseudo-impressions.
PRIOR_IMPRESSION_COUNT = 3.0
# The logarithm of the age in seconds at which recency reaches 0: about 100 days.
MAX_LOG_AGE = 16.0
# A decayed weight stays constant after this many half-lives.
MAX_HALF_LIFE_COUNT = 40.0
# This many of a user's newest impressions have features of their own.
LAST_IMPRESSION_COUNT = 3
# The value of a real-time count that is not available.
MISSING_COUNT = -1


class CountInputs(TypedDict, total=False):
    """The input of the count feature layer. Every entry but `keys` may be omitted.

    Attributes:
        keys: `[B, C, K]`, each candidate's item index, then its id for each counted feature.
        impressions: `[B, H, K]`, the keys of the user's impressions, oldest first. Item index 0 is
            padding, and may occur anywhere.
        outcomes: `[B, H, labels]`, each impression's labels, 0 or 1, with the click first.
        ages: `[B, H]`, the seconds from each impression to the request.
        has_impressions: `[B]`, 0 if the user's impressions are not available, and otherwise 1.
        staleness: `[B]`, the seconds from the snapshot to the request.
        counts: `[B, C, K, windows, 1 + labels]`, all users' counts. They replace the snapshot's.
        live: `[B, C, windows, 2]`, the item's real-time impressions and clicks, or `MISSING_COUNT`.
    """

    keys: Tensor
    impressions: Tensor
    outcomes: Tensor
    ages: Tensor
    has_impressions: Tensor
    staleness: Tensor
    counts: Tensor
    live: Tensor


class _ImpressionWeights(NamedTuple):
    """What each of a user's impressions contributes to the features. Padding contributes 0.

    Attributes:
        increments: `[B, H, user windows * (1 + labels)]`, its contribution to each count. The
            windows are long-term, all-time, and one for each of `HALF_LIVES_SECONDS`.
        recency: `[B, H]`, which falls from 4 to 0 with the logarithm of the age.
        rank_one_hot: `[B, H, LAST_IMPRESSION_COUNT]`, its rank, counted from the newest.
    """

    increments: Tensor
    recency: Tensor
    rank_one_hot: Tensor


class CountFeatureLayer(keras.layers.Layer):
    """Computes each candidate's count features from `CountInputs`. No weight is trainable.

    For each of a candidate's keys, the layer counts the user's impressions with the same value, and
    looks up all users' counts in its *snapshot*.

    A stored network has weights for each output column, so the order and the meaning of the columns
    are part of the run format. `tfreq.features.count_feature_names` lists them.

    Args:
        sizes: The row count of each key's snapshot table.
        num_labels: The number of labels of an impression, such as click and purchase.
        live: Whether the layer reads real-time counts.

    Attributes:
        tables: The snapshot, with one table `[rows, windows, 1 + labels]` for each key.
        base_rates: Each label's base rate in the training rows.
        max_staleness_seconds: The maximum staleness in training, in seconds. A larger one is
            clipped to it.
        output_width: The number of long-term features.
        recent_width: The number of recent features.
    """

    def __init__(
        self, sizes: Sequence[int], num_labels: int = 1, live: bool = False, **kwargs: Any
    ) -> None:
        # Counts and ages need more digits than bfloat16 has.
        super().__init__(**kwargs | {"dtype": "float32"})
        self.sizes = tuple(sizes)
        self.num_labels = num_labels
        self.live = live
        self.tables = [
            self._add_constant((row_count, len(COUNT_WINDOWS), 1 + num_labels), "embeddings")
            for row_count in sizes
        ]
        self.base_rates = self._add_constant((num_labels,), "rates", initial_value=0.5)
        self.max_staleness_seconds = self._add_constant((), "horizon")
        self.built = True
        long_term, recent = self.call({"keys": ops.ones((1, 1, len(sizes)), "int32")})
        self.output_width = long_term.shape[-1]
        self.recent_width = recent.shape[-1]

    def _add_constant(
        self, shape: tuple[int, ...], name: str, initial_value: float = 0.0
    ) -> keras.Variable:
        """Adds a non-trainable weight that is filled with `initial_value`."""
        initializer = keras.initializers.Constant(initial_value)
        return self.add_weight(shape, initializer, trainable=False, name=name)

    def set_snapshot(self, tables: Sequence[np.ndarray], max_staleness_seconds: float) -> None:
        """Stores a snapshot, the precomputed impression and label counts of all users, as weights.

        `tables` has one array `[ids, time windows, 1 + labels]` for the item id, and one for each
        other counted feature, such as a category. Its last axis has the impressions, then each
        label's positives. `max_staleness_seconds` is stored too. The snapshot's age, an input
        feature, is clipped to it. Half of it, at most `MAX_RECENT_SECONDS`, is the age from which a
        user's impression counts as long-term.
        """
        for table, counts in zip(self.tables, tables, strict=True):
            table.assign(counts)
        self.max_staleness_seconds.assign(max_staleness_seconds)

    def call(self, inputs: CountInputs) -> tuple[Tensor, Tensor]:
        """Computes each candidate's impression and click count features, as `(long_term, recent)`.

        Impressions and positive labels are counted for the candidate's item, and for its value of
        each other counted feature, such as its category. `long_term`
        `[batch, candidates, output_width]` encodes all users' counts and this user's, but this
        user's recent positives only for the item. `recent` `[batch, candidates, recent_width]`
        encodes this user's all-time and time-decayed counts, with the positives of every counted
        feature, and whether the newest `LAST_IMPRESSION_COUNT` impressions were clicked. Counts are
        encoded as logarithms and smoothed log odds. `long_term` also has the recency of this user's
        impressions, the age of the precomputed counts and, if `self.live` is set, the item's
        real-time counts.
        """
        inputs = self._build_default_inputs(inputs["keys"]) | inputs
        weights = self._weight_impressions(inputs)
        # Adding these `[B, C, 1]` broadcasts a request's values to its candidates.
        zeros = inputs["live"][:, :, :1, 0] * 0
        user_counts, key_recencies = self._count_matching_impressions(inputs, weights, zeros)
        long_term_counts = user_counts[:, :, :, 0]
        recent_counts = user_counts[:, :, :, 1:]
        recent_impression_counts = user_counts[:, :, :, 1:, :1]
        recent_item_counts = user_counts[:, :, 1, 1:]
        if "counts" in inputs:
            global_counts = inputs["counts"]
        else:
            global_counts = self._lookup_snapshot(inputs["keys"])

        long_term = [
            self._compute_request_features(inputs, weights)[:, None] + zeros,
            *key_recencies,
            self._encode_counts(long_term_counts),
            self._encode_counts(recent_impression_counts),
            self._encode_counts(recent_item_counts),
            self._encode_counts(global_counts),
        ]
        if self.live:
            long_term += self._compute_realtime_features(inputs["live"])
        last_clicks = ops.sum(weights.rank_one_hot * inputs["outcomes"][..., :1], axis=1)
        recent = [self._encode_counts(recent_counts), last_clicks[:, None] + zeros]
        return ops.concatenate(long_term, axis=-1), ops.concatenate(recent, axis=-1)

    def _build_default_inputs(self, keys: Tensor) -> CountInputs:
        """Returns default values for the layer's optional inputs, which mean "no data available".

        They are one padding entry as the user's past impressions, 0 for the flag `has_impressions`,
        an age of 0 for the precomputed impression and click counts, and `MISSING_COUNT` for each
        real-time count. The optional input `counts` gets no default. Only the shape of `keys`,
        `[batch, candidates, ids]`, matters.
        """
        candidate_zeros = ops.cast(keys[:, :, :1], "float32") * 0
        zeros = ops.zeros((ops.shape(keys)[0], 1))
        padding_keys = zeros[..., None] + np.zeros(len(self.sizes), "float32")
        missing_counts = np.full((len(COUNT_WINDOWS), 2), MISSING_COUNT, "float32")
        return {
            "impressions": ops.cast(padding_keys, "int32"),
            "outcomes": zeros[..., None] + np.zeros(self.num_labels, "float32"),
            "ages": zeros,
            "has_impressions": zeros[:, 0],
            "staleness": zeros[:, 0],
            "live": candidate_zeros[..., None] + missing_counts,
        }

    def _weight_impressions(self, inputs: CountInputs) -> _ImpressionWeights:
        """Computes how much each of the user's past impressions adds to the user's count features.

        The result has three tensors `[batch, impressions, ...]`, all 0 at padding:

        - `increments`: What it adds to the impression count and to each positive label's count, in
          several variants: long-term, all-time, and decayed by each of `HALF_LIVES_SECONDS`. The
          long-term variant has only the impressions whose age is at least
          `min(max_staleness_seconds / 2, MAX_RECENT_SECONDS)`.
        - `recency`: A score that falls from 4 to 0 with the logarithm of its age.
        - `rank_one_hot`: Its rank among the newest `LAST_IMPRESSION_COUNT` impressions, if any.
        """
        ages = inputs["ages"]
        mask = ops.cast(ops.not_equal(inputs["impressions"][..., 0], PADDING), "float32")
        min_long_term_age = ops.minimum(self.max_staleness_seconds / 2, MAX_RECENT_SECONDS)
        window_weights = [ops.cast(ages >= min_long_term_age, "float32"), 1.0]
        for half_life in HALF_LIVES_SECONDS:
            half_life_count = ops.minimum(ages / half_life, MAX_HALF_LIFE_COUNT)
            window_weights.append(ops.exp(half_life_count * -math.log(2)))
        events = ops.concatenate([mask[..., None], mask[..., None] * inputs["outcomes"]], axis=-1)
        increments = [(mask * weight)[..., None] * events for weight in window_weights]

        newer_count = ops.sum(mask, axis=1, keepdims=True) - ops.cumsum(mask, axis=1)
        ranks = np.arange(LAST_IMPRESSION_COUNT, dtype="float32")
        has_rank = ops.cast(ops.equal(newer_count[..., None], ranks), "float32")
        return _ImpressionWeights(
            increments=ops.concatenate(increments, axis=-1),
            recency=mask * ops.maximum(MAX_LOG_AGE - ops.log1p(ages), 0.0) / 4,
            rank_one_hot=has_rank * mask[..., None],
        )

    def _count_matching_impressions(
        self, inputs: CountInputs, weights: _ImpressionWeights, zeros: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Counts the user's past impressions and positive labels: in total, and for each candidate.

        A candidate's counts cover the impressions with the same value of a key. The K keys are the
        item id and the other counted features, such as a category. Padding and unknown ids match
        nothing. `weights` has what each impression adds to the counts of each time window. `zeros`
        `[batch, candidates, 1]` only broadcasts the totals to the candidates.

        Returns:
            The counts `[batch, candidates, 1 + K, time windows, 1 + labels]`, with the totals
            first, and for each key the recency score `[batch, candidates, 1]` of its newest match.
        """
        sums = [ops.sum(weights.increments, axis=1, keepdims=True)]
        recencies = []
        for key_index in range(len(self.sizes)):
            key = inputs["keys"][..., key_index, None]
            # Padding and the unknown id match no impression.
            key = ops.where(key > UNKNOWN, key, -1)
            impression_keys = inputs["impressions"][:, None, :, key_index]
            matches = ops.cast(ops.equal(key, impression_keys), "float32")
            sums.append(ops.matmul(matches, weights.increments))
            recencies.append(ops.max(matches * weights.recency[:, None], axis=-1, keepdims=True))
        counts = ops.stack([key_sums + zeros for key_sums in sums], axis=2)
        window_count = 2 + len(HALF_LIVES_SECONDS)
        return ops.stack(ops.split(counts, window_count, axis=-1), axis=3), recencies

    def _compute_request_features(self, inputs: CountInputs, weights: _ImpressionWeights) -> Tensor:
        """Returns the candidate-independent features `[batch, n]` of the user's past impressions.

        They are a flag for whether those impressions are available, `log1p(hours) / 2` of the age
        of the precomputed impression and click counts (clipped to `max_staleness_seconds`, and 0 if
        the flag is 0), and a recency score from `weights` for each of the user's newest
        `LAST_IMPRESSION_COUNT` impressions.
        """
        has_impressions = inputs["has_impressions"][:, None]
        staleness = ops.minimum(
            ops.maximum(inputs["staleness"][:, None], 0.0), self.max_staleness_seconds
        )
        log_staleness = has_impressions * ops.log1p(staleness / 3600) / 2
        last_recencies = ops.sum(weights.rank_one_hot * weights.recency[..., None], axis=1)
        return ops.concatenate([has_impressions, log_staleness, last_recencies], axis=-1)

    def _compute_realtime_features(self, counts: Tensor) -> list[Tensor]:
        """Returns `[availability flag, features]` for each candidate's real-time `counts`.

        `counts` is `[batch, candidates, time windows, 2]`: impressions and clicks, negative if
        missing. The flag is 1 if none is missing. The features of each time window are
        `log1p(impressions) / 2` and the smoothed log odds of a click, relative to those of the base
        rate. They are zeros where the flag is 0.
        """
        is_available = ops.cast(ops.min(counts, axis=(2, 3)) >= 0, "float32")[..., None]
        return [is_available, is_available * self._encode_counts(ops.maximum(counts, 0.0))]

    def _lookup_snapshot(self, keys: Tensor) -> Tensor:
        """Looks up each candidate in the snapshot: all users' impression and label counts.

        The snapshot is precomputed, and stored in the layer's weights. `keys`
        `[batch, candidates, K]` has the ids of the item and of the other counted features, such as
        a category. The result is `[batch, candidates, K, time windows, 1 + labels]`: the
        impressions, then each label's positives. An id beyond its table is read as `UNKNOWN`.
        """
        rows = ops.where(keys < np.array(self.sizes, "int32"), keys, UNKNOWN)
        counts = [
            ops.take(table, rows[..., key_index], axis=0)
            for key_index, table in enumerate(self.tables)
        ]
        return ops.stack(counts, axis=2)

    def _encode_counts(self, counts: Tensor) -> Tensor:
        """Encodes `counts` as features: `log1p(impressions) / 2` and each label's log odds.

        The log odds are smoothed by `PRIOR_IMPRESSION_COUNT` pseudo-impressions, and are relative
        to those of the label's base rate. The result is flattened to `[batch, candidates, n]`.

        Args:
            counts: `[B, C, ..., 1 + labels]`, the impressions and then each label's positives.
        """
        impressions = counts[..., :1]
        positives = counts[..., 1:]
        negatives = ops.maximum(impressions - positives, 0.0)
        base_rates = ops.convert_to_tensor(self.base_rates)[: positives.shape[-1]]
        log_odds = ops.log1p(positives / (PRIOR_IMPRESSION_COUNT * base_rates))
        log_odds -= ops.log1p(negatives / (PRIOR_IMPRESSION_COUNT * (1 - base_rates)))
        features = ops.concatenate([ops.log1p(impressions) / 2, log_odds], axis=-1)
        return ops.reshape(features, (*ops.shape(features)[:2], math.prod(features.shape[2:])))
