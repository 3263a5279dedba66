"""Batch prediction with a click model: a probability for each row of a log, or each candidate."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.samples import Samples
from tfreq.data.id_normalization import resolve_id_aliases
from tfreq.data.inputs import CONTEXT
from tfreq.data.time_range import TimeHistogram, TimeRange, find_activity_end, find_time_range
from tfreq.data.vocabulary import lookup_ids
from tfreq.features.offline_count_inputs import OfflineCountInputBuilder
from tfreq.models import ClickModel
from tfreq.serving.batch_job import ChunkedInference, EncodedPartition, PredictionOptions
from tfreq.tasks.click.scoring import ClickPredictor
from tfreq.tasks.click.values import apply_dated_values, compute_expected_values, get_item_values
from tfreq.utils.ids import NUM_RESERVED_IDS


def predict_click_probabilities(
    trained: TrainedModel,
    partition: EncodedPartition,
    options: PredictionOptions,
    inference: ChunkedInference,
) -> Iterator[pa.Table]:
    """Yields tables of `user`, `item`, `time` and a predicted probability for each label.

    If `partition` has candidates (user-item pairs), each is scored given its user's whole history.
    Otherwise the log's impressions are scored, each given the events before it. The table rows are
    in input file order, and `time` is omitted if the scored candidates or impressions have no
    timestamps. A model with item values adds the column `expected_value`.
    """
    history = partition.history
    scored = partition.candidates or history
    time_range = TimeRange()
    if partition.candidates:
        samples = _build_candidate_samples(partition.candidates, history, options.now)
    else:
        samples = history.build_samples(history.log.get_scored_mask())
        if history.impressions:
            time_range = find_time_range(TimeHistogram.from_times(history.impressions.times))
    samples = samples[np.argsort(scored.log.rows["row"][samples.row])]
    use_live_counts = options.task_settings.counters == "live"
    count_inputs = OfflineCountInputBuilder(
        trained.schema, history.impressions, trained.rows.end_time, use_live_counts, time_range
    )
    predictor = ClickPredictor(trained.schema, history.events, count_inputs)
    model = trained.model
    assert isinstance(model, ClickModel)
    item_values = get_item_values(model, scored.schema.catalog) if model.item_values else None
    for chunk, outputs in inference.predict_chunks(predictor, samples):
        logits = outputs["all_labels"][:, 0]
        table = _build_probability_table(scored, chunk, logits)
        if item_values is not None:
            items = chunk.target[:, None]
            values = apply_dated_values(
                item_values[items], scored.schema.catalog, items, chunk.attribute_time
            )
            expected_values = compute_expected_values(model, logits[:, 0], values[:, 0])
            table = table.append_column("expected_value", pa.array(expected_values))
        yield table


def _build_probability_table(scored: EncodedLog, samples: Samples, logits: np.ndarray) -> pa.Table:
    """Returns a table with each sample's raw user id, raw item id, time and probabilities.

    `samples` come from the log `scored`, and the time is omitted if that has none. There is one
    probability column per label: the sigmoid of `logits` `[samples, labels]`.
    """
    log = scored.log
    columns = {
        "user": log.users.take(samples.user),
        "item": scored.schema.catalog.get_raw_ids(samples.target),
    }
    if "time" in log.rows:
        columns["time"] = log.get_input_times()[samples.row]
    probabilities = tf.sigmoid(logits).numpy()
    for label_index, name in enumerate(scored.schema.format_label_names("probability")):
        columns[name] = probabilities[:, label_index]
    return pa.table(columns)


def _build_candidate_samples(
    candidates: EncodedLog, history: EncodedLog, now: float | None
) -> Samples:
    """Returns a sample for each user-item pair in `candidates`, with the user's whole `history`.

    If the log `history` has impressions, each sample also gets its user's impressions and a request
    time. That time is `now`, or the candidate's timestamp if `now` is None. Either is raised to at
    least one second after the last impression in `history`, ignoring outlier timestamps. User
    features that have no values in `candidates` are copied from the user's newest sample in
    `history`.
    """
    samples = candidates.build_samples()
    users = history.log.users
    user_indices = lookup_ids(resolve_id_aliases(candidates.log.users, users), users)[samples.user]
    samples.start[:], samples.end[:] = _get_user_ranges(history.events_end, user_indices).T
    history_samples = history.build_samples()
    _copy_user_features(samples, user_indices, candidates, history_samples)
    if not history.impressions:
        request_times = samples.time if now is None else np.full(len(samples), now)
        return dataclasses.replace(samples, impression_range=None, time=request_times)

    impression_ends = np.cumsum(np.bincount(history_samples.user, minlength=len(users)))
    if now is None:
        request_times = candidates.log.rows.get("time", np.zeros(len(candidates.log)))[samples.row]
    else:
        request_times = np.full(len(samples), now)
    end_time = find_activity_end(TimeHistogram.from_times(history.impressions.times))
    return dataclasses.replace(
        samples,
        impression_range=_get_user_ranges(impression_ends, user_indices),
        time=np.maximum(request_times, end_time + 1),
    )


def _get_user_ranges(range_ends: np.ndarray, user_indices: np.ndarray) -> np.ndarray:
    """Returns `[n, 2]`: the start and end index of each user's entries in an array sorted by user.

    The range of an unknown user is empty.

    Args:
        range_ends: The end of each user's range. The ranges are consecutive.
        user_indices: `[n]`, each user's index plus `NUM_RESERVED_IDS`. Lower values are unknown.
    """
    padded_ends = np.append(np.zeros(NUM_RESERVED_IDS, int), range_ends)
    return np.column_stack([padded_ends[user_indices - 1], padded_ends[user_indices]])


def _copy_user_features(
    samples: Samples, user_indices: np.ndarray, candidates: EncodedLog, history_samples: Samples
) -> None:
    """Fills in user features of `samples`, in place, from each user's newest history sample.

    Only the user features that have no value in the whole log `candidates` are filled, and only for
    users in `history_samples`. `user_indices` has each sample's user index plus `NUM_RESERVED_IDS`.
    """
    log_user_indices = user_indices - NUM_RESERVED_IDS
    newest_rows = np.searchsorted(history_samples.user, log_user_indices, "right") - 1
    has_history = (newest_rows >= 0) & (history_samples.user[newest_rows] == log_user_indices)
    absent_names = {
        feature.name
        for feature, column in candidates.log.features.items()
        if feature.scope == "user" and not len(column.values)
    }
    context = samples.features[CONTEXT.name]
    history_context = history_samples.features[CONTEXT.name]
    for encoder, slots in candidates.schema.iterate_slots(*CONTEXT.scopes):
        if encoder.feature.name in absent_names:
            context[has_history, slots] = history_context[newest_rows[has_history], slots]
