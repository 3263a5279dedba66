"""The contract of every baseline: it beats popularity, and its export gives its Keras scores."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tfreq
from tests.helpers import (
    BASELINES,
    CONFIGS,
    PAPER_MODELS,
    build_tiny_bindings,
    create_task_and_network,
    generate_click_log,
)
from tests.serving.runtimes import run_onnx
from tfreq import models
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import read_config
from tfreq.serving import onnx
from tfreq.serving.serving_module import ServingModule
from tfreq.tensors.batch import compile_with_xla
from tfreq.training import compilation
from tfreq.training.loop import TrainingLoop
from tfreq.training.model_building import convert_model_for_export
from tfreq.training.trainer import Progress, Trainer
from tfreq.utils.ids import NUM_RESERVED_IDS

pytestmark = pytest.mark.slow

NUM_TOPICS = 4
ITEMS_PER_TOPIC = 8
NUM_EPOCHS = 3
# Their batches or their state differ from those of HyTiFRec and FEDIN.
MULTI_DEVICE_MODELS = (models.BERT4Rec, models.DuoRec, models.DIN)
# XLA accepts their loops only if they were traced for it. They also need tf2onnx's optimizers,
# which take half of a conversion's time.
RECURRENT_MODELS = (models.GRU4Rec, models.GRU4RecClick, models.DIEN)
# These export no layer of their own. DuoRec serves SASRec's network, and the others put a
# next-item encoder under the pooling and the head that SASRecClick exports.
MODELS_WITHOUT_EXPORT_TEST = (models.DuoRec, models.BERT4RecClick, models.GRU4RecClick)


def generate_topic_log(num_users, seed):
    """Returns a log in which each user clicks 3 to 6 items of one topic.

    All items are equally popular, so only the history predicts the next click.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for user in range(num_users):
        offsets = rng.permutation(ITEMS_PER_TOPIC)[: rng.integers(3, 7)]
        for item in offsets * NUM_TOPICS + user % NUM_TOPICS:
            rows.append((f"u{user}", f"i{item}", 1_700_000_000 + rng.integers(1_000_000)))
    return pd.DataFrame(rows, columns=["user", "item", "time"])


@pytest.fixture(scope="module")
def training_log():
    return generate_topic_log(num_users=1000, seed=0)


def assert_xla_accepts_step(trainer):
    """Translates the training step for XLA, which takes a fraction of the time of compiling it."""
    batch, _ = next(trainer.iterate_batches(Progress(0)))
    traced_step = trainer.train_step.compiled_function.get_concrete_function(batch)
    step = compile_with_xla(lambda batch: traced_step(batch))
    assert " dot(" in step.experimental_get_compiler_ir(batch)(stage="hlo")


def train_network(model_class, log, directory, *bindings, strategy=None):
    """Trains a tiny network and returns it as a `TrainedModel`. XLA must accept its step."""
    name = model_class.__name__.lower()
    config = read_config(CONFIGS[name], build_tiny_bindings(name, *bindings))
    task, network = create_task_and_network(config, directory, log, strategy)
    trainer = Trainer(strategy or tf.distribute.get_strategy(), task, network, config.training)
    for epoch in range(NUM_EPOCHS):
        list(trainer.train_epoch(Progress(epoch), lambda: False))
    if not trainer.train_step.use_xla:
        assert_xla_accepts_step(trainer)
    network = convert_model_for_export(network, is_distributed=strategy is not None)
    return TrainedModel(type(task), network, task.schema, exclude_seen=False)


def score_all_items(trained, history, **extra_inputs):
    """Returns the network's logits `[B, num_items]` for the item indices `history` `[B, L]`.

    The columns are the catalog's items, without the reserved indices.
    """
    catalog = trained.schema.catalog
    items = catalog.gather_fields(np.arange(NUM_RESERVED_IDS, catalog.num_embedding_rows))
    inputs = {"history": catalog.gather_fields(history), **extra_inputs}
    if isinstance(trained.model, models.ClickModel):
        return np.array(
            trained.model(inputs | {"candidates": np.tile(items, (len(history), 1, 1))})
        )
    return np.array(trained.model(inputs | {"items": items}))[:, -len(items) :]


