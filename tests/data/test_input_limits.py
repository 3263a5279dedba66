"""Input beyond a documented limit is rejected before it is read in full."""

import bz2
import gzip
import io
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from tfreq import TfreqError
from tfreq.data.readers.formats import limits
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source

pytestmark = pytest.mark.usefixtures("reuse_database")

CSV_ROWS = b"user,item\n" + b"u,a\n" * 100
JSON_ROWS = b'{"user": "u", "item": "a"}\n' * 100


def build_archive(members):
    """Returns the bytes of a zip archive with `members`, which maps names to contents."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    ".lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
    ".zip": lambda content: build_archive({"log.csv": content}),
}


def load_bytes(path, content):
    """Writes `content` to `path`, and loads it as a log."""
    path.write_bytes(content)
    return load_log(Source(str(path)))


@pytest.fixture
def small_line_limit(monkeypatch):
    """Limits a line to 1,000 bytes."""
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 1000)
    monkeypatch.setattr(limits, "CHUNK_BYTES", 256)


@pytest.fixture
def small_expansion_budget(monkeypatch):
    """Limits decompression to twice the input's size, or 1,000 bytes."""
    monkeypatch.setattr(limits, "MIN_EXPANSION_BUDGET_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_EXPANSION_RATIO", 2)


@pytest.mark.usefixtures("small_line_limit")
@pytest.mark.parametrize("extension", COMPRESSORS)
def test_long_line_is_rejected_for_every_codec(extension, tmp_path):
    content = COMPRESSORS[extension](CSV_ROWS + b"u," + b"x" * 999 + b"\nu,b\n")
    with pytest.raises(TfreqError, match=r"Line 102 of .*log\.csv.* exceeds the limit"):
        load_bytes(tmp_path / f"log.csv{extension}", content)


@pytest.mark.parametrize("name", ["log.csv.gz", "log.txt.gz", "log.jsonl.gz", "log.jsonl.zst"])
def test_gigabyte_line_is_rejected_at_16_megabytes(name, tmp_path):
    compress = COMPRESSORS[(path := tmp_path / name).suffix]
    prefix = JSON_ROWS + b'{"user": "' if ".jsonl" in name else b"u a b\n"
    with pytest.raises(TfreqError, match="exceeds the limit of 16 MB"):
        load_bytes(path, compress(prefix) + compress(b"x" * 2**20) * 1024)


@pytest.mark.usefixtures("small_line_limit")
def test_long_line_in_an_unread_member_is_ignored(tmp_path):
    content = build_archive({"log.csv": CSV_ROWS, "image.bmp": bytes(5000)})
    assert len(load_bytes(tmp_path / "log.zip", content)) == 100


@pytest.mark.usefixtures("small_expansion_budget")
@pytest.mark.parametrize("extension", [".gz", ".xz", ".zip"])
def test_expansion_beyond_the_budget_is_rejected(extension, tmp_path):
    with pytest.raises(TfreqError, match="expands to more than"):
        load_bytes(tmp_path / f"log.csv{extension}", COMPRESSORS[extension](CSV_ROWS * 10))


@pytest.mark.usefixtures("small_expansion_budget")
def test_nested_files_share_one_budget(tmp_path):
    members = {f"{index}.csv.gz": gzip.compress(CSV_ROWS) for index in range(10)}
    with pytest.raises(TfreqError, match=r"log\.zip expands to more than"):
        load_bytes(tmp_path / "log.zip", build_archive(members))


@pytest.mark.usefixtures("small_expansion_budget")
def test_workbook_expansion_is_limited(tmp_path):
    pd.DataFrame({"user": ["u"] * 500, "item": "a"}).to_excel(tmp_path / "log.xlsx")
    with pytest.raises(TfreqError, match=r"log\.xlsx expands to more than"):
        load_log(Source(str(tmp_path / "log.xlsx")))


def test_archive_depth_is_limited(tmp_path):
    content = build_archive({"../log.csv": CSV_ROWS})
    for _ in range(limits.MAX_ARCHIVE_DEPTH - 1):
        content = build_archive({"inner.zip": content})
    assert len(load_bytes(tmp_path / "log.zip", content)) == 100
    with pytest.raises(TfreqError, match="limit of 3 nested archives"):
        load_bytes(tmp_path / "log.zip", build_archive({"inner.zip": content}))


def test_column_count_is_limited(tmp_path):
    with pytest.raises(TfreqError, match="limit of 20,000 columns"):
        load_bytes(tmp_path / "log.csv", b"user,item" + b",x" * limits.MAX_COLUMN_COUNT)
