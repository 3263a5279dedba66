"""The rules by which a warm start replaces parts of its parent, or the whole parent."""

import dataclasses
from typing import Any

import numpy as np

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.samples import Dataset
from tfreq.data.examples.split_assigner import check_update_size
from tfreq.data.log import Split
from tfreq.errors import TooFewRowsError
from tfreq.evaluation.verdicts import Verdict, compare_estimates, describe_verdict
from tfreq.metrics.estimates import Estimate
from tfreq.tasks.task import Task
from tfreq.workflows.parent_model import can_refresh_counts, count_stored_clicks

# The reranker and the calibration are fitted again on this many validation examples, or on as many
# as this fraction of all training clicks, which is about half of what the parent's were fitted on.
MIN_FITTING_EXAMPLES = 2000
MIN_FITTING_FRACTION = 0.05


@dataclasses.dataclass(frozen=True)
class UpdateDecision:
    """Whether a warm start exports its own weights or those of its parent.

    Attributes:
        accepted: Whether it exports its own.
        reason: A sentence for the console.
        verdict: The paired comparison on the test samples, if there was one.
    """

    accepted: bool
    reason: str
    verdict: Verdict | None = None

    def describe(self) -> list[str]:
        """Returns console lines on why a warm start's new weights were accepted or rejected."""
        if self.accepted:
            return [self.reason]
        return [
            self.reason,
            "This run keeps its parent's weights. The next update also trains on these new rows",
        ]

    def to_dict(self) -> dict[str, Any]:
        """Returns this decision on a warm start's new weights as a dict for `metrics.json`.

        It has `accepted` (whether they replace the old ones), `reason` (a sentence), and `verdict`
        (the result of the paired significance test, or None).
        """
        return {"accepted": self.accepted, "reason": self.reason, "verdict": self.verdict}


def check_comparable(dataset: Dataset, parent: TrainedModel) -> None:
    """Raises `TooFewRowsError` if `dataset` cannot test a warm start against its initial model.

    That is so if a split is empty or has labels of only one class, if there are fewer than
    `MIN_UPDATE_TEST_SAMPLES` test samples, or if that model, `parent`, keeps item statistics such
    as click counts that already include test rows.
    """
    check_update_size({split: dataset.count_samples(split) for split in dataset.splits})
    for split, samples in dataset.splits.items():
        if samples.label is not None and len(np.unique(samples.label)) < 2:
            raise TooFewRowsError(f"All new {split.name.lower()} samples have the same label.")
    if (
        dataset.test_start_time is None
        or parent.rows.end_time is None
        or can_refresh_counts(parent, dataset)
    ):
        return
    if dataset.test_start_time <= parent.rows.end_time:
        raise TooFewRowsError("The parent's counts already include the rows that would test it.")


def has_enough_validation_samples(task: Task, parent: TrainedModel) -> bool:
    """Returns whether a warm start has enough validation data to fit a new reranker or calibration.

    It needs `MIN_FITTING_EXAMPLES` examples, where one basket counts once, or as many targets as
    `MIN_FITTING_FRACTION` of the clicks in training, or in the item statistics of `parent` if those
    are more. With labels, only the rarer class counts, and with a target condition only the clicks
    that meet it. With less data, the warm start keeps the reranker or calibration of its initial
    model `parent`, and that model's choice of whether to exclude seen items.
    """
    samples = task.splits[Split.VALID]
    if samples.label is None:
        target_count = len(samples)
    else:
        target_count = int(np.bincount(samples.label, minlength=2).min())
    example_count = min(target_count, len(task.create_predictor().deduplicate(samples)[0]))
    click_count = max(task.dataset.popularity.sum(), count_stored_clicks(parent))
    if task.dataset.events.is_target is not None:
        click_count *= task.dataset.events.is_target.mean()
    return bool(
        example_count >= MIN_FITTING_EXAMPLES or target_count >= MIN_FITTING_FRACTION * click_count
    )


def decide_update(
    metric: str, score: Estimate | None, parent_score: Estimate | None
) -> UpdateDecision:
    """Decides whether a warm-started model replaces its parent, the model that it started from.

    It does only if the paired 95% interval of its test `score` minus `parent_score`, in `metric`,
    is above zero. An undefined score, which is None, rejects it.
    """
    if score is None or parent_score is None:
        return UpdateDecision(False, f"The test {metric} is undefined.")
    verdict = compare_estimates(metric, "its parent", score, parent_score)
    reason = describe_verdict("The update", verdict)
    return UpdateDecision(verdict["outcome"] == "ahead", reason, verdict)
