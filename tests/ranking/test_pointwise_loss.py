"""The pointwise loss trains every part of every click model."""

import numpy as np
import pytest
import tensorflow as tf

from tests.features.impression_logs import FEATURES, build_dataset, generate_impressions
from tests.helpers import TINY_MODELS
from tests.tasks.cases import create_click_task
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.models import MODELS, ClickModel
from tfreq.ranking.pointwise_loss import compute_pointwise_loss
from tfreq.tasks.batches import TrainingStep
from tfreq.tasks.objectives import OBJECTIVES

CLICK_MODELS = [model_class for model_class in MODELS if issubclass(model_class, ClickModel)]


@pytest.fixture(scope="module")
def task():
    features = [*FEATURES, {"name": "slot", "scope": "position", "column": "tab"}]
    return create_click_task(build_dataset(generate_impressions(), features))


@pytest.mark.parametrize("model_class", CLICK_MODELS)
def test_gradient_reaches_all_towers_and_position_biases(task, model_class):
    model = model_class(
        **task.build_model_arguments(None), **TINY_MODELS[model_class.__name__.lower()]
    )
    objective = OBJECTIVES[model.objective](task, model)
    batch = objective.build_batch(np.arange(100, 104), None, TrainingStep(StatelessRandom(0, 0), 0))
    towers = model.side_towers
    layers = (model.head, towers.mlp, towers.recent_feedback_tower, model.position_biases)
    weights = [layer.trainable_weights[-1].value for layer in layers]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        loss = compute_pointwise_loss(model, tf.nest.map_structure(tf.constant, batch), None)
    for gradient in tape.gradient(loss, weights):
        assert 0 < np.abs(tf.convert_to_tensor(gradient)).max() < np.inf
