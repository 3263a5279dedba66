"""Each public layer works inside a user's Keras model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.helpers import run_python
from tests.layers.cases import (
    WIDTH,
    apply_layer,
    create_layer,
    create_padded_batch,
    requires_target,
)
from tfreq import layers

LAYERS_WITH_MAX_LENGTH = sorted(
    set(layers.__all__) - {"ComplexDense", "EfficientAttention", "RevIN", "TopKTargetAttention"}
)
# Together, these two contain every other public layer.
COMPOSITE_LAYERS = ("HyTiFBlock", "FEDINInterest")
COMPONENT_LAYERS = sorted(set(layers.__all__) - set(COMPOSITE_LAYERS))


def encode_and_pool(layer, embedding, history, target):
    """Embeds ids, applies `layer`, and averages over time with the embedding's propagated mask."""
    hidden = embedding(history)
    if requires_target(layer):
        hidden = layer(hidden, embedding(target))
    elif isinstance(layer, layers.RevIN):
        normalized, statistics = layer(hidden)
        hidden = layer.inverse(keras.layers.Activation("tanh")(normalized), statistics)
    else:
        hidden = layer(hidden)
    return keras.layers.GlobalAveragePooling1D()(hidden) if len(hidden.shape) == 3 else hidden


def build_functional_model(class_name, length, **arguments):
    """Returns a functional regression model around one public layer."""
    history = keras.Input((length,), dtype="int32")
    target = keras.Input((), dtype="int32")
    embedding = keras.layers.Embedding(20, WIDTH, "normal", mask_zero=True)
    pooled = encode_and_pool(create_layer(class_name, **arguments), embedding, history, target)
    return keras.Model([history, target], keras.layers.Dense(1, dtype="float32")(pooled))


@keras.saving.register_keras_serializable(package="tests")
class SubclassedModel(keras.Model):
    """A subclassed regression model around one public layer."""

    def __init__(self, class_name, **kwargs):
        super().__init__(**kwargs)
        self.embedding = keras.layers.Embedding(20, WIDTH, "normal", mask_zero=True)
        self.layer = create_layer(class_name)
        self.head = keras.layers.Dense(1)

    def call(self, inputs):
        history, target = inputs
        return self.head(encode_and_pool(self.layer, self.embedding, history, target))

    def get_config(self):
        return {"class_name": type(self.layer).__name__}


def generate_examples(length):
    """Returns histories with two padding positions in front, targets, and labels."""
    rng = np.random.default_rng(0)
    history = rng.integers(1, 20, size=(32, length))
    history[:, :2] = 0
    target = rng.integers(1, 20, size=32)
    labels = (history[:, -1:] > 9).astype("float32")
    return history, target, labels


@pytest.fixture
def policy(request):
    """Sets the global dtype policy for one test."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(request.param)
    yield request.param
    keras.config.set_dtype_policy("float32")


# The composite layers take their components through the compiled modes.
FIT_CASES = [
    *((name, "mixed_bfloat16", "functional", 7, "eager") for name in COMPONENT_LAYERS),
    *((name, "float32", "subclassed", 8, "eager") for name in COMPONENT_LAYERS),
    *((name, "float32", "subclassed", 7, "xla") for name in COMPOSITE_LAYERS),
    *((name, "mixed_bfloat16", "functional", 8, "xla") for name in COMPOSITE_LAYERS),
    *((name, "mixed_float16", "functional", 7, "graph") for name in COMPOSITE_LAYERS),
]


@pytest.mark.parametrize(
    ("class_name", "policy", "style", "length", "mode"),
    [
        pytest.param(*case, marks=() if case[-1] == "eager" else pytest.mark.slow)
        for case in FIT_CASES
    ],
    indirect=["policy"],
)
def test_layer_trains_saves_and_loads(class_name, policy, style, length, mode, tmp_path):
    if style == "functional":
        model = build_functional_model(class_name, length)
    else:
        model = SubclassedModel(class_name)
    history, target, labels = generate_examples(length)
    inputs = [history, target]
    # Loss scaling would skip the first steps, until it finds a scale that does not overflow.
    model.compile(
        keras.optimizers.SGD(0.01),
        "mse",
        auto_scale_loss=False,
        jit_compile=mode == "xla",
        run_eagerly=mode == "eager",
    )
    initial_loss = np.mean((model(inputs) - labels) ** 2)
    for _ in range(1 if mode == "eager" else 3):
        model.train_on_batch(inputs, labels)
    outputs = model(inputs)
    assert model.jit_compile == (mode == "xla")
    assert np.mean((outputs - labels) ** 2) < initial_loss

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert_allclose(loaded(inputs), outputs, atol=1e-6)

    right_padded = np.roll(history, -2, axis=1)
    tolerance = 1e-4 if policy == "float32" else 0.1
    assert_allclose(model([right_padded, target]), outputs, atol=tolerance)


@pytest.mark.parametrize("class_name", layers.__all__)
def test_computed_output_shape_equals_actual_shape(class_name):
    layer = create_layer(class_name)
    sequences, targets, _ = create_padded_batch(np.random.default_rng(0), 9)
    inputs = [sequences, targets] if requires_target(layer) else [sequences]
    computed_shape = layer.compute_output_shape(*(array.shape for array in inputs))
    actual_shape = keras.tree.map_structure(lambda output: tuple(output.shape), layer(*inputs))
    assert computed_shape == actual_shape


@pytest.mark.parametrize(
    "class_name",
    [
        name
        for name in layers.__all__
        # TimeDistributed needs one input tensor and one output tensor.
        if name != "RevIN" and not requires_target(create_layer(name))
    ],
)
def test_layer_works_inside_time_distributed(class_name):
    sequences, targets, mask = create_padded_batch(np.random.default_rng(0), 9)
    wrapper = keras.layers.TimeDistributed(create_layer(class_name))
    symbolic_outputs = wrapper(keras.Input((2, 9, WIDTH)))
    expected = apply_layer(wrapper.layer, sequences, targets, mask)
    assert symbolic_outputs.shape == (None, 2, *expected.shape[1:])
    outputs = wrapper(np.stack([sequences] * 2, axis=1), mask=np.stack([mask] * 2, axis=1))
    assert_allclose(outputs[:, 1], expected, atol=1e-5)


@pytest.mark.parametrize("class_name", LAYERS_WITH_MAX_LENGTH)
def test_layer_accepts_any_length_up_to_max_length(class_name):
    model = build_functional_model(class_name, None, max_length=9)
    history, target, _ = generate_examples(9)
    # The smaller last batch makes Keras trace dynamic shapes.
    unpadded_outputs = model.predict([history[:, 2:], target], batch_size=20, verbose=0)
    assert_allclose(unpadded_outputs, model([history, target]), atol=1e-5)
    too_long_history, _, _ = generate_examples(10)
    with pytest.raises(ValueError, match="10 positions, more than max_length=9"):
        model([too_long_history, target])
    with pytest.raises(ValueError, match="Set `max_length`"):
        build_functional_model(class_name, None)


@pytest.mark.parametrize(
    ("class_name", "argument", "value"),
    [
        ("EfficientAttention", "num_heads", 0),
        ("EfficientAttention", "num_heads", 3),
        ("WindowHybridFilter", "window", (3, 3)),
        ("WindowHybridFilter", "window", (8, 9)),
        ("HyTiFBlock", "gamma", 1.5),
        ("HyTiFBlock", "dropout", 1.0),
        ("PatchingTransformer", "patch_size", 0),
        ("TopKTargetAttention", "k", 0),
    ],
)
def test_invalid_argument_error_names_argument_and_value(class_name, argument, value):
    with pytest.raises(ValueError, match=argument) as error:
        build_functional_model(class_name, 8, **{argument: value})
    assert f"{argument}={value}" in str(error.value)


@pytest.mark.slow
def test_models_equal_reference_on_jax_without_tensorflow_or_gin():
    # Under `jit`, JAX compiles one program instead of one for each operation.
    script = """
