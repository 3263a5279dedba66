"""Purchases with next_item.gin beside LightGBM, under the protocol of `target_event_peer.py`.

A log is a CSV file with the columns user, item, time and event. This needs LightGBM.
"""

import tempfile
import time
from pathlib import Path

import tfreq
from benchmarks import target_event_peer
from benchmarks.real_logs import CUTOFF, TEST_SPLIT, compute_list_metrics
from benchmarks.recording import Recorder, average_values, create_parser


def measure_run(
    log: target_event_peer.EventLog, target_event: str, horizon: str | None, seed: int
) -> dict[str, float]:
    """Trains on the rows before the test split, and returns the metrics of the test requests."""
    rows = log.sample(TEST_SPLIT)
    requests = [target_event_peer.build_request(log, row) for row in rows]
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "train.csv")
        log.rows[log.part < TEST_SPLIT].sort_index().to_csv(log_path, index=False)
        start_time = time.process_time()
        tfreq.fit(
            log_path,
            "next_item",
            Path(directory, "run"),
            target=f"event = '{target_event}'",
            horizon=horizon,
            seed=seed,
        )
        cpu_seconds = time.process_time() - start_time
        items, _ = tfreq.load(Path(directory, "run")).recommend(
            [request["history"] for request in requests],
            CUTOFF,
            times=[request["times"] for request in requests],
            now=[request["time"] for request in requests],
            event=[request["events"] for request in requests],
        )
    scores = compute_list_metrics(items, log.names[log.item[rows]]) | {"cpu_seconds": cpu_seconds}
    print(f"Seed {seed}: {scores}", flush=True)
    return scores


def main() -> None:
    """Records `purchases`."""
    parser = create_parser(__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--target", default="purchase")
    parser.add_argument("--horizon")
    parser.add_argument("--lead-seconds", type=float, default=0)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    log = target_event_peer.EventLog(arguments.log, arguments.target, arguments.lead_seconds)
    seed_scores = [
        measure_run(log, arguments.target, arguments.horizon, seed) for seed in arguments.seeds
    ]
    mean_scores = average_values(seed_scores)
    peer_scores = target_event_peer.evaluate_peers(log)
    lightgbm_ndcg = peer_scores["LightGBM"]["NDCG@10"]
    case = {
        "log": arguments.log.stem,
        "horizon": arguments.horizon or "none",
        "lead_seconds": arguments.lead_seconds,
    }
    values = {
        "request_count": len(log.sample(TEST_SPLIT)),
        "history_ndcg": peer_scores["own history"]["NDCG@10"],
        "lightgbm_ndcg": lightgbm_ndcg,
        "tfreq_ndcg": mean_scores["NDCG@10"],
        "min_ndcg": min(scores["NDCG@10"] for scores in seed_scores),
        "max_ndcg": max(scores["NDCG@10"] for scores in seed_scores),
        "gain_over_lightgbm": mean_scores["NDCG@10"] / lightgbm_ndcg - 1,
        "cpu_seconds": mean_scores["cpu_seconds"],
    }
    recorder.record("purchases", case, values)


if __name__ == "__main__":
    main()
