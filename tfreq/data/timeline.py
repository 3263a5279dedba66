"""The versions of one value for each key, such as each item's price, and as-of lookups in them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

# The version index of a key that has no version at or before a time.
NO_VERSION = -1
# The name of the item table's column `Source.value` among the names of features, which lack spaces.
VALUE_KEY = "item value"


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Versions sorted by key and time. Each is valid from its time until the key's next version.

    Attributes:
        offsets: int32 `[keys + 1]`. Key i has the versions `[offsets[i], offsets[i + 1])`.
        times: float64 `[versions]`, in seconds. `-inf` marks a value that has no time.
        values: `[versions, ...]`. Consecutive versions of one key differ.
    """

    offsets: np.ndarray
    times: np.ndarray
    values: np.ndarray

    @classmethod
    def from_rows(
        cls, keys: np.ndarray, times: np.ndarray, values: np.ndarray, key_count: int
    ) -> "Timeline":
        """Sorts rows by key and time, and drops those that repeat the key's previous value.

        `keys` are below `key_count`. Of several rows with one key and time, the last is kept.
        """
        order = np.lexsort((times, keys))
        is_last = np.ones(len(order), dtype=bool)
        is_last[:-1] = (np.diff(keys[order]) != 0) | (times[order[1:]] != times[order[:-1]])
        order = order[is_last]
        earlier_values = values[order[:-1]]
        later_values = values[order[1:]]
        is_equal = earlier_values == later_values
        is_equal |= np.isnan(earlier_values) & np.isnan(later_values)
        is_repeat = is_equal.all(axis=tuple(range(1, values.ndim))) & (np.diff(keys[order]) == 0)
        order = np.delete(order, np.flatnonzero(is_repeat) + 1)
        offsets = np.searchsorted(keys[order], np.arange(key_count + 1))
        return cls(offsets.astype("int32"), times[order], values[order])

    @property
    def key_count(self) -> int:
        """The number of keys, including those without a version."""
        return len(self.offsets) - 1

    @property
    def version_counts(self) -> np.ndarray:
        """`[keys]`: the number of versions of each key."""
        return np.diff(self.offsets)

    @property
    def keys(self) -> np.ndarray:
        """`[versions]`: the key of each version."""
        return np.repeat(np.arange(self.key_count), self.version_counts)

    @functools.cached_property
    def search_step_count(self) -> int:
        """The number of steps in which a binary search covers the versions of any key."""
        return int(self.version_counts.max(initial=0)).bit_length()

    def find_versions(self, keys: np.ndarray, times: np.ndarray | float) -> np.ndarray:
        """Returns the index of each key's newest version at or before its time, or `NO_VERSION`.

        `times` is broadcast to the shape of `keys`. NaN selects the newest version.
        """
        start = self.offsets[keys]
        end = search_versions(
            start,
            self.offsets[keys + 1],
            self.search_step_count,
            lambda indices: self.times.take(indices, mode="clip") > times,
            lambda mask: mask.astype("int32"),
        )
        return np.where(end > start, end - 1, NO_VERSION)

    def look_up(self, keys: np.ndarray, times: np.ndarray | float, default: Any) -> np.ndarray:
        """Returns the value of each of `keys` as of its time, or `default` without a version."""
        versions = self.find_versions(keys, times)
        values = np.full((*versions.shape, *self.values.shape[1:]), default, self.values.dtype)
        has_version = versions != NO_VERSION
        values[has_version] = self.values[versions[has_version]]
        return values

    def select_versions(self, mask: np.ndarray) -> "Timeline":
        """Returns the timeline of the versions in `mask`."""
        return Timeline.from_rows(
            self.keys[mask], self.times[mask], self.values[mask], self.key_count
        )

    def remap_keys(self, new_keys: np.ndarray, key_count: int) -> "Timeline":
        """Returns the timeline in which key i has become `new_keys[i]`, of `key_count` keys."""
        return Timeline.from_rows(new_keys[self.keys], self.times, self.values, key_count)

    def replace_values(self, values: np.ndarray) -> "Timeline":
        """Returns the timeline with `values`, one for each version, and without repeats."""
        return Timeline.from_rows(self.keys, self.times, values, self.key_count)

    def merge(self, update: "Timeline") -> "Timeline":
        """Returns the versions of `update`, preceded by each key's older versions in `self`.

        Both have the same keys. From a key's first version in `update` on, `self` is ignored.
        """
        update_starts = np.append(update.times, np.inf)[update.offsets[:-1]]
        update_starts[update.version_counts == 0] = np.inf
        keys = self.keys
        is_kept = self.times < update_starts[keys]
        return Timeline.from_rows(
            np.concatenate([keys[is_kept], update.keys]),
            np.concatenate([self.times[is_kept], update.times]),
            np.concatenate([self.values[is_kept], update.values]),
            self.key_count,
        )

    def drop_oldest_versions(self, max_version_count: int) -> "Timeline":
        """Returns the timeline with at most `max_version_count` versions, but at least 1 a key.

        The keys with the most versions lose their oldest ones.
        """
        if len(self.times) <= max_version_count:
            return self
        ages = self.offsets[1:][self.keys] - 1 - np.arange(len(self.times))
        totals_by_age = np.cumsum(np.bincount(ages))
        max_count_per_key = np.searchsorted(totals_by_age, max_version_count, side="right")
        return self.select_versions(ages < max(max_count_per_key, 1))


