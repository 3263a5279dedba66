"""A Delta table is read as its current snapshot. Iceberg and Hudi tables are rejected."""

import base64
import importlib.util
import json
import shutil
import struct
import uuid
import zlib

import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake

from tests.data.test_reading import get_feature_values, list_rows
from tfreq import TfreqError
from tfreq.data.preprocessing.executors import LocalExecutor
from tfreq.data.preprocessing.partitioning import Partitioner
from tfreq.data.readers import cache
from tfreq.data.readers.loading import compute_source_fingerprint, load_log
from tfreq.data.readers.source import Source
from tfreq.utils import storage

EVENTS = pd.DataFrame({"user": ["u", "u", "v", "w"], "item": list("abab"), "time": [1, 2, 3, 4]})
EXPECTED_ROWS = [("u", "a", 1), ("u", "b", 2), ("v", "a", 3)]
DELETION_VECTOR_MAGIC = 1681511377
ROARING_COOKIE = 12346


def load_rows(location):
    """Loads the log at `location`, and returns its sorted rows."""
    return sorted(list_rows(load_log(Source(str(location)))))


def copy_to_store(directory, url):
    """Copies all files of `directory` to `url` in an object store."""
    for path in storage.list_files(str(directory)):
        storage.write_bytes(path.replace(str(directory), url), storage.read_bytes(path))


def delete_with_vector(directory, row_index):
    """Commits a deletion vector for the table's only file. `deltalake` would rewrite the file."""
    commit = (directory / f"_delta_log/{0:020}.json").read_text()
    (add,) = (action["add"] for action in map(json.loads, commit.splitlines()) if "add" in action)
    # A 64-bit Roaring bitmap with one bucket, one container and one value.
    bitmap = struct.pack("<IQIIIHHI", DELETION_VECTOR_MAGIC, 1, 0, ROARING_COOKIE, 1, 0, 0, 16)
    bitmap += struct.pack("<H", row_index)
    vector_id = uuid.UUID(int=1)
    content = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + zlib.crc32(bitmap).to_bytes(4)
    (directory / f"deletion_vector_{vector_id}.bin").write_bytes(content)
    vector = {
        "storageType": "u",
        "pathOrInlineDv": base64.z85encode(vector_id.bytes).decode(),
        "offset": 1,
        "sizeInBytes": len(bitmap),
        "cardinality": 1,
    }
    actions = [
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": vector}},
    ]
    (directory / f"_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, actions)))


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory):
    """A Delta table of `EXPECTED_ROWS`, whose files also hold overwritten and deleted rows."""
    directory = tmp_path_factory.mktemp("lake") / "shop 100%/events"
    write_deltalake(directory.as_uri(), EVENTS.assign(item="old"), partition_by=["user"])
    write_deltalake(directory.as_uri(), EVENTS, mode="overwrite")
    DeltaTable(directory.as_uri()).delete("time = 4")
    return directory


@pytest.mark.parametrize("pattern", ["events", ".", "*", "events/*", "**/*.parquet"])
def test_current_snapshot_is_read(pattern, table_directory):
    assert load_rows(table_directory.parent / pattern) == EXPECTED_ROWS


def test_table_is_read_from_working_directory_or_archive(table_directory, tmp_path, monkeypatch):
    assert load_rows(shutil.make_archive(tmp_path / "log", "zip", table_directory)) == EXPECTED_ROWS
    monkeypatch.chdir(table_directory)
    assert load_rows(".") == EXPECTED_ROWS


def test_selecting_part_of_a_table_is_rejected(table_directory):
    partition = table_directory / "user=u"
    for location in partition, next(partition.iterdir()), table_directory / "user=[uv]":
        with pytest.raises(TfreqError, match=r"a part of the Delta table .*--where"):
            load_rows(location)


def test_partitioned_reading_uses_the_snapshot(table_directory):
    partitioner = Partitioner(LocalExecutor(), Source(str(table_directory)), partitions=2)
    _, rows = partitioner.apply(lambda _, log: list_rows(log))
    assert (
        sorted(row for partition_rows in rows.values() for row in partition_rows) == EXPECTED_ROWS
    )


