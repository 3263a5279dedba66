"""Test scores of the datasets' configs over several seeds, without and with the reranker.

The datasets keep only items with five events. An item with fewer in training must therefore occur
among the held-out ones, which the reranker can learn and no real log would reveal. The adjusted
score counts such targets at the network's rank.
"""

import tempfile

import numpy as np

from benchmarks.measurement import call_in_subprocess
from benchmarks.recording import Recorder, average_values, create_parser
from benchmarks.runs import train_or_reuse
from tfreq.utils.runtime import import_tensorflow_quietly

CONFIG_NAMES = ("beauty", "sports", "yelp", "lastfm", "lastfm_plus", "ml1m", "ml1m_plus")
# The reranker is fitted after the network, and does not change it.
BINDINGS = ("NextItem.memory = True", "Run.report = False")
MIN_ITEM_EVENT_COUNT = 5
CUTOFF = 10


def score_run(config_name: str, seed: int, run_path: str) -> dict[str, float]:
    """Trains a run, and returns HR@10 and NDCG@10 as `network_*`, `adjusted_*` and `reranker_*`."""
    import_tensorflow_quietly()
    from tfreq.evaluation.next_item_results import NextItemResults
    from tfreq.metrics.scores import compute_rank_gains
    from tfreq.workflows.evaluate import evaluate
    from tfreq.workflows.finished_run import FinishedRun

    directory = train_or_reuse(None, config_name, run_path, seed=seed, bindings=BINDINGS)
    run = FinishedRun(directory, directory.load_model(), quiet=True)
    tested = evaluate(run)
    reranked = tested.build_results()
    network_predictor = tested.evaluation.task.create_predictor(None)
    network_outputs = run.run_predictor("Testing the network", network_predictor, tested.samples)
    retrieved = tested.evaluation.build_results(tested.samples, network_outputs)
    assert isinstance(reranked, NextItemResults)
    assert isinstance(retrieved, NextItemResults)
    is_rare = retrieved.dataset.popularity[retrieved.items] < MIN_ITEM_EVENT_COUNT
    ranks_by_name = {
        "network": retrieved.ranks,
        "adjusted": np.where(is_rare, retrieved.ranks, reranked.ranks),
        "reranker": reranked.ranks,
    }
    scores = {}
    for name, ranks in ranks_by_name.items():
        gains = compute_rank_gains(ranks, [CUTOFF])
        scores[f"{name}_hr"] = float(gains[f"HR@{CUTOFF}"].mean())
        scores[f"{name}_ndcg"] = float(gains[f"NDCG@{CUTOFF}"].mean())
    return scores


def main() -> None:
    """Records `accuracy`: the mean scores, and the range of each NDCG over the seeds."""
    parser = create_parser(__doc__)
    parser.add_argument("--configs", nargs="+", default=CONFIG_NAMES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", help="keep the runs in this directory, and reuse them")
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = arguments.out or temporary_directory
        for config_name in arguments.configs:
            seed_scores = [
                call_in_subprocess(
                    score_run,
                    config_name=config_name,
                    seed=seed,
                    run_path=f"{output_directory}/{config_name}-{seed}",
                )
                for seed in range(arguments.seeds)
            ]
            values = {"seed_count": arguments.seeds, **average_values(seed_scores)}
            for name in ("network_ndcg", "adjusted_ndcg", "reranker_ndcg"):
                values[f"min_{name}"] = min(scores[name] for scores in seed_scores)
                values[f"max_{name}"] = max(scores[name] for scores in seed_scores)
            recorder.record("accuracy", {"config": config_name}, values)


if __name__ == "__main__":
    main()
