"""Batch prediction for a log of any size, one partition at a time, locally or on Spark."""

import contextlib
import dataclasses
import functools
import importlib
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.inputs import LIVE_COUNTS
from tfreq.data.log import InteractionLog, RowRole
from tfreq.data.log_files import read_log, write_log
from tfreq.data.preprocessing.directories import PreparedDirectory
from tfreq.data.preprocessing.executors import Executor
from tfreq.data.preprocessing.partitioned_id_coverage import check_partitioned_id_coverage
from tfreq.data.preprocessing.partitioning import Partitioner
from tfreq.data.preprocessing.spark import open_executor
from tfreq.data.readers.formats.store_path import parse_path
from tfreq.data.readers.loading import materialize_source
from tfreq.data.readers.planning import ReadPlan
from tfreq.data.readers.rules import time_outliers
from tfreq.data.readers.source import Source
from tfreq.data.readers.writing import write_tables
from tfreq.data.time_range import TimeHistogram, TimeRange, find_activity_end
from tfreq.errors import TfreqError
from tfreq.retrieval.brute_force import check_k
from tfreq.serving.batch_job import PredictionOptions
from tfreq.serving.batch_prediction import add_missing_features, extend_catalog, predict_partition
from tfreq.serving.task_serving import get_optional_inputs
from tfreq.utils import storage
from tfreq.utils.console import Console
from tfreq.utils.lock import lock_directory
from tfreq.workflows import partition_statistics
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.options import Table
from tfreq.workflows.partition_statistics import PartitionedLog
from tfreq.workflows.predict import create_prediction_options, get_source_overrides
from tfreq.workflows.prediction_time import choose_now, find_previous_time, parse_now

# Spark's name for the file that is written last. Its readers skip names that begin with "_".
SUCCESS_FILE = "_SUCCESS"
SCRATCH_DIRECTORY = "_tfreq_unfinished"

# TensorFlow uses all cores for one partition, so concurrent partitions would only take memory.
_INFERENCE_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True)
class PartitionedJob:
    """Where a partitioned prediction runs, and where it writes.

    Attributes:
        output_directory: Gets one Parquet file for each partition.
        spark_master: The URL of a Spark master, or None for this machine.
        partition_count: The number of partitions, or None to derive it from the size of the log.
        model_name: The name of a custom model class, if the user passed one to `load`. A Spark
            worker imports it. A model name that only the run stores causes no import.
    """

    output_directory: str
    spark_master: str | None
    partition_count: int | None
    model_name: str | None


@dataclasses.dataclass(frozen=True)
class _PartitionWriter:
    """Predicts for one partition and writes its file. Spark sends it to the workers."""

    load_model: Callable[[], TrainedModel]
    read_partition: Callable[[int], InteractionLog]
    options: PredictionOptions
    live_counts_directory: str | None
    output_directory: str

    def write_predictions(self, index: int) -> int:
        """Writes the predictions for the partition `index`, and returns their row count.

        A partition with only history events, and no log row that can be a prediction target, gives
        0 and no file.
        """
        log = self.read_partition(index)
        if not log.get_role_mask(RowRole.TARGET).any():
            return 0
        if self.live_counts_directory:
            log.rows["live"] = partition_statistics.read_live_counts(
                self.live_counts_directory, index
            )
        path = parse_path(storage.join(self.output_directory, f"part-{index:05}.parquet"))
        with _INFERENCE_LOCK:
            trained = self.load_model()
            log = add_missing_features(log, trained.schema.features)
            tables = predict_partition(trained, log, self.options, Console(quiet=True))
            return write_tables(tables, path)


