"""Logs without times that write a second row of another type right after an item's first row.

A store's `purchase` and `play` of one game are such a pair. As a target, the second row would be
predicted by copying the last item of the history.
"""

import collections

import numpy as np

from tfreq.data.log import IS_TARGET, VALUE, InteractionLog, RowRole, sum_values
from tfreq.data.readers.detection.type_column import EVENT_TYPE_KEY
from tfreq.data.readers.rules.ordering import compute_user_item_keys, mark_repeated_values
from tfreq.data.readers.rules.pattern_counts import PatternCounts, Verdict

MIN_PAIR_COUNT = 20


def sort_rows_by_user(log: InteractionLog) -> np.ndarray:
    """Returns the row indices of a `log` without timestamps, sorted by user.

    A user's rows follow the `order` column if there is one, and otherwise the file order.
    """
    if "order" in log.rows:
        return np.lexsort((log.rows["order"], log.rows["user"]))
    return np.argsort(log.rows["user"], kind="stable")


def count_typed_pairs(log: InteractionLog, sequence: np.ndarray) -> PatternCounts:
    """Counts the evidence that `log` writes one event as two rows, such as `purchase` then `play`.

    Args:
        sequence: The indices of the log rows to count, grouped by user and in event order.

    Returns:
        A histogram of how many consecutive rows a user has of one item (1, 2, or 3 and more). If
        `log` has event types, also three counts per type: all rows, rows that repeat a (user, item)
        pair, and rows that directly follow a row of that pair with another type.
    """
    keys = compute_user_item_keys(log, sequence)
    is_adjacent_repeat = mark_repeated_values(keys)
    run_lengths = np.diff(np.flatnonzero(~is_adjacent_repeat), append=len(keys))
    histogram = np.bincount(np.minimum(run_lengths, 3)).tolist()
    counts = PatternCounts(run_lengths=collections.Counter(dict(enumerate(histogram))))
    if EVENT_TYPE_KEY not in log.rows:
        return counts
    types = log.rows[EVENT_TYPE_KEY][sequence]
    is_repeat = np.ones(len(keys), dtype=bool)
    is_repeat[np.unique(keys, return_index=True)[1]] = False
    counts.type_rows = _count_types(log, types)
    counts.type_repeats = _count_types(log, types[is_repeat])
    counts.type_changes = _count_types(
        log, types[is_adjacent_repeat & ~mark_repeated_values(types)]
    )
    return counts


def _count_types(log: InteractionLog, types: np.ndarray) -> collections.Counter[str]:
    """Returns how often each event type of `log` occurs among the codes `types`."""
    counts = np.bincount(types, minlength=len(log.event_type_names)).tolist()
    return collections.Counter(dict(zip(log.event_type_names, counts, strict=True)))


def classify_typed_pairs(counts: PatternCounts) -> Verdict:
    """Decides from `counts` whether a log writes one event as two rows of different event types.

    It does if 95% of a type's rows, or 98% of its repeats, directly follow another type's row of
    the same user and item, or if 90% of a user's runs of one item have two rows, and at least 95%
    as many type changes as runs with a repeat. Each needs `MIN_PAIR_COUNT` pairs. Repeated
    interactions differ from that: they also keep the type, or come after other items.

    Returns:
        `PAIRED` if it does, `SEPARATE` if it does not, `UNCLEAR` if the evidence is partial, and
        `TOO_FEW_ROWS` if there are too few repeats to tell.
    """
    row_fraction = 0.0
    for name, change_count in counts.type_changes.items():
        if change_count < MIN_PAIR_COUNT:
            continue
        row_fraction = max(row_fraction, change_count / counts.type_rows[name])
        if row_fraction >= 0.95 or change_count >= 0.98 * counts.type_repeats[name]:
            return Verdict.PAIRED
    repeat_count = counts.run_lengths[2] + counts.run_lengths[3]
    # Nearly every item is written exactly twice, with the two types in either order or with none.
    if counts.run_lengths[2] >= max(0.9 * counts.run_lengths.total(), MIN_PAIR_COUNT):
        has_types = counts.type_changes.total() >= 0.95 * repeat_count
        return Verdict.PAIRED if has_types else Verdict.UNCLEAR
    if row_fraction >= 0.8:
        return Verdict.UNCLEAR
    if repeat_count - counts.type_changes.total() < MIN_PAIR_COUNT:
        return Verdict.TOO_FEW_ROWS
    return Verdict.SEPARATE


