"""The files in export/ and the manual's requests work with a fake TF Serving."""

import contextlib
import functools
import json
import re
import shlex
import subprocess
import urllib.request
from math import nan

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import yaml
from numpy.testing import assert_allclose, assert_equal

from export import client
from tests.helpers import ROOT, TINY_MODELS, run_python
from tests.serving.fake_server import FakeServer
from tests.serving.runtimes import SessionModel
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.schema import Schema
from tfreq.data.features import Feature
from tfreq.data.inputs import CANDIDATES, HISTORY, NUM_CANDIDATES, REQUEST_OPTIONS, Input, InputSpec
from tfreq.models import SASRec, SumPooling
from tfreq.serving import limits, saved_model
from tfreq.serving.serving_module import ServingModule
from tfreq.serving.signature import Signature
from tfreq.tasks.registry import TASKS

EXPORT_DIRECTORY = ROOT / "export"
COMPOSE = yaml.safe_load((EXPORT_DIRECTORY / "compose.yaml").read_text())["services"]["ranker"]
MOUNT_SOURCES = {
    target: source for source, target, _ in (volume.rsplit(":", 2) for volume in COMPOSE["volumes"])
}
ITEMS = [f"p{index}" for index in range(10, 30)]
# The features of the manual's click model.
FEATURES = (
    Feature("device", "request"),
    Feature("action", "event"),
    Feature("tags", "event", "multi"),
    Feature("price", "candidate", "numeric"),
)
NEW_USER_ROW = {
    "history": [""],
    "action": [""],
    "tags": [[""]],
    "device": "",
    "candidates": ["p12", "p13"],
    "price": [9.5, nan],
}

both_protocols = pytest.mark.parametrize("protocol", ["rest", "grpc"])


def create_untrained_service(task_name, model_class, features=(), **settings):
    """Creates the servable of a tiny `model_class` with its initial weights."""
    encoders = []
    for feature in features:
        is_numeric = feature.kind == "numeric"
        vocabulary = pa.array([1.0, 5.0], "float32") if is_numeric else pa.array(["new"])
        encoders.append(FeatureEncoder(feature, vocabulary))
    attributes = np.zeros((len(ITEMS) + 2, 0), "int32")
    schema = Schema(Catalog(pa.array(ITEMS), len(ITEMS), attributes), tuple(encoders))
    task = TASKS[task_name]
    arguments = (
        task.get_size_arguments(schema) | TINY_MODELS[model_class.__name__.lower()] | settings
    )
    return ServingModule(TrainedModel(task, model_class(**arguments), schema, exclude_seen=True))


