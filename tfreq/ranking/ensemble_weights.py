"""Selects the weights with which a click model ensembles its towers, on validation samples."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfreq.data.examples.samples import Samples
from tfreq.layers.common.side_towers import DEFAULT_DCN_WEIGHT, DEFAULT_RECENT_FEEDBACK_WEIGHT
from tfreq.metrics.estimates import estimate_auc
from tfreq.metrics.scores import compute_auc
from tfreq.models import ClickModel


class EnsembleWeights(NamedTuple):
    """The weights of the DCN tower and of the recent-feedback tower, for one label."""

    dcn: float
    recent_feedback: float


# The first entry is the default.
WEIGHT_GRID = list(
    itertools.starmap(
        EnsembleWeights,
        itertools.product(
            (DEFAULT_DCN_WEIGHT, 0.2, 0.8), (DEFAULT_RECENT_FEEDBACK_WEIGHT, 0.5, 1.0)
        ),
    )
)


def fit_ensemble_weights(
    model: ClickModel,
    samples: Samples,
    tower_logits: Sequence[np.ndarray],
    position_bias: np.ndarray | float,
) -> np.ndarray:
    """Selects the weights of a click `model`'s towers by validation AUC, and assigns them in place.

    The towers are sub-networks whose logits are blended. It searches `WEIGHT_GRID` separately for
    each label, and returns the ensemble's new logits. Within one standard error of the best AUC, it
    prefers the least weight on the tower that reads the user's latest clicks and non-clicks.

    Args:
        model: A model that reads impression and click counts, and so has several towers.
        samples: The n validation samples.
        tower_logits: Each tower's logits `[n, num_labels]`.
        position_bias: `[n, num_labels]`, which is added to the logits while they are compared.

    Returns:
        `[n, num_labels]`, without the position bias.
    """
    label_count = samples.outcomes.shape[1]

    def assign_weights_and_blend(label_weights: Sequence[EnsembleWeights]) -> np.ndarray:
        """Sets the model's ensemble weights for each label, and returns the blended logits.

        The result is `[n, num_labels]`, from the validation logits of the model's sub-networks.
        """
        towers = model.side_towers
        towers.dcn_weight.assign([weights.dcn for weights in label_weights])
        towers.recent_feedback_weight.assign([weights.recent_feedback for weights in label_weights])
        return model.blend_tower_logits(tower_logits).numpy()

    grid_logits = np.stack(
        [
            assign_weights_and_blend([weights] * label_count) + position_bias
            for weights in WEIGHT_GRID
        ]
    )
    best_indices = [
        select_ensemble_weights(labels, grid_logits[..., label_index], samples.user)
        for label_index, labels in enumerate(samples.outcomes.T)
    ]
    return assign_weights_and_blend([WEIGHT_GRID[index] for index in best_indices])


def select_ensemble_weights(
    labels: np.ndarray, candidate_logits: Sequence[np.ndarray] | np.ndarray, users: np.ndarray
) -> int:
    """Returns the index of the best tower weights in `WEIGHT_GRID`, by validation AUC.

    An entry weights the click model's sub-networks (towers), and `candidate_logits` has the logits
    that each entry produces. Among the entries within one standard error of the best AUC, it
    prefers the least weight on the tower that reads the user's latest clicks and non-clicks, and
    then the higher AUC. That tower mostly separates users, which does not improve the order within
    a request. Returns 0, the default, if the AUC or its standard error is undefined.
    """
    aucs = [compute_auc(labels, logits) for logits in candidate_logits]
    scores = {index: score for index, score in enumerate(aucs) if score is not None}
    if not scores:
        return 0
    best_index = max(scores, key=scores.__getitem__)
    best = estimate_auc(labels, candidate_logits[best_index], users, users.max() + 1)
    if best.interval is None:
        return 0
    min_score = scores[best_index] - best.standard_error
    eligible = [index for index, score in scores.items() if score >= min_score]
    return min(eligible, key=lambda index: (WEIGHT_GRID[index].recent_feedback, -scores[index]))
