"""The metrics of click models, against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from tfreq.metrics.scores import compute_auc, compute_calibration_error, compute_click_metrics


def compute_reference_gauc(labels, logits, users):
    """Returns the mean AUC of the users who have both labels, weighted by their row counts."""
    aucs = []
    row_counts = []
    for user in set(users):
        mask = users == user
        if len(set(labels[mask])) == 2:
            aucs.append(roc_auc_score(labels[mask], logits[mask]))
            row_counts.append(mask.sum())
    return np.average(aucs, weights=row_counts)


@pytest.mark.parametrize("seed", range(10))
def test_click_metrics_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=200)
    logits = rng.normal(size=200).round(1)  # rounded, so that there are ties
    users = rng.integers(60, size=200)
    probabilities = 1 / (1 + np.exp(-logits))
    expected = {
        "AUC": roc_auc_score(labels, logits),
        "GAUC": compute_reference_gauc(labels, logits, users),
        "logloss": log_loss(labels, probabilities),
        "calibration": probabilities.mean() / labels.mean(),
        "ECE": compute_calibration_error(labels, probabilities),
    }
    assert compute_click_metrics(labels, logits, users) == pytest.approx(expected)


def test_auc_is_undefined_for_one_class_or_nan():
    assert compute_auc(np.ones(3), np.arange(3.0)) is None
    assert compute_auc(np.array([0, 1]), np.array([0, np.nan])) is None
