"""Resolves a path, directory or glob to the files that hold the log, and those that are skipped."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfreq.data.log import Split
from tfreq.data.readers.formats import table_formats
from tfreq.data.readers.formats.store_path import StorePath, parse_path
from tfreq.errors import TfreqError

PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt", ".inter", ".dat")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
ARCHIVE_SUFFIX = ".zip"
BINARY_SUFFIXES = (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, ARCHIVE_SUFFIX)
DATA_SUFFIXES = (*BINARY_SUFFIXES, *JSON_SUFFIXES, *DELIMITED_SUFFIXES)
# The file that identifies a directory of prepared data.
PREPARED_MANIFEST_NAME = "prepared.json"

# The event files of MovieLens, RecBole, EB-NeRD and MIND, whose directories have other files too.
EVENT_FILE_PATTERNS = (
    *("u.data", "ratings.dat", "ratings.csv", "*.inter"),
    *("behaviors.parquet", "behaviors.tsv"),
)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("valid", "validation", "val", "dev"), Split.VALID),
    **dict.fromkeys(("test", "testing"), Split.TEST),
}
MARKER_REASON = "they are hidden files or markers"
# A directory may have thousands of markers.
MAX_LISTED_MARKER_COUNT = 6

# For each file, why it is skipped, or None if it is read.
type SkipReasons = dict[Path, str | None]


@dataclasses.dataclass(frozen=True)
class FileListing:
    """The files that a location resolves to.

    Attributes:
        paths: The files to read, in natural order. A Delta table is one entry: its directory.
        skipped: The reason why each other file is not read.
    """

    paths: list[Path]
    skipped: dict[Path, str] = dataclasses.field(default_factory=dict)


def strip_compression_suffix(path: Path) -> Path:
    """Returns `path` without its compression suffix, as `log.csv` for `log.csv.gz`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def get_format_suffix(path: Path) -> str:
    """Returns the lowercase suffix that gives a file's format, as `.csv` for `log.CSV.gz`."""
    return strip_compression_suffix(path).suffix.lower()


def find_files(
    location: str, event_file_patterns: Sequence[str] = EVENT_FILE_PATTERNS
) -> FileListing:
    """Lists the data files of `location`, which is a file, a directory or a glob.

    Args:
        event_file_patterns: Globs for the event files of well-known datasets. In a directory, only
            the files that match the first pattern with a match are read.

    Returns:
        The paths to read, and the reason why each other file is skipped.

    Raises:
        TfreqError: If there is no data file, or `location` selects only a part of a Delta table.
    """
    path = parse_path(location)
    if path.is_dir():
        listing = find_files_in_directory(path, event_file_patterns)
    elif path.exists():
        listing = FileListing([path])
    else:
        listing = _find_matching_files(path)
    if not listing.paths:
        if not listing.skipped and not path.is_dir():
            raise TfreqError(f"{location} does not exist.")
        notes = describe_skipped_files(listing.skipped)
        raise TfreqError(" ".join([f"{location} holds no data file.", *notes]))
    if any(get_format_suffix(data_path) in PARQUET_SUFFIXES for data_path in listing.paths):
        table_formats.check_outside_table(path, path if path.exists() else get_glob_root(path))
    return listing


def find_files_in_directory(
    directory: Path, event_file_patterns: Sequence[str] = EVENT_FILE_PATTERNS
) -> FileListing:
    """Lists the data files below `directory`, and the reason why each other file is skipped.

    Hidden files, empty files, documentation and unknown formats are skipped. A Delta table is one
    entry: its directory.

    Args:
        event_file_patterns: If a file matches one of these, only the files that match the first
            such pattern are read.
    """
    paths = list(list_directory(directory))
    reasons = _get_skip_reasons(paths, directory)
    reasons = _replace_table_files(reasons, table_formats.find_tables(paths, directory), directory)
    candidates = [path for path, reason in reasons.items() if not reason]
    for pattern in event_file_patterns:
        other_paths = [
            path for path in candidates if not strip_compression_suffix(path).match(pattern)
        ]
        if len(other_paths) < len(candidates):
            reasons |= dict.fromkeys(other_paths, f"the dataset's events are in {pattern}")
            return _create_listing(reasons)
    for path in candidates:
        is_spark_part = re.fullmatch(r"part-[-\w]+", strip_compression_suffix(path).name)
        if get_format_suffix(path) not in DATA_SUFFIXES and not is_spark_part and not path.is_dir():
            reasons[path] = "their format is not known"
    return _create_listing(reasons)


def list_directory(directory: Path) -> Iterable[Path]:
    """Lists recursively the local files and subdirectories, or the objects, below `directory`."""
    return directory.iterate_files() if isinstance(directory, StorePath) else directory.rglob("*")


