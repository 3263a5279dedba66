"""Flattens tables with lists of events or impressions, such as EB-NeRD's and MIND's."""

import functools

import duckdb
import numpy as np
import pyarrow.compute as pc

from tfreq.data.log import RowRole
from tfreq.data.readers.detection.column_names import find_column, find_role_column
from tfreq.data.readers.formats.store_path import StorePath, parse_path
from tfreq.data.readers.layouts import id_lists, impression_lists
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import LIST_TYPES, Table, quote_identifier, quote_literal
from tfreq.errors import TfreqError
from tfreq.utils import storage

# A generated column with each row's role flags. It becomes `Log.rows["use"]`.
ROW_ROLE_COLUMN = "tfreq use"
# An impression is a target, and enters histories if it was clicked.
IMPRESSION_ROLE_SQL = (
    f"if(label, {(RowRole.TARGET | RowRole.HISTORY).value}, {RowRole.TARGET.value}) "
    f"as {quote_identifier(ROW_ROLE_COLUMN)}"
)
# A prior click, from before the first impression, only enters histories.
PRIOR_CLICK_SQL = f"true as label, {RowRole.HISTORY.value} as {quote_identifier(ROW_ROLE_COLUMN)}"
# Such as `11/9/2019 9:00:00 AM`, whose text order is not the order in time.
MIND_TIME_FORMAT = "%m/%d/%Y %I:%M:%S %p"
EBNERD_HISTORY_FILE = "history.parquet"


def flatten_table(table: Table, source: Source) -> Table:
    """Returns `table` with its lists of events or impressions unnested to one event per row.

    It recognizes the EB-NeRD and MIND datasets, lists in the item column, lists of records with an
    item field, and lists of displayed items. Any other table is returned unchanged.
    """
    if _is_ebnerd(table):
        return _flatten_ebnerd(table)
    if item_column := find_role_column(table.columns, "item", source.configured_columns):
        if table.get_type(item_column) in LIST_TYPES:
            table = _flatten_parallel_lists(table, item_column, source)
        if impression_column := impression_lists.find_impression_column(table, source):
            return impression_lists.expand_impressions(table, impression_column, source)
        return table
    for column, sql_type in zip(table.columns, table.relation.types, strict=True):
        if sql_type.id == "list" and sql_type.child.id == "struct":
            fields = [field for field, _ in sql_type.child.children]
            if find_role_column(fields, "item", source.configured_columns):
                return _flatten_records(table, column, fields)
    if impression_column := _find_mind_impression_column(table):
        return _flatten_mind(table, impression_column)
    return table


def load_prior_clicks(
    connection: duckdb.DuckDBPyConnection, tables: list[Table], source: Source
) -> tuple[Table | None, bool]:
    """Loads the users' clicks from before the impression logs `tables` of a news dataset.

    They come from EB-NeRD's `history.parquet` or MIND's `history` column. They are used in user
    histories, and never as prediction targets.

    Returns:
        A table with one row per click, or None if there are none or the format is another one. And
        whether the format lacks click timestamps, which is True for MIND.
    """
    if all(map(_is_ebnerd, tables)):
        return _load_ebnerd_history(connection, tables), False
    if all(_find_mind_impression_column(table) and _find_history_column(table) for table in tables):
        return _load_mind_history(tables, source), True
    return None, False


def _build_exclusion_sql(columns: list[str]) -> str:
    """Returns a SQL select item for all columns other than `columns`."""
    return f"* exclude ({', '.join(map(quote_identifier, columns))})"


def _flatten_records(table: Table, column: str, fields: list[str]) -> Table:
    """Returns a row for each record in the lists of `column`, with its `fields` as columns.

    A field replaces a column of the same name.
    """
    replaced = [name for name in table.columns if name == column or find_column(fields, [name])]
    records = f"unnest({quote_identifier(column)}, max_depth := 2)"
    return table.apply_query(f"select {_build_exclusion_sql(replaced)}, {records} from rows")


def _flatten_parallel_lists(table: Table, item_column: str, source: Source) -> Table:
    """Unnests the lists of `item_column`, and each other list column with the same lengths.

    Raises:
        TfreqError: If the time column holds lists whose lengths differ from those of the items.
    """
    list_columns = [name for name in table.columns if table.get_type(name) in LIST_TYPES]
    aggregates = [
        f"count_if(len({quote_identifier(name)}) != len({quote_identifier(item_column)}))"
        for name in list_columns
    ]
    with table.translate_errors():
        (mismatch_counts,) = table.relation.aggregate(", ".join(aggregates)).fetchall()
    aligned_columns = [
        name for name, count in zip(list_columns, mismatch_counts, strict=True) if not count
    ]
    time_column = find_role_column(list_columns, "time", source.configured_columns)
    if time_column and time_column not in aligned_columns:
        raise TfreqError(
            f"In some rows of {table.name}, the lists in {item_column} and {time_column} differ in "
            "length. Each item needs exactly one time."
        )
    identifiers = map(quote_identifier, aligned_columns)
    replacements = ", ".join(f"unnest({identifier}) as {identifier}" for identifier in identifiers)
    return table.apply_query(f"select * replace ({replacements}) from rows")


def _is_ebnerd(table: Table) -> bool:
    """Returns whether `table` has the columns of EB-NeRD's `behaviors.parquet`."""
    return {"article_ids_inview", "article_ids_clicked"} <= set(table.columns)


