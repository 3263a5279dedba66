"""Parses the scanned columns of all tables into a log that is still in file order."""

import collections
import contextlib
import operator
from collections.abc import Callable, Sequence

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data import times
from tfreq.data.id_normalization import NUMBER_PATTERN
from tfreq.data.log import IS_TARGET, MISSING, VALUE, Column, InteractionLog, RowRole
from tfreq.data.readers.detection.type_column import EVENT_TYPE_KEY
from tfreq.data.readers.layouts.nested import ROW_ROLE_COLUMN
from tfreq.data.readers.planning import ReadPlan
from tfreq.data.readers.scanning import DroppedRowCounts, ScannedColumns
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import translate_read_errors
from tfreq.data.readers.values import raw_values
from tfreq.errors import BadValueError, TfreqError

# A file counts as at least this long, so that a few blank rows are not a large fraction of it.
MIN_FILE_ROW_COUNT = 100

# Returns the name of a column, given the column of each role in one input table.
type ColumnGetter = Callable[[dict[str, str]], str]


def parse_scanned_columns(
    connection: duckdb.DuckDBPyConnection,
    scan: ScannedColumns,
    plan: ReadPlan,
    row_counts: Sequence[DroppedRowCounts],
    locate_errors: Callable[[ColumnGetter], contextlib.AbstractContextManager[None]],
) -> InteractionLog:
    """Parses the raw columns read from all input files into an unsorted `InteractionLog`.

    Timestamps become Unix seconds, labels, weights and values become numbers, and features are
    normalized. A prediction target with an empty label gets the label 0 if its file or the whole
    log has only labels of 1, and is otherwise dropped. Clicks from before the log that have no
    timestamp get synthetic ones. `rows["file"]` holds the index of each row's input file. It raises
    `TfreqError` if there are no rows.

    The columns are removed from `scan`. `row_counts` has the read and dropped row counts of each
    file. `locate_errors` returns a context manager that adds the file and line to a column's
    `BadValueError`.
    """
    log = create_empty_log(plan, row_counts)
    if not scan.row_count:
        raise log.build_no_rows_error(f" of {plan.input_names[0]}")
    for name in "file", "use", "window", "part", IS_TARGET:
        if name in scan:
            log.rows[name] = scan.pop_numbers(name)
    log.users, log.rows["user"] = scan.pop_text("user")
    log.items, log.rows["item"] = scan.pop_text("item")
    for role in plan.role_columns:
        if role in scan:
            with locate_errors(operator.itemgetter(role)):
                log.rows[role] = _parse_role_column(connection, scan, role, plan.source)
    for feature, name in plan.feature_columns.items():
        values, codes = scan.pop_text(f"feature {feature.name}")
        with locate_errors(lambda _: name):  # noqa: B023
            log.features[feature] = Column(
                raw_values.normalize_feature_values(feature, values), codes
            )
    if value_column := plan.value_column:
        values, codes = scan.pop_text(VALUE)
        with locate_errors(lambda _: value_column):
            log.rows[VALUE] = np.append(raw_values.parse_values(values), np.float32("nan"))[codes]
    elif plan.item_value_column:  # `targets.apply_item_values` multiplies these line counts.
        log.rows[VALUE] = np.ones(len(log), dtype="float32")
    if EVENT_TYPE_KEY in scan:
        type_names, log.rows[EVENT_TYPE_KEY] = scan.pop_text(EVENT_TYPE_KEY)
        log.event_type_names = type_names.to_pylist()

    if "use" in log.rows and "weight" in log.rows:  # History-only rows have no weight.
        log.rows["weight"][np.isnan(log.rows["weight"])] = 1
    file_count = len(plan.input_names)
    if plan.has_untimed_prior_clicks:
        _assign_prior_click_times(log, is_prior=log.rows["file"] == file_count - 1)
    if "label" in log.rows:
        blank_label_counts = _resolve_blank_labels(log, file_count)
        log.blank_fraction = max(
            compute_blank_fraction(
                counts.blank_row_count + blank_label_count, counts.read_row_count
            )
            for counts, blank_label_count in zip(row_counts, blank_label_counts, strict=True)
        )
    if plan.target_names_label:
        log.rows[IS_TARGET] |= log.rows["label"] == 0
    return log


