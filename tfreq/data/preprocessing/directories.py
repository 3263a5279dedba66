"""The directories and files of prepared data. docs/scale.md describes the format."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfreq.data.array_files import Arrays, read_arrays, write_arrays
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.schema_files import read_schema, write_schema
from tfreq.data.examples.splitters import SplitAssignment
from tfreq.data.log import InteractionLog
from tfreq.data.log_files import read_log, write_log
from tfreq.data.preprocessing.manifest import Manifest
from tfreq.data.preprocessing.row_keys import SHARD_COUNT, build_row_keys, get_shard_indices
from tfreq.data.preprocessing.user_subsets import concat_logs, select_users
from tfreq.data.readers.formats.files import PREPARED_MANIFEST_NAME
from tfreq.errors import TfreqError
from tfreq.utils import storage

FORMAT_VERSION = 1
ALL_SHARDS = range(SHARD_COUNT)
# The random numbers of preprocessing, which no run's seed changes.
PREPROCESSING_RANDOM = StatelessRandom(seed=0, epoch=2**31 + 1)

# The stored columns of a stage that hold its assignment.
SPLIT_COLUMN = "assigned"
VOCABULARY_MASK_COLUMN = "known"
# The column of row keys. It is not stored, because it follows from a row's position.
KEY_COLUMN = "key"

_SHARD_DIRECTORY = "shards"
_SCHEMA_DIRECTORY = "vocabularies"
_SCHEMA_FILE = "vocabularies.json"


@dataclasses.dataclass(frozen=True)
class PreparedDirectory:
    """A directory of prepared data: its manifest, and the shards with the rows of its log."""

    path: str

    def get_path(self, *names: str) -> str:
        """Returns the path of the preprocessed data directory, joined with the parts `names`."""
        return storage.join(self.path, *names)

    def initialize(self) -> None:
        """Clears the directory, and marks it as unfinished.

        Prepared data is a log that was preprocessed to files ahead of training.

        Raises:
            TfreqError: Unless the directory is new, is empty, or holds unfinished prepared data.
        """
        names = {name for name in storage.list_names(self.path) if not name.startswith(".")}
        if PREPARED_MANIFEST_NAME in names and "stages" in self._read_manifest_entries():
            raise TfreqError(f"{self.path} already holds prepared data. Choose another --out.")
        if names and PREPARED_MANIFEST_NAME not in names:
            raise TfreqError(f"{self.path} holds other files. Choose a new directory as --out.")
        for name in names - {PREPARED_MANIFEST_NAME}:
            storage.remove(self.get_path(name))
        self._write_manifest_entries({})

    def write_manifest(self, manifest: Manifest) -> None:
        """Writes `manifest`, which marks the directory as finished."""
        self._write_manifest_entries(manifest.to_json())

    def read_manifest(self) -> Manifest:
        """Reads the manifest, and raises if the directory is unfinished."""
        entries = self._read_manifest_entries()
        if "stages" not in entries:
            raise TfreqError(f"The preparation of {self.path} is not finished. Run it again.")
        return Manifest.from_json(entries)

    def write_partition(self, partition: int, log: InteractionLog) -> int:
        """Writes one partition (subset of users) as shard files, and returns their checksum.

        Users are distributed in the order of their row counts, so that all shards are alike.
        """
        user_count = len(log.users)
        order = np.argsort(np.bincount(log.rows["user"], minlength=user_count), kind="stable")
        user_shards = np.empty(user_count, "int8")
        user_shards[order] = np.resize([*ALL_SHARDS, *reversed(ALL_SHARDS)], user_count)
        checksums = [
            write_log(
                self._get_shard_path(partition, shard), select_users(log, user_shards == shard)
            )
            for shard in ALL_SHARDS
        ]
        return combine_checksums(checksums)

    def read_partition(self, partition: int, shards: Sequence[int] = ALL_SHARDS) -> InteractionLog:
        """Reads `shards` of one partition as one log, and adds a unique row id as `KEY_COLUMN`."""
        logs = []
        for shard in shards:
            log = read_log(self._get_shard_path(partition, shard))
            log.rows[KEY_COLUMN] = build_row_keys(partition, shard, len(log))
            logs.append(log)
        return concat_logs(logs)

    def _get_shard_path(self, partition: int, shard: int) -> str:
        """Returns the path of the file with the rows of one shard."""
        return self.get_path(_SHARD_DIRECTORY, _format_shard_name(partition, shard))

    def _write_manifest_entries(self, entries: dict[str, Any]) -> None:
        """Writes the format version and `entries` to the manifest's file."""
        storage.write_json(
            self.get_path(PREPARED_MANIFEST_NAME), {"format_version": FORMAT_VERSION, **entries}
        )

    def _read_manifest_entries(self) -> dict[str, Any]:
        """Reads the manifest's file, and raises if it has another format version."""
        entries = storage.read_json(self.get_path(PREPARED_MANIFEST_NAME))
        if entries.get("format_version") != FORMAT_VERSION:
            raise TfreqError(
                f"{self.path} has format version {entries.get('format_version')}, and this tfreq "
                f"reads version {FORMAT_VERSION}. Upgrade tfreq."
            )
        return entries


