"""Fits a click model's ensemble weights, Platt scaling and position bias offset after training."""

import numpy as np
import scipy.special

from tfreq.data.examples.samples import Samples
from tfreq.metrics.logistic_regression import fit_logistic_regression
from tfreq.models import ClickModel
from tfreq.models.click_model import POSITION_BIAS_SCALE
from tfreq.ranking.ensemble_weights import fit_ensemble_weights
from tfreq.tensors.batch import Outputs

# Calibration must not erase or reverse the order of the scores.
MIN_SCALE = 0.1


def initialize_base_rates(model: ClickModel, base_rates: np.ndarray) -> None:
    """Initializes an untrained click `model` with each label's positive rate in training.

    `base_rates` is `[num_labels]`. A model with calibration gets their log odds as its output bias,
    which would take many steps to learn for a rare label. A model that reads impression and click
    counts uses them as the prior that smooths its click rates.
    """
    if model.calibrated:
        model.calibration.compose_affine(scale=1.0, shift=scipy.special.logit(base_rates))
    if model.counters:
        model.counters.base_rates.assign(base_rates)


def calibrate(model: ClickModel, samples: Samples, outputs: Outputs) -> None:
    """Fits the tower ensemble weights and the Platt scaling of a click `model`, in place.

    The towers are sub-networks whose logits are blended. Each of the two is fitted only if the
    model has it. The Platt slope is at least `MIN_SCALE`. With Platt scaling, any position biases
    are re-centered too.

    Args:
        model: A trained model.
        samples: The validation samples, with labels.
        outputs: The click predictor's outputs for `samples`.
    """
    position_bias = outputs["bias"][:, 0] if model.position_biases else 0
    logits = outputs["all_labels"][:, 0]
    if model.counters:
        tower_logits = list(np.moveaxis(outputs["tower_logits"][:, 0], -1, 0))
        logits = fit_ensemble_weights(model, samples, tower_logits, position_bias)
    if not model.calibrated:
        return
    scale = np.maximum(_fit_slopes(samples, logits), MIN_SCALE)
    shift = _fit_intercepts(samples, scale * logits)
    model.calibration.compose_affine(scale, shift)
    if model.position_biases:
        # The shift now includes the effect of the average position. The position biases give it
        # up, so that a refit does not add it a second time.
        offset = _fit_intercepts(samples, scale * logits + shift + position_bias)
        table = model.position_biases.tables[0].embeddings
        table.assign(table.numpy() + offset / POSITION_BIAS_SCALE)


def _fit_slopes(samples: Samples, logits: np.ndarray) -> list[float]:
    """Returns each label's slope in a logistic regression on its `logits` `[n, num_labels]`.

    The labels and sample weights are those of `samples`. The fit has a prior at slope 1 and
    intercept 0.
    """
    sample_weights = _normalize_sample_weights(samples)
    slopes = []
    for labels, label_logits in zip(samples.outcomes.T, logits.T, strict=True):
        slope, _ = fit_logistic_regression(
            label_logits[:, None],
            labels,
            prior_weights=np.array([1.0, 0.0]),
            sample_weights=sample_weights,
        )
        slopes.append(slope)
    return slopes


def _fit_intercepts(samples: Samples, logits: np.ndarray) -> np.ndarray:
    """Returns the shift `[num_labels]` of `logits` `[n, num_labels]` that minimizes log loss.

    It is an intercept-only logistic regression on the labels of `samples`, with their weights and a
    prior at 0.
    """
    sample_weights = _normalize_sample_weights(samples)
    no_features = logits[:, :0]
    intercepts = [
        fit_logistic_regression(
            no_features,
            labels,
            prior_weights=np.zeros(1),
            logit_offsets=label_logits,
            sample_weights=sample_weights,
        )
        for labels, label_logits in zip(samples.outcomes.T, logits.T, strict=True)
    ]
    return np.hstack(intercepts)


def _normalize_sample_weights(samples: Samples) -> np.ndarray | float:
    """Returns the samples' weights with a mean of 1, or 1 if they have none or all are 0."""
    if samples.weight is None or not samples.weight.any():
        return 1.0
    return samples.weight / samples.weight.mean()
