"""The optimizer against a NumPy reference of lazy Adam with a moving average."""

import numpy as np
import pytest
import tensorflow as tf

from tfreq.tensors import large_tables
from tfreq.training.optimizer import Optimizer
from tfreq.training.settings import Training

ROW_COUNT = 20


class ReferenceOptimizer:
    """Adam with a learning rate of 0.1, an L2 penalty of 0.05 and an average decay of 0.7."""

    def __init__(self, weight, is_row_wise, warmup_steps):
        self.weight = weight
        self.average = weight.copy()
        self.momentum = np.zeros_like(weight)
        self.velocity = np.zeros_like(weight)
        self.is_row_wise = is_row_wise
        self.warmup_steps = warmup_steps

    def apply_gradient(self, step, indices, values, is_sparse):
        """Updates the rows `indices` or all rows, and then the average of all rows."""
        rows = np.unique(indices) if is_sparse else slice(None)
        gradient = 0.05 * self.weight
        np.add.at(gradient, indices, values)
        square = gradient**2
        if self.is_row_wise:
            square = square.mean(axis=1, keepdims=True)
        self.momentum[rows] = 0.9 * self.momentum[rows] + 0.1 * gradient[rows]
        self.velocity[rows] = 0.999 * self.velocity[rows] + 0.001 * square[rows]
        direction = gradient if self.is_row_wise else self.momentum
        update = direction[rows] / np.sqrt(self.velocity[rows])
        if self.is_row_wise:
            update /= np.maximum(np.sqrt(np.mean(update**2, axis=1, keepdims=True)) / 10, 1)
        self.weight[rows] -= 0.1 * update * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        decay = min(0.7, step / (step + self.warmup_steps))
        self.average += (1 - decay) * (self.weight - self.average)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("is_row_wise", "average_age", "warmup_steps"), [(False, 0.2, 4), (True, 0.1, 9)]
)
def test_optimizer_matches_lazy_adam_with_exact_average(
    is_sparse, is_row_wise, average_age, warmup_steps, monkeypatch
):
    monkeypatch.setattr(large_tables, "CHUNK_ROW_COUNT", 7)
    threshold = ROW_COUNT - 1 if is_row_wise else ROW_COUNT
    monkeypatch.setattr(large_tables, "LARGE_TABLE_ROW_COUNT", threshold)
    rng = np.random.default_rng(0)
    reference = ReferenceOptimizer(rng.normal(size=(ROW_COUNT, 3)), is_row_wise, warmup_steps)
    variable = tf.Variable(reference.weight, dtype="float32")
    settings = Training(
        learning_rate=0.1, embedding_l2=0.05, average_decay=0.7, average_age=average_age
    )
    optimizer = Optimizer([variable], [True], settings)
    for step in range(1, 40):
        indices = rng.integers(ROW_COUNT - 1, size=5)  # the last row never has a gradient
        values = rng.normal(size=(5, 3))
        slices = tf.IndexedSlices(
            tf.constant(values, "float32"), tf.constant(indices, "int32"), tf.shape(variable)
        )
        if is_sparse:
            optimizer.apply_sparse({0: slices}, optimizer.apply_dense({}))
        else:
            optimizer.apply_dense({0: tf.convert_to_tensor(slices)})
        reference.apply_gradient(step, indices, values, is_sparse)
        if step % 5 == 0:
            optimizer.scale_tables(0.9)
            reference.weight *= 0.9
        if step % 13 == 0:
            with optimizer.use_averaged_weights():
                np.testing.assert_allclose(variable, reference.average, atol=1e-3)
        np.testing.assert_allclose(variable, reference.weight, atol=1e-3)
