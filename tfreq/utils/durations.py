"""Durations as text, such as `7d`."""

import re

from tfreq.errors import TfreqError

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


def parse_duration(text: str, setting: str) -> float:
    """Returns the seconds of `text`, a positive number and a unit of `SECONDS_PER_UNIT`.

    Raises `TfreqError`, which names `setting`, for any other text.
    """
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([smhdw])\s*", text)
    if not match or not float(match[1]):
        raise TfreqError(
            f"{setting} must be a positive number and one of the units s, m, h, d and w, as in "
            f"'30m' or '7d', not {text!r}."
        )
    return float(match[1]) * SECONDS_PER_UNIT[match[2]]
