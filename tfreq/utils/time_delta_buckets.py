"""Buckets for the time between two events. Each bucket is twice as wide as the previous one."""

import numpy as np

from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN

# In seconds, up to a year. The first bucket holds the time deltas of 0, which occur in a basket.
TIME_DELTA_BOUNDARIES = 2.0 ** np.arange(26)
# The rows of an embedding table for the buckets, including the reserved ids.
TIME_DELTA_ROW_COUNT = NUM_RESERVED_IDS + len(TIME_DELTA_BOUNDARIES) + 1


def bucketize_time_deltas(seconds: np.ndarray) -> np.ndarray:
    """Maps each time difference in `seconds` to the embedding index of its log2 bucket.

    The bucket boundaries are 1, 2, 4, ... seconds, up to about a year. Indices start at
    `NUM_RESERVED_IDS`, and NaN gives `UNKNOWN`, the out-of-vocabulary index.
    """
    buckets = np.searchsorted(TIME_DELTA_BOUNDARIES, seconds.astype("float32"), "right")
    return np.where(np.isnan(seconds), UNKNOWN, NUM_RESERVED_IDS + buckets)
