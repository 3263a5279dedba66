"""Atomic checkpoints: a kill, a full disk or an object store cannot leave one half written.

Each checkpoint writes its arrays to a file with a new name. It then replaces `state.json`, which
names that file, in one operation. Only then are the previous checkpoint's files removed.
"""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfreq.errors import TfreqError
from tfreq.metrics.scores import Metrics
from tfreq.tensors.large_tables import read_chunks, write_chunks
from tfreq.utils import storage

STATE_FILE_NAME = "state.json"

# Converts a stored chunk of rows to the current layout, given the shape of its variable.
type ArrayConverter = Callable[[np.ndarray, tuple[int, ...]], np.ndarray]


@dataclasses.dataclass
class TrainingState:
    """The progress of training, which a checkpoint stores in `state.json`.

    Attributes:
        fingerprints: Fingerprints of what the run started with, such as its `data`, by name.
        epoch: The number of finished epochs.
        step: The number of finished steps of the current epoch.
        loss_sum: The summed loss of those steps.
        best_epoch: The epoch with the best validation score, counted from 1.
        best_score: That epoch's score.
        history: The metrics of each finished epoch.
        elapsed_seconds: The training time so far, over all resumed processes.
        timed_samples: The number of samples in the steps that `timed_seconds` covers.
        timed_seconds: The time in training steps, without compilation and checkpoints.
        latest_file_name: The name of the file with all variables, the optimizer's included.
        best_file_name: The name of the file with the averaged weights of the best epoch.
        finished_partitions: The number of finished partitions of the current epoch.
        partition_start_step: The step at which the current partition started.
    """

    fingerprints: dict[str, str]
    epoch: int = 0
    step: int = 0
    loss_sum: float = 0.0
    best_epoch: int = 0
    best_score: float | None = None
    history: list[Metrics] = dataclasses.field(default_factory=list)
    elapsed_seconds: float = 0.0
    timed_samples: float = 0.0
    timed_seconds: float = 0.0
    latest_file_name: str | None = None
    best_file_name: str | None = None
    finished_partitions: int = 0
    partition_start_step: int = 0

    def to_json(self) -> dict[str, Any]:
        """Returns the training progress as the dict that a checkpoint stores in `state.json`.

        Its keys are part of the run directory's file format.
        """
        return {
            "identity": self.fingerprints,
            "epoch": self.epoch,
            "step": self.step,
            "loss_sum": self.loss_sum,
            "best_epoch": self.best_epoch,
            "best_score": self.best_score,
            "history": self.history,
            "seconds": self.elapsed_seconds,
            "timed_samples": self.timed_samples,
            "timed_seconds": self.timed_seconds,
            "latest": self.latest_file_name,
            "best": self.best_file_name,
            "round": self.finished_partitions,
            "round_start": self.partition_start_step,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Creates the training progress from the content of a checkpoint's `state.json`.

        The keys `round` and `round_start`, the position among an epoch's data partitions, default
        to 0.
        """
        return cls(
            fingerprints=content["identity"],
            epoch=content["epoch"],
            step=content["step"],
            loss_sum=content["loss_sum"],
            best_epoch=content["best_epoch"],
            best_score=content["best_score"],
            history=content["history"],
            elapsed_seconds=content["seconds"],
            timed_samples=content["timed_samples"],
            timed_seconds=content["timed_seconds"],
            latest_file_name=content["latest"],
            best_file_name=content["best"],
            finished_partitions=content.get("round", 0),
            partition_start_step=content.get("round_start", 0),
        )


class Checkpoints:
    """Reads and writes the checkpoints in one directory.

    Args:
        directory: A local path or an object store URL.
        is_chief: Whether this process writes. On all other workers, writing does nothing.
        convert_array: Applied to every array that is read, for checkpoints of older formats.
    """

    def __init__(
        self,
        directory: str,
        is_chief: bool,
        convert_array: ArrayConverter | None = None,
    ) -> None:
        self.directory = directory
        self.is_chief = is_chief
        self._convert_array = convert_array
        self._state_path = storage.join(directory, STATE_FILE_NAME)

    def read_state(self) -> TrainingState | None:
        """Returns the latest checkpoint's training progress, such as its epoch and best score.

        Returns None if there is no checkpoint.
        """
        if not storage.exists(self._state_path):
            return None
        return TrainingState.from_json(storage.read_json(self._state_path))

    def save(self, state: TrainingState, variables: Sequence[tf.Variable]) -> None:
        """Writes `variables` and `state` as a checkpoint, and removes the previous checkpoint.

        It sets `state.latest_file_name`, and keeps the file of the best weights. Only the chief
        worker writes.
        """
        state.latest_file_name = f"state-{state.epoch}-{state.step}.arrays"
        if not self.is_chief:
            return
        self.write_arrays(state.latest_file_name, variables)
        storage.write_json(self._state_path, state.to_json())
        referenced_names = {STATE_FILE_NAME, state.latest_file_name, state.best_file_name}
        for name in set(storage.list_names(self.directory)) - referenced_names:
            path = storage.join(self.directory, name)
            if not storage.is_directory(path):
                storage.remove(path)

    def write_arrays(self, name: str, variables: Sequence[tf.Variable]) -> None:
        """Writes `variables` to the file `name` in the checkpoint directory, on the chief only.

        The file has a `.npy` record for each chunk of a variable's rows, and then a CRC-32.
        """
        if not self.is_chief:
            return
        checksum = 0
        with storage.open_for_writing(storage.join(self.directory, name)) as file:
            for variable in variables:
                for chunk in read_chunks(variable):
                    values = np.asarray(chunk)
                    checksum = zlib.crc32(values.tobytes(), checksum)
                    np.save(file, values)
            np.save(file, checksum)

    def read_arrays(self, name: str, variables_by_replica: Sequence[Sequence[tf.Variable]]) -> None:
        """Assigns the arrays of the checkpoint file `name` to the variables of every local replica.

        Raises:
            TfreqError: If the file is truncated or its checksum differs.
        """
        path = storage.join(self.directory, name)
        with storage.open_for_reading(path) as file:
            reader = _RecordReader(file, path, self._convert_array)
            for copies in zip(*variables_by_replica, strict=True):
                write_chunks(copies, reader.read_chunks(copies[0].shape))
            reader.verify_checksum()


class _RecordReader:
    """Reads the `.npy` records of an open checkpoint file, and accumulates their checksum."""

    def __init__(self, file: Any, path: str, convert_array: ArrayConverter | None) -> None:
        self._file = file
        self._path = path
        self._convert_array = convert_array
        self._checksum = 0

    def read_chunks(self, shape: tf.TensorShape) -> Iterator[tf.Tensor]:
        """Yields the next variable of the checkpoint file, as tensors of consecutive rows.

        It reads `.npy` records until they cover all rows of `shape`, and adds each to the checksum.
        """
        remaining_row_count = shape[0] if shape.rank else 1
        while True:
            values = self._read_record()
            self._checksum = zlib.crc32(values.tobytes(), self._checksum)
            remaining_row_count -= len(np.atleast_1d(values))
            if self._convert_array:
                values = self._convert_array(values, tuple(shape))
            yield tf.constant(values)
            if remaining_row_count <= 0:
                return

    def verify_checksum(self) -> None:
        """Raises `TfreqError` unless the next record is the checksum of all previous ones."""
        if self._read_record() != self._checksum:
            raise TfreqError(f"{self._path} is corrupt: its checksum differs.")

    def _read_record(self) -> np.ndarray:
        """Reads one `.npy` record, and raises `TfreqError` if it is malformed."""
        try:
            return np.lib.format.read_array(self._file)
        except (ValueError, EOFError) as error:
            raise TfreqError(f"{self._path} is corrupt: {error}") from None
