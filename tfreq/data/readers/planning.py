"""Decides from the heads of a log's tables which columns are read, and in which roles."""

import dataclasses
from pathlib import Path

import pyarrow as pa

from tfreq.data.features import Feature
from tfreq.data.log import Split
from tfreq.data.readers import side_tables, targets
from tfreq.data.readers.detection.column_names import (
    find_column,
    find_feature_column,
    find_role_column,
    format_column_option,
    normalize_name,
)
from tfreq.data.readers.detection.column_statistics import Head
from tfreq.data.readers.detection.default_features import select_features
from tfreq.data.readers.detection.label_column import build_label_checks
from tfreq.data.readers.detection.row_checks import RowCheck
from tfreq.data.readers.detection.target_features import add_target_features
from tfreq.data.readers.detection.time_column import resolve_time_column
from tfreq.data.readers.detection.type_column import find_type_column
from tfreq.data.readers.detection.user_column import build_user_checks, check_user_column
from tfreq.data.readers.formats import files
from tfreq.data.readers.layouts import id_lists, impression_lists, nested, prejoined
from tfreq.data.readers.layouts.history_padding import Padding, detect_padding
from tfreq.data.readers.selection import InputTable, convert_to_events, inspect_table
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import Table, Workspace
from tfreq.errors import TfreqError

# Padding is detected in this many files. A partitioned read has the first rows of no more.
MAX_SAMPLED_FILE_COUNT = 10
MAX_LISTED_FILE_COUNT = 6


@dataclasses.dataclass(frozen=True)
class ReadPlan:
    """What is read from the tables of a log. It has no open tables, so workers can receive it.

    Attributes:
        source: The settings, with the time column named if the head had to decide it.
        input_names: The names of the input tables, in reading order.
        role_columns: The column of each role in the first input.
        columns: All columns of the first input, with one event per row.
        features: All features of the log.
        feature_columns: The column of each feature that is read from the log, and not from a side
            table.
        has_untimed_prior_clicks: Whether the last input holds prior clicks without their times.
        uses_file_order: Whether file order determines which of two rows came first.
        notes: Lines for the user that describe this plan.
        row_checks: What the scan of each input checks.
        history_padding: The padding that is removed from pre-joined histories.
        type_column: In a log without times, the column that may distinguish two rows of one event.
        value_column: The column `Source.value`, unless that is unset or in the item table.
        target_names_label: Whether `Source.target` is a condition on the label of a click model.
            Non-clicks are then samples, although they do not meet it.
    """

    source: Source
    input_names: list[str]
    role_columns: dict[str, str]
    columns: list[str]
    features: list[Feature]
    feature_columns: dict[Feature, str]
    has_untimed_prior_clicks: bool
    uses_file_order: bool
    notes: list[str]
    row_checks: list[RowCheck]
    history_padding: Padding | None
    type_column: str | None
    value_column: str | None
    target_names_label: bool

    @property
    def item_value_column(self) -> str | None:
        """The name in `Source.value`, if that is a column of the item table and not of the log."""
        return None if self.value_column else self.source.value


