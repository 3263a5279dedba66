"""The confidence intervals, spectra and bucket names of a report."""

import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import roc_auc_score

from tfreq.evaluation import spectra
from tfreq.evaluation.slices import format_bucket_names
from tfreq.layers import LearnableHybridFilter, WindowHybridFilter
from tfreq.metrics.estimates import Estimate, average_over_seeds, estimate_auc, estimate_mean


def average_scores_without_user_variance(scores):
    """Returns the estimate over runs with these `scores`, each of which has no variance."""
    return average_over_seeds([Estimate(score, np.zeros(5), 5) for score in scores])


def test_difference_with_one_sample_per_user_is_paired_t_test():
    first_values, second_values = np.random.default_rng(0).normal([[0.1], [0]], size=(2, 500))
    users = np.arange(500)
    difference = estimate_mean(first_values, users, 500) - estimate_mean(second_values, users, 500)
    expected = scipy.stats.ttest_rel(first_values, second_values)
    assert difference.p_value == pytest.approx(expected.pvalue)
    upper_bound = difference.value + difference.margin
    assert upper_bound == pytest.approx(expected.confidence_interval().high, rel=0.01)
    assert (difference - difference).p_value == 1


def test_estimate_from_one_user_has_no_margin():
    estimate = estimate_mean(np.array([0, 1]), np.zeros(2, int), 1)
    assert format(estimate) == "0.5000 ± n/a"


def test_difference_without_user_variance_is_welch_test_over_seeds():
    first_scores = [0.30, 0.32, 0.35]
    second_scores = [0.28, 0.29, 0.27]
    first_estimate = average_scores_without_user_variance(first_scores)
    second_estimate = average_scores_without_user_variance(second_scores)
    expected = scipy.stats.ttest_ind(first_scores, second_scores, equal_var=False)
    assert (first_estimate - second_estimate).p_value == pytest.approx(expected.pvalue)


def test_auc_interval_matches_bootstrap_over_users():
    rng = np.random.default_rng(0)
    user_count = 150
    users = np.repeat(np.arange(user_count), 6)
    labels = rng.integers(2, size=len(users))
    user_effects = rng.normal(1, 1.5, user_count)
    scores = (labels * user_effects[users] + rng.normal(size=len(users))).round(1)
    estimate = estimate_auc(labels, scores, users, user_count)
    assert estimate.value == pytest.approx(roc_auc_score(labels, scores))
    resamples = rng.multinomial(user_count, np.full(user_count, 1 / user_count), size=400)
    aucs = [roc_auc_score(labels, scores, sample_weight=counts[users]) for counts in resamples]
    assert estimate.margin == pytest.approx(1.96 * np.std(aucs), rel=0.1)


def test_spectral_entropy_is_zero_for_sinusoid_and_maximal_for_impulse():
    sinusoid = np.cos(np.arange(30) * 2 * np.pi / 5)
    impulse = np.eye(30)[3]
    entropies = spectra.compute_spectral_entropy(np.stack([sinusoid, impulse]))
    assert entropies == pytest.approx([0, np.log2(16)], abs=1e-6)  # 16 frequency bins


@pytest.mark.parametrize("layer", [LearnableHybridFilter(), WindowHybridFilter()])
def test_filter_gain_equals_amplitude_ratio_for_sinusoid(layer):
    frequency_bin = 2
    sinusoid = np.cos(np.arange(12) * 2 * np.pi * frequency_bin / 12)
    inputs = np.tile(sinusoid[None, :, None], (1, 1, 3))
    expected = np.std(layer(inputs)[0], axis=0) / sinusoid.std()
    gains = spectra._compute_filter_gains(layer)[:, frequency_bin]
    assert gains == pytest.approx(expected, rel=1e-4)


def test_bucket_names_are_inclusive_ranges():
    assert format_bucket_names([0, 1, 5]) == ["0", "1-4", "5+"]
