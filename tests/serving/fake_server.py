"""A fake `tensorflow_model_server` on loopback, which serves a real SavedModel.

It applies the rules in TF Serving's source, whose files the docstrings name. Its error messages are
not those of TF Serving. Over REST it supports only named inputs, in the row and the column format.
"""

import dataclasses
import functools
import http.server
import json
import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2, json_format, message_factory, text_format, wrappers_pb2
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2
from tensorflow_serving.apis import prediction_service_pb2_grpc as prediction_service
from tensorflow_serving.config import model_server_config_pb2

TIMEOUT_SECONDS = 30


class ServerError(Exception):
    """The server does not start, or responds to a request with an error."""


@dataclasses.dataclass
class BatchTask:
    """A request that waits for its batch."""

    signature: str
    tensors: dict
    row_count: int
    outputs: Future = dataclasses.field(default_factory=Future)


class FakeServer:
    """Serves a `SessionModel` with the `flags` of the binary (model_servers/server.cc).

    Inside its context, `rest` and `grpc` are its addresses.
    """

    def __init__(self, model, flags):
        config = model_server_config_pb2.ModelServerConfig()
        text_format.Parse(Path(flags["model_config_file"]).read_text(), config)
        self.model = model
        self.name = config.model_config_list.config[0].name
        self.max_batch_size = None
        if flags.get("enable_batching") == "true":
            parameters = read_batching_parameters(flags["batching_parameters_file"])
            self.max_batch_size = parameters.max_batch_size.value
        elif flags.get("batching_parameters_file"):
            raise ServerError("a batching file is named, but batching is off")
        self._queued_tasks = None

    def __enter__(self):
        handler = functools.partial(_RestHandler, self)
        self._http_server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=self._http_server.serve_forever, args=[0.01], daemon=True).start()
        self.rest = f"127.0.0.1:{self._http_server.server_port}"
        self._grpc_server = grpc.server(ThreadPoolExecutor(32))
        servicer = _GrpcServicer(self)
        prediction_service.add_PredictionServiceServicer_to_server(servicer, self._grpc_server)
        self.grpc = f"127.0.0.1:{self._grpc_server.add_insecure_port('127.0.0.1:0')}"
        self._grpc_server.start()
        return self

    def __exit__(self, *_):
        self._grpc_server.stop(None)
        self._http_server.shutdown()
        self._http_server.server_close()

    def get_signatures(self, name, version=None):
        """Returns the signatures of the model `name`, if that `version` of it is loaded."""
        if name != self.name or version not in (None, self.model.version):
            raise ServerError(f"no model {name} of this version is loaded")
        return get_model_metadata_pb2.SignatureDefMap(signature_def=self.model.signatures)

    def get_inputs(self, signature):
        """Returns the `TensorInfo` of each input of `signature`."""
        if signature not in self.model.signatures:
            raise ServerError(f"there is no signature {signature}")
        return self.model.signatures[signature].inputs

    def predict(self, signature, tensors):
        """Serves one request (predict_util.cc, and TensorFlow's shared_batch_scheduler.h)."""
        _check_input_names(tensors, self.get_inputs(signature))
        if self.max_batch_size is None:
            return self._run_model(signature, tensors)
        leading_shapes = {tensor.shape[:1] for tensor in tensors.values()}
        if len(leading_shapes) > 1 or () in leading_shapes:
            raise ServerError("with batching, all inputs need the same first dimension")
        task = BatchTask(signature, tensors, row_count=leading_shapes.pop()[0])
        if task.row_count > self.max_batch_size:
            raise ServerError(f"{task.row_count} rows are more than max_batch_size")
        if self._queued_tasks is None:
            self._run_batch([task])
        else:
            self._queued_tasks.append(task)
            self._task_arrived.set()
        return task.outputs.result(TIMEOUT_SECONDS)

    def run_concurrently(self, *calls):
        """Runs `calls` so that their requests arrive in order, before a batch times out.

        Returns what each call has returned or raised.
        """
        self._queued_tasks = []
        futures = []
        with ThreadPoolExecutor(len(calls)) as pool:
            for call in calls:
                self._task_arrived = threading.Event()
                futures.append(pool.submit(call))
                futures[-1].add_done_callback(lambda _, event=self._task_arrived: event.set())
                assert self._task_arrived.wait(TIMEOUT_SECONDS)
            batches = self._group_into_batches(self._queued_tasks)
            self._queued_tasks = None
            for batch in batches:
                self._run_batch(batch)
        return [future.exception() or future.result() for future in futures]

    def _group_into_batches(self, tasks):
        """Groups `tasks` by signature, into batches of at most `max_batch_size` rows."""
        batches_by_signature = {}
        for task in tasks:
            batches = batches_by_signature.setdefault(task.signature, [[]])
            row_count = sum(queued.row_count for queued in batches[-1])
            if row_count + task.row_count > self.max_batch_size:
                batches.append([])
            batches[-1].append(task)
        return [batch for batches in batches_by_signature.values() for batch in batches]

    def _run_batch(self, batch):
        """Runs the tasks as one request, whose error fails them all (batching_session.cc)."""
        row_ends = np.cumsum([task.row_count for task in batch])
        try:
            outputs = self._run_model(batch[0].signature, _merge_tensors(batch))
            if any(rows.shape[:1] != (row_ends[-1],) for rows in outputs.values()):
                raise ServerError("with batching, each output needs a row for each row of input")
        except ServerError as error:
            for task in batch:
                task.outputs.set_exception(error)
            return
        for task, end in zip(batch, row_ends, strict=True):
            start = end - task.row_count
            task.outputs.set_result({name: rows[start:end] for name, rows in outputs.items()})

    def _run_model(self, signature, tensors):
        """Runs the SavedModel, and raises its error as a `ServerError`."""
        try:
            return self.model.run_tensors(signature, tensors)
        except tf.errors.OpError as error:
            raise ServerError(error.message) from None


