"""Tensors whose last axis is addressed by column name."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

# A tuple names the columns on its tensor's last axis. A single name stands for a whole tensor.
type ColumnBlocks = Mapping[str | tuple[str, ...], tf.Tensor]


class NamedColumns:
    """Named columns that stay in the blocks in which they were computed.

    Slicing and concatenating whole blocks is much cheaper than stacking single columns.
    """

    def __init__(self, blocks: ColumnBlocks) -> None:
        self._blocks: list[tf.Tensor] = []
        self._locations: dict[str, tuple[int, int]] = {}
        for key, block in blocks.items():
            names = (key,) if isinstance(key, str) else key
            for column, name in enumerate(names):
                self._locations[name] = (len(self._blocks), column)
            self._blocks.append(block[..., None] if isinstance(key, str) else block)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all columns, in the order in which the constructor was given them."""
        return tuple(self._locations)

    def select(self, *names: str) -> tf.Tensor:
        """Returns the columns `names`, in that order, as `[..., len(names)]`."""
        return tf.concat(self.slice_blocks(names), axis=-1)

    def slice_blocks(self, names: Sequence[str]) -> list[tf.Tensor]:
        """Returns tensors whose concatenation on the last axis has the columns `names`, in order.

        Columns that are adjacent in one stored tensor stay in one slice, so the list is minimal.
        """
        runs: list[tuple[int, int, int]] = []
        for name in names:
            block_index, column = self._locations[name]
            start = column
            if runs and runs[-1][0] == block_index and runs[-1][2] == column:
                start = runs.pop()[1]
            runs.append((block_index, start, column + 1))
        slices = []
        for block_index, start, stop in runs:
            block = self._blocks[block_index]
            is_whole_block = stop - start == block.shape[-1]
            slices.append(block if is_whole_block else block[..., start:stop])
        return slices
