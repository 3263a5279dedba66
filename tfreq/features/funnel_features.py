"""The columns that a funnel's ranker reads, besides the retriever's own ranking features."""

import tensorflow as tf

from tfreq.tensors.rowwise import gather_in_rows

# The ranker's first column is one of these two. Its initial weights rank by that column.
RETRIEVAL_SCORE = "retrieval_score"
LOG_RETRIEVAL_VALUE = "log_retrieval_value"
# The prefixes of the retriever's ranking features, and of the click model's outputs.
RETRIEVER_PREFIX = "retriever."
CLICK_PREFIX = "click."
CLICK_LOGIT = f"{CLICK_PREFIX}probabilities.logit"
# The prefix of the columns that depend on the other candidates of the request.
RELATIVE_PREFIX = "relative."
# Whether the candidate is among the request's impressions.
IS_IN_IMPRESSIONS = "is_in_impressions"
# The prefix of the decayed counts of the candidate among the newest impressions.
IMPRESSION_PREFIX = "impression."
# The number of those newest impressions. Their items can be candidates too.
NEWEST_IMPRESSION_COUNT = 50
# 0 for a candidate that comes from them. A ranker that reads this column gets such candidates.
IS_RETRIEVED = "is_retrieved"
# The 0/1 columns that say whether a request has an optional input.
HAS_TIMES = "has_times"
HAS_IMPRESSIONS = "has_impressions"
INPUT_FLAG_NAMES = (HAS_TIMES, HAS_IMPRESSIONS)

# Probabilities and expected values are about linear below this, and logarithmic above it.
LOG_EPSILON = 1e-7
# Values are ranked at this resolution, so that equal ones tie in every runtime.
RANK_RESOLUTION = 2**-8
# Lower than any column's value.
_MASKED_VALUE = -1e9


def compute_signed_log(values: tf.Tensor) -> tf.Tensor:
    """Returns a strictly increasing function of `values`: their logarithm plus a constant.

    It is 0 at 0, and odd, because an expected value may be zero or negative.
    """
    return tf.sign(values) * tf.math.log(1 + tf.abs(values) / LOG_EPSILON)


def compute_logits(probabilities: tf.Tensor) -> tf.Tensor:
    """Returns the log-odds of `probabilities`, which are finite also at 0 and 1."""
    return compute_signed_log(probabilities) - compute_signed_log(1 - probabilities)


def compute_relative_columns(
    name: str, values: tf.Tensor, is_candidate: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Compares each of `values` `[B, C]` with those of the request's other candidates.

    Args:
        name: The name of the column `values`, which must be finite.
        is_candidate: `[B, C]`. The other entries, such as padding, have no effect, and rank last.

    Returns:
        Three columns `[B, C]` by name: the logarithm of the rank, which starts at 1 and breaks ties
        by index, and the differences from the mean and from the maximum.
    """
    mask = tf.cast(is_candidate, tf.float32)
    counts = tf.maximum(tf.reduce_sum(mask, axis=1, keepdims=True), 1)
    means = tf.reduce_sum(values * mask, axis=1, keepdims=True) / counts
    masked_values = tf.where(is_candidate, values, _MASKED_VALUE)
    candidate_count = tf.shape(values)[1]
    order = tf.math.top_k(tf.floor(masked_values / RANK_RESOLUTION), candidate_count).indices
    ranks = 1 + tf.math.top_k(-tf.cast(order, tf.float32), candidate_count).indices
    maxima = gather_in_rows(values * mask, tf.math.top_k(masked_values, 1).indices)
    # The padding of a row depends on the other rows of its batch, and must not move a rank.
    capped_ranks = tf.minimum(tf.cast(ranks, tf.float32), counts + 1)
    return {
        f"{RELATIVE_PREFIX}{name}.log_rank": tf.math.log(capped_ranks),
        f"{RELATIVE_PREFIX}{name}.minus_mean": values - means,
        f"{RELATIVE_PREFIX}{name}.minus_max": values - maxima,
    }
