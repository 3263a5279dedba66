"""Approximate top-k search, which scores only the items of an IVF index's best lists."""

import dataclasses
from typing import Self

import keras
import tensorflow as tf

from tfreq.retrieval.brute_force import Retriever, compute_item_scores
from tfreq.retrieval.filters import NO_SCORE, EligibilityFilter
from tfreq.retrieval.ivf_index import RECALL_CUTOFF, IVFIndex
from tfreq.tensors.constant_tables import create_constant_table, gather_rows
from tfreq.utils.ids import PADDING

# While too few items pass a filter, the number of probed lists is multiplied by this.
PROBE_GROWTH = 4
# Each excluded item adds this many to the scan budget, because excluded items tend to score best.
BUDGET_PER_EXCLUDED_ITEM = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class ApproximateRetriever(Retriever):
    """Searches an IVF index. The scores that it returns are exact.

    Queries are processed one by one, each with the batch's largest k.
    """

    inverted_lists: keras.Variable
    centroids: keras.Variable
    score_biases: keras.Variable
    returnable_mask: keras.Variable
    scan_budget: int

    @classmethod
    def from_index(cls, exact: Retriever, index: IVFIndex) -> Self:
        """Creates a retriever that searches `index`, with the embeddings and filters of `exact`."""
        return cls(
            **{field.name: getattr(exact, field.name) for field in dataclasses.fields(exact)},
            inverted_lists=create_constant_table(index.items, "int32"),
            centroids=create_constant_table(index.centroids, "float32"),
            score_biases=create_constant_table(index.score_biases, "float32"),
            returnable_mask=create_constant_table(exact.is_returnable, "bool"),
            scan_budget=index.scan_budget,
        )

    @property
    def variables(self) -> list[keras.Variable]:
        """The tables of the index, which an export must store."""
        return [self.inverted_lists, self.centroids, self.score_biases, self.returnable_mask]

    def search(
        self, queries: tf.Tensor, k: tf.Tensor | int, eligibility: EligibilityFilter
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns approximately the top `k` eligible items and their scores, `[B, k]` each.

        A query scores only the items of the best inverted lists of the IVF index, up to a scan
        budget. Items that fail an attribute filter do not count toward it. A query with an allow
        list instead scores all of its items that are available and pass the attribute filter.
        """
        row_count = tf.shape(queries)[0]
        list_scores = compute_item_scores(queries, self.centroids.value) + self.score_biases.value
        get_row_filter = eligibility.split_by_row(row_count)
        depth_factor = tf.maximum(tf.cast(k, tf.float32) / RECALL_CUTOFF, 1.0)
        budget = tf.maximum(tf.cast(self.scan_budget * depth_factor, tf.int32), k)

        def search_next_query(
            row: tf.Tensor, items: tf.Tensor, scores: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            """Searches the IVF index for the query at index `row`, as a `tf.while_loop` body.

            Returns `row + 1`, and `items` and `scores` with that query's top k appended as a row.
            """
            row_filter = get_row_filter(row)
            candidates = self._collect_items_to_score(
                tf.gather(list_scores, row), k, budget, row_filter
            )
            query = tf.gather(queries, [row])
            row_items, row_scores = self._select_top_k(query, candidates, k, row_filter)
            items = tf.concat([items, row_items], axis=0)
            return row + 1, items, tf.concat([scores, row_scores], axis=0)

        matrix_shape = tf.TensorShape([None, None])
        _, items, scores = tf.while_loop(
            cond=lambda row, *_: row < row_count,
            body=search_next_query,
            loop_vars=(0, tf.zeros([0, k], tf.int32), tf.zeros([0, k])),
            shape_invariants=(tf.TensorShape([]), matrix_shape, matrix_shape),
            parallel_iterations=4,
        )
        return items, scores

    def _collect_items_to_score(
        self,
        list_scores: tf.Tensor,
        k: tf.Tensor | int,
        budget: tf.Tensor,
        row_filter: EligibilityFilter,
    ) -> tf.Tensor:
        """Returns the item indices `[n]` to score exactly for one query.

        They are the available items of its allow list, if it has one. Otherwise they come from the
        inverted lists with the highest `list_scores`: up to `budget` items, plus
        `BUDGET_PER_EXCLUDED_ITEM` for each excluded item. All pass the attribute filter.
        """
        excluded_count = _count_excluded_items(row_filter)
        max_count = budget + BUDGET_PER_EXCLUDED_ITEM * excluded_count
        if row_filter.allowed is not None:
            max_count *= tf.cast(tf.size(row_filter.allowed) < 1, tf.int32)
        min_count = max_count
        if row_filter.attribute_filter is None:
            min_count = tf.minimum(max_count, k + excluded_count)
        items = self._probe_lists(list_scores, min_count, max_count, row_filter)
        if row_filter.allowed is None:
            return items
        allowed = row_filter.allowed[:, 1]
        allowed = tf.unique(tf.where(allowed < self.catalog.size, allowed, PADDING))[0]
        allowed = _select_by_mask(allowed, gather_rows(self.returnable_mask, allowed))
        return tf.concat([items, _filter_by_attributes(allowed, row_filter)], axis=0)

    def _probe_lists(
        self,
        list_scores: tf.Tensor,
        min_count: tf.Tensor,
        max_count: tf.Tensor,
        row_filter: EligibilityFilter,
    ) -> tf.Tensor:
        """Returns up to `max_count` items of the inverted lists with the highest `list_scores`.

        Only items that pass the attribute filter of `row_filter` count. More lists are probed until
        `min_count` pass, or none is left.
        """
        list_count, list_length = self.inverted_lists.shape

        def read_top_lists(probe_count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            """Reads the `probe_count` inverted lists that score highest for the query.

            Returns `probe_count` capped at the number of lists, and the items of those lists that
            pass the attribute filter, without padding.
            """
            probe_count = tf.minimum(probe_count, list_count)
            list_indices = tf.math.top_k(list_scores, probe_count).indices
            items = tf.reshape(gather_rows(self.inverted_lists, list_indices), [-1])
            return probe_count, _filter_by_attributes(items, row_filter)

        _, items = tf.while_loop(
            cond=lambda probe_count, items: (
                (probe_count < list_count) & (tf.size(items) < min_count)
            ),
            body=lambda probe_count, _: read_top_lists(probe_count * PROBE_GROWTH),
            loop_vars=read_top_lists((max_count + list_length - 1) // list_length),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
        )
        return items[:max_count]

    def _select_top_k(
        self, query: tf.Tensor, items: tf.Tensor, k: tf.Tensor | int, row_filter: EligibilityFilter
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Scores `items` `[n]` for `query` `[1, D]`, and returns the top `k` items and scores.

        Both are `[1, k]`, padded with `PADDING` and `NO_SCORE`. The items on the exclusion list of
        `row_filter` are skipped.
        """
        items = tf.pad(items, [[0, k]])
        scores = tf.where(
            items > PADDING, compute_item_scores(query, self.embed_items(items))[0], NO_SCORE
        )
        # Only the items that can reach the top k are looked up among the excluded ones.
        contender_count = tf.minimum(k + _count_excluded_items(row_filter), tf.size(items))
        contenders = tf.math.top_k(scores, contender_count)
        items = tf.gather(items, contenders.indices)
        is_eligible = EligibilityFilter(row_filter.excluded).compute_mask(items[None])[0]
        top = tf.math.top_k(tf.where(is_eligible, contenders.values, NO_SCORE), k)
        items = tf.where(top.values > NO_SCORE, tf.gather(items, top.indices), PADDING)
        return items[None], top.values[None]


def _count_excluded_items(row_filter: EligibilityFilter) -> tf.Tensor | int:
    """Returns the length of the exclusion list in `row_filter`, the filter of a single request."""
    return 0 if row_filter.excluded is None else tf.shape(row_filter.excluded)[0]


def _filter_by_attributes(items: tf.Tensor, row_filter: EligibilityFilter) -> tf.Tensor:
    """Drops the padding from available `items` `[n]`, and those that fail the attribute filter."""
    if row_filter.attribute_filter is None:
        return _select_by_mask(items, items > PADDING)
    attributes_only = dataclasses.replace(row_filter, excluded=None, allowed=None)
    return _select_by_mask(items, attributes_only.compute_mask(items[None])[0])


def _select_by_mask(items: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns the `items` `[n]` where `mask` is true."""
    return tf.gather(items, tf.where(mask)[:, 0])
