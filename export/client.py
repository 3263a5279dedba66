"""Send one user's request to a served tfreq model, over REST or gRPC.

python export/client.py --history a b --times 1704067200 1704067260 --now 1704067300
python export/client.py --grpc --history a b --candidates c d --input device=phone

By default it calls the model's full signature, which takes times or impressions.
REST needs only Python, and gRPC needs tensorflow-serving-api. Neither needs tfreq.
"""

import argparse
import json
import math
import sys
import urllib.error
import urllib.request
from typing import Any

TIMEOUT_SECONDS = 30
DEFAULT_SIGNATURE = "serving_default"
ITEM_LISTS = ("history", "candidates", "impressions")
# Without these inputs, the model would ignore `impressions`.
IMPRESSION_DEPENDENCIES = {"outcomes", "impression_times", "now"}
# Integers and booleans have no missing value, so the user must pass them.
MISSING_VALUES = {"DT_STRING": "", "DT_FLOAT": math.nan, "DT_DOUBLE": math.nan}
# Any other dtype is an integer.
PARSERS: dict[str, Any] = {
    "DT_STRING": str,
    "DT_BOOL": json.loads,
    "DT_FLOAT": float,
    "DT_DOUBLE": float,
}

# One user's inputs or outputs, by name.
Row = dict[str, Any]
# The server's metadata of each signature, or of each input of one, by name.
Metadata = dict[str, Any]


class RestClient:
    """Calls the REST API of TF Serving at `address`, for the model named `model`."""

    def __init__(self, address: str | None, model: str) -> None:
        self.url = f"http://{address or 'localhost:8501'}/v1/models/{model}"

    def fetch_signatures(self) -> Metadata:
        """Returns the definition of each signature of the model."""
        return self.send_request("/metadata")["metadata"]["signature_def"]["signature_def"]

    def predict(self, signature: str, row: Row, input_specs: Metadata) -> Any:
        """Returns the outputs for `row` by name, or the bare value if there is only one output."""
        body = json.dumps({"signature_name": signature, "instances": [row]})
        return self.send_request(":predict", body.encode())["predictions"][0]

    def send_request(self, path: str, body: bytes | None = None) -> Any:
        """Returns the parsed response from `path`, or raises the server's error as an `OSError`."""
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, body, headers)
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                raise OSError(error.read().decode()) from None


class GrpcClient:
    """Calls the gRPC API of TF Serving. Its results have the form of those of `RestClient`."""

    def __init__(self, address: str | None, model: str) -> None:
        self.address = address or "localhost:8500"
        self.model = model

    def fetch_signatures(self) -> Metadata:
        """Returns the definition of each signature of the model."""
        from google.protobuf.json_format import MessageToDict
        from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest

        request = GetModelMetadataRequest(metadata_field=["signature_def"])
        message = self._call_method("GetModelMetadata", request).metadata["signature_def"]
        return MessageToDict(message, preserving_proto_field_name=True)["signature_def"]

    def predict(self, signature: str, row: Row, input_specs: Metadata) -> Any:
        """Returns the outputs for `row` by name, or the bare value if there is only one output."""
        import tensorflow as tf
        from tensorflow.core.framework.types_pb2 import DataType
        from tensorflow_serving.apis.predict_pb2 import PredictRequest

        request = PredictRequest(model_spec={"signature_name": signature})
        for name, value in row.items():
            dtype = DataType.Value(input_specs[name]["dtype"])  # The server converts no dtype.
            request.inputs[name].CopyFrom(tf.make_tensor_proto([value], dtype))
        tensors = self._call_method("Predict", request).outputs
        outputs = {name: tf.make_ndarray(tensor).tolist()[0] for name, tensor in tensors.items()}
        outputs = json.loads(json.dumps(outputs, default=bytes.decode))
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def _call_method(self, method: str, request: Any) -> Any:
        """Returns the response of the RPC `method`, or raises its error as an `OSError`."""
        import grpc
        from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

        request.model_spec.name = self.model
        with grpc.insecure_channel(self.address) as channel:
            try:
                return getattr(PredictionServiceStub(channel), method)(request, TIMEOUT_SECONDS)
            except grpc.RpcError as error:
                raise OSError(error.details()) from None


def query_model(
    client: RestClient | GrpcClient,
    signature: str | None,
    values: Row,
    pad_to: list[int] | None = None,
) -> Any:
    """Sends one user's input `values` to the model, and returns its outputs.

    Args:
        client: The connection to the server.
        signature: The name of the signature, or None for the model's full signature.
        values: The inputs that the user passed. All others are sent as missing.
        pad_to: The length of every list, and optionally that of a list within a list.
    """
    signatures = {
        name: definition
        for name, definition in client.fetch_signatures().items()
        if definition.get("inputs")
    }
    signature = choose_signature(signatures, signature, values)
    if signature not in signatures:
        raise ValueError(f"the model's signatures are {', '.join(sorted(signatures))}")
    input_specs = signatures[signature]["inputs"]
    output_specs = signatures[signature]["outputs"]
    if unknown_names := values.keys() - input_specs.keys():
        input_names = ", ".join(sorted(input_specs))
        raise ValueError(f"{signature} takes {input_names}, and not {min(unknown_names)}")
    if "impressions" in values and (absent_names := IMPRESSION_DEPENDENCIES - values.keys()):
        raise ValueError(f"impressions needs {min(absent_names)} too")

    outputs = client.predict(signature, build_row(values, input_specs, pad_to), input_specs)
    if "candidates" not in input_specs or "items" in output_specs:
        return outputs
    candidate_count = len(_as_list(values.get("candidates")))  # The other scores are for padding.
    if len(output_specs) == 1:
        return outputs[:candidate_count]
    return {name: scores[:candidate_count] for name, scores in outputs.items()}


