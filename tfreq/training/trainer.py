"""Trains a sequence model on a task: schedules each epoch's batches and runs the training step."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfreq.data.examples.sampling import StatelessRandom
from tfreq.models import SequenceModel
from tfreq.tasks.batches import TrainingStep
from tfreq.tasks.objectives import OBJECTIVES, LastPositionObjective
from tfreq.tasks.task import Task
from tfreq.tensors.batch import Batch
from tfreq.training.cluster import get_local_replica_ids, get_variables_by_replica
from tfreq.training.compilation import should_use_xla
from tfreq.training.data_loader import DataLoader
from tfreq.training.epochs import EpochPlan
from tfreq.training.settings import Training
from tfreq.training.train_step import TrainStep

# `Training.embedding_decay` is applied this many times an epoch. Applying it in every step would
# update all rows of every table.
DECAYS_PER_EPOCH = 20
# Reading a result makes the device wait for the host, so it happens once in this many steps.
HOST_SYNC_INTERVAL = 16
# The difference between the dropout seeds of consecutive replicas.
REPLICA_SEED_STRIDE = 7919


class Progress(NamedTuple):
    """A position in training, from which it can resume.

    Attributes:
        epoch: The number of finished epochs.
        step: The number of finished steps of the current epoch.
        finished_partitions: The number of finished partitions of the current epoch.
        partition_start_step: The step at which the current partition started.
    """

    epoch: int
    step: int = 0
    finished_partitions: int = 0
    partition_start_step: int = 0


class StepResult(NamedTuple):
    """The summed loss of a step, whether any worker asks to stop, and the position after it."""

    loss: tf.Tensor
    should_stop: bool
    progress: Progress


class Trainer:
    """Trains `model` on the training samples of `task`, one epoch at a time.

    Attributes:
        objective: Builds the batches and computes their losses, as `model.objective` names it.
        epoch_plan: The partitions and batch indices of each epoch.
        samples_per_step: The mean number of samples in a step, over all replicas.
        train_step: Updates the weights from one batch.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        task: Task,
        model: SequenceModel,
        settings: Training,
    ) -> None:
        self.strategy = strategy
        self.task = task
        self.model = model
        self.settings = settings
        self.objective = OBJECTIVES[model.objective](task, model)
        self.epoch_plan = EpochPlan(strategy, self.objective, settings)
        self._loader = DataLoader(strategy, self.epoch_plan.max_lengths, model)
        self.samples_per_step = self.epoch_plan.sample_count / self.epoch_plan.step_count
        total_sample_count = settings.estimate_epoch_count() * self.epoch_plan.sample_count
        self.train_step = TrainStep(
            strategy,
            model,
            self._compute_loss_sum,
            samples_per_step=self.samples_per_step,
            settings=settings,
            is_table=model.is_embedding_table,
            use_xla=should_use_xla(strategy, model, total_sample_count),
        )

    def train_epoch(
        self, start: Progress, is_stop_requested: Callable[[], bool]
    ) -> Iterator[StepResult]:
        """Trains from `start` to the end of its epoch, and yields a result for each step.

        A result has the summed loss, whether any worker asks to stop, and the progress after the
        step. It does not wait for the device to finish a step. With several replicas, a stop
        request is therefore reported up to `HOST_SYNC_INTERVAL` steps late, at the same step on all
        workers.
        """
        is_single_replica = self.strategy.num_replicas_in_sync == 1
        for batch, progress in self.iterate_batches(start):
            self._apply_embedding_decay(progress.step - 1)
            loss, stop_count = self.train_step.run(batch, is_stop_requested())
            is_sync_step = is_single_replica or progress.step % HOST_SYNC_INTERVAL == 1
            should_stop = is_sync_step and bool(stop_count)
            yield StepResult(loss, should_stop, progress)

    def iterate_batches(self, start: Progress) -> Iterator[tuple[Any, Progress]]:
        """Yields the training batches from `start` to the end of its epoch.

        Each comes in a pair with the `Progress` from which training would resume after that batch.
        """
        progress = start
        random = StatelessRandom(self.settings.seed, start.epoch)
        for partition in self.epoch_plan.iterate_partitions(start.epoch, start.finished_partitions):
            start_step = progress.partition_start_step
            collate = functools.partial(self._build_batch, partition.objective, random, start_step)
            first_step = progress.step - start_step
            for batch in self._loader.iterate_batches(partition.batch_indices, collate, first_step):
                progress = progress._replace(step=progress.step + 1)
                yield batch, progress
            progress = progress._replace(
                finished_partitions=progress.finished_partitions + 1,
                partition_start_step=progress.step,
            )
            # Free this partition before the one after the next is read.
            del partition, collate

    def get_weight_variables(self) -> list[list[tf.Variable]]:
        """Returns the model's weights for each local replica."""
        return get_variables_by_replica(self.strategy, self.model.weights)

    def get_state_variables(self) -> list[list[tf.Variable]]:
        """Returns the variables of a checkpoint, for each local replica.

        They are the network's weights and dropout seeds, followed by the optimizer's variables.
        """
        variables_by_replica = get_variables_by_replica(self.strategy, self.model.variables)
        for variables, optimizer_variables in zip(
            variables_by_replica, self.train_step.get_optimizer_variables(), strict=True
        ):
            variables.extend(optimizer_variables)
        return variables_by_replica

    def offset_dropout_seeds(self) -> None:
        """Adds a multiple of the replica id to each replica's dropout seeds, so that they differ.

        The seeds of replica 0, which checkpoints store, do not change.
        """
        weight_ids = {id(variable) for variable in self.model.weights}
        seeds = [variable for variable in self.model.variables if id(variable) not in weight_ids]
        replica_ids = get_local_replica_ids(self.strategy)
        seeds_by_replica = get_variables_by_replica(self.strategy, seeds)
        for replica_id, replica_seeds in zip(replica_ids, seeds_by_replica, strict=True):
            for seed in replica_seeds:
                seed.assign(seed + tf.cast([replica_id * REPLICA_SEED_STRIDE, 0], seed.dtype))

    def use_averaged_weights(self) -> AbstractContextManager[None]:
        """Returns a context manager in which the model's weights are their moving averages."""
        return self.train_step.use_averaged_weights()

    def _build_batch(
        self,
        objective: LastPositionObjective,
        random: StatelessRandom,
        partition_start_step: int,
        indices: np.ndarray,
        step_in_partition: int,
    ) -> Batch:
        """Builds one replica's training batch from the examples at `indices`.

        `objective` holds the examples of the dataset partition that is in memory. Random sampling
        is seeded by `random` and the step's index in the epoch,
        `partition_start_step + step_in_partition`.
        """
        step = TrainingStep(random, partition_start_step + step_in_partition)
        return objective.build_batch(indices, self.epoch_plan.max_lengths, step)

    def _compute_loss_sum(self, batch: Batch) -> tf.Tensor:
        """Returns the sum of the losses in one replica's `batch`, each times its `weight`."""
        losses = self.objective.compute_loss(batch, self._loader.packing)
        return tf.reduce_sum(losses * batch["weight"])

    def _apply_embedding_decay(self, step: int) -> None:
        """Applies weight decay to the embedding tables, if it is due at `step` of the epoch.

        It is due up to `DECAYS_PER_EPOCH` times an epoch, at equal intervals. Together these shrink
        the tables by the fraction `Training.embedding_decay`.
        """
        decay = self.settings.embedding_decay
        step_count = self.epoch_plan.step_count
        interval = math.ceil(step_count / DECAYS_PER_EPOCH)
        if decay and step % interval == 0 and step < step_count:
            epoch_fraction = min(interval, step_count - step) / step_count
            self.train_step.scale_tables((1 - decay) ** epoch_fraction)
