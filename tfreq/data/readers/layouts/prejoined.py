"""Pre-joined examples: each row contains its history, as in FuxiCTR and FEDIN's release."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.features import Feature
from tfreq.data.log import RowRole
from tfreq.data.readers.detection.column_names import (
    find_feature_column,
    index_by_normalized_name,
    normalize_name,
)
from tfreq.data.readers.detection.column_statistics import Head
from tfreq.data.readers.layouts import impression_lists
from tfreq.data.readers.layouts.history_padding import Padding
from tfreq.data.readers.layouts.nested import ROW_ROLE_COLUMN
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import HEAD_ROW_COUNT, Table, quote_identifier
from tfreq.errors import TfreqError

# A generated column with each example's history length. It becomes `Log.rows["window"]`.
HISTORY_LENGTH_COLUMN = "tfreq window"
HISTORY_SUFFIX = "_his"
HISTORY_AFFIXES = ("his", "hist", "history")
# The separators of a history that has no `^`.
FALLBACK_SEPARATOR_PATTERN = r"[|,; ]+"
# Default names of the context of a request, which is available before any item is displayed.
CONTEXT_NAME_PATTERN = re.compile(
    r"(device|platform|os|browser|country|region|city|language|locale|channel|scene|surface|tab)"
    r"(id|type|name|code)?|hour(ofday)?|weekday|dayofweek|(is)?weekend"
)


def find_history_columns(
    table: Table, role_columns: dict[str, str], source: Source
) -> dict[str, str]:
    """Maps columns of `table` to their history columns, as `item_id` to `item_id_his`.

    A history column lists, in each row, a column's values in the user's earlier events. It is found
    by its name or, for the item column, may be configured. The result is empty unless `table` holds
    pre-joined examples, in which each row stores its own history.

    Raises:
        TfreqError: If a column has a `_his` column, but the item column has no history column.
    """
    if "history" in source.configured_columns and not source.configured_columns["history"]:
        return {}
    item_column = role_columns["item"]
    other_columns = [name for name in table.columns if name not in role_columns.values()]
    columns_by_name = index_by_normalized_name(other_columns)

    def find_first_column(names: list[str]) -> str | None:
        """Returns the column for the first of the normalized `names` that exists, or None.

        Columns that already have a role, such as user, item or time, are not considered.
        """
        return next((columns_by_name[name] for name in names if name in columns_by_name), None)

    history_columns = {
        name: find_first_column([normalize_name(name + HISTORY_SUFFIX)]) for name in table.columns
    }
    item_history_names = [
        *_list_history_names(item_column),
        *_list_history_names("item"),
        *HISTORY_AFFIXES,
    ]
    item_history = role_columns.get("history") or find_first_column(item_history_names)
    history_columns[item_column] = item_history
    if item_history:
        for name in other_columns:
            if not history_columns[name]:
                history_columns[name] = find_first_column(_list_history_names(name))
    elif any(history_columns.values()):
        raise TfreqError(
            f"{table.name} looks like pre-joined examples, but has no column "
            f"{item_column}{HISTORY_SUFFIX} with each example's earlier items. Its columns are: "
            f"{', '.join(table.columns)}. Name the right one with --column history=NAME."
        )
    return {name: history for name, history in history_columns.items() if history}


def _list_history_names(column: str) -> list[str]:
    """Returns the possible names of the column that lists the earlier values of `column`.

    They are lowercase and without punctuation, such as `itemidhis` and `histitems` for `item_id`.
    """
    name = normalize_name(column)
    singular_stems = [name, name.removesuffix("id") or "id"]
    plural_stems = [f"{stem}s" for stem in singular_stems]
    names = []
    for stem in dict.fromkeys(singular_stems + plural_stems):
        for affix in HISTORY_AFFIXES:
            names += [stem + affix, affix + stem]
    return names


def check_undeclared_histories(
    table: Table, head: Head, role_columns: dict[str, str], unused_columns: list[str]
) -> None:
    """Raises `TfreqError` if one of `unused_columns` seems to list each row's earlier items.

    That column would otherwise be ignored, and the user's other rows be used as the history. The
    heuristic reads `head`, the table's first rows. The cells must be lists of two or more elements
    on average, mostly with the separator `^`, and most elements must be item ids. Without a time
    column, one of the last two signs suffices. Columns with a name such as `impressions` are
    exempt.
    """
    for name in unused_columns:
        if impression_lists.NAME_PATTERN.fullmatch(normalize_name(name)):
            continue
        values = head[name].drop_null()
        if not pc.any(pc.match_substring_regex(values, r"[|,; ^]")).as_py():
            continue
        lists = pc.split_pattern_regex(pc.utf8_trim(values, "[]'\""), r"['\"]*[|,; ^]+['\"]*")
        elements = lists.flatten()
        if len(elements) < 2 * len(values):
            continue
        has_carets = pc.mean(pc.match_substring(values, "^")).as_py() > 0.5
        has_items = pc.mean(pc.is_in(elements, head[role_columns["item"]])).as_py() > 0.5
        if (has_carets and has_items) or ("time" not in role_columns and (has_carets or has_items)):
            raise TfreqError(
                f"The column {name} of {table.name} holds lists. If they are each row's earlier "
                f"items, pass --column history={name}. If not, pass --column history= to "
                "ignore the column."
            )


def select_features(
    columns: list[str],
    role_columns: dict[str, str],
    history_columns: dict[str, str],
    attributes: list[Feature],
) -> list[Feature]:
    """Returns the default features of a table in which each row stores its own history.

    A column that has a history column, as `category` has `category_his`, becomes an item feature.
    The user attributes among `attributes` become request features (context values of one sample),
    and so do columns such as `device` if there are click labels. Other columns are left out,
    because they may describe the target, as its rating does, and so leak it.
    """
    user_attributes = [feature for feature in attributes if feature.scope == "user"]
    request_columns = {find_feature_column(columns, feature) for feature in user_attributes}
    if "label" in role_columns:
        request_columns |= {
            name for name in columns if CONTEXT_NAME_PATTERN.fullmatch(normalize_name(name))
        }
    return [
        Feature.from_column(name, "item" if name in history_columns else "request")
        for name in columns
        if name not in role_columns.values()
        and (name in history_columns or name in request_columns)
    ]


def read_history_head(table: Table, column: str) -> pa.Array:
    """Returns the item histories that the first `HEAD_ROW_COUNT` rows of `table` have in `column`.

    Each is one string of item ids joined by `^`, such as `3^17^5`.
    """
    history_sql = _build_history_sql(table, column, _uses_fallback_separator(table, column))
    with table.translate_errors():
        rows = table.relation.limit(HEAD_ROW_COUNT).project(history_sql).to_arrow_table()
    return rows.column(0).combine_chunks()


def flatten_examples(
    table: Table,
    role_columns: dict[str, str],
    history_columns: dict[str, str],
    padding: Padding | None,
) -> Table:
    """Converts a table in which each row is a sample with its own history to one event per row.

    Each sample becomes a row for its target item, preceded by a row for each item of its history,
    which is never a prediction target. If a history equals the user's previous one, or adds one
    item to it or to a suffix of it, the earlier rows are reused. The time column is dropped. Two
    added columns say whether a row is a target, and how long its history is.

    Args:
        history_columns: Maps a column to the one with its earlier values, as `iid` to `iid_his`.
        padding: The padding id to remove from the histories, or None.
    """
    item_column = role_columns["item"]
    uses_fallback_separator = _uses_fallback_separator(table, history_columns[item_column])
    histories = {
        name: _build_history_sql(table, history_column, uses_fallback_separator)
        for name, history_column in history_columns.items()
    }
    if padding:
        histories = _remove_padding(histories, item_column, padding)
    _check_histories(table, histories, item_column, history_columns)

    skipped_columns = {role_columns.get("time"), *history_columns.values()}
    target_values = ", ".join(
        f"{table.build_text_sql(name)} as {quote_identifier(name)}"
        for name in table.columns
        if name not in skipped_columns
    )
    event_values = ", ".join(
        f"unnest({_build_list_sql(history)}[-_new_count:]) as {quote_identifier(name)}"
        for name, history in histories.items()
    )
    user = table.build_text_sql(role_columns["user"])
    role_identifier = quote_identifier(ROW_ROLE_COLUMN)
    length_identifier = quote_identifier(HISTORY_LENGTH_COLUMN)
    return table.apply_query(f"""
        with numbered as (
            select *, row_number() over () as _row, {histories[item_column]} as _current from rows),
        compared as (
            select *,
                if(_current = '', 0, len({_build_list_sql(histories[item_column])})) as _length,
                lag(_current) over (partition by {user} order by _row) as _previous
            from numbered),
        counted as (
            select *, case
                when _current = _previous then 0
                when ends_with('^' || _previous, regexp_replace('^' || _current, '\\^[^^]*$', ''))
                    then least(_length, 1)
                else _length end as _new_count
            from compared)
        select * exclude (_row, _step) from (
            select _row, unnest(range(-_new_count, 0)) as _step,
                {user} as {quote_identifier(role_columns["user"])}, {event_values},
                {RowRole.HISTORY.value} as {role_identifier}, 0 as {length_identifier}
            from counted where _new_count > 0
            union all by name
            select _row, 0 as _step, {target_values},
                {RowRole.TARGET.value} as {role_identifier}, _length as {length_identifier}
            from counted)
        order by _row, _step""")


def _check_histories(
    table: Table, histories: dict[str, str], item_column: str, history_columns: dict[str, str]
) -> None:
    """Raises `TfreqError` if a row's history lists differ in length, or an item id in one is empty.

    Args:
        histories: For each column, SQL for its earlier values joined by `^`.
        history_columns: For each column, the name of its history column, for the message.
    """
    items = _build_list_sql(histories[item_column])
    problems = {}
    for name, history in histories.items():
        condition = f"len({_build_list_sql(history)}) != len({items})"
        problems[condition] = f"a different length from {history_columns[name]}"
    problems[f"len({items}) > 1 and list_contains({items}, '')"] = "a blank item"
    column = history_columns[item_column]
    for condition, problem in problems.items():
        invalid_rows = table.relation.filter(condition).project(histories[item_column])
        for (value,) in invalid_rows.limit(1).fetchall():
            location = table.locate_value(column, value) or table.name
            raise TfreqError(f"{location}: {column} has {problem}.")


def _uses_fallback_separator(table: Table, column: str) -> bool:
    """Returns whether the first rows of `column` have `|`, `,`, `;` or a space, but no `^`.

    `^` is the standard separator of the ids in a history column, and the others are fallbacks.
    """
    values = table.read_column_head(column)
    if pc.any(pc.match_substring(values, "^")).as_py():
        return False
    return bool(pc.any(pc.match_substring_regex(values, FALLBACK_SEPARATOR_PATTERN)).as_py())


def _build_history_sql(table: Table, column: str, uses_fallback_separator: bool) -> str:
    """Returns SQL for the histories in `column` as text, with `^` between their ids.

    With `uses_fallback_separator`, brackets and quotes are removed, and `|`, `,`, `;` and spaces
    become `^`. A missing history is the empty string.
    """
    history = f"coalesce({table.build_value_sql(column, '^')}, '')"
    if not uses_fallback_separator:
        return history
    without_brackets = f"trim(regexp_replace({history}, '[][''\"]', '', 'g'))"
    return f"regexp_replace({without_brackets}, '{FALLBACK_SEPARATOR_PATTERN}', '^', 'g')"


def _build_list_sql(history_sql: str) -> str:
    """Returns SQL that splits the SQL text expression `history_sql` at `^` into a list of ids."""
    return f"string_split({history_sql}, '^')"


def _remove_padding(
    histories: dict[str, str], item_column: str, padding: Padding
) -> dict[str, str]:
    """Returns `histories` with SQL that drops the positions at which the item history is padded.

    `histories` maps each column, including `item_column`, to SQL for its earlier values joined by
    `^`. All lists lose the same positions, so that they stay aligned.
    """
    padded_items = histories[item_column]
    items = padding.build_removal_sql(padded_items)
    padding_length = f"(len({_build_list_sql(padded_items)}) - len({_build_list_sql(items)}))"
    bounds = f"{padding_length} + 1:" if padding.is_leading else f":-{padding_length} - 1"
    trimmed = {
        name: f"if({items} = '', '', array_to_string({_build_list_sql(history)}[{bounds}], '^'))"
        for name, history in histories.items()
    }
    return trimmed | {item_column: items}
