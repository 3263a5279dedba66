"""Peak memory of preparation and of a run on prepared data, by the size of log and catalog."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.measurement import call_in_subprocess, read_peak_memory_gb
from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import add_set_option
from benchmarks.scale import CATEGORY_COUNT, ROWS_PER_USER, sample_skewed_items

FILE_ROW_COUNT = 5_000_000
START_TIMESTAMP = 1_700_000_000
DURATION_SECONDS = 30 * 86_400
# A run's epoch is truncated to these, and so is its refit.
PARTITION_COUNT = 4
STEPS_PER_PARTITION = 20
EMBED_ALL_ITEMS = "Data.min_count = 1"


def write_parquet_log(directory: str, row_count: int, item_count: int, has_labels: bool) -> None:
    """Writes a log in time order. Its first rows list every item, so that all get an embedding."""
    rng = np.random.default_rng(0)
    for start in range(0, row_count, FILE_ROW_COUNT):
        row_indices = np.arange(start, min(start + FILE_ROW_COUNT, row_count))
        sampled_items = sample_skewed_items(rng, item_count, len(row_indices))
        items = np.where(row_indices < item_count, row_indices, sampled_items)
        columns = {
            "user": rng.integers(row_count // ROWS_PER_USER, size=len(row_indices)),
            "item": items,
            "category": items % CATEGORY_COUNT,
            "time": START_TIMESTAMP + row_indices * DURATION_SECONDS // row_count,
        }
        if has_labels:
            columns["label"] = rng.random(len(row_indices)) < 0.1 + items % 7 / 20
        pyarrow.parquet.write_table(pa.table(columns), f"{directory}/{start}.parquet")


def read_resource_usage(prefix: str) -> dict[str, float]:
    """Returns this process's CPU seconds and peak memory, under keys that start with `prefix`."""
    return {
        f"{prefix}_cpu_seconds": time.process_time(),
        f"{prefix}_peak_gb": read_peak_memory_gb(),
    }


def measure_preparation(
    log_path: str, config_name: str, data_path: str, bindings: list[str]
) -> dict[str, float]:
    """Prepares the log into `data_path`, and returns the resource usage of this process."""
    import tfreq.workflows

    tfreq.workflows.prepare(log_path, config_name, data_path, bindings=bindings, quiet=True)
    return read_resource_usage("prepare")


def measure_run(data_path: str, config_name: str, bindings: list[str]) -> dict[str, float | None]:
    """Makes a whole run with one truncated epoch, and returns this process's resource usage."""
    import tfreq
    from tfreq.training.epochs import EpochPlan, PartitionBatches
    from tfreq.workflows.options import build_config

    iterate_all_partitions = EpochPlan.iterate_partitions

    def iterate_truncated_partitions(*arguments: Any) -> Iterator[PartitionBatches]:
        """Yields the first steps of an epoch's first partitions."""
        for partition in itertools.islice(iterate_all_partitions(*arguments), PARTITION_COUNT):
            yield partition._replace(batch_indices=partition.batch_indices[:STEPS_PER_PARTITION])

    with (
        tempfile.TemporaryDirectory() as run_path,
        mock.patch.object(EpochPlan, "iterate_partitions", iterate_truncated_partitions),
    ):
        tfreq.fit(data_path, config_name, run_path, epochs=1, bindings=bindings, quiet=True)
    config = build_config(data_path, config_name, bindings=bindings)
    return {**read_resource_usage("run"), "max_eval_samples": config.data.max_eval_samples}


def prepare_or_reuse(
    parent_directory: str,
    config_name: str,
    has_labels: bool,
    row_count: int,
    item_count: int,
    bindings: list[str],
) -> tuple[str, dict[str, float]]:
    """Generates and prepares a log below `parent_directory`, unless it is there already.

    Returns:
        The path of the prepared data, and the preparation's resource usage, or {} if it is reused.
    """
    log_kind = "impressions" if has_labels else "clicks"
    data_path = f"{parent_directory}/{config_name}-{log_kind}-{row_count}-{item_count}"
    if Path(data_path).exists():
        return data_path, {}
    with tempfile.TemporaryDirectory() as log_path:
        call_in_subprocess(
            write_parquet_log,
            directory=log_path,
            row_count=row_count,
            item_count=item_count,
            has_labels=has_labels,
        )
        usage = call_in_subprocess(
            measure_preparation,
            log_path=log_path,
            config_name=config_name,
            data_path=data_path,
            bindings=bindings,
        )
    return data_path, usage


def main() -> None:
    """Records `streaming`."""
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10**7, 10**8])
    parser.add_argument("--items", type=int, default=10**6)
    parser.add_argument("--configs", nargs="+", default=["next_item", "click"])
    add_set_option(parser)
    parser.add_argument("--keep", help="keep the prepared data in this directory, and reuse it")
    parser.add_argument("--no-run", action="store_true", help="only prepare")
    arguments = parser.parse_args()
    bindings = [EMBED_ALL_ITEMS, *arguments.bindings]
    recorder = Recorder(arguments.save)
    for row_count, config_name in itertools.product(arguments.rows, arguments.configs):
        with tempfile.TemporaryDirectory() as temporary_directory:
            data_path, values = prepare_or_reuse(
                arguments.keep or temporary_directory,
                config_name,
                has_labels=config_name == "click",
                row_count=row_count,
                item_count=arguments.items,
                bindings=bindings,
            )
            if not arguments.no_run:
                values |= call_in_subprocess(
                    measure_run, data_path=data_path, config_name=config_name, bindings=bindings
                )
        case = {"config": config_name, "row_count": row_count, "item_count": arguments.items}
        recorder.record("streaming", case, values)


if __name__ == "__main__":
    main()
