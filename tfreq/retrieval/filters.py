"""Eligibility: which items a request may be given."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse
import tensorflow as tf

from tfreq.data.examples.item_tables import ItemAvailability
from tfreq.features.statistics_snapshot import replace_oov_indices
from tfreq.tensors.constant_tables import create_constant_table, gather_rows
from tfreq.tensors.rowwise import gather_in_rows, is_listed, to_row_pairs
from tfreq.utils.ids import PADDING, UNKNOWN

# The score of an ineligible item. JSON has no infinity.
NO_SCORE = tf.float32.min


class ItemFilter:
    """The availability and the filterable attributes of all items, as tables in a graph.

    An *attribute filter* is a 0/1 matrix with a row for each request, and a column for each value
    of each attribute. An item passes if, for every attribute, one of its values has a 1.
    """

    def __init__(self, availability: ItemAvailability) -> None:
        catalog = availability.schema.catalog
        self.availability = availability
        self._item_count = catalog.size
        self._vocabulary_sizes: list[int] = []
        self._filter_columns = []
        for vocabulary, slots in availability.filter_attributes:
            first_column = sum(self._vocabulary_sizes)
            columns = catalog.attributes[:, slots] + first_column
            self._filter_columns.append(create_constant_table(columns, "int32"))
            self._vocabulary_sizes.append(vocabulary.id_count)
        self._is_available = create_constant_table(availability.is_available, "bool")
        self.variables = [*self._filter_columns, self._is_available]

    def build_attribute_filter(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Builds a 0/1 matrix of the attribute values that each request accepts.

        It has a row for each request, and a column for each value of each attribute. `values` has
        the accepted value ids `[B, n]` of each filterable item attribute. A request whose ids are
        all padding accepts all values of that attribute.
        """
        blocks = []
        for vocabulary_size, ids in zip(self._vocabulary_sizes, values, strict=True):
            value_counts = tf.reduce_sum(tf.cast(ids > PADDING, tf.int32), axis=1, keepdims=True)
            block = tf.tile(tf.cast(value_counts < 1, tf.int32), [1, vocabulary_size])
            coordinates = to_row_pairs(ids, ids > UNKNOWN)
            ones = coordinates[:, 0] * 0 + 1
            blocks.append(tf.tensor_scatter_nd_update(block, coordinates, ones))
        return tf.concat(blocks, axis=1)

    def compute_mask(self, items: tf.Tensor, attribute_filter: tf.Tensor | None) -> tf.Tensor:
        """Returns whether each of the `items` `[B, n]` is available and has accepted attributes.

        `attribute_filter` has a 0/1 row of accepted values for each request, and None accepts all.
        `items` may have one row for all requests. An index beyond the catalog is an unknown item.
        """
        items = replace_oov_indices(items, self._item_count)
        mask = gather_rows(self._is_available, items)
        if attribute_filter is None:
            return mask
        for columns in self._filter_columns:
            slots = tf.unstack(gather_rows(columns, items), axis=2)
            matches = [gather_in_rows(attribute_filter, slot) for slot in slots]
            mask &= functools.reduce(tf.add, matches) > 0
        return mask