def predict_in_partitions(
    run: FinishedRun, frame: Table, k: int, now: Any, job: PartitionedJob
) -> int:
    """Writes the predictions for the log of `run` as Parquet files, and returns their row count.

    Args:
        run: The run, with the source of the log.
        frame: The log, if it is a data frame.
        k, now: As for `Model.predict`.
        job: Where the prediction runs, and where it writes.
    """
    check_k(k)
    now = parse_now(run, now)
    output_directory = storage.make_absolute(job.output_directory)
    scratch = PreparedDirectory(storage.join(output_directory, SCRATCH_DIRECTORY))
    with (
        _write_atomically(output_directory),
        materialize_source(
            _create_prediction_source(run), frame, scratch.get_path("log.parquet")
        ) as source,
        open_executor(job.spark_master) as executor,
    ):
        partitioner = Partitioner(executor, source, job.partition_count, numbered=True)
        plan = partitioner.partitioning.plan
        run.check_labels(plan.role_columns.keys())
        summary, histograms = partitioner.apply(functools.partial(_store_partition, scratch))
        indices = list(histograms)
        histogram = TimeHistogram.merge(histograms.values())
        kept_range = TimeRange()
        if run.trained.task.retrieves and histogram.row_count:
            kept_range = time_outliers.find_kept_range(histogram, source)
            time_outliers.check_outlier_count(histogram, kept_range)
            summary.dropped_row_counts |= time_outliers.count_outliers(histogram, kept_range)
            end_time = find_activity_end(histogram.select_range(kept_range))
            previous_time = _find_previous_time(executor, scratch, indices, end_time)
            now = choose_now(now, end_time, previous_time)
        coverage = check_partitioned_id_coverage(
            executor, scratch.read_partition, indices, run.trained.schema, run.trained.rows
        )
        run.console.log_info(*coverage.lines, *summary.describe())

        read_partition = functools.partial(_read_partition, scratch, kept_range)
        log = PartitionedLog(read_partition, indices, run.trained.schema.catalog.ids)
        live_counts_directory = None
        if _needs_live_counts(run.trained, plan):
            live_counts_directory = scratch.get_path("live")
            partition_statistics.write_live_counts(executor, log, live_counts_directory)
        item_log = partition_statistics.collect_item_log(executor, log, plan)
        writer = _PartitionWriter(
            load_model=_create_model_loader(run, job, item_log, scratch),
            read_partition=read_partition,
            options=create_prediction_options(run, k, now),
            live_counts_directory=live_counts_directory,
            output_directory=output_directory,
        )
        return sum(executor.map_tasks(writer.write_predictions, indices))


def _create_prediction_source(run: FinishedRun) -> Source:
    """Returns the settings for reading the log of `run` for batch prediction.

    They keep rare users and items, and leave out the features that are not read: the display
    position, and for a next-item model the request features.
    """
    retrieves = run.trained.task.retrieves
    # A next-item model predicts for the next request, whose features are unknown.
    unused_scopes = ("position", "request") if retrieves else ("position",)
    features = [
        feature for feature in run.trained.schema.features if feature.scope not in unused_scopes
    ]
    overrides = get_source_overrides(run, keep_repeats=not retrieves)
    return dataclasses.replace(run.source, features=features, **overrides)


def _needs_live_counts(trained: TrainedModel, plan: ReadPlan) -> bool:
    """Returns whether real-time impression and click counts must be computed for `trained`.

    They must if that model takes them as an input, and `plan` reads a label and a time column.
    """
    has_columns = {"label", "time"} <= plan.role_columns.keys()
    return has_columns and LIVE_COUNTS[0] in get_optional_inputs(trained)


def _create_model_loader(
    run: FinishedRun, job: PartitionedJob, item_log: InteractionLog, scratch: PreparedDirectory
) -> Callable[[], TrainedModel]:
    """Returns a function that gives a worker the model of `run`, with new items in its catalog.

    `item_log` is a small interaction log of those items. Locally the function returns the loaded
    model. On Spark it loads the run, and reads `item_log` from a copy in the directory `scratch`.
    """
    item_log = add_missing_features(item_log, run.trained.schema.features)
    if not job.spark_master:
        trained = extend_catalog(run.trained, item_log)
        return lambda: trained
    item_log_path = scratch.get_path("items.arrays")
    write_log(item_log_path, item_log)
    run_path = storage.make_absolute(run.directory.path)
    reranker_state = run.trained.reranker_state
    # Loading the run has shown that the user has imported these modules, or trusts them.
    user_modules = reranker_state.features.spec.list_user_modules() if reranker_state else ()
    return functools.partial(
        _load_on_worker, run_path, job.model_name, user_modules, item_log_path, uuid.uuid4()
    )


