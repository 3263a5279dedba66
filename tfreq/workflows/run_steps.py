"""The first steps of a run: create the task and the network, and train the network."""

import functools
import gc
import zlib
from collections.abc import Callable
from typing import NamedTuple

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import check_same_config
from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.log import Split
from tfreq.errors import TfreqError
from tfreq.evaluation.registry import create_evaluation
from tfreq.evaluation.task_evaluation import TaskEvaluation
from tfreq.metrics.scores import Metrics
from tfreq.models import SequenceModel
from tfreq.tasks.batches import Predictor
from tfreq.tasks.task import Task
from tfreq.training import cluster
from tfreq.training.checkpoints import TrainingState
from tfreq.training.loop import TrainingLoop
from tfreq.training.model_building import build_model, copy_weights
from tfreq.training.prediction_runner import PredictionRunner
from tfreq.training.second_stage import check_second_stage
from tfreq.training.settings import Training
from tfreq.training.trainer import Trainer
from tfreq.utils import storage
from tfreq.utils.fingerprints import check_fingerprint
from tfreq.workflows.data_source import DataSource
from tfreq.workflows.retrieved_negatives import retrieve_negatives
from tfreq.workflows.run_context import RunContext, initialize_run_directory
from tfreq.workflows.update_gate import check_comparable, has_enough_validation_samples


class TrainingResult(NamedTuple):
    """The final state of the training loop, and the seconds that earlier processes spent on it."""

    state: TrainingState
    resumed_seconds: float


def create_training_task(context: RunContext, data_source: DataSource) -> Task:
    """Splits the data into samples, and returns the config's next-item or click task on them.

    Raises:
        TooFewRowsError: If a warm start has too few new rows to compare it with its parent.
        TfreqError: If a split has no sample, or nothing can be learned.
    """
    config = context.config
    parent = context.parent
    dataset = data_source.build_training_dataset(config, parent, context.split_after)
    if parent:
        check_comparable(dataset, parent)
    _check_splits_have_samples(dataset)
    task = config.task(dataset, config.task_settings)
    # A few new rows do not overturn the parent's decision on seen items.
    if parent and not has_enough_validation_samples(task, parent):
        task = config.task(dataset, config.task_settings, parent.exclude_seen)
    task.check_learnable()
    check_second_stage(task, is_warm_start=parent is not None)
    for split, samples in task.splits.items():
        if not len(samples):
            cause = f"The log leaves no {split.name.lower()} sample."
            raise TfreqError("\n".join([cause, *task.describe()]))
    return add_retrieved_negatives(context, task, data_source)


def _check_splits_have_samples(dataset: Dataset) -> None:
    """Raises `TfreqError`, with the summary of `dataset`, if one of its splits is empty."""
    for split, samples in dataset.splits.items():
        if not len(samples):
            cause = f"The log is too small: it has no {split.name.lower()} sample."
            raise TfreqError("\n".join([cause, *dataset.summary]))


def add_retrieved_negatives(context: RunContext, task: Task, data_source: DataSource) -> Task:
    """Returns `task` with hard negatives from the retriever of `Run.negatives_from`, if set."""
    run_settings = context.config.run
    if not run_settings.negatives_from:
        return task
    pools = retrieve_negatives(task, data_source.read_log(), run_settings, context.console)
    return task.add_retrieved_negatives(pools)


def get_training_settings(context: RunContext) -> Training:
    """Returns the config's training settings, adapted for a warm start if the run is one."""
    settings = context.config.training
    return settings.adjust_for_warm_start() if context.parent else settings


def create_network(
    context: RunContext, task: Task, initial_model: TrainedModel | None = None
) -> SequenceModel:
    """Builds the config's network for `task` on the run's devices.

    It starts from the weights of `initial_model`, if there is one. Ids that this model lacks get
    newly initialized embedding rows.
    """
    config = context.config
    initial_network = initial_model.model if initial_model else None
    data_arguments = task.build_model_arguments(initial_network)
    constructor = functools.partial(config.model, **(config.model_settings | data_arguments))
    with context.strategy.scope():
        network = build_model(constructor, config.training.seed, config.training.mixed_precision)
    if initial_network:
        copy_weights(initial_network, network)
    task.initialize_from_data(network, is_new=initial_network is None)
    return network


