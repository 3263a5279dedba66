"""The ranker's examples from the training period, for a validation split with too few targets.

The period is divided into windows, and the features of each are computed from the events before it.
The network has trained on all of them, so these examples read nothing of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.log import Split
from tfreq.features.item_statistics import ItemStatistics
from tfreq.models import NextItemModel
from tfreq.ranking.listwise_loss import RankingExamples
from tfreq.ranking.reranker_state import FeatureState
from tfreq.tasks.next_item.horizon import get_event_times, get_target_times
from tfreq.tasks.next_item.labeled_requests import Period
from tfreq.tasks.next_item.predictors import RetrievalPredictor
from tfreq.tasks.next_item.ranking_examples import build_ranking_examples
from tfreq.tasks.next_item.ranking_requests import (
    build_ranking_requests,
    can_fit_ranker,
    find_split_period,
)

# With fewer validation targets than the first, windows are added until there are as many as the
# second.
MIN_VALIDATION_TARGETS = 5000
MAX_TARGET_COUNT = 20_000
# A window with fewer targets is merged with the one before it.
MIN_WINDOW_TARGETS = 500
# The windows start at these quantiles of the training events' times, newest first.
WINDOW_START_QUANTILES = (0.85, 0.7, 0.55, 0.4)


class Window(NamedTuple):
    """A part of the training period, with its target samples."""

    period: Period
    samples: Samples


def build_window_examples(
    windows: Sequence[Window],
    item_statistics: ItemStatistics,
    *,
    feature_state: FeatureState,
    predictor: RetrievalPredictor,
    model: NextItemModel,
    horizon_seconds: float | None,
) -> list[RankingExamples]:
    """Builds the ranker's examples for each of `windows`.

    Args:
        item_statistics: Those of the whole training period, with its dataset.
        feature_state: The reranker's features, as of the end of the training period.
    """
    dataset = item_statistics.dataset
    return [
        build_ranking_examples(
            requests=build_ranking_requests(dataset, samples, period, horizon_seconds),
            user_embeddings=None,
            predictor=predictor,
            model=model,
            feature_state=FeatureState.compute(
                feature_state.spec, item_statistics.select_before(period.start), feature_state
            ),
        )
        for period, samples in windows
    ]


def list_windows(dataset: Dataset, horizon_seconds: float | None) -> list[Window]:
    """Returns the windows that the ranker needs beside the validation split, newest first.

    There is none if that split has `MIN_VALIDATION_TARGETS`, or if the splits are not consecutive.
    If the split is too short to count the targets of a horizon, even a small window is returned.
    """
    validation_period = find_split_period(dataset, Split.VALID)
    if validation_period is None:
        return []
    has_values = dataset.events.values is not None
    user_count = dataset.complete_user_count if has_values else len(dataset.events_end)
    uses_validation = can_fit_ranker(dataset, validation_period, horizon_seconds)
    validation_count = np.sum(dataset.splits[Split.VALID].user < user_count)
    target_count = int(validation_count) if uses_validation else 0
    if target_count >= MIN_VALIDATION_TARGETS:
        return []
    samples = dataset.splits[Split.TRAIN]
    is_usable = samples.user < user_count
    samples = samples[is_usable if samples.is_target is None else is_usable & samples.is_target]
    target_times = get_target_times(dataset.events, samples)
    times = get_event_times(dataset.events)[dataset.train_event_mask]
    if has_values and horizon_seconds:  # a request needs the labels of its whole horizon
        times = times[times <= times.max() - horizon_seconds]
    if not len(times):
        return []
    windows: list[Window] = []
    end_time = np.nextafter(times.max(), np.inf)
    start_times = np.unique(np.quantile(times, WINDOW_START_QUANTILES, method="higher"))[::-1]
    start_times = start_times[start_times > times.min()]
    for start_time in start_times:
        period = Period(start_time, end_time, label_end=validation_period.start)
        window_samples = samples[(target_times >= start_time) & (target_times < end_time)]
        is_required = not (uses_validation or windows) and start_time == start_times[-1]
        is_large = len(window_samples) >= (1 if is_required else MIN_WINDOW_TARGETS)
        if is_large and can_fit_ranker(dataset, period, horizon_seconds):
            windows.append(Window(period, window_samples))
            end_time = start_time
            target_count += len(window_samples)
        if target_count >= MAX_TARGET_COUNT:
            break
    return windows
