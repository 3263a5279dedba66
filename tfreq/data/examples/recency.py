"""Time-decayed item popularity."""

import numpy as np

from tfreq.data.time_range import TimeHistogram, find_activity_end

# The half-lives of the decayed counts, as fractions of the training period.
POPULARITY_HALF_LIVES = (0.1, 0.03, 0.01)
# This fraction of the oldest rows is left out of the period if it would make the period more than
# `MAX_PERIOD_RATIO` times as long.
OLDEST_FRACTION = 0.01
MAX_PERIOD_RATIO = 4


def find_recency_period(histogram: TimeHistogram) -> tuple[float, float]:
    """Returns the start and end time of the events, the time scale for popularity decay.

    The decay half-lives are fractions of this span. A few rows must not change what is recent for
    everyone, so outliers among the newest timestamps are left out. So is the oldest
    `OLDEST_FRACTION` of the rows, if it makes the span more than `MAX_PERIOD_RATIO` times as long.
    """
    oldest_time = float(histogram.lows[0])
    newest_time = find_activity_end(histogram)
    dense_start = float(histogram.lows[histogram.find_quantile_bin(OLDEST_FRACTION)])
    is_sparse = newest_time - oldest_time > MAX_PERIOD_RATIO * (newest_time - dense_start) > 0
    start_time = dense_start if is_sparse else oldest_time
    return start_time, newest_time


def compute_decayed_counts(
    items: np.ndarray, times: np.ndarray, period: tuple[float, float], size: int
) -> dict[float, np.ndarray]:
    """Computes each item's time-decayed event count `[size]`, for each half-life.

    Returns a dict by the half-lives in `POPULARITY_HALF_LIVES`, which are fractions of the length
    of `period`, a pair of start and end time.

    Args:
        items: The item index of each event.
        times: The time of each event, in seconds.
        period: The result of `find_recency_period`. An event at its end has weight 1.
        size: The number of item indices.
    """
    return {
        half_life: np.bincount(items, compute_decay_weights(times, period, half_life), size)
        for half_life in POPULARITY_HALF_LIVES
    }


def compute_decay_weights(
    times: np.ndarray, period: tuple[float, float], half_life: float
) -> np.ndarray:
    """Returns the weight of an event at each of `times`, which is 1 at the end of `period`.

    `half_life` is a fraction of the length of `period`, a pair of start and end time.
    """
    start_time, end_time = period
    relative_ages = np.maximum(end_time - times, 0) / (end_time - start_time or 1)
    return 0.5 ** (relative_ages / half_life)
