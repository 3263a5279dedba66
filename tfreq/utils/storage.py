"""File operations on a local disk or in an object store, through fsspec.

Writes are atomic. An unreachable store raises `TfreqError`, whereas fsspec's `exists` and `isdir`
would report a missing file.
"""

import contextlib
import json
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import fsspec

from tfreq.errors import TfreqError
from tfreq.utils import atomic_files, stores

PARALLEL_REQUEST_COUNT = 16
join = posixpath.join
# For each leased directory of a store, a function that raises if this process has lost the lease.
lease_checks: dict[str, Callable[[], None]] = {}


def is_local(path: str) -> bool:
    """Returns whether `path` is a local path, as opposed to a URL."""
    return "://" not in path


def make_absolute(path: str) -> str:
    """Returns a local `path` as absolute with `~` expanded, or a URL without a trailing slash."""
    if is_local(path):
        return os.path.abspath(os.path.expanduser(path))
    return path.rstrip("/")


def get_file_system(path: str) -> fsspec.AbstractFileSystem:
    """Returns the fsspec file system that holds `path`."""
    return fsspec.filesystem("file") if is_local(path) else stores.get_client(path)


@contextlib.contextmanager
def translate_io_errors(action: str, path: str, *library_errors: type[Exception]) -> Iterator[None]:
    """Context manager that converts I/O errors to `TfreqError("Cannot <action> <path>: ...")`.

    Args:
        action: The verb for the message, such as `read`.
        path: The path for the message.
        library_errors: Additional classes to convert, for a library that does its own I/O.
    """
    try:
        yield
    except Exception as error:
        if not isinstance(error, (OSError, *library_errors)) and not stores.is_client_error(error):
            raise
        cause = str(error) or type(error).__name__
        if isinstance(error, FileNotFoundError) and not error.errno:
            cause = f"Not found ({cause})"  # a store's client gives only the path
        raise TfreqError(f"Cannot {action} {path}: {cause}") from None


def get_metadata(path: str) -> dict[str, Any] | None:
    """Returns fsspec's metadata of the file or directory `path`, or None if it does not exist."""
    with (
        translate_io_errors("read", path),
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
    ):
        return get_file_system(path).info(path)
    return None


def exists(path: str) -> bool:
    """Returns whether `path` is an existing file or directory."""
    return get_metadata(path) is not None


def is_directory(path: str) -> bool:
    """Returns whether `path` is an existing directory."""
    metadata = get_metadata(path)
    return metadata is not None and metadata["type"] == "directory"


def list_names(directory: str) -> list[str]:
    """Returns the sorted entry names of `directory`, or `[]` if it is not an existing directory.

    The temporary directories of unfinished atomic writes are left out.
    """
    if not is_directory(directory):
        return []
    with translate_io_errors("read", directory):
        paths = [
            path.rstrip("/") for path in get_file_system(directory).ls(directory, detail=False)
        ]
    # A store's web console marks a directory with an object of the directory's own name.
    marker_key = _get_object_key(directory)
    names = {posixpath.basename(path) for path in paths if path != marker_key}
    return sorted(name for name in names if not atomic_files.is_staging_directory(name))


def list_files(directory: str) -> list[str]:
    """Returns the sorted paths or URLs of all files below `directory`, recursively.

    Each starts with `directory` as it was passed. Unfinished atomic writes are left out.
    """
    if not is_local(directory):
        return sorted(list_objects(directory))
    paths = []
    for parent, subdirectory_names, file_names in os.walk(directory, followlinks=True):
        subdirectory_names[:] = [
            name for name in subdirectory_names if not atomic_files.is_staging_directory(name)
        ]
        paths += [join(parent, name) for name in file_names]
    return sorted(paths)


def list_objects(directory: str) -> dict[str, dict[str, Any]]:
    """Maps the URL of each object below an S3 or Cloud Storage `directory` to its metadata."""
    prefix = _get_object_key(directory) + "/"
    with translate_io_errors("read", directory), contextlib.suppress(FileNotFoundError):
        metadata_by_key = stores.get_client(directory).find(directory, detail=True)
        return {
            join(directory, key.removeprefix(prefix)): metadata
            for key, metadata in metadata_by_key.items()
            if key.startswith(prefix) and not key.endswith("/")
        }
    return {}


def _get_object_key(url: str) -> str:
    """Returns `bucket/name` for `scheme://bucket/name/`, as the clients' listings have it."""
    return url.partition("://")[2].rstrip("/")


def create_directory(path: str) -> None:
    """Creates a local directory with its parents. An object store needs no directories."""
    if is_local(path):
        with translate_io_errors("create", path):
            os.makedirs(path or ".", exist_ok=True)


def remove(path: str) -> None:
    """Removes a file, or a directory with its contents, if it exists."""
    with translate_io_errors("remove", path):
        if is_local(path):
            _remove_local_path(path)
            return
        urls = list_files(path) if is_directory(path) else [path]
        _check_leases(path)
        # The client's recursive removal would interpret a name such as run[1] as a glob pattern.
        with ThreadPoolExecutor(PARALLEL_REQUEST_COUNT) as pool:
            list(pool.map(_remove_object, urls))


