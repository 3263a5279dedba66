"""Atomic writes on a local disk: a file is written to a hidden directory, and then renamed."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_STAGING_SUFFIX = ".unfinished"


@contextlib.contextmanager
def stage_local_file(path: Path) -> Iterator[Path]:
    """Context manager that yields a temporary path, for writing the local file `path` atomically.

    The temporary file replaces `path` if the block succeeds. Two attempts of one Spark task may
    write the same file concurrently. The first to finish removes the temporary files of all
    attempts, and the others then succeed without effect.
    """
    staging_directory = path.parent / f".{path.name}{_STAGING_SUFFIX}"
    attempt_directory = staging_directory / os.urandom(4).hex()
    attempt_directory.mkdir(parents=True)
    temporary_path = attempt_directory / path.name
    try:
        yield temporary_path
        try:
            _sync_to_disk(temporary_path)
            temporary_path.replace(path)
        except FileNotFoundError:
            is_superseded = not attempt_directory.exists() and path.is_file()
            if not is_superseded:
                raise
        shutil.rmtree(staging_directory, ignore_errors=True)
    finally:
        shutil.rmtree(attempt_directory, ignore_errors=True)
        with contextlib.suppress(OSError):  # another attempt is still writing
            staging_directory.rmdir()


def is_staging_directory(name: str) -> bool:
    """Returns whether `name` has the form `.*.unfinished`, of an atomic write's temp directory."""
    return name.startswith(".") and name.endswith(_STAGING_SUFFIX)


def remove_staging_directories(directory: str) -> None:
    """Removes the `.*.unfinished` directories that killed atomic writes left below `directory`.

    No process may be writing below `directory` during the call.
    """
    for parent, subdirectory_names, _ in os.walk(directory):
        for name in filter(is_staging_directory, subdirectory_names):
            shutil.rmtree(Path(parent, name), ignore_errors=True)


def _sync_to_disk(path: Path) -> None:
    """Flushes the contents of the file `path` from the operating system's cache to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
