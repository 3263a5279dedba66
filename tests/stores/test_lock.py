"""Only one process at a time holds a directory's lock, on a disk and in an object store."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfreq import TfreqError
from tfreq.utils import lease, storage
from tfreq.utils.lock import lock_directory


def assert_is_locked(directory):
    """Asserts that an attempt to lock `directory` is rejected."""
    with pytest.raises(TfreqError, match="Another run is using"), lock_directory(directory):
        pass


def test_local_lock_is_exclusive_and_ignores_stale_file(tmp_path):
    storage.write_bytes(f"{tmp_path}/.lock", "left by a run that was killed")
    with lock_directory(str(tmp_path)):
        assert_is_locked(str(tmp_path))


def test_contender_does_not_wait_for_holder_on_same_machine(remote_directory, capsys):
    for _ in range(2):
        with lock_directory(remote_directory):
            assert_is_locked(remote_directory)
    assert "Waiting" not in capsys.readouterr().err


def test_contender_detects_renewal_by_holder_on_other_machine(minio, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3)
    monkeypatch.setattr(lease._Lease, "_is_dead_local_process", lambda *_: False)
    directory = minio.generate_directory_url()
    with lock_directory(directory):
        assert_is_locked(directory)


@pytest.mark.parametrize("initial_content", [None, "killed-elsewhere 1", "nobody"])
def test_exactly_one_of_two_contenders_acquires_lease(initial_content, minio, monkeypatch):
    lease_url = f"{minio.generate_directory_url()}/.lock"
    write_claim = lease._Lease._write_claim
    barrier = threading.Barrier(2, timeout=60)
    write_lock = threading.Lock()

    def write_claims_sequentially(*arguments):
        """Waits until both contenders have read the lease as free, and then writes in turn."""
        barrier.wait()
        with write_lock:
            write_claim(*arguments)

    def try_acquire(contender):
        """Returns whether `contender` acquires the lease."""
        with contextlib.suppress(TfreqError):
            contender.acquire()
            return True
        return False

    if initial_content:
        storage.write_bytes(lease_url, initial_content)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    monkeypatch.setattr(lease._Lease, "_write_claim", write_claims_sequentially)
    contenders = [lease._Lease(lease_url, TfreqError("busy")) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(try_acquire, contenders)) == [False, True]


def test_superseded_holder_cannot_write_or_remove(minio, monkeypatch):
    directory = minio.generate_directory_url()
    path = f"{directory}/file"
    with lock_directory(directory):
        storage.write_bytes(path, "old")
        storage.write_bytes(f"{directory}/.lock", "successor 1")
        monkeypatch.setattr(lease, "LEASE_SECONDS", 0.02)
        time.sleep(0.02)
        with pytest.raises(TfreqError, match="Another run is using"):
            storage.write_bytes(path, "new")
        with pytest.raises(TfreqError, match="Another run is using"):
            storage.remove(path)
    assert storage.read_bytes(path) == b"old"
    assert storage.read_bytes(f"{directory}/.lock") == b"successor 1"


def test_lease_sends_preconditions_to_cloud_storage(gcs):
    log_offset = len(gcs.log_path.read_text())
    directory = gcs.generate_directory_url()
    with lock_directory(directory):
        generation = storage.get_metadata(f"{directory}/.lock")["generation"]
    requests = gcs.log_path.read_text()[log_offset:]
    assert "ifGenerationMatch=0" in requests
    assert f"ifGenerationMatch={generation}" in requests
