"""Fitting the next-item ranker, and scoring with its stored arrays."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tfreq.ranking.listwise_loss import RankingExamples, compute_listwise_loss
from tfreq.ranking.ranking_mlp import RankerWeights, create_initial_weights
from tfreq.training.ranker_training import fit_ranker

RETRIEVER_FEATURE = 0
INFORMATIVE_FEATURE = 5


def create_examples(request_count, seed=0):
    """Creates requests whose target is the candidate with the largest `INFORMATIVE_FEATURE`."""
    rng = np.random.default_rng(seed)
    features = rng.normal(3, 2, size=(request_count, 20, 6)).astype("float32")
    labels = np.eye(20, dtype="float32")[features[..., INFORMATIVE_FEATURE].argmax(axis=1)]
    return RankingExamples(features, labels, np.zeros_like(labels))


def compute_hit_rate(weights, feature_index):
    """Computes how often a held-out request's top candidate has the largest value of a feature."""
    features = create_examples(500, seed=1).features
    top_candidates = np.argmax(weights.create_scorer()(features), axis=1)
    return np.mean(top_candidates == features[..., feature_index].argmax(axis=1))


@pytest.fixture(scope="module")
def initial_weights():
    return create_initial_weights(create_examples(300).features, seed=0)


@pytest.fixture(scope="module")
def trained_weights(initial_weights):
    return fit_ranker(create_examples(300), initial_weights, seed=0)


def test_ranker_learns_informative_feature_for_held_out_requests(initial_weights, trained_weights):
    assert compute_hit_rate(initial_weights, INFORMATIVE_FEATURE) < 0.1
    assert compute_hit_rate(trained_weights, INFORMATIVE_FEATURE) > 0.85


def test_one_example_keeps_retriever_order(initial_weights):
    weights = fit_ranker(create_examples(1), initial_weights, seed=0)
    assert compute_hit_rate(weights, RETRIEVER_FEATURE) > 0.7


def test_warm_start_on_one_contradicting_example_stays_near_previous_weights(trained_weights):
    examples = create_examples(1)
    examples = examples._replace(labels=np.roll(examples.labels, 1, axis=1))
    weights = fit_ranker(examples, trained_weights, seed=0)
    assert compute_hit_rate(weights, INFORMATIVE_FEATURE) > 0.5  # chance is 0.05
    distance = np.abs(weights.hidden - trained_weights.hidden).sum()
    assert distance < 0.25 * np.abs(trained_weights.hidden).sum()


def test_examples_without_targets_leave_weights_unchanged(initial_weights):
    assert fit_ranker(create_examples(0), initial_weights, seed=0) is initial_weights


def test_stored_arrays_score_as_linear_term_plus_mlp_without_variables(trained_weights):
    arrays = trained_weights.to_arrays()
    features = create_examples(7).features
    standardized = (features - arrays["mean"]) / arrays["scale"]
    activations = np.maximum(standardized @ arrays["hidden"] + arrays["bias"], 0)
    expected = standardized @ arrays["direct"] + activations @ arrays["output"]
    scorer = tf.function(RankerWeights.from_arrays(arrays).create_scorer(), autograph=False)
    graph = scorer.get_concrete_function(tf.TensorSpec([None, None, 6]))
    assert_allclose(graph(features), expected[..., 0], atol=1e-4)
    assert not graph.variables


def test_logit_offset_equals_repeating_a_candidate():
    sampled_loss = compute_listwise_loss(
        tf.constant([[1.0, 2.0]]), tf.constant([[1.0, 0.0]]), tf.math.log([[1.0, 3.0]])
    )
    assert_allclose(sampled_loss, [np.log(np.e + 3 * np.e**2) - 1], rtol=1e-6)


def test_ranker_with_exposures_predicts_counts_across_requests():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4000, 10, 6)).astype("float32")
    features[..., 4] = features[:, :1, 4]  # a feature of the request, which no order depends on
    rates = np.exp(features[..., 4] + 0.5 * features[..., INFORMATIVE_FEATURE] - 3)
    exposures = rng.uniform(0.5, 2, 4000).astype("float32")
    labels = rng.poisson(rates * exposures[:, None]).astype("float32")
    examples = RankingExamples(features, labels, np.zeros_like(labels), exposures)
    weights = fit_ranker(examples, create_initial_weights(features, seed=0), seed=0)
    scores = RankerWeights.from_arrays(weights.to_arrays()).create_scorer()(features)
    assert np.abs(scores - np.log(rates)).mean() < 0.3
    assert (np.exp(scores).sum(axis=1) @ exposures) == pytest.approx(labels.sum(), rel=1e-3)
