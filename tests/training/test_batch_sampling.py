"""The batch samplers and the item sampler."""

import numpy as np
import pytest

from tfreq.data.examples.samples import NO_SAMPLE, Samples
from tfreq.data.examples.sampling import ItemSampler, StatelessRandom, StratifiedBatchSampler
from tfreq.data.preprocessing.partition_samplers import create_partition_sampler
from tfreq.data.preprocessing.row_keys import SHARD_COUNT, build_row_keys, get_shard_indices


def create_samples(lengths, keys=None):
    """Creates samples with these history lengths."""
    zeros = np.zeros_like(lengths)
    return Samples(user=zeros, start=zeros, end=lengths, target=zeros, features={}, key=keys)


def sort_without_padding(indices):
    """Returns the sorted entries of `indices` other than `NO_SAMPLE`."""
    return sorted(indices[indices != NO_SAMPLE])


@pytest.mark.parametrize("seed", range(20))
def test_each_sample_gets_one_long_enough_slot_for_any_replica_count(seed):
    rng = np.random.default_rng(seed)
    sample_count = rng.integers(1, 200)
    batch_size = rng.integers(1, 40)
    replica_count = rng.integers(1, 5)
    lengths = rng.geometric(0.2, sample_count) - 1
    samples = create_samples(lengths)
    sampler = StratifiedBatchSampler(samples, batch_size, 10, replica_count)
    batches = sampler.sample_batches(np.random.default_rng(seed))
    assert sort_without_padding(batches) == list(range(sample_count))
    assert (batches != NO_SAMPLE).sum(axis=1).max() <= batch_size
    slot_lengths = np.where(batches == NO_SAMPLE, 0, np.minimum(lengths, 10)[batches])
    for replica in range(replica_count):
        assert (slot_lengths[:, replica::replica_count] <= sampler.max_lengths).all()
    expected = StratifiedBatchSampler(samples, batch_size, 10).sample_batches(
        np.random.default_rng(seed)
    )
    assert np.array_equal(batches[:, -expected.shape[1] :], expected)


def test_batch_order_in_memory_depends_only_on_seed_and_epoch():
    """An unfinished run resumes within an epoch, so this order is part of the run format."""
    samples = create_samples(np.arange(100) % 7)
    sampler = create_partition_sampler(
        samples, shard_count=1, batch_size=16, max_length=5, replica_count=1
    )
    batches = sampler.sample_batches(samples, sampler.count_min_steps(samples), [3, 2, 0])
    expected = StratifiedBatchSampler(samples, 16, 5).sample_batches(np.random.default_rng([3, 2]))
    assert np.array_equal(batches, expected)


@pytest.mark.parametrize("replica_count", [1, 2, 3, 4, 8, 12, 16])
def test_sharded_step_has_same_samples_for_any_replica_count(replica_count):
    keys = np.concatenate(
        [build_row_keys(5, shard, 100 + 9 * shard) for shard in range(SHARD_COUNT)]
    )
    samples = create_samples(np.random.default_rng(0).geometric(0.15, len(keys)) - 1, keys)
    single_sampler, sampler = (
        create_partition_sampler(
            samples[keys % 3 == 0],
            shard_count=SHARD_COUNT,
            batch_size=40,
            max_length=12,
            replica_count=count,
        )
        for count in (1, replica_count)
    )
    step_count = single_sampler.count_min_steps(samples)
    keys_by_replica = []
    for replica in range(replica_count):
        local_samples = samples[np.isin(get_shard_indices(keys), sampler.get_shards([replica]))]
        shard_count = len(np.unique(get_shard_indices(local_samples.key)))
        assert shard_count == SHARD_COUNT // np.gcd(replica_count, SHARD_COUNT)
        batches = sampler.sample_batches(local_samples, step_count, [0])[:, replica::replica_count]
        fits_slot = np.minimum(local_samples.lengths[batches], 12) <= sampler.max_lengths
        assert (fits_slot | (batches == NO_SAMPLE)).all()
        keys_by_replica.append(local_samples.get_random_keys(batches))
    expected = samples.get_random_keys(single_sampler.sample_batches(samples, step_count, [0]))
    assert sort_without_padding(expected) == sorted(keys)
    for step_keys, expected_keys in zip(np.hstack(keys_by_replica), expected, strict=True):
        assert sort_without_padding(step_keys) == sort_without_padding(expected_keys)
    reshuffled = samples.get_random_keys(single_sampler.sample_batches(samples, step_count, [1]))
    assert (expected != reshuffled).mean() > 0.8


def test_item_sampler_follows_weights_and_never_draws_excluded_item():
    weights = np.array([0, 0, 1, 2, 0, 5, 2])
    uniform = StatelessRandom(0, 0).draw_uniform("negatives", np.arange(40_000))
    for excluded_item in range(len(weights)):
        items = ItemSampler(weights).sample_items(uniform, np.full(len(uniform), excluded_item))
        frequencies = np.bincount(items, minlength=len(weights)) / len(items)
        expected = np.where(np.arange(len(weights)) == excluded_item, 0, weights)
        assert np.allclose(frequencies, expected / expected.sum(), atol=0.01)
        assert not frequencies[expected == 0].any()
