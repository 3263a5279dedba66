"""The catalog: all items that a model knows, with their indices and attributes."""

import dataclasses
import functools

import numpy as np
import pyarrow as pa

from tfreq.data.timeline import VALUE_KEY, Timeline
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN


@dataclasses.dataclass(frozen=True)
class ItemVersions:
    """The dated columns of an item table, as timelines whose keys are item indices.

    They include versions from after the training cutoff, so every lookup needs a request's time.

    Attributes:
        ids: By feature name, the encoded attribute, `[versions, slots]`.
        numbers: The float32 values of each numeric attribute, and those of `Source.value` under
            `VALUE_KEY`. NaN is unknown.
        catalog_time: The rest of the catalog has read no later version. It is the time of the
            newest training row, or of the oldest held-out row if that is earlier.
    """

    ids: dict[str, Timeline]
    numbers: dict[str, Timeline]
    catalog_time: float

    @property
    def end_time(self) -> float:
        """The time of the newest version, or `catalog_time` if that is later."""
        timelines = [*self.ids.values(), *self.numbers.values()]
        return max(float(timeline.times.max(initial=self.catalog_time)) for timeline in timelines)


@dataclasses.dataclass(frozen=True)
class Catalog:
    """All items that a model knows, and their attributes.

    An *item index* is the item's position in `ids` plus the number of reserved ids.

    Attributes:
        ids: The raw item ids.
        num_embedded: This many items, the first ones, have a row of their own in the embedding
            table. The others use the row `UNKNOWN`, but keep their attributes.
        attributes: `[item indices, slots]`, the encoded item features.
        in_item_table: `[item indices]`, whether an item table has described the item. None if the
            model does not recommend items by their attributes alone.
        is_closed: Whether an id outside `ids` is never recommended. A run with an item table knows
            all items, so such an id is not an item.
        is_unverified: `[item indices]`, whether only a log that is being scored has the item. An
            export of a closed catalog does not recommend it, so `evaluate` and `predict` must not
            either. None if there is no such item. It is not stored.
        values: float32 `[item indices]`, the item table's column `Source.value`, with NaN where it
            is unknown. A dated column is read as of `ItemVersions.catalog_time`. None without one.
        versions: The versions of the attributes and of the value that an item table dates. For such
            an attribute, `attributes` has each item's first known value. None without such a table.
    """

    ids: pa.Array
    num_embedded: int
    attributes: np.ndarray
    in_item_table: np.ndarray | None = None
    is_closed: bool = False
    is_unverified: np.ndarray | None = None
    values: np.ndarray | None = None
    versions: ItemVersions | None = None

    @property
    def size(self) -> int:
        """The number of item indices, including those reserved for padding and the unknown item."""
        return len(self.attributes)

    @property
    def attribute_timelines(self) -> dict[str, Timeline]:
        """The timeline of the ids of each dated attribute, by feature name. It may be empty."""
        return self.versions.ids if self.versions else {}

    @property
    def value_timeline(self) -> Timeline | None:
        """The timeline of `values`, or None unless the item table dates them."""
        return self.versions.numbers.get(VALUE_KEY) if self.versions else None

    @property
    def num_embedding_rows(self) -> int:
        """The number of rows of the embedding table."""
        return NUM_RESERVED_IDS + self.num_embedded

    def has_embedding(self, item_indices: np.ndarray) -> np.ndarray:
        """Returns whether each item has a row of its own in the embedding table.

        The reserved indices, for padding and the unknown item, also give True.
        """
        return item_indices < self.num_embedding_rows

    @functools.cached_property
    def is_recommendable(self) -> np.ndarray:
        """`[item indices]`: whether retrieval may return the item.

        An item without an embedding must be in an item table. Attributes from the log's rows are
        not enough, because the presence of an item in the held-out rows would leak the targets.
        """
        item_indices = np.arange(self.size)
        is_embedded = (item_indices >= NUM_RESERVED_IDS) & self.has_embedding(item_indices)
        return is_embedded if self.in_item_table is None else is_embedded | self.in_item_table

    @functools.cached_property
    def num_ranked(self) -> int:
        """The number of leading item indices that retrieval scores.

        It is the largest recommendable item index plus 1.
        """
        return int(np.flatnonzero(self.is_recommendable).max(initial=UNKNOWN)) + 1

    def gather_fields(self, item_indices: np.ndarray) -> np.ndarray:
        """Returns the model inputs of `item_indices`, as `[..., 1 + attribute columns]`.

        Column 0 is the item's index in the embedding table, or `UNKNOWN` if it has no embedding.
        The other columns are the ids of its attributes.
        """
        return self.all_fields.take(item_indices, axis=0)

    @functools.cached_property
    def all_fields(self) -> np.ndarray:
        """The model inputs of all items, as `[item indices, 1 + attribute columns]`.

        Column 0 is the item's index in the embedding table, or `UNKNOWN` if it has no embedding.
        The other columns are the ids of its attributes.
        """
        embedding_rows = np.arange(self.size, dtype="int32")
        embedding_rows[self.num_embedding_rows :] = UNKNOWN
        return np.column_stack([embedding_rows, self.attributes])

    def get_raw_ids(self, item_indices: np.ndarray) -> pa.Array:
        """Returns the original item ids of `item_indices`, which must not be reserved indices."""
        return self.ids.take(item_indices - NUM_RESERVED_IDS)
