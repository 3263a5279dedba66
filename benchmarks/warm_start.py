"""A log split in time: a warm start on the later rows, beside a full retrain.

Both are validated and tested on the same newest rows.
"""

import argparse
import datetime
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measurement import call_in_subprocess
from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import add_set_option
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.utils.runtime import import_tensorflow_quietly

# Fractions of all rows: the parent run's, and those of the validation and of the test split.
PARENT_FRACTION = 0.87
HELD_OUT_FRACTION = 0.04
RECORDED_METRICS = ("AUC", "GAUC", "HR@10", "NDCG@10")


def train_and_score(
    data_path: str, config_name: str, run_path: str, bindings: list[str]
) -> dict[str, Any]:
    """Trains a run without a refit, and returns its epochs, seconds and test metrics."""
    import_tensorflow_quietly()
    import tfreq

    metrics = tfreq.fit(
        data_path, config_name, run_path, bindings=bindings, refit=False, quiet=True
    )
    scores = {name: value for name, value in metrics["test"].items() if name in RECORDED_METRICS}
    return {"epochs": metrics["epochs"], "seconds": metrics["train_seconds"], **scores}


def build_split_bindings(fraction: float) -> list[str]:
    """Returns bindings that split by time, with `fraction` of the rows in each held-out split."""
    return [
        "Data.split = @TimeSplit()",
        f"TimeSplit.valid_share = {fraction}",
        f"TimeSplit.test_share = {fraction}",
    ]


def record_runs(recorder: Recorder, arguments: argparse.Namespace, output_directory: str) -> None:
    """Trains and records the parent run, the full retrain and the warm start."""

    def record_run(name: str, bindings: list[str]) -> str:
        """Trains and records one run, and returns its path."""
        run_path = f"{output_directory}/{name.replace(' ', '-')}"
        values = call_in_subprocess(
            train_and_score,
            data_path=arguments.data,
            config_name=arguments.config,
            run_path=run_path,
            bindings=[*arguments.bindings, *bindings],
        )
        recorder.record("warm_start", {"config": arguments.config, "run": name}, values)
        return run_path

    times = load_log(Source(arguments.data)).rows["time"]
    parent_end = datetime.datetime.fromtimestamp(np.quantile(times, PARENT_FRACTION), datetime.UTC)
    until_binding = f"Source.until = '{parent_end.isoformat()}'"
    parent_path = record_run(
        "parent", [until_binding, *build_split_bindings(HELD_OUT_FRACTION / 2)]
    )
    record_run("full retrain", build_split_bindings(HELD_OUT_FRACTION))
    # A warm start splits only the rows that are new to its parent.
    trained_until = json.loads(Path(parent_path, "run.json").read_text())["trained_until"]
    fraction_of_new_rows = HELD_OUT_FRACTION * len(times) / np.sum(times > trained_until)
    parent_binding = f"Run.init_from = {parent_path!r}"
    record_run("warm start", [parent_binding, *build_split_bindings(fraction_of_new_rows)])


def main() -> None:
    """Records `warm_start`."""
    parser = create_parser(__doc__)
    parser.add_argument("--data", required=True, help="such as the ml-100k directory")
    parser.add_argument("--config", default="click")
    add_set_option(parser)
    parser.add_argument("--out", help="keep the runs in this directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        record_runs(Recorder(arguments.save), arguments, arguments.out or temporary_directory)


if __name__ == "__main__":
    main()