def build_echo_signatures():
    """Builds signatures that enforce the export's limits, and then return their request."""
    features = (*FEATURES, Feature("words", "request", "multi"), Feature("colors", "item", "multi"))
    spec = InputSpec((HISTORY, CANDIDATES), features)
    inputs = spec.required + spec.get_impression_inputs(live=True)
    inputs += spec.get_attribute_inputs(inputs) + REQUEST_OPTIONS
    inputs += (NUM_CANDIDATES, Input("only_colors", is_list=True))
    return {
        # The client does not cut outputs to the number of candidates if one is named `items`.
        "all_inputs": Signature(lambda request: request | {"items": request["history"]}, inputs),
        "candidates_only": Signature(dict, (CANDIDATES,)),
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A SavedModel for each task, with only the signatures that are called here."""

    def export_signatures(service, names, extra_signatures):
        """Writes the signatures `names` of `service`, and loads them."""
        directory = tmp_path_factory.mktemp("model") / "1"
        signatures = {name: service.build_signatures()[name] for name in names}
        saved_model.write(service, signatures | extra_signatures, directory)
        return SessionModel(directory)

    next_item = create_untrained_service("next_item", SASRec, timed=True)
    counter_sizes = (len(ITEMS) + 2, 3, 4)
    click = create_untrained_service("click", SumPooling, FEATURES, counter_sizes=counter_sizes)
    names = ("serving_default", "recommend", "similar_items", "serving_examples", "with_times")
    return {
        "next_item": export_signatures(next_item, names, {}),
        "click": export_signatures(
            click, ("serving_default", "with_impressions"), build_echo_signatures()
        ),
    }


@pytest.fixture(scope="module")
def get_server_flags(tmp_path_factory):
    """Runs the container's command with some variables, and returns the server's flags."""
    binary = tmp_path_factory.mktemp("bin") / "tensorflow_model_server"
    binary.write_text('#!/bin/sh\necho "$@"')
    binary.chmod(0o755)
    run = functools.partial(subprocess.check_output, text=True, stderr=subprocess.STDOUT)

    def run_entrypoint(**variables):
        """Returns the flags by name, with the paths of mounted files as the host has them."""
        # Compose expands variables as a shell does, and turns $$ into $.
        environment = {
            name: run(["/bin/sh", "-c", f"echo {value}"], env=variables).strip()
            for name, value in COMPOSE["environment"].items()
        }
        command = [word.replace("$$", "$") for word in COMPOSE["entrypoint"] + COMPOSE["command"]]
        command_line = run(command, env=environment | {"PATH": str(binary.parent)})
        return {
            name: EXPORT_DIRECTORY / MOUNT_SOURCES[value] if name.endswith("_file") else value
            for name, value in re.findall(r"--(\w+)=(\S*)", command_line)
        }

    return run_entrypoint


@pytest.fixture
def start_server(models, get_server_flags):
    """Starts a server for a task's model, with some variables for the Compose file."""
    with contextlib.ExitStack() as stack:
        yield lambda task_name, **variables: stack.enter_context(
            FakeServer(models[task_name], get_server_flags(**variables))
        )


@pytest.fixture
def run_client(command):
    """Runs export/client.py in this process, and returns its parsed output."""

    def run_command_line(server, protocol, command_line):
        """Sends the request of `command_line` to `server` over `protocol`."""
        flags = ["--address", server.rest]
        if protocol == "grpc":
            flags = ["--address", server.grpc, "--grpc"]
        return json.loads(command(client, *shlex.split(command_line), *flags))

    return run_command_line


def send_row(server, row, signature=None):
    """Sends one `row` over REST as it is, and returns its prediction."""
    body = json.dumps({"signature_name": signature, "instances": [row]}).encode()
    response = client.RestClient(server.rest, server.name).send_request(":predict", body)
    return response["predictions"][0]


def create_recommend_call(server, history=("p10",), k=3):
    """Creates a function that calls `recommend` through the client, padded for batching."""
    values = {"history": list(history), "k": k, "exclude_seen": True}
    rest_client = client.RestClient(server.rest, server.name)
    return functools.partial(client.query_model, rest_client, "recommend", values, pad_to=[4])


def test_compose_file_passes_batching_flags_only_with_batching(get_server_flags):
    default_flags = get_server_flags()
    assert default_flags.keys() == {"port", "rest_api_port", "model_config_file"}
    assert get_server_flags(BATCHING="false") == get_server_flags(BATCHING="") == default_flags
    assert FakeServer(None, get_server_flags(BATCHING="true")).max_batch_size > 1
    with pytest.raises(subprocess.CalledProcessError) as error:
        get_server_flags(BATCHING="yes")
    assert "must be true or false" in error.value.output


def test_compose_file_mounts_model_and_publishes_client_ports(get_server_flags):
    flags = get_server_flags()
    base_path = re.search(r'base_path: "(.*)"', flags["model_config_file"].read_text())[1]
    assert base_path in MOUNT_SOURCES
    mappings = [mapping.split(":") for mapping in COMPOSE["ports"]]
    host_ports = {container_port: host_port for _, host_port, container_port in mappings}
    assert client.GrpcClient(None, "").address == f"localhost:{host_ports[flags['port']]}"
    assert f"//localhost:{host_ports[flags['rest_api_port']]}/" in client.RestClient(None, "").url


@pytest.mark.parametrize("batching", ["false", "true"])
def test_documented_requests_succeed(start_server, run_client, batching):
    servers = {name: start_server(name, BATCHING=batching) for name in ("next_item", "click")}
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "\n".join([client.__doc__, *(page.read_text() for page in pages)]).replace("\\\n", "")
    pattern = r"(?m)^(python export/client.py|curl localhost:8501)((?:'[^']*'|.)*)"
    requests = re.findall(pattern, text)
    assert len(requests) > 10
    for program, arguments in requests:
        server = servers["click" if "candidates" in arguments else "next_item"]
        if program.startswith("python"):
            assert run_client(server, "grpc" if "--grpc" in arguments else "rest", arguments)
            continue
        path, *options = shlex.split(arguments)
        body = options[options.index("-d") + 1].encode() if options else None
        with urllib.request.urlopen(f"http://{server.rest}{path}", body) as response:
            assert json.load(response)


def test_signatures_have_documented_dtypes(models):
    inputs = dict(models["click"].signatures["with_impressions"].inputs)
    inputs |= dict(models["next_item"].signatures["recommend"].inputs)
    expected = {
        "history": "string",
        "price": "float32",
        "now": "float64",
        "k": "int32",
        "exclude_seen": "bool",
    }
    assert {name: tf.as_dtype(inputs[name].dtype).name for name in expected} == expected


def test_client_sends_empty_history_as_one_padding_event(start_server, run_client):
    server = start_server("click")
    outputs = run_client(server, "rest", "--history --candidates p12 p13 --input price=[9.5]")
    assert_allclose(outputs, send_row(server, NEW_USER_ROW), atol=1e-6)


@both_protocols
def test_client_sends_every_input_with_its_dtype_and_shape(start_server, run_client, protocol):
    inputs = [
        "k=3",
        "exclude_seen=true",
        "num_candidates=50",
        "now=1704067201",
        "device=007",
        "price=[20000000]",
        'tags=[["a",1.50],[]]',
        "block=[1,2,3,4]",
        "impressions=p10",
        "outcomes=null",
        "impression_times=null",
    ]
    command_line = shlex.join(f"--input={value}" for value in inputs)
    command_line += " --signature all_inputs --history a é --candidates x y z"
    received = run_client(start_server("click"), protocol, command_line)
    expected = {
        "history": ["a", "é", ""],
        "action": ["", "", ""],
        "tags": [["a", "1.50"], ["", ""], ["", ""]],
        "candidates": ["x", "y", "z"],
        "candidates_colors": [[""], [""], [""]],
        "price": [2e7, nan, nan],
        "impressions": ["p10", "", ""],
        "impression_times": [nan, nan, nan],
        "now": 1_704_067_201,
        "device": "007",
        "k": 3,
        "exclude_seen": True,
        "num_candidates": 50,
        "block": ["1", "2", "3", "4"],
        "only_colors": ["", "", ""],
    }
    assert_equal({name: received[name] for name in expected}, expected)


@both_protocols
def test_client_padding_does_not_change_outputs(start_server, run_client, protocol):
    server = start_server("click")
    row = NEW_USER_ROW | {"history": ITEMS[:3], "action": [""] * 3, "tags": [["new"], [""], [""]]}
    expected = send_row(server, row)
    command_line = "--history p10 p11 p12 --candidates p12 p13 --input price=9.5 --input tags=new"
    for padding_flag in "", " --pad-to 9 2":
        outputs = run_client(server, protocol, command_line + padding_flag)
        assert_allclose(outputs, expected, atol=1e-6)


@both_protocols
@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--signature best", "signatures are recommend, serving_default"),
        ("--candidates p10", "with_times takes history, now, times, and not candidates"),
        ("--history a b c --pad-to 2", "history: a list of 3 does not fit"),
        ("--signature similar_items", "k: give it a value"),
        ("--signature similar_items --input k=2.5", "k: invalid"),
        ("--signature similar_items --input k=[2]", "k: .* is not one value"),
        ("--signature recommend --input k=2 --input exclude_seen=1", "1 is not one value"),
        ("--signature similar_items --input k=0", "k must be from 1"),
        ("--model other", ""),
    ],
)
def test_client_reports_invalid_request(start_server, run_client, protocol, command_line, message):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        run_client(start_server("next_item"), protocol, command_line)


