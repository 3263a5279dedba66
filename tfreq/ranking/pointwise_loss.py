"""The pointwise loss of a ranker that is trained on impressions or on sampled negatives."""

from collections.abc import Sequence

import tensorflow as tf

from tfreq.layers.ops.masking import MASKED_LOGIT
from tfreq.layers.ops.packing import Packing
from tfreq.models import ClickModel
from tfreq.tensors.batch import Batch


def compute_pointwise_loss(model: ClickModel, batch: Batch, packing: Packing | None) -> tf.Tensor:
    """Returns each sample's loss `[B]`: the binary cross-entropy of every tower and every label.

    A tower is a sub-network of the click model with its own logits. The loss is summed over the
    labels and averaged over the labeled candidates. Any hard negatives add a softmax loss.

    Args:
        model: The ranker. Its auxiliary loss is included.
        batch: Has the model's `inputs`, and `labels` `[B, n, num_labels]` for the first n
            candidates. It may have their `positions`. Any other candidates are hard negatives from
            a retriever, and `retrieved` `[B, C - n]` is False where one of them is padding.
        packing: Lets the model skip the padding of the histories.
    """
    inputs = batch["inputs"]
    summary = model.encode(inputs, training=True, packing=packing)
    vectors = model.embed_candidates(inputs)
    tower_logits = model.compute_tower_logits(summary, vectors, training=True)
    cross_entropy = _compute_tower_cross_entropy(model, tower_logits, batch)
    loss = tf.reduce_mean(tf.reduce_sum(cross_entropy, axis=2), axis=1)
    loss += model.compute_auxiliary_loss(inputs, summary)
    if "retrieved" in batch:
        labeled_count = batch["labels"].shape[1]
        click_logits = tower_logits[0][:, :, 0]
        loss += _compute_hard_negative_loss(click_logits, labeled_count, batch["retrieved"])
    return loss


def _compute_tower_cross_entropy(
    model: ClickModel, tower_logits: Sequence[tf.Tensor], batch: Batch
) -> tf.Tensor:
    """Returns the binary cross-entropy `[B, n, num_labels]` of the n labeled candidates.

    `tower_logits` has the logits of each of the model's sub-networks (towers). With one tower, the
    result is its loss. A model that reads impression and click counts has three. The result is then
    the mean loss of the sequence tower and the DCN tower, which learn independently, plus the loss
    of a third, which learns the residual of their mean from the user's latest feedback.
    """
    labels = batch["labels"]
    position_bias = model.compute_position_bias(batch["positions"]) if "positions" in batch else 0.0

    def compute_cross_entropy(logits: tf.Tensor) -> tf.Tensor:
        """Returns the binary cross-entropy of `logits`, after calibration and position bias."""
        logits = model.calibrate_logits(logits[:, : labels.shape[1]]) + position_bias
        return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)

    sequence_loss = compute_cross_entropy(tower_logits[0])
    if not model.counters:
        return sequence_loss
    sequence_logits, dcn_logits, residual_logits = tower_logits
    corrected_logits = tf.stop_gradient((sequence_logits + dcn_logits) / 2) + residual_logits
    mean_loss = (sequence_loss + compute_cross_entropy(dcn_logits)) / 2
    return mean_loss + compute_cross_entropy(corrected_logits)


def _compute_hard_negative_loss(
    logits: tf.Tensor, labeled_count: int, negative_mask: tf.Tensor
) -> tf.Tensor:
    """Returns the softmax loss `[B]` of the clicked item against a retriever's hard negatives.

    In `logits` `[B, C]`, the click is column 0, and the negatives start at column `labeled_count`.
    `negative_mask` is False for padding. A softmax is shift-invariant, so only the labeled
    candidates decide the level of the scores.
    """
    negative_logits = tf.where(negative_mask, logits[:, labeled_count:], MASKED_LOGIT)
    return tf.nn.softplus(tf.reduce_logsumexp(negative_logits, axis=1) - logits[:, 0])
