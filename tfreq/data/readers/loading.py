"""The entry point of the readers: loads any source, from files or in memory, as a log."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfreq.data.features import Scope
from tfreq.data.log import InteractionLog
from tfreq.data.readers import cache, public_datasets, reading
from tfreq.data.readers.demo import generate_demo_log
from tfreq.data.readers.formats import frames
from tfreq.data.readers.formats.files import PREPARED_MANIFEST_NAME, FileListing
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import open_workspace, translate_read_errors
from tfreq.errors import TfreqError
from tfreq.utils import storage

DEMO_DATASET = "demo"
TFDS_PREFIX = "tfds:"
# The value of `Source.path` in the config of a run whose log was a data frame.
FRAME_PATH = "frame:"


def load_log(
    source: Source,
    frame: Any = None,
    optional_scopes: tuple[Scope, ...] = (),
    keep_all_rows: bool = False,
) -> InteractionLog:
    """Reads, parses and cleans the interaction log that the reader settings `source` describe.

    The log may be in files, in a TFDS dataset, the generated demo log, or `frame` (a pandas, Polars
    or Arrow table). A feature without a column gets missing values instead of raising an error if
    its scope (what it describes, such as "user") is in `optional_scopes`.

    `keep_all_rows` is for batch prediction: it keeps rows repeated across files, suspected bots and
    timestamp outliers, and stores each row's index in file order in `rows["row"]`. Without these
    two options, the result for files of at least 1 MiB in total is cached on disk.
    """
    frame = _load_in_memory_table(source, frame)
    if frame is not None:
        frames.check_is_frame(frame, "log")
        return reading.read_frame(frame, source, optional_scopes, keep_all_rows)
    with translate_read_errors(source.path or source.dataset):
        listing, source = public_datasets.resolve_source(source)
    read_log = functools.partial(
        reading.read_files, listing, source, optional_scopes, keep_all_rows
    )
    if optional_scopes or keep_all_rows:
        return read_log()
    return cache.load_or_read(listing, source, read_log)


def is_prepared(path: str | None) -> bool:
    """Returns whether `path` is a directory of sharded training data from `tfreq.prepare`.

    It only tests that the manifest file, `PREPARED_MANIFEST_NAME`, exists there.
    """
    if not path or path.startswith((TFDS_PREFIX, FRAME_PATH)):
        return False
    return storage.exists(storage.join(storage.make_absolute(path), PREPARED_MANIFEST_NAME))


def is_demo(source: Source) -> bool:
    """Returns whether `source` selects the synthetic demo log: dataset "demo" and no path."""
    return source.dataset == DEMO_DATASET and not source.path


@contextlib.contextmanager
def materialize_frame(data: Any, name: str) -> Iterator[str]:
    """Context manager that yields a file path for `data`, which is a path or a data frame.

    A path is yielded as a string. A data frame is written to a temporary Parquet file, which is
    deleted on exit.

    Args:
        name: The name of the caller's argument. Errors show it instead of the temporary path.
    """
    if isinstance(data, str | os.PathLike):
        yield os.fspath(data)
        return
    frames.check_is_frame(data, name)
    display_name = f"the table of {name}"
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/{name}.parquet"
        with open_workspace() as workspace, translate_read_errors(display_name):
            frames.register_frame(workspace.connection, data).write_parquet(path)
        try:
            yield path
        except TfreqError as error:
            raise TfreqError(str(error).replace(path, display_name)) from None


@contextlib.contextmanager
def materialize_source(source: Source, frame: Any, path: str) -> Iterator[Source]:
    """Context manager that yields a `Source` (reader settings) whose log is stored in files.

    Distributed workers can then read it. An in-memory log (`frame`, a TFDS dataset or the demo log)
    is written to `path` as Parquet, and that file is removed on exit. Otherwise `source` is yielded
    unchanged.
    """
    table = _load_in_memory_table(source, frame)
    if table is None:
        yield source
        return
    with materialize_frame(table, "log") as local_path:
        storage.upload(Path(local_path), path)
    try:
        yield dataclasses.replace(source, path=path, dataset=None)
    finally:
        # If the store is unreachable, the original error reports that.
        with contextlib.suppress(TfreqError):
            storage.remove(path)


def compute_source_fingerprint(source: Source) -> str:
    """Computes a digest that detects changes to the log of `source`, without parsing the log.

    It covers the files' sizes and versions, the settings and the reader code. For the demo log and
    a TFDS dataset, it covers no log files and not `source.path`.
    """
    if is_demo(source) or _is_tfds(source):
        return cache.compute_cache_key(FileListing([]), source)
    with translate_read_errors(source.path or source.dataset):
        listing, source = public_datasets.resolve_source(source)
        return cache.compute_cache_key(listing, source)


def _load_in_memory_table(source: Source, frame: Any) -> Any:
    """Returns `frame`, a TFDS dataset or the demo log as a table, or None for a log in files.

    Without `frame`, it raises `TfreqError` if `source.path` names no raw log: if it is "frame:",
    the placeholder path of a run trained on a data frame, or a directory of preprocessed training
    shards from `tfreq.prepare`.
    """
    if frame is not None:
        return frame
    if source.path == FRAME_PATH:
        raise TfreqError(
            "This run was trained on a data frame, which it does not store. Pass the log as --data."
        )
    if source.path and _is_tfds(source):
        from tfreq.data import tfds  # It needs the extra `tfds`.

        return tfds.load_table(source.path.removeprefix(TFDS_PREFIX))
    if is_demo(source):
        return generate_demo_log()
    if is_prepared(source.path):
        raise TfreqError(
            f"{source.path} holds prepared data, which is only for training. Pass the log itself "
            "as --data."
        )
    return None


def _is_tfds(source: Source) -> bool:
    """Returns whether `source.path` has the form `tfds:NAME`, for TensorFlow Datasets."""
    return (source.path or "").startswith(TFDS_PREFIX)
