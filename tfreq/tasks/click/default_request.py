"""Scores samples as the signature `serving_default` does, from the snapshot alone."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tfreq.data.examples.samples import Samples
from tfreq.layers.ops.packing import Packing
from tfreq.tasks.batches import Predictor
from tfreq.tensors.batch import Batch, Outputs


@dataclasses.dataclass(frozen=True)
class DefaultRequestPredictor(Predictor):
    """Wraps the predictor `full_request`, and keeps only the candidates' keys as count inputs."""

    full_request: Predictor

    def deduplicate(self, samples: Samples) -> tuple[Samples, np.ndarray | slice]:
        """Returns the wrapped predictor's distinct requests, and each sample's index among them."""
        return self.full_request.deduplicate(samples)

    def build_batch(self, samples: Samples, indices: np.ndarray, length: int) -> Batch:
        """Builds the batch of `samples[indices]` as the signature `serving_default` would get it.

        It is the wrapped predictor's batch, without the user's impressions and real-time counts.
        """
        batch = self.full_request.build_batch(samples, indices, length)
        inputs = batch["inputs"]
        if "counters" in inputs:
            inputs["counters"] = {"keys": inputs["counters"]["keys"]}
        return batch

    def build_predict_function(
        self, model: Any, packing: Packing | None
    ) -> Callable[[Batch], Batch]:
        """Returns the wrapped predictor's function from a batch to the click model's outputs."""
        return self.full_request.build_predict_function(model, packing)

    def postprocess(self, model: Any, samples: Samples, outputs: Outputs) -> Outputs:
        """Returns `outputs` after the wrapped predictor's post-processing."""
        return self.full_request.postprocess(model, samples, outputs)
