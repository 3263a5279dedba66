"""Runs the stages that turn files or a data frame into a log: plan, scan, parse and clean."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfreq.data.features import Feature, Scope
from tfreq.data.log import MISSING, Column, InteractionLog
from tfreq.data.readers import side_tables, targets
from tfreq.data.readers.detection.column_names import find_column, find_role_column
from tfreq.data.readers.detection.event_tables import select_event_tables
from tfreq.data.readers.formats import files, frames
from tfreq.data.readers.formats.opening import open_tables
from tfreq.data.readers.item_versions import add_item_versions
from tfreq.data.readers.layouts import nested
from tfreq.data.readers.parsing import ColumnGetter, parse_scanned_columns
from tfreq.data.readers.planning import ReadPlan, plan_reading
from tfreq.data.readers.rules import cleaning
from tfreq.data.readers.rules.overlap import resolve_file_overlap
from tfreq.data.readers.rules.row_patterns import PatternReport
from tfreq.data.readers.rules.time_outliers import drop_training_outliers
from tfreq.data.readers.scanning import DroppedRowCounts, ScannedColumns, scan_input_table
from tfreq.data.readers.selection import KEY_ROLES
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import (
    Table,
    Workspace,
    locate_bad_values,
    open_workspace,
    translate_read_errors,
)
from tfreq.errors import TfreqError


class _TimeFeature(NamedTuple):
    """A cyclic feature of the timestamp. `epoch_value` is its value at the start of 1970."""

    step_seconds: int
    value_count: int
    epoch_value: int


# The features that need no column, because they are derived from the timestamp.
TIME_FEATURES = {
    "hour": _TimeFeature(step_seconds=3600, value_count=24, epoch_value=0),
    "weekday": _TimeFeature(step_seconds=86_400, value_count=7, epoch_value=3),
}


def read_files(
    listing: files.FileListing,
    source: Source,
    optional_scopes: tuple[Scope, ...] = (),
    keep_all_rows: bool = False,
) -> InteractionLog:
    """Reads, parses and cleans the files of `listing` as one interaction log.

    A feature without a column gets missing values instead of raising an error if its scope (what it
    describes, such as "user") is in `optional_scopes`. `keep_all_rows`, for batch prediction, keeps
    suspected bots, timestamp outliers and rows repeated across files.
    """
    with open_workspace() as workspace:
        skipped = dict(listing.skipped)
        tables = []
        for path in listing.paths:
            tables += open_tables(workspace, path, source, KEY_ROLES, skipped)
        tables = select_event_tables(tables, source, skipped)
        return _read_tables(workspace, tables, source, optional_scopes, keep_all_rows, skipped)


def read_frame(
    frame: Any, source: Source, optional_scopes: tuple[Scope, ...], keep_all_rows: bool
) -> InteractionLog:
    """Parses and cleans a pandas, Polars or Arrow table as an interaction log.

    A feature without a column gets missing values instead of raising an error if its scope (what it
    describes, such as "user") is in `optional_scopes`. `keep_all_rows`, for batch prediction, keeps
    suspected bots and timestamp outliers.
    """
    with open_workspace() as workspace:
        with translate_read_errors("the table"):
            table = Table("the table", frames.register_frame(workspace.connection, frame))
        return _read_tables(workspace, [table], source, optional_scopes, keep_all_rows, skipped={})


def adapt_source_to_candidates(source: Source) -> Source:
    """Returns `source` with `columns` adapted to a file of (user, item) pairs to be scored.

    That file, `source.path`, may have other columns than the training log. If the path has several
    files, only the first is inspected. A configured column that it lacks is removed from `columns`,
    so that the default names are tried. If it has no label column, the label is set to None, which
    turns off the search for one.
    """
    if not source.path:
        return source
    file_columns = []
    event_columns = []
    with open_workspace() as workspace:
        path = files.find_files(source.path).paths[0]
        for table in open_tables(workspace, path, source, KEY_ROLES, {}):
            file_columns += table.columns
            event_columns += nested.flatten_table(table, Source()).columns
    role_columns = {
        role: name
        for role, name in source.configured_columns.items()
        if not name or find_column(file_columns, [name])
    }
    if not find_role_column([*file_columns, *event_columns], "label", role_columns):
        role_columns["label"] = None
    return dataclasses.replace(source, columns=role_columns)


def _read_tables(
    workspace: Workspace,
    tables: list[Table],
    source: Source,
    optional_scopes: tuple[Scope, ...],
    keep_all_rows: bool,
    skipped: dict[Path, str],
) -> InteractionLog:
    """Builds a sorted, cleaned interaction log, with all its features, from opened `tables`.

    It detects the columns, parses and filters the rows, and adds the features from attribute tables
    and timestamps. It raises `TfreqError` if no row remains. A feature may lack a column if its
    scope (such as "user") is in `optional_scopes`. `keep_all_rows`, for batch prediction, keeps
    suspected bots and timestamp outliers. `skipped` maps each unread file to the reason.
    """
    plan, inputs, side_tables_by_scope = plan_reading(workspace, tables, source, skipped)
    scan = ScannedColumns()
    row_counts = [DroppedRowCounts() for _ in inputs]
    for file_index, table_input in enumerate(inputs):
        for batch in scan_input_table(table_input, file_index, plan, row_counts[file_index]):
            scan.add(batch)

    def locate_errors(get_column: ColumnGetter) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager that adds the file and line to a `BadValueError`.

        It searches each input file for the value, in the column that `get_column` selects from the
        file's map of role (such as "time") to column name.
        """
        return locate_bad_values(
            [(table_input.original, get_column(table_input.role_columns)) for table_input in inputs]
        )

    log = parse_scanned_columns(workspace.connection, scan, plan, row_counts, locate_errors)
    log.notes = plan.notes + log.notes
    if not keep_all_rows:
        drop_training_outliers(log, plan.source)
    clean_log(log, plan, keep_all_rows)
    if not len(log):
        raise log.build_no_rows_error()
    side_tables.check_id_coverage(log, side_tables_by_scope)
    if plan.item_value_column:
        targets.apply_item_values(
            log, side_tables_by_scope["item"], plan.features, plan.item_value_column
        )
    add_derived_features(log, plan, plan.features, side_tables_by_scope, optional_scopes)
    return log


