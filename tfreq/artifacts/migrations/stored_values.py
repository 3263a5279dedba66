"""Converts the contents of an earlier release's files to today's structures."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfreq.data.examples.feature_encoders import replace_subnormal_boundaries
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import InteractionLog
from tfreq.data.times import convert_day_numbers, is_day_number
from tfreq.features.count_feature_names import list_count_feature_names
from tfreq.models import SequenceModel
from tfreq.ranking.reranker_spec import create_base_spec

# A log whose newest time is this many times a run's newest time cannot be in day numbers too.
_MIN_SECONDS_TO_DAYS_RATIO = 1000


def migrate_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's `manifest` (`run.json`) with defaults for keys that older releases lacked."""
    defaults: dict[str, Any] = {
        "initial_format_version": manifest["format_version"],
        # Added in format 5.
        "labelled": None,
        "validated": None,
        "has_memory": False,
        "has_queries": False,
        "has_trained_rows": False,
        # Added in format 6.
        "learned": None,
        "decisions": {},
    }
    migrated_manifest = {**defaults, **manifest}
    if migrated_manifest["validated"]:
        migrated_manifest["validated"] = {"log_until": None, **manifest["validated"]}
    return migrated_manifest


def migrate_schema(schema: Schema, format_version: int) -> Schema:
    """Returns a saved `schema` with subnormal floats replaced in its numeric bucket boundaries.

    Only runs of `format_version` 1 could store those, so any other schema is returned unchanged.
    TensorFlow flushes such a boundary to zero, and would serve 0 from another bucket than the one
    that it was trained in.
    """
    if format_version != 1:
        return schema
    encoders = []
    for encoder in schema.encoders:
        if encoder.feature.kind == "numeric":
            boundaries = replace_subnormal_boundaries(encoder.vocabulary.to_numpy())
            encoder = dataclasses.replace(encoder, vocabulary=boundaries)
        encoders.append(encoder)
    return dataclasses.replace(schema, encoders=tuple(encoders))


def migrate_reranker_arrays(
    arrays: Mapping[str, np.ndarray], schema: Schema
) -> Mapping[str, np.ndarray]:
    """Returns a saved reranker's `arrays`, with the names of its features added if missing.

    Runs of format version 5 did not store the names, and used the base features for `schema`.
    """
    if "feature_names" in arrays:
        return arrays
    return {**arrays, **create_base_spec(schema).to_arrays()}


def get_stored_feature_names(
    manifest: Mapping[str, Any], network: SequenceModel, schema: Schema
) -> list[str]:
    """Returns the names of the reranker inputs, or click count features, of a saved model.

    They come from the run's `manifest` (`run.json`). For an older run that lists none, they are
    derived from `network` and `schema`, as format version 5 defined them.
    """
    if "ranking_features" in manifest:
        return manifest["ranking_features"]
    if manifest["has_memory"]:
        return list(create_base_spec(schema).feature_names)
    # Format 1 had no count features, and today's are those of format 5, which a test pins. Before
    # they change, this function needs a copy of the old names.
    return list_count_feature_names(network, schema)


def migrate_checkpoint_array(values: np.ndarray, variable_shape: tuple[int, ...]) -> np.ndarray:
    """Converts an old checkpoint's Adam moments `values` to fit a variable of `variable_shape`.

    Format version 1 stored full moments for a large embedding table. The current optimizer keeps
    one second moment per table row, here the row's mean, and a first moment of width 0. An array
    that is not 2-D or not wider than its variable is returned unchanged.
    """
    if values.ndim != 2 or values.shape[1] <= variable_shape[1]:
        return values
    row_means = values.mean(axis=1, keepdims=True)
    return row_means[:, : variable_shape[1]]


def align_time_units(rows: TrainedRows, log: InteractionLog) -> TrainedRows:
    """Returns a model's record of its training data, `rows`, with time cutoffs in `log`'s unit.

    Format version 1 kept spreadsheet day numbers as timestamps, whereas the current reader converts
    them to seconds. The cutoffs are converted only if they look like day numbers, and the newest
    timestamp of `log` is at least `_MIN_SECONDS_TO_DAYS_RATIO` times that of the training log.
    """
    log_times = log.rows.get("time")
    if rows.log_end_time is None or log_times is None or not is_day_number(rows.log_end_time):
        return rows
    if log_times.max() < _MIN_SECONDS_TO_DAYS_RATIO * rows.log_end_time:
        return rows
    return dataclasses.replace(
        rows,
        end_time=_convert_days_to_seconds(rows.end_time),
        log_end_time=_convert_days_to_seconds(rows.log_end_time),
        split_after=_convert_days_to_seconds(rows.split_after),
    )


def _convert_days_to_seconds(day_number: float | None) -> float | None:
    """Converts a spreadsheet's day number to Unix seconds, and leaves None and 0 unchanged."""
    if not day_number:
        return day_number
    return float(convert_day_numbers(day_number))