def create_empty_log(plan: ReadPlan, row_counts: Sequence[DroppedRowCounts]) -> InteractionLog:
    """Creates an `InteractionLog` that has no rows yet, only metadata.

    The metadata are the read and dropped row counts summed over the input files, the largest
    fraction of one file's rows with a missing value, and the column name of each role (user, item,
    time and so on).
    """
    dropped_counts = sum(
        (counts.counts_by_reason for counts in row_counts), collections.Counter[str]()
    )
    blank_fractions = [
        compute_blank_fraction(counts.blank_row_count, counts.read_row_count)
        for counts in row_counts
    ]
    # A table with lists of impressions has no column for these roles: they are derived.
    derived_roles = ("item", "label") if ROW_ROLE_COLUMN in plan.columns else ()
    role_columns = {
        role: name for role, name in plan.role_columns.items() if role not in derived_roles
    }
    return InteractionLog(
        users=pa.array([], pa.string()),
        items=pa.array([], pa.string()),
        rows={},
        features={},
        read_row_count=sum(counts.read_row_count for counts in row_counts),
        dropped_row_counts=dict(dropped_counts),
        notes=[],
        blank_fraction=max(blank_fractions, default=0.0),
        uses_file_order=plan.uses_file_order,
        decisions={"columns": role_columns},
    )


def compute_blank_fraction(blank_row_count: int, row_count: int) -> float:
    """Returns the fraction of a file's rows that were dropped for a missing value.

    The denominator is at least `MIN_FILE_ROW_COUNT`, so that a few such rows are not a large
    fraction of a tiny file.
    """
    return float(blank_row_count / max(row_count, MIN_FILE_ROW_COUNT))


def _parse_role_column(
    connection: duckdb.DuckDBPyConnection, scan: ScannedColumns, role: str, source: Source
) -> np.ndarray:
    """Removes the column `role` from `scan`, and returns its parsed value for each log row.

    For "time" that is Unix seconds, for "label" an int8 (`MISSING` if empty), for "weight" a float
    (NaN if empty), and for "order", the tie-breaker of equal timestamps, a dense rank.
    """
    column = scan.pop_text(role)
    if role == "time":
        return _parse_time_column(connection, scan.pop_numbers("time number"), column, source)
    # The appended entry is for the code `MISSING`.
    if role == "label":
        return np.append(raw_values.parse_labels(column.values), np.int8(MISSING))[column.codes]
    if role == "weight":
        return np.append(raw_values.parse_weights(column.values), np.float32("nan"))[column.codes]
    _, ranks = np.unique(_parse_order_values(connection, column.values), return_inverse=True)
    return ranks.astype("int32")[column.codes]


def _parse_order_values(connection: duckdb.DuckDBPyConnection, texts: pa.Array) -> np.ndarray:
    """Returns a numeric sort key for each text of the column that orders simultaneous events.

    The texts are parsed as numbers if more than half are numeric, and otherwise as times of day or
    timestamps.
    """
    if pc.all(pc.match_substring_regex(texts, r"^\d{1,18}$")).as_py():
        return texts.cast(pa.int64()).to_numpy()
    if pc.mean(pc.match_substring_regex(texts, NUMBER_PATTERN)).as_py() > 0.5:
        return raw_values.parse_numbers(texts)
    if pc.all(pc.match_substring_regex(texts, r"^\d\d?:\d\d")).as_py():
        texts = pc.binary_join_element_wise("2000-01-01", texts, " ")
    return times.parse_text_times(connection, texts)


