"""The step HeldOut: writes the candidate's test samples as serving requests with their labels."""

from collections.abc import Iterator, Sequence

import apache_beam as beam
import numpy as np
import pyarrow as pa
from tfx.dsl.component.experimental.annotations import (
    BeamComponentParameter,
    InputArtifact,
    OutputArtifact,
)
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples, Model

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import parse_config
from tfreq.data.examples.samples import Samples
from tfreq.data.inputs import HISTORY, IMPRESSIONS, TIMES, Input
from tfreq.data.log import Column, InteractionLog, Split
from tfreq.evaluation.next_item_lists import NextItemListEvaluation
from tfreq.evaluation.next_item_requests import ListRequests
from tfreq.evaluation.registry import create_evaluation
from tfreq.evaluation.slices import format_bucket_names
from tfreq.serving.log_requests import LogRequestBuilder
from tfreq.serving.task_serving import get_optional_inputs, get_task_serving
from tfreq.tasks.task import Task
from tfx_pipeline.event_examples import build_list_array, convert_feature_column
from tfx_pipeline.example_writer import write_splits
from tfx_pipeline.log_snapshot import LogSnapshot
from tfx_pipeline.model_registry import get_run_directory, read_origin
from tfx_pipeline.trainer import open_run_data

# No feature can have these names.
LABEL_KEY = "_label"
USER_KEY = "_user"
SLICE_KEY = "_history_length"
# The value of each label, if the log has values. It is NaN in the example of a test sample.
VALUES_KEY = "_values"
SLICE_STARTS = (0, 5, 20, 100)
# The slice of the requests of value@k, which are no test samples.
VALUE_SLICE = "value"
# A smaller slice is merged with its neighbor, because its metrics would be noise.
MIN_SLICE_SIZE = 1000
CHUNK_SAMPLE_COUNT = 4096


@component(use_beam=True)
def HeldOut(
    events: InputArtifact[Examples],
    model: InputArtifact[Model],
    examples: OutputArtifact[Examples],
    pipeline: BeamComponentParameter[beam.Pipeline] = None,
) -> None:
    """TFX step that writes the test samples of `model` as labeled requests for the Evaluator.

    Each is a `tf.Example` with all inputs that `model` or the last blessed model reads.
    """
    directory = get_run_directory(model.uri)
    # The pipeline wrote this config itself, so it names the model that the user chose.
    config = parse_config(directory.read_config(), may_import=True)
    candidate = directory.load_model()
    data_source = open_run_data(config, LogSnapshot(events.uri))
    dataset = data_source.build_test_dataset(config, candidate.schema, candidate.rows)
    task = config.task(dataset, config.task_settings)
    models = [candidate]
    if blessed_uri := read_origin(model.uri)["blessed"]:
        models.append(get_run_directory(blessed_uri).load_model())
    tables = _build_request_tables(
        task,
        data_source.read_log(),
        _list_request_inputs(task, models),
        _get_history_length(models),
    )
    write_splits(pipeline, examples, {"eval": tables})


def assign_slice_names(history_lengths: np.ndarray) -> np.ndarray:
    """Returns the name of the range that each history length falls in, such as `5-19` or `20+`.

    The ranges begin at `SLICE_STARTS`. One with fewer than `MIN_SLICE_SIZE` samples is merged with
    its neighbor.
    """
    starts = [0]
    for start in SLICE_STARTS[1:]:
        lower_count = np.sum((history_lengths >= starts[-1]) & (history_lengths < start))
        upper_count = np.sum(history_lengths >= start)
        if min(lower_count, upper_count) >= MIN_SLICE_SIZE:
            starts.append(start)
    slice_indices = np.searchsorted(starts, history_lengths, "right") - 1
    return np.array(format_bucket_names(starts))[slice_indices]


def _get_history_length(models: Sequence[TrainedModel]) -> int:
    """Returns how many history events a request must have, so that all `models` can score it.

    It is the serving limit, `HISTORY.max_length`, if a model has a reranker or excludes seen items,
    and otherwise the longest input length of their networks.
    """
    for model in models:
        excludes_history = get_task_serving(model.task).filters_by_history and model.exclude_seen
        if model.reranker_state or excludes_history:
            assert HISTORY.max_length
            return HISTORY.max_length
    return max(model.model.max_length for model in models)


