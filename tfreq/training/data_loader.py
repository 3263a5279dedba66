"""The input pipeline: batches are collated in NumPy by background threads."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfreq.layers.ops.packing import create_packing_if_faster
from tfreq.models import SequenceModel
from tfreq.tensors.batch import Batch
from tfreq.training.cluster import get_local_replica_ids
from tfreq.utils.prefetch import prefetch_map

# More threads than this would only wait for the global interpreter lock.
MAX_THREAD_COUNT = 4


class DataLoader:
    """Collates the batches of this worker's replicas, and copies each to its replica's device.

    Args:
        strategy: Provides the replicas and their devices.
        max_lengths: The maximum history length at each slot of a replica's batch.
        model: The model that reads the batches.

    Attributes:
        packing: How the model packs histories of these lengths, or None if padding is faster.
    """

    def __init__(
        self, strategy: tf.distribute.Strategy, max_lengths: np.ndarray, model: SequenceModel
    ) -> None:
        self._strategy = strategy
        self.packing = create_packing_if_faster(
            max_lengths + model.num_extra_positions, model.max_length + model.num_extra_positions
        )
        replica_ids = get_local_replica_ids(strategy)
        probes = strategy.experimental_local_results(strategy.run(lambda: tf.identity(1.0)))
        self._devices_by_replica = {
            replica_id: probe.device for replica_id, probe in zip(replica_ids, probes, strict=True)
        }

    def iterate_batches(
        self,
        batch_indices: np.ndarray,
        collate: Callable[[np.ndarray, int], Batch],
        first_step: int = 0,
    ) -> Iterator[Any]:
        """Yields a batch for each step, as a distributed value if there are several replicas.

        All batches but the first are built ahead of time in background threads.

        Args:
            batch_indices: `[steps, global batch size]`, the sample indices of each step. Replica r
                gets the columns `r::replica_count`.
            collate: Builds one replica's batch from its sample indices and the step's row in
                `batch_indices`.
            first_step: The row of `batch_indices` to start at.
        """
        replica_count = self._strategy.num_replicas_in_sync

        def load_step(step: int) -> dict[int, Batch]:
            """Returns {replica id: batch} for `step`, with each local batch on its device."""
            batches = {}
            for replica_id, device in self._devices_by_replica.items():
                batch = collate(batch_indices[step, replica_id::replica_count], step)
                with tf.device(device):
                    batches[replica_id] = tf.nest.map_structure(tf.constant, batch)
            return batches

        step_count = len(batch_indices)
        if first_step < step_count:
            # The first batch fills lazy caches, so no other thread may run beside it.
            yield self._distribute_batches(load_step(first_step))
        thread_count = min(os.process_cpu_count() or 1, MAX_THREAD_COUNT)
        remaining_steps = range(first_step + 1, step_count)
        prefetched = prefetch_map(
            load_step, remaining_steps, thread_count=thread_count, buffer_size=2 * thread_count
        )
        yield from map(self._distribute_batches, prefetched)

    def _distribute_batches(self, batches: dict[int, Batch]) -> Any:
        """Combines `batches`, by local replica id, into one argument for `strategy.run`."""
        if self._strategy.num_replicas_in_sync == 1:
            return batches[0]
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: batches[context.replica_id_in_sync_group]
        )
