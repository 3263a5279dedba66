"""The keys under which Keras stores each model and public layer must never change.

`stored_layout.json` describes the files that released versions wrote. If a test here fails, those
files no longer load: keep the old key with `StoredAs`. Only add entries for new models and layers.
"""

import json
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

from tfreq import layers, models

EXPECTED_LAYOUTS_PATH = Path(__file__).with_name("stored_layout.json")
SEQUENCE_SHAPE = (None, 6, 8)
TARGET_SHAPE = (None, 8)
TARGET_LAYERS = ("FEDINInterest", "TargetAwareSpectralFilter", "TopKTargetAttention")

# A categorical, a multi-valued and a content attribute.
ATTRIBUTE_SIZES = (5, (4, 2), (6, 1, 3))
NEXT_ITEM_ARGUMENTS = {"num_items": 9, "width": 8, "max_length": 6}
CLICK_ARGUMENTS = {"item_sizes": (9, 5), "field_width": 4, "max_length": 6, "head_units": (7,)}
# The optional parts that have weights, by test case: a class name, a slash and a label.
OPTIONAL_ARGUMENTS = {
    "HyTiFRec/all_parts": {
        "attribute_sizes": ATTRIBUTE_SIZES,
        "event_sizes": (3,),
        "context_sizes": (4,),
        "timed": True,
        "learn_window": True,
        "use_shortcut": True,
        "num_blocks": 1,
    },
    "HSTU/timed": {"timed": True, "num_blocks": 1},
    "DIFF/gate": {"fusion": "gate", "num_blocks": 1},
    "FEDIN/all_parts": {
        "item_sizes": (9, *ATTRIBUTE_SIZES),
        "context_sizes": (4,),
        "event_sizes": (3,),
        "candidate_sizes": (2,),
        "position_sizes": (3,),
        "counter_sizes": (9, 5),
        "live": True,
        "num_labels": 2,
        "num_crosses": 2,
        "calibrated": True,
        "use_target_spectrum": False,
    },
}
CASES = [*layers.__all__, *(model.__name__ for model in models.MODELS), *OPTIONAL_ARGUMENTS]


def build_case(case):
    """Returns the built model or public layer of a test case."""
    class_name = case.partition("/")[0]
    if class_name in layers.__all__:
        layer = layers.ComplexDense(3) if case == "ComplexDense" else getattr(layers, case)()
        if class_name in TARGET_LAYERS:
            layer.build(SEQUENCE_SHAPE, TARGET_SHAPE)
        else:
            layer.build(SEQUENCE_SHAPE)
        return layer
    model_class = getattr(models, class_name)
    is_click_model = issubclass(model_class, models.ClickModel)
    arguments = CLICK_ARGUMENTS if is_click_model else NEXT_ITEM_ARGUMENTS
    return model_class(**(arguments | OPTIONAL_ARGUMENTS.get(case, {})))


def list_stored_weights(layer, path):
    """Saves `layer`, and returns the stored key and shape of each of `layer.weights`, in order.

    The order matters too, because checkpoints and warm starts match weights by their index.
    """
    for weight_index, weight in enumerate(layer.weights):
        weight.assign(np.full(weight.shape, weight_index, weight.dtype))
    model = layer
    if not isinstance(layer, keras.Model):
        model = keras.Model()
        model.inner = layer
        model.built = True
    model.save_weights(path)
    descriptions = {}

    def record_weight(key, node):
        if isinstance(node, h5py.Dataset):
            descriptions[int(node[...].flat[0])] = f"{key} {node.shape}"

    with h5py.File(path) as file:
        file.visititems(record_weight)
    return [descriptions[weight_index] for weight_index in range(len(layer.weights))]


def describe_layout(case, directory):
    """Returns every name of a test case that a `.keras` file holds."""
    layer = build_case(case)
    serialized = keras.saving.serialize_keras_object(layer)
    build_config = serialized.get("build_config") or {}
    return {
        "registered_name": serialized["registered_name"],
        "config": " ".join(sorted(serialized["config"])),
        "build_config": " ".join(sorted(build_config.get("shapes_dict", build_config))),
        "weights": list_stored_weights(layer, directory / "model.weights.h5"),
    }


@pytest.mark.parametrize("case", CASES)
def test_stored_keys_equal_those_of_released_files(case, tmp_path):
    expected_layouts = json.loads(EXPECTED_LAYOUTS_PATH.read_text())
    assert describe_layout(case, tmp_path) == expected_layouts[case]