def choose_signature(signatures: Metadata, name: str | None, values: Row) -> str:
    """Returns `name` if it takes all inputs in `values`, and otherwise its fullest variant."""
    if name in signatures and values.keys() <= signatures[name]["inputs"].keys():
        return name
    name = name or DEFAULT_SIGNATURE
    prefix = "" if name == DEFAULT_SIGNATURE else f"{name}_"
    variants = (f"{prefix}with_impressions", f"{prefix}with_times")
    return next((variant for variant in variants if variant in signatures), name)


def build_row(values: Row, input_specs: Metadata, pad_to: list[int] | None) -> Row:
    """Builds a padded value for every input, because the server requires them all.

    The metadata does not say which item list a feature is aligned with, so all lists get the same
    length. That is at least 1, because JSON cannot show the inner axes of an empty list.
    """
    list_length = max(1, *(len(_as_list(values.get(name))) for name in ITEM_LISTS))
    row = {}
    for name, spec in input_specs.items():
        if pad_to:
            shape = [*pad_to, 1]
        else:
            entries = _as_list(values.get(name))
            inner_length = max([1, *(len(_as_list(entry)) for entry in entries)])
            shape = [max(list_length, len(entries)), inner_length]
        rank = len(spec["tensor_shape"]["dim"]) - 1
        try:
            row[name] = _pad_value(values.get(name), shape[:rank], spec["dtype"])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return row


def _as_list(value: Any) -> list[Any]:
    """Returns a list unchanged, None as an empty list, and a scalar as a list of one."""
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _pad_value(value: Any, shape: list[int], dtype: str) -> Any:
    """Returns `value` as nested lists of this `shape` and `dtype`, padded with missing values."""
    if not shape:
        return _convert_scalar(value, dtype)
    entries = _as_list(value)
    padding_length = shape[0] - len(entries)
    if padding_length < 0:
        raise ValueError(f"a list of {len(entries)} does not fit --pad-to")
    return [_pad_value(entry, shape[1:], dtype) for entry in entries + [None] * padding_length]


def _convert_scalar(value: Any, dtype: str) -> Any:
    """Converts `value` to the Python type for `dtype`. None becomes the missing value."""
    if value is None:
        if dtype not in MISSING_VALUES:
            raise ValueError("give it a value with --input")
        return MISSING_VALUES[dtype]
    text = value if isinstance(value, str) else json.dumps(value)
    if isinstance(value, list | dict) or (dtype == "DT_BOOL" and text not in ("true", "false")):
        raise ValueError(f"{text} is not one value of {dtype}")
    return PARSERS.get(dtype, int)(text)


def parse_input_flag(text: str) -> tuple[str, Any]:
    """Parses `NAME=VALUE`. A number stays a string, so that an id such as 007 is unchanged."""
    name, value = text.split("=", 1)
    is_json = value.startswith(("[", '"')) or value == "null"
    return name, json.loads(value, parse_float=str) if is_json else value


def create_parser() -> argparse.ArgumentParser:
    """Creates the parser of the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--history", nargs="*", help="item ids; without --times, oldest first")
    parser.add_argument("--times", nargs="+", help="the Unix time of each event of the history")
    parser.add_argument("--now", help="the Unix time of the request")
    parser.add_argument("--candidates", nargs="+", help="for a click model")
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        type=parse_input_flag,
        metavar="NAME=VALUE",
        help="any other input; write a list as JSON",
    )
    parser.add_argument(
        "--pad-to",
        nargs="+",
        type=int,
        metavar="N",
        help="for batching: the length of every list, and then that of a list within a list",
    )
    parser.add_argument("--grpc", action="store_true")
    parser.add_argument("--address", help="default: localhost:8501, or localhost:8500 for gRPC")
    parser.add_argument("--model", default="tfreq")
    parser.add_argument("--signature", help="default: the one that takes times or impressions")
    return parser


def main() -> None:
    """Sends the request on the command line, and prints the outputs as JSON."""
    arguments = create_parser().parse_args()
    client_class = GrpcClient if arguments.grpc else RestClient
    client = client_class(arguments.address, arguments.model)
    flag_values = {
        "history": arguments.history,
        "times": arguments.times,
        "now": arguments.now,
        "candidates": arguments.candidates,
    }
    values = {name: value for name, value in flag_values.items() if value} | dict(arguments.input)
    try:
        outputs = query_model(client, arguments.signature, values, arguments.pad_to)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(outputs))


if __name__ == "__main__":
    main()
