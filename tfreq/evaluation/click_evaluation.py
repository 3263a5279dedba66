"""The metrics and baselines of the click task, which score logged or sampled impressions."""

import dataclasses
import functools
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfreq.data.examples.samples import Samples
from tfreq.data.inputs import CANDIDATES, TRAINING_ONLY_SCOPES
from tfreq.data.log import Split
from tfreq.evaluation.click_baselines import compute_click_rates, score_with_count_features
from tfreq.evaluation.click_lists import ClickListEvaluation
from tfreq.evaluation.click_results import ClickResults
from tfreq.evaluation.results import Results
from tfreq.evaluation.sections import Section
from tfreq.evaluation.slices import build_calibration_section
from tfreq.evaluation.task_evaluation import ALL_SAMPLES, MODEL, SampleGroup, TaskEvaluation
from tfreq.metrics.scores import Metrics, compute_auc, compute_click_metrics
from tfreq.tasks.click.task import ClickTask
from tfreq.tensors.batch import Outputs

MEAN_AUC = "mean_AUC"
# FEDIN's paper stops by GAUC. The AUC is the fallback where no user has both classes.
PAPER_MONITORED_METRICS = ("GAUC", "AUC")
CHANCE_AUC = 0.5


class Impressions(NamedTuple):
    """The item index, the label and the user index of each impression, `[n]` each."""

    items: np.ndarray
    labels: np.ndarray
    users: np.ndarray


class ClickEvaluation(TaskEvaluation):
    """Computes AUC, GAUC, log loss and calibration from the predictor's `logits`."""

    metric_thresholds = MappingProxyType({"AUC": 0.52, "GAUC": 0.0})
    relative_tolerance = 0.01
    primary_metrics = ("AUC", "GAUC", "logloss")
    # Not GAUC: a user's later scores depend on that user's earlier labels, which biases it.
    sample_metric = "AUC"

    task: ClickTask

    def __init__(self, task: ClickTask) -> None:
        self.task = task
        self.monitored_metrics = _choose_monitored_metrics(task)

    @functools.cached_property
    def list_evaluation(self) -> ClickListEvaluation | None:
        """Scores the value of the top impressions, if they have values and come in lists."""
        return ClickListEvaluation.create(self.task)

    def compute_metrics(self, samples: Samples, outputs: Outputs) -> Metrics:
        """Computes the AUC, GAUC, log loss, calibration and ECE of the predicted clicks.

        Each auxiliary label gets the same metrics, as `<label>_<metric>`. `mean_AUC`, the mean over
        all labels, is added if early stopping monitors it.
        """
        impressions = self._list_impressions(samples)
        users = impressions.users
        metrics = compute_click_metrics(impressions.labels, outputs["logits"].ravel(), users)
        for column, label_name in enumerate(self.task.schema.auxiliary_labels, start=1):
            label_metrics = compute_click_metrics(
                samples.outcomes[:, column], outputs["all_labels"][:, 0, column], users
            )
            metrics |= {f"{label_name}_{name}": value for name, value in label_metrics.items()}
        if MEAN_AUC in self.monitored_metrics:
            metrics[MEAN_AUC] = _compute_mean_auc(samples, outputs)
        return metrics

    def build_results(self, samples: Samples, outputs: Outputs) -> ClickResults:
        """Builds a table of item, logit and label, with one row for each candidate of `samples`."""
        impressions = self._list_impressions(samples)
        candidate_count = len(impressions.items) // len(samples)
        return ClickResults(
            dataset=self.task.dataset,
            samples=samples,
            sample_indices=np.repeat(np.arange(len(samples)), candidate_count),
            items=impressions.items,
            logits=outputs["logits"].ravel(),
            labels=impressions.labels,
        )

    def compare_with_baselines(self, samples: Samples, outputs: Outputs) -> dict[str, SampleGroup]:
        """Computes the AUC and the GAUC on `samples` of the model and of simple baselines.

        The baselines are item popularity and, if there are labeled training samples, the item's
        click rate and logistic regressions on any count features. The result has the single key
        `ALL_SAMPLES`, with these metrics and, if the AUC is defined, the model's paired tests
        against the best baseline and against chance.
        """
        task = self.task
        items, labels, users = self._list_impressions(samples)
        scores_by_method = {
            MODEL: outputs["logits"].ravel(),
            "popularity": task.dataset.popularity[items],
        }
        train_samples = task.splits[Split.TRAIN]
        if task.has_labels and len(train_samples):
            scores_by_method["click rate"] = compute_click_rates(task.dataset)[items]
            if task.count_features.is_enabled:
                sampler = task.count_features.staleness_sampler
                scores_by_method |= score_with_count_features(sampler, train_samples, samples)
        metrics_by_method: dict[str, Metrics] = {
            method: {"AUC": compute_auc(labels, scores), "GAUC": compute_auc(labels, scores, users)}
            for method, scores in scores_by_method.items()
        }
        group = SampleGroup(samples=len(samples), scores=metrics_by_method)
        model_results = self.build_results(samples, outputs)
        results = {
            method: dataclasses.replace(model_results, logits=scores)
            for method, scores in scores_by_method.items()
        }
        self._add_verdicts(group, results, CHANCE_AUC)
        return {ALL_SAMPLES: group}

    def build_diagnostic_section(self, results: Results) -> Section:
        """Builds the report section that plots observed against predicted click rates."""
        assert isinstance(results, ClickResults)
        return build_calibration_section(results, self.task.list_notes())

    def build_request_lists(
        self, rows: Samples, indices: np.ndarray
    ) -> tuple[dict[str, pa.Array], pa.Array]:
        """Returns the candidate inputs and the click labels of serving requests for samples `rows`.

        The inputs are the candidates' raw ids and any real-time impression and click counts, by
        input name. Each array is flat, one sample after another. `indices`, the samples' indices in
        their split, seed the sampled negatives.
        """
        items, labels = self.task.select_candidates(rows, indices)
        inputs = {CANDIDATES.name: self.task.catalog.get_raw_ids(items.ravel())}
        inputs |= self.task.count_features.build_realtime_request_inputs(rows)
        return inputs, pa.array(labels.ravel().astype("float32"))

    def _list_impressions(self, samples: Samples) -> Impressions:
        """Returns flat arrays of item index, click label and user for all candidates of `samples`.

        There is one entry for each candidate, sampled negatives included.
        """
        items, labels = self.task.select_candidates(samples, np.arange(len(samples)))
        users = np.repeat(samples.user, items.shape[1])
        return Impressions(items.ravel(), labels.ravel().astype("int8"), users)


