"""Training samples per second on real data, beside the papers' PyTorch code.

The datasets are in $TFREQ_DATA. Our rate includes the input pipeline; the baseline has none.
"""

import collections
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.arithmetic import count_step_flops, measure_peak_flops
from benchmarks.measurement import add_torch_option, run_torch_baseline, time_calls
from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import (
    DATA_DIRECTORY,
    PLAIN_BINDING,
    add_set_option,
    create_trainer,
    iterate_training_steps,
)
from tfreq.utils.runtime import import_tensorflow_quietly, reuse_freed_memory

CONFIG_NAMES = {"beauty": "beauty", "lastfm": "lastfm", "ml-1m": "ml1m", "ml-1m-clicks": "click"}
PLUS_CONFIG_NAMES = {"lastfm": "lastfm_plus", "ml-1m": "ml1m_plus"}
# The history lengths of the papers, which the baseline always reads.
BASELINE_LENGTHS = {"hytifrec": 50, "fedin": 100}
FEDIN_PAPER_SIZES = ("FEDIN.spectral_units = (128, 128)", "FEDIN.patch_units = 256")
# For each result of the baseline, whether it runs under `torch.compile`.
BASELINE_MODES = {"torch_samples_per_second": False, "compiled_samples_per_second": True}


def measure_first_step_seconds(config_text: str) -> float:
    """Measures the seconds from starting `tfreq.train` to the checkpoint after its first step."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.gin").write_text(config_text + "Training.checkpoint_seconds = 0")
        command = [sys.executable, "-m", "tfreq.train", "--config", "config.gin", "--out", "run"]
        start_time = time.perf_counter()
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
            while not Path(directory, "run/checkpoints/state.json").exists():
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, command)
                time.sleep(0.05)
            process.kill()
            return time.perf_counter() - start_time


def build_variant_configs(dataset: str, bindings: list[str]) -> dict[str, Any]:
    """Builds a dataset's configs: at the baseline's sizes, as shipped, and its `_plus` config."""
    from tfreq.config import read_config

    config_name = CONFIG_NAMES[dataset]
    path_setting = {"Source.path": str(DATA_DIRECTORY.absolute() / dataset)}
    shipped_config = read_config(config_name, bindings, path_setting)
    size_bindings = [PLAIN_BINDING]
    if shipped_config.run.model == "fedin":
        size_bindings += FEDIN_PAPER_SIZES
    configs = {
        "equal_sizes": read_config(config_name, [*size_bindings, *bindings], path_setting),
        "shipped": shipped_config,
    }
    if plus_name := PLUS_CONFIG_NAMES.get(dataset):
        configs[plus_name] = read_config(plus_name, bindings, path_setting)
    return configs


def measure_throughputs(
    trainers: dict[str, Any], model_name: str, torch_python: str | None, round_count: int
) -> dict[str, float]:
    """Measures the median samples a second of each trainer, and of each of `BASELINE_MODES`."""
    step_iterators = {name: iterate_training_steps(trainer) for name, trainer in trainers.items()}
    throughputs = collections.defaultdict(list)
    for _ in range(round_count):  # interleaved, so that all see the same machine load
        for name, steps in step_iterators.items():
            with reuse_freed_memory():
                durations = time_calls(functools.partial(next, steps), min_seconds=4)
            throughputs[name].append(trainers[name].samples_per_step / statistics.mean(durations))
        if not torch_python:
            continue
        for name, compiled in BASELINE_MODES.items():
            baseline = run_torch_baseline(
                torch_python,
                model_name,
                compiled=compiled,
                items=trainers["shipped"].task.schema.catalog.num_embedded,
                length=BASELINE_LENGTHS[model_name],
                batch=trainers["shipped"].settings.batch_size,
                steps=6,
            )
            throughputs[name].append(baseline["train_samples_per_second"])
    return {name: statistics.median(values) for name, values in throughputs.items()}


def record_dataset(
    recorder: Recorder,
    dataset: str,
    bindings: list[str],
    torch_python: str | None,
    round_count: int,
) -> None:
    """Records a row of `training` for each variant of one dataset's config."""
    configs = build_variant_configs(dataset, bindings)
    trainers = {variant: create_trainer(config) for variant, config in configs.items()}
    model_name = configs["shipped"].run.model
    throughputs = measure_throughputs(trainers, model_name, torch_python, round_count)
    baseline_throughputs = {name: throughputs[name] for name in BASELINE_MODES if torch_python}
    for variant, config in configs.items():
        trainer = trainers[variant]
        peak_flops = measure_peak_flops()
        min_step_seconds = count_step_flops(trainer) / peak_flops
        values = {
            "model": config.model.__name__,
            "batch_size": config.training.batch_size,
            "samples_per_second": throughputs[variant],
            "limit_samples_per_second": trainer.samples_per_step / min_step_seconds,
            "peak_gflops": peak_flops / 1e9,
            "first_step_seconds": measure_first_step_seconds(config.text),
            **baseline_throughputs,
        }
        if baseline_throughputs:
            values["ratio"] = throughputs[variant] / max(baseline_throughputs.values())
        recorder.record("training", {"dataset": dataset, "variant": variant}, values)


def main() -> None:
    """Records `training`."""
    parser = create_parser(__doc__)
    add_torch_option(parser)
    parser.add_argument("--datasets", nargs="+", choices=CONFIG_NAMES, default=list(CONFIG_NAMES))
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each side")
    add_set_option(parser)
    arguments = parser.parse_args()
    import_tensorflow_quietly()
    recorder = Recorder(arguments.save)
    for dataset in arguments.datasets:
        record_dataset(recorder, dataset, arguments.bindings, arguments.torch, arguments.rounds)


if __name__ == "__main__":
    main()
