"""Writes a trained model to the files of a run directory, and reads it back."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tfreq.artifacts import keras_file, migrations
from tfreq.artifacts.feature_names import check_ranking_features, list_ranking_features
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.schema_files import read_schema, read_table, write_schema, write_table
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.errors import TfreqError
from tfreq.models.registry import ModelReference
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tasks.registry import TASKS
from tfreq.utils import storage

NETWORK_FILE = "model.keras"
RERANKER_FILE = "memory.npz"
QUERIES_FILE = "queries.parquet"
VOCABULARY_DIRECTORY = "vocabularies"
TRAINED_ROWS_FILE = "trained_rows.parquet"
VALIDATED_ROWS_FILE = "validated_rows.parquet"
LEARNED_ROWS_FILE = "learned_rows.parquet"

_CORRUPT_FILE_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    EOFError,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def write_model_files(trained: TrainedModel, directory: str) -> dict[str, Any]:
    """Writes the network, reranker, vocabularies and related files of `trained` to `directory`.

    Returns the metadata that the caller must store in the manifest `run.json` to read them back.
    """
    keras_file.save_network(trained.model, storage.join(directory, NETWORK_FILE))
    if trained.reranker_state:
        path = storage.join(directory, RERANKER_FILE)
        with storage.stage_file(path) as local_path, local_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **trained.reranker_state.to_arrays())
    if trained.query_embeddings is not None:
        columns = {str(index): column for index, column in enumerate(trained.query_embeddings.T)}
        write_table(storage.join(directory, QUERIES_FILE), columns)
    return {
        "task": trained.task.name,
        "exclude_seen": trained.exclude_seen,
        "labelled": trained.is_labeled,
        "decisions": trained.decisions,
        "ranking_features": list_ranking_features(trained),
        "has_memory": bool(trained.reranker_state),
        "has_queries": trained.query_embeddings is not None,
        **_write_trained_rows(trained.rows, directory),
        **write_schema(trained.schema, storage.join(directory, VOCABULARY_DIRECTORY)),
    }


def read_model_files(
    manifest: Mapping[str, Any], directory: str, model_class: ModelReference | None
) -> TrainedModel:
    """Reads a trained model from a run `directory`: its network, vocabularies and reranker.

    Args:
        manifest: The contents of `run.json`, after `migrations.migrate_manifest`.
        directory: The directory of that `run.json`.
        model_class: The network's class or its name, if the user has given one.

    Raises:
        TfreqError: If a file is missing or corrupt, or a ranking feature is unavailable.
    """
    try:
        network = keras_file.load_network(storage.join(directory, NETWORK_FILE), model_class)
        schema = read_schema(manifest, storage.join(directory, VOCABULARY_DIRECTORY))
        schema = migrations.migrate_schema(schema, manifest["format_version"])
        reranker_state = None
        if manifest["has_memory"]:
            reranker_state = _read_reranker_state(directory, schema)
        trained = TrainedModel(
            task=TASKS[manifest["task"]],
            model=network,
            schema=schema,
            exclude_seen=manifest["exclude_seen"],
            rows=_read_trained_rows(manifest, directory),
            is_labeled=manifest["labelled"],
            reranker_state=reranker_state,
            query_embeddings=_read_query_embeddings(directory) if manifest["has_queries"] else None,
            decisions=manifest["decisions"],
        )
    except TfreqError:
        raise
    except _CORRUPT_FILE_ERRORS as error:
        raise TfreqError(f"The run in {directory} is damaged: {error}") from None
    stored_names = migrations.get_stored_feature_names(manifest, network, schema)
    check_ranking_features(trained, stored_names, directory)
    return trained


def _read_reranker_state(directory: str, schema: Schema) -> RerankerState:
    """Reads the reranker's item statistics and MLP weights from the run `directory`.

    The statistics include item popularity and co-visitation. `schema` determines the feature names
    of an older run that stored none.
    """
    content = storage.read_bytes(storage.join(directory, RERANKER_FILE))
    arrays = migrations.migrate_reranker_arrays(np.load(io.BytesIO(content)), schema)
    return RerankerState.from_arrays(arrays)


def _read_query_embeddings(directory: str) -> np.ndarray:
    """Reads the stored user embeddings `[users, width]` on which an export tunes its IVF index."""
    table = read_table(storage.join(directory, QUERIES_FILE))
    return np.column_stack(table.columns)


def _write_trained_rows(rows: TrainedRows, directory: str) -> dict[str, Any]:
    """Saves `rows`, the record of the log rows that a model was fitted on, in `directory`.

    Returns the entries for the manifest `run.json`: time cutoffs and flags. Row hashes, where
    present, go to one Parquet file each for `rows`, `rows.with_validation` (plus the validation
    rows) and `rows.learned` (only the rows that the weights were trained on).
    """
    return {
        "trained_until": rows.end_time,
        "log_until": rows.log_end_time,
        "refit": rows.is_refit,
        "split_after": rows.split_after,
        "has_trained_rows": _write_row_hashes(
            rows.row_hashes, storage.join(directory, TRAINED_ROWS_FILE)
        ),
        "validated": _write_row_set(
            rows.with_validation, storage.join(directory, VALIDATED_ROWS_FILE)
        ),
        "learned": _write_row_set(rows.learned, storage.join(directory, LEARNED_ROWS_FILE)),
    }


def _read_trained_rows(manifest: Mapping[str, Any], directory: str) -> TrainedRows:
    """Reads the record of the log rows that a model was fitted on: time cutoffs and row hashes.

    The cutoffs come from `manifest`, the contents of `run.json`, and the hashes, if the run stored
    any, from Parquet files in `directory`.
    """
    row_hashes = None
    if manifest["has_trained_rows"]:
        row_hashes = _read_row_hashes(storage.join(directory, TRAINED_ROWS_FILE))
    return TrainedRows(
        end_time=manifest["trained_until"],
        row_hashes=row_hashes,
        log_end_time=manifest["log_until"],
        split_after=manifest["split_after"],
        is_refit=manifest["refit"],
        with_validation=_read_row_set(
            manifest["validated"], storage.join(directory, VALIDATED_ROWS_FILE)
        ),
        learned=_read_row_set(manifest["learned"], storage.join(directory, LEARNED_ROWS_FILE)),
    )


def _write_row_set(rows: TrainedRows | None, path: str) -> dict[str, Any] | None:
    """Writes the hashes that identify the log rows `rows` to `path`, if it has hashes.

    Returns the entry for `run.json`: the newest timestamp of these rows (`until`) and of the whole
    log (`log_until`), and whether hashes were written (`has_rows`). Returns None if `rows` is None.
    """
    if rows is None:
        return None
    has_hashes = _write_row_hashes(rows.row_hashes, path)
    return {"until": rows.end_time, "log_until": rows.log_end_time, "has_rows": has_hashes}


def _read_row_set(entry: Mapping[str, Any] | None, path: str) -> TrainedRows | None:
    """Reads a record of log rows that a model was fitted on. Returns None if `entry` is None.

    The time cutoffs come from `entry` of `run.json`, and the row hashes, if any, from the Parquet
    file `path`.
    """
    if entry is None:
        return None
    row_hashes = _read_row_hashes(path) if entry["has_rows"] else None
    return TrainedRows(
        end_time=entry["until"], row_hashes=row_hashes, log_end_time=entry["log_until"]
    )


def _write_row_hashes(row_hashes: np.ndarray | None, path: str) -> bool:
    """Writes hashes of log rows to the Parquet file `path`. Returns False if they are None."""
    if row_hashes is None:
        return False
    write_table(path, {"key": row_hashes})
    return True


def _read_row_hashes(path: str) -> np.ndarray:
    """Reads the hashes that identify a set of log rows from the Parquet file `path`."""
    return read_table(path)["key"].to_numpy()
