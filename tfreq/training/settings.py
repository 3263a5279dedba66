"""The settings of training."""

import dataclasses
from typing import Annotated, Self

import pydantic

from tfreq.utils.validation import (
    FractionBelowOne,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    validate_fields,
)

# `Training.min_steps` does not shrink a batch below this size.
MIN_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Training:
    """The optimizer, early stopping and checkpoints.

    Args:
        batch_size: The number of samples in one step, over all devices together.
        min_steps: On small data the batch shrinks, down to 32, until an epoch has this many steps.
        learning_rate: The learning rate of Adam.
        warm_start_rate: A warm start trains with this fraction of the learning rate.
        epochs: The maximum number of epochs.
        patience: Training stops after this many epochs without a better validation score.
        min_gain: A score that is better by no more than this fraction does not reset `patience`.
            The best epoch is still the one that is kept.
        embedding_l2: The weight of an L2 penalty, half the squared norm, on the embeddings.
        embedding_decay: Each epoch shrinks all embeddings by this fraction. It is a weight decay
            that does not depend on the size of the data. A warm start uses neither this nor
            `embedding_l2`, because they would shrink the items that are absent from the new rows.
        average_decay: The decay of the moving average of the weights, which is what is evaluated
            and saved. 0 turns the average off.
        average_age: Early in training the decay is lower, so that the mean age of the averaged
            weights is at most this fraction of the steps so far.
        mixed_precision: Whether to compute in bfloat16. The weights and all exports stay float32.
        seed: The seed of the initial weights, of the order of the samples, and of all other random
            numbers in training.
        checkpoint_seconds: The time between checkpoints within an epoch. Each epoch also ends with
            a checkpoint.
    """

    batch_size: PositiveInt = 256
    min_steps: PositiveInt = 100
    learning_rate: NonNegativeFloat = 1e-3
    warm_start_rate: NonNegativeFloat = 0.3
    epochs: PositiveInt = 200
    patience: PositiveInt = 10
    min_gain: NonNegativeFloat = 0.0
    embedding_l2: NonNegativeFloat = 0.0
    embedding_decay: FractionBelowOne = 0.0
    average_decay: FractionBelowOne = 0.999
    average_age: Annotated[float, pydantic.Field(gt=0, le=0.5)] = 0.1
    mixed_precision: bool = False
    seed: NonNegativeInt = 0
    checkpoint_seconds: NonNegativeFloat = 300.0

    def __post_init__(self) -> None:
        """Validates the type and the range of every setting."""
        validate_fields(self)

    def get_batch_size(self, example_count: int) -> int:
        """Returns the training batch size for a dataset of `example_count` examples.

        That is the setting `batch_size`, reduced for a small dataset so that an epoch has
        `min_steps` steps. The reduction stops at `MIN_BATCH_SIZE`.
        """
        return min(self.batch_size, max(example_count // self.min_steps, MIN_BATCH_SIZE))

    def estimate_epoch_count(self) -> int:
        """Returns roughly how many epochs will run before early stopping, at most `epochs`."""
        return min(self.epochs, 2 * self.patience)

    def adjust_for_warm_start(self) -> Self:
        """Returns a copy of these training settings for fine-tuning an already trained model.

        The learning rate is multiplied by `warm_start_rate`. The embeddings' weight decay and L2
        penalty are 0, because they would shrink the items that are absent from the new data.
        """
        return dataclasses.replace(
            self,
            learning_rate=self.learning_rate * self.warm_start_rate,
            embedding_decay=0,
            embedding_l2=0,
        )
