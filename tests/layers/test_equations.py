"""Each public layer equals the papers' equations, with padding on every side."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.layers import reference
from tests.layers.cases import (
    WIDTH,
    apply_layer,
    create_layer,
    create_padded_batch,
    randomize_weights,
    requires_target,
)
from tfreq import layers
from tfreq.layers.common.dropout import HashDropout
from tfreq.layers.ops import fourier

REFERENCES = {
    "EfficientAttention": reference.apply_efficient_attention,
    "LearnableHybridFilter": reference.apply_hybrid_filter,
    "WindowHybridFilter": reference.apply_hybrid_filter,
    "HyTiFBlock": reference.apply_hytif_block,
    "RevIN": lambda layer, x: reference.apply_revin(layer, x)[0] if len(x) else x,
    "PatchingTransformer": reference.apply_patching_transformer,
    "TargetAwareSpectralFilter": reference.apply_spectral_filter,
    "TopKTargetAttention": reference.apply_top_k_attention,
    "FEDINInterest": reference.apply_fedin_interest,
}
# A class name, its arguments and the input length. Only an even period has a Nyquist bin, so each
# layer with a transform has odd and even cases.
CASES = [
    ("EfficientAttention", {"num_heads": 2}, 9),
    ("LearnableHybridFilter", {}, 9),
    ("LearnableHybridFilter", {}, 10),
    ("LearnableHybridFilter", {"max_length": 13, "use_residual": False}, 10),
    ("WindowHybridFilter", {}, 9),
    ("WindowHybridFilter", {}, 10),
    ("WindowHybridFilter", {"window": (2, 9), "max_length": 12}, 9),
    ("WindowHybridFilter", {"learn_window": True}, 9),
    ("WindowHybridFilter", {"learn_window": True}, 10),
    ("HyTiFBlock", {"learn_window": True}, 10),
    ("HyTiFBlock", {"num_heads": 2, "max_length": 11}, 9),
    ("HyTiFBlock", {"use_attention": False}, 9),
    ("HyTiFBlock", {"use_learnable_filter": False}, 10),
    ("HyTiFBlock", {"use_window_filter": False}, 9),
    ("HyTiFBlock", {"use_filter_residual": False}, 10),
    ("RevIN", {}, 9),
    ("PatchingTransformer", {"patch_size": 4}, 9),
    ("PatchingTransformer", {"patch_size": 3, "max_length": 12}, 10),
    ("TargetAwareSpectralFilter", {"max_length": 12}, 9),
    ("TargetAwareSpectralFilter", {"boost": None, "num_interests": 4}, 9),
    ("TopKTargetAttention", {}, 9),
    ("FEDINInterest", {"patch_size": 3, "spectral_units": (6, 5)}, 9),
    ("FEDINInterest", {"patch_size": 3, "spectral_units": (6, 5)}, 10),
    ("FEDINInterest", {"use_time_branch": False, "spectral_units": (6,)}, 9),
    ("FEDINInterest", {"use_frequency_branch": False}, 10),
    ("FEDINInterest", {"use_target_spectrum": False, "spectral_units": (6,)}, 10),
    ("FEDINInterest", {"use_gate": False, "spectral_units": (6,)}, 9),
]


def build_random_case(class_name, arguments, length):
    """Returns a layer with random weights, and sequences, targets and a mask for it."""
    rng = np.random.default_rng(length)
    layer = create_layer(class_name, **arguments)
    sequences, targets, mask = create_padded_batch(rng, length)
    apply_layer(layer, sequences, targets, mask)
    randomize_weights(layer, rng)
    return layer, sequences, targets, mask


def compute_outputs_and_gradients(layer, sequences, targets, mask):
    """Returns the output, and the gradients of a random projection of it for inputs and weights."""
    sequences = tf.constant(sequences)
    targets = tf.constant(targets)
    with tf.GradientTape() as tape:
        tape.watch([sequences, targets])
        outputs = apply_layer(layer, sequences, targets, mask)
        loss = tf.reduce_sum(outputs * np.random.default_rng(0).normal(size=outputs.shape))
    sources = [sequences, targets, *(weight.value for weight in layer.weights)]
    gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
    return [outputs, *map(tf.convert_to_tensor, gradients)]


@pytest.mark.parametrize(("class_name", "arguments", "length"), CASES)
def test_layer_equals_reference(class_name, arguments, length):
    layer, sequences, targets, mask = build_random_case(class_name, arguments, length)
    outputs = np.array(apply_layer(layer, sequences, targets, mask))
    for row, actual in enumerate(outputs):
        reference_inputs = [sequences[row, mask[row]].astype(float)]
        if requires_target(layer):
            reference_inputs.append(targets[row].astype(float))
        if outputs.shape == sequences.shape:
            assert not actual[~mask[row]].any()
            actual = actual[mask[row]]
        expected = REFERENCES[class_name](layer, *reference_inputs)
        assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_learned_window_converges_to_target_band():
    num_steps = 400
    inputs = np.random.default_rng(0).normal(size=(16, 24, 2)).astype("float32")
    targets = layers.WindowHybridFilter((2, 6), use_residual=False)(inputs)
    layer = layers.WindowHybridFilter((0, 3), use_residual=False, learn_window=True)
    model = keras.Sequential([layer])
    model.compile(keras.optimizers.Adam(3e-3), "mse", steps_per_execution=num_steps)
    repeats = (num_steps, 1, 1)
    model.fit(np.tile(inputs, repeats), np.tile(targets, repeats), batch_size=16, verbose=0)
    assert_allclose(layer.compute_edges(), (2, 6), atol=0.1)


def test_complex_dense_equals_complex_product():
    layer, inputs, _, _ = build_random_case("ComplexDense", {"activation": "relu"}, 5)
    complex_inputs = inputs[..., :4] + 1j * inputs[..., 4:]
    expected = reference.apply_complex_dense(layer, complex_inputs, use_relu=True)
    assert_allclose(layer(inputs), np.concatenate([expected.real, expected.imag], -1), atol=1e-5)


def test_revin_denormalizes_sequences_of_another_length():
    layer, sequences, _, mask = build_random_case("RevIN", {}, 9)
    normalized = np.random.default_rng(0).normal(size=(len(sequences), 3, WIDTH)).astype("float32")
    _, statistics = layer(sequences, mask=mask)
    actual = layer.inverse(normalized, statistics)
    for row in np.flatnonzero(mask.any(axis=1)):
        _, denormalize = reference.apply_revin(layer, sequences[row, mask[row]].astype(float))
        assert_allclose(actual[row], denormalize(normalized[row]), atol=1e-4)


@pytest.mark.parametrize(
    ("class_name", "length"),
    [
        *(
            (class_name, length)
            for class_name in (
                "LearnableHybridFilter",
                "WindowHybridFilter",
                "TargetAwareSpectralFilter",
            )
            for length in (9, 10, 208)
        ),
        ("HyTiFBlock", 208),
    ],
)
def test_matrix_method_equals_fft_in_outputs_and_gradients(class_name, length):
    case = build_random_case(class_name, {"max_length": length + 2}, length)
    with fourier.force_method("fft"):
        fft_results = compute_outputs_and_gradients(*case)
    with fourier.force_method("matrix"):
        matrix_results = compute_outputs_and_gradients(*case)
    for expected, actual in zip(fft_results, matrix_results, strict=True):
        assert_allclose(actual, expected, atol=1e-5 * max(np.abs(expected).max(), 10))


@pytest.mark.parametrize("period", [120, 201, 211, 256, 1000])
def test_long_transforms_equal_numpy(period):
    rng = np.random.default_rng(period)
    sequences = rng.normal(size=(2, period - 3, 3)).astype("float32")
    response = rng.normal(size=(3, 2 * (period // 2 + 1))).astype("float32")
    gains = np.dot([1, 1j], response.reshape(3, 2, -1))

    signal = np.fft.irfft(gains, period).astype("float32")
    assert_allclose(fourier.compute_irfft(response, period), signal, atol=1e-5)

    spectrum = np.fft.rfft(signal)
    expected_spectrum = np.hstack([spectrum.real, spectrum.imag])
    assert_allclose(fourier.compute_rfft(signal, period), expected_spectrum, atol=1e-4)

    filtered = np.fft.irfft(np.fft.rfft(sequences, period, axis=1) * gains.T, period, axis=1)
    actual = fourier.filter_sequence(sequences, response, period)
    assert_allclose(actual, filtered[:, :-3], atol=1e-4)


@pytest.mark.parametrize(
    ("device", "length", "uses_fft"),
    [("gpu:0", 50, False), ("gpu:0", 201, True), ("cpu:0", 201, False)],
)
def test_backend_fft_is_used_only_for_long_sequences_on_gpu(monkeypatch, device, length, uses_fft):
    monkeypatch.setattr(keras.distribution, "list_devices", lambda: [device])
    layer = layers.LearnableHybridFilter()
    function = tf.function(lambda inputs: layer(inputs))
    graph = function.get_concrete_function(np.ones((1, length, 2), "float32")).graph
    assert any(operation.type == "RFFT" for operation in graph.get_operations()) == uses_fft


@pytest.mark.parametrize("class_name", layers.__all__)
def test_empty_and_single_event_histories_have_finite_gradients(class_name):
    layer = create_layer(class_name)
    sequences, targets, mask = create_padded_batch(np.random.default_rng(0), 9)
    # The single-event and the empty sequence, each with random values and with zeros.
    rows = [-2, -1, -2, -1]
    sequences = sequences[rows]
    sequences[2:] = 0
    for result in compute_outputs_and_gradients(layer, sequences, targets[rows], mask[rows]):
        assert np.isfinite(result).all()


@pytest.mark.parametrize(
    "class_name", ["TargetAwareSpectralFilter", "TopKTargetAttention", "FEDINInterest"]
)
def test_batched_targets_equal_single_targets(class_name):
    layer, sequences, _, mask = build_random_case(class_name, {}, 10)
    targets = np.random.default_rng(1).normal(size=(len(sequences), 3, WIDTH)).astype("float32")
    expected = [apply_layer(layer, sequences, targets[:, index], mask) for index in range(3)]
    actual = apply_layer(layer, sequences, targets, mask)
    assert_allclose(actual, np.stack(expected, axis=1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_hash_dropout_is_unbiased_and_uncorrelated(rate):
    layer = HashDropout(rate, seed=0)
    ones = np.ones((2000, 64), "float32")
    first = np.array(layer(ones, training=True))
    second = np.array(layer(ones, training=True))
    assert np.mean(first == 0) == pytest.approx(rate, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.01)
    # Across calls, adjacent rows and adjacent columns.
    for left, right in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(left.ravel(), right.ravel())[0, 1]) < 0.01
    assert np.array_equal(layer(ones), ones)
