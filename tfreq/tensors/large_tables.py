"""Creates, reads and writes large tables in chunks of rows, without copying a whole table.

After a sparse read or write of a variable, TensorFlow copies the whole variable for each dense
read, until `read_value_no_copy` is called.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from tfreq.utils.runtime import release_freed_memory

CHUNK_ROW_COUNT = 2**15
# For a table of more rows than this, saving memory is worth a little time.
LARGE_TABLE_ROW_COUNT = 2**19

# Row indices, or None for the whole variable.
type RowSelection = tf.Tensor | None


def is_large(shape: Sequence[int]) -> bool:
    """Returns whether a table of `shape` has more than `LARGE_TABLE_ROW_COUNT` rows."""
    return len(shape) > 0 and shape[0] > LARGE_TABLE_ROW_COUNT


def release_memory_if_large(shape: Sequence[int]) -> None:
    """Returns freed memory to the OS if `shape` has more than `LARGE_TABLE_ROW_COUNT` rows.

    Call it before allocating a table of that shape.
    """
    if is_large(shape):
        release_freed_memory()


def iterate_row_chunks(shape: Sequence[int]) -> Iterator[RowSelection]:
    """Yields the row indices of a table of `shape`, in chunks of at most `CHUNK_ROW_COUNT`.

    If it fits in one chunk, the only value is None, which stands for the whole table.
    """
    if not len(shape) or shape[0] <= CHUNK_ROW_COUNT:
        yield None
        return
    for start in range(0, shape[0], CHUNK_ROW_COUNT):
        yield tf.range(start, min(start + CHUNK_ROW_COUNT, shape[0]))


def get_device_copies(variable: keras.Variable) -> Sequence[tf.Variable]:
    """Returns the copy of `variable` on each local device."""
    return getattr(variable.value, "values", [variable.value])


def read_rows(variable: tf.Variable, rows: RowSelection) -> tf.Tensor:
    """Returns the values of `variable` at the indices `rows`, or all of them if `rows` is None."""
    return variable.read_value() if rows is None else variable.sparse_read(rows)


def write_rows(variable: tf.Variable, rows: RowSelection, values: tf.Tensor) -> None:
    """Assigns `values` to `variable` at the indices `rows`, or to all of it if `rows` is None."""
    if rows is None:
        variable.assign(values, read_value=False)
    elif variable.shape.num_elements():
        variable.scatter_update(tf.IndexedSlices(values, rows))


def read_chunks(variable: tf.Variable) -> Iterator[tf.Tensor]:
    """Returns an iterator over the values of `variable`, in chunks of consecutive rows."""
    values = variable.read_value_no_copy()
    return (
        values if rows is None else tf.gather(values, rows)
        for rows in iterate_row_chunks(values.shape)
    )


def write_chunks(variables: Sequence[tf.Variable], chunks: Iterable[tf.Tensor]) -> None:
    """Writes consecutive `chunks` of rows to each of `variables`, from row 0.

    Rows after the last chunk keep their values.
    """
    start = 0
    for chunk in chunks:
        rows = None
        if chunk.shape != variables[0].shape:
            rows = tf.range(start, start + len(chunk))
            start += len(chunk)
        for variable in variables:
            write_rows(variable, rows, chunk)
    for variable in variables:
        variable.read_value_no_copy()


def initialize_large_tables_in_graph() -> AbstractContextManager[None]:
    """Returns a context manager in which each large variable's initializer runs as one graph.

    In eager mode, each operation of an initializer would allocate another table. A large variable
    has more than `LARGE_TABLE_ROW_COUNT` rows.
    """

    def create_variable(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        """Creates a variable, with its initializer wrapped in a graph if it is large."""
        initializer = arguments["initial_value"]
        shape = arguments.get("shape") or ()
        if callable(initializer) and is_large(shape):
            release_memory_if_large(shape)
            arguments["initial_value"] = lambda: _run_without_constant_folding(initializer)
        return next_creator(**arguments)

    return tf.variable_creator_scope(create_variable)


def _run_without_constant_folding(function: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Returns the result of `function`, run as a graph with constant folding disabled.

    Constant folding would precompute the result, and copy it.
    """
    original_option = tf.config.optimizer.get_experimental_options().get("constant_folding")
    tf.config.optimizer.set_experimental_options({"constant_folding": False})
    try:
        return tf.function(function, autograph=False)()
    finally:
        tf.config.optimizer.set_experimental_options({"constant_folding": original_option})
