"""Selects the tables of a directory, archive or workbook that hold the events of the log."""

import re
from pathlib import Path

import pyarrow.compute as pc

from tfreq.data.readers.detection.column_names import find_role_column, normalize_name
from tfreq.data.readers.detection.column_statistics import compute_fraction
from tfreq.data.readers.formats import files
from tfreq.data.readers.layouts import nested
from tfreq.data.readers.selection import KEY_ROLES
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import Table
from tfreq.errors import TfreqError

KEY_PATTERNS = {
    "user": r"(user|usr|u|cust|customer|client|buyer|shopper|visitor|member|account|person|email)",
    "item": r"(item|itm|i|prod|product|article|sku|movie|video|track|book|content|listing)",
}
KEY_SUFFIX_PATTERN = r"(id|no|nr|num|number|key|code|uuid|hash|ref)?"
# A column name that is a number or a date, as in a file without a header.
DATA_VALUE_PATTERN = re.compile(r"\d[-\d/.:T Z+]*")
MIN_DISTINCT_ID_COUNT = 10
NO_EVENTS_REASON = (
    "they lack a user or an item column (to use one for features, set Source.item_table or "
    "Source.user_table)"
)


def select_event_tables(
    tables: list[Table], source: Source, skipped: dict[Path, str]
) -> list[Table]:
    """Returns the `tables` that hold events, and adds the others to `skipped` with the reason.

    Among several tables, those of user or item attributes, unrelated files and sheets with notes
    are skipped, judging mainly by file and column names.

    Raises:
        TfreqError: If `tables` is empty.
    """
    if not tables:
        notes = files.describe_skipped_files(skipped)
        raise TfreqError(" ".join([f"{source.path} holds no table.", *notes]))
    event_tables = tables
    if len(event_tables) > 1:
        event_tables = [table for table in tables if not _is_side_table(table, source)] or tables
    if len(event_tables) > 1:
        event_tables = _drop_unrelated_tables(event_tables, source)
    selected_ids = set(map(id, event_tables))
    for table in tables:
        if id(table) not in selected_ids:
            skipped[Path(table.name)] = NO_EVENTS_REASON
    for sheet in _find_cover_sheets(event_tables, source):
        skipped[Path(sheet.name)] = "these sheets have no user or item column"
        event_tables = [table for table in event_tables if table is not sheet]
    return event_tables


def _drop_unrelated_tables(tables: list[Table], source: Source) -> list[Table]:
    """Returns the `tables` that may belong to the event log, or all if none has user and item.

    A table is kept if it has a user and an item column, resembles such a table in its file name or
    columns, or is a sheet of a workbook.
    """
    complete_tables = [table for table in tables if _has_user_and_item_columns(table, source)]
    if not complete_tables:
        return tables
    complete_ids = set(map(id, complete_tables))
    return [
        table
        for table in tables
        if id(table) in complete_ids
        or _is_sheet(table)
        or _is_similar_to_log(table, complete_tables, source)
    ]


def _is_side_table(table: Table, source: Source) -> bool:
    """Returns whether `table` seems to hold user or item attributes, and no events.

    It must lack a user or an item column. In addition, its file name ends in `items` or `users`, or
    it has one of those two columns and no time column.
    """
    if _has_user_and_item_columns(table, source):
        return False
    columns = nested.flatten_table(table, source).columns
    has_user, has_item, has_time = (
        bool(find_role_column(columns, role, source.configured_columns))
        for role in (*KEY_ROLES, "time")
    )
    has_side_table_name = _get_file_stem(table).endswith(("items", "users"))
    return has_side_table_name or (has_user != has_item and not has_time)


def _find_cover_sheets(tables: list[Table], source: Source) -> list[Table]:
    """Returns the workbook sheets among `tables` that probably hold notes or totals, not events.

    Their number of columns differs from that of every table with a user or an item column. A sheet
    with as many columns as such a table may continue it without a header.
    """
    log_widths = {
        len(table.columns)
        for table in tables
        if any(
            find_role_column(table.columns, role, source.configured_columns) for role in KEY_ROLES
        )
    }
    if not log_widths:
        return []
    return [table for table in tables if _is_sheet(table) and len(table.columns) not in log_widths]


