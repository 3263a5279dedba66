"""Seconds of each command and API, from the start of its process, on generated logs."""

import itertools
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import write_demo_log

IMPORT_SCRIPT = "from tfreq.utils import runtime; runtime.import_tensorflow_for_command()"
READ_SCRIPT = f"""{IMPORT_SCRIPT}
from tfreq.config import read_config
from tfreq.data.readers.loading import load_log
config = read_config("run/config.gin")
log = load_log(config.source, keep_all_rows=True)  # keep_all_rows bypasses the cache
config.data.prepare_training(log)
"""
LOAD_SCRIPT = """import tfreq
model = tfreq.load("run")
model.recommend([["i1", "i2"]], candidates=[["i3", "i4"]] if model.task == "click" else None)
"""


def build_commands(config_name: str) -> dict[str, str]:
    """Returns Python's arguments for each timed command, in an order in which they can run."""
    log_flags = f"--config {shlex.quote(config_name)} --data log.csv"
    training_flags = f"{log_flags} --epochs 1"
    setting = "Training.learning_rate"
    return {
        "help": "-m tfreq.train --help",
        "import": f"-c {shlex.quote(IMPORT_SCRIPT)}",
        "train": f"-m tfreq.train {training_flags} --out run",
        "read": f"-c {shlex.quote(READ_SCRIPT)}",
        "evaluate": "-m tfreq.evaluate --run run",
        "predict": "-m tfreq.predict --run run --data log.csv --out out.csv",
        "export": "-m tfreq.export --run run --out export",
        "export_onnx": "-m tfreq.export --run run --format onnx --out model.onnx",
        "analyse": "-m tfreq.analyse --run run",
        "load": f"-c {shlex.quote(LOAD_SCRIPT)}",
        "prepare": f"-m tfreq.prepare {log_flags} --out prepared",
        "compare": f"-m tfreq.compare {training_flags} --seeds 1 --sweep '{setting} = [1e-3]'",
        "tune": f"-m tfreq.tune {training_flags} --trials 2 --space '{setting} = [1e-3, 3e-3]'",
    }


def time_commands(config_name: str, event_count: int) -> dict[str, float]:
    """Runs every command on a generated log, and returns the seconds of each."""
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        write_demo_log(Path(directory, "log.csv"), event_count, item_count=event_count // 50)
        for name, arguments in build_commands(config_name).items():
            command = [sys.executable, *shlex.split(arguments)]
            start_time = time.perf_counter()
            subprocess.run(command, cwd=directory, stdout=subprocess.DEVNULL, check=True)
            seconds[name] = time.perf_counter() - start_time
    return seconds


def main() -> None:
    """Records `commands`."""
    parser = create_parser(__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[10_000, 300_000])
    parser.add_argument("--configs", nargs="+", default=["next_item", "click"])
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    for config_name, event_count in itertools.product(arguments.configs, arguments.events):
        case = {"config": config_name, "event_count": event_count}
        recorder.record("commands", case, time_commands(config_name, event_count))


if __name__ == "__main__":
    main()
