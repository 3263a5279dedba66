"""The further next-item baselines of a log with a target condition or with values."""

import functools
from typing import NamedTuple, override

import numpy as np

from tfreq.data.examples.recency import POPULARITY_HALF_LIVES
from tfreq.data.examples.samples import Samples
from tfreq.evaluation.next_item_baselines import (
    HISTORY_HALF_LIVES,
    MAX_HISTORY_EVENTS,
    Baseline,
    HeuristicBaselines,
    compute_recency_weights,
)
from tfreq.features.item_statistics import ItemStatistics, SparseMatrix
from tfreq.features.item_values import estimate_item_values

# In target events. The last one is a plain sum, in which recency only breaks ties.
TARGET_HALF_LIVES = (*HISTORY_HALF_LIVES, 10**9)
MAX_TARGET_EVENTS = 5000


class ItemTotals(NamedTuple):
    """Sums `[item indices]` over the training targets, by half-life. The key None has no decay."""

    counts: dict[float | None, np.ndarray]
    values: dict[float | None, np.ndarray]


def sum_training_targets(statistics: ItemStatistics) -> ItemTotals:
    """Counts each item's training targets and sums their values, over all partitions.

    The half-lives are `POPULARITY_HALF_LIVES`, if the log has times. A blank value counts as 0.
    """
    period = statistics.recency_period
    half_lives = [None, *POPULARITY_HALF_LIVES] if period else [None]
    size = statistics.item_count
    totals = ItemTotals(*({key: np.zeros(size) for key in half_lives} for _ in ItemTotals._fields))
    for events in statistics.iterate_events():
        mask = slice(None) if events.is_target is None else events.is_target
        items = events.items[mask]
        for half_life in half_lives:
            weights = events.compute_recency_weights(period, half_life)[mask]
            totals.counts[half_life] += np.bincount(items, weights, size)
            if events.values is not None:
                values = np.nan_to_num(events.values[mask])
                totals.values[half_life] += np.bincount(items, weights * values, size)
    return totals


class TargetBaselines(HeuristicBaselines):
    """The heuristics of the base class with popularity counted on targets, and further ones."""

    @override
    def list_baselines(self) -> dict[str, Baseline]:
        """Lists the base class's baselines, and those that read the targets and the values.

        A target condition adds `own targets`, and `own non-targets`: the items of the history that
        have not become a target yet. Values add `total value`, `own value`, and `own history by
        value`.
        """
        baselines = super().list_baselines()
        events = self._dataset.events
        if events.is_target is not None:
            baselines["own targets"] = Baseline(self.rank_by_own_targets, TARGET_HALF_LIVES)
            baselines["own non-targets"] = Baseline(self.rank_by_non_targets, HISTORY_HALF_LIVES)
        if events.values is not None:
            baselines["total value"] = Baseline(
                self.rank_by_total_value, list(self._totals.values), by_value=True
            )
            baselines["own value"] = Baseline(
                self.rank_by_own_value, TARGET_HALF_LIVES, by_value=True
            )
            baselines["own history by value"] = Baseline(
                self.rank_by_valued_history, HISTORY_HALF_LIVES, by_value=True
            )
        return baselines

    def rank_by_own_targets(self, samples: Samples, half_life: float) -> np.ndarray:
        """Returns the rank `[n]` of each sample's target by the targets in its history.

        The newest `MAX_TARGET_EVENTS` count, with a weight that halves every `half_life` targets.
        """
        compute_scores = functools.partial(self._build_target_matrix, half_life=half_life)
        return self._rank_by_sparse_scores(samples, compute_scores, exclude_seen=False)

    def rank_by_non_targets(self, samples: Samples, half_life: float) -> np.ndarray:
        """Ranks like `rank_by_history`, but without the items that the history has as targets."""

        def compute_scores(rows: Samples) -> SparseMatrix:
            """Computes `[samples, items]`: the history's counts of the items without a target."""
            scores = self._build_history_matrix(rows, MAX_HISTORY_EVENTS, half_life)
            return scores - scores * (self._build_target_matrix(rows, np.inf) > 0)

        return self._rank_by_sparse_scores(samples, compute_scores, exclude_seen=False)

    def rank_by_total_value(self, samples: Samples, half_life: float | None) -> np.ndarray:
        """Returns the rank `[n]` of each sample's target by the value of its training targets.

        `half_life` is a fraction of the training period, or None for a plain sum.
        """
        totals = self._totals.values[half_life]
        return self._rank_by_item_scores(samples, np.where(totals > 0, totals, -1))

    def rank_by_own_value(self, samples: Samples, half_life: float) -> np.ndarray:
        """Ranks like `rank_by_own_targets`, by the targets' values instead of their number."""
        compute_scores = functools.partial(
            self._build_target_matrix, half_life=half_life, by_value=True
        )
        return self._rank_by_sparse_scores(samples, compute_scores, False, self._value_fallback)

    def rank_by_valued_history(self, samples: Samples, half_life: float) -> np.ndarray:
        """Ranks like `rank_by_history`, with each count multiplied by the item's mean value."""

        def compute_scores(rows: Samples) -> SparseMatrix:
            """Computes `[samples, items]`: the history's counts times the items' values."""
            scores = self._build_history_matrix(rows, MAX_HISTORY_EVENTS, half_life)
            scores.data *= self._item_values[scores.indices]
            return scores

        return self._rank_by_sparse_scores(samples, compute_scores, False, self._value_fallback)

    @override
    def _get_item_counts(self, half_life: float | None) -> np.ndarray:
        """Returns each item's training targets, decayed with `half_life` unless that is None."""
        return self._totals.counts[half_life]

    def _build_target_matrix(
        self, rows: Samples, half_life: float, by_value: bool = False
    ) -> SparseMatrix:
        """Builds `[samples, items]`: the decayed count or value of the targets in each history."""
        events = self._dataset.events
        indices, row_indices, weights = compute_recency_weights(
            np.searchsorted(self._target_positions, rows.start),
            np.searchsorted(self._target_positions, rows.end),
            MAX_TARGET_EVENTS,
            half_life,
        )
        positions = self._target_positions[indices]
        if by_value:
            assert events.values is not None
            weights *= np.nan_to_num(events.values[positions])
        items = events.items[positions]
        return self._statistics.build_item_matrix(weights, row_indices, items, len(rows))

    @functools.cached_property
    def _target_positions(self) -> np.ndarray:
        """The positions of the target events among all events."""
        events = self._dataset.events
        if events.is_target is None:
            return np.arange(len(events.items))
        return np.flatnonzero(events.is_target)

    @functools.cached_property
    def _totals(self) -> ItemTotals:
        """Each item's number and value of training targets."""
        return sum_training_targets(self._statistics)

    @functools.cached_property
    def _item_values(self) -> np.ndarray:
        """The estimated value of one target on each item."""
        return estimate_item_values(self._statistics)

    @functools.cached_property
    def _value_fallback(self) -> SparseMatrix:
        """The negligible scores that fill up a short list with the items of the most value."""
        return self._build_fallback_scores(self._totals.values[None])