def _choose_monitored_metrics(task: ClickTask) -> tuple[str, ...]:
    """Returns the names of the validation metrics for early stopping, in order of preference.

    A log with labels uses the mean AUC over the click and any auxiliary labels, if the network has
    impression and click counts as features, a probability calibration, or training-only inputs such
    as the display position. Otherwise FEDIN with its paper's settings uses the GAUC, with the AUC
    as a fallback, and any other configuration uses the AUC.
    """
    if task.has_labels:
        # Also without count features, so that a search compares all its trials by one metric.
        is_calibrated = bool(task.dataset.impressions) and task.settings.calibrate
        if (
            task.count_features.is_enabled
            or is_calibrated
            or task.schema.get_field_sizes(*TRAINING_ONLY_SCOPES)
        ):
            return (MEAN_AUC,)
    return PAPER_MONITORED_METRICS if task.settings.is_paper_model else ("AUC",)


def _compute_mean_auc(samples: Samples, outputs: Outputs) -> float | None:
    """Computes the mean of the AUCs of the click label and of any auxiliary labels.

    Undefined AUCs are skipped, but the result is None if the click's is undefined. The position
    bias is added to the logits. Otherwise early stopping would prefer the epoch that has mistaken
    the most position bias for relevance.
    """
    logits = (outputs["all_labels"] + outputs.get("bias", 0))[:, 0]
    aucs = list(map(compute_auc, samples.outcomes.T, logits.T))
    if aucs[0] is None:
        return None
    return float(np.mean([auc for auc in aucs if auc is not None]))