def _is_sheet(table: Table) -> bool:
    """Returns whether `table` is one of several sheets of a workbook."""
    return files.get_format_suffix(Path(table.name).parent) in files.WORKBOOK_SUFFIXES


def _has_user_and_item_columns(table: Table, source: Source) -> bool:
    """Returns whether `table` has a user and an item column, as it is or after unnesting lists."""
    if all(find_role_column(table.columns, role, source.configured_columns) for role in KEY_ROLES):
        return True
    columns = nested.flatten_table(table, source).columns
    return all(find_role_column(columns, role, source.configured_columns) for role in KEY_ROLES)


def _is_similar_to_log(table: Table, complete_tables: list[Table], source: Source) -> bool:
    """Guesses whether `table`, which lacks a user or an item column, is part of the event log.

    `complete_tables` are the log's tables that have both columns. To skip a part would lose events,
    so the caller reports it as an error. Any one of these signs gives True:

    - Its file name has a word such as train or test, or is a log file's apart from numbers.
    - It has as many columns as the log, and a column name looks like data (no header line).
    - It has only columns of the log, and lacks just one of the two id columns.
    - Each missing id column seems to be present under another name.
    """
    name_words = _get_name_words(table)
    if any(word in files.SPLIT_NAMES for word in name_words):
        return True
    if any(_get_name_words(log_table) == name_words for log_table in complete_tables):
        return True
    log_table = complete_tables[0]
    has_same_width = len(table.columns) == len(log_table.columns)
    if has_same_width and any(map(DATA_VALUE_PATTERN.fullmatch, table.columns)):
        return True
    log_columns = set(map(normalize_name, log_table.columns))
    other_columns = [name for name in table.columns if normalize_name(name) not in log_columns]
    missing_roles = [
        role
        for role in KEY_ROLES
        if not find_role_column(table.columns, role, source.configured_columns)
    ]
    if not other_columns:
        return len(missing_roles) == 1
    return all(
        _has_renamed_id_column(table, other_columns, log_table, role, source)
        for role in missing_roles
    )


def _get_file_stem(table: Table) -> str:
    """Returns the lowercase file name of `table`, without any extension."""
    return Path(table.name).name.partition(".")[0].lower()


def _get_name_words(table: Table) -> list[str]:
    """Returns the words of `table`'s file name in lowercase, without numbers and extensions."""
    return re.findall(r"[^\W\d_]+", _get_file_stem(table))


def _has_renamed_id_column(
    table: Table, columns: list[str], log_table: Table, role: str, source: Source
) -> bool:
    """Returns whether one of `columns` of `table` seems to hold the ids of `role` (user or item).

    Either it has a typical name, such as `cust_no`, or its first rows match those of `log_table`:
    it has at least `MIN_DISTINCT_ID_COUNT` distinct values, over 90% of them are ids of that role,
    and they cover over half of those ids.
    """
    if find_role_column(columns, role, {}):
        return True
    name_pattern = KEY_PATTERNS[role] + KEY_SUFFIX_PATTERN
    if any(re.fullmatch(name_pattern, normalize_name(name)) for name in columns):
        return True
    if not (log_column := find_role_column(log_table.columns, role, source.configured_columns)):
        return False
    log_ids = pc.unique(log_table.read_column_head(log_column))
    try:
        head = table.read_head(columns)
    except TfreqError:  # An unrelated file need not be a valid table.
        return False
    for values in head.values():
        ids = pc.unique(values.drop_null())
        # A count or a price also equals some numeric ids, but it covers few of them.
        if len(ids) >= MIN_DISTINCT_ID_COUNT and (
            compute_fraction(pc.is_in(ids, log_ids)) > 0.9
            and compute_fraction(pc.is_in(log_ids, ids)) > 0.5
        ):
            return True
    return False
