"""The next-item task: id dropout, the softmax loss, and the exclusion of seen items."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.helpers import generate_click_log
from tests.tasks.cases import (
    create_first_step,
    create_next_item_task,
    prepare_dataset,
    prepare_randomly_split_dataset,
)
from tfreq.data.log import Split
from tfreq.models import HyTiFRec
from tfreq.tasks.next_item import predictors
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN

# Shorter than most histories, so that seen items also lie beyond what the model reads.
MAX_LENGTH = 3


@pytest.fixture(scope="module")
def dataset():
    return prepare_dataset(generate_click_log(), min_count=3)


@pytest.fixture(scope="module")
def model(dataset):
    """An untrained model whose embeddings are large enough for its logits to differ."""
    size_arguments = NextItemTask.get_size_arguments(dataset.schema)
    model = HyTiFRec(**size_arguments, width=8, max_length=MAX_LENGTH, dropout=0)
    table = model.items.tables[0].embeddings
    table.assign(np.random.default_rng(0).normal(0, 0.5, table.shape))
    return model


def compute_all_logits(model, batch, catalog):
    """Returns the logits of every embedding row, reserved ids included, for each row of `batch`."""
    item_fields = catalog.gather_fields(np.arange(catalog.num_embedding_rows))
    return model(batch["inputs"] | {"items": item_fields}).numpy()


def collect_user_item_pairs(users, item_lists):
    """Returns the set of pairs of each of `users` with each item in its row of `item_lists`."""
    return {(user, item) for user, items in zip(users, item_lists, strict=True) for item in items}


def test_id_dropout_replaces_history_items_and_never_targets():
    task = create_next_item_task(prepare_dataset(generate_click_log()), unknown_rate=0.1)
    samples = task.splits[Split.TRAIN]
    indices = np.arange(900)
    clean_history = task.build_batch(samples, indices, 6)["inputs"]["history"]
    training_batch = task.build_batch(samples, indices, 6, create_first_step())
    noisy_history = training_batch["inputs"]["history"]
    assert not (clean_history == UNKNOWN).any()
    assert np.mean(noisy_history[clean_history > 0] == UNKNOWN) == pytest.approx(0.1, abs=0.02)
    assert np.array_equal(noisy_history == 0, clean_history == 0)
    assert (training_batch["targets"] > UNKNOWN).all()


def test_seen_items_are_excluded_only_if_users_rarely_repeat():
    log = generate_click_log()
    log_without_repeats = log.drop_duplicates(["user", "item"])
    assert not create_next_item_task(prepare_dataset(log)).exclude_seen
    assert create_next_item_task(prepare_dataset(log_without_repeats)).exclude_seen


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_loss_equals_cross_entropy_over_catalog(dataset, model, is_sampled, smoothing):
    settings = {"sampled_above": 50} if is_sampled else {"sampled_softmax": False}
    task = create_next_item_task(dataset, num_sampled=20_000, label_smoothing=smoothing, **settings)
    assert task.softmax.is_sampled == is_sampled
    samples = task.splits[Split.TRAIN]
    batch = task.build_batch(samples, np.arange(50), MAX_LENGTH, create_first_step())
    logits = compute_all_logits(model, batch, dataset.schema.catalog)[:, NUM_RESERVED_IDS:]
    labels = tf.one_hot(batch["targets"][:, 0, 0] - NUM_RESERVED_IDS, logits.shape[1])
    expected = keras.losses.categorical_crossentropy(
        labels, logits, from_logits=True, label_smoothing=smoothing
    )
    tolerance = 0.01 if is_sampled else 1e-5
    assert np.allclose(task.compute_loss(model, batch, None), expected, atol=tolerance)


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_masked_softmax_omits_whole_history_but_keeps_target(dataset, model, is_sampled, smoothing):
    task = create_next_item_task(
        dataset,
        exclude_seen=True,
        sampled_softmax=is_sampled,
        num_sampled=20_000,
        mask_seen_above=2,
        label_smoothing=smoothing,
    )
    indices = np.arange(200)
    samples = task.splits[Split.TRAIN][indices]
    batch = task.build_batch(samples, indices, MAX_LENGTH, create_first_step())
    expected = []
    for index, logits in enumerate(compute_all_logits(model, batch, dataset.schema.catalog)):
        target = samples.target[index]
        seen_items = set(dataset.events.items[samples.start[index] : samples.end[index]])
        unseen_items = set(range(NUM_RESERVED_IDS, len(logits))) - seen_items
        unmasked_logits = logits[list(unseen_items | {target})]
        smoothed_logit = (1 - smoothing) * logits[target] + smoothing * unmasked_logits.mean()
        expected.append(np.log(np.exp(unmasked_logits).sum()) - smoothed_logit)
    tolerance = 0.01 if is_sampled else 1e-5
    assert np.allclose(task.compute_loss(model, batch, None), expected, atol=tolerance)


@pytest.mark.parametrize(("exclude_seen", "mask_seen_above"), [(False, 2), (True, 30)])
def test_softmax_is_unmasked_without_exclusion_or_for_rare_items(
    dataset, exclude_seen, mask_seen_above
):
    task = create_next_item_task(
        dataset, exclude_seen=exclude_seen, mask_seen_above=mask_seen_above
    )
    assert not task.softmax.masks_seen_items


def test_training_batch_never_has_item_of_held_out_event(tmp_path):
    users, times = np.divmod(np.arange(600), 30)
    log = pd.DataFrame({"user": users, "item": (users + times) % 40, "time": times})
    dataset = prepare_randomly_split_dataset(log, tmp_path)
    task = create_next_item_task(dataset, unknown_rate=0, mask_seen_above=0)
    test_samples = dataset.splits[Split.TEST]
    held_out_pairs = set(zip(test_samples.user, test_samples.target, strict=True))

    samples = task.splits[Split.TRAIN]
    indices = np.arange(len(samples))
    evaluation_batch = task.build_batch(samples, indices, 30)
    training_batch = task.build_batch(samples, indices, 30, create_first_step())
    evaluation_histories = evaluation_batch["inputs"]["history"][..., 0]
    training_histories = training_batch["inputs"]["history"][..., 0]
    masked_items = [np.flatnonzero(mask) for mask in training_batch["seen_mask"]]
    assert held_out_pairs & collect_user_item_pairs(samples.user, evaluation_histories)
    assert not held_out_pairs & collect_user_item_pairs(samples.user, training_histories)
    assert not held_out_pairs & collect_user_item_pairs(samples.user, masked_items)


def test_exclusions_of_long_history_are_capped_for_each_sample(monkeypatch):
    max_excluded_events = 10
    sample_count = 100
    monkeypatch.setattr(predictors, "MAX_EXCLUDED_EVENTS", max_excluded_events)
    log = pd.DataFrame({"user": 0, "item": np.arange(1000) % 700, "time": range(1000)})
    task = create_next_item_task(prepare_dataset(log), exclude_seen=True)
    samples = task.splits[Split.TEST]
    batch = task.create_predictor().build_batch(samples, np.arange(sample_count), MAX_LENGTH)
    assert len(batch["varying"]["seen"]) == sample_count * max_excluded_events
