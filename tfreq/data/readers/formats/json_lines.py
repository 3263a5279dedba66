"""JSON lines, or one JSON array of objects, as a table of text columns."""

import glob
from collections.abc import Iterator

import duckdb

from tfreq.data.readers.formats import limits
from tfreq.data.readers.formats.unpacking import InputFile
from tfreq.data.readers.tables import Table, quote_identifier, quote_literal, translate_read_errors
from tfreq.errors import TfreqError

SAMPLE_ROW_COUNT = 200_000
PROBE_ROW_COUNT = 20


def open_json_lines(connection: duckdb.DuckDBPyConnection, file: InputFile) -> Table:
    """Opens a file of JSON lines, or of one JSON array of objects, as a lazy DuckDB table.

    Its columns are the keys of its first `SAMPLE_ROW_COUNT` objects, and scalars are read as text.
    An empty file raises `TfreqError`.
    """

    def iterate_line_numbers() -> Iterator[int]:
        """Returns an iterator over the 1-based numbers of the JSON file's non-empty lines."""
        return (number for number, line in enumerate(file.iterate_lines(), 1) if line.strip())

    with file.open_text() as text:
        prefix = text.read(limits.CHUNK_BYTES).lstrip()  # Another encoding raises its error here.
    if not prefix and next(iterate_line_numbers(), None) is None:
        raise TfreqError(f"{file.name} is empty.")
    pattern = glob.escape(str(file.path))
    with translate_read_errors(file.name, _explain_error):
        column_types = _infer_column_types(connection, pattern)
    relation = connection.read_json(pattern, columns=column_types, hive_partitioning=False)
    line_numbers = None if prefix.startswith("[") else iterate_line_numbers
    return Table(str(file.name), relation, line_numbers, explain_error=_explain_error)


def _infer_column_types(connection: duckdb.DuckDBPyConnection, pattern: str) -> dict[str, str]:
    """Maps each top-level key of the JSON file `pattern` to the DuckDB type to read it as.

    The keys come from the first `SAMPLE_ROW_COUNT` objects. Each type is text, a list of text or a
    list of structs. `pattern` is the file's glob-escaped path.
    """

    def infer_schema(row_count: int, options: str = "") -> duckdb.DuckDBPyRelation:
        """Returns a DuckDB relation of the JSON file, typed from its first `row_count` objects.

        `options` is SQL for further arguments of `read_json`, with a leading comma.
        """
        # Dates are read as text. One format that fails early spares trying all on every string.
        return connection.sql(
            f"from read_json({quote_literal(pattern)}, sample_size = {row_count}, "
            f"dateformat = '%Y', timestampformat = '%Y', hive_partitioning = false {options})"
        )

    # DuckDB takes objects with many keys for maps. That suits nested values, but not the rows.
    for row_count in PROBE_ROW_COUNT, SAMPLE_ROW_COUNT:
        schema = infer_schema(row_count)
        if schema.columns == ["json"] and schema.types[0].id == "map":
            schema = infer_schema(SAMPLE_ROW_COUNT, ", map_inference_threshold = -1")
            break
    return dict(zip(schema.columns, map(_get_text_type, schema.types), strict=True))


def _get_text_type(sql_type: duckdb.sqltypes.DuckDBPyType) -> str:
    """Returns the DuckDB type that reads a JSON value of the inferred `sql_type` as text.

    A list stays a list, of text or of structs with text fields, and all else becomes `VARCHAR`. Ids
    and dates are then parsed as in a CSV file.
    """
    if sql_type.id != "list":
        return "VARCHAR"
    if sql_type.child.id != "struct":
        return "VARCHAR[]"
    fields = (
        f"{quote_identifier(name)} {_get_text_type(inner)}"
        for name, inner in sql_type.child.children
    )
    return f"STRUCT({', '.join(fields)})[]"


def _explain_error(cause: str) -> str:
    """Returns the parser's message `cause`, or a clearer one for an oversized object."""
    if "maximum_object_size" not in cause:
        return cause
    return (
        f"A JSON object exceeds the limit of {limits.MAX_LINE_BYTES // limits.MEGABYTE} MB. The "
        "file must have one object for each row, on its own line or in one array."
    )
