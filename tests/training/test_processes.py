"""Several devices, several workers on loopback, process signals and a full disk."""

import contextlib
import functools
import itertools
import json
import resource
import signal
import socket
import time
from unittest import mock

import numpy as np
import pytest

import tfreq
from tests.helpers import (
    CLASS_NAMES,
    build_tiny_bindings,
    format_set_flags,
    generate_click_log,
    read_metrics,
    start_python,
    wait_for_process,
    write_csv,
)
from tfreq import TfreqError, train
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.training import train_step

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_export", "sparse_updates")]

# The training command, with sparse updates for every table and without the export. If
# KILL_AT_RECORD is set, the process kills itself while it writes that checkpoint record.
PROGRAM = """
import itertools, os, signal
from tfreq.utils.runtime import import_tensorflow_for_command
import_tensorflow_for_command()
import numpy as np
from tests.helpers import skip_exports
from tfreq import train
from tfreq.training import train_step

train_step.MAX_DENSE_TABLE_ROWS = 0
save_record = np.save
record_numbers = itertools.count(1)

def save_record_or_kill(*arguments):
    if next(record_numbers) == int(os.environ.get("KILL_AT_RECORD", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    save_record(*arguments)

np.save = save_record_or_kill
with skip_exports():
    train.main()
"""
CHECKPOINT_EVERY_STEP = "Training.checkpoint_seconds = 0"


@pytest.fixture(scope="module")
def sparse_updates():
    with mock.patch.object(train_step, "MAX_DENSE_TABLE_ROWS", 0):
        yield


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return write_csv(generate_click_log(), tmp_path_factory.mktemp("log") / "log.csv")


def create_deterministic_bindings(model_name):
    """Returns settings without dropout, whose masks would depend on the replica count."""
    bindings = [
        f"{CLASS_NAMES[model_name]}.dropout = 0.0",
        # 63 leaves the last batches short, and is not divisible by two replicas.
        "Training.batch_size = 63",
        "Training.learning_rate = 1e-3",
    ]
    if model_name == "hytifrec":
        bindings += ["NextItem.sampled_softmax = True", "NextItem.num_sampled = 32"]
    return build_tiny_bindings(model_name, *bindings)


def fit(log_path, run_directory, bindings, **options):
    """Trains in this process, and returns `run_directory`."""
    tfreq.fit(log_path, "click", run_directory, bindings=bindings, quiet=True, **options)
    return run_directory


def build_arguments(log_path, run_directory, bindings):
    """Returns the arguments of the training command."""
    return [
        "--config",
        "click",
        "--data",
        log_path,
        "--out",
        run_directory,
        *format_set_flags(bindings),
    ]


def start_workers(arguments):
    """Starts the chief and a second worker, on free loopback ports."""
    addresses = []
    with socket.socket() as first_socket, socket.socket() as second_socket:
        for probe in first_socket, second_socket:
            probe.bind(("127.0.0.1", 0))
            addresses.append(f"127.0.0.1:{probe.getsockname()[1]}")
    processes = []
    for index in range(2):
        config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        processes.append(
            start_python("-c", PROGRAM, *arguments, env={"TF_CONFIG": json.dumps(config)})
        )
    return processes


def assert_runs_match(run_directory, expected_directory, tolerance):
    """Asserts that two runs have the same weights and metrics, within `tolerance`."""
    actual = RunDirectory(run_directory).load_model()
    expected = RunDirectory(expected_directory).load_model()
    for weight, expected_weight in zip(actual.model.weights, expected.model.weights, strict=True):
        np.testing.assert_allclose(
            weight, expected_weight, atol=tolerance, rtol=0, err_msg=weight.path
        )
    metrics = read_metrics(run_directory)
    expected_metrics = read_metrics(expected_directory)
    assert metrics["valid"] == pytest.approx(expected_metrics["valid"], abs=tolerance)
    # Fitting the reranker amplifies the rounding errors in the network's weights.
    # One of the few test samples that crosses a cutoff moves HR and coverage by almost 0.01.
    assert metrics["test"].keys() == expected_metrics["test"].keys()
    for name, expected_score in expected_metrics["test"].items():
        reranked_tolerance = 0.04 if "HR@" in name or "coverage@" in name else 0.02
        test_tolerance = reranked_tolerance if actual.reranker_state else tolerance
        assert metrics["test"][name] == pytest.approx(expected_score, abs=test_tolerance), name


def read_position(run_directory):
    """Returns the epoch and the step of the latest checkpoint."""
    path = run_directory / "checkpoints/state.json"
    if not path.exists():
        return 0, 0
    state = json.loads(path.read_text())
    return state["epoch"], state["step"]


