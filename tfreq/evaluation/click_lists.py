"""The value of a click model's top impressions, in a log whose impressions come in lists."""

import dataclasses
from typing import Self

import numpy as np

from tfreq.data.log import Split
from tfreq.evaluation.click_baselines import compute_click_rates
from tfreq.evaluation.list_evaluation import (
    ListEvaluation,
    RequestLabels,
    ValueCalibration,
    summarize_calibration,
)
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.item_values import estimate_item_values
from tfreq.metrics.list_scores import VALUE, rank_within_requests
from tfreq.tasks.click.task import ClickTask
from tfreq.tasks.click.values import EXPECTED_VALUES
from tfreq.tensors.batch import Outputs

# The first decides between methods, because it depends on the order of even the shortest list.
CUTOFFS = (1, 5, 10)
# Value@k is reported if at least this fraction of the test impressions is in a list.
MIN_LISTED_FRACTION = 0.5


@dataclasses.dataclass(frozen=True)
class ClickListEvaluation(ListEvaluation):
    """Ranks each list, which is two or more impressions of one user and time, by expected value.

    Attributes:
        sample_indices: `[impressions]`, the indices of the test samples that are in a list.
        list_indices: `[impressions]`, the list of each, in ascending order.
        is_click: `[impressions]`. Each click is one of the `labels`.
    """

    task: ClickTask
    sample_indices: np.ndarray
    list_indices: np.ndarray
    is_click: np.ndarray

    @classmethod
    def create(cls, task: ClickTask) -> Self | None:
        """Finds the test lists of `task`. Returns None without values, or with too few lists."""
        samples = task.splits[Split.TEST]
        if samples.value is None or samples.label is None or samples.time is None:
            return None
        starts_list = (np.diff(samples.user, prepend=-1) != 0) | (
            np.diff(samples.time, prepend=-np.inf) != 0
        )
        group_indices = np.cumsum(starts_list) - 1
        sample_indices = np.flatnonzero(np.bincount(group_indices)[group_indices] > 1)
        if len(sample_indices) < max(MIN_LISTED_FRACTION * len(samples), 1):
            return None
        list_indices = np.cumsum(starts_list[sample_indices]) - 1
        is_click = samples.label[sample_indices] > 0
        clicks = sample_indices[is_click]
        _, first_clicks, request_indices = np.unique(
            list_indices[is_click], return_index=True, return_inverse=True
        )
        labels = RequestLabels(
            users=samples.user[clicks[first_clicks]],
            request_indices=request_indices,
            items=samples.target[clicks],
            values=np.nan_to_num(samples.value[clicks]),
        )
        return cls(
            labels=labels,
            metric_names=[VALUE],
            ks=CUTOFFS,
            primary_k=CUTOFFS[0],
            extra_samples=None,
            window=None,
            task=task,
            sample_indices=sample_indices,
            list_indices=list_indices,
            is_click=is_click,
        )

    def rank_labels(self, outputs: Outputs) -> np.ndarray:
        """Returns the rank of each click in its list, by the model's expected value."""
        return self._rank_clicks(outputs[EXPECTED_VALUES][self.sample_indices, 0])

    def rank_labels_by_baselines(self) -> dict[str, np.ndarray]:
        """Ranks the clicks by popularity, click rate, item value, and click rate times value."""
        dataset = self.task.dataset
        click_rates = compute_click_rates(dataset)
        item_values = estimate_item_values(ItemStatistics(dataset))
        scores_by_baseline = {
            "popularity": dataset.popularity,
            "click rate": click_rates,
            "item value": item_values,
            "click rate by value": click_rates * item_values,
        }
        items = self.task.splits[Split.TEST].target[self.sample_indices]
        return {
            name: self._rank_clicks(scores[items]) for name, scores in scores_by_baseline.items()
        }

    def compute_chance_hit_rates(self) -> np.ndarray:
        """Computes each click's probability of a rank up to `primary_k` in its shuffled list."""
        list_sizes = np.bincount(self.list_indices)[self.list_indices[self.is_click]]
        return np.minimum(self.primary_k / list_sizes, 1)

    def measure_calibration(self, outputs: Outputs, k: int) -> ValueCalibration:
        """Compares the expected with the realized value of the top `k` of all lists."""
        expected_values = outputs[EXPECTED_VALUES][self.sample_indices, 0]
        is_top = rank_within_requests(self.list_indices, expected_values) <= k
        values = np.zeros(len(is_top))
        values[self.is_click] = self.labels.values
        _, first_impressions = np.unique(self.list_indices, return_index=True)
        return summarize_calibration(
            expected=np.bincount(self.list_indices, expected_values * is_top),
            realized=np.bincount(self.list_indices, values * is_top),
            users=self.task.splits[Split.TEST].user[self.sample_indices[first_impressions]],
        )

    def _rank_clicks(self, scores: np.ndarray) -> np.ndarray:
        """Returns the rank of each click in its list, given the `scores` of all impressions."""
        return rank_within_requests(self.list_indices, scores)[self.is_click]
