"""The settings of the click task."""

import dataclasses
from typing import Literal

from tfreq.utils.validation import (
    FractionBelowOne,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    validate_fields,
)


@dataclasses.dataclass(frozen=True)
class Click:
    """The negatives, the count features and the loss of the click task.

    A log with labels is used as it is. In a log of clicks alone, negatives are sampled from the
    items that were active at the time. They are resampled in each epoch, and fixed for evaluation.

    Args:
        negatives: How many negatives are sampled for each click.
        sampling: `'uniform'` gives each item the same probability. `'popularity'` samples an item
            in proportion to its clicks.
        coin_flip: Each click is either kept or replaced by one negative, as in FEDIN's protocol.
        unknown_rate: The fraction of ids that training replaces by the unknown id, so that the
            model learns to score ids that it has never seen.
        neighbour_weight: The weight of a skip-gram loss, which gives similar vectors to items that
            are close in histories. A model with count features is better without it, and omits it.
        whole_catalogue: Negatives are sampled from the items of any time, as in FEDIN's protocol.
            This always holds for a log without times.
        counters: On a log with labels and times, `'frozen'` gives the model the user's impressions
            and a snapshot of all users' counts from the end of training. With `'live'`, requests
            also have the items' real-time counts. `'none'` disables count features.
        cross_layers: The layers of a DCNv2 cross network in a model with count features.
        calibrate: Whether the probabilities are calibrated on the validation rows. A model with
            neither count features nor calibration is the papers' model, and uses GAUC for early
            stopping, as they do. Every other model uses AUC.
        retrieved_negatives: With `Run.negatives_from`, how many of the retriever's candidates are
            added to each click as hard negatives.
    """

    negatives: PositiveInt = 1
    sampling: Literal["uniform", "popularity"] = "uniform"
    coin_flip: bool = False
    unknown_rate: FractionBelowOne = 0.01
    neighbour_weight: NonNegativeFloat = 0.0
    whole_catalogue: bool = False
    counters: Literal["frozen", "live", "none"] = "frozen"
    cross_layers: NonNegativeInt = 2
    calibrate: bool = True
    retrieved_negatives: PositiveInt = 4

    @property
    def is_paper_model(self) -> bool:
        """Whether the settings give the click model as its paper published it.

        That is so if both impression and click count features and calibration are off.
        """
        return self.counters == "none" and not self.calibrate

    def __post_init__(self) -> None:
        """Validates the type and the range of every setting."""
        validate_fields(self)
