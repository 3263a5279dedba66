"""Ranking features from the candidate's dated attributes, as of the request's time."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.dated_attributes import get_value_timeline
from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.schema import Schema
from tfreq.data.timeline import Timeline
from tfreq.features.components import ItemTables
from tfreq.features.ranking_feature import HISTORY_GENERATOR, Candidates, RankingFeature
from tfreq.features.request import RankingRequest
from tfreq.features.statistics_snapshot import replace_oov_indices
from tfreq.tensors.named_columns import ColumnBlocks, NamedColumns
from tfreq.tensors.rowwise import replace_nan
from tfreq.tensors.timeline_table import TimelineTable
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN

NUMERIC_SUFFIXES = (
    "is_known",
    "log_level",
    "is_positive",
    "change_from_previous",
    "change_from_usual",
    "change_since_seen",
)
CATEGORICAL_SUFFIXES = ("is_known", "has_changed_since_seen")
# A categorical attribute with at most this many values gets an indicator for each.
MAX_INDICATOR_COUNT = 8
# Numbers are clipped to this magnitude, so that their sums and products are finite in float32.
MAX_MAGNITUDE = 1e18


class DatedAttributeFeatures(RankingFeature):
    """The level and the changes of each dated numeric or categorical attribute of the candidate.

    A numeric attribute is compared with the item's previous version, with its mean over time, and
    with its value at the user's newest event of the item. It has no names without such attributes.
    """

    def list_names(self, schema: Schema) -> tuple[str, ...]:
        """Returns the names `dated.<attribute>.<feature>` of all dated attributes of `schema`."""
        names: list[str] = []
        for encoder in _list_dated_encoders(schema):
            if encoder.feature.kind == "numeric":
                names += _format_names(encoder, NUMERIC_SUFFIXES)
                continue
            names += _format_names(encoder, CATEGORICAL_SUFFIXES)
            if len(encoder.vocabulary) <= MAX_INDICATOR_COUNT:
                names += _format_indicator_names(encoder)[: len(encoder.vocabulary)]
        return tuple(names)

    def build(self, schema: Schema, item_tables: ItemTables) -> None:
        """Creates the lookup tables of the versions of each dated attribute."""
        super().build(schema, item_tables)
        versions = schema.catalog.versions
        assert versions
        self._end_time = versions.end_time
        self._encoders = _list_dated_encoders(schema)
        self._timeline_tables = {}
        for encoder in self._encoders:
            name = encoder.feature.name
            timeline = versions.ids[name]
            if encoder.feature.kind == "numeric":
                timeline = _describe_numeric_versions(versions.numbers[name])
            self._timeline_tables[name] = TimelineTable(timeline)

    @property
    def variables(self) -> list[keras.Variable]:
        """The tables of all versions, which an export must store."""
        tables = self._timeline_tables.values()
        return [variable for table in tables for variable in table.variables]

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Computes the features `[B, C, n]` of each dated attribute, keyed by their n names.

        A request without a time reads the newest versions, and no change since the user's event.
        """
        history = request.history
        items = replace_oov_indices(candidates.items, self._item_count)
        history_items = replace_oov_indices(history.items, self._item_count)
        time, has_time = replace_nan(history.attribute_time[:, None])
        time += self._end_time * tf.cast(~has_time, tf.float64)
        is_timed = tf.cast(~tf.math.is_nan(history.times), tf.float32)
        features: dict[str | tuple[str, ...], tf.Tensor] = {}
        for encoder in self._encoders:
            table = self._timeline_tables[encoder.feature.name]
            versions = table.find_versions(items, time)
            current = table.gather_values(versions)
            at_events, _ = table.look_up(history_items, history.times)
            if encoder.feature.kind == "numeric":
                seen = _select_newest_event(candidates, at_events[..., :2] * is_timed[..., None])
                ages = tf.cast(time - table.gather_times(versions), tf.float32)
                features[_format_names(encoder, NUMERIC_SUFFIXES)] = _compute_numeric_features(
                    current, seen, ages
                )
            else:
                seen_ids = tf.cast(at_events, tf.float32) * is_timed[..., None]
                seen_ids = _select_newest_event(candidates, seen_ids)
                features |= _compute_categorical_features(encoder, current, seen_ids)
        return features


