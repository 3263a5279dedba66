"""The summary that a pipeline run prints at its end, read from ML Metadata and TFMA's files."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import tensorflow_model_analysis as tfma
from ml_metadata.proto.metadata_store_pb2 import Event, Execution
from tfx import v1 as tfx
from tfx.orchestration.metadata import Metadata

from tfreq.evaluation.verdicts import build_verdict, describe_verdict
from tfreq.metrics.scores import Metrics
from tfreq.utils.console import Console, format_metrics
from tfx_pipeline.gate import BLESSED, DECISION_METRICS
from tfx_pipeline.held_out_requests import VALUE_SLICE
from tfx_pipeline.metrics import MARGIN_SUFFIX, VALUE_METRIC
from tfx_pipeline.model_registry import get_run_directory

OVERALL_SLICE = "All"
VALUE_SLICE_NAME = "Value"
STATE_NAMES = {Execution.COMPLETE: "ran", Execution.CACHED: "cached", Execution.FAILED: "failed"}

# ML Metadata artifacts, by step and output, as in `Refit.model`.
type StepOutputs = dict[str, Any]


@contextlib.contextmanager
def print_summary_on_exit(pipeline: tfx.dsl.Pipeline) -> Iterator[None]:
    """Context manager that prints each step's state, the metrics and what was pushed, on exit.

    The block runs `pipeline`. The summary is also printed if a step fails.
    """
    with Metadata(pipeline.metadata_connection_config) as metadata:
        executions = metadata.store.get_executions()
    previous_id = max((execution.id for execution in executions), default=0)
    try:
        yield
    finally:
        with Metadata(pipeline.metadata_connection_config) as metadata:
            step_lines, outputs = _describe_steps(metadata.store, pipeline, previous_id)
        Console().log_info("", *step_lines, *_describe_outcome(outputs))


def read_tfma_metrics(evaluation_directory: str) -> dict[tuple[str, bool], Metrics]:
    """Reads TFMA's results as `{(slice name, is_blessed): {metric name: value}}`.

    `is_blessed` is True for the previously blessed model, and False for the newly trained one.
    """
    metrics: dict[tuple[str, bool], Metrics] = {}
    for slice_metrics in tfma.load_metrics(evaluation_directory):
        slice_name = _format_slice_name(slice_metrics.slice_key)
        for entry in slice_metrics.metric_keys_and_values:
            if not entry.key.is_diff:
                key = (slice_name, entry.key.model_name == BLESSED)
                metrics.setdefault(key, {})[entry.key.name] = entry.value.double_value.value
    return metrics


def _describe_steps(
    store: Any, pipeline: tfx.dsl.Pipeline, previous_id: int
) -> tuple[list[str], StepOutputs]:
    """Returns a console line with each step's state and duration, and the steps' output artifacts.

    The artifacts are keyed by `<step>.<output>`. Only the executions in the ML Metadata `store`
    with an id above `previous_id` belong to this run. A step is shown as skipped if it did not run,
    or if it follows the new model's rejection by BaselineCheck.
    """
    lines = []
    outputs: StepOutputs = {}
    for step in pipeline.components:
        context = store.get_context_by_type_and_name("node", f"{pipeline.id}.{step.id}")
        executions = store.get_executions_by_context(context.id) if context else []
        execution = next((entry for entry in executions if entry.id > previous_id), None)
        # After a rejection the steps still start, but they return immediately.
        if execution is None or _is_rejected(outputs):
            lines.append(f"{step.id:<17} skipped")
            continue
        milliseconds = execution.last_update_time_since_epoch - execution.create_time_since_epoch
        state = STATE_NAMES.get(execution.last_known_state, "stopped")
        lines.append(f"{step.id:<17} {state:<7} {milliseconds / 1000:7.1f} s")
        for event in store.get_events_by_execution_ids([execution.id]):
            if event.type == Event.OUTPUT:
                (artifact,) = store.get_artifacts_by_id([event.artifact_id])
                outputs[f"{step.id}.{event.path.steps[0].key}"] = artifact
    return lines, outputs


def _describe_outcome(outputs: StepOutputs) -> Iterator[str]:
    """Yields console lines on the new model's metrics, its blessing and where it was pushed.

    `outputs` has the pipeline's artifacts by `<step>.<output>`.
    """
    if blessing := outputs.get("BaselineCheck.blessing"):
        evaluation_directory = outputs["Evaluator.evaluation"].uri
        yield ""
        yield from _format_slice_metrics(evaluation_directory)
        yield from _compare_with_blessed(evaluation_directory)
        yield blessing.custom_properties["reason"].string_value
        yield f"Verdict: {'not blessed' if _is_rejected(outputs) else 'blessed'}"
        yield from _describe_threshold_failures(evaluation_directory)
    if pushed_model := outputs.get("Pusher.pushed_model"):
        yield f"Run directory: {get_run_directory(outputs['Refit.model'].uri).path}"
        yield f"Pushed: {pushed_model.custom_properties['pushed_destination'].string_value}"
    else:
        yield "Nothing was pushed"


def _is_rejected(outputs: StepOutputs) -> bool:
    """Returns whether the step BaselineCheck has run and has not blessed the new model."""
    blessing = outputs.get("BaselineCheck.blessing")
    return blessing is not None and not blessing.custom_properties["blessed"].int_value


def _format_slice_metrics(evaluation_directory: str) -> Iterator[str]:
    """Yields a line of the new model's TFMA metrics overall, and for each range of history lengths.

    The requests of value@10 have their own line. Each line is followed by the same one for the
    previously blessed model, if there is one.
    """
    metrics_by_slice = read_tfma_metrics(evaluation_directory)
    for slice_name, is_blessed in sorted(metrics_by_slice, key=_get_slice_sort_key):
        metrics = metrics_by_slice[slice_name, is_blessed]
        sample_count = metrics.pop("example_count")
        label = (
            "  the blessed model" if is_blessed else f"{slice_name}, {sample_count:,.0f} samples"
        )
        names = sorted(name for name in metrics if not name.endswith(MARGIN_SUFFIX))
        if slice_name != OVERALL_SLICE:
            is_value_slice = slice_name == VALUE_SLICE_NAME
            names = [name for name in names if (name == VALUE_METRIC) == is_value_slice]
        yield f"{label:<34} {format_metrics(metrics, names)}"


def _compare_with_blessed(evaluation_directory: str) -> Iterator[str]:
    """Yields a sentence on whether the new model beats the last blessed one in the gate's metric.

    It has the 95% interval of the difference. Without a blessed model, nothing is yielded.
    """
    metrics = read_tfma_metrics(evaluation_directory)
    candidate = metrics[OVERALL_SLICE, False]
    blessed = metrics.get((OVERALL_SLICE, True), {})
    for name in blessed.keys() & DECISION_METRICS:
        if name + MARGIN_SUFFIX not in candidate:
            continue
        margin = candidate[name + MARGIN_SUFFIX]
        verdict = build_verdict(
            metric=name,
            reference="the blessed model",
            score=candidate[name] or 0.0,
            reference_score=blessed[name] or 0.0,
            margin=None if margin is None or math.isnan(margin) else margin,
        )
        yield describe_verdict("The candidate", verdict)


def _describe_threshold_failures(evaluation_directory: str) -> Iterator[str]:
    """Yields a console line for each TFMA threshold that the new model has failed.

    A threshold is a metric's minimum, or its maximum drop from the last blessed model.
    """
    validation_result = tfma.load_validation_result(evaluation_directory)
    for slice_result in validation_result.metric_validations_per_slice:
        slice_name = _format_slice_name(slice_result.slice_key)
        for failure in slice_result.failures:
            threshold = failure.metric_threshold
            value = failure.metric_value.double_value.value
            if threshold.HasField("value_threshold"):
                floor = threshold.value_threshold.lower_bound.value
                reason = f"is {value:.4f}, below the floor of {floor:g}"
            else:
                max_drop = -threshold.change_threshold.relative.value
                reason = (
                    f"is {-value:.4f} below the blessed model's, which is more than {max_drop:.1%}"
                )
            yield f"  {slice_name}: {failure.metric_key.name} {failure.message or reason}"


def _format_slice_name(slice_key: Any) -> str:
    """Formats TFMA's `slice_key` as `All`, as `Value`, or as a range such as `History 5-19`."""
    values = [single_key.bytes_value.decode() for single_key in slice_key.single_slice_keys]
    if values == [VALUE_SLICE]:
        return VALUE_SLICE_NAME
    return f"History {values[0]}" if values else OVERALL_SLICE


def _get_slice_sort_key(metrics_key: tuple[str, bool]) -> tuple[int, bool]:
    """Returns the sort key of a (slice name, is_blessed) pair, such as `("History 5-19", False)`.

    The overall slice is first, then that of value@10, and the others follow by history length.
    Within a slice, the new model precedes the blessed one.
    """
    slice_name, is_blessed = metrics_key
    if slice_name == OVERALL_SLICE:
        return -2, is_blessed
    if slice_name == VALUE_SLICE_NAME:
        return -1, is_blessed
    length_range = slice_name.split()[1]
    return int(length_range.rstrip("+").split("-")[0]), is_blessed
