"""Attributes of users and items that are read from the log's rows, and not from a side table.

A user or item takes the value of its earliest row, because a later value would leak the future into
earlier samples. Even the earliest row can leak: a brand that is filled in only after a click
reveals the click. Such an attribute is *label-dependent*, and any other one is *static*. A sample
reads a label-dependent attribute only from rows that are strictly older than the sample.
"""

import numpy as np

from tfreq.data.features import Feature
from tfreq.data.id_normalization import is_missing
from tfreq.data.log import MISSING, Column, InteractionLog, RowRole

# A static attribute may differ from its first value in this fraction of the rows, as when a shop
# moves an item to another category.
MAX_CHANGED_FRACTION = 0.01
# Its fractions of missing values in clicked and in other rows differ by less than this.
MAX_MISSING_FRACTION_GAP = 0.5


def is_row_attribute(log: InteractionLog, feature: Feature) -> bool:
    """Returns whether `feature` is a user or item attribute read from a column of the log itself.

    Such a feature has one value per log row, unlike one from a separate user or item table.
    """
    return feature.scope in ("user", "item") and feature.name not in log.side_table_features


def find_first_rows(
    log: InteractionLog, feature: Feature, row_mask: np.ndarray | bool = True
) -> np.ndarray:
    """Finds each user's or item's earliest log row, from which its attribute `feature` is taken.

    `feature.scope` selects users or items. Only log rows in `row_mask` count. With equal or no
    timestamps, the lowest row index is chosen. A row that is only a history event, and never a
    prediction target, counts only if it has a value of `feature`.

    Returns:
        `[users]` or `[items]`: a row index, or `MISSING` where there is no such row.
    """
    keys = log.rows[feature.scope]
    key_count = len(log.users if feature.scope == "user" else log.items)
    has_value = log.features[feature].codes != MISSING
    is_eligible = row_mask & (log.get_role_mask(RowRole.TARGET) | has_value)
    # The rows of a user are sorted by time already, and those of an item are not.
    if feature.scope == "item" and "time" in log.rows:
        times = log.rows["time"]
        eligible_times = times if is_eligible.all() else np.where(is_eligible, times, np.inf)
        earliest_times = np.full(key_count, np.inf)
        np.minimum.at(earliest_times, keys, eligible_times)
        is_eligible &= times == earliest_times[keys]
    rows = np.flatnonzero(is_eligible)
    earliest_rows = np.full(key_count, len(keys))
    np.minimum.at(earliest_rows, keys[rows], rows)
    return np.where(earliest_rows < len(keys), earliest_rows, MISSING)


def gather_values(log: InteractionLog, feature: Feature, rows: np.ndarray) -> Column:
    """Returns the dictionary-encoded values of `feature` at the log row indices `rows`.

    An index of `MISSING` (-1) gives a missing value.
    """
    values, codes = log.features[feature]
    return Column(values, np.where(rows == MISSING, MISSING, codes[rows]).astype("int32"))


def is_static(
    log: InteractionLog, feature: Feature, vocabulary_mask: np.ndarray, source_rows: np.ndarray
) -> bool:
    """Returns whether a user or item attribute seems constant, and so free of label leakage.

    The heuristic checks the log rows in `vocabulary_mask` (training rows) that are prediction
    targets. `source_rows` has the index of the log row that supplies each user's or item's value.
    At most 1% (`MAX_CHANGED_FRACTION`) of the checked rows may differ from that value, and the
    missing rates of clicks and non-clicks must differ by less than `MAX_MISSING_FRACTION_GAP`. The
    result is True without labels or with only one class.
    """
    if "label" not in log.rows:
        return True
    row_mask = vocabulary_mask & log.get_role_mask(RowRole.TARGET)
    is_clicked = log.rows["label"][row_mask] > 0
    if is_clicked.all() or not is_clicked.any():
        return True
    values, codes = log.features[feature]
    row_codes = codes[row_mask]
    first_codes = codes[source_rows[log.rows[feature.scope][row_mask]]]
    changed_fraction = np.mean(row_codes != first_codes)
    is_blank = np.append(is_missing(values).to_numpy(zero_copy_only=False), True)[row_codes]
    missing_gap = abs(is_blank[is_clicked].mean() - is_blank[~is_clicked].mean())
    return bool(changed_fraction <= MAX_CHANGED_FRACTION and missing_gap < MAX_MISSING_FRACTION_GAP)


def compute_unavailable_mask(
    log: InteractionLog, feature: Feature, source_rows: np.ndarray
) -> np.ndarray:
    """Returns a mask of the log rows at whose time the attribute `feature` was not yet known.

    `source_rows` has, for each user or item, the index of the row that its value is taken from.
    Rows at or before that row's time are marked. Without timestamps, only that row itself is.
    """
    sources = source_rows[log.rows[feature.scope]]
    if "time" not in log.rows:
        return sources == np.arange(len(log))
    times = log.rows["time"]
    return (sources != MISSING) & (times <= times[sources])


def get_request_values(log: InteractionLog, feature: Feature, is_static: bool) -> Column:
    """Returns the value of `feature` for each log row, as known when serving that row's request.

    A user attribute comes from the user table, or else from the user's earliest log row. In the
    latter case it is missing up to and including that row's time, to prevent label leakage, unless
    `is_static` (it was judged constant). Other features keep each row's own value. `feature` must
    not be an item attribute.
    """
    values, codes = log.features[feature]
    if feature.scope != "user":
        return Column(values, codes)
    if not is_row_attribute(log, feature):
        return Column(values, codes[log.rows["user"]])
    source_rows = find_first_rows(log, feature)
    row_codes = gather_values(log, feature, source_rows).codes[log.rows["user"]]
    if not is_static:
        row_codes[compute_unavailable_mask(log, feature, source_rows)] = MISSING
    return Column(values, row_codes)