@dataclasses.dataclass(frozen=True)
class EligibilityFilter:
    """The items that each request of a batch may be given. Every condition is optional.

    It applies to lists of candidates, to dense scores and to sparse scores. Item indices may lie
    beyond the catalog.

    Attributes:
        excluded: (row, item index) pairs `[n, 2]` that are not eligible.
        allowed: Likewise. A row that has any such pair is given no other items.
        item_filter: The items' availability and attributes. Without it, all items are available.
        attribute_filter: The accepted attribute values, as `item_filter` builds them.
    """

    excluded: tf.Tensor | None = None
    allowed: tf.Tensor | None = None
    item_filter: ItemFilter | None = None
    attribute_filter: tf.Tensor | None = None

    def compute_mask(self, items: tf.Tensor) -> tf.Tensor:
        """Returns whether each of the `items` `[B, n]` may be recommended for its request.

        It must not be padding, excluded or unavailable, and must pass the request's allow list and
        attribute filter, if there are any.
        """
        mask = items > PADDING
        if self.excluded is not None:
            mask &= ~is_listed(items, self.excluded)
        if self.allowed is not None:
            has_allow_list = is_listed(tf.zeros_like(items[:, :1]), self.allowed * [1, 0])
            mask &= is_listed(items, self.allowed) | ~has_allow_list
        if self.item_filter:
            mask &= self.item_filter.compute_mask(items, self.attribute_filter)
        return mask

    def mask_scores(self, scores: tf.Tensor, start: tf.Tensor | int) -> tf.Tensor:
        """Returns `scores` `[B, n]` with `NO_SCORE` for the items that a request's filters reject.

        Column j is the item index `start + j`. Availability is left to the caller, because it is
        the same for all requests.
        """
        row_count, width = tf.unstack(tf.shape(scores), num=2)
        if self.item_filter and self.attribute_filter is not None:
            items = start + tf.range(width)[None]
            passes = self.item_filter.compute_mask(items, self.attribute_filter)
            scores = tf.where(passes, scores, NO_SCORE)
        if self.allowed is not None:
            ones = tf.ones_like(self.allowed[:, 0], tf.float32)
            has_list = tf.tensor_scatter_nd_update(tf.zeros([row_count]), self.allowed[:, :1], ones)
            coordinates = _select_pairs_in_range(self.allowed, start, width)
            allowed_scores = tf.gather_nd(scores, coordinates)
            scores = tf.where(has_list[:, None] > 0, NO_SCORE, scores)
            scores = tf.tensor_scatter_nd_update(scores, coordinates, allowed_scores)
        if self.excluded is not None:
            coordinates = _select_pairs_in_range(self.excluded, start, width)
            updates = tf.fill(tf.shape(coordinates)[:1], NO_SCORE)
            scores = tf.tensor_scatter_nd_update(scores, coordinates, updates)
        return scores

    def mask_sparse_scores(self, scores: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """Returns the sparse `scores` `[B, items]` without the excluded (request, item) entries.

        `self.excluded` must be a NumPy array. No other condition of the filter is applied.
        """
        assert self.excluded is not None
        rows, items = self.excluded.T
        flags = np.ones(len(rows), bool)
        return scores - scores * scipy.sparse.csr_array((flags, (rows, items)), shape=scores.shape)

    def exclude_for_all_rows(self, items: np.ndarray, row_count: tf.Tensor) -> "EligibilityFilter":
        """Returns a copy of the filter that also excludes `items` for all `row_count` requests."""
        indices = tf.range(row_count * len(items))
        excluded = tf.stack([indices // len(items), tf.gather(items, indices % len(items))], axis=1)
        if self.excluded is not None:
            excluded = tf.concat([excluded, self.excluded], axis=0)
        return dataclasses.replace(self, excluded=excluded)

    def split_by_row(self, row_count: tf.Tensor) -> Callable[[tf.Tensor], "EligibilityFilter"]:
        """Returns a function from a request's index to its own filter, as for a batch of size 1.

        `row_count` is the number of requests in the batch.
        """
        get_excluded = _group_pairs_by_row(self.excluded, row_count)
        get_allowed = _group_pairs_by_row(self.allowed, row_count)

        def get_row_filter(row: tf.Tensor) -> EligibilityFilter:
            """Returns the eligibility filter of the request at index `row`, as a batch of 1."""
            attribute_filter = self.attribute_filter
            if attribute_filter is not None:
                attribute_filter = tf.gather(attribute_filter, [row])
            return EligibilityFilter(
                get_excluded(row), get_allowed(row), self.item_filter, attribute_filter
            )

        return get_row_filter


def _select_pairs_in_range(
    row_pairs: tf.Tensor, start: tf.Tensor | int, width: tf.Tensor
) -> tf.Tensor:
    """Returns the (request, item) `row_pairs` whose item index is in `[start, start + width)`.

    The returned item indices are relative to `start`.
    """
    columns = row_pairs[:, 1] - start
    indices = tf.where((columns >= 0) & (columns < width))[:, 0]
    return tf.gather(tf.stack([row_pairs[:, 0], columns], axis=1), indices)


def _group_pairs_by_row(
    row_pairs: tf.Tensor | None, row_count: tf.Tensor
) -> Callable[[tf.Tensor], tf.Tensor | None]:
    """Returns a function from a request index to its pairs among (request, item) `row_pairs`.

    The returned pairs have 0 as their request index. The function returns None if `row_pairs` is
    None. The pairs are sorted only once.
    """
    if row_pairs is None:
        return lambda row: None
    # Each row gets a sentinel entry, so that its pairs lie between two sentinels.
    rows = tf.concat([tf.range(row_count), row_pairs[:, 0]], axis=0)
    order = tf.math.top_k(-rows, tf.size(rows)).indices
    sorted_items = tf.gather(tf.pad(row_pairs[:, 1], [[row_count, 0]]), order)
    sentinels = tf.cast(tf.where(order < row_count)[:, 0], tf.int32)
    boundaries = tf.concat([sentinels, [tf.size(rows)]], axis=0)

    def get_row_pairs(row: tf.Tensor) -> tf.Tensor:
        """Returns the items listed for the request `row`, as (0, item index) pairs."""
        indices = tf.range(tf.gather(boundaries, row) + 1, tf.gather(boundaries, row + 1))
        items = tf.gather(sorted_items, indices)
        return tf.stack([items * 0, items], axis=1)

    return get_row_pairs
