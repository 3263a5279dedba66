"""Training, Python, the SavedModel and ONNX encode each value alike."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.helpers import TINY_MODELS, limit_signatures, write_csv
from tests.layers.cases import randomize_weights
from tests.serving.runtimes import SessionModel, run_onnx
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.feature_encoders import FeatureEncoder, replace_subnormal_boundaries
from tfreq.data.features import Feature
from tfreq.data.id_normalization import build_alias_table
from tfreq.data.log import Column
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.features.offline_count_inputs import OfflineCountInputBuilder
from tfreq.models import SumPooling
from tfreq.serving import encoding, onnx, saved_model
from tfreq.serving.recommender import Recommender
from tfreq.serving.serving_module import ServingModule
from tfreq.tasks.click.scoring import ClickPredictor
from tfreq.tasks.click.task import ClickTask

# By kind: each value in Python, and the strings as which a file or a client may write it.
VALUES = {
    "categorical": [
        (18, ["18", "18.0"]),
        (0.0, ["0", "0.0"]),
        (0.5, ["0.5"]),
        (True, ["true", "True", "TRUE"]),
        (np.False_, ["false", "False"]),
        ("007", ["007"]),
        (7, ["7"]),
        (None, ["", "NA", "nan"]),
        (pd.NA, ["None"]),
    ],
    "numeric": [
        *[(0, ["0", "0.0", "-0.0"])] * 9,
        (1e-42, ["1e-42"]),
        (-0.1, ["-0.1"]),
        (True, ["1", "1.0"]),
        ("2.5", ["2.5"]),
        (1e30, ["1e30"]),
        (None, ["nan"]),
        (pd.NA, ["nan"]),
    ],
    "multi": [
        ([1, True], ["1.0|True", "1|true"]),
        ("a|b", ["a|b"]),
        (["b", None, 0], ["b|nan|0", "b||0.0"]),
        (None, [""]),
        ([], ["None"]),
    ],
}


ROW_COUNT = 300


@dataclasses.dataclass
class RandomRows:
    """Random items, and for each kind of feature random entries of `VALUES`."""

    rng: np.random.Generator

    def __post_init__(self):
        self.entries = {
            kind: [entries[index] for index in self.rng.integers(len(entries), size=ROW_COUNT)]
            for kind, entries in VALUES.items()
        }
        self.items = self.rng.integers(9, size=ROW_COUNT)

    def get_python_values(self):
        """Returns each feature's values as a Python caller passes them."""
        return {kind: [value for value, _ in entries] for kind, entries in self.entries.items()}

    def draw_strings(self):
        """Returns each column with a random one of each value's string forms."""
        columns = {
            kind: [str(self.rng.choice(strings)) for _, strings in entries]
            for kind, entries in self.entries.items()
        }
        return columns | {"item": [f"{item}{self.rng.choice(['', '.0'])}" for item in self.items]}


@pytest.fixture(scope="module")
def rows():
    return RandomRows(np.random.default_rng(0))


@pytest.fixture(scope="module")
def log(rows, tmp_path_factory):
    frame = pd.DataFrame(rows.draw_strings())
    frame = frame.assign(user=frame.index + 1000, time=frame.index, label=rows.items % 2)
    path = write_csv(frame, tmp_path_factory.mktemp("log") / "log.csv")
    return load_log(Source(path, features=[Feature(kind, "request", kind) for kind in VALUES]))


@pytest.fixture(scope="module")
def trained(log):
    """A click model with the vocabularies of `log`, and random weights."""
    schema = Data().prepare_training(log).schema
    model = SumPooling(**ClickTask.get_size_arguments(schema), **TINY_MODELS["sumpooling"])
    randomize_weights(model, np.random.default_rng(0))
    return TrainedModel(ClickTask, model, schema, exclude_seen=False)


@pytest.fixture(scope="module")
def probabilities(log, trained):
    """The probability of each row of `log`, from the batches that training builds."""
    encoded = EncodedLog.encode_for_trained_model(log, trained.schema)
    count_inputs = OfflineCountInputBuilder(encoded.schema, encoded.impressions, None, live=False)
    predictor = ClickPredictor(encoded.schema, encoded.events, count_inputs)
    batch = predictor.build_batch(encoded.build_samples(), np.arange(ROW_COUNT), 6)
    return tf.sigmoid(trained.model(batch["inputs"]))


