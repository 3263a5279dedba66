"""Negative sampling for a log that has only clicks."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.examples.sampling import ItemSampler
from tfreq.data.examples.time_aware_negatives import ATTEMPT_COUNT, TimeAwareNegativeSampler
from tfreq.utils.ids import PADDING

# Called with a shape, it returns random numbers `[samples, negatives, *shape]` in [0, 1).
type UniformSampler = Callable[..., np.ndarray]
# The events that training may read, or those whose item has an embedding, or has none.
type EventSubset = Literal["training", "embedded", "not_embedded"]


class CatalogNegativeSampler:
    """Samples negatives from the training rows' items, and for evaluation from all of the log's.

    Args:
        dataset: Provides the items.
        by_popularity: Whether an item's probability grows with its clicks, or is uniform.
    """

    def __init__(self, dataset: Dataset, by_popularity: bool) -> None:
        self.dataset = dataset
        self.by_popularity = by_popularity
        self._get_item_sampler = functools.cache(self._build_item_sampler)

    def can_sample(self, samples: Samples, training: bool) -> np.ndarray:
        """Returns a mask of the `samples` for which a negative item can be drawn: all of them.

        The catalog always has a negative, so `training` is ignored.
        """
        return np.ones(len(samples), dtype=bool)

    def sample(self, samples: Samples, draw_uniform: UniformSampler, training: bool) -> np.ndarray:
        """Samples negative item indices `[B, negatives]` that differ from each sample's target.

        They come from the training rows' items if `training`, and otherwise from all of the log's.
        """
        return self._get_item_sampler(training).sample_items(
            draw_uniform(), excluded_items=samples.target[:, None]
        )

    def _build_item_sampler(self, training: bool) -> ItemSampler:
        """Builds a sampler over the training rows' items if `training`, else over all of the log's.

        It is uniform, or with `self.by_popularity` proportional to an item's training clicks plus
        1.
        """
        item_mask = self.dataset.in_training if training else self.dataset.in_log
        weights = self.dataset.popularity + 1 if self.by_popularity else 1
        return ItemSampler(item_mask * weights)


class ActiveItemNegativeSampler(CatalogNegativeSampler):
    """Samples negatives from the items that were active at the sample's time.

    A held-out click on an item without an embedding gets negatives without one. So a model gains
    nothing by separating the items that it was trained on from newer ones.
    """

    def __init__(self, dataset: Dataset, by_popularity: bool) -> None:
        super().__init__(dataset, by_popularity)
        assert dataset.events.times is not None
        self._event_times = dataset.events.times
        self._get_sampler = functools.cache(self._build_time_aware_sampler)

    def can_sample(self, samples: Samples, training: bool) -> np.ndarray:
        """Returns, for each of the `samples`, whether a negative exists at the sample's time.

        That needs earlier events of two different items: training events if `training`, and
        otherwise events of items with an embedding. A training sample whose negatives
        `tfreq.prepare` has precomputed needs at least one of those instead.
        """
        if training and samples.negatives is not None:
            return samples.negatives[:, 0] != PADDING
        sampler = self._get_sampler("training" if training else "embedded")
        return sampler.can_sample(self._event_times[samples.end])

    def sample(self, samples: Samples, draw_uniform: UniformSampler, training: bool) -> np.ndarray:
        """Samples negatives `[B, negatives]` from the items that were active at each sample's time.

        They differ from the sample's target. In evaluation, a target without an embedding gets
        negatives without one, if there are any. Training samples whose negatives `tfreq.prepare`
        has precomputed draw from those.
        """
        if training and samples.negatives is not None:
            return sample_from_pools(samples.negatives, draw_uniform())
        times = self._event_times[samples.end]
        targets = samples.target
        uniform_samples = draw_uniform(ATTEMPT_COUNT)
        if training:
            return self._get_sampler("training").sample(times, targets, uniform_samples)
        negatives = self._get_sampler("embedded").sample(times, targets, uniform_samples)
        new_item_sampler = self._get_sampler("not_embedded")
        has_embedding = self.dataset.schema.catalog.has_embedding(targets)
        is_new = ~has_embedding & new_item_sampler.can_sample(times)
        if is_new.any():
            negatives[is_new] = new_item_sampler.sample(
                times[is_new], targets[is_new], uniform_samples[is_new]
            )
        return negatives

    def _build_time_aware_sampler(self, subset: EventSubset) -> TimeAwareNegativeSampler:
        """Builds a time-aware negative sampler over one `subset` of the dataset's events.

        The subset is the `training` events, or those whose item is `embedded` or `not_embedded`.
        """
        items = self.dataset.events.items
        if subset == "training":
            mask = self.dataset.train_event_mask
        else:
            has_embedding = self.dataset.schema.catalog.has_embedding(items)
            mask = has_embedding if subset == "embedded" else ~has_embedding
        return TimeAwareNegativeSampler(items[mask], self._event_times[mask], self.by_popularity)


def sample_from_pools(pools: np.ndarray, uniform_samples: np.ndarray) -> np.ndarray:
    """Samples n negatives `[B, n]` from each sample's pool of candidate items, stratified.

    The pool is divided into n equal parts, and one item is drawn from each.

    Args:
        pools: `[B, pool size]`, item indices with the padding at the end.
        uniform_samples: `[B, n]`, in [0, 1).
    """
    sample_count = uniform_samples.shape[1]
    fractions = (np.arange(sample_count) + uniform_samples) / sample_count
    indices = fractions * np.count_nonzero(pools, axis=1, keepdims=True)
    return np.take_along_axis(pools, indices.astype(int), axis=1)
