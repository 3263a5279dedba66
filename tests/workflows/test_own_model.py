"""Custom models, defined outside tfreq, train, reload and export like the built-in ones."""

import json
import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfreq
from examples.own_model import RecentItems
from tests.helpers import (
    ROOT,
    evaluate_run,
    format_set_flags,
    generate_click_log,
    generate_sequential_log,
    limit_signatures,
    read_metrics,
    write_csv,
)
from tests.serving.runtimes import run_onnx, run_saved_model
from tfreq import TfreqError, compare, evaluate, export, train
from tfreq.config import read_config
from tfreq.models import ClickModel, NextItemModel
from tfreq.training.model_building import build_model, copy_weights

TRAINING_BINDINGS = ["Training.batch_size = 64", "Training.learning_rate = 0.02"]


@pytest.fixture
def custom_module(tmp_path, monkeypatch):
    """Makes the example importable as the module `custom`, which nothing has imported yet."""
    shutil.copy(ROOT / "examples/own_model.py", tmp_path / "custom.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("custom", None)


@pytest.mark.slow
def test_custom_model_trains_exports_and_is_imported_only_when_named(
    custom_module, command, tmp_path
):
    run = tmp_path / "run"
    model_option = ["--model", "custom.RecentItems"]
    log_path = write_csv(generate_sequential_log(), tmp_path / "log.csv")
    bindings = [*TRAINING_BINDINGS, "RecentItems.decay = 0.3", "RecentItems.width = 16"]
    options = ["--config", "next_item", "--data", log_path, "--epochs", 6, "--out", run]
    with limit_signatures("serving_default"):
        command(train, *options, *model_option, *format_set_flags([*bindings, "Run.refit = False"]))
    metrics = read_metrics(run)
    assert metrics["test"]["HR@10"] > max(0.9, metrics["popularity"]["HR@10"])
    assert (run / "report.html").exists()

    # Neither the stored model nor an import statement in the stored config may import the module.
    del sys.modules["custom"]
    (run / "config.gin").write_text("import custom\n" + (run / "config.gin").read_text())
    with pytest.raises(TfreqError, match=r'pass model="custom\.RecentItems"'):
        tfreq.load(run)
    with pytest.raises(TfreqError, match=r"has the model custom\.RecentItems, not FEDIN"):
        tfreq.load(run, "fedin")
    assert "custom" not in sys.modules
    reevaluated = json.loads(command(evaluate, "--run", run, *model_option))
    assert reevaluated == pytest.approx(metrics["test"])

    model = tfreq.load(run)
    assert model.model.decay == 0.3
    assert model.model.width == 16
    request = {"history": np.array([["3", "4"]], object)}
    expected_items, _ = model.recommend(request["history"])
    onnx_path = tmp_path / "model.onnx"
    command(export, "--run", run, *model_option, "--format", "onnx", "--out", onnx_path)
    saved_model_response = run_saved_model(tf.saved_model.load(run / "saved_model/1"), request)
    assert saved_model_response["items"].tolist() == expected_items.tolist()
    assert run_onnx(onnx_path, request)["items"].tolist() == expected_items.tolist()


@pytest.mark.slow
def test_custom_model_is_compared_with_built_in_model(custom_module, no_export, command, tmp_path):
    bindings = [*TRAINING_BINDINGS, "Run.report = False", "Run.refit = False"]
    for class_name in ("BestMatch", "SumPooling"):
        bindings += [f"{class_name}.max_length = 6", f"{class_name}.head_units = (8,)"]
    options = [
        "--config",
        "click",
        "--data",
        write_csv(generate_click_log(), tmp_path / "log.csv"),
        "--epochs",
        1,
    ]
    options += ["--models", "sumpooling", "custom.BestMatch", "--seeds", 1]
    output = command(compare, *options, "--out", tmp_path / "out", *format_set_flags(bindings))
    assert "| custom.BestMatch | 0." in output
    assert tfreq.load(tmp_path / "out/custom.BestMatch/seed-0").model.max_length == 6


class RegularizedModel(NextItemModel):
    """Has a regularizer, a weight without gradient, and a default that is not a literal."""

    def __init__(self, penalty=0.0, activation=keras.activations.tanh, hidden_sizes=(), **kwargs):
        super().__init__(width=8, max_length=2, **kwargs)
        regularizer = keras.regularizers.L2(penalty)
        self.dense = keras.layers.Dense(8, activation, kernel_regularizer=regularizer)
        self.unused_weight = self.add_weight((1,))

    def summarise(self, history, mask, training):
        return self.dense(history[:, -1])


@pytest.mark.slow
def test_custom_class_trains_with_its_regularizer_on_two_devices(no_export, strategy, tmp_path):
    bindings = [
        *TRAINING_BINDINGS,
        "Run.report = False",
        "NextItem.memory = False",
        "RegularizedModel.penalty = 100.0",
        "RegularizedModel.hidden_sizes = (2,)",
        "Training.mixed_precision = True",
    ]
    metrics = tfreq.fit(
        generate_sequential_log(),
        "next_item",
        tmp_path,
        model=RegularizedModel,
        epochs=4,
        bindings=bindings,
        strategy=strategy,
        quiet=True,
    )
    kernel = tfreq.load(tmp_path, RegularizedModel).model.dense.kernel
    assert np.abs(kernel).mean() < 0.15  # It starts at 0.3.
    assert evaluate_run(tmp_path, generate_sequential_log()).keys() == metrics["test"].keys()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere.Model", "Cannot import the model nowhere.Model"),
        ("json.Model", "The module json has no model Model"),
        ("json.JSONDecoder", "must be a subclass of"),
    ],
)
def test_invalid_model_name_is_rejected(name, message):
    with pytest.raises(TfreqError, match=message):
        read_config("click", values={"Run.model": name})


class TooNarrow(NextItemModel):
    """Returns user embeddings of the wrong width."""

    def summarise(self, history, mask, training):
        return history[:, -1, :3]


@pytest.mark.parametrize(
    ("model_class", "sizes", "message"),
    [
        (NextItemModel, 9, r"must define summarise\(history"),
        (ClickModel, [9], r"must define interest\(summary"),
        (TooNarrow, 9, r"TooNarrow.summarise must return the shape \[users, 64\], not \[1, 3\]"),
    ],
)
def test_missing_or_misshapen_hook_is_named_in_error(model_class, sizes, message):
    with pytest.raises(TfreqError, match=message):
        build_model(lambda **kwargs: model_class(sizes, **kwargs), seed=0, mixed_precision=False)


def test_warm_start_rejects_changed_base_class_setting():
    with pytest.raises(TfreqError, match="needs the same model settings"):
        copy_weights(RecentItems(num_items=9), RecentItems(num_items=9, width=8))
