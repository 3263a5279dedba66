"""A click model's expected values: the click probability times the value of the item."""

import math

import numpy as np
import tensorflow as tf

from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.samples import Dataset
from tfreq.errors import TfreqError
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.item_values import apply_catalog_values, estimate_item_values
from tfreq.models import ClickModel

# The name of the output of signatures and predictors.
EXPECTED_VALUES = "expected_values"


def build_value_arguments(dataset: Dataset, parent_model: ClickModel | None) -> dict[str, int]:
    """Returns the constructor argument that gives a click model item values, if the log has any.

    Raises:
        TfreqError: If only one of `dataset` and a warm start's `parent_model` has values.
    """
    has_values = dataset.events.values is not None
    if parent_model and has_values != bool(parent_model.item_values):
        raise TfreqError(
            "A warm start of a click model cannot add or remove --value, and the earlier run was "
            f"trained {'without' if has_values else 'with'} it. Train a new model instead."
        )
    return {"num_item_values": dataset.schema.catalog.size} if has_values else {}


def initialize_item_values(model: ClickModel, dataset: Dataset, negative_count: int) -> None:
    """Stores the estimated value of each item of `dataset` in `model`, if that has item values.

    `negative_count` is the number of sampled negatives for each positive, or 0 for a labeled log.
    Against so few negatives, the probabilities of all plausible items are near 1, so their product
    with the values would rank by value alone. The logits are therefore shifted by the logarithm of
    the sampling rate, which gives about the probability that the user chooses the item among all.
    """
    if not model.item_values:
        return
    model.item_values.set_values(estimate_item_values(ItemStatistics(dataset)))
    sampling_rate = negative_count / max(dataset.in_training.sum(), 1)
    model.item_values.logit_offset.assign(math.log(sampling_rate) if negative_count else 0.0)


def get_item_values(model: ClickModel, catalog: Catalog) -> np.ndarray:
    """Returns the value of each item index of `catalog`, which may extend that of `model`.

    The model must have item values.
    """
    assert model.item_values
    return apply_catalog_values(model.item_values.get_values(), catalog)


def apply_dated_values(
    values: np.ndarray, catalog: Catalog, items: np.ndarray, times: np.ndarray | None
) -> np.ndarray:
    """Returns the `values` of `items` `[B, C]`, or those of a dated item table as of `times` `[B]`.

    The table takes precedence where it has a value. Without `times`, that is its newest version.
    """
    if not catalog.value_timeline:
        return values
    item_times = np.nan if times is None else times[:, None]
    dated_values = catalog.value_timeline.look_up(items, item_times, np.nan)
    return np.where(np.isnan(dated_values), values, dated_values)


def compute_expected_values(
    model: ClickModel, logits: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Returns the click probabilities of the `logits` of `model` times the items' `values`."""
    assert model.item_values
    return model.item_values.compute_expected_values(tf.constant(logits), values).numpy()
