"""Exact top-k search of the catalog by dot product, under eligibility filters.

Evaluation, batch prediction and the exports all use it, in bounded memory.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from tfreq.data.examples.catalog import Catalog
from tfreq.errors import TfreqError
from tfreq.models import SequenceModel
from tfreq.retrieval.filters import NO_SCORE, EligibilityFilter, ItemFilter
from tfreq.tensors.constant_tables import create_constant_table, gather_rows
from tfreq.tensors.large_tables import (
    is_large,
    iterate_row_chunks,
    release_memory_if_large,
    write_chunks,
)
from tfreq.tensors.rowwise import compute_blockwise_top_k
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING

MAX_K = 1_000
# The scores of one chunk: 16 MB, which the allocator reuses.
SCORE_BUDGET = 2**22
# A chunk has no more items than for this many queries, because its embeddings take memory too.
MIN_BUDGETED_QUERIES = 128
MIN_CHUNK_SIZE = 1024
# A catalog up to this size is scored without chunks.
MAX_UNCHUNKED_ITEMS = 2**15


def check_k(k: int, name: str = "k") -> None:
    """Raises `TfreqError` unless `k`, the argument `name`, is an integer from 1 to `MAX_K`."""
    if not isinstance(k, int | np.integer) or not 1 <= k <= MAX_K:
        raise TfreqError(f"{name} must be from 1 to {MAX_K:,}, not {k!r}.")


def compute_item_scores(queries: tf.Tensor, embeddings: tf.Tensor) -> tf.Tensor:
    """Computes the dot products `[B, n]` of `queries` `[B, D]` with shared `embeddings` `[n, D]`.

    The training loss uses it too.
    """
    return tf.cast(tf.matmul(queries, embeddings, transpose_b=True), tf.float32)


def compute_pair_scores(queries: tf.Tensor, embeddings: tf.Tensor) -> tf.Tensor:
    """Computes the dot products `[B, n]` of each query with its own `embeddings` `[B, n, D]`."""
    products = tf.cast(queries, tf.float32)[:, None] * tf.cast(embeddings, tf.float32)
    return tf.reduce_sum(products, axis=2)


def build_item_embedding_table(model: SequenceModel, catalog: Catalog) -> keras.Variable:
    """Returns a variable `[items, D]` with the embeddings of the items that retrieval scores.

    It is the model's own id embedding table if that is the same, and otherwise a new constant.
    """
    if _can_reuse_id_embeddings(model, catalog):
        return model.items.tables[0].embeddings
    shape = (catalog.num_ranked, model.items.output_width)
    release_memory_if_large(shape)
    table = create_constant_table(tf.zeros(shape), "float32")

    def embed_chunk(chunk: tf.Tensor | None) -> tf.Tensor:
        """Computes the embeddings of the item indices `chunk`, or of all items for None."""
        indices = np.arange(catalog.num_ranked) if chunk is None else chunk.numpy()
        return tf.cast(model.embed_items(catalog.gather_fields(indices)), tf.float32)

    write_chunks([table.value], map(embed_chunk, iterate_row_chunks(shape)))
    return table


def compute_item_embeddings(
    model: SequenceModel, fields: keras.Variable, indices: slice | tf.Tensor
) -> tf.Tensor:
    """Computes the float32 embeddings that `model` gives the items at `indices`.

    `fields` has a row for each item, with its embedding row index and its attribute ids.
    """
    return tf.cast(model.embed_items(gather_rows(fields, indices)), tf.float32)


def _can_reuse_id_embeddings(model: SequenceModel, catalog: Catalog) -> bool:
    """Returns whether retrieval can use the model's id embedding table as its item embeddings.

    That holds if the model reads no item attributes, and retrieval scores exactly that table's
    rows.
    """
    return model.items.num_slots == 1 and catalog.num_ranked == catalog.num_embedding_rows


@dataclasses.dataclass(frozen=True)
class Retriever:
    """Finds the top k items for each query by scoring the whole catalog.

    Attributes:
        embed_items: Returns the embeddings of a tensor or a slice of retrievable item indices.
        use_chunks: Whether a large catalog is scored in chunks.
        item_filter: The items' availability and attributes. Without it, all items are available.
        score_scales: A factor for each item's score.
    """

    catalog: Catalog
    embed_items: Callable[[slice | tf.Tensor], tf.Tensor]
    use_chunks: bool = True
    item_filter: ItemFilter | None = None
    score_scales: keras.Variable | None = None

    @classmethod
    def from_table(
        cls, catalog: Catalog, table: keras.Variable, item_filter: ItemFilter | None = None
    ) -> Self:
        """Creates a retriever over a precomputed `table` of item embeddings."""
        return cls(catalog, functools.partial(gather_rows, table), item_filter=item_filter)

    @classmethod
    def from_model(
        cls, catalog: Catalog, model: SequenceModel, item_filter: ItemFilter | None = None
    ) -> Self:
        """Creates a retriever over the item embeddings of `model`.

        It reads the model's id embedding table if that already holds them. Otherwise they are
        precomputed, or above `LARGE_TABLE_ROW_COUNT` items computed on demand, to save memory.
        """
        if _can_reuse_id_embeddings(model, catalog) or not is_large([catalog.num_ranked]):
            return cls.from_table(catalog, build_item_embedding_table(model, catalog), item_filter)
        fields = create_constant_table(
            catalog.gather_fields(np.arange(catalog.num_ranked)), "int32"
        )
        return cls(
            catalog,
            functools.partial(compute_item_embeddings, model, fields),
            item_filter=item_filter,
        )

    @functools.cached_property
    def is_returnable(self) -> np.ndarray:
        """A mask over item indices of the items that retrieval may return.

        The network must be able to score them, and they must not be marked as unavailable.
        """
        is_available = self.item_filter.availability.is_available if self.item_filter else True
        return self.catalog.is_recommendable & is_available

    def retrieve_top_k(
        self,
        queries: tf.Tensor,
        k: tf.Tensor | int,
        excluded: tf.Tensor,
        allowed: tf.Tensor | None = None,
        attribute_filter: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the top `k` eligible item indices and scores, `[B, k]` each, for the `queries`.

        `excluded` and `allowed` are (query index, item index) pairs `[n, 2]`. A query with any
        `allowed` pair gets no other items. `attribute_filter` has a 0/1 row for each query, which
        marks the accepted attribute values.
        """
        eligibility = EligibilityFilter(excluded, allowed, self.item_filter, attribute_filter)
        return self.search(queries, k, eligibility)

    def search(
        self, queries: tf.Tensor, k: tf.Tensor | int, eligibility: EligibilityFilter
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the top `k` eligible items for each of the `queries` `[B, D]`, by exact search.

        A score is a dot product, times the item's factor in `self.score_scales` if that is set.

        Returns:
            Item indices and scores, `[B, k]` each, best first. Where too few items are eligible, a
            row ends with `PADDING` and `NO_SCORE`.
        """
        item_count = self.catalog.num_ranked
        is_returnable = self.is_returnable[:item_count]
        withheld_items = np.flatnonzero(~is_returnable).astype("int32")
        # A few items are cheaper to exclude row by row, and many by a pass over all scores.
        uses_dense_mask = len(withheld_items) > item_count // 100 + NUM_RESERVED_IDS
        if not uses_dense_mask:
            eligibility = eligibility.exclude_for_all_rows(withheld_items, tf.shape(queries)[0])
        is_chunked = self.use_chunks and item_count > MAX_UNCHUNKED_ITEMS
        select_top_k = compute_blockwise_top_k if is_chunked else tf.math.top_k

        def search_chunk(chunk: slice) -> tuple[tf.Tensor, tf.Tensor]:
            """Returns the top k item indices and scores of each query, among the items `chunk`.

            Ineligible items have the score `NO_SCORE`.
            """
            embeddings = self.embed_items(chunk)
            start = 0 if chunk.start is None else chunk.start
            size = tf.shape(embeddings)[0]
            scores = compute_item_scores(queries, embeddings)
            if self.score_scales is not None:
                scores *= self.score_scales.value[start : start + size]
            if uses_dense_mask:
                scores = tf.where(
                    tf.constant(is_returnable)[start : start + size], scores, NO_SCORE
                )
            scores = eligibility.mask_scores(scores, start)
            top_scores, columns = select_top_k(scores, tf.minimum(k, size))
            return columns + start, top_scores

        if is_chunked:
            items, scores = _search_in_chunks(search_chunk, queries, k, item_count)
        else:
            items, scores = search_chunk(slice(None))
        items = tf.where(tf.equal(scores, NO_SCORE), PADDING, items)
        paddings = [[0, 0], [0, k - tf.shape(items)[1]]]
        return tf.pad(items, paddings), tf.pad(scores, paddings, constant_values=NO_SCORE)


def _search_in_chunks(
    search_chunk: Callable[[slice], tuple[tf.Tensor, tf.Tensor]],
    queries: tf.Tensor,
    k: tf.Tensor | int,
    item_count: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each query's top `k` item indices and scores, by merging results chunk by chunk.

    It calls `search_chunk` on consecutive slices of the `item_count` items, which bounds memory.
    """
    budgeted_queries = tf.maximum(tf.shape(queries)[0], MIN_BUDGETED_QUERIES)
    chunk_size = tf.maximum(SCORE_BUDGET // budgeted_queries, MIN_CHUNK_SIZE)

    def merge_chunk(start: tf.Tensor, items: tf.Tensor, scores: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Searches the item chunk at `start`, and merges it into the top `items` and `scores`.

        As the body of a `tf.while_loop`, it returns the next start and the new items and scores.
        """
        end = tf.minimum(start + chunk_size, item_count)
        chunk_items, chunk_scores = search_chunk(slice(start, end))
        items = tf.concat([items, chunk_items], axis=1)
        scores = tf.concat([scores, chunk_scores], axis=1)
        top = tf.math.top_k(scores, tf.minimum(k, tf.shape(scores)[1]))
        return start + chunk_size, tf.gather(items, top.indices, batch_dims=1), top.values

    empty_scores = queries[:, :0]
    matrix_shape = tf.TensorShape([None, None])
    _, items, scores = tf.while_loop(
        cond=lambda start, *_: start < item_count,
        body=merge_chunk,
        loop_vars=(0, tf.cast(empty_scores, tf.int32), empty_scores),
        shape_invariants=(tf.TensorShape([]), matrix_shape, matrix_shape),
        parallel_iterations=1,
    )
    return items, scores
