"""The click task: negative sampling, sample weights and the skip-gram loss."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import TINY_MODELS, generate_click_log, generate_feature_log
from tests.tasks.cases import (
    create_click_task,
    create_first_step,
    prepare_dataset,
    prepare_randomly_split_dataset,
)
from tfreq import TfreqError
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.log import Split
from tfreq.models import FEDIN
from tfreq.tasks.click.task import ClickTask
from tfreq.utils.ids import UNKNOWN

MAX_LENGTH = 6


@pytest.fixture(scope="module")
def dataset():
    return prepare_dataset(generate_click_log(), min_count=3)


def select_training_candidates(task, random=None):
    """Returns the candidates and the labels of all training samples of `task`."""
    samples = task.splits[Split.TRAIN]
    return task.select_candidates(samples, np.arange(len(samples)), random)


def generate_unique_item_log():
    """Returns a log of 20 users with 30 events each, in which every item occurs once."""
    return pd.DataFrame({"user": np.arange(600) // 30, "item": np.arange(600)})


def compute_unit_embeddings(model, item_fields):
    """Returns the L2-normalized embeddings that `model` gives to `item_fields`."""
    embeddings = np.array(model.embed_items(item_fields))
    return embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True)


def test_negatives_are_training_items_other_than_the_target(dataset):
    task = create_click_task(dataset, negatives=2)
    candidates, labels = select_training_candidates(task, StatelessRandom(0, 0))
    assert (candidates[:, 0] == task.splits[Split.TRAIN].target).all()
    assert (labels == [1, 0, 0]).all()
    assert (candidates[:, 1:] != candidates[:, :1]).all()
    assert dataset.in_training[candidates].all()
    assert "no probability" in task.list_notes()[-1]


def test_training_negatives_change_with_the_epoch(dataset):
    task = create_click_task(dataset, negatives=2)
    first_candidates, _ = select_training_candidates(task, StatelessRandom(0, 0))
    second_candidates, _ = select_training_candidates(task, StatelessRandom(0, 1))
    assert np.mean(first_candidates[:, 1:] == second_candidates[:, 1:]) < 0.05


def test_evaluation_negatives_do_not_depend_on_the_batch(dataset):
    task = create_click_task(dataset, negatives=2)
    all_candidates, _ = select_training_candidates(task)
    indices = np.arange(5, 9)
    candidates, _ = task.select_candidates(task.splits[Split.TRAIN][indices], indices)
    assert np.array_equal(candidates, all_candidates[indices])


def test_popularity_sampling_prefers_popular_negatives(dataset):
    def compute_mean_negative_popularity(sampling):
        task = create_click_task(dataset, sampling=sampling)
        candidates, _ = select_training_candidates(task, StatelessRandom(0, 0))
        return dataset.popularity[candidates[:, 1]].mean()

    uniform_popularity = compute_mean_negative_popularity("uniform")
    assert compute_mean_negative_popularity("popularity") > 1.2 * uniform_popularity


def test_negative_sampling_replaces_half_of_targets_with_coin_flip(dataset):
    task = create_click_task(dataset, coin_flip=True, whole_catalogue=True)
    candidates, labels = select_training_candidates(task)
    assert np.array_equal(candidates[:, 0] == task.splits[Split.TRAIN].target, labels[:, 0])
    assert labels.mean() == pytest.approx(0.5, abs=0.05)


def test_skip_gram_pairs_come_from_the_history_of_their_sample():
    task = create_click_task(prepare_dataset(generate_unique_item_log()), neighbour_weight=1.0)
    samples = task.splits[Split.TRAIN]
    indices = np.arange(-1, len(samples))  # -1 is a padding row
    skip_grams = task.build_batch(samples, indices, MAX_LENGTH, create_first_step())["neighbours"]
    assert not skip_grams["pairs"][0].any()
    pairs = skip_grams["pairs"][1:, ..., 0]
    assert not pairs[samples.lengths < 2].any()
    distances = set()
    for index in np.flatnonzero(samples.lengths >= 2):
        history = task.dataset.events.items[samples.start[index] : samples.end[index]].tolist()
        for first_item, second_item in pairs[index]:
            distances.add(history.index(second_item) - history.index(first_item))
    assert distances == {1, 2, 3, 4, 5}
    assert np.isin(skip_grams["negatives"], samples.target).all()


def test_skip_gram_pairs_omit_held_out_events(tmp_path):
    log = generate_unique_item_log().assign(time=range(600))
    task = create_click_task(prepare_randomly_split_dataset(log, tmp_path), neighbour_weight=1.0)
    samples = task.splits[Split.TRAIN]
    batch = task.build_batch(samples, np.arange(len(samples)), MAX_LENGTH, create_first_step())
    pairs = batch["neighbours"]["pairs"]
    assert pairs.any()
    # Each item occurs once, so exactly the held-out events have the unknown id.
    assert UNKNOWN not in pairs


def test_skip_gram_loss_is_cross_entropy_of_scaled_cosines(dataset):
    settings = TINY_MODELS["fedin"] | {"dropout": 0}
    model = FEDIN(**ClickTask.get_size_arguments(dataset.schema), **settings)
    task = create_click_task(dataset, neighbour_weight=0.5)
    samples = task.splits[Split.TRAIN]
    batch = task.build_batch(samples, np.arange(50), MAX_LENGTH, create_first_step())
    pair_embeddings = compute_unit_embeddings(model, batch["neighbours"]["pairs"])
    negative_embeddings = compute_unit_embeddings(model, batch["neighbours"]["negatives"])
    pair_mask = batch["neighbours"]["pairs"][:, :, 0, 0] > 0
    expected = np.zeros(pair_mask.shape)
    for sample_index, pair_index in np.argwhere(pair_mask):
        anchor, positive = pair_embeddings[sample_index, pair_index]
        odds = np.exp(10 * np.vstack([positive, negative_embeddings]) @ anchor)
        expected[sample_index, pair_index] = -np.log(odds[0] / odds.sum())
    click_loss = create_click_task(dataset).compute_loss(model, batch, None)
    skip_gram_loss = task.compute_loss(model, batch, None) - click_loss
    assert expected.any()
    assert np.allclose(skip_gram_loss, 0.5 * expected.mean(axis=1), atol=1e-4)


def test_candidate_features_without_labels_are_rejected():
    log, features = generate_feature_log(labelled=True)
    with pytest.raises(TfreqError, match="Candidate features need a label"):
        create_click_task(prepare_dataset(log.drop(columns="label"), features))


def test_log_with_only_positive_labels_is_rejected():
    log, _ = generate_feature_log(labelled=True)
    with pytest.raises(TfreqError, match="Every training label is 1"):
        create_click_task(prepare_dataset(log.assign(label=1)))


def test_sample_weights_have_mean_one_and_padding_has_weight_zero():
    log, features = generate_feature_log(labelled=True)
    task = create_click_task(prepare_dataset(log, features))
    samples = task.splits[Split.TRAIN]
    weights = task.build_batch(samples, np.arange(-1, len(samples)), MAX_LENGTH)["weight"]
    assert weights[0] == 0
    assert np.allclose(weights[1:], samples.weight / samples.weight.mean())
