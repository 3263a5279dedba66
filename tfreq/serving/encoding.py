"""The vocabularies of a `Schema` as lookup tables inside a TensorFlow graph."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.schema import Schema
from tfreq.data.features import Scope
from tfreq.data.id_normalization import build_alias_table
from tfreq.data.inputs import (
    CANDIDATES,
    HISTORY,
    IMPRESSION_TIMES,
    IMPRESSIONS,
    NOW,
    TIMES,
    get_aligned_input_name,
)
from tfreq.features.dated_features import ItemValueLookup
from tfreq.tensors.constant_tables import create_constant_table, gather_rows
from tfreq.tensors.large_tables import CHUNK_ROW_COUNT
from tfreq.tensors.timeline_table import TimelineTable
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING, UNKNOWN

# A larger vocabulary is stored as sorted fingerprints.
MAX_HASH_TABLE_SIZE = 2**16
# For each item list, the input with the times as of which its dated attributes are read.
TIME_INPUT_BY_LIST_NAME = {
    HISTORY.name: TIMES,
    IMPRESSIONS.name: IMPRESSION_TIMES,
    CANDIDATES.name: NOW,
}


class Vocabularies:
    """Encodes the raw values of a request, and decodes item indices, inside a graph.

    Args:
        schema: The model's schema.
        filter_schema: The schema whose feature vocabularies are looked up. They may continue past
            the model's, with values that only attribute filters use.
        first_placeholder: For ONNX. Each lookup table then holds only its own number, counted from
            this one, and gets its `placeholder_entries` after the conversion.
        decodes_all_items: Whether outputs may name any item, and not only one that is retrievable.
        stores_values: Whether to store the versions that `apply_dated_values` reads, if any.

    Attributes:
        fields: `Catalog.gather_fields` of all items.
        tables, variables: What an export must save.
        placeholder_entries: The keys and ids of each placeholder table, by its number.
    """

    def __init__(
        self,
        schema: Schema,
        filter_schema: Schema,
        first_placeholder: int | None,
        decodes_all_items: bool,
        stores_values: bool = False,
    ) -> None:
        self.schema = schema
        catalog = schema.catalog
        token_encoders = [
            encoder for encoder in filter_schema.encoders if encoder.has_string_vocabulary
        ]
        vocabularies = [catalog.ids, *(encoder.vocabulary for encoder in token_encoders)]
        self.placeholder_entries: dict[int, tuple[pa.Array, np.ndarray]] = {}
        lookups = []
        for index, vocabulary in enumerate(vocabularies):
            holds_item_ids = index == 0
            if first_placeholder is None:
                lookups.append(_create_lookup_table(vocabulary, holds_item_ids))
            else:
                table_number = first_placeholder + index
                self.placeholder_entries[table_number] = build_alias_table(
                    vocabulary, holds_item_ids
                )
                lookups.append(_create_hash_table(pa.array([str(table_number)]), np.zeros(1)))
        self._item_table = lookups[0]
        self._feature_tables = {
            encoder.feature.name: table
            for encoder, table in zip(token_encoders, lookups[1:], strict=True)
        }

        decoded_count = catalog.size if decodes_all_items else catalog.num_ranked
        decoded_ids = catalog.ids[: decoded_count - NUM_RESERVED_IDS]
        id_chunks = (_to_string_tensor(chunk) for _, chunk in _iterate_chunks(decoded_ids))
        self._raw_ids = create_constant_table(
            tf.concat([[""] * NUM_RESERVED_IDS, *id_chunks], axis=0), "string"
        )
        self.fields = create_constant_table(catalog.gather_fields(np.arange(catalog.size)), "int32")

        self.tables = []
        self.variables = [self._raw_ids, self.fields]
        self._timeline_tables = {
            name: TimelineTable(timeline) for name, timeline in catalog.attribute_timelines.items()
        }
        for timeline_table in self._timeline_tables.values():
            self.variables += timeline_table.variables
        self._value_lookup = None
        if stores_values and catalog.value_timeline:
            self._value_lookup = ItemValueLookup(catalog)
            self.variables += self._value_lookup.variables
        for table in lookups:
            if isinstance(table, _FingerprintTable):
                self.variables += table.variables
            else:
                self.tables.append(table)

    def lookup_items(self, raw_ids: tf.Tensor) -> tf.Tensor:
        """Returns the catalog index of each of the item ids `raw_ids`.

        An id outside the catalog gets `UNKNOWN`, and a missing value such as "" gets `PADDING`.
        """
        return _lookup_keys(self._item_table, raw_ids)

    def decode_items(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Returns the raw id of each of `item_indices`, or "" for a reserved index."""
        return tf.gather(self._raw_ids.value, item_indices)

    def get_item_fields(
        self, item_indices: tf.Tensor, request: Mapping[str, tf.Tensor], prefix: str
    ) -> tf.Tensor:
        """Returns the integer ids that the network embeds for each of the catalog's `item_indices`.

        The new last axis has the item's index in the id embedding table, then the ids of its
        attribute values. `prefix` names the request's item list, such as `candidates`. A
        non-missing value of the input `<prefix>_<attribute>` in `request` overrides the catalog's
        value. A dated attribute is read as of the list's times in `request`, such as `times` or
        `now`, and has its newest version where there is none. An empty `prefix` gives the fields
        that retrieval reads, which do not depend on a time.
        """
        fields = gather_rows(self.fields, item_indices)
        encoders = self.schema.get_encoders("item")
        input_names = [get_aligned_input_name(prefix, encoder.feature) for encoder in encoders]
        timeline_tables = self._timeline_tables if prefix else {}
        if not timeline_tables and request.keys().isdisjoint(input_names):
            return fields
        columns = tf.split(fields, [1, *(encoder.slot_count for encoder in encoders)], axis=-1)
        for index, (encoder, name) in enumerate(zip(encoders, input_names, strict=True), 1):
            if timeline_table := timeline_tables.get(encoder.feature.name):
                times = _get_item_times(request, prefix)
                ids, has_version = timeline_table.look_up(item_indices, times)
                is_missing = tf.cast(~has_version & (item_indices > PADDING), tf.int32)
                columns[index] = ids + encoder.missing_id * is_missing[..., None]
            if name in request:
                ids = self.encode_feature(encoder, request[name])
                has_value = tf.reduce_max(ids, axis=-1, keepdims=True) > PADDING
                columns[index] = tf.where(has_value, ids, columns[index])
        return tf.concat(columns, axis=-1)

    def apply_dated_values(
        self, values: tf.Tensor, candidates: tf.Tensor, request: Mapping[str, tf.Tensor]
    ) -> tf.Tensor:
        """Returns the `values` of the item indices `candidates` `[B, C]`, or a dated table's.

        The table takes precedence where it has a value as of `now`, by default the newest.
        """
        if not self._value_lookup:
            return values
        times = _get_item_times(request, CANDIDATES.name)
        time = None if times is None else times[:, 0]
        dated_values, is_known = self._value_lookup.look_up(candidates, time)
        return dated_values + values * tf.cast(~is_known, tf.float32)

    def encode_features(self, request: Mapping[str, tf.Tensor], *scopes: Scope) -> tf.Tensor | None:
        """Encodes the request's raw values of the features in `scopes` as embedding ids.

        A scope is the entity that a feature describes, such as "user". Returns the ids concatenated
        on the last axis, or None if there are no such features. A missing value of a single-valued
        feature becomes `UNKNOWN`.
        """
        columns = []
        for encoder in self.schema.get_encoders(*scopes):
            ids = self.encode_feature(encoder, request[encoder.feature.name])
            columns.append(ids if encoder.feature.kind == "multi" else tf.maximum(ids, UNKNOWN))
        return tf.concat(columns, axis=-1) if columns else None

    def lookup_tokens(self, encoder: FeatureEncoder, values: tf.Tensor) -> tf.Tensor:
        """Returns the id of each string of `values` in the vocabulary of `encoder`'s feature.

        This includes ids that have no embedding and that only attribute filters use.
        """
        return _lookup_keys(self._feature_tables[encoder.feature.name], values)

    def encode_feature(self, encoder: FeatureEncoder, values: tf.Tensor) -> tf.Tensor:
        """Encodes one feature's raw `values` as embedding ids `[..., encoder.slot_count]`.

        A number becomes its bucket's id, a category its vocabulary id, and a multi-valued feature
        the ids of its first tokens. A missing value is `PADDING`, and a string without an embedding
        is `UNKNOWN`.
        """
        if encoder.feature.kind == "numeric":
            boundaries = np.append(encoder.vocabulary.to_numpy(), np.float32("nan"))
            buckets = tf.reduce_sum(tf.cast(values[..., None] >= boundaries, tf.int32), axis=-1)
            return tf.where(tf.math.is_nan(values), PADDING, NUM_RESERVED_IDS + buckets)[..., None]
        ids = self.lookup_tokens(encoder, values)
        ids = tf.where(ids < encoder.id_count, ids, UNKNOWN)
        if encoder.feature.kind == "categorical":
            return ids[..., None]
        # The n-th token that is not padding goes into the n-th slot.
        token_ranks = tf.cumsum(tf.cast(ids > PADDING, tf.int32), axis=-1)
        slots = [
            tf.where(token_ranks == slot + 1, ids, PADDING) for slot in range(encoder.slot_count)
        ]
        return tf.reduce_sum(tf.stack(slots, axis=-1), axis=-2)