@dataclasses.dataclass(frozen=True)
class StageDirectory:
    """The subdirectory of one stage, with its schema and with more columns for each shard."""

    parent: PreparedDirectory
    name: str

    def get_path(self, name: str) -> str:
        """Returns the path of the file or directory `name` in this stage's directory.

        A stage is one version of the preprocessed data: `tested` has validation and test splits,
        and `refit` is for further training after the test.
        """
        return self.parent.get_path(self.name, name)

    def write_columns(self, partition: int, columns: Arrays) -> int:
        """Overwrites a partition's per-row columns, one file per shard, and returns their checksum.

        These are the derived columns, such as splits and count features, that belong to this stage
        (`tested` or `refit`). A stage is one version of the preprocessed data: `tested` has
        validation and test splits, and `refit` is for further training after the test.

        Args:
            columns: Each has an entry for every row of the partition. `KEY_COLUMN` is required.
        """
        boundaries = np.searchsorted(get_shard_indices(columns[KEY_COLUMN]), range(SHARD_COUNT + 1))
        checksums = []
        for shard in ALL_SHARDS:
            rows = slice(boundaries[shard], boundaries[shard + 1])
            arrays = {name: column[rows] for name, column in columns.items() if name != KEY_COLUMN}
            path = self.get_path(_format_shard_name(partition, shard))
            checksums.append(write_arrays(path, arrays))
        return combine_checksums(checksums)

    def write_assignment(
        self, partition: int, log: InteractionLog, assignment: SplitAssignment
    ) -> int:
        """Writes each log row's split, and whether vocabularies are fitted on it, for a partition.

        It replaces any columns that were stored for the partition, and returns the checksum of the
        files.
        """
        columns = {
            KEY_COLUMN: log.rows[KEY_COLUMN],
            SPLIT_COLUMN: assignment.splits,
            VOCABULARY_MASK_COLUMN: assignment.vocabulary_mask,
        }
        return self.write_columns(partition, columns)

    def read_columns(self, partition: int, shards: Sequence[int] = ALL_SHARDS) -> Arrays:
        """Reads the derived per-row columns, such as splits, for `shards` of one partition.

        Returns arrays by name, with a unique row id added as `KEY_COLUMN`. A shard is a separately
        readable part of a partition (subset of users).
        """
        shard_columns = []
        for shard in shards:
            arrays, _ = read_arrays(self.get_path(_format_shard_name(partition, shard)))
            arrays[KEY_COLUMN] = build_row_keys(partition, shard, len(arrays[SPLIT_COLUMN]))
            shard_columns.append(arrays)
        # Each shard's array is released as soon as it has been copied.
        return {
            name: np.concatenate([arrays.pop(name) for arrays in shard_columns])
            for name in list(shard_columns[0])
        }

    def read_partition(
        self, partition: int, shards: Sequence[int] = ALL_SHARDS
    ) -> tuple[InteractionLog, SplitAssignment]:
        """Returns the log of `shards` of one partition, and the split assignment of its rows.

        The log includes the derived columns, such as count features, of this stage (`tested` or
        `refit`). A stage is one version of the preprocessed data: `tested` has validation and test
        splits, and `refit` is for further training after the test.
        """
        log = self.parent.read_partition(partition, shards)
        log.rows |= self.read_columns(partition, shards)
        return log, get_stored_assignment(log.rows)

    def read_encoded_partition(self, partition: int) -> tuple[EncodedLog, SplitAssignment]:
        """Returns one partition's log, encoded with the stored schema, and its split assignment."""
        log, assignment = self.read_partition(partition)
        return EncodedLog.from_log(log, self.read_schema(), align_ids=True), assignment

    def write_schema(self, schema: Schema) -> int:
        """Writes the item catalog and the vocabularies, and returns the checksum of their files."""
        directory = self.get_path(_SCHEMA_DIRECTORY)
        storage.write_json(self.get_path(_SCHEMA_FILE), write_schema(schema, directory))
        paths = storage.list_files(directory)
        return combine_checksums([zlib.crc32(storage.read_bytes(path)) for path in paths])

    def read_schema(self) -> Schema:
        """Reads the item catalog and the feature encoders from this stage's directory.

        A stage is one version of the preprocessed data: `tested` has validation and test splits,
        and `refit` is for further training after the test.
        """
        entries = storage.read_json(self.get_path(_SCHEMA_FILE))
        return read_schema(entries, self.get_path(_SCHEMA_DIRECTORY))


def get_stored_assignment(
    columns: Mapping[str, np.ndarray], train_from_window: bool = False
) -> SplitAssignment:
    """Builds a `SplitAssignment` from a partition's stored per-row `columns`, without copying.

    It uses `SPLIT_COLUMN` and `VOCABULARY_MASK_COLUMN`, and has an empty description.
    `train_from_window` says whether a training history starts at its user's first training target.
    """
    return SplitAssignment(
        columns[SPLIT_COLUMN], columns[VOCABULARY_MASK_COLUMN], "", train_from_window
    )


def combine_checksums(checksums: Sequence[int]) -> int:
    """Returns one CRC-32 for a sequence of them."""
    return zlib.crc32(np.array(checksums, "<u4").tobytes())


def _format_shard_name(partition: int, shard: int) -> str:
    """Returns the file name of one shard."""
    return f"{partition:05}-{shard}.arrays"
