"""The table of recall, MAP and value of the model and the baselines, for console and report."""

from tfreq.data.times import format_time
from tfreq.evaluation.baseline_summary import describe_best_baseline
from tfreq.evaluation.list_evaluation import LabelWindow, ListSummary, ValueCalibration
from tfreq.evaluation.sections import Section
from tfreq.evaluation.task_evaluation import MODEL
from tfreq.metrics.list_scores import VALUE

SECONDS_BY_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


def build_list_section(summary: ListSummary) -> Section:
    """Builds the section with each method's list metrics and their 95% intervals.

    The note defines the requests and their labels, and has the calibration of the expected value.
    Without a value it ends with the verdict by MAP. Without a request, there is no table.
    """
    window = summary.get("window")
    title = "From one cutoff" if window else "Value"
    if window:
        lines = _describe_window(window, summary["requests"])
    else:
        lines = [f"Means over the {summary['requests']:,} test requests that have a target."]
    if not summary["requests"]:
        return Section(title, "\n".join(lines))
    total_name = f"total_{VALUE}@{summary['k']}"
    has_values = total_name in summary["scores"][MODEL]
    table = [["", *summary["margins"][MODEL]] + [total_name] * has_values]
    for method, scores in summary["scores"].items():
        margins = summary["margins"][method]
        row = [method, *(_format_interval(scores[name], margins[name]) for name in margins)]
        table.append([*row, f"{scores[total_name]:,.2f}"] if has_values else row)
    if has_values:
        lines.append(
            f"{VALUE}@{summary['k']} is the value of the targets among a request's top "
            f"{summary['k']}, in the unit of the value column."
        )
    else:
        lines.append(describe_best_baseline("From the cutoff, the model", summary["verdict"]))
    if calibration := summary.get("calibration"):
        lines.append(_describe_calibration(calibration, summary["k"], window))
    return Section(title, "\n".join(lines), table=table)


def _describe_window(window: LabelWindow, user_count: int) -> list[str]:
    """Returns sentences on the cutoff, the `user_count` scored users, and a short test period."""
    covered = _format_duration(window["covered_seconds"])
    lines = [
        f"One request for each user at {format_time(window['cutoff'])}. Means over the "
        f"{user_count:,} users with an earlier event and a target in the next {covered}."
    ]
    if window["new_users"]:
        lines.append(f"{window['new_users']:,} users with a target have no earlier event.")
    if window["is_truncated"]:
        lines.append(
            f"The test period of {covered} is shorter than the horizon of "
            f"{_format_duration(window['horizon_seconds'])}, so the labels end with it."
        )
    return lines


def _describe_calibration(calibration: ValueCalibration, k: int, window: LabelWindow | None) -> str:
    """Returns a sentence with the expected and the realized value of the top `k`."""
    text = (
        f"Over all {'users' if window else 'requests'}, with or without a target, the model "
        f"expects {calibration['expected']:.4f} from its top {k}, and "
        f"{calibration['realized']:.4f} is realized"
    )
    margin = calibration["margin"]
    text += "." if margin is None else f" (95% margin of the difference: {margin:.4f})."
    if window and window["is_truncated"]:
        text += " The expectation is for the whole horizon."
    return text


def _format_interval(value: float | None, margin: float | None) -> str:
    """Formats `value ± margin`, or `value` alone without a margin."""
    return f"{value:.4f}" if margin is None else f"{value:.4f} ± {margin:.4f}"


def _format_duration(seconds: float) -> str:
    """Formats `seconds` in the largest unit of which it has at least two, such as `6.5 days`."""
    unit = next((unit for unit, size in SECONDS_BY_UNIT.items() if seconds >= 2 * size), "seconds")
    return f"{round(seconds / SECONDS_BY_UNIT[unit], 2):g} {unit}"
