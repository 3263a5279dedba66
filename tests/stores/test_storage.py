"""File operations behave alike on a disk and in a store, and writes stay atomic under failures."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fsspec
import pytest
import s3fs

from tfreq import TfreqError
from tfreq.utils import storage, stores
from tfreq.utils.lock import lock_directory

MIN_S3_CHUNK_BYTES = 5 * 2**20
KILLED_WRITER_SCRIPT = f"""
import os, sys
from {storage.__name__} import {storage.open_for_writing.__name__} as open_for_writing
with open_for_writing(sys.argv[1]), open_for_writing(sys.argv[2]):
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(params=["disk", "minio", "gcs"])
def directory(request, tmp_path, monkeypatch):
    """An unused directory on the disk, as a relative path, and in each kind of store."""
    monkeypatch.chdir(tmp_path)
    if request.param == "disk":
        return "./files"
    return request.getfixturevalue(request.param).generate_directory_url()


def test_operations_behave_alike_on_every_file_system(directory):
    assert storage.list_names(directory) == []
    assert storage.list_files(directory) == []
    names = ["run1/a b", "run[1]/deep/empty", "run[1]/é=1", "run[1]x"]
    for name in names:
        storage.write_bytes(f"{directory}/{name}", "" if "empty" in name else name)
    for listed_path in (directory, f"{directory}/"):
        assert storage.list_names(listed_path) == ["run1", "run[1]", "run[1]x"]
        assert storage.list_files(listed_path) == [f"{directory}/{name}" for name in names]
    assert storage.is_directory(f"{directory}/run1")
    assert not storage.is_directory(f"{directory}/run[1]x")
    assert not storage.exists(f"{directory}/run")
    with storage.fetch_local_copy(f"{directory}/run[1]") as local_path:
        assert storage.read_bytes(f"{local_path}/é=1").decode() == names[2]
        assert storage.read_bytes(f"{local_path}/deep/empty") == b""
    with storage.open_for_reading(f"{directory}/run[1]x") as file:
        assert file.read(3) == b"run"
    with pytest.raises(TfreqError, match=re.escape(f"Cannot read {directory}/none: ")):
        storage.read_bytes(f"{directory}/none")
    for _ in range(2):
        storage.remove(f"{directory}/run[1]")
    assert storage.list_names(directory) == ["run1", "run[1]x"]


def test_failed_write_keeps_old_content(directory):
    path = f"{directory}/file"
    storage.write_bytes(path, "old")
    with pytest.raises(TypeError), storage.open_for_writing(path) as file:
        file.writelines([b"new", None])
    assert storage.list_files(directory) == [path]
    assert storage.read_bytes(path) == b"old"


def test_concurrent_writes_of_one_file_both_succeed(tmp_path):
    path = f"{tmp_path}/file"
    with storage.open_for_writing(path) as file:
        file.write(b"same")
        storage.write_bytes(path, "same")
    assert os.listdir(tmp_path) == ["file"]
    assert storage.read_bytes(path) == b"same"


def test_incomplete_files_of_killed_writer_are_hidden_and_later_removed(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path / "a", tmp_path / "b"], check=False
    )
    assert process.returncode == -signal.SIGKILL
    assert storage.list_names(str(tmp_path)) == storage.list_files(str(tmp_path)) == []
    storage.write_bytes(f"{tmp_path}/a", "again")
    assert sorted(os.listdir(tmp_path)) == [".b.unfinished", "a"]
    with lock_directory(str(tmp_path)):
        assert sorted(os.listdir(tmp_path)) == [".lock", "a"]


def test_directory_marker_object_is_not_listed(minio):
    directory = minio.generate_directory_url()
    key = directory.removeprefix(f"{minio.url}/") + "/"
    stores.get_client(directory).call_s3("put_object", Bucket="bucket", Key=key)
    assert storage.list_names(directory) == storage.list_files(directory) == []


