"""The step BaselineCheck, which gives the final blessing."""

import math

from tfx.components.util.model_utils import is_model_blessed
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples, Model, ModelBlessing

from tfreq.evaluation.task_evaluation import ALL_SAMPLES, SampleGroup
from tfreq.evaluation.verdicts import Verdict, build_verdict, describe_verdict
from tfreq.metrics.scores import Metrics
from tfreq.utils import storage
from tfreq.workflows.evaluate_funnel import RETRIEVAL_PREFIX
from tfx_pipeline.funnel_options import FunnelOptions
from tfx_pipeline.log_snapshot import LogSnapshot
from tfx_pipeline.model_registry import MODEL_PROPERTY, get_run_directory, record_blessed


@component
def BaselineCheck(
    events: InputArtifact[Examples],
    model: InputArtifact[Model],
    evaluated: InputArtifact[ModelBlessing],
    blessing: OutputArtifact[ModelBlessing],
    root: Parameter[str],
    margin: Parameter[float],
    funnel_options: Parameter[str],
) -> None:
    """TFX step that blesses `model` if the Evaluator did and it passes the baseline tests.

    Its test metric must be significantly above that of a random order, and not significantly below
    the best heuristic baseline's, after both are lowered by the fraction `margin`. If
    `funnel_options` name a ranker, the metric is first adjusted for the effect of reranking. A
    `margin` of 1 skips these tests. A blessed model is added to the list in the pipeline directory
    `root`.
    """
    directory = get_run_directory(model.uri)
    funnel = FunnelOptions.from_json(funnel_options)
    group = storage.read_json(directory.metrics_path)["baselines"][ALL_SAMPLES]
    funnel_scores = None
    if funnel.ranker_path:
        log = LogSnapshot(events.uri).read_log()
        funnel_scores = funnel.fit_and_evaluate(directory, log, fit_uri=blessing.uri)
    passes_baselines, reason = check_baselines(group, margin, funnel_scores)
    is_blessed = passes_baselines and is_model_blessed(evaluated)
    if is_blessed:
        record_blessed(root, model.uri)
    blessing.set_int_custom_property("blessed", int(is_blessed))
    blessing.set_string_custom_property(MODEL_PROPERTY, model.uri)
    blessing.set_string_custom_property("reason", reason)


def check_baselines(
    group: SampleGroup, allowed_loss: float, funnel_scores: Metrics | None = None
) -> tuple[bool, str]:
    """Returns whether a model passes the baseline tests, and a sentence with the reason.

    It must be significantly ahead of chance, and not significantly behind the best baseline.

    Args:
        group: The model's and the baselines' metrics on all test samples, with the results of their
            significance tests.
        allowed_loss: The fraction by which the scores of the best baseline and of chance are
            lowered. With 1, every model passes.
        funnel_scores: The metrics with reranking, if the model is deployed as the retriever of a
            two-stage recommender.
    """
    if "verdict" not in group:
        return allowed_loss == 1, "The test score is undefined, so nothing can be compared."
    subject = "The funnel" if funnel_scores else "The model"
    baseline_verdict = _adjust_verdict_for_reranking(group["verdict"], funnel_scores)
    chance_verdict = _adjust_verdict_for_reranking(group["chance_verdict"], funnel_scores)
    reason = describe_verdict(subject, baseline_verdict)
    if allowed_loss == 1:
        return True, reason
    if _lower_reference_score(baseline_verdict, allowed_loss)["outcome"] == "behind":
        return False, f"{reason} To allow such a loss, pass --baseline-margin."
    if _lower_reference_score(chance_verdict, allowed_loss)["outcome"] != "ahead":
        reason = describe_verdict(subject, chance_verdict)
        return False, f"{reason} To allow this, pass --baseline-margin 1."
    return True, reason


def _get_half_width(verdict: Verdict) -> float | None:
    """Returns half the width of the confidence interval of a significance test's result `verdict`.

    It is None if the test has no interval.
    """
    interval = verdict["interval"]
    return None if interval is None else (interval[1] - interval[0]) / 2


def _lower_reference_score(verdict: Verdict, fraction: float) -> Verdict:
    """Repeats the significance test `verdict`, with its baseline's score lowered by `fraction`."""
    reference_score = (1 - fraction) * verdict["reference_score"]
    margin = _get_half_width(verdict)
    return build_verdict(
        verdict["metric"], verdict["reference"], verdict["score"], reference_score, margin
    )


def _adjust_verdict_for_reranking(verdict: Verdict, funnel_scores: Metrics | None) -> Verdict:
    """Adjusts a retriever's significance test against a baseline for the effect of reranking.

    The score in the test result `verdict` is multiplied by the ratio of the reranked metric to the
    retrieval metric in `funnel_scores`, and the interval is widened by that gain's variance. The
    reranked metric cannot be used directly, because it is measured on a subset of the baselines'
    test samples. Without `funnel_scores`, `verdict` is returned unchanged.
    """
    if not funnel_scores:
        return verdict
    metric = verdict["metric"]
    scale = verdict["score"] / (funnel_scores[RETRIEVAL_PREFIX + metric] or 1.0)
    score = scale * (funnel_scores[metric] or 0.0)
    first_stage_margin = _get_half_width(verdict)
    reranking_margin = funnel_scores["delta_margin"]
    margin = None
    if first_stage_margin is not None and reranking_margin is not None:
        margin = math.hypot(first_stage_margin, scale * reranking_margin)
    return build_verdict(metric, verdict["reference"], score, verdict["reference_score"], margin)