def plan_reading(
    workspace: Workspace, tables: list[Table], source: Source, skipped: dict[Path, str]
) -> tuple[ReadPlan, list[InputTable], side_tables.SideTables]:
    """Decides, from the first rows of `tables`, how their columns are read as an interaction log.

    It detects and validates the user, item, time, label and feature columns. `skipped` maps each
    file that is not read to the reason, for the notes shown to the user.

    Returns a tuple of the `ReadPlan` (the chosen columns and features), the tables converted to one
    event per row in reading order, and the opened item and user attribute tables.
    """
    source = _apply_stored_columns(source, tables[0])
    first = inspect_table(tables[0], source)
    head = _read_first_event_rows(first)
    padding = None
    if first.history_columns:
        padding = _detect_history_padding(tables, source)
    else:
        source = resolve_time_column(
            workspace.connection, tables[0].name, head, first.role_columns, source
        )
    inputs, has_untimed_prior_clicks = _create_input_tables(workspace, tables, source, padding)
    first = inputs[0]
    if first.original is not tables[0]:  # The training split is read first, whatever its name.
        head = _read_first_event_rows(inspect_table(first.original, source))
    item_column = first.role_columns["item"]
    id_lists.check_single_ids(first.original.name, item_column, head[item_column])

    side_tables_by_scope = side_tables.open_side_tables(workspace, source)
    value_column = targets.find_value_column(first, side_tables_by_scope, source)
    # The value column is not detected as a feature or as the event type.
    feature_head = {name: values for name, values in head.items() if name != value_column}
    features = select_features(first, feature_head, side_tables_by_scope, source)
    features = add_target_features(features, first, head, source)
    feature_columns = _find_feature_columns(first.events, features, side_tables_by_scope)
    _check_label_leakage(feature_columns, first.role_columns)
    _check_impression_lists(first, feature_columns, source)

    columns = first.events.columns
    used_columns = {*first.role_columns.values(), *feature_columns.values(), value_column or ""}
    used_columns |= {nested.ROW_ROLE_COLUMN, prejoined.HISTORY_LENGTH_COLUMN}
    undeclared_columns = [name for name in columns if name not in used_columns and name in head]
    row_checks = _check_detected_user_and_label_columns(first, head, undeclared_columns, source)
    used_columns |= {find_column(columns, [name]) or "" for name in source.keep or ()}
    unused_columns = [name for name in columns if name not in used_columns]
    if not first.history_columns and "history" not in source.configured_columns:
        prejoined.check_undeclared_histories(first.events, head, first.role_columns, unused_columns)

    has_time_order = any(first.role_columns.get(role) in columns for role in ("time", "order"))
    uses_file_order = source.ties == "file" or not has_time_order
    notes = _describe_inputs(inputs, unused_columns, uses_file_order)
    notes += _describe_unread_files(skipped, source, has_prior_clicks=inputs[-1].has_prior_clicks)
    if source.target:
        notes.append(f"Target: {source.target}")
    if source.value:
        notes.append(f"Value: {value_column or f'{source.value} of the item table'}")
    if padding:
        notes.append(f"The id {padding.item_id} pads the histories, and is removed from them")
    plan = ReadPlan(
        source=source,
        input_names=[table_input.original.name for table_input in inputs],
        role_columns=first.role_columns,
        columns=columns,
        features=features,
        feature_columns=feature_columns,
        has_untimed_prior_clicks=has_untimed_prior_clicks,
        uses_file_order=uses_file_order,
        notes=notes,
        row_checks=row_checks,
        history_padding=padding,
        type_column=find_type_column(first.events, first.role_columns, feature_head),
        value_column=value_column,
        target_names_label=targets.is_label_condition(first.role_columns, source),
    )
    return plan, inputs, side_tables_by_scope


def _apply_stored_columns(source: Source, table: Table) -> Source:
    """Returns `source` with the user, item, time, ... column names that a previous run detected.

    The names, stored in `source.earlier_decisions`, are added to the role-to-column map
    `source.columns` if `table` has such a column. A role or a column that is already in that map is
    left as it is.
    """
    configured_columns = source.configured_columns
    stored_columns = {
        role: name
        for role, name in source.get_earlier_decisions().columns.items()
        if name in table.columns
        and role not in configured_columns
        and name not in configured_columns.values()
    }
    if not stored_columns:
        return source
    return dataclasses.replace(source, columns={**stored_columns, **configured_columns})


def _read_first_event_rows(table_input: InputTable) -> Head:
    """Reads the first `HEAD_ROW_COUNT` rows of an input table, with nested lists flattened.

    Returns a map of column name to values as text. The internal column that flags a row as a
    history event or a prediction target is left out.
    """
    table = table_input.events
    return table.read_head([name for name in table.columns if name != nested.ROW_ROLE_COLUMN])


def _detect_history_padding(tables: list[Table], source: Source) -> Padding | None:
    """Infers the padding item id, such as 0, in input files that have a history list in each row.

    It pools the first rows of the first `MAX_SAMPLED_FILE_COUNT` tables, because a test file alone
    may have too few padded histories. Returns None if it finds no padding.
    """
    histories = []
    targets = []
    for table in tables[:MAX_SAMPLED_FILE_COUNT]:
        table_input = inspect_table(table, source)
        item_column = table_input.role_columns["item"]
        if history_column := table_input.history_columns.get(item_column):
            histories.append(prejoined.read_history_head(table_input.events, history_column))
            targets.append(table_input.events.read_column_head(item_column))
    return detect_padding(histories, pa.concat_arrays(targets))