def _get_item_times(request: Mapping[str, tf.Tensor], list_name: str) -> tf.Tensor | None:
    """Returns the float64 times `[B, n]` or `[B, 1]` of the item list `list_name`, or None."""
    spec = TIME_INPUT_BY_LIST_NAME[list_name]
    times = request.get(spec.name)
    # A feature may have the name of a time input, but it is never float64.
    if times is None or times.dtype != spec.dtype:
        return None
    return times if spec.aligned_with else times[:, None]


class _FingerprintTable:
    """A lookup table of sorted key hashes: 12 bytes a key, where a string hash table has hundreds.

    With 63 bits, two of ten million keys collide in fewer than one export in 100,000.
    """

    def __init__(self, vocabulary: pa.Array, holds_item_ids: bool) -> None:
        canonical_entries = []
        alias_entries = []
        for start, chunk in _iterate_chunks(vocabulary):
            keys, ids = build_alias_table(chunk, holds_item_ids)
            hashes = _hash_keys(_to_string_tensor(keys)).numpy()
            ids = np.where(ids == PADDING, ids, start + ids)
            canonical_entries.append((hashes[: len(chunk)], ids[: len(chunk)]))
            alias_entries.append((hashes[len(chunk) :], ids[len(chunk) :]))
        # A lookup finds the first of equal keys, which must be a canonical id and not an alias.
        entries = canonical_entries + alias_entries
        hashes = np.concatenate([chunk_hashes for chunk_hashes, _ in entries])
        ids = np.concatenate([chunk_ids for _, chunk_ids in entries])
        order = np.argsort(hashes, kind="stable")
        self._hashes = create_constant_table(hashes[order], "int64")
        self._ids = create_constant_table(ids[order], "int32")
        self.variables = [self._hashes, self._ids]

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        """Returns the id of each of `keys`, or `UNKNOWN`, as a flat tensor."""
        hashes = _hash_keys(tf.reshape(keys, [-1]))
        sorted_hashes = tf.identity(self._hashes.value)
        indices = tf.minimum(tf.searchsorted(sorted_hashes, hashes), sorted_hashes.shape[0] - 1)
        is_match = tf.equal(tf.gather(sorted_hashes, indices), hashes)
        return tf.where(is_match, gather_rows(self._ids, indices), UNKNOWN)


