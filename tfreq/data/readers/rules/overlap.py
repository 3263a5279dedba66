"""Detects files that contain copies of the same rows, which would leak targets into histories."""

import heapq
from pathlib import Path

import numpy as np

from tfreq.data import hashing
from tfreq.data.log import IS_TARGET, VALUE, InteractionLog, RowRole, compute_prefix_counts
from tfreq.data.readers.rules import shared_rows
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError

# The indices of two files.
type FilePair = tuple[int, int]

# Two files overlap if both contain a run of this many consecutive rows of several users;
MIN_RUN_LENGTH = 16
# or if one contains this fraction of the rows of the other, and at least `MIN_RUN_LENGTH` rows;
MIN_CONTAINED_FRACTION = 0.98
# or if `shared_rows` finds copies in one of this many pairs of files with the most equal rows.
MAX_TESTED_PAIR_COUNT = 8


def resolve_file_overlap(log: InteractionLog, file_names: list[str], source: Source) -> None:
    """Deduplicates `log` across its files in place, so that no target leaks into its own history.

    A row that is a prediction target is dropped if it has a copy in a later file or in a later
    predefined split, such as a test file. Copies are identified by timestamps, or by histories if
    each input row stores its own. `log` must be in file order.

    Without predefined splits, rows are dropped only if two files share more rows than repeated
    events explain. Nothing is dropped then if `source.repeats` is "keep", or if the log has no
    labels, has no values, and does not order simultaneous rows by their position in the file.

    Raises:
        TfreqError: If files overlap, and have neither timestamps nor histories that identify
            copies.
    """
    if len(file_names) < 2 or (source.repeats == "keep" and "part" not in log.rows):
        return
    can_identify_copies = "time" in log.rows or "window" in log.rows
    if "part" in log.rows and can_identify_copies:
        _drop_copies(log, _hash_rows(log), log.rows["part"], "that are also in a later part")
        return
    if source.repeats == "keep":
        return
    # Collapsing would add the value of a copy to that of its original.
    can_collapse = not {"label", VALUE} & log.rows.keys() and not log.uses_file_order
    if can_identify_copies and can_collapse:
        return  # Rows with one timestamp are not in each other's history, and duplicates collapse.
    hashes = _hash_rows(log)
    pair = _find_overlapping_files(log, hashes)
    if not pair:
        return
    if can_identify_copies:
        _drop_copies(log, hashes, log.rows["file"], "that are also in a later file")
        return
    first_name, second_name = (Path(file_names[index]).name for index in pair)
    first_rows, second_rows = (
        hashing.hash_occurrences(hashes[log.rows["file"] == index]) for index in pair
    )
    raise TfreqError(
        f"{first_name} and {second_name} overlap: {np.isin(first_rows, second_rows).sum():,} rows "
        "are in both. Without a time column, tfreq cannot tell copies from repeated events. Remove "
        "the copies, or set Source.repeats = 'keep' if the events really happened twice."
    )


def _hash_rows(log: InteractionLog) -> np.ndarray:
    """Returns one hash per row of `log`, to find the rows that are duplicated across files.

    It covers user, item and, where present, time, `order` column, label, target flag, value,
    per-event features (such as a rating), and the history that the input row stored.
    """
    names = "user", "item", "time", "order", "label", IS_TARGET
    columns = [log.rows[name] for name in names if name in log.rows]
    if VALUE in log.rows:
        columns.append(log.rows[VALUE].view("int32"))
    columns += [codes for feature, (_, codes) in log.features.items() if feature.scope == "event"]
    if "window" in log.rows:
        columns.append(_hash_prejoined_histories(log))
    return hashing.hash_columns(*columns)


def _hash_prejoined_histories(log: InteractionLog) -> np.ndarray:
    """Returns a uint64 hash of each row's history, in a `log` of examples that stored their own.

    The hash covers all items of the history in any order, and the order of the newest three.
    """
    order = np.argsort(log.rows["user"], kind="stable")
    items = log.rows["item"][order]
    history_lengths = log.rows["window"][order]
    is_event = log.get_role_mask(RowRole.HISTORY)[order]
    prefix_sums = np.cumulative_sum(hashing.hash_columns(items[is_event]), include_initial=True)
    history_ends = compute_prefix_counts(is_event)[:-1]
    item_sums = prefix_sums[history_ends] - prefix_sums[history_ends - history_lengths]
    recent_item_hashes = hashing.hash_histories(items, history_lengths, is_event)
    hashes = np.empty(len(log), "uint64")
    hashes[order] = hashing.hash_columns(item_sums, recent_item_hashes)
    return hashes