def clean_log(
    log: InteractionLog,
    plan: ReadPlan,
    keep_all_rows: bool,
    other_row_count: int = 0,
    report: PatternReport | None = None,
) -> None:
    """Deduplicates and filters a parsed `log`, and sorts it by user and time, in place.

    `keep_all_rows`, for batch prediction, keeps suspected bots and rows repeated across files, and
    stores each row's index in file order in `rows["row"]`.

    If `log` is one partition of a larger log, `other_row_count` is the row count of the other
    partitions. `report` then supplies the log-wide findings (whether an event is logged as two
    rows, and which user ids are anonymous), and receives this partition's counts for inferring
    them.
    """
    if keep_all_rows:
        log.rows["row"] = np.arange(len(log), dtype="int32")
    else:
        resolve_file_overlap(log, plan.input_names, plan.source)
    cleaning.sort_and_clean(
        log,
        plan.source,
        keep_all_rows=keep_all_rows,
        other_row_count=other_row_count,
        report=report,
    )


def add_derived_features(
    log: InteractionLog,
    plan: ReadPlan,
    features: Sequence[Feature],
    side_tables_by_scope: side_tables.SideTables,
    optional_scopes: tuple[Scope, ...],
) -> None:
    """Adds to `log`, in place, the `features` that are not columns of the log's own files.

    They come from the item or user attribute table, or from the timestamp (hour, weekday). One
    found in neither gets missing values if its scope (such as "user") is in `optional_scopes`, and
    otherwise raises `TfreqError`. Afterward `log` has exactly `features`, in that order. Items that
    only the item table has are appended to `log.items`.
    """
    side_tables.add_new_items(log, side_tables_by_scope)
    add_item_versions(log, side_tables_by_scope, features, plan.item_value_column)
    for feature in features:
        if feature in plan.feature_columns:
            continue
        side_table = side_tables_by_scope.get(feature.scope)
        log.features[feature] = _derive_feature(log, feature, side_table, plan, optional_scopes)
        if feature.scope in KEY_ROLES:
            log.side_table_features.append(feature.name)
    log.features = {feature: log.features[feature] for feature in features}


def _derive_feature(
    log: InteractionLog,
    feature: Feature,
    side_table: side_tables.SideTable | None,
    plan: ReadPlan,
    optional_scopes: tuple[Scope, ...],
) -> Column:
    """Returns the dictionary-encoded values of a `feature` that has no column in the log.

    They come from the attribute table `side_table` (one value per user or item), or else from the
    timestamps for "hour" and "weekday" (one per log row). Otherwise all values are missing if the
    feature's scope (such as "user") is in `optional_scopes`, and `TfreqError` is raised if not.
    """
    name = feature.column or feature.name
    ids_by_scope = {"user": log.users, "item": log.items}
    if side_table and side_table.has_feature(feature):
        return side_table.read_feature(feature, ids_by_scope[feature.scope])
    if name in TIME_FEATURES and "time" in log.rows and feature.scope in ("request", "event"):
        step_seconds, value_count, epoch_value = TIME_FEATURES[name]
        codes = (log.rows["time"] // step_seconds + epoch_value) % value_count
        return Column(pa.array(map(str, range(value_count)), pa.string()), codes.astype("int32"))
    if feature.scope in optional_scopes:
        code_count = len(ids_by_scope.get(feature.scope, log))
        return Column(pa.array([], pa.string()), np.full(code_count, MISSING, dtype="int32"))
    available_columns = plan.columns + (side_table.table.columns if side_table else [])
    raise TfreqError(
        f"There is no column {name!r} for the feature {feature.name!r}. The columns are: "
        f"{', '.join(available_columns)}. Give the right one as the feature's 'column' in "
        "Source.features."
    )
