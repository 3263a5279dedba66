"""Puts the versions of a dated item table into a schema, without leaking a later version.

A history event, a click candidate and the reranker read the version of their own time. What all
requests share, such as the item vectors of the softmax and of retrieval, reads each item's first
known value, so it does not change with the time. Vocabularies stop at the training cutoff.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.examples.catalog import Catalog, ItemVersions
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.vocabulary_statistics import ValueCounts, VocabularyStatistics
from tfreq.data.id_normalization import is_missing, resolve_id_aliases
from tfreq.data.log import MISSING, Column, InteractionLog
from tfreq.data.readers.item_versions import parse_item_numbers
from tfreq.data.timeline import VALUE_KEY, Timeline, VersionedColumn
from tfreq.data.times import format_time
from tfreq.data.vocabulary import lookup_ids
from tfreq.errors import TfreqError
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN

# A run or an export stores at most this many versions of one column, but at least one of each item.
MAX_STORED_VERSION_COUNT = 2**22

type VersionedColumns = Mapping[str, VersionedColumn]


def check_versions(log: InteractionLog, base: Schema | None, has_times: bool) -> None:
    """Raises `TfreqError` if the item table of `log` cannot be joined by time, but has to be.

    That is so for a dated table unless the log `has_times`, and for a table that is not dated if
    the earlier schema `base` has versions of one of its columns.
    """
    if not has_times and any(column.is_dated for column in log.item_versions.values()):
        raise TfreqError(
            "The item table has several versions of an item, and the log has no time column to "
            "join them by. Name one with --column time=NAME, or keep one row for each item."
        )
    if base and (undated_columns := _find_undated_columns(log, base)):
        raise TfreqError(
            f"The run has versions of the item attribute {min(undated_columns)!r}, and this item "
            "table has only one value for each item, which would be read for earlier events too. "
            "Name the column that says from when a row is valid in Source.item_table_time."
        )


def collect_updates(log: InteractionLog, schema: Schema) -> dict[str, VersionedColumn]:
    """Returns the versions with which the item table of `log` updates a trained model's `schema`.

    A table that is not dated gives a newest version of each attribute that `schema` has dated.
    """
    updates = dict(log.item_versions)
    for name, (values, codes) in _find_undated_columns(log, schema).items():
        is_listed = codes != MISSING
        newest = Column(values, codes[is_listed])
        updates[name] = build_update(log.items.filter(is_listed), newest, None, schema.catalog)
    return updates


def check_versions_precede(log: InteractionLog, cutoff_time: float) -> None:
    """Raises `TfreqError` if all versions of the item table of `log` are after `cutoff_time`."""
    for column in log.item_versions.values():
        if (first_time := column.timeline.times.min()) > cutoff_time:
            raise TfreqError(
                f"The oldest version in the item table is from {format_time(first_time)}, and the "
                f"newest training row from {format_time(cutoff_time)}, so training would read no "
                "version. The table's times must say from when each row is valid."
            )


def count_versions(
    column: VersionedColumn, statistics: VocabularyStatistics, cutoff_time: float
) -> ValueCounts:
    """Counts each raw value of `column` in the versions up to `cutoff_time`, to fit a vocabulary.

    Those versions of an item share its training rows equally, rounded up.
    """
    timeline = column.timeline.select_versions(column.timeline.times <= cutoff_time)
    table_indices = _find_table_indices(column, statistics.log.items)
    row_counts = np.bincount(table_indices + 1, statistics.item_counts, len(column.ids) + 1)[1:]
    keys = timeline.keys
    weights = np.ceil(row_counts[keys] / timeline.version_counts[keys])
    return ValueCounts(column.values, np.bincount(timeline.values, weights, len(column.values)))


def select_first_values(
    columns: VersionedColumns, item_ids: pa.Array, max_time: float
) -> dict[str, Column]:
    """Returns, by feature name, the first value that is not blank of each of `item_ids`.

    It is `MISSING` for an item that has none at or before `max_time`.
    """
    first_values = {}
    for name in columns.keys() - {VALUE_KEY}:
        _, values, timeline = columns[name]
        is_blank = is_missing(values).to_numpy(zero_copy_only=False)[timeline.values]
        timeline = timeline.select_versions(~is_blank & (timeline.times <= max_time))
        first_versions = np.where(timeline.version_counts > 0, timeline.offsets[:-1], MISSING)
        versions = np.append(first_versions, MISSING)[_find_table_indices(columns[name], item_ids)]
        first_values[name] = Column(values, np.append(timeline.values, np.int32(MISSING))[versions])
    return first_values


def drop_known_items(
    columns: Mapping[str, Column], item_ids: pa.Array, base: Schema | None
) -> dict[str, Column]:
    """Returns `columns` with `MISSING` for those `item_ids` that have the attribute in `base`.

    The first value of an item thus stays, even if a later table starts with a later version.
    """
    if not base or not columns:
        return dict(columns)
    base_attributes = base.catalog.attributes[lookup_ids(item_ids, base.catalog.ids)]
    new_columns = {}
    for encoder, slots in base.iterate_slots("item"):
        if column := columns.get(encoder.feature.name):
            is_known = (base_attributes[:, slots] > UNKNOWN).any(axis=1)
            codes = np.where(is_known, np.int32(MISSING), column.codes)
            new_columns[encoder.feature.name] = Column(column.values, codes)
    return new_columns


def update_versions(
    schema: Schema, base: Schema | None, columns: VersionedColumns, catalog_time: float | None
) -> Schema:
    """Returns `schema` with the versions of `base` and of `columns`, and with the item values.

    Args:
        schema: Has the catalog and the encoders, whose ids extend those of `base`.
        columns: From an item's first version in them on, they replace those of `base`.
        catalog_time: `Catalog.values` is read as of it. None selects the newest versions.
    """
    catalog = schema.catalog
    if not columns and not (base and (base.catalog.versions or base.catalog.values is not None)):
        return schema
    ids, numbers = _remap_base_timelines(schema, base)
    encoders = {encoder.feature.name: encoder for encoder in schema.get_encoders("item")}
    for name, column in columns.items():
        encoder = encoders.get(name)
        if encoder:
            version_ids = encoder.encode(Column(column.values, column.timeline.values))
            ids[name] = _merge_column(ids.get(name), column, version_ids, catalog)
        if name == VALUE_KEY or (encoder and encoder.feature.kind == "numeric"):
            version_numbers = parse_item_numbers(column)
            numbers[name] = _merge_column(numbers.get(name), column, version_numbers, catalog)
    values = None
    if value_timeline := numbers.get(VALUE_KEY):
        value_time = np.inf if catalog_time is None else catalog_time
        values = value_timeline.look_up(np.arange(catalog.size), value_time, np.nan)
        if not np.isfinite(value_timeline.times).any():
            del numbers[VALUE_KEY]
    versions = None
    if ids or numbers:
        if catalog_time is None:
            assert base
            catalog_time = base.catalog.versions.catalog_time if base.catalog.versions else -np.inf
        versions = ItemVersions(ids, numbers, catalog_time)
    return Schema(dataclasses.replace(catalog, values=values, versions=versions), schema.encoders)


def build_update(
    item_ids: pa.Array, newest: Column, versions: VersionedColumn | None, catalog: Catalog
) -> VersionedColumn:
    """Returns the versions with which a column of a later item table updates `catalog`.

    They are `versions` if both are dated. Otherwise each of `item_ids` gets one version, its value
    in `newest`, which follows all stored versions.
    """
    if catalog.versions and versions and versions.is_dated:
        return versions
    time = catalog.versions.end_time + 1 if catalog.versions else -np.inf
    offsets = np.arange(len(item_ids) + 1, dtype="int32")
    timeline = Timeline(offsets, np.full(len(item_ids), time), newest.codes)
    return VersionedColumn(item_ids, newest.values, timeline)


def select_newest_attributes(schema: Schema) -> Schema:
    """Returns `schema` without versions, and with the newest one of each dated attribute."""
    catalog = schema.catalog
    if not catalog.attribute_timelines:
        return schema
    attributes = schema.gather_attributes(np.arange(catalog.size), np.inf)
    catalog = dataclasses.replace(catalog, attributes=attributes, versions=None)
    return Schema(catalog, schema.encoders)


def limit_versions(schema: Schema) -> Schema:
    """Returns `schema` with at most `MAX_STORED_VERSION_COUNT` versions of each dated column.

    The items with the most versions lose their oldest, and are unknown at the times of those.
    """
    versions = schema.catalog.versions
    if not versions:
        return schema

    def limit_timelines(timelines: dict[str, Timeline]) -> dict[str, Timeline]:
        """Returns each of `timelines` without the versions beyond the limit."""
        return {
            name: timeline.drop_oldest_versions(MAX_STORED_VERSION_COUNT)
            for name, timeline in timelines.items()
        }

    versions = ItemVersions(
        limit_timelines(versions.ids), limit_timelines(versions.numbers), versions.catalog_time
    )
    return Schema(dataclasses.replace(schema.catalog, versions=versions), schema.encoders)


def get_value_timeline(catalog: Catalog) -> Timeline | None:
    """Returns the timeline of the item values, or None if `catalog` has none.

    Values that are not dated give one version for each item index, at the time `-inf`.
    """
    if catalog.value_timeline or catalog.values is None:
        return catalog.value_timeline
    offsets = np.arange(catalog.size + 1, dtype="int32")
    return Timeline(offsets, np.full(catalog.size, -np.inf), catalog.values)


def _find_undated_columns(log: InteractionLog, schema: Schema) -> dict[str, Column]:
    """Returns, by name, the attributes that `schema` dates and the item table of `log` does not."""
    names = schema.catalog.attribute_timelines.keys() - log.item_versions.keys()
    names &= set(log.side_table_features)
    return {
        feature.name: column
        for feature, column in log.features.items()
        if feature.name in names and len(column.values)
    }


def _remap_base_timelines(
    schema: Schema, base: Schema | None
) -> tuple[dict[str, Timeline], dict[str, Timeline]]:
    """Returns the timelines of ids and of numbers of `base`, for the catalog of `schema`."""
    if not base:
        return {}, {}
    catalog = schema.catalog
    new_indices = np.append(np.arange(NUM_RESERVED_IDS), lookup_ids(base.catalog.ids, catalog.ids))
    ids = {}
    for encoder in schema.get_encoders("item"):
        if timeline := base.catalog.attribute_timelines.get(encoder.feature.name):
            padding = [(0, 0), (0, encoder.slot_count - timeline.values.shape[1])]
            timeline = dataclasses.replace(timeline, values=np.pad(timeline.values, padding))
            ids[encoder.feature.name] = timeline.remap_keys(new_indices, catalog.size)
    numbers = dict(base.catalog.versions.numbers) if base.catalog.versions else {}
    if value_timeline := get_value_timeline(base.catalog):
        numbers[VALUE_KEY] = value_timeline
    return ids, {
        name: timeline.remap_keys(new_indices, catalog.size) for name, timeline in numbers.items()
    }


def _merge_column(
    stored: Timeline | None, column: VersionedColumn, values: np.ndarray, catalog: Catalog
) -> Timeline:
    """Returns the timeline of `values`, one for each version of `column`, merged into `stored`.

    Its keys are the item indices of `catalog`. Items outside that are left out.
    """
    timeline = column.timeline
    items = lookup_ids(resolve_id_aliases(column.ids, catalog.ids), catalog.ids)[timeline.keys]
    is_item = items > UNKNOWN
    update = Timeline.from_rows(
        items[is_item], timeline.times[is_item], values[is_item], catalog.size
    )
    return stored.merge(update) if stored else update


def _find_table_indices(column: VersionedColumn, item_ids: pa.Array) -> np.ndarray:
    """Returns the index of each of `item_ids` in `column.ids`, or `MISSING`.

    `item_ids` may have been rewritten to the format of an earlier catalog, such as `7` for `7.0`.
    """
    table_ids = resolve_id_aliases(column.ids, item_ids)
    return pc.index_in(item_ids, table_ids).fill_null(MISSING).to_numpy()
