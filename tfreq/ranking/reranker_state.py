"""Everything that a run stores about its reranker."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from tfreq.features.components import ItemTables, compute_checked_tables
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.statistics_snapshot import StatisticsSnapshot, remap_item_rows
from tfreq.ranking.ranking_mlp import RankerWeights
from tfreq.ranking.reranker_spec import RerankerSpec

# A component's table is stored as `item_tables/COMPONENT/TABLE`.
_ITEM_TABLE_PREFIX = "item_tables/"


@dataclasses.dataclass(frozen=True)
class FeatureState:
    """What candidates and their features are computed from: all of a reranker but its ranker.

    Attributes:
        spec: The names of the features and generators.
        statistics: The item statistics of the rows that the network has trained on.
        item_tables: The tables that components computed from those rows, by component name.
    """

    spec: RerankerSpec
    statistics: StatisticsSnapshot
    item_tables: dict[str, ItemTables] = dataclasses.field(default_factory=dict)

    @classmethod
    def compute(
        cls,
        spec: RerankerSpec,
        item_statistics: ItemStatistics,
        previous: "FeatureState | None" = None,
    ) -> Self:
        """Computes the item statistics and the per-item tables that the reranker of `spec` reads.

        They come from the training events of the dataset of `item_statistics`. If `previous`, an
        earlier result of this method, is given, the time-decayed item counts are rescaled to its
        typical magnitude, on which the ranker was fitted.
        """
        previous_statistics = previous.statistics if previous else None
        statistics = StatisticsSnapshot.from_statistics(item_statistics, previous_statistics)
        item_tables = {
            name: compute_checked_tables(component, item_statistics)
            for name, component in spec.create_components(item_statistics.dataset.schema).items()
            if component.has_item_tables
        }
        return cls(spec, statistics, item_tables)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restores a reranker's feature names, item statistics and per-item tables from `arrays`.

        `arrays` has the contents of the saved reranker file, `memory.npz`. Other keys are ignored.
        """
        item_tables: dict[str, ItemTables] = {}
        for key in arrays:
            if key.startswith(_ITEM_TABLE_PREFIX):
                component_name, table_name = key.removeprefix(_ITEM_TABLE_PREFIX).split("/", 1)
                item_tables.setdefault(component_name, {})[table_name] = arrays[key]
        spec = RerankerSpec.from_arrays(arrays)
        return cls(spec, StatisticsSnapshot.from_arrays(arrays), item_tables)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the feature names, item statistics and item tables as named arrays to save."""
        arrays = self.spec.to_arrays() | self.statistics.to_arrays()
        for component_name, tables in self.item_tables.items():
            for table_name, table in tables.items():
                arrays[f"{_ITEM_TABLE_PREFIX}{component_name}/{table_name}"] = table
        return arrays

    def remap_items(self, index_map: np.ndarray, item_count: int) -> "FeatureState":
        """Returns the statistics and per-item tables re-indexed for a catalog of `item_count`.

        Item `i` becomes `index_map[i]`, also in tables whose values are item indices. All other
        items get the rows of the unknown item.
        """
        item_tables: dict[str, ItemTables] = {}
        for component_name, tables in self.item_tables.items():
            item_tables[component_name] = {}
            for table_name, table in tables.items():
                has_item_indices = table.dtype == np.int32
                values = index_map[table].astype("int32") if has_item_indices else table
                remapped = remap_item_rows(values, index_map, item_count)
                item_tables[component_name][table_name] = remapped
        statistics = self.statistics.remap_items(index_map, item_count)
        return FeatureState(self.spec, statistics, item_tables)


@dataclasses.dataclass(frozen=True)
class RerankerState:
    """A fitted reranker, as plain arrays and names.

    Attributes:
        features: What its candidates and their features are computed from.
        ranker_weights: The ranker's weights. They were fitted on validation rows, which neither the
            network nor the statistics had seen.
    """

    features: FeatureState
    ranker_weights: RankerWeights

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restores a fitted reranker from `arrays`, the contents of its saved file `memory.npz`.

        Raises `TfreqError` if a custom feature or generator class of the run cannot be loaded.
        """
        features = FeatureState.from_arrays(arrays)
        features.spec.check_classes()
        return cls(features, RankerWeights.from_arrays(arrays))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the reranker's feature names, item tables and weights as named arrays to save."""
        return self.features.to_arrays() | self.ranker_weights.to_arrays()

    def drop_tables(self) -> "RerankerState":
        """Returns a copy of the reranker's state without its per-item tables, to save memory.

        It keeps the feature names, the ranker's weights, and the typical magnitude of the
        time-decayed item counts. Retraining computes the tables again.
        """
        features = FeatureState(self.features.spec, self.features.statistics.drop_tables())
        return RerankerState(features, self.ranker_weights)

    def count_events(self) -> float:
        """Returns the number of events that the statistics were computed from."""
        return self.features.statistics.count_events()

    def remap_items(self, index_map: np.ndarray, item_count: int) -> "RerankerState":
        """Returns the same reranker for a catalog of `item_count` item indices.

        Item `i` has the index `index_map[i]` there. All other items get the rows of `UNKNOWN`.
        """
        return RerankerState(self.features.remap_items(index_map, item_count), self.ranker_weights)
