"""Vocabularies: arrays of distinct strings. An id is a position plus the reserved id count."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN


def lookup_ids(values: pa.Array, vocabulary: pa.Array) -> np.ndarray:
    """Returns the embedding index of each of `values`, or `UNKNOWN` if it is out of vocabulary.

    The index is the position in `vocabulary` plus `NUM_RESERVED_IDS`. Strings must match exactly,
    so `7.0` does not match `7`.
    """
    if 2 * len(values) < len(vocabulary):
        return _lookup_few_values(values, vocabulary)
    positions = pc.index_in(values, value_set=vocabulary).fill_null(UNKNOWN - NUM_RESERVED_IDS)
    return positions.to_numpy(zero_copy_only=False) + NUM_RESERVED_IDS


def is_in(values: pa.Array, vocabulary: pa.Array | Sequence[str]) -> np.ndarray:
    """Returns a mask of the `values` that occur in `vocabulary`."""
    if not isinstance(vocabulary, pa.Array | pa.ChunkedArray):
        vocabulary = pa.array(vocabulary, pa.string())
    return pc.is_in(values, vocabulary).to_numpy(zero_copy_only=False)


def extend_vocabulary(vocabulary: pa.Array, values: pa.Array) -> pa.Array:
    """Returns `vocabulary` followed by the `values` that it lacks, so existing indices are kept.

    `values` must be distinct.
    """
    return pa.concat_arrays([vocabulary, values.filter(pc.invert(pc.is_in(values, vocabulary)))])


def _lookup_few_values(values: pa.Array, vocabulary: pa.Array) -> np.ndarray:
    """Returns each value's position in `vocabulary` plus `NUM_RESERVED_IDS`, or `UNKNOWN`.

    It builds the hash table on `values`, which takes far less memory if `vocabulary` is much
    larger.
    """
    first_occurrences = pc.index_in(values, values).to_numpy()
    value_indices = pc.index_in(vocabulary, values).fill_null(len(values)).to_numpy()
    vocabulary_ids = np.arange(NUM_RESERVED_IDS, NUM_RESERVED_IDS + len(vocabulary), dtype="int32")
    ids = np.full(len(values) + 1, UNKNOWN, "int32")
    # In reverse order, so that a string which `vocabulary` repeats gets its first id.
    ids[value_indices[::-1]] = vocabulary_ids[::-1]
    return ids[first_occurrences]
