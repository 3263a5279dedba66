"""Click logs in which a column lists the items that were displayed with the clicked item."""

import re

import pyarrow.compute as pc

from tfreq.data.readers.detection.column_names import find_role_column, normalize_name
from tfreq.data.readers.detection.column_statistics import compute_fraction
from tfreq.data.readers.layouts import id_lists
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import Table, quote_identifier

# The name of the label column that the expansion adds.
LABEL_COLUMN = "label"
NAME_PATTERN = re.compile(
    r"(items?|products?)?(ids?)?"
    r"(impress(ions?|ed)|displayed|shown|exposed|exposures?|slate|inview|recommended"
    r"|recommendations?|candidates?)"
    r"(items?|products?)?(ids?)?(list)?"
)
HISTORY_PATTERN = re.compile("^hist|his(t|tory)?$")


def find_impression_column(table: Table, source: Source) -> str | None:
    """Returns the column that lists the items displayed with each row's clicked item, or None.

    `table` must have an item column, and no label or history column. The column must have a name
    such as `impressions` or `slate`, and not be a configured feature or role. In the first rows, at
    least half of its cells must have several ids, and most must include the clicked item. If its
    name contains "impress", it suffices that most ids are clicked in some row.
    """
    configured_columns = source.configured_columns
    item = find_role_column(table.columns, "item", configured_columns)
    has_other_label = configured_columns.get("label", LABEL_COLUMN) != LABEL_COLUMN
    if not item or has_other_label or find_role_column(table.columns, "label", {}):
        return None
    # Pre-joined examples are complete as they are.
    has_history = any(HISTORY_PATTERN.search(normalize_name(name)) for name in table.columns)
    if configured_columns.get("history", has_history):
        return None
    features = source.parse_features() or ()
    declared = {normalize_name(feature.column or feature.name) for feature in features}
    declared.update(normalize_name(name) for name in configured_columns.values() if name)
    names = [name for name in table.columns if NAME_PATTERN.fullmatch(normalize_name(name))]
    if not (names := [name for name in names if normalize_name(name) not in declared]):
        return None
    head = table.read_head([item, *names])
    for name in names:
        if pc.any(pc.match_substring(head[name], "{")).as_py():  # records, and not ids
            continue
        lists = id_lists.split_ids(head[name], id_lists.choose_separator_pattern(head[name]))
        if compute_fraction(pc.greater(pc.list_value_length(lists), 1)) < 0.5:
            continue
        ids = lists.flatten()
        clicked_ids = pc.replace_substring_regex(head[item], r"^(\d+)\.0+$", r"\1")
        is_clicked = pc.equal(ids, clicked_ids.take(pc.list_parent_indices(lists)))
        click_count = len(clicked_ids.filter(lists.is_valid()).drop_null())
        has_clicked_item = pc.sum(is_clicked, min_count=0).as_py() > 0.5 * click_count
        # Some logs list only the items that were not clicked.
        has_log_items = compute_fraction(pc.is_in(ids, clicked_ids)) > 0.5
        if has_clicked_item or (has_log_items and "impress" in normalize_name(name)):
            return name
    return None


def get_expanded_column(original: Table, events: Table) -> str | None:
    """Returns the name of the column of displayed-item lists that was unnested, or None.

    `original` is the table as read, and `events` is that table flattened to one event per row. The
    result is the first column that only `original` has and that has a name such as `impressions` or
    `slate`.
    """
    removed_columns = set(original.columns) - set(events.columns)
    names = [name for name in original.columns if name in removed_columns]
    return next((name for name in names if NAME_PATTERN.fullmatch(normalize_name(name))), None)


def expand_impressions(table: Table, column: str, source: Source) -> Table:
    """Returns `table` with one row per displayed item in the list `column`, and a `label` column.

    The item column of an input row holds the clicked item. That item gets a true label, and is
    appended to a list that lacks it. If `table` has user and time columns, input rows with the same
    user, timestamp and list are merged into one set of impressions with several clicks. Otherwise
    the clicked item is moved to the end of its list.
    """
    configured_columns = source.configured_columns
    user = find_role_column(table.columns, "user", configured_columns)
    item = find_role_column(table.columns, "item", configured_columns)
    time = find_role_column(table.columns, "time", configured_columns)
    assert item
    pattern = id_lists.choose_separator_pattern(table.read_column_head(column))
    # One row without a click makes pandas write the id 7 as 7.0.
    clicked_id = rf"regexp_replace({table.build_value_sql(item)}, '^(\d+)\.0+$', '\1')"
    # Without times, each row is in the history of the next, so the click must be the last.
    displayed_ids = (
        "list_append(list_filter(tfreq_ids, lambda id: id != tfreq_clicked), tfreq_clicked)"
    )
    selection = "true"
    if user and time:
        displayed_ids = f"if(list_contains(tfreq_ids, tfreq_clicked), tfreq_ids, {displayed_ids})"
        # Each click on one list has a row. Those rows together are one set of impressions.
        same_list = f"partition by {quote_identifier(user)}, {quote_identifier(time)}, tfreq_ids"
        selection = (
            f"{LABEL_COLUMN} or (tfreq_row = min(tfreq_row) over ({same_list}) "
            f"and not bool_or({LABEL_COLUMN}) over ({same_list}, tfreq_id))"
        )
    return table.apply_query(f"""
        with lists as (
            select *, row_number() over () as tfreq_row, {clicked_id} as tfreq_clicked,
                coalesce({id_lists.build_split_sql(table, column, pattern)}, []) as tfreq_ids
            from rows),
        complete_lists as (
            select *, case
                when len(tfreq_ids) = 0 then [tfreq_clicked]
                when tfreq_clicked is null then tfreq_ids
                else {displayed_ids} end as tfreq_displayed
            from lists),
        impressions as (
            select *, coalesce(tfreq_id = tfreq_clicked, false) as {LABEL_COLUMN}
            from (
                select * exclude (tfreq_displayed), unnest(tfreq_displayed) as tfreq_id,
                    generate_subscripts(tfreq_displayed, 1) as tfreq_index
                from complete_lists))
        select * exclude (
                {quote_identifier(column)}, tfreq_row, tfreq_clicked, tfreq_ids, tfreq_id,
                tfreq_index, tfreq_is_selected)
            replace (tfreq_id as {quote_identifier(item)})
        from (select *, {selection} as tfreq_is_selected from impressions)
        where tfreq_is_selected
        order by tfreq_row, tfreq_index""")