@pytest.mark.parametrize("is_deleted", [True, False])
def test_remove_continues_after_404(is_deleted, minio, monkeypatch):
    directory = minio.generate_directory_url()
    client = stores.get_client(directory)
    client.pipe({f"{directory}/{index:03}": b"x" for index in range(60)})
    remove_file = client.rm_file
    failing_urls = {f"{directory}/000"}

    def remove_or_fail(url):
        """Answers 404 for the first object once, after deleting it if `is_deleted`."""
        if is_deleted or url not in failing_urls:
            remove_file(url)
        if url in failing_urls:
            failing_urls.clear()
            raise FileNotFoundError(url)

    monkeypatch.setattr(client, "rm_file", remove_or_fail)
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: client)
    storage.remove(directory)
    assert not failing_urls
    assert storage.list_files(directory) == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/x", r"s3://bucket/x needs the s3 extra: pip install '\.\[s3\]'"),
        ("gs://bucket/x", "needs the gcs extra"),
        ("hdfs://host/x", "must be local, or begin with s3:// or gs://"),
        ("s3://", "names no bucket"),
    ],
)
def test_unusable_url_is_rejected(url, message, monkeypatch):
    monkeypatch.setattr(fsspec, "filesystem", mock.Mock(side_effect=ImportError))
    with pytest.raises(TfreqError, match=message):
        storage.exists(url)


def test_missing_bucket_and_wrong_credentials_are_reported(minio, monkeypatch):
    with pytest.raises(TfreqError, match=r"Cannot write s3://other/x: .*bucket does not exist"):
        storage.write_bytes("s3://other/x", "")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "wrong", "secret": "wrong"})
    with pytest.raises(TfreqError, match="Cannot read s3://bucket/x: "):
        storage.exists("s3://bucket/x")


def kill_after_first_chunk(server, monkeypatch):
    """Arranges to kill `server` during the next upload, and returns an event that signals it."""
    call_s3 = s3fs.S3FileSystem._call_s3
    killed = threading.Event()

    async def call_and_kill(self, method, *arguments, **options):
        """Sends the request, and kills the server if it was the first chunk."""
        response = await call_s3(self, method, *arguments, **options)
        if method == "upload_part" and not killed.is_set():
            server.kill()
            killed.set()
        return response

    monkeypatch.setattr(stores, "CHUNK_BYTES", MIN_S3_CHUNK_BYTES)
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call_and_kill)
    return killed


def test_outage_raises_in_every_operation_and_keeps_old_content(killable_minio, monkeypatch):
    directory = killable_minio.generate_directory_url()
    path = f"{directory}/file"
    storage.write_bytes(path, "old")
    kill_after_first_chunk(killable_minio, monkeypatch)
    with pytest.raises(TfreqError, match=f"Cannot write {path}: Could not connect"):
        storage.write_bytes(path, bytes(3 * MIN_S3_CHUNK_BYTES))
    for operation in (
        storage.exists,
        storage.is_directory,
        storage.list_names,
        storage.list_files,
        storage.read_bytes,
        storage.remove,
    ):
        with pytest.raises(TfreqError, match=f"{directory}: Could not connect"):
            operation(directory)
    killable_minio.start()
    assert storage.list_files(directory) == [path]
    assert storage.read_bytes(path) == b"old"


def test_write_retries_through_short_outage(minio, monkeypatch):
    killed = kill_after_first_chunk(minio, monkeypatch)
    path = f"{minio.generate_directory_url()}/file"
    content = os.urandom(3 * MIN_S3_CHUNK_BYTES)
    with ThreadPoolExecutor(1) as pool:
        write_future = pool.submit(storage.write_bytes, path, content)
        assert killed.wait(60)
        time.sleep(0.3)
        minio.start()
        write_future.result()
    assert storage.read_bytes(path) == content


def test_large_file_is_transferred_in_bounded_memory(minio, monkeypatch):
    monkeypatch.setattr(stores, "CHUNK_BYTES", MIN_S3_CHUNK_BYTES)
    path = f"{minio.generate_directory_url()}/file"
    block = os.urandom(2**20)
    block_count = 200
    storage.exists(path)  # a new client allocates its service definitions
    tracemalloc.start()
    try:
        with storage.open_for_writing(path) as file:
            file.writelines([block] * block_count)
        with storage.open_for_reading(path) as file:
            assert all(file.read(len(block)) == block for _ in range(block_count))
        with storage.fetch_local_copy(path) as local_path:
            assert os.path.getsize(local_path) == block_count * len(block)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < block_count * len(block) / 2
    finally:
        tracemalloc.stop()
        storage.remove(path)