def _remove_local_path(path: str) -> None:
    """Removes a local file or directory tree, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


def _remove_object(url: str) -> None:
    """Deletes the object store file at `url`, and ignores it if it is already absent.

    A store answers 404 if a retried or concurrent delete came first. If the object still exists
    after a 404, the delete is repeated once.
    """
    try:
        stores.get_client(url).rm_file(url)
    except FileNotFoundError:
        if exists(url):
            stores.get_client(url).rm_file(url)


def _check_leases(url: str) -> None:
    """Raises `TfreqError` if this process has lost its lock (lease) on a directory above `url`."""
    for directory, check_lease in lease_checks.copy().items():
        if url.startswith(join(directory, "")):
            check_lease()


@contextlib.contextmanager
def open_for_reading(path: str) -> Iterator[IO[bytes]]:
    """Context manager that yields the local file or object store URL `path`, open to read bytes."""
    with translate_io_errors("read", path), get_file_system(path).open(path, "rb") as file:
        yield file


@contextlib.contextmanager
def open_for_writing(path: str) -> Iterator[IO[bytes]]:
    """Context manager that yields a binary file, which atomically replaces `path` on success."""
    if is_local(path):
        with stage_file(path) as local_path, local_path.open("wb") as file:
            yield file
        return
    # The temporary file has no name, so a kill leaves no copy of a checkpoint on the disk.
    with translate_io_errors("write", path), tempfile.TemporaryFile() as temporary_file:
        with open(temporary_file.fileno(), "wb", closefd=False) as file:
            yield file
        temporary_file.seek(0)
        upload(Path(f"/dev/fd/{temporary_file.fileno()}"), path)


@contextlib.contextmanager
def stage_file(path: str) -> Iterator[Path]:
    """Context manager that yields a temporary local path, for writing `path` atomically.

    The temporary file replaces `path`, which may be local or an object store URL, if the block
    succeeds. It is for libraries that write only to local paths.
    """
    with translate_io_errors("write", path):
        if is_local(path):
            create_directory(posixpath.dirname(path))
            with atomic_files.stage_local_file(Path(path)) as local_path:
                yield local_path
            return
        with tempfile.TemporaryDirectory(prefix="tfreq-") as temporary_directory:
            local_path = Path(temporary_directory, posixpath.basename(path))
            yield local_path
            upload(local_path, path)


def upload(local_path: Path, path: str) -> None:
    """Copies the file `local_path` atomically to `path`, which may be local too."""
    if is_local(path):
        with stage_file(path) as staged_path:
            shutil.copyfile(local_path, staged_path)
        return
    _check_leases(path)
    # A store shows an object only after its last chunk has arrived.
    with translate_io_errors("write", path):
        stores.get_client(path).put_file(str(local_path), path, chunksize=stores.CHUNK_BYTES)


def write_bytes(path: str, content: bytes | str) -> None:
    """Writes `content` atomically to `path`. A string is encoded as UTF-8."""
    with open_for_writing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def read_bytes(path: str) -> bytes:
    """Returns the contents of the file `path`."""
    with translate_io_errors("read", path):
        return get_file_system(path).cat_file(path)


def write_json(path: str, content: Any) -> None:
    """Writes `content` atomically to `path`, as indented JSON."""
    write_bytes(path, json.dumps(content, indent=2) + "\n")


def read_json(path: str) -> Any:
    """Returns the parsed contents of the JSON file `path`."""
    try:
        return json.loads(read_bytes(path))
    except (json.JSONDecodeError, UnicodeError) as error:
        raise TfreqError(f"{path} is damaged: {error}") from None


def download(url: str, local_path: Path) -> None:
    """Downloads the S3 or Cloud Storage object `url` to `local_path`, creating its directory."""
    with translate_io_errors("read", url):
        local_path.parent.mkdir(parents=True, exist_ok=True)
        stores.get_client(url).get_file(url, str(local_path))


def download_files(directory: str, relative_paths: Iterable[Path], local_directory: Path) -> None:
    """Downloads files below `directory` to the same relative paths below `local_directory`."""

    def download_file(relative_path: Path) -> None:
        """Downloads the object at `relative_path` to the same path below the local directory.

        It raises `TfreqError` if the path contains `..`, which could lead out of that directory.
        """
        url = join(directory, relative_path.as_posix())
        if ".." in relative_path.parts:
            raise TfreqError(f"Cannot read {url}: its name leads out of its directory.")
        download(url, local_directory / relative_path)

    with ThreadPoolExecutor(stores.MAX_PARALLEL_CHUNKS) as pool:
        list(pool.map(download_file, relative_paths))


@contextlib.contextmanager
def fetch_local_copy(path: str) -> Iterator[str]:
    """Context manager that yields a local path with the contents of the file or directory `path`.

    An object store URL is downloaded to a temporary directory, which is deleted on exit. A local
    `path` is yielded unchanged.
    """
    if is_local(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="tfreq-") as temporary_directory:
        local_path = Path(temporary_directory, posixpath.basename(path.rstrip("/")))
        if urls := list_files(path):
            relative_paths = [Path(url.removeprefix(path).lstrip("/")) for url in urls]
            download_files(path, relative_paths, local_path)
        else:
            download(path, local_path)
        yield str(local_path)
