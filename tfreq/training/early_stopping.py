"""Early stopping on a validation metric, for which higher is better."""

import math
from collections.abc import Iterable, Mapping, Sequence

from tfreq.errors import BadSettingsError

# Scores that differ by less than this count as equal.
SCORE_TOLERANCE = 1e-12


def select_monitor(metrics: Mapping[str, float | None], monitors: Sequence[str]) -> str:
    """Returns the metric for early stopping: the first of `monitors` not None in `metrics`.

    Raises:
        BadSettingsError: If all of the values are None.
    """
    for name in monitors:
        if metrics[name] is not None:
            return name
    raise BadSettingsError(
        f"The validation {monitors[-1]} is undefined: the validation samples are all of one "
        "class, or the model's scores are not finite."
    )


def get_monitored_score(metrics: Mapping[str, float | None], monitors: Sequence[str]) -> float:
    """Returns the early-stopping score: the value of the first of `monitors` that is not None.

    Raises `BadSettingsError` if all of them are None in `metrics`.
    """
    score = metrics[select_monitor(metrics, monitors)]
    assert score is not None
    return score


def is_improvement(score: float, best_score: float | None) -> bool:
    """Returns whether `score` exceeds `best_score` by more than `SCORE_TOLERANCE`.

    It is True if `best_score` is None, as it is before the first epoch.
    """
    return best_score is None or score > best_score + SCORE_TOLERANCE


def count_epochs_without_gain(scores: Iterable[float], min_gain: float) -> int:
    """Counts the epochs since the last gain in `scores`, which has one score per epoch.

    A gain is a score above `1 + min_gain` times that of the previous gain. The first score counts
    as a gain.
    """
    epoch_count = 0
    threshold = -math.inf
    for score in scores:
        if is_improvement(score, threshold):
            epoch_count = 0
            threshold = score * (1 + min_gain)
        else:
            epoch_count += 1
    return epoch_count
