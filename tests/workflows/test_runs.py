"""Whole runs of a click model in this process: early stopping, warm starts and invalid input."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfreq
from tests.helpers import (
    build_tiny_bindings,
    create_task_and_network,
    evaluate_run,
    generate_click_log,
    limit_signatures,
    read_metrics,
    skip_exports,
    write_csv,
)
from tfreq import TfreqError
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config import read_config
from tfreq.data.readers.demo import ITEMS_PER_CATEGORY
from tfreq.training.checkpoints import Checkpoints, TrainingState
from tfreq.training.model_building import copy_weights
from tfreq.training.settings import Training
from tfreq.training.trainer import DECAYS_PER_EPOCH, Progress, Trainer
from tfreq.utils import storage

PATIENCE = 2
MAX_EPOCHS = 40


def fit_tiny_model(data, output_directory, *bindings, model="sumpooling", epochs=2, **options):
    """Trains a tiny click `model`, exports its default signature, and returns the metrics."""
    bindings = build_tiny_bindings(model, *bindings, epochs=epochs)
    with limit_signatures("serving_default"):
        return tfreq.fit(data, "click", output_directory, bindings=bindings, quiet=True, **options)


def generate_single_category_log():
    """Returns a log in which each user stays in one category, which popularity cannot predict."""
    log = generate_click_log(users=400)
    categories = log["user"].str[1:].astype(int) % 5
    ranks = log["item"].str[1:].astype(int) % ITEMS_PER_CATEGORY
    log["item"] = "i" + (categories * ITEMS_PER_CATEGORY + ranks).astype(str)
    log["category"] = "c" + categories.astype(str)
    return log


def repeat_run(run, output_directory, binding):
    """Trains from the `config.gin` of `run` with one more `binding`, and returns the metrics."""
    with skip_exports():
        return tfreq.fit(None, run / "config.gin", output_directory, bindings=[binding], quiet=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that stopped early."""
    directory = tmp_path_factory.mktemp("run")
    log_path = write_csv(generate_single_category_log(), directory / "log.csv")
    bindings = [f"Training.patience = {PATIENCE}", "Training.learning_rate = 0.05"]
    fit_tiny_model(log_path, directory / "run", *bindings, epochs=MAX_EPOCHS)
    return directory / "run"


@pytest.fixture(scope="module")
def extended_log_path(tmp_path_factory):
    """The log of `run`, followed by newer rows that have new items."""
    new_rows = generate_click_log(users=60, items=120, seed=1)
    new_rows["time"] += 40 * 86_400
    log = pd.concat([generate_single_category_log(), new_rows])
    return write_csv(log, tmp_path_factory.mktemp("extended") / "log.csv")


@pytest.fixture(scope="module")
def updated_run(run, extended_log_path, tmp_path_factory):
    """A warm start from `run`, with a refit and in mixed precision."""
    directory = tmp_path_factory.mktemp("updated")
    bindings = ["Run.refit = True", "Training.mixed_precision = True"]
    fit_tiny_model(extended_log_path, directory, *bindings, init_from=run)
    return directory


def test_model_beats_popularity(run):
    metrics = read_metrics(run)
    assert metrics["test"]["AUC"] > metrics["popularity"]["AUC"] + 0.1


def test_training_stops_early_and_keeps_best_weights(run):
    metrics = read_metrics(run)
    assert metrics["epochs"] == metrics["best_epoch"] + PATIENCE
    assert metrics["epochs"] < MAX_EPOCHS
    assert evaluate_run(run) == pytest.approx(metrics["test"], abs=1e-5)


def test_tensorboard_has_validation_score_of_each_epoch(run):
    metrics = read_metrics(run)
    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload()
    scores = [tf.make_ndarray(event.tensor_proto) for event in events.Tensors("valid/AUC")]
    assert len(scores) == metrics["epochs"]
    assert scores[metrics["best_epoch"] - 1] == max(scores)
    assert len(list((run / "tensorboard").iterdir())) == 1


def test_finished_run_has_only_its_documented_files(run):
    assert sorted(path.name for path in run.glob("[!.]*")) == [
        "config.gin",
        "metrics.json",
        "model.keras",
        "run.json",
        "saved_model",
        "tensorboard",
        "vocabularies",
    ]


