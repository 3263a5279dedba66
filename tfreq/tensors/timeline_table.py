"""As-of lookups in a timeline inside a graph, with operations that ONNX also has."""

import numpy as np
import tensorflow as tf

from tfreq.data.timeline import Timeline, search_versions
from tfreq.tensors.constant_tables import create_constant_table, gather_rows


class TimelineTable:
    """The versions of a `Timeline` as constant tables.

    Attributes:
        variables: The tables that an export must store.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._step_count = timeline.search_step_count
        self._offsets = create_constant_table(timeline.offsets, "int32")
        # Row 0 of both tables is for a key without a version, and version i has row i + 1. The
        # search may read one row past the last version.
        self._times = create_constant_table(np.pad(timeline.times, 1), "float64")
        zeros = np.zeros((1, *timeline.values.shape[1:]), timeline.values.dtype)
        values = np.concatenate([zeros, timeline.values])
        self._values = create_constant_table(values, values.dtype.name)
        self.variables = [self._offsets, self._times, self._values]

    def find_versions(self, keys: tf.Tensor, times: tf.Tensor | None) -> tf.Tensor:
        """Returns the table row of each key's newest version at or before its time, or 0.

        The float64 `times` are broadcast to the shape of `keys`. None or NaN selects the newest
        version.
        """
        start = gather_rows(self._offsets, keys)
        end = gather_rows(self._offsets, keys + 1)
        if times is not None:
            end = search_versions(
                start,
                end,
                self._step_count,
                lambda versions: self.gather_times(versions + 1) > times,
                lambda mask: tf.cast(mask, tf.int32),
            )
        return end * tf.cast(end > start, tf.int32)

    def gather_times(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns the time of the version in each of the table `rows`, or 0 for row 0."""
        return gather_rows(self._times, rows)

    def gather_values(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns the value of the version in each of the table `rows`, or zeros for row 0."""
        return gather_rows(self._values, rows)

    def look_up(self, keys: tf.Tensor, times: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the value of each of `keys` as of `times`, and a mask of those with a version.

        The others get zeros. The arguments are those of `find_versions`.
        """
        rows = self.find_versions(keys, times)
        return self.gather_values(rows), rows > 0