def get_glob_root(pattern: Path) -> Path:
    """Returns the directory above the first component of `pattern` that has a wildcard.

    Without a wildcard, the result is the current directory.
    """
    wildcard_indices = (index for index, part in enumerate(pattern.parts) if glob.has_magic(part))
    return parse_path(Path(*pattern.parts[: next(wildcard_indices, 0)]))


def get_search_root(location: str, path: Path) -> Path:
    """Returns the file or directory at which the search of `location` that found `path` started.

    That is `location` itself or, for a glob, the directory above its first wildcard.
    """
    root = parse_path(location)
    return root if path.is_relative_to(root) else get_glob_root(root)


def describe_skipped_files(skipped: dict[Path, str]) -> list[str]:
    """Returns one message "Not read, because REASON: FILE NAMES." for each reason in `skipped`.

    `skipped` maps a path to its reason. Of hidden and marker files, such as `_SUCCESS`, at most
    `MAX_LISTED_MARKER_COUNT` are named.
    """
    names_by_reason: dict[str, list[str]] = {}
    for path, reason in skipped.items():
        names_by_reason.setdefault(reason, []).append(path.name)
    notes = []
    for reason, names in names_by_reason.items():
        omitted_count = len(names) - MAX_LISTED_MARKER_COUNT
        if reason == MARKER_REASON and omitted_count > 0:
            names[MAX_LISTED_MARKER_COUNT:] = [f"and {omitted_count:,} more"]
        notes.append(f"Not read, because {reason}: {', '.join(names)}.")
    return notes


def infer_splits(paths: list[Path]) -> dict[Path, Split]:
    """Maps each of `paths` to its dataset split, from words such as train, valid and test in it.

    Only the part below the files' common directory is searched. The result is empty unless the
    names give a training split and at least one other.

    Raises:
        TfreqError: If the names give such splits, but some file names none.
    """
    absolute_paths = {path: parse_path(path).absolute() for path in paths}
    root = parse_path(os.path.commonpath([path.parent for path in absolute_paths.values()]))
    splits = {path: _parse_split_name(absolute_paths[path].relative_to(root)) for path in paths}
    named_splits = set(splits.values()) - {Split.NONE}
    if Split.TRAIN not in named_splits or len(named_splits) < 2:
        return {}
    unassigned_names = [path.name for path in paths if splits[path] == Split.NONE]
    if unassigned_names:
        raise TfreqError(
            f"The names of the files in {root} say which split they hold, but not "
            f"{', '.join(unassigned_names)}. Put train, valid or test into every name, or move the "
            "other files out of the directory."
        )
    return splits


def _parse_split_name(relative_path: Path) -> Split:
    """Returns the split that a word such as train, valid or test in `relative_path` names.

    If there are several such words, the last one decides. With none, the result is `Split.NONE`.
    """
    for word in reversed(re.findall("[a-z]+", str(relative_path).lower())):
        if word in SPLIT_NAMES:
            return SPLIT_NAMES[word]
    return Split.NONE


def _is_hidden_or_marker(relative_path: Path) -> bool:
    """Returns whether the name of a file, or of a parent directory, starts with `.`, `_` or `~$`.

    Spark, editors and archivers leave such files beside the data. As in Spark, a directory such as
    `_date=2024-01-31` is a partition, and does not count.
    """
    names = [
        name for name in relative_path.parent.parts if not (name.startswith("_") and "=" in name)
    ]
    names.append(relative_path.name)
    return any(name.startswith((".", "_", "~$")) and name != ".." for name in names)


def _find_matching_files(pattern: Path) -> FileListing:
    """Lists the data files that match the glob `pattern`, or lie in a directory that does.

    Skipped files are listed with their reason. A Delta table is one entry: its directory.

    Raises:
        TfreqError: If `pattern` selects only some data files of a Delta table, or any of an Iceberg
            or Hudi table.
    """
    root = get_glob_root(pattern)
    if isinstance(root, StorePath):
        objects = list(root.iterate_files())
        paths = list(StorePath(pattern).select_matching(objects))
        tables = table_formats.find_tables(objects, root)
    else:
        paths = []
        for match in map(Path, glob.glob(str(pattern), recursive=True)):
            paths += match.rglob("*") if match.is_dir() else [match]
        tables = _find_enclosing_tables(paths, root)
    reasons = _get_skip_reasons(paths, root)
    for directory, selected_paths in _group_by_table(reasons, tables).items():
        data_paths = {path for path in list_directory(directory) if _is_table_data(path, directory)}
        if data_paths.isdisjoint(selected_paths):  # The glob selects other files, such as CSV.
            del tables[directory]
        elif not data_paths.issubset(selected_paths):
            table_formats.raise_partial_table(pattern, directory, tables[directory])
    return _create_listing(_replace_table_files(reasons, tables, root))


