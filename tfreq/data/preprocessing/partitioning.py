"""Reads a log's files into partitions, each of which holds all rows of a subset of the users."""

import collections
import contextlib
import dataclasses
import functools
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfreq.data.features import Feature
from tfreq.data.log import InteractionLog, Split
from tfreq.data.preprocessing.executors import TO_CALLER, Executor, RoutedTables, route_rows
from tfreq.data.preprocessing.time_ranges import (
    PartitionTimes,
    drop_partition_outliers,
    find_corrected_range,
)
from tfreq.data.preprocessing.user_routing import assign_partitions, count_user_rows
from tfreq.data.readers import public_datasets, side_tables, targets
from tfreq.data.readers.detection.event_tables import select_event_tables
from tfreq.data.readers.formats.opening import open_tables
from tfreq.data.readers.layouts import nested, prejoined
from tfreq.data.readers.parsing import ColumnGetter, create_empty_log, parse_scanned_columns
from tfreq.data.readers.planning import ReadPlan, plan_reading
from tfreq.data.readers.reading import add_derived_features, clean_log
from tfreq.data.readers.rules.pattern_counts import PatternCounts
from tfreq.data.readers.rules.row_patterns import (
    PatternReport,
    resolve_placeholders,
    resolve_row_pairs,
)
from tfreq.data.readers.scanning import DroppedRowCounts, ScannedColumns, scan_input_table
from tfreq.data.readers.selection import KEY_ROLES, convert_to_events
from tfreq.data.readers.source import ReadingDecisions, Source
from tfreq.data.readers.tables import HEAD_ROW_COUNT, Table, open_workspace
from tfreq.data.time_range import TimeRange
from tfreq.errors import BadValueError, TfreqError

DEFAULT_PARTITION_ROW_COUNT = 2_000_000
# A partition with fewer users may have none of a user table's, although the ids match.
MIN_OVERLAP_CHECK_USER_COUNT = 1000
# The plan is made from the whole head of this many files, and from a short head of the others.
FULL_HEAD_FILE_COUNT = 10
SHORT_HEAD_ROW_COUNT = 20


class _TableHead(NamedTuple):
    """The first `rows` of the table `name` in the file `path`, and the table's event count."""

    path: Path
    name: str
    rows: pa.Table
    is_csv: bool
    event_count: int


class _ScanTask(NamedTuple):
    """One input of the plan, which one task reads.

    Attributes:
        input_index: Its position among the plan's inputs.
        split: The split that its file name gives it, if any.
        reads_earlier_clicks: Whether it is the earlier clicks of all named tables, and not the
            rows of one.
    """

    input_index: int
    paths: list[Path]
    table_names: list[str]
    split: Split | None
    reads_earlier_clicks: bool


class _PartitionOutput(NamedTuple):
    """What the task of one partition returns.

    Attributes:
        dropped_counts, notes, blank_fraction: Those of the partition's log.
        results: The result of the caller's function, or nothing if no row is left.
    """

    dropped_counts: dict[str, int]
    notes: list[str]
    blank_fraction: float
    report: PatternReport | None
    times: PartitionTimes
    results: list[Any]


