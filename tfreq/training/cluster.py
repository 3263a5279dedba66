"""Distributed training: the strategy, its replicas, and collectives between workers."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from tfreq.errors import TfreqError
from tfreq.tensors.large_tables import get_device_copies


def create_default_strategy() -> tf.distribute.Strategy:
    """Creates the default `tf.distribute` strategy for this process.

    It is multi-worker if `TF_CONFIG` is set, and otherwise mirrored if there are several GPUs. With
    at most one GPU, it is TensorFlow's single-device strategy.

    Raises:
        TfreqError: If a strategy's scope is active, or `TF_CONFIG` is invalid.
    """
    if tf.distribute.has_strategy():
        raise TfreqError("Pass the strategy as `strategy=`, and do not enter its scope.")
    if os.environ.get("TF_CONFIG"):
        try:
            return tf.distribute.MultiWorkerMirroredStrategy()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise TfreqError(f"TF_CONFIG does not describe a cluster: {error}") from None
    if len(tf.config.list_logical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Returns whether this process is the chief, the only worker that writes and prints."""
    return bool(strategy.extended.should_checkpoint)


def get_local_replica_ids(strategy: tf.distribute.Strategy) -> list[int]:
    """Returns the global ids of the replicas in this process."""
    replica_ids = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group
    )
    return [int(replica_id) for replica_id in strategy.experimental_local_results(replica_ids)]


def get_variables_by_replica(
    strategy: tf.distribute.Strategy, variables: Sequence[keras.Variable]
) -> list[list[tf.Variable]]:
    """Returns, for each local replica, its copies of `variables`."""
    copies_by_variable = [get_device_copies(variable) for variable in variables]
    replica_count = len(get_local_replica_ids(strategy))
    return [[copies[index] for copies in copies_by_variable] for index in range(replica_count)]


def gather_from_replicas(strategy: tf.distribute.Strategy, value: int) -> list[int]:
    """Returns the `value` of every replica on every worker. It blocks until all have called it."""
    replica_values = strategy.run(lambda: tf.constant([value], tf.int64))
    return strategy.gather(replica_values, axis=0).numpy().tolist()


def wait_for_all_workers(strategy: tf.distribute.Strategy) -> None:
    """Blocks until every worker has reached this barrier."""
    gather_from_replicas(strategy, 0)


@contextlib.contextmanager
def translate_lost_worker_errors(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Context manager that re-raises the loss of a worker as a `TfreqError` on how to resume.

    It applies to a multi-worker `strategy`, and assumes a lost worker if an `OpError` has the word
    "collective" in its message.
    """
    try:
        yield
    except tf.errors.OpError as error:
        # TensorFlow's messages have both "Collective" and "collective".
        if not strategy.cluster_resolver or "ollective" not in error.message:
            raise
        cause = error.message.strip().splitlines()[-1]
        raise TfreqError(
            "Contact with another worker was lost. Run the same command on all workers again, to "
            f"resume from the last checkpoint. ({cause})"
        ) from None
