"""Counts that show how a log was written. Those of several partitions add up to the log's."""

import dataclasses
import enum
from collections import Counter


class Verdict(enum.Enum):
    """Whether a log writes one event as two rows."""

    PAIRED = enum.auto()
    SEPARATE = enum.auto()
    # The log shows a part of the pattern, so that either reading may be wrong.
    UNCLEAR = enum.auto()
    # The log does not show the pattern, but a longer one from the same tracker might.
    TOO_FEW_ROWS = enum.auto()


@dataclasses.dataclass
class PatternCounts:
    """The evidence of `click_pairs`, `typed_pairs` and `id_order`.

    Attributes:
        click_count, non_click_count: The numbers of clicked and of unclicked rows.
        click_gaps, non_click_gaps: Histograms of the gap between a row and the latest other
            unclicked row of its user and item. Rows without such a row are left out.
        additional_click_count: The rows in `click_gaps` that follow a click, except double clicks.
        run_lengths: A histogram of the lengths of runs of one item in a user's rows, up to 3.
        type_rows: The number of rows of each type.
        type_repeats: Of those, the rows whose user has had the item before.
        type_changes: Of those, the rows right after a row of the item that has another type.
        step_count: The pairs of a user's consecutive rows that have different items.
        step_sizes: A hashed histogram of the steps' distances in the numeric order of the ids.
        ordered_steps: By the name of an order of the ids, the steps that follow it.
        ordered_jumps: Of those, the steps whose ids differ neither by 1 nor by a constant stride.
        wrap_steps: By order, the steps that go back over more than half of all ids.
        grouped_row_count: The rows that follow another user's row of their item in the file.
        scattered_row_count: The rows whose item is earlier in the file, but not right before them.
    """

    click_count: int = 0
    non_click_count: int = 0
    click_gaps: Counter[int] = dataclasses.field(default_factory=Counter)
    non_click_gaps: Counter[int] = dataclasses.field(default_factory=Counter)
    additional_click_count: int = 0
    run_lengths: Counter[int] = dataclasses.field(default_factory=Counter)
    type_rows: Counter[str] = dataclasses.field(default_factory=Counter)
    type_repeats: Counter[str] = dataclasses.field(default_factory=Counter)
    type_changes: Counter[str] = dataclasses.field(default_factory=Counter)
    step_count: int = 0
    step_sizes: Counter[int] = dataclasses.field(default_factory=Counter)
    ordered_steps: Counter[str] = dataclasses.field(default_factory=Counter)
    ordered_jumps: Counter[str] = dataclasses.field(default_factory=Counter)
    wrap_steps: Counter[str] = dataclasses.field(default_factory=Counter)
    grouped_row_count: int = 0
    scattered_row_count: int = 0

    def __add__(self, other: "PatternCounts") -> "PatternCounts":
        """Returns the counts of two disjoint sets of users together."""
        sums = {name: count + getattr(other, name) for name, count in vars(self).items()}
        return PatternCounts(**sums)
