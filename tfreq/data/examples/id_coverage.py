"""How many of a log's item ids and feature values a trained model knows.

Unknown items are normal, because a catalog turns over. Ids that are spelled differently from the
model's, such as `7` for `007`, are an error: the model would treat known items as unknown.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.id_normalization import is_missing, resolve_id_aliases
from tfreq.data.log import MISSING, Column, InteractionLog
from tfreq.data.vocabulary import is_in
from tfreq.errors import TfreqError
from tfreq.utils.ids import PADDING, UNKNOWN

# The key of the item ids among the count tables. No feature has an empty name.
ITEMS = ""
# A log may begin long before the training period, so the period's newest rows are also counted.
RECENT_ROW_COUNT = 1000
# The rows of other users in a long-tailed catalog can have as few as 10% of known items.
MIN_KNOWN_FRACTION = 0.02
MIN_PERIOD_ROW_COUNT = 30
# This fraction of the rows or of the distinct ids must be respelled for an error.
MIN_RESPELLED_FRACTION = 0.05
MIN_RESPELLED_ID_COUNT = 3
EXAMPLE_COUNT = 3
LEADING_ZEROS_HINT = (
    "Spreadsheets and pandas drop leading zeros unless the column is read as text, as with "
    "pd.read_csv(path, dtype=str)."
)


@dataclasses.dataclass(frozen=True)
class IdCoverage:
    """The fractions of a log's ids that a model does not know.

    Attributes:
        lines: The report to print.
        fractions: For JSON. `items` is the fraction of the rows whose item is unknown, and `values`
            maps each categorical feature to the fraction of its non-missing values that is unknown.
    """

    lines: list[str]
    fractions: dict[str, float | dict[str, float]]


def check_id_coverage(
    log: InteractionLog, schema: Schema, trained_rows: TrainedRows | None
) -> IdCoverage:
    """Reports the fractions of the items and categorical values of `log` that `schema` lacks.

    Args:
        trained_rows: Gives the end of the training period. None means that no row of `log` has to
            be known, as in a file of candidates.

    Raises:
        TfreqError: If item ids differ in format, or nearly all from the training period are new.
    """
    return check_id_counts(count_ids(log, get_period_end(trained_rows)), schema)


def get_period_end(trained_rows: TrainedRows | None) -> float | None:
    """Returns the end time of the log that a model was trained on.

    It is the newest timestamp of that log, or of the trained rows if the former is not recorded.
    The model is expected to know the items of older rows. The result is infinite for a run without
    timestamps, and None if `trained_rows` is None.
    """
    if trained_rows is None:
        return None
    ends = (trained_rows.log_end_time, trained_rows.end_time, np.inf)
    return next(end for end in ends if end is not None)


def count_ids(log: InteractionLog, period_end: float | None) -> dict[str, pa.Table]:
    """Counts the rows of each item id and feature value. The counts of partitions can be summed.

    `period_end` is the end time of the model's training log. `period_rows` counts the rows before
    it, and `recent_rows` the newest `RECENT_ROW_COUNT` of those.

    Returns:
        A table with the columns `key` and `rows` for `ITEMS`, and for each categorical feature. The
        table of the items also has `period_rows` and `recent_rows`.
    """
    in_period = np.full(len(log), period_end is not None)
    is_recent = in_period
    if period_end is not None and "time" in log.rows:
        # In a log of dates, the last day of the period may have gained rows of new items since.
        in_period = log.rows["time"] < period_end
        is_recent = in_period & (log.rows["time"] >= _find_recent_start(log, in_period))
    item_counts = {
        "key": log.items,
        "rows": np.bincount(log.rows["item"], minlength=len(log.items)),
        "period_rows": log.count_rows("item", in_period),
        "recent_rows": log.count_rows("item", is_recent),
    }
    tables = {ITEMS: pa.table(item_counts)}
    for feature, (values, codes) in log.features.items():
        if feature.kind in ("categorical", "multi") and feature.scope != "label":
            row_codes = (
                codes[log.rows[feature.scope]] if feature.name in log.side_table_features else codes
            )
            row_counts = np.bincount(row_codes - MISSING, minlength=len(values) + 1)[1:]
            tables[feature.name] = pa.table({"key": values, "rows": row_counts})
    return {name: table.filter(pc.greater(table["rows"], 0)) for name, table in tables.items()}


def check_id_counts(tables: Mapping[str, pa.Table], schema: Schema) -> IdCoverage:
    """Reports the fractions of a log's item ids and feature values that `schema` does not know.

    `tables` has the row counts by id: for the items under `ITEMS`, and for each feature under its
    name. Raises `TfreqError` if the item ids appear to have another format than the model's (`7`
    for `007`), or if less than `MIN_KNOWN_FRACTION` of the log rows from the time of its training
    log have a known item.
    """
    known_ids = schema.catalog.ids
    ids = resolve_id_aliases(tables[ITEMS]["key"].combine_chunks(), known_ids)
    is_unknown = ~is_in(ids, known_ids)
    row_counts = tables[ITEMS]["rows"].to_numpy()
    item_fraction = _compute_row_fraction(row_counts, is_unknown)
    line = f"Unknown to the model: the items of {_format_fraction(item_fraction)} of the rows"
    if is_unknown.any():
        check_id_format(ids, row_counts, known_ids, "item", "the model")
        _check_training_period_ids(ids, is_unknown, tables[ITEMS], known_ids)
        line += f" (such as {_format_example_ids(ids, row_counts * is_unknown)})"
    value_fractions = {
        encoder.feature.name: _compute_unknown_value_fraction(encoder, table)
        for encoder in schema.encoders
        if (table := tables.get(encoder.feature.name)) is not None and len(table)
    }
    for name, fraction in value_fractions.items():
        line += f"; {_format_fraction(fraction)} of the values of {name}"
    return IdCoverage([line], {"items": item_fraction, "values": value_fractions})


def check_id_format(
    ids: pa.Array, row_counts: np.ndarray, known_ids: pa.Array, role: str, known_source: str
) -> None:
    """Raises if many `ids` differ from `known_ids` only in case, punctuation or leading zeros.

    "Many" is at least `MIN_RESPELLED_ID_COUNT` ids (or all, if there are fewer), and at least
    `MIN_RESPELLED_FRACTION` of the rows or of the ids.

    Args:
        ids: Distinct ids, of which each occurs in `row_counts` rows.
        role: `user` or `item`, for the message.
        known_source: What has the `known_ids`, for the message.
    """
    is_unknown = ~is_in(ids, known_ids) & (row_counts > 0)
    if is_unknown.any():
        counterparts = _match_normalized_ids(
            _simplify_ids(ids), _simplify_ids(known_ids), is_unknown
        )
        _reject_respelled_ids(ids, row_counts, known_ids.take(counterparts), role, known_source)


def _check_training_period_ids(
    ids: pa.Array, is_unknown: np.ndarray, counts: pa.Table, known_ids: pa.Array
) -> None:
    """Raises `TfreqError` if log rows from the model's training period have unknown item ids.

    New items cannot explain those. It raises if most of the unknown ids are known ids with a prefix
    or suffix added or removed, subject to the minimums `MIN_RESPELLED_ID_COUNT` and
    `MIN_RESPELLED_FRACTION`. It also raises if the period has at least `MIN_PERIOD_ROW_COUNT` rows,
    and less than `MIN_KNOWN_FRACTION` of them, and of the newest of them, have a known item.
    `counts` has those row counts for each of `ids`.
    """
    period_counts = counts["period_rows"].to_numpy()
    recent_counts = counts["recent_rows"].to_numpy()
    is_unexplained = is_unknown & (period_counts > 0)
    if not is_unexplained.any():
        return
    known_fraction = _compute_row_fraction(period_counts, ~is_unknown)
    recent_known_fraction = _compute_row_fraction(recent_counts, ~is_unknown)
    # An id may have gained or lost a prefix. Its counterpart is then absent from the log.
    absent_ids = known_ids.filter(~is_in(known_ids, ids))
    counterparts = _match_normalized_ids(
        _extract_digits(ids), _extract_digits(absent_ids), is_unexplained
    )
    counterpart_ids = _select_substring_matches(ids, absent_ids.take(counterparts))
    if 2 * len(counterpart_ids.drop_null()) > is_unexplained.sum():
        _reject_respelled_ids(ids, period_counts, counterpart_ids, "item", "the model")
    if period_counts.sum() < MIN_PERIOD_ROW_COUNT:
        return
    if max(known_fraction, recent_known_fraction) < MIN_KNOWN_FRACTION:
        raise TfreqError(
            "The item ids do not match those of the model: it knows the items of only "
            f"{_format_fraction(known_fraction)} of the {int(period_counts.sum()):,} rows that are "
            "from its training period or older. The log has ids such as "
            f"{_format_example_ids(ids, period_counts * is_unknown)}, and the model has "
            f"{_format_example_ids(known_ids, np.ones(len(known_ids)))}. Write the ids as the "
            "training log did, or name the right column with --column item=NAME. "
            f"{LEADING_ZEROS_HINT}"
        )


def _match_normalized_ids(
    keys: pa.Array, known_keys: pa.Array, is_candidate: np.ndarray
) -> pa.Array:
    """Returns the index in `known_keys` of each of `keys` where `is_candidate` is set, or null.

    The keys are normalized ids, and an empty one never matches. All indices are null if the match
    rate is at most 4 times the duplicate rate of `known_keys`, because chance then explains the
    matches.
    """
    indices = pc.index_in(keys, known_keys).fill_null(-1).to_numpy()
    is_match = is_candidate & (indices >= 0) & (pc.binary_length(keys).to_numpy() > 0)
    collision_fraction = 1 - len(pc.unique(known_keys)) / max(len(known_keys), 1)
    if is_match.sum() <= 4 * collision_fraction * is_candidate.sum():
        is_match[:] = False
    return pa.array(indices, mask=~is_match)


def _select_substring_matches(ids: pa.Array, counterparts: pa.Array) -> pa.Array:
    """Keeps `counterparts[i]` if it contains `ids[i]` or is contained in it, and else gives null.

    For example, `7` matches `item7`, but `a7` does not match `b7`.
    """
    matches = [
        other if other and (other in raw_id or raw_id in other) else None
        for raw_id, other in zip(ids.to_pylist(), counterparts.to_pylist(), strict=True)
    ]
    return pa.array(matches, counterparts.type)


def _reject_respelled_ids(
    ids: pa.Array, row_counts: np.ndarray, counterparts: pa.Array, role: str, known_source: str
) -> None:
    """Raises `TfreqError` if many `ids` are known ids in another format, such as `7` for `007`.

    `counterparts` has the known id that each one resembles, or null. "Many" is at least
    `MIN_RESPELLED_ID_COUNT` ids (or all, if there are fewer), and at least `MIN_RESPELLED_FRACTION`
    of the rows or of the ids. `role` (`user` or `item`) and `known_source` are for the message.
    """
    is_respelled = counterparts.is_valid().to_numpy(zero_copy_only=False)
    id_count = np.count_nonzero(row_counts)
    row_fraction = _compute_row_fraction(row_counts, is_respelled)
    if is_respelled.sum() < min(MIN_RESPELLED_ID_COUNT, id_count):
        return
    if max(row_fraction, is_respelled.sum() / id_count) < MIN_RESPELLED_FRACTION:
        return
    examples = ", ".join(
        f"{ids[index].as_py()!r} for {counterparts[index].as_py()!r}"
        for index in _find_most_frequent(row_counts * is_respelled)
    )
    raise TfreqError(
        f"The {role} ids of {_format_fraction(row_fraction)} of the rows are unknown to "
        f"{known_source}, because they are spelled differently: {examples}. Write them as "
        f"{known_source} has them, or name the right column with --column {role}=NAME. "
        f"{LEADING_ZEROS_HINT}"
    )


def _simplify_ids(ids: pa.Array) -> pa.Array:
    """Returns `ids` in lower case, without punctuation, spaces, leading zeros or a final `.0`."""
    alphanumeric = pc.replace_substring_regex(pc.utf8_lower(ids), r"\.0+$|[^\pL\pN]+", "")
    return pc.replace_substring_regex(alphanumeric, r"(^|\pL)0+(\d)", r"\1\2")


def _extract_digits(ids: pa.Array) -> pa.Array:
    """Returns the digits of each id, without leading zeros."""
    return pc.utf8_ltrim(pc.replace_substring_regex(ids, r"\D+", ""), "0")


def _find_recent_start(log: InteractionLog, in_period: np.ndarray) -> float:
    """Returns the oldest time among the newest `RECENT_ROW_COUNT` rows in the mask `in_period`.

    The result is `-inf` if the mask selects no more rows than that.
    """
    times = log.rows["time"][in_period]
    if len(times) <= RECENT_ROW_COUNT:
        return -np.inf
    times.partition(-RECENT_ROW_COUNT)
    return float(times[-RECENT_ROW_COUNT])


def _compute_unknown_value_fraction(encoder: FeatureEncoder, counts: pa.Table) -> float:
    """Computes the fraction of a feature's non-missing values that `encoder` does not know.

    `counts` has each raw value (`key`) and its number of log rows (`rows`), which is its weight.
    Each token of a multi-valued feature counts as one value.
    """
    counts = counts.filter(pc.invert(is_missing(counts["key"])))
    value_ids = encoder.encode(Column(counts["key"].combine_chunks(), np.arange(len(counts))))
    row_counts = counts["rows"].to_numpy()
    value_count = row_counts @ (value_ids != PADDING).sum(axis=1)
    return float(row_counts @ (value_ids == UNKNOWN).sum(axis=1) / max(value_count, 1))


def _compute_row_fraction(row_counts: np.ndarray, is_selected: np.ndarray) -> float:
    """Returns the sum of the per-id `row_counts` where `is_selected`, divided by their total."""
    return float(row_counts[is_selected].sum() / max(row_counts.sum(), 1))


def _find_most_frequent(row_counts: np.ndarray) -> np.ndarray:
    """Returns the indices of up to `EXAMPLE_COUNT` ids with the largest positive counts."""
    indices = np.argsort(-row_counts, kind="stable")[:EXAMPLE_COUNT]
    return indices[row_counts[indices] > 0]


def _format_example_ids(ids: pa.Array, row_counts: np.ndarray) -> str:
    """Formats up to `EXAMPLE_COUNT` of the most frequent `ids` as a comma-separated string."""
    return ", ".join(map(repr, ids.take(_find_most_frequent(row_counts)).to_pylist()))


def _format_fraction(fraction: float) -> str:
    """Formats `fraction` as a percentage that is not rounded to zero."""
    return "under 0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}"
