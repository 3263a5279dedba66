"""The table that compares the model with the heuristic baselines on the same test samples."""

from collections.abc import Mapping, Sequence

from tfreq.evaluation.sections import Section
from tfreq.evaluation.task_evaluation import ALL_SAMPLES, MODEL, SampleGroup
from tfreq.evaluation.verdicts import Verdict, describe_verdict


def build_baseline_section(
    groups: Mapping[str, SampleGroup], primary_metrics: Sequence[str]
) -> Section:
    """Builds the report section that compares the model's test metrics with the baselines'.

    `groups` has the metrics of all test samples and of subsets of them. The table has a row for the
    model and for each baseline, and the note says whether the model is significantly ahead of the
    best baseline. If the test metric is undefined, there is no table.
    """
    overall = groups[ALL_SAMPLES]
    if "verdict" not in overall:
        return Section("Baselines", "The test scores are undefined, so nothing can be compared.")
    # The group and the metric of each column, by its heading.
    columns = {
        metric: (overall, metric)
        for metric in primary_metrics
        if overall["scores"][MODEL].get(metric) is not None
    }
    subgroups = {name: group for name, group in groups.items() if name != ALL_SAMPLES}
    if len(subgroups) > 1:  # a single subgroup holds all samples
        for name, group in subgroups.items():
            metric = primary_metrics[-1]
            heading = f"{metric}, {name} ({group['samples'] / overall['samples']:.0%})"
            columns[heading] = (group, metric)
    table = [["", *columns]]
    for method in overall["scores"]:
        scores = [group["scores"][method][metric] for group, metric in columns.values()]
        table.append([method, *(f"{score:.4f}" for score in scores)])
    return Section(
        "Baselines", describe_best_baseline("The model", overall["verdict"]), table=table
    )


def describe_best_baseline(subject: str, verdict: Verdict) -> str:
    """Formats the `verdict` of `subject` against the best baseline as a sentence."""
    verdict = verdict.copy()
    verdict["reference"] = f"the best baseline, {verdict['reference']}"
    return describe_verdict(subject, verdict)