def _create_input_tables(
    workspace: Workspace, tables: list[Table], source: Source, padding: Padding | None
) -> tuple[list[InputTable], bool]:
    """Converts the log files' `tables` to one event per row, and puts them in reading order.

    That is train, validation, test if the file names indicate such splits. If the dataset stores
    each user's clicks from before the log separately, they are appended as a last table. It raises
    `TfreqError` if the files differ in which column roles (time, label, ...) they have, or use
    different user columns although they share one.

    Returns the tables, and whether the last one holds such earlier clicks without timestamps.
    """
    inputs = [convert_to_events(table, source, padding) for table in tables]
    splits = files.infer_splits([Path(table.name) for table in tables])
    if splits:
        inputs = [
            dataclasses.replace(table_input, split=splits[Path(table_input.original.name)])
            for table_input in inputs
        ]
        inputs.sort(key=lambda table_input: table_input.split or 0)
    for table_input in inputs:
        _check_same_roles(inputs[0], table_input)
        _check_same_user_column(inputs[0], table_input)
    prior_clicks, is_untimed = nested.load_prior_clicks(workspace.connection, tables, source)
    if not prior_clicks:
        return inputs, False
    prior_input = dataclasses.replace(
        convert_to_events(prior_clicks, source),
        split=Split.TRAIN if splits else None,
        has_prior_clicks=True,
    )
    return [*inputs, prior_input], is_untimed


def _find_feature_columns(
    table: Table, features: list[Feature], side_tables_by_scope: side_tables.SideTables
) -> dict[Feature, str]:
    """Maps each feature that is read from the log `table` to the name of its column.

    A feature is left out if `table` lacks it, or if it is an item or user feature that the
    corresponding attribute table has.
    """
    feature_columns = {}
    for feature in features:
        column = find_feature_column(table.columns, feature)
        side_table = side_tables_by_scope.get(feature.scope)
        if column and not (side_table and side_table.has_feature(feature)):
            feature_columns[feature] = column
    return feature_columns


def _check_detected_user_and_label_columns(
    first: InputTable, head: Head, undeclared_columns: list[str], source: Source
) -> list[RowCheck]:
    """Checks heuristically that automatic detection chose the right user and label columns.

    A column that `source` names explicitly is not checked. It raises `TfreqError` if `head`, the
    first rows of the `first` file, suggests that one of `undeclared_columns` (those otherwise
    unused) is the real user column. Returns a list of further user and label checks, which the
    caller runs while it scans all rows.
    """
    row_checks = []
    if "user" not in source.configured_columns:
        user = first.role_columns["user"]
        item = first.role_columns["item"]
        check_user_column(first.original.name, head, user, item, undeclared_columns)
        row_checks += build_user_checks(user, item, undeclared_columns)
    if "label" not in source.configured_columns:
        row_checks += build_label_checks(head, first.role_columns.get("label"), undeclared_columns)
    return row_checks


def _check_impression_lists(
    first: InputTable, feature_columns: dict[Feature, str], source: Source
) -> None:
    """Validates a log file, `first`, whose lists of displayed items were expanded to one row each.

    It raises `TfreqError` if the list column's name starts with "impress" and there is no label
    column, so that every item would count as a click, unless `source` explicitly sets no label. It
    also raises if the file has a clicked-item column and an item-specific feature, whose value
    would be copied to the items that were not clicked. Only user, request context and history event
    features are allowed there.
    """
    column = impression_lists.get_expanded_column(first.original, first.events)
    if not column:
        return
    has_label_role = "label" in first.role_columns or "label" in source.configured_columns
    if not has_label_role and normalize_name(column).startswith("impress"):
        raise TfreqError(
            f"The column {column} of {first.original.name} lists displayed items, and no column "
            "says which were clicked, so all would be read as clicks. Its columns are: "
            f"{', '.join(first.original.columns)}. Pass the column of the clicked item as --column "
            "item=NAME. If every listed item is an interaction, pass --column label= with no name."
        )
    if not find_role_column(first.original.columns, "item", source.configured_columns):
        return
    for feature, name in feature_columns.items():
        if feature.scope not in ("user", "request", "event"):
            raise TfreqError(
                f"The {feature.scope} feature {feature.name!r} is read from the column {name}, "
                f"which describes only the clicked item, and not the other items in {column}. Put "
                "item attributes into Source.item_table, or pass --column label= with no name to "
                "read only the clicks."
            )


