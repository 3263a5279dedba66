"""Training on a whole basket in one pass."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.helpers import generate_click_log
from tests.tasks.cases import create_next_item_task
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.log import Split
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.models import HyTiFRec
from tfreq.tasks.batches import TrainingStep
from tfreq.utils.ids import NUM_RESERVED_IDS

MAX_LENGTH = 4


@pytest.fixture(scope="module")
def dataset():
    """Weighted samples in baskets, one of which is too large for a single pass."""
    log = generate_click_log(users=30)
    log["time"] //= 400_000
    large_basket = pd.DataFrame({"user": "u1", "item": [f"i{index}" for index in range(70)]})
    log = pd.concat([log, large_basket.assign(time=log["time"].min())])
    log["sample_weight"] = np.random.default_rng(0).choice([0.5, 2.0], len(log))
    return Data().prepare_training(load_log(Source(features=()), log), clicks_only=True)


@pytest.mark.parametrize("sampled_softmax", [False, True])
def test_basket_loss_equals_sum_of_sample_losses(dataset, sampled_softmax):
    task = create_next_item_task(
        dataset, sampled_softmax=sampled_softmax, num_sampled=20_000, unknown_rate=0, times=False
    )
    model = HyTiFRec(**task.build_model_arguments(None), width=8, max_length=MAX_LENGTH, dropout=0)
    samples = task.splits[Split.TRAIN]
    baskets = task.grouped_samples
    assert len(baskets) < len(samples) / 2
    batch = task.build_batch(
        baskets, np.arange(len(baskets)), MAX_LENGTH, TrainingStep(StatelessRandom(0, 0), 0)
    )
    basket_loss = np.sum(task.compute_loss(model, batch, None) * batch["weight"])

    inputs = task.build_batch(samples, np.arange(len(samples)), MAX_LENGTH)["inputs"]
    sample_losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=samples.target - NUM_RESERVED_IDS, logits=model(inputs)[:, NUM_RESERVED_IDS:]
    )
    expected = np.sum(sample_losses * samples.weight / samples.weight.mean())
    # A sampled softmax does not use a basket's targets as each other's negatives.
    assert basket_loss == pytest.approx(expected, rel=0.03 if sampled_softmax else 1e-5)
