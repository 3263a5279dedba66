"""The metrics that TFMA lacks. Its own NDCG would need an example for every item."""

from collections.abc import Iterable, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
from tensorflow_model_analysis.metrics import metric_types

from tfreq.evaluation.verdicts import get_margin
from tfreq.metrics.estimates import Estimate, estimate_auc, estimate_mean
from tfreq.metrics.scores import compute_auc, compute_rank_gains, compute_ranking_metrics
from tfx_pipeline.held_out_requests import USER_KEY, VALUES_KEY

CUTOFF = 10
VALUE_METRIC = f"value@{CUTOFF}"
# TFMA cannot compare with a baseline of 0, which would then never be replaced.
MIN_METRIC_VALUE = 1e-9
MARGIN_SUFFIX = "_margin"

# The numbers that a metric keeps of one prediction. The last one is the user index.
type Row = tuple[Any, ...]


class _ExactMetric(metric_types.Metric):
    """A metric that collects a few numbers of each example, and is computed from all of them.

    `Data.max_eval_samples` bounds the number of examples.
    """

    def __init__(self, name: str) -> None:
        super().__init__(self._create_computations, name=name)

    def extract_value_rows(
        self, labels: np.ndarray, values: np.ndarray, prediction: Any, user: int
    ) -> list[Row]:
        """Like `extract_rows`, for a request whose `labels` have `values`. By default, none."""
        return []

    def extract_rows(self, labels: np.ndarray, prediction: Any, user: int) -> list[Row]:
        """Returns the tuples that the metric needs from one example, such as (label, score, user).

        The last entry of each tuple is the `user` index.
        """
        raise NotImplementedError

    def compute_value(self, *columns: np.ndarray) -> float | None:
        """Computes the metric over all examples, or returns None if it is undefined.

        `columns` has one array for each collected field, such as labels, scores and users.
        """
        raise NotImplementedError

    def compute_estimate(self, *columns: np.ndarray) -> Estimate | None:
        """Computes the metric with its confidence interval over users, or None if it is undefined.

        `columns` has one array for each collected field, such as labels, scores and users.
        """
        raise NotImplementedError

    def _create_computations(self, name: str, model_names: list[str] | None = None) -> list[Any]:
        """Creates a TFMA computation of the metric `name` for each of `model_names`."""
        keys = [metric_types.MetricKey(name, model_name) for model_name in model_names or [""]]
        preprocessors = [metric_types.FeaturePreprocessor([USER_KEY, VALUES_KEY])]
        return [
            metric_types.MetricComputation([key], preprocessors, _RowCombiner(self, key))
            for key in keys
        ]


class PooledAUC(_ExactMetric):
    """The exact AUC. TFMA's own uses bins, which are too coarse for small probabilities."""

    def extract_rows(self, labels: np.ndarray, prediction: Any, user: int) -> list[Row]:
        """Returns a (label, click probability, user) tuple for each candidate of one example."""
        if isinstance(prediction, dict):  # a model of several labels
            prediction = prediction["probabilities"]
        pairs = zip(labels.tolist(), np.ravel(prediction).tolist(), strict=True)
        return [(label, probability, user) for label, probability in pairs]

    def compute_value(self, *columns: np.ndarray) -> float | None:
        """Computes the AUC from the `columns` (labels, scores, users), or None if undefined."""
        labels, scores, _ = columns
        return compute_auc(labels, scores)

    def compute_estimate(self, *columns: np.ndarray) -> Estimate | None:
        """Computes the AUC with its confidence interval over users, or None if it is undefined.

        `columns` are the labels, the scores and the users of all candidates.
        """
        labels, scores, users = columns
        if self.compute_value(*columns) is None:
            return None
        return estimate_auc(labels, scores, users, users.max() + 1)


class GroupedAUC(PooledAUC):
    """The GAUC. As in training, the AUC is the fallback where no user has both classes."""

    def compute_value(self, *columns: np.ndarray) -> float | None:
        """Computes the GAUC from the `columns` (labels, scores, users).

        That is the mean of the users' AUCs, weighted by their impressions. If no user has both
        classes, it is the AUC over all impressions.
        """
        labels, scores, users = columns
        grouped_auc = compute_auc(labels, scores, users)
        return compute_auc(labels, scores) if grouped_auc is None else grouped_auc


class RankingMetric(_ExactMetric):
    """`HR@10` or `NDCG@10`, as its name says."""

    def extract_rows(self, labels: np.ndarray, prediction: Any, user: int) -> list[Row]:
        """Returns one (rank, user) tuple, with the target's rank in the predicted items, from 1.

        The target is `labels[0]`. Its rank is infinite if it is not listed.
        """
        positions = np.flatnonzero(np.ravel(prediction["items"]) == labels[0])
        return [(positions[0] + 1.0 if len(positions) else np.inf, user)]

    def compute_value(self, *columns: np.ndarray) -> float | None:
        """Computes HR@10 or NDCG@10, by this metric's name, from the `columns` (ranks, users)."""
        ranks, _ = columns
        return compute_ranking_metrics(ranks, [CUTOFF])[self.name]

    def compute_estimate(self, *columns: np.ndarray) -> Estimate | None:
        """Computes HR@10 or NDCG@10 with its 95% interval, from the `columns` (ranks, users)."""
        ranks, users = columns
        return estimate_mean(compute_rank_gains(ranks, [CUTOFF])[self.name], users, users.max() + 1)


