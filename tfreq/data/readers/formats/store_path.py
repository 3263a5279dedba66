"""Represents a URL in an object store as a `Path`, so that the readers need one set of rules.

`UPath` of universal-pathlib does not fit: a remote one is no `Path`, and its `exists` and `is_dir`
report an unreachable store as a missing file.
"""

import functools
import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

from tfreq.utils import storage, stores

# `Path` collapses the two slashes after a scheme, so this matches any number of them.
_SCHEME_PATTERN = re.compile(rf"^({'|'.join(stores.EXTRAS_BY_SCHEME)}):/+")


def parse_path(location: str | os.PathLike[str]) -> Path:
    """Returns a `StorePath` for a URL, and otherwise a local `Path` with `~` expanded.

    A `StorePath` is a `Path` in an object store, such as S3. An unsupported URL raises an error.
    """
    text = os.fspath(location)
    if _SCHEME_PATTERN.match(text) or not storage.is_local(text):
        stores.get_client(_restore_slashes(text))  # raises for an unsupported URL
        return StorePath(text)
    return Path(text).expanduser()


def create_scratch_path(path: Path, scratch_directory: Path) -> Path:
    """Returns an unused path below `scratch_directory` with the file name of `path`."""
    return Path(tempfile.mkdtemp(dir=scratch_directory), path.name)


def _restore_slashes(url: str) -> str:
    """Returns `url` with exactly two slashes after its scheme."""
    return _SCHEME_PATTERN.sub(r"\1://", url)


class _ObjectMetadata(NamedTuple):
    """The picklable part of fsspec's metadata. `kind` is `file` or `directory`."""

    kind: str
    size: int
    version: str

    @classmethod
    def from_fsspec(cls, metadata: dict[str, Any]) -> "_ObjectMetadata":
        """Extracts an object's type, size and version from fsspec's `info` or `find` entry."""
        return cls(metadata["type"], metadata["size"], stores.get_object_version(metadata))


class StorePath(PosixPath):
    """The path of an object or a directory in a store. It requests its metadata at most once.

    Of the methods of `Path` that access files, only those that are overridden here work.
    """

    def __str__(self) -> str:
        return _restore_slashes(super().__str__())

    def __eq__(self, other: object) -> bool:
        """Also equals the plain `Path` of the URL, which the readers build from a table's name."""
        return isinstance(other, Path) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(Path(*self.parts))

    def __reduce__(self) -> tuple[Any, ...]:
        """Includes the cached metadata, so that a Spark worker does not request it again."""
        return StorePath, self.parts, vars(self)

    @functools.cached_property
    def _metadata(self) -> _ObjectMetadata | None:
        """The type, size and version of the object-store entry at this path, or None if absent."""
        metadata = storage.get_metadata(str(self))
        return _ObjectMetadata.from_fsspec(metadata) if metadata else None

    @property
    def scheme(self) -> str:
        """The URL scheme, such as `s3`."""
        return self.parts[0].removesuffix(":")

    @property
    def version(self) -> str | None:
        """The object's ETag or generation, or None if it does not exist."""
        return self._metadata.version if self._metadata else None

    def exists(self, **_: Any) -> bool:
        """Returns whether the store has an object or a directory at this path."""
        return self._metadata is not None

    def is_dir(self, **_: Any) -> bool:
        """Returns whether this path is a directory: a prefix of objects in the object store."""
        return self._metadata is not None and self._metadata.kind == "directory"

    def is_file(self, **_: Any) -> bool:
        """Returns whether the store has an object at this path."""
        return self._metadata is not None and self._metadata.kind == "file"

    def stat(self, **_: Any) -> os.stat_result:
        """Returns a stat result in which only `st_size` is set, or raises `FileNotFoundError`."""
        if self._metadata is None:
            raise FileNotFoundError("It does not exist.")
        return os.stat_result((0, 0, 0, 0, 0, 0, self._metadata.size, 0, 0, 0))

    def absolute(self) -> "StorePath":
        """Returns this path, because a URL is always absolute."""
        return self

    def resolve(self, strict: bool = False) -> "StorePath":
        """Returns this path, because an object store has no symlinks. `strict` is ignored."""
        return self

    def iterate_files(self) -> Iterator["StorePath"]:
        """Yields all objects below this directory, with their metadata from a single listing."""
        for url, metadata in storage.list_objects(str(self)).items():
            path = StorePath(url)
            path._metadata = _ObjectMetadata.from_fsspec(metadata)
            yield path

    def select_matching(self, paths: Iterable[Path]) -> Iterator[Path]:
        """Yields the `paths` that match this path as a glob, or lie in a directory that does."""
        pattern = re.compile(glob.translate(str(self), recursive=True))
        for path in paths:
            if any(pattern.match(str(prefix)) for prefix in (path, *path.parents)):
                yield path

    def download_to_scratch(self, scratch_directory: Path) -> Path:
        """Downloads the object to an unused path below `scratch_directory`, and returns that."""
        local_path = create_scratch_path(self, scratch_directory)
        storage.download(str(self), local_path)
        return local_path
