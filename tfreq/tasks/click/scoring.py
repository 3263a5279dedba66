"""Scores the item of each sample with a click model."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import Events, Samples
from tfreq.data.examples.schema import Schema
from tfreq.features.offline_count_inputs import OfflineCountInputBuilder
from tfreq.layers.ops.packing import Packing
from tfreq.models import ClickModel
from tfreq.tasks.batches import Predictor, build_candidate_inputs, build_user_inputs
from tfreq.tensors.batch import Batch, Outputs, cache_on_model, compile_with_xla


@dataclasses.dataclass(frozen=True)
class ClickPredictor(Predictor):
    """A predictor whose one candidate for each sample is that sample's item.

    Attributes:
        schema: The model's vocabularies.
        events: The events of the samples' histories.
        count_input_builder: Builds the count inputs, which a model without count features ignores.
    """

    schema: Schema
    events: Events
    count_input_builder: OfflineCountInputBuilder

    def deduplicate(self, samples: Samples) -> tuple[Samples, np.ndarray | slice]:
        """Returns all `samples`, because each needs a separate prediction."""
        return samples, slice(None)

    def build_batch(self, samples: Samples, indices: np.ndarray, length: int) -> Batch:
        """Returns the inputs of the samples at `indices`, with their newest `length` events.

        Each sample's item is its one candidate. The inputs include those of the impression and
        click count features.
        """
        batch_samples = samples.gather_batch(indices)
        inputs = build_user_inputs(self.schema, self.events, batch_samples, length)
        inputs["counters"] = self.count_input_builder.build_inputs(batch_samples)
        inputs |= build_candidate_inputs(self.schema, batch_samples, batch_samples.target[:, None])
        return {"inputs": inputs}

    @staticmethod
    @cache_on_model
    def build_predict_function(
        model: ClickModel, packing: Packing | None
    ) -> Callable[[Batch], Batch]:
        """Returns a compiled function from a batch to the model's outputs, which are:

        - `logits` `[B, C]`, of the click.
        - `all_labels` `[B, C, labels]`, the logits of every label.
        - `tower_logits` `[B, C, labels, towers]`, before ensembling and calibration.
        - `bias` `[B, C, labels]`, the position bias, if the batch has `positions`.
        """

        @compile_with_xla
        def compute_outputs(inputs: Batch, positions: tf.Tensor | None) -> Batch:
            """Returns a dict of a batch's click `logits`, `all_labels` logits and `tower_logits`.

            With display `positions`, it also returns their position `bias`.
            """
            summary = model.encode(inputs, packing=packing)
            tower_logits = model.compute_tower_logits(summary, model.embed_candidates(inputs))
            logits = model.blend_tower_logits(tower_logits)
            outputs = {
                "logits": logits[:, :, 0],
                "all_labels": logits,
                "tower_logits": tf.stack(tower_logits, axis=-1),
            }
            if positions is not None:
                outputs["bias"] = model.compute_position_bias(positions)
            return outputs

        return lambda batch: compute_outputs(batch["inputs"], batch.get("positions"))

    def postprocess(self, model: ClickModel, samples: Samples, outputs: Outputs) -> Outputs:
        """Returns `outputs` unchanged."""
        return outputs