def create_run_evaluation(context: RunContext, task: Task) -> TaskEvaluation:
    """Creates the object that computes the metrics and the baselines of `task` in this run.

    A run that an older release began keeps that release's metric for early stopping.
    """
    evaluation = create_evaluation(task)
    run_format = context.resolved_config.run_format
    evaluation.monitored_metrics = run_format.select_monitors(evaluation.monitored_metrics)
    return evaluation


def train_network(
    context: RunContext, task: Task, network: SequenceModel, settings: Training, phase: str = ""
) -> TrainingResult:
    """Trains `network` in place, or resumes its training, and returns the training loop's state.

    With validation samples, it leaves the best epoch's weights in `network`, and otherwise the
    last. The result also has the seconds that earlier processes spent on the training.

    Args:
        context: The run.
        task: Gives the batches and the loss. With validation samples, training stops early.
        network: From `create_network`.
        settings: The epochs, the optimizer and the batch size.
        phase: The subdirectory of the checkpoints and of the TensorBoard logs.
    """
    checkpoints = context.directory.open_checkpoints(phase, context.is_chief)
    data_fingerprint = task.dataset.compute_identity()
    state = checkpoints.read_state()
    if state:
        check_same_config(context.directory, context.resolved_config.text)
        subject = "The unfinished run in this directory"
        check_fingerprint(subject, "data", state.fingerprints["data"], data_fingerprint)
    else:
        state = TrainingState({"data": data_fingerprint})
    resumed_seconds = state.elapsed_seconds
    initialize_run_directory(context)
    _check_workers_agree(context, state)
    device_count = context.strategy.num_replicas_in_sync
    devices = "1 device" if device_count == 1 else f"{device_count} devices"
    trainer = Trainer(context.strategy, task, network, settings)
    note = ". The first step is slow, because it compiles" if trainer.train_step.use_xla else ""
    context.console.log_info(
        f"Training {context.config.model.__name__} with {network.count_params():,} weights on "
        f"{devices}{note}"
    )
    evaluation = create_run_evaluation(context, task)
    TrainingLoop(
        trainer,
        state,
        checkpoints,
        validate=_create_validator(context, evaluation, network),
        monitors=evaluation.monitored_metrics,
        logged_metrics=evaluation.primary_metrics,
        summary_directory=storage.join(context.directory.tensorboard_directory, phase),
        console=context.console,
    ).run()
    del trainer
    gc.collect()  # frees the optimizer, which is at least as large as the model
    return TrainingResult(state, resumed_seconds)


def _create_validator(
    context: RunContext, evaluation: TaskEvaluation, network: SequenceModel
) -> Callable[[], Metrics] | None:
    """Returns a function that computes the validation metrics of the current `network` weights.

    They are those of the network alone, without a reranker. It returns None if the task has no
    validation samples.
    """
    samples = evaluation.task.splits[Split.VALID]
    if not len(samples):
        return None
    predictor = evaluation.task.create_predictor()
    run_count = context.config.training.estimate_epoch_count()
    runner = create_prediction_runner(context, network, predictor, samples, run_count)

    def validate() -> Metrics:
        """Computes the validation metrics of the network's current weights."""
        with context.console.track_progress("Validating", runner.step_count) as advance:
            return evaluation.compute_metrics(samples, runner.run(advance))

    return validate


def _check_workers_agree(context: RunContext, state: TrainingState) -> None:
    """Raises `TfreqError` unless all workers have the same config, data and checkpoint."""
    cluster.wait_for_all_workers(context.strategy)
    worker_view = (
        storage.exists(context.directory.config_path),
        context.resolved_config.fingerprint,
        state.fingerprints,
        state.epoch,
        state.step,
    )
    checksums = cluster.gather_from_replicas(
        context.strategy, zlib.crc32(repr(worker_view).encode())
    )
    if len(set(checksums)) > 1:
        raise TfreqError(
            "The workers differ in their config, their data or their run directory. Give all of "
            "them the same command, with --out on storage that they share."
        )


def create_prediction_runner(
    context: RunContext,
    network: SequenceModel,
    predictor: Predictor,
    samples: Samples,
    run_count: int = 1,
) -> PredictionRunner:
    """Creates the runner of `predictor` over `samples`, for about `run_count` runs."""
    batch_size = context.config.training.batch_size
    return PredictionRunner(context.strategy, predictor, network, samples, batch_size, run_count)
