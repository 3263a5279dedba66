"""The list metrics of the next-item task: recall and MAP under a horizon, and value."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from tfreq.data.examples.samples import Samples, concatenate_samples
from tfreq.data.log import Split
from tfreq.evaluation.list_evaluation import ListEvaluation, ValueCalibration, summarize_calibration
from tfreq.evaluation.next_item_baselines import HeuristicBaselines
from tfreq.evaluation.next_item_requests import (
    ListRequests,
    build_basket_requests,
    build_cutoff_requests,
)
from tfreq.metrics.list_scores import MAP, RECALL, VALUE
from tfreq.metrics.scores import find_target_ranks
from tfreq.retrieval.filters import NO_SCORE
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.tensors.batch import Outputs


@dataclasses.dataclass(frozen=True)
class NextItemListEvaluation(ListEvaluation):
    """Scores the predictor's top `items` against all targets of each request.

    Attributes:
        requests: The requests that have a target.
        output_indices: The index in the outputs of each of them, and then of each request without
            a target that the calibration has.
        baselines: The heuristics to compare with.
    """

    requests: ListRequests
    output_indices: np.ndarray
    baselines: HeuristicBaselines

    @classmethod
    def create(
        cls, task: NextItemTask, baselines: HeuristicBaselines, ks: Sequence[int], primary_k: int
    ) -> Self:
        """Selects the requests of `task`, which must have a horizon or values."""
        dataset = task.dataset
        metric_names = []
        if horizon_seconds := task.settings.horizon_seconds:
            requests = build_cutoff_requests(dataset, horizon_seconds)
            metric_names += [RECALL, MAP]
        else:
            requests = build_basket_requests(dataset)
        if dataset.events.values is not None:
            metric_names.append(VALUE)
        if not task.settings.memory:  # only the reranker's scores are expected values
            requests = requests._replace(calibration=None)
        test_indices = requests.test_indices
        extra_samples = requests.samples
        if test_indices is None:
            test_indices = np.zeros(0, int)
        else:
            extra_samples = extra_samples[test_indices[:0]]
        if requests.calibration:
            extra_samples = concatenate_samples(extra_samples, requests.calibration.unlabeled)
        extra_indices = len(task.splits[Split.TEST]) + np.arange(len(extra_samples))
        return cls(
            labels=requests.labels,
            metric_names=metric_names,
            ks=ks,
            primary_k=primary_k,
            extra_samples=extra_samples,
            window=requests.window,
            requests=requests,
            output_indices=np.concatenate([test_indices, extra_indices]),
            baselines=baselines,
        )

    def rank_labels(self, outputs: Outputs) -> np.ndarray:
        """Returns each label's rank among the top items of its request, or infinity."""
        indices = self.output_indices[self.labels.request_indices]
        items = outputs["items"][indices]
        return find_target_ranks(items, outputs["scores"][indices], self.labels.items)

    def rank_labels_by_baselines(self) -> dict[str, np.ndarray]:
        """Returns each label's rank under each heuristic, by the heuristic's name."""
        return self.baselines.rank_targets(self._build_label_samples())

    def compute_chance_hit_rates(self) -> np.ndarray:
        """Computes each label's probability of being among `primary_k` random eligible items."""
        samples = self._build_label_samples()
        return self.baselines.compute_chance_gains(samples, np.ones(self.primary_k))

    def measure_calibration(self, outputs: Outputs, k: int) -> ValueCalibration | None:
        """Compares the sum of the top `k` scores with the value of the targets among those items.

        Both are weighted means over `requests.calibration`. The result is None without that.
        """
        sample = self.requests.calibration
        if sample is None or not sample.weights.any():
            return None
        scores = outputs["scores"][self.output_indices, :k].astype("float64")
        expected = np.where(scores > NO_SCORE, scores, 0).sum(axis=1)
        labels = self.labels
        top_items = outputs["items"][self.output_indices[labels.request_indices], :k]
        is_listed = (top_items == labels.items[:, None]).any(axis=1)
        realized = np.bincount(labels.request_indices, labels.values * is_listed, len(expected))
        users = np.concatenate([labels.users, sample.unlabeled.user])
        return summarize_calibration(expected, realized, users, sample.weights)

    def _build_label_samples(self) -> Samples:
        """Returns one sample for each label: its request, with its item as the target."""
        samples = self.requests.samples[self.labels.request_indices]
        return dataclasses.replace(samples, target=self.labels.items)
