"""Opens a file of any supported format as one or more tables."""

import codecs
import dataclasses
import glob
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow.parquet as pq

from tfreq.data.readers.formats import (
    delimited,
    files,
    hive_partitions,
    json_lines,
    limits,
    sequence_files,
    table_formats,
    unpacking,
)
from tfreq.data.readers.formats.store_path import StorePath, parse_path
from tfreq.data.readers.formats.unpacking import InputFile
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import Table, Workspace, translate_read_errors
from tfreq.errors import TfreqError
from tfreq.utils import storage

# The column names of the files that `predict` writes.
_PREDICTION_HEADER_PATTERN = re.compile(r"user,(rank,item,score|item,(time,)?probability)")
_MAX_PREDICTION_HEADER_BYTES = 100


def open_tables(
    workspace: Workspace,
    path: Path,
    source: Source,
    key_roles: Sequence[str],
    skipped_files: dict[Path, str],
) -> list[Table]:
    """Opens the file `path`, in any supported format, as a list of DuckDB tables.

    It is downloaded and decompressed if necessary. An archive or a workbook may hold several
    tables.

    Args:
        workspace: The database connection, and the directory for temporary files.
        path: A file, or the directory of a Delta table.
        source: The settings for reading.
        key_roles: The id roles that identify a header line: user and item for an event log, and one
            of them for a table of user or item attributes.
        skipped_files: Receives the reason for each member of an archive that is not read.
    """
    is_side_table = len(key_roles) == 1
    search_root = path
    if source.path and not is_side_table:
        search_root = files.get_search_root(source.path, path)
    tables = []
    with translate_read_errors(path):
        if is_side_table:
            _check_side_table(path)
        for file in _unpack_path(workspace, path, source, is_side_table, skipped_files):
            directory = file.name if file.path.is_dir() else file.name.parent
            partition_values = hive_partitions.parse_partitions(directory, search_root)
            with translate_read_errors(file.name):
                tables.append(_open_table(workspace, file, source, key_roles, partition_values))
    return tables


def is_prediction_file(location: str) -> bool:
    """Returns whether `location` looks like an output file of `predict`, by its column names.

    The CSV header or Parquet schema must be `user,rank,item,score` or `user,item,probability`, the
    latter with an optional `time` before `probability`.
    """
    with translate_read_errors(location):
        path = parse_path(location)
        if not path.is_file():
            return False
        with storage.open_for_reading(str(path)) as file:
            if path.suffix.lower() == ".parquet":
                header = ",".join(pq.read_schema(file).names)
            else:
                first_line = file.read(_MAX_PREDICTION_HEADER_BYTES).partition(b"\n")[0]
                header = first_line.decode("latin-1").strip().replace('"', "")
    return bool(_PREDICTION_HEADER_PATTERN.fullmatch(header))


def _check_side_table(path: Path) -> None:
    """Raises `TfreqError` if `path` cannot be read as a table of item or user attributes.

    A directory must be a Delta table. A Parquet file must not be a data file of a Delta, Iceberg or
    Hudi table.
    """
    if path.is_dir():
        if not (table_format := table_formats.detect_format(path)):
            raise TfreqError(
                f"{path} is a directory, but an item or user table must be one file or a Delta "
                "table."
            )
        table_formats.check_supported(path, table_format)
    elif files.get_format_suffix(path) in files.PARQUET_SUFFIXES:
        table_formats.check_outside_table(path, path)


def _unpack_path(
    workspace: Workspace,
    path: Path,
    source: Source,
    is_side_table: bool,
    skipped_files: dict[Path, str],
) -> Iterable[InputFile]:
    """Downloads, decompresses and extracts `path`, and returns the resulting local data files.

    Text is converted to UTF-8, and a workbook's sheets to CSV. The directory of a Delta table is
    returned as it is. An empty file raises `TfreqError`.

    Args:
        is_side_table: Whether `path` holds item or user attributes, and not events.
        skipped_files: Receives the reason for each archive member or sheet that is not read.
    """
    if path.is_dir():
        return [InputFile(path, path)]
    if not path.stat().st_size:
        raise TfreqError(f"{path} is empty.")
    local_path = (
        path.download_to_scratch(workspace.scratch_directory)
        if isinstance(path, StorePath)
        else path
    )
    file = InputFile(path, local_path)
    encoding = codecs.lookup(source.encoding).name
    if files.get_format_suffix(path) in files.JSON_SUFFIXES and is_side_table:
        encoding = "utf-8"  # `Source.encoding` describes the log, and JSON rarely has another
    elif encoding == "utf-8":
        encoding = delimited.get_default_encoding(file)
    return unpacking.unpack(file, encoding, workspace.scratch_directory, skipped_files)


def _open_table(
    workspace: Workspace,
    file: InputFile,
    source: Source,
    key_roles: Sequence[str],
    partition_values: dict[str, str | None],
) -> Table:
    """Opens one unpacked file with the reader for its format, and returns its table.

    `partition_values` (Hive's `key=value` directories) become constant columns, except for an
    S3-Rec attribute map or a `user item item ...` file. `key_roles` are the id columns that the
    table must have, such as user and item.
    """
    connection = workspace.connection
    table_name = str(file.name)
    suffix = files.get_format_suffix(file.path)
    if file.path.is_dir():
        from tfreq.data.readers.formats import delta

        table = dataclasses.replace(delta.open_delta_table(workspace, file.path), name=table_name)
    elif suffix in files.PARQUET_SUFFIXES:
        relation = connection.read_parquet(glob.escape(str(file.path)), hive_partitioning=False)
        table = Table(table_name, relation)
    elif sequence_files.is_attribute_map(file):
        attributes = sequence_files.read_attribute_map(file)
        return Table(table_name, connection.from_arrow(attributes))
    elif suffix in files.JSON_SUFFIXES:
        table = json_lines.open_json_lines(connection, file)
    elif len(key_roles) > 1 and sequence_files.is_sequence_file(file, source):
        events = sequence_files.read_sequence_file(file, source)
        return Table(table_name, connection.from_arrow(events))
    else:
        table = delimited.open_delimited(workspace, file, source, key_roles)
    limits.check_column_count(table.name, len(table.columns))
    return hive_partitions.add_partition_columns(table, partition_values)
