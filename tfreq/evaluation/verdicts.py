"""Verdicts of paired comparisons. Only an interval that excludes 0 makes one side the better."""

from collections.abc import Mapping
from typing import TypedDict

from tfreq.metrics.estimates import Estimate, Outcome, classify_interval

OUTCOME_PHRASES: Mapping[Outcome, str] = {
    "ahead": "is ahead of",
    "behind": "loses to",
    "within_noise": "is within noise of",
    "too_few_users": "has too few test users for a comparison with",
}


class Verdict(TypedDict):
    """The comparison of a `score` with that of a `reference`, as `metrics.json` stores it.

    `interval` is the 95% confidence interval of `score - reference_score`.
    """

    metric: str
    reference: str
    score: float
    reference_score: float
    interval: list[float] | None
    outcome: Outcome


def build_verdict(
    metric: str, reference: str, score: float, reference_score: float, margin: float | None
) -> Verdict:
    """Tests whether `score` differs significantly from `reference_score`, and returns a dict.

    `reference` names what is compared with, and `margin` is the half-width of the difference's 95%
    interval. The dict has both scores, that interval, and the test's `outcome`: `ahead`, `behind`,
    `within_noise` (not significant), or `too_few_users` if `margin` is None.
    """
    difference = score - reference_score
    interval = None if margin is None else (difference - margin, difference + margin)
    return Verdict(
        metric=metric,
        reference=reference,
        score=score,
        reference_score=reference_score,
        interval=None if interval is None else list(interval),
        outcome=classify_interval(interval),
    )


def get_margin(estimate: Estimate) -> float | None:
    """Returns the half-width of the interval of `estimate`, or None if it has no interval."""
    return None if estimate.interval is None else estimate.margin


def compare_estimates(
    metric: str, reference: str, estimate: Estimate, reference_estimate: Estimate
) -> Verdict:
    """Returns the paired significance test of two models' `metric` on the same test samples.

    The dict has both values, the 95% interval of their difference (None with too few users), and
    the test result, such as `ahead`. `reference` names the model of `reference_estimate`.
    """
    margin = get_margin(estimate - reference_estimate)
    return build_verdict(metric, reference, estimate.value, reference_estimate.value, margin)


def describe_verdict(
    subject: str, verdict: Verdict, phrases: Mapping[Outcome, str] = OUTCOME_PHRASES
) -> str:
    """Formats `verdict`, a significance test's result, as a sentence with scores and interval.

    It begins like `<subject> is ahead of <reference>`. `phrases` maps each possible result, such as
    `ahead` or `behind`, to its wording. The interval is left out if there is none.
    """
    claim = f"{subject} {phrases[verdict['outcome']]} {verdict['reference']}"
    metric = verdict["metric"]
    scores = f"{metric} is {verdict['score']:.4f} against {verdict['reference_score']:.4f}"
    if verdict["interval"] is None:
        return f"{claim}: {scores}."
    lower, upper = verdict["interval"]
    return f"{claim}: {scores} (95% interval of the difference: {lower:+.4f} to {upper:+.4f})."
