"""What all steps of one run share: its config, its directory, its devices and its parent."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import tensorflow as tf

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import Config, ResolvedConfig, resolve_run_config
from tfreq.training import cluster
from tfreq.utils.console import Console
from tfreq.utils.lock import lock_directory
from tfreq.workflows.parent_run import apply_detected_settings, get_inherited_settings, load_parent
from tfreq.workflows.prepared_settings import apply_prepared_settings


@dataclasses.dataclass(frozen=True)
class RunContext:
    """The fixed inputs of a run's steps.

    Attributes:
        config: The settings to train with, inherited and detected ones included.
        resolved_config: The text that the run stores, and the rules of a run that is resumed.
        directory: Where the run is written.
        strategy: The devices and workers that train.
        console: Prints progress, on the chief only.
        parent: The model that a warm start continues.
        split_after: Only the rows after this time are split. A warm start always splits those
            that are newer than its parent's training.
        start_time: The `time.perf_counter()` at which this process began the run.
    """

    config: Config
    resolved_config: ResolvedConfig
    directory: RunDirectory
    strategy: tf.distribute.Strategy
    console: Console
    parent: TrainedModel | None
    split_after: float | None
    start_time: float

    @property
    def is_chief(self) -> bool:
        """Whether this worker writes the run directory."""
        return cluster.is_chief(self.strategy)


def create_run_context(
    config: Config,
    output_directory: object,
    strategy: tf.distribute.Strategy | None = None,
    quiet: bool = False,
    split_after: float | None = None,
) -> RunContext:
    """Builds the `RunContext` that all steps of a training run share.

    It has the config, the run directory, the devices, and the model that a warm start continues.
    `config` gets the settings of that model, of the shards of `tfreq.prepare` if it reads any, and
    of an unfinished run in `output_directory`. Nothing is written. Without a `strategy`, the hosts
    of `TF_CONFIG` or all local GPUs train.

    Raises:
        TfreqError: If `output_directory` holds a finished run or other files.
    """
    start_time = time.perf_counter()
    config = apply_prepared_settings(config)
    directory = RunDirectory(output_directory)
    strategy = strategy or cluster.create_default_strategy()
    console = Console(quiet or not cluster.is_chief(strategy))
    directory.check_writable()
    parent = load_parent(config) if config.run.init_from else None
    if parent:
        inherited_settings = get_inherited_settings(config, parent, directory)
        config = config.override_settings(inherited_settings)
        for key, value in inherited_settings.items():
            console.log_info(f"The warm start keeps the earlier run's {key} = {value!r}")
    resolved_config = resolve_run_config(directory, config)
    config = resolved_config.training_config
    if parent:
        config = apply_detected_settings(config, parent)
    return RunContext(
        config=config,
        resolved_config=resolved_config,
        directory=directory,
        strategy=strategy,
        console=console,
        parent=parent,
        split_after=split_after,
        start_time=start_time,
    )


@contextlib.contextmanager
def lock_run_directory(context: RunContext) -> Iterator[None]:
    """Context manager that holds the run directory's lock on the chief worker.

    It raises `TfreqError` if the directory holds a finished run or other files. An error in the
    block that is caused by a lost worker is translated to a message that says so.
    """
    lock = lock_directory(context.directory.path) if context.is_chief else contextlib.nullcontext()
    with lock, cluster.translate_lost_worker_errors(context.strategy):
        context.directory.check_writable()
        yield


def initialize_run_directory(context: RunContext) -> None:
    """Marks the run directory as holding an unfinished run, and stores the config in it."""
    if context.is_chief:
        context.directory.initialize_run(context.resolved_config.text)
