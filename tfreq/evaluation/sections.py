"""The sections of a report. They hold only text and numbers, and `page` renders them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from tfreq.metrics.estimates import Estimate


@dataclasses.dataclass(frozen=True)
class Series:
    """The points of one line or one set of bars, optionally with a margin of error for each."""

    x: Sequence[Any] | np.ndarray
    y: Sequence[Any] | np.ndarray
    margin: Sequence[float] | np.ndarray | None = None

    @classmethod
    def from_estimates(cls, estimates: Mapping[Any, Estimate]) -> Self:
        """Creates a chart series with the keys of `estimates` as x, and their values as y.

        The error bars are the estimates' 95% margins.
        """
        values = [estimate.value for estimate in estimates.values()]
        margins = [estimate.margin for estimate in estimates.values()]
        return cls(list(estimates), values, margins)


@dataclasses.dataclass(frozen=True)
class Chart:
    """A line chart or a bar chart of `series`, by their names in the legend."""

    x_label: str
    y_label: str
    series: Mapping[str, Series]
    kind: Literal["line", "bar"] = "line"


@dataclasses.dataclass(frozen=True)
class Section:
    """A titled block of a page, with a note, charts and a table whose first row is the header."""

    title: str
    note: str = ""
    charts: Sequence[Chart] = ()
    table: Sequence[Sequence[str]] = ()


def format_markdown_table(table: Sequence[Sequence[str]]) -> str:
    """Formats `table`, whose first row is the header, as Markdown with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
