"""Id dropout, which trains a network to score an item by its attributes, as for a new item."""

import numpy as np

from tfreq.data.examples.catalog import Catalog
from tfreq.tasks.batches import TrainingStep
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN

# At most this fraction of the training targets loses its id.
MAX_DROPPED_FRACTION = 0.1
# The maximum dropout rate of a single item.
MAX_ITEM_RATE = 0.5


class IdDropout:
    """Replaces the ids of random items by `UNKNOWN` for one step, as targets and as negatives.

    An item's rate falls with its number of events. A new item thus gets the scores of the rare
    items with its attributes, and not those of the popular ones, which it would displace.

    Args:
        catalog: Items without a known attribute keep their ids.
        popularity: For each item index, its number of training events.

    Attributes:
        is_enabled: Whether the catalog lists items that may be recommended without an embedding.
    """

    def __init__(self, catalog: Catalog, popularity: np.ndarray) -> None:
        self._catalog = catalog
        self.is_enabled = catalog.in_item_table is not None
        self._rates = _compute_dropout_rates(catalog, popularity) if self.is_enabled else None

    def get_fields(self, item_indices: np.ndarray, step: TrainingStep) -> np.ndarray:
        """Returns the items' embedding row and attribute ids `[..., F]`, after any id dropout.

        Random items, mostly rare ones, get the row `UNKNOWN`. They are the same ones throughout
        `step`.
        """
        fields = self._catalog.gather_fields(item_indices)
        if self._rates is None:
            return fields
        keys = step.index * len(self._rates) + item_indices.astype("int64").ravel()
        uniform = step.random.draw_uniform("new items", keys).reshape(item_indices.shape)
        fields[uniform < self._rates[item_indices], 0] = UNKNOWN
        return fields


def _compute_dropout_rates(catalog: Catalog, popularity: np.ndarray) -> np.ndarray:
    """Computes each embedded item's id dropout rate, inversely proportional to its `popularity`.

    It is at most `MAX_ITEM_RATE`, and 0 for an item without a known attribute.
    """
    counts = popularity[: catalog.num_embedding_rows]
    rates = MAX_DROPPED_FRACTION * counts[NUM_RESERVED_IDS:].mean() / np.maximum(counts, 1)
    has_attributes = np.any(catalog.attributes[: catalog.num_embedding_rows] > UNKNOWN, axis=1)
    return np.minimum(rates, MAX_ITEM_RATE) * has_attributes
