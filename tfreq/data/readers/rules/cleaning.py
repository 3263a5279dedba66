"""Sorts a parsed log, and applies the filters that need all rows of a user."""

import numpy as np

from tfreq.data.log import IS_TARGET, VALUE, InteractionLog, sum_values
from tfreq.data.readers.parsing import compute_blank_fraction
from tfreq.data.readers.rules.heavy_users import drop_crawlers, split_placeholders
from tfreq.data.readers.rules.ordering import compute_user_item_keys, mark_repeated_values, sort_log
from tfreq.data.readers.rules.row_patterns import PatternReport, resolve_patterns
from tfreq.data.readers.source import Source
from tfreq.data.times import parse_iso_time
from tfreq.errors import TfreqError


def sort_and_clean(
    log: InteractionLog,
    source: Source,
    keep_all_rows: bool,
    other_row_count: int,
    report: PatternReport | None = None,
) -> None:
    """Applies the filters of `source` to `log`, and sorts it by user and time, in place.

    It merges events that were logged as two rows, such as an impression and its click. It applies
    the filters on timestamps, crawlers (users with outlying row counts), repeated (user, item) rows
    and minimum row counts (k-core), drops rows without a weight, and gives each row of a shared
    anonymous id, such as `guest`, a separate user.

    Args:
        keep_all_rows: Whether every row is to be scored, so that crawlers and the second rows of
            two-row events are kept.
        other_row_count: The number of rows in other partitions.
        report: Set if `log` is one of several partitions. It holds the whole log's decisions on
            two-row events and anonymous ids, and receives this partition's statistics.
    """
    _check_filters(log, source)
    decisions = resolve_patterns(log, source, keep_all_rows, len(log) + other_row_count, report)
    del log.rows["file"]
    log.decisions |= decisions.to_dict()
    if "weight" in log.rows:
        _drop_blank_weights(log)
    if source.since:
        log.drop_rows(log.rows["time"] < parse_iso_time(source.since), f"before {source.since}")
    if source.until:
        log.drop_rows(log.rows["time"] > parse_iso_time(source.until), f"after {source.until}")
    if source.crawlers == "drop" and "window" not in log.rows and not keep_all_rows:
        drop_crawlers(log, decisions.anonymous_users, len(log) + other_row_count)
    if source.repeats == "first":
        log.drop_rows(_mark_repeated_items(log), "that repeat an item")
    sort_log(log)
    if source.repeats == "collapse" and "time" in log.rows and "label" not in log.rows:
        _collapse_duplicate_rows(log)
    _apply_k_core_filter(log, source.min_user_events, source.min_item_events)
    if decisions.anonymous_users:
        split_placeholders(log, decisions.anonymous_users)


def _check_filters(log: InteractionLog, source: Source) -> None:
    """Raises `TfreqError` if `source` has a filter that cannot be applied to `log`.

    Pre-joined examples, whose rows store their own history, allow no time, row or k-core filter.
    `since` and `until` need a time column.
    """
    has_time_filter = bool(source.since or source.until)
    has_row_filter = bool(source.keep or source.where) or source.repeats == "first"
    has_k_core_filter = max(source.min_user_events, source.min_item_events) > 1
    if "window" in log.rows and (has_time_filter or has_row_filter or has_k_core_filter):
        raise TfreqError(
            "Pre-joined examples cannot be filtered, because the dropped events would stay in the "
            "histories of other examples. Remove the filter, or apply it before the join."
        )
    if has_time_filter and "time" not in log.rows:
        raise TfreqError(
            "Source.since and Source.until need a time column. Name it with --column time=NAME."
        )


def _drop_blank_weights(log: InteractionLog) -> None:
    """Drops the log rows whose sample weight is missing (NaN), in place.

    `log.blank_fraction`, the largest fraction of rows with a missing value, is updated. The reader
    keeps such rows until this step if a click's row may lack the weight of its impression.
    """
    is_blank = np.isnan(log.rows["weight"])
    log.blank_fraction = max(log.blank_fraction, compute_blank_fraction(is_blank.sum(), len(log)))
    log.drop_rows(is_blank, "without a weight")


def _mark_repeated_items(log: InteractionLog) -> np.ndarray:
    """Returns a mask of the rows whose user and item also occur in a preceding row.

    Targets and other rows are compared separately, so a purchase does not repeat a view.
    """
    keys = compute_user_item_keys(log)
    if IS_TARGET in log.rows:
        keys = keys << 1 | log.rows[IS_TARGET]
    _, first_rows = np.unique(keys, return_index=True)
    is_repeat = np.ones(len(log), dtype=bool)
    is_repeat[first_rows] = False
    return is_repeat


def _collapse_duplicate_rows(log: InteractionLog) -> None:
    """Keeps the first of the duplicate rows of a sorted `log`, with the sum of their values."""
    is_duplicate = _mark_duplicate_rows(log)
    values = log.rows.get(VALUE)
    log.drop_rows(is_duplicate, "that repeat another row")
    if values is not None and is_duplicate.any():
        log.rows[VALUE] = sum_values(values, np.cumsum(~is_duplicate) - 1, len(log))


def _mark_duplicate_rows(log: InteractionLog) -> np.ndarray:
    """Returns a mask of the rows of a sorted `log` that duplicate the previous row.

    User, item, time, order, `IS_TARGET` and event features are compared, so a view and a purchase
    of one item stay two events.
    """
    names = "user", "item", "time", "order", IS_TARGET
    columns = [log.rows[name] for name in names if name in log.rows]
    columns += [codes for feature, (_, codes) in log.features.items() if feature.scope == "event"]
    is_duplicate = np.ones(len(log), dtype=bool)
    for column in columns:
        is_duplicate &= mark_repeated_values(column)
    return is_duplicate


def _apply_k_core_filter(log: InteractionLog, min_user_events: int, min_item_events: int) -> None:
    """Drops the log rows of users and items with too few rows in `log`, in place.

    It repeats until each user has `min_user_events` rows and each item `min_item_events`.
    """
    min_counts = {"user": min_user_events, "item": min_item_events}
    previous_row_count = None
    while len(log) != previous_row_count:
        previous_row_count = len(log)
        for key, min_count in min_counts.items():
            if min_count > 1:
                is_rare = np.bincount(log.rows[key]) < min_count
                log.drop_rows(is_rare[log.rows[key]], f"of {key}s with fewer than {min_count} rows")
