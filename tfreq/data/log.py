"""The interaction log in memory: one array per column, with strings dictionary-encoded."""

import concurrent.futures
import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfreq.data.features import Feature
from tfreq.data.timeline import VersionedColumn
from tfreq.errors import TfreqError

# The code of a missing value.
MISSING = -1
# Keys of `InteractionLog.rows` in a log in which every row is scored. A click that was merged into
# its impression stays as a copy of that impression, and keeps its timestamp only for the output.
IS_COPY = "is_copy"
INPUT_TIME = "input_time"
# Keys of `InteractionLog.rows` under `Source.target` and `Source.value`: whether a row meets the
# condition, and its float32 value, which is NaN where it is blank.
IS_TARGET = "is_target"
VALUE = "value"


class Split(enum.IntEnum):
    """The split that a row belongs to. The values are stored, and the member names are printed."""

    NONE = -1
    TRAIN = 0
    VALID = 1
    TEST = 2


class RowRole(enum.IntFlag):
    """The roles that a row may have in an example. The values are stored."""

    HISTORY = 1
    TARGET = 2


class Column(NamedTuple):
    """A dictionary-encoded column: row `i` holds `values[codes[i]]`, unless that is `MISSING`."""

    values: pa.Array
    codes: np.ndarray


@dataclasses.dataclass
class InteractionLog:
    """An interaction log, with its rows sorted by user and then by time.

    Attributes:
        users, items: The distinct ids, as strings.
        rows: Arrays with one entry per row, under keys that prepared data stores. `user` and `item`
            are indices into `users` and `items`. The optional keys are `time` (seconds), `order`
            (a rank that breaks ties), `label`, `weight`, `use` (the role flags), `part` (the
            predefined split), `window` (the history length of a pre-joined example) and `row` (the
            index in file order).
        features: The column of each feature. Its codes are aligned with `rows`, except for the
            features of side tables.
        read_row_count: The number of rows in the input.
        dropped_row_counts: The number of dropped rows, by reason.
        notes: Lines for the user that describe how the input was interpreted.
        blank_fraction: The largest fraction of one file's rows that was dropped for a missing
            value.
        uses_file_order: Whether file order determines which of two rows came first.
        side_table_features: The names of the features from side tables. Their codes are aligned
            with `users` or `items`.
        decisions: The value of `Source.earlier_decisions` that reads a later log in the same way.
        event_type_names: The distinct event types, while a log without timestamps is cleaned.
        item_versions: The versions of each dated feature of the item table, by name, and under
            `VALUE_KEY` those of its column `Source.value`.
    """

    users: pa.Array
    items: pa.Array
    rows: dict[str, np.ndarray]
    features: dict[Feature, Column]
    read_row_count: int
    dropped_row_counts: dict[str, int]
    notes: list[str]
    blank_fraction: float = 0.0
    uses_file_order: bool = False
    side_table_features: list[str] = dataclasses.field(default_factory=list)
    decisions: dict[str, Any] = dataclasses.field(default_factory=dict)
    event_type_names: list[str] = dataclasses.field(default_factory=list)
    item_versions: dict[str, VersionedColumn] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        """Returns the number of rows."""
        return len(self.rows["user"])

    def describe(self) -> list[str]:
        """Returns lines for the user that summarize how the log was read.

        They give the read and dropped row counts, the notes on its interpretation, and the
        features.
        """
        lines = [
            f"Read {self.read_row_count:,} rows; dropped {sum(self.dropped_row_counts.values()):,}"
        ]
        lines += [f"  {count:,} {reason}" for reason, count in self.dropped_row_counts.items()]
        lines += self.notes
        if self.features:
            descriptions = [f"{feature.name} ({feature.scope})" for feature in self.features]
            lines.append("Features: " + ", ".join(descriptions))
        return lines

    def build_no_rows_error(self, location: str = "") -> TfreqError:
        """Builds the error for a log without rows, which lists the dropped row counts by reason.

        `location` is a phrase for the message, such as " of a.csv".
        """
        if not self.read_row_count:
            return TfreqError(f"No row{location} was found. The data has columns, but no events.")
        reasons = "; ".join(
            f"{count:,} {reason}" for reason, count in self.dropped_row_counts.items()
        )
        return TfreqError(
            f"No row{location} is left, because all {self.read_row_count:,} were dropped: "
            f"{reasons}."
        )

    def mark_timestamp_group_starts(self) -> np.ndarray:
        """Returns a mask of the first log row of each group of one user's simultaneous rows.

        The rows of a group (a basket) have equal `time` and `order` (the tie-breaker column), and
        share one history. Every row is its own group if the log has neither column, or if it has no
        labels and file order breaks ties. Labeled impressions with one timestamp were displayed
        together, so file order never separates them.
        """
        time_columns = [self.rows[name] for name in ("time", "order") if name in self.rows]
        is_start = np.ones(len(self), dtype=bool)
        if time_columns and (not self.uses_file_order or "label" in self.rows):
            is_start[1:] = False
            for column in self.rows["user"], *time_columns:
                is_start[1:] |= column[1:] != column[:-1]
        return is_start

    def select_rows(self, selection: np.ndarray) -> None:
        """Filters or reorders the log's rows in place by `selection`, a mask or an index array.

        Only two columns are copied concurrently, to limit peak memory.
        """

        def select_in_column(key: str | Feature) -> None:
            """Filters or reorders one log column or feature, `key`, by the enclosing `selection`.

            `selection` is a mask or an index array over log rows, and the result replaces the
            column. A feature from a user or item table is not stored per row, and is left
            unchanged.
            """
            if isinstance(key, str):
                self.rows[key] = self.rows[key][selection]
            elif key.name not in self.side_table_features:
                values, codes = self.features[key]
                self.features[key] = Column(values, codes[selection])

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(select_in_column, [*self.rows, *self.features]))

    def drop_rows(self, mask: np.ndarray, reason: str) -> None:
        """Removes the log rows in `mask` in place, and records their count and drop `reason`."""
        row_count = int(mask.sum())
        if row_count:
            self.dropped_row_counts[reason] = self.dropped_row_counts.get(reason, 0) + row_count
            self.select_rows(~mask)

    def count_rows(self, key: str, mask: np.ndarray) -> np.ndarray:
        """Returns the number of log rows in `mask` for each user or item.

        `key` is "user" or "item", and selects which.
        """
        ids = self.users if key == "user" else self.items
        return np.bincount(self.rows[key][mask], minlength=len(ids))

    def get_role_mask(self, role: RowRole) -> np.ndarray:
        """Returns a mask of the log rows usable as history events or as prediction targets.

        `role` selects which of the two. If the log has explicit per-row flags (`rows["use"]`), they
        decide. Otherwise all rows qualify, with two exceptions: non-clicks are never history
        events, and duplicate rows that are kept only for the prediction output have neither role.
        """
        if "use" in self.rows:
            return self.rows["use"] & role.value > 0
        mask = ~self.rows[IS_COPY] if IS_COPY in self.rows else np.ones(len(self), dtype=bool)
        if role == RowRole.HISTORY and "label" in self.rows:
            mask &= self.rows["label"] > 0
        return mask

    def restrict_to_targets(self, row_mask: np.ndarray) -> np.ndarray:
        """Returns `row_mask` without the rows that do not meet `Source.target`, if that is set."""
        return row_mask & self.rows[IS_TARGET] if IS_TARGET in self.rows else row_mask

    def get_scored_mask(self) -> np.ndarray:
        """Returns a mask of the log rows for which batch prediction outputs a click probability.

        They are the prediction targets. If the log records a click as a second row after its
        impression, those rows (`IS_COPY`) are included too, though they are not targets.
        """
        return self.get_role_mask(RowRole.TARGET) | self.rows.get(IS_COPY, False)

    def get_input_times(self) -> np.ndarray:
        """Returns each log row's timestamp as the input file had it, in seconds.

        It is for the prediction output. It differs from `rows["time"]` only where a click was
        logged as a second row after its impression, and was given that impression's time.
        """
        return self.rows.get(INPUT_TIME, self.rows["time"])


def compute_prefix_counts(flags: np.ndarray) -> np.ndarray:
    """Returns the exclusive prefix sums of boolean `flags`, followed by their total."""
    counts = np.zeros(len(flags) + 1, dtype="int32")
    np.cumsum(flags, out=counts[1:])
    return counts


def sum_values(values: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Returns the float32 sum of `values` for each of `group_count` groups, ignoring NaN.

    `groups` has the group index of each value. A group without a number gets NaN.
    """
    is_number = ~np.isnan(values)
    sums = np.bincount(groups[is_number], values[is_number], group_count).astype("float32")
    sums[np.bincount(groups[is_number], minlength=group_count) == 0] = np.nan
    return sums


def count_later_rows(user: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Returns, for each log row, how many later rows of the same user are True in `flags`.

    `user` holds the user index of each log row, in sorted order.
    """
    prefix_counts = compute_prefix_counts(flags)
    user_ends = np.cumsum(np.bincount(user))
    return prefix_counts[user_ends][user] - prefix_counts[1:]
