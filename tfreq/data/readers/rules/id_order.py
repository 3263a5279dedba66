"""Logs without times whose rows are sorted by item id, so that the row order is no time order."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.id_normalization import NUMBER_PATTERN
from tfreq.data.log import InteractionLog
from tfreq.data.readers.rules.pattern_counts import PatternCounts
from tfreq.errors import TfreqError

# Ids that were numbered by first appearance, or that count up, also ascend, but in equal steps.
MIN_JUMP_COUNT = 30
# The same for a log that continues one which was not sorted.
MIN_JUMP_COUNT_OF_UPDATE = 300
MAX_EXCEPTION_FRACTION = 0.01
# The limits for a log that is sorted only within runs of rows, such as orders.
MIN_RUN_ORDERED_FRACTION = 0.85
MIN_RUN_STEP_COUNT = 300
# In a log that is grouped by item, most rows have the item of the row before them.
MIN_GROUPED_ROW_COUNT = 300
MIN_GROUPED_FRACTION = 0.3
COMMON_STEP_SIZE_COUNT = 32
MAX_RARE_STEP_FRACTION = 0.03
STEP_SIZE_BUCKET_COUNT = 1024


def count_ordered_steps(log: InteractionLog, sequence: np.ndarray) -> PatternCounts:
    """Collects the statistics that show whether the rows of `log` are sorted or grouped by item.

    A step is a pair of a user's consecutive rows with different items. It counts the steps that
    ascend and that descend in the numeric, text and case-insensitive order of the ids, their sizes,
    and how often an item's rows are adjacent in the file. Steps between two files are left out,
    because each file may be sorted on its own.

    Args:
        sequence: Row indices, grouped by user and in file order within each user.
    """
    item = log.rows["item"][sequence]
    is_step = item[1:] != item[:-1]
    for name in {"user", "file"} & log.rows.keys():
        is_step &= np.diff(log.rows[name][sequence]) == 0
    previous_item = item[:-1][is_step]
    next_item = item[1:][is_step]
    prefixes, numbers = _split_ids(log.items)
    strides = numbers[next_item] - numbers[previous_item]
    is_constant = (strides == np.roll(strides, 1)) | (strides == np.roll(strides, -1))
    is_jump = (np.abs(strides) != 1) & (~is_constant | (strides == 0))
    sort_keys = {
        "numeric": {"prefix": prefixes, "number": numbers, "text": log.items},
        "text": {"text": log.items},
        "case-insensitive text": {"text": pc.utf8_lower(log.items)},
    }
    counts = _count_grouped_rows(log)
    counts.step_count = len(next_item)
    for key_name, columns in sort_keys.items():
        order = pc.sort_indices(pa.table(columns), [(name, "ascending") for name in columns])
        ranks = np.empty(len(order), dtype="int32")
        ranks[order.to_numpy()] = np.arange(len(order))
        rank_changes = ranks[next_item] - ranks[previous_item]
        if key_name == "numeric":
            buckets = np.bincount(np.abs(rank_changes) % STEP_SIZE_BUCKET_COUNT)
            counts.step_sizes.update(dict(enumerate(buckets.tolist())))
        for direction, steps in ("ascending", rank_changes), ("descending", -rank_changes):
            order_name = f"{direction} {key_name}"
            counts.ordered_steps[order_name] = int(np.sum(steps > 0))
            counts.ordered_jumps[order_name] = int(np.sum((steps > 0) & is_jump))
            counts.wrap_steps[order_name] = int(np.sum(steps < -len(ranks) / 2))
    return counts


def _count_grouped_rows(log: InteractionLog) -> PatternCounts:
    """Counts the evidence that the files of `log` list all rows of an item consecutively.

    Returns:
        An object with two counts. `grouped_row_count` has the rows that directly follow another
        user's row of the same item, which is evidence for it. `scattered_row_count` has the rows
        whose item occurs earlier in the file but not in the previous row, which is against it.
    """
    keys = log.rows["file"].astype("int64") << 32 | log.rows["item"]
    is_run_start = np.diff(keys, prepend=-1) != 0
    is_other_user = np.diff(log.rows["user"], prepend=-1) != 0
    return PatternCounts(
        grouped_row_count=int(np.sum(~is_run_start & is_other_user)),
        scattered_row_count=int(np.sum(np.diff(np.sort(keys[is_run_start])) == 0)),
    )


def _split_ids(ids: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Splits each id into a text prefix and a trailing number, as `N123` into `N` and 123.

    Returns:
        The prefixes and the float64 numbers, with 0 for an id that does not end in a number.
    """
    parts = pc.extract_regex(ids, r"(?s)^(?P<prefix>.*?)(?P<digits>\d*)$")
    is_number = pc.match_substring_regex(ids, NUMBER_PATTERN)
    prefixes = pc.if_else(is_number, "", parts.field("prefix"))
    digits = pc.if_else(is_number, ids, pc.utf8_lpad(parts.field("digits"), 1, "0"))
    return prefixes, np.nan_to_num(digits.cast(pa.float64()).to_numpy(), posinf=0, neginf=0)


