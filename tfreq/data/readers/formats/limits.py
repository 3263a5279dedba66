"""Size limits on input files, and streaming reads that enforce them."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn

import numpy as np

from tfreq.errors import TfreqError

MEGABYTE = 2**20
MAX_LINE_BYTES = 16 * MEGABYTE
MAX_COLUMN_COUNT = 20_000
# A file may always expand to this size, and beyond it by MAX_EXPANSION_RATIO.
MIN_EXPANSION_BUDGET_BYTES = 512 * MEGABYTE
MAX_EXPANSION_RATIO = 300
MAX_ARCHIVE_DEPTH = 3
MAX_ARCHIVE_MEMBER_COUNT = 100_000
# It must be below MAX_LINE_BYTES, so that only a line that spans chunks can exceed that limit.
CHUNK_BYTES = MEGABYTE // 4

LINE_TERMINATORS = b"\n\r"
# A JSON file may be one line, so the limit applies to its objects and arrays.
JSON_TERMINATORS = b"\n\r}]"


class LineTooLongError(TfreqError):
    """A line exceeds `MAX_LINE_BYTES`."""


class ExpansionBudget:
    """Counts the bytes and archive members that one input file expands to, at any depth."""

    def __init__(self, name: Path, compressed_bytes: int) -> None:
        """Sets the budget of the file `name`, whose size is `compressed_bytes`."""
        self._name = name
        self._max_bytes = max(MIN_EXPANSION_BUDGET_BYTES, MAX_EXPANSION_RATIO * compressed_bytes)
        self._byte_count = 0
        self._member_count = 0

    def add_bytes(self, byte_count: int) -> None:
        """Adds `byte_count` to one input file's decompressed size, which guards against zip bombs.

        Raises:
            TfreqError: If the total exceeds both `MAX_EXPANSION_RATIO` times the compressed size
                and `MIN_EXPANSION_BUDGET_BYTES`.
        """
        self._byte_count += byte_count
        if self._byte_count > self._max_bytes:
            raise TfreqError(
                f"{self._name} expands to more than {self._max_bytes // MEGABYTE:,} MB. The limit "
                f"for compressed input is {MAX_EXPANSION_RATIO} times its size, or "
                f"{MIN_EXPANSION_BUDGET_BYTES // MEGABYTE} MB if that is more. If the file is "
                "valid, pass its content uncompressed."
            )

    def add_members(self, member_count: int) -> None:
        """Adds `member_count` to the running total of files in one input file's zip archives.

        Raises:
            TfreqError: If the total exceeds `MAX_ARCHIVE_MEMBER_COUNT`.
        """
        self._member_count += member_count
        if self._member_count > MAX_ARCHIVE_MEMBER_COUNT:
            raise TfreqError(
                f"{self._name} exceeds the limit of {MAX_ARCHIVE_MEMBER_COUNT:,} archive members. "
                "Extract it, and pass the directory."
            )


def check_column_count(name: Path | str, column_count: int) -> None:
    """Raises `TfreqError` if a table has more than `MAX_COLUMN_COUNT` columns."""
    if column_count > MAX_COLUMN_COUNT:
        raise TfreqError(
            f"{name} exceeds the limit of {MAX_COLUMN_COUNT:,} columns. Export only the columns "
            "that the model uses."
        )


def raise_line_too_long(name: Path, line_number: int) -> NoReturn:
    """Raises the error for a line that exceeds `MAX_LINE_BYTES`."""
    raise LineTooLongError(
        f"Line {line_number} of {name} exceeds the limit of {MAX_LINE_BYTES // MEGABYTE} MB. "
        "Check that the file is a text table with one row per line."
    )


def iterate_line_chunks(
    stream: IO[bytes], name: Path, terminators: bytes = LINE_TERMINATORS
) -> Iterator[bytes]:
    """Yields the content of `stream` in chunks that end at one of the bytes in `terminators`.

    The last chunk is the rest of the stream, and may be empty. `name` is the file's name in errors.

    Raises:
        LineTooLongError: More than `MAX_LINE_BYTES` bytes lie between two terminators.
    """
    pending_chunks: list[bytes] = []
    line_number = 1
    while chunk := stream.read(CHUNK_BYTES):
        end = max(map(chunk.rfind, terminators)) + 1
        line_end = min(index for index in [*map(chunk.find, terminators), len(chunk)] if index >= 0)
        if sum(map(len, pending_chunks)) + line_end > MAX_LINE_BYTES:
            raise_line_too_long(name, line_number)
        if end:
            yield b"".join([*pending_chunks, memoryview(chunk)[:end]])
            pending_chunks.clear()
            line_number += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
        pending_chunks.append(chunk[end:])
    yield b"".join(pending_chunks)
