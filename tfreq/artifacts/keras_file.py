"""Saves and loads a run's network as a `.keras` file, without copies of its large tables."""

import contextlib
import functools
import json
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfreq.errors import TfreqError
from tfreq.models import SequenceModel
from tfreq.models.construction import isolate_global_state
from tfreq.models.registry import ModelReference, find_model
from tfreq.tensors.large_tables import (
    initialize_large_tables_in_graph,
    iterate_row_chunks,
    release_memory_if_large,
    write_chunks,
)
from tfreq.utils import storage

# A larger archive is loaded in chunks.
MAX_IN_MEMORY_BYTES = 2**27
_STANDARD_MEMBERS = {"config.json", "metadata.json", "model.weights.h5"}


def save_network(model: SequenceModel, path: str) -> None:
    """Writes `model` atomically to the `.keras` file `path`.

    The archive is assembled on the disk, because Keras would assemble it in memory.
    """
    with storage.stage_file(path) as local_path:
        member_directory = local_path.with_suffix("")
        with _patch_embedding_io(model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "__array__ implementation")  # from inside Keras
            model.save(member_directory, zipped=False)
        with zipfile.ZipFile(local_path, "w") as archive:
            for member_path in sorted(member_directory.rglob("*")):
                if member_path.is_file():
                    archive.write(member_path, member_path.relative_to(member_directory))
                    member_path.unlink()


def load_network(path: str, requested_class: ModelReference | None = None) -> SequenceModel:
    """Loads the network in the `.keras` file `path`, after verifying its checksums.

    Args:
        path: A local path or a URL.
        requested_class: The model class, or its name, that the user has given. Only this can
            cause an import; a name in the file cannot.
    """
    with storage.fetch_local_copy(path) as local_path, zipfile.ZipFile(local_path) as archive:
        # Keras reads the weights in place, which bypasses the archive's checksums.
        if corrupt_member := archive.testzip():
            raise ValueError(f"the checksum of {corrupt_member} in model.keras differs.")
        keras_config = json.loads(archive.read("config.json"))
        model_class = _find_model_class(keras_config, requested_class)
        custom_objects = {keras_config["registered_name"]: model_class}
        with isolate_global_state(), initialize_large_tables_in_graph():
            if _should_load_in_chunks(archive):
                return _load_in_chunks(archive, keras_config, custom_objects)
            return keras.saving.load_model(local_path, custom_objects, compile=False)


def _find_model_class(
    keras_config: dict[str, Any], requested_class: ModelReference | None
) -> type[SequenceModel]:
    """Returns the model class that the stored `keras_config` of a `.keras` file names.

    A custom class is imported only if the user names it as `requested_class`. Raises `TfreqError`
    if the class is not found, or if `requested_class` has another name than the stored one.
    """
    class_name = keras_config["class_name"]
    is_built_in = keras_config["registered_name"].startswith("tfreq>")
    stored_name = class_name if is_built_in else f"{keras_config['module']}.{class_name}"
    model_class = find_model(requested_class or stored_name, may_import=bool(requested_class))
    if model_class.__name__ != class_name:
        raise TfreqError(f"This run has the model {stored_name}, not {model_class.__name__}.")
    return model_class


def _should_load_in_chunks(archive: zipfile.ZipFile) -> bool:
    """Returns whether the weights of the `.keras` `archive` should be loaded in chunks of rows.

    That is so if it exceeds `MAX_IN_MEMORY_BYTES`, is uncompressed, and has only Keras's three
    standard files.
    """
    members = archive.infolist()
    return (
        set(archive.namelist()) == _STANDARD_MEMBERS
        and all(member.compress_type == zipfile.ZIP_STORED for member in members)
        and sum(member.file_size for member in members) > MAX_IN_MEMORY_BYTES
    )


def _load_in_chunks(
    archive: zipfile.ZipFile, keras_config: dict[str, Any], custom_objects: dict[str, Any]
) -> SequenceModel:
    """Returns the network in the `.keras` `archive`, with embedding tables read in row chunks.

    Keras's own loader would hold five copies of those tables in memory.
    """
    model = keras.saving.deserialize_keras_object(
        keras_config | {"compile_config": None}, custom_objects
    )
    with tempfile.TemporaryDirectory() as directory, _patch_embedding_io(model):
        model.load_weights(archive.extract("model.weights.h5", directory))
    return model


@contextlib.contextmanager
def _patch_embedding_io(model: SequenceModel) -> Iterator[None]:
    """Context manager in which `model` saves and loads embedding tables without extra copies.

    It patches only the layers whose class is exactly `keras.layers.Embedding` and that have a
    single weight.
    """
    replacements = {
        "save_own_variables": _save_embedding_table,
        "load_own_variables": _load_embedding_table,
    }
    with contextlib.ExitStack() as stack:
        for layer in model._flatten_layers():
            if type(layer) is keras.layers.Embedding and len(layer.weights) == 1:
                for method_name, replacement in replacements.items():
                    vars(layer)[method_name] = functools.partial(replacement, layer)
                    stack.callback(vars(layer).pop, method_name)
        yield


def _save_embedding_table(layer: keras.layers.Embedding, store: Any) -> None:
    """Writes the table of `layer` to Keras's weight `store` directly from its buffer."""
    release_memory_if_large(layer.embeddings.shape)
    store["0"] = layer.embeddings.value.read_value_no_copy()


def _load_embedding_table(layer: keras.layers.Embedding, store: Any) -> None:
    """Fills the table of `layer` from Keras's weight `store`, one chunk of rows at a time.

    Raises `ValueError` if the stored table has another shape than the layer's.
    """
    table = store["0"]
    if table.shape != tuple(layer.embeddings.shape):
        raise ValueError(f"the table {layer.path} has the shape {table.shape}.")
    chunks = (
        table if rows is None else table[rows.numpy()] for rows in iterate_row_chunks(table.shape)
    )
    write_chunks([layer.embeddings.value], map(tf.constant, chunks))
