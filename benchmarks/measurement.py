"""Timing, peak memory, and running a measurement in another process."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

WARM_UP_CALL_COUNT = 2


def time_calls(function: Callable[[], Any], min_seconds: float, min_calls: int = 5) -> list[float]:
    """Calls `function` repeatedly after a warm-up, and returns the seconds of each call.

    It stops when the timed calls have reached both `min_seconds` in total and `min_calls`.
    """
    for _ in range(WARM_UP_CALL_COUNT):
        function()
    durations: list[float] = []
    while len(durations) < min_calls or sum(durations) < min_seconds:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return durations


def summarize_latency(durations: Sequence[float]) -> dict[str, float]:
    """Returns the median and the 99th percentile of `durations` in seconds, as milliseconds."""
    p50, p99 = 1000 * np.percentile(durations, [50, 99])
    return {"p50_ms": p50, "p99_ms": p99}


def read_peak_memory_gb() -> float:
    """Reads this process's peak resident memory. Unlike `ru_maxrss`, it excludes the parent's."""
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024 / 1e9


def run_json_command(command: Sequence[object]) -> Any:
    """Runs `command`, and parses the last line of its output as JSON."""
    arguments = [str(argument) for argument in command]
    process = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def call_in_subprocess(function: Callable[..., Any], **arguments: Any) -> Any:
    """Calls `function` in a new process, so that its memory and threads affect no other one.

    The `arguments` must be Python literals, and the return value must be JSON-serializable.
    """
    module_spec = sys.modules[function.__module__].__spec__
    assert module_spec
    script = (
        f"import json; from {module_spec.name} import {function.__name__} as function; "
        f"print(json.dumps(function(**{arguments!r})))"
    )
    return run_json_command([sys.executable, "-c", script])


def add_torch_option(parser: argparse.ArgumentParser) -> None:
    """Adds `--torch`, the interpreter that `run_torch_baseline` takes."""
    parser.add_argument(
        "--torch", metavar="PYTHON", help="a Python with PyTorch, to run the baseline beside ours"
    )


def run_torch_baseline(
    python: str, model_name: str, compiled: bool = False, **options: object
) -> dict[str, float]:
    """Runs the papers' model in PyTorch, and returns its training and scoring samples a second.

    Args:
        python: An interpreter with PyTorch.
        model_name: `hytifrec` or `fedin`.
        compiled: Whether to use `torch.compile`.
        options: The flags of `torch_baseline.py`: `items`, `length`, `batch`, `steps`, `device`.
    """
    script = Path(__file__).with_name("torch_compiled.py" if compiled else "torch_baseline.py")
    flags = [f"--{name}={value}" for name, value in options.items()]
    return run_json_command([python, script, model_name, *flags])