def test_gain_below_min_gain_does_not_reset_patience(run, tmp_path):
    scores = [epoch_metrics["AUC"] for epoch_metrics in read_metrics(run)["history"]]
    expected_epochs = 1 + PATIENCE
    assert len(scores) > expected_epochs
    metrics = repeat_run(run, tmp_path, "Training.min_gain = 1.0")
    assert metrics["epochs"] == expected_epochs
    assert metrics["valid"]["AUC"] == max(scores[:expected_epochs])


def test_stored_config_reproduces_metrics_when_stopped_at_best_epoch(run, tmp_path):
    expected = read_metrics(run)
    metrics = repeat_run(run, tmp_path, f"Training.epochs = {expected['best_epoch']}")
    assert metrics["valid"] == expected["valid"]
    assert metrics["test"] == expected["test"]


def test_embedding_decay_shrinks_only_embedding_tables(tmp_path):
    bindings = build_tiny_bindings(
        "sumpooling",
        "Training.learning_rate = 0",
        "Training.embedding_decay = 0.3",
        "Training.batch_size = 32",
    )
    config = read_config("click", bindings)
    task, model = create_task_and_network(config, tmp_path, generate_click_log())
    initial_weights = model.get_weights()
    trainer = Trainer(tf.distribute.get_strategy(), task, model, config.training)
    steps = list(trainer.train_epoch(Progress(0), lambda: False))
    assert len(steps) > DECAYS_PER_EPOCH
    for initial_value, weight in zip(initial_weights, model.weights, strict=True):
        factor = 0.7 if model.is_embedding_table(weight) else 1
        np.testing.assert_allclose(weight, factor * initial_value, rtol=1e-5)


@pytest.mark.parametrize(("sample_count", "expected"), [(500, 32), (10_000, 100), (10**6, 256)])
def test_batch_size_shrinks_on_small_data(sample_count, expected):
    assert Training().get_batch_size(sample_count) == expected


def test_fit_does_not_overwrite_finished_run(run):
    with pytest.raises(TfreqError, match="already holds a finished run"):
        fit_tiny_model(generate_click_log(), run)


def test_fit_does_not_write_among_unrelated_files(tmp_path):
    (tmp_path / "notes.txt").write_text("unrelated")
    with pytest.raises(TfreqError, match="holds other files"):
        fit_tiny_model(generate_click_log(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_worker_accepts_directory_that_chief_initializes_concurrently(tmp_path, monkeypatch):
    run_directory = RunDirectory(tmp_path)
    list_names = storage.list_names

    def list_names_after_initialization(path):
        run_directory.initialize_run("")
        return list_names(path)

    monkeypatch.setattr(storage, "list_names", list_names_after_initialization)
    run_directory.check_writable()
    assert list_names(run_directory.path) == ["config.gin", "run.json"]


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("FEDIN.topk = 2", "topk.*Did you mean FEDIN.top_k"),
        ("Trainer.epochs = 2", "Trainer.*Did you mean Training.epochs"),
        ("Source.encoding = latin", "text in quotes"),
        ("FEDIN.use_gate = 'False'", "FEDIN.use_gate must be bool"),
        ("Training.batch_size = 0", "Training.batch_size must be"),
        ("FEDIN.num_heads = 3", "num_heads=3"),
        ("HyTiFRec.width = 8", "HyTiFRec, which this run does not use"),
        ("TimeSplit.test_share = 2.0", "shares must be positive"),
        ("Source.features = [{'name': 'class', 'scope': 'user'}]", "cannot be named 'class'"),
        ("Run.model = 'nope'", "none of: hytifrec, .*fedin"),
        ("Source.features = [{'name': 'x'}]", "must be a list such as"),
        ("Training.learning_rate = 1e30", "The loss became (nan|inf) in epoch 1"),
    ],
)
def test_invalid_setting_raises_error_that_explains_it(binding, message, tmp_path):
    model = "fedin" if "FEDIN" in binding else "sumpooling"
    with pytest.raises(TfreqError, match=message):
        fit_tiny_model(generate_click_log(), tmp_path / "run", binding, model=model)


