"""Runs the preprocessing job on stored partitions, for all stages of a directory."""

import dataclasses
from typing import NamedTuple

from tfreq.data.examples.schema import Schema
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.preprocessing.manifest import (
    REFIT,
    TESTED,
    Manifest,
    RefitRows,
    compute_parent_fingerprint,
)
from tfreq.data.preprocessing.partitioned_id_coverage import check_partitioned_id_coverage
from tfreq.data.preprocessing.settings import Data
from tfreq.data.preprocessing.stored_partitions import StoredPartitions
from tfreq.errors import TooFewRowsError


class ParentVocabulary(NamedTuple):
    """What preprocessing needs of a warm start's parent: its ids, and the rows it has seen."""

    schema: Schema
    trained_rows: TrainedRows


def write_stages(
    partitions: StoredPartitions,
    data: Data,
    *,
    settings: str,
    parent: ParentVocabulary | None,
    split_after: float | None,
    refit_rows: RefitRows | None,
) -> Manifest:
    """Writes the prepared data for training and testing, and for the refit. Returns the manifest.

    These are the stages `TESTED` and `REFIT`, each with its own splits and vocabularies. If a warm
    start has too few new rows (an empty split, or under `MIN_UPDATE_TEST_SAMPLES` test samples),
    only a refit stage with all rows is written. The run then trains nothing, and only refreshes its
    parent's counts. A refit is further training after the test, with no held-out rows. The parent's
    counts are its item statistics, such as popularity.

    Args:
        settings: The gin text to store in the manifest.
        split_after: Without a parent, only the rows after this time are split.
        refit_rows: None writes no refit stage.
    """
    context = partitions.context
    job = data.create_job(partitions, context.requirements.clicks_only)
    manifest = Manifest(
        settings=settings,
        partitions=context.partitions,
        requirements=context.requirements,
        refit_rows=refit_rows,
        parent_fingerprint=None,
        decisions=partitions.decisions,
        stages={},
    )
    if parent is None:
        tested = job.prepare_training(split_after=split_after, check_sizes=True)
    else:
        _report_id_coverage(partitions, parent)
        fingerprint = compute_parent_fingerprint(parent.schema, parent.trained_rows)
        manifest = dataclasses.replace(manifest, parent_fingerprint=fingerprint)
        parent_rows = parent.trained_rows.get_learned_rows()
        try:
            tested = job.prepare_training(parent.schema, parent_rows=parent_rows, check_sizes=True)
        except TooFewRowsError as error:
            refit = job.prepare_refit(parent.schema, parent_rows, all_rows=True)
            manifest.stages[REFIT] = refit.manifest
            return dataclasses.replace(manifest, refit_rows="all", too_few_rows_message=str(error))
    manifest.stages[TESTED] = tested.manifest
    if refit_rows:
        tested_rows = tested.manifest.trained_rows
        refit = job.prepare_refit(tested.schema, tested_rows, all_rows=refit_rows == "all")
        manifest.stages[REFIT] = refit.manifest
    return manifest


def _report_id_coverage(partitions: StoredPartitions, parent: ParentVocabulary) -> None:
    """Logs the fractions of item ids and feature values that a warm start's `parent` lacks.

    Raises `TfreqError` if the log's item ids appear to have another format than the parent model's.
    """
    context = partitions.context
    coverage = check_partitioned_id_coverage(
        context.executor,
        context.directory.read_partition,
        context.partitions,
        parent.schema,
        parent.trained_rows,
    )
    context.log_info("\n".join(coverage.lines))