@dataclasses.dataclass(frozen=True)
class Partitioning:
    """How a log is divided into partitions, and the rules by which each of them is cleaned.

    Attributes:
        row_count: About how many rows the files have.
        partition_count: The number of partitions.
        keeps_all_rows: Whether every row is to be scored, so that none is cleaned away.
        decisions: What all partitions apply. None lets a single partition decide.
        kept_range: The times that are no outliers. None lets each partition estimate it.
    """

    plan: ReadPlan
    row_count: int
    partition_count: int
    keeps_all_rows: bool
    decisions: ReadingDecisions | None = None
    kept_range: TimeRange | None = None

    def get_row_features(self) -> list[Feature]:
        """Returns all features except the item attributes that come from a separate item table."""
        plan = self.plan
        return [
            feature
            for feature in plan.features
            if feature.scope != "item" or feature in plan.feature_columns
        ]

    def build_log(
        self, rows: pa.Table, report: PatternReport | None
    ) -> tuple[InteractionLog, PartitionTimes]:
        """Parses and cleans the raw `rows` of one partition, without the features of an item table.

        Returns the log, and the histogram of its timestamps with the range kept after dropping
        outliers. `report`, if given, has the cleaning decisions for the whole log and collects this
        partition's statistics for those decisions, such as how often two rows record one event.
        """
        plan = self.plan
        scan = ScannedColumns()
        scan.add(rows)
        input_row_counts = np.bincount(rows["file"].to_numpy(), minlength=len(plan.input_names))
        with open_workspace() as workspace:
            dropped_counts = [
                DroppedRowCounts(row_count) for row_count in input_row_counts.tolist()
            ]
            log = parse_scanned_columns(
                workspace.connection, scan, plan, dropped_counts, self.annotate_value_errors
            )
            kept_range = TimeRange() if self.keeps_all_rows else self.kept_range
            times = drop_partition_outliers(log, plan.source, kept_range)
            other_row_count = self.row_count - self.row_count // self.partition_count
            clean_log(log, plan, self.keeps_all_rows, other_row_count, report)
            if not len(log):
                return log, times
            if plan.item_value_column:
                item_table = side_tables.open_side_tables(workspace, plan.source)["item"]
                targets.apply_item_values(log, item_table, plan.features, plan.item_value_column)
            tables = side_tables.open_side_tables(
                workspace, dataclasses.replace(plan.source, item_table=None)
            )
            if self.partition_count == 1 or len(log.users) >= MIN_OVERLAP_CHECK_USER_COUNT:
                side_tables.check_id_coverage(log, tables)
            add_derived_features(log, plan, self.get_row_features(), tables, ())
        return log, times

    def add_item_table(self, log_metadata: InteractionLog, item_ids: pa.Array) -> InteractionLog:
        """Returns a copy of the row-less log `log_metadata` with `item_ids` as its items.

        Its features are those read from the source's item table, if there is one.
        """
        plan = self.plan
        log = dataclasses.replace(
            log_metadata,
            items=item_ids,
            features={},
            notes=[*log_metadata.notes],
            side_table_features=[],
        )
        row_features = self.get_row_features()
        table_features = [feature for feature in plan.features if feature not in row_features]
        with open_workspace() as workspace:
            tables = side_tables.open_side_tables(
                workspace, dataclasses.replace(plan.source, user_table=None)
            )
            side_tables.check_id_coverage(log, tables)
            add_derived_features(log, plan, table_features, tables, ())
        return log

    @contextlib.contextmanager
    def annotate_value_errors(self, get_column: ColumnGetter) -> Iterator[None]:
        """Context manager that reraises a `BadValueError` as a `TfreqError` with its location.

        The location is the log's path and the column name that `get_column` returns.
        """
        try:
            yield
        except BadValueError as error:
            location = f"{self.plan.source.path}, column {get_column(self.plan.role_columns)}"
            raise TfreqError(f"{location}: {error}") from None


