"""Small jobs run as plain graphs, large ones with XLA, and both compute the same."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.helpers import (
    build_tiny_bindings,
    create_task_and_network,
    create_tiny_model,
    generate_click_log,
)
from tfreq.config import read_config
from tfreq.data.log import Split
from tfreq.layers.ops.packing import Packing
from tfreq.models import SASRec
from tfreq.tensors.batch import cache_on_model, compile_with_xla, configure_compilation
from tfreq.training import compilation
from tfreq.training.prediction_runner import PredictionRunner
from tfreq.training.trainer import Progress, Trainer


def test_only_a_small_float32_job_on_one_device_skips_xla(strategy):
    model = create_tiny_model(SASRec)
    one_device = tf.distribute.get_strategy()
    large_count = compilation.MIN_XLA_POSITION_COUNT // model.max_length + 1
    assert not compilation.should_use_xla(one_device, model, large_count - 2)
    assert compilation.should_use_xla(one_device, model, large_count)
    assert compilation.should_use_xla(strategy, model, 1)
    assert compilation.should_use_xla(
        one_device, create_tiny_model(SASRec, dtype="mixed_bfloat16"), 1
    )


def test_plain_graphs_end_with_their_context_even_after_an_error():
    def count_characters():
        return compile_with_xla(tf.strings.length)(tf.constant("XLA has no strings"))

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    try:
        with configure_compilation(use_xla=False):
            assert count_characters() == 18
        with pytest.raises(KeyError), configure_compilation(use_xla=False):
            raise KeyError
        assert not tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer")
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        count_characters()


def test_plain_graph_trains_and_predicts_as_xla_does(tmp_path, monkeypatch):
    config = read_config("click", build_tiny_bindings("sumpooling", "Click.counters = 'none'"))
    strategy = tf.distribute.get_strategy()

    def train_and_predict(expects_xla):
        task, network = create_task_and_network(config, tmp_path, generate_click_log())
        trainer = Trainer(strategy, task, network, config.training)
        assert trainer.train_step.use_xla == expects_xla
        list(trainer.train_epoch(Progress(0), lambda: False))
        samples = task.splits[Split.TEST]
        return PredictionRunner(strategy, task.create_predictor(), network, samples, 64).run()

    logits = train_and_predict(expects_xla=False)["logits"]
    monkeypatch.setattr(compilation, "MIN_XLA_POSITION_COUNT", 0)
    assert np.ptp(logits) > 0.01
    assert_allclose(logits, train_and_predict(expects_xla=True)["logits"], atol=1e-4)


def test_cached_function_is_reused_for_an_equal_packing_and_freed_with_its_model():
    @cache_on_model
    def build_function(model, packing):
        return lambda: model

    model = create_tiny_model(SASRec)
    function = build_function(model, Packing([3, 1]))
    assert build_function(model, Packing([3, 1])) is function
    assert build_function(create_tiny_model(SASRec), Packing([3, 1])) is not function
    assert build_function(model, Packing([1, 3])) is not function
    function = build_function(model, None)
    with configure_compilation(use_xla=False):
        assert build_function(model, None) is not function
    reference = weakref.ref(model)
    del model, function
    gc.collect()
    assert reference() is None
