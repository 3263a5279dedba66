"""Our baselines beside the libraries that a user would pick instead. The data is in $TFREQ_DATA."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import peer_libraries
from benchmarks.measurement import run_json_command, time_calls
from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import (
    DATA_DIRECTORY,
    PLAIN_BINDING,
    create_task,
    create_trainer,
    iterate_training_steps,
)
from tfreq.utils.runtime import import_tensorflow_quietly, reuse_freed_memory

# For each dataset, a config name and then bindings for it.
NEXT_ITEM_CASES = {
    "lastfm": ["lastfm"],
    "ml-100k": ["ml1m", "Source.dataset = None"],
    "ml-1m": ["ml1m"],
    "beauty": ["beauty"],
}
VALIDATION_BATCH_SIZE = 256

# For each epoch, the seconds so far and the validation NDCG@10.
type LearningCurve = list[tuple[float, float]]


def call_peer(python: str, function: Callable[..., Any], **arguments: Any) -> Any:
    """Calls a `function` of `peer_libraries` in the interpreter `python`."""
    # The peer keeps freed memory, as we do. Page faults would otherwise be half of its time.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**32))
    script = peer_libraries.__file__
    return run_json_command([python, script, function.__name__, json.dumps(arguments)])


def list_sequences(config: Any) -> list[list[int]]:
    """Lists each user's training items followed by the validation item, under `config`'s split."""
    from tfreq.data.log import Split

    _, task = create_task(config)
    samples = task.splits[Split.VALID]
    items = task.dataset.events.items
    rows = zip(samples.start, samples.end, samples.target.tolist(), strict=True)
    return [[*items[start:end].tolist(), target] for start, end, target in rows]


def train_until_score(config: Any, target_score: float) -> LearningCurve:
    """Trains our model until its validation NDCG@10 reaches `target_score` or converges.

    The seconds include reading the cached log and compiling, and exclude validation.
    """
    from tfreq.data.log import Split
    from tfreq.evaluation.registry import create_evaluation
    from tfreq.training.prediction_runner import PredictionRunner

    start_time = time.perf_counter()
    trainer = create_trainer(config)
    elapsed_seconds = time.perf_counter() - start_time
    steps = iterate_training_steps(trainer)
    samples = trainer.task.splits[Split.VALID]
    evaluation = create_evaluation(trainer.task)
    predictor = trainer.task.create_predictor(None)
    runner = PredictionRunner(
        trainer.strategy, predictor, trainer.model, samples, VALIDATION_BATCH_SIZE
    )
    curve: LearningCurve = []
    with reuse_freed_memory():
        while not peer_libraries.has_converged([score for _, score in curve]):
            start_time = time.perf_counter()
            for _ in range(trainer.epoch_plan.step_count):
                next(steps)
            elapsed_seconds += time.perf_counter() - start_time
            with trainer.use_averaged_weights():
                score = evaluation.compute_metrics(samples, runner.run())["NDCG@10"]
            assert score is not None
            curve.append((elapsed_seconds, score))
            if score >= target_score:
                break
    return curve


def find_seconds_to_score(curve: LearningCurve, target_score: float) -> float | None:
    """Returns the seconds at which `curve` first reaches `target_score`, or None if never."""
    return next((seconds for seconds, score in curve if score >= target_score), None)


def compare_next_item(python: str, dataset: str, dropout: float) -> dict[str, float | None]:
    """Trains RecTools until it converges, and each of our models until it validates as well."""
    from tfreq.config import read_config

    config_name, *bindings = NEXT_ITEM_CASES[dataset]
    path_setting = {"Source.path": str(DATA_DIRECTORY / dataset)}
    sasrec_bindings = [PLAIN_BINDING, "Run.model = 'sasrec'", f"SASRec.dropout = {dropout}"]
    configs = {
        "sasrec": read_config(config_name, [*bindings, *sasrec_bindings], path_setting),
        "hytifrec": read_config(config_name, bindings, path_setting),
    }
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(list_sequences(configs["sasrec"]), file)
        file.flush()
        peer_curve = call_peer(
            python, peer_libraries.train_sasrec, sequences_path=file.name, dropout=dropout
        )
    best_epoch = int(np.argmax([score for _, score in peer_curve]))
    peer_seconds, peer_score = peer_curve[best_epoch]
    values = {"peer_ndcg": peer_score, "peer_epochs": best_epoch + 1, "peer_seconds": peer_seconds}
    # The peer's last gains are slow, so there is a second, lower target.
    target_scores = {"ratio": peer_score, "ratio_to_95_percent": 0.95 * peer_score}
    for name, config in configs.items():
        curve = train_until_score(config, peer_score)
        values[f"{name}_seconds"] = find_seconds_to_score(curve, peer_score)
        for key, target_score in target_scores.items():
            seconds = find_seconds_to_score(curve, target_score)
            peer_target_seconds = find_seconds_to_score(peer_curve, target_score)
            if seconds and peer_target_seconds:
                values[f"{name}_{key}"] = peer_target_seconds / seconds
    return values


def compare_click(python: str, model_name: str, round_count: int) -> dict[str, float]:
    """Measures the training samples a second of our click model and of DeepCTR-Torch's."""
    from tfreq.config import read_config

    values = {"Run.model": model_name, "Source.path": str(DATA_DIRECTORY / "ml-1m-clicks")}
    config = read_config("click", [PLAIN_BINDING], values)
    trainer = create_trainer(config)
    steps = iterate_training_steps(trainer)
    max_length = trainer.model.max_length
    batch_size = config.training.batch_size
    assert batch_size
    lengths = np.random.default_rng(0).choice(trainer.objective.samples.lengths, 4 * batch_size)
    throughputs = []
    peer_throughputs = []
    for _ in range(round_count):  # interleaved, so that both sides see the same machine load
        with reuse_freed_memory():
            step_seconds = statistics.mean(time_calls(lambda: next(steps), min_seconds=3))
        throughputs.append(trainer.samples_per_step / step_seconds)
        peer_throughput = call_peer(
            python,
            peer_libraries.measure_click_throughput,
            model_name=model_name,
            field_sizes=trainer.model.items.sizes,
            lengths=np.minimum(lengths, max_length).tolist(),
            max_length=max_length,
            batch_size=batch_size,
        )
        peer_throughputs.append(peer_throughput)
    throughput = statistics.median(throughputs)
    peer_throughput = statistics.median(peer_throughputs)
    return {
        "samples_per_second": throughput,
        "peer_samples_per_second": peer_throughput,
        "ratio": throughput / peer_throughput,
    }


def main() -> None:
    """Records `peers_click` and `peers_next_item`."""
    parser = create_parser(__doc__)
    model_names = ["din", "dien", "sasrec"]
    parser.add_argument("--python", required=True, help="with rectools[torch] and deepctr-torch")
    parser.add_argument("--models", nargs="+", choices=model_names, default=model_names)
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each side")
    parser.add_argument(
        "--datasets", nargs="+", choices=NEXT_ITEM_CASES, default=["lastfm", "ml-100k"]
    )
    parser.add_argument("--dropout", type=float, default=0.2, help="of both SASRecs")
    arguments = parser.parse_args()
    import_tensorflow_quietly()
    recorder = Recorder(arguments.save)
    for model_name in arguments.models:
        if model_name != "sasrec":
            throughputs = compare_click(arguments.python, model_name, arguments.rounds)
            recorder.record("peers_click", {"model": model_name.upper()}, throughputs)
            continue
        for dataset in arguments.datasets:
            values = compare_next_item(arguments.python, dataset, arguments.dropout)
            recorder.record("peers_next_item", {"dataset": dataset}, values)


if __name__ == "__main__":
    main()
