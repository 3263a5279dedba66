"""The union of the items that several candidate generators propose for each request."""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tfreq.tensors.named_columns import NamedColumns
from tfreq.tensors.rowwise import compute_max_count
from tfreq.utils.ids import PADDING, UNKNOWN


class _EntryRanges(NamedTuple):
    """Where one generator's entries are, after sorting by request and item.

    Attributes:
        mask: For each sorted entry of all generators, whether it is this generator's.
        columns: For each sorted entry, its column in this generator's output.
        starts: `[B, C]`, each candidate's first index among this generator's sorted entries.
        ends: `[B, C]`, the index after its last one.
    """

    mask: tf.Tensor
    columns: tf.Tensor
    starts: tf.Tensor
    ends: tf.Tensor


class CandidateSet:
    """The distinct candidates of each request, and the entries that proposed each of them.

    It sorts and takes cumulative sums, because onnxruntime's scatter races on repeated indices.

    Args:
        proposals: Item indices `[B, n]` by generator name, with padding anywhere. An item may occur
            many times. `UNKNOWN` is ignored.

    Attributes:
        items: `[B, C]`, with padding at the end. C is at least 1.
    """

    def __init__(self, proposals: Mapping[str, tf.Tensor]) -> None:
        self._entry_ranges: dict[str, _EntryRanges] = {}
        self._column_spans = {}
        self._width = tf.constant(0)
        for name, items in proposals.items():
            self._column_spans[name] = (self._width, tf.shape(items)[1])
            self._width += tf.shape(items)[1]
        sorted_items, columns = tf.math.top_k(tf.concat([*proposals.values()], 1), self._width)
        self._sorted_columns = tf.reshape(columns, [-1])
        is_item = sorted_items > UNKNOWN
        self._is_item = tf.reshape(is_item, [-1])

        next_items = tf.pad(sorted_items[:, 1:], [[0, 0], [0, 1]])
        is_last_entry = (sorted_items > next_items) & is_item
        counts = tf.reduce_sum(tf.cast(is_last_entry, tf.int32), axis=1, keepdims=True)
        candidate_columns = tf.range(compute_max_count(counts[:, 0]))
        is_candidate = candidate_columns < counts
        flat_indices = tf.cumsum(counts) - counts + candidate_columns
        # A candidate's entries are a range of the sorted ones. The padding has an empty range.
        last_entries = tf.cast(tf.where(tf.reshape(is_last_entry, [-1]))[:, 0], tf.int32)
        boundaries = tf.pad(last_entries + 1, [[1, 0]])
        self._starts = tf.gather(boundaries, tf.where(is_candidate, flat_indices, 0))
        self._ends = tf.gather(boundaries, tf.where(is_candidate, flat_indices + 1, 0))
        padded_items = tf.pad(tf.reshape(sorted_items, [-1]), [[1, 0]], constant_values=PADDING)
        self.items = tf.gather(padded_items, self._ends)

    def is_proposed_by(self, generator_name: str) -> tf.Tensor:
        """Returns the mask `[B, C]` of the items that the named candidate generator proposed."""
        ranges = self._find_entry_ranges(generator_name)
        return ranges.ends > ranges.starts

    def aggregate(
        self, generator_name: str, values: NamedColumns
    ) -> tuple[NamedColumns, NamedColumns]:
        """Groups `values` `[B, n, F]`, one row per item that a generator proposed, by candidate.

        A generator may propose an item several times. Each proposal is an entry.

        Returns:
            Each candidate's sums, and the values of its first entry, `[B, C, F]` each. Both are 0
            for a candidate that the generator did not propose.
        """
        names = values.names
        ranges = self._find_entry_ranges(generator_name)
        _, entry_count = self._column_spans[generator_name]
        sorted_indices = tf.cast(tf.where(ranges.mask)[:, 0], tf.int32)
        rows = sorted_indices // self._width
        entries = rows * entry_count + tf.gather(ranges.columns, sorted_indices)
        sorted_values = tf.gather(tf.reshape(values.select(*names), [-1, len(names)]), entries)
        sorted_values = tf.pad(sorted_values, [[1, 0], [0, 0]])
        cumulative_sums = tf.cumsum(tf.cast(sorted_values, tf.float64))
        sums = tf.gather(cumulative_sums, ranges.ends) - tf.gather(cumulative_sums, ranges.starts)
        first_entries = tf.where(ranges.ends > ranges.starts, ranges.starts + 1, 0)
        return (
            NamedColumns({names: tf.cast(sums, tf.float32)}),
            NamedColumns({names: tf.gather(sorted_values, first_entries)}),
        )

    def _find_entry_ranges(self, generator_name: str) -> _EntryRanges:
        """Locates each distinct candidate among the items that one candidate generator proposed.

        A generator may propose an item several times. With its proposals sorted by request and
        item, `starts` and `ends` are each candidate's index range. Over the sorted proposals of all
        generators, `mask` marks this generator's, and `columns` has their columns in its output.
        The result is cached for each generator.
        """
        if generator_name not in self._entry_ranges:
            first_column, entry_count = self._column_spans[generator_name]
            columns = self._sorted_columns - first_column
            mask = self._is_item & (columns >= 0) & (columns < entry_count)
            preceding_counts = tf.pad(tf.cumsum(tf.cast(mask, tf.int32)), [[1, 0]])
            self._entry_ranges[generator_name] = _EntryRanges(
                mask=mask,
                columns=columns,
                starts=tf.gather(preceding_counts, self._starts),
                ends=tf.gather(preceding_counts, self._ends),
            )
        return self._entry_ranges[generator_name]
