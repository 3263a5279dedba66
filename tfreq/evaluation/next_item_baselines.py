"""Heuristic next-item baselines. A trained model has to beat them to be worth serving.

The statistics come from the rows that the model trains on, and each sample's history is read as the
model reads it. Where a baseline has a half-life, validation samples choose it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfreq.data.examples.recency import POPULARITY_HALF_LIVES
from tfreq.data.examples.samples import Samples, expand_ranges
from tfreq.data.log import Split
from tfreq.features.item_statistics import SparseMatrix
from tfreq.metrics.scores import compute_rank_gains
from tfreq.retrieval.filters import EligibilityFilter
from tfreq.tasks.next_item.baskets import find_basket_boundaries
from tfreq.tasks.next_item.task import NextItemTask

# The half-lives of a history's events that are tried, in events.
HISTORY_HALF_LIVES = (3, 30, 300)
COVISITATION_HALF_LIVES = (1, 5, 50)
# The number of newest events that each baseline reads.
MAX_HISTORY_EVENTS = 1000
MAX_COVISITATION_EVENTS = 30
# These bound the time and the memory, whatever the size of the log.
MAX_VALIDATION_SAMPLES = 3000
CHUNK_SAMPLE_COUNT = 2048
# Popular items with a negligible score fill up a short list and break ties.
FALLBACK_ITEM_COUNT = 100
FALLBACK_SCORE = 1e-30


class Baseline(NamedTuple):
    """A heuristic with its variants.

    Attributes:
        rank_targets: Returns the rank of each sample's target, given the samples and a half-life.
        half_lives: The variants that validation chooses among.
        by_value: Whether it chooses by the value of the hits, and not by NDCG.
    """

    rank_targets: Callable[[Samples, Any], np.ndarray]
    half_lives: Sequence[float | None]
    by_value: bool = False


def compute_recency_weights(
    starts: np.ndarray, ends: np.ndarray, max_events: int, half_life: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the newest `max_events` positions of each range, their range indices and weights.

    A weight is 1 for the newest position of a range, and halves every `half_life` positions.
    """
    starts = np.maximum(starts, ends - max_events)
    positions = expand_ranges(starts, ends)
    range_indices = np.repeat(np.arange(len(starts)), ends - starts)
    ages = ends[range_indices] - 1 - positions
    return positions, range_indices, 0.5 ** np.minimum(ages / half_life, 60)


