"""The thresholds that a candidate must meet to be pushed, and their TFMA configuration."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import tensorflow_model_analysis as tfma

from tfreq.errors import TfreqError
from tfreq.evaluation.registry import get_evaluation_class
from tfreq.tasks.task import Task
from tfx_pipeline.held_out_requests import LABEL_KEY, SLICE_KEY
from tfx_pipeline.metrics import MARGIN_SUFFIX, METRIC_CLASSES, VALUE_METRIC, PairedMargin

# The names of the two models in TFMA.
CANDIDATE = "candidate"
BLESSED = "blessed"
# The difference in these gets an interval. The first two are also compared within slices.
DECISION_METRICS = ("AUC", "NDCG@10", VALUE_METRIC)
# It is not at chance on noise, so it is never compared with the blessed model's.
BIASED_METRIC = "GAUC"
# A slice may drop this many times as much, because it has fewer samples and so more noise.
SLICE_TOLERANCE = 3


@dataclasses.dataclass(frozen=True)
class Gate:
    """The limits on a candidate's test scores.

    Attributes:
        floors: The minimum of each metric.
        max_drop: The fraction of the blessed model's score that the candidate may fall short by.
        baseline_margin: The same for the score of the best baseline.
        by_value: Whether the models are compared by value@10 alone. The floors still apply.
    """

    floors: Mapping[str, float]
    max_drop: float
    baseline_margin: float
    by_value: bool = False

    @classmethod
    def create(
        cls,
        task_class: type[Task],
        floors: Mapping[str, float],
        max_drop: float | None,
        baseline_margin: float = 0.0,
        by_value: bool = False,
    ) -> Self:
        """Creates the thresholds that a model must meet to be pushed, with the task's defaults.

        `floors` has the minimum of each metric. `max_drop` and `baseline_margin` are the allowed
        relative losses against the blessed model and the best baseline. An unknown metric, or a
        fraction outside 0 to 1, raises `TfreqError`. `by_value` applies to next-item models,
        because the examples of a click model are single impressions.
        """
        evaluation_class = get_evaluation_class(task_class)
        default_floors = evaluation_class.metric_thresholds
        if unknown_metrics := floors.keys() - default_floors.keys():
            raise TfreqError(
                f"A {task_class.name} model has floors for {' and '.join(default_floors)}, not "
                f"{unknown_metrics.pop()}."
            )
        if max_drop is None:
            max_drop = evaluation_class.relative_tolerance
        for option, fraction in ("--max-drop", max_drop), ("--baseline-margin", baseline_margin):
            if not 0 <= fraction <= 1:
                raise TfreqError(f"{option} is a fraction from 0 to 1, not {fraction}.")
        return cls(
            {**default_floors, **floors},
            max_drop,
            baseline_margin,
            by_value and task_class.retrieves,
        )

    def build_eval_config(self) -> tfma.EvalConfig:
        """Builds the TFMA config of each metric's minimum and maximum drop from the blessed model.

        The AUC or NDCG@10 is also compared in slices by history length, where it may drop
        `SLICE_TOLERANCE` times as much. The GAUC only has a minimum. With `by_value`, only value@10
        has a maximum drop.
        """
        overall = tfma.SlicingSpec()
        by_history_length = tfma.SlicingSpec(feature_keys=[SLICE_KEY])
        metric_configs = [tfma.MetricConfig(class_name="ExampleCount")]
        for name, floor in self.floors.items():
            metric_config = _create_metric_config(METRIC_CLASSES[name], name)
            if name == BIASED_METRIC or self.by_value:
                threshold = tfma.MetricThreshold()
            else:
                threshold = _create_drop_threshold(self.max_drop)
            threshold.value_threshold.lower_bound.value = floor
            metric_config.per_slice_thresholds.add(slicing_specs=[overall], threshold=threshold)
            if name in DECISION_METRICS and not self.by_value:
                metric_configs.append(_create_metric_config(PairedMargin, name + MARGIN_SUFFIX))
                metric_config.per_slice_thresholds.add(
                    slicing_specs=[by_history_length],
                    threshold=_create_drop_threshold(SLICE_TOLERANCE * self.max_drop),
                )
            metric_configs.append(metric_config)
        if self.by_value:
            metric_config = _create_metric_config(METRIC_CLASSES[VALUE_METRIC], VALUE_METRIC)
            metric_config.per_slice_thresholds.add(
                slicing_specs=[overall], threshold=_create_drop_threshold(self.max_drop)
            )
            margin_config = _create_metric_config(PairedMargin, VALUE_METRIC + MARGIN_SUFFIX)
            metric_configs += [metric_config, margin_config]
        model_specs = [
            tfma.ModelSpec(
                name=name,
                is_baseline=name == BLESSED,
                model_type=tfma.TF_GENERIC,
                signature_name="serving_examples",
                label_key=LABEL_KEY,
            )
            for name in (CANDIDATE, BLESSED)
        ]
        return tfma.EvalConfig(
            model_specs=model_specs,
            slicing_specs=[overall, by_history_length],
            metrics_specs=[tfma.MetricsSpec(metrics=metric_configs)],
        )


def _create_metric_config(metric_class: type, name: str) -> tfma.MetricConfig:
    """Creates the config by which TFMA imports `metric_class` and reports it as `name`."""
    return tfma.MetricConfig(
        class_name=metric_class.__name__, module=metric_class.__module__, config=f'"name": "{name}"'
    )


def _create_drop_threshold(max_drop: float) -> tfma.MetricThreshold:
    """Creates the threshold that allows a relative drop of `max_drop` from the blessed model."""
    threshold = tfma.MetricThreshold()
    threshold.change_threshold.direction = tfma.MetricDirection.HIGHER_IS_BETTER
    threshold.change_threshold.relative.value = -max_drop
    return threshold
