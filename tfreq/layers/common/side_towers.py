"""The auxiliary towers of a click model with count features, and their ensemble weights."""

from typing import Any

import keras
from keras import ops

from tfreq.layers.common.dense import MLP
from tfreq.layers.common.ranking_tower import RankingTower
from tfreq.layers.common.stored_keys import StoredAs, StoredKeysMixin
from tfreq.layers.ops.masking import Tensor

DCN_HIDDEN_UNITS = (128, 64)
RECENT_FEEDBACK_HIDDEN_UNITS = (32,)
DEFAULT_DCN_WEIGHT = 0.5
DEFAULT_RECENT_FEEDBACK_WEIGHT = 0.0


class SideTowers(StoredKeysMixin, RankingTower):
    """Two small networks that a click model ensembles with its sequence tower.

    The *DCN tower* is the inherited `RankingTower`, so calling the layer returns its logits. It
    reads the history only as a sum, and on a sparse log it overfits less than a sequence encoder.
    The *recent-feedback tower* predicts the residual that a user's newest labels explain. It
    helps to separate users, but for a user with few impressions it is mostly noise.

    Each tower has a separate loss. The ensemble weights are selected on validation rows and are not
    trainable. The class name is part of the weights file.

    Args:
        input_width: The number of features that both towers read.
        recent_width: The number of recent count features, which the DCN tower does not read.
        num_labels: The number of logits for each candidate.
        num_crosses: The number of cross layers in the DCN tower.
        dropout: The dropout rate of the DCN tower.
    """

    mlp: Any = StoredAs("plain")
    cross_network: Any = StoredAs("crosses")
    linear: Any = StoredAs("direct")
    recent_feedback_tower: Any = StoredAs("mood")

    def __init__(
        self,
        input_width: int,
        recent_width: int,
        num_labels: int,
        num_crosses: int,
        dropout: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_width, DCN_HIDDEN_UNITS, num_labels, dropout, num_crosses, **kwargs)
        self.recent_feedback_tower = MLP(
            (*RECENT_FEEDBACK_HIDDEN_UNITS, num_labels), dtype=self.dtype_policy
        )
        self.recent_feedback_tower.build((None, input_width + recent_width))
        self.dcn_weight = self._add_ensemble_weight(num_labels, DEFAULT_DCN_WEIGHT)
        self.recent_feedback_weight = self._add_ensemble_weight(
            num_labels, DEFAULT_RECENT_FEEDBACK_WEIGHT
        )

    def _add_ensemble_weight(self, num_labels: int, initial_value: float) -> keras.Variable:
        """Adds a non-trainable variable that weights one subnetwork's logits in the ensemble.

        It has one entry for each of the `num_labels` predicted labels, set to `initial_value`.
        """
        initializer = keras.initializers.Constant(initial_value)
        return self.add_weight((num_labels,), initializer, trainable=False, autocast=False)

    def compute_recent_feedback_logits(self, features: Tensor, recent_counts: Tensor) -> Tensor:
        """Computes an additive logit correction `[..., num_labels]` from the user's recent clicks.

        A small MLP reads the candidate's `features` and `recent_counts`, the encoded counts of the
        user's recent impressions, clicks and other labels. No gradient flows into `features`.
        """
        tower_inputs = ops.concatenate([ops.stop_gradient(features), recent_counts], axis=-1)
        return self.recent_feedback_tower(tower_inputs)

    def blend(
        self, sequence_logits: Tensor, dcn_logits: Tensor, recent_feedback_logits: Tensor
    ) -> Tensor:
        """Combines the logits of a click model's three subnetworks into the ensemble's logits.

        It takes the weighted mean of the sequence model's `sequence_logits` and the DCNv2 network's
        `dcn_logits`, with `dcn_weight` on the latter. It then adds `recent_feedback_weight` times
        `recent_feedback_logits`, a correction that is computed from the user's recent clicks.
        """
        mean_logits = sequence_logits + self.dcn_weight * (dcn_logits - sequence_logits)
        return mean_logits + self.recent_feedback_weight * recent_feedback_logits
