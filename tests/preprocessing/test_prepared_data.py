"""Prepared data gives the dataset of the same log in memory."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import generate_click_log, generate_sequential_log, write_csv
from tests.preprocessing.cases import generate_log_and_bindings, load_dataset, read_partitions
from tfreq import TfreqError
from tfreq import prepare as prepare_command
from tfreq.data.examples.samples import Dataset
from tfreq.data.log import Split
from tfreq.data.preprocessing import count_job
from tfreq.data.preprocessing.manifest import REFIT
from tfreq.data.preprocessing.preparation import ParentVocabulary
from tfreq.data.readers.loading import load_log
from tfreq.utils.ids import NUM_RESERVED_IDS
from tfreq.workflows import prepare
from tfreq.workflows.data_source import open_data_source, should_refit_on_all_rows
from tfreq.workflows.options import build_config

WINDOW_SECONDS = 600, 3600, 86_400, np.inf


def build_in_memory_dataset(path, config_name, bindings=()) -> Dataset:
    """Preprocesses the log at `path` in memory, and returns its training dataset."""
    config = build_config(path, config_name, bindings=bindings)
    return open_data_source(config).build_training_dataset(config)


def format_samples(dataset: Dataset, split):
    """Returns each sample of `split` as text, with all that a model reads of its history."""
    samples = dataset.splits[split]
    events = dataset.events
    sample_columns = [samples.target, samples.label, samples.weight, *samples.features.values()]
    sample_columns += [samples.is_target, samples.value]
    event_columns = [
        events.items,
        events.times,
        events.is_target,
        events.values,
        dataset.train_event_mask,
        *events.features.values(),
    ]
    lines = []
    for index in range(len(samples)):
        history = slice(samples.start[index], samples.end[index])
        values = [column[index] for column in sample_columns if column is not None]
        values += [column[history] for column in event_columns if column is not None]
        if dataset.impressions:
            impression_range = slice(*samples.impression_range[index])
            impression_columns = [
                *(column for column in vars(dataset.impressions).values() if column is not None),
                dataset.train_impression_mask,
            ]
            values += [column[impression_range] for column in impression_columns]
        lines.append(repr([value.tolist() for value in values]))
    return lines


def assert_same_dataset(actual: Dataset, expected: Dataset):
    """Asserts that two datasets have the same schema, totals and samples, in any order."""
    catalog = actual.schema.catalog
    expected_catalog = expected.schema.catalog
    assert catalog.ids == expected_catalog.ids
    assert catalog.num_embedded == expected_catalog.num_embedded
    np.testing.assert_equal(catalog.attributes, expected_catalog.attributes)
    np.testing.assert_equal(catalog.in_item_table, expected_catalog.in_item_table)
    assert actual.schema.encoders == expected.schema.encoders

    np.testing.assert_equal(actual.popularity, expected.popularity)
    np.testing.assert_equal(actual.in_training, expected.in_training)
    np.testing.assert_equal(actual.in_log, expected.in_log)
    recent_counts = actual.compute_recent_counts()
    for half_life, counts in expected.compute_recent_counts().items():
        np.testing.assert_allclose(recent_counts[half_life], counts, rtol=1e-6)
    if expected.splits[Split.TRAIN].label is not None:
        np.testing.assert_equal(actual.count_training_clicks(), expected.count_training_clicks())
    assert actual.test_start_time == expected.test_start_time
    np.testing.assert_equal(
        dataclasses.astuple(actual.trained_rows), dataclasses.astuple(expected.trained_rows)
    )

    training_lines = [
        line
        for partition in read_partitions(actual)
        for line in format_samples(partition, Split.TRAIN)
    ]
    assert sorted(training_lines) == sorted(format_samples(expected, Split.TRAIN))
    assert actual.count_samples(Split.TRAIN) == len(training_lines)
    for split in Split.VALID, Split.TEST:
        assert sorted(format_samples(actual, split)) == sorted(format_samples(expected, split))


@pytest.mark.parametrize(
    ("config_name", "has_labels", "extra_bindings"),
    [
        ("next_item", True, ["Data.split = @LeaveOneOut()", "LeaveOneOut.window = 3"]),
        ("click", False, ["Source.where = \"device != 'desk'\""]),
        ("click", True, []),
    ],
)
def test_both_stages_match_the_log_in_memory(config_name, has_labels, extra_bindings, tmp_path):
    frame, bindings = generate_log_and_bindings(has_labels)
    bindings += extra_bindings
    path = write_csv(frame, tmp_path / "log.csv")
    prepare(path, config_name, tmp_path / "data", partitions=2, bindings=bindings)

    config = build_config(path, config_name, bindings=bindings)
    log = load_log(config.source)
    clicks_only = config.task.clicks_only
    expected = config.data.prepare_training(log, clicks_only)
    dataset = load_dataset(tmp_path / "data")
    assert_same_dataset(dataset, expected)
    assert dataset.summary == expected.summary
    expected_refit = config.data.prepare_refit(
        log, clicks_only, expected.schema, expected.trained_rows, should_refit_on_all_rows(config)
    )
    assert_same_dataset(load_dataset(tmp_path / "data", REFIT), expected_refit)


def test_log_in_memory_is_its_own_only_partition(tmp_path):
    dataset = build_in_memory_dataset(
        write_csv(generate_sequential_log(), tmp_path / "log.csv"), "next_item"
    )
    (partition,) = read_partitions(dataset)
    assert partition is dataset


def test_predefined_splits_and_side_tables_match_the_log_in_memory(tmp_path):
    frame = generate_click_log().drop(columns="category").sort_values("time")
    log_directory = tmp_path / "log"
    log_directory.mkdir()
    frame[:900].to_parquet(log_directory / "train.parquet")
    write_csv(frame[880:], log_directory / "test.csv")
    items = pd.DataFrame({"item": [f"i{i}" for i in range(110)], "brand": np.arange(110) % 7})
    users = pd.DataFrame({"user": [f"u{i}" for i in range(5, 120)], "gender": np.arange(115) % 3})
    bindings = [
        f"Source.item_table = {write_csv(items, tmp_path / 'items.csv')!r}",
        f"Source.user_table = {write_csv(users, tmp_path / 'users.csv')!r}",
    ]
    out = tmp_path / "data"
    prepare(log_directory, "next_item", out, partitions=2, refit=False, bindings=bindings)
    dataset = load_dataset(out)
    assert_same_dataset(dataset, build_in_memory_dataset(log_directory, "next_item", bindings))
    assert "  20 that are also in a later part" in dataset.summary


def test_warm_start_holds_out_no_parent_row_whose_item_id_has_another_format(tmp_path, monkeypatch):
    frame = generate_sequential_log(users=300).drop(columns="time")
    parent = build_in_memory_dataset(write_csv(frame, tmp_path / "old.csv"), "next_item")
    parent_vocabulary = ParentVocabulary(parent.schema, parent.trained_rows)
    monkeypatch.setattr(
        sys.modules[prepare.__module__],
        "_apply_parent",
        lambda config: (config, config.source, parent_vocabulary),
    )
    # The first 100 users lose their two newest rows, so that trained rows become their newest.
    is_dropped = (frame["user"] < 100) & (frame.groupby("user").cumcount(ascending=False) < 2)
    frame = frame[~is_dropped].assign(item=lambda rows: rows["item"].astype(str) + ".0")
    # One id that is no number keeps the reader from normalizing the others.
    frame = pd.concat([pd.DataFrame({"user": range(300), "item": "gift"}), frame])
    path = write_csv(frame, tmp_path / "new.csv")
    prepare(path, "next_item", tmp_path / "data", partitions=2)

    dataset = load_dataset(tmp_path / "data")
    assert dataset.count_samples(Split.TEST) == 200
    config = build_config(path, "next_item")
    log = load_log(config.source)
    expected = config.data.prepare_training(
        log, clicks_only=True, base=parent.schema, parent_rows=parent.trained_rows
    )
    assert_same_dataset(dataset, expected)
    expected_refit = config.data.prepare_refit(
        log, True, expected.schema, expected.trained_rows, should_refit_on_all_rows(config)
    )
    assert_same_dataset(load_dataset(tmp_path / "data", REFIT), expected_refit)


def count_outcomes(frame, column, value, end_time):
    """Counts the impressions, clicks and purchases of `value` in each window before `end_time`."""
    is_earlier = (frame[column] == value).to_numpy() & (frame["time"].to_numpy() < end_time)
    times, labels, purchases = frame[["time", "label", "bought"]].to_numpy()[is_earlier].T
    masks = [times >= end_time - seconds for seconds in WINDOW_SECONDS]
    return np.array([[mask.sum(), labels[mask].sum(), purchases[mask].sum()] for mask in masks])


def prepare_count_features(directory):
    """Prepares a log with real-time count features, and returns the log and its dataset."""
    frame, _ = generate_log_and_bindings(has_labels=True, has_auxiliary_labels=True)
    frame["time"] //= 100  # so that the shorter windows have rows too
    features = [{"name": "device", "scope": "request"}, {"name": "bought", "scope": "label"}]
    bindings = [f"Source.features = {features}", "Click.counters = 'live'", "Data.min_count = 1"]
    prepare(frame, "click", directory, partitions=3, refit=False, bindings=bindings)
    return frame, load_dataset(directory)


@pytest.fixture(scope="module")
def counted_log(tmp_path_factory):
    """The result of `prepare_count_features`."""
    return prepare_count_features(tmp_path_factory.mktemp("counts"))


def test_training_counts_cover_all_partitions_and_no_later_rows(counted_log):
    frame, dataset = counted_log
    training_rows = frame[frame["time"] <= dataset.trained_rows.end_time]
    devices = [None] * NUM_RESERVED_IDS + dataset.schema.encoders[0].vocabulary.to_pylist()
    for partition in read_partitions(dataset):
        samples = partition.splits[Split.TRAIN][np.arange(0, 250, 10)]
        assert 0 < samples.staleness.max() <= dataset.count_tables.max_staleness_seconds
        for index, item in enumerate(
            dataset.schema.catalog.get_raw_ids(samples.target).to_pylist()
        ):
            snapshot_time = samples.time[index] - samples.staleness[index]
            device = devices[samples.features["context"][index, 0]]
            expected = [
                count_outcomes(training_rows, "item", item, snapshot_time),
                count_outcomes(training_rows, "device", device, snapshot_time),
            ]
            np.testing.assert_equal(samples.snapshot_counts[index], expected)
            realtime_counts = count_outcomes(training_rows, "item", item, samples.time[index])
            np.testing.assert_equal(samples.realtime_counts[index], realtime_counts[:, :2])


def test_realtime_counts_of_test_samples_include_earlier_held_out_rows(counted_log):
    frame, dataset = counted_log
    samples = dataset.splits[Split.TEST][np.arange(20)]
    items = dataset.schema.catalog.get_raw_ids(samples.target).to_pylist()
    for item, time, counts in zip(items, samples.time, samples.realtime_counts, strict=True):
        np.testing.assert_equal(counts, count_outcomes(frame, "item", item, time)[:, :2])


def test_count_tables_cover_all_training_rows(counted_log):
    frame, dataset = counted_log
    end_time = np.nextafter(dataset.trained_rows.end_time, np.inf)
    devices = dataset.schema.encoders[0].vocabulary.to_pylist()
    expected = [count_outcomes(frame, "device", device, end_time) for device in devices]
    np.testing.assert_equal(dataset.count_tables.tables[1][NUM_RESERVED_IDS:], expected)


def test_counts_of_a_very_frequent_value_are_estimated(counted_log, tmp_path, monkeypatch):
    _, exact_dataset = counted_log
    monkeypatch.setattr(count_job, "MAX_GROUP_ROW_COUNT", 200)
    _, dataset = prepare_count_features(tmp_path)
    np.testing.assert_equal(dataset.count_tables.tables, exact_dataset.count_tables.tables)
    exact = read_partitions(exact_dataset)[0].splits[Split.TRAIN].snapshot_counts[:, 1, -1, 0]
    estimated = read_partitions(dataset)[0].splits[Split.TRAIN].snapshot_counts[:, 1, -1, 0]
    assert (exact != estimated).any()
    assert estimated.mean() == pytest.approx(exact.mean(), rel=0.1)
    assert np.corrcoef(estimated, exact)[0, 1] > 0.9


def test_stored_negatives_occurred_before_their_click(tmp_path):
    frame = generate_sequential_log()
    prepare(frame, "click", tmp_path, partitions=2, refit=False)
    first_times = frame.groupby(frame["item"].astype(str))["time"].min()
    dataset = load_dataset(tmp_path)
    for partition in read_partitions(dataset):
        samples = partition.splits[Split.TRAIN]
        samples = samples[samples.negatives[:, 0] > 0]
        assert len(samples) > 200
        assert (samples.negatives != samples.target[:, None]).all()
        negative_ids = dataset.schema.catalog.get_raw_ids(samples.negatives.ravel()).to_pylist()
        negative_times = first_times[negative_ids].to_numpy().reshape(samples.negatives.shape)
        assert (negative_times < partition.events.times[samples.end, None]).all()


def test_crawlers_are_detected_relative_to_the_whole_log(tmp_path):
    frame = generate_click_log(users=1000)
    frame = pd.concat([frame, frame[:150].assign(user="fan"), frame[:400].assign(user="robot")])
    prepare(frame, "next_item", tmp_path, partitions=4, refit=False)
    (line,) = (line for line in load_dataset(tmp_path).summary if "crawlers" in line)
    assert line.startswith("  400 of users who look like crawlers ('robot')")


def test_partitions_without_usable_rows_are_accepted(tmp_path):
    frame = generate_sequential_log()
    frame["label"] = frame["user"] < 3
    frame = frame[(frame["user"] < 6) | ~frame["user"].duplicated()]
    path = write_csv(frame, tmp_path / "log.csv")
    users = write_csv(pd.DataFrame({"user": [0, 1], "gender": [1, 2]}), tmp_path / "users.csv")
    bindings = [f"Source.user_table = {users!r}", "Source.min_user_events = 2"]
    prepare(path, "next_item", tmp_path / "data", partitions=7, bindings=bindings)
    dataset = load_dataset(tmp_path / "data")
    assert dataset.partition_count < 7
    assert_same_dataset(dataset, build_in_memory_dataset(path, "next_item", bindings))


def test_label_dependent_attribute_is_masked_until_its_first_row_in_any_partition(tmp_path):
    frame, _ = generate_log_and_bindings(has_labels=True)
    frame["category"] = frame["category"].where(frame["label"] > 0)
    write_csv(frame, tmp_path / "log.csv")
    # The output is inside the log's directory, where the reader must skip it.
    prepare(tmp_path, "next_item", tmp_path / "prepared", partitions=2, refit=False)
    expected = (
        build_in_memory_dataset(tmp_path, "next_item").splits[Split.TRAIN].attributes_unavailable
    )
    partitions = read_partitions(load_dataset(tmp_path / "prepared"))
    masked_count = sum(
        partition.splits[Split.TRAIN].attributes_unavailable.sum() for partition in partitions
    )
    assert 0 < masked_count == expected.sum()


def test_user_sample_is_no_larger_than_max_eval_samples_needs(tmp_path):
    bindings = ["Data.max_eval_samples = 40"]
    prepare(
        generate_click_log(users=200),
        "next_item",
        tmp_path,
        partitions=8,
        refit=False,
        bindings=bindings,
    )
    dataset = load_dataset(tmp_path)
    assert 40 <= dataset.count_samples(Split.VALID) <= 45
    assert 40 <= dataset.count_samples(Split.TEST) <= 45
    assert len(dataset.events_end) < 80


def test_stored_data_of_format_1_gives_its_samples_and_counts():
    """The data was prepared with the config `click` from its `log.csv`, without a refit."""
    directory = Path(__file__).with_name("stored")
    dataset = load_dataset(directory / "v1")
    assert dataset.compute_fingerprint() == "1663fe22"
    assert_same_dataset(dataset, build_in_memory_dataset(directory / "log.csv", "click"))
    frame = pd.read_csv(directory / "log.csv").assign(bought=0)
    samples = read_partitions(dataset)[0].splits[Split.TRAIN]
    items = dataset.schema.catalog.get_raw_ids(samples.target).to_pylist()
    snapshot_times = samples.time - samples.staleness
    for item, time, counts in zip(items, snapshot_times, samples.snapshot_counts, strict=True):
        np.testing.assert_equal(counts[0], count_outcomes(frame, "item", item, time)[:, :2])


def test_failed_job_leaves_an_unfinished_directory_that_a_retry_replaces(command, tmp_path):
    frame = generate_click_log().astype({"time": str})
    frame.loc[700, "time"] = "soon"
    out = tmp_path / "data"
    arguments = [
        "--config",
        "next_item",
        "--data",
        write_csv(frame, tmp_path / "log.csv"),
        "--out",
        out,
    ]
    with pytest.raises(SystemExit, match=r"log.csv, column time: 'soon'"):
        command(prepare_command, *arguments)
    with pytest.raises(TfreqError, match="not finished"):
        build_config(out, "next_item")

    write_csv(generate_click_log(), tmp_path / "log.csv")
    assert "Samples: " in command(prepare_command, *arguments, "--no-refit")
    with pytest.raises(SystemExit, match="already holds prepared data"):
        command(prepare_command, *arguments)
    with pytest.raises(TfreqError, match="holds other files"):
        prepare(generate_click_log(), "next_item", tmp_path)


def test_prepared_data_fixes_its_settings_and_its_task(tmp_path):
    prepare(generate_click_log(), "next_item", tmp_path, refit=False, where="category != 'c1'")
    config = build_config(tmp_path, "next_item")
    assert config.source.where == "category != 'c1'"
    with pytest.raises(TfreqError, match=r"prepared with Data.min_count = 1, and not 2"):
        build_config(tmp_path, "next_item", bindings=["Data.min_count = 2"])
    with pytest.raises(TfreqError, match="a model of the other task"):
        build_config(tmp_path, "next_item", model="fedin")
    with pytest.raises(TfreqError, match="only for training"):
        load_log(config.source)


def test_corrupt_shard_and_newer_format_are_rejected(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("stored") / "v1", tmp_path / "data")
    shard = directory / "shards" / "00000-3.arrays"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(TfreqError, match=r"00000-3.arrays is corrupt"):
        read_partitions(load_dataset(directory))
    (directory / "prepared.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(TfreqError, match="Upgrade tfreq"):
        load_dataset(directory)
