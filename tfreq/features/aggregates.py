"""Named aggregates: the description that the reranker's and the click model's count features share.

An aggregate groups events by a key, keeps those of one event type, weights them by a window and
reduces them to a statistic. Its name joins the four parts, as in
`user_item.event.count.half_life_30_events` or `item.click.log_odds.last_1_hour`.
"""

import dataclasses
import math
from typing import Literal

type AgeUnit = Literal["events", "baskets", "seconds", "percent"]

# Any row of the log. Other event types are `IMPRESSION` and the name of a label.
EVENT = "event"
IMPRESSION = "impression"

_SECONDS_PER_UNIT = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def format_age(amount: float, unit: AgeUnit) -> str:
    """Formats `amount` and `unit` for a feature name, as in `30_events` or `1_basket`.

    Seconds are converted to the largest of day, hour and minute that divides them: `14_days`.
    """
    if unit == "percent":
        return f"{amount:g}_percent"
    singular = unit.removesuffix("s")
    if unit == "seconds":
        dividing_units = (name for name, size in _SECONDS_PER_UNIT.items() if amount % size == 0)
        singular = next(dividing_units, "second")
        amount /= _SECONDS_PER_UNIT[singular]
    suffix = "" if amount == 1 else "s"
    return f"{amount:g}_{singular}{suffix}".replace(".", "_")


@dataclasses.dataclass(frozen=True)
class Window:
    """Selects the events that an aggregate reads. Subclasses derive `name` from their arguments.

    Use it directly for a window without a fixed size, such as `Window("all_time")`.
    """

    name: str


class SlidingWindow(Window):
    """The events of the last `seconds` before the request, each with weight 1."""

    def __init__(self, seconds: float) -> None:
        is_unbounded = math.isinf(seconds)
        super().__init__("all_time" if is_unbounded else f"last_{format_age(seconds, 'seconds')}")
        self.seconds = seconds


class DecayWindow(Window):
    """All events, with a weight that halves every `half_life` units of age.

    The unit `percent` is a percentage of the training period.
    """

    def __init__(self, half_life: float, unit: AgeUnit) -> None:
        super().__init__(f"half_life_{format_age(half_life, unit)}")
        self.half_life = half_life
        self.unit = unit

    @property
    def log_decay_rate(self) -> float:
        """The negative rate `r` for which an event's weight is `exp(r * age)`."""
        return -math.log(2) / self.half_life


ALL_TIME = SlidingWindow(math.inf)


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """A statistic of the events that share a key with the request or the candidate.

    Attributes:
        key: What the events are grouped by: `user`, `item`, `user_item`, or an attribute, as in
            `category` and `user_category`.
        event_type: `EVENT`, `IMPRESSION`, or the name of a label, such as `click`.
        statistic: What is computed, such as `count`, `log_odds` or `age_seconds`. The name does not
            show a monotonic rescaling, such as the logarithm of a count.
        window: Which events count, and with what weight.
    """

    key: str
    event_type: str
    statistic: str
    window: Window = ALL_TIME

    @property
    def name(self) -> str:
        """The feature name, `key.event_type.statistic.window`, joined from those four fields.

        They say what events are grouped by, which events count, what is computed, and over what
        time.
        """
        return f"{self.key}.{self.event_type}.{self.statistic}.{self.window.name}"