def _list_request_inputs(task: Task, models: Sequence[TrainedModel]) -> list[Input]:
    """Lists the serving inputs that a test request needs, so that each of `models` can score it.

    They are the task's required inputs, and the timestamps and past impressions if any model reads
    them. A request under a horizon precedes its target's row, so it lacks that row's features of
    the scope `request`.
    """
    input_spec = task.build_input_spec(task.schema)
    optional_inputs = {spec for model in models for spec in get_optional_inputs(model)}
    inputs = list(input_spec.required)
    if task.splits[Split.TEST].request_time is not None:
        inputs = [spec for spec in inputs if not (spec.feature and spec.feature.scope == "request")]
    if TIMES in optional_inputs:
        inputs += input_spec.time_inputs
    if IMPRESSIONS in optional_inputs:
        inputs += input_spec.get_impression_inputs(False)
    return inputs


def _build_request_tables(
    task: Task, log: InteractionLog, inputs: Sequence[Input], history_length: int
) -> Iterator[pa.Table]:
    """Yields tables with a serving request for each test sample, `CHUNK_SAMPLE_COUNT` at a time.

    The columns are the raw `inputs` for the newest `history_length` events, any candidates, the
    label, the user index, and the range of history lengths by which TFMA slices the metrics. If the
    log has values, the requests of value@k follow, each with all its targets as labels.
    """
    samples = task.splits[Split.TEST]
    evaluation = create_evaluation(task)
    requests = LogRequestBuilder(log, task.dataset, history_length)
    lists = evaluation.list_evaluation
    value_requests = None
    if isinstance(lists, NextItemListEvaluation) and lists.has_values:
        value_requests = lists.requests
    slice_names = assign_slice_names(samples.lengths)
    for indices in _iterate_chunks(len(samples)):
        chunk = samples[indices]
        columns = _build_request_columns(requests, chunk, inputs, slice_names[indices])
        candidates, labels = evaluation.build_request_lists(chunk, indices)
        lists_by_name = candidates | {LABEL_KEY: labels}
        if value_requests:
            lists_by_name[VALUES_KEY] = pa.array(np.full(len(labels), np.nan))
        for name, values in lists_by_name.items():
            offsets = np.arange(len(chunk) + 1) * (len(values) // len(chunk))
            columns[name] = build_list_array(values, offsets)
        yield pa.table(columns)
    if value_requests:
        yield from _build_value_tables(task, requests, inputs, value_requests)


def _build_value_tables(
    task: Task, requests: LogRequestBuilder, inputs: Sequence[Input], value_requests: ListRequests
) -> Iterator[pa.Table]:
    """Yields tables with the `value_requests`, whose labels are their targets with their values."""
    labels = value_requests.labels
    for indices in _iterate_chunks(len(value_requests.samples)):
        slice_names = np.full(len(indices), VALUE_SLICE)
        columns = _build_request_columns(
            requests, value_requests.samples[indices], inputs, slice_names
        )
        offsets = np.searchsorted(labels.request_indices, np.append(indices, indices[-1] + 1))
        selection = slice(offsets[0], offsets[-1])
        items = task.catalog.get_raw_ids(labels.items[selection])
        columns[LABEL_KEY] = build_list_array(items, offsets - offsets[0])
        columns[VALUES_KEY] = build_list_array(labels.values[selection], offsets - offsets[0])
        yield pa.table(columns)


def _iterate_chunks(count: int) -> Iterator[np.ndarray]:
    """Yields the indices below `count`, at most `CHUNK_SAMPLE_COUNT` at a time."""
    for start in range(0, count, CHUNK_SAMPLE_COUNT):
        yield np.arange(start, min(start + CHUNK_SAMPLE_COUNT, count))


def _build_request_columns(
    requests: LogRequestBuilder, samples: Samples, inputs: Sequence[Input], slice_names: np.ndarray
) -> dict[str, pa.Array]:
    """Builds the columns of the user indices, the `slice_names` and the `inputs` of `samples`."""
    scalar_offsets = np.arange(len(samples) + 1)
    columns = {
        USER_KEY: build_list_array(samples.user, scalar_offsets),
        SLICE_KEY: build_list_array(slice_names, scalar_offsets),
    }
    for spec, (values, offsets) in requests.get_raw_values(samples, inputs).items():
        columns[spec.name] = build_list_array(_convert_input_values(spec, values), offsets)
    return columns


def _convert_input_values(spec: Input, values: Column | np.ndarray) -> pa.Array | np.ndarray:
    """Converts the raw `values` of the serving input `spec` to an array for a `tf.Example`.

    Dictionary-encoded columns are decoded, and timestamps are rounded down to whole seconds.
    """
    if not isinstance(values, Column):
        return np.floor(values).astype("int64") if spec.dtype == "float64" else values
    if spec.feature:
        return convert_feature_column(spec.feature, values)
    return values.values.take(values.codes)
