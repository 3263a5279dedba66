"""The steps after a network has trained: fit its second stage, predict, and package both."""

import dataclasses
import functools

import tensorflow as tf

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.item_tables import close_catalog
from tfreq.data.examples.samples import Samples
from tfreq.data.log import Split
from tfreq.evaluation.held_out_predictions import HeldOutPredictions
from tfreq.models import SequenceModel
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tasks.batches import Predictor
from tfreq.tasks.task import Task
from tfreq.tensors.batch import Outputs
from tfreq.training.model_building import convert_model_for_export
from tfreq.training.second_stage import SecondStage, fit_second_stage
from tfreq.utils.runtime import reuse_freed_memory
from tfreq.workflows.run_context import RunContext
from tfreq.workflows.run_steps import create_prediction_runner, create_run_evaluation


@dataclasses.dataclass(frozen=True)
class FittedModel:
    """A trained network on the run's devices, with its task and its second stage."""

    task: Task
    network: SequenceModel
    second_stage: SecondStage


def fit_model_stages(
    context: RunContext,
    task: Task,
    network: SequenceModel,
    previous_state: RerankerState | None,
    use_validation: bool,
) -> FittedModel:
    """Fits the second stage of the trained `network`, and returns both as a `FittedModel`.

    The second stage is a next-item model's reranker or a click model's probability calibration, and
    is fitted on the validation samples. `previous_state` is the reranker of the model that training
    started from. Without `use_validation`, no weight is fitted, and only the reranker's item
    statistics, such as popularity and co-visitation, are recomputed.
    """

    def run_silently(predictor: Predictor, samples: Samples) -> Outputs:
        """Runs `predictor` on `samples` without a progress bar."""
        return create_prediction_runner(context, network, predictor, samples).run()

    seed = context.config.training.seed
    with reuse_freed_memory(), context.console.track_progress("Finishing the model", None):
        second_stage = fit_second_stage(
            task, network, run_silently, previous_state, use_validation, seed
        )
    return FittedModel(task, network, second_stage)


def predict_held_out(context: RunContext, fitted: FittedModel) -> HeldOutPredictions:
    """Returns the test predictions of the network with its reranker or its calibration.

    All workers must call it.
    """
    predictor = fitted.task.create_predictor(fitted.second_stage.reranker_state)
    return HeldOutPredictions.predict(
        create_run_evaluation(context, fitted.task),
        functools.partial(_run_predictor, context, fitted, "Testing", predictor),
    )


def predict_default_requests(context: RunContext, fitted: FittedModel) -> Outputs:
    """Returns the outputs for the test samples as requests to the signature `serving_default`.

    They have no timestamps and no past impressions. All workers must call it.
    """
    predictor = fitted.task.create_default_predictor(fitted.second_stage.reranker_state)
    samples = fitted.task.splits[Split.TEST]
    return _run_predictor(context, fitted, "Testing serving_default", predictor, samples)


def _run_predictor(
    context: RunContext, fitted: FittedModel, title: str, predictor: Predictor, samples: Samples
) -> Outputs:
    """Runs `predictor` with the network of `fitted` on `samples`, under a progress bar."""
    runner = create_prediction_runner(context, fitted.network, predictor, samples)
    return runner.run_with_progress(context.console, title)


def convert_for_export(context: RunContext, network: SequenceModel) -> SequenceModel:
    """Returns `network` in float32 on one device, which may be a copy."""
    return convert_model_for_export(network, context.strategy is not tf.distribute.get_strategy())


def build_trained_model(
    context: RunContext, fitted: FittedModel, data_decisions: dict[str, object]
) -> TrainedModel:
    """Bundles the network, the reranker and the vocabularies of `fitted` for storing and serving.

    `data_decisions` are the options that were detected when the log was read, such as column roles.
    """
    task = fitted.task
    reranker_state = fitted.second_stage.reranker_state
    rows = task.dataset.trained_rows
    if reranker_state is None:  # only a reranker learns from the validation rows
        rows = dataclasses.replace(rows, with_validation=None)
    return TrainedModel(
        task=type(task),
        model=convert_for_export(context, fitted.network),
        schema=close_catalog(task.schema) if context.config.source.item_table else task.schema,
        exclude_seen=task.exclude_seen,
        rows=rows,
        is_labeled=task.splits[Split.TRAIN].label is not None,
        reranker_state=reranker_state,
        query_embeddings=fitted.second_stage.user_embeddings,
        decisions=data_decisions,
    )
