"""Estimates what a target event on each item is worth, in the unit of the column `Source.value`."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.recency import compute_decay_weights
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.statistics_snapshot import extend_item_rows
from tfreq.features.training_events import read_whole_partition
from tfreq.utils.ids import NUM_RESERVED_IDS

# The half-life of a row's weight, as a fraction of the training period.
VALUE_HALF_LIFE = 0.1
# The weight of a row never falls below this, so that an item with only old rows keeps its value.
MIN_ROW_WEIGHT = 1e-9
# The global mean counts as at most this many rows of an item.
MAX_PRIOR_ROW_COUNT = 20.0


class _ValueRows(NamedTuple):
    """Rows of a log with values. `is_target` is a mask, or one flag for all of them."""

    items: np.ndarray
    times: np.ndarray | None
    values: np.ndarray
    is_target: np.ndarray | np.bool_


class _ValueSums:
    """Sums by item index over rows with a value, from which weighted means and variances follow.

    Attributes:
        weights, squared_weights: The sums of the rows' weights, and of their squares.
        values, squared_values: The weighted sums of the rows' values, and of their squares.
    """

    def __init__(self, item_count: int) -> None:
        self.weights = np.zeros(item_count)
        self.squared_weights = np.zeros(item_count)
        self.values = np.zeros(item_count)
        self.squared_values = np.zeros(item_count)

    def add_rows(self, items: np.ndarray, values: np.ndarray, weights: np.ndarray) -> None:
        """Adds rows to the sums. The three arrays have one entry for each row."""
        item_count = len(self.weights)
        self.weights += np.bincount(items, weights, item_count)
        self.squared_weights += np.bincount(items, weights**2, item_count)
        self.values += np.bincount(items, weights * values, item_count)
        self.squared_values += np.bincount(items, weights * values * values, item_count)

    @property
    def means(self) -> np.ndarray:
        """The weighted mean value of each item, or 0 if it has no row."""
        return _divide_or_zero(self.values, self.weights)

    @property
    def effective_row_counts(self) -> np.ndarray:
        """For each item, the number of equally weighted rows that give as precise a mean."""
        return _divide_or_zero(self.weights**2, self.squared_weights)


def estimate_item_values(statistics: ItemStatistics) -> np.ndarray:
    """Returns the expected value of a target event on each item, as float32 `[item indices]`.

    It is the recency-weighted mean over the item's target rows that have a value. That is shrunk to
    the mean of its other rows, such as views with a price, and then to the mean of all target rows.
    A value from the item table takes precedence. If nothing has a value, all items get 1.
    """
    target_sums, other_sums = _sum_values(statistics)
    if not target_sums.weights.any():
        target_sums = other_sums
        other_sums = _ValueSums(statistics.item_count)
    estimates = np.ones(statistics.item_count)
    if target_sums.weights.any():
        estimates = _shrink_means(target_sums, other_sums)
    return apply_catalog_values(estimates, statistics.dataset.schema.catalog)


def apply_catalog_values(estimates: np.ndarray, catalog: Catalog) -> np.ndarray:
    """Returns float32 `[item indices]`: each item's value in the item table, or else its estimate.

    Items that `catalog` has gained since the `estimates` were computed get the unknown item's.
    """
    values = extend_item_rows(estimates, catalog.size).astype("float32")
    if catalog.values is None:
        return values
    return np.where(np.isfinite(catalog.values), catalog.values, values)


def _sum_values(statistics: ItemStatistics) -> tuple[_ValueSums, _ValueSums]:
    """Returns the recency-weighted sums over the target rows, and over the other rows."""
    target_sums = _ValueSums(statistics.item_count)
    other_sums = _ValueSums(statistics.item_count)
    if statistics.dataset.events.values is None:
        return target_sums, other_sums
    period = statistics.recency_period
    for rows in itertools.chain(_iterate_events(statistics), _iterate_non_clicks(statistics)):
        weights = np.ones(len(rows.items))
        if period and rows.times is not None:
            weights = compute_decay_weights(rows.times, period, VALUE_HALF_LIFE)
            weights = np.maximum(weights, MIN_ROW_WEIGHT)
        has_value = np.isfinite(rows.values)
        is_target = has_value & rows.is_target
        # A column of revenue is 0 for a view, which says nothing about the value of a purchase.
        is_other = has_value & ~rows.is_target & (rows.values != 0)
        for sums, mask in (target_sums, is_target), (other_sums, is_other):
            sums.add_rows(rows.items[mask], rows.values[mask], weights[mask])
    return target_sums, other_sums


def _iterate_events(statistics: ItemStatistics) -> Iterator[_ValueRows]:
    """Yields the events of `statistics`, in chunks. The log must have values."""
    for events in statistics.iterate_events():
        assert events.values is not None
        is_target = np.True_ if events.is_target is None else events.is_target
        yield _ValueRows(events.items, events.times, events.values, is_target)


def _iterate_non_clicks(statistics: ItemStatistics) -> Iterator[_ValueRows]:
    """Yields each partition's unclicked training impressions before `statistics.end_time`.

    They are no events, but they have the price of an item that nobody has clicked yet.
    """
    dataset = statistics.dataset
    if dataset.impressions is None or dataset.impressions.values is None:
        return
    for index in range(dataset.partition_count):
        partition = read_whole_partition(dataset, index)
        impressions = partition.impressions
        assert impressions is not None
        assert impressions.values is not None
        mask = partition.train_impression_mask & (impressions.outcomes[:, 0] == 0)
        if statistics.end_time is not None:
            mask &= impressions.times < statistics.end_time
        yield _ValueRows(
            impressions.items[mask], impressions.times[mask], impressions.values[mask], np.False_
        )


def _shrink_means(target_sums: _ValueSums, other_sums: _ValueSums) -> np.ndarray:
    """Returns each item's mean target value, shrunk to its other rows and to the global mean.

    An item's other rows count as at most one target row at the end of the training period.
    """
    global_mean = target_sums.values.sum() / target_sums.weights.sum()
    other_scale = _compute_other_scale(target_sums, other_sums)
    other_weights = np.minimum(other_sums.weights, 1) * (other_scale > 0)
    means = _divide_or_zero(
        target_sums.values + other_weights * other_scale * other_sums.means,
        target_sums.weights + other_weights,
    )
    row_counts = target_sums.effective_row_counts + (other_weights > 0)
    row_counts[:NUM_RESERVED_IDS] = 0
    reliabilities = _divide_or_zero(row_counts, row_counts + _estimate_prior_row_count(target_sums))
    return global_mean + reliabilities * (means - global_mean)


def _compute_other_scale(target_sums: _ValueSums, other_sums: _ValueSums) -> float:
    """Returns the factor that converts the value of an item's other rows to that of its targets.

    It is about 1 for a price. It is 0 if no item has both kinds of rows, or if their signs differ.
    """
    has_both = (target_sums.weights > 0) & (other_sums.weights > 0)
    other_total = other_sums.means[has_both].sum()
    return max(target_sums.means[has_both].sum() / other_total, 0.0) if other_total else 0.0


def _estimate_prior_row_count(sums: _ValueSums) -> float:
    """Returns how many rows of an item the global mean counts as, by the method of moments.

    It is the variance within items divided by the variance between them, so a fixed price is not
    shrunk, and a noisy amount is. It is 1 if no item has several rows.
    """
    has_rows = sums.weights > 0
    row_counts = sums.effective_row_counts[has_rows]
    means = sums.means[has_rows]
    degrees_of_freedom = np.sum(row_counts - 1)
    if degrees_of_freedom < 1:
        return 1.0
    variances = np.maximum(sums.squared_values[has_rows] / sums.weights[has_rows] - means**2, 0)
    within_variance = np.sum(row_counts * variances) / degrees_of_freedom
    between_variance = means.var() - within_variance * np.mean(1 / row_counts)
    if between_variance * MAX_PRIOR_ROW_COUNT <= within_variance:
        return MAX_PRIOR_ROW_COUNT
    return float(within_variance / between_variance)


def _divide_or_zero(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Returns `numerators / denominators`, with 0 where the denominator is not positive."""
    return np.divide(
        numerators, denominators, out=np.zeros(len(numerators)), where=denominators > 0
    )
