"""Fits what follows a trained network: the reranker, or a click model's calibration.

`fit_second_stage` and `refresh_statistics` dispatch on the class of the task.
"""

import dataclasses
import functools
from typing import Any, Self

import numpy as np

from tfreq.data.log import Split
from tfreq.models import ClickModel, NextItemModel
from tfreq.ranking.calibration import calibrate
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tasks.batches import RunPredictor
from tfreq.tasks.click.task import ClickTask
from tfreq.tasks.next_item.reranker_setup import check_horizon_length, check_reranker_settings
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.tasks.task import Task
from tfreq.tensors.batch import Outputs
from tfreq.training.model_building import resize_model
from tfreq.training.reranker_fitting import (
    RerankerFit,
    fit_reranker,
    refit_reranker,
    refresh_reranker,
    sample_user_embeddings,
)


@dataclasses.dataclass(frozen=True)
class SecondStage:
    """What is fitted beside a network. It is empty for a click model, which holds all in weights.

    Attributes:
        reranker_fit: The reranker, with the examples that it was fitted on.
        user_embeddings: `[n, D]`, to tune an IVF index on, if the catalog is large enough for one.
    """

    reranker_fit: RerankerFit | None = None
    user_embeddings: np.ndarray | None = None

    @property
    def reranker_state(self) -> RerankerState | None:
        """The fitted reranker's weights and item statistics, or None if there is no reranker."""
        return self.reranker_fit.state if self.reranker_fit else None

    def replace_reranker(self, state: RerankerState) -> Self:
        """Returns a copy whose fitted reranker (weights and item statistics) is `state`.

        This object must already have a reranker.
        """
        assert self.reranker_fit
        return dataclasses.replace(
            self, reranker_fit=dataclasses.replace(self.reranker_fit, state=state)
        )


def check_second_stage(task: Task, is_warm_start: bool) -> None:
    """Validates the settings of the reranker, the second stage after a next-item network.

    Raises `TfreqError` for an invalid custom class, an unusable value, or a horizon that is too
    long for a new ranker. It runs before training, to fail early.

    It does nothing for a click task.
    """
    if isinstance(task, NextItemTask):
        check_reranker_settings(task)
        if not is_warm_start:
            check_horizon_length(task)


@functools.singledispatch
def fit_second_stage(
    task: Task,
    model: Any,
    run_predictor: RunPredictor,
    previous_state: RerankerState | None,
    use_validation: bool,
    seed: int,
) -> SecondStage:
    """Fits what post-processes the trained network's scores, on the validation samples.

    This second stage is a reranker for a next-item model, and probability calibration for a click
    model. The result holds the reranker, if there is one, and for a next-item model with at least
    `MIN_INDEXED_ITEMS` items, user embeddings to tune an IVF index on.

    Args:
        task: The task that `model` was trained on.
        model: The network. A click model's calibration weights are assigned in place.
        run_predictor: Runs a predictor with `model`.
        previous_state: The reranker of the model that training started from.
        use_validation: If False, or without validation samples, no weight is fitted, and only the
            reranker's item popularity and co-visitation are recomputed.
        seed: Seeds the ranker's initial weights and its batches.
    """
    raise NotImplementedError(type(task))


@fit_second_stage.register
def _fit_next_item_stage(
    task: NextItemTask,
    model: NextItemModel,
    run_predictor: RunPredictor,
    previous_state: RerankerState | None,
    use_validation: bool,
    seed: int,
) -> SecondStage:
    """Fits a trained next-item model's reranker, if enabled, on the validation samples.

    Without `use_validation` or validation samples, the previous reranker `previous_state` keeps its
    weights, and only its item statistics (popularity, co-visitation) are recomputed. Returns a
    `SecondStage` with the reranker and, for at least `MIN_INDEXED_ITEMS` items, user embeddings to
    tune an IVF index on.
    """
    predictor = task.create_predictor()
    reranker_fit = fit_reranker(
        task,
        model=model,
        run_predictor=run_predictor,
        use_validation=use_validation,
        previous_state=previous_state,
        seed=seed,
    )
    user_embeddings = sample_user_embeddings(
        predictor=predictor, run_predictor=run_predictor, training_samples=task.grouped_samples
    )
    return SecondStage(reranker_fit, user_embeddings)


@fit_second_stage.register
def _fit_click_stage(
    task: ClickTask,
    model: ClickModel,
    run_predictor: RunPredictor,
    previous_state: RerankerState | None,
    use_validation: bool,
    seed: int,
) -> SecondStage:
    """Fits a trained click model's output weights on the validation split, in place.

    These are its Platt scaling, and the ensemble weights that combine the logits of its main and
    auxiliary networks. Nothing is fitted if it has neither, or without `use_validation`, labels or
    validation samples. `previous_state` and `seed` are ignored, and the result is always empty.
    """
    samples = task.splits[Split.VALID]
    has_fitted_weights = model.calibrated or model.counters
    if has_fitted_weights and task.has_labels and use_validation and len(samples):
        calibrate(model, samples, run_predictor(task.create_predictor(), samples))
    return SecondStage()


def refit_second_stage(
    task: Task, model: Any, second_stage: SecondStage, test_outputs: Outputs, seed: int
) -> RerankerState | None:
    """Returns the reranker of `second_stage` retrained on validation and test samples together.

    `test_outputs` has the network's user embeddings for the test samples. A reranker whose MLP was
    taken over from a previous model, and not fitted on the validation samples, is returned
    unchanged. Returns None if there is no reranker.
    """
    if second_stage.reranker_fit is None:
        return None
    assert isinstance(task, NextItemTask)
    return refit_reranker(
        second_stage.reranker_fit,
        task,
        model=model,
        test_embeddings=test_outputs["users"],
        seed=seed,
    )


@functools.singledispatch
def refresh_statistics(
    task: Task, model: Any, reranker_state: RerankerState | None
) -> tuple[Any, RerankerState | None]:
    """Returns copies of `model` and `reranker_state` with statistics from the task's dataset.

    The statistics are the reranker's popularity and co-visitation, or a click model's impression
    and click counts. The embedding tables grow to the dataset's vocabularies. No weight is trained.
    """
    raise NotImplementedError(type(task))


@refresh_statistics.register
def _refresh_next_item_statistics(
    task: NextItemTask, model: NextItemModel, reranker_state: RerankerState | None
) -> tuple[Any, RerankerState | None]:
    """Returns a copy of `model` resized to the task's vocabularies, and the refreshed reranker.

    The reranker's popularity and co-visitation are recomputed from the task's dataset. It is None
    if `reranker_state` is.
    """
    model_copy = resize_model(model, task.schema, task.get_size_arguments(task.schema))
    if reranker_state is None:
        return model_copy, None
    return model_copy, refresh_reranker(reranker_state, task.item_statistics)


@refresh_statistics.register
def _refresh_click_statistics(
    task: ClickTask, model: ClickModel, reranker_state: RerankerState | None
) -> tuple[Any, RerankerState | None]:
    """Returns a copy of `model` with the impression and click counts of the task's dataset.

    The copy is resized to the task's vocabularies. The result is the pair (copy, None), and
    `reranker_state` is ignored, because a click model has no reranker.
    """
    sizes = task.get_size_arguments(task.schema) | task.count_features.get_refreshed_sizes(model)
    model_copy = resize_model(model, task.schema, sizes)
    task.count_features.refresh_snapshot(model_copy)
    return model_copy, None
