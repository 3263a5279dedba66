"""A skip-gram (item2vec) loss, which gives similar vectors to items that are close in histories.

Without it, a click model learns its items only from the labels, and histories hold far more events.
"""

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.examples.sampling import ItemSampler
from tfreq.models import SequenceModel
from tfreq.tasks.batches import TrainingStep
from tfreq.tensors.batch import Batch
from tfreq.utils.ids import PADDING

PAIRS_PER_HISTORY = 4
# The maximum distance, in events, between the two items of a pair.
WINDOW_SIZE = 5
# The number of negatives, which all pairs of a batch share.
NEGATIVE_COUNT = 256
# The factor from a cosine to a logit.
INVERSE_TEMPERATURE = 10.0


class SkipGramSampler:
    """Samples skip-gram pairs from histories, and negatives by their popularity in `dataset`."""

    def __init__(self, dataset: Dataset) -> None:
        self._negative_sampler = ItemSampler(dataset.popularity)

    def sample(
        self, dataset: Dataset, samples: Samples, sample_keys: np.ndarray, step: TrainingStep
    ) -> Batch:
        """Samples skip-gram (item2vec) examples: pairs of nearby history items, and negatives.

        Returns the item and attribute ids of `pairs` `[B, PAIRS_PER_HISTORY, 2, F]` and of
        `negatives` `[NEGATIVE_COUNT, F]`. A pair is at most `WINDOW_SIZE` events apart. It is
        padding if its history is too short, or if one of its events is held out.
        """
        uniform = step.random.draw_uniform("neighbours", sample_keys, 2, PAIRS_PER_HISTORY)
        center_uniform, distance_uniform = uniform.swapaxes(0, 1)
        last_offsets = np.maximum(samples.lengths[:, None] - 1, 0)
        center_offsets = (center_uniform * last_offsets).astype(int)
        max_distances = np.minimum(WINDOW_SIZE, last_offsets - center_offsets)
        context_offsets = center_offsets + 1 + (distance_uniform * max_distances).astype(int)
        offsets = np.stack([center_offsets, context_offsets], axis=-1)
        event_indices = samples.start[:, None, None] + offsets

        is_valid = context_offsets <= last_offsets
        is_valid[is_valid] = dataset.train_event_mask[event_indices[is_valid]].all(axis=-1)
        pairs = np.full(event_indices.shape, PADDING)
        pairs[is_valid] = dataset.events.items[event_indices[is_valid]]
        negative_uniform = step.draw_shared_uniform("other items", NEGATIVE_COUNT)
        negatives = self._negative_sampler.sample_stratified(negative_uniform)
        catalog = dataset.schema.catalog
        return {
            "pairs": catalog.gather_fields(pairs),
            "negatives": catalog.gather_fields(negatives),
        }


def compute_skip_gram_loss(model: SequenceModel, examples: Batch) -> tf.Tensor:
    """Returns each sample's skip-gram (item2vec) loss `[B]`, averaged over its item pairs.

    It is the softmax cross-entropy of a pair's second item against the negatives, by their cosines
    with the first, times `INVERSE_TEMPERATURE`. A padding pair counts as 0. `examples` has the ids
    of `pairs` `[B, pairs, 2, F]` and `negatives` `[n, F]`.
    """
    pairs = examples["pairs"]
    pair_vectors = _embed_with_unit_norm(model, pairs)
    negative_vectors = _embed_with_unit_norm(model, examples["negatives"])
    queries = INVERSE_TEMPERATURE * pair_vectors[:, :, 0]
    positive_logits = tf.reduce_sum(queries * pair_vectors[:, :, 1], axis=-1)
    negative_logits = tf.tensordot(queries, negative_vectors, [[2], [1]])
    margins = tf.reduce_logsumexp(negative_logits, axis=-1) - positive_logits
    mask = tf.cast(pairs[:, :, 0, 0] != PADDING, tf.float32)
    return tf.reduce_mean(mask * tf.nn.softplus(margins), axis=1)


def _embed_with_unit_norm(model: SequenceModel, item_fields: tf.Tensor) -> tf.Tensor:
    """Returns the float32 vectors `[..., D]` of `item_fields` `[..., F]`, scaled to length 1."""
    return tf.math.l2_normalize(tf.cast(model.embed_items(item_fields), tf.float32), axis=-1)
