"""The copy of the log that the first step keeps for the later ones. Spark's workers import this."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from tfreq.data.array_files import read_arrays, write_arrays
from tfreq.data.log import InteractionLog
from tfreq.data.log_files import read_log, write_log
from tfreq.data.preprocessing.partitioning import Partitioner
from tfreq.data.preprocessing.spark import open_executor
from tfreq.data.preprocessing.user_subsets import concat_logs, select_users
from tfreq.data.readers.loading import (
    compute_source_fingerprint,
    is_prepared,
    load_log,
    materialize_source,
)
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError
from tfreq.utils import storage

LOG_FILE = "log.arrays"
TIMES_DIRECTORY = "times"
METADATA_FILE = "survey.json"


class StreamingOptions(NamedTuple):
    """The options `--spark` and `--partitions`."""

    spark: str | None
    partitions: int | None


@dataclasses.dataclass(frozen=True)
class LogSnapshot:
    """The files beside the splits of ExampleGen's artifact, whose URI is `path`."""

    path: str

    def capture(self, source: Source, streaming: StreamingOptions | None) -> InteractionLog:
        """Reads the log of `source`, stores a copy for the later pipeline steps, and returns it.

        With `streaming`, the copy has only a sample of the users. The timestamps of all log rows
        and a fingerprint of the files are always stored. A directory of shards from `tfreq.prepare`
        raises `TfreqError`.
        """
        if is_prepared(source.path):
            raise TfreqError(
                f"{source.path} holds prepared data. Give the pipeline the log itself, with "
                "--stream or --spark, because it splits anew for each candidate."
            )
        metadata = {"streaming": streaming, "fingerprint": compute_source_fingerprint(source)}
        if streaming:
            log = self._sample_users(source, streaming)
        else:
            log = load_log(source)
            self._write_times(0, log)
        write_log(storage.join(self.path, LOG_FILE), log)
        storage.write_json(storage.join(self.path, METADATA_FILE), metadata)
        return log

    def read_log(self) -> InteractionLog:
        """Reads the pipeline's stored copy of the log, which is a sample of users if streamed."""
        return read_log(storage.join(self.path, LOG_FILE))

    def read_streaming_options(self) -> StreamingOptions | None:
        """Reads the `--spark` and `--partitions` options that the log was read with.

        It returns None if the log was read into memory, and not streamed.
        """
        options = storage.read_json(storage.join(self.path, METADATA_FILE))["streaming"]
        return StreamingOptions(*options) if options else None

    def count_rows_after(self, time: float | None) -> int:
        """Counts the rows of the whole log that are newer than `time`. None gives 0.

        A log without timestamps gives 0 too.
        """
        if time is None:
            return 0
        directory = storage.join(self.path, TIMES_DIRECTORY)
        row_count = 0
        for name in storage.list_names(directory):
            if name.endswith(".arrays"):
                arrays, _ = read_arrays(storage.join(directory, name))
                row_count += int(np.sum(arrays["time"] > time))
        return row_count

    def check_unchanged(self, source: Source) -> None:
        """Raises `TfreqError` if the files of `source` have changed since ExampleGen read them."""
        metadata = storage.read_json(storage.join(self.path, METADATA_FILE))
        if compute_source_fingerprint(source) != metadata["fingerprint"]:
            raise TfreqError("The log has changed since it was checked. Run the pipeline again.")

    def _sample_users(self, source: Source, streaming: StreamingOptions) -> InteractionLog:
        """Reads the log by partition, and returns the rows of about one partition's worth of users.

        They are sampled evenly from all partitions, and include the item table's features. The
        timestamps of all log rows are stored on the way.
        """
        with (
            materialize_source(source, None, storage.join(self.path, "log.parquet")) as file_source,
            open_executor(streaming.spark) as executor,
        ):
            partitioner = Partitioner(executor, file_source, streaming.partitions)
            partitioning = partitioner.partitioning
            sample_partition = functools.partial(
                self._sample_partition, partitioning.partition_count
            )
            log_metadata, samples = partitioner.apply(sample_partition)
        log = concat_logs(list(samples.values()))
        item_log = partitioning.add_item_table(log_metadata, log.items)
        features = log.features | item_log.features
        return dataclasses.replace(
            log,
            items=item_log.items,
            features={feature: features[feature] for feature in partitioning.plan.features},
            side_table_features=[*log.side_table_features, *item_log.side_table_features],
            blank_fraction=log_metadata.blank_fraction,
        )

    def _sample_partition(
        self, partition_count: int, partition: int, log: InteractionLog
    ) -> InteractionLog:
        """Stores a partition's timestamps, and returns the log rows of a sample of its users.

        The sample has every `partition_count`-th user of `log`, which is that partition.
        """
        self._write_times(partition, log)
        return select_users(log, np.arange(len(log.users)) % partition_count == 0)

    def _write_times(self, partition: int, log: InteractionLog) -> None:
        """Stores the timestamps of `log`, if it has any, in a file for this `partition`.

        Later steps count the log rows that are newer than a model's training data from these files.
        """
        if "time" in log.rows:
            path = storage.join(self.path, TIMES_DIRECTORY, f"{partition}.arrays")
            write_arrays(path, {"time": log.rows["time"]})