def check_id_order(counts: PatternCounts, is_update: bool) -> None:
    """Raises `TfreqError` if a log without timestamps seems to be sorted or grouped by item.

    Row order serves as event order there, so a model would learn the sort order. `counts` has
    statistics of each user's consecutive rows. The log counts as sorted if 99% of them follow one
    order of the item ids, or `MIN_RUN_ORDERED_FRACTION` do in runs that restart, as sorted sessions
    do. It counts as grouped if nearly all rows of each item are adjacent. At least `MIN_JUMP_COUNT`
    id differences must be irregular, because ids that merely count up are no evidence.

    Args:
        is_update: Whether the log continues that of an earlier training run, which raises that
            minimum to `MIN_JUMP_COUNT_OF_UPDATE`.
    """
    min_jump_count = MIN_JUMP_COUNT_OF_UPDATE if is_update else MIN_JUMP_COUNT
    order_names = [
        name
        for name, count in counts.ordered_steps.most_common()
        if count >= MIN_RUN_ORDERED_FRACTION * counts.step_count
        and counts.ordered_jumps[name] >= min_jump_count
    ]
    if order_names and _is_sorted_by_item_id(counts, order_names):
        ordered_fraction = counts.ordered_steps[order_names[0]] / counts.step_count
        evidence = (
            f"{ordered_fraction:.0%} of a user's consecutive rows are sorted by item id, in "
            f"{order_names[0]} order"
        )
    elif _is_grouped_by_item(counts) and counts.ordered_jumps.total() >= min_jump_count:
        evidence = "the rows of each item are adjacent, as after a sort by its name or category"
    else:
        return
    raise TfreqError(
        f"The log has no time column, and its row order is the order of the item ids: {evidence}. "
        "A model would learn the sort order, and score far too well. Name a column that orders the "
        "events, with --column time=NAME or --column order=NAME. If the events really happened in "
        "this order, set Source.ties = 'file'."
    )


def _is_grouped_by_item(counts: PatternCounts) -> bool:
    """Returns whether `counts` suggest that a log file lists each item's rows consecutively.

    The rows that directly follow another user's row of the same item must number at least
    `MIN_GROUPED_ROW_COUNT`, and at least `MIN_GROUPED_FRACTION` times the pairs of a user's
    consecutive rows with different items. The rows whose item reappears after a gap may number at
    most `MAX_EXCEPTION_FRACTION` times as many.
    """
    min_row_count = max(MIN_GROUPED_ROW_COUNT, MIN_GROUPED_FRACTION * counts.step_count)
    max_exception_count = MAX_EXCEPTION_FRACTION * counts.grouped_row_count
    has_exceptions = counts.scattered_row_count > max_exception_count
    return counts.grouped_row_count >= min_row_count and not has_exceptions


def _is_sorted_by_item_id(counts: PatternCounts, order_names: list[str]) -> bool:
    """Guesses whether a log whose rows mostly follow an order of the item ids was sorted by id.

    `counts` describes pairs of a user's consecutive rows. A pair that violates the order is a
    wraparound if it jumps back to the other end of the id range. Any of these cases gives True:

    - No pair violates the order.
    - At most `MAX_EXCEPTION_FRACTION` do, and under 80% of the violations are wraparounds.
    - At least half of the violations are wraparounds, as between sorted sessions, there are at
      least `MIN_RUN_STEP_COUNT` pairs, and the id differences vary, unlike a counter's modulo n.

    Args:
        order_names: Orders such as "ascending numeric", with the most often followed one first.
    """
    exception_counts = {
        name: counts.step_count - counts.ordered_steps[name] for name in order_names
    }
    exception_count = exception_counts[order_names[0]]
    if not exception_count:
        return True
    wrap_fraction = max(counts.wrap_steps[name] / exception_counts[name] for name in order_names)
    if wrap_fraction < 0.8 and exception_count <= MAX_EXCEPTION_FRACTION * counts.step_count:
        return True
    # Sorted orders or sessions start over at a low id, and so do ids that count up modulo n. Only
    # the latter have few step sizes, apart from the steps to and from an exception.
    common_sizes = counts.step_sizes.most_common(COMMON_STEP_SIZE_COUNT)
    common_step_count = sum(count for _, count in common_sizes)
    max_rare_step_count = 2.5 * exception_count + MAX_RARE_STEP_FRACTION * counts.step_count
    is_irregular = counts.step_count - common_step_count > max_rare_step_count
    return wrap_fraction >= 0.5 and is_irregular and counts.step_count >= MIN_RUN_STEP_COUNT
