"""Generated logs in Taobao's format: the cost of reading them into memory, and of a step."""

import functools
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.measurement import call_in_subprocess, read_peak_memory_gb, time_calls
from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import PLAIN_BINDING, create_trainer, iterate_training_steps
from tfreq.utils.runtime import import_tensorflow_quietly, reuse_freed_memory

CHUNK_ROW_COUNT = 2_000_000
# These four are as in Taobao's full file.
CATEGORY_COUNT = 9439
ROWS_PER_USER = 100
ROWS_PER_ITEM = 25
TIME_RANGE = (1_511_539_200, 1_512_316_800)
# In the log on which steps are timed. A user has so many events that nearly all histories are full.
STEP_LOG_ROWS_PER_ITEM = 2
STEP_LOG_ROWS_PER_USER = 1000
STEP_BINDINGS = (
    PLAIN_BINDING,
    "Data.split = @LeaveOneOut()",
    "LeaveOneOut.all_items_known = True",
    "Data.min_count = 1",
)
ROUND_COUNT = 3


def sample_skewed_items(rng: np.random.Generator, item_count: int, row_count: int) -> np.ndarray:
    """Samples item ids, a third of them among the top 1% of the items, whose ids are scattered."""
    popularity_ranks = (item_count * rng.random(row_count) ** 4).astype("int64")
    return popularity_ranks * 1_000_003 % item_count


def write_taobao_log(path: Path, row_count: int) -> None:
    """Writes a CSV file in Taobao's format, but in random row order, which is the harder case."""
    rng = np.random.default_rng(0)
    behaviors = pa.array(["pv"] * 27 + ["cart", "fav", "buy"])
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        for start in range(0, row_count, CHUNK_ROW_COUNT):
            chunk_size = min(CHUNK_ROW_COUNT, row_count - start)
            items = sample_skewed_items(rng, row_count // ROWS_PER_ITEM, chunk_size)
            columns = {
                "user": rng.integers(row_count // ROWS_PER_USER, size=chunk_size),
                "item": items,
                "category": items % CATEGORY_COUNT,
                "behavior": behaviors.take(rng.integers(len(behaviors), size=chunk_size)),
                "time": rng.integers(TIME_RANGE[0], TIME_RANGE[1], size=chunk_size),
            }
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def measure_reading(path: str) -> dict[str, float]:
    """Measures the seconds and peak memory to read and split a log, with every click a sample."""
    import_tensorflow_quietly()
    from tfreq.config import read_config
    from tfreq.data.readers.loading import load_log

    values = {"Source.dataset": "taobao", "Source.path": path}
    config = read_config("click", [PLAIN_BINDING], values)
    start_time = time.perf_counter()
    config.data.prepare_training(load_log(config.source))
    return {"seconds": time.perf_counter() - start_time, "peak_gb": read_peak_memory_gb()}


def generate_step_log(item_count: int, row_count: int, with_categories: bool) -> pa.Table:
    """Generates a log in which each of `item_count` items occurs at least once."""
    rng = np.random.default_rng(0)
    repeated_items = sample_skewed_items(rng, item_count, row_count - item_count)
    items = rng.permutation(np.append(np.arange(item_count), repeated_items))
    columns = {"user": np.arange(row_count) // STEP_LOG_ROWS_PER_USER, "item": items}
    if with_categories:
        columns["category"] = items % CATEGORY_COUNT
    return pa.table(columns)


def measure_step_ms(config_name: str, item_counts: list[int]) -> list[float]:
    """Measures the median milliseconds of a step for each catalog size, on logs of equal length."""
    import_tensorflow_quietly()
    from tfreq.config import read_config

    is_click = config_name == "click"
    bindings = list(STEP_BINDINGS)
    if not is_click:
        bindings.append("NextItem.sampled_softmax = True")
    config = read_config(config_name, bindings)
    row_count = STEP_LOG_ROWS_PER_ITEM * max(item_counts)
    step_functions = []
    for item_count in item_counts:
        log = generate_step_log(item_count, row_count, with_categories=is_click)
        steps = iterate_training_steps(create_trainer(config, log))
        step_functions.append(functools.partial(next, steps))
    durations_by_size: list[list[float]] = [[] for _ in item_counts]
    with reuse_freed_memory():
        for _ in range(ROUND_COUNT):  # interleaved, so that all sizes see the same machine load
            for run_step, durations in zip(step_functions, durations_by_size, strict=True):
                durations.extend(time_calls(run_step, min_seconds=1.5))
    return [1000 * statistics.median(durations) for durations in durations_by_size]


def main() -> None:
    """Records `scale_reading` and `scale_steps`."""
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[10**6, 10**7, 10**8])
    parser.add_argument(
        "--items", type=int, nargs=2, default=[10_000, 4_000_000], metavar=("SMALL", "LARGE")
    )
    parser.add_argument("--configs", nargs="*", default=["click", "next_item"])
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    for row_count in arguments.rows:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["TFREQ_CACHE"] = directory
            path = Path(directory, "UserBehavior.csv")
            write_taobao_log(path, row_count)
            values = call_in_subprocess(measure_reading, path=str(path))
        recorder.record("scale_reading", {"row_count": row_count}, values)
    for config_name in arguments.configs:
        small_step_ms, large_step_ms = call_in_subprocess(
            measure_step_ms, config_name=config_name, item_counts=arguments.items
        )
        values = {
            "small_item_count": arguments.items[0],
            "large_item_count": arguments.items[1],
            "small_step_ms": small_step_ms,
            "large_step_ms": large_step_ms,
            "ratio": large_step_ms / small_step_ms,
        }
        recorder.record("scale_steps", {"config": config_name}, values)


if __name__ == "__main__":
    main()
