"""Metrics with their uncertainty. Users are the unit, as one user's samples are not independent."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
import scipy.special

from tfreq.metrics.scores import compute_midranks

# With fewer users, even a difference that has the same sign for all of them has a p-value above
# 0.05 in a sign test. Their sample variance may be 0, and the t-interval would then be a point.
MIN_USER_COUNT = 6
# A smaller distance from 0 is floating-point error.
ROUNDING_TOLERANCE = 1e-9

type Outcome = Literal["ahead", "behind", "within_noise", "too_few_users"]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The value of a metric, with what is needed for its confidence interval and for paired tests.

    Attributes:
        value: The metric on the given samples.
        influence: How much each user moves the value. Its sum of squares is the variance over
            samples of users, and the influences of two models subtract to that of their difference.
        user_count: The number of users that the metric is computed over.
        seed_variances: For each mean over seeds in it, its variance and its degrees of freedom.
        degrees_of_freedom: Of the variance over users. It is below the default, `user_count - 1`,
            if some users have more rows than others.
    """

    value: float
    influence: np.ndarray
    user_count: int
    seed_variances: tuple[tuple[float, int], ...] = ()
    degrees_of_freedom: float | None = None

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Returns the paired difference of two estimates over the same users."""
        return Estimate(
            value=self.value - other.value,
            influence=self.influence - other.influence,
            user_count=min(self.user_count, other.user_count),
            seed_variances=self.seed_variances + other.seed_variances,
            degrees_of_freedom=min(self._get_degrees_of_freedom(), other._get_degrees_of_freedom()),
        )

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval as (lower, upper).

        It is None with fewer than `MIN_USER_COUNT` users, or if it is not finite.
        """
        margin = self.margin
        if self.user_count < MIN_USER_COUNT or not np.isfinite(self.value + margin):
            return None
        return self.value - margin, self.value + margin

    @property
    def is_positive(self) -> bool:
        """Whether the value is significantly above 0: its 95% interval exists and is above 0."""
        return classify_interval(self.interval) == "ahead"

    @property
    def is_negative(self) -> bool:
        """Whether the value is significantly below 0: its 95% interval exists and is below 0."""
        return classify_interval(self.interval) == "behind"

    @property
    def margin(self) -> float:
        """Half the width of the 95% confidence interval."""
        standard_error, degrees_of_freedom = self._compute_standard_error()
        return float(standard_error * scipy.special.stdtrit(degrees_of_freedom, 0.975))

    @property
    def standard_error(self) -> float:
        """The standard error of the value, which is NaN with fewer than two users."""
        return self._compute_standard_error()[0]

    @property
    def p_value(self) -> float:
        """The two-sided p-value of a t-test against a true value of 0."""
        standard_error, degrees_of_freedom = self._compute_standard_error()
        if not standard_error:
            return float(not self.value)
        t_statistic = abs(self.value) / standard_error
        return float(2 * scipy.special.stdtr(degrees_of_freedom, -t_statistic))

    def __format__(self, spec: str) -> str:
        """Formats the estimate as `value ± margin`. `spec` may be `+`, for an explicit sign."""
        return f"{self.value:{spec}.4f} ± {self.margin:.4f}".replace("nan", "n/a")

    def _get_degrees_of_freedom(self) -> float:
        """Returns the degrees of freedom of the variance over users, by default their count - 1."""
        return self.degrees_of_freedom or self.user_count - 1

    def _compute_standard_error(self) -> tuple[float, float]:
        """Computes the standard error over users and seeds, and its degrees of freedom.

        The degrees of freedom are Satterthwaite's approximation.
        """
        if self.user_count < 2:
            return np.nan, 1.0
        user_variance = float(np.sum(self.influence**2)) * self.user_count / (self.user_count - 1)
        components = [(user_variance, self._get_degrees_of_freedom()), *self.seed_variances]
        total_variance = sum(variance for variance, _ in components)
        denominator = sum(variance**2 / degrees for variance, degrees in components)
        degrees_of_freedom = total_variance**2 / denominator if denominator else 1.0
        return total_variance**0.5, degrees_of_freedom


