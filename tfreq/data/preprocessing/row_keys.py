"""The keys of stored rows, which encode a row's partition, shard and position."""

import numpy as np

# A partition is stored as this many shards, and every training batch draws equally on all of them.
SHARD_COUNT = 8
# The low bits of a key, which hold the row's position in its shard.
ROW_BITS = 32
# Every row key is below this value.
ROW_KEY_LIMIT = 2**56


def build_row_keys(partition: int, shard: int, row_count: int) -> np.ndarray:
    """Returns unique integer ids for a shard's rows, which pack partition, shard and row index."""
    return np.arange(row_count) + ((partition * SHARD_COUNT + shard) << ROW_BITS)


def get_shard_indices(keys: np.ndarray) -> np.ndarray:
    """Returns, for each row key, the index of its shard within its partition."""
    return (keys >> ROW_BITS) % SHARD_COUNT
