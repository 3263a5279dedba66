"""Archives, workbooks and other encodings, as plain files that DuckDB can read."""

import codecs
import csv
import dataclasses
import datetime
import io
import lzma
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import python_calamine

from tfreq.data.readers.formats import files, limits
from tfreq.data.readers.formats.store_path import create_scratch_path
from tfreq.errors import TfreqError

ERRORS = lzma.LZMAError, zipfile.BadZipFile, python_calamine.CalamineError, NotImplementedError
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4"}


@dataclasses.dataclass(frozen=True)
class InputFile:
    """A file that may have been downloaded, extracted or converted.

    Attributes:
        name: The path in messages. That of an archive member or a sheet is below its file's path.
        path: The local path: in UTF-8 if it is text, and uncompressed or in gzip.
    """

    name: Path
    path: Path

    def open_binary(self) -> IO[bytes]:
        """Opens the file as a binary stream, which decompresses it according to its suffix."""
        extension = self.path.suffix.lower()
        if extension == ".xz":
            return lzma.open(self.path)
        if extension in CODECS:
            return pa.input_stream(str(self.path), CODECS[extension])
        return self.path.open("rb")

    def iterate_chunks(self) -> Iterator[bytes]:
        """Yields the file's decompressed bytes in chunks, of whole lines for delimited text.

        Raises:
            TfreqError: If a line exceeds `limits.MAX_LINE_BYTES`, or the content exceeds the limit
                on decompressed size.
        """
        budget = limits.ExpansionBudget(self.name, self.path.stat().st_size)
        with self.open_binary() as stream:
            for chunk in _iterate_chunks(
                stream, self.name, files.strip_compression_suffix(self.path)
            ):
                budget.add_bytes(len(chunk))
                yield chunk

    def check_size(self) -> None:
        """Reads the file once, and raises `TfreqError` if a line or its content is too large.

        The limits are `limits.MAX_LINE_BYTES` and the one on decompressed size.
        """
        for _ in self.iterate_chunks():
            pass

    def open_text(self, newline: str | None = None) -> IO[str]:
        """Opens the decompressed content as UTF-8 text, without any byte order mark."""
        return io.TextIOWrapper(self.open_binary(), "utf-8-sig", newline=newline)

    def iterate_lines(self, newline: str | None = None) -> Iterator[str]:
        """Yields the file's decompressed lines as text. `newline` is as for the built-in `open`.

        Raises:
            LineTooLongError: If a line exceeds `limits.MAX_LINE_BYTES`. It is not read in full.
        """
        with self.open_text(newline) as text:
            line_number = 1
            while line := text.readline(limits.MAX_LINE_BYTES + 2):
                if len(line.rstrip("\r\n")) > limits.MAX_LINE_BYTES:
                    limits.raise_line_too_long(self.name, line_number)
                yield line
                line_number += 1


def unpack(
    file: InputFile, encoding: str, scratch: Path, skipped: dict[Path, str]
) -> Iterator[InputFile]:
    """Yields the data files in `file`, in a form that DuckDB can read.

    Zip archives are extracted, a workbook's sheets become CSV files, and other files are
    decompressed and converted from `encoding` to UTF-8 if necessary. Copies are written below
    `scratch`. `skipped` receives the reason for each archive member or sheet that is not read.
    """
    budget = limits.ExpansionBudget(file.name, file.path.stat().st_size)
    return _Unpacker(encoding, scratch, skipped, budget).unpack_file(file, archive_depth=0)


