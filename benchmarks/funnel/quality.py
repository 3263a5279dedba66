"""The funnel beside retrieval alone, on the test clicks of a log."""

from pathlib import Path
from typing import NamedTuple

import tfreq
from benchmarks.recording import Recorder
from benchmarks.runs import train_or_reuse
from tfreq.artifacts.funnel_files import get_fit_path, read_funnel_fit
from tfreq.artifacts.run_directory import RunDirectory

# A funnel is fitted and tested with the models from before the refit, so none is needed.
BINDINGS = ["Run.refit = False", "Run.report = False", "Run.export = False"]


class RunOptions(NamedTuple):
    """Where the runs are kept, and how they differ from the defaults, which None keeps.

    Attributes:
        click_seed: The seed of a click run that the retrievers of all seeds share.
    """

    directory: Path
    retriever_epochs: int | None
    click_epochs: int | None
    click_seed: int | None


def record_quality(recorder: Recorder, log_path: Path, seed: int, options: RunOptions) -> None:
    """Records `funnel_quality` for one seed: retrieval alone, the funnel, and their difference."""

    def train_run(config_name: str, run_seed: int, epochs: int | None) -> RunDirectory:
        """Trains a run on the log with the shipped config `config_name`, unless it exists."""
        path = options.directory / f"{log_path.stem}-{config_name}-{run_seed}"
        return train_or_reuse(
            log_path,
            config_name,
            path,
            seed=run_seed,
            epochs=epochs,
            bindings=BINDINGS,
        )

    retriever = train_run("next_item", seed, options.retriever_epochs)
    click_seed = seed if options.click_seed is None else options.click_seed
    click_run = train_run("click", click_seed, options.click_epochs)
    funnel = tfreq.load(retriever.path).reranked_by(click_run.path)
    (metrics,) = funnel.evaluate().to_pylist()
    ranker = read_funnel_fit(get_fit_path(retriever, click_run, funnel.num_candidates)).ranker
    values = {
        "order": "ranker" if ranker else "retriever",
        "recall": metrics["recall"],
        "retrieval_ndcg": metrics["retrieval_NDCG@10"],
        "ndcg": metrics["NDCG@10"],
        "delta": metrics["delta"],
        "delta_margin": metrics["delta_margin"],
    }
    recorder.record("funnel_quality", {"log": log_path.stem, "seed": seed}, values)