def assert_beats_popularity(trained, training_log):
    """Compares the hit rate at 10 on the third click of users who are not in `training_log`."""
    item_ids = pd.Index(trained.schema.catalog.ids.to_pylist())
    held_out_log = generate_topic_log(num_users=64, seed=1).groupby("user").head(3)
    item_columns = item_ids.get_indexer(held_out_log["item"]).reshape(-1, 3)
    targets = item_columns[:, -1:]

    def compute_hit_rate(scores):
        top_columns = np.argsort(-scores)[..., :10]
        return np.mean(np.any(top_columns == targets, axis=1))

    hit_rate = compute_hit_rate(score_all_items(trained, item_columns[:, :-1] + NUM_RESERVED_IDS))
    popularity = training_log["item"].value_counts()[item_ids].to_numpy()
    assert hit_rate > compute_hit_rate(popularity) + 0.15


def assert_onnx_equals_keras(trained, onnx_path):
    """Exports a model through a SavedModel to ONNX, and compares it with the Keras network."""
    item_ids = np.array(["", "?", *trained.schema.catalog.ids.to_pylist()], object)
    # An empty history, one with an unknown item, and one without padding.
    history = np.array([[0, 0, 0], [0, 5, 1], [9, 3, 7]])
    request = {"history": item_ids[history]}
    service = ServingModule(trained, for_onnx=True)

    if isinstance(trained.model, models.ClickModel):
        request["candidates"] = np.tile(item_ids[NUM_RESERVED_IDS:], (len(history), 1))
        response = run_onnx(onnx.export(service, str(onnx_path)), request)
        expected = tf.sigmoid(score_all_items(trained, history))
        assert_allclose(response["probabilities"], expected, atol=1e-4)
        return

    request["times"] = np.array([[0.0, 5, 905]] * 3)
    request["now"] = np.array([905.0] * 3)
    delta_buckets = np.array([[5, 12, 2]] * 3)  # 5, 900 and 0 seconds.
    expected = tf.math.top_k(score_all_items(trained, history, gaps=delta_buckets), 10)
    response = run_onnx(onnx.export(service, str(onnx_path), signature="with_times"), request)
    assert response["items"].tolist() == item_ids[expected.indices + NUM_RESERVED_IDS].tolist()
    assert_allclose(response["scores"], expected.values, atol=1e-4)


@pytest.mark.parametrize("model_class", BASELINES, ids=lambda model_class: model_class.__name__)
def test_baseline_beats_popularity_and_exports(
    model_class, training_log, strategy, tmp_path, monkeypatch
):
    if model_class in RECURRENT_MODELS:
        monkeypatch.setattr(compilation, "MIN_XLA_POSITION_COUNT", 0)
    strategy = strategy if model_class in MULTI_DEVICE_MODELS else None
    trained = train_network(model_class, training_log, tmp_path, strategy=strategy)
    assert_beats_popularity(trained, training_log)
    if model_class in MODELS_WITHOUT_EXPORT_TEST:
        return
    if model_class not in RECURRENT_MODELS:
        monkeypatch.setattr("tf2onnx.optimizer.optimize_graph", lambda graph, *_, **__: graph)
    assert_onnx_equals_keras(trained, tmp_path / "model.onnx")


@pytest.mark.parametrize("model_class", PAPER_MODELS, ids=lambda model_class: model_class.__name__)
def test_model_with_two_stage_fft_beats_popularity_and_exports(model_class, training_log, tmp_path):
    max_length = f"{model_class.__name__}.max_length = 204"
    trained = train_network(model_class, training_log, tmp_path, max_length)
    assert_beats_popularity(trained, training_log)
    assert_onnx_equals_keras(trained, tmp_path / "model.onnx")


def test_resumed_din_restores_batch_statistics(no_export, tmp_path, monkeypatch):
    def fit_din(run_name):
        return tfreq.fit(
            generate_click_log(),
            "click",
            tmp_path / run_name,
            bindings=build_tiny_bindings("din"),
            quiet=True,
        )

    uninterrupted_metrics = fit_din("uninterrupted")
    train_epoch = TrainingLoop._train_epoch

    def raise_after_first_epoch(loop, signals):
        if loop.state.epoch:
            raise KeyboardInterrupt
        train_epoch(loop, signals)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_train_epoch", raise_after_first_epoch)
        with pytest.raises(KeyboardInterrupt):
            fit_din("resumed")
    assert fit_din("resumed")["history"] == uninterrupted_metrics["history"]