@dataclasses.dataclass(frozen=True)
class _Unpacker:
    """Unpacks one input file into `scratch`. Nested files share its `budget`."""

    encoding: str
    scratch: Path
    skipped: dict[Path, str]
    budget: limits.ExpansionBudget

    def unpack_file(self, file: InputFile, archive_depth: int) -> Iterator[InputFile]:
        """Yields the data files in `file`, recursively decompressed and extracted for DuckDB.

        A workbook's sheets become CSV files, and text is converted to UTF-8. `archive_depth` is the
        number of zip archives that enclose `file`.
        """
        extension = files.get_format_suffix(file.path)
        is_compressed = file.path != files.strip_compression_suffix(file.path)
        if file.path.is_dir():  # a Delta table in an archive
            yield file
        elif extension not in files.BINARY_SUFFIXES and self.encoding not in ("utf-8", "utf-8-sig"):
            yield self._copy_file(file, self.encoding)
        elif is_compressed and (
            archive_depth or file.path.suffix != ".gz" or extension in files.BINARY_SUFFIXES
        ):
            yield from self.unpack_file(self._copy_file(file), archive_depth)
        elif extension == files.ARCHIVE_SUFFIX:
            for member in self._extract_archive(file, archive_depth + 1):
                yield from self.unpack_file(member, archive_depth + 1)
        elif extension in files.WORKBOOK_SUFFIXES:
            if zipfile.is_zipfile(file.path):
                with zipfile.ZipFile(file.path) as archive:
                    self.budget.add_bytes(sum(member.file_size for member in archive.infolist()))
            yield from _convert_sheets_to_csv(file, self.scratch, self.skipped)
        else:
            yield file

    def _extract_archive(self, file: InputFile, archive_depth: int) -> list[InputFile]:
        """Extracts the zip archive `file` into the scratch directory, and returns its data files.

        The other members are recorded as skipped. An error is raised if the archive has a password,
        or exceeds a limit on nesting depth, member count, size or a data file's line length.
        """
        if archive_depth > limits.MAX_ARCHIVE_DEPTH:
            raise TfreqError(
                f"{file.name} exceeds the limit of {limits.MAX_ARCHIVE_DEPTH} nested archives. "
                "Extract it, and pass the directory."
            )
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        line_errors = {}
        with zipfile.ZipFile(file.path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if any(member.flag_bits & 1 for member in members):
                raise zipfile.BadZipFile("The archive has a password.")
            self.budget.add_members(len(members))
            # `zipfile` never returns more than the declared size of a member.
            self.budget.add_bytes(sum(member.file_size for member in members))
            for member in members:
                parts = [part for part in member.filename.split("/") if part not in ("", "..")]
                path = directory.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    with archive.open(member) as stream, path.open("wb") as target:
                        target.writelines(_iterate_chunks(stream, file.name.joinpath(*parts)))
                except limits.LineTooLongError as error:
                    line_errors[path] = error
                    path.write_bytes(b"\n")  # The listing would skip an empty file.
        try:
            listing = files.find_files_in_directory(directory)
        except TfreqError as error:
            raise TfreqError(str(error).replace(str(directory), str(file.name))) from None
        # A long line is no error in a member that is not read.
        for path in listing.paths:
            if path in line_errors:
                raise line_errors[path]
        for path, reason in listing.skipped.items():
            self.skipped[file.name / path.relative_to(directory)] = reason
        return [InputFile(file.name / path.relative_to(directory), path) for path in listing.paths]

    def _copy_file(self, file: InputFile, encoding: str | None = None) -> InputFile:
        """Writes a decompressed copy of `file` to the temporary directory, and returns the copy.

        If `encoding` is given, the text is converted from it to UTF-8.
        """
        path = create_scratch_path(files.strip_compression_suffix(file.path), self.scratch)
        with file.open_binary() as stream, path.open("wb") as target:
            chunks: Iterable[bytes] = _iterate_chunks(stream, file.name, path)
            if encoding:
                chunks = map(str.encode, codecs.iterdecode(chunks, encoding))
            for chunk in chunks:
                if path.name != file.path.name:
                    self.budget.add_bytes(len(chunk))
                target.write(chunk)
        return InputFile(file.name, path)


def _iterate_chunks(stream: IO[bytes], name: Path, path: Path | None = None) -> Iterator[bytes]:
    """Returns an iterator over the bytes of `stream` in chunks, with a line length limit for text.

    The suffix of `path`, or of `name` if `path` is None, decides whether the content is text.
    `name` is the file name that the `LineTooLongError` for a long line reports.
    """
    extension = (path or name).suffix.lower()
    if extension in (*files.BINARY_SUFFIXES, *files.COMPRESSION_SUFFIXES):
        return iter(lambda: stream.read(limits.CHUNK_BYTES), b"")
    if extension in files.JSON_SUFFIXES:
        return limits.iterate_line_chunks(stream, name, limits.JSON_TERMINATORS)
    return limits.iterate_line_chunks(stream, name)


def _convert_sheets_to_csv(
    file: InputFile, scratch: Path, skipped: dict[Path, str]
) -> Iterator[InputFile]:
    """Yields each non-empty sheet of a workbook as a CSV file, and adds the others to `skipped`."""
    with python_calamine.CalamineWorkbook.from_path(file.path) as book:
        for title in book.sheet_names:
            name = file.name / title if len(book.sheet_names) > 1 else file.name
            if not (rows := book.get_sheet_by_name(title).to_python(skip_empty_area=False)):
                skipped[name] = "they are empty"
                continue
            path = Path(tempfile.mkdtemp(dir=scratch), "sheet.csv")
            with path.open("w", encoding="utf-8", newline="") as target:
                csv.writer(target).writerows(map(_format_cell, row) for row in rows)
            yield InputFile(name, path)


def _format_cell(value: object) -> object:
    """Formats a workbook's cell for CSV: a float to 15 significant digits, a date in ISO 8601.

    Other values are returned unchanged.
    """
    if isinstance(value, float):  # a workbook has no other numbers, and keeps 15 of their digits
        return f"{value:.15G}"
    return value.isoformat() if isinstance(value, datetime.date) else value
