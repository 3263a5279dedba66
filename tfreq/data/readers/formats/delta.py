"""The current snapshot of a Delta table, as an Arrow dataset. It needs the extra `delta`.

`deltalake` replays the log, and gives the schema, the active files, their partition values and
their deletion vectors. Arrow reads those files, because `DeltaTable.scan` returns rows in no
defined order, and a resumed run needs the same order.
"""

import functools
import importlib.util
import operator
import tempfile
import urllib.parse
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

from tfreq.data.readers.formats.store_path import StorePath
from tfreq.data.readers.formats.table_formats import DELTA_LOG
from tfreq.data.readers.tables import Table, Workspace, quote_identifier
from tfreq.errors import TfreqError
from tfreq.utils import storage

SUPPORTED_READER_FEATURES = frozenset(
    {
        "columnMapping",
        "deletionVectors",
        "timestampNtz",
        "typeWidening",
        "v2Checkpoint",
        "vacuumProtocolCheck",
        "variantType",
    }
)
PHYSICAL_NAME_KEY = b"delta.columnMapping.physicalName"
# Spark writes timestamps as INT96, whose range does not fit into nanoseconds.
INT96_UNIT = "us"


def open_delta_table(workspace: Workspace, directory: Path) -> Table:
    """Opens the latest version of the Delta Lake table in `directory` as a DuckDB table.

    `directory` may be local or in an object store, such as S3.
    """
    if not importlib.util.find_spec("deltalake"):
        raise TfreqError(
            f"{directory} is a Delta table, which needs the delta extra: pip install '.[delta]' "
            "in tfreq's directory."
        )
    import deltalake

    try:
        local_directory = _fetch_metadata(directory, workspace.scratch_directory)
        snapshot = deltalake.DeltaTable(local_directory.as_uri())
        relation = _read_snapshot(workspace, snapshot, directory, local_directory)
    except (deltalake.exceptions.DeltaError, pa.ArrowException) as error:
        raise TfreqError(f"Cannot read the Delta table {directory}: {error}") from None
    return Table(str(directory), relation)


def _fetch_metadata(directory: Path, scratch: Path) -> Path:
    """Returns a local directory with a Delta table's transaction log and deletion vectors.

    That is `directory` itself if it is local. From an object store, these files are downloaded
    below `scratch`, because the clients of `deltalake` find other credentials than s3fs and gcsfs.
    """
    if not isinstance(directory, StorePath):
        return directory.resolve()
    local_directory = Path(tempfile.mkdtemp(dir=scratch)).resolve()
    relative_paths = [
        Path(path.relative_to(directory))
        for path in directory.iterate_files()
        if path.is_relative_to(directory / DELTA_LOG) or path.match("deletion_vector_*.bin")
    ]
    storage.download_files(str(directory), relative_paths, local_directory)
    return local_directory


def _read_snapshot(
    workspace: Workspace, snapshot: Any, directory: Path, local_directory: Path
) -> duckdb.DuckDBPyRelation:
    """Returns the rows of the `DeltaTable` `snapshot` as a relation, without the deleted rows.

    The columns have the names of the table's schema, and include the partition columns. If
    `directory` is in an object store, the data files are first downloaded to `local_directory`.
    """
    schema = pa.schema(snapshot.schema().to_arrow())
    physical_names = _get_physical_names(snapshot, schema, directory)
    actions = _list_add_actions(snapshot, physical_names)
    relative_paths = [_parse_data_path(action["path"], directory) for action in actions]
    if isinstance(directory, StorePath):
        storage.download_files(str(directory), relative_paths, local_directory)
    paths = [local_directory / path for path in relative_paths]
    filtered_paths = _apply_deletion_vectors(snapshot, workspace.scratch_directory)
    physical_schema = pa.schema(
        pa.field(physical_names[field.name], field.type) for field in schema
    )
    dataset = ds.FileSystemDataset.from_paths(
        [
            str(filtered_paths[path] if action.get("deletion_vector") else path)
            for path, action in zip(paths, actions, strict=True)
        ],
        schema=physical_schema,
        format=ds.ParquetFileFormat(coerce_int96_timestamp_unit=INT96_UNIT),
        filesystem=pyarrow.fs.LocalFileSystem(),
        partitions=[
            _build_partition_expression(action["partition"], physical_schema) for action in actions
        ],
    )
    aliases = (
        f"{quote_identifier(physical_names[name])} as {quote_identifier(name)}"
        for name in schema.names
    )
    return workspace.connection.from_arrow(dataset).project(", ".join(aliases))


