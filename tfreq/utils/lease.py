"""A lock on an object store: an object that names its holder, who rewrites it periodically.

Every write is conditional on the version that the writer read, so the store rejects one of two
contenders. The clocks of hosts may differ, so a lease counts as expired when an observer sees it
unchanged for `LEASE_SECONDS`.
"""

import contextlib
import fcntl
import hashlib
import posixpath
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tfreq.errors import TfreqError
from tfreq.utils import storage, stores

LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 6
_POLLS_PER_LEASE = 30
_NO_HOLDER = b"nobody"


@contextlib.contextmanager
def acquire_lease(url: str, busy_error: TfreqError) -> Iterator[None]:
    """Context manager that holds an expiring lock (a lease), stored in an object store at `url`.

    A background thread renews it. Meanwhile, each write below the directory of `url` first checks
    that the lease is still held.

    Args:
        url: The URL of the lease object.
        busy_error: The error to raise if another process holds the lease or takes it over.
    """
    lease = _Lease(url, busy_error)
    directory = posixpath.dirname(url)
    local_lock_path = _get_local_lock_path(lease.holder_id)
    with storage.translate_io_errors("write", str(local_lock_path)):
        local_lock_file = local_lock_path.open("wb")
    with local_lock_file:
        fcntl.flock(local_lock_file, fcntl.LOCK_EX)
        try:
            lease.acquire()
        except BaseException:
            local_lock_path.unlink(missing_ok=True)
            raise
        threading.Thread(target=lease.renew_until_released, daemon=True).start()
        storage.lease_checks[directory] = lease.check_held
        try:
            yield
        finally:
            del storage.lease_checks[directory]
            if lease.release():
                local_lock_path.unlink(missing_ok=True)


def _get_local_lock_path(holder_id: bytes) -> Path:
    """Returns the temp file that the lease's holder `holder_id` keeps locked while it is alive.

    Another process on the same machine tests that lock instead of waiting for the lease to expire.
    """
    digest = hashlib.sha256(holder_id).hexdigest()
    return Path(tempfile.gettempdir(), f"tfreq-{digest[:32]}.lock")


class _LeaseRecord(NamedTuple):
    """The state of a lease object. `version` is None if the object does not exist."""

    version: str | None
    holder_id: bytes


