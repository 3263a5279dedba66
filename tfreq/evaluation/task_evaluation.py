"""The interface through which both tasks are evaluated."""

import abc
from collections.abc import Mapping
from typing import ClassVar, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from tfreq.data.examples.samples import Samples
from tfreq.evaluation.list_evaluation import ListEvaluation
from tfreq.evaluation.results import Results
from tfreq.evaluation.sections import Section
from tfreq.evaluation.verdicts import Verdict, build_verdict, compare_estimates, get_margin
from tfreq.metrics.estimates import Estimate
from tfreq.metrics.scores import Metrics
from tfreq.tasks.task import Task
from tfreq.tensors.batch import Outputs

# The key of the group of all test samples, and that of the model among the baselines.
ALL_SAMPLES = "all"
MODEL = "model"
# The prefix of the test metrics of requests that have only the inputs of that signature.
SERVING_DEFAULT_PREFIX = "serving_default_"


class SampleGroup(TypedDict):
    """A subset of the test samples, with the scores of the `MODEL` and of each baseline on them.

    The group `ALL_SAMPLES` also has the model's verdict against the best baseline and against a
    random order, if the decision metric is defined. `metrics.json` stores these keys.
    """

    samples: int
    scores: dict[str, Metrics]
    verdict: NotRequired[Verdict]
    chance_verdict: NotRequired[Verdict]


class TaskEvaluation(abc.ABC):
    """Computes a task's metrics and baselines from the outputs of the task's predictor.

    Attributes:
        task: The task, with its dataset.
        metric_thresholds: The minimum that any working model reaches, by metric name.
        relative_tolerance: The fraction by which the scores of two sound runs may differ.
        monitored_metrics: The validation metrics for early stopping. The first defined one counts.
        primary_metrics: The metrics that the console and the report show first.
        sample_metric: The key of `Results.estimate_metrics` by which methods are compared. On a log
            of noise it is at chance for any model.
    """

    metric_thresholds: ClassVar[Mapping[str, float]]
    relative_tolerance: ClassVar[float]

    task: Task
    monitored_metrics: tuple[str, ...]
    primary_metrics: tuple[str, ...]
    sample_metric: str

    @property
    @abc.abstractmethod
    def list_evaluation(self) -> ListEvaluation | None:
        """Scores the whole lists of the test requests. None without a horizon and values."""

    @property
    def decision_metric(self) -> str:
        """The metric of the verdict and the gates: value@k if there is one, or `sample_metric`."""
        lists = self.list_evaluation
        return lists.primary_metrics[-1] if lists and lists.has_values else self.sample_metric

    @abc.abstractmethod
    def compute_metrics(self, samples: Samples, outputs: Outputs) -> Metrics:
        """Computes all metrics of the predictor's `outputs` for `samples`."""

    @abc.abstractmethod
    def build_results(self, samples: Samples, outputs: Outputs) -> Results:
        """Converts the model's `outputs` for `samples` to a table with a row for each scored item.

        Metrics with confidence intervals can be computed from any subset of its rows.
        """

    @abc.abstractmethod
    def compare_with_baselines(self, samples: Samples, outputs: Outputs) -> dict[str, SampleGroup]:
        """Computes the metrics of the model's `outputs` and of heuristic baselines on `samples`.

        The result is keyed by the name of a subset of the samples, and always has `ALL_SAMPLES`.
        One of the baselines is `popularity`, which ranks items by their clicks in training.
        """

    @abc.abstractmethod
    def build_diagnostic_section(self, results: Results) -> Section:
        """Builds the task-specific section of the HTML report, such as a calibration curve."""

    @abc.abstractmethod
    def build_request_lists(
        self, rows: Samples, indices: np.ndarray
    ) -> tuple[dict[str, pa.Array], pa.Array]:
        """Builds the candidate inputs and the labels of serving requests for the samples `rows`.

        The inputs are raw values by input name, and are empty for a task without candidates. Each
        array is flat, with the same number of entries for every sample, one sample after another.
        `indices` are the indices of `rows` in their split, which seed the sampled negatives.
        """

    def compute_serving_default_metrics(self, samples: Samples, outputs: Outputs) -> Metrics:
        """Computes the main test metrics of requests without timestamps and past impressions.

        `outputs` are the predictions for such requests, which the signature `serving_default`
        takes. Each key of the result is a metric name with the prefix `serving_default_`.
        """
        metrics = self.compute_metrics(samples, outputs)
        return {SERVING_DEFAULT_PREFIX + name: metrics[name] for name in self.primary_metrics}

    def _add_verdicts(
        self, group: SampleGroup, results: Mapping[str, Results], chance_score: float
    ) -> None:
        """Stores the significance tests of the model's AUC or NDCG in the dict `group`.

        `verdict` compares it with the best baseline, and `chance_verdict` with `chance_score`, the
        metric of a random order. `results` has the predictions of the `MODEL` and of each baseline.
        Nothing is stored if the metric is undefined.
        """
        metric = self.sample_metric
        estimate = results[MODEL].estimate_metrics().get(metric)
        if estimate is None:
            return
        baselines = [name for name in results if name != MODEL]
        best_baseline = max(baselines, key=lambda name: group["scores"][name][metric] or 0.0)
        baseline_estimate = results[best_baseline].estimate_metrics()[metric]
        group["verdict"] = compare_estimates(metric, best_baseline, estimate, baseline_estimate)
        group["chance_verdict"] = compare_with_chance(metric, estimate, chance_score)


def compare_with_chance(metric: str, estimate: Estimate, chance_score: float) -> Verdict:
    """Tests whether `estimate` differs from `chance_score`, the `metric` of a random order."""
    return build_verdict(metric, "chance", estimate.value, chance_score, get_margin(estimate))


def select_serving_default_metrics(test_metrics: Metrics) -> Metrics:
    """Returns the `test_metrics` whose names begin with `serving_default_`, without that prefix."""
    return {
        name.removeprefix(SERVING_DEFAULT_PREFIX): score
        for name, score in test_metrics.items()
        if name.startswith(SERVING_DEFAULT_PREFIX)
    }
