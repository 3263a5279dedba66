"""Sequence packing: many short histories share few rows, so that little work goes to padding.

The *reverse position* of an event is the number of later events in its history: 0 for the newest.
The functions that take `packing: Packing | None` work on packed rows `[R, row_length, D]` and, with
None, on right-aligned histories `[B, L, D]`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from keras import ops

from tfreq.layers.ops.masking import MASKED_LOGIT, Tensor, mask_padding

# Attention over a packed row is quadratic. At this row length, it doubles the cost of a position.
COST_DOUBLING_LENGTH = 400
# A history is short if the row is at least this many times as long.
SHORT_HISTORY_RATIO = 6


class Packing:
    """A fixed layout of B histories in R rows of `row_length` positions.

    The layout is chosen before the data is read, so shapes are static and XLA compiles once.

    Args:
        max_lengths: For each history, the number of adjacent positions that it gets. They hold its
            newest events.

    Attributes:
        row_length: The length of a row, which is the largest of `max_lengths`.
        reverse_positions: `[R, row_length]`, the reverse position of each entry.
        newest_indices: `[B]`, the index of each history's newest event in the flattened rows.
    """

    def __init__(self, max_lengths: Sequence[int] | np.ndarray) -> None:
        self._max_lengths = np.maximum(max_lengths, 1)
        self._num_histories = len(self._max_lengths)
        self.row_length = int(self._max_lengths.max())
        self.newest_indices = np.zeros(self._num_histories, dtype="int32")

        # Unused positions get the history index B.
        max_shape = (self._num_histories, self.row_length)
        history_indices = np.full(max_shape, self._num_histories, dtype="int32")
        reverse_positions = np.zeros_like(history_indices)
        used_lengths = np.zeros(self._num_histories, dtype=int)
        # First-fit decreasing bin packing.
        for history_index in np.argsort(-self._max_lengths, kind="stable"):
            length = self._max_lengths[history_index]
            row = np.argmax(used_lengths + length <= self.row_length)
            start = used_lengths[row]
            stop = start + length
            history_indices[row, start:stop] = history_index
            reverse_positions[row, start:stop] = np.arange(length)[::-1]
            used_lengths[row] = stop
            self.newest_indices[history_index] = row * self.row_length + stop - 1
        self._history_indices = history_indices[used_lengths > 0]
        self.reverse_positions = reverse_positions[used_lengths > 0]

    def __eq__(self, other: object) -> bool:
        """Returns whether `other` is a packing of the same `max_lengths`: the same layout."""
        return isinstance(other, Packing) and np.array_equal(self._max_lengths, other._max_lengths)

    def __hash__(self) -> int:
        """Returns a hash of `max_lengths`."""
        return hash(tuple(self._max_lengths.tolist()))

    def pack(self, ids: Tensor) -> Tensor:
        """Packs a batch of left-padded histories into fewer rows that each hold several histories.

        `ids` is `[batch, length, fields]`, and the result is `[rows, row_length, fields]`. Each
        history keeps as many of its newest positions as the layout reserves for it. Unused
        positions are 0.
        """
        source_indices = (self._history_indices + 1) * ids.shape[1] - 1 - self.reverse_positions
        with_empty_history = ops.pad(ids, [(0, 1), (0, 0), (0, 0)])
        return ops.take(_flatten_positions(with_empty_history), source_indices, axis=0)

    def create_same_history_mask(self, dtype: str) -> Tensor:
        """Returns the block-diagonal attention mask that separates the histories of a packed row.

        It is `[rows, row_length, row_length]`, with 1 where two positions belong to the same
        history, or are both unused.
        """
        indices = self._history_indices
        return ops.cast(ops.equal(indices[:, :, None], indices[:, None, :]), dtype)

    def sum_histories(self, rows: Tensor) -> Tensor:
        """Sums the vectors of each history over time, and returns `[histories, width]`.

        `rows` `[rows, row_length, width]` is packed: each tensor row holds several histories. No
        mask is applied, so a history's padding positions are summed too.
        """
        return self._reduce_by_history(ops.segment_sum, rows)[:-1]

    def compute_softmax(self, rows: Tensor, mask: Tensor) -> Tensor:
        """Computes a separate softmax over time for each history and each channel.

        `rows` has the logits `[rows, row_length, width]`, packed so that each tensor row holds
        several histories. The result has the same shape, with 0 at padding, where `mask`
        `[rows, row_length]` is False.
        """
        scores = ops.where(mask[..., None], ops.cast(rows, "float32"), MASKED_LOGIT)
        max_scores = self._reduce_by_history(ops.segment_max, scores)
        max_scores = ops.stop_gradient(ops.take(max_scores, self._history_indices, axis=0))
        weights = ops.exp(scores - max_scores)
        weight_sums = self._reduce_by_history(ops.segment_sum, weights)
        weights = weights * ops.take(1 / weight_sums, self._history_indices, axis=0)
        return ops.cast(mask_padding(weights, mask), rows.dtype)

    def map_histories(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """Applies `function` to each history of a packed batch: unpacks, applies, and packs again.

        `rows` is `[rows, row_length, width]`, with several histories in each tensor row. `function`
        maps histories `[n, length, width]`, zero-padded in front, to `[n, length, output_width]`.
        It is called once for the short histories, whose reserved length is at most
        `row_length // SHORT_HISTORY_RATIO`, and once for the others, unless a group is empty. The
        result is `[rows, row_length, output_width]`.
        """
        flat_rows = ops.pad(_flatten_positions(rows), [(0, 1), (0, 0)])
        padding_index = self._history_indices.size
        # The many short histories form a group, so that they are not padded to the long ones.
        is_short = self._max_lengths <= self.row_length // SHORT_HISTORY_RATIO
        group_indices = []
        group_outputs = []
        for in_group in filter(np.any, (is_short, ~is_short)):
            lengths = self._max_lengths[in_group, None]
            reverse_positions = np.arange(lengths.max(), dtype="int32")[::-1]
            indices = self.newest_indices[in_group, None] - reverse_positions
            indices = np.where(reverse_positions < lengths, indices, padding_index)
            group_indices.append(indices.ravel())
            histories = ops.take(flat_rows, indices, axis=0)
            group_outputs.append(_flatten_positions(function(histories)))

        source_indices = np.concatenate(group_indices)
        inverse_indices = np.zeros(padding_index + 1, dtype="int32")
        inverse_indices[source_indices] = np.arange(len(source_indices))
        packed_indices = inverse_indices[:-1].reshape(self.reverse_positions.shape)
        return ops.take(ops.concatenate(group_outputs), packed_indices, axis=0)

    def _reduce_by_history(self, segment_reduce: Callable[..., Tensor], rows: Tensor) -> Tensor:
        """Reduces each history over time with `segment_reduce`, such as `segment_sum`.

        `rows` `[rows, row_length, width]` is packed: each tensor row holds several histories. The
        result is `[histories + 1, width]`. Its last entry is for the positions of no history.
        """
        segment_ids = self._history_indices.ravel()
        return segment_reduce(_flatten_positions(rows), segment_ids, self._num_histories + 1)


def create_packing_if_faster(max_lengths: np.ndarray, padded_length: int) -> Packing | None:
    """Returns a sequence packing layout, or None if plain padding is estimated to be as fast.

    Packing concatenates several histories in each tensor row. `max_lengths` has each history's
    length limit. The alternative pads every history to `padded_length`. The estimated cost is the
    number of positions, of which a packed one counts `1 + row_length / COST_DOUBLING_LENGTH` times,
    because attention is quadratic.
    """
    packing = Packing(max_lengths)
    cost_per_position = 1 + packing.row_length / COST_DOUBLING_LENGTH
    packed_cost = packing.reverse_positions.size * cost_per_position
    padded_cost = len(max_lengths) * padded_length
    return packing if packed_cost < padded_cost else None


def gather_newest(sequence: Tensor, packing: Packing | None) -> Tensor:
    """Returns the vector at each history's newest position, `[batch, width]`.

    `sequence` is left-padded, or with `packing` (sequence packing) holds several histories in each
    tensor row.
    """
    if packing:
        return ops.take(_flatten_positions(sequence), packing.newest_indices, axis=0)
    return sequence[:, -1]


def gather_positions(
    sequence: Tensor, history_indices: Tensor, reverse_positions: Tensor, packing: Packing | None
) -> Tensor:
    """Gathers n vectors `[n, width]` from the hidden states `sequence` of a batch of histories.

    Args:
        sequence: `[batch, length, width]`, with the padding in front, or packed by `packing`.
        history_indices: `[n]`, the index in the batch of each vector's history.
        reverse_positions: `[n]`, each vector's distance from its history's newest event, which
            has 0.
        packing: The sequence packing layout, if each tensor row holds several histories.
    """
    if packing:
        newest_indices = ops.take(packing.newest_indices, history_indices)
    else:
        newest_indices = (history_indices + 1) * sequence.shape[1] - 1
    return ops.take(_flatten_positions(sequence), newest_indices - reverse_positions, axis=0)


def get_reverse_positions(sequence: Tensor, packing: Packing | None) -> np.ndarray:
    """Returns each position's distance from the newest event of its history, which has 0.

    The shape is `[length]` for a left-padded `sequence`, or `[rows, row_length]` with `packing`,
    where each tensor row holds several histories.
    """
    if packing:
        return packing.reverse_positions
    return np.arange(sequence.shape[1], dtype="int32")[::-1]


def sum_valid_positions(sequence: Tensor, mask: Tensor, packing: Packing | None) -> Tensor:
    """Sums each history in `sequence` over its non-padding positions, to `[batch, width]`.

    `mask` is False at padding. With `packing` (sequence packing), each tensor row of `sequence`
    holds several histories, which are summed separately.
    """
    masked = mask_padding(sequence, mask)
    if packing:
        return packing.sum_histories(masked)
    return ops.sum(masked, axis=1)


def _flatten_positions(rows: Tensor) -> Tensor:
    """Merges the row and position axes: `[rows, length, width]` to `[rows * length, width]`."""
    return ops.reshape(rows, (-1, rows.shape[-1]))