def _parse_time_column(
    connection: duckdb.DuckDBPyConnection, numbers: np.ndarray, texts: Column, source: Source
) -> np.ndarray:
    """Returns the Unix seconds of each log row, from a column that may mix numbers and text.

    `texts` is dictionary-encoded, and is missing in the rows whose timestamp is in `numbers`. It
    raises `BadValueError` for an unreadable timestamp, or if text dates are mixed with numbers that
    seem not to be dates: more than 10% of the rows are numeric, with a median before 1990.
    """
    seconds = times.parse_numeric_times(connection, numbers)
    if not len(texts.values):
        return seconds
    with translate_read_errors("the times"):
        text_seconds = times.parse_text_times(
            connection, texts.values, time_format=source.time_format, year=source.year
        )
    is_text = texts.codes != MISSING
    if np.mean(~is_text) > 0.1 and np.nanmedian(seconds) < times.CALENDAR_TIME_RANGE[0]:
        raise BadValueError(
            texts.values[0].as_py(),
            "is a date, but other rows have plain numbers. Write all times in one form.",
        )
    seconds[is_text] = text_seconds[texts.codes[is_text]]
    return seconds


def _assign_prior_click_times(log: InteractionLog, is_prior: np.ndarray) -> None:
    """Assigns synthetic timestamps, in place, to clicks that precede the log and have none.

    `is_prior` is the mask of those log rows. They keep their file order, one second apart, and end
    one second before their user's first impression. They also get that user's earliest predefined
    split (train, validation or test), if the log has splits. For a user without impressions, the
    log's latest timestamp and split are used instead.
    """
    users = log.rows["user"]
    for name in {"time", "part"} & log.rows.keys():
        column = log.rows[name]
        first_values = np.full(len(log.users), column.max())
        np.minimum.at(first_values, users[~is_prior], column[~is_prior])
        column[is_prior] = first_values[users[is_prior]]
    prior_rows = np.flatnonzero(is_prior)
    last_prior_rows = np.zeros(len(log.users), dtype="int64")
    np.maximum.at(last_prior_rows, users[prior_rows], prior_rows)
    log.rows["time"][prior_rows] -= last_prior_rows[users[prior_rows]] + 1 - prior_rows


def _resolve_blank_labels(log: InteractionLog, file_count: int) -> np.ndarray:
    """Replaces each empty click label of `log` with 0 or drops its log row, in place.

    An empty label becomes 0 ("no click") if the prediction targets in its input file, or in the
    whole log, have labels of 1 and none of 0. Other targets with an empty label are dropped, and
    `TfreqError` is raised if no row remains. If any label is empty, all rows that are only history
    events, and not targets, get the label 1.

    Returns:
        The number of dropped rows in each file.
    """
    labels = log.rows["label"]
    files = log.rows["file"]
    if labels.min() > MISSING:
        return np.zeros(file_count, dtype=int)
    is_target = log.get_role_mask(RowRole.TARGET)
    labels[~is_target] = 1
    negative_counts = np.bincount(files[is_target & (labels == 0)], minlength=file_count)
    positive_counts = np.bincount(files[is_target & (labels == 1)], minlength=file_count)
    if negative_counts.any():
        is_positive_only_file = (negative_counts == 0) & (positive_counts > 0)
    else:
        is_positive_only_file = np.full(file_count, positive_counts.any())
    is_non_click = (labels == MISSING) & is_positive_only_file[files]
    if is_non_click.any():
        labels[is_non_click] = 0
        log.notes.append(f"The only label is 1, so {is_non_click.sum():,} blank labels count as 0")
    dropped_counts = np.bincount(files[labels == MISSING], minlength=file_count)
    log.drop_rows(labels == MISSING, "without a label")
    if not len(log):
        raise TfreqError(
            "Every label is blank. If the log holds only clicks, pass --column label= to ignore "
            "the column."
        )
    return dropped_counts
