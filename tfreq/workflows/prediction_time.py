"""The time for which `predict` recommends: its argument `now`, and the default."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from tfreq.data import times
from tfreq.data.time_formats import TextFormat
from tfreq.errors import TfreqError
from tfreq.serving.event_order import MAX_CLOCK_SKEW_SECONDS
from tfreq.serving.limits import MAX_TIME
from tfreq.workflows.finished_run import FinishedRun


def parse_now(run: FinishedRun, now: Any) -> float | None:
    """Converts the request time `now` to Unix seconds, trying the run's time format first.

    None stays None. A value that is neither a date nor a Unix time raises `TfreqError`.
    """
    if now is None:
        return None
    if run.source.time_format:
        text_format = TextFormat(run.source.time_format, run.source.year)
        with times.open_connection() as connection:
            (seconds,) = text_format.parse_texts(connection, pa.array([str(now)]))
        if times.is_calendar_time(seconds):
            return float(seconds)
    (seconds,) = times.parse_request_times([now], "now", run.trained.rows.end_time)
    if math.isnan(seconds) or abs(seconds) > MAX_TIME:
        raise TfreqError(f"`now` must be a date or a Unix time, not {now!r}.")
    return seconds


def find_previous_time(timestamps: np.ndarray, end_time: float) -> float:
    """Returns the latest of `timestamps` before `end_time`, or minus infinity."""
    return float(timestamps.max(where=timestamps < end_time, initial=-np.inf))


def choose_now(now: float | None, end_time: float, previous_time: float) -> float:
    """Returns the request time for next-item predictions: `now`, or a default if that is None.

    The default is one step after `end_time`, the end of the log: in a log of dates, a gap of 0
    would mean the same basket. The step is the gap from `previous_time`, the timestamp before it,
    or 0 if there is none. A `now` more than `MAX_CLOCK_SKEW_SECONDS` before `end_time` raises
    `TfreqError`.
    """
    if now is None:
        return 2 * end_time - previous_time if np.isfinite(previous_time) else end_time
    if now < end_time - MAX_CLOCK_SKEW_SECONDS:
        raise TfreqError(
            f"`now` is {times.format_time(now)}, which is before the end of the log, "
            f"{times.format_time(end_time)}. Pass a later time, or drop the newer rows with "
            "Source.until."
        )
    return now