def _check_same_roles(first: InputTable, other: InputTable) -> None:
    """Raises `TfreqError` unless two log files have the same column roles (user, time, ...)."""
    if other.role_columns.keys() != first.role_columns.keys():
        raise TfreqError(
            f"{first.original.name} has columns for {', '.join(first.role_columns)}, but "
            f"{other.original.name} has columns for {', '.join(other.role_columns)}. All files of "
            "a log need the same ones. Use a glob in --data to select the files that belong "
            "together."
        )


def _check_same_user_column(first: InputTable, other: InputTable) -> None:
    """Raises `TfreqError` if two files use different user columns although both have one of them.

    This happens when one file lacks the user id, and detection falls back on a column such as the
    session id. Names that differ only in formatting count as equal.
    """
    name = first.role_columns["user"]
    other_name = other.role_columns["user"]
    if normalize_name(name) == normalize_name(other_name):
        return
    shared_column = find_column(first.events.columns, [other_name])
    if shared_column := shared_column or find_column(other.events.columns, [name]):
        raise TfreqError(
            f"The user column would be {name} in {first.original.name}, and {other_name} in "
            f"{other.original.name}. To use the one that both have, pass "
            f"{format_column_option('user', shared_column)}."
        )


def _check_label_leakage(feature_columns: dict[Feature, str], role_columns: dict[str, str]) -> None:
    """Raises `TfreqError` if a label column is also used as an input feature of the same row.

    This covers the click label and auxiliary labels. A feature of scope "event" is allowed, because
    it describes only earlier events in the history.
    """
    label_columns = {name for feature, name in feature_columns.items() if feature.scope == "label"}
    if "label" in role_columns:
        label_columns.add(role_columns["label"])
    for feature, name in feature_columns.items():
        if name in label_columns and feature.scope not in ("label", "event"):
            raise TfreqError(
                f"The column {name} is a label, so it cannot also be a {feature.scope} feature: "
                "with this label leakage, the model would read the answer. Only the scope 'event' "
                "is safe for it, because that describes earlier rows."
            )


def _describe_inputs(
    inputs: list[InputTable], unused_columns: list[str], uses_file_order: bool
) -> list[str]:
    """Returns lines for the user that report how the log is read.

    They name the column of each role (user, item, ...), say whether file order is used to order
    events, and list the files (if several; at most `MAX_LISTED_FILE_COUNT` by name) and
    `unused_columns`.
    """
    first = inputs[0]
    role_columns = dict(first.role_columns)
    if first.history_columns:
        role_columns["history"] = first.history_columns[role_columns["item"]]
    column_note = "Columns: " + ", ".join(f"{role}={name}" for role, name in role_columns.items())
    if uses_file_order and not first.history_columns:
        if "time" in role_columns:
            column_note += ". Events with the same time are taken in file order"
        else:
            column_note += ". There is no time column, so events are taken in file order"
    notes = [column_note]
    if len(inputs) > 1:
        names = [Path(table_input.original.name).name for table_input in inputs]
        if len(names) > MAX_LISTED_FILE_COUNT:
            names[MAX_LISTED_FILE_COUNT:] = ["..."]
        notes.append(f"{len(inputs):,} files: {', '.join(names)}")
    if unused_columns:
        notes.append(f"Columns not used: {', '.join(unused_columns)}")
    return notes


def _describe_unread_files(
    skipped: dict[Path, str], source: Source, has_prior_clicks: bool
) -> list[str]:
    """Returns lines for the user that list the `skipped` files, a map of path to reason.

    Files that are read for another purpose are left out: the item and user attribute tables, and
    with `has_prior_clicks` the EB-NeRD file of each user's earlier clicks.
    """
    side_table_paths = filter(None, [source.item_table, source.user_table])
    read_paths = {Path(path).expanduser() for path in side_table_paths}
    if has_prior_clicks:
        read_paths |= {path.with_name(nested.EBNERD_HISTORY_FILE) for path in skipped}
    unread = {path: reason for path, reason in skipped.items() if path not in read_paths}
    return files.describe_skipped_files(unread)
