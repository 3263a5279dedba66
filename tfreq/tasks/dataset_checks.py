"""Checks that a dataset has something to learn from."""

import numpy as np

from tfreq.data.examples.samples import Dataset
from tfreq.data.inputs import CONTEXT
from tfreq.errors import TfreqError


def check_items_recur(dataset: Dataset) -> None:
    """Raises `TfreqError` if no training item occurs a second time, in any split.

    A second occurrence is another training event or target, or a validation or test target.
    """
    train_samples, *held_out_splits = dataset.splits.values()
    counts = np.bincount(train_samples.target, minlength=dataset.schema.catalog.size)
    counts = np.maximum(counts, dataset.popularity)
    if counts.max() < 2 and not any(counts[samples.target].any() for samples in held_out_splits):
        raise TfreqError(
            "No item of the training rows occurs twice, so nothing can be learned. Check "
            "that the item column holds items, and not the ids of events or order lines."
        )


def check_user_signal(dataset: Dataset, history_lengths: np.ndarray) -> None:
    """Raises `TfreqError` if all training histories are empty and there is no context feature."""
    if not history_lengths.any() and not dataset.schema.get_field_sizes(*CONTEXT.scopes):
        raise TfreqError(
            "No training sample has an earlier event of its user, so nothing can be learned "
            "about users. Check the user column. If each user's rows share one time, name what "
            "orders them with --column order=NAME, or set Source.ties = 'file'."
        )
