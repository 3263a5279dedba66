"""The export for TF Serving: a SavedModel in `<base>/<version>/`, with warm-up requests."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from tfreq.data.inputs import Input
from tfreq.errors import TfreqError
from tfreq.serving.signature import Servable, Signature
from tfreq.utils import storage
from tfreq.utils.lock import LOCK_FILE, lock_directory

WARM_UP_PATH = "assets.extra/tf_serving_warmup_requests"
# A server loads no version without this file.
GRAPH_FILE = "saved_model.pb"
# What an interrupted upload may leave in a version's directory.
INCOMPLETE_UPLOAD_NAMES = {LOCK_FILE, "assets", "assets.extra", "fingerprint.pb", "variables"}
WARM_UP_LIST_LENGTH = 8


def export(servable: Servable, base: str, version: int | None = None) -> str:
    """Writes `servable` as a SavedModel with all signatures to `<base>/<version>`.

    Returns that directory. By default, `version` is one more than the highest existing one.
    """
    directory = storage.join(base, str(version or get_next_version(base)))
    with publish_version(directory) as local_directory:
        write(servable, servable.build_signatures(), local_directory)
    return directory


def get_next_version(base: str) -> int:
    """Returns the highest SavedModel version number in `base` plus 1, or 1 if there is none.

    An interrupted upload to an object store does not count as a version.
    """
    version_names = filter(str.isdecimal, storage.list_names(base))
    for name in sorted(version_names, key=int, reverse=True):
        if _is_occupied(storage.join(base, name)):
            return int(name) + 1
    return 1


@contextlib.contextmanager
def publish_version(directory: str) -> Iterator[Path]:
    """Context manager that yields a local path for a SavedModel, and publishes it on exit.

    The model is moved to the version directory `directory`. A server never sees a partial model: a
    local directory is renamed, and an object store gets the graph file last. Raises `TfreqError` if
    `directory` exists and is not an interrupted upload.
    """
    _check_unoccupied(directory)
    with storage.translate_io_errors("write", directory, tf.errors.OpError):
        if storage.is_local(directory):
            with storage.stage_file(directory) as local_directory:
                yield local_directory
        else:
            with tempfile.TemporaryDirectory(prefix="tfreq-") as scratch:
                local_directory = Path(scratch, "model")
                yield local_directory
                _upload_version(local_directory, directory)


def write(servable: Servable, signatures: Mapping[str, Signature], directory: Path) -> None:
    """Writes a SavedModel with these `signatures` of `servable` to the local `directory`.

    It includes a TF Serving warm-up request for each signature, and only the variables that the
    signatures read.
    """
    functions = {name: servable.trace(signature) for name, signature in signatures.items()}
    captured_handles = {
        id(handle) for function in functions.values() for handle in function.captured_inputs
    }
    # A saved Keras model reloads in Python but does not serve. Its bare variables do both.
    root = tf.Module()
    root.variables_read = [
        variable.value
        for variable in servable.variables
        if id(variable.value.handle) in captured_handles
    ]
    root.tables = [table for stage in servable.stage_vocabularies for table in stage.tables]
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(directory), functions, options)
    _write_warm_up_requests(servable, signatures, directory / WARM_UP_PATH)


def _write_warm_up_requests(
    servable: Servable, signatures: Mapping[str, Signature], path: Path
) -> None:
    """Writes one request for each of `signatures`, which TF Serving runs when it loads a model."""
    path.parent.mkdir()
    item_id = servable.stage_vocabularies[0].schema.catalog.ids[0].as_py()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for name, signature in signatures.items():
            record = prediction_log_pb2.PredictionLog()
            request = record.predict_log.request
            request.model_spec.signature_name = name
            for spec in signature.inputs:
                request.inputs[spec.name].CopyFrom(_create_warm_up_tensor(spec, item_id))
            writer.write(record.SerializeToString())


def _create_warm_up_tensor(spec: Input, item_id: str) -> Any:
    """Creates a `TensorProto` of the input `spec` for a TF Serving warm-up request.

    Its batch size is 1, and each other axis has the length `WARM_UP_LIST_LENGTH`. Item ids are
    `item_id`, other strings are empty, and all other values are 1.
    """
    dtype = tf.as_dtype(spec.dtype)
    value: str | int = 1
    if dtype == tf.string:
        value = item_id if spec.holds_items else ""
    shape = [1] + [WARM_UP_LIST_LENGTH] * (spec.rank - 1)
    return tf.make_tensor_proto(np.full(shape, value, dtype.as_numpy_dtype), dtype)


def _is_occupied(directory: str) -> bool:
    """Returns whether an export to the SavedModel version `directory` would overwrite something.

    That is so if it exists, unless it is in an object store and holds only
    `INCOMPLETE_UPLOAD_NAMES`: the remains of an interrupted upload, which an export replaces.
    """
    if storage.is_local(directory) or not storage.is_directory(directory):
        return storage.exists(directory)
    return not INCOMPLETE_UPLOAD_NAMES.issuperset(storage.list_names(directory))


def _check_unoccupied(directory: str) -> None:
    """Raises `TfreqError` if the SavedModel version `directory` already exists.

    The remains of an interrupted upload to an object store are accepted.
    """
    if _is_occupied(directory):
        raise TfreqError(f"{directory} already exists.")


def _upload_version(local_directory: Path, directory: str) -> None:
    """Uploads a SavedModel to an object store, under a lock against concurrent exports.

    A store cannot rename a directory, so the graph file goes last.
    """
    files = [path for path in local_directory.rglob("*") if path.is_file()]
    with lock_directory(directory):
        _check_unoccupied(directory)
        for file in sorted(files, key=lambda file: file.name == GRAPH_FILE):
            relative_path = file.relative_to(local_directory).as_posix()
            storage.upload(file, storage.join(directory, relative_path))
    storage.remove(storage.join(directory, LOCK_FILE))
