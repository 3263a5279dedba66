"""next_item.gin beside heuristics and LightGBM, under the protocol of `next_item_peers.py`.

A log is a CSV file with the columns user, item and time. This needs LightGBM.
"""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import tfreq
from benchmarks import next_item_peers
from benchmarks.measurement import time_calls
from benchmarks.recording import Recorder, average_values, create_parser
from benchmarks.runs import add_set_option
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.serving.recommender import Recommender

# The index of the newest 10% in `next_item_peers.Log.part`.
TEST_SPLIT = 2
CUTOFF = 10
LATENCY_HISTORY_LENGTH = 50


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A run's final model, its model from before the refit, if any, and its wall-clock times."""

    model: TrainedModel
    model_before_refit: TrainedModel | None
    seconds: float
    refit_seconds: float | None


def train_run(log: next_item_peers.Log, seed: int, bindings: list[str]) -> TrainedRun:
    """Trains `next_item.gin` on the rows of `log` before its test split."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        log_path = Path(temporary_directory, "train.csv")
        run_path = Path(temporary_directory, "run")
        log.rows[log.part < TEST_SPLIT].sort_index().to_csv(log_path, index=False)
        start_time = time.perf_counter()
        tfreq.fit(log_path, "next_item", run_path, seed=seed, bindings=bindings, quiet=True)
        seconds = time.perf_counter() - start_time
        directory = RunDirectory(run_path)
        model_before_refit = directory.load_before_refit()
        refit_seconds = None
        if model_before_refit:
            # The refit begins when the tested model is stored, and ends when the final one is.
            refit_start_time = (run_path / "before_refit/run.json").stat().st_mtime
            refit_seconds = (run_path / "run.json").stat().st_mtime - refit_start_time
        return TrainedRun(directory.load_model(), model_before_refit, seconds, refit_seconds)


def score_model(
    model: TrainedModel, log: next_item_peers.Log, use_timestamps: bool = True
) -> dict[str, float]:
    """Returns the HR@10 and NDCG@10 of `model` on the protocol's test requests."""
    rows = log.sample(TEST_SPLIT)
    requests = [next_item_peers.request(log, row) for row in rows]
    histories = [request["history"] for request in requests]
    time_inputs: dict[str, Any] = {}
    if use_timestamps:
        time_inputs["times"] = [request["times"] for request in requests]
        time_inputs["now"] = [request["time"] for request in requests]
    items, _ = Recommender(model).recommend(histories, CUTOFF, **time_inputs)
    return compute_list_metrics(items, log.names[log.item[rows]])


def compute_list_metrics(items: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Returns the HR@10 and NDCG@10 of the lists `items` `[n, k]`, each with one of `targets`."""
    is_target = items == targets[:, None]
    ranks = np.where(is_target.any(axis=1), is_target.argmax(axis=1) + 1, np.inf)
    return next_item_peers.metrics(ranks)


def measure_latency_ms(model: TrainedModel, log: next_item_peers.Log) -> float:
    """Measures the median milliseconds of one request with `LATENCY_HISTORY_LENGTH` events."""
    recommender = Recommender(model)
    history = list(log.names[log.item[:LATENCY_HISTORY_LENGTH]])
    times = np.sort(log.time[:LATENCY_HISTORY_LENGTH]).tolist()
    durations = time_calls(
        lambda: recommender.recommend([history], CUTOFF, times=[times], now=times[-1:]),
        min_seconds=2,
    )
    return 1000 * statistics.median(durations)


def measure_ablations(run: TrainedRun, log: next_item_peers.Log) -> dict[str, Any]:
    """Returns a run's NDCG@10 without each of its parts, and the times that the parts cost."""
    network = run.model.drop_reranker()
    values = {
        "model": type(run.model.model).__name__.lower(),
        "without_times_ndcg": score_model(run.model, log, use_timestamps=False)["NDCG@10"],
        "without_reranker_ndcg": score_model(network, log)["NDCG@10"],
        "full_ms": measure_latency_ms(run.model, log),
        "without_reranker_ms": measure_latency_ms(network, log),
        "refit_seconds": run.refit_seconds,
    }
    if run.model_before_refit:
        values["without_refit_ndcg"] = score_model(run.model_before_refit, log)["NDCG@10"]
    return values


def score_peers(log: next_item_peers.Log, tfreq_ndcg: float) -> dict[str, float]:
    """Returns the scores of the best heuristic and of LightGBM, and our gain over the better."""
    peer_scores = next_item_peers.peers(log)
    lightgbm = peer_scores.pop("LightGBM")
    heuristic = max(peer_scores.values(), key=lambda scores: scores["NDCG@10"])
    return {
        "counting_hr": heuristic["HR@10"],
        "counting_ndcg": heuristic["NDCG@10"],
        "lightgbm_hr": lightgbm["HR@10"],
        "lightgbm_ndcg": lightgbm["NDCG@10"],
        "gain_over_best_peer": tfreq_ndcg / max(heuristic["NDCG@10"], lightgbm["NDCG@10"]) - 1,
    }


def main() -> None:
    """Records `real_logs`, and the first seed's `real_logs_ablations`."""
    parser = create_parser(__doc__)
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add_set_option(parser)
    parser.add_argument("--parts", action="store_true", help="also score without each part")
    parser.add_argument("--peers", action="store_true", help="also score the peers")
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    for path in arguments.logs:
        log = next_item_peers.Log(path)
        case = {"log": path.stem, "settings": "; ".join(arguments.bindings)}
        seed_scores: list[dict[str, float]] = []
        seed_seconds = []
        for seed in arguments.seeds:
            run = train_run(log, seed, arguments.bindings)
            scores = score_model(run.model, log)
            if arguments.parts and not seed_scores:
                ablations = {"full_ndcg": scores["NDCG@10"], **measure_ablations(run, log)}
                recorder.record("real_logs_ablations", case, ablations)
            seed_scores.append(scores)
            seed_seconds.append(run.seconds)
        mean_scores = average_values(seed_scores)
        values = {
            "row_count": len(log.rows),
            "tfreq_hr": mean_scores["HR@10"],
            "tfreq_ndcg": mean_scores["NDCG@10"],
            "min_seconds": min(seed_seconds),
            "max_seconds": max(seed_seconds),
        }
        if arguments.peers:
            values |= score_peers(log, mean_scores["NDCG@10"])
        recorder.record("real_logs", case, values)


if __name__ == "__main__":
    main()
