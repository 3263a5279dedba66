"""Side tables, which have a row of attributes for each user, item or version of an item."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.features import Feature
from tfreq.data.id_normalization import normalize_ids
from tfreq.data.log import MISSING, Column, InteractionLog
from tfreq.data.readers import version_times
from tfreq.data.readers.detection.column_names import (
    find_column,
    find_feature_column,
    find_role_column,
    find_role_columns,
)
from tfreq.data.readers.formats.opening import open_tables
from tfreq.data.readers.formats.store_path import parse_path
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import Table, Workspace, locate_bad_values
from tfreq.data.readers.values import raw_values
from tfreq.data.timeline import Timeline, VersionedColumn
from tfreq.data.times import format_time
from tfreq.data.vocabulary import extend_vocabulary
from tfreq.errors import TfreqError


@dataclasses.dataclass(frozen=True)
class SideTable:
    """An item or user table.

    Attributes:
        id_column: The name of its id column.
        source: The reader's settings.
        time_column: For an item table, the column that may date its rows. See `is_dated`.
    """

    table: Table
    id_column: str
    source: Source
    time_column: str | None = None
    _row_columns: dict[Feature, Column] = dataclasses.field(default_factory=dict, init=False)

    def read_ids(self) -> pa.Array:
        """Reads the distinct ids of the table, in file order."""
        return self._row_ids.values

    def has_feature(self, feature: Feature) -> bool:
        """Returns whether the table has a column for `feature`."""
        return bool(find_feature_column(self.table.columns, feature))

    def is_dated(self, features: Sequence[Feature]) -> bool:
        """Returns whether the rows are versions, each of which is valid from its time on.

        That is so if `Source.item_table_time` names the time column, or if a time column was
        detected and two rows of one id differ in one of those `features` that the table has.
        """
        if not self.time_column:
            return False
        if self.source.item_table_time:
            return True
        has_repeated_ids = len(self._row_ids.codes) > len(self._row_ids.values)
        return has_repeated_ids and any(
            self._find_conflict(feature, self._row_ids.codes) is not None
            for feature in features
            if self.has_feature(feature)
        )

    def read_feature(self, feature: Feature, ids: pa.Array) -> Column:
        """Returns the dictionary-encoded value of `feature` for each of the user or item `ids`.

        An id without a row in this attribute table has the code `MISSING`, and one with an empty
        value has "". If the value changes, it is that of the first version.

        Raises:
            TfreqError: If two rows of one id have different values, and no time orders them.
        """
        if self.time_column and self._find_conflict(feature, self._row_ids.codes) is not None:
            _, values, timeline = self.read_versions(feature, is_dated=True)
            codes = timeline.values[timeline.offsets[:-1]]
        else:
            values, codes = self._read_constant_values(feature)
        id_indices = pc.index_in(ids, self.read_ids()).fill_null(MISSING).to_numpy()
        return Column(values, np.append(codes, np.int32(MISSING))[id_indices])

    def read_versions(self, feature: Feature, is_dated: bool) -> VersionedColumn:
        """Returns each id's versions of `feature`, without those that repeat the previous value.

        Unless `is_dated`, each id has one version, at the time `-inf`.

        Raises:
            TfreqError: If two rows of one id have different values, and no time orders them.
        """
        ids, id_codes = self._row_ids
        if not is_dated:
            values, codes = self._read_constant_values(feature)
            offsets = np.arange(len(ids) + 1, dtype="int32")
            return VersionedColumn(
                ids, values, Timeline(offsets, np.full(len(ids), -np.inf), codes)
            )
        if (row := self._find_conflict(feature, self._version_codes)) is not None:
            raise TfreqError(
                f"{self._describe_conflict(feature, row)} and the same {self.time_column}, "
                f"{format_time(self._row_times[row])}. Keep one row for each id and time, or name "
                "a finer time column in Source.item_table_time."
            )
        values, codes = self._read_row_column(feature)
        # Sorted values make the vocabularies independent of the order of the rows.
        order = pc.sort_indices(values).to_numpy()
        sorted_codes = np.argsort(order).astype("int32")[codes]
        timeline = Timeline.from_rows(id_codes, self._row_times, sorted_codes, len(ids))
        return VersionedColumn(ids, values.take(order), timeline)

    def read_texts(self, column_names: Sequence[str], ids: Sequence[str]) -> dict[str, str]:
        """Returns a map of id to text, from the first of `column_names` that the table has.

        It holds only those of `ids` that have a value, and is empty if no such column exists.
        """
        name = find_column(self.table.columns, column_names)
        if not name:
            return {}
        rows = self._read_values(self.table.build_text_sql(name)).drop_null()
        rows = rows.filter(pc.is_in(rows["id"], pa.array(ids, pa.string())))
        return dict(zip(rows["id"].to_pylist(), rows["value"].to_pylist(), strict=True))

    @functools.cached_property
    def _row_ids(self) -> Column:
        """The dictionary-encoded id of each row that has one."""
        encoded = self._read_values("null")["id"].combine_chunks().dictionary_encode()
        return Column(encoded.dictionary, encoded.indices.to_numpy())

    @functools.cached_property
    def _row_times(self) -> np.ndarray:
        """The time in seconds of each row that has an id. A blank one raises `TfreqError`."""
        table = self.table
        column = self.time_column or ""
        rows = self._read_values(version_times.build_version_time_sql(table, column))
        if rows["value"].null_count:
            undated_id = rows["id"].filter(rows["value"].is_null())[0].as_py()
            raise TfreqError(
                f"{table.name} has a row of {self.id_column} {undated_id!r} with a blank {column}. "
                "Each version of an item needs the time from which it is valid."
            )
        with table.translate_errors(), locate_bad_values([(table, column)]):
            return version_times.parse_version_times(
                rows["value"].combine_chunks(), self.source, table.has_timestamp_type(column)
            )

    @functools.cached_property
    def _version_codes(self) -> np.ndarray:
        """An integer for each row, which is equal for the rows with the same id and time."""
        time_codes = pa.array(self._row_times).dictionary_encode().indices.to_numpy()
        keys = self._row_ids.codes.astype("int64") << 32 | time_codes
        return pa.array(keys).dictionary_encode().indices.to_numpy()

    def _read_row_column(self, feature: Feature) -> Column:
        """Returns the value of `feature` in each row that has an id, with "" for an empty one."""
        if feature not in self._row_columns:
            name = find_feature_column(self.table.columns, feature) or ""
            rows = self._read_values(self.table.build_feature_sql(name, feature))
            encoded = rows["value"].combine_chunks().fill_null("").dictionary_encode()
            with locate_bad_values([(self.table, name)]):
                values = raw_values.normalize_feature_values(feature, encoded.dictionary)
            self._row_columns[feature] = Column(values, encoded.indices.to_numpy())
        return self._row_columns[feature]

    def _read_constant_values(self, feature: Feature) -> Column:
        """Returns the value of `feature` for each distinct id. Its rows must agree on it."""
        ids, id_codes = self._row_ids
        if (row := self._find_conflict(feature, id_codes)) is not None:
            hint = ", or name the column of each version's time in Source.item_table_time"
            raise TfreqError(
                f"{self._describe_conflict(feature, row)}. Keep one row for each id"
                f"{hint if feature.scope == 'item' else ''}."
            )
        values, row_codes = self._read_row_column(feature)
        codes = np.empty(len(ids), "int32")
        codes[id_codes] = row_codes
        return Column(values, codes)

    def _find_conflict(self, feature: Feature, group_codes: np.ndarray) -> int | None:
        """Returns the index of a row that differs in `feature` from another of its group, or None.

        `group_codes` has each row's group, as an integer below the number of rows.
        """
        codes = self._read_row_column(feature).codes
        code_by_group = np.empty_like(codes)
        code_by_group[group_codes] = codes
        is_conflict = codes != code_by_group[group_codes]
        return int(np.argmax(is_conflict)) if is_conflict.any() else None

    def _describe_conflict(self, feature: Feature, row: int) -> str:
        """Returns the start of the error message for a `row` that `_find_conflict` has found."""
        ids, id_codes = self._row_ids
        return (
            f"{self.table.name} has {self.id_column} {ids[id_codes[row]].as_py()!r} twice, with "
            f"different values of {find_feature_column(self.table.columns, feature)}"
        )

    def _read_values(self, value_sql: str) -> pa.Table:
        """Returns an Arrow table of each row's normalized `id` and the `value` of `value_sql`.

        Rows without an id are left out.
        """
        table = self.table
        with table.translate_errors(), locate_bad_values([(table, self.id_column)]):
            id_sql = table.build_value_sql(self.id_column)
            relation = table.relation.project(f"{id_sql} as id, {value_sql} as value")
            rows = relation.filter("id is not null").to_arrow_table()
            ids = normalize_ids(rows["id"].combine_chunks(), table.is_csv)
        return rows.set_column(0, "id", ids)


# The side table of the scope "item" and that of "user", where there is one.
type SideTables = dict[str, SideTable]


def open_side_tables(workspace: Workspace, source: Source) -> SideTables:
    """Opens the attribute files `source.item_table` and `source.user_table`, where they are set.

    Returns them under the keys "item" and "user". It raises `TfreqError` if a file does not hold
    exactly one table, or has no recognizable id column.
    """
    # `column_names` describes the log. A side table has a header.
    table_source = dataclasses.replace(source, column_names=None)
    side_tables = {}
    for role, path in {"item": source.item_table, "user": source.user_table}.items():
        if not path:
            continue
        tables = open_tables(workspace, parse_path(path), table_source, [role], {})
        if len(tables) != 1:
            raise TfreqError(f"{path} must hold one table, and it holds {len(tables)}.")
        columns = tables[0].columns
        id_column = (
            find_role_column(columns, role, source.configured_columns)
            or find_role_column(columns, role, {})
            or find_column(columns, ["id"])
            or find_role_columns(columns, {}, [role], path)[role]  # This raises the error.
        )
        time_column = None
        if role == "item":
            time_column = version_times.find_version_time_column(tables[0], source)
        side_tables[role] = SideTable(tables[0], id_column, source, time_column)
    return side_tables


def check_id_coverage(log: InteractionLog, side_tables: SideTables) -> None:
    """Raises `TfreqError` if an item or user attribute table has none of the log's ids.

    Otherwise it appends to `log.notes` the percentage of the log's ids that each table has.
    """
    for role, side_table in side_tables.items():
        log_ids = log.users if role == "user" else log.items
        table_ids = side_table.read_ids()
        coverage = pc.mean(pc.is_in(log_ids, table_ids)).as_py()
        if not coverage:
            raise TfreqError(
                f"No {role} of the log is in {side_table.table.name}: the log has ids such as "
                f"{log_ids[:2].to_pylist()}, and its column {side_table.id_column} has "
                f"{table_ids[:2].to_pylist()}. Both files must use the same ids."
            )
        columns = ", ".join(side_table.table.columns)
        log.notes.append(f"The {role} table ({columns}) has {coverage:.0%} of the log's {role}s")


def add_new_items(log: InteractionLog, side_tables: SideTables) -> None:
    """Appends to `log.items` the ids that only the item attribute table has, in place.

    These cold-start items can then be scored by their attributes.
    """
    if "item" in side_tables:
        log.items = extend_vocabulary(log.items, side_tables["item"].read_ids())
