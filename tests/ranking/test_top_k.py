"""Selection of the best eligible candidates."""

import tensorflow as tf

from tfreq.ranking.top_k import select_top_k


def test_rows_keep_their_k_best_eligible_candidates():
    scores = tf.constant([[0.1, 0.9, -3.0, 0.5], [2.0, 2.0, 2.0, 7.0], [1.0, 2.0, 3.0, 4.0]])
    is_eligible = tf.constant([[True, False, True, True], [True] * 4, [False] * 4])
    top_k = select_top_k(scores, is_eligible, k=tf.constant([5, 3, 2]))
    items = top_k.gather(tf.constant([list("abcd"), list("efgh"), list("ijkl")]), fill_value="-")
    assert [b"".join(row) for row in items.numpy()] == [b"dac--", b"hef--", b"-----"]
    assert top_k.gather(scores, fill_value=0.0)[0].numpy()[2:].tolist() == [-3, 0, 0]


def test_request_without_candidates_returns_fill_values():
    scores = tf.zeros([2, 0])
    top_k = select_top_k(scores, is_eligible=scores > 0, k=tf.constant([2, 1]))
    assert top_k.gather(scores, fill_value=-1.0).numpy().tolist() == [[-1, -1], [-1, -1]]