def _flatten_ebnerd(table: Table) -> Table:
    """Unnests the EB-NeRD news dataset's impression `table` to one row per displayed article.

    The article's id is in the new column `item`, and `label` says whether it was clicked.
    """
    return table.apply_query(f"""
        select * exclude (article_ids_clicked),
            list_contains(article_ids_clicked, item) as label, {IMPRESSION_ROLE_SQL}
        from (
            select * exclude (article_id, article_ids_inview), unnest(article_ids_inview) as item
            from rows)""")


def _load_ebnerd_history(
    connection: duckdb.DuckDBPyConnection, tables: list[Table]
) -> Table | None:
    """Loads the clicks in the EB-NeRD `history.parquet` beside each of `tables`, one per row.

    Only the distinct clicks before the earliest impression in all `tables` are loaded, because
    later ones have impression rows. The result is None if one of the files is missing.
    """
    paths = [parse_path(table.name).with_name(EBNERD_HISTORY_FILE) for table in tables]
    if not all(path.exists() for path in paths):
        return None
    if isinstance(paths[0], StorePath) and not connection.filesystem_is_registered(paths[0].scheme):
        connection.register_filesystem(storage.get_file_system(str(paths[0])))
    start = min(table.relation.min("impression_time").fetchall()[0][0] for table in tables)
    clicks = connection.read_parquet(list(map(str, paths)), hive_partitioning=False).project(
        "user_id, unnest(article_id_fixed) as item, "
        "unnest(impression_time_fixed) as impression_time"
    )
    clicks = clicks.filter(duckdb.ColumnExpression("impression_time") < np.datetime64(start).item())
    return Table(str(paths[0]), clicks.distinct().order("all").project(f"*, {PRIOR_CLICK_SQL}"))


def _find_mind_impression_column(table: Table) -> str | None:
    """Returns the column named `impressions` or `impression`, as in the MIND dataset, or None."""
    return find_column(table.columns, ["impressions", "impression"])


def _find_history_column(table: Table) -> str | None:
    """Returns the column named `history`, which has a user's earlier clicks in MIND, or None."""
    return find_column(table.columns, ["history"])


def _build_id_list_sql(table: Table, column: str) -> str:
    """Returns SQL that splits `column` into a list of ids, at the separator of its first rows."""
    pattern = id_lists.choose_separator_pattern(table.read_column_head(column))
    return id_lists.build_split_sql(table, column, pattern)


def _flatten_mind(table: Table, column: str) -> Table:
    """Returns a row for each entry of MIND's impression lists, such as `N5-1 N7-0`.

    The entry in `column` gives the columns `item` and, from its suffix, `label`. If the first rows
    have no suffixes, as in a file for prediction, there is no `label`. A `history` column is
    removed.
    """
    removed_columns = [column]
    if history_column := _find_history_column(table):
        removed_columns.append(history_column)
    entries = (
        f"select {_build_exclusion_sql(removed_columns)}, "
        f"unnest({_build_id_list_sql(table, column)}) as _entry from rows"
    )
    has_label = pc.match_substring_regex(table.read_column_head(column), r"""-[01]['"]?\]?$""")
    if not pc.any(has_label).as_py():
        return table.apply_query(f"select * rename (_entry as item) from ({entries})")
    return table.apply_query(f"""
        select * exclude (_entry), regexp_replace(_entry, '-[01]$', '') as item,
            if(regexp_matches(_entry, '-[01]$'), ends_with(_entry, '1'), null) as label,
            {IMPRESSION_ROLE_SQL}
        from ({entries})""")


def _load_mind_history(tables: list[Table], source: Source) -> Table | None:
    """Returns a table with one row per click in the `history` column of the MIND news dataset.

    These clicks have no timestamps, so each gets that of its user's earliest impression. Timestamps
    in another format than `MIND_TIME_FORMAT` are compared as text. A user's history is loaded only
    if it is the same in all of their rows, because only then does it precede all of them. The
    result is None if the first table lacks users, timestamps or labels.
    """
    first = tables[0]
    user_column = find_role_column(first.columns, "user", source.configured_columns)
    time_column = find_role_column(first.columns, "time", source.configured_columns)
    if not user_column or not time_column or "label" not in flatten_table(first, source).columns:
        return None
    relations = [
        table.relation.project(
            f"{table.build_value_sql(user_column)} as _user, "
            f"{table.build_value_sql(time_column)} as _time, "
            f"{_build_id_list_sql(table, _find_history_column(table) or '')} as _history"
        )
        for table in tables
    ]
    rows = functools.reduce(duckdb.DuckDBPyRelation.union, relations)
    parsed_time = f"try_strptime(_time, {quote_literal(MIND_TIME_FORMAT)})"
    earliest_time = f"coalesce(arg_min(_time, {parsed_time}), min(_time))"
    users = rows.aggregate(
        f"_user, {earliest_time} as _time, min(_history) as _min_history, "
        "max(_history) as _max_history, count(_history) = count() as _is_complete",
        "_user",
    )
    users = users.filter("_min_history = _max_history and _is_complete").order("_user")
    clicks = users.project(
        f"_user as {quote_identifier(user_column)}, _time as {quote_identifier(time_column)}, "
        f"unnest(_min_history) as item, {PRIOR_CLICK_SQL}"
    )
    return Table(f"{first.name} (history)", clicks)
