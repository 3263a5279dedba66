"""Fits a schema to a log, or extends a trained model's schema with a log's new items."""

import dataclasses

import numpy as np
import pyarrow as pa

from tfreq.data import attributes
from tfreq.data.examples import dated_attributes
from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.feature_encoders import ContentEncoder, FeatureEncoder
from tfreq.data.examples.schema import Schema, encode_attributes
from tfreq.data.examples.vocabulary_statistics import (
    VocabularyStatistics,
    compute_vocabulary_statistics,
    count_values,
)
from tfreq.data.features import Feature
from tfreq.data.log import MISSING, Column, InteractionLog
from tfreq.data.vocabulary import extend_vocabulary, is_in
from tfreq.errors import TfreqError


def fit_schema(
    log: InteractionLog,
    vocabulary_mask: np.ndarray,
    min_count: int,
    base: Schema | None = None,
    recommend_new_items: bool = True,
) -> Schema:
    """Fits the item catalog and the feature vocabularies to the rows in `vocabulary_mask`.

    An item or categorical value with fewer than `min_count` of those log rows gets no embedding,
    unless `base` has one for it. The ids of the earlier schema `base` are kept. With
    `recommend_new_items`, an item of an item table may be recommended without an embedding.
    """
    statistics = compute_vocabulary_statistics(log, vocabulary_mask)
    cutoff_time = None
    if "time" in log.rows and vocabulary_mask.any():
        cutoff_time = float(log.rows["time"][vocabulary_mask].max())
    return build_schema(statistics, min_count, base, recommend_new_items, cutoff_time)


def build_schema(
    statistics: VocabularyStatistics,
    min_count: int,
    base: Schema | None,
    recommend_new_items: bool,
    cutoff_time: float | None = None,
    held_out_time: float = np.inf,
) -> Schema:
    """Builds the vocabularies and the catalog, which has all items with their attributes.

    Args:
        min_count: An item or a feature value with fewer rows gets no embedding.
        base: An earlier schema, whose ids are kept.
        recommend_new_items: Whether an item of an item table may be recommended without an
            embedding.
        cutoff_time: The time of the newest training row, or None if the log has no times. No
            vocabulary reads a later version of a dated attribute.
        held_out_time: The time of the oldest held-out row. The attributes and values that the
            catalog has for all requests come from no version after either time.
    """
    log = statistics.log
    dated_attributes.check_versions(log, base, has_times=cutoff_time is not None)
    cutoff_time = np.inf if cutoff_time is None else cutoff_time
    dated_attributes.check_versions_precede(log, cutoff_time)
    catalog_time = min(cutoff_time, held_out_time)
    encoders, item_columns = _fit_encoders(statistics, min_count, base, cutoff_time)
    first_values = dated_attributes.select_first_values(log.item_versions, log.items, catalog_time)
    table_columns = _get_item_table_columns(log) | first_values
    item_columns |= dated_attributes.drop_known_items(first_values, log.items, base)
    has_content = any(feature.is_content for feature in log.features)
    lists_items = recommend_new_items and (bool(table_columns) or has_content)
    item_ids, embedded_count = _order_catalog_items(
        statistics, min_count, base, table_columns if lists_items else {}
    )
    item_attributes = encode_attributes(encoders, item_ids, log.items, item_columns, base)
    catalog = Catalog(item_ids, embedded_count, item_attributes, is_closed=bool(table_columns))
    schema = dated_attributes.update_versions(
        Schema(catalog, encoders), base, log.item_versions, catalog_time
    )
    if not lists_items:
        return schema
    return schema.mark_table_items(log.items, table_columns, base.catalog if base else None)


def extend_schema(schema: Schema, log: InteractionLog, is_test: bool = False) -> Schema:
    """Returns a trained model's `schema` with the new items of `log`, which get no embedding.

    Values from the log's item table also replace the attributes of known items, and new texts and
    vectors get ids. If the catalog is closed to unlisted ids, new items outside that table are
    flagged in `Catalog.is_unverified`, and are not recommended.

    The versions of a dated table are merged into the stored ones. With `is_test`, rows of the log
    are scored, so the catalog describes no item by a version from after the model's training.
    """
    if is_test:
        dated_attributes.check_versions(log, schema, has_times="time" in log.rows)
    updates = dated_attributes.collect_updates(log, schema)
    catalog = schema.catalog
    catalog_time = catalog.versions.catalog_time if catalog.versions else -np.inf
    first_values = dated_attributes.select_first_values(
        updates, log.items, catalog_time if is_test else np.inf
    )
    is_old = is_in(log.items, catalog.ids)
    table_columns = _get_item_table_columns(log)
    columns = table_columns | dated_attributes.drop_known_items(first_values, log.items, schema)
    for feature, encoder in _match_encoders(log, schema).items():
        if feature.scope == "item" and feature.name not in columns and encoder.is_static:
            first_rows = np.where(is_old, MISSING, attributes.find_first_rows(log, feature))
            columns[feature.name] = attributes.gather_values(log, feature, first_rows)
    encoders = []
    for encoder in schema.encoders:
        versions = updates.get(encoder.feature.name)
        if encoder.feature.is_content and versions:
            encoder = encoder.extend_for_values(versions.values)
        elif encoder.feature.is_content and encoder.feature.name in columns:
            encoder = encoder.extend_for_values(_get_used_values(columns[encoder.feature.name]))
        encoders.append(encoder)
    new_schema = schema.add_items(encoders, log.items, columns, table_columns | first_values)
    new_schema = dated_attributes.update_versions(new_schema, schema, updates, catalog_time)
    if not catalog.is_closed:
        return new_schema
    is_unverified = _find_unverified_items(table_columns, is_old, catalog.size)
    new_catalog = dataclasses.replace(new_schema.catalog, is_unverified=is_unverified)
    return Schema(new_catalog, new_schema.encoders)


