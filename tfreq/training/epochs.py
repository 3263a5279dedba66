"""An epoch as a sequence of partitions. A log in memory is one partition."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import NO_SAMPLE
from tfreq.data.log import Split
from tfreq.data.preprocessing.partition_samplers import create_partition_sampler
from tfreq.tasks.objectives import LastPositionObjective
from tfreq.training.cluster import gather_from_replicas, get_local_replica_ids
from tfreq.training.settings import Training
from tfreq.utils.prefetch import prefetch_map
from tfreq.utils.runtime import trim_heaps


class PartitionBatches(NamedTuple):
    """The steps of one partition.

    Attributes:
        objective: Holds the partition's examples, and builds batches of them.
        batch_indices: `[steps, slots]`, indices into those examples, or `NO_SAMPLE` for padding.
    """

    objective: LastPositionObjective
    batch_indices: np.ndarray


class EpochPlan:
    """Decides the order of the partitions in each epoch, and the examples in each step.

    Args:
        strategy: Each worker reads only the shards that its replicas train on.
        objective: That of the dataset's samples in memory. If the dataset has more, these
            represent the rest, and `sample_count` and `step_count` are extrapolated from them.
        settings: The batch size and the seed.

    Attributes:
        sample_count: The number of training samples in an epoch.
        step_count: The number of steps in an epoch.
        max_lengths: The maximum history length at each slot of a replica's batch.
    """

    def __init__(
        self, strategy: tf.distribute.Strategy, objective: LastPositionObjective, settings: Training
    ) -> None:
        self._strategy = strategy
        self._objective = objective
        self._seed = settings.seed
        self._dataset = objective.task.dataset
        loaded_sample_count = len(self._dataset.splits[Split.TRAIN])
        extrapolation_factor = self._dataset.count_samples(Split.TRAIN) / loaded_sample_count
        example_count = extrapolation_factor * len(objective.examples)
        self._sampler = create_partition_sampler(
            objective.examples,
            shard_count=self._dataset.shard_count,
            batch_size=settings.get_batch_size(round(example_count)),
            max_length=objective.model.max_length,
            replica_count=strategy.num_replicas_in_sync,
        )
        self._shards = self._sampler.get_shards(get_local_replica_ids(strategy))
        self.sample_count = extrapolation_factor * objective.sample_count
        self.step_count = math.ceil(example_count / self._sampler.batch_size)
        self.max_lengths = self._sampler.max_lengths

    def iterate_partitions(self, epoch: int, skip_count: int = 0) -> Iterator[PartitionBatches]:
        """Yields each data partition's training examples and batch indices for `epoch`.

        A partition is the part of the dataset that is loaded into memory at one time. Their order
        is random, and the first `skip_count` are skipped. The next partition is read while the
        current one trains. All workers must iterate in step, because they agree on each partition's
        number of steps. The indices are `[steps, batch size]` into the partition's examples, with
        `NO_SAMPLE` for padding.
        """
        partition_count = self._dataset.partition_count
        order = np.random.default_rng([self._seed, epoch]).permutation(partition_count)
        objectives = prefetch_map(
            self._read_partition, order[skip_count:].tolist(), thread_count=1, buffer_size=1
        )
        for position, objective in enumerate(objectives, skip_count):
            yield self._sample_batches(objective, seed=[self._seed, epoch, position])
            del objective
        if partition_count > 1:
            trim_heaps()  # so that validation does not add to the last partition's memory

    def _sample_batches(
        self, objective: LastPositionObjective | None, seed: list[int]
    ) -> PartitionBatches:
        """Assigns the training examples of one in-memory partition of the dataset to batches.

        `objective` is the object that holds those examples. Returns it and the example indices
        `[steps, batch size]`, once all workers agree on the step count. If `objective` is None,
        this worker has no examples in the partition, and all indices are the padding `NO_SAMPLE`.
        """
        local_step_count = self._sampler.count_min_steps(objective.examples) if objective else 0
        step_count = max(gather_from_replicas(self._strategy, local_step_count))
        if objective is None:
            slot_count = len(self.max_lengths) * self._strategy.num_replicas_in_sync
            padding = np.full((step_count, slot_count), NO_SAMPLE, "int32")
            return PartitionBatches(self._objective, padding)
        batch_indices = self._sampler.sample_batches(objective.examples, step_count, seed)
        return PartitionBatches(objective, batch_indices)

    def _read_partition(self, index: int) -> LastPositionObjective | None:
        """Loads this worker's shards of partition `index` of the training data.

        Returns a training objective, which holds their examples and builds batches of them, or None
        if they have no training sample.
        """
        partition = self._dataset.read_partition(index, self._shards)
        if partition is self._dataset:
            return self._objective
        task = self._objective.task.copy_for_partition(partition)
        trim_heaps()  # releases the log that the samples were built from
        if not len(task.splits[Split.TRAIN]):
            return None
        return type(self._objective)(task, self._objective.model)
