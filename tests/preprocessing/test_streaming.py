"""Training on prepared data."""

import functools
import shutil
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfreq
from tests.helpers import (
    CONFIGS,
    build_tiny_bindings,
    create_task_and_network,
    evaluate_run,
    generate_click_log,
)
from tests.preprocessing.cases import generate_log_and_bindings
from tests.training.test_processes import assert_runs_match
from tfreq import TfreqError
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.examples.samples import NO_SAMPLE
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.log import Split
from tfreq.tasks.batches import TrainingStep
from tfreq.training import epochs
from tfreq.training.checkpoints import Checkpoints, TrainingState
from tfreq.training.trainer import Progress, Trainer
from tfreq.workflows import prepare
from tfreq.workflows.options import build_config

pytestmark = pytest.mark.usefixtures("no_export")


def fit_tiny_model(data, out, model_name, *bindings, epoch_count=1, **options):
    """Trains a tiny model on `data`, and returns its metrics."""
    bindings = build_tiny_bindings(model_name, *bindings, epochs=epoch_count)
    return tfreq.fit(data, CONFIGS[model_name], out, bindings=bindings, quiet=True, **options)


@pytest.fixture(scope="module")
def impression_data(tmp_path_factory):
    """Prepared data of a log with labels and with features of every scope."""
    frame, bindings = generate_log_and_bindings(has_labels=True, has_auxiliary_labels=True)
    out = tmp_path_factory.mktemp("data")
    prepare(frame, "click", out, partitions=2, refit=False, bindings=bindings)
    return out


@pytest.fixture(scope="module")
def basket_data(tmp_path_factory):
    """Prepared data of a log whose coarse times form baskets."""
    frame = generate_click_log()
    frame["time"] //= 100_000
    out = tmp_path_factory.mktemp("data")
    prepare(frame, "next_item", out, partitions=3, refit=False)
    return out


def create_trainer(data, model_name) -> Trainer:
    """Creates the trainer of an untrained tiny model on the prepared `data`."""
    config = build_config(data, CONFIGS[model_name], bindings=build_tiny_bindings(model_name))
    task, model = create_task_and_network(config, data.with_name("unused_run"))
    return Trainer(tf.distribute.get_strategy(), task, model, config.training)


def list_epoch_keys(trainer: Trainer, epoch):
    """Returns the key of the sample in each slot of each step of `epoch`."""
    partitions = trainer.epoch_plan.iterate_partitions(epoch)
    return np.concatenate(
        [objective.examples.get_random_keys(indices) for objective, indices in partitions]
    )


def test_each_epoch_has_every_sample_once_in_a_new_order(impression_data):
    trainer = create_trainer(impression_data, "sumpooling")
    first_epoch = list_epoch_keys(trainer, epoch=0)
    second_epoch = list_epoch_keys(trainer, epoch=1)
    for epoch_keys in first_epoch, second_epoch:
        keys = epoch_keys[epoch_keys != NO_SAMPLE]
        assert len(keys) == len(np.unique(keys)) == trainer.task.dataset.count_samples(Split.TRAIN)
    has_changed = first_epoch[:5] != second_epoch[:5]
    assert has_changed[first_epoch[:5] != NO_SAMPLE].mean() > 0.8


@pytest.mark.parametrize("model_name", ["bert4rec", "duorec"])
def test_grouped_examples_have_one_batch_shape_in_all_partitions(model_name, basket_data):
    trainer = create_trainer(basket_data, model_name)
    batches = [batch for batch, _ in trainer.iterate_batches(Progress(0))]
    shapes = {repr(tf.nest.map_structure(np.shape, batch)) for batch in batches}
    assert len(shapes) == 1
    total_weight = sum(float(np.sum(batch["weight"])) for batch in batches)
    assert total_weight == pytest.approx(trainer.task.dataset.count_samples(Split.TRAIN), rel=0.1)


def build_second_replica_batches(trainer: Trainer, local_replica_ids):
    """Builds the batches of replica 1 of 2 in the first partition, on a worker with these ids."""
    strategy = mock.Mock(num_replicas_in_sync=2)
    with (
        mock.patch.object(epochs, "get_local_replica_ids", return_value=local_replica_ids),
        mock.patch.object(epochs, "gather_from_replicas", return_value=[40]),
    ):
        plan = epochs.EpochPlan(strategy, trainer.objective, trainer.settings)
        objective, batch_indices = next(plan.iterate_partitions(0))
    batches = []
    for step_index, indices in enumerate(batch_indices[:, 1::2]):
        batch = objective.build_batch(
            indices, plan.max_lengths, TrainingStep(StatelessRandom(0, 0), step_index)
        )
        if count_inputs := batch["inputs"].get("counters"):
            is_padding = count_inputs["impressions"][..., 0] == 0
            for name in "impressions", "outcomes", "ages":
                count_inputs[name][is_padding] = 0
        batches.append(batch)
    return batches


