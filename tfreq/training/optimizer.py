"""Adam with a moving average of the weights, and lazy updates of large embedding tables."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfreq.tensors.batch import compile_with_xla
from tfreq.tensors.large_tables import (
    RowSelection,
    is_large,
    iterate_row_chunks,
    read_rows,
    release_memory_if_large,
    write_rows,
)
from tfreq.training.settings import Training

BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-8
# A row's first gradient is 32 times the root of its second moment. A row-wise update has no
# momentum to damp that, so it is clipped to this multiple of the learning rate.
MAX_ROW_WISE_UPDATE = 10

# Gradients by the index of their weight.
type Gradients = dict[int, tf.Tensor | tf.IndexedSlices]


class StepHyperparameters(NamedTuple):
    """The scalars that the dense and the sparse update of one step have in common.

    Attributes:
        learning_rate: With Adam's bias correction.
        average_decay: The decay of the moving average in this step.
        previous_log_decay: The sum of `-log(average_decay)` over all previous steps.
        cumulative_log_decay: The same sum with this step included.
    """

    learning_rate: tf.Tensor
    average_decay: tf.Tensor
    previous_log_decay: tf.Tensor
    cumulative_log_decay: tf.Tensor


class _WeightState(NamedTuple):
    """A weight with Adam's two moments and its moving average, as variables or as their values."""

    weight: tf.Variable
    momentum: tf.Variable
    velocity: tf.Variable
    average: tf.Variable


def _create_weight_state(weight: tf.Variable, is_row_wise: bool) -> _WeightState:
    """Returns `weight` with new variables for Adam's two moments and for its moving average.

    The moments start at zero, and the average at the weight's value. With `is_row_wise`, which
    saves memory for a large embedding table, there is no momentum and one second moment per row.
    """
    release_memory_if_large(weight.shape)
    momentum_shape = (weight.shape[0], 0) if is_row_wise else weight.shape
    velocity_shape = (weight.shape[0], 1) if is_row_wise else weight.shape
    return _WeightState(
        weight=weight,
        momentum=tf.Variable(tf.zeros(momentum_shape)),
        velocity=tf.Variable(tf.zeros(velocity_shape)),
        average=tf.Variable(weight),
    )