class Partitioner:
    """Divides a log by user. The constructor reads the files' heads, and `apply` all rows."""

    def __init__(
        self,
        executor: Executor,
        source: Source,
        partitions: int | None = None,
        numbered: bool = False,
    ) -> None:
        """Plans how `source` is read.

        Args:
            partitions: Their number. None chooses it by the number of rows.
            numbered: Whether every row is to be scored, as `load_log` takes it.
        """
        if partitions is not None and partitions < 1:
            raise TfreqError(f"--partitions must be at least 1, not {partitions}.")
        listing, source = public_datasets.resolve_source(source)
        if source.min_item_events > 1:
            raise TfreqError(
                "Source.min_item_events needs the whole log in memory. Train on the log itself, or "
                "use Data.min_count to leave rare items without an embedding."
            )
        read_heads = functools.partial(_read_table_heads, source)
        file_results = executor.map_tasks(read_heads, list(enumerate(listing.paths)))
        heads = {head.name: head for file_heads, _ in file_results for head in file_heads}
        skipped_by_file = [skipped for _, skipped in file_results]
        skipped_paths = dict(collections.ChainMap(*skipped_by_file, listing.skipped))
        with open_workspace() as workspace:
            tables = [
                Table(head.name, workspace.connection.from_arrow(head.rows), is_csv=head.is_csv)
                for head in heads.values()
            ]
            tables = select_event_tables(tables, source, skipped_paths)
            plan, inputs, _ = plan_reading(workspace, tables, source, skipped_paths)
        self._executor = executor
        self._tasks = []
        all_names = [table.name for table in tables]
        for index, log_input in enumerate(inputs):
            names = all_names if log_input.has_prior_clicks else [log_input.original.name]
            paths = list(dict.fromkeys(heads[name].path for name in names))
            self._tasks.append(
                _ScanTask(index, paths, names, log_input.split, log_input.has_prior_clicks)
            )
        row_count = sum(heads[name].event_count for name in all_names)
        partition_count = partitions or max(math.ceil(row_count / DEFAULT_PARTITION_ROW_COUNT), 1)
        self.partitioning = Partitioning(plan, row_count, partition_count, keeps_all_rows=numbered)

    def apply[R](
        self, function: Callable[[int, InteractionLog], R]
    ) -> tuple[InteractionLog, dict[int, R]]:
        """Calls `function` with the index and the log of each partition that has a row.

        If the whole log leads to other cleaning rules than the partitions have assumed, the log is
        read again, and `function` is called again. A partition holds the log rows of a subset of
        the users. Cleaning rules decide which rows are merged as one event or dropped as time
        outliers.

        Returns:
            A log without rows that says what was read and dropped, and the results by partition.
        """
        partitioning = dataclasses.replace(
            self.partitioning, decisions=self._estimate_cleaning_decisions()
        )
        scan_counts, outputs = self._read_partitions(partitioning, function)
        if corrected := _resolve_global_rules(partitioning, list(outputs.values())):
            scan_counts, outputs = self._read_partitions(corrected, function)
        log_metadata = _merge_log_metadata(partitioning.plan, scan_counts, list(outputs.values()))
        results = {index: output.results[0] for index, output in outputs.items() if output.results}
        if not results:
            raise log_metadata.build_no_rows_error()
        return log_metadata, results

    def _read_partitions(
        self, partitioning: Partitioning, function: Callable[[int, InteractionLog], Any]
    ) -> tuple[list[DroppedRowCounts], dict[int, _PartitionOutput]]:
        """Shuffles all rows by user, and applies `function` to each partition.

        The raw rows of each partition are first parsed and cleaned into a log.

        Returns:
            The counts of read and dropped rows of each input, and the output of each partition.
        """
        outputs = self._executor.shuffle_tables(
            self._tasks,
            functools.partial(_route_rows_to_partitions, partitioning),
            functools.partial(_process_partition, partitioning, function),
            group_count=partitioning.partition_count,
        )
        scan_counts = []
        for text in outputs.pop(TO_CALLER)["scan_counts"].to_pylist():
            row_count, dropped_counts = json.loads(text)
            scan_counts.append(DroppedRowCounts(row_count, collections.Counter(dropped_counts)))
        return scan_counts, outputs

    def _estimate_cleaning_decisions(self) -> ReadingDecisions | None:
        """Returns the cleaning decisions that all partitions start with, or None for one partition.

        They are a provisional rule for merging pairs of rows that record one event, and the
        placeholder user ids that many anonymous visitors share. Finding those takes an extra pass,
        which is skipped for a log without labels, with its own history column, or with
        `source.crawlers` set to `keep`.
        """
        partitioning = self.partitioning
        if partitioning.partition_count == 1:
            return None
        plan = partitioning.plan
        source = plan.source
        has_labels = "label" in plan.role_columns
        keeps_all_rows = partitioning.keeps_all_rows
        row_pairs = resolve_row_pairs(PatternCounts(), source, has_labels, keeps_all_rows)
        if (
            not has_labels
            or source.crawlers == "keep"
            or prejoined.HISTORY_LENGTH_COLUMN in plan.columns
        ):
            return ReadingDecisions(row_pairs)
        featureless_plan = dataclasses.replace(plan, feature_columns={}, type_column=None)
        read_batches = functools.partial(_read_batches, featureless_plan)
        with partitioning.annotate_value_errors(operator.itemgetter("label")):
            counts = count_user_rows(
                self._executor, read_batches, self._tasks, partitioning.partition_count
            )
        return ReadingDecisions(row_pairs, resolve_placeholders(counts, source) if counts else ())


def _resolve_global_rules(
    partitioning: Partitioning, outputs: Sequence[_PartitionOutput]
) -> Partitioning | None:
    """Recomputes the cleaning rules from the statistics of all partitions in `outputs`.

    The rules are the merging of row pairs that record one event, and the time range outside which
    rows are outliers. Returns `partitioning` with the corrected rules for a second pass, or None if
    the first pass already agrees with them.
    """
    source = partitioning.plan.source
    keeps_all_rows = partitioning.keeps_all_rows
    decisions = partitioning.decisions
    if decisions:
        counts = sum((output.report.counts for output in outputs if output.report), PatternCounts())
        has_labels = "label" in partitioning.plan.role_columns
        row_pairs = resolve_row_pairs(counts, source, has_labels, keeps_all_rows)
        decisions = dataclasses.replace(decisions, row_pairs=row_pairs)
    kept_range = None
    if not keeps_all_rows:
        kept_range = find_corrected_range([output.times for output in outputs], source)
    if decisions == partitioning.decisions and kept_range is None:
        return None
    return dataclasses.replace(partitioning, decisions=decisions, kept_range=kept_range)


