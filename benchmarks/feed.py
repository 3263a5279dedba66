"""Samples a second that the data loader gives when no model consumes them."""

import tempfile
import time

from benchmarks import streaming
from benchmarks.measurement import call_in_subprocess
from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import create_trainer
from tfreq.utils.runtime import import_tensorflow_quietly, reuse_freed_memory

# The config, and whether the log is impressions with labels or clicks alone.
CASES = (("next_item", "clicks"), ("click", "clicks"), ("click", "impressions"))


def measure_throughput(data_path: str, config_name: str, batch_size: int, seconds: float) -> float:
    """Measures samples a second of reading shards, collating batches and creating tensors."""
    import_tensorflow_quietly()
    from tfreq.training.trainer import Progress
    from tfreq.workflows.options import build_config

    bindings = [streaming.EMBED_ALL_ITEMS, f"Training.batch_size = {batch_size}"]
    trainer = create_trainer(build_config(data_path, config_name, bindings=bindings))
    with reuse_freed_memory():
        batches = trainer.iterate_batches(Progress(0))
        next(batches)
        start_time = time.perf_counter()
        sample_count = 0
        for batch, _ in batches:
            sample_count += int((batch["weight"].numpy() > 0).sum())
            if time.perf_counter() - start_time > seconds:
                break
    return sample_count / (time.perf_counter() - start_time)


def main() -> None:
    """Records `feed`."""
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--items", type=int, default=10**6)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[256, 1024, 4096])
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--keep", help="keep the prepared data in this directory, and reuse it")
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    for config_name, log_kind in CASES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            data_path, _ = streaming.prepare_or_reuse(
                arguments.keep or temporary_directory,
                config_name,
                has_labels=log_kind == "impressions",
                row_count=arguments.rows,
                item_count=arguments.items,
                bindings=[streaming.EMBED_ALL_ITEMS],
            )
            throughputs = {
                f"batch_{batch_size}": call_in_subprocess(
                    measure_throughput,
                    data_path=data_path,
                    config_name=config_name,
                    batch_size=batch_size,
                    seconds=arguments.seconds,
                )
                for batch_size in arguments.batch_sizes
            }
        recorder.record("feed", {"config": config_name, "log_kind": log_kind}, throughputs)


if __name__ == "__main__":
    main()
