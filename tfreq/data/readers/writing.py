"""Streams Arrow tables to a CSV or Parquet file."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tfreq.data.id_normalization import escape_formulas
from tfreq.errors import TfreqError
from tfreq.utils import storage

_WRITERS_BY_SUFFIX = {".csv": pyarrow.csv.CSVWriter, ".parquet": pyarrow.parquet.ParquetWriter}


def check_output_path(path: Path) -> None:
    """Raises `TfreqError` if `path` already exists, or does not end in `.csv` or `.parquet`."""
    if path.suffix.lower() not in _WRITERS_BY_SUFFIX:
        raise TfreqError(f"The name {path} must end in .csv or .parquet.")
    if path.exists():
        raise TfreqError(f"{path} already exists. Choose another --out.")


def write_tables(tables: Iterator[pa.Table], path: Path) -> int:
    """Writes `tables` atomically to one CSV or Parquet file, and returns the total row count.

    There must be at least one table, and all must have the same schema. In a CSV file, strings that
    a spreadsheet would execute as formulas are escaped.
    """
    first_table = next(tables)
    suffix = path.suffix.lower()
    writer_class = _WRITERS_BY_SUFFIX[suffix]
    row_count = 0
    with (
        storage.stage_file(str(path)) as local_path,
        writer_class(str(local_path), first_table.schema) as writer,
    ):
        for table in itertools.chain([first_table], tables):
            writer.write_table(_escape_formulas(table) if suffix == ".csv" else table)
            row_count += len(table)
    return row_count


def _escape_formulas(table: pa.Table) -> pa.Table:
    """Escapes the strings in `table` that a spreadsheet would execute as formulas."""
    columns = [
        escape_formulas(column) if pa.types.is_string(column.type) else column
        for column in table.columns
    ]
    return pa.table(columns, schema=table.schema)