def _drop_copies(log: InteractionLog, hashes: np.ndarray, groups: np.ndarray, reason: str) -> None:
    """Drops each target row of `log` that has a copy in a later file or split, in place.

    Only rows that are prediction targets are compared or dropped. `hashes` has each row's hash, and
    `groups` the index of its file or split. `reason` describes the dropped rows to the user.
    """
    rows = np.flatnonzero(log.get_role_mask(RowRole.TARGET))
    _, hash_indices = np.unique(hashes[rows], return_inverse=True)
    last_groups = np.zeros(len(rows), dtype=groups.dtype)
    np.maximum.at(last_groups, hash_indices, groups[rows])
    is_copy = np.zeros(len(log), dtype=bool)
    is_copy[rows] = groups[rows] < last_groups[hash_indices]
    log.drop_rows(is_copy, reason)


def _find_overlapping_files(log: InteractionLog, hashes: np.ndarray) -> FilePair | None:
    """Returns the indices of two files of `log` that seem to hold copies of rows, or None.

    They share a run of `MIN_RUN_LENGTH` consecutive rows, or one contains `MIN_CONTAINED_FRACTION`
    of the other, or they share significantly more rows than repeated events explain. That last test
    covers the `MAX_TESTED_PAIR_COUNT` most similar pairs, and no pre-joined examples. `hashes` has
    the hash of each row.
    """
    if len(log) < 2 * MIN_RUN_LENGTH:
        return None
    if pair := _find_shared_run(log, hashes):
        return pair
    file_sizes = np.bincount(log.rows["file"])
    # The nth occurrence of a row matches only its nth occurrence in another file.
    hashes_by_file = np.split(hashes, np.cumsum(file_sizes)[:-1])
    occurrence_hashes = np.concatenate(
        [hashing.hash_occurrences(chunk) for chunk in hashes_by_file]
    )
    shared_counts = _count_shared_hashes(occurrence_hashes, log.rows["file"])
    smaller_sizes = {pair: file_sizes[list(pair)].min() for pair in shared_counts}
    for pair, count in shared_counts.items():
        if count >= max(MIN_CONTAINED_FRACTION * smaller_sizes[pair], MIN_RUN_LENGTH):
            return pair
    if "window" in log.rows:
        return None
    pairs = heapq.nlargest(
        MAX_TESTED_PAIR_COUNT,
        shared_counts,
        key=lambda pair: shared_counts[pair] / smaller_sizes[pair],
    )
    return next((pair for pair in pairs if _has_copies(log, hashes, pair)), None)


def _find_shared_run(log: InteractionLog, hashes: np.ndarray) -> FilePair | None:
    """Returns the indices of two files with the same `MIN_RUN_LENGTH` consecutive rows, or None.

    Rows are compared by their `hashes`. The first and the last row must have different users.
    """
    run_count = len(log) - MIN_RUN_LENGTH + 1
    shifted_hashes = [hashes[offset : offset + run_count] for offset in range(MIN_RUN_LENGTH)]
    run_hashes = hashing.hash_columns(*shifted_hashes)
    users = log.rows["user"]
    files = log.rows["file"]
    is_evidence = users[:run_count] != users[MIN_RUN_LENGTH - 1 :]
    is_evidence &= files[:run_count] == files[MIN_RUN_LENGTH - 1 :]
    shared_counts = _count_shared_hashes(run_hashes[is_evidence], files[:run_count][is_evidence])
    return next(iter(shared_counts), None)


def _has_copies(log: InteractionLog, hashes: np.ndarray, pair: FilePair) -> bool:
    """Returns whether the two files `pair` share more rows than repeated events explain.

    This is a statistical test on the row `hashes`, which does not need the copies to be adjacent.
    """
    first, second = (np.flatnonzero(log.rows["file"] == index) for index in pair)
    rows = shared_rows.FileRows(log.rows["user"], hashes)
    if (times := log.rows.get("time")) is None:
        return shared_rows.detect_untimed_overlap(rows.select_rows(first), rows.select_rows(second))
    return shared_rows.detect_timed_overlap(
        rows.select_rows(first), rows.select_rows(second), times[first], times[second]
    )


def _count_shared_hashes(hashes: np.ndarray, files: np.ndarray) -> dict[FilePair, int]:
    """Maps each (earlier, later) pair of file indices to the number of `hashes` that they share.

    `files` has the ascending file index of each hash. A hash in more than two files counts only for
    each file and the next one that has it.
    """
    order = np.argsort(hashes, kind="stable")
    hashes = hashes[order]
    files = files[order].astype("int64")
    is_shared = (hashes[1:] == hashes[:-1]) & (files[1:] != files[:-1])
    pair_keys = files[:-1][is_shared] << 32 | files[1:][is_shared]
    keys, counts = np.unique(pair_keys, return_counts=True)
    return {divmod(int(key), 2**32): int(count) for key, count in zip(keys, counts, strict=True)}