def classify_interval(interval: tuple[float, float] | None) -> Outcome:
    """Classifies the confidence `interval` of a difference between two models' metrics.

    It is `ahead` if all of it is above 0, `behind` if all is below 0, `within_noise` if it comes
    within `ROUNDING_TOLERANCE` of 0 or contains it, and `too_few_users` if it is None.
    """
    if interval is None:
        return "too_few_users"
    lower, upper = interval
    if lower > ROUNDING_TOLERANCE:
        return "ahead"
    return "behind" if upper < -ROUNDING_TOLERANCE else "within_noise"


def average_over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the mean of one metric's `estimates` from training runs with different seeds.

    Its confidence interval covers the variance between the seeds, as well as that over users.
    """
    values = [estimate.value for estimate in estimates]
    seed_count = len(estimates)
    seed_variances: tuple[tuple[float, int], ...] = ()
    if seed_count > 1:
        seed_variances = ((float(np.var(values, ddof=1)) / seed_count, seed_count - 1),)
    return dataclasses.replace(
        estimates[0],
        value=float(np.mean(values)),
        influence=np.mean([estimate.influence for estimate in estimates], axis=0),
        seed_variances=seed_variances,
    )


def estimate_mean(
    values: np.ndarray, users: np.ndarray, user_limit: int, weights: np.ndarray | None = None
) -> Estimate:
    """Returns the mean of `values` `[n]`, with a standard error that is clustered by user.

    `users` `[n]` are indices below `user_limit`, and `weights` `[n]` make the mean a weighted one.
    A user with a large fraction of the values pulls the mean toward their own, so their residual
    understates the variance. Bell and McCaffrey's correction (CR2) rescales it by that leverage.
    """
    if weights is None:
        row_fractions = np.full(len(values), 1 / len(values))
    else:
        row_fractions = weights / weights.sum()
    value = float(row_fractions @ values)
    influence = np.bincount(users, row_fractions * (values - value), user_limit)
    leverage = np.bincount(users, row_fractions, user_limit)
    user_count = int(np.count_nonzero(leverage))
    if user_count < 2:
        return Estimate(value, influence, user_count)
    correction = np.sqrt((1 - 1 / user_count) / (1 - leverage))
    degrees_of_freedom = _compute_degrees_of_freedom(leverage)
    return Estimate(
        value, influence * correction, user_count, degrees_of_freedom=degrees_of_freedom
    )


def _compute_degrees_of_freedom(leverage: np.ndarray) -> float:
    """Computes the degrees of freedom for the t-interval of a mean that is clustered by user.

    `leverage` is each user's fraction of the averaged values, or of their weights. This is
    Satterthwaite's approximation for Bell and McCaffrey's variance estimator (CR2). It is `n - 1`
    for `n` users with equal fractions.
    """
    scaled = leverage**2 / (1 - leverage)
    return float(1 / (np.sum(leverage**2) + np.sum(scaled) ** 2 - np.sum(scaled**2)))


def estimate_auc(
    labels: np.ndarray, scores: np.ndarray, users: np.ndarray, user_limit: int
) -> Estimate:
    """Returns the AUC of `scores` `[n]` for the binary `labels` `[n]`, with a standard error.

    The standard error is DeLong's, clustered by user: the AUC is a mean over the positives, and
    likewise one over the negatives. `users` `[n]` are indices below `user_limit`.
    """
    midranks = compute_midranks(scores)

    def estimate_class_mean(in_class: np.ndarray) -> Estimate:
        """Averages, over one class's examples, the fraction of the other class that scores lower.

        The mask `in_class` selects the positives or the negatives, and a tie counts half. For the
        positives the result is the AUC, and for the negatives 1 minus the AUC.
        """
        lower_counts = midranks[in_class] - compute_midranks(scores[in_class])
        return estimate_mean(lower_counts / np.sum(~in_class), users[in_class], user_limit)

    over_positives = estimate_class_mean(labels == 1)
    over_negatives = estimate_class_mean(labels == 0)
    return dataclasses.replace(over_positives - over_negatives, value=over_positives.value)