def test_appends_keep_their_order_and_may_add_columns(tmp_path):
    for item in "abc":
        write_deltalake(tmp_path, pd.DataFrame({"user": ["u"], "item": item}), mode="append")
    last = pd.DataFrame({"user": ["u"], "item": "d", "brand": "x"})
    write_deltalake(tmp_path, last, mode="append", schema_mode="merge")
    log = load_log(Source(str(tmp_path)))
    assert [item for _, item in list_rows(log)] == list("abcd")
    assert get_feature_values(log) == {"brand": [None, None, None, "x"]}


@pytest.mark.parametrize("mapping_mode", ["none", "name"])
def test_partition_values_are_read_with_any_column_mapping(mapping_mode, tmp_path):
    events = EVENTS.assign(user=["a/b %", "a/b %", "007", None])
    configuration = {"delta.columnMapping.mode": mapping_mode}
    write_deltalake(tmp_path, events, partition_by=["user", "time"], configuration=configuration)
    assert load_rows(tmp_path) == [("007", "a", 3), ("a/b %", "a", 1), ("a/b %", "b", 2)]


def test_column_mapping_of_structs_is_rejected(tmp_path):
    configuration = {"delta.columnMapping.mode": "name"}
    write_deltalake(tmp_path, EVENTS.assign(page=[{"url": "x"}] * 4), configuration=configuration)
    with pytest.raises(TfreqError, match="column mapping of the struct column page"):
        load_rows(tmp_path)


def test_deletion_vector_is_applied_on_disk_and_in_store(tmp_path, remote):
    directory = tmp_path / "a b"
    configuration = {"delta.enableDeletionVectors": "true"}
    write_deltalake(directory, EVENTS.iloc[[0, 3, 1, 2]], configuration=configuration)
    delete_with_vector(directory, row_index=1)
    copy_to_store(directory, f"{remote}/events")
    for location in directory, remote, f"{remote}/events", f"{remote}/*/*.parquet":
        assert load_rows(location) == EXPECTED_ROWS


@pytest.fixture(params=["minio", "gcs"])
def remote(request):
    """The URL of an empty directory in each local object store."""
    return request.getfixturevalue(request.param).generate_directory_url()


def test_cache_follows_the_snapshots_of_log_and_item_table(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 0)
    items = pd.DataFrame({"item": ["a", "b"], "brand": "x"})
    write_deltalake(tmp_path / "events", EVENTS)
    write_deltalake(tmp_path / "items", items)
    source = Source(str(tmp_path), item_table=str(tmp_path / "items"))
    assert len(load_log(source)) == 4
    DeltaTable(tmp_path / "events").delete("user = 'w'")
    assert len(load_log(source)) == 3
    write_deltalake(tmp_path / "items", items.assign(brand="y"), mode="overwrite")
    assert get_feature_values(load_log(source)) == {"brand": ["y", "y"]}
    previous_fingerprint = compute_source_fingerprint(source)
    DeltaTable(tmp_path / "events").create_checkpoint()
    assert compute_source_fingerprint(source) == previous_fingerprint


def test_missing_data_file_or_corrupt_log_is_reported(tmp_path):
    write_deltalake(tmp_path, EVENTS)
    next(tmp_path.glob("*.parquet")).unlink()
    with pytest.raises(TfreqError, match="Cannot read"):
        load_rows(tmp_path)
    (tmp_path / f"_delta_log/{0:020}.json").write_text("{")
    with pytest.raises(TfreqError, match="Cannot read"):
        load_rows(tmp_path)


def test_missing_extra_is_named(table_directory, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TfreqError, match=r"pip install '\.\[delta\]'"):
        load_rows(table_directory)


@pytest.mark.parametrize(
    ("table_format", "metadata_path"),
    [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_other_table_formats_are_rejected(table_format, metadata_path, tmp_path):
    directory = tmp_path / "events"
    storage.write_bytes(str(directory / metadata_path), "{}")
    storage.write_bytes(str(directory / "data/0.parquet"), EVENTS.to_parquet())
    for pattern in ".", "events", "events/data", "events/data/0.parquet", "**/*.parquet":
        with pytest.raises(TfreqError, match=f"events is an Apache {table_format} table"):
            load_rows(tmp_path / pattern)
    with pytest.raises(TfreqError, match=table_format):
        load_log(Source(item_table=str(directory)), EVENTS)
