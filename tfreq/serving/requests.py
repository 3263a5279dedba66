"""Converts a Python caller's lists, arrays and tensors into the padded arrays of a request."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tfreq.data.id_normalization import convert_to_text
from tfreq.data.inputs import Input
from tfreq.data.readers.values.raw_values import parse_numbers, unwrap_printed_lists
from tfreq.data.times import parse_request_times
from tfreq.errors import TfreqError

# An empty allow list means "all items" to a signature. A list of only this value allows none.
MATCH_NOTHING = "\0"


def build_request_arrays(
    inputs: Sequence[Input], arguments: Mapping[str, Any], reference_time: float | None = None
) -> dict[str, np.ndarray]:
    """Validates the caller's `arguments`, and converts them into one padded array for each input.

    Args:
        inputs: The inputs of the signature. Each comes after the list that it is aligned with.
        arguments: The values by input name. An input that is absent or None gets missing values.
        reference_time: A timestamp of the training log, which tells whether the model uses Unix or
            relative timestamps.
    """
    rows_by_name = {
        spec.name: _to_rows(arguments[spec.name], spec)
        for spec in inputs
        if arguments.get(spec.name) is not None
    }
    row_count = _get_row_count(rows_by_name)
    _check_dependencies(inputs, rows_by_name)
    arrays: dict[str, np.ndarray] = {}
    for spec in inputs:
        if spec.name not in rows_by_name:
            arrays[spec.name] = create_missing_input(spec, arrays, row_count)
            continue
        rows = rows_by_name[spec.name]
        if spec.aligned_with:
            rows = [as_list(row, spec.name) for row in rows]
            if list(map(len, rows)) != list(map(len, rows_by_name[spec.aligned_with])):
                raise TfreqError(
                    f"`{spec.name}` needs one value for each id of `{spec.aligned_with}`."
                )
        if spec.dtype != "float64":
            arrays[spec.name] = _pad_nested_lists(rows, spec.rank, spec)
        elif spec.aligned_with:
            is_event = arrays[spec.aligned_with] != ""
            arrays[spec.name] = _parse_event_times(rows, is_event, spec, reference_time)
        else:
            arrays[spec.name] = np.array(parse_request_times(rows, spec.name, reference_time))
    return arrays


def create_missing_input(
    spec: Input, arrays: Mapping[str, np.ndarray], row_count: int
) -> np.ndarray:
    """Creates an array of missing values for the request input `spec`, which the caller omitted.

    An input with one value per item gets the shape of its item list in `arrays`, and any other gets
    the batch size `row_count`. A list-valued input has an additional last axis of length 0.
    """
    leading_shape = arrays[spec.aligned_with].shape if spec.aligned_with else (row_count,)
    return create_missing_values((*leading_shape, 0)[: spec.rank], spec)


def create_missing_values(shape: Sequence[int], spec: Input) -> np.ndarray:
    """Creates an array of this `shape` that is filled with the missing value of `spec`."""
    return np.full(shape, spec.missing_value, tf.as_dtype(spec.dtype).as_numpy_dtype)


def as_list(values: Any, name: str) -> list[Any]:
    """Converts a sequence, tensor, Arrow array or data frame into a list along its first axis.

    Raises `TfreqError`, which names the argument `name`, if `values` is a scalar or a string.
    """
    values = _unwrap_container(values)
    if _is_scalar(values):
        raise TfreqError(f"`{name}` needs a list where it has {values!r}.")
    return [_unwrap_container(value) for value in values]


def broadcast_to_rows(values: Any, histories: Any) -> Any:
    """Repeats a scalar once for each of `histories`, and returns a sequence unchanged."""
    values = _unwrap_container(values)
    return [values] * len(as_list(histories, "histories")) if _is_scalar(values) else values


def _is_scalar(value: Any) -> bool:
    """Returns whether `value` is a single value. A string is one, although it is iterable."""
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)


def _unwrap_container(values: Any) -> Any:
    """Converts a tensor or a data frame to NumPy, and an Arrow array to a list.

    Any other value is returned unchanged.
    """
    if isinstance(values, str | int | float | list):
        return values
    if isinstance(values, tf.Tensor | tf.RaggedTensor):
        return values.numpy()
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.to_pylist()
    return values.to_numpy() if hasattr(values, "columns") else values


def _get_row_count(rows_by_name: Mapping[str, list[Any]]) -> int:
    """Returns a request's batch size: the common length of the lists in `rows_by_name`.

    Each list is one argument, with an entry per user. Raises `TfreqError` if their lengths differ.
    """
    row_counts = {name: len(rows) for name, rows in rows_by_name.items()}
    if len(set(row_counts.values())) > 1:
        raise TfreqError(f"All arguments need the same number of rows, but they have {row_counts}.")
    return max(row_counts.values(), default=0)


def _check_dependencies(inputs: Sequence[Input], rows_by_name: Mapping[str, list[Any]]) -> None:
    """Raises `TfreqError` if the caller passed a request input without another one that it needs.

    `rows_by_name` has the passed values by input name. Each of `inputs` needs those named in its
    `dependencies`. A per-item input also needs its item list, as `times` needs `history`.
    """
    for spec in inputs:
        if spec.name not in rows_by_name:
            continue
        for dependency in spec.aligned_with, *spec.dependencies:
            if dependency and dependency not in rows_by_name:
                raise TfreqError(f"`{spec.name}` needs `{dependency}` too.")


def _to_rows(values: Any, spec: Input) -> list[Any]:
    """Converts the caller's `values` for the request input `spec` into a list, one entry per user.

    The values of a multi-valued feature are also split into lists of tokens.
    """
    if spec.feature and spec.is_list:
        return _split_tokens(values, spec.rank - 1, spec.feature.separator, spec.name)
    return as_list(values, spec.name)


def _split_tokens(values: Any, depth: int, separator: str, name: str) -> list[Any]:
    """Returns nested `values` with each multi-valued feature entry converted to a list of tokens.

    The entries are `depth` lists deep. An entry may be a list, missing, or a string with
    `separator` as in the log. `name` is the argument's name for error messages.
    """
    if depth:
        return [_split_tokens(value, depth - 1, separator, name) for value in as_list(values, name)]
    if not _is_scalar(values):
        return as_list(values, name)
    texts = unwrap_printed_lists(pa.array([convert_to_text(values)]), separator)
    return texts[0].as_py().split(separator)


def _parse_event_times(
    rows: list[list[Any]], is_event: np.ndarray, spec: Input, reference_time: float | None
) -> np.ndarray:
    """Parses each user's list of raw event timestamps in `rows` into a `[B, L]` array of seconds.

    Where the mask `is_event` is False, the entry is padding and becomes NaN. All timestamps are
    parsed together, like one column of a log. `reference_time`, a timestamp of the training log,
    tells whether the model uses Unix or relative timestamps.
    """
    values: list[Any] = []
    for row, row_mask in zip(rows, is_event, strict=True):
        values.extend(itertools.compress(row, row_mask))
    times = create_missing_values(is_event.shape, spec)
    times[is_event] = parse_request_times(values, spec.name, reference_time)
    return times


def _pad_nested_lists(rows: Any, rank: int, spec: Input) -> np.ndarray:
    """Converts nested lists of any lengths into one array of this `rank`, padded at the end."""
    rows = as_list(rows, spec.name)
    if rank == 1:
        return _convert_values(rows, spec)
    row_arrays = [_pad_nested_lists(row, rank - 1, spec) for row in rows]
    row_shape = np.max([row.shape for row in row_arrays] or [(0,) * (rank - 1)], axis=0)
    array = create_missing_values((len(row_arrays), *row_shape), spec)
    for index, row in enumerate(row_arrays):
        array[index][tuple(slice(size) for size in row.shape)] = row
    return array


def _convert_values(values: list[Any], spec: Input) -> np.ndarray:
    """Converts a list of scalars into a 1-D array with the dtype of the request input `spec`.

    Strings and numbers are parsed like the values of a log file. Raises `TfreqError` if the
    conversion fails.
    """
    try:
        converted: Any = values
        if spec.dtype == "string":
            converted = [convert_to_text(value) for value in values]
        elif spec.dtype == "float32" and not all(map(_is_number, values)):
            strings = [
                convert_to_text(value) if isinstance(value, bytes) else str(value).strip()
                for value in values
            ]
            converted = parse_numbers(pa.array(strings))
        return np.array(converted, tf.as_dtype(spec.dtype).as_numpy_dtype).reshape(len(values))
    except (TypeError, ValueError) as error:
        raise TfreqError(f"`{spec.name}` has a wrong value: {error}") from None


def _is_number(value: Any) -> bool:
    """Returns whether `value` is a Python or NumPy number."""
    return isinstance(value, int | float | np.number)
