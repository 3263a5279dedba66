"""The initialization of item embeddings from co-visitation."""

import functools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.tasks.cases import create_next_item_task
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.models import GRU4Rec
from tfreq.tensors.large_tables import get_device_copies
from tfreq.training.model_building import build_model
from tfreq.utils.ids import NUM_RESERVED_IDS


def create_topic_log():
    """Creates a log in which each user stays in one of four topics, with three events an item."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(120), 10)
    items = users % 4 * 100 + rng.integers(100, size=len(users))
    return pd.DataFrame({"user": users, "item": items, "time": rng.permutation(len(users))})


def initialize_embeddings(log, covisitation_start=True, strategy=None):
    """Returns the raw item ids, and their initial embeddings `[devices, items, 8]`."""
    dataset = Data(min_count=1).prepare_training(load_log(Source(), log), clicks_only=True)
    task = create_next_item_task(dataset, covisitation_start=covisitation_start)
    create_model = functools.partial(GRU4Rec, **task.build_model_arguments(None), width=8)
    with (strategy or tf.distribute.get_strategy()).scope():
        model = build_model(create_model, seed=0, mixed_precision=False)
    task.initialize_from_data(model, is_new=True)
    variables = get_device_copies(model.items.tables[0].embeddings)
    embeddings = np.array([variable.numpy()[NUM_RESERVED_IDS:] for variable in variables])
    item_ids = dataset.schema.catalog.ids[: embeddings.shape[1]]
    return np.array(item_ids.to_pylist(), int), embeddings


@pytest.mark.parametrize(
    ("covisitation_start", "min_fraction", "max_fraction"), [(True, 0.9, 1), (False, 0.15, 0.35)]
)
def test_nearest_item_has_same_topic(covisitation_start, min_fraction, max_fraction):
    item_ids, (embeddings,) = initialize_embeddings(create_topic_log(), covisitation_start)
    similarities = embeddings @ embeddings.T
    np.fill_diagonal(similarities, -np.inf)
    topics = item_ids // 100
    assert min_fraction <= np.mean(topics[similarities.argmax(axis=1)] == topics) <= max_fraction


def test_embeddings_ignore_held_out_rows_and_device_count(strategy):
    log = create_topic_log()
    is_training_row = log["time"] < 0.8 * len(log)
    reversed_items = log["item"][::-1].to_numpy()
    modified_log = log.assign(item=log["item"].where(is_training_row, reversed_items))
    _, (expected,) = initialize_embeddings(log)
    _, embeddings = initialize_embeddings(modified_log, strategy=strategy)
    np.testing.assert_allclose(embeddings, [expected, expected], atol=1e-6)


def test_fewer_items_than_dimensions_get_distinct_embeddings():
    log = create_topic_log()
    log["item"] %= 3
    _, (embeddings,) = initialize_embeddings(log)
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(0.11, abs=0.05)
    assert len(np.unique(embeddings.round(3), axis=0)) == 3
