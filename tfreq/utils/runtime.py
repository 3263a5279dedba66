"""Process-wide settings: how TensorFlow is imported, and how the allocator reuses memory."""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import platform
import sys
import tempfile
from collections.abc import Iterator

# The parameter numbers of glibc's `mallopt`.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4


def import_tensorflow_quietly() -> None:
    """Imports TensorFlow without its log messages, and selects it as the backend of Keras.

    It does nothing if TensorFlow is already imported. If `TF_CPP_MIN_LOG_LEVEL` is set to a value
    other than 3, it only selects the backend. Either way, the messages stay visible.
    """
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        return
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Some messages are written while the library loads, before it reads its log level.
    with _discard_stderr():
        importlib.import_module("tensorflow").config.list_physical_devices()
    for name in "tensorflow", "absl":
        logging.getLogger(name).setLevel(logging.ERROR)


def import_tensorflow_for_command() -> None:
    """Imports TensorFlow quietly, and excludes all existing objects from garbage collection.

    TensorFlow's millions of objects live until the process ends, so scanning them is wasted time.
    It does nothing if TensorFlow is already imported.
    """
    if "tensorflow" in sys.modules:
        return
    gc.disable()
    import_tensorflow_quietly()
    gc.freeze()
    gc.enable()


@contextlib.contextmanager
def reuse_freed_memory() -> Iterator[None]:
    """Context manager that makes glibc's allocator keep large freed memory blocks for reuse.

    By default glibc returns each large block to the system, and XLA allocates one in every step.
    The resulting page faults take a third of a training step. It has no effect with another C
    library.
    """
    libc = _load_glibc()
    if libc is None:
        yield
        return
    libc.malloc_trim(0)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        # These are the values that glibc's dynamic tuning converges to.
        libc.mallopt(M_MMAP_MAX, 65536)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


def release_freed_memory() -> None:
    """Runs the garbage collector, and returns free heap memory to the operating system.

    Models and graphs have reference cycles, so they are freed only by a collection.
    """
    gc.collect()
    trim_heaps()


def trim_heaps() -> None:
    """Returns the free blocks of Arrow's memory pool and of glibc to the operating system."""
    importlib.import_module("pyarrow").default_memory_pool().release_unused()
    if libc := _load_glibc():
        libc.malloc_trim(0)


def _load_glibc() -> ctypes.CDLL | None:
    """Returns the process's C library, or None if it is not glibc."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextlib.contextmanager
def _discard_stderr() -> Iterator[None]:
    """Context manager that discards all output to stderr (descriptor 2), also from native code."""
    sys.stderr.flush()
    original_descriptor = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_descriptor, 2)
            os.close(original_descriptor)