def _get_physical_names(snapshot: Any, schema: pa.Schema, directory: Path) -> dict[str, str]:
    """Maps each column name in a Delta table's `schema` to its name in the Parquet data files.

    Raises:
        TfreqError: If the table uses a reader feature outside `SUPPORTED_READER_FEATURES`, column
            mapping by id, or column mapping of a struct column.
    """
    unsupported = sorted(set(snapshot.protocol().reader_features or ()) - SUPPORTED_READER_FEATURES)
    mapping_mode = snapshot.metadata().configuration.get("delta.columnMapping.mode", "none")
    if mapping_mode not in ("none", "name"):
        unsupported.append(f"column mapping by {mapping_mode}")
    if mapping_mode == "name":
        nested_names = (field.name for field in schema if _contains_struct(field.type))
        unsupported += [f"column mapping of the struct column {name}" for name in nested_names]
    if unsupported:
        raise TfreqError(
            f"The Delta table {directory} uses {', '.join(unsupported)}, which tfreq cannot read. "
            "Export the current snapshot to Parquet files, or pass it as a data frame."
        )
    if mapping_mode == "none":
        return {name: name for name in schema.names}
    return {field.name: field.metadata[PHYSICAL_NAME_KEY].decode() for field in schema}


def _contains_struct(data_type: pa.DataType) -> bool:
    """Returns whether `data_type` is a struct, or a list or map that contains one."""
    if pa.types.is_map(data_type):
        return _contains_struct(data_type.key_type) or _contains_struct(data_type.item_type)
    if pa.types.is_list(data_type):
        return _contains_struct(data_type.value_type)
    return pa.types.is_struct(data_type)


def _list_add_actions(snapshot: Any, physical_names: dict[str, str]) -> list[dict[str, Any]]:
    """Lists the data files of a Delta `snapshot`, sorted by partition and then oldest first.

    Each is a dict with `path`, `modification_time`, `partition` and possibly `deletion_vector`.
    `partition` maps a partition column's name in the data files to its value.
    """
    table = pa.table(snapshot.get_add_actions(flatten=False))
    keys = {"path", "modification_time", "partition", "deletion_vector"}
    actions = table.select(sorted(keys.intersection(table.column_names))).to_pylist()
    for action in actions:
        values = action.get("partition") or {}
        action["partition"] = {physical_names.get(name, name): values[name] for name in values}

    def get_sort_key(action: dict[str, Any]) -> tuple[Any, ...]:
        """Returns a data file's sort key: partition (nulls last), modification time, path."""
        values = [(value is None, value) for value in action["partition"].values()]
        return values, action["modification_time"], action["path"]

    return sorted(actions, key=get_sort_key)


def _parse_data_path(uri: str, directory: Path) -> Path:
    """Returns the path of a data file relative to its Delta table, from the `uri` in the log.

    Raises:
        TfreqError: If `uri` is absolute or contains `..`, as in a shallow clone.
    """
    path = Path(urllib.parse.unquote(uri))
    if ":/" in uri or path.is_absolute() or ".." in path.parts:
        raise TfreqError(
            f"The Delta table {directory} refers to {uri} by an absolute or external path, as a "
            "shallow clone does. Pass the source table or a deep clone."
        )
    return path


def _apply_deletion_vectors(snapshot: Any, scratch: Path) -> dict[Path, Path]:
    """Copies each Delta data file that has a deletion vector, leaving out the deleted rows.

    Returns:
        A map from the path of each such file to that of its copy below `scratch`.
    """
    filtered_paths = {}
    for vectors in pa.RecordBatchReader.from_stream(snapshot.deletion_vectors()):
        for uri, mask in zip(vectors["filepath"], vectors["selection_vector"], strict=True):
            path = Path.from_uri(uri.as_py())
            filtered_paths[path] = Path(tempfile.mkdtemp(dir=scratch), path.name)
            _copy_selected_rows(path, filtered_paths[path], mask.values.to_numpy(False))
    return filtered_paths


def _copy_selected_rows(source: Path, target: Path, row_mask: np.ndarray) -> None:
    """Copies the rows at which `row_mask` is true from the Parquet file `source` to `target`.

    If the mask is shorter than the file, the remaining rows are copied too.
    """
    with (
        pq.ParquetFile(source, coerce_int96_timestamp_unit=INT96_UNIT) as reader,
        pq.ParquetWriter(target, reader.schema_arrow) as writer,
    ):
        padding = reader.metadata.num_rows - len(row_mask)
        row_mask = np.pad(row_mask, (0, padding), constant_values=True)
        start = 0
        for batch in reader.iter_batches():
            writer.write_batch(batch.filter(row_mask[start : start + len(batch)]))
            start += len(batch)


def _build_partition_expression(values: dict[str, Any], schema: pa.Schema) -> ds.Expression:
    """Returns the Arrow expression `column == value and ...` for a file's partition `values`.

    Arrow fills the partition columns from it, because the data files do not store them.
    """
    conditions = (
        ds.field(name).is_null()
        if value is None
        else ds.field(name) == pa.scalar(value, schema.field(name).type)
        for name, value in values.items()
    )
    return functools.reduce(operator.and_, conditions, ds.scalar(True))