class Optimizer:
    """The optimizer of one replica. Replicas stay equal because they apply equal gradients.

    A sparse gradient updates the moments and applies the L2 penalty only in the rows that it
    holds. The moving average is still exact: a row is constant between its updates, so the decay
    of all the steps in between can be applied in one operation.

    A large table is updated row-wise: it has no momentum, and one second moment for each row.

    Args:
        weights: The variables to update.
        is_table: For each weight, whether it is an embedding table.
        settings: The learning rate, the L2 penalty and the decay of the moving average.

    Attributes:
        apply_dense: The compiled `_apply_dense`. Every step calls it once.
        apply_sparse: The traced `_apply_sparse`, for the same step's sparse gradients.
    """

    def __init__(
        self, weights: Sequence[tf.Variable], is_table: Sequence[bool], settings: Training
    ) -> None:
        self._settings = settings
        self._step = tf.Variable(0.0, dtype=tf.float64)
        self._cumulative_log_decay = tf.Variable(0.0, dtype=tf.float64)
        # For each table, by weight index: the cumulative log decay at each row's last update.
        self._row_log_decays = {
            index: tf.Variable(tf.zeros([weight.shape[0], 1], tf.float64))
            for index, weight in enumerate(weights)
            if is_table[index]
        }
        self._table_indices = list(self._row_log_decays)
        self._row_wise_indices = {
            index for index in self._table_indices if is_large(weights[index].shape)
        }
        self._states = [
            _create_weight_state(weight, is_row_wise=index in self._row_wise_indices)
            for index, weight in enumerate(weights)
        ]
        self.apply_dense = compile_with_xla(self._apply_dense)
        # Without XLA, whose static shapes would make a duplicate row cost as much as a unique one.
        self.apply_sparse = tf.function(self._apply_sparse, autograph=False)

    @property
    def device(self) -> str:
        """The name of the device that holds the optimizer's variables."""
        return self._step.device

    @property
    def variables(self) -> list[tf.Variable]:
        """The optimizer's variables. Their order is part of the checkpoint format."""
        variables = [self._step, self._cumulative_log_decay, *self._row_log_decays.values()]
        for state in self._states:
            variables += [state.momentum, state.velocity, state.average]
        return variables

    @contextlib.contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Context manager that swaps the weights with their moving averages, and back on exit."""
        self._swap_weights_and_averages()
        try:
            yield
        finally:
            self._swap_weights_and_averages()

    def scale_tables(self, factor: float) -> None:
        """Multiplies all embedding tables by `factor`, but not their moving averages."""
        for index in self._table_indices:
            self._transform_all_rows(index, lambda weight, average: (factor * weight, average))

    def _apply_dense(self, gradients: Gradients) -> StepHyperparameters:
        """Applies one Adam update with the dense `gradients`, and increments the step counter.

        `gradients` are by weight index. Returns this step's learning rate and moving-average
        decays, for the update with the same step's sparse gradients.
        """
        step = self._step + 1
        hyperparameters = self._compute_hyperparameters(step)
        for index, gradient in gradients.items():
            state = self._states[index]
            values = _WeightState(*(variable.value() for variable in state))
            new_state = self._compute_update(index, gradient, values, hyperparameters)
            for variable, value in zip(state, new_state, strict=True):
                variable.assign(value, read_value=False)
            self._mark_all_rows_updated(index, hyperparameters.cumulative_log_decay)
        self._step.assign(step)
        self._cumulative_log_decay.assign(hyperparameters.cumulative_log_decay)
        return hyperparameters

    def _apply_sparse(self, gradients: Gradients, hyperparameters: StepHyperparameters) -> None:
        """Applies one Adam update to only the embedding rows that have a nonzero gradient.

        `gradients` has `tf.IndexedSlices` by weight index. The rows' moving averages are updated
        too, with the decay of the steps that skipped them.
        """
        for index, slices in gradients.items():
            rows, gradient = _sum_duplicate_rows(slices)
            state = self._states[index]
            weight = read_rows(state.weight, rows)
            row_state = _WeightState(
                weight=weight,
                momentum=read_rows(state.momentum, rows),
                velocity=read_rows(state.velocity, rows),
                average=self._read_average(index, rows, weight, hyperparameters.previous_log_decay),
            )
            new_state = self._compute_update(index, gradient, row_state, hyperparameters)
            for variable, value in zip(state, new_state, strict=True):
                write_rows(variable, rows, value)
            log_decays = tf.fill([tf.size(rows), 1], hyperparameters.cumulative_log_decay)
            write_rows(self._row_log_decays[index], rows, log_decays)

    def _compute_hyperparameters(self, step: tf.Tensor) -> StepHyperparameters:
        """Computes Adam's bias-corrected learning rate and the weight averaging decay for `step`.

        `step` counts from 1, and the decay warms up to `Training.average_decay`. The result also
        has the running sum of `-log(decay)` before and after this step.
        """
        settings = self._settings
        previous_log_decay = self._cumulative_log_decay.read_value()
        warmup_steps = 1 / settings.average_age - 1
        decay = tf.minimum(step / (step + warmup_steps), max(settings.average_decay, 1e-12))
        learning_rate = settings.learning_rate * tf.sqrt(1 - BETA_2**step) / (1 - BETA_1**step)
        return StepHyperparameters(
            learning_rate=tf.cast(learning_rate, tf.float32),
            average_decay=tf.cast(decay, tf.float32),
            previous_log_decay=previous_log_decay,
            cumulative_log_decay=previous_log_decay - tf.math.log(decay),
        )

    def _compute_update(
        self,
        index: int,
        gradient: tf.Tensor,
        state: _WeightState,
        hyperparameters: StepHyperparameters,
    ) -> _WeightState:
        """Returns the new weight, moments and moving average after one Adam step with `gradient`.

        `state` has their current values for the weight at `index`, and is not modified. An
        embedding table gets the L2 penalty `Training.embedding_l2`. One with more than
        `LARGE_TABLE_ROW_COUNT` embedding rows has no momentum, one second moment per embedding row,
        and a clipped update.
        """
        if index in self._table_indices and self._settings.embedding_l2:
            gradient += self._settings.embedding_l2 * state.weight
        if index in self._row_wise_indices:
            mean_square = tf.reduce_mean(tf.square(gradient), axis=1, keepdims=True)
            momentum = state.momentum
            velocity = BETA_2 * state.velocity + (1 - BETA_2) * mean_square
            direction = gradient
            variance = tf.maximum(velocity, mean_square / MAX_ROW_WISE_UPDATE**2)
        else:
            momentum = BETA_1 * state.momentum + (1 - BETA_1) * gradient
            velocity = BETA_2 * state.velocity + (1 - BETA_2) * tf.square(gradient)
            direction = momentum
            variance = velocity
        update = hyperparameters.learning_rate * direction / (tf.sqrt(variance) + EPSILON)
        weight = state.weight - update
        average = weight + hyperparameters.average_decay * (state.average - weight)
        return _WeightState(weight, momentum, velocity, average)

    def _read_average(
        self, index: int, rows: RowSelection, weight: tf.Tensor, cumulative_log_decay: tf.Tensor
    ) -> tf.Tensor:
        """Returns the up-to-date moving average of `rows` of the weight at `index`.

        Sparse updates skip most rows of an embedding table, so the decay since each row's last
        update is applied to the result here.

        Args:
            index: The index of the weight.
            rows: Row indices, or None for all rows.
            weight: The current values of these rows.
            cumulative_log_decay: The sum of `-log(decay)` of the moving average over all steps, up
                to the step for which the average is read.
        """
        average = read_rows(self._states[index].average, rows)
        if index not in self._table_indices:
            return average
        pending_log_decay = cumulative_log_decay - read_rows(self._row_log_decays[index], rows)
        fraction = tf.cast(-tf.math.expm1(-pending_log_decay), tf.float32)
        return average + fraction * (weight - average)

    def _swap_weights_and_averages(self) -> None:
        """Swaps the values of every weight and of its moving average."""
        for index in range(len(self._states)):
            self._transform_all_rows(index, lambda weight, average: (average, weight))

    def _transform_all_rows(
        self, index: int, transform: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
    ) -> None:
        """Replaces the weight at `index` and its moving average by `transform(weight, average)`.

        It works in chunks of rows, and first applies the decay that sparse updates have skipped.
        """
        state = self._states[index]
        for rows in iterate_row_chunks(state.weight.shape):
            weight = read_rows(state.weight, rows)
            average = self._read_average(index, rows, weight, self._cumulative_log_decay)
            weight, average = transform(weight, average)
            write_rows(state.weight, rows, weight)
            write_rows(state.average, rows, average)
        self._mark_all_rows_updated(index, self._cumulative_log_decay)

    def _mark_all_rows_updated(self, index: int, cumulative_log_decay: tf.Tensor) -> None:
        """Records that the moving average of every row of the embedding table `index` is current.

        It stores `cumulative_log_decay`, the sum of `-log(decay)` over all steps so far, as each
        row's last update. It does nothing if the weight at `index` is not an embedding table.
        """
        if index in self._table_indices:
            row_log_decays = self._row_log_decays[index]
            row_log_decays.assign(tf.fill(row_log_decays.shape, cumulative_log_decay))


def _sum_duplicate_rows(slices: tf.IndexedSlices) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the unique row indices `[R]` of a sparse gradient, and their gradients `[R, D]`.

    The gradients of a repeated embedding row are summed. Embedding rows with an all-zero sum are
    dropped: they come from padding, and must not update the moments.
    """
    rows, segment_ids = tf.unique(slices.indices)
    gradient = tf.math.unsorted_segment_sum(slices.values, segment_ids, tf.size(rows))
    nonzero_indices = tf.where(tf.reduce_any(gradient != 0, axis=1))[:, 0]
    return tf.gather(rows, nonzero_indices), tf.gather(gradient, nonzero_indices)