def _merge_log_metadata(
    plan: ReadPlan, scan_counts: list[DroppedRowCounts], outputs: Sequence[_PartitionOutput]
) -> InteractionLog:
    """Returns a log without rows that holds the read and dropped row counts of all partitions.

    Its notes are those of `plan` and of the first partition. Raises `TfreqError` if `outputs` is
    empty.
    """
    log = create_empty_log(plan, scan_counts)
    if not outputs:
        raise log.build_no_rows_error(f" of {plan.input_names[0]}")
    dropped_counts = collections.Counter(log.dropped_row_counts)
    for output in outputs:
        dropped_counts.update(output.dropped_counts)
    log.dropped_row_counts = dict(dropped_counts)
    log.blank_fraction = max(log.blank_fraction, *(output.blank_fraction for output in outputs))
    suffix = f" (in the first of {len(outputs):,} partitions)" if len(outputs) > 1 else ""
    log.notes = [*plan.notes, *(note + suffix for note in outputs[0].notes)]
    return log


def _read_table_heads(
    source: Source, indexed_path: tuple[int, Path]
) -> tuple[list[_TableHead], dict[Path, str]]:
    """Reads the first rows and the total event count of each table in one input file.

    `indexed_path` is `(file index, path)`. The first `FULL_HEAD_FILE_COUNT` files give
    `HEAD_ROW_COUNT` rows, and later ones `SHORT_HEAD_ROW_COUNT`. Also returns the reason for each
    skipped path.
    """
    file_index, path = indexed_path
    row_limit = HEAD_ROW_COUNT if file_index < FULL_HEAD_FILE_COUNT else SHORT_HEAD_ROW_COUNT
    heads = []
    skipped_paths: dict[Path, str] = {}
    with open_workspace() as workspace:
        for table in open_tables(workspace, path, source, KEY_ROLES, skipped_paths):
            with table.translate_errors():
                ((event_count,),) = (
                    nested.flatten_table(table, source).relation.count("*").fetchall()
                )
                rows = table.relation.limit(row_limit).to_arrow_table()
            heads.append(_TableHead(path, table.name, rows, table.is_csv, event_count))
    return heads, skipped_paths


def _route_rows_to_partitions(partitioning: Partitioning, task: _ScanTask) -> RoutedTables:
    """Reads the input table of `task`, and yields `(partition, rows)` by the hash of the user id.

    The last pair is `(TO_CALLER, table)`, which sends the read and dropped row counts to the driver
    as JSON.
    """
    counts = DroppedRowCounts()
    for batch in _read_batches(partitioning.plan, task, counts):
        partitions = assign_partitions(batch, partitioning.decisions, partitioning.partition_count)
        yield from route_rows(batch, partitions)
    yield (
        TO_CALLER,
        pa.table({"scan_counts": [json.dumps([counts.read_row_count, counts.counts_by_reason])]}),
    )


def _read_batches(
    plan: ReadPlan, task: _ScanTask, counts: DroppedRowCounts | None = None
) -> Iterator[pa.Table]:
    """Yields the unparsed rows of the input table of `task`, as Arrow tables.

    The numbers of read and dropped rows are added to `counts`, if it is given.
    """
    source = plan.source
    with open_workspace() as workspace:
        tables = [
            table
            for path in task.paths
            for table in open_tables(workspace, path, source, KEY_ROLES, {})
            if table.name in task.table_names
        ]
        input_table: Table | None = tables[0]
        if task.reads_earlier_clicks:
            input_table = nested.load_prior_clicks(workspace.connection, tables, source)[0]
        assert input_table
        log_input = dataclasses.replace(
            convert_to_events(input_table, source, plan.history_padding),
            split=task.split,
            has_prior_clicks=task.reads_earlier_clicks,
        )
        yield from scan_input_table(log_input, task.input_index, plan, counts or DroppedRowCounts())


def _process_partition(
    partitioning: Partitioning,
    function: Callable[[int, InteractionLog], Any],
    partition: int,
    rows: pa.Table,
) -> _PartitionOutput:
    """Parses and cleans one partition's raw `rows`, and calls `function(partition, log)`.

    Returns the cleaning statistics with the function's result. An empty log skips the call.
    """
    report = PatternReport(partitioning.decisions) if partitioning.decisions else None
    log, times = partitioning.build_log(rows, report)
    results = [function(partition, log)] if len(log) else []
    return _PartitionOutput(
        log.dropped_row_counts, log.notes, log.blank_fraction, report, times, results
    )
