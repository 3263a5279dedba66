import atexit
import gc
import os
import shutil
import sys
import tempfile

import pytest

# The tests' own servers are on loopback, and nothing else may be reached.
os.environ |= {"NO_GCE_CHECK": "true", "no_proxy": "127.0.0.1"}
# gcsfs reads the first when it is imported. With it on, it calls an API that is not emulated.
os.environ |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "GCSFS_NO_TELEMETRY": "true"}
# The tests' processes already fill the cores, and the idle threads of a pool would spin.
os.environ |= dict.fromkeys(
    ["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"], "1"
)
# A tiny model takes far longer to compile than to run. So XLA optimizes less, and all processes of
# a test run share what it has compiled.
if "TF_XLA_FLAGS" not in os.environ:
    atexit.register(shutil.rmtree, _compiled := tempfile.mkdtemp(prefix="tfreq-xla-"))
    os.environ |= {
        "TF_XLA_FLAGS": f"--tf_xla_persistent_cache_directory={_compiled}",
        "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
    }

from tfreq.utils.runtime import import_tensorflow_for_command

import_tensorflow_for_command()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from tensorflow.python.util import tf_stack  # noqa: E402

from tests.helpers import disable_xla, skip_exports  # noqa: E402
from tests.servers import gcs, minio, spark  # noqa: E402, F401
from tfreq.tensors.batch import disable_graph_optimizer  # noqa: E402

# Every operation of a graph notes the Python stack that made it, which takes 6% of a tiny run.
_stack = tf_stack.extract_stack()
tf_stack.extract_stack = lambda stacklevel=1: _stack
# Traceback filtering wraps every operation and every layer call.
tf.debugging.disable_traceback_filtering()
keras.config.disable_traceback_filtering()
# Tracing creates millions of objects that survive.
gc.set_threshold(100_000)

# Two devices, for the tests of tf.distribute. All others use the first.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def pytest_collection_modifyitems(items):
    """Moves the files with slow tests to the front, so that no worker ends on one alone."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


@pytest.fixture(autouse=True, scope="module")
def _freeze_surviving_objects():
    """Keeps what earlier test files have left from slowing down every later garbage collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _use_temporary_directories(tmp_path_factory):
    """Keeps the tests out of the user's cache, and away from any real data."""
    os.environ["TFREQ_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TFREQ_DATA"] = str(tmp_path_factory.mktemp("no-data"))


@pytest.fixture(autouse=True, scope="session")
def _disable_graph_optimizer():
    """Grappler takes longer than a tiny graph runs. Subprocesses and the C API still run it."""
    with disable_graph_optimizer():
        yield


@pytest.fixture(scope="session")
def strategy():
    """One for all tests: a second in the same process would reuse the first's collective keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture(scope="module")
def no_export():
    with skip_exports():
        yield


@pytest.fixture(scope="module")
def no_xla():
    with disable_xla():
        yield


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""

    def call(module, *argv):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, argv)])
        module.main()
        return capsys.readouterr().out

    return call
