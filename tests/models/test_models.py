"""The Keras behavior of every model, and HyTiFRec and FEDIN against their equations."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.helpers import (
    ITEM_COUNT,
    PAPER_MODELS,
    TINY_MODELS,
    build_model_inputs,
    create_tiny_model,
    generate_histories,
)
from tests.layers import reference
from tests.layers.cases import randomize_weights
from tfreq.layers.ops import fourier
from tfreq.layers.ops.packing import Packing, create_packing_if_faster
from tfreq.models import FEDIN, MODELS, HyTiFRec, NextItemModel
from tfreq.models.baselines.pooled import PooledModel


@pytest.mark.parametrize("model_class", MODELS)
class TestEveryModel:
    def test_padding_and_truncated_events_do_not_change_logits(self, model_class):
        model = create_tiny_model(model_class)
        randomize_weights(model, np.random.default_rng(0))
        history = generate_histories([0, 1, 3, 6], 6)
        expected = model(build_model_inputs(model, history))

        with_older_events = np.pad(history, [(0, 0), (9, 0)])
        with_older_events[-1, :9] = 5
        variants = [
            with_older_events,
            np.pad(history, [(0, 0), (9, 0)]),
            np.pad(history, [(0, 0), (0, 9)]),
            np.pad(history, [(0, 0), (3, 6)]),
            np.insert(history, [4] * 9, 0, axis=1),
        ]
        actual = model(build_model_inputs(model, np.concatenate(variants)))
        assert_allclose(actual, np.tile(expected, (len(variants), 1)), atol=1e-5)
        # Inputs that are shorter than max_length, and inputs of length 0.
        assert_allclose(model(build_model_inputs(model, history[:3, 3:])), expected[:3], atol=1e-5)
        assert_allclose(model(build_model_inputs(model, history[:1, :0])), expected[:1], atol=1e-5)

    def test_short_histories_have_finite_gradients_for_every_weight(self, model_class):
        model = create_tiny_model(model_class)
        with tf.GradientTape() as tape:
            logits = model(build_model_inputs(model, generate_histories([0, 1], 6)), training=True)
            loss = tf.reduce_sum(tf.nn.softplus(logits))
        assert np.isfinite(loss)
        for gradient in tape.gradient(loss, model.trainable_variables):
            assert np.isfinite(tf.convert_to_tensor(gradient)).all()

    def test_mixed_precision_model_saves_and_loads(self, model_class, tmp_path):
        model = create_tiny_model(model_class, dtype="mixed_bfloat16")
        inputs = build_model_inputs(model, generate_histories([0, 2, 6], 6))
        assert np.isfinite(model(inputs, training=True)).all()
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        assert loaded.get_config() == model.get_config()
        assert loaded.items.compute_dtype == "bfloat16"
        assert_allclose(loaded(inputs), model(inputs), atol=1e-6)

    def test_constructor_builds_all_layers_without_forward_pass(self, model_class):
        with mock.patch.object(model_class, "call", autospec=True) as call:
            assert create_tiny_model(model_class).built
        call.assert_not_called()


@pytest.mark.parametrize(
    ("model_class", "policy"), [(HyTiFRec, "mixed_bfloat16"), (FEDIN, "float32")]
)
def test_keras_fit_reduces_loss_and_compiled_model_saves(model_class, policy, tmp_path):
    model = create_tiny_model(model_class, dtype=policy)
    inputs = build_model_inputs(model, generate_histories(np.arange(16) % 7, 6))
    if isinstance(model, NextItemModel):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        labels = np.full(16, 3)
    else:
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        labels = np.tile([1.0, 0], (16, 1))
    model.compile(keras.optimizers.SGD(0.1), loss)
    losses = model.fit(inputs, labels, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert loaded.items.compute_dtype == model.compute_dtype
    assert_allclose(loaded(inputs), model(inputs), atol=1e-6)


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
@pytest.mark.parametrize("model_class", PAPER_MODELS)
def test_model_works_inside_functional_model(model_class):
    model = create_tiny_model(model_class)
    inputs = build_model_inputs(model, generate_histories([2, 5], 6))
    symbolic_inputs = keras.tree.map_structure(
        lambda ids: keras.Input(ids.shape[1:], dtype="int32"), inputs
    )
    functional_model = keras.Model(symbolic_inputs, model(symbolic_inputs))
    assert_allclose(functional_model(inputs), model(inputs), atol=1e-6)


@pytest.mark.parametrize(
    "model_class", [model_class for model_class in MODELS if issubclass(model_class, PooledModel)]
)
def test_initial_logits_are_small_for_long_histories(model_class):
    model = model_class((ITEM_COUNT, 7))
    assert np.abs(model(build_model_inputs(model, generate_histories([100] * 4, 100)))).max() < 0.5


@pytest.mark.parametrize("use_shortcut", [False, True])
def test_hytifrec_equals_reference(use_shortcut):
    model = create_tiny_model(HyTiFRec, num_blocks=2, use_shortcut=use_shortcut)
    randomize_weights(model, np.random.default_rng(0))
    history = generate_histories([0, 1, 4, 9], 9)
    expected = [reference.compute_hytifrec_logits(model, row[row > 0]) for row in history]
    assert_allclose(model(history), expected, atol=1e-4)
    packed_users = model.encode(history, packing=Packing([1, 2, 4, 6]))
    assert_allclose(packed_users, model.encode(history), atol=1e-4)


def test_fedin_equals_reference_with_attributes_and_context():
    model = FEDIN((ITEM_COUNT, 7, 4), context_sizes=(5, 3), **TINY_MODELS["fedin"])
    randomize_weights(model, np.random.default_rng(0))

    def add_attributes(ids):
        return np.stack([ids, ids % 7, ids % 4], axis=-1)

    history = add_attributes(generate_histories([0, 1, 4, 9], 9))
    candidates = add_attributes(generate_histories([2] * 4, 2, seed=1))
    context = np.array([[1, 2], [4, 0], [3, 1], [2, 2]])
    expected = [
        [reference.compute_fedin_logit(model, row[row[:, 0] > 0], item, user) for item in items]
        for row, items, user in zip(history, candidates, context, strict=True)
    ]
    logits = model({"history": history, "candidates": candidates, "context": context})
    assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_length": 12},
        {"max_length": 13, "learn_window": True},
        {"max_length": 12, "use_learnable_filter": False},
        {"max_length": 12, "use_attention": False},
    ],
)
def test_optimized_encoder_equals_naive_encoder_in_outputs_and_gradients(arguments):
    """The optimizations are packing, matrix transforms, and `newest_only` in the last block."""
    rng = np.random.default_rng(0)
    model = create_tiny_model(HyTiFRec, num_blocks=2, **arguments)
    randomize_weights(model, rng)
    max_lengths = np.array([0, 1, 1, 2, 2, 3, 5, 7, 11, 12])
    history = generate_histories(
        np.maximum(max_lengths - rng.integers(2, size=10), 0), model.max_length
    )
    mask = history > 0
    mask[:, -1] = True
    projection = rng.normal(size=(10, model.width))

    def encode_naively():
        positions = model.encoder.position_embedding.embeddings[::-1]
        hidden = model.encoder.norm(model.items(history[..., None]) + positions)
        with fourier.force_method("fft"):
            for block in model.encoder.blocks:
                hidden = block(hidden, mask=mask)
        return hidden[:, -1]

    def compute_results(encode):
        with tf.GradientTape() as tape:
            user_embeddings = encode()
            loss = tf.reduce_sum(user_embeddings * projection)
        return [user_embeddings, *map(tf.convert_to_tensor, tape.gradient(loss, model.weights))]

    naive_results = compute_results(encode_naively)
    packed_results = compute_results(lambda: model.encode(history, packing=Packing(max_lengths)))
    for expected, actual in zip(naive_results, packed_results, strict=True):
        assert_allclose(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("length", [50, 1000])
def test_histories_are_packed_unless_nearly_full(length):
    assert create_packing_if_faster(np.geomspace(1, length, 64).round().astype(int), length)
    assert create_packing_if_faster(np.full(64, length - 1), length) is None


def test_multi_valued_field_pooling_excludes_padding():
    model = HyTiFRec(ITEM_COUNT, attribute_sizes=[(6, 3)], **TINY_MODELS["hytifrec"])
    items, tags = (table.embeddings.numpy() for table in model.items.tables)
    actual = model.embed_items(np.array([[4, 2, 5, 0], [7, 0, 0, 0]]))
    assert_allclose(actual, [items[4] + (tags[2] + tags[5]) / np.sqrt(2), items[7]], atol=1e-6)


@pytest.mark.parametrize("model_class", PAPER_MODELS)
@pytest.mark.parametrize("convert", [list, tf.ragged.constant])
def test_list_and_ragged_histories_equal_padded_histories(model_class, convert):
    model = create_tiny_model(model_class)
    history = generate_histories([3, 0, 1], 4)
    inputs = build_model_inputs(model, history)
    padded = inputs["history"] if model_class is FEDIN else inputs
    ragged = convert([row[ids > 0].tolist() for row, ids in zip(padded, history, strict=True)])
    ragged_inputs = inputs | {"history": ragged} if model_class is FEDIN else ragged
    assert_allclose(model(ragged_inputs), model(inputs), atol=1e-6)
