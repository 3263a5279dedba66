"""The schema: the catalog of items and the encoders of all features, as one model has them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.content import (
    normalize_rows,
)
from tfreq.data.examples.feature_encoders import ContentEncoder, FeatureEncoder
from tfreq.data.features import COUNT_FEATURE_SCOPES, Feature, Scope
from tfreq.data.log import MISSING, Column
from tfreq.data.vocabulary import extend_vocabulary, lookup_ids
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING, UNKNOWN, FieldSize


@dataclasses.dataclass(frozen=True)
class Schema:
    """The catalog of items, and an encoder for each feature."""

    catalog: Catalog
    encoders: tuple[FeatureEncoder, ...]

    @property
    def features(self) -> tuple[Feature, ...]:
        """The feature of each encoder."""
        return tuple(encoder.feature for encoder in self.encoders)

    def get_encoders(self, *scopes: Scope) -> list[FeatureEncoder]:
        """Returns the encoders of the features with one of `scopes`.

        A scope says what a feature describes, such as `user` or `item`.
        """
        return [encoder for encoder in self.encoders if encoder.feature.scope in scopes]

    def iterate_slots(self, *scopes: Scope) -> Iterator[tuple[FeatureEncoder, slice]]:
        """Yields `(encoder, column slice)` for each feature whose scope is in `scopes`.

        The slice locates the feature in the array of these features' concatenated ids. A scope says
        what a feature describes, such as `user` or `item`.
        """
        return _iterate_slots(self.get_encoders(*scopes))

    def get_field_sizes(self, *scopes: Scope) -> tuple[FieldSize, ...]:
        """Returns the embedding size specification of each feature whose scope is in `scopes`.

        It is the id count; `(id count, max values)` for a multi-valued feature; or `(id count, 1,
        dimensions)` for a text or vector feature. A scope says what a feature describes, such as
        `user` or `item`.
        """
        return tuple(encoder.size for encoder in self.get_encoders(*scopes))

    @property
    def auxiliary_labels(self) -> list[str]:
        """The names of the binary labels other than the click, such as a purchase."""
        return [encoder.feature.name for encoder in self.get_encoders("label")]

    def format_label_names(self, name: str) -> list[str]:
        """Returns one name per label: `name` for the click, then `name_<label>` for each other.

        Auxiliary labels are binary labels other than the click, such as a purchase.
        """
        return [name, *(f"{name}_{label}" for label in self.auxiliary_labels)]

    def list_count_key_features(self, *scopes: Scope) -> list[tuple[FeatureEncoder, int]]:
        """Lists the features of `scopes` by whose values impressions and clicks are counted.

        Each entry is the encoder and its first column in the concatenated ids of `scopes`. Text and
        vector features, and scopes outside `COUNT_FEATURE_SCOPES`, are left out.
        """
        return [
            (encoder, slots.start)
            for encoder, slots in self.iterate_slots(*scopes)
            if encoder.feature.scope in COUNT_FEATURE_SCOPES and not encoder.feature.is_content
        ]

    @property
    def count_table_sizes(self) -> tuple[int, ...]:
        """The number of ids in each table of impression and click counts.

        The first table is by item. One follows for each feature whose values are counted.
        """
        row_counts = (
            encoder.id_count
            for scope in COUNT_FEATURE_SCOPES
            for encoder, _ in self.list_count_key_features(scope)
        )
        return self.catalog.num_embedding_rows, *row_counts

    def iterate_dated_slots(self) -> Iterator[tuple[FeatureEncoder, slice]]:
        """Yields `(encoder, column slice)` for each item attribute that has versions."""
        for encoder, slots in self.iterate_slots("item"):
            if encoder.feature.name in self.catalog.attribute_timelines:
                yield encoder, slots

    def gather_attributes(self, items: np.ndarray, times: np.ndarray | float) -> np.ndarray:
        """Returns the attribute ids of the item indices `items`, as of `times`: `[..., slots]`.

        `times` is broadcast to the shape of `items`, and NaN selects the newest versions. An
        attribute is missing before the item's first version.
        """
        attributes = self.catalog.attributes[items]
        for encoder, slots in self.iterate_dated_slots():
            timeline = self.catalog.attribute_timelines[encoder.feature.name]
            attributes[..., slots] = timeline.look_up(items, times, encoder.missing_id)
        attributes[items == PADDING] = PADDING
        return attributes

    def gather_fields(self, items: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Returns `Catalog.gather_fields` of `items` `[B, ...]` as of `times` `[B]`.

        Without `times`, dated attributes have their newest versions.
        """
        fields = self.catalog.gather_fields(items)
        if self.catalog.attribute_timelines:
            item_times = np.nan if times is None else times.reshape(-1, *[1] * (items.ndim - 1))
            fields[..., 1:] = self.gather_attributes(items, item_times)
        return fields

    def build_count_keys(self, items: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Returns the ids by which `n` impressions index the count tables, as `[n, tables]`.

        The columns are the item index, the item's counted attributes, and then `features`. A count
        table holds impression and click counts by item, or by the values of one feature.

        Args:
            items: `[n]`, item indices.
            features: `[n, features]`, `ImpressionLog.features`. With dated attributes, it has all
                keys but the item. Otherwise it has those that are no item attributes.
        """
        if self.catalog.attribute_timelines:
            return np.column_stack([items, features])
        slots = [slot for _, slot in self.list_count_key_features("item")]
        return np.column_stack([items, self.catalog.attributes[items][:, slots], features])

    def get_content_tables(self) -> list[np.ndarray]:
        """Returns the fixed `[ids, dimensions]` embedding table of each text and vector feature."""
        return [encoder.vectors for encoder in self.encoders if isinstance(encoder, ContentEncoder)]

    def build_content_vectors(self) -> np.ndarray | None:
        """Concatenates each item's text and vector features, as `[item indices, dimensions]`.

        Each feature is L2-normalized, and so is the concatenation. An item with no such value gets
        zeros. The result is None if the schema has no such feature.
        """
        vectors = [
            normalize_rows(encoder.vectors)[self.catalog.attributes[:, slots.start]]
            for encoder, slots in self.iterate_slots("item")
            if isinstance(encoder, ContentEncoder)
        ]
        return normalize_rows(np.concatenate(vectors, axis=1)) if vectors else None

    def mask_label_dependent_attributes(self, fields: np.ndarray) -> np.ndarray:
        """Returns `fields` with the attributes that could leak the label set to their missing id.

        `fields` is `[..., 1 + attribute columns]`: each item's embedding index, and then its
        attribute ids. An attribute is masked if it varies within an item in over 1% of the labeled
        training rows, or if its missing rate differs between clicks and non-clicks.
        """
        is_static = [
            encoder.is_static
            for encoder in self.get_encoders("item")
            for _ in range(encoder.slot_count)
        ]
        return np.where([True, *is_static], fields, self.catalog.gather_fields(np.array(UNKNOWN)))

    def add_items(
        self,
        encoders: Sequence[FeatureEncoder],
        item_ids: pa.Array,
        columns: Mapping[str, Column],
        table_columns: Mapping[str, Column] | None,
    ) -> "Schema":
        """Returns a schema whose catalog also has `item_ids`. No new item gets an embedding.

        It has no versions and no item values. `dated_attributes.update_versions` adds those.

        Args:
            encoders: They replace this schema's, and keep its ids.
            columns: By feature name, the attributes of `item_ids`. They replace stored values.
            table_columns: Those of `columns` that come from an item table. They update
                `Catalog.in_item_table`, if it is set. None drops it.
        """
        base_catalog = self.catalog
        ids = extend_vocabulary(base_catalog.ids, pc.unique(item_ids))
        attributes = encode_attributes(encoders, ids, item_ids, columns, base=self)
        catalog = Catalog(
            ids, base_catalog.num_embedded, attributes, is_closed=base_catalog.is_closed
        )
        schema = Schema(catalog, tuple(encoders))
        if base_catalog.in_item_table is None or table_columns is None:
            return schema
        return schema.mark_table_items(item_ids, table_columns, base_catalog)

    def mark_table_items(
        self, item_ids: pa.Array, columns: Mapping[str, Column], base: Catalog | None
    ) -> "Schema":
        """Returns a schema whose `Catalog.in_item_table` flags the items of an item table.

        An item is flagged if the table gives it at least one attribute value that is in the
        vocabulary. It can then be recommended without an embedding.

        Args:
            columns: By feature name, the item table's attributes of `item_ids`.
            base: An earlier catalog. Its marked items stay marked while they have an attribute.
        """
        catalog = self.catalog
        item_indices = lookup_ids(item_ids, catalog.ids)
        has_value = catalog.attributes > UNKNOWN
        in_table = np.zeros(catalog.size, dtype=bool)
        if base and base.in_item_table is not None:
            in_table[lookup_ids(base.ids, catalog.ids)] = base.in_item_table[NUM_RESERVED_IDS:]
        for encoder, slots in self.iterate_slots("item"):
            if column := columns.get(encoder.feature.name):
                described_items = item_indices[column.codes != MISSING]
                in_table[described_items] |= has_value[described_items, slots].any(axis=1)
        in_table &= has_value.any(axis=1)
        return Schema(dataclasses.replace(catalog, in_item_table=in_table), self.encoders)


def encode_attributes(
    encoders: Sequence[FeatureEncoder],
    catalog_ids: pa.Array,
    item_ids: pa.Array,
    columns: Mapping[str, Column],
    base: Schema | None,
) -> np.ndarray:
    """Returns the attribute ids of all `catalog_ids`, as `[item indices, attribute columns]`.

    The first rows are those of the reserved indices, for padding and the unknown item.

    Args:
        encoders: Those with another scope than `item` are ignored.
        columns: By feature name, the attributes of `item_ids`.
        base: An earlier schema, which gives the values that `columns` lack.
    """
    encoders = [encoder for encoder in encoders if encoder.feature.scope == "item"]
    attributes = np.empty(
        (NUM_RESERVED_IDS + len(catalog_ids), sum(encoder.slot_count for encoder in encoders)),
        "int32",
    )
    for encoder, slots in _iterate_slots(encoders):
        attributes[:, slots] = encoder.missing_id
    attributes[PADDING] = PADDING
    if base:
        base_indices = lookup_ids(base.catalog.ids, catalog_ids)
        slot_pairs = zip(_iterate_slots(encoders), base.iterate_slots("item"), strict=True)
        for (_, slots), (base_encoder, base_slots) in slot_pairs:
            base_ids = base.catalog.attributes[NUM_RESERVED_IDS:, base_slots]
            attributes[base_indices, slots.start : slots.start + base_encoder.slot_count] = base_ids
    item_indices = lookup_ids(item_ids, catalog_ids)
    for encoder, slots in _iterate_slots(encoders):
        if encoder.feature.name in columns:
            values, codes = columns[encoder.feature.name]
            has_value = codes != MISSING
            ids = encoder.encode(Column(values, codes[has_value]))
            attributes[item_indices[has_value], slots] = ids
    return attributes


def concat_feature_ids(feature_ids: Sequence[np.ndarray], row_count: int) -> np.ndarray:
    """Concatenates per-feature id arrays by column. No arrays give the shape `[row_count, 0]`."""
    return np.concatenate([np.zeros((row_count, 0), dtype="int32"), *feature_ids], axis=1)


def _iterate_slots(encoders: Sequence[FeatureEncoder]) -> Iterator[tuple[FeatureEncoder, slice]]:
    """Yields each encoder, with its column slice in the concatenated ids of all features."""
    start = 0
    for encoder in encoders:
        yield encoder, slice(start, start + encoder.slot_count)
        start += encoder.slot_count
