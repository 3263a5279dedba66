"""The Python API of a funnel: a next-item run and a click run as one two-stage recommender."""

import functools
import warnings
from typing import Any, NamedTuple, Unpack

import numpy as np
import pyarrow as pa

from tfreq.artifacts.funnel_files import FunnelFit
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.inputs import NUM_CANDIDATES
from tfreq.data.log import InteractionLog
from tfreq.metrics.scores import build_metrics_table
from tfreq.retrieval.brute_force import check_k
from tfreq.retrieval.ivf_index import DEFAULT_RECALL, IVFIndex
from tfreq.serving.funnel import FunnelService, check_stages
from tfreq.serving.signature import RECOMMEND_SIGNATURE
from tfreq.serving.signature_runner import (
    Rows,
    SignatureRunner,
    add_time_inputs,
    build_recommend_request,
)
from tfreq.serving.unknown_values import PACKAGE_DIRECTORY
from tfreq.utils.console import Console
from tfreq.utils.public_api import format_message, wrap_api_function
from tfreq.workflows.evaluate_funnel import check_candidate_count, compute_funnel_metrics
from tfreq.workflows.export import ExportJob
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.fit_funnel import (
    choose_order,
    find_fitting_rows,
    get_funnel_order,
    load_or_fit_funnel,
)
from tfreq.workflows.funnel_requests import HeldOutRows, read_funnel_log
from tfreq.workflows.options import Path, ReadingOptions, Table

# A run's directory and its model.
type StoredRun = tuple[RunDirectory, TrainedModel]


class _FunnelRuns(NamedTuple):
    """The runs of both stages, each with the log that it reads."""

    retriever: FinishedRun
    ranker: FinishedRun

    def find_fitting_rows(self, log: InteractionLog | None = None) -> HeldOutRows:
        """Returns the rows to fit the funnel on, from `log` or else from the retriever's log."""
        if log is None:
            log = read_funnel_log(self.retriever, self.ranker)
        return find_fitting_rows(log, self.retriever, self.ranker)