def test_client_uses_full_signature_by_default(start_server, run_client):
    server = start_server("next_item")
    row = {"history": ["p10", "p11"], "times": [1.7e9, 1.7e9 + 60], "now": 1.7e9 + 90}
    with_times = send_row(server, row, "with_times")
    command_line = "--history p11 p10 --times 1700000060 1700000000 --now 1700000090"
    assert run_client(server, "rest", command_line) == with_times
    without_times = send_row(server, {"history": row["history"]})
    assert without_times != with_times
    assert run_client(server, "rest", "--history p10 p11") == without_times


def test_rest_client_needs_only_standard_library(start_server):
    address = start_server("next_item").rest
    stdout, _ = run_python("-I", "-S", EXPORT_DIRECTORY / "client.py", "--address", address)
    assert len(json.loads(stdout)["items"]) == 10


def test_max_batch_size_is_largest_within_export_limits(start_server):
    server = start_server("click", BATCHING="true")
    assert server.max_batch_size <= limits.MAX_BATCH_SIZE
    assert server.max_batch_size * limits.MAX_ROW_VALUES <= limits.MAX_VALUES
    tags = Input.from_feature(FEATURES[2], HISTORY.name)
    with pytest.raises(tf.errors.InvalidArgumentError, match="values a row"):
        limits.assert_shape_limits({tags: tf.constant([1, 10_000, 301])})
    widest_row = {"candidates": np.full((1, CANDIDATES.max_length), "p10", object)}
    calls = [lambda: server.predict("candidates_only", widest_row)] * (server.max_batch_size + 1)
    assert all(isinstance(result, dict) for result in server.run_concurrently(*calls))
    server.max_batch_size += 1
    assert all("candidates in all" in str(result) for result in server.run_concurrently(*calls))


