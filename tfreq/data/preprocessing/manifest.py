"""The contents of `prepared.json`, and their keys in format 1."""

import dataclasses
from typing import Any, Literal, Self

from tfreq.data.examples.schema import Schema
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import Split
from tfreq.data.preprocessing.requirements import PreprocessingRequirements

# The stages of prepared data: for the model that is tested, and for its refit.
TESTED = "tested"
REFIT = "refit"
# The order of a stage's stored sample counts.
STORED_SPLITS = Split.TRAIN, Split.VALID, Split.TEST

# Whether a refit trains on all rows, or only on those that are new to the tested model.
type RefitRows = Literal["all", "new"]


@dataclasses.dataclass(frozen=True)
class StageManifest:
    """What describes one stage of prepared data over all partitions.

    Attributes:
        sample_counts: By split.
        summary: Lines that say what was read, dropped and split.
        train_from_window: Whether a training history starts at its user's first training target.
        trained_rows: The rows that a model sees in this stage. The JSON form has no row hashes.
        test_start_time: The time of the oldest test row, if there is one.
        max_staleness_seconds: The largest age of a training sample's count features.
        fingerprint: The checksum of all files of the stage and of the shards.
    """

    sample_counts: dict[Split, int]
    summary: list[str]
    train_from_window: bool
    trained_rows: TrainedRows
    test_start_time: float | None
    max_staleness_seconds: float
    fingerprint: str

    def to_json(self) -> dict[str, Any]:
        """Returns this stage's entry in `prepared.json`, the preprocessed data's manifest.

        A stage is one version of the preprocessed data: `tested` has validation and test splits,
        and `refit` is for further training after the test.
        """
        return {
            "samples": [self.sample_counts[split] for split in STORED_SPLITS],
            "summary": self.summary,
            "train_from_window": self.train_from_window,
            "trained": _serialize_trained_rows(self.trained_rows),
            "test_from": self.test_start_time,
            "horizon": self.max_staleness_seconds,
            "digest": self.fingerprint,
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        """Parses one stage's entry in `prepared.json`, the preprocessed data's manifest.

        A stage is one version of the preprocessed data: `tested` has validation and test splits,
        and `refit` is for further training after the test.
        """
        return cls(
            sample_counts=dict(zip(STORED_SPLITS, entry["samples"], strict=True)),
            summary=entry["summary"],
            train_from_window=entry["train_from_window"],
            trained_rows=_deserialize_trained_rows(entry["trained"]),
            test_start_time=entry["test_from"],
            max_staleness_seconds=entry["horizon"],
            fingerprint=entry["digest"],
        )


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What describes a finished directory of prepared data.

    Attributes:
        settings: The gin text of the settings that the data was prepared with.
        partitions: The indices of the partitions that have rows.
        requirements: What was precomputed for the task.
        refit_rows: The rows of the stage `REFIT`, or None if there is no such stage.
        parent_fingerprint: For a warm start, the result of `compute_parent_fingerprint`.
        decisions: The reader's decisions, as a log has them.
        stages: By `TESTED` or `REFIT`.
        too_few_rows_message: Why there is no stage `TESTED`, if a warm start has too few new rows.
    """

    settings: str
    partitions: list[int]
    requirements: PreprocessingRequirements
    refit_rows: RefitRows | None
    parent_fingerprint: list[Any] | None
    decisions: dict[str, Any]
    stages: dict[str, StageManifest]
    too_few_rows_message: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Returns the manifest's JSON entries for `prepared.json`, without the format version."""
        entries = {
            "settings": self.settings,
            "partitions": self.partitions,
            "needs": {
                "clicks_only": self.requirements.clicks_only,
                "counters": self.requirements.count_mode,
                "negatives": self.requirements.negative_count,
                "sampling": self.requirements.sampling,
            },
            "refit": self.refit_rows,
            "started_from": self.parent_fingerprint,
            "decisions": self.decisions,
            "stages": {name: stage.to_json() for name, stage in self.stages.items()},
        }
        if self.too_few_rows_message:
            entries["too_few_rows"] = self.too_few_rows_message
        return entries

    @classmethod
    def from_json(cls, entries: dict[str, Any]) -> Self:
        """Builds the manifest of a prepared data directory from the entries of `prepared.json`."""
        requirements = entries["needs"]
        stages = entries["stages"]
        return cls(
            settings=entries["settings"],
            partitions=entries["partitions"],
            requirements=PreprocessingRequirements(
                clicks_only=requirements["clicks_only"],
                count_mode=requirements["counters"],
                negative_count=requirements["negatives"],
                sampling=requirements["sampling"],
            ),
            refit_rows=entries["refit"],
            parent_fingerprint=entries["started_from"],
            decisions=entries.get("decisions", {}),
            stages={name: StageManifest.from_json(entry) for name, entry in stages.items()},
            too_few_rows_message=entries.get("too_few_rows"),
        )


def compute_parent_fingerprint(schema: Schema, trained_rows: TrainedRows) -> list[Any]:
    """Returns `[training end time, embedded item count, catalog size]` of a parent model.

    A warm start compares these values to check that the data was prepared for its parent.
    """
    catalog = schema.catalog
    return [trained_rows.get_learned_rows().end_time, catalog.num_embedded, catalog.size]


def _serialize_trained_rows(rows: TrainedRows) -> dict[str, Any]:
    """Converts the record of the rows that a model has trained on to JSON, without row hashes."""
    with_validation = rows.with_validation
    return {
        "until": rows.end_time,
        "log_until": rows.log_end_time,
        "split_after": rows.split_after,
        "refit": rows.is_refit,
        "with_validation": _serialize_trained_rows(with_validation) if with_validation else None,
    }


def _deserialize_trained_rows(entry: dict[str, Any]) -> TrainedRows:
    """Restores the record of the rows that a model has trained on from its JSON `entry`.

    The result has no row hashes, which are stored in another file.
    """
    with_validation = entry["with_validation"]
    return TrainedRows(
        end_time=entry["until"],
        log_end_time=entry["log_until"],
        split_after=entry["split_after"],
        is_refit=entry["refit"],
        with_validation=_deserialize_trained_rows(with_validation) if with_validation else None,
    )
