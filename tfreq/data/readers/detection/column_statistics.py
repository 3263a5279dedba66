"""Statistics of the first rows of a table, by which the meaning of a column is inferred."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# For each column, its values in the first rows of a table, as text or null.
type Head = dict[str, pa.Array]

# A column is a property of a key if it changes between two rows of that key at most this often,
# relative to how often it changes between any two rows.
MAX_RELATIVE_CHANGE_RATE = 0.5


def compute_fraction(mask: pa.Array) -> float:
    """Returns the fraction of true values among the non-null ones, or 0 if there are none."""
    return pc.mean(mask).as_py() or 0.0


def count_distinct(values: pa.Array) -> int:
    """Returns the number of distinct non-null `values`."""
    return int(pc.count_distinct(values).as_py())


def count_changes(keys: pa.Array, values: pa.Array) -> tuple[int, int]:
    """Counts how often `values` changes between consecutive rows of one key, such as an item id.

    `keys` and `values` are two columns of one table. Rows with a null are skipped.

    Returns:
        The number of such pairs of rows in which `values` differs, and the number of all pairs.
    """
    is_filled = pc.and_(keys.is_valid(), values.is_valid())
    key_codes = _encode_values(keys.filter(is_filled))
    order = np.argsort(key_codes, kind="stable")
    has_same_key = np.diff(key_codes[order]) == 0
    has_other_value = np.diff(_encode_values(values.filter(is_filled))[order]) != 0
    return int(np.sum(has_same_key & has_other_value)), int(np.sum(has_same_key))


def is_constant_per_key(keys: pa.Array, values: pa.Array, min_comparison_count: int = 1) -> bool:
    """Returns whether `values` is nearly constant among the rows that have the same key.

    Each row is compared with the previous row of its key, skipping nulls. There must be at least
    `min_comparison_count` comparisons, and the value may change in at most 5% of them.
    """
    change_count, comparison_count = count_changes(keys, values)
    return comparison_count >= min_comparison_count and change_count <= 0.05 * comparison_count


def is_variable_within_key(keys: pa.Array, values: pa.Array, min_change_count: int) -> bool:
    """Returns whether `values` varies too much per key to be a static attribute of that key.

    `keys`, such as item ids, and `values` are two columns of one table. The value must change
    between consecutive rows of a key at least `min_change_count` times, and at over
    `MAX_RELATIVE_CHANGE_RATE` times the rate at which two random rows differ. An attribute that is
    revised occasionally, such as an age or a category, stays below that.
    """
    change_count, comparison_count = count_changes(keys, values)
    if change_count < min_change_count:
        return False
    value_counts = np.bincount(_encode_values(values.drop_null()))
    overall_change_rate = 1 - np.sum((value_counts / value_counts.sum()) ** 2)
    return bool(change_count > MAX_RELATIVE_CHANGE_RATE * overall_change_rate * comparison_count)


def _encode_values(values: pa.Array) -> np.ndarray:
    """Returns an integer code for each of `values`, in order of first appearance."""
    return np.asarray(values.dictionary_encode().indices)
