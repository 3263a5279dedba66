"""Which candidates a click model's `recommend` may return."""

import numpy as np
import pytest

from tests.features.impression_logs import build_dataset, generate_impressions
from tests.helpers import TINY_MODELS
from tests.serving.runtimes import run_onnx
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.models import SumPooling
from tfreq.serving import onnx
from tfreq.serving.recommender import Recommender
from tfreq.serving.serving_module import ServingModule
from tfreq.tasks.click.task import ClickTask

# "7.0" is another spelling of the catalog id "7", and the last two ids are not in the catalog.
CANDIDATES = ["7", "8", "7.0", "8", "", "new", "newer"]


@pytest.fixture(scope="module")
def trained_model():
    schema = build_dataset(generate_impressions(), features=[]).schema
    model = SumPooling(**ClickTask.get_size_arguments(schema), **TINY_MODELS["sumpooling"])
    return TrainedModel(ClickTask, model, schema, False)


@pytest.fixture(scope="module")
def recommender(trained_model):
    return Recommender(trained_model)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["7", "8", "new", "newer"]),
        ({"block": [["7.0", "new"]]}, ["8", "newer"]),
        ({"allow": [["7.0", "newer", "absent"]]}, ["7", "newer"]),
        ({"allow": [["absent"]]}, []),
        ({"exclude_seen": True}, ["7", "new"]),
    ],
)
def test_filters_treat_aliases_of_an_id_as_one_item(recommender, options, expected):
    items, _ = recommender.recommend([["8.0", "newer"]], 7, candidates=[CANDIDATES], **options)
    assert sorted(item for item in items[0] if item) == expected


def test_onnx_filters_each_row_separately(trained_model, tmp_path):
    path = str(tmp_path / "model.onnx")
    onnx.export(ServingModule(trained_model, for_onnx=True), path, "recommend")
    request = {
        "history": np.array([["8"], ["8"]], object),
        "candidates": np.array([CANDIDATES, CANDIDATES], object),
        "k": np.int32([7, 7]),
        "exclude_seen": np.array([True, False]),
        "allow": np.empty((2, 0), object),
        "block": np.array([["new"], ["7"]], object),
    }
    items = run_onnx(path, request)["items"]
    assert [sorted(filter(None, row)) for row in items] == [["7", "newer"], ["8", "new", "newer"]]
