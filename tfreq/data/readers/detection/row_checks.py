"""Checks for ambiguous columns that need all rows of a table, and so run during the scan."""

import dataclasses
from collections.abc import Callable

from tfreq.data.readers.detection.column_names import find_column
from tfreq.data.readers.tables import Table
from tfreq.errors import TfreqError


@dataclasses.dataclass(frozen=True)
class RowCheck:
    """Rejects a table in which too many rows meet a condition.

    The first rows of a sorted file are not representative, and `--where` may remove the rows in
    question. So the plan only selects the columns, and the scan counts the rows that pass the
    filters.

    Attributes:
        columns: The columns that the condition reads. A table that lacks one is not checked.
        build_condition: Returns the SQL condition, given a table and its names of `columns`.
        message: The rest of the sentence "In 5 of 9 rows of log.csv, ...", and what to pass.
        max_fraction: The fraction of the rows that may meet the condition.
        max_row_count: The number of rows that may meet it, whatever their fraction.
    """

    columns: tuple[str, ...]
    build_condition: Callable[..., str]
    message: str
    max_fraction: float
    max_row_count: int = 0

    def build_sql(self, table: Table) -> str:
        """Returns the SQL condition that selects the rows of `table` which violate this check.

        It is the constant `false` if `table` lacks a column that the check reads.
        """
        names = [find_column(table.columns, [name]) for name in self.columns]
        if not all(names):
            return "false"
        return f"({self.build_condition(table, *names)}) is true"

    def check_count(self, table_name: str, match_count: int, row_count: int) -> None:
        """Raises `TfreqError` if too many of a table's `row_count` rows violate this check.

        That is so if `match_count` exceeds both `max_fraction * row_count` and `max_row_count`.
        """
        if match_count > max(self.max_fraction * row_count, self.max_row_count):
            raise TfreqError(
                f"In {match_count:,} of {row_count:,} rows of {table_name}, {self.message}"
            )
