"""Runs a predictor over samples, for validation, testing and fitting the ranker."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import NO_SAMPLE, Samples
from tfreq.data.examples.sampling import StratifiedBatchSampler
from tfreq.models import SequenceModel
from tfreq.tasks.batches import Predictor
from tfreq.tensors.batch import Batch, Outputs, configure_compilation
from tfreq.training.compilation import should_use_xla
from tfreq.training.data_loader import DataLoader
from tfreq.utils.console import Console
from tfreq.utils.runtime import reuse_freed_memory

# Without gradients there is memory for batches this many times as large, which are faster.
BATCH_SIZE_MULTIPLIER = 4


class PredictionRunner:
    """Runs a predictor over one set of samples, each exactly once, on all replicas.

    It traces the predictor once, and can be run again after the model's weights have changed.

    Args:
        strategy: The strategy in whose scope `model` was built.
        predictor: Builds the batches and computes the outputs.
        model: The model that the predictor runs.
        samples: The samples to predict for.
        batch_size: The batch size of training.
        run_count: About how often it will be run, which decides whether XLA is worth its time.

    Attributes:
        step_count: The number of batches in one run.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        predictor: Predictor,
        model: SequenceModel,
        samples: Samples,
        batch_size: int,
        run_count: int = 1,
    ) -> None:
        self._predictor = predictor
        self._model = model
        self._unique_samples, self._inverse_indices = predictor.deduplicate(samples)
        self._replica_count = strategy.num_replicas_in_sync
        self._sampler = StratifiedBatchSampler(
            self._unique_samples,
            BATCH_SIZE_MULTIPLIER * batch_size,
            model.max_length,
            self._replica_count,
        )
        self._loader = DataLoader(strategy, self._sampler.max_lengths, model)
        self.step_count = self._sampler.step_count
        self._use_xla = should_use_xla(strategy, model, run_count * len(self._unique_samples))
        with configure_compilation(self._use_xla):
            predict_batch = predictor.build_predict_function(model, self._loader.packing)
        self._predict_step = _distribute_function(strategy, predict_batch)

    def run(
        self,
        after_batch: Callable[[], None] = lambda: None,
        modify_batch: Callable[[Batch, np.ndarray], None] = lambda *_: None,
    ) -> Outputs:
        """Runs the model on all samples in batches, and returns its outputs as arrays by name.

        Each array has one entry per sample on its first axis, in the samples' order.

        Args:
            after_batch: Called after each batch, for example to advance a progress bar.
            modify_batch: May modify each batch in place, given the indices of its samples among the
                deduplicated samples.
        """

        def collate(indices: np.ndarray, _step: int) -> Batch:
            """Builds an input batch from the deduplicated samples at `indices`.

            It applies the caller's `modify_batch` to the batch. `_step` is ignored.
            """
            batch = self._predictor.build_batch(
                self._unique_samples, indices, self._model.max_length
            )
            modify_batch(batch, indices)
            return batch

        batch_indices = self._sampler.sample_batches()
        step_outputs = []
        for batch in self._loader.iterate_batches(batch_indices, collate):
            with configure_compilation(self._use_xla):
                tensors = self._predict_step(batch)
            step_outputs.append({name: tensor.numpy() for name, tensor in tensors.items()})
            after_batch()
        outputs = self._restore_sample_order(step_outputs, batch_indices)
        outputs = self._predictor.postprocess(self._model, self._unique_samples, outputs)
        return {name: values[self._inverse_indices] for name, values in outputs.items()}

    def run_with_progress(self, console: Console, title: str) -> Outputs:
        """Runs the model on all samples in batches, and shows a progress bar labeled `title`.

        Returns the outputs as arrays by name, in the samples' order. The memory allocator keeps
        freed memory for reuse while the batches run.
        """
        with reuse_freed_memory(), console.track_progress(title, self.step_count) as advance:
            return self.run(advance)

    def _restore_sample_order(
        self, step_outputs: Sequence[Outputs], batch_indices: np.ndarray
    ) -> Outputs:
        """Concatenates the steps' outputs, sorts them by sample index and drops the padding."""
        # A step's slots alternate between the replicas, but its outputs are grouped by replica.
        by_replica = batch_indices.reshape(len(batch_indices), -1, self._replica_count)
        sample_indices = by_replica.transpose(0, 2, 1).ravel()
        padding_count = np.sum(sample_indices == NO_SAMPLE)
        order = np.argsort(sample_indices)[padding_count:]
        return {
            name: np.concatenate([outputs[name] for outputs in step_outputs])[order]
            for name in step_outputs[0]
        }


def _distribute_function(
    strategy: tf.distribute.Strategy, predict_batch: Callable[[Batch], Batch]
) -> Callable[[Any], Batch]:
    """Returns a function that runs `predict_batch` on every replica and gathers the outputs."""

    def predict_step(batch: Any) -> Batch:
        """Returns the outputs of all replicas, concatenated along the batch axis."""
        outputs = strategy.run(predict_batch, (batch,))
        return tf.nest.map_structure(lambda values: strategy.gather(values, axis=0), outputs)

    if strategy.num_replicas_in_sync == 1:
        return predict_step
    return tf.function(predict_step, autograph=False, reduce_retracing=True)
