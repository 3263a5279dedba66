"""The code paths of large tables, on tiny tables with lowered thresholds."""

import json
import shutil
import weakref
import zlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tfreq
from tests.helpers import (
    CLASS_NAMES,
    CONFIGS,
    ROOT,
    build_tiny_bindings,
    generate_click_log,
    read_metrics,
)
from tfreq.artifacts import migrations
from tfreq.tensors import large_tables
from tfreq.training import optimizer, train_step
from tfreq.training.checkpoints import Checkpoints
from tfreq.training.loop import TrainingLoop
from tfreq.training.settings import Training

pytestmark = pytest.mark.usefixtures("no_export")


def lower_table_thresholds(monkeypatch):
    """Makes a table of more than 20 rows count as large, with chunks of 7 rows."""
    monkeypatch.setattr(large_tables, "LARGE_TABLE_ROW_COUNT", 20)
    monkeypatch.setattr(large_tables, "CHUNK_ROW_COUNT", 7)
    monkeypatch.setattr("tfreq.artifacts.keras_file.MAX_IN_MEMORY_BYTES", 0)


def track_trained_tables(monkeypatch):
    """Returns weak references to the trained item tables. Each must be freed before the next."""
    references = []
    run_loop = TrainingLoop.run

    def run_and_track(loop):
        run_loop(loop)
        assert not any(reference() for reference in references)
        references.append(weakref.ref(loop._trainer.model.items.tables[0].embeddings.value))

    monkeypatch.setattr(TrainingLoop, "run", run_and_track)
    return references


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_name", "is_distributed", "tolerance"),
    [("hytifrec", False, 1e-6), ("sumpooling", True, 1e-4)],
)
def test_chunked_tables_give_same_run_and_refit(
    model_name, is_distributed, tolerance, strategy, tmp_path, monkeypatch
):
    log = generate_click_log()
    log.loc[len(log) - 20 :, "item"] = "new"
    bindings = build_tiny_bindings(model_name, f"{CLASS_NAMES[model_name]}.dropout = 0.0", epochs=1)

    def fit_and_load(name, **options):
        run_directory = tmp_path / name
        tfreq.fit(log, CONFIGS[model_name], run_directory, bindings=bindings, refit=True, **options)
        return tfreq.load(run_directory)

    expected = fit_and_load("small")
    _, expected_scores = expected.similar_items(["new"], 5)
    lower_table_thresholds(monkeypatch)
    monkeypatch.setattr(optimizer, "is_large", lambda _: False)  # row-wise updates do differ
    trained_tables = track_trained_tables(monkeypatch)
    actual = fit_and_load("large", strategy=strategy if is_distributed else None)
    assert len(trained_tables) == 2
    for weight, expected_weight in zip(actual.model.weights, expected.model.weights, strict=True):
        assert_allclose(weight, expected_weight, atol=tolerance, rtol=0, err_msg=weight.path)
    assert_allclose(actual.similar_items(["new"], 5)[1], expected_scores, atol=10 * tolerance)
    expected_metrics = read_metrics(tmp_path / "small")["test"]
    # On two devices, rounding can swap two nearly equal scores.
    metric_tolerance = 0.01 if is_distributed else 1e-4
    metrics = read_metrics(tmp_path / "large")["test"]
    assert metrics == pytest.approx(expected_metrics, abs=metric_tolerance)


class TableTrainer:
    """Trains one table of 30 rows, with sparse and row-wise updates."""

    def __init__(self, strategy):
        self.strategy = strategy
        initializer = keras.initializers.RandomNormal(seed=0)
        with strategy.scope():
            self.table = keras.layers.Embedding(30, 4, embeddings_initializer=initializer)
            self.table.build()
        self.step = train_step.TrainStep(
            strategy,
            self.table,
            lambda batch: tf.reduce_sum(tf.sin(self.table(batch["rows"]))),
            samples_per_step=6,
            settings=Training(learning_rate=0.1),
            is_table=lambda _: True,
        )

    def get_variables(self):
        """Returns the first replica's table and optimizer variables."""
        table = large_tables.get_device_copies(self.table.embeddings)[0]
        return [table, *self.step.get_optimizer_variables()[0]]

    def train(self, batches):
        """Runs a step for each array of row indices, split among the replicas."""
        for rows in batches:
            shards = np.split(rows, self.strategy.num_replicas_in_sync)
            batch = self.strategy.experimental_distribute_values_from_function(
                lambda context, shards=shards: {
                    "rows": tf.constant(shards[context.replica_id_in_sync_group])
                }
            )
            self.step.run(batch)


def test_row_wise_updates_survive_restart_and_match_on_two_devices(strategy, tmp_path, monkeypatch):
    lower_table_thresholds(monkeypatch)
    monkeypatch.setattr(train_step, "MAX_DENSE_TABLE_ROWS", 0)
    batches = np.random.default_rng(0).integers(30, size=(8, 6), dtype="int32")
    checkpoints = Checkpoints(str(tmp_path), is_chief=True)
    uninterrupted = TableTrainer(tf.distribute.get_strategy())
    uninterrupted.train(batches[:3])
    checkpoints.write_arrays("state", uninterrupted.get_variables())
    uninterrupted.train(batches[3:])
    resumed = TableTrainer(tf.distribute.get_strategy())
    checkpoints.read_arrays("state", [resumed.get_variables()])
    resumed.train(batches[3:])
    distributed = TableTrainer(strategy)
    distributed.train(batches)
    for trainer, tolerance in (resumed, 0), (distributed, 1e-5):
        pairs = zip(trainer.get_variables(), uninterrupted.get_variables(), strict=True)
        for variable, expected in pairs:
            assert_allclose(variable.numpy(), expected.numpy(), atol=tolerance, rtol=0)


def test_checkpoint_with_full_moments_is_converted_to_row_wise(tmp_path, monkeypatch):
    lower_table_thresholds(monkeypatch)
    rng = np.random.default_rng(0)
    row_log_decays = rng.random((30, 1))
    momentum, velocity, average = rng.random((3, 30, 4), "float32")
    records = [np.float64(5), np.float64(2)]
    for table in row_log_decays, momentum, velocity, average:
        records += np.split(table, [16])
    checksum = zlib.crc32(b"".join(record.tobytes() for record in records))
    with (tmp_path / "state").open("wb") as file:
        for record in *records, checksum:
            np.save(file, record)
    variables = optimizer.Optimizer([tf.Variable(tf.zeros([30, 4]))], [True], Training()).variables
    checkpoints = Checkpoints(str(tmp_path), False, migrations.migrate_checkpoint_array)
    checkpoints.read_arrays("state", [variables])
    expected = [5, 2, row_log_decays, np.empty((30, 0)), velocity.mean(axis=1)[:, None], average]
    for variable, expected_values in zip(variables, expected, strict=True):
        assert_array_equal(variable.numpy(), expected_values)


def test_unfinished_format_1_run_resumes_with_row_wise_optimizer(tmp_path, monkeypatch, capsys):
    lower_table_thresholds(monkeypatch)
    stored_runs = ROOT / "tests/runs/stored"
    run_directory = shutil.copytree(stored_runs / "v1-unfinished", tmp_path / "run")
    metrics = tfreq.fit(
        generate_click_log(), "click", run_directory, bindings=build_tiny_bindings("sumpooling")
    )
    assert "Resuming from epoch 2" in capsys.readouterr().out
    expected = json.loads((stored_runs / "v1-sumpooling/metrics.json").read_text())
    expected_loss = expected["history"][-1]["loss"]
    assert metrics["history"][-1]["loss"] == pytest.approx(expected_loss, rel=0.05)
