"""A disk cache of parsed logs, keyed by a digest of their files, settings and reader code."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tfreq.data import log_files
from tfreq.data.log import Column, InteractionLog
from tfreq.data.readers.formats import files, table_formats
from tfreq.data.readers.formats.files import FileListing
from tfreq.data.readers.formats.store_path import StorePath, parse_path
from tfreq.data.readers.layouts.nested import EBNERD_HISTORY_FILE
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError

# Smaller input is parsed about as fast as its cache entry is loaded.
MIN_CACHED_BYTES = 2**20
# All of `tfreq.data`, because the readers also use the modules beside their package.
READER_CODE_DIRECTORY = Path(__file__).parents[1]


def get_cache_directory() -> Path:
    """Returns the directory of tfreq's disk cache: `$TFREQ_CACHE`, or else `~/.cache/tfreq`."""
    return Path(os.environ.get("TFREQ_CACHE", "~/.cache/tfreq")).expanduser()


def load_or_read(
    listing: FileListing, source: Source, read_log: Callable[[], InteractionLog]
) -> InteractionLog:
    """Returns the parsed log from the disk cache, or calls `read_log` and caches its result.

    Files smaller than `MIN_CACHED_BYTES` (1 MiB) in total bypass the cache. A corrupt entry is a
    cache miss, and a failed write is ignored. Only the latest entry of each data path is kept, so
    the cache does not grow with every edit.
    """
    if sum(map(_get_size_in_bytes, listing.paths)) < MIN_CACHED_BYTES:
        return read_log()
    location = str(parse_path(source.path).resolve()) if source.path else None
    directory = get_cache_directory() / _compute_digest(location, listing.paths[0].resolve())
    entry_path = directory / f"{compute_cache_key(listing, source)}.arrays"
    with contextlib.suppress(TfreqError):  # The entry is absent or corrupt.
        return _load_cached_log(entry_path)
    log = read_log()
    with contextlib.suppress(TfreqError):  # A full or read-only disk only costs time.
        shutil.rmtree(directory, ignore_errors=True)
        log_files.write_log(str(entry_path), log, compression="lz4")
    return log


def compute_cache_key(listing: FileListing, source: Source) -> str:
    """Computes a digest of everything that determines the log parsed from `listing`.

    It covers the path, size and modification time or version of each log file and side table, the
    skipped files, the settings of `source` except `path`, and the source code of `tfreq.data`.
    """
    side_paths = [parse_path(path) for path in (source.item_table, source.user_table) if path]
    side_paths += dict.fromkeys(path.with_name(EBNERD_HISTORY_FILE) for path in listing.paths)
    versions = [_get_file_version(path) for path in (*listing.paths, *side_paths)]
    code = [path.read_bytes() for path in sorted(READER_CODE_DIRECTORY.rglob("*.py"))]
    settings = dataclasses.replace(source, path=None)
    return _compute_digest(settings, versions, listing.skipped, code)


def _load_cached_log(path: Path) -> InteractionLog:
    """Reads the log in the cache file `path`, with writable arrays like a newly parsed log."""
    log = log_files.read_log(str(path))
    for name, array in log.rows.items():
        log.rows[name] = np.require(array, requirements="W")
    for feature, column in log.features.items():
        log.features[feature] = Column(column.values, np.require(column.codes, requirements="W"))
    return log


def _compute_digest(*values: object) -> str:
    """Returns a short hexadecimal digest of the `repr` of `values`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def _get_size_in_bytes(path: Path) -> int:
    """Returns the size of the file `path`, or the total of a directory's (Delta table's) files."""
    file_paths = files.list_directory(path) if path.is_dir() else [path]
    return sum(file_path.stat().st_size for file_path in file_paths if file_path.is_file())


def _get_file_version(path: Path) -> object:
    """Returns a tuple that changes when the file `path` changes, or None if it does not exist.

    It holds the path, the size, and either the object store's version or the local mtime and ctime.
    For a directory, which is a Delta table, it describes the latest commit file.
    """
    if path.is_dir():
        path = table_formats.find_latest_commit(path)
    if not path.exists():
        return None
    status = path.stat()
    if isinstance(path, StorePath):
        return str(path), status.st_size, path.version
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
