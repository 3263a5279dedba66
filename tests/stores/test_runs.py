"""A run whose log, checkpoints and export are in an object store survives kills and outages."""

import os
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfreq
from tests.helpers import (
    build_tiny_bindings,
    format_set_flags,
    generate_click_log,
    limit_signatures,
    run_python,
    skip_exports,
    write_csv,
)
from tfreq import TfreqError
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.serving import saved_model
from tfreq.utils import storage

BINDINGS = build_tiny_bindings("sumpooling", epochs=3)
# Runs `train`, and kills it after the second epoch's arrays are stored but before `state.json` is.
KILLED_TRAINING_SCRIPT = """
import os
from tfreq import train
from tfreq.utils import storage

def write_json_or_die(path, content, write_json=storage.write_json):
    if path.endswith("state.json") and content["epoch"] == 2:
        os.kill(os.getpid(), 9)
    write_json(path, content)

storage.write_json = write_json_or_die
train.main()
"""


def fit_click_model(log_path, run_path, quiet=True):
    """Trains a tiny click model, or resumes its run."""
    return tfreq.fit(log_path, "click", run_path, bindings=BINDINGS, quiet=quiet)


def call_before_upload(monkeypatch, file_name, callback):
    """Makes `storage.upload` call `callback` before it uploads a file named `file_name`."""
    upload = storage.upload

    def call_and_upload(local_path, path):
        """Calls `callback` if `path` matches, and then uploads the file."""
        if path.endswith(file_name):
            callback()
        upload(local_path, path)

    monkeypatch.setattr(storage, "upload", call_and_upload)


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    """A local directory with `log.csv` and an uninterrupted `run` on it."""
    directory = tmp_path_factory.mktemp("reference")
    with skip_exports():
        fit_click_model(write_csv(generate_click_log(), directory / "log.csv"), directory / "run")
    return directory


def assert_weights_equal(run_path, expected_run_path):
    """Asserts that two runs have stored identical weights."""
    weights = RunDirectory(run_path).load_model().model.get_weights()
    expected_weights = RunDirectory(expected_run_path).load_model().model.get_weights()
    for array, expected_array in zip(weights, expected_weights, strict=True):
        np.testing.assert_array_equal(array, expected_array)


@pytest.mark.slow
def test_run_resumes_after_kill_and_outage(
    reference_directory, killable_minio, monkeypatch, capsys
):
    directory = killable_minio.generate_directory_url()
    log_url = f"{directory}/logs"
    run_url = f"{directory}/run"
    storage.upload(reference_directory / "log.csv", f"{log_url}/log.csv")
    arguments = [
        "--config",
        "click",
        "--data",
        log_url,
        "--out",
        run_url,
        *format_set_flags(BINDINGS),
    ]
    run_python("-c", KILLED_TRAINING_SCRIPT, *arguments, code=-signal.SIGKILL)

    with limit_signatures("serving_default"):
        with monkeypatch.context() as patch:
            call_before_upload(patch, "saved_model.pb", killable_minio.kill)
            with pytest.raises(TfreqError, match=f"Cannot write {run_url}/saved_model/1/saved_mod"):
                fit_click_model(log_url, run_url, quiet=False)
        killable_minio.start()
        with pytest.raises(TfreqError, match="not finished"):
            tfreq.load(run_url)
        fit_click_model(log_url, run_url, quiet=False)
    output = capsys.readouterr()
    assert "Resuming from epoch 2, step 0" in output.out
    assert "Waiting" not in output.err

    assert_weights_equal(run_url, reference_directory / "run")
    expected_names = sorted([*os.listdir(reference_directory / "run"), "saved_model"])
    assert storage.list_names(run_url) == expected_names
    with storage.fetch_local_copy(run_url) as local_path:
        assert "serving_default" in tf.saved_model.load(f"{local_path}/saved_model/1").signatures
        events = EventAccumulator(f"{local_path}/tensorboard", {"tensors": 0}).Reload()
        assert {event.step for event in events.Tensors("train/loss")} == {1, 2, 3}


@pytest.mark.slow
def test_predict_reads_from_and_writes_to_store(reference_directory, minio):
    directory = minio.generate_directory_url()
    log_url = f"{directory}/log.csv"
    candidates_url = f"{directory}/candidates.csv"
    output_url = f"{directory}/scores.parquet"
    storage.upload(reference_directory / "log.csv", log_url)
    storage.write_bytes(candidates_url, generate_click_log()[:5].to_csv(index=False))
    model = tfreq.load(reference_directory / "run")

    model.predict(log_url, candidates=candidates_url, out=output_url, quiet=True)

    with storage.open_for_reading(output_url) as file:
        written_table = pq.read_table(file)
    assert len(written_table) == 5
    assert model.predict(log_url, candidates=output_url, quiet=True) == written_table
    with pytest.raises(TfreqError, match=f"{output_url} already exists"):
        model.predict(log_url, candidates=candidates_url, out=output_url)


@pytest.mark.slow
@pytest.mark.usefixtures("no_export")
def test_run_on_cloud_storage_equals_local_run(reference_directory, gcs):
    directory = gcs.generate_directory_url()
    storage.upload(reference_directory / "log.csv", f"{directory}/log.csv")
    fit_click_model(f"{directory}/log.csv", f"{directory}/run")
    assert_weights_equal(f"{directory}/run", reference_directory / "run")


def publish_version(export_directory, content):
    """Publishes the next SavedModel version, with `content` in each of its two files."""
    version = saved_model.get_next_version(export_directory)
    with saved_model.publish_version(f"{export_directory}/{version}") as local_path:
        for name in ("saved_model.pb", "variables/variables.index"):
            storage.write_bytes(str(local_path / name), content)


def read_all_files(directory):
    """Returns the contents of all files below `directory`."""
    return [storage.read_bytes(path) for path in storage.list_files(directory)]


def test_interrupted_export_lacks_graph_file_and_is_replaced(remote_directory, monkeypatch):
    publish_version(remote_directory, "first")
    with monkeypatch.context() as patch:
        call_before_upload(patch, "saved_model.pb", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            publish_version(remote_directory, "interrupted")
    assert storage.list_names(f"{remote_directory}/2") == [".lock", "variables"]
    publish_version(remote_directory, "second")
    assert storage.list_names(remote_directory) == ["1", "2"]
    assert read_all_files(f"{remote_directory}/2") == [b"second", b"second"]
    storage.write_bytes(f"{remote_directory}/7/notes.txt", "not an export")
    assert saved_model.get_next_version(remote_directory) == 8


def test_concurrent_export_is_rejected(minio, monkeypatch):
    export_directory = minio.generate_directory_url()

    def assert_second_export_fails():
        """Asserts that another export to the same directory is rejected."""
        with pytest.raises(TfreqError, match="Another run is using"):
            publish_version(export_directory, "second")

    call_before_upload(monkeypatch, "saved_model.pb", assert_second_export_fails)
    publish_version(export_directory, "first")
    assert read_all_files(export_directory) == [b"first", b"first"]
