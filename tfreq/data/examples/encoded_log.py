"""A log in the ids of a schema. Any of its rows can become a sample; nothing here splits it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from tfreq.data import attributes
from tfreq.data.examples import histories
from tfreq.data.examples.impression_log import ImpressionLog
from tfreq.data.examples.samples import CHUNK_EVENT_COUNT, Events, Samples, UserEvents
from tfreq.data.examples.schema import Schema, concat_feature_ids
from tfreq.data.examples.schema_fitting import extend_schema
from tfreq.data.features import COUNT_FEATURE_SCOPES, Scope
from tfreq.data.id_normalization import resolve_id_aliases
from tfreq.data.inputs import FEATURE_GROUPS, HISTORY, TRAINING_ONLY_SCOPES, get_aligned_groups
from tfreq.data.log import IS_TARGET, VALUE, Column, InteractionLog, RowRole
from tfreq.data.vocabulary import lookup_ids
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN


@dataclasses.dataclass(frozen=True)
class EncodedLog(UserEvents):
    """A log with its encoded events, and with the item index and the history of each row.

    Attributes:
        item_indices: `[rows]`, the item indices.
        is_event: `[rows]`, whether the row enters histories.
        start, end: `[rows]`, the range of the row's history in `events`.
    """

    log: InteractionLog
    item_indices: np.ndarray
    is_event: np.ndarray
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def from_log(cls, log: InteractionLog, schema: Schema, align_ids: bool = False) -> Self:
        """Converts the item ids and feature values of `log` to the integer ids of `schema`.

        It also computes the range of events that is each row's history.

        Args:
            align_ids: Whether to first rewrite item ids that the schema has in another format.
        """
        item_indices = lookup_ids(log.items, schema.catalog.ids)
        if align_ids and (item_indices == UNKNOWN).any():
            return cls.from_log(align_item_ids(schema, log), schema)
        row_items = item_indices[log.rows["item"]]
        is_event = log.get_role_mask(RowRole.HISTORY)
        event_counts = np.bincount(log.rows["user"][is_event], minlength=len(log.users))
        start, end = histories.compute_history_ranges(log, is_event)
        return cls(
            schema=schema,
            events=_encode_events(log, schema, row_items, is_event),
            events_end=np.cumsum(event_counts),
            impressions=_encode_impressions(log, schema, row_items),
            log=log,
            item_indices=row_items,
            is_event=is_event,
            start=start,
            end=end,
        )

    @classmethod
    def encode_for_trained_model(
        cls, log: InteractionLog, schema: Schema, is_test: bool = True
    ) -> Self:
        """Encodes `log` for a trained model. New items get their attributes but no embedding.

        `is_test` says whether rows of the log are scored, so that later versions must not leak.
        """
        log = align_item_ids(schema, log)
        return cls.from_log(log, extend_schema(schema, log, is_test))

    def build_samples(self, row_mask: np.ndarray | None = None, keep_rows: bool = True) -> Samples:
        """Builds one sample (history range, target, features) per log row in `row_mask`.

        By default, it uses all rows that can be targets. `Samples.row` is each sample's log row
        index.

        Args:
            keep_rows: Whether to fill `Samples.row`.
        """
        log = self.log
        mask = log.get_role_mask(RowRole.TARGET) if row_mask is None else row_mask

        def select_column(name: str) -> np.ndarray | None:
            """Returns the log's column `name` at the samples' log rows, or None if absent."""
            return log.rows[name][mask] if name in log.rows else None

        scopes = {
            group.name: group.scopes
            for group in FEATURE_GROUPS
            if group.aligned_with != HISTORY.name
        }
        scopes |= {scope: (scope,) for scope in TRAINING_ONLY_SCOPES}
        features = {name: _encode_features(log, self.schema, scopes[name], mask) for name in scopes}
        keeps_times = self.impressions or self.schema.catalog.versions
        return Samples(
            user=log.rows["user"][mask],
            start=self.start[mask],
            end=self.end[mask],
            target=self.item_indices[mask],
            features=features,
            label=select_column("label"),
            weight=select_column("weight"),
            is_target=select_column(IS_TARGET),
            value=histories.compute_sample_values(log, mask),
            row=np.flatnonzero(mask) if keep_rows else None,
            impression_range=self._impression_ranges[mask] if self.impressions else None,
            time=select_column("time") if keeps_times else None,
            # Only prepared data has these columns, and stores them under these names.
            attributes_unavailable=select_column("first_sight"),
            key=select_column("key"),
            staleness=select_column("staleness"),
            snapshot_counts=select_column("counts"),
            realtime_counts=select_column("live"),
            negatives=select_column("negatives"),
        )

    def build_full_history_samples(self) -> Samples:
        """Returns each user's last sample, with its history extended to all the user's events.

        A user who has no log row that can be a target gets no sample.
        """
        samples = self.build_samples()
        last_samples = samples[np.flatnonzero(np.diff(samples.user, append=-1))]
        last_samples.end[:] = self.events_end[last_samples.user]
        return last_samples

    @functools.cached_property
    def _impression_ranges(self) -> np.ndarray:
        """`[rows, 2]`: for each row, the start and end index of its user's older impressions."""
        return np.column_stack(histories.compute_impression_ranges(self.log))


