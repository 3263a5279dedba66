"""These tests run in the environment of `make tfx`."""

import socket

import pytest

from tests.helpers import build_tiny_bindings, format_set_flags, limit_signatures, write_csv
from tests.servers import FAST_STARTUP_JVM_OPTIONS, HOST
from tfx_pipeline import run


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    """Rejects connections to any host but loopback, where Spark's Python reaches its JVM."""
    rejected_calls = []

    def limit_to_loopback(function, get_host):
        def call(*arguments, **options):
            if get_host(*arguments) not in (HOST, "localhost"):
                rejected_calls.append(arguments)
                raise OSError("The tests have no network.")
            return function(*arguments, **options)

        return call

    lookup = limit_to_loopback(socket.getaddrinfo, lambda host, *_: host)
    connect = limit_to_loopback(socket.socket.connect, lambda _, address: address[0])
    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setenv("SPARK_LOCAL_IP", HOST)
    monkeypatch.setenv("SPARK_SUBMIT_OPTS", f"{FAST_STARTUP_JVM_OPTIONS} -Dspark.ui.enabled=false")
    yield
    assert not rejected_calls


@pytest.fixture
def pipeline(tmp_path, capsys, no_xla):
    """A function that adds an optional span to the data, runs the command, and returns stdout."""
    data = tmp_path / "data"
    data.mkdir()

    def call(span=None, *options, model="sumpooling", bindings=()):
        if span is not None:
            write_csv(span, data / f"span-{len(list(data.iterdir()))}.csv")
        argv = ["--config", "click", "--data", str(data), "--root", str(tmp_path / "root")]
        argv += [
            *format_set_flags(build_tiny_bindings(model, *bindings, epochs=3)),
            "--baseline-margin",
            "1",
            *options,
        ]
        capsys.readouterr()
        with limit_signatures("serving_default", "serving_examples", "catalogue"):
            run.run_pipeline(run.create_parser().parse_args(argv))
        return capsys.readouterr().out

    return call
