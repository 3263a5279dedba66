"""Metrics of top-k lists against all targets of their requests, under a horizon or a value."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from tfreq.data.examples.samples import Samples
from tfreq.evaluation.verdicts import Verdict, get_margin
from tfreq.metrics.estimates import Estimate, estimate_mean
from tfreq.metrics.list_scores import VALUE, compute_list_gains
from tfreq.metrics.scores import Metrics
from tfreq.tensors.batch import Outputs


class RequestLabels(NamedTuple):
    """The distinct target items of some requests. Every request has at least one.

    Attributes:
        users: `[requests]`, the user index of each request.
        request_indices: `[targets]`, each target's request, in ascending order.
        items: `[targets]`, the item indices.
        values: `[targets]`, the summed value of the item's target rows. A blank counts as 0.
    """

    users: np.ndarray
    request_indices: np.ndarray
    items: np.ndarray
    values: np.ndarray

    @classmethod
    def from_rows(
        cls, request_keys: np.ndarray, users: np.ndarray, items: np.ndarray, values: np.ndarray
    ) -> "RequestLabels":
        """Groups target rows into requests, in the order of `request_keys`. All are `[rows]`."""
        _, first_rows, row_requests = np.unique(
            request_keys, return_index=True, return_inverse=True
        )
        pairs, row_pairs = np.unique(
            row_requests.astype("int64") << 32 | items, return_inverse=True
        )
        return cls(
            users=users[first_rows],
            request_indices=pairs >> 32,
            items=(pairs & 0xFFFFFFFF).astype("int32"),
            values=np.bincount(row_pairs, np.nan_to_num(values)),
        )


class LabelWindow(TypedDict):
    """The period whose targets are the labels under a horizon, as `metrics.json` stores it.

    Attributes:
        cutoff: The time of all requests, in seconds. It is the start of the test period.
        horizon_seconds: The length that the period should have.
        covered_seconds: The part of it that the test period covers.
        is_truncated: Whether the test period is shorter than the horizon.
        new_users: How many users have a target in the period and no earlier event. No request could
            have been made for them, so they are not scored.
    """

    cutoff: float
    horizon_seconds: float
    covered_seconds: float
    is_truncated: bool
    new_users: int


class ValueCalibration(TypedDict):
    """The mean value of a top-k list, over requests that are selected without reading the labels.

    `expected` is the sum of the list's scores, and `realized` the value of its targets. `margin` is
    half the 95% interval of their difference, or None with too few users.
    """

    expected: float
    realized: float
    margin: float | None


class ListSummary(TypedDict):
    """The list metrics of the model and of each baseline, as `metrics.json` stores them.

    Attributes:
        requests: The number of scored requests. With a `window`, each is one user.
        k: The cutoff of the `margins`, of the `verdict` and of the `calibration`.
        scores: The metrics of each method.
        margins: Half the 95% interval of each method's metrics at `k`.
        verdict: The model against the best baseline, by value if there is one, or else by MAP.
    """

    requests: int
    k: int
    scores: dict[str, Metrics]
    margins: dict[str, Metrics]
    verdict: NotRequired[Verdict]
    window: NotRequired[LabelWindow]
    calibration: NotRequired[ValueCalibration]


@dataclasses.dataclass(frozen=True)
class ListEvaluation(abc.ABC):
    """Scores the top-k lists of a task's test requests.

    Methods that take `outputs` need those of the test samples, followed by those of
    `extra_samples`.

    Attributes:
        labels: The targets of the requests that have any.
        metric_names: The reported metrics of `compute_list_gains`, without their cutoffs.
        ks: The cutoffs.
        primary_k: The cutoff at which methods are compared.
        extra_samples: Requests that are no test samples, and that the model must predict too.
        window: Under a horizon, the period of the labels.
    """

    labels: RequestLabels
    metric_names: Sequence[str]
    ks: Sequence[int]
    primary_k: int
    extra_samples: Samples | None
    window: LabelWindow | None

    @abc.abstractmethod
    def rank_labels(self, outputs: Outputs) -> np.ndarray:
        """Returns the rank `[targets]` that the model gives to each of the `labels`, from 1."""

    @abc.abstractmethod
    def rank_labels_by_baselines(self) -> dict[str, np.ndarray]:
        """Returns the rank `[targets]` that each baseline gives to the `labels`, by its name."""

    @abc.abstractmethod
    def compute_chance_hit_rates(self) -> np.ndarray:
        """Computes each label's probability of a rank up to `primary_k` in a random order."""

    @abc.abstractmethod
    def measure_calibration(self, outputs: Outputs, k: int) -> ValueCalibration | None:
        """Compares the expected with the realized value of the top `k`. None if it cannot."""

    @property
    def has_values(self) -> bool:
        """Whether the targets have values."""
        return VALUE in self.metric_names

    @property
    def primary_metrics(self) -> list[str]:
        """The names of the metrics at `primary_k`. The last one decides between methods."""
        return [f"{name}@{self.primary_k}" for name in self.metric_names]

    def compute_gains(self, ranks: np.ndarray) -> dict[str, np.ndarray]:
        """Computes the reported metrics `[requests]` from the `ranks` of the labels, by name."""
        labels = self.labels
        gains = compute_list_gains(labels.request_indices, ranks, labels.values, self.ks)
        return {f"{name}@{k}": gains[f"{name}@{k}"] for name in self.metric_names for k in self.ks}

    def compute_metrics(self, ranks: np.ndarray) -> Metrics:
        """Computes the means over requests, and `total_value@k`, the sum of `value@k`.

        Without a request, the means are None.
        """
        gains = self.compute_gains(ranks)
        metrics: Metrics = {
            name: float(values.mean()) if len(values) else None for name, values in gains.items()
        }
        if self.has_values:
            metrics |= {f"total_{VALUE}@{k}": float(gains[f"{VALUE}@{k}"].sum()) for k in self.ks}
        return metrics

    def estimate_metrics(self, ranks: np.ndarray) -> dict[str, Estimate]:
        """Returns the `primary_metrics` with intervals over users, or nothing without a request."""
        users = self.labels.users
        if not len(users):
            return {}
        gains = self.compute_gains(ranks)
        return {
            name: estimate_mean(gains[name], users, users.max() + 1)
            for name in self.primary_metrics
        }

    def compute_calibration_metrics(self, outputs: Outputs) -> Metrics:
        """Computes `value_calibration@k`, the expected value divided by the realized one.

        It is None if no value is realized, and absent if it cannot be measured.
        """
        metrics: Metrics = {}
        for k in self.ks:
            if calibration := self.measure_calibration(outputs, k):
                realized = calibration["realized"]
                ratio = calibration["expected"] / realized if realized > 0 else None
                metrics[f"{VALUE}_calibration@{k}"] = ratio
        return metrics

    def compute_chance_value(self) -> float:
        """Computes the expected value@k, at `primary_k`, of ranking in a random order."""
        return float(self.compute_chance_hit_rates() @ self.labels.values) / len(self.labels.users)


def summarize_calibration(
    expected: np.ndarray, realized: np.ndarray, users: np.ndarray, weights: np.ndarray | None = None
) -> ValueCalibration:
    """Averages the `expected` and `realized` values of requests. All arrays are `[requests]`."""
    return ValueCalibration(
        expected=float(np.average(expected, weights=weights)),
        realized=float(np.average(realized, weights=weights)),
        margin=get_margin(estimate_mean(realized - expected, users, 0, weights)),
    )