def test_export_rejects_whole_batch_for_one_invalid_k(start_server):
    server = start_server("next_item", BATCHING="true")
    calls = [create_recommend_call(server), create_recommend_call(server, k=0)]
    assert all("k must be from 1" in str(result) for result in server.run_concurrently(*calls))


def test_padded_requests_with_different_k_share_a_batch(start_server):
    server = start_server("next_item", BATCHING="true")
    short_call = create_recommend_call(server, history=[], k=2)
    long_call = create_recommend_call(server, history=["p10", "p11"], k=3)
    short_outputs, long_outputs = server.run_concurrently(short_call, long_call)
    assert short_outputs["items"] == [*short_call()["items"], ""]
    assert long_outputs["items"] == long_call()["items"]


def test_examples_of_different_lengths_share_a_batch(start_server):
    server = start_server("next_item", BATCHING="true")
    calls = []
    for history in [b"p10"], [b"p11", b"p12"]:
        features = {"feature": {"history": {"bytes_list": {"value": history}}}}
        examples = np.array([tf.train.Example(features=features).SerializeToString()], object)
        calls.append(functools.partial(server.predict, "serving_examples", {"examples": examples}))
    for outputs, call in zip(server.run_concurrently(*calls), calls, strict=True):
        assert_equal(outputs["items"], call()["items"])


@pytest.mark.slow
def test_recommenders_example_beats_chance_on_held_out_histories():
    stdout, _ = run_python(ROOT / "examples/recommenders.py")
    hit_rate, auc = (float(line.split()[-1]) for line in stdout.splitlines())
    assert hit_rate > 0.9
    assert auc > 0.8