def wait_for_checkpoint_after(position, run_directory, process):
    """Waits until `process` has written a checkpoint later than `position`."""
    deadline = time.monotonic() + 300
    while read_position(run_directory) <= position:
        assert process.poll() is None, wait_for_process(process, None)
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def single_device_run(log_path, tmp_path_factory, no_export, sparse_updates):
    bindings = create_deterministic_bindings("hytifrec")
    return fit(log_path, tmp_path_factory.mktemp("single"), bindings)


def test_click_model_on_two_devices_equals_one_device(log_path, strategy, tmp_path):
    bindings = create_deterministic_bindings("fedin")
    fit(log_path, tmp_path / "two", bindings, strategy=strategy)
    assert_runs_match(tmp_path / "two", fit(log_path, tmp_path / "one", bindings), 1e-5)


def test_next_item_model_on_two_devices_equals_one_device(
    single_device_run, log_path, strategy, tmp_path
):
    fit(log_path, tmp_path, create_deterministic_bindings("hytifrec"), strategy=strategy)
    assert_runs_match(tmp_path, single_device_run, 1e-5)


def test_two_workers_equal_one_device_after_losing_a_worker(single_device_run, log_path, tmp_path):
    bindings = [*create_deterministic_bindings("hytifrec"), CHECKPOINT_EVERY_STEP]
    arguments = build_arguments(log_path, tmp_path, bindings)
    chief, worker = start_workers(arguments)
    try:
        wait_for_checkpoint_after((0, 5), tmp_path, chief)
        worker.kill()
        assert "another worker was lost" in wait_for_process(chief, 1)[1]
        chief, worker = start_workers(arguments)
        assert "Resuming from" in wait_for_process(chief)[0]
        assert wait_for_process(worker) == ("", "")
    finally:
        chief.kill()
        worker.kill()
    assert_runs_match(tmp_path, single_device_run, 1e-5)


@contextlib.contextmanager
def call_before_third_step(action):
    """Calls `action` once, before the third training step in the context."""
    run_step = train_step.TrainStep.run
    step_numbers = itertools.count(1)

    def run_step_after_action(*arguments):
        if next(step_numbers) == 3:
            action()
        return run_step(*arguments)

    with mock.patch.object(train_step.TrainStep, "run", run_step_after_action):
        yield


@contextlib.contextmanager
def fill_disk_before_third_step():
    """From the third training step in the context, no file can grow beyond 1,000 bytes."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with call_before_third_step(
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard_limit))
        ):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_run_is_unchanged_by_kill_signals_and_full_disk(log_path, tmp_path, command, capsys):
    run_directory = tmp_path / "run"
    bindings = build_tiny_bindings("sumpooling", epochs=3)
    arguments = build_arguments(log_path, run_directory, bindings)

    process = start_python(
        "-c", PROGRAM, *arguments, "--set", CHECKPOINT_EVERY_STEP, env={"KILL_AT_RECORD": "150"}
    )
    wait_for_process(process, -signal.SIGKILL)
    assert list(run_directory.glob("checkpoints/*.unfinished"))
    epoch, step = read_position(run_directory)
    assert step > 0

    with pytest.raises(
        TfreqError, match=r"other config:\n- Training.seed = 0\n\+ Training.seed = 1"
    ):
        fit(log_path, run_directory, [*bindings, "Training.seed = 1"])
    with pytest.raises(TfreqError, match=r"other data:\n- Read 1,\d+ rows"):
        fit(write_csv(generate_click_log()[1:], tmp_path / "other.csv"), run_directory, bindings)

    with pytest.raises(TfreqError, match="Cannot write"), fill_disk_before_third_step():
        fit(log_path, run_directory, [*bindings, CHECKPOINT_EVERY_STEP])
    assert read_position(run_directory) == (epoch, step + 2)

    # No periodic checkpoint is due, so the signal itself must cause one.
    for signal_number in signal.SIGTERM, signal.SIGINT:
        position = read_position(run_directory)
        with (
            call_before_third_step(functools.partial(signal.raise_signal, signal_number)),
            pytest.raises(SystemExit) as exit_info,
        ):
            command(train, *arguments)
        assert exit_info.value.code == 128 + signal_number
        assert capsys.readouterr().err.startswith("Training was stopped and its state was saved")
        assert read_position(run_directory) > position

    fit(log_path, run_directory, bindings)
    assert_runs_match(run_directory, fit(log_path, tmp_path / "uninterrupted", bindings), 0)
