"""Evaluates a funnel on held-out clicks, through the signatures that its export would have."""

from collections.abc import Sequence

import numpy as np

from tfreq.artifacts.funnel_files import FunnelFit
from tfreq.data.log import InteractionLog
from tfreq.errors import TfreqError
from tfreq.evaluation.next_item_evaluation import choose_primary_cutoff
from tfreq.evaluation.verdicts import (
    OUTCOME_PHRASES,
    build_verdict,
    describe_verdict,
    get_margin,
)
from tfreq.metrics.estimates import Outcome, estimate_mean
from tfreq.metrics.scores import Metrics, compute_rank_gains
from tfreq.serving.funnel import FunnelService
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.fit_funnel import get_funnel_order
from tfreq.workflows.funnel_requests import (
    HeldOutRequests,
    exclude_rows,
    find_test_rows,
)

# Each sample has hundreds of candidates to score.
MAX_SAMPLE_COUNT = 10_000
# The prefix of the metrics of the retriever alone.
RETRIEVAL_PREFIX = "retrieval_"
RERANKING_PHRASES: dict[Outcome, str] = {**OUTCOME_PHRASES, "ahead": "improves on"}


def compute_funnel_metrics(
    log: InteractionLog,
    retriever: FinishedRun,
    ranker: FinishedRun,
    num_candidates: int,
    fit: FunnelFit | None = None,
) -> Metrics:
    """Computes the metrics of a funnel on the top `num_candidates` items of `retriever`.

    It scores up to about `MAX_SAMPLE_COUNT` clicks of `log` that neither run nor `fit` has trained
    on, and prints whether reranking helps. Without a `fit`, the click model alone sorts the items.

    Returns:
        The candidates' `recall`, the funnel's ranking metrics, the retriever's with the prefix
        `retrieval_`, and the gain as `delta` with its `delta_margin`. That gain is in NDCG, or
        in value if the retriever has a value column.
    """
    cutoffs = sorted(retriever.config.task_settings.ks)
    rows = find_test_rows(log, retriever, ranker)
    if fit:
        rows = exclude_rows(rows, fit.rows)
    requests = HeldOutRequests(rows, MAX_SAMPLE_COUNT)
    retriever.console.log_info(
        f"Scoring {len(requests.samples):,} of {rows.mask.sum():,} clicks "
        "that neither run has trained on"
    )
    retrieval_ranks = requests.rank_by_retriever(num_candidates)
    funnel_ranks = retrieval_ranks
    if (order := get_funnel_order(fit)) != "retrieval":
        service = FunnelService(rows.retriever.trained, rows.ranker.trained, order)
        reachable = np.flatnonzero(np.isfinite(retrieval_ranks) | requests.is_target_in_impressions)
        funnel_ranks = requests.rank_targets(service, num_candidates, reachable, "Reranking")
    funnel_gains = _compute_gains(funnel_ranks, requests.values, cutoffs)
    retrieval_gains = _compute_gains(retrieval_ranks, requests.values, cutoffs)
    metrics: Metrics = {"recall": float(np.isfinite(funnel_ranks).mean())}
    for prefix, gains in {"": funnel_gains, RETRIEVAL_PREFIX: retrieval_gains}.items():
        metrics |= {prefix + name: float(values.mean()) for name, values in gains.items()}

    metric_kind = "value" if retriever.source.value else "NDCG"
    metric_name = f"{metric_kind}@{choose_primary_cutoff(cutoffs)}"
    differences = funnel_gains[metric_name] - retrieval_gains[metric_name]
    difference = estimate_mean(differences, requests.samples.user, len(log.users))
    margin = get_margin(difference)
    score = metrics[metric_name] or 0.0
    retrieval_score = metrics[RETRIEVAL_PREFIX + metric_name] or 0.0
    verdict = build_verdict(metric_name, "retrieval alone", score, retrieval_score, margin)
    retriever.console.log_info(describe_verdict("Reranking", verdict, RERANKING_PHRASES))
    return metrics | {"delta": difference.value, "delta_margin": margin}


def check_candidate_count(retriever: FinishedRun, num_candidates: int) -> None:
    """Raises `TfreqError` if a metric cutoff of `retriever` is above `num_candidates`."""
    max_cutoff = max(retriever.config.task_settings.ks)
    if num_candidates < max_cutoff:
        raise TfreqError(
            f"The metrics reach to rank {max_cutoff}, so they need that many candidates, but "
            f"num_candidates is {num_candidates}."
        )


def _compute_gains(
    ranks: np.ndarray, values: np.ndarray | None, cutoffs: Sequence[int]
) -> dict[str, np.ndarray]:
    """Returns each target's contribution `[n]` to each metric. `value@k` needs `values`."""
    gains = compute_rank_gains(ranks, cutoffs)
    if values is not None:
        gains |= {f"value@{cutoff}": values * (ranks <= cutoff) for cutoff in cutoffs}
    return gains
