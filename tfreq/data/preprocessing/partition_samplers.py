"""Batch samplers that assign the samples of one partition to steps and slots."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from tfreq.data.examples.samples import NO_SAMPLE, Samples
from tfreq.data.examples.sampling import (
    StratifiedBatchSampler,
    stratify_by_length,
    truncate_lengths,
)
from tfreq.data.preprocessing.row_keys import SHARD_COUNT, get_shard_indices


class PartitionSampler(Protocol):
    """Assigns the samples of each partition to batches that have the same shapes in all of them.

    Attributes:
        batch_size: The number of samples in a step without padding, over all replicas.
        max_lengths: The maximum history length at each slot of a replica's batch.
    """

    batch_size: int
    max_lengths: np.ndarray

    def get_shards(self, replica_ids: Sequence[int]) -> list[int]:
        """Returns the shards of each partition that these replicas train on.

        A shard is a separately readable part of a partition (subset of users).
        """

    def count_min_steps(self, samples: Samples) -> int:
        """Returns the minimum number of batches that hold all `samples`.

        Each batch position has a maximum history length, and a sample needs a position that fits
        it.
        """

    def sample_batches(self, samples: Samples, step_count: int, seed: Sequence[int]) -> np.ndarray:
        """Returns shuffled sample indices, as `[step_count, padded global batch size]`.

        Each sample occurs once, and `NO_SAMPLE` is padding. Replica r takes the columns
        `r::replica_count`.
        """


def create_partition_sampler(
    samples: Samples, *, shard_count: int, batch_size: int, max_length: int, replica_count: int
) -> PartitionSampler:
    """Creates a length-stratified batch sampler: unsharded if `shard_count` is 1, else sharded.

    The history lengths of `samples` set the maximum length at each batch position.
    """
    sampler_class = UnshardedBatchSampler if shard_count == 1 else ShardedBatchSampler
    return sampler_class(samples, batch_size, max_length, replica_count)


class UnshardedBatchSampler:
    """The `PartitionSampler` of a log in memory, whose only partition every worker has in full."""

    def __init__(
        self, samples: Samples, batch_size: int, max_length: int, replica_count: int
    ) -> None:
        self._sampler = StratifiedBatchSampler(samples, batch_size, max_length, replica_count)
        self.batch_size = self._sampler.batch_size
        self.max_lengths = self._sampler.max_lengths

    def get_shards(self, replica_ids: Sequence[int]) -> list[int]:
        """Returns `[0]`, because the data has a single shard. `replica_ids` is ignored."""
        return [0]

    def count_min_steps(self, samples: Samples) -> int:
        """Returns the batch count of an epoch, which is the minimum that holds all samples.

        It ignores `samples`, and uses the samples that the sampler was created with.
        """
        return self._sampler.step_count

    def sample_batches(self, samples: Samples, step_count: int, seed: Sequence[int]) -> np.ndarray:
        """Returns one epoch of shuffled sample indices, as `[steps, padded batch size]`.

        It ignores `samples` and `step_count`, and uses the samples that the sampler was created
        with.
        """
        return self._sampler.sample_batches(np.random.default_rng(seed))


class ShardedBatchSampler:
    """The `PartitionSampler` of prepared data: each shard fills separate slots of every batch.

    The replicas form groups, and each group reads only the shards that it trains on. A group
    interleaves its slots among its replicas. The batches are the same for any number of replicas,
    and the maximum lengths are the same for every partition, so that the step compiles only once.

    Args:
        samples: Samples whose history lengths are representative of all partitions.
        batch_size: The number of samples in a step, over all replicas.
        max_length: Longer histories are truncated to this length.
        replica_count: The number of replicas on all workers.
    """

    def __init__(
        self, samples: Samples, batch_size: int, max_length: int, replica_count: int
    ) -> None:
        self._max_length = max_length
        self._replica_count = replica_count
        shard_batch_size = math.ceil(batch_size / SHARD_COUNT)
        self._shard_max_lengths = StratifiedBatchSampler(
            samples, shard_batch_size, max_length
        ).max_lengths
        self._shard_max_lengths[-1] = max_length  # so that a sample of any length fits somewhere
        self.batch_size = SHARD_COUNT * len(self._shard_max_lengths)

        group_count = math.gcd(replica_count, SHARD_COUNT)
        self._shards_per_group = SHARD_COUNT // group_count
        self._group_size = replica_count // group_count
        group_max_lengths = np.repeat(self._shard_max_lengths, self._shards_per_group)
        self._padding_slot_count = -len(group_max_lengths) % self._group_size
        group_max_lengths = np.pad(group_max_lengths, (self._padding_slot_count, 0))
        self.max_lengths = group_max_lengths[self._group_size - 1 :: self._group_size]

    def get_shards(self, replica_ids: Sequence[int]) -> list[int]:
        """Returns the indices of the shards of each partition that these replicas train on."""
        groups = {replica_id // self._group_size for replica_id in replica_ids}
        return [shard for shard in range(SHARD_COUNT) if shard // self._shards_per_group in groups]

    def count_min_steps(self, samples: Samples) -> int:
        """Returns the minimum number of batches that hold all `samples`.

        Each shard has its own batch positions, each with a maximum history length, and a sample
        needs a position that fits it.
        """
        # A sample that is too long for slot b - 1 needs one of the slots from b on.
        previous_max_lengths = np.append(-1, self._shard_max_lengths[:-1])
        remaining_slot_counts = np.arange(len(previous_max_lengths), 0, -1)
        step_count = 0
        for _, _, lengths in self._group_by_shard(samples):
            fitting_counts = np.searchsorted(np.sort(lengths), previous_max_lengths, "right")
            longer_counts = len(lengths) - fitting_counts
            step_count = max(step_count, math.ceil(np.max(longer_counts / remaining_slot_counts)))
        return step_count

    def sample_batches(self, samples: Samples, step_count: int, seed: Sequence[int]) -> np.ndarray:
        """Returns shuffled sample indices, as `[step_count, padded global batch size]`.

        Each shard fills its own columns, stratified by history length. Unused positions, such as
        those of the shards that other workers read, hold `NO_SAMPLE`.
        """
        slot_count = len(self.max_lengths) * self._replica_count
        batch_indices = np.full((step_count, slot_count), NO_SAMPLE, "int32")
        shard_batch_size = len(self._shard_max_lengths)
        for shard, sample_indices, lengths in self._group_by_shard(samples):
            indices_in_shard = stratify_by_length(
                lengths,
                batch_size=shard_batch_size,
                slot_count=shard_batch_size,
                step_count=step_count,
                rng=np.random.default_rng([*seed, shard]),
            )
            # `NO_SAMPLE` is -1, and so selects the appended element.
            index_map = np.append(sample_indices, NO_SAMPLE)
            batch_indices[:, self._get_shard_slots(shard)] = index_map[indices_in_shard]
        return batch_indices

    def _get_shard_slots(self, shard: int) -> np.ndarray:
        """Returns the positions in the global batch that the samples of `shard` fill.

        They are ordered from the position for the shortest histories to that for the longest.
        """
        group, shard_in_group = divmod(shard, self._shards_per_group)
        strata = np.arange(len(self._shard_max_lengths))
        group_slots = self._padding_slot_count + strata * self._shards_per_group + shard_in_group
        replica_slots, replicas_in_group = np.divmod(group_slots, self._group_size)
        return replica_slots * self._replica_count + group * self._group_size + replicas_in_group

    def _group_by_shard(self, samples: Samples) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each shard that has samples, with their indices and their history lengths."""
        assert samples.key is not None
        shards = get_shard_indices(samples.key)
        lengths = truncate_lengths(samples, self._max_length)
        for shard in range(SHARD_COUNT):
            indices = np.flatnonzero(shards == shard)
            if len(indices):
                yield shard, indices, lengths[indices]