class ValueMetric(_ExactMetric):
    """`value@10`: the mean value of the targets among a request's top items."""

    def extract_rows(self, labels: np.ndarray, prediction: Any, user: int) -> list[Row]:
        """Returns nothing, because the example of a test sample has only one of the targets."""
        return []

    def extract_value_rows(
        self, labels: np.ndarray, values: np.ndarray, prediction: Any, user: int
    ) -> list[Row]:
        """Returns one (value, user) tuple, with the sum of the `values` of the listed `labels`."""
        is_listed = np.isin(labels, np.ravel(prediction["items"])[:CUTOFF])
        return [(float(values[is_listed].sum()), user)]

    def compute_value(self, *columns: np.ndarray) -> float | None:
        """Computes the mean value from the `columns` (values, users)."""
        return float(columns[0].mean())

    def compute_estimate(self, *columns: np.ndarray) -> Estimate | None:
        """Computes the mean value with its 95% interval, from the `columns` (values, users)."""
        values, users = columns
        return estimate_mean(values, users, users.max() + 1)


METRIC_CLASSES = {
    "AUC": PooledAUC,
    "GAUC": GroupedAUC,
    "HR@10": RankingMetric,
    "NDCG@10": RankingMetric,
    VALUE_METRIC: ValueMetric,
}


class PairedMargin(metric_types.Metric):
    """The half-width of the 95% interval of the difference between two models, or NaN without one.

    Its name is a key of `METRIC_CLASSES`, followed by `MARGIN_SUFFIX`.
    """

    def __init__(self, name: str) -> None:
        super().__init__(self._create_computations, name=name)

    def _create_computations(self, name: str, model_names: list[str] | None = None) -> list[Any]:
        """Creates the TFMA computation of the 95% margin of two models' difference in a metric.

        `name` is that metric's name followed by `MARGIN_SUFFIX`.
        """
        metric_name = name.removesuffix(MARGIN_SUFFIX)
        keys = [metric_types.MetricKey(name, model_name) for model_name in model_names or [""]]
        combiner = _PairedRowCombiner(METRIC_CLASSES[metric_name](metric_name), keys)
        preprocessors = [metric_types.FeaturePreprocessor([USER_KEY, VALUES_KEY])]
        return [metric_types.MetricComputation(keys, preprocessors, combiner)]


class _RowCombiner(beam.CombineFn):
    """Collects the rows of one model's predictions, and computes `metric` from them."""

    def __init__(self, metric: _ExactMetric, key: metric_types.MetricKey) -> None:
        self._metric = metric
        self._key = key

    def create_accumulator(self) -> list[Row]:
        """Creates Beam's empty accumulator: a list for tuples such as (label, score, user)."""
        return []

    def add_input(self, rows: list[Row], inputs: metric_types.StandardMetricInputs) -> list[Row]:
        """Appends one example's tuples, such as (label, score, user), to the accumulator `rows`."""
        rows += self._extract_model_rows(inputs, self._key.model_name)
        return rows

    def merge_accumulators(self, accumulators: Iterable[list[Row]]) -> list[Row]:
        """Concatenates the lists of per-example tuples that several Beam workers have collected."""
        return [row for rows in accumulators for row in rows]

    def extract_output(self, rows: list[Row]) -> dict[metric_types.MetricKey, float]:
        """Computes the metric from the tuples of all examples, and returns it under its TFMA key.

        An undefined value, or one below `MIN_METRIC_VALUE`, becomes that constant, as TFMA cannot
        compare with 0.
        """
        value = self._metric.compute_value(*_transpose_rows(rows)) if rows else None
        return {self._key: max(value or 0, MIN_METRIC_VALUE)}

    def _extract_model_rows(
        self, inputs: metric_types.StandardMetricInputs, model_name: str
    ) -> list[Row]:
        """Returns one example's tuples, such as (label, score, user), for model `model_name`."""
        labels = np.ravel(inputs.get_by_key("labels", model_name))
        prediction = inputs.get_by_key("predictions", model_name)
        user = inputs.features[USER_KEY].item()
        values = inputs.features.get(VALUES_KEY)
        if values is None or np.isnan(values).all():
            return self._metric.extract_rows(labels, prediction, user)
        return self._metric.extract_value_rows(labels, np.ravel(values), prediction, user)


class _PairedRowCombiner(_RowCombiner):
    """Collects tuples that hold one row for each model of `keys`, and computes their margin."""

    def __init__(self, metric: _ExactMetric, keys: Sequence[metric_types.MetricKey]) -> None:
        super().__init__(metric, keys[0])
        self._keys = keys

    def add_input(self, rows: list[Row], inputs: metric_types.StandardMetricInputs) -> list[Row]:
        """Appends one example's predictions to the accumulator `rows`, paired across the models.

        Each entry has one tuple, such as (label, score, user), for each model.
        """
        rows_by_model = [self._extract_model_rows(inputs, key.model_name) for key in self._keys]
        rows += zip(*rows_by_model, strict=True)
        return rows

    def extract_output(self, rows: list[Row]) -> dict[metric_types.MetricKey, float]:
        """Computes the half-width of the 95% interval of the two models' difference in the metric.

        It is returned under each model's TFMA key. It is NaN if there is only one model, if the
        metric is undefined, or if there are too few users.
        """
        estimates = [
            self._metric.compute_estimate(*_transpose_rows(model_rows))
            for model_rows in zip(*rows, strict=True)
        ]
        match estimates:
            case [Estimate() as first, Estimate() as second]:
                margin = get_margin(first - second)
            case _:
                margin = None
        return dict.fromkeys(self._keys, np.nan if margin is None else margin)


def _transpose_rows(rows: Sequence[Row]) -> list[np.ndarray]:
    """Converts `rows`, tuples such as (label, score, user), to one array for each field."""
    return [np.array(column) for column in zip(*rows, strict=True)]
