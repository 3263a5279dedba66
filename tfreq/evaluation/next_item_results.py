"""A next-item model's recommendations for held-out samples."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfreq.data.examples.sampling import ItemSampler
from tfreq.evaluation.results import ALL_ROWS, AnnotatedItems, Results, RowSelection
from tfreq.metrics.estimates import Estimate, estimate_mean
from tfreq.metrics.scores import compute_rank_gains
from tfreq.tasks.batches import EVALUATION_RANDOM


@dataclasses.dataclass(frozen=True)
class NextItemResults(Results):
    """One row for each target.

    Attributes:
        ranks: `[rows]`, the target's rank among all items, from 1. It is infinite for a miss.
        recommendations: `[rows, k + 1]`, the top item indices.
        ks: The cutoffs of the metrics.
        primary_metrics: The names of the metrics that get confidence intervals.
    """

    ranks: np.ndarray
    recommendations: np.ndarray
    ks: Sequence[int]
    primary_metrics: Sequence[str]

    def estimate_metrics(self, rows: RowSelection = ALL_ROWS) -> dict[str, Estimate]:
        """Returns HR@k and NDCG@k by name, with confidence intervals.

        `rows` selects the evaluated samples to average over, by a mask, indices or a slice.
        """
        gains = compute_rank_gains(self.ranks[rows], self.ks)
        users = self.get_users(rows)
        return {
            name: estimate_mean(gains[name], users, self.user_limit)
            for name in self.primary_metrics
        }

    def select_labeled_items(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns one item index for each sample index in `rows`, and a mask of the positives.

        Both arrays have the length of `rows`. An entry at an even position is that sample's target,
        and one at an odd position is a randomly sampled negative.
        """
        is_positive = np.arange(len(rows)) % 2 == 0
        targets = self.items[rows]
        uniform = EVALUATION_RANDOM.draw_uniform("others", rows, 1)[:, 0]
        negatives = ItemSampler(self.dataset.in_log).sample_items(uniform, excluded_items=targets)
        return np.where(is_positive, targets, negatives), is_positive

    def describe_sample(self, sample_index: int, max_items: int) -> dict[str, AnnotatedItems]:
        """Lists one sample's top `max_items` recommendations and its target, for the report.

        The keys are `Recommended` and `Target`. Each entry is an item index and a text to print
        after it, which for the target is its rank, or empty if it was not retrieved.
        """
        rank = self.ranks[sample_index]
        rank_suffix = f", rank {rank:.0f}" if rank < np.inf else ""
        return {
            "Recommended": [(item, "") for item in self.recommendations[sample_index, :max_items]],
            "Target": [(self.items[sample_index], rank_suffix)],
        }