def describe_typed_pairs(counts: PatternCounts) -> str:
    """Returns the error message for a log without timestamps that may write an event twice.

    A typed pair is two consecutive log rows of one user and item with different event types, such
    as `purchase` and `play`. The message gives the evidence in `counts`: the event type that is
    most often second in a pair or, if none has `MIN_PAIR_COUNT` pairs, the fraction of items that
    are repeated at once. It also gives the values of `Source.row_pairs` that resolve the ambiguity.
    """
    run_lengths = counts.run_lengths
    repeat_fraction = (run_lengths[2] + run_lengths[3]) / run_lengths.total()
    evidence = f"{repeat_fraction:.0%} of the items are repeated in the user's next row"
    fractions = {
        name: count / counts.type_rows[name]
        for name, count in counts.type_changes.items()
        if count >= MIN_PAIR_COUNT
    }
    if fractions:
        name = max(sorted(fractions), key=fractions.__getitem__)
        evidence = (
            f"{fractions[name]:.0%} of the rows of type {name!r} come right after a row of another "
            "type for the same user and item"
        )
    return (
        "The log has no times, and may write one event as two rows, so that the first leaks the "
        f"second: {evidence}. If the second row belongs to the first, set Source.row_pairs = "
        "'merge', and it is history but no target. If it is a separate event, set "
        "Source.row_pairs = 'separate'."
    )


def exclude_second_rows(log: InteractionLog, sequence: np.ndarray) -> None:
    """Marks each row of `log` that repeats the previous row's user and item as history-only.

    Such a row stays in user histories, but is no longer a prediction target. If `log` has several
    event types, the type must differ too, as `play` after `purchase`. `sequence` has the row
    indices to check, in order within each user. `log` is modified in place.
    """
    is_second = mark_repeated_values(compute_user_item_keys(log, sequence))
    if len(log.event_type_names) > 1:
        is_second &= ~mark_repeated_values(log.rows[EVENT_TYPE_KEY][sequence])
    row_roles = np.where(log.get_role_mask(RowRole.HISTORY), RowRole.HISTORY.value, 0).astype(
        "int8"
    )
    row_roles |= RowRole.TARGET.value
    row_roles[sequence[is_second]] ^= RowRole.TARGET.value
    log.rows["use"] = row_roles
    if IS_TARGET in log.rows:
        _move_targets_to_first_rows(log, sequence, is_second)
    log.notes.append(
        "A row that repeats the item of the user's previous row with another type is history, but "
        "no target (Source.row_pairs)"
    )


def _move_targets_to_first_rows(
    log: InteractionLog, sequence: np.ndarray, is_second: np.ndarray
) -> None:
    """Moves the target flags of history-only rows to the first row of their event, in place.

    The event is then predicted from the history before its first row, which also gets the sum of
    the targets' values. `is_second` marks the history-only rows among the row indices `sequence`.
    """
    first_rows = sequence[~is_second]
    is_target = log.rows[IS_TARGET]
    target_rows = sequence[is_target[sequence]]
    target_events = (np.cumsum(~is_second) - 1)[is_target[sequence]]
    is_target[target_rows] = False
    is_target[first_rows[target_events]] = True
    if (values := log.rows.get(VALUE)) is not None:
        sums = sum_values(values[target_rows], target_events, len(first_rows))
        values[target_rows] = np.nan
        values[first_rows[target_events]] = sums[target_events]
