"""All impressions of a log, clicked or not, from which count features are computed."""

import dataclasses

import numpy as np

from tfreq.data import hashing

PROPENSITY_ITERATION_COUNT = 10


@dataclasses.dataclass(frozen=True)
class ImpressionLog:
    """The impressions of a log, sorted by user and time.

    Attributes:
        items: `[n]`, the item indices.
        times: `[n]`, in seconds.
        outcomes: `[n, labels]`, 0 or 1, with the click first.
        features: `[n, features]`, an id for each counted feature that is not an item attribute.
        positions: `[n, slots]`, the ids of the features that give the display position.
        values: `[n]`, the column `Source.value` with NaN where it is blank, if the log has it.
    """

    items: np.ndarray
    times: np.ndarray
    outcomes: np.ndarray
    features: np.ndarray
    positions: np.ndarray
    values: np.ndarray | None = None

    def compute_position_weights(self, mask: np.ndarray) -> np.ndarray | None:
        """Returns the position-bias weight (propensity) of each impression that `mask` selects.

        With these weights, an item's click rate does not gain from its having been displayed at the
        top. The result is None if the log has no display positions.
        """
        if not self.positions.size:
            return None
        return estimate_position_propensities(
            self.positions[mask], self.items[mask], clicks=self.outcomes[mask, 0]
        )


def estimate_position_propensities(
    positions: np.ndarray, items: np.ndarray, clicks: np.ndarray
) -> np.ndarray:
    """Estimates the factor by which each impression's position changes its item's click rate.

    A click rate is modeled as the product of an item's attractiveness and a position's propensity,
    which are fitted alternately. Both have a prior of one click where one is expected, so that rare
    items and positions stay near 1.

    Args:
        positions: `[n, slots]`, the ids of the position features.
        items: `[n]`, the item indices.
        clicks: `[n]`, 0 or 1.

    Returns:
        `[n]`, with a mean of 1.
    """
    _, position_indices = np.unique(hashing.hash_columns(*positions.T), return_inverse=True)
    click_rate = clicks.mean()
    item_clicks = np.bincount(items, clicks)
    position_clicks = np.bincount(position_indices, clicks)
    propensities = np.ones(len(clicks))
    for _ in range(PROPENSITY_ITERATION_COUNT):
        expected_item_clicks = np.bincount(items, propensities) * click_rate
        attractiveness = (item_clicks + 1) / (expected_item_clicks + 1)
        expected_position_clicks = np.bincount(position_indices, attractiveness[items]) * click_rate
        propensities = ((position_clicks + 1) / (expected_position_clicks + 1))[position_indices]
    return propensities / propensities.mean()
