"""Detection of Delta, Iceberg and Hudi tables, whose directories also hold deleted rows."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from tfreq.errors import TfreqError
from tfreq.utils import storage

DELTA = "Delta"
ICEBERG = "Iceberg"
HUDI = "Hudi"
DELTA_LOG = "_delta_log"
METADATA_DIRECTORIES = {DELTA_LOG: DELTA, ".hoodie": HUDI}
ICEBERG_METADATA_SUFFIXES = (".metadata.json", ".metadata.json.gz")


def find_tables(paths: Iterable[Path], root: Path) -> dict[Path, str]:
    """Finds the Delta, Iceberg and Hudi tables at or below `root` by their metadata in `paths`.

    Returns:
        A map from each table's directory to its format name.
    """
    formats: dict[Path, str] = {}
    for path in paths:
        parts = path.parts[len(root.parts) :]
        if parts[-2:-1] == ("metadata",) and path.name.endswith(ICEBERG_METADATA_SUFFIXES):
            formats.setdefault(root.joinpath(*parts[:-2]), ICEBERG)
        for name in METADATA_DIRECTORIES.keys() & parts:
            directory = root.joinpath(*parts[: parts.index(name)])
            # A Delta table may also publish the metadata of the other formats (UniForm).
            if formats.get(directory) != DELTA:
                formats[directory] = METADATA_DIRECTORIES[name]
    return formats


def detect_format(directory: Path) -> str | None:
    """Returns "Delta", "Hudi" or "Iceberg" if `directory` has such metadata, and else None."""
    for name, table_format in METADATA_DIRECTORIES.items():
        if storage.is_directory(str(directory / name)):
            return table_format
    metadata_names = storage.list_names(str(directory / "metadata"))
    if any(name.endswith(ICEBERG_METADATA_SUFFIXES) for name in metadata_names):
        return ICEBERG
    return None


def check_supported(directory: Path, table_format: str) -> None:
    """Raises `TfreqError` unless `table_format` is Delta."""
    if table_format != DELTA:
        raise TfreqError(
            f"{directory} is an Apache {table_format} table, which tfreq cannot read: its data "
            "files also hold deleted and overwritten rows. Export the current snapshot to Parquet "
            "files or to a Delta table, or pass it as a data frame."
        )


def raise_partial_table(location: Path, directory: Path, table_format: str) -> NoReturn:
    """Raises `TfreqError` for a `location` that selects only some files of the table `directory`.

    For an Iceberg or Hudi table, the message says instead that the format is not supported.
    """
    check_supported(directory, table_format)
    raise TfreqError(
        f"{location} selects a part of the Delta table {directory}, whose data files also hold "
        "deleted and overwritten rows. Pass the table's directory, and select rows with --where."
    )


def check_outside_table(location: Path, root: Path) -> None:
    """Raises `TfreqError` if `root` is a data file or partition of a Delta, Iceberg or Hudi table.

    Read without the table's metadata, its files would include deleted and overwritten rows.

    Args:
        location: The user's path or glob, for the message.
        root: The file or directory at which the search for data files starts.
    """
    child = root.resolve()
    is_file = root.is_file()
    # The last parent of a URL is its scheme, which is no directory.
    for parent in child.parents[:-1]:
        # Iceberg keeps its data files in the directory `data`.
        if not (is_file or "=" in child.name or child.name == "data"):
            return
        table_format = None
        # The credentials for a store may cover only the prefix that was passed.
        with contextlib.suppress(TfreqError):
            table_format = detect_format(parent)
        if table_format:
            raise_partial_table(location, parent, table_format)
        child = parent
        is_file = False


def find_latest_commit(directory: Path) -> Path:
    """Returns the path of the newest commit file in `_delta_log` of the Delta table `directory`.

    It identifies the current snapshot. Without a commit file, it is the last log file by name.
    """
    names = storage.list_names(str(directory / DELTA_LOG))
    commits = [name for name in names if name.removesuffix(".json").isdigit()]
    return directory / DELTA_LOG / max(commits or names, default="")
