"""Trains the next-item ranker, with the same step and optimizer as the sequence models."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfreq.ranking.listwise_loss import RankingExamples, compute_count_loss, compute_listwise_loss
from tfreq.ranking.ranking_mlp import RankerWeights, RankingMLP
from tfreq.tensors.batch import Batch
from tfreq.training.compilation import requires_xla
from tfreq.training.settings import Training
from tfreq.training.train_step import TrainStep

# The learning rate is constant. The moving average of the weights removes the resulting noise.
SETTINGS = Training(batch_size=128, learning_rate=0.01, epochs=50)
# Training stops after this many steps, but not before `MIN_EPOCH_COUNT` epochs.
MAX_STEP_COUNT = 1000
MIN_EPOCH_COUNT = 4
# With fewer examples, XLA's compilation takes longer than it saves.
MIN_XLA_EXAMPLE_COUNT = 1000


def fit_ranker(
    examples: RankingExamples, initial_weights: RankerWeights, seed: int
) -> RankerWeights:
    """Trains the reranker's MLP with a listwise softmax loss on `examples`.

    Returns the moving average of its weights. It runs on one device. In a cluster, every worker
    fits the same ranker. If the examples have exposures, the ranker also learns to predict counts.

    Args:
        examples: If none of them has a positive label, the result is `initial_weights`.
        initial_weights: Where training starts, and what it is regularized toward. The random hidden
            kernel of an untrained ranker is regularized toward zero instead.
        seed: The random seed for shuffling `examples`.
    """
    if not examples.labels.any():
        return initial_weights
    example_count = len(examples.labels)
    batch_size = min(SETTINGS.batch_size, example_count)
    predicts_counts = examples.exposures is not None
    model = RankingMLP(_fit_intercept(initial_weights, examples), example_count, predicts_counts)

    def compute_loss_sum(batch: Batch) -> tf.Tensor:
        """Returns the ranker's loss, summed over the candidate lists in `batch`."""
        scores = model(batch["features"])
        arguments = {"labels": batch["labels"], "logit_offsets": batch["logit_offsets"]}
        losses = compute_listwise_loss(scores, **arguments)
        if predicts_counts:
            losses += compute_count_loss(scores, **arguments, exposures=batch["exposures"])
        return tf.reduce_sum(losses)

    strategy = tf.distribute.get_strategy()
    train_step = TrainStep(
        strategy,
        model,
        compute_loss_sum,
        samples_per_step=batch_size,
        settings=SETTINGS,
        use_xla=example_count >= MIN_XLA_EXAMPLE_COUNT or requires_xla(strategy, model),
    )
    for batch in _iterate_batches(examples, batch_size, seed):
        train_step.run(batch)
    with train_step.use_averaged_weights():
        return _fit_intercept(model.export_weights(), examples)


def _fit_intercept(weights: RankerWeights, examples: RankingExamples) -> RankerWeights:
    """Returns `weights` with the intercept at which the predicted total equals the labels' total.

    Only the examples with an exposure count. `weights` is unchanged if those have no target.
    """
    if examples.exposures is None:
        return weights
    indices = np.flatnonzero(examples.exposures)
    label_total = examples.labels[indices].sum()
    if not label_total:
        return weights
    score_candidates = weights.create_scorer()
    predicted_total = 0.0
    for chunk in np.array_split(indices, len(indices) // 1000 + 1):
        scores = np.array(score_candidates(tf.constant(examples.features[chunk])), "float64")
        totals = np.exp(scores + examples.logit_offsets[chunk]).sum(axis=1)
        predicted_total += totals @ examples.exposures[chunk]
    intercept = weights.intercept + np.log(label_total / predicted_total)
    return dataclasses.replace(weights, intercept=intercept.astype("float32"))


def _iterate_batches(examples: RankingExamples, batch_size: int, seed: int) -> Iterator[Batch]:
    """Yields shuffled batches of the reranker's training `examples`, for `SETTINGS.epochs` epochs.

    It stops after `MAX_STEP_COUNT` batches, or after `MIN_EPOCH_COUNT` epochs if that is later, and
    drops an incomplete last batch. A batch has the arrays of `RankingExamples`, by name.
    """
    example_count = len(examples.labels)
    max_step_count = max(MAX_STEP_COUNT, MIN_EPOCH_COUNT * example_count // batch_size)
    step_count = min(max_step_count, SETTINGS.epochs * example_count // batch_size)
    epoch_count = step_count * batch_size // example_count + 1
    rng = np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(example_count) for _ in range(epoch_count)])
    for indices in order[: step_count * batch_size].reshape(step_count, batch_size):
        yield {
            name: array[indices] for name, array in examples._asdict().items() if array is not None
        }