@pytest.mark.parametrize(
    ("model_name", "fixture_name"),
    [("hytifrec", "basket_data"), ("bert4rec", "basket_data"), ("fedin", "impression_data")],
)
def test_worker_builds_its_batches_from_its_shards_alone(
    model_name, fixture_name, request, tmp_path
):
    data = shutil.copytree(request.getfixturevalue(fixture_name), tmp_path / "data")
    trainer = create_trainer(data, model_name)
    expected_batches = build_second_replica_batches(trainer, local_replica_ids=[0, 1])
    assert sum(batch["weight"].sum() for batch in expected_batches) > 50
    for path in data.glob("*/*-[0-3].arrays"):
        path.unlink()
    with pytest.raises(TfreqError, match=r"Cannot read .*-0.arrays"):
        next(trainer.epoch_plan.iterate_partitions(0))

    batches = build_second_replica_batches(trainer, local_replica_ids=[1])
    for batch, expected_batch in zip(batches, expected_batches, strict=True):
        has_sample = expected_batch["weight"] > 0
        array_pairs = zip(tf.nest.flatten(batch), tf.nest.flatten(expected_batch), strict=True)
        for actual, expected in array_pairs:
            if len(actual) == len(has_sample):  # padding may hold any value
                np.testing.assert_array_equal(actual[has_sample], expected[has_sample])


@pytest.mark.slow
def test_resume_on_two_devices_matches_one_device(basket_data, strategy, tmp_path):
    bindings = [
        "HyTiFRec.dropout = 0.0",
        "Training.learning_rate = 1e-3",
        "NextItem.memory = False",
    ]
    fit = functools.partial(fit_tiny_model, basket_data, epoch_count=2)
    expected_metrics = fit(tmp_path / "expected", "hytifrec", *bindings)
    save_checkpoint = Checkpoints.save

    def stop_in_second_partition(checkpoints, state: TrainingState, variables):
        """Saves a checkpoint two steps into the second partition, and then stops the run."""
        if state.finished_partitions == 1 and state.step - state.partition_start_step == 2:
            save_checkpoint(checkpoints, state, variables)
            raise KeyboardInterrupt

    with (
        mock.patch.object(Checkpoints, "save", stop_in_second_partition),
        pytest.raises(KeyboardInterrupt),
    ):
        fit(tmp_path / "resumed", "hytifrec", *bindings, "Training.checkpoint_seconds = 0")
    metrics = fit(tmp_path / "resumed", "hytifrec", *bindings, strategy=strategy)
    assert_runs_match(tmp_path / "resumed", tmp_path / "expected", 2e-5)
    assert metrics["history"][0] == pytest.approx(expected_metrics["history"][0], abs=1e-4)


@pytest.mark.slow
def test_refit_evaluation_and_warm_start_on_prepared_data(tmp_path):
    frame = generate_click_log(users=400)
    old_frame = frame[frame["time"] < frame["time"].quantile(0.7)]
    where = "category != 'c1'"
    selected_rows = old_frame.query(where)
    old_data = tmp_path / "old_data"
    run = tmp_path / "run"
    sampling = "Click.sampling = 'popularity'"
    prepare(old_frame, "click", old_data, partitions=2, where=where, bindings=[sampling])
    bindings = [sampling, "Run.refit = True", "Run.report = True"]
    metrics = fit_tiny_model(old_data, run, "sumpooling", *bindings, epoch_count=12)
    assert metrics["test"]["AUC"] > max(0.55, metrics["popularity"]["AUC"])
    assert (run / "report.html").exists()
    parent = RunDirectory(run).load_model()
    assert parent.rows.end_time == selected_rows["time"].max()
    assert len(tfreq.load(run).predict(old_frame, quiet=True)) == len(selected_rows)

    test_metrics = evaluate_run(run)
    assert test_metrics == pytest.approx(metrics["test"], abs=1e-5)
    assert evaluate_run(run, shutil.copytree(old_data, tmp_path / "moved")) == test_metrics
    with pytest.raises(TfreqError, match=r"prepared with Source\.where"):
        evaluate_run(run, where="category = 'c2'")

    new_data = tmp_path / "new_data"
    prepare(frame, "click", new_data, partitions=2, init_from=run, refit=False, where="")
    with pytest.raises(TfreqError, match="prepared without a refit"):
        fit_tiny_model(new_data, tmp_path / "update", "sumpooling", "Run.refit = True")
    metrics = fit_tiny_model(new_data, tmp_path / "update", "sumpooling")
    assert metrics["train_samples"] < 0.5 * len(frame)
    parent_catalog = parent.schema.catalog
    catalog = RunDirectory(tmp_path / "update").load_model().schema.catalog
    embedded_count = parent_catalog.num_embedded
    assert catalog.ids[:embedded_count] == parent_catalog.ids[:embedded_count]
    assert catalog.num_embedded > embedded_count

    # Without new rows, a warm start only refreshes the parent's counts.
    prepare(old_frame, "click", tmp_path / "same_data", init_from=run, refit=False, where=where)
    metrics = fit_tiny_model(tmp_path / "same_data", tmp_path / "skipped", "sumpooling")
    assert metrics["train_samples"] == 0

    shutil.rmtree(old_data)
    prepare(frame, "click", old_data, refit=False, where=where)
    with pytest.raises(TfreqError, match="other data than the run was trained on"):
        evaluate_run(run)
