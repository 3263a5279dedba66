"""The ranking feature of what a target event on the candidate is worth."""

import keras
import numpy as np
import tensorflow as tf

from tfreq.data.examples.schema import Schema
from tfreq.features.aggregates import Aggregate
from tfreq.features.components import ItemTables
from tfreq.features.dated_features import ItemValueLookup
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.item_values import estimate_item_values
from tfreq.features.ranking_feature import Candidates, RankingFeature
from tfreq.features.request import RankingRequest
from tfreq.tensors.named_columns import ColumnBlocks

LOG_VALUE = Aggregate("item", "target", "value").name
# In the logarithm, a value is at least this fraction of the mean magnitude of all items' values.
MIN_RELATIVE_VALUE = 1e-3


class ValueFeatures(RankingFeature):
    """The logarithm of the candidate's value. Expected counts are multiplied by that value."""

    names = (LOG_VALUE,)

    def compute_tables(self, statistics: ItemStatistics) -> ItemTables:
        """Computes the table `values`, with the expected value of a target event on each item."""
        return {"values": estimate_item_values(statistics)}

    def build(self, schema: Schema, item_tables: ItemTables) -> None:
        """Creates the table of the estimated values, and that of the item table's, if any."""
        super().build(schema, item_tables)
        self._min_value = float(MIN_RELATIVE_VALUE * (np.abs(item_tables["values"]).mean() or 1))
        catalog = schema.catalog
        self._table_values = None if catalog.values is None else ItemValueLookup(catalog)

    @property
    def variables(self) -> list[keras.Variable]:
        """The tables of the estimates and of the item table, which an export must store."""
        return super().variables + (self._table_values.variables if self._table_values else [])

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Returns the logarithm of each candidate's value as of the request, `[B, C]`."""
        values = self.look_up_values(candidates.items, request.history.attribute_time)
        return {LOG_VALUE: tf.math.log(tf.maximum(values, self._min_value))}

    def look_up_values(self, items: tf.Tensor, time: tf.Tensor) -> tf.Tensor:
        """Returns the value of each of the item indices `items` `[B, C]`.

        The item table's value as of `time` `[B]` takes precedence over the estimate.
        """
        estimates = self.look_up("values", items)
        if not self._table_values:
            return estimates
        table_values, is_known = self._table_values.look_up(items, time)
        return table_values + estimates * tf.cast(~is_known, tf.float32)
