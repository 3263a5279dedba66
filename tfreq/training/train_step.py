"""The training step of any Keras model, on all replicas of a distribution strategy."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfreq.tensors.batch import Batch, compile_with_xla, configure_compilation
from tfreq.training.cluster import get_variables_by_replica
from tfreq.training.optimizer import Gradients, Optimizer, StepHyperparameters
from tfreq.training.settings import Training

# An embedding table of up to this many rows gets dense updates, which are faster at that size.
MAX_DENSE_TABLE_ROWS = 32_768


class TrainStep:
    """Computes a batch's gradients, sums them over the replicas and applies them.

    Each local replica has an optimizer that updates its copy of the weights. The step minimizes
    the mean loss of a sample plus the model's regularization losses, `model.losses`.

    Args:
        strategy: The strategy in whose scope `model` was built.
        model: A built model. Its trainable variables are updated.
        compute_loss: Returns the summed loss of one replica's batch, as a scalar.
        samples_per_step: The mean number of samples in a step over all replicas, which divides
            the summed loss.
        settings: The optimizer's hyperparameters.
        is_table: Returns whether a variable is an embedding table. By default none is.
        use_xla: Whether XLA compiles the step. It must be set where `requires_xla` says so.

    Attributes:
        compiled_function: The part of the step that XLA compiles, if `use_xla` is set. It takes one
            replica's batch.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        model: keras.Model,
        compute_loss: Callable[[Batch], tf.Tensor],
        *,
        samples_per_step: float,
        settings: Training,
        is_table: Callable[[keras.Variable], bool] = lambda _: False,
        use_xla: bool = True,
    ) -> None:
        self.use_xla = use_xla
        self._strategy = strategy
        self._model = model
        self._compute_loss = compute_loss
        self._samples_per_step = samples_per_step
        self._weights = [variable.value for variable in model.trainable_variables]
        table_flags = [is_table(variable) for variable in model.trainable_variables]
        self._sparse_weight_indices = {
            index
            for index, weight in enumerate(self._weights)
            if table_flags[index] and weight.shape[0] > MAX_DENSE_TABLE_ROWS
        }
        self._optimizers = []
        with configure_compilation(use_xla):
            for weights in get_variables_by_replica(strategy, model.trainable_variables):
                with tf.device(weights[0].device):
                    self._optimizers.append(Optimizer(weights, table_flags, settings))
            if strategy.num_replicas_in_sync == 1:
                self.compiled_function = compile_with_xla(self._compute_and_apply_dense_gradients)
                self._run = self._run_on_one_replica
            else:
                self.compiled_function = compile_with_xla(self._compute_gradients)
                self._run = tf.function(self._run_on_all_replicas, autograph=False)

    def run(self, batch: Any, stop_requested: bool = False) -> tuple[tf.Tensor, Any]:
        """Trains on one batch, without waiting for the device to finish.

        Args:
            batch: A batch, or with several replicas a distributed value of one batch each.
            stop_requested: Whether this worker asks all workers to stop.

        Returns:
            The summed loss of all replicas, and the number of replicas that ask to stop.
        """
        with configure_compilation(self.use_xla):
            return self._run(batch, np.array(stop_requested, "float32"))

    def get_optimizer_variables(self) -> list[list[tf.Variable]]:
        """Returns the optimizer's variables for each local replica."""
        return [optimizer.variables for optimizer in self._optimizers]

    def scale_tables(self, factor: float) -> None:
        """Multiplies all embedding tables by `factor`, on every local replica.

        Their moving averages are not scaled.
        """
        for optimizer in self._optimizers:
            with tf.device(optimizer.device):
                optimizer.scale_tables(factor)

    @contextlib.contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Context manager in which the model's weights are replaced by their moving averages."""
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.use_averaged_weights())
            yield

    def _compute_gradients(self, batch: Batch) -> tuple[tf.Tensor, Gradients, Gradients]:
        """Returns one replica's summed loss, its dense gradients and its sparse gradients.

        Both kinds of gradients are dicts by weight index, and are those of the mean loss per sample
        plus the regularization losses. Only an embedding table with more than
        `MAX_DENSE_TABLE_ROWS` embedding rows can have a sparse gradient.
        """
        with tf.GradientTape() as tape:
            loss_sum = self._compute_loss(batch)
            # The sum of this term over all replicas is what the step minimizes.
            replica_loss = loss_sum / self._samples_per_step
            for penalty in self._model.losses:
                replica_loss += tf.cast(penalty, tf.float32) / self._strategy.num_replicas_in_sync
        dense_gradients = {}
        sparse_gradients = {}
        for index, gradient in enumerate(tape.gradient(replica_loss, self._weights)):
            if gradient is None:  # the loss does not use this weight
                gradient = tf.zeros_like(self._weights[index])
            if index in self._sparse_weight_indices and isinstance(gradient, tf.IndexedSlices):
                sparse_gradients[index] = gradient
            else:
                dense_gradients[index] = tf.convert_to_tensor(gradient)
        return loss_sum, dense_gradients, sparse_gradients

    def _compute_and_apply_dense_gradients(
        self, batch: Batch
    ) -> tuple[tf.Tensor, Gradients, StepHyperparameters]:
        """Computes the gradients of `batch` on a single replica, and applies the dense ones.

        Returns the summed loss, the sparse gradients that remain to be applied, and this step's
        optimizer hyperparameters for applying them.
        """
        loss_sum, dense_gradients, sparse_gradients = self._compute_gradients(batch)
        hyperparameters = self._optimizers[0].apply_dense(dense_gradients)
        return loss_sum, sparse_gradients, hyperparameters

    def _run_on_one_replica(
        self, batch: Any, stop_requested: np.ndarray
    ) -> tuple[tf.Tensor, np.ndarray]:
        """Trains on `batch` with a single replica. Returns the summed loss and `stop_requested`.

        This must not run inside a graph. XLA would then execute in a pool thread, whose large
        allocations glibc never keeps for reuse.
        """
        loss_sum, sparse_gradients, hyperparameters = self._strategy.run(
            self.compiled_function, (batch,)
        )
        if sparse_gradients:
            self._optimizers[0].apply_sparse(sparse_gradients, hyperparameters)
        return loss_sum, stop_requested

    def _run_on_all_replicas(
        self, batch: Any, stop_requested: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Trains on one distributed `batch`: all replicas apply the same summed gradients.

        Returns the loss summed over all replicas, and the number of replicas that ask to stop.
        """
        distributed_results = self._strategy.run(self._reduce_gradients, (batch, stop_requested))
        results: Sequence[Any] = self._strategy.experimental_local_results(distributed_results)
        for optimizer, result in zip(self._optimizers, results, strict=True):
            _, dense_gradients, sparse_gradients = result
            with tf.device(optimizer.device):
                hyperparameters = optimizer.apply_dense(dense_gradients)
                optimizer.apply_sparse(sparse_gradients, hyperparameters)
        totals, _, _ = results[0]
        loss_sum, stop_count = tf.unstack(totals)
        return loss_sum, stop_count

    def _reduce_gradients(
        self, batch: Batch, stop_requested: tf.Tensor
    ) -> tuple[tf.Tensor, Gradients, Gradients]:
        """Computes one replica's gradients, and combines them with those of all other replicas.

        Returns:
            The summed loss and the number of stop requests as one tensor `[2]`, the summed dense
            gradients, and the concatenated sparse gradients.
        """
        loss_sum, dense_gradients, sparse_gradients = self.compiled_function(batch)
        context = tf.distribute.get_replica_context()
        scalars = tf.stack([loss_sum, stop_requested])
        totals, dense_gradients = context.all_reduce("sum", (scalars, dense_gradients))
        for index, slices in sparse_gradients.items():
            values = context.all_gather(slices.values, axis=0)
            row_indices = context.all_gather(slices.indices, axis=0)
            sparse_gradients[index] = tf.IndexedSlices(values, row_indices)
        return totals, dense_gradients, sparse_gradients
