"""What differs between the tasks in serving: signatures, optional inputs and batch outputs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.inputs import Input, InputSpec
from tfreq.models import ClickModel, NextItemModel
from tfreq.serving import click_signatures, next_item_signatures
from tfreq.serving.batch_job import ChunkedInference, EncodedPartition, PredictionOptions
from tfreq.serving.click_predictions import predict_click_probabilities
from tfreq.serving.context import SignatureFunction
from tfreq.serving.next_item_predictions import predict_next_items
from tfreq.serving.signature import merge_inputs
from tfreq.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class TaskServing:
    """Describes how the models of one task are served.

    Attributes:
        signature_functions: The base signatures by name. Each takes the required inputs, and
            `recommend` also takes the request options. A model with optional inputs exports each
            a second time, with a name that ends in that of the first optional input.
        score_name: The name of the output of `recommend` that holds the scores.
        filters_by_history: Whether `serving_default` can exclude the items of the history, and
            therefore reads more than the model's `max_length` events.
        select_optional_inputs: Returns the inputs beyond the required ones that a network reads.
        predict_tables: Yields the batch predictions for one partition of a log.
    """

    signature_functions: Mapping[str, SignatureFunction]
    score_name: str
    filters_by_history: bool
    select_optional_inputs: Callable[[InputSpec, Any], tuple[Input, ...]]
    predict_tables: Callable[
        [TrainedModel, EncodedPartition, PredictionOptions, ChunkedInference], Iterator[pa.Table]
    ]


def _select_time_inputs(input_spec: InputSpec, model: NextItemModel) -> tuple[Input, ...]:
    """Returns the inputs `times` and `now`, or none if `model` was trained without timestamps."""
    return input_spec.time_inputs if model.timed else ()


def _select_impression_inputs(input_spec: InputSpec, model: ClickModel) -> tuple[Input, ...]:
    """Returns the optional request inputs for a click model's impression and click count features.

    They describe the user's past impressions, and include the candidates' real-time counts if
    `model` reads those. The tuple is empty if `model` has no such features.
    """
    return input_spec.get_impression_inputs(model.counters.live) if model.counters else ()


_SERVING_BY_TASK_NAME = {
    "next_item": TaskServing(
        signature_functions=next_item_signatures.SIGNATURES,
        score_name="scores",
        filters_by_history=True,
        select_optional_inputs=_select_time_inputs,
        predict_tables=predict_next_items,
    ),
    "click": TaskServing(
        signature_functions=click_signatures.SIGNATURES,
        score_name="probabilities",
        filters_by_history=False,
        select_optional_inputs=_select_impression_inputs,
        predict_tables=predict_click_probabilities,
    ),
}


def get_task_serving(task: type[Task]) -> TaskServing:
    """Returns how a model of `task`, next-item or click prediction, is served.

    The result has the functions behind its serving signatures, the name of its score output, and
    its batch prediction function.
    """
    return _SERVING_BY_TASK_NAME[task.name]


def list_optional_groups(trained: TrainedModel) -> tuple[tuple[Input, ...], ...]:
    """Lists the groups of inputs that a request to `trained` may have beside the required ones.

    A model with a dated item table takes `times` and `now`, even if its network reads no times.
    """
    input_spec = trained.task.build_input_spec(trained.schema)
    time_inputs = input_spec.time_inputs if trained.schema.catalog.versions else ()
    task_inputs = get_task_serving(trained.task).select_optional_inputs(input_spec, trained.model)
    return tuple(dict.fromkeys(group for group in (time_inputs, task_inputs) if group))


def get_optional_inputs(trained: TrainedModel) -> tuple[Input, ...]:
    """Returns the inputs that a request to `trained` may have in addition to the required ones."""
    return merge_inputs(*list_optional_groups(trained))
