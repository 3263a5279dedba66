"""An exclusive lock on a directory: a file lock on a disk, or a lease in an object store."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from tfreq.errors import TfreqError
from tfreq.utils import atomic_files, storage
from tfreq.utils.lease import acquire_lease

LOCK_FILE = ".lock"


@contextlib.contextmanager
def lock_directory(directory: str, option: str = "--out") -> Iterator[None]:
    """Context manager that creates `directory`, and holds an exclusive inter-process lock on it.

    Args:
        directory: A local directory, or the URL of one in an object store.
        option: The flag that selects `directory`, for the error message.

    Raises:
        TfreqError: If another process holds the lock.
    """
    storage.create_directory(directory)
    lock_path = storage.join(directory, LOCK_FILE)
    busy_error = TfreqError(
        f"Another run is using {directory}. Wait for it, or choose another {option}."
    )
    acquire_lock = _acquire_file_lock if storage.is_local(directory) else acquire_lease
    with acquire_lock(lock_path, busy_error):
        yield


@contextlib.contextmanager
def _acquire_file_lock(path: str, busy_error: TfreqError) -> Iterator[None]:
    """Context manager that holds an exclusive `flock` on the file `path`, or raises `busy_error`.

    Once locked, it removes the temporary files of interrupted writes below the file's directory.
    """
    with storage.translate_io_errors("write", path):
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy_error from None
        atomic_files.remove_staging_directories(os.path.dirname(path))
        yield
    finally:
        os.close(descriptor)