class ItemValueLookup:
    """The item table's column `Source.value` inside a graph, whether it is dated or not.

    Args:
        catalog: Its `values` must not be None.

    Attributes:
        variables: The tables that an export must store.
    """

    def __init__(self, catalog: Catalog) -> None:
        timeline = get_value_timeline(catalog)
        assert timeline
        self._item_count = catalog.size
        columns = np.column_stack([np.nan_to_num(timeline.values), ~np.isnan(timeline.values)])
        self._table = TimelineTable(dataclasses.replace(timeline, values=columns))
        self.variables = self._table.variables

    def look_up(self, items: tf.Tensor, time: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the values of `items` `[B, C]` as of `time` `[B]`, and a mask of the known ones.

        An unknown value is 0. A `time` of NaN or None selects the newest versions.
        """
        items = replace_oov_indices(items, self._item_count)
        columns, _ = self._table.look_up(items, None if time is None else time[:, None])
        return columns[..., 0], columns[..., 1] > 0


def _list_dated_encoders(schema: Schema) -> list[FeatureEncoder]:
    """Lists the encoders of the dated item attributes that are numeric or categorical."""
    encoders = (encoder for encoder, _ in schema.iterate_dated_slots())
    return [encoder for encoder in encoders if encoder.feature.kind in ("numeric", "categorical")]


def _format_names(encoder: FeatureEncoder, suffixes: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the feature name `dated.<attribute>.<suffix>` for each of `suffixes`."""
    return tuple(f"dated.{encoder.feature.name}.{suffix}" for suffix in suffixes)


def _format_indicator_names(encoder: FeatureEncoder) -> tuple[str, ...]:
    """Returns the names of the indicators of the first `MAX_INDICATOR_COUNT` vocabulary entries."""
    suffixes = tuple(f"is_value_{index}" for index in range(MAX_INDICATOR_COUNT))
    return _format_names(encoder, suffixes)


def _describe_numeric_versions(timeline: Timeline) -> Timeline:
    """Returns `timeline` with five float32 columns for each version, which read no later version.

    They are the value, whether it is known, the previous value, the mean of the earlier values
    over time, and the seconds that this mean covers.
    """
    is_known = ~np.isnan(timeline.values)
    values = np.clip(np.nan_to_num(timeline.values), -MAX_MAGNITUDE, MAX_MAGNITUDE).astype(
        "float64"
    )
    ranks = np.arange(len(values)) - timeline.offsets[timeline.keys]
    follows_known_value = (ranks > 0) & np.roll(is_known, 1)
    previous_values = np.where(follows_known_value, np.roll(values, 1), values)
    previous_seconds = np.where(follows_known_value, timeline.times - np.roll(timeline.times, 1), 0)
    sums = np.column_stack([previous_values * previous_seconds, previous_seconds])
    # A prefix sum by doubling, because one `cumsum` would mix the rounding errors of all items.
    for exponent in range(timeline.search_step_count):
        versions = np.flatnonzero(ranks >= 2**exponent)
        sums[versions] += sums[versions - 2**exponent]
    integrals, seconds = sums.T
    means = np.divide(integrals, seconds, out=values.copy(), where=seconds > 0)
    columns = [values, is_known, previous_values, means, seconds]
    return dataclasses.replace(timeline, values=np.column_stack(columns).astype("float32"))


def _select_newest_event(candidates: Candidates, values: tf.Tensor) -> tf.Tensor:
    """Returns `values` `[B, W, n]` at the user's newest event of each candidate, or else zeros."""
    names = tuple(f"column_{index}" for index in range(values.shape[-1]))
    _, newest = candidates.sources.aggregate(HISTORY_GENERATOR, NamedColumns({names: values}))
    return newest.select(*names)


def _compute_numeric_features(current: tf.Tensor, seen: tf.Tensor, ages: tf.Tensor) -> tf.Tensor:
    """Computes the features `NUMERIC_SUFFIXES`, `[B, C, 6]`, which are 0 for an unknown value.

    Args:
        current: The columns of `_describe_numeric_versions` as of the request.
        seen: Their first two as of the user's newest event of the candidate.
        ages: `[B, C]`, the seconds from the current version's start to the request.
    """
    value, is_known, previous_value, earlier_mean, earlier_seconds = tf.unstack(current, 5, axis=-1)
    seen_value, was_known = tf.unstack(seen, 2, axis=-1)
    ages = tf.maximum(ages, 0.0)
    usual_value = earlier_mean + (value - earlier_mean) * (ages / (ages + earlier_seconds + 1e-6))
    columns = [
        is_known,
        tf.sign(value) * tf.math.log(1 + tf.abs(value)),
        tf.cast(value > 0, tf.float32),
        _compute_relative_change(value, previous_value),
        _compute_relative_change(value, usual_value),
        _compute_relative_change(value, seen_value) * was_known,
    ]
    return tf.stack(columns, axis=-1) * is_known[..., None]


def _compute_relative_change(value: tf.Tensor, reference: tf.Tensor) -> tf.Tensor:
    """Returns `value - reference`, divided by the mean of their magnitudes. It is from -2 to 2."""
    return 2 * (value - reference) / tf.maximum(tf.abs(value) + tf.abs(reference), 1e-12)


def _compute_categorical_features(
    encoder: FeatureEncoder, ids: tf.Tensor, seen_ids: tf.Tensor
) -> ColumnBlocks:
    """Computes the features `CATEGORICAL_SUFFIXES` and the indicators of an attribute's values.

    `ids` `[B, C, 1]` is the attribute as of the request, and the float32 `seen_ids` as of the
    user's newest event of the candidate. Both are 0 where there is no version.
    """
    is_known = ids > UNKNOWN
    differs = tf.abs(tf.cast(ids, tf.float32) - seen_ids) > 0.5
    has_changed = is_known & (seen_ids > UNKNOWN + 0.5) & differs
    indicator_ids = NUM_RESERVED_IDS + tf.range(MAX_INDICATOR_COUNT)
    return {
        _format_names(encoder, CATEGORICAL_SUFFIXES): tf.concat(
            [tf.cast(is_known, tf.float32), tf.cast(has_changed, tf.float32)], axis=-1
        ),
        _format_indicator_names(encoder): tf.cast(tf.equal(ids, indicator_ids), tf.float32),
    }
