"""The statistics that vocabularies are fitted on. Those of different users can be merged."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfreq.data import attributes
from tfreq.data.features import Feature
from tfreq.data.log import MISSING, Column, InteractionLog


class ValueCounts(NamedTuple):
    """The distinct raw values of a feature, and how many vocabulary rows have each."""

    values: pa.Array
    counts: np.ndarray


class EarliestValues(NamedTuple):
    """One attribute's value for each item, from the item's earliest row.

    A vocabulary row takes precedence over any other row.

    Attributes:
        column: The values.
        from_vocabulary_row: `[items]`, whether the row is a vocabulary row.
        time: `[items]`, the row's time, or 0 in a log without times. It is infinite without a row.
    """

    column: Column
    from_vocabulary_row: np.ndarray
    time: np.ndarray


@dataclasses.dataclass(frozen=True)
class VocabularyStatistics:
    """All that a schema is fitted on. Counts are over the vocabulary rows of an assignment.

    Attributes:
        log: Gives the items, the features, and the columns of an item table. It needs no rows.
        item_counts: The number of rows of each item of `log`.
        value_counts: By name, for each feature that is no item attribute.
        earliest_values: By name, for each item attribute that is read from the log's rows.
        label_dependent_features: The names of the attributes that depend on their row's label.
    """

    log: InteractionLog
    item_counts: np.ndarray
    value_counts: dict[str, ValueCounts]
    earliest_values: dict[str, EarliestValues]
    label_dependent_features: set[str]

    def get_item_column(self, feature: Feature, is_static: bool) -> Column:
        """Returns each item's raw value of `feature`, from the item table or from one log row.

        That is the item's earliest row that vocabularies are fitted on, or else its earliest other
        row. Unless `is_static` (not suspected of label leakage), a value from such another row is
        replaced by `MISSING`.
        """
        earliest = self.earliest_values.get(feature.name)
        if earliest is None:
            return self.log.features[feature]
        if is_static:
            return earliest.column
        values, codes = earliest.column
        return Column(values, np.where(earliest.from_vocabulary_row, codes, np.int32(MISSING)))


def compute_vocabulary_statistics(
    log: InteractionLog, vocabulary_mask: np.ndarray
) -> VocabularyStatistics:
    """Counts the items and feature values in the rows of `vocabulary_mask`, to fit vocabularies.

    The result also has each item's earliest attribute values, preferring the log rows in the mask,
    and the names of the attributes suspected of label leakage: those that vary within a user or an
    item in over 1% of the labeled training rows, or whose missing rate differs between clicks and
    non-clicks.
    """
    user_counts = log.count_rows("user", vocabulary_mask)
    value_counts = {}
    earliest_values = {}
    label_dependent_features = set()
    for feature, column in log.features.items():
        if attributes.is_row_attribute(log, feature):
            first_rows = attributes.find_first_rows(log, feature, vocabulary_mask)
            if not attributes.is_static(log, feature, vocabulary_mask, first_rows):
                label_dependent_features.add(feature.name)
            if feature.scope == "item":
                earliest_values[feature.name] = _find_earliest_values(
                    log, feature, vocabulary_mask, first_rows
                )
            else:
                column = attributes.gather_values(log, feature, first_rows)
        if feature.scope == "user":
            value_counts[feature.name] = count_values(column, weights=user_counts)
        elif feature.scope != "item":
            selected = Column(column.values, column.codes[vocabulary_mask])
            value_counts[feature.name] = count_values(selected)
    item_counts = log.count_rows("item", vocabulary_mask)
    return VocabularyStatistics(
        log, item_counts, value_counts, earliest_values, label_dependent_features
    )


def count_values(column: Column, weights: np.ndarray | None = None) -> ValueCounts:
    """Counts each distinct value of `column`, with an optional weight for each entry."""
    counts = np.bincount(column.codes - MISSING, weights, minlength=len(column.values) + 1)
    return ValueCounts(column.values, counts[1:])


def _find_earliest_values(
    log: InteractionLog, feature: Feature, vocabulary_mask: np.ndarray, first_rows: np.ndarray
) -> EarliestValues:
    """Returns each item's value of `feature`, with the time and the kind of its source row.

    The source is the item's earliest row in `vocabulary_mask`, whose index `first_rows` has. If
    that is `MISSING`, it is the earliest other row, and `from_vocabulary_row` is False.
    """
    has_vocabulary_row = first_rows != MISSING
    other_rows = attributes.find_first_rows(log, feature, ~vocabulary_mask)
    rows = np.where(has_vocabulary_row, first_rows, other_rows)
    row_times = log.rows["time"][rows] if "time" in log.rows else 0
    times = np.where(rows == MISSING, np.inf, row_times)
    return EarliestValues(attributes.gather_values(log, feature, rows), has_vocabulary_row, times)
