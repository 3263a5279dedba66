"""The parent of a warm start, as a model for the warm start's own dataset.

The dataset's schema extends the parent's. The parent has learned nothing about the added items and
feature values, so it must read them as unknown, as it does in serving.
"""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.samples import Dataset
from tfreq.data.vocabulary import lookup_ids
from tfreq.models import ClickModel, SequenceModel
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tensors.large_tables import get_device_copies, read_rows, write_rows
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING, UNKNOWN

# A log must have this fraction of the clicks that the parent's counts were taken from. Counts from
# a shorter log, such as the newest day alone, would be worse than outdated ones.
MIN_COUNT_COVERAGE = 0.5


def can_refresh_counts(parent: TrainedModel, dataset: Dataset) -> bool:
    """Returns whether `dataset` is new and large enough to recompute the statistics of `parent`.

    `parent` is the model that a warm start began with, and its statistics are popularity and
    co-visitation, or impression and click counts. The log of `dataset` must not end before the
    training rows of `parent`, and must have at least `MIN_COUNT_COVERAGE` times as many training
    clicks as those statistics hold. A log without timestamps only has to meet the second condition.
    """
    log_end = dataset.trained_rows.log_end_time
    if parent.rows.end_time is not None and log_end is not None and log_end < parent.rows.end_time:
        return False
    return dataset.popularity.sum() >= MIN_COUNT_COVERAGE * count_stored_clicks(parent)


def build_parent_dataset(parent: TrainedModel, dataset: Dataset) -> Dataset:
    """Returns a warm start's `dataset`, adapted to evaluate or export its initial model `parent`.

    The result records the log rows that `parent` has trained on. Unless `dataset` is new and large
    enough to recompute the item statistics of `parent`, it also keeps that model's end timestamp
    and log row hashes. For a next-item model, items that `parent` has no embedding for are marked
    as such, so that it does not recommend them. The samples and the item indices stay the same.
    """
    rows = dataclasses.replace(dataset.trained_rows, learned=parent.rows.get_learned_rows())
    if not can_refresh_counts(parent, dataset):
        rows = dataclasses.replace(
            rows, end_time=parent.rows.end_time, row_hashes=parent.rows.row_hashes
        )
    return dataclasses.replace(limit_embedded_items(dataset, parent), trained_rows=rows)


def limit_embedded_items(dataset: Dataset, model: TrainedModel) -> Dataset:
    """Returns `dataset` with only those items marked as embedded that `model` has embeddings for.

    A next-item model would otherwise recommend new items, although it has learned nothing about
    them. For a click model, `dataset` is returned unchanged.
    """
    if not model.task.retrieves:
        return dataset
    embedded_count = model.schema.catalog.num_embedded
    catalog = dataclasses.replace(dataset.schema.catalog, num_embedded=embedded_count)
    schema = dataclasses.replace(dataset.schema, catalog=catalog)
    return dataclasses.replace(dataset, schema=schema)


def restore_parent_weights(
    network: SequenceModel, parent_network: SequenceModel, refresh_counts: bool
) -> None:
    """Makes `network`, a copy of `parent_network` with more ids, treat the added ids as unknown.

    Each added embedding row is overwritten in place with the embedding of the unknown id. The
    parent is the model that a warm start began with.

    Args:
        network: Initialized with the parent's weights, for larger vocabularies.
        parent_network: The parent's network.
        refresh_counts: Whether `network` keeps its own impression and click counts and item values,
            instead of getting the parent's.
    """
    weight_pairs = zip(parent_network.trainable_weights, network.trainable_weights, strict=True)
    for parent_weight, weight in weight_pairs:
        if network.is_embedding_table(weight):
            _copy_unknown_row(weight, first_index=parent_weight.shape[0])
    _restore_count_layer(network, parent_network, refresh_counts)
    if isinstance(network, ClickModel) and network.item_values and not refresh_counts:
        # Only the items with an embedding keep their indices in a warm start.
        row_count = parent_network.items.sizes[0]
        values = network.item_values.get_values()
        values[:row_count] = parent_network.item_values.get_values()[:row_count]
        network.item_values.set_values(values)


def remap_reranker(parent: TrainedModel, catalog: Catalog) -> RerankerState:
    """Returns the reranker of the model `parent`, reindexed to the item indices of `catalog`.

    Its per-item statistics, such as popularity and co-visitation, keep their values.
    """
    assert parent.reranker_state
    new_indices = lookup_ids(parent.schema.catalog.ids, catalog.ids)
    index_map = np.concatenate([[PADDING, UNKNOWN], new_indices])
    return parent.reranker_state.remap_items(index_map, catalog.size)


def count_stored_clicks(parent: TrainedModel) -> float:
    """Returns the number of clicks that the item statistics of the model `parent` are based on.

    They are its reranker's popularity counts, or a click model's tables of impression and click
    counts. It is 0 for a model that has neither.
    """
    if parent.reranker_state:
        return parent.reranker_state.count_events()
    if count_layer := getattr(parent.model, "counters", None):
        all_time_clicks = count_layer.tables[0].numpy()[NUM_RESERVED_IDS:, -1, 1]
        return float(all_time_clicks.sum(dtype="float64"))
    return 0.0


def _restore_count_layer(
    model: SequenceModel, parent_model: SequenceModel, refresh_counts: bool
) -> None:
    """Copies the state of the layer of impression and click counts from `parent_model` to `model`.

    Its `max_staleness_seconds` is always copied, and its count tables unless `refresh_counts` is
    set. It does nothing if `model` has no such layer.
    """
    if not (count_layer := getattr(model, "counters", None)):
        return
    count_layer.max_staleness_seconds.assign(parent_model.counters.max_staleness_seconds.numpy())
    if not refresh_counts:
        _copy_count_tables(count_layer.tables, parent_model.counters.tables)


def _copy_count_tables(
    tables: Sequence[keras.Variable], parent_tables: Sequence[keras.Variable]
) -> None:
    """Copies the count tables `parent_tables` into `tables`, which may have rows for more ids.

    Each of those added table rows gets the counts of the unknown id.
    """
    for table, parent_table in zip(tables, parent_tables, strict=True):
        indices = np.arange(table.shape[0])
        indices[parent_table.shape[0] :] = UNKNOWN
        table.assign(parent_table.numpy()[indices])


def _copy_unknown_row(table: keras.Variable, first_index: int) -> None:
    """Overwrites the embeddings `table[first_index:]` with that of the unknown id."""
    if first_index >= table.shape[0]:
        return
    indices = tf.range(first_index, table.shape[0])
    for variable in get_device_copies(table):
        write_rows(variable, indices, read_rows(variable, tf.fill(indices.shape, UNKNOWN)))
        variable.read_value_no_copy()  # so that later reads of the whole table do not copy it
