"""The column that holds an event's type, such as `purchase` or `play`, in a log without times."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.readers.detection.column_names import find_column
from tfreq.data.readers.detection.column_statistics import Head
from tfreq.data.readers.layouts.nested import ROW_ROLE_COLUMN
from tfreq.data.readers.tables import NESTED_TYPES, Table

# The name under which the type is selected, whether or not it is also a feature.
EVENT_TYPE_KEY = "event type"
MAX_TYPE_COUNT = 12
DEFAULT_TYPE_NAMES = (
    *("event_type", "event_name", "event", "action_type", "action", "behavior_type"),
    *("behavior", "behaviour", "interaction_type", "type"),
)


def find_type_column(table: Table, role_columns: Mapping[str, str], head: Head) -> str | None:
    """Guesses which column holds the event type, such as `purchase` or `play`, or returns None.

    The candidates are the columns outside `role_columns` (user, item, label and so on) with at most
    `MAX_TYPE_COUNT` distinct values in `head`, the first rows. The result is the one that most
    often differs between a user's consecutive rows of one item. If none differs in half of those
    pairs, it is one with a name such as `event_type`. It is None for a table with a time column, or
    whose format already marks which rows are prediction targets.
    """
    if "time" in role_columns or ROW_ROLE_COLUMN in table.columns:
        return None
    candidates = [
        name
        for name in table.columns
        if name in head
        and name not in role_columns.values()
        and table.get_type(name) not in NESTED_TYPES
    ]
    if not candidates:
        return None
    user = _encode_values(head[role_columns["user"]])
    item = _encode_values(head[role_columns["item"]])
    codes = {name: _encode_values(head[name]) for name in candidates}
    candidates = [name for name in candidates if codes[name].max(initial=0) < MAX_TYPE_COUNT]
    default_name = find_column(candidates, DEFAULT_TYPE_NAMES)
    order = np.argsort(user, kind="stable")
    repeats = np.flatnonzero((np.diff(user[order]) == 0) & (np.diff(item[order]) == 0))
    if not len(repeats):
        return default_name
    change_fractions = {
        name: np.mean(codes[name][order[repeats]] != codes[name][order[repeats + 1]])
        for name in candidates
    }
    best_name = max(
        change_fractions,
        key=lambda name: (change_fractions[name], name == default_name),
        default=None,
    )
    return best_name if best_name and change_fractions[best_name] >= 0.5 else default_name


def _encode_values(values: pa.Array) -> np.ndarray:
    """Returns an integer code for each of `values`, with null as one more value."""
    return pc.dictionary_encode(values, null_encoding="encode").indices.to_numpy()


def build_event_type_sql(table: Table, type_column: str) -> str:
    """Returns SQL for each row's event type, such as `purchase`, from `type_column` of `table`.

    It is '' for an empty cell, and for all rows if `table` lacks the column.
    """
    name = find_column(table.columns, [type_column])
    return f"coalesce({table.build_value_sql(name)}, '')" if name else "''::varchar"
