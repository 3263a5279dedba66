"""The time of a training step by the length of the histories, on generated logs."""

import statistics

import numpy as np
import pyarrow as pa

from benchmarks.measurement import time_calls
from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import PLAIN_BINDING, create_trainer, iterate_training_steps
from tfreq.utils.runtime import import_tensorflow_quietly, reuse_freed_memory

BATCH_SIZE = 64
ITEM_COUNT = 3000
EVENT_COUNT = 200_000
# So many that nearly all histories are full.
EVENTS_PER_USER = 50_000
MODEL_NAMES = {"next_item": "HyTiFRec", "click": "FEDIN"}


def measure_step_ms(config_name: str, length: int) -> float:
    """Measures the median milliseconds of a training step on histories of `length` events."""
    import_tensorflow_quietly()
    from tfreq.config import read_config

    items = np.random.default_rng(0).integers(ITEM_COUNT, size=EVENT_COUNT)
    users = np.arange(EVENT_COUNT) // EVENTS_PER_USER
    log = pa.table({"user": users, "item": items, "category": items % 50})
    values = {f"{MODEL_NAMES[config_name]}.max_length": length, "Training.batch_size": BATCH_SIZE}
    config = read_config(config_name, [PLAIN_BINDING], values)
    steps = iterate_training_steps(create_trainer(config, log))
    with reuse_freed_memory():
        return 1000 * statistics.median(time_calls(lambda: next(steps), min_seconds=1.5))


def main() -> None:
    """Records `lengths`, with each time's ratio to that of the first length."""
    parser = create_parser(__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[50, 200, 1000])
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    first_step_ms: dict[str, float] = {}
    for length in arguments.lengths:
        values = {}
        for config_name, model_name in MODEL_NAMES.items():
            prefix = model_name.lower()
            step_ms = measure_step_ms(config_name, length)
            values[f"{prefix}_ms"] = step_ms
            if prefix in first_step_ms:
                values[f"{prefix}_ratio"] = step_ms / first_step_ms[prefix]
            else:
                first_step_ms[prefix] = step_ms
        recorder.record("lengths", {"length": length}, values)


if __name__ == "__main__":
    main()
