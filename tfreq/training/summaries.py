"""TensorBoard summaries of each epoch's metrics."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf

from tfreq.metrics.scores import Metrics
from tfreq.utils import storage

# Writes the metrics of one epoch, given the epoch's number.
type SummaryWriter = Callable[[int, Metrics], None]


@contextlib.contextmanager
def open_summary_writer(directory: str, is_chief: bool) -> Iterator[SummaryWriter]:
    """Context manager that yields a function that logs an epoch's metrics for TensorBoard.

    All epochs go to one event file in `directory`, because TensorBoard reads files in the order of
    their names, and would read epoch 10 before epoch 9. An object store cannot append, so the file
    is written locally and uploaded whole after each epoch. Only the chief worker writes.
    """
    translate_errors = functools.partial(
        storage.translate_io_errors, "write", directory, tf.errors.OpError
    )

    def write_metrics(epoch: int, metrics: Metrics) -> None:
        """Writes the `metrics` of `epoch` that are not None as TensorBoard scalars.

        It flushes the event file, and uploads it if the directory is in an object store.
        """
        with translate_errors(), writer.as_default(step=epoch):  # flushes on exit
            for name, value in metrics.items():
                if value is not None:
                    prefix = "train" if name == "loss" else "valid"
                    tf.summary.scalar(f"{prefix}/{name}", value)
        for path in Path(staging_directory).iterdir():
            storage.upload(path, storage.join(directory, path.name))

    with tempfile.TemporaryDirectory() as staging_directory:
        local_directory = directory if storage.is_local(directory) else staging_directory
        with translate_errors():
            if is_chief:
                writer = tf.summary.create_file_writer(local_directory)
            else:
                writer = tf.summary.create_noop_writer()
        try:
            yield write_metrics
        finally:
            with contextlib.suppress(tf.errors.OpError):  # every epoch is already flushed
                writer.close()