@pytest.mark.slow
def test_warm_start_appends_new_items_and_exports_next_version(run, updated_run, extended_log_path):
    assert [path.name for path in (updated_run / "saved_model").iterdir()] == ["2"]
    parent = RunDirectory(run).load_model()
    updated = RunDirectory(updated_run).load_model()
    parent_item_count = parent.schema.catalog.num_embedded
    assert updated.schema.catalog.num_embedded > parent_item_count
    parent_ids = parent.schema.catalog.ids[:parent_item_count]
    assert updated.schema.catalog.ids[:parent_item_count] == parent_ids
    assert updated.rows.end_time == pd.read_csv(extended_log_path)["time"].max()
    assert updated.model.compute_dtype == "float32"


@pytest.mark.slow
def test_weights_copied_into_larger_tables_give_same_logits(run, updated_run):
    parent = RunDirectory(run).load_model()
    updated = RunDirectory(updated_run).load_model()
    copy_weights(parent.model, updated.model)
    last_parent_item = parent.schema.catalog.num_embedding_rows - 1
    inputs = {
        "history": np.array([[[2, 2], [5, 3]]]),
        "candidates": np.array([[[last_parent_item, 2]]]),
    }
    assert np.array_equal(updated.model(inputs), parent.model(inputs))


@pytest.mark.slow
def test_evaluate_scores_the_model_from_before_the_refit(updated_run, extended_log_path):
    metrics = read_metrics(updated_run)
    assert "before the refit" in metrics["figures_of"]
    expected = pytest.approx(metrics["test"], abs=0.02)  # the run computed in bfloat16
    assert evaluate_run(updated_run) == expected
    assert evaluate_run(updated_run, extended_log_path) == expected


@pytest.mark.slow
def test_evaluate_rejects_refit_run_without_tested_model(updated_run, extended_log_path, tmp_path):
    run_copy = shutil.copytree(updated_run, tmp_path / "run")
    shutil.rmtree(run_copy / "before_refit")  # as in a run of an earlier release
    with pytest.raises(TfreqError, match="refit on all its rows"):
        evaluate_run(run_copy)
    with pytest.raises(TfreqError, match="not newer than what the model was trained on"):
        evaluate_run(run_copy, extended_log_path)


def test_warm_start_rejects_other_model_size(run, extended_log_path, tmp_path):
    with pytest.raises(TfreqError, match="field_width was 4 and is 2"):
        fit_tiny_model(extended_log_path, tmp_path, "SumPooling.field_width = 2", init_from=run)


@pytest.mark.slow
def test_warm_start_ignores_embedding_regularization(run, extended_log_path, tmp_path):
    bindings = ["Training.embedding_l2 = 1.0", "Training.embedding_decay = 0.5"]
    options = {"init_from": run, "epochs": 1}
    with skip_exports():
        expected = fit_tiny_model(extended_log_path, tmp_path / "default", **options)
        metrics = fit_tiny_model(extended_log_path, tmp_path / "regularized", *bindings, **options)
    assert evaluate_run(tmp_path / "default") == pytest.approx(expected["test"])
    # A rejected update reports its parent's test metrics, but its own validation metrics.
    assert metrics["valid"] == pytest.approx(expected["valid"], abs=1e-4)
    assert metrics["test"] == pytest.approx(expected["test"], abs=1e-4)


def test_truncated_or_altered_checkpoint_is_rejected(tmp_path):
    checkpoints = Checkpoints(str(tmp_path), True)
    variables = [tf.Variable(np.arange(99.0))]
    state = TrainingState({})
    checkpoints.save(state, variables)
    path = tmp_path / state.latest_file_name
    content = path.read_bytes()
    for corrupt_content in content[:500], content[:500] + b"x" + content[501:]:
        path.write_bytes(corrupt_content)
        with pytest.raises(TfreqError, match="corrupt"):
            checkpoints.read_arrays(state.latest_file_name, [variables])


@pytest.mark.parametrize("file_name", ["model.keras", "vocabularies/items.parquet"])
def test_run_with_corrupt_file_is_rejected(file_name, run, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    path = run_copy / file_name
    content = bytearray(path.read_bytes())
    offset = len(content) // 2 if file_name == "model.keras" else 60
    content[offset] ^= 0xFF
    path.write_bytes(content)
    with pytest.raises(TfreqError, match="is damaged"):
        tfreq.load(run_copy)