class Funnel(SignatureRunner):
    """A next-item model that retrieves candidates, and a click model that helps to rank them.

    `Model.reranked_by` returns it. It takes the features of both models, apart from those of the
    candidates, which count as missing. Its first use fits its ranker on the next-item run's
    validation rows, unless that run's directory has the fit already. If there are no such rows, it
    warns, and serves the next-item model's order.
    """

    def __init__(
        self,
        retriever: StoredRun,
        ranker: StoredRun,
        num_candidates: int,
        order: str | None,
        index: IVFIndex | None,
    ) -> None:
        self._retriever_directory, self._retriever = retriever
        self._ranker_directory, self._ranker = ranker
        check_stages(self._retriever.task, self._ranker.task, num_candidates)
        self.num_candidates = num_candidates
        self._index = index
        self._order = choose_order(order, self._retriever_directory, self._ranker_directory)
        self._fit: FunnelFit | None = None

    def _create_servable(self) -> FunnelService:
        """Creates the serving module whose signatures retrieve candidates and then rank them."""
        return FunnelService(
            self._retriever,
            self._ranker,
            get_funnel_order(self._get_fit(quiet=False)),
            num_candidates=self.num_candidates,
            index=self._index,
        )

    def _get_fit(
        self, quiet: bool, runs: _FunnelRuns | None = None, log: InteractionLog | None = None
    ) -> FunnelFit | None:
        """Returns the funnel's fit, or None if the click model alone sorts the candidates.

        Without a stored fit, it fits on the next-item run's own log, or else on the log of `runs`.
        `log` is that log, if it has been read.
        """
        if self._order == "click" or (self._fit and self._fit.has_rows):
            return self._fit
        row_finders = []
        if not runs or runs.retriever.has_new_data:
            row_finders.append(lambda: self._open_runs(None, None, quiet, {}).find_fitting_rows())
        if runs:
            row_finders.append(functools.partial(runs.find_fitting_rows, log))
        console = Console(quiet, stderr=True)
        self._fit = load_or_fit_funnel(
            self._retriever_directory,
            self._ranker_directory,
            self.num_candidates,
            row_finders,
            console,
        )
        if self._fit.has_rows:
            console.log_info(*self._fit.summary)
            # An earlier call without rows may have traced the retriever's order.
            for name in "_servable", "_signatures", "_traced_functions":
                vars(self).pop(name, None)
        else:
            message = format_message(" ".join(self._fit.summary))
            warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,))
        return self._fit

    @wrap_api_function
    def recommend(
        self,
        histories: Rows,
        k: int = 10,
        times: Rows | None = None,
        now: Rows | None = None,
        *,
        num_candidates: int | None = None,
        exclude_seen: bool | None = None,
        allow: Rows | None = None,
        block: Rows | None = None,
        **features: Rows,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the best items, their click probabilities, and their scores in retrieval.

        Each is an array of shape `[histories, k]`. The arguments are those of `Model.recommend`,
        and the filters apply to retrieval. `num_candidates` overrides the funnel's default.
        """
        if exclude_seen is None:
            exclude_seen = self._retriever.exclude_seen
        if num_candidates is None:
            num_candidates = self.num_candidates
        check_k(num_candidates, NUM_CANDIDATES.name)
        request = build_recommend_request(histories, k, exclude_seen, allow, block)
        request[NUM_CANDIDATES.name] = [num_candidates] * len(request["k"])
        response = self.run_signature(
            RECOMMEND_SIGNATURE, request, add_time_inputs(features, times, now)
        )
        return response["items"], response["probabilities"], response["scores"]

    @wrap_api_function
    def evaluate(
        self, data: Table = None, *, quiet: bool = False, **options: Unpack[ReadingOptions]
    ) -> pa.Table:
        """Returns the metrics on the clicks that neither model has trained on, as an Arrow table.

        `recall` is the fraction of them among the top `num_candidates`. Each ranking metric is
        also reported for the next-item model alone, under a name that begins with `retrieval_`.
        `delta` is the funnel's gain in NDCG, and `delta_margin` half of its 95% interval. The
        arguments are those of `Model.evaluate`, and the log is by default the next-item run's.
        """
        runs = self._open_runs(data, rerank_data=None, quiet=quiet, options=options)
        check_candidate_count(runs.retriever, self.num_candidates)
        log = read_funnel_log(runs.retriever, runs.ranker)
        fit = self._get_fit(quiet, runs, log)
        metrics = compute_funnel_metrics(log, runs.retriever, runs.ranker, self.num_candidates, fit)
        return build_metrics_table(metrics)

    @wrap_api_function
    def export(
        self,
        out: Path,
        format: str | None = None,
        *,
        k: int = 10,
        items: Table = None,
        withdraw_unlisted: bool = False,
        data: Table = None,
        rerank_data: Table = None,
        recall: float = DEFAULT_RECALL,
        signature: str = "serving_default",
        quiet: bool = False,
        **options: Unpack[ReadingOptions],
    ) -> str:
        """Exports both models as one, and returns the path that was written.

        The arguments are those of `Model.export`. `items` applies to both models, and so does
        `data`, unless the click model is given a separate log as `rerank_data`.
        """
        runs = self._open_runs(data, rerank_data, quiet, options)
        job = ExportJob(out, format, signature, items, withdraw_unlisted, recall, Console(quiet))

        def create_servable(*models: TrainedModel, **settings: Any) -> FunnelService:
            """Creates the export's module. It runs after the job has checked its arguments."""
            order = get_funnel_order(self._get_fit(quiet, runs))
            retriever, ranker = models
            return FunnelService(retriever, ranker, order, k, self.num_candidates, **settings)

        return job.write(runs, create_servable)

    def _open_runs(
        self, data: Table, rerank_data: Table, quiet: bool, options: ReadingOptions
    ) -> _FunnelRuns:
        """Returns the retriever's run and the ranker's run, each set to read the log `data`.

        The ranker reads `rerank_data` instead, if it is passed. None means a run's own log. On a
        shared log, the retriever also gets the ranker's label column.
        """
        shares_log = rerank_data is None
        ranker_data = data if shares_log else rerank_data
        ranker = FinishedRun(self._ranker_directory, self._ranker, ranker_data, quiet, **options)
        # Without the label column, the retriever would read every impression as a click.
        label_column = (ranker.source.columns or {}).get("label")
        if label_column and shares_log and data is not None and not self._retriever.is_labeled:
            columns = {"label": label_column, **(options.get("columns") or {})}
            options = options | {"columns": columns}
        retriever = FinishedRun(self._retriever_directory, self._retriever, data, quiet, **options)
        return _FunnelRuns(retriever, ranker)
