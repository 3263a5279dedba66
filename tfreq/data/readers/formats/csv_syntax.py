"""Checks of a delimited file's line endings and quotes, which DuckDB does not repair or locate."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfreq.data.readers.formats import limits
from tfreq.data.readers.formats.store_path import create_scratch_path
from tfreq.data.readers.formats.unpacking import InputFile
from tfreq.data.readers.tables import quote_identifier, quote_literal

OPEN_QUOTE = "A quote is left open"
# In files with other separators, a space after the separator indicates prose within one cell.
NON_PROSE_SEPARATORS = "\t|"
WHITESPACE_LINE = re.compile(rb"[\r\n][ \t]+(?![^\r\n])")


@dataclasses.dataclass(frozen=True)
class TextProfile:
    """The result of `profile_text`.

    Attributes:
        has_irregular_lines: Whether line endings are mixed or a line has only whitespace. Line
            breaks within quoted cells count too.
    """

    has_quotes: bool
    has_backslash_quotes: bool
    has_irregular_lines: bool


def profile_text(file: InputFile, quote: str) -> TextProfile:
    """Scans the CSV `file` once, and returns three flags that decide how it must be parsed.

    They say whether it has a `quote` character, a backslash-escaped quote, and irregular lines
    (mixed line endings or whitespace-only lines).

    Raises:
        TfreqError: If the file exceeds the limit on line length or decompressed size.
    """
    quote_bytes = quote.encode()
    has_quotes = False
    has_backslash_quotes = False
    has_irregular_lines = False
    line_endings: set[bytes] = set()
    last_byte = b""
    for chunk in file.iterate_chunks():
        # A search for one byte is far faster than one for a pattern, so it goes first.
        if quote and quote_bytes in chunk:
            has_quotes = True
            has_backslash_quotes |= b"\\" in chunk and b"\\" + quote_bytes in chunk
        if not has_irregular_lines:
            # A CRLF pair, or a line's start, may span two chunks.
            text = last_byte + chunk
            line_endings |= _find_line_endings(text, start=len(last_byte))
            has_irregular_lines = len(line_endings) > 1 or _has_whitespace_line(text)
            last_byte = text[-1:]
    if last_byte == b"\r":
        line_endings.add(last_byte)
    return TextProfile(
        has_quotes=has_quotes,
        has_backslash_quotes=has_backslash_quotes,
        has_irregular_lines=has_irregular_lines or len(line_endings) > 1,
    )


def _has_whitespace_line(text: bytes) -> bool:
    """Returns whether `text` has a line of only spaces and tabs, after its first line."""
    if b" " not in text and b"\t" not in text:
        return False
    codes = np.frombuffer(text, np.uint8)
    terminator = b"\n" if b"\n" in text else b"\r"
    first_codes = codes[1:][codes[:-1] == ord(terminator)]
    # Most chunks have no line that starts with whitespace, and need no regular expression.
    is_whitespace = (first_codes == ord(" ")) | (first_codes == ord("\t"))
    return bool(is_whitespace.any() and WHITESPACE_LINE.search(text))


def _find_line_endings(text: bytes, start: int) -> set[bytes]:
    """Returns which of the line endings CRLF, LF and CR occur in the chunk `text`.

    An LF before the index `start` is ignored, because it belongs to the previous chunk. So is a CR
    in the last byte, because an LF may follow it in the next chunk.
    """
    if b"\r" not in text:
        return {b"\n"} if text.find(b"\n", start) >= 0 else set()
    codes = np.frombuffer(text, np.uint8)
    is_lf = codes == ord("\n")
    is_cr = codes[:-1] == ord("\r")
    crlf_count = np.count_nonzero(is_cr & is_lf[1:])
    counts = {
        b"\r\n": crlf_count,
        b"\n": np.count_nonzero(is_lf[start:]) - crlf_count,
        b"\r": np.count_nonzero(is_cr) - crlf_count,
    }
    return {ending for ending, count in counts.items() if count}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The dialect and the columns of a delimited file.

    Attributes:
        skip: The number of lines before the first row.
    """

    file: InputFile
    separator: str
    names: Sequence[str]
    skip: int
    quote: str
    escape: str

    def iterate_row_line_numbers(self) -> Iterator[int]:
        """Yields the 1-based line number at which each non-empty data row of the file starts."""
        reader = self._create_csv_reader(
            itertools.islice(self.file.iterate_lines(), self.skip, None)
        )
        line_count = 0
        for cells in reader:
            if cells:
                yield self.skip + line_count + 1
            line_count = reader.line_num

    def normalize_lines(self, scratch: Path) -> "Layout":
        """Copies the CSV file into the directory `scratch`, and returns the `Layout` of the copy.

        The copy has LF line endings, and its whitespace-only lines and the lines before the first
        data row are empty. Line numbers and the content of quoted cells stay the same.
        """
        path = create_scratch_path(Path("normalized.csv"), scratch)
        lines = self.file.iterate_lines(newline="")
        with path.open("w", encoding="utf-8", newline="") as target:
            target.write("\n" * self.skip)
            for record in self._iterate_records(itertools.islice(lines, self.skip, None)):
                target.write(record.rstrip("\r\n") + "\n" if record.strip() else "\n")
        return dataclasses.replace(self, file=InputFile(self.file.name, path))

    def build_open_quote_filter(self) -> str:
        """Returns an SQL predicate that raises an error if unmatched quotes have merged CSV rows.

        The error `OPEN_QUOTE` is raised for a multiline cell whose lines have as many separators as
        complete rows would, unless the cell looks like prose. For all other rows the predicate is
        true.
        """
        columns = [quote_identifier(name) for name in self.names]
        separator_count = len(self.names) - 1
        counts = (
            "list_transform(string_split(cell, chr(10)), "
            f"lambda line: len(string_split(line, {quote_literal(self.separator)})) - 1)"
        )
        has_row_shape = (
            f"{counts}[1] + {counts}[-1] = {separator_count} "
            f"and list_has_all([{separator_count}], {counts}[2:-2])"
        )
        # One lambda serves all columns, so that the query's size is linear in their number.
        matches = (
            f"list_filter([{', '.join(columns)}], "
            f"lambda cell: if({self._build_merged_rows_prefilter('cell')}, {has_row_shape}, false))"
        )
        check = f"if(len({matches}) > 0, error('{OPEN_QUOTE}'), true)"
        has_line_break = " ".join(f"when contains({name}, chr(10)) then true" for name in columns)
        return f"if(case {has_line_break} else false end, {check}, true)"

    def _build_merged_rows_prefilter(self, cell: str) -> str:
        """Returns a cheap SQL test of whether `cell` may be CSV rows merged by unmatched quotes.

        It is true if the cell has a line break and the separator, and no sign of prose, such as a
        space after a comma. Prose is not tested in a file that is separated by tabs or pipes.
        """
        required = (f"contains({cell}, {quote_literal(text)})" for text in ("\n", self.separator))
        excluded = (
            f"not contains({cell}, {quote_literal(text)})" for text in self._get_prose_markers()
        )
        return " and ".join([*required, *excluded])

    def find_open_quote(self) -> int | None:
        """Returns the line number of the first row that seems to have an unmatched quote, or None.

        That is a row that the strict CSV parser rejects, or a multiline row that has the wrong
        number of cells or a cell that looks like several merged rows.
        """
        # DuckDB accepts spaces after a closing quote, and Python's strict reader does not.
        padding = re.compile(f"(?<={re.escape(self.quote)}) +(?={re.escape(self.separator)}|$)")
        lines = itertools.islice(self.file.iterate_lines(), self.skip, None)
        reader = self._create_csv_reader((padding.sub("", line) for line in lines), strict=True)
        line_count = 0
        try:
            for cells in reader:
                is_multiline = reader.line_num > line_count + 1
                is_ragged = len(cells) != len(self.names)
                if is_multiline and (is_ragged or any(map(self._is_merged_rows, cells))):
                    break
                line_count = reader.line_num
            else:
                return None
        except csv.Error:
            pass  # The row after `line_count` has a misplaced quote, or exceeds the size limit.
        return self.skip + line_count + 1

    def _is_merged_rows(self, cell: str) -> bool:
        """Returns whether `cell` looks like several CSV rows merged by two unmatched quotes.

        It must have several lines and no sign of prose, such as a space after a comma. Each inner
        line, and the first and last line together, must have a full row's separators.
        """
        counts = [line.count(self.separator) for line in cell.split("\n")]
        return (
            len(counts) > 1
            and {counts[0] + counts[-1], *counts[1:-1]} == {len(self.names) - 1}
            and not any(marker in cell for marker in self._get_prose_markers())
        )

    def _get_prose_markers(self) -> list[str]:
        """Returns the substrings that show a multiline cell to be prose, and not merged CSV rows.

        They are a space after the separator or after a line break. A file that is separated by tabs
        or `|` has none.
        """
        return [] if self.separator in NON_PROSE_SEPARATORS else [f"{self.separator} ", "\n "]

    def _iterate_records(self, lines: Iterable[str]) -> Iterator[str]:
        """Yields the unparsed text of each CSV row in `lines`. A quoted cell may span lines."""
        parsed_lines, raw_lines = itertools.tee(lines)
        reader = self._create_csv_reader(parsed_lines)
        line_count = 0
        for _ in reader:
            yield "".join(itertools.islice(raw_lines, reader.line_num - line_count))
            line_count = reader.line_num

    def _create_csv_reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        """Creates a `csv.reader` of `lines` with this file's separator, quote and escape."""
        csv.field_size_limit(limits.MAX_LINE_BYTES)
        return csv.reader(
            lines,
            delimiter=self.separator[0],
            quotechar=self.quote or None,
            escapechar=self.escape if self.escape != self.quote else None,
            skipinitialspace=True,
            strict=strict,
        )
