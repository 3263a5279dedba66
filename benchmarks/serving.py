"""Latency and throughput of one user's request, through Python, the SavedModel and ONNX.

Latency is that of one client. Throughput is that of one client for each core, which all send
requests without pause. The models have the shipped sizes and random weights, which cost what
trained ones do. Every history is full. The SavedModel runs in a session with XLA off, as under TF
Serving.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks.measurement import (
    add_torch_option,
    call_in_subprocess,
    run_torch_baseline,
    summarize_latency,
    time_calls,
)
from benchmarks.recording import Recorder, create_parser
from tfreq.utils.runtime import import_tensorflow_quietly

DEFAULT_ITEM_COUNT = 12_101
CATEGORY_COUNT = 400
CANDIDATE_COUNTS = (1, 100, 1000)
CORE_COUNT = len(os.sched_getaffinity(0))
DISTINCT_REQUEST_COUNT = 20
# The history lengths of the PyTorch baseline: its authors', and ours.
BASELINE_LENGTHS = (100, 50)

type Predict = Callable[[dict[str, np.ndarray]], Any]


class Runtime(NamedTuple):
    """A runtime's name, and its prediction functions for a single and for a concurrent client."""

    name: str
    predict_single: Predict
    predict_concurrent: Predict


def create_untrained_model(task_name: str, item_count: int) -> Any:
    """Creates a `TrainedModel` with random weights and the sizes of the config `task_name`."""
    from tfreq.artifacts.trained_model import TrainedModel
    from tfreq.config import read_config
    from tfreq.data.examples.catalog import Catalog
    from tfreq.data.examples.feature_encoders import FeatureEncoder
    from tfreq.data.examples.schema import Schema
    from tfreq.data.features import Feature
    from tfreq.utils.ids import NUM_RESERVED_IDS

    ids = pa.array(np.arange(item_count)).cast(pa.string())
    encoders = []
    if task_name == "click":
        encoders.append(FeatureEncoder(Feature("category", "item"), ids[:CATEGORY_COUNT]))
    categories = np.arange(NUM_RESERVED_IDS + item_count, dtype="int32")[:, None] % CATEGORY_COUNT
    catalog = Catalog(ids, num_embedded=item_count, attributes=categories[:, : len(encoders)])
    schema = Schema(catalog, tuple(encoders))
    config = read_config(task_name)
    network = config.model(**config.model_settings, **config.task.get_size_arguments(schema))
    return TrainedModel(config.task, network, schema, exclude_seen=True)


def load_saved_model(path: str, signature_name: str = "serving_default") -> Predict:
    """Loads a SavedModel into a session, as TF Serving does, and returns one signature."""
    import tensorflow as tf

    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
    signature = meta_graph.signature_def[signature_name]
    input_names = {key: tensor.name for key, tensor in signature.inputs.items()}
    output_names = {key: tensor.name for key, tensor in signature.outputs.items()}

    def predict(request: dict[str, np.ndarray]) -> Any:
        """Runs the signature, and returns its outputs by key."""
        return session.run(output_names, {name: request[key] for key, name in input_names.items()})

    return predict


def load_onnx_model(path: str, thread_count: int = CORE_COUNT) -> Predict:
    """Loads an ONNX model into onnxruntime, and returns a function that runs it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(path, options)
    input_names = [tensor.name for tensor in session.get_inputs()]
    output_names = [tensor.name for tensor in session.get_outputs()]

    def predict(request: dict[str, np.ndarray]) -> Any:
        """Runs the model, and returns its outputs by name."""
        outputs = session.run(None, {name: request[name] for name in input_names})
        return dict(zip(output_names, outputs, strict=True))

    return predict


def iterate_runtimes(trained: Any, export_directory: str) -> Iterator[Runtime]:
    """Yields `trained` in Python, as a SavedModel and as ONNX, exporting each when it is due."""
    from tfreq.serving import onnx, saved_model
    from tfreq.serving.recommender import Recommender
    from tfreq.serving.serving_module import ServingModule

    recommender = Recommender(trained)

    def predict_in_python(request: dict[str, np.ndarray]) -> Any:
        """Ranks the request's candidates, or recommends items if it has none."""
        histories = request["history"].tolist()
        if "candidates" in request:
            return recommender.rank(histories, request["candidates"].tolist())
        return recommender.recommend(histories)

    yield Runtime("Python", predict_in_python, predict_in_python)
    predict = load_saved_model(saved_model.export(ServingModule(trained), export_directory))
    yield Runtime("SavedModel", predict, predict)
    path = onnx.export(ServingModule(trained, for_onnx=True), f"{export_directory}/model.onnx")
    yield Runtime("ONNX", load_onnx_model(path), load_onnx_model(path, thread_count=1))


