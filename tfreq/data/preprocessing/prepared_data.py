"""Prepared data, as training reads it."""

import dataclasses
from collections.abc import Sequence
from typing import override

import numpy as np

from tfreq.data.examples.datasets import build_dataset, format_subsampling_note, replace_users
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.recency import POPULARITY_HALF_LIVES
from tfreq.data.examples.recent_samples import build_recent_samples
from tfreq.data.examples.samples import CountTables, Dataset, Samples
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.splitters import SplitAssignment
from tfreq.data.log import InteractionLog, Split
from tfreq.data.log_files import read_log
from tfreq.data.preprocessing import stage_totals
from tfreq.data.preprocessing.directories import (
    PreparedDirectory,
    StageDirectory,
    get_stored_assignment,
)
from tfreq.data.preprocessing.manifest import TESTED, StageManifest
from tfreq.data.preprocessing.row_keys import SHARD_COUNT
from tfreq.data.preprocessing.user_sample import SAMPLE_FILE
from tfreq.errors import TooFewRowsError
from tfreq.utils.runtime import trim_heaps


class PreparedData:
    """A finished directory of prepared data, opened for reading."""

    def __init__(self, path: str) -> None:
        self.directory = PreparedDirectory(path)
        self.manifest = self.directory.read_manifest()

    def read_sample(self, stage: str = TESTED) -> InteractionLog:
        """Reads the log of the subset of users that is kept in memory for validation and testing.

        `stage` is `TESTED` or `REFIT`. The log has no features from an item table. A stage is one
        version of the preprocessed data: `tested` has validation and test splits, and `refit` is
        for further training after the test.
        """
        return read_log(StageDirectory(self.directory, stage).get_path(SAMPLE_FILE))

    def load_dataset(self, stage: str, max_eval_samples: int) -> "ShardedDataset":
        """Loads the dataset of `stage`, which is `TESTED` or `REFIT`.

        It holds a subset of the users in memory for evaluation, and reads training samples from the
        shards on demand. A stage is one version of the preprocessed data: `tested` has validation
        and test splits, and `refit` is for further training after the test.

        Raises:
            TooFewRowsError: If the stage is absent, because a warm start had too few new rows.
        """
        if stage not in self.manifest.stages:
            raise TooFewRowsError(self.manifest.too_few_rows_message)
        manifest = self.manifest.stages[stage]
        directory = StageDirectory(self.directory, stage)
        totals_path = directory.get_path(stage_totals.TOTALS_FILE)
        totals = stage_totals.read_totals(totals_path, manifest.trained_rows)
        encoded, assignment = _encode_rows(
            self.read_sample(stage), directory.read_schema(), manifest
        )
        sample = build_dataset(encoded, assignment, totals.trained_rows, max_eval_samples)
        item_totals = totals.item_totals
        return ShardedDataset(
            schema=sample.schema,
            events=sample.events,
            events_end=sample.events_end,
            impressions=sample.impressions,
            splits=sample.splits,
            popularity=item_totals.pop(stage_totals.POPULARITY),
            in_training=item_totals.pop(stage_totals.VOCABULARY_ROWS) > 0,
            in_log=item_totals.pop(stage_totals.ALL_ROWS) > 0,
            repeat_fraction=sample.repeat_fraction,
            train_event_mask=sample.train_event_mask,
            train_impression_mask=sample.train_impression_mask,
            trained_rows=sample.trained_rows,
            test_start_time=manifest.test_start_time,
            summary=[*manifest.summary, *_describe_subsampling(sample, manifest)],
            count_tables=CountTables(totals.count_tables, manifest.max_staleness_seconds),
            recent_samples=build_recent_samples(encoded, assignment, manifest.test_start_time),
            directory=directory,
            manifest=manifest,
            partitions=self.manifest.partitions,
            item_totals=item_totals,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardedDataset(Dataset):
    """A dataset that holds a sample of the users, and reads its training samples from shards.

    Attributes:
        directory, manifest: Those of the stage.
        partitions: The indices under which the partitions are stored.
        item_totals: The totals of each item that are no attribute of `Dataset`, by stored name.
    """

    directory: StageDirectory
    manifest: StageManifest
    partitions: Sequence[int]
    item_totals: dict[str, np.ndarray]

    @property
    @override
    def partition_count(self) -> int:
        """The number of stored partitions."""
        return len(self.partitions)

    @property
    @override
    def shard_count(self) -> int:
        """The number of shards that each partition is stored as."""
        return SHARD_COUNT

    @override
    def read_partition(self, index: int, shards: Sequence[int]) -> Dataset:
        """Returns a dataset with only the training samples in `shards` of the partition `index`."""
        log, _ = self.directory.read_partition(self.partitions[index], shards)
        trim_heaps()  # each of these steps takes several times the memory of its result
        encoded, assignment = _encode_rows(log, self.schema, self.manifest)
        trim_heaps()
        return replace_users(self, encoded, assignment)

    @override
    def count_samples(self, split: Split, usable_samples: Samples | None = None) -> int:
        """Counts the training samples of all partitions, or the held-out samples in memory.

        `usable_samples`, if given, is counted instead of a held-out split, and ignored for
        training.
        """
        if split == Split.TRAIN:
            return self.manifest.sample_counts[split]
        return super().count_samples(split, usable_samples)

    @override
    def count_training_clicks(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the stored clicks and impressions of each item index in the training samples."""
        return self.item_totals[stage_totals.CLICKS], self.item_totals[stage_totals.IMPRESSIONS]

    @property
    @override
    def provenance(self) -> dict[str, str]:
        """The entry `prepared_data` of the run's metrics report: the data files' checksum."""
        return {"prepared_data": self.compute_fingerprint()}

    @override
    def compute_fingerprint(self) -> str:
        """Returns the checksum of this dataset's prepared files, as the manifest stores it."""
        return self.manifest.fingerprint

    @override
    def _count_recent_events(self, event_times: np.ndarray) -> dict[float, np.ndarray]:
        """Returns the stored time-decayed event counts of each item index, by half-life.

        A half-life is a fraction of the training period. `event_times` is unused.
        """
        return {
            half_life: self.item_totals[stage_totals.format_recent_total_name(half_life)]
            for half_life in POPULARITY_HALF_LIVES
        }


def _describe_subsampling(sample: Dataset, manifest: StageManifest) -> list[str]:
    """Returns a summary line for each held-out split of which `sample` has only a subset."""
    return [
        format_subsampling_note(split, sample.count_samples(split), manifest.sample_counts[split])
        for split in (Split.VALID, Split.TEST)
        if sample.count_samples(split) < manifest.sample_counts[split]
    ]


def _encode_rows(
    log: InteractionLog, schema: Schema, manifest: StageManifest
) -> tuple[EncodedLog, SplitAssignment]:
    """Encodes a stored `log` with `schema`, and returns it with its stored split assignment.

    The item features are removed from `log` in place, because the catalog already has them.
    """
    # The catalog has the items' attributes, and the rows say which of them they may read.
    log.features = {
        feature: column for feature, column in log.features.items() if feature.scope != "item"
    }
    assignment = get_stored_assignment(log.rows, manifest.train_from_window)
    return EncodedLog.from_log(log, schema, align_ids=True), assignment
