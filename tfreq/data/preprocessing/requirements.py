"""What a task requires of prepared data."""

from typing import NamedTuple


class PreprocessingRequirements(NamedTuple):
    """The targets that a task has, and the values that preprocessing must precompute for it.

    Attributes:
        clicks_only: Whether an impression that was not clicked is no target.
        count_mode: The kind of count features, as in `Click.counters`.
        negative_count: The number of negatives for each click.
        sampling: The distribution of the negatives, as in `Click.sampling`.
    """

    clicks_only: bool
    count_mode: str = "none"
    negative_count: int = 0
    sampling: str = "uniform"