@pytest.fixture(scope="module")
def string_request(rows):
    """A request for `recommend` whose only candidate in each row is the row's item."""
    strings = rows.draw_strings()
    return {
        "history": np.full((ROW_COUNT, 1), "nan", object),
        "candidates": np.array(strings["item"], object)[:, None],
        "categorical": np.array(strings["categorical"], object),
        "numeric": np.array(strings["numeric"], "float32"),
        "multi": np.array([[*text.split("|"), "", ""][:3] for text in strings["multi"]], object),
        "k": np.ones(ROW_COUNT, "int32"),
        "exclude_seen": np.zeros(ROW_COUNT, bool),
        "allow": np.empty((ROW_COUNT, 0), object),
        "block": np.empty((ROW_COUNT, 0), object),
    }


@pytest.fixture(scope="module")
def onnx_path(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    return onnx.export(ServingModule(trained, for_onnx=True), str(path), "recommend")


def test_vocabulary_has_one_canonical_string_for_each_value(trained):
    vocabulary = sorted(trained.schema.encoders[0].vocabulary.to_pylist())
    assert vocabulary == ["0", "0.5", "007", "18", "7", "false", "true"]


def test_python_encodes_values_as_training_does(rows, trained, probabilities):
    candidates = rows.items[:, None] * 1.0
    actual = Recommender(trained).rank([[]] * ROW_COUNT, candidates, **rows.get_python_values())
    assert_allclose(actual, probabilities, atol=1e-5)


def test_saved_model_encodes_values_as_training_does(
    trained, string_request, probabilities, tmp_path
):
    with limit_signatures("serving_default"):
        directory = saved_model.export(ServingModule(trained), str(tmp_path))
    outputs = SessionModel(directory).run_request("serving_default", string_request)
    assert_allclose(outputs["probabilities"], probabilities, atol=1e-5)


@pytest.mark.slow
def test_onnx_encodes_values_as_training_does(onnx_path, string_request, probabilities):
    outputs = run_onnx(onnx_path, string_request)
    assert_allclose(outputs["probabilities"], probabilities, atol=1e-5)


@pytest.mark.slow
def test_onnx_click_recommend_applies_allow_and_block(onnx_path, string_request):
    def recommend_items(exclude_seen=False, **lists):
        """Returns the top 3 of five distinct candidates for one request."""
        lists = {"history": ["1", "2"], "candidates": ["1", "2", "3", "", "4", "5", "1"], **lists}
        request = {name: rows[:1] for name, rows in string_request.items()}
        request |= {name: np.array([ids], object) for name, ids in lists.items()}
        request |= {"k": np.int32([3]), "exclude_seen": np.array([exclude_seen])}
        return run_onnx(onnx_path, request)["items"][0].tolist()

    first, second, third = recommend_items()
    assert len({first, second, third} - {""}) == 3
    assert recommend_items(block=[second, "new"])[:2] == [first, third]
    assert recommend_items(allow=[third, "", first, "other"]) == [first, third, ""]
    assert recommend_items(allow=["other"]) == ["", "", ""]
    assert recommend_items(exclude_seen=True, allow=["1", "2", "3"], block=["3"]) == ["", "", ""]


def test_frequent_numeric_value_gets_a_separate_bucket():
    values = pa.array(map(str, range(-10, 81)), pa.string())
    counts = np.where(np.arange(-10, 81) == 0, 20_000, 5)
    encoder = FeatureEncoder.fit(Feature("discount", "request", "numeric"), values, counts, 1)
    buckets = encoder.encode(Column(values, np.arange(91)))[:, 0]
    assert np.sum(buckets == buckets[10]) == 1
    assert 30 <= len(set(buckets)) <= 33


def test_subnormal_bucket_boundary_becomes_smallest_normal_float():
    stored = np.array([0, 1, 0x3F800000], "int32").view("float32")
    assert replace_subnormal_boundaries(stored).to_pylist() == [0, np.finfo("float32").tiny, 1]


def test_warm_start_encodes_all_tokens_of_longer_lists():
    feature = Feature("tags", "item", "multi")
    counts = np.ones(1)
    parent_encoder = FeatureEncoder.fit(feature, pa.array(["a"]), counts, 1)
    values = pa.array(["x|a|y"])
    encoder = FeatureEncoder.fit(feature, values, counts, 1, parent_encoder)
    assert encoder.encode(Column(values, np.zeros(1, int))).tolist() == [[3, 2, 4]]


@pytest.mark.parametrize("holds_item_ids", [True, False])
def test_chunked_fingerprint_table_has_all_aliases(holds_item_ids, monkeypatch):
    monkeypatch.setattr(encoding, "CHUNK_ROW_COUNT", 2)
    vocabulary = pa.array(["7", "8.0", "a", "1.5", "7.0", "NA", "true", "1.50", "8", "9.00", "3"])
    keys, ids = build_alias_table(vocabulary, holds_item_ids)
    table = encoding._FingerprintTable(vocabulary, holds_item_ids)
    assert table.lookup(tf.constant([*keys.to_pylist(), "b"])).numpy().tolist() == [*ids, 1]
