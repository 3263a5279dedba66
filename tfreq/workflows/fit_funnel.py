"""Fits the ranker of a funnel on rows that both of its runs have held out, or reads its fit."""

import copy
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tfreq.artifacts.funnel_files import (
    FunnelFit,
    get_fit_path,
    read_funnel_fit,
    write_funnel_fit,
)
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import InteractionLog
from tfreq.errors import TfreqError
from tfreq.evaluation.next_item_evaluation import choose_primary_cutoff
from tfreq.features.funnel_features import LOG_RETRIEVAL_VALUE, RETRIEVAL_SCORE
from tfreq.serving.funnel import FunnelFeatureService, FunnelOrder
from tfreq.training.funnel_fitting import CandidateLists, ValidatedRanker, fit_funnel_ranker
from tfreq.utils import storage
from tfreq.utils.console import Console
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.funnel_requests import (
    HeldOutRequests,
    HeldOutRows,
    find_test_rows,
    find_validation_rows,
)

ORDERS = ("fitted", "click")
# The retriever answers about this many requests.
MAX_REQUEST_COUNT = 20_000
# The click model scores at most this many candidates, of requests whose target is among them.
MAX_CANDIDATE_COUNT = 600_000
# One in this many requests is sent a second time, without its optional inputs.
REPEAT_STRIDE = 4
REQUEST_KINDS = {"complete": "complete requests", "incomplete": "requests that lack an input"}
RETRIEVAL_ORDER_TEXT = "The funnel serves the next-item model's order"

# Finds the rows to fit on, or raises `TfreqError`.
type RowFinder = Callable[[], HeldOutRows]


def choose_order(order: str | None, retriever: RunDirectory, ranker: RunDirectory) -> str:
    """Returns the user's `order`, which must be one of `ORDERS`, or the default for None.

    The default is `click` if the releases of both runs sorted a funnel by the click model.
    """
    if order is None:
        orders = {directory.read_format().funnel_order for directory in (retriever, ranker)}
        return "click" if orders == {"click"} else "fitted"
    if order not in ORDERS:
        raise TfreqError(f"The order of a funnel must be 'fitted' or 'click', not {order!r}.")
    return order


def get_funnel_order(fit: FunnelFit | None) -> FunnelOrder:
    """Returns what sorts the candidates under `fit`. Without a fit, it is the click model."""
    if fit is None:
        return "click"
    return fit.ranker or "retrieval"


def load_or_fit_funnel(
    retriever: RunDirectory,
    ranker: RunDirectory,
    num_candidates: int,
    row_finders: Sequence[RowFinder],
    console: Console,
) -> FunnelFit:
    """Returns the stored fit of a funnel. If there is none, it fits and stores one.

    It uses the rows of the first of `row_finders` that has any. If none has, the result has no
    ranker and no rows, and is not stored, so that a later call with a log can fit one.
    """
    path = get_fit_path(retriever, ranker, num_candidates)
    if storage.exists(path):
        return read_funnel_fit(path)
    fit = fit_funnel(row_finders, num_candidates)
    if fit.has_rows:
        try:
            write_funnel_fit(path, fit)
        except TfreqError as error:
            console.log_info(f"{error} The next process will fit the funnel again.")
    return fit


def fit_funnel(row_finders: Sequence[RowFinder], num_candidates: int) -> FunnelFit:
    """Fits a funnel's ranker on the rows of the first of `row_finders` that has any.

    If none has, the result serves the retriever's order, and its summary gives the causes.
    """
    causes = []
    for find_rows in row_finders:
        try:
            rows = find_rows()
        except TfreqError as error:
            causes.append(str(error))
        else:
            return _fit_on_rows(rows, num_candidates)
    summary = (
        f"{RETRIEVAL_ORDER_TEXT}, because it has no rows to fit its ranker on.",
        *dict.fromkeys(causes),
        "To fit it, evaluate or export the funnel with --data: the next-item run's log, or a log "
        "with rows that are newer than both runs.",
    )
    return FunnelFit(None, TrainedRows(row_hashes=np.zeros(0, "uint64")), summary)


def find_fitting_rows(
    log: InteractionLog, retriever: FinishedRun, ranker: FinishedRun
) -> HeldOutRows:
    """Returns the rows of `log` to fit a funnel on: the retriever's validation rows, if possible.

    Otherwise they are the older half of the held-out rows that are newer than the retriever's whole
    log. The newer half remains for testing. Without either, it raises `TfreqError`.
    """
    try:
        return find_validation_rows(log, retriever, ranker)
    except TfreqError:
        log_end_time = retriever.trained.rows.log_end_time
        times = log.rows.get("time")
        if times is None or log_end_time is None or times.max() <= log_end_time:
            raise
    retriever = copy.copy(retriever)
    retriever.has_new_data = True
    rows = find_test_rows(log, retriever, ranker)
    is_older = times < np.median(times[rows.mask])
    mask = rows.mask & is_older & (times > log_end_time)
    if not mask.any():
        raise TfreqError("Too few clicks of the log are newer than both runs.")
    return rows._replace(mask=mask)


