"""Parses vectors from the distinct raw values of a column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.id_normalization import NUMBER_PATTERN, is_missing
from tfreq.errors import BadValueError

# Vectors are split in chunks, because a number takes far more memory as a separate string.
CHUNK_ROW_COUNT = 10_000


def normalize_vectors(texts: pa.Array, separator: str) -> pa.Array:
    """Validates vectors, and rewrites each as comma-separated numbers, or as "" if it is missing.

    Raises:
        BadValueError: If an element is not a finite number, or the vectors differ in length.
    """
    chunks = [texts[:0]]
    dimension = 0
    for start in range(0, len(texts), CHUNK_ROW_COUNT):
        chunk = texts[start : start + CHUNK_ROW_COUNT]
        vectors = _split_vectors(chunk, separator)
        elements = pc.utf8_trim_whitespace(vectors.flatten())
        _check_finite_elements(chunk, elements, vector_indices=pc.list_parent_indices(vectors))
        lengths = pc.list_value_length(vectors).to_numpy()
        if not dimension:
            dimension = int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
        mismatches = np.flatnonzero((lengths > 0) & (lengths != dimension))
        if len(mismatches):
            raise BadValueError(
                chunk[mismatches[0]].as_py(),
                f"has {lengths[mismatches[0]]} numbers, but other vectors of this column have "
                f"{dimension}. All must have the same length.",
            )
        chunks.append(pc.binary_join(pa.ListArray.from_arrays(vectors.offsets, elements), ","))
    return pa.concat_arrays(chunks)


def parse_vectors(texts: pa.Array) -> np.ndarray:
    """Parses `texts` such as `0.5,-1` into a float32 `[len(texts), dimension]` array.

    Each text must have the same number of comma-separated numbers, and none may be missing.
    """
    elements = pc.split_pattern(texts, ",").flatten().cast(pa.float32())
    return elements.to_numpy().reshape(len(texts), -1)


def _split_vectors(texts: pa.Array, separator: str) -> pa.ListArray:
    """Splits each text such as `[0.5, -1]` into a list of strings, without the outer brackets.

    A text is split at `separator` if it has one, else at commas, else at whitespace. A missing
    value gives an empty list.
    """
    contents = pc.replace_substring_regex(texts, r"(?s)^[\[({](.*)[\])}]$", r"\1")
    contents = pc.utf8_trim_whitespace(contents)
    vectors = pc.utf8_split_whitespace(contents)
    for delimiter in ",", separator:
        if delimiter.strip():
            has_delimiter = pc.match_substring(contents, delimiter)
            vectors = pc.if_else(has_delimiter, pc.split_pattern(contents, delimiter), vectors)
    return pc.if_else(is_missing(contents), pa.scalar([], vectors.type), vectors)


def _check_finite_elements(texts: pa.Array, elements: pa.Array, vector_indices: pa.Array) -> None:
    """Raises `BadValueError` for the first vector in `texts` with an element that is not finite.

    `elements` has the elements of all vectors as strings, each of which must be a finite float32.
    `vector_indices` has the index in `texts` of each.
    """
    numbers = pc.if_else(pc.match_substring_regex(elements, NUMBER_PATTERN), elements, "nan")
    invalid_index = pc.index(pc.is_finite(numbers.cast(pa.float32())), False).as_py()
    if invalid_index >= 0:
        element = elements[invalid_index].as_py()[:30]
        raise BadValueError(
            texts[vector_indices[invalid_index].as_py()].as_py(),
            f"is not a vector, because {element!r} is not a finite number. Write vectors like "
            "[0.5, -1.25], and leave the cell empty for an item that has none.",
        )
