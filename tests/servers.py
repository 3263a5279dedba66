"""MinIO, a Cloud Storage emulator and a Spark cluster on loopback. Each starts on first use."""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path
from unittest import mock

import fsspec
import pytest

ROOT = Path(__file__).parent.parent
HOST = "127.0.0.1"
# These JVMs live for seconds, which is too short for the optimizing compiler to pay off.
FAST_STARTUP_JVM_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
SPARK_WORKER_COUNT = 2


def find_free_port():
    """Returns a loopback TCP port that is not in use."""
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, description, timeout_seconds=120):
    """Polls until `condition()` is true. After the timeout, it fails and names `description`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"Waited {timeout_seconds} s for {description}"
        time.sleep(0.02)


def is_responding(url):
    """Returns whether a GET request for `url` succeeds."""
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


class ServerProcess:
    """A child process that logs to a file. It dies with the thread that started it."""

    def __init__(self, command, log_path, **environment):
        self.log_path = log_path
        with log_path.open("w") as log_file:
            self._process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *map(str, command)],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                process_group=0,
            )

    def wait_until_ready(self, is_ready):
        """Polls until `is_ready()` is true. If the process exits first, it fails with the log."""
        wait_until(lambda: is_ready() or self._process.poll() is not None, self.log_path)
        assert self._process.poll() is None, self.log_path.read_text()

    def wait_for_log_text(self, text):
        """Polls until the process has logged `text`."""
        self.wait_until_ready(lambda: text in self.log_path.read_text())

    def kill(self):
        """Kills the process with its children, and waits for its exit."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class ObjectStore:
    """A local object store server with one bucket at `url`."""

    url: str
    _process = None

    def generate_directory_url(self):
        """Returns the URL of a directory that no other test uses."""
        return f"{self.url}/{uuid.uuid4().hex[:8]}"

    def kill(self):
        """Kills the server if it is running."""
        if self._process:
            self._process.kill()
        self._process = None


class Minio(ObjectStore):
    """An S3-compatible server that keeps its objects and its log in `directory`."""

    url = "s3://bucket"

    def __init__(self, directory):
        search_path = os.pathsep.join([str(ROOT / ".minio/bin"), os.environ["PATH"]])
        self._executable = shutil.which("minio", path=search_path)
        assert self._executable, "These tests need MinIO, which `make minio` fetches."
        self._directory = directory
        self._address = f"{HOST}:{find_free_port()}"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        """Starts the server unless it is running. A restart keeps its address and its objects."""
        if not self._process:
            self._process = ServerProcess(
                [self._executable, "server", self._directory / "data", "--address", self._address],
                self._directory / "minio.log",
                HOME=str(self._directory),
                MINIO_ROOT_USER=self.environment["AWS_ACCESS_KEY_ID"],
                MINIO_ROOT_PASSWORD=self.environment["AWS_SECRET_ACCESS_KEY"],
                MINIO_BROWSER="off",
                MINIO_UPDATE="off",
            )
        health_url = f"http://{self._address}/minio/health/cluster"
        self._process.wait_until_ready(lambda: is_responding(health_url))


class CloudStorageEmulator(ObjectStore):
    """gcp-storage-emulator. It ignores the preconditions of a write, but its log shows them."""

    url = "gs://bucket"

    def __init__(self, directory):
        self._port = find_free_port()
        self.log_path = directory / "emulator.log"
        self.environment = {
            "STORAGE_EMULATOR_HOST": f"http://{HOST}:{self._port}",
            "FSSPEC_GS_TOKEN": "anon",
        }

    def start(self):
        """Starts the emulator with an empty bucket."""
        command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
        command += ["--host", HOST, "--port", self._port, "--default-bucket", "bucket"]
        self._process = ServerProcess(command, self.log_path)
        endpoint_url = self.environment["STORAGE_EMULATOR_HOST"]
        self._process.wait_until_ready(lambda: is_responding(endpoint_url))


class SparkCluster:
    """A standalone Spark master and two workers of one core each."""

    def __init__(self, directory):
        self._directory = directory
        self._port = find_free_port()
        self._spark_home = Path(importlib.util.find_spec("pyspark").origin).parent
        self._master = None
        self._workers = []
        self._started_daemon_count = 0
        self.url = f"spark://{HOST}:{self._port}"
        settings = {
            "spark.driver.host": HOST,
            "spark.driver.memory": "512m",
            "spark.driver.extraJavaOptions": FAST_STARTUP_JVM_OPTIONS,
            "spark.executor.memory": "512m",
            "spark.executor.extraJavaOptions": FAST_STARTUP_JVM_OPTIONS,
            "spark.local.dir": directory / "scratch",
            "spark.master.rest.enabled": "false",
            "spark.ui.enabled": "false",
        }
        lines = [f"{name} {value}\n" for name, value in settings.items()]
        (directory / "spark-defaults.conf").write_text("".join(lines))
        self.environment = {
            "SPARK_HOME": str(self._spark_home),
            "SPARK_CONF_DIR": str(directory),
            "SPARK_LOCAL_IP": HOST,
            "SPARK_LAUNCHER_OPTS": FAST_STARTUP_JVM_OPTIONS,
            "PYSPARK_PYTHON": sys.executable,
        }

    def start(self):
        """Starts the daemons that are not running, which includes replacing a killed worker."""
        if not self._master:
            self._master = self._start_daemon("master.Master", ["--port", self._port])
            self._master.wait_for_log_text("I have been elected leader")
        while len(self._workers) < SPARK_WORKER_COUNT:
            work_directory = self._directory / f"work-{self._started_daemon_count}"
            arguments = ["--cores", 1, "--memory", "2g", "-d", work_directory, self.url]
            self._workers.append(self._start_daemon("worker.Worker", arguments))
        for worker in self._workers:
            worker.wait_for_log_text("Successfully registered with master")

    def kill_worker(self):
        """Kills one worker with its executors, as if its machine were lost."""
        self._workers.pop().kill()

    def kill(self):
        """Kills the workers and the master."""
        while self._workers:
            self.kill_worker()
        if self._master:
            self._master.kill()
        self._master = None

    def _start_daemon(self, class_name, arguments):
        """Starts the class `org.apache.spark.deploy.<class_name>`, and returns its process."""
        self._started_daemon_count += 1
        command = [self._spark_home / "bin/spark-class", f"org.apache.spark.deploy.{class_name}"]
        command += ["--host", HOST, "--webui-port", 0, *arguments]
        return ServerProcess(
            command,
            self._directory / f"{class_name}-{self._started_daemon_count}.log",
            PYTHONPATH=str(ROOT),
            SPARK_DAEMON_MEMORY="256m",
            SPARK_DAEMON_JAVA_OPTS=FAST_STARTUP_JVM_OPTIONS,
        )


@contextlib.contextmanager
def run_server(server):
    """Runs `server` during the block, and exports its environment so that subprocesses find it."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        try:
            server.start()
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A running MinIO with an empty bucket."""
    with run_server(Minio(tmp_path_factory.mktemp("minio"))) as server:
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir(server.url)
        yield server


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    """A running Cloud Storage emulator with an empty bucket."""
    with (
        run_server(CloudStorageEmulator(tmp_path_factory.mktemp("gcs"))) as server,
        # fsspec has read the environment already.
        mock.patch.dict(fsspec.config.conf, gs={"token": "anon"}),
    ):
        yield server


@pytest.fixture(scope="session")
def spark(minio, tmp_path_factory):
    """A running Spark cluster. It starts after MinIO, to inherit that store's address and keys."""
    with run_server(SparkCluster(tmp_path_factory.mktemp("spark"))) as cluster:
        yield cluster