@functools.lru_cache(maxsize=1)
def _load_on_worker(
    run_path: str,
    model_name: str | None,
    user_modules: tuple[str, ...],
    item_log_path: str,
    job_id: uuid.UUID,
) -> TrainedModel:
    """Loads a run's model on a Spark worker, and adds the new items at `item_log_path` to it.

    The result is cached for each `job_id`, because a worker process handles many partitions. It
    first imports the `user_modules`, which define ranking features and candidate generators.
    """
    for module_name in user_modules:
        importlib.import_module(module_name)
    return extend_catalog(RunDirectory(run_path).load_model(model_name), read_log(item_log_path))


@contextlib.contextmanager
def _write_atomically(directory: str) -> Iterator[None]:
    """Context manager that locks the output `directory` while prediction files are written to it.

    On success it writes `_SUCCESS` and removes the scratch files, and on failure it deletes all but
    hidden files. Existing non-hidden files raise `TfreqError`, unless an unfinished job left them:
    those are deleted.
    """
    with lock_directory(directory):
        names = _list_visible_names(directory)
        is_unfinished_job = SCRATCH_DIRECTORY in names and SUCCESS_FILE not in names
        if names and not is_unfinished_job:
            raise TfreqError(f"{directory} is not empty. Choose another --out.")
        _clear_output_directory(directory)
        try:
            yield
        except BaseException:
            with contextlib.suppress(TfreqError):  # If the store is down, the next job clears it.
                _clear_output_directory(directory)
            raise
        storage.write_bytes(storage.join(directory, SUCCESS_FILE), b"")
        storage.remove(storage.join(directory, SCRATCH_DIRECTORY))


def _list_visible_names(directory: str) -> list[str]:
    """Returns the entries of `directory` without hidden files, such as its lock."""
    return [name for name in storage.list_names(directory) if not name.startswith(".")]


def _clear_output_directory(directory: str) -> None:
    """Removes all entries of `directory` except hidden files.

    `SCRATCH_DIRECTORY` marks the others as those of an unfinished job, so it is removed last.
    """
    for name in sorted(_list_visible_names(directory), key=lambda name: name == SCRATCH_DIRECTORY):
        storage.remove(storage.join(directory, name))


def _store_partition(scratch: PreparedDirectory, index: int, log: InteractionLog) -> TimeHistogram:
    """Writes the partition `index` to `scratch`, and returns the histogram of its timestamps."""
    scratch.write_partition(index, log)
    return TimeHistogram.from_times(log.rows.get("time", np.zeros(0)))


def _read_partition(
    scratch: PreparedDirectory, kept_range: TimeRange, index: int
) -> InteractionLog:
    """Reads the partition `index`, without the rows whose timestamp is outside `kept_range`."""
    log = scratch.read_partition(index)
    time_outliers.drop_rows_outside(log, kept_range)
    return log


def _find_previous_time(
    executor: Executor, scratch: PreparedDirectory, indices: Sequence[int], end_time: float
) -> float:
    """Returns the latest timestamp before `end_time` in the partitions `indices`, or -inf."""

    def find_previous_time_in_partition(index: int) -> float:
        """Returns the latest timestamp before `end_time` in the partition `index`, or -inf."""
        return find_previous_time(scratch.read_partition(index).rows["time"], end_time)

    return max(executor.map_tasks(find_previous_time_in_partition, indices))