def search_versions(
    start: Any,
    end: Any,
    step_count: int,
    is_later: Callable[[Any], Any],
    cast_to_int: Callable[[Any], Any],
) -> Any:
    """Returns the end of the versions in each range `[start, end)` that are not too late.

    It is a binary search of `step_count` steps without branches, on NumPy arrays or on tensors.

    Args:
        is_later: Maps version indices, which are at least 0 and at most `end`, to a mask of the
            versions that start after the time of their lookup.
        cast_to_int: Converts a mask to int32.
    """
    position = start
    for exponent in reversed(range(step_count)):
        stride = cast_to_int(position + 2**exponent <= end) * 2**exponent
        probe = position + stride - cast_to_int(stride > 0)
        position = position + stride * (1 - cast_to_int(is_later(probe)))
    return position


class VersionedColumn(NamedTuple):
    """A column of an item table as raw versions.

    Attributes:
        ids: The table's distinct item ids.
        values: The column's distinct raw values.
        timeline: Its keys are indices into `ids`, and its values are indices into `values`.
    """

    ids: pa.Array
    values: pa.Array
    timeline: Timeline

    @property
    def is_dated(self) -> bool:
        """Whether the versions have times. Otherwise each item has one, which is always valid."""
        return bool(np.isfinite(self.timeline.times).any())


def flatten_versioned_columns(columns: dict[str, VersionedColumn]) -> dict[str, Any]:
    """Returns the arrays of `columns` under the names `versions <field> <column>`, for storing."""
    arrays: dict[str, Any] = {}
    for name, (ids, values, timeline) in columns.items():
        fields = {
            "ids": ids,
            "values": values,
            "offsets": timeline.offsets,
            "times": timeline.times,
            "codes": timeline.values,
        }
        arrays |= {f"versions {field} {name}": array for field, array in fields.items()}
    return arrays


def pop_versioned_columns(arrays: dict[str, Any]) -> dict[str, VersionedColumn]:
    """Removes the output of `flatten_versioned_columns` from `arrays`, and returns the columns."""
    prefix = "versions ids "
    columns = {}
    for name in [key.removeprefix(prefix) for key in arrays if key.startswith(prefix)]:
        ids, values, offsets, times, codes = (
            arrays.pop(f"versions {field} {name}")
            for field in ("ids", "values", "offsets", "times", "codes")
        )
        columns[name] = VersionedColumn(ids, values, Timeline(offsets, times, codes))
    return columns