def _fit_on_rows(rows: HeldOutRows, num_candidates: int) -> FunnelFit:
    """Fits and validates the ranker on a sample of `rows`, with `num_candidates` for each."""
    retriever = rows.retriever
    cutoff = choose_primary_cutoff(sorted(retriever.config.task_settings.ks))
    candidate_count = max(num_candidates, cutoff)
    requests = HeldOutRequests(rows, MAX_REQUEST_COUNT)
    request_count = len(requests.samples)
    retriever.console.log_info(f"Fitting the funnel's ranker on {request_count:,} held-out clicks")
    lists = _collect_candidate_lists(rows, requests, candidate_count)
    result = fit_funnel_ranker(lists, cutoff) if lists else ValidatedRanker(None, {})
    metric_name = f"NDCG@{cutoff}" if requests.values is None else f"value-weighted NDCG@{cutoff}"
    return FunnelFit(result.ranker, requests.record_rows(), _describe_result(result, metric_name))


def _collect_candidate_lists(
    rows: HeldOutRows, requests: HeldOutRequests, candidate_count: int
) -> CandidateLists | None:
    """Runs both models on `requests`, and returns the lists that have a target of positive value.

    No order of the other lists is better than another. The result is None if there is no such list.
    """
    retriever = rows.retriever.trained
    state = retriever.reranker_state
    has_expected_values = state and state.features.spec.has_values
    score_name = LOG_RETRIEVAL_VALUE if has_expected_values else RETRIEVAL_SCORE
    weights = np.ones(len(requests.samples)) if requests.values is None else requests.values
    is_reachable = (
        np.isfinite(requests.rank_by_retriever(candidate_count)) | requests.is_target_in_impressions
    )
    selected = np.random.default_rng(0).permutation(np.flatnonzero(is_reachable & (weights > 0)))
    selected = selected[: MAX_CANDIDATE_COUNT // candidate_count]
    if not len(selected):
        return None

    service = FunnelFeatureService(retriever, rows.ranker.trained, score_name)
    batches = []
    width = 0
    for indices, response in _iterate_responses(service, requests, candidate_count, selected):
        items = response.pop("items")
        is_target = items == requests.target_ids[indices, None]
        blocks = [response.pop("features")] if "features" in response else []
        names = sorted(response, key=lambda name: (name != score_name, name))
        columns = np.stack([response[name] for name in names], axis=-1)
        # A request without the input `impressions` has no shown items.
        width = max(width, items.shape[1])
        padding = [(0, 0), (0, width - items.shape[1])]
        features = np.pad(np.concatenate([columns, *blocks], axis=-1), [*padding, (0, 0)])
        batch = (features, np.pad(items != "", padding), is_target.argmax(axis=1), indices)
        batches.append([array[is_target.any(axis=1)] for array in batch])
    features, is_candidate, target_columns, indices = map(
        np.concatenate, zip(*batches, strict=True)
    )
    return CandidateLists(
        feature_names=(*names, *service.retriever_feature_names),
        features=features,
        is_candidate=is_candidate,
        target_columns=target_columns,
        weights=weights[indices],
        users=requests.samples.user[indices],
    )


def _iterate_responses(
    service: FunnelFeatureService,
    requests: HeldOutRequests,
    candidate_count: int,
    indices: np.ndarray,
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Yields the indices and the response of each batch of the `requests` at `indices`.

    Some are then sent again without times and impressions, as `serving_default` gets them.
    """
    yield from requests.iterate_responses(service, candidate_count, indices, "Scoring candidates")
    if service.optional_groups:
        default_service = copy.copy(service)
        default_service.optional_groups = ()
        yield from requests.iterate_responses(
            default_service, candidate_count, indices[::REPEAT_STRIDE], "Scoring serving_default"
        )


def _describe_result(result: ValidatedRanker, metric_name: str) -> tuple[str, ...]:
    """Returns sentences that say which order the funnel serves, with the validation gains."""
    if not result.gains:
        return (
            f"{RETRIEVAL_ORDER_TEXT}, because too few users have a click among its candidates.",
        )
    lines = []
    for kind, gain in result.gains.items():
        decision = (
            "The funnel serves its ranker's order" if gain.is_positive else RETRIEVAL_ORDER_TEXT
        )
        lines.append(
            f"{decision} for {REQUEST_KINDS[kind]}: on the validation clicks among the candidates, "
            f"the ranker changes {metric_name} by {gain:+}."
        )
    return tuple(lines)