def _fit_encoders(
    statistics: VocabularyStatistics, min_count: int, base: Schema | None, cutoff_time: float
) -> tuple[tuple[FeatureEncoder, ...], dict[str, Column]]:
    """Fits an encoder (a vocabulary, buckets or a PCA) for each feature, keeping the ids of `base`.

    Returns the encoders, and a dict from each item attribute's name to its raw value for each item.
    A dated attribute is not in it, and is fitted on its versions up to `cutoff_time`.
    """
    log = statistics.log
    base_encoders = _match_encoders(log, base) if base else {}
    encoders = []
    item_columns = {}
    for feature in base_encoders or log.features:
        base_encoder = base_encoders.get(feature)
        was_static = base_encoder.is_static if base_encoder else True
        is_static = was_static and feature.name not in statistics.label_dependent_features
        if versions := log.item_versions.get(feature.name):
            values, counts = dated_attributes.count_versions(versions, statistics, cutoff_time)
        elif feature.scope == "item":
            column = statistics.get_item_column(feature, is_static)
            item_columns[feature.name] = column
            values, counts = count_values(column, weights=statistics.item_counts)
        else:
            values, counts = statistics.value_counts[feature.name]
        encoder_class = ContentEncoder if feature.is_content else FeatureEncoder
        encoder = encoder_class.fit(feature, values, counts, min_count, base_encoder)
        encoders.append(dataclasses.replace(encoder, is_static=is_static))
    return tuple(encoders), item_columns


def _order_catalog_items(
    statistics: VocabularyStatistics,
    min_count: int,
    base: Schema | None,
    table_columns: dict[str, Column],
) -> tuple[pa.Array, int]:
    """Returns the catalog's item ids in index order, and how many leading ones get an embedding.

    Those are the embedded items of `base`, and then the items with at least `min_count` of the log
    rows that vocabularies are fitted on.

    Args:
        table_columns: Columns of an item table. The items that they describe directly follow the
            embedded ones, so that retrieval can stop at the last item that it may return.
    """
    log = statistics.log
    base_ids = base.catalog.ids if base else pa.array([], pa.string())
    base_embedded_count = base.catalog.num_embedded if base else 0
    frequent_ids = log.items.filter(statistics.item_counts >= min_count)
    ids = extend_vocabulary(base_ids[:base_embedded_count], frequent_ids)
    embedded_count = len(ids)
    if table_columns:
        in_table = np.any([column.codes != MISSING for column in table_columns.values()], axis=0)
        # They are sorted by id, so that the order of tied scores reveals nothing about the log.
        ids = extend_vocabulary(ids, log.items.filter(in_table).sort())
    ids = extend_vocabulary(ids, base_ids)
    return extend_vocabulary(ids, log.items), embedded_count


def _find_unverified_items(
    table_columns: dict[str, Column], is_old: np.ndarray, old_size: int
) -> np.ndarray | None:
    """Returns a mask by item index of the items in neither the old catalog nor the item table.

    `is_old` says which of the log's items the old catalog has, and `old_size` is its number of
    indices. The result is None if there is no such item.
    """
    is_unverified = ~is_old
    for column in table_columns.values():
        is_unverified &= column.codes == MISSING
    if not is_unverified.any():
        return None
    return np.append(np.zeros(old_size, dtype=bool), is_unverified[~is_old])


def _get_item_table_columns(log: InteractionLog) -> dict[str, Column]:
    """Returns the columns of `log` that come from an item table, by feature name."""
    return {
        feature.name: column
        for feature, column in log.features.items()
        if feature.scope == "item" and not attributes.is_row_attribute(log, feature)
    }


def _get_used_values(column: Column) -> pa.Array:
    """Returns the distinct values that occur in the dictionary-encoded `column`."""
    return column.values.take(np.unique(column.codes[column.codes != MISSING]))


def _match_encoders(log: InteractionLog, schema: Schema) -> dict[Feature, FeatureEncoder]:
    """Maps each feature of `log` to its encoder in `schema`, in the schema's order.

    Raises:
        TfreqError: If the log and the schema have different features.
    """
    actual, expected = (
        sorted(f"{feature.name} ({feature.scope}, {feature.kind})" for feature in features)
        for features in (log.features, schema.features)
    )
    if actual != expected:
        raise TfreqError(
            f"The run was trained with the features {expected}, but this log has {actual}."
        )
    features_by_name = {feature.name: feature for feature in log.features}
    return {features_by_name[encoder.feature.name]: encoder for encoder in schema.encoders}
