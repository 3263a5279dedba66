"""The last step of every ranker: drop the ineligible candidates and keep the k best."""

import dataclasses

import tensorflow as tf

from tfreq.retrieval.filters import NO_SCORE
from tfreq.tensors.rowwise import compute_max_count


@dataclasses.dataclass(frozen=True)
class TopK:
    """The best candidates of each request, in descending order of score.

    Attributes:
        flat_indices: `[B, max(k)]`, indices into the flattened candidates, starting at 1. An entry
            is 0 beyond its row's k, or if the row has no further eligible candidate.
    """

    flat_indices: tf.Tensor

    def gather(self, values: tf.Tensor, fill_value: str | float) -> tf.Tensor:
        """Returns the `values` `[B, C]` of the selected candidates, as `[B, max(k)]`.

        Rows with fewer selected candidates end in `fill_value`.
        """
        fill_values = tf.constant([fill_value], values.dtype)
        flat_values = tf.concat([fill_values, tf.reshape(values, [-1])], axis=0)
        return tf.gather(flat_values, self.flat_indices)

    def gather_features(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the `features` `[B, C, F]` of the selected candidates, padded with zeros."""
        rows = tf.reshape(features, [-1, tf.shape(features)[2]])
        return tf.gather(tf.pad(rows, [[1, 0], [0, 0]]), self.flat_indices)


def select_top_k(scores: tf.Tensor, is_eligible: tf.Tensor, k: tf.Tensor) -> TopK:
    """Selects the eligible candidates with the highest scores. Ties go to the lower index.

    Args:
        scores: `[B, C]`. C may be 0, or less than k.
        is_eligible: `[B, C]`, whether a candidate may be returned.
        k: `[B]`, the maximum number of candidates for each request.
    """
    max_k = compute_max_count(k)
    eligible_scores = tf.where(is_eligible, scores, NO_SCORE)
    padded_scores = tf.pad(eligible_scores, [[0, 0], [0, max_k]], constant_values=NO_SCORE)
    top_scores, columns = tf.math.top_k(padded_scores, max_k)
    is_selected = (top_scores > NO_SCORE) & (tf.range(max_k) < k[:, None])
    row_count, candidate_count = tf.unstack(tf.shape(scores))
    row_starts = candidate_count * tf.range(row_count)[:, None]
    return TopK(tf.where(is_selected, 1 + row_starts + columns, 0))
