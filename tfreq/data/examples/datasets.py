"""Builds the dataset of an encoded log whose rows have been assigned to splits."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tfreq.data import attributes
from tfreq.data.examples import histories
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.recent_samples import build_recent_samples
from tfreq.data.examples.samples import SPLIT_NAMES, Dataset, Samples
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.split_assigner import subsample_users
from tfreq.data.examples.splitters import SplitAssignment
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.inputs import CONTEXT
from tfreq.data.log import IS_TARGET, InteractionLog, RowRole, Split

# The fraction of repeats is measured on the users of about this many rows.
REPEAT_SAMPLE_ROW_COUNT = 2_000_000
# In that fraction, no user has more weight than the user at this quantile of the event counts.
REPEAT_WEIGHT_QUANTILE = 0.95


class ItemRowCounts(NamedTuple):
    """How many rows of a log have each item. The counts of partitions can be summed.

    Attributes:
        popularity: Among the clicks that training sees.
        vocabulary_rows: Among the rows that vocabularies are taken from.
        all_rows: Among all rows.
    """

    popularity: np.ndarray
    vocabulary_rows: np.ndarray
    all_rows: np.ndarray


def count_item_rows(
    log: InteractionLog, assignment: SplitAssignment, row_items: np.ndarray, item_count: int
) -> ItemRowCounts:
    """Counts three things per item: training clicks, vocabulary-fitting log rows, all log rows.

    `row_items` has the item index of each log row, below `item_count`. Without labels, every
    history event is a click. Training clicks exclude held-out clicks, unless training may read no
    log row at all.
    """
    is_click = log.rows["label"] > 0 if "label" in log.rows else log.get_role_mask(RowRole.HISTORY)
    visible_mask = assignment.train_visible_mask
    if visible_mask.any():
        is_click = is_click & visible_mask
    return ItemRowCounts(
        popularity=np.bincount(row_items[is_click], minlength=item_count),
        vocabulary_rows=np.bincount(row_items[assignment.vocabulary_mask], minlength=item_count),
        all_rows=np.bincount(row_items, minlength=item_count),
    )


def build_dataset(
    encoded: EncodedLog,
    assignment: SplitAssignment,
    trained_rows: TrainedRows,
    max_eval_samples: int,
) -> Dataset:
    """Builds a `Dataset`: the training, validation and test samples, and per-item statistics.

    `assignment` has each log row's split. `trained_rows`, the record of the log rows that the model
    trains on, is stored in the result.

    Args:
        max_eval_samples: A larger validation or test split is subsampled by user.
    """
    log = encoded.log
    schema = encoded.schema
    summary = build_summary(log, assignment, schema)
    has_context = bool(schema.get_field_sizes(*CONTEXT.scopes))
    splits = {Split.TRAIN: _build_training_samples(encoded, assignment, keep_rows=has_context)}
    for split in Split.VALID, Split.TEST:
        row_mask = assignment.splits == split
        row_count = int(row_mask.sum())
        if row_count > max_eval_samples:
            row_mask = subsample_users(log.rows["user"], row_mask, max_eval_samples)
            summary.append(format_subsampling_note(split, int(row_mask.sum()), row_count))
        keep_rows = split == Split.TEST or has_context
        splits[split] = encoded.build_samples(row_mask, keep_rows)
    item_counts = count_item_rows(log, assignment, encoded.item_indices, schema.catalog.size)
    test_start_time = find_test_start_time(log, assignment)
    return Dataset(
        schema=schema,
        events=encoded.events,
        events_end=encoded.events_end,
        impressions=encoded.impressions,
        splits=splits,
        popularity=item_counts.popularity,
        in_training=item_counts.vocabulary_rows > 0,
        in_log=item_counts.all_rows > 0,
        repeat_fraction=_compute_repeat_fraction(encoded, assignment),
        train_event_mask=_compute_event_visibility(encoded, assignment),
        train_impression_mask=_compute_impression_visibility(encoded, assignment),
        trained_rows=trained_rows,
        test_start_time=test_start_time,
        recent_samples=build_recent_samples(encoded, assignment, test_start_time),
        summary=summary,
    )


def replace_users(dataset: Dataset, encoded: EncodedLog, assignment: SplitAssignment) -> Dataset:
    """Returns a copy of `dataset` with the events and training samples of `encoded`.

    `encoded` holds another subset of the same log's users. The copy has no validation or test
    split, and keeps the schema and the statistics of the whole log.
    """
    return dataclasses.replace(
        dataset,
        events=encoded.events,
        events_end=encoded.events_end,
        impressions=encoded.impressions,
        splits={Split.TRAIN: _build_training_samples(encoded, assignment, keep_rows=False)},
        recent_samples=None,
        train_event_mask=_compute_event_visibility(encoded, assignment),
        train_impression_mask=_compute_impression_visibility(encoded, assignment),
    )


def compute_attribute_unavailable_mask(
    log: InteractionLog, schema: Schema, vocabulary_mask: np.ndarray
) -> np.ndarray | None:
    """Returns a mask of the log rows whose item attributes are masked against label leakage.

    It concerns attributes that vary within an item in over 1% of the labeled training rows, or
    whose missing rate differs between clicks and non-clicks. A log row may read those only from an
    earlier row. `vocabulary_mask` selects the rows that vocabularies are fitted on. The result is
    None if the items have no such attribute.
    """
    names = {
        encoder.feature.name for encoder in schema.get_encoders("item") if not encoder.is_static
    }
    masks = []
    for feature in log.features:
        if feature.name in names and attributes.is_row_attribute(log, feature):
            first_rows = attributes.find_first_rows(log, feature, vocabulary_mask)
            masks.append(attributes.compute_unavailable_mask(log, feature, first_rows))
    return np.logical_or.reduce(masks) if masks else None


def find_test_start_time(log: InteractionLog, assignment: SplitAssignment) -> float | None:
    """Returns the time of the oldest test row, or None without timestamps or test rows."""
    is_test = assignment.splits == Split.TEST
    if "time" not in log.rows or not is_test.any():
        return None
    return float(log.rows["time"][is_test].min())


def build_summary(log: InteractionLog, assignment: SplitAssignment, schema: Schema) -> list[str]:
    """Returns text lines on the rows read and dropped, the split, and label-leaking features.

    Checkpoints store them as part of the dataset's identity, so their wording is fixed.
    """
    attribute_notes = [
        f"{encoder.feature.name} differs between clicked and other rows of one "
        f"{encoder.feature.scope}, so a sample reads it only from earlier rows"
        for encoder in schema.encoders
        if not encoder.is_static
    ]
    return [*log.describe(), *assignment.summary, *attribute_notes]


def format_subsampling_note(split: Split, scored_count: int, total_count: int) -> str:
    """Returns the summary line for a held-out split of which only a subset is scored."""
    return f"Scoring {scored_count:,} of {total_count:,} {SPLIT_NAMES[split]} samples"


def _build_training_samples(
    encoded: EncodedLog, assignment: SplitAssignment, keep_rows: bool
) -> Samples:
    """Builds the training samples, and flags those whose item attributes could leak the label.

    With `assignment.train_from_window`, each history starts at its user's first training target.
    That flag is set by a leave-one-out split with a `window`. `keep_rows` stores each sample's log
    row index in `Samples.row`. An attribute is suspected of label leakage if it varies within an
    item in over 1% of the labeled training rows, or if its missing rate differs between clicks and
    non-clicks.
    """
    row_mask = assignment.splits == Split.TRAIN
    samples = encoded.build_samples(row_mask, keep_rows)
    if assignment.train_from_window:
        first_sample_of_user = np.searchsorted(samples.user, samples.user)
        samples.start[:] = samples.end[first_sample_of_user]
    unavailable_mask = compute_attribute_unavailable_mask(
        encoded.log, encoded.schema, assignment.vocabulary_mask
    )
    if unavailable_mask is None:
        return samples
    return dataclasses.replace(samples, attributes_unavailable=unavailable_mask[row_mask])


def _compute_event_visibility(encoded: EncodedLog, assignment: SplitAssignment) -> np.ndarray:
    """Returns a mask over the history events: True if training may read the event's item id.

    It is False for held-out events, and for copies of held-out clicks in the histories of
    pre-joined examples (rows that come with their own history).
    """
    is_visible = assignment.train_visible_mask[encoded.is_event]
    if "window" in encoded.log.rows:
        is_visible &= ~histories.find_held_out_clicks(encoded.log, assignment.held_out_mask)
    return is_visible


def _compute_impression_visibility(
    encoded: EncodedLog, assignment: SplitAssignment
) -> np.ndarray | None:
    """Returns a mask over the impressions: True if training may read the impression.

    It is False for validation and test targets, and for other log rows that vocabularies are not
    fitted on. The result is None without impressions.
    """
    if not encoded.impressions:
        return None
    return assignment.train_visible_mask[encoded.log.get_role_mask(RowRole.TARGET)]


def _compute_repeat_fraction(encoded: EncodedLog, assignment: SplitAssignment) -> float:
    """Estimates the fraction of training events whose user had the item before.

    It is a weighted mean over users, who are subsampled to about `REPEAT_SAMPLE_ROW_COUNT` rows.

    A user's weight is their event count, capped at the `REPEAT_WEIGHT_QUANTILE` of all users'
    counts, so that a few heavy users cannot dominate the result. Repeats at the same timestamp do
    not count. Under `Source.target`, only targets are counted, and a purchase of an item that was
    viewed earlier is a repeat.
    """
    log = encoded.log
    users = log.rows["user"]
    row_mask = assignment.train_visible_mask & encoded.is_event
    row_mask &= ~histories.find_basket_duplicates(log, encoded.is_event)
    if log.decisions.get("row_pairs") == "types":
        row_mask &= log.get_role_mask(RowRole.TARGET)  # the second row of one event is no repeat
    user_stride = len(users) // REPEAT_SAMPLE_ROW_COUNT + 1
    row_mask &= users % user_stride == 0
    if not log.restrict_to_targets(row_mask).any():
        return 0.0
    user_item_pairs = users[row_mask].astype("int64") << 32 | encoded.item_indices[row_mask]
    if IS_TARGET in log.rows:
        order = np.argsort(user_item_pairs, kind="stable")
        user_item_pairs = user_item_pairs[order]
        is_counted = log.rows[IS_TARGET][row_mask][order]
    else:
        user_item_pairs.sort()
        is_counted = np.ones(len(user_item_pairs), dtype=bool)
    counted_users = user_item_pairs[is_counted] >> 32
    event_counts = np.bincount(counted_users)
    is_repeat = np.append(False, user_item_pairs[1:] == user_item_pairs[:-1])
    repeat_counts = np.bincount(counted_users, is_repeat[is_counted])
    repeat_counts = repeat_counts[event_counts > 0]
    event_counts = event_counts[event_counts > 0]
    max_weight = np.quantile(event_counts, REPEAT_WEIGHT_QUANTILE, method="higher")
    weights = np.minimum(event_counts, max_weight)
    return float(np.average(repeat_counts / event_counts, weights=weights))
