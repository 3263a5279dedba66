"""The click run that a next-item pipeline pushes as the second stage of each of its models."""

import dataclasses
import functools
import json
import os
from typing import Self

import tfreq
from tfreq.artifacts.funnel_files import (
    compute_run_digest,
    get_fit_path,
    read_funnel_fit,
    write_funnel_fit,
)
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.log import InteractionLog
from tfreq.metrics.scores import Metrics
from tfreq.serving.funnel import DEFAULT_CANDIDATE_COUNT, check_stages
from tfreq.tasks.registry import TASKS
from tfreq.tasks.task import Task
from tfreq.utils import storage
from tfreq.workflows.evaluate_funnel import check_candidate_count, compute_funnel_metrics
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.fit_funnel import find_fitting_rows, fit_funnel

# The fit of the funnel, in the artifact of the blessing that it was evaluated for.
FIT_FILE = "funnel.npz"


@dataclasses.dataclass(frozen=True)
class FunnelOptions:
    """The options `--rerank`, `--rerank-model`, `--num-candidates` and `--rerank-order`.

    Attributes:
        ranker_path: The click run. Without one, the pipeline pushes no funnel.
        ranker_model: The name of its model's class, if that is not part of tfreq.
        num_candidates: How many items the first stage retrieves.
        order: `fitted`, or `click` if the click model alone sorts the candidates.
        ranker_digest: Keeps all steps out of the cache once `ranker_path` holds another run.
    """

    ranker_path: str | None = None
    ranker_model: str | None = None
    num_candidates: int = DEFAULT_CANDIDATE_COUNT
    order: str = "fitted"
    ranker_digest: str = ""

    @classmethod
    def create(
        cls,
        first_stage_task: type[Task],
        ranker_path: str,
        ranker_model: str | None,
        ranker: tfreq.Model,
        num_candidates: int = DEFAULT_CANDIDATE_COUNT,
        order: str = "fitted",
    ) -> Self:
        """Creates the options for reranking each trained model with the click model `ranker`.

        It raises `TfreqError`, before any training, if `ranker` cannot rerank `num_candidates`
        results of a `first_stage_task` model. `ranker_path` is the run directory of `ranker`, and
        `ranker_model` the name of its class if that is not part of tfreq.
        """
        check_stages(first_stage_task, TASKS[ranker.task], num_candidates)
        directory = RunDirectory(ranker_path)
        path = directory.path
        return cls(
            ranker_path=os.path.abspath(path) if storage.is_local(path) else path,
            ranker_model=ranker_model,
            num_candidates=num_candidates,
            order=order,
            ranker_digest=compute_run_digest(directory),
        )

    def to_json(self) -> str:
        """Serializes these options as JSON, so that they can be a parameter of a TFX step."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Creates the options from `text`, a JSON object of their fields."""
        return cls(**json.loads(text))

    def fit_and_evaluate(self, run: RunDirectory, log: InteractionLog, fit_uri: str) -> Metrics:
        """Fits the funnel whose retriever is `run` on `log`, and returns its test metrics.

        The fit is stored in the directory `fit_uri`, for `copy_fit`.
        """
        ranker_run = RunDirectory(self.ranker_path)
        retriever = FinishedRun(run, run.load_model())
        ranker = FinishedRun(ranker_run, ranker_run.load_model(self.ranker_model))
        check_candidate_count(retriever, self.num_candidates)
        fit = None
        if self.order == "fitted":
            find_rows = functools.partial(find_fitting_rows, log, retriever, ranker)
            fit = fit_funnel([find_rows], self.num_candidates)
            retriever.console.log_info(*fit.summary)
            write_funnel_fit(storage.join(fit_uri, FIT_FILE), fit)
        return compute_funnel_metrics(log, retriever, ranker, self.num_candidates, fit)

    def copy_fit(self, fit_uri: str, run: RunDirectory) -> None:
        """Copies the fit that `fit_and_evaluate` stored into `run`, whose funnel then serves it."""
        if self.order == "fitted":
            fit = read_funnel_fit(storage.join(fit_uri, FIT_FILE))
            path = get_fit_path(run, RunDirectory(self.ranker_path), self.num_candidates)
            write_funnel_fit(path, fit)

    def load_served_model(self, run: RunDirectory) -> "tfreq.Model | tfreq.Funnel":
        """Loads the model of `run` as it is served: alone, or followed by a ranker.

        If these options name a ranker, the result is a two-stage `Funnel`, in which it reranks the
        items that the model retrieves.
        """
        model = tfreq.load(run.path)
        if not self.ranker_path:
            return model
        ranker = tfreq.load(self.ranker_path, self.ranker_model)
        return model.reranked_by(ranker, self.num_candidates, order=self.order)