class HeuristicBaselines:
    """Ranks each target by popularity, by the user's history and by co-visitation.

    A rank counts from 1 and is exact up to `max_rank`. A tie counts against the target.
    """

    def __init__(self, task: NextItemTask, max_rank: int) -> None:
        self._predictor = task.create_predictor()
        self._dataset = task.dataset
        self._statistics = task.item_statistics
        self._max_rank = max_rank
        validation_samples = task.splits[Split.VALID]
        order = np.random.default_rng(0).permutation(len(validation_samples))
        self._validation_samples = validation_samples[order[:MAX_VALIDATION_SAMPLES]]

    def list_baselines(self) -> dict[str, Baseline]:
        """Lists popularity, time-decayed popularity, the user's history and co-visitation.

        The second needs a log with times.
        """
        baselines = {
            "popularity": Baseline(lambda samples, _: self.rank_by_popularity(samples), [None])
        }
        if self._statistics.has_times:
            baselines["recent popularity"] = Baseline(
                self.rank_by_recent_popularity, POPULARITY_HALF_LIVES
            )
        baselines["own history"] = Baseline(self.rank_by_history, HISTORY_HALF_LIVES)
        baselines["co-visitation"] = Baseline(self.rank_by_covisitation, COVISITATION_HALF_LIVES)
        return baselines

    def rank_targets(self, samples: Samples) -> dict[str, np.ndarray]:
        """Returns the rank `[n]` that each heuristic gives to each sample's target, by its name.

        The half-lives are chosen on validation samples. A rank counts from 1, and is exact only up
        to `max_rank`, the largest metric cutoff.
        """
        return {
            name: baseline.rank_targets(samples, self._best_half_lives[name])
            for name, baseline in self.list_baselines().items()
        }

    def compute_chance_gains(self, samples: Samples, rank_gains: np.ndarray) -> np.ndarray:
        """Computes each sample's expected gain `[n]` if the eligible items are in a random order.

        `rank_gains` has the gain of each rank from 1, and later ranks gain 0. Eligible items are
        those that the model can recommend, without seen ones if it excludes them.
        """
        is_recommendable = self._dataset.schema.catalog.is_recommendable
        item_counts = np.full(len(samples), is_recommendable.sum())
        is_eligible = is_recommendable[samples.target]
        if self._predictor.exclude_seen:
            for index, start in enumerate(self._predictor.find_exclusion_starts(samples)):
                seen_items = np.unique(self._dataset.events.items[start : samples.end[index]])
                item_counts[index] -= is_recommendable[seen_items].sum()
                is_eligible[index] &= samples.target[index] not in seen_items
        gain_sums = np.cumulative_sum(rank_gains, include_initial=True)
        total_gains = gain_sums[np.minimum(item_counts, len(rank_gains))]
        return total_gains / np.maximum(item_counts, 1) * is_eligible

    def find_repeats(self, samples: Samples) -> np.ndarray:
        """Returns whether each sample's target occurs in its history, `[n]`."""
        items = self._dataset.events.items
        stride = len(items) + 1
        # Each key combines an event's item with its position, so that one search finds both.
        event_keys = np.sort(items.astype("int64") * stride + np.arange(len(items)))
        target_keys = samples.target.astype("int64") * stride
        range_starts = np.searchsorted(event_keys, target_keys + samples.start)
        range_ends = np.searchsorted(event_keys, target_keys + samples.end)
        return range_ends > range_starts

    def rank_by_popularity(self, samples: Samples) -> np.ndarray:
        """Returns the rank `[n]` of each sample's target when items are sorted by training clicks.

        Items that the network cannot recommend are excluded, and so are the user's history items if
        the model excludes them. An excluded target has an infinite rank. A rank above the largest
        metric cutoff is only an upper bound.
        """
        is_recommendable = self._dataset.schema.catalog.is_recommendable
        item_scores = np.where(is_recommendable, self._get_item_counts(None), -1)
        return self._rank_by_item_scores(samples, item_scores)

    def rank_by_recent_popularity(self, samples: Samples, half_life: float) -> np.ndarray:
        """Returns the rank `[n]` of each sample's target by time-decayed training clicks.

        `half_life` is one of `POPULARITY_HALF_LIVES`, a fraction of the training data's time span.
        A target with a count of 0 has an infinite rank, as has one in the user's history if the
        model excludes those. A rank above the largest metric cutoff is only an upper bound.
        """
        counts = self._get_item_counts(half_life)
        return self._rank_by_item_scores(samples, np.where(counts > 0, counts, -1))

    def rank_by_history(self, samples: Samples, half_life: float) -> np.ndarray:
        """Returns the rank `[n]` of each sample's target by the item counts in its history.

        The newest `MAX_HISTORY_EVENTS` events count, with a weight that halves every `half_life`
        events. Popularity breaks ties. Items of the history are ranked even if the model excludes
        them.
        """

        def compute_scores(rows: Samples) -> SparseMatrix:
            """Computes `[samples, items]`: each item's recency-weighted count in each history."""
            return self._build_history_matrix(rows, MAX_HISTORY_EVENTS, half_life)

        return self._rank_by_sparse_scores(samples, compute_scores, exclude_seen=False)

    def rank_by_covisitation(self, samples: Samples, half_life: float) -> np.ndarray:
        """Returns the rank `[n]` of each sample's target by co-visitation with the user's history.

        The newest `MAX_COVISITATION_EVENTS` events count, with a weight that halves every
        `half_life` events. Popularity breaks ties. Items of the history are excluded if the model
        excludes them.
        """

        def compute_scores(rows: Samples) -> SparseMatrix:
            """Computes `[samples, items]`: each item's co-visitation with each sample's history.

            It is a recency-weighted sum over the newest `MAX_COVISITATION_EVENTS` events.
            """
            histories = self._build_history_matrix(rows, MAX_COVISITATION_EVENTS, half_life)
            return histories @ self._statistics.covisitation_matrix

        return self._rank_by_sparse_scores(samples, compute_scores, self._predictor.exclude_seen)

    def _get_item_counts(self, half_life: float | None) -> np.ndarray:
        """Returns each item's training clicks, decayed with `half_life` unless that is None."""
        if half_life is None:
            return self._dataset.popularity
        return self._statistics.decayed_counts[half_life]

    @functools.cached_property
    def _best_half_lives(self) -> dict[str, float | None]:
        """The half-life of each baseline that scores best on the validation subsample."""
        return {
            name: max(
                baseline.half_lives, key=functools.partial(self._score_on_validation, baseline)
            )
            for name, baseline in self.list_baselines().items()
        }

    def _score_on_validation(self, baseline: Baseline, half_life: float | None) -> float:
        """Sums the NDCG of `baseline`, or the value of its hits, over the validation subsample."""
        samples = self._validation_samples
        ranks = baseline.rank_targets(samples, half_life)
        if baseline.by_value:
            assert samples.value is not None
            return float(np.nansum(samples.value[ranks <= self._max_rank]))
        return compute_rank_gains(ranks, [self._max_rank])[f"NDCG@{self._max_rank}"].sum()

    def _rank_by_item_scores(self, samples: Samples, item_scores: np.ndarray) -> np.ndarray:
        """Returns the rank `[n]` of each sample's target under the global `item_scores`.

        A tie counts against the target. A negative score excludes its item, and seen items are
        excluded if the model excludes them. An excluded target has an infinite rank. For speed,
        seen items are removed only where that could bring a target within the largest metric
        cutoff, so other ranks are upper bounds.
        """
        target_scores = item_scores[samples.target]
        lower_counts = np.searchsorted(np.sort(item_scores), target_scores)
        ranks = np.where(target_scores < 0, np.inf, len(item_scores) - lower_counts)
        if not self._predictor.exclude_seen:
            return ranks
        starts = self._predictor.find_exclusion_starts(samples)
        # Only a target that the exclusion could move into the top ranks needs an exact rank.
        for index in np.flatnonzero(ranks - (samples.end - starts) <= self._max_rank):
            seen_items = np.unique(self._dataset.events.items[starts[index] : samples.end[index]])
            if samples.target[index] in seen_items:
                ranks[index] = np.inf
            else:
                ranks[index] -= np.sum(item_scores[seen_items] >= target_scores[index])
        return ranks

    def _rank_by_sparse_scores(
        self,
        samples: Samples,
        compute_scores: Callable[[Samples], SparseMatrix],
        exclude_seen: bool,
        fallback_scores: SparseMatrix | None = None,
    ) -> np.ndarray:
        """Returns the rank `[n]` of each sample's target under per-user scores, from 1.

        `compute_scores` gives a sparse `[samples, items]` matrix for one chunk of samples at a
        time. `fallback_scores`, by default those of popularity, are added to each row, and
        `exclude_seen` excludes the user's history items. A tie counts against the target, and a
        target without a positive score has an infinite rank.
        """
        if fallback_scores is None:
            fallback_scores = self._popularity_fallback
        ranks = np.empty(len(samples))
        for chunk_start in range(0, len(samples), CHUNK_SAMPLE_COUNT):
            indices = np.arange(chunk_start, min(chunk_start + CHUNK_SAMPLE_COUNT, len(samples)))
            rows = samples[indices]
            row_count = len(rows)
            boundaries = find_basket_boundaries(rows)
            requests = rows[boundaries[:-1]]
            scores = compute_scores(requests) + fallback_scores[np.zeros(len(requests), int)]
            if exclude_seen:
                seen_pairs = self._predictor.list_excluded_pairs(requests)
                scores = EligibilityFilter(excluded=seen_pairs).mask_sparse_scores(scores)
            scores = scores[np.repeat(np.arange(len(requests)), np.diff(boundaries))]
            entry_rows = np.repeat(np.arange(row_count), np.diff(scores.indptr))
            is_target = scores.indices == rows.target[entry_rows]
            target_scores = np.bincount(entry_rows, scores.data * is_target, row_count)
            is_not_lower = scores.data >= target_scores[entry_rows]
            not_lower_counts = np.bincount(entry_rows, is_not_lower, row_count)
            ranks[indices] = np.where(target_scores > 0, not_lower_counts, np.inf)
        return ranks

    def _build_history_matrix(
        self, rows: Samples, max_events: int, half_life: float
    ) -> SparseMatrix:
        """Builds `[samples, items]`: each item's recency-weighted count in the histories of `rows`.

        The newest `max_events` events count, with a weight that halves every `half_life` events.
        """
        positions, row_indices, weights = compute_recency_weights(
            rows.start, rows.end, max_events, half_life
        )
        items = self._dataset.events.items[positions]
        return self._statistics.build_item_matrix(weights, row_indices, items, len(rows))

    @functools.cached_property
    def _popularity_fallback(self) -> SparseMatrix:
        """The negligible scores that fill up a short list with the most popular items."""
        return self._build_fallback_scores(self._get_item_counts(None))

    def _build_fallback_scores(self, item_scores: np.ndarray) -> SparseMatrix:
        """Builds a `[1, items]` matrix of negligible scores for `FALLBACK_ITEM_COUNT` top items.

        They are proportional to `item_scores`. Added to a baseline's scores, they break ties and
        fill up a list with too few items.
        """
        top_items = np.argsort(-item_scores, kind="stable")[:FALLBACK_ITEM_COUNT]
        scores = FALLBACK_SCORE * item_scores[top_items]
        return self._statistics.build_item_matrix(
            scores, np.zeros(len(top_items), int), top_items, 1
        )
