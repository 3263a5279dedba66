"""What an item table adds to a trained model: new items, their availability, and their titles."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from tfreq.data.examples import dated_attributes
from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.schema import Schema
from tfreq.data.id_normalization import resolve_id_aliases
from tfreq.data.log import Column
from tfreq.data.readers import side_tables
from tfreq.data.readers.detection.column_names import find_column
from tfreq.data.readers.item_versions import read_item_versions
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import open_workspace
from tfreq.data.timeline import VALUE_KEY, VersionedColumn
from tfreq.data.vocabulary import lookup_ids
from tfreq.errors import TfreqError
from tfreq.utils.ids import UNKNOWN

TITLE_COLUMNS = "title", "movie_title", "name"


@dataclasses.dataclass(frozen=True)
class ItemAvailability:
    """Which items an export may recommend, and the attributes that a request may filter them by.

    Attributes:
        schema: The model's schema. Its vocabularies may end with values that the model lacks.
            Its dated attributes are replaced by their newest versions.
        in_complete_table: `[item indices]`, whether the item is still available. None means that
            all are.
    """

    schema: Schema
    in_complete_table: np.ndarray | None = None

    def __post_init__(self) -> None:
        """Makes the filters read the newest version of each dated attribute."""
        object.__setattr__(self, "schema", dated_attributes.select_newest_attributes(self.schema))

    @property
    def is_available(self) -> np.ndarray:
        """A mask by item index of the items that may be recommended.

        Its entry at the index `UNKNOWN` applies to all ids outside the catalog.
        """
        if self.in_complete_table is not None:
            return self.in_complete_table
        is_available = np.ones(self.schema.catalog.size, dtype=bool)
        is_available[UNKNOWN] = not self.schema.catalog.is_closed
        return is_available

    @property
    def filter_attributes(self) -> list[tuple[FeatureEncoder, slice]]:
        """The categorical and multi-valued item attributes, by which a request can filter items.

        Each is a pair of its encoder and its column slice in `Catalog.attributes`.
        """
        item_slots = self.schema.iterate_slots("item")
        return [(encoder, slots) for encoder, slots in item_slots if encoder.has_string_vocabulary]


@dataclasses.dataclass(frozen=True)
class ItemTable:
    """An item table that is applied to a trained model.

    Attributes:
        ids: Its item ids.
        columns: The newest value of each item, by feature name, and under `VALUE_KEY` that of
            `Source.value`.
        versions: The versions of those `columns` that the model has versions of, and of the value.
    """

    ids: pa.Array
    columns: dict[str, Column]
    versions: dict[str, VersionedColumn] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, schema: Schema, source: Source, path: str) -> Self:
        """Reads the item attributes of `schema` from `path`, with the settings of `source`.

        For a model with dated attributes, a table without a time column gives the newest versions.
        """
        features = [encoder.feature for encoder in schema.get_encoders("item")]
        table_source = dataclasses.replace(
            source, item_table=path, user_table=None, item_table_time=None
        )
        catalog = schema.catalog
        value_column = None if catalog.values is None else source.value
        with open_workspace() as workspace:
            table = side_tables.open_side_tables(workspace, table_source)["item"]
            configured_names = filter(None, [source.item_table_time])
            time_column = find_column(table.table.columns, configured_names) or table.time_column
            # A model with versions reads even one row for each item as a version.
            table_source = dataclasses.replace(
                table_source, item_table_time=time_column if catalog.versions else None
            )
            table = dataclasses.replace(table, source=table_source, time_column=time_column)
            ids = table.read_ids()
            versions = read_item_versions(table, features, value_column)
            columns = {
                feature.name: table.read_feature(feature, ids)
                for feature in features
                if table.has_feature(feature) and feature.name not in versions
            }
        for name, (_, values, timeline) in versions.items():
            columns[name] = Column(values, timeline.values[timeline.offsets[1:] - 1])
        versioned_names = columns.keys() & {*catalog.attribute_timelines, VALUE_KEY}
        versions = {
            name: dated_attributes.build_update(ids, columns[name], versions.get(name), catalog)
            for name in sorted(versioned_names)
        }
        return cls(resolve_id_aliases(ids, catalog.ids), columns, versions)

    def apply_to_schema(self, schema: Schema) -> Schema:
        """Returns `schema` with this item table's new items and attribute values.

        Its non-missing values replace those of known items. New items get no embedding. The
        versions of a dated attribute are merged into the stored ones.
        """
        encoders = []
        for encoder in schema.encoders:
            if column := self.columns.get(encoder.feature.name):
                encoder = encoder.extend_for_values(column.values)
            encoders.append(encoder)
        first_values = dated_attributes.select_first_values(self.versions, self.ids, np.inf)
        columns = self.columns | dated_attributes.drop_known_items(first_values, self.ids, schema)
        new_schema = schema.add_items(encoders, self.ids, columns, table_columns=self.columns)
        return dated_attributes.update_versions(new_schema, schema, self.versions, None)

    def build_availability(self, schema: Schema, is_complete: bool) -> ItemAvailability:
        """Builds the serving filter data: which items are available, and their attribute values.

        `schema` must already contain this item table's items. Its attribute vocabularies are
        extended, so that a request can filter by any value of the table.

        Args:
            is_complete: Whether the items that the table lacks are unavailable.
        """
        encoders = []
        for encoder in schema.encoders:
            column = self.columns.get(encoder.feature.name)
            if column and encoder.has_string_vocabulary:
                # A filter must know every value of the table.
                counts = np.ones(len(column.values))
                encoder = FeatureEncoder.fit(
                    encoder.feature, column.values, counts, min_count=1, base=encoder
                )
            encoders.append(encoder)
        newest_schema = dated_attributes.select_newest_attributes(schema)
        filter_schema = newest_schema.add_items(
            encoders, self.ids, self.columns, table_columns=None
        )
        if not is_complete:
            return ItemAvailability(filter_schema)
        in_table = np.zeros(schema.catalog.size, dtype=bool)
        in_table[lookup_ids(self.ids, schema.catalog.ids)] = True
        return ItemAvailability(filter_schema, in_table)


def close_catalog(schema: Schema) -> Schema:
    """Returns `schema` with `Catalog.is_closed` set: ids outside the catalog are never recommended.

    A run with an item table stores the result, because the table lists all items. Its versions are
    limited, so that they do not grow with every warm start.
    """
    schema = dated_attributes.limit_versions(schema)
    return Schema(dataclasses.replace(schema.catalog, is_closed=True), schema.encoders)


def read_item_titles(source: Source, ids: Sequence[str]) -> dict[str, str]:
    """Returns the titles of `ids`, by id, from one of the item table's `TITLE_COLUMNS`.

    The result is empty if `source` has no item table or no such column, or if reading raises
    `TfreqError`.
    """
    try:
        with open_workspace() as workspace:
            tables = side_tables.open_side_tables(
                workspace, dataclasses.replace(source, user_table=None)
            )
            return tables["item"].read_texts(TITLE_COLUMNS, ids) if tables else {}
    except TfreqError:  # training did not read this column, and the report can show the ids
        return {}
