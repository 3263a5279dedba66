"""The size of an ONNX file, estimated before the conversion. Protobuf limits a file to 2 GB."""

import collections
import math
from collections.abc import Iterable

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from tfreq.errors import TfreqError
from tfreq.serving.signature import Servable, Signature

# 2**31, less a margin for the nodes of the graph.
MAX_FILE_BYTES = 2_130_000_000
# A signature looks up no vocabulary more often than this.
MAX_LOOKUPS_PER_VOCABULARY = 16


def check_file_size(byte_count: int) -> None:
    """Raises `TfreqError` if `byte_count` exceeds `MAX_FILE_BYTES`, ONNX's limit of about 2 GB."""
    if byte_count > MAX_FILE_BYTES:
        raise TfreqError(
            f"The model is too large for ONNX's 2 GB: the file needs at least "
            f"{byte_count / 1e9:.1f} GB. Use the SavedModel, or raise Data.min_count."
        )


def check_signature_size(servable: Servable, signature: Signature) -> None:
    """Raises `TfreqError` if the ONNX file of `signature` would exceed `MAX_FILE_BYTES`.

    The size is estimated from the variables and vocabularies that `signature` reads. It traces the
    signature only if all those of `servable` together could exceed the limit.
    """
    vocabulary_bytes = {
        id(table.resource_handle): _count_vocabulary_bytes(keys, ids)
        for stage in servable.stage_vocabularies
        for table, (keys, ids) in zip(stage.tables, stage.placeholder_entries.values(), strict=True)
    }
    max_vocabulary_bytes = MAX_LOOKUPS_PER_VOCABULARY * sum(vocabulary_bytes.values())
    if count_variable_bytes(servable.variables) + max_vocabulary_bytes <= MAX_FILE_BYTES:
        return
    graph = servable.trace(signature).graph
    consumers = collections.defaultdict[int, list[tf.Operation]](list)
    for handle, placeholder in graph.captures:
        consumers[id(handle)] += placeholder.consumers()
    byte_count = count_variable_bytes(
        variable for variable in servable.variables if id(variable.value.handle) in consumers
    )
    for handle_id, size in vocabulary_bytes.items():
        # Each lookup of another tensor becomes a node with its own copy of the vocabulary.
        byte_count += size * len({lookup.inputs[1].name for lookup in consumers[handle_id]})
    check_file_size(byte_count)


def count_variable_bytes(variables: Iterable[keras.Variable]) -> int:
    """Estimates the number of bytes that the values of `variables` take in an ONNX file."""
    byte_count = 0
    for variable in variables:
        if variable.dtype == "string":
            byte_count += int(np.sum(tf.strings.length(variable.value) + 2, dtype="int64"))
        else:
            byte_count += math.prod(variable.shape) * tf.as_dtype(variable.dtype).size
    return byte_count


def _count_vocabulary_bytes(keys: pa.Array, ids: np.ndarray) -> int:
    """Estimates the size of a lookup table with these `keys` and `ids` in an ONNX file."""
    # The 4 bytes of a key's offset in Arrow stand for its tags and its length in protobuf.
    return keys.nbytes + 3 * len(ids)