def _hash_keys(keys: tf.Tensor) -> tf.Tensor:
    """Returns a 63-bit fingerprint of each of the strings `keys`."""
    return tf.strings.to_hash_bucket_fast(keys, 2**63 - 1)


def _iterate_chunks(strings: pa.Array) -> Iterator[tuple[int, pa.Array]]:
    """Yields (start index, slice) pairs that cover `strings`, `CHUNK_ROW_COUNT` at a time.

    Converting all `strings` to a tensor in one step would take much more memory.
    """
    for start in range(0, len(strings), CHUNK_ROW_COUNT):
        yield start, strings[start : start + CHUNK_ROW_COUNT]


def _to_string_tensor(strings: pa.Array) -> tf.Tensor:
    """Converts an Arrow array of strings into a tensor."""
    return tf.constant(strings.to_numpy(zero_copy_only=False), tf.string)


def _lookup_keys(table: Any, keys: tf.Tensor) -> tf.Tensor:
    """Returns the int32 ids of `keys` in `table`, in the shape of `keys`."""
    # The reshape tells tf2onnx the rank, which it loses at a table.
    return tf.reshape(tf.cast(table.lookup(keys), tf.int32), tf.unstack(tf.shape(keys)))


def _create_lookup_table(
    vocabulary: pa.Array, holds_item_ids: bool
) -> tf.lookup.StaticHashTable | _FingerprintTable:
    """Creates a TensorFlow lookup table from each string of `vocabulary` to its integer id.

    Aliases of a string, such as `7.0` for `7`, map to the same id. With `holds_item_ids`, it uses
    the alias rules for ids, which are narrower than those for feature values. Above
    `MAX_HASH_TABLE_SIZE` entries it is a compact table of sorted hashes, not a `StaticHashTable`. A
    string outside `vocabulary` maps to `UNKNOWN`, and a missing-value token such as "" to
    `PADDING`.
    """
    if len(vocabulary) > MAX_HASH_TABLE_SIZE:
        return _FingerprintTable(vocabulary, holds_item_ids)
    keys, ids = build_alias_table(vocabulary, holds_item_ids)
    return _create_hash_table(keys, ids)


def _create_hash_table(keys: pa.Array, ids: np.ndarray) -> tf.lookup.StaticHashTable:
    """Creates a table that maps `keys` to `ids`, and any other string to `UNKNOWN`."""
    initializer = tf.lookup.KeyValueTensorInitializer(_to_string_tensor(keys), ids.astype("int64"))
    return tf.lookup.StaticHashTable(initializer, UNKNOWN)
