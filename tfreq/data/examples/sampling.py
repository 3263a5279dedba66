"""Batch sampling, and the stateless random numbers that training batches use."""

import dataclasses
import functools
import itertools
import math

import numpy as np

from tfreq.data.examples.samples import NO_SAMPLE, Samples
from tfreq.data.hashing import SPLITMIX_INCREMENT, apply_splitmix


class StratifiedBatchSampler:
    """Samples batches of equal size that all have the same distribution of history lengths.

    The samples are sorted by length and split into one stratum for each slot of the batch. A batch
    is thus a stratified random sample, and slot b never needs more than a fixed number of events.
    That lets a model skip the padding while its shapes stay static.

    Args:
        samples: The samples of one epoch.
        batch_size: The maximum number of samples in a step, over all replicas.
        max_length: Longer histories are truncated to this length.
        replica_count: Replica r takes the slots `r::replica_count`.

    Attributes:
        step_count: The number of batches.
        batch_size: The smallest batch size that needs no more batches than `batch_size` does.
        max_lengths: The maximum history length at each slot of a replica's batch.
    """

    def __init__(
        self, samples: Samples, batch_size: int, max_length: int, replica_count: int = 1
    ) -> None:
        self._lengths = truncate_lengths(samples, max_length)
        self.step_count = math.ceil(len(samples) / batch_size)
        self.batch_size = math.ceil(len(samples) / self.step_count)
        self._slot_count = math.ceil(self.batch_size / replica_count) * replica_count
        padding_count = self._slot_count * self.step_count - len(samples)
        # Positions in the sorted order, which starts with the padding.
        length_ends = padding_count + np.cumsum(np.bincount(self._lengths))
        stratum_ends = np.arange(1, self._slot_count + 1) * self.step_count
        max_lengths = np.searchsorted(length_ends, stratum_ends)
        self.max_lengths = max_lengths[replica_count - 1 :: replica_count]

    def sample_batches(self, rng: np.random.Generator | None = None) -> np.ndarray:
        """Returns one epoch of sample indices, `[steps, padded batch size]`, stratified by length.

        Each sample occurs once, and `NO_SAMPLE` is padding. Each column holds samples of similar
        history length. Without `rng`, nothing is shuffled.
        """
        return stratify_by_length(
            self._lengths,
            batch_size=self.batch_size,
            slot_count=self._slot_count,
            step_count=self.step_count,
            rng=rng,
        )


def truncate_lengths(samples: Samples, max_length: int) -> np.ndarray:
    """Returns the history length of each sample, capped at `max_length`."""
    return np.minimum(samples.lengths, max_length).astype("uint16")


def stratify_by_length(
    lengths: np.ndarray,
    *,
    batch_size: int,
    slot_count: int,
    step_count: int,
    rng: np.random.Generator | None,
) -> np.ndarray:
    """Assigns samples to batches so that each batch position holds similar history `lengths`.

    The samples are sorted by length and divided among the `slot_count` positions (slots), shortest
    first. `rng`, if given, shuffles each position's samples over the steps.

    Returns:
        `[step_count, slot_count]`: indices into `lengths`, and `NO_SAMPLE` for padding. Only the
        last `batch_size` slots can hold a sample.
    """
    padding = np.full(slot_count * step_count - len(lengths), NO_SAMPLE, dtype="int32")
    order = np.append(padding, np.argsort(lengths, kind="stable").astype("int32"))
    strata = order.reshape(slot_count, step_count)  # a view of `order`
    if rng:
        length_boundaries = len(padding) + np.append(0, np.cumsum(np.bincount(lengths)))
        for start, end in itertools.pairwise(length_boundaries):
            rng.shuffle(order[start:end])
        # The slots that only pad the batch to a multiple of the replica count consume no random
        # numbers, so every replica count gives the same batches.
        used_strata = strata[slot_count - batch_size :]
        rng.permuted(used_strata, axis=1, out=used_strata)
    return strata.T


