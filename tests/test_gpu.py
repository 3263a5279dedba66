"""`pytest -m gpu` compares TensorFlow's results on a GPU with those on the CPU."""

import numpy as np
import pytest
import tensorflow as tf

import tfreq
from tests.helpers import CLASS_NAMES, CONFIGS, build_tiny_bindings, generate_click_log
from tests.layers.cases import apply_layer, create_layer, create_padded_batch
from tests.layers.test_equations import compute_outputs_and_gradients
from tfreq import layers
from tfreq.layers.ops import fourier

pytestmark = pytest.mark.usefixtures("no_export")

REFERENCE_DEVICE = "CPU:0"
# The second CPU device replaces the GPU, so that these tests themselves run without one.
DEVICES = [
    pytest.param("GPU:0", marks=pytest.mark.gpu),
    pytest.param("CPU:1", marks=pytest.mark.slow),
]
# Without a GPU, only the cheapest model is trained.
MODEL_NAMES = [
    name if name == "sumpooling" else pytest.param(name, marks=pytest.mark.gpu)
    for name in CLASS_NAMES
]


@pytest.fixture(params=DEVICES)
def device(request):
    device_type = request.param.split(":")[0]
    assert tf.config.list_logical_devices(device_type), "No GPU is visible: pip install '.[gpu]'"
    tf.config.experimental.enable_tensor_float_32_execution(False)
    return request.param


@pytest.mark.parametrize("method", ["fft", "matrix"])
@pytest.mark.parametrize("name", layers.__all__)
def test_layer_outputs_and_gradients_match_cpu(device, name, method):
    batch = create_padded_batch(np.random.default_rng(0), 10)
    weights = None
    results = []
    for device_name in REFERENCE_DEVICE, device:
        with tf.device(device_name), fourier.force_method(method):
            layer = create_layer(name)
            apply_layer(layer, *batch)
            if weights is None:
                weights = layer.get_weights()
            layer.set_weights(weights)
            results.append(compute_outputs_and_gradients(layer, *batch))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_trained_model_scores_match_cpu(device, model_name, tmp_path):
    bindings = build_tiny_bindings(model_name, f"{CLASS_NAMES[model_name]}.dropout = 0.0", epochs=1)

    def compute_test_metrics(device_name):
        run_directory = tmp_path / device_name.replace(":", "")
        strategy = tf.distribute.OneDeviceStrategy(device_name)
        config = CONFIGS[model_name]
        return tfreq.fit(
            generate_click_log(),
            config,
            run_directory,
            bindings=bindings,
            strategy=strategy,
            quiet=True,
        )["test"]

    expected = compute_test_metrics(REFERENCE_DEVICE)
    assert compute_test_metrics(device) == pytest.approx(expected, abs=0.02)
