"""Augmented training batches, compared with the log that they come from."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.tasks.cases import create_next_item_task
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.log import Split
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.models import HyTiFRec, SASRec
from tfreq.tasks.batches import TrainingStep
from tfreq.tasks.objectives import CausalObjective
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN

STEP = TrainingStep(StatelessRandom(0, 0), 0)
MAX_LENGTH = 6
SAMPLE_AUGMENTATIONS = {"lookahead": 0.2, "split_baskets": 0.9}


@pytest.fixture(scope="module")
def dataset():
    """Each user has baskets of about three items, and no item twice."""
    rng = np.random.default_rng(0)
    items = np.concatenate([rng.permutation(60)[:30] for _ in range(40)])
    frame = pd.DataFrame({"user": np.repeat(np.arange(40), 30), "item": items})
    frame["time"] = 1_704_067_200 + 3600 * rng.integers(10, size=len(frame)) + frame["user"]
    frame["action"] = rng.choice(["view", "buy"], len(frame))
    source = Source(features=[{"name": "action", "scope": "event"}])
    return Data().prepare_training(load_log(source, frame), clicks_only=True)


def create_task(dataset, **settings):
    """Creates a next-item task that hides no ids and masks the seen items."""
    return create_next_item_task(dataset, unknown_rate=0, mask_seen_above=0, **settings)


def build_full_batch(task):
    """Builds one training batch of all baskets."""
    return task.build_batch(
        task.grouped_samples, np.arange(len(task.grouped_samples)), MAX_LENGTH, STEP
    )


def get_target_weights(batch, row):
    """Returns the nonzero weights of one basket's targets, by item index."""
    pairs = zip(batch["targets"][row, :, 0], batch["target_weights"][row], strict=True)
    return {item: weight for item, weight in pairs if weight}


def test_lookahead_adds_only_next_training_items_of_same_user(dataset):
    task = create_task(dataset, lookahead=0.2)
    batch = build_full_batch(task)
    train = dataset.splits[Split.TRAIN]
    for row, (user, end) in enumerate(
        zip(task.grouped_samples.user, task.grouped_samples.end, strict=True)
    ):
        basket_items = train.target[(train.user == user) & (train.end == end)]
        later_items = train.target[(train.user == user) & (train.end > end)]
        weights = dict.fromkeys(basket_items, 1 / len(basket_items))
        weights |= dict(zip(later_items, [0.2, 0.14, 0.098], strict=False))
        expected = {item: weight / sum(weights.values()) for item, weight in weights.items()}
        assert get_target_weights(batch, row) == pytest.approx(expected)
    assert_allclose(batch["weight"], build_full_batch(create_task(dataset))["weight"])


def assert_history_is_shifted(inputs, original_inputs, row, moved_items):
    """Asserts that `moved_items` end the history of `row`, and displace its oldest events."""
    moved_count = len(moved_items)
    length = np.count_nonzero(original_inputs["history"][row])
    start = MAX_LENGTH - length
    end = MAX_LENGTH - moved_count
    assert moved_count <= length / 2
    for name, ids in inputs.items():
        assert np.array_equal(
            ids[row, start:end], original_inputs[name][row, start + moved_count :]
        )
        assert not ids[row, :start].any(), "the history must still fit its slot in a packed batch"
    if moved_items:
        assert set(inputs["history"][row, end:].ravel()) >= moved_items
        assert set(inputs["gaps"][row, end:].ravel()) == {NUM_RESERVED_IDS}
        assert set(inputs["events"][row, end:].ravel()) == {UNKNOWN}
        assert original_inputs["gaps"][row, -1] != UNKNOWN


def test_basket_split_moves_targets_into_history_and_reweights_the_rest(dataset):
    original = build_full_batch(create_task(dataset, split_baskets=0))
    split = build_full_batch(create_task(dataset, split_baskets=0.9))
    is_split = []
    for row in range(len(original["weight"])):
        basket_items = get_target_weights(original, row).keys()
        weights = get_target_weights(split, row)
        moved_items = basket_items - weights.keys()
        assert weights == pytest.approx(dict.fromkeys(basket_items - moved_items, 1 / len(weights)))
        assert_history_is_shifted(split["inputs"], original["inputs"], row, moved_items)
        seen_items = set(np.flatnonzero(original["seen_mask"][row]))
        assert set(np.flatnonzero(split["seen_mask"][row])) == seen_items | moved_items
        is_split.append(bool(moved_items))
    assert 0.25 < np.mean(is_split) < 0.6
    assert_allclose(split["weight"], original["weight"])


def test_baskets_are_not_split_for_model_without_timestamps(dataset):
    task = create_task(dataset, split_baskets=0.9)
    split = build_full_batch(task)
    task.initialize_from_data(
        HyTiFRec(**task.get_size_arguments(dataset.schema), width=8), is_new=False
    )
    unsplit = build_full_batch(task)
    np.testing.assert_equal(unsplit, build_full_batch(create_task(dataset)))
    assert not np.array_equal(unsplit["target_weights"], split["target_weights"])


def test_held_out_samples_are_not_augmented(dataset):
    samples = dataset.splits[Split.VALID]
    indices = np.arange(len(samples))
    expected = create_next_item_task(dataset).build_batch(samples, indices, MAX_LENGTH)
    task = create_next_item_task(dataset, item_dropout=0.3, **SAMPLE_AUGMENTATIONS)
    np.testing.assert_equal(task.build_batch(samples, indices, MAX_LENGTH), expected)


def test_causal_objective_is_not_augmented(dataset):
    def build_batch(**settings):
        task = create_next_item_task(dataset, **settings)
        model = SASRec(**task.build_model_arguments(None), width=8, max_length=MAX_LENGTH)
        return CausalObjective(task, model).build_batch(
            np.arange(20), np.full(20, MAX_LENGTH), STEP
        )

    np.testing.assert_equal(build_batch(**SAMPLE_AUGMENTATIONS), build_batch())


@pytest.mark.parametrize("is_sampled", [False, True])
def test_item_dropout_drops_same_channels_for_target_and_negative(dataset, is_sampled):
    task = create_task(dataset, item_dropout=0.3, sampled_softmax=is_sampled)
    batch = build_full_batch(task)
    model = HyTiFRec(**task.build_model_arguments(None), width=16, max_length=MAX_LENGTH)
    users = np.random.default_rng(0).normal(size=(len(task.grouped_samples), 16)).astype("float32")
    table = model.items.tables[0].embeddings
    with tf.GradientTape() as tape:
        losses = task.softmax.compute_loss(model, users, batch)
    keep_mask = np.array(tf.convert_to_tensor(tape.gradient(losses, table.value))) != 0
    assert keep_mask[NUM_RESERVED_IDS:].mean() == pytest.approx(0.7, abs=0.05)
    table.assign(table * keep_mask / 0.7)
    softmax_without_dropout = create_task(dataset, sampled_softmax=is_sampled).softmax
    assert_allclose(softmax_without_dropout.compute_loss(model, users, batch), losses, atol=1e-5)