@dataclasses.dataclass(frozen=True)
class StatelessRandom:
    """Stateless random numbers, which do not depend on the batch or the replica of a sample.

    They are a function of the seed, the epoch, a `purpose` string and the sample's key. The
    purpose is part of the seed: changing one changes the results of training.
    """

    seed: int
    epoch: int

    def draw_uniform(self, purpose: str, keys: np.ndarray, *shape: int) -> np.ndarray:
        """Draws `[len(keys), *shape]` numbers uniformly from [0, 1).

        The numbers are a deterministic function of the seed, the epoch, the stream name `purpose`
        and each sample's integer key.
        """
        mantissas = self._generate_bits(purpose, keys, shape) >> np.uint64(11)
        return mantissas.view("int64") * 2.0**-53

    def draw_bernoulli(
        self, probability: float, purpose: str, keys: np.ndarray, *shape: int
    ) -> np.ndarray:
        """Draws a mask `[len(keys), *shape]` that is True with `probability`, which is below 1.

        The mask is a deterministic function of the seed, the epoch, the stream name `purpose` and
        each sample's integer key. It equals `draw_uniform(purpose, keys, *shape) < probability`.
        """
        threshold = np.uint64(math.ceil(probability * 2**53) << 11)
        return self._generate_bits(purpose, keys, shape) < threshold

    def _generate_bits(self, purpose: str, keys: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Generates `[len(keys), *shape]` pseudorandom uint64 values with SplitMix64.

        The seed, the epoch and the name `purpose` select a stream. Each key is an offset into it,
        so its values do not depend on the other keys.
        """
        count_per_key = math.prod(shape)
        key_offsets = (keys.astype("int64") * count_per_key).view("uint64") * SPLITMIX_INCREMENT
        initial_state = _derive_initial_state(self.seed, self.epoch, purpose)
        states = np.arange(count_per_key, dtype="uint64") * SPLITMIX_INCREMENT + initial_state
        return apply_splitmix(key_offsets[:, None] + states).reshape(len(keys), *shape)


@functools.lru_cache
def _derive_initial_state(seed: int, epoch: int, purpose: str) -> np.ndarray:
    """Hashes the arguments to the initial state of SplitMix64, one uint64."""
    return np.random.SeedSequence([seed, epoch, *purpose.encode()]).generate_state(1, "uint64")


class ItemSampler:
    """Samples item indices in proportion to `weights`, by inverse transform sampling.

    Attributes:
        probabilities: The normalized weights.
    """

    def __init__(self, weights: np.ndarray) -> None:
        self.probabilities = weights / weights.sum()
        self._cumulative_probabilities = np.cumsum(self.probabilities)
        self._last_index = np.flatnonzero(weights)[-1]

    def sample_items(
        self, uniform: np.ndarray, excluded_items: np.ndarray | None = None
    ) -> np.ndarray:
        """Samples an item index by weight for each number in `uniform`, using the inverse CDF.

        The numbers must be in [0, 1). The result has the shape of `uniform`.

        Args:
            uniform: Random numbers of any shape.
            excluded_items: For each number, an item index that it must not give.
        """
        if excluded_items is not None:
            excluded_mass = self.probabilities[excluded_items]
            excluded_start = self._cumulative_probabilities[excluded_items] - excluded_mass
            uniform = uniform * (1 - excluded_mass)
            uniform = uniform + excluded_mass * (uniform >= excluded_start)
        items = np.searchsorted(self._cumulative_probabilities, uniform, side="right")
        return np.minimum(items, self._last_index).astype("int32")

    def sample_stratified(self, uniform: np.ndarray) -> np.ndarray:
        """Draws one item from each of `len(uniform)` strata of equal probability.

        The expected counts are those of independent draws, but there are fewer duplicates.
        """
        return self.sample_items((np.arange(len(uniform)) + uniform) / len(uniform))
