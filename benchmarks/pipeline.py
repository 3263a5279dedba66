"""Seconds of each step of the TFX pipeline, on generated logs. Run it with .venv-tfx's Python."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import PLAIN_BINDING, write_demo_log

# In the pipeline's output: the name and the seconds of a step that has run.
STEP_PATTERN = re.compile(r"^(\w+) +ran +(\S+) s", re.MULTILINE)


def time_pipeline_steps(config_name: str, event_count: int) -> dict[str, float]:
    """Runs the pipeline for one epoch. Returns each step's seconds, `overhead` and `total`."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log.csv")
        write_demo_log(log_path, event_count, item_count=event_count // 100)
        command = [sys.executable, "-m", "tfx_pipeline.run", "--config", config_name]
        command += ["--data", str(log_path), "--root", f"{directory}/root"]
        command += ["--epochs", "1", "--set", PLAIN_BINDING]
        command += ["--baseline-margin", "1"]  # one epoch may lose to the heuristic baselines
        start_time = time.perf_counter()
        process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
        total_seconds = time.perf_counter() - start_time
    step_seconds = {name: float(seconds) for name, seconds in STEP_PATTERN.findall(process.stdout)}
    overhead_seconds = total_seconds - sum(step_seconds.values())
    return step_seconds | {"overhead": overhead_seconds, "total": total_seconds}


def main() -> None:
    """Records `pipeline`."""
    parser = create_parser(__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[10**5, 10**6])
    parser.add_argument("--config", default="next_item")
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    for event_count in arguments.events:
        case = {"config": arguments.config, "event_count": event_count}
        recorder.record("pipeline", case, time_pipeline_steps(arguments.config, event_count))


if __name__ == "__main__":
    main()
