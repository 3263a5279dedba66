"""Sensitivity curves: the validation scores of several runs, by each setting that they vary."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfreq.evaluation.sections import Chart, Section, Series


class RunSummary(NamedTuple):
    """A run's settings, by `Name.setting`, and the content of its `metrics.json`."""

    settings: dict[str, Any]
    metrics: Mapping[str, Any]


def build_sensitivity_sections(runs: Sequence[RunSummary], is_search: bool) -> list[Section]:
    """Builds report sections of the validation metric by each setting that `runs` vary.

    Validation metrics are used because the curves serve to choose settings. A hyperparameter search
    (`is_search`) varies all settings together, so all its runs are pooled. Otherwise each group of
    runs that agree in all other settings gets its own section.
    """
    sections = []
    for setting in sorted({name for run in runs for name in run.settings}):
        # For each group of comparable runs, the scores by the `repr` of the setting's value.
        groups: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
        values_by_repr = {}
        for run in runs:
            if setting not in run.settings:
                continue
            value = run.settings[setting]
            values_by_repr[repr(value)] = value
            metric = run.metrics["monitored"]
            group_key = "" if is_search else repr(run.settings | {setting: ""})
            groups[group_key].setdefault(repr(value), []).append(run.metrics["valid"][metric])
        sections += [
            _build_setting_section(setting, f"Validation {metric}", scores, values_by_repr)
            for scores in groups.values()
            if len(scores) > 1
        ]
    return sections


def _build_setting_section(
    setting: str, metric: str, scores: dict[str, list[float]], values_by_repr: dict[str, Any]
) -> Section:
    """Builds a report section of the mean and the best `metric` for each value of `setting`.

    `scores` has the runs' metric values by the `repr` of the setting's value. `values_by_repr` maps
    that back to the value, for sorting.
    """
    try:
        labels = sorted(scores, key=values_by_repr.__getitem__)
    except TypeError:  # values of different types, such as None and a number
        labels = sorted(scores)
    best_scores = [max(scores[label]) for label in labels]
    mean_scores = [np.mean(scores[label]) for label in labels]
    table = [[setting, "Runs", f"{metric}, mean", "Best"]]
    for label, mean_score, best_score in zip(labels, mean_scores, best_scores, strict=True):
        table.append([label, str(len(scores[label])), f"{mean_score:.4f}", f"{best_score:.4f}"])
    series = {"mean": Series(labels, mean_scores), "best": Series(labels, best_scores)}
    chart = Chart(setting, metric, series)
    return Section(f"Sensitivity to {setting}", charts=[chart], table=table)