def run_client(
    predict: Predict, input_lengths: dict[str, int], item_count: int, seconds: float
) -> list[float]:
    """Sends requests of random ids for about `seconds`, and returns the duration of each."""
    rng = np.random.default_rng(0)
    id_pools = {}
    for name, length in input_lengths.items():
        ids = rng.integers(item_count, size=(DISTINCT_REQUEST_COUNT, 1, length))
        id_pools[name] = ids.astype(str).astype(object)

    def send_request() -> None:
        """Sends one request, with each input drawn from its pool."""
        predict({name: ids[rng.integers(len(ids))] for name, ids in id_pools.items()})

    return time_calls(send_request, seconds, min_calls=20)


def measure_runtime(
    runtime: Runtime, input_lengths: dict[str, int], item_count: int, seconds: float
) -> dict[str, float]:
    """Measures one client's latency, and the `users_per_second` of a client on each core."""
    durations = run_client(runtime.predict_single, input_lengths, item_count, seconds)
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        clients = [
            pool.submit(run_client, runtime.predict_concurrent, input_lengths, item_count, seconds)
            for _ in range(CORE_COUNT)
        ]
    throughput = sum(1 / np.mean(client.result()) for client in clients)
    return summarize_latency(durations) | {"users_per_second": float(throughput)}


def measure_task(task_name: str, item_count: int, seconds: float) -> list[dict[str, Any]]:
    """Measures every runtime, and for the click task every one of `CANDIDATE_COUNTS`.

    Returns:
        The `runtime`, the request's `input_lengths` and the measured `values` of each measurement.
    """
    import_tensorflow_quietly()
    trained = create_untrained_model(task_name, item_count)
    history_length = {"history": trained.model.max_length}
    request_shapes = [history_length]
    if task_name == "click":
        request_shapes = [history_length | {"candidates": count} for count in CANDIDATE_COUNTS]
    with tempfile.TemporaryDirectory() as export_directory:
        return [
            {
                "runtime": runtime.name,
                "input_lengths": input_lengths,
                "values": measure_runtime(runtime, input_lengths, item_count, seconds),
            }
            for runtime in iterate_runtimes(trained, export_directory)
            for input_lengths in request_shapes
        ]


def record_next_item(recorder: Recorder, item_count: int, seconds: float) -> None:
    """Records `serving_next_item`."""
    rows = call_in_subprocess(
        measure_task, task_name="next_item", item_count=item_count, seconds=seconds
    )
    for row in rows:
        case = {"item_count": item_count, "runtime": row["runtime"]}
        recorder.record("serving_next_item", case, row["values"])


def record_click(
    recorder: Recorder, item_count: int, seconds: float, torch_python: str | None
) -> None:
    """Records `serving_click`, with the ratios to the PyTorch baseline if `torch_python` is set."""
    rows = call_in_subprocess(
        measure_task, task_name="click", item_count=item_count, seconds=seconds
    )
    baseline_throughputs = {}
    if torch_python:
        for length in BASELINE_LENGTHS:
            baseline = run_torch_baseline(
                torch_python, "fedin", items=3416, length=length, batch=512, steps=6
            )
            baseline_throughputs[length] = baseline["score_samples_per_second"]
    for row in sorted(rows, key=lambda row: row["input_lengths"]["candidates"]):
        candidate_count = row["input_lengths"]["candidates"]
        values = row["values"]
        throughput = candidate_count * values.pop("users_per_second")
        values["candidates_per_second"] = throughput
        for length, baseline_throughput in baseline_throughputs.items():
            values[f"ratio_to_torch_{length}"] = throughput / baseline_throughput
        case = {
            "item_count": item_count,
            "candidate_count": candidate_count,
            "runtime": row["runtime"],
        }
        recorder.record("serving_click", case, values)


def main() -> None:
    """Records `serving_next_item` and `serving_click`."""
    parser = create_parser(__doc__)
    add_torch_option(parser)
    task_names = ["next_item", "click"]
    parser.add_argument("--items", type=int, nargs="+", default=[DEFAULT_ITEM_COUNT])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--tasks", nargs="+", choices=task_names, default=task_names)
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    for item_count in arguments.items:
        if "next_item" in arguments.tasks:
            record_next_item(recorder, item_count, arguments.seconds)
        if "click" in arguments.tasks:
            record_click(recorder, item_count, arguments.seconds, arguments.torch)


if __name__ == "__main__":
    main()
