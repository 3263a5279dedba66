"""Builds the network's inputs from samples, as the input spec declares them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tfreq.data.examples.samples import Events, Samples, compute_newest_positions
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.examples.schema import Schema
from tfreq.data.inputs import CANDIDATES, HISTORY, get_aligned_groups
from tfreq.layers.ops.packing import Packing
from tfreq.tensors.batch import Batch, Outputs
from tfreq.utils.ids import UNKNOWN

# Held-out samples have the same negatives in every run, whatever its seed.
EVALUATION_RANDOM = StatelessRandom(seed=0, epoch=2**31)
# The key of a batch's entry for arrays whose first axis has another length in every batch.
RAGGED_KEY = "varying"


@dataclasses.dataclass(frozen=True)
class TrainingStep:
    """Identifies a training batch, and so seeds its random numbers.

    Attributes:
        random: The random numbers of the epoch.
        index: The index of the step in its epoch.
        allows_augmentation: Whether the samples may be augmented. They may not if one forward pass
            predicts several of them.
    """

    random: StatelessRandom
    index: int
    allows_augmentation: bool = True

    def draw_shared_uniform(self, purpose: str, count: int) -> np.ndarray:
        """Draws `count` uniform numbers for the whole batch, the same on every replica.

        They are seeded by the training step and by `purpose`, a name for their use.
        """
        return self.random.draw_uniform(purpose, np.array([self.index]), count)[0]


class Predictor(Protocol):
    """Describes how a model predicts for samples, in evaluation and in batch prediction."""

    def deduplicate(self, samples: Samples) -> tuple[Samples, np.ndarray | slice]:
        """Returns the distinct requests among `samples`, and each sample's index among them."""

    def build_batch(self, samples: Samples, indices: np.ndarray, length: int) -> Batch:
        """Builds the batch of `samples[indices]`, with the newest `length` events of each."""

    def build_predict_function(
        self, model: Any, packing: Packing | None
    ) -> Callable[[Batch], Batch]:
        """Builds the function from a batch to outputs that have one row for each sample."""

    def postprocess(self, model: Any, samples: Samples, outputs: Outputs) -> Outputs:
        """Computes the final predictions from the batch function's `outputs` for all `samples`."""


# Runs a predictor on samples, with a model that is bound to it.
type RunPredictor = Callable[[Predictor, Samples], Outputs]


def build_user_inputs(schema: Schema, events: Events, rows: Samples, length: int) -> Batch:
    """Builds the dict of network inputs that depend on no candidate, for the B samples in `rows`.

    `history` is `[B, length, 1 + attribute columns]`: for each of the newest `length` events, the
    item's embedding index and then its attribute ids as of the event's time. The other keys hold
    the features of those events, of the user and of the request.
    """
    items, features = events.gather_histories(rows.start, rows.end, length)
    features |= {group.name: rows.features[group.name] for group in get_aligned_groups(None)}
    fields = schema.catalog.gather_fields(items)
    if events.item_attributes is not None:
        positions, _ = compute_newest_positions(rows.start, rows.end, length)
        is_item = items > UNKNOWN  # neither padding nor an event that is masked from training
        fields[is_item, 1:] = events.item_attributes[positions[is_item]]
    return {HISTORY.name: fields, **_drop_empty_groups(features)}


def build_candidate_inputs(schema: Schema, rows: Samples, candidates: np.ndarray) -> Batch:
    """Builds the network's inputs, by name, for the item indices `candidates` `[B, C]`.

    They are the embedding row indices and attribute ids `[B, C, F]`, and the candidate features of
    the samples `rows`. Item attributes that are suspected of label leakage are masked for a sample
    at whose time they were not yet available. Dated attributes are read as of the request's time.
    """
    fields = schema.gather_fields(candidates, rows.attribute_time)
    if (mask := rows.attributes_unavailable) is not None:
        fields[mask] = schema.mask_label_dependent_attributes(fields[mask])
    features = {
        group.name: rows.features[group.name][:, None]
        for group in get_aligned_groups(CANDIDATES.name)
    }
    return {CANDIDATES.name: fields, **_drop_empty_groups(features)}


def _drop_empty_groups(features: Batch) -> Batch:
    """Returns the dict `features` without the arrays whose last axis has length 0."""
    return {name: values for name, values in features.items() if values.shape[-1]}
