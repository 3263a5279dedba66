"""The batch predictor: from one partition of an interaction log to tables of predictions.

A partition holds all rows of some users, so a log in memory is a single partition. Whatever depends
on other users' rows is computed by the caller: the new items (`extend_catalog`), the default
`PredictionOptions.now`, and, unless the partition is the whole log, the column `live` of its rows.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.encoded_log import EncodedLog, align_item_ids
from tfreq.data.examples.schema_fitting import extend_schema
from tfreq.data.features import Feature
from tfreq.data.log import MISSING, Column, InteractionLog
from tfreq.serving.batch_job import ChunkedInference, EncodedPartition, PredictionOptions
from tfreq.serving.task_serving import get_task_serving
from tfreq.training.model_building import resize_model_for_schema
from tfreq.utils.console import Console


def predict_partition(
    trained: TrainedModel,
    log: InteractionLog,
    options: PredictionOptions,
    console: Console,
    candidates: InteractionLog | None = None,
) -> Iterator[pa.Table]:
    """Yields tables of predictions for the users in `log`, one table per chunk of samples.

    A next-item model gives each user's top items, and a click model gives click probabilities.

    Args:
        trained: The model, after `extend_catalog` has added the items of `log` and `candidates`.
        log: All log rows of some users, with the row numbers of the input files.
        options: The options that all partitions share.
        console: Shows the progress.
        candidates: For a click model, the user-item pairs to score in place of the rows of `log`.
    """
    partition = EncodedPartition(
        history=encode_log(trained, log),
        candidates=None if candidates is None else encode_log(trained, candidates),
    )
    inference = ChunkedInference(trained.model, options.batch_size, console)
    return get_task_serving(trained.task).predict_tables(trained, partition, options, inference)


def extend_catalog(trained: TrainedModel, log: InteractionLog) -> TrainedModel:
    """Returns a copy of `trained` whose catalog also has the items that are new in `log`.

    The new items get attributes but no id embedding. The network's attribute embedding tables grow
    if those items have new attribute values.
    """
    schema = extend_schema(trained.schema, align_item_ids(trained.schema, log))
    model = resize_model_for_schema(trained.model, trained.task, schema)
    return dataclasses.replace(trained, model=model, schema=schema)


def encode_log(trained: TrainedModel, log: InteractionLog) -> EncodedLog:
    """Returns `log` with its raw ids and feature values mapped to the model's integer indices.

    It uses the vocabularies of `trained`, whose catalog must contain the log's items.
    """
    return EncodedLog.from_log(log, trained.schema, align_ids=True)


def add_missing_features(log: InteractionLog, features: Sequence[Feature]) -> InteractionLog:
    """Returns a copy of `log` with an all-missing column for each of `features` that it lacks.

    An added user or item feature is registered as coming from the user table or the item table.
    """
    columns = dict(log.features)
    side_table_features = list(log.side_table_features)
    present_names = {feature.name for feature in log.features}
    key_counts = {"user": len(log.users), "item": len(log.items)}
    for feature in features:
        if feature.name in present_names:
            continue
        codes = np.full(key_counts.get(feature.scope, len(log)), MISSING, "int32")
        columns[feature] = Column(pa.array([], pa.string()), codes)
        if feature.scope in key_counts:
            side_table_features.append(feature.name)
    return dataclasses.replace(log, features=columns, side_table_features=side_table_features)
