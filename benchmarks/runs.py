"""Creates the logs, runs and trainers that benchmarks measure.

The functions import tfreq's modules when they are called, so that a benchmark whose parent process
only starts subprocesses does not load TensorFlow.
"""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfreq.artifacts.run_directory import RunDirectory
    from tfreq.config import Config
    from tfreq.tasks.task import Task
    from tfreq.training.trainer import StepResult, Trainer
    from tfreq.workflows.run_context import RunContext

# The binding under which our models do the same work as the papers' and other libraries'.
PLAIN_BINDING = "include 'protocols/plain.gin'"
DATA_DIRECTORY = Path(os.environ.get("TFREQ_DATA", "data"))
DEMO_EVENTS_PER_USER = 20


def add_set_option(parser: argparse.ArgumentParser) -> None:
    """Adds `--set`, which collects gin bindings in `bindings`."""
    parser.add_argument(
        "--set",
        dest="bindings",
        action="append",
        default=[],
        metavar="BINDING",
        help="a gin binding for tfreq's runs",
    )


def write_demo_log(path: Path, event_count: int, item_count: int) -> None:
    """Writes a synthetic log as a CSV file."""
    import pyarrow.csv

    from tfreq.data.readers.demo import generate_demo_log

    user_count = event_count // DEMO_EVENTS_PER_USER
    pyarrow.csv.write_csv(generate_demo_log(user_count, item_count, DEMO_EVENTS_PER_USER), path)


def train_or_reuse(
    data: Any, config_name: str, run_path: str | Path, quiet: bool = True, **options: Any
) -> RunDirectory:
    """Trains as `tfreq.fit` does with `options`, unless `run_path` holds that run already.

    The fingerprint of the data is kept in a file beside the run directory.

    Raises:
        TfreqError: If `run_path` holds a finished run with another config or other data.
    """
    import tfreq
    from tfreq.artifacts.run_directory import RunDirectory
    from tfreq.utils.fingerprints import check_fingerprint
    from tfreq.workflows.data_source import open_data_source
    from tfreq.workflows.finished_run import check_reusable
    from tfreq.workflows.options import build_config, get_frame

    directory = RunDirectory(run_path)
    config = build_config(data, config_name, **options)
    fingerprint = open_data_source(config, get_frame(data)).compute_identity(config)
    fingerprint_path = Path(f"{run_path}.data.txt")
    if directory.is_finished:
        check_reusable(directory, config)
        stored_fingerprint = fingerprint_path.read_text()
        check_fingerprint(f"The run in {run_path}", "data", stored_fingerprint, fingerprint)
        return directory
    tfreq.fit(data, config_name, run_path, quiet=quiet, **options)
    fingerprint_path.write_text(fingerprint)
    return directory


def create_task(config: Config, frame: Any = None) -> tuple[RunContext, Task]:
    """Reads and splits the log of `config`, or `frame`, as a run does, and writes nothing."""
    from tfreq.workflows.data_source import open_data_source
    from tfreq.workflows.run_context import create_run_context
    from tfreq.workflows.run_steps import create_training_task

    with tempfile.TemporaryDirectory() as unused_directory:
        context = create_run_context(config, unused_directory, quiet=True)
    return context, create_training_task(context, open_data_source(config, frame))


def create_trainer(config: Config, frame: Any = None) -> Trainer:
    """Creates the trainer that a run of `config` would have, with a new network."""
    from tfreq.training.trainer import Trainer
    from tfreq.workflows.run_steps import create_network

    context, task = create_task(config, frame)
    network = create_network(context, task, context.parent)
    return Trainer(context.strategy, task, network, config.training)


def iterate_training_steps(trainer: Trainer) -> Iterator[StepResult]:
    """Trains one step for each item that is requested, input pipeline included, without end."""
    from tfreq.training.trainer import Progress

    for epoch in itertools.count():
        yield from trainer.train_epoch(Progress(epoch), is_stop_requested=lambda: False)