def _find_enclosing_tables(paths: list[Path], root: Path) -> dict[Path, str]:
    """Maps each Delta, Iceberg or Hudi directory that contains one of `paths` to its format name.

    Only directories at or below `root` are checked.
    """
    directories: set[Path] = set()
    for parent in {path.parent for path in paths}:
        directories.update(path for path in (parent, *parent.parents) if path.is_relative_to(root))
    formats = {directory: table_formats.detect_format(directory) for directory in directories}
    return {directory: name for directory, name in formats.items() if name}


def _is_table_data(path: Path, directory: Path) -> bool:
    """Returns whether `path` is a Parquet data file of the Delta, Iceberg or Hudi `directory`.

    Hidden files and those in metadata directories, such as `_delta_log`, do not count.
    """
    return get_format_suffix(path) in PARQUET_SUFFIXES and not _is_hidden_or_marker(
        path.relative_to(directory)
    )


def _group_by_table(paths: Iterable[Path], tables: dict[Path, str]) -> dict[Path, list[Path]]:
    """Maps each Delta, Iceberg or Hudi directory in `tables` to the `paths` that it contains.

    A path belongs to its innermost such directory. Paths outside all of them are left out.
    """
    groups: dict[Path, list[Path]] = {}
    if not tables:
        return groups
    for path in paths:
        if directory := next((parent for parent in path.parents if parent in tables), None):
            groups.setdefault(directory, []).append(path)
    return groups


def _replace_table_files(reasons: SkipReasons, tables: dict[Path, str], root: Path) -> SkipReasons:
    """Returns a copy of `reasons` in which each Delta table's directory replaces its files.

    Unrelated files in such a directory are marked as skipped, or removed if they already were.
    Hidden directories are left as they are.

    Args:
        reasons: For each file, why it is skipped, or None if it is read.
        tables: The format name of each table directory at or below `root`.

    Raises:
        TfreqError: If a file belongs to an Iceberg or Hudi table.
    """
    reasons = dict(reasons)
    for directory, paths in _group_by_table(reasons, tables).items():
        if _is_hidden_or_marker(directory.relative_to(root) / "data"):
            continue
        table_formats.check_supported(directory, tables[directory])
        for path in paths:
            if (
                get_format_suffix(path) in PARQUET_SUFFIXES
                or reasons[path]
                or path.suffix == ".bin"
            ):
                del reasons[path]
            else:
                reasons[path] = "they are in the directory of a Delta table, but not in the table"
        reasons[directory if directory.name else directory.absolute()] = None
    return reasons


def _get_skip_reasons(paths: Iterable[Path], root: Path) -> SkipReasons:
    """Maps each regular file among `paths` to why it is not read, or to None if it may hold events.

    Hidden files, empty files, documentation and S3-Rec's item attribute maps are not read. All
    `paths` lie below `root`.
    """
    return {path: _get_skip_reason(path, root) for path in paths if path.is_file()}


def _get_skip_reason(path: Path, root: Path) -> str | None:
    """Returns why the file `path` is not read as an event log, or None if it may be one.

    It is skipped if it is hidden (judged by its path below `root`), empty, a README or license, or
    an S3-Rec item attribute map.
    """
    if _is_hidden_or_marker(path.relative_to(root)):
        return MARKER_REASON
    if not path.stat().st_size:
        return "they are empty"
    if re.fullmatch(r"(readme|licen[cs]e)(\.\w+)?", path.name, re.IGNORECASE):
        return "they are documentation"
    return "they are item tables" if "item2attributes." in path.name.lower() else None


def _create_listing(reasons: SkipReasons) -> FileListing:
    """Returns the paths to read, and a map from each skipped path to the reason it is skipped.

    `reasons` has for each file why it is skipped, or None. All files below a directory with a
    `PREPARED_MANIFEST_NAME` file are skipped too: they are tfreq's own preprocessed shards, and no
    raw log. Both results are in natural sort order, as `part-2` before `part-10`.
    """
    prepared_directories = [path.parent for path in reasons if path.name == PREPARED_MANIFEST_NAME]
    data_paths = []
    skipped = {}
    for path in sorted(reasons, key=_get_natural_sort_key):
        if any(map(path.is_relative_to, prepared_directories)):
            skipped[path] = MARKER_REASON
        elif reason := reasons[path]:
            skipped[path] = reason
        else:
            data_paths.append(path)
    return FileListing(data_paths, skipped)


def _get_natural_sort_key(path: Path) -> str:
    """Returns a key that sorts the numbers in paths by value, as `part-2` before `part-10`."""
    return re.sub(r"\d+", lambda match: match[0].zfill(30), str(path))
