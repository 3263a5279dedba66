import pytest

from tfreq.evaluation.verdicts import build_verdict
from tfx_pipeline.baseline_check import check_baselines


def create_group(score, baseline_score, margin):
    return {
        "verdict": build_verdict("AUC", "counters", score, baseline_score, margin),
        "chance_verdict": build_verdict("AUC", "chance", score, 0.5, margin),
    }


@pytest.mark.parametrize(
    ("score", "baseline_score", "margin", "allowed_loss", "expected", "reason"),
    [
        (0.75, 0.70, 0.01, 0.0, True, "is ahead of counters"),
        (0.695, 0.70, 0.01, 0.0, True, "is within noise of counters"),
        (0.68, 0.70, 0.01, 0.0, False, "loses to counters"),
        (0.68, 0.70, 0.01, 0.02, True, "loses to counters"),
        (0.53, 0.51, 0.05, 0.0, False, "is within noise of chance"),
        (0.90, 0.50, None, 0.0, False, "too few test users"),
        (0.30, 0.70, None, 1.0, True, "too few test users"),
    ],
)
def test_gate_follows_the_intervals(score, baseline_score, margin, allowed_loss, expected, reason):
    passed, message = check_baselines(create_group(score, baseline_score, margin), allowed_loss)
    assert passed == expected
    assert reason in message


def test_reranking_loss_rejects_the_funnel():
    funnel_scores = {"AUC": 0.6, "retrieval_AUC": 0.8, "delta_margin": 0.01}
    passed, message = check_baselines(create_group(0.8, 0.7, 0.01), 0.0, funnel_scores)
    assert not passed
    assert message.startswith("The funnel loses to counters: AUC is 0.6000 against 0.7000")
