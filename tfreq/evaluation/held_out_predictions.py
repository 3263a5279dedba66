"""A model's predictions for the test period, and all metrics and verdicts that follow from them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from tfreq.data.examples.samples import Samples, concatenate_samples
from tfreq.data.log import Split
from tfreq.evaluation.list_evaluation import ListEvaluation, ListSummary
from tfreq.evaluation.task_evaluation import (
    ALL_SAMPLES,
    MODEL,
    TaskEvaluation,
    compare_with_chance,
)
from tfreq.evaluation.verdicts import compare_estimates, get_margin
from tfreq.metrics.estimates import Estimate
from tfreq.metrics.scores import Metrics
from tfreq.tensors.batch import Outputs

# The key of the `ListSummary` in `metrics.json`.
LISTS_KEY = "lists"


@dataclasses.dataclass(frozen=True)
class HeldOutPredictions:
    """The outputs for the test samples of `evaluation`, and for the requests of its list metrics.

    Attributes:
        all_outputs: Those of the test samples, followed by those of the other requests.
    """

    evaluation: TaskEvaluation
    all_outputs: Outputs

    @classmethod
    def predict(cls, evaluation: TaskEvaluation, run_model: Callable[[Samples], Outputs]) -> Self:
        """Predicts all requests in one call of `run_model`, so that the model is traced once."""
        samples = evaluation.task.splits[Split.TEST]
        lists = evaluation.list_evaluation
        if lists and lists.extra_samples is not None:
            samples = concatenate_samples(samples, lists.extra_samples)
        return cls(evaluation, run_model(samples))

    @property
    def samples(self) -> Samples:
        """The test samples."""
        return self.evaluation.task.splits[Split.TEST]

    @property
    def outputs(self) -> Outputs:
        """The outputs of the test samples alone."""
        return {name: values[: len(self.samples)] for name, values in self.all_outputs.items()}

    def compute_metrics(self) -> Metrics:
        """Computes the metrics of the test samples, and any list metrics."""
        metrics = self.evaluation.compute_metrics(self.samples, self.outputs)
        if lists := self.evaluation.list_evaluation:
            metrics |= lists.compute_metrics(lists.rank_labels(self.all_outputs))
            metrics |= lists.compute_calibration_metrics(self.all_outputs)
        return metrics

    def estimate_metrics(self) -> dict[str, Estimate]:
        """Returns the main metrics with their intervals, without those that are undefined."""
        estimates = self.evaluation.build_results(self.samples, self.outputs).estimate_metrics()
        if lists := self.evaluation.list_evaluation:
            estimates |= lists.estimate_metrics(lists.rank_labels(self.all_outputs))
        return estimates

    def estimate_decision_metric(self) -> Estimate | None:
        """Returns the metric by which models are compared, or None if it is undefined."""
        return self.estimate_metrics().get(self.evaluation.decision_metric)

    def compare_with_baselines(self) -> dict[str, Any]:
        """Returns the entries `popularity`, `baselines` and `lists` of `metrics.json`.

        `lists` exists only under a horizon or a value. With a value, the verdicts of all samples in
        `baselines` are by value@k.
        """
        groups = self.evaluation.compare_with_baselines(self.samples, self.outputs)
        overall = groups[ALL_SAMPLES]
        entries: dict[str, Any] = {
            "popularity": overall["scores"]["popularity"],
            "baselines": groups,
        }
        lists = self.evaluation.list_evaluation
        if not lists:
            return entries
        summary = _summarize_lists(lists, self.all_outputs)
        entries["popularity"] = entries["popularity"] | summary["scores"]["popularity"]
        if lists.has_values:
            overall.pop("verdict", None)
            overall.pop("chance_verdict", None)
            if estimate := self.estimate_decision_metric():
                overall["verdict"] = summary["verdict"]
                overall["chance_verdict"] = compare_with_chance(
                    self.evaluation.decision_metric, estimate, lists.compute_chance_value()
                )
        return entries | {LISTS_KEY: summary}


def _summarize_lists(lists: ListEvaluation, outputs: Outputs) -> ListSummary:
    """Computes the list metrics of the model's `outputs` and of the baselines, with a verdict."""
    ranks_by_method = {MODEL: lists.rank_labels(outputs)} | lists.rank_labels_by_baselines()
    estimates = {method: lists.estimate_metrics(ranks) for method, ranks in ranks_by_method.items()}
    summary = ListSummary(
        requests=len(lists.labels.users),
        k=lists.primary_k,
        scores={method: lists.compute_metrics(ranks) for method, ranks in ranks_by_method.items()},
        margins={
            method: {name: get_margin(estimate) for name, estimate in method_estimates.items()}
            for method, method_estimates in estimates.items()
        },
    )
    if estimates[MODEL]:
        metric = lists.primary_metrics[-1]
        baselines = {name: values[metric] for name, values in estimates.items() if name != MODEL}
        best_baseline = max(baselines, key=lambda name: baselines[name].value)
        summary["verdict"] = compare_estimates(
            metric, best_baseline, estimates[MODEL][metric], baselines[best_baseline]
        )
    if lists.window:
        summary["window"] = lists.window
    if calibration := lists.measure_calibration(outputs, lists.primary_k):
        summary["calibration"] = calibration
    return summary