class _Lease:
    """One contender for the lease object `url`. It raises `busy_error` if another one holds it."""

    def __init__(self, url: str, busy_error: TfreqError) -> None:
        self.url = url
        self.holder_id = uuid.uuid4().hex.encode()
        self._busy_error = busy_error
        self._renewal_time = 0.0
        self._renewal_lock = threading.Lock()
        self._released = threading.Event()

    def acquire(self) -> None:
        """Acquires the lease if it is free, if its holder has died, or once it has expired.

        It may wait for `LEASE_SECONDS`, and raises `TfreqError` if a live process holds the lease.
        """
        version, holder_id = self._read_record()
        if holder_id != _NO_HOLDER and not self._is_dead_local_process(holder_id):
            version = self._wait_for_expiry(version)
        self._write_claim(version, time.time())

    def check_held(self) -> None:
        """Raises `TfreqError` if another process has taken over this lease (an expiring lock).

        That can happen after an outage. It contacts the object store, and renews the lease, only if
        the last renewal is at least half of `LEASE_SECONDS` old.
        """
        with self._renewal_lock:
            if not self._is_recently_renewed():
                self._renew()

    def renew_until_released(self) -> None:
        """Renews the lease periodically until it is released; runs in a background thread.

        A failed renewal is ignored here, and surfaces in a later `check_held`.
        """
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with self._renewal_lock, contextlib.suppress(TfreqError):
                if not self._released.is_set():
                    self._renew()

    def release(self) -> bool:
        """Stops the renewals, and marks the lease as free if this process still holds it.

        Returns False if the store fails, or is not contacted because renewals have been failing.
        The object is overwritten and not deleted, because a deletion is unconditional and could hit
        a successor's lease.
        """
        self._released.set()
        if not self._is_recently_renewed():
            return False  # the store is probably down, and retries would delay the error
        with self._renewal_lock, contextlib.suppress(TfreqError):
            record = self._read_record()
            if record.holder_id == self.holder_id:
                self._write_conditionally(_NO_HOLDER, record.version)
            return True
        return False

    def _is_recently_renewed(self) -> bool:
        """Returns whether the last renewal is less than half of `LEASE_SECONDS` ago."""
        # This uses the wall clock, because the monotonic one stops while a machine is suspended.
        return 0 <= time.time() - self._renewal_time < LEASE_SECONDS / 2

    def _is_dead_local_process(self, holder_id: bytes) -> bool:
        """Returns whether the lease's holder `holder_id` ran on this machine and has ended.

        It tests the holder's local lock file, and deletes it if it is unlocked. It raises
        `TfreqError` if the holder is alive, and returns False if the file cannot be opened.
        """
        local_lock_path = _get_local_lock_path(holder_id)
        try:
            with local_lock_path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            local_lock_path.unlink()
        except BlockingIOError:
            raise self._busy_error from None
        except OSError:  # it ran on another machine, or as another user
            return False
        return True

    def _wait_for_expiry(self, initial_version: str | None) -> str | None:
        """Polls another holder's lease until it is released or unchanged for `LEASE_SECONDS`.

        Returns the object version to overwrite. It raises `TfreqError` if the lease is renewed or
        taken meanwhile, so that its version differs from `initial_version`.
        """
        print(f"Waiting up to {LEASE_SECONDS:.0f} s for {self.url} to expire", file=sys.stderr)
        for _ in range(_POLLS_PER_LEASE):
            time.sleep(LEASE_SECONDS / _POLLS_PER_LEASE)
            record = self._read_record()
            if record.holder_id == _NO_HOLDER:
                return record.version
            if record.version != initial_version:
                raise self._busy_error
        return initial_version

    def _renew(self) -> None:
        """Extends the lease (an expiring lock) by rewriting its object with the current time.

        It raises `TfreqError` if another process now holds the lease.
        """
        start_time = time.time()
        record = self._read_record()
        if record.holder_id != self.holder_id:
            self._renewal_time = 0.0
            raise self._busy_error
        self._write_claim(record.version, start_time)

    def _write_claim(self, expected_version: str | None, start_time: float) -> None:
        """Claims or renews the lease, by writing this holder's id and `start_time` to its object.

        The write is conditional on the object having `expected_version`. It raises `TfreqError` if
        another process holds the lease afterward.
        """
        # S3's version is a digest of the content, so the content must differ each time.
        self._write_conditionally(b"%s %.6f" % (self.holder_id, start_time), expected_version)
        # A write whose response was lost is retried and then rejected, so only a read can tell.
        if self._read_record().holder_id != self.holder_id:
            raise self._busy_error
        self._renewal_time = start_time

    def _write_conditionally(self, content: bytes, expected_version: str | None) -> None:
        """Writes `content` to the lease object if it has `expected_version`, else does nothing.

        With None, the object must not exist. Any other write failure raises `TfreqError`.
        """
        precondition = stores.build_write_precondition(self.url, expected_version)
        with storage.translate_io_errors("write", self.url):
            try:
                stores.get_client(self.url).pipe_file(self.url, content, **precondition)
            except OSError:
                is_precondition_met = self._read_record().version == expected_version
                if is_precondition_met:
                    raise

    def _read_record(self) -> _LeaseRecord:
        """Returns the lease object's version (None if it is absent) and the id of its holder.

        The version is read first, so a change between the two reads fails the next conditional
        write.
        """
        metadata = storage.get_metadata(self.url)
        if not metadata:
            return _LeaseRecord(version=None, holder_id=_NO_HOLDER)
        holder_id = storage.read_bytes(self.url).partition(b" ")[0]
        return _LeaseRecord(version=stores.get_object_version(metadata), holder_id=holder_id)
