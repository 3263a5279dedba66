"""64-bit hashes of ids and rows. Runs store them, so they must never change."""

import duckdb
import numpy as np
import pyarrow as pa

# The increment of SplitMix64, which is derived from the golden ratio.
SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
# A history is hashed by this many of its newest events.
HASHED_EVENT_COUNT = 3


def hash_strings(texts: pa.Array) -> np.ndarray:
    """Returns a uint64 hash of each string. It is derived from MD5, so it is safe to store."""
    return _evaluate_hash_expression(texts, "md5_number_lower(text)")


def hash_to_buckets(texts: pa.Array, bucket_count: int) -> np.ndarray:
    """Returns a bucket index in `[0, bucket_count)` for each string, by DuckDB's `hash`.

    That is faster than MD5, but may change between releases, so the result must not be stored.
    """
    return _evaluate_hash_expression(texts, f"(hash(text) % {bucket_count})::uinteger")


def hash_columns(*columns: np.ndarray) -> np.ndarray:
    """Returns a uint64 array whose entry `i` hashes entry `i` of all the numeric `columns`."""
    bits = np.zeros(len(columns[0]), dtype="uint64")
    for column in columns:
        bits += column.view("uint64") if column.itemsize == 8 else column.astype("uint64")
        bits = apply_splitmix(bits + SPLITMIX_INCREMENT)
    return bits


def apply_splitmix(bits: np.ndarray) -> np.ndarray:
    """Scrambles the uint64 array `bits` in place, and returns it.

    It applies the two xorshift-multiply rounds of SplitMix64, without the final xorshift.
    """
    shifted = np.empty_like(bits)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= np.right_shift(bits, np.uint64(shift), out=shifted)
        bits *= np.uint64(factor)
    return bits


def hash_occurrences(hashes: np.ndarray) -> np.ndarray:
    """Returns a new hash for each of `hashes`, so that duplicates get distinct values.

    Each is hashed together with the number of earlier entries that are equal to it.
    """
    order = np.argsort(hashes, kind="stable")
    sorted_hashes = hashes[order]
    positions = np.arange(len(hashes))
    starts_run = np.append(True, sorted_hashes[1:] != sorted_hashes[:-1])[: len(hashes)]
    run_starts = np.maximum.accumulate(positions * starts_run)
    occurrence_indices = np.empty_like(positions)
    occurrence_indices[order] = positions - run_starts
    return hash_columns(hashes, occurrence_indices)


def is_in(hashes: np.ndarray, sorted_hashes: np.ndarray) -> np.ndarray:
    """Returns whether each of `hashes` occurs in `sorted_hashes`."""
    if not len(sorted_hashes):
        return np.zeros(len(hashes), dtype=bool)
    return sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes


def hash_histories(
    items: np.ndarray, history_lengths: np.ndarray, is_event: np.ndarray
) -> np.ndarray:
    """Returns one uint64 hash per log row, of the last `HASHED_EVENT_COUNT` items of its history.

    A row's history is the `history_lengths[row]` nearest preceding rows that `is_event` marks as
    eligible for histories. `items` has each row's item index. All three arrays have one entry per
    log row, sorted by user.
    """
    event_items = np.append(items[is_event], items[:1])  # never empty, so that index 0 exists
    ends = np.cumsum(is_event) - is_event
    newest_items = [
        np.where(history_lengths >= age, event_items[np.maximum(ends - age, 0)], 0)
        for age in range(1, HASHED_EVENT_COUNT + 1)
    ]
    return hash_columns(np.minimum(history_lengths, HASHED_EVENT_COUNT), *newest_items)


def _evaluate_hash_expression(texts: pa.Array, expression: str) -> np.ndarray:
    """Evaluates the DuckDB `expression` for each of `texts`, which it names `text`."""
    with duckdb.connect() as connection:
        relation = connection.from_arrow(pa.table({"text": texts}))
        return np.asarray(relation.project(f"{expression} as hash").fetchnumpy()["hash"])
