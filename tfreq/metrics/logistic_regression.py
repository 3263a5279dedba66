"""Logistic regression, for the calibration and for the baseline on count features."""

import numpy as np
import scipy.optimize
import scipy.special


def fit_logistic_regression(
    features: np.ndarray,
    labels: np.ndarray,
    prior_weights: np.ndarray,
    logit_offsets: np.ndarray | float = 0.0,
    sample_weights: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Fits a logistic regression with an L2 penalty on the distance from `prior_weights`.

    Args:
        features: `[n, F]`.
        labels: `[n]`, 0 or 1.
        prior_weights: `[F + 1]`. With few rows, the result stays near them.
        logit_offsets: `[n]`, a fixed term of each logit.
        sample_weights: `[n]`.

    Returns:
        `[F + 1]`: a weight for each feature, and then the intercept.
    """
    design_matrix = np.column_stack([features, np.ones(len(labels))])

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Computes the penalized negative log-likelihood at `weights`, and its gradient."""
        logits = design_matrix @ weights + logit_offsets
        deviation = weights - prior_weights
        log_loss = np.sum(sample_weights * (np.logaddexp(0, logits) - labels * logits))
        residuals = sample_weights * (scipy.special.expit(logits) - labels)
        return log_loss + deviation @ deviation / 2, residuals @ design_matrix + deviation

    def compute_hessian(weights: np.ndarray) -> np.ndarray:
        """Computes the Hessian of the L2-penalized logistic loss at `weights`."""
        probabilities = scipy.special.expit(design_matrix @ weights + logit_offsets)
        variances = sample_weights * probabilities * (1 - probabilities)
        return (design_matrix.T * variances) @ design_matrix + np.eye(len(weights))

    solution = scipy.optimize.minimize(
        compute_loss_and_gradient,
        prior_weights,
        jac=True,
        hess=compute_hessian,
        method="trust-exact",
        options={"gtol": 1e-6 * len(labels), "maxiter": 50},
    )
    return solution.x
