"""The inputs of batch prediction, and the loop that runs a network over many samples."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.samples import Samples
from tfreq.models import SequenceModel
from tfreq.tasks.batches import Predictor
from tfreq.tensors.batch import Outputs
from tfreq.training.prediction_runner import PredictionRunner
from tfreq.utils.console import Console

# The output rows that are held in memory. XLA compiles each chunk anew, for its history lengths.
CHUNK_ROW_COUNT = 2**22


@dataclasses.dataclass(frozen=True)
class PredictionOptions:
    """The options that all partitions of a log share.

    Attributes:
        k: The number of items that a next-item model recommends to each user.
        now: The time of the predictions in seconds. For a next-item model and a log with
            timestamps, the caller derives the default from the whole log.
        task_settings: The run's `NextItem` or `Click` settings.
        batch_size: The run's training batch size, from which that of inference is derived.
    """

    k: int
    now: float | None
    task_settings: Any
    batch_size: int


@dataclasses.dataclass(frozen=True)
class EncodedPartition:
    """All rows of some users, in the vocabularies of the model.

    Attributes:
        history: The rows of the interaction log.
        candidates: The user-item pairs to score after the whole `history`, if there are any.
    """

    history: EncodedLog
    candidates: EncodedLog | None = None


@dataclasses.dataclass(frozen=True)
class ChunkedInference:
    """Runs a network over any number of samples, with a bound on the memory for its outputs.

    Attributes:
        model: The network.
        batch_size: The training batch size, from which that of inference is derived.
        console: Shows a progress bar for each chunk.
        title: The title of that bar.
    """

    model: SequenceModel
    batch_size: int
    console: Console
    title: str = "Predicting"

    def predict_chunks(
        self, predictor: Predictor, samples: Samples, rows_per_sample: int = 1
    ) -> Iterator[tuple[Samples, Outputs]]:
        """Yields consecutive chunks of `samples`, each with the outputs of `predictor` for it.

        A chunk has at most `CHUNK_ROW_COUNT // rows_per_sample` samples, where `rows_per_sample` is
        the number of output table rows that one sample produces.
        """
        chunk_size = CHUNK_ROW_COUNT // rows_per_sample
        for start in range(0, len(samples), chunk_size):
            chunk = samples[np.arange(start, min(start + chunk_size, len(samples)))]
            yield chunk, self._predict_chunk(predictor, chunk)

    def _predict_chunk(self, predictor: Predictor, chunk: Samples) -> Outputs:
        """Runs the model on the samples `chunk` through `predictor`, and shows a progress bar.

        Returns the outputs as arrays by name, each with one entry per sample on its first axis.
        """
        strategy = tf.distribute.get_strategy()
        runner = PredictionRunner(strategy, predictor, self.model, chunk, self.batch_size)
        return runner.run_with_progress(self.console, self.title)
