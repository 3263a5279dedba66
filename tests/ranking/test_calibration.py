"""Platt scaling of a click model, and the statistics that it relies on."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from tests.features.impression_logs import build_dataset, generate_impressions
from tests.helpers import TINY_MODELS
from tfreq.data.log import Split
from tfreq.metrics.logistic_regression import fit_logistic_regression
from tfreq.metrics.scores import compute_calibration_error
from tfreq.models import SumPooling
from tfreq.ranking.calibration import calibrate


def test_calibration_follows_sample_weights():
    table = generate_impressions(5000)
    table["sample_weight"] = np.where(table["label"], 1, 9)
    samples = build_dataset(table, features=[]).splits[Split.VALID]
    model = SumPooling(item_sizes=(17,), calibrated=True, **TINY_MODELS["sumpooling"])
    logits = np.zeros((len(samples), 1, 1))
    calibrate(model, samples, {"all_labels": logits})
    probability = scipy.special.expit(model.calibrate_logits(logits[0]))
    assert probability == pytest.approx(0.1, abs=0.03)


def test_logistic_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3000, 3))
    labels = rng.random(3000) < scipy.special.expit(features @ [1, -2, 0])
    reference = LogisticRegression(tol=1e-8).fit(features, labels)
    expected = [*reference.coef_[0], *reference.intercept_]
    assert_allclose(fit_logistic_regression(features, labels, np.zeros(4)), expected, atol=1e-3)


def test_calibration_error_averages_over_bins():
    labels = np.array([0, 0, 1, 0])
    probabilities = np.array([0.1, 0.2, 0.6, 0.8])
    assert compute_calibration_error(labels, probabilities, 2) == pytest.approx((0.15 + 0.2) / 2)
