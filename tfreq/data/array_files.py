"""Named arrays of any lengths in one file: an Arrow stream of one row, followed by its CRC-32."""

import io
import json
import zlib
from collections.abc import Buffer, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tfreq.errors import TfreqError
from tfreq.utils import storage

CHECKSUM_BYTES = 4
# Keys of the Arrow schema's metadata.
_SHAPES_KEY = b"shapes"
_METADATA_KEY = b"facts"

# NumPy or Arrow arrays, by name.
type Arrays = dict[str, Any]


def write_arrow_stream(sink: Any, table: pa.Table, compression: str) -> None:
    """Writes `table` to the file object `sink` as a compressed Arrow IPC stream."""
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)


def write_arrays(
    path: str,
    arrays: Mapping[str, np.ndarray | pa.Array],
    metadata: Any = None,
    compression: str = "zstd",
) -> int:
    """Writes named `arrays` and JSON-serializable `metadata` atomically to one Arrow file.

    The arrays may differ in shape. Returns the CRC-32 checksum, which is also appended to the file.
    """
    shapes = {}
    columns = {}
    for name, array in arrays.items():
        values = array
        if isinstance(array, np.ndarray):
            shapes[name] = array.shape
            values = pa.array(array.ravel())
        columns[name] = pa.LargeListArray.from_arrays([0, len(values)], values)
    schema_metadata = {_SHAPES_KEY: json.dumps(shapes), _METADATA_KEY: json.dumps(metadata)}
    with storage.open_for_writing(path) as file:
        sink = _ChecksumWriter(file)
        write_arrow_stream(sink, pa.table(columns, metadata=schema_metadata), compression)
        file.write(sink.checksum.to_bytes(CHECKSUM_BYTES))
    return sink.checksum


def read_arrays(path: str) -> tuple[Arrays, Any]:
    """Returns the arrays by name and the JSON metadata of a file that `write_arrays` wrote.

    The arrays may be read-only. It raises `TfreqError` if the file's checksum does not match.
    """
    content = memoryview(storage.read_bytes(path))
    stream = content[:-CHECKSUM_BYTES]
    if not stream or zlib.crc32(stream) != int.from_bytes(content[-CHECKSUM_BYTES:]):
        raise TfreqError(f"{path} is corrupt: its checksum differs. Prepare the log again.")
    table = pa.ipc.open_stream(stream).read_all()
    arrays = {name: table[name].chunk(0).values for name in table.column_names}
    for name, shape in json.loads(table.schema.metadata[_SHAPES_KEY]).items():
        arrays[name] = arrays[name].to_numpy(zero_copy_only=False).reshape(shape)
    return arrays, json.loads(table.schema.metadata[_METADATA_KEY])


class _ChecksumWriter(io.RawIOBase):
    """Passes bytes on to a file, and accumulates their CRC-32 in `checksum`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.checksum = 0

    def writable(self) -> bool:
        """Returns True, which PyArrow requires of a sink."""
        return True

    def write(self, content: Buffer) -> int:
        """Writes `content` to the file, and returns its number of bytes."""
        self.checksum = zlib.crc32(content, self.checksum)
        return self._file.write(content)
