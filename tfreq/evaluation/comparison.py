"""The tables of a comparison: each variant's scores, with a paired test against the first."""

import dataclasses
from collections.abc import Mapping

import pyarrow as pa

from tfreq.evaluation.sections import format_markdown_table
from tfreq.metrics.estimates import Estimate, classify_interval


@dataclasses.dataclass(frozen=True)
class VariantResult:
    """The test scores and the costs of one variant, as means over its seeds."""

    estimates: dict[str, Estimate]
    best_epoch: float
    train_seconds: float
    request_seconds: float
    decision_metric: str


def build_comparison_table(results: Mapping[str, VariantResult]) -> pa.Table:
    """Builds the result of `tfreq.compare`: a row for each compared model or configuration.

    The columns are the test metrics with their 95% margins, the paired test against the first row,
    the best epoch, the training time and the request latency.
    """
    records = []
    for (name, result), delta in zip(
        results.items(), _compute_deltas_to_first_variant(results), strict=True
    ):
        record: dict[str, object] = {"variant": name}
        for column, estimate in (result.estimates | {"delta": delta}).items():
            record[column] = estimate.value if estimate else None
            record[f"{column}_margin"] = estimate.margin if estimate else None
        record |= {
            "p": delta.p_value if delta else None,
            "best_epoch": float(result.best_epoch),
            "train_seconds": result.train_seconds,
            "request_ms": 1000 * result.request_seconds,
            "verdict": classify_interval(delta.interval) if delta else None,
        }
        records.append(record)
    return pa.Table.from_pylist(records)


def format_comparison(results: Mapping[str, VariantResult], seed_count: int) -> str:
    """Formats the test metrics and costs of the compared configurations as a Markdown table.

    Each row has a paired test against the first one. A note below says whether the confidence
    intervals are over users only, or also over `seed_count` seeds.
    """
    reference_name, reference = next(iter(results.items()))
    test_headings = [f"Δ {reference.decision_metric}", "p", "Verdict"]
    table = [["", *reference.estimates, *test_headings, "Best epoch", "Run s", "Request ms"]]
    for (name, result), delta in zip(
        results.items(), _compute_deltas_to_first_variant(results), strict=True
    ):
        table.append(
            [
                name,
                *map(format, result.estimates.values()),
                *_format_paired_test(delta),
                f"{result.best_epoch:.0f}",
                f"{result.train_seconds:.0f}",
                f"{1000 * result.request_seconds:.1f}",
            ]
        )
    units = "users, but not over seeds, as there is one"
    if seed_count > 1:
        units = f"users and {seed_count} seeds"
    return (
        f"{format_markdown_table(table)}\n\nThese are test scores, with 95% intervals over "
        f"{units}.\nΔ, p and the verdict are from a paired test against {reference_name}."
    )


def _compute_deltas_to_first_variant(results: Mapping[str, VariantResult]) -> list[Estimate | None]:
    """Computes each compared configuration's decision metric minus that of the first one.

    The list has the order of `results`, with None for the first configuration itself.
    """
    reference, *others = results.values()
    metric = reference.decision_metric
    return [None, *(other.estimates[metric] - reference.estimates[metric] for other in others)]


def _format_paired_test(delta: Estimate | None) -> list[str]:
    """Formats the metric difference `delta` as three table cells, which are empty for None.

    They are the difference with its margin, its p-value, and the test result, such as `ahead`.
    """
    if delta is None:
        return ["", "", ""]
    p_value = "< 0.001" if delta.p_value < 0.001 else f"{delta.p_value:.3f}".replace("nan", "n/a")
    return [f"{delta:+}", p_value, classify_interval(delta.interval).replace("_", " ")]
