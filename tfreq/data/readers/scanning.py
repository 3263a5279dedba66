"""Scans tables of any size in batches, and dictionary-encodes their text columns."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.id_normalization import normalize_ids
from tfreq.data.log import IS_TARGET, MISSING, Column, RowRole
from tfreq.data.readers.detection.type_column import EVENT_TYPE_KEY, build_event_type_sql
from tfreq.data.readers.planning import ReadPlan
from tfreq.data.readers.selection import (
    KEY_ROLES,
    MISSING_USER_REASON,
    InputTable,
    build_column_expressions,
    build_drop_conditions,
)
from tfreq.data.readers.tables import locate_bad_values
from tfreq.data.readers.targets import build_target_expressions

BATCH_ROW_COUNT = 2_000_000
# The drop code of a row that is kept. Other codes are positions among the drop reasons, from 1.
KEPT = 0


@dataclasses.dataclass
class DroppedRowCounts:
    """The number of rows in one input table, and the number of dropped rows by reason."""

    read_row_count: int = 0
    counts_by_reason: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )

    @property
    def blank_row_count(self) -> int:
        """The number of log rows dropped for a missing user, item, timestamp, order or weight."""
        return sum(
            count for reason, count in self.counts_by_reason.items() if reason.startswith("without")
        )


def scan_input_table(
    table_input: InputTable, file_index: int, plan: ReadPlan, row_counts: DroppedRowCounts
) -> Iterator[pa.Table]:
    """Reads one log file, and yields Arrow batches of the rows that pass the filters.

    The batches have the raw columns that `plan` selects, normalized user and item ids, and
    `file_index` in the column `file`. The read and dropped row counts in `row_counts` are updated
    in place, and a dropped row counts under the first reason that applies.

    After the last batch, it raises `TfreqError` if the heuristics in `plan.row_checks` suggest that
    the wrong user or label column was detected. They examine the rows that are prediction targets,
    including those dropped for a missing user id, and skip a file of clicks from before the log.
    """
    table = table_input.events
    expressions = build_column_expressions(table_input, plan.feature_columns, plan.source)
    drop_conditions = build_drop_conditions(table_input, plan.source)
    expressions |= build_target_expressions(table_input, plan.value_column, plan.source)
    if IS_TARGET in expressions:
        # The condition raises for a cell of the wrong type, which a dropped row may have.
        is_dropped = " or ".join(f"({sql})" for sql in drop_conditions.values())
        expressions[IS_TARGET] = f"if({is_dropped}, false, {expressions[IS_TARGET]})"
    expressions["file"] = f"{file_index}::int"
    if plan.type_column:
        expressions[EVENT_TYPE_KEY] = build_event_type_sql(table, plan.type_column)
    check_conditions = [check.build_sql(table) for check in plan.row_checks]
    projection = _build_scan_select_list(expressions, drop_conditions, check_conditions)
    checked_codes = [KEPT, list(drop_conditions).index(MISSING_USER_REASON) + 1]
    checked_row_count = 0
    match_counts = [0] * len(plan.row_checks)
    key_columns = [(table_input.original, table_input.role_columns[role]) for role in KEY_ROLES]
    with (
        table.translate_errors(),
        locate_bad_values(key_columns),
        table.relation.project(projection).to_arrow_reader(BATCH_ROW_COUNT) as batches,
    ):
        for batch in batches:
            drop_codes = batch["drop_code"].to_numpy()
            code_counts = np.bincount(drop_codes, minlength=len(drop_conditions) + 1).tolist()
            row_counts.read_row_count += len(batch)
            row_counts.counts_by_reason.update(
                dict(zip(drop_conditions, code_counts[1:], strict=True))
            )
            if plan.row_checks and not table_input.has_prior_clicks:
                is_checked = np.isin(drop_codes, checked_codes)
                if "use" in expressions:
                    row_roles = batch[list(expressions).index("use")].to_numpy()
                    is_checked &= row_roles & RowRole.TARGET.value > 0
                checked_row_count += int(is_checked.sum())
                for index in range(len(match_counts)):
                    is_match = batch[f"check{index}"].to_numpy(zero_copy_only=False)
                    match_counts[index] += int(np.sum(is_match & is_checked))
            if code_counts[KEPT] < len(batch):
                batch = batch.filter(pc.equal(batch["drop_code"], KEPT))
            columns = dict(zip(expressions, batch.columns, strict=False))
            columns |= _encode_ids(columns, table_input.original.is_csv)
            yield pa.table(columns)
    for check, match_count in zip(plan.row_checks, match_counts, strict=True):
        check.check_count(table_input.original.name, match_count, checked_row_count)


def _build_scan_select_list(
    expressions: dict[str, str], drop_conditions: dict[str, str], check_conditions: list[str]
) -> str:
    """Returns the SQL select list that reads a log file's columns and flags its rows.

    It has `expressions` as `c0`, `c1`, ..., then `drop_code`, which is the 1-based index of the
    first true one of `drop_conditions` or 0 for a kept row, and then `check_conditions` as
    `check0`, `check1`, ...
    """
    projection = [f"{sql} as c{index}" for index, sql in enumerate(expressions.values())]
    cases = [f"when {sql} then {code}" for code, sql in enumerate(drop_conditions.values(), 1)]
    projection.append(f"(case {' '.join(cases)} else {KEPT} end)::tinyint as drop_code")
    projection += [f"{sql} as check{index}" for index, sql in enumerate(check_conditions)]
    return ", ".join(projection)


def _encode_ids(columns: dict[str, pa.Array], is_csv: bool) -> dict[str, pa.DictionaryArray]:
    """Returns the "user" and "item" entries of `columns`, normalized and dictionary-encoded.

    Normalization turns `7.0` into `7`, for example. It is done on each batch of each file, because
    one file may have been written by pandas with float ids, and the next not.
    """
    id_columns = {}
    encoded_columns = _encode_text_columns([columns[role] for role in KEY_ROLES])
    for role, column in zip(KEY_ROLES, encoded_columns, strict=True):
        raw_ids = column.dictionary
        ids = normalize_ids(raw_ids, is_csv)
        id_columns[role] = (
            column if ids is raw_ids else ids.dictionary_encode().take(column.indices)
        )
    return id_columns


def _encode_text_columns(columns: list[pa.Array]) -> list[pa.Array]:
    """Returns `columns` with the string ones dictionary-encoded, and the others unchanged.

    It uses a thread pool, because hashing the strings is slower than reading them.
    """

    def encode_column(column: pa.Array) -> pa.Array:
        """Dictionary-encodes `column` if it holds strings."""
        return column.dictionary_encode() if pa.types.is_string(column.type) else column

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(encode_column, columns))


class ScannedColumns:
    """Accumulates the batches of a scan by column. Each column can be removed once."""

    def __init__(self) -> None:
        """Starts without rows."""
        self.row_count = 0
        self._chunks: dict[str, list[pa.Array]] = collections.defaultdict(list)

    def __contains__(self, name: str) -> bool:
        """Returns whether the column `name` was added and not yet removed."""
        return name in self._chunks

    def add(self, batch: pa.Table) -> None:
        """Appends the rows of `batch`, with its string columns dictionary-encoded."""
        self.row_count += len(batch)
        columns = _encode_text_columns([column.combine_chunks() for column in batch.columns])
        for name, column in zip(batch.column_names, columns, strict=True):
            self._chunks[name].append(column)

    def pop_numbers(self, name: str) -> np.ndarray:
        """Removes the numeric column `name`, and returns it as one array."""
        numbers = np.concatenate(
            [chunk.to_numpy(zero_copy_only=False) for chunk in self._chunks.pop(name)]
        )
        pa.default_memory_pool().release_unused()
        return numbers

    def pop_text(self, name: str) -> Column:
        """Removes the text column `name`, and returns it as distinct values and per-row codes.

        The values are in order of first appearance, and a null has the code `MISSING`.
        """
        chunks = pa.chunked_array(self._chunks.pop(name)).unify_dictionaries().chunks
        codes = np.concatenate([chunk.indices.fill_null(MISSING).to_numpy() for chunk in chunks])
        values = chunks[0].dictionary
        del chunks
        pa.default_memory_pool().release_unused()
        return Column(values, codes)
