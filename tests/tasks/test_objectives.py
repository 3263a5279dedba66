"""The training objectives predict each sample once, and never expose its target to the model."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.helpers import TINY_MODELS, generate_click_log, generate_feature_log
from tests.layers.cases import randomize_weights
from tfreq import models
from tfreq.data.examples.sampling import StatelessRandom, StratifiedBatchSampler
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.layers.ops.packing import gather_positions
from tfreq.tasks.batches import TrainingStep
from tfreq.tasks.click.task import ClickTask
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.tasks.objectives import OBJECTIVES
from tfreq.training.data_loader import DataLoader

FIRST_STEP = TrainingStep(StatelessRandom(0, 0), 0)
# An arbitrary item index that replaces others in a history.
REPLACEMENT_ITEM = 2


def create_objective(model_class, frame, features=(), task_class=NextItemTask):
    """Creates the objective of a tiny model with random weights, on the log `frame`."""
    dataset = Data().prepare_training(
        load_log(Source(features=features), frame), task_class.clicks_only
    )
    task = task_class(dataset, task_class.settings_class(unknown_rate=0.0))
    arguments = task.get_size_arguments(task.schema) | TINY_MODELS[model_class.__name__.lower()]
    model = model_class(**arguments | {"dropout": 0.0})
    randomize_weights(model, np.random.default_rng(0))
    return OBJECTIVES[model.objective](task, model)


def iterate_epoch(objective):
    """Yields each batch of an epoch, with its packing."""
    sampler = StratifiedBatchSampler(objective.examples, 50, objective.model.max_length)
    packing = DataLoader(tf.distribute.get_strategy(), sampler.max_lengths, objective.model).packing
    assert packing
    for step, indices in enumerate(sampler.sample_batches(np.random.default_rng(0))):
        yield (
            objective.build_batch(
                indices, sampler.max_lengths, TrainingStep(StatelessRandom(0, 0), step)
            ),
            packing,
        )


@pytest.mark.parametrize("has_labels", [False, True])
def test_causal_objective_predicts_each_sample_once_at_end_of_its_history(has_labels):
    frame, features = generate_feature_log(has_labels)
    frame["time"] //= 200_000  # with labels, clicks with one timestamp have the same history
    objective = create_objective(models.SASRec, frame, features[:-1])
    predictions = collections.Counter()
    for batch, _ in iterate_epoch(objective):
        mask = batch["weight"] > 0
        positions = -1 - batch["prediction_ages"]
        last_items = batch["inputs"]["history"][batch["prediction_slots"], positions, 0]
        targets = batch["predicted"]["targets"][mask, 0, 0]
        contexts = map(tuple, batch["predicted"]["inputs"]["context"][mask])
        predictions.update(zip(last_items[mask], targets, contexts, strict=True))
    samples = objective.samples
    last_items, _ = objective.task.dataset.events.gather_histories(samples.start, samples.end, 1)
    contexts = map(tuple, samples.features["context"])
    expected = zip(last_items[:, 0], samples.target, contexts, strict=True)
    assert predictions == collections.Counter(expected)
    assert len(objective.examples) < 0.6 * len(samples)


@pytest.mark.parametrize("model_class", [models.SASRec, models.GRU4Rec, models.HSTU])
def test_causal_prediction_ignores_later_positions(model_class):
    objective = create_objective(model_class, generate_click_log())
    batch, packing = next(iterate_epoch(objective))

    def compute_states(history, packing):
        states = objective.model.compute_states({"history": history}, False, packing)
        return gather_positions(
            states, batch["prediction_slots"], batch["prediction_ages"], packing
        ).numpy()

    history = batch["inputs"]["history"]
    modified_history = history.copy()
    modified_history[:, -2:] = np.where(history[:, -2:] > 0, REPLACEMENT_ITEM, 0)
    states = compute_states(history, packing)
    modified_states = compute_states(modified_history, packing)
    is_earlier = batch["prediction_ages"] >= 2
    assert_allclose(states[is_earlier], modified_states[is_earlier], atol=1e-6)
    assert not np.allclose(states[~is_earlier], modified_states[~is_earlier], atol=1e-3)
    assert_allclose(states, compute_states(history, None), atol=1e-5)


def test_cloze_predicts_items_at_masked_positions_without_seeing_them():
    frame = generate_click_log().assign(label=1)
    frame["time"] //= 200_000  # clicks with one timestamp have the same history
    objective = create_objective(models.BERT4Rec, frame)
    prediction_count = 0
    for batch, _ in iterate_epoch(objective):
        slots = batch["prediction_slots"]
        ages = batch["prediction_ages"]
        prediction_count += np.count_nonzero(batch["weight"])
        assert batch["inputs"]["masked"][slots, -1 - ages].all()
        in_history = (batch["weight"] > 0) & (ages > 0)
        masked_items = batch["inputs"]["history"][slots[in_history], -ages[in_history]]
        assert np.array_equal(masked_items, batch["predicted"]["targets"][in_history, 0])
    assert prediction_count == pytest.approx(len(objective.samples), rel=0.1)

    batch, packing = next(iterate_epoch(objective))
    loss = objective.compute_loss(batch, packing)
    assert_allclose(objective.compute_loss(batch, None), loss, atol=1e-4)
    batch["inputs"]["history"][batch["inputs"]["masked"][:, :-1] > 0] = REPLACEMENT_ITEM
    assert_allclose(objective.compute_loss(batch, packing), loss, atol=1e-6)


@pytest.fixture(scope="module")
def contrastive_objective():
    return create_objective(models.DuoRec, generate_click_log())


def test_contrastive_positive_is_another_sample_with_same_target(contrastive_objective):
    targets = contrastive_objective.samples.target
    indices = np.arange(len(targets))
    positives = contrastive_objective.sample_positives(indices, FIRST_STEP)
    assert np.array_equal(targets[positives], targets)
    assert np.array_equal(positives == indices, np.bincount(targets)[targets] == 1)


def test_sorted_positives_map_back_to_their_samples_and_lose_few_events(contrastive_objective):
    objective = contrastive_objective
    max_length = objective.model.max_length
    sampler = StratifiedBatchSampler(objective.examples, 256, max_length)
    indices = sampler.sample_batches(np.random.default_rng(0))[0]
    batch = objective.build_batch(indices, sampler.max_lengths, FIRST_STEP)
    positives = objective.sample_positives(indices, FIRST_STEP)
    expected = objective.task.build_batch(objective.samples, positives, max_length, FIRST_STEP)
    history = batch["positives"]["history"]
    assert np.array_equal(history[batch["positive_slots"]], expected["inputs"]["history"])
    lengths = np.count_nonzero(history[..., 0], axis=1)
    assert np.minimum(lengths, sampler.max_lengths).sum() > 0.95 * lengths.sum()


def test_auxiliary_negatives_differ_from_history():
    batch, _ = next(
        iterate_epoch(create_objective(models.DIEN, generate_click_log(), task_class=ClickTask))
    )
    inputs = batch["inputs"]
    assert (inputs["other_items"] != inputs["history"]).all()
    assert inputs["other_items"].all()