class _GrpcServicer(prediction_service.PredictionServiceServicer):
    """The gRPC API of a `FakeServer`."""

    def __init__(self, server):
        self._server = server

    def GetModelMetadata(self, request, context):
        """Returns the model's signatures (get_model_metadata_impl.cc)."""
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        try:
            if set(request.metadata_field) != {"signature_def"}:
                raise ServerError("the only field of metadata is signature_def")
            signatures = self._server.get_signatures(request.model_spec.name)
        except ServerError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        response.metadata["signature_def"].Pack(signatures)
        return response

    def Predict(self, request, context):
        """Returns the outputs of the requested signature."""
        model_spec = request.model_spec
        tensors = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
        try:
            self._server.get_signatures(model_spec.name)
            outputs = self._server.predict(model_spec.signature_name or "serving_default", tensors)
        except ServerError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        protos = {name: tf.make_tensor_proto(array) for name, array in outputs.items()}
        return predict_pb2.PredictResponse(outputs=protos)


class _RestHandler(http.server.BaseHTTPRequestHandler):
    """The REST API of a `FakeServer` (http_rest_api_util.cc and json_tensor.cc)."""

    def __init__(self, fake_server, *arguments):
        self._fake_server = fake_server
        super().__init__(*arguments)

    def do_GET(self):
        """Handles a metadata request."""
        self._send_json("/metadata", _format_metadata)

    def do_POST(self):
        """Handles a predict request."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self._send_json(":predict", lambda _: self._predict(json.loads(body)))

    def log_message(self, *_):
        """Suppresses the access log."""

    def _send_json(self, path_suffix, build_body):
        """Responds with `build_body(signatures)` if the path names the model, or with an error."""
        match = re.fullmatch(rf"/v1/models/([^/:]+)(?:/versions/(\d+))?{path_suffix}", self.path)
        try:
            if not match:
                raise ServerError(f"nothing is at {self.path}")
            version = int(match[2]) if match[2] else None
            body = build_body(self._fake_server.get_signatures(match[1], version))
            self.send_response(200)
        except ServerError as error:
            body = {"error": str(error)}
            self.send_response(400)
        self.end_headers()
        self.wfile.write(json.dumps(body, default=bytes.decode).encode())

    def _predict(self, body):
        """Returns the response body for the `body` of a predict request."""
        signature = body.get("signature_name") or "serving_default"
        inputs = self._fake_server.get_inputs(signature)
        rows = body.get("instances")
        for row in rows or ():
            _check_input_names(row, inputs)
        columns = {name: [row[name] for row in rows] for name in inputs} if rows else body["inputs"]
        tensors = {
            name: _parse_json_tensor(columns[name], tensor.dtype)
            for name, tensor in inputs.items()
            if name in columns
        }
        arrays = self._fake_server.predict(signature, tensors)
        outputs = {name: array.tolist() for name, array in arrays.items()}
        if len(outputs) == 1:  # A single output loses its name.
            outputs = outputs.popitem()[1]
        elif rows:
            outputs = [
                {name: values[index] for name, values in outputs.items()}
                for index in range(len(rows))
            ]
        return {"predictions" if rows else "outputs": outputs}


def _format_metadata(signatures):
    """Returns the response body for a metadata request."""
    fields = json_format.MessageToDict(
        signatures, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return {"metadata": {"signature_def": fields}}


def _check_input_names(names, inputs):
    """Raises an error unless a request has exactly the `inputs` of its signature."""
    if set(names) != set(inputs):
        raise ServerError(f"the inputs must be {sorted(inputs)}, but they are {sorted(names)}")


def _merge_tensors(batch):
    """Concatenates the inputs of the tasks in `batch`, which must agree in shapes and dtypes."""
    merged = {}
    for name in batch[0].tensors:
        arrays = [task.tensors[name] for task in batch]
        if len({(array.shape[1:], array.dtype) for array in arrays}) > 1:
            raise ServerError(f"{name} has different shapes or dtypes within a batch")
        merged[name] = np.concatenate(arrays)
    return merged


def _parse_json_tensor(nested_lists, dtype):
    """Converts JSON lists into an array. The first entries give the shape, up to an empty list."""
    dtype = tf.as_dtype(dtype)
    shape = []
    values = [nested_lists]
    while values and isinstance(values[0], list):
        shape.append(len(values[0]))
        if any(not isinstance(row, list) or len(row) != shape[-1] for row in values):
            raise ServerError("the lists of an input must be equally long")
        values = [value for row in values for value in row]
    allowed_types = {tf.string: [str], tf.bool: [bool], tf.int32: [int]}.get(dtype, [int, float])
    for value in values:
        if type(value) not in allowed_types:
            raise ServerError(f"{json.dumps(value)} is not of type {dtype.name}")
        if dtype == tf.float32 and type(value) is int and abs(value) >= 2**24:
            raise ServerError(f"{value} loses precision as float32")
    return np.array(values, dtype.as_numpy_dtype).reshape(shape)


def read_batching_parameters(path):
    """Parses a batching file. A field that the fake lacks, such as one for padding, is an error."""
    return text_format.Parse(Path(path).read_text(), _create_batching_parameters_class()())


@functools.cache
def _create_batching_parameters_class():
    """Creates `BatchingParameters`, because tensorflow-serving-api omits its proto file."""
    file = descriptor_pb2.FileDescriptorProto(
        name="batching.proto", dependency=[wrappers_pb2.DESCRIPTOR.name]
    )
    message = file.message_type.add(name="BatchingParameters")
    names = ("max_batch_size", "batch_timeout_micros", "max_enqueued_batches", "num_batch_threads")
    for field_number, name in enumerate(names, 1):
        message.field.add(name=name, number=field_number, type_name=".google.protobuf.Int64Value")
    descriptor = wrappers_pb2.DESCRIPTOR.pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(descriptor.message_types_by_name[message.name])