import sys
sys.modules["tensorflow"] = sys.modules["gin"] = None
import jax
import numpy as np
from numpy.testing import assert_allclose
from tests.layers import reference
from tfreq.layers.ops.packing import Packing
from tfreq.models import FEDIN, HyTiFRec

history = np.array([[0, 4, 7], [3, 9, 2]])
model = HyTiFRec(20, width=8, max_length=5, num_blocks=1)
logits, padded, packed = jax.jit(
    lambda ids: (model(ids), model.encode(ids), model.encode(ids, packing=Packing([2, 3])))
)(history)
assert_allclose(logits[0], reference.compute_hytifrec_logits(model, [4, 7]), atol=1e-4)
assert_allclose(packed, padded, atol=1e-4)

model = FEDIN([20], [5], field_width=8, max_length=5, head_units=(8,), spectral_units=(8,))
inputs = {
    "history": history[..., None],
    "candidates": history[:, 1:, None],
    "context": history[:, :1],
}
expected = reference.compute_fedin_logit(model, inputs["history"][1], np.array([9]), np.array([3]))
assert_allclose(jax.jit(lambda ids: model(ids))(inputs)[1, 0], expected, atol=1e-4)
print("equal")
"""
    stdout, _ = run_python("-c", script, env={"KERAS_BACKEND": "jax"})
    assert stdout == "equal\n"


@pytest.mark.parametrize("class_name", sorted(set(layers.__all__) - {"ComplexDense"}))
def test_keras_mask_mask_argument_and_ragged_rows_are_equivalent(class_name):
    layer = create_layer(class_name)
    sequences, targets, _ = create_padded_batch(np.random.default_rng(0), 9)
    lengths = np.array([9, 6, 3, 2, 1, 0])
    mask = np.arange(9) < lengths[:, None]
    expected = apply_layer(layer, sequences, targets, mask)
    assert not np.allclose(expected, apply_layer(layer, sequences, targets, None), atol=1e-4)

    def call_layer(history):
        return layer(history, targets) if requires_target(layer) else layer(history)

    ragged = tf.RaggedTensor.from_tensor(sequences, lengths)
    results = [
        tf.function(call_layer, autograph=False)(ragged),
        call_layer(ragged),
        call_layer(list(ragged)),
        call_layer([row[:length] for row, length in zip(sequences, lengths, strict=True)]),
        call_layer(keras.layers.Masking()(sequences * mask[..., None])),
    ]
    if requires_target(layer):
        results.append(layer(sequences, targets, history_mask=mask))
        results.append(layer(history=ragged, target=targets))
    for outputs in results:
        assert_allclose(keras.tree.flatten(outputs)[0], expected, atol=1e-5)


def test_gradients_flow_through_list_of_histories():
    rows = [tf.Variable(tf.random.normal((length, WIDTH), seed=0)) for length in (3, 1)]
    with tf.GradientTape() as tape:
        outputs = layers.HyTiFBlock(max_length=5)([tf.identity(row) for row in rows])[..., 0]
    assert all(np.any(gradient) for gradient in tape.gradient(outputs, rows))
