"""The loss of the next-item task: a full or a sampled softmax over the items."""

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import Dataset, Events, Samples
from tfreq.data.examples.sampling import ItemSampler
from tfreq.layers.common.dropout import apply_hash_dropout
from tfreq.layers.ops.masking import MASKED_LOGIT
from tfreq.models import NextItemModel
from tfreq.retrieval.brute_force import compute_item_scores, compute_pair_scores
from tfreq.tasks.batches import TrainingStep
from tfreq.tasks.next_item.id_dropout import IdDropout
from tfreq.tasks.next_item.settings import NextItem
from tfreq.tensors.batch import Batch
from tfreq.utils.ids import NUM_RESERVED_IDS

# Seen items are masked only among this many newest events, which bounds the cost of a step.
MAX_MASKED_EVENTS = 1000


class SoftmaxLoss:
    """The softmax cross-entropy of a basket's targets, against all items or sampled negatives.

    Args:
        dataset: Its catalog and popularity decide the settings that `settings` leaves open.
        settings: The settings of the next-item task.
        exclude_seen: Whether recommendations exclude the items in a user's history.

    Attributes:
        is_sampled: Whether the negatives are sampled.
        masks_seen_items: Whether the items in a user's history are removed from that user's
            negatives.
    """

    def __init__(self, dataset: Dataset, settings: NextItem, exclude_seen: bool) -> None:
        catalog = dataset.schema.catalog
        popularity = dataset.popularity[: catalog.num_embedding_rows]
        self._settings = settings
        self._catalog_size = catalog.size
        self._item_fields = catalog.all_fields[: catalog.num_embedding_rows]
        self._id_dropout = IdDropout(catalog, dataset.popularity)
        if settings.sampled_softmax is None:
            self.is_sampled = catalog.num_embedded > settings.sampled_above
        else:
            self.is_sampled = settings.sampled_softmax
        self.masks_seen_items = False
        if exclude_seen and settings.mask_seen_above is not None:
            # Popularity covers the whole past, so a warm start on a few new rows decides as its
            # parent did.
            events_per_item = popularity.sum() / catalog.num_embedded
            self.masks_seen_items = bool(events_per_item > settings.mask_seen_above)
        # Popular items have the high scores that dominate the normalizer, so they are drawn more.
        is_item = np.arange(catalog.num_embedding_rows) >= NUM_RESERVED_IDS
        self._sampler = ItemSampler(np.sqrt(popularity + 1) * is_item)

    def describe_settings(self) -> list[str]:
        """Returns console notes on seen-item masking and on the sampled softmax, if they are on."""
        notes = []
        if self.masks_seen_items:
            notes.append("Training leaves each user's seen items out of the softmax")
        if self.is_sampled:
            count = self._settings.num_sampled
            notes.append(f"Training uses a sampled softmax, with {count:,} negatives in each step")
        return notes

    def build_loss_inputs(
        self,
        events: Events,
        rows: Samples,
        targets: np.ndarray,
        weights: np.ndarray,
        step: TrainingStep,
    ) -> Batch:
        """Builds the batch entries that the softmax loss reads: the targets and their weights.

        Depending on the settings, they also have the negatives with their log-Q correction, the
        mask of seen items, and the seed of item dropout.

        Args:
            events: The events that `rows` point into.
            rows: The B baskets of the batch.
            targets: `[B, M]`, the item indices of their targets.
            weights: `[B, M]`, the weight of each target, which is 0 for padding.
            step: Provides the random numbers.
        """
        weight_sums = np.maximum(weights.sum(axis=1), np.float32(1e-30))
        batch = {
            "targets": self._id_dropout.get_fields(targets, step),
            "target_weights": weights / weight_sums[:, None],
        }
        if self.is_sampled:
            count = self._settings.num_sampled
            negatives = self._sampler.sample_stratified(step.draw_shared_uniform("sampled", count))
            expected_counts = count * self._sampler.probabilities[negatives]
            batch["negatives"] = self._id_dropout.get_fields(negatives, step)
            batch["negative_indices"] = negatives
            batch["target_indices"] = targets
            batch["log_q"] = np.log(expected_counts).astype("float32")
        else:
            negatives = np.arange(len(self._item_fields))
            if self._id_dropout.is_enabled:
                batch["negatives"] = self._id_dropout.get_fields(negatives, step)
        if self.masks_seen_items:
            batch["seen_mask"] = self._compute_seen_mask(negatives, events, rows, targets, weights)
        if self._settings.item_dropout:
            uniform = step.draw_shared_uniform("item dropout", 1)
            batch["dropout_seed"] = (uniform * 2**31).astype("int32")
        return batch

    def compute_loss(self, model: NextItemModel, users: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Computes the full or sampled softmax cross-entropy `[B]` of the user embeddings `users`.

        Each value is the weighted mean over a basket's targets, with any label smoothing.
        """
        targets = batch["targets"]
        target_vectors = self._apply_item_dropout(model.embed_items(targets), targets, batch)
        target_logits = compute_pair_scores(users, target_vectors)
        seen_offsets = 0.0
        if self.masks_seen_items:
            seen_offsets = MASKED_LOGIT * tf.cast(batch["seen_mask"], tf.float32)
        negative_vectors, log_q = self._embed_negatives(model, batch)
        logits = compute_item_scores(users, negative_vectors) - log_q + seen_offsets
        if self.is_sampled:
            matches = tf.equal(batch["target_indices"][:, :, None], batch["negative_indices"])
            is_accidental_hit = tf.reduce_any(matches, axis=1)
            logits = tf.where(is_accidental_hit, MASKED_LOGIT, logits)
            # The negatives lack the target, and softplus adds it to the normalizer.
            losses = tf.nn.softplus(tf.reduce_logsumexp(logits, 1, keepdims=True) - target_logits)
        else:
            losses = tf.reduce_logsumexp(logits, 1, keepdims=True) - target_logits
        if smoothing := self._settings.label_smoothing:
            uniform_weights = tf.nn.softmax(seen_offsets - log_q[None])
            mean_vectors = tf.matmul(uniform_weights, tf.cast(negative_vectors, tf.float32))
            mean_logits = compute_pair_scores(users, mean_vectors[:, None])
            losses += smoothing * (target_logits - mean_logits)
        return tf.reduce_sum(losses * batch["target_weights"], axis=1)

    def _embed_negatives(self, model: NextItemModel, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the embeddings `[N, D]` of the negatives, and their log-Q correction `[N]`.

        The correction is subtracted from the logits. For sampled negatives it is the log of their
        expected counts. A full softmax has all items, and its correction only masks the reserved
        ids.
        """
        if self.is_sampled:
            fields = batch["negatives"]
            vectors = model.embed_items(fields)
            log_q = batch["log_q"]
        else:
            fields = batch.get("negatives", self._item_fields)
            vectors = model.embed_all_items(fields)
            # Each item occurs once. The correction removes the reserved rows from the softmax.
            is_reserved = np.arange(len(self._item_fields)) < NUM_RESERVED_IDS
            log_q = np.float32(is_reserved) * -MASKED_LOGIT
        return self._apply_item_dropout(vectors, fields, batch), log_q

    def _apply_item_dropout(self, vectors: tf.Tensor, fields: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Returns the item embeddings `vectors` after dropout at the rate `NextItem.item_dropout`.

        The mask is a hash of the item's id in `fields` and the batch's seed, so an item loses the
        same channels as a target and as a negative.
        """
        rate = self._settings.item_dropout
        if not rate:
            return vectors
        width = vectors.shape[-1]
        element_ids = fields[..., :1] * width + tf.range(width)
        return apply_hash_dropout(vectors, element_ids, batch["dropout_seed"], rate)

    def _compute_seen_mask(
        self,
        negatives: np.ndarray,
        events: Events,
        rows: Samples,
        targets: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        """Returns the mask `[B, len(negatives)]` of the negatives that each user has already seen.

        It covers the newest `MAX_MASKED_EVENTS` history events of the samples `rows`, and their
        `targets` of weight 0. A target with a positive weight is never masked.
        """
        starts = np.maximum(rows.start, rows.end - MAX_MASKED_EVENTS)
        row_indices, seen_items = events.list_history_items(starts, rows.end).T
        # The column of each item index. All items that are no negatives get an extra last column.
        columns = np.full(self._catalog_size, -1, dtype="int32")
        columns[negatives] = np.arange(len(negatives))
        mask = np.zeros((len(rows), len(negatives) + 1), dtype=bool)
        mask[row_indices, columns[seen_items]] = True
        # A target without a weight may have been moved into the history by a basket split.
        mask[np.arange(len(rows))[:, None], columns[targets]] = True
        mask[np.nonzero(weights)[0], columns[targets[weights > 0]]] = False
        return mask.take(columns[negatives], axis=1)
