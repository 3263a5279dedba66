"""Reconstructs the requests that a server would have received at the times of a log's samples."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfreq.data.attributes import get_request_values
from tfreq.data.examples.samples import Samples, UserEvents, expand_ranges
from tfreq.data.inputs import HISTORY, IMPRESSIONS, NOW, OUTCOMES, TIMES, Input
from tfreq.data.log import Column, InteractionLog, RowRole
from tfreq.serving.requests import build_request_arrays, create_missing_input, create_missing_values
from tfreq.serving.signature import (
    MAX_REQUEST_ROWS,
    RECOMMEND_SIGNATURE,
    Servable,
    Signature,
    call_in_batches,
    merge_inputs,
)
from tfreq.utils.count_windows import MAX_IMPRESSION_COUNT

# The concatenated values of all samples, and the `[samples + 1]` offsets of each sample's values.
type RaggedValues = tuple[Column | np.ndarray, np.ndarray]
# The same for row indices into the log.
type RaggedRows = tuple[np.ndarray, np.ndarray]


class LogRequestBuilder:
    """Builds serving requests, which hold raw values, for the samples of a log.

    Args:
        log: The log with the raw values.
        histories: Its encoded events, which the samples point into.
        max_history_length: The maximum number of history events in a request. The newest are kept.
    """

    def __init__(
        self,
        log: InteractionLog,
        histories: UserEvents,
        max_history_length: int = HISTORY.max_length or 0,
    ) -> None:
        self._log = log
        self._histories = histories
        self._max_history_length = max_history_length
        self._event_rows = np.flatnonzero(log.get_role_mask(RowRole.HISTORY))
        self._impression_rows = np.flatnonzero(log.get_role_mask(RowRole.TARGET))
        is_static = {
            encoder.feature.name: encoder.is_static for encoder in histories.schema.encoders
        }
        self._feature_columns = {
            feature.name: get_request_values(log, feature, is_static[feature.name])
            for feature in log.features
            if feature.scope != "item"
        }
        self._get_value_table = functools.cache(self._build_value_table)

    def get_raw_values(
        self, samples: Samples, inputs: Sequence[Input]
    ) -> dict[Input, RaggedValues]:
        """Reads from the log the unencoded request `inputs` that represent `samples` in serving.

        Returns a ragged array per input: all samples' concatenated values, and their `[samples +
        1]` offsets. Inputs that the log lacks are omitted. An input with one value per candidate
        gets the value in the log row that the sample predicts. Only the newest `max_history_length`
        history events and `MAX_IMPRESSION_COUNT` impressions of a sample are read.
        """
        events = self._histories.events
        values_by_name: dict[str, RaggedValues] = {}
        indices, offsets = _select_newest(samples.start, samples.end, self._max_history_length)
        rows_by_list = {HISTORY.name: (self._event_rows[indices], offsets)}
        if (impressions := self._histories.impressions) and samples.impression_range is not None:
            start, end = samples.impression_range.T
            indices, offsets = _select_newest(start, end, MAX_IMPRESSION_COUNT)
            rows_by_list[IMPRESSIONS.name] = (self._impression_rows[indices], offsets)
            outcome_names = self._histories.schema.format_label_names(OUTCOMES.name)
            for label_index, name in enumerate(outcome_names):
                outcomes = impressions.outcomes[indices, label_index].astype("float32")
                values_by_name[name] = (outcomes, offsets)
        for name, (rows, offsets) in rows_by_list.items():
            values_by_name[name] = (Column(self._log.items, self._log.rows["item"][rows]), offsets)

        scalar_offsets = np.arange(len(samples) + 1)
        sample_rows = None if samples.row is None else (samples.row, scalar_offsets)
        if sample_rows is None and events.has_request_time and events.times is not None:
            values_by_name[NOW.name] = (events.times[samples.end], scalar_offsets)
        for spec in inputs:
            source_rows = sample_rows
            if spec.aligned_with in (HISTORY.name, IMPRESSIONS.name):
                source_rows = rows_by_list.get(spec.aligned_with)
            if source_rows and (values := self._read_column(spec, source_rows)):
                values_by_name[spec.name] = values
        if samples.request_time is not None:
            values_by_name[NOW.name] = (samples.request_time, scalar_offsets)
        return {spec: values_by_name[spec.name] for spec in inputs if spec.name in values_by_name}

    def iterate_recommendations(
        self, servable: Servable, samples: Samples, options: Mapping[Input, int]
    ) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Runs the serving signature `recommend` on requests rebuilt from the log's `samples`.

        Each batch has samples of similar history length.

        Args:
            servable: The single model, or the two-stage retrieval and ranking pair, to call.
            samples: The samples to build requests for.
            options: The value of each request option, such as `k`, for all samples.

        Yields:
            The indices of a batch's samples, and the outputs for them.
        """
        has_impressions = samples.impression_range is not None
        optional_groups = [
            group for group in servable.optional_groups if has_impressions or TIMES in group
        ]
        inputs = merge_inputs(servable.required_inputs, *optional_groups)
        function = servable.trace(
            Signature(servable.signature_functions[RECOMMEND_SIGNATURE], (*inputs, *options))
        )
        order = np.argsort(samples.lengths, kind="stable")
        for start in range(0, len(samples), MAX_REQUEST_ROWS):
            indices = order[start : start + MAX_REQUEST_ROWS]
            arrays = self._build_arrays(samples[indices], inputs)
            for spec, value in options.items():
                arrays[spec.name] = np.full(len(indices), value, spec.dtype)
            yield indices, call_in_batches(function, arrays)

    def _read_column(self, spec: Input, source_rows: RaggedRows) -> RaggedValues | None:
        """Returns the log's feature values or timestamps for the request input `spec`.

        `source_rows` is a pair of log row indices and each sample's offsets into them. Returns the
        values in those log rows with the same offsets, or None if the log has no such column. For
        the input `times`, it also returns None if the encoded events have no request times.
        """
        rows, offsets = source_rows
        if spec.feature and (column := self._feature_columns.get(spec.feature.name)):
            return Column(column.values, column.codes[rows]), offsets
        has_times = (
            self._histories.events.has_request_time if spec == TIMES else "time" in self._log.rows
        )
        if spec.dtype == "float64" and has_times:
            return self._log.rows["time"][rows], offsets
        return None

    def _build_arrays(self, samples: Samples, inputs: Sequence[Input]) -> dict[str, np.ndarray]:
        """Builds one serving request for `samples`: a padded array of raw values per input name.

        An input that the log has no column for is filled with its missing value.
        """
        ragged_values = self.get_raw_values(samples, inputs)
        arrays: dict[str, np.ndarray] = {}
        for spec in inputs:
            if spec not in ragged_values:
                arrays[spec.name] = create_missing_input(spec, arrays, len(samples))
                continue
            values, offsets = ragged_values[spec]
            if isinstance(values, Column):
                values = self._get_value_table(spec)[values.codes]
            if spec.aligned_with or spec.holds_items:
                values = _pad_ragged_values(values, offsets, spec)
            arrays[spec.name] = values
        return arrays

    def _build_value_table(self, spec: Input) -> np.ndarray:
        """Returns an array that decodes a dictionary-encoded log column into request values.

        The column is the feature of the input `spec`, or the item ids if `spec` has no feature.
        Entry i is the value of code i, and an extra last entry is the missing value.
        """
        if not spec.feature:
            return np.append(self._log.items.to_numpy(zero_copy_only=False), "")
        values = [*self._feature_columns[spec.feature.name].values.to_pylist(), ""]
        unaligned_spec = Input.from_feature(spec.feature, None, spec.name)
        return build_request_arrays([unaligned_spec], {spec.name: values})[spec.name]


def _select_newest(start: np.ndarray, end: np.ndarray, length: int) -> RaggedRows:
    """Returns the last `length` indices of each range `[start, end)`, as a ragged array.

    That is a pair of the concatenated indices and each range's offset into them, `[ranges + 1]`. A
    shorter range contributes all of its indices.
    """
    start = np.maximum(start, end - length)
    return expand_ranges(start, end), np.append(0, np.cumsum(end - start))


def _pad_ragged_values(values: np.ndarray, offsets: np.ndarray, spec: Input) -> np.ndarray:
    """Converts ragged `values` into a dense `[samples, max length, ...]` array.

    Sample i has `values[offsets[i]:offsets[i + 1]]`, followed by the missing value of input `spec`.
    """
    lengths = np.diff(offsets)
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = create_missing_values((*mask.shape, *values.shape[1:]), spec)
    padded[mask] = values
    return padded
