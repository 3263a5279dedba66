"""The training loss of the click task."""

import tensorflow as tf

from tfreq.layers.ops.packing import Packing
from tfreq.models import ClickModel
from tfreq.ranking.pointwise_loss import compute_pointwise_loss
from tfreq.tasks.click.settings import Click
from tfreq.tasks.click.skip_gram import compute_skip_gram_loss
from tfreq.tensors.batch import Batch


def compute_click_loss(
    model: ClickModel, batch: Batch, packing: Packing | None, settings: Click
) -> tf.Tensor:
    """Returns each sample's loss `[B]`: the pointwise loss, plus any weighted skip-gram loss."""
    loss = compute_pointwise_loss(model, batch, packing)
    if "neighbours" in batch:
        loss += settings.neighbour_weight * compute_skip_gram_loss(model, batch["neighbours"])
    return loss
