"""The metrics and baselines of the next-item task, which rank each target among all items."""

import dataclasses
import functools
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np
import pyarrow as pa

from tfreq.data.examples.samples import Samples
from tfreq.evaluation.next_item_baselines import HeuristicBaselines
from tfreq.evaluation.next_item_lists import NextItemListEvaluation
from tfreq.evaluation.next_item_results import NextItemResults
from tfreq.evaluation.next_item_target_baselines import TargetBaselines
from tfreq.evaluation.results import Results
from tfreq.evaluation.sections import Section
from tfreq.evaluation.slices import slice_by_transition_frequency
from tfreq.evaluation.task_evaluation import ALL_SAMPLES, MODEL, SampleGroup, TaskEvaluation
from tfreq.metrics.scores import (
    Metrics,
    compute_rank_gains,
    compute_ranking_metrics,
    find_target_ranks,
)
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.tensors.batch import Outputs

PREFERRED_CUTOFF = 10


def choose_primary_cutoff(ks: Sequence[int]) -> int:
    """Returns the k at which HR@k and NDCG@k are reported first and models are compared.

    It is `PREFERRED_CUTOFF` if `ks` contains it, and otherwise the smallest of `ks`.
    """
    return PREFERRED_CUTOFF if PREFERRED_CUTOFF in ks else min(ks)


class NextItemEvaluation(TaskEvaluation):
    """Computes HR, NDCG, MRR and coverage from the predictor's top `items` and their `scores`."""

    metric_thresholds = MappingProxyType({"HR@10": 0.002, "NDCG@10": 0.001})
    relative_tolerance = 0.05

    task: NextItemTask

    def __init__(self, task: NextItemTask) -> None:
        self.task = task
        self.ks = sorted(task.settings.ks)
        self.cutoff = choose_primary_cutoff(self.ks)
        self.monitored_metrics = (f"NDCG@{self.ks[-1]}",)
        self.primary_metrics = (f"HR@{self.cutoff}", f"NDCG@{self.cutoff}")
        self.sample_metric = f"NDCG@{self.cutoff}"
        self._has_values = task.dataset.events.values is not None

    @functools.cached_property
    def list_evaluation(self) -> NextItemListEvaluation | None:
        """Scores whole lists, if the task has a horizon or values."""
        if not (self._has_values or self.task.settings.horizon):
            return None
        return NextItemListEvaluation.create(self.task, self._baselines, self.ks, self.cutoff)

    def compute_metrics(self, samples: Samples, outputs: Outputs) -> Metrics:
        """Computes HR, NDCG, MRR and the catalog coverage at each cutoff."""
        ranks = find_target_ranks(outputs["items"], outputs["scores"], samples.target)
        metrics = compute_ranking_metrics(ranks, self.ks)
        is_recommendable = self.task.catalog.is_recommendable
        for k in self.ks:
            covered_count = is_recommendable[np.unique(outputs["items"][:, :k])].sum()
            metrics[f"coverage@{k}"] = float(covered_count / is_recommendable.sum())
        return metrics

    def build_results(self, samples: Samples, outputs: Outputs) -> NextItemResults:
        """Builds a table with a row for each sample: its target, its rank and the top items.

        The rank is the target's among the top items, from 1. It is infinite if the target is not
        among them.
        """
        return NextItemResults(
            dataset=self.task.dataset,
            samples=samples,
            sample_indices=np.arange(len(samples)),
            items=samples.target,
            ranks=find_target_ranks(outputs["items"], outputs["scores"], samples.target),
            recommendations=outputs["items"],
            ks=self.ks,
            primary_metrics=self.primary_metrics,
        )

    def compare_with_baselines(self, samples: Samples, outputs: Outputs) -> dict[str, SampleGroup]:
        """Computes the ranking metrics of the model and of the heuristic baselines on `samples`.

        The result has an entry for all samples, one for those whose target is in the history, and
        one for the others, unless they are empty. The first also has the model's paired tests
        against the best baseline and against a random order.
        """
        baselines = self._baselines
        model_results = self.build_results(samples, outputs)
        ranks_by_method = {MODEL: model_results.ranks} | baselines.rank_targets(samples)
        is_repeat = baselines.find_repeats(samples)
        masks = {
            ALL_SAMPLES: np.ones(len(samples), dtype=bool),
            "repeated": is_repeat,
            "new to the user": ~is_repeat,
        }
        groups = {}
        for group_name, mask in masks.items():
            if not mask.any():
                continue
            scores = {
                method: compute_ranking_metrics(ranks[mask], self.ks)
                for method, ranks in ranks_by_method.items()
            }
            groups[group_name] = SampleGroup(samples=int(mask.sum()), scores=scores)
        results = {
            method: dataclasses.replace(model_results, ranks=ranks)
            for method, ranks in ranks_by_method.items()
        }
        self._add_verdicts(groups[ALL_SAMPLES], results, self._compute_chance_score(samples))
        return groups

    def build_diagnostic_section(self, results: Results) -> Section:
        """Builds the report section of test metrics sliced by transition frequency.

        That is how often the pair (last item of the history, target) occurs in training.
        """
        return slice_by_transition_frequency(self.task, results)

    def build_request_lists(
        self, rows: Samples, indices: np.ndarray
    ) -> tuple[dict[str, pa.Array], pa.Array]:
        """Returns an empty dict of candidate inputs, and the raw target ids of the samples `rows`.

        They serve to build labeled serving requests. A next-item request has no candidates, and the
        target is its label. `indices` is not used.
        """
        return {}, self.task.catalog.get_raw_ids(rows.target)

    @functools.cached_property
    def _baselines(self) -> HeuristicBaselines:
        """The heuristics to compare with. A target condition or values add some."""
        reads_targets = self._has_values or self.task.dataset.events.is_target is not None
        baselines_class = TargetBaselines if reads_targets else HeuristicBaselines
        return baselines_class(self.task, max_rank=self.ks[-1])

    def _compute_chance_score(self, samples: Samples) -> float:
        """Computes the expected NDCG on `samples` of ranking the eligible items at random."""
        ranks = np.arange(1, self.cutoff + 1)
        rank_gains = compute_rank_gains(ranks, [self.cutoff])[self.sample_metric]
        return float(self._baselines.compute_chance_gains(samples, rank_gains).mean())