def align_item_ids(schema: Schema, log: InteractionLog) -> InteractionLog:
    """Returns `log` with aliases of item ids replaced by the ids in the catalog of `schema`.

    For example, `7.0` becomes `7` if the catalog has that form.
    """
    return dataclasses.replace(log, items=resolve_id_aliases(log.items, schema.catalog.ids))


def _encode_events(
    log: InteractionLog, schema: Schema, row_items: np.ndarray, is_event: np.ndarray
) -> Events:
    """Returns the item indices, feature ids and timestamps of the history events of `log`.

    `is_event` is the mask of those rows, and `row_items` has the item index of every row.
    """
    features = {
        group.name: _encode_features(log, schema, group.scopes, is_event)
        for group in get_aligned_groups(HISTORY.name)
    }
    times = log.rows.get("time")
    if times is not None and not is_event.all():
        times = times[is_event]
    has_request_time = times is not None and "use" not in log.rows
    items = row_items[is_event]
    return Events(
        items,
        features,
        times=times,
        has_request_time=has_request_time,
        is_target=log.rows[IS_TARGET][is_event] if IS_TARGET in log.rows else None,
        values=log.rows[VALUE][is_event] if VALUE in log.rows else None,
        weights=log.rows["weight"][is_event] if "weight" in log.rows else None,
        item_attributes=_gather_dated_attributes(schema, items, times),
    )


def _gather_dated_attributes(
    schema: Schema, items: np.ndarray, times: np.ndarray | None
) -> np.ndarray | None:
    """Returns the attribute ids `[n, slots]` of `items` as of `times`, or None if none is dated.

    Without `times`, it reads the newest versions. It works in chunks, to limit peak memory.
    """
    if not schema.catalog.attribute_timelines:
        return None
    attribute_ids = np.empty((len(items), schema.catalog.attributes.shape[1]), "int32")
    for start in range(0, len(items), CHUNK_EVENT_COUNT):
        chunk = slice(start, start + CHUNK_EVENT_COUNT)
        chunk_times = np.nan if times is None else times[chunk]
        attribute_ids[chunk] = schema.gather_attributes(items[chunk], chunk_times)
    return attribute_ids


def _encode_impressions(
    log: InteractionLog, schema: Schema, row_items: np.ndarray
) -> ImpressionLog | None:
    """Returns the item index, time, labels, count keys and position ids of each impression.

    Count features are computed from them. The result is None for a log without labels or times, and
    for pre-joined examples (rows that come with their own history), which do not record all
    impressions of a user. Count keys are the ids of the features by whose values impressions and
    clicks are counted.
    """
    if not {"label", "time"} <= log.rows.keys() or "window" in log.rows:
        return None
    row_mask = log.get_role_mask(RowRole.TARGET)
    selection = slice(None) if row_mask.all() else row_mask  # a slice makes no copy
    items = row_items[selection]
    times = log.rows["time"][selection]
    count_keys = []
    if (item_attributes := _gather_dated_attributes(schema, items, times)) is not None:
        slots = [slot for _, slot in schema.list_count_key_features("item")]
        count_keys.append(item_attributes[:, slots])
    for scope in COUNT_FEATURE_SCOPES[1:]:
        slots = [slot for _, slot in schema.list_count_key_features(scope)]
        count_keys.append(_encode_features(log, schema, (scope,), row_mask)[:, slots])
    auxiliary_labels = _encode_features(log, schema, ("label",), row_mask) == NUM_RESERVED_IDS
    return ImpressionLog(
        items=items,
        times=times,
        outcomes=np.column_stack([log.rows["label"][selection], auxiliary_labels]),
        features=np.column_stack(count_keys),
        positions=_encode_features(log, schema, ("position",), row_mask),
        values=log.rows[VALUE][selection] if VALUE in log.rows else None,
    )


def _encode_features(
    log: InteractionLog, schema: Schema, scopes: Sequence[Scope], row_mask: np.ndarray
) -> np.ndarray:
    """Returns the feature ids of the log rows in `row_mask`, as `[selected rows, id columns]`.

    It includes the features whose scope, such as `user`, is in `scopes`. A multi-valued feature has
    several columns.
    """
    features_by_name = {feature.name: feature for feature in log.features}
    feature_ids = []
    for encoder in schema.get_encoders(*scopes):
        feature = features_by_name[encoder.feature.name]
        values, codes = attributes.get_request_values(log, feature, encoder.is_static)
        feature_ids.append(encoder.encode(Column(values, codes[row_mask])))
    return concat_feature_ids(feature_ids, int(row_mask.sum()))
