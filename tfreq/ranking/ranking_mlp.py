"""The ranker of next-item candidates: a linear term plus an MLP on standardized features."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tfreq.layers.common.ranking_tower import RankingTower
from tfreq.models.construction import isolate_global_state

HIDDEN_UNITS = 32
# The L1 penalties on the distance from the initial weights, relative to the summed loss of all
# examples. With few examples, the ranker therefore stays close to where it started.
L1_LINEAR = 2.0
L1_HIDDEN = 1.0
# The initial coefficients of the first features: the retriever's logit, and three tie-breakers.
INITIAL_COEFFICIENTS = (1, 0.01, 0.01, 0.01)
# The mean and the standard deviation of the features are estimated from this many requests.
MAX_STANDARDIZATION_REQUESTS = 2000
# Added to each standard deviation, so that a nearly constant feature is not amplified.
SCALE_SMOOTHING = 0.05


@dataclasses.dataclass(frozen=True, eq=False)
class RankerWeights:
    """The parameters of a ranker with F features and H hidden units, as float32 arrays.

    With `x = (features - mean) / scale`, the score is
    `x @ direct + relu(x @ hidden + bias) @ output + intercept`.

    Attributes:
        mean: `[F]`, the mean of each feature.
        scale: `[F]`, the smoothed standard deviation of each feature.
        direct: `[F, 1]`, the kernel of the linear term.
        hidden: `[F, H]`, the kernel of the hidden layer.
        bias: `[H]`, the bias of the hidden layer.
        output: `[H, 1]`, the kernel of the MLP's output layer.
        intercept: `[1]`. It is 0 unless the ranker predicts counts.
    """

    mean: np.ndarray
    scale: np.ndarray
    direct: np.ndarray
    hidden: np.ndarray
    bias: np.ndarray
    output: np.ndarray
    intercept: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1, "float32"))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the ranker's weights as named arrays, for the reranker's file `memory.npz`.

        The names are part of the saved format, and must not change.
        """
        optional_arrays = {"intercept": self.intercept} if self.intercept.any() else {}
        return optional_arrays | {
            "mean": self.mean,
            "scale": self.scale,
            "direct": self.direct,
            "hidden": self.hidden,
            "bias": self.bias,
            "output": self.output,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restores the ranker's weights from `arrays`, the contents of a saved reranker file."""
        return cls(
            mean=arrays["mean"],
            scale=arrays["scale"],
            direct=arrays["direct"],
            hidden=arrays["hidden"],
            bias=arrays["bias"],
            output=arrays["output"],
            intercept=arrays.get("intercept", np.zeros(1, "float32")),
        )

    def drop_features(self, columns: Sequence[int]) -> Self:
        """Returns the weights with zeros for the features at `columns`, which are then ignored."""
        is_kept = np.isin(np.arange(len(self.mean)), columns, invert=True)[:, None]
        return dataclasses.replace(self, direct=self.direct * is_kept, hidden=self.hidden * is_kept)

    def create_scorer(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Creates a function from features `[B, C, F]` to scores `[B, C]`, for inference.

        The weights enter a graph as constants, so an export has no variables to track. This
        method builds a Keras layer, so call it outside of `tf.function`.
        """
        return functools.partial(_score_candidates, _build_tower(self), self)


class RankingMLP(keras.Model):
    """The trainable ranker. Its regularization losses pull it toward its initial weights.

    Args:
        initial_weights: From `create_initial_weights`, or the result of an earlier fit. Their
            standardization is not trained.
        example_count: The number of training examples, by which the penalties are divided.
        predicts_counts: Whether the intercept trains. A listwise loss is invariant to it.
    """

    def __init__(
        self, initial_weights: RankerWeights, example_count: int, predicts_counts: bool = False
    ) -> None:
        super().__init__(dtype="float32")
        self._initial_weights = initial_weights
        self.tower = _build_tower(initial_weights)
        linear = self.tower.linear
        hidden_layer, output_layer = self.tower.mlp.linears
        linear.bias.trainable = predicts_counts
        output_layer.bias.trainable = False
        # The hidden kernel of an untrained ranker is random, and is pulled toward zero instead.
        is_trained = initial_weights.output.any()
        hidden_center = initial_weights.hidden if is_trained else np.float32(0)
        linear.kernel.regularizer = _L1Distance(initial_weights.direct, L1_LINEAR / example_count)
        hidden_layer.kernel.regularizer = _L1Distance(hidden_center, L1_HIDDEN / example_count)
        output_layer.kernel.regularizer = _L1Distance(
            initial_weights.output, L1_HIDDEN / example_count
        )
        self.built = True

    def call(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the scores `[B, C]` for `features` `[B, C, F]`."""
        return _score_candidates(self.tower, self._get_variables(), features)

    def export_weights(self) -> RankerWeights:
        """Returns a copy of the current weights."""
        variables = vars(self._get_variables())
        return RankerWeights(**{name: np.array(value) for name, value in variables.items()})

    def _get_variables(self) -> RankerWeights:
        """Returns a `RankerWeights` whose kernels and bias are this model's Keras variables.

        The feature means and scales are the initial arrays, because they are not trained.
        """
        hidden_layer, output_layer = self.tower.mlp.linears
        return dataclasses.replace(
            self._initial_weights,
            direct=self.tower.linear.kernel,
            hidden=hidden_layer.kernel,
            bias=hidden_layer.bias,
            output=output_layer.kernel,
            intercept=self.tower.linear.bias,
        )


class _L1Distance(keras.Regularizer):
    """Penalizes a weight by `coefficient` times its L1 distance from `center`."""

    def __init__(self, center: np.ndarray | np.float32, coefficient: float) -> None:
        self._center = center
        self._coefficient = coefficient

    def __call__(self, weight: tf.Tensor) -> tf.Tensor:
        """Returns the penalty, a scalar."""
        return self._coefficient * ops.sum(ops.abs(weight - self._center))


def create_initial_weights(
    features: np.ndarray, seed: int, coefficients: Sequence[float] = INITIAL_COEFFICIENTS
) -> RankerWeights:
    """Creates the weights of an untrained ranker, which nearly keeps the retriever's order.

    Args:
        features: `[n, C, F]`, of which at most `MAX_STANDARDIZATION_REQUESTS` requests estimate
            the standardization. Feature 0 is the retriever's logit.
        seed: Of the hidden layer's random kernel.
        coefficients: Of the first features. By default, three small ones break the logit's ties.
    """
    feature_count = features.shape[-1]
    stride = len(features) // MAX_STANDARDIZATION_REQUESTS + 1
    rows = features[::stride].reshape(-1, feature_count)
    if not len(rows):
        rows = np.zeros((1, feature_count))
    scale = rows.std(axis=0, dtype="float64") + SCALE_SMOOTHING
    direct = np.zeros((feature_count, 1), "float32")
    leading_count = len(coefficients)
    direct[:leading_count, 0] = scale[:leading_count] * coefficients
    rng = np.random.default_rng(seed)
    hidden = rng.normal(0, feature_count**-0.5, (feature_count, HIDDEN_UNITS))
    return RankerWeights(
        mean=rows.mean(axis=0, dtype="float64").astype("float32"),
        scale=scale.astype("float32"),
        direct=direct,
        hidden=hidden.astype("float32"),
        bias=np.zeros(HIDDEN_UNITS, "float32"),
        output=np.zeros((HIDDEN_UNITS, 1), "float32"),
    )


def _build_tower(weights: RankerWeights) -> RankingTower:
    """Builds the ranker's Keras layer, a linear term plus an MLP, and assigns `weights` to it.

    The layer expects standardized features.
    """
    feature_count, hidden_units = weights.hidden.shape
    with isolate_global_state():
        tower = RankingTower(feature_count, hidden_units=(hidden_units,))
    hidden_layer, output_layer = tower.mlp.linears
    tower.linear.kernel.assign(weights.direct)
    tower.linear.bias.assign(weights.intercept)
    hidden_layer.kernel.assign(weights.hidden)
    hidden_layer.bias.assign(weights.bias)
    output_layer.kernel.assign(weights.output)
    return tower


def _score_candidates(
    tower: RankingTower, weights: RankerWeights, features: tf.Tensor
) -> tf.Tensor:
    """Returns the scores `[B, C]` of unstandardized `features` `[B, C, F]`.

    It calls the ranker's layer `tower` with `weights` in place of its own variables. The
    standardization is folded into the first kernels and biases, which have far fewer entries than
    the features.
    """
    linear_kernel = ops.divide(weights.direct, weights.scale[:, None])
    hidden_kernel = ops.divide(weights.hidden, weights.scale[:, None])
    linear_shift = ops.matmul(weights.mean[None], linear_kernel)[0]
    hidden_shift = ops.matmul(weights.mean[None], hidden_kernel)[0]
    hidden_layer, output_layer = tower.mlp.linears
    values_by_variable = [
        (tower.linear.kernel, linear_kernel),
        (tower.linear.bias, ops.subtract(weights.intercept, linear_shift)),
        (hidden_layer.kernel, hidden_kernel),
        (hidden_layer.bias, ops.subtract(weights.bias, hidden_shift)),
        (output_layer.kernel, ops.convert_to_tensor(weights.output)),
        (output_layer.bias, ops.zeros([1])),
    ]
    with keras.StatelessScope(values_by_variable):
        scores = tower(tf.reshape(features, [-1, len(weights.mean)]))
    return tf.reshape(scores, tf.shape(features)[:2])
