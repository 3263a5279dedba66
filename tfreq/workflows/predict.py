"""Batch prediction for a log that fits into memory, which is a single partition."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tfreq.data.examples.id_coverage import check_id_coverage, check_id_format
from tfreq.data.features import Scope
from tfreq.data.id_normalization import resolve_id_aliases
from tfreq.data.inputs import TRAINING_ONLY_SCOPES
from tfreq.data.log import InteractionLog
from tfreq.data.readers.formats.opening import is_prediction_file
from tfreq.data.readers.loading import load_log, materialize_frame
from tfreq.data.readers.reading import adapt_source_to_candidates
from tfreq.data.readers.rules.time_outliers import drop_time_outliers
from tfreq.data.readers.source import Source
from tfreq.data.time_range import TimeHistogram, find_activity_end
from tfreq.errors import TfreqError
from tfreq.retrieval.brute_force import check_k
from tfreq.serving.batch_job import PredictionOptions
from tfreq.serving.batch_prediction import extend_catalog, predict_partition
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.options import Table
from tfreq.workflows.prediction_time import choose_now, find_previous_time, parse_now


def predict(
    run: FinishedRun, k: int, candidates: Table = None, now: Any = None
) -> Iterator[pa.Table]:
    """Reads the log of `run` into memory, and yields its predictions as chunks of a table.

    A next-item model recommends `k` items to each user, and rejects `candidates`. A click model
    scores each row of the log, or each (user, item) pair of `candidates`. `now` is the request
    timestamp for recommendations and `candidates`, by default just after the end of the log.
    """
    now = parse_now(run, now)
    if run.trained.task.retrieves:
        if candidates is not None:
            raise TfreqError(
                "Candidates are for click models. This is a next-item model, which ranks all items."
            )
        check_k(k)
        log = _read_log(run, optional_scopes=("request",), scores_each_row=False)
        if (times := log.rows.get("time")) is not None:
            end_time = find_activity_end(TimeHistogram.from_times(times))
            now = choose_now(now, end_time, find_previous_time(times, end_time))
    elif candidates is None:
        log = _read_log(run, optional_scopes=(), scores_each_row=True)
    else:
        log = _read_log(run, ("user", "request", "candidate"), scores_each_row=False)

    trained = extend_catalog(run.trained, log)
    candidate_log = None
    if candidates is not None:
        candidate_log = _read_candidates(run, candidates, log_users=log.users)
        trained = extend_catalog(trained, candidate_log)
    options = create_prediction_options(run, k, now)
    return predict_partition(trained, log, options, run.console, candidate_log)


def create_prediction_options(run: FinishedRun, k: int, now: float | None) -> PredictionOptions:
    """Bundles the list length `k` and the request time `now` with the run's task and batch size."""
    return PredictionOptions(
        k=k,
        now=now,
        task_settings=run.config.task_settings,
        batch_size=run.config.training.batch_size,
    )


def get_source_overrides(run: FinishedRun, keep_repeats: bool) -> dict[str, Any]:
    """Returns the `Source` fields to change when a log is read for prediction, not for training.

    Rare users and items are not filtered out. Duplicate log rows are kept with `keep_repeats`, and
    a next-item model also keeps the users that look like crawlers. A run from an older release may
    add overrides for its format. The target condition is not read, and the value column only if
    it is in the item table.
    """
    settings: dict[str, Any] = {"min_user_events": 0, "min_item_events": 0}
    settings["target"] = None
    if run.trained.schema.catalog.values is None:
        settings["value"] = None
    if run.source.target:  # The condition may have turned off the label column.
        settings["columns"] = run.source.configured_columns or None
    if keep_repeats:
        settings |= {"repeats": "keep", "stated": [*run.source.stated, "repeats"]}
    if run.trained.task.retrieves:  # A placeholder user gets one list, not one for each row.
        settings["crawlers"] = "keep"
    return {**settings, **run.directory.read_format().prediction_source_settings}


def _read_log(
    run: FinishedRun, optional_scopes: tuple[Scope, ...], scores_each_row: bool
) -> InteractionLog:
    """Reads the interaction log of `run` for prediction, and prints a summary.

    Each log row records its row number in the input files.

    Args:
        run: The run, with the source of the log.
        optional_scopes: Feature scopes, such as `user`, whose columns the log may lack.
        scores_each_row: Whether every log row needs a prediction, so that duplicate rows and rows
            with outlier timestamps are kept.
    """
    overrides = get_source_overrides(run, keep_repeats=scores_each_row)
    log = run.read_log(optional_scopes, numbered=True, **overrides)
    if not scores_each_row:
        drop_time_outliers(log, run.source)
    run.console.log_info(*log.describe())
    return log


def _read_candidates(run: FinishedRun, candidates: Table, log_users: pa.Array) -> InteractionLog:
    """Reads the table `candidates` of (user, item) pairs to score as a log, with no row dropped.

    It has the format of the log of `run`, or of a prediction file. It raises `TfreqError` if its
    ids are formatted differently from `log_users`, the log's user ids, or from the model's items.
    """
    optional_scopes: tuple[Scope, ...] = ("item", "event", "user", *TRAINING_ONLY_SCOPES)
    with materialize_frame(candidates, "candidates") as path:
        source = Source(
            path,
            features=run.source.features,
            item_table=run.source.item_table,
            item_table_time=run.source.item_table_time,
            user_table=run.source.user_table,
            repeats="keep",
            row_pairs="separate",
            crawlers="keep",
        )
        if is_prediction_file(path):
            optional_scopes += ("request", "candidate")
        else:
            source = adapt_source_to_candidates(_copy_file_format(run.source, source))
        log = load_log(source, optional_scopes=optional_scopes, keep_all_rows=True)
    user_row_counts = np.bincount(log.rows["user"], minlength=len(log.users))
    users = resolve_id_aliases(log.users, log_users)
    try:
        check_id_format(users, user_row_counts, log_users, "user", "the log")
        coverage = check_id_coverage(log, run.trained.schema, trained_rows=None)
    except TfreqError as error:
        raise TfreqError(f"In --candidates: {error}") from None
    run.console.log_info("Candidates:", *coverage.lines, *log.describe())
    return log


def _copy_file_format(template: Source, source: Source) -> Source:
    """Returns `source` with the CSV dialect, the time format and the column roles of `template`."""
    return dataclasses.replace(
        source,
        encoding=template.encoding,
        quote=template.quote,
        escape=template.escape,
        time_format=template.time_format,
        year=template.year,
        columns=template.configured_columns,
    )
