"""Fits, refits and refreshes the reranker of a next-item model."""

import dataclasses

import numpy as np

from tfreq.data.examples.samples import Samples
from tfreq.data.log import Split
from tfreq.errors import TfreqError
from tfreq.features.item_statistics import ItemStatistics
from tfreq.models import NextItemModel
from tfreq.ranking.example_sampling import concatenate_examples
from tfreq.ranking.listwise_loss import RankingExamples
from tfreq.ranking.ranking_mlp import RankerWeights, create_initial_weights
from tfreq.ranking.reranker_state import FeatureState, RerankerState
from tfreq.retrieval.ivf_index import MIN_INDEXED_ITEMS, TUNING_QUERY_COUNT
from tfreq.tasks.batches import RunPredictor
from tfreq.tasks.next_item.labeled_requests import get_first_sample_indices
from tfreq.tasks.next_item.predictors import RetrievalPredictor
from tfreq.tasks.next_item.ranking_examples import MISSING_NETWORK_FEATURES, build_ranking_examples
from tfreq.tasks.next_item.ranking_requests import (
    build_ranking_requests,
    can_fit_ranker,
    find_split_period,
)
from tfreq.tasks.next_item.reranker_setup import create_reranker_spec
from tfreq.tasks.next_item.reranking import create_embedding_predictor
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.tasks.next_item.training_windows import build_window_examples, list_windows
from tfreq.training.ranker_training import fit_ranker


@dataclasses.dataclass(frozen=True)
class RerankerFit:
    """A fitted reranker, with what `refit_reranker` needs to fit it again on more examples.

    Attributes:
        examples: The examples that the ranker was fitted on, or None if it is final.
        initial_weights: The ranker's weights before that fit.
        run_predictor: Runs a predictor with the network that the reranker was fitted for.
    """

    state: RerankerState
    examples: RankingExamples | None
    initial_weights: RankerWeights
    run_predictor: RunPredictor


def fit_reranker(
    task: NextItemTask,
    *,
    model: NextItemModel,
    run_predictor: RunPredictor,
    use_validation: bool,
    previous_state: RerankerState | None,
    seed: int,
) -> RerankerFit | None:
    """Fits the reranker that reorders a next-item model's retrieved candidates.

    It consists of item statistics, such as popularity and co-visitation, from the training split,
    and an MLP ranker that trains on the requests of the validation split. If those have few
    targets, a new ranker also trains on windows of the training period. If the validation period
    is too short to count the targets of a horizon, a new ranker trains only on those windows, and a
    previous one is kept.

    Args:
        model: The network, trained on `task`.
        run_predictor: Returns the outputs of a predictor for samples.
        use_validation: If False, or without validation samples, as when the network retrains with
            the held-out data included, the previous reranker keeps its features and ranker, and
            only its statistics are recomputed.
        previous_state: The reranker of the model that training began with. The fit starts from its
            ranker, if that reads the same features.

    Returns:
        None if the settings disable the reranker, or if there is no ranker to fit or to carry over.
    """
    if not task.settings.memory:
        return None
    dataset = task.dataset
    horizon_seconds = task.settings.horizon_seconds
    samples = dataset.splits[Split.VALID]
    has_validation = use_validation and len(samples) > 0
    period = find_split_period(dataset, Split.VALID) if has_validation else None
    is_period_usable = can_fit_ranker(dataset, period, horizon_seconds)
    if previous_state and not (has_validation and is_period_usable):
        state = refresh_reranker(previous_state, task.item_statistics)
        return RerankerFit(state, None, state.ranker_weights, run_predictor)
    if not has_validation:
        return None

    spec = create_reranker_spec(task, previous_state)
    if previous_state and previous_state.features.spec != spec:
        previous_state = None
    previous_features = previous_state.features if previous_state else None
    feature_state = FeatureState.compute(spec, task.item_statistics, previous_features)
    predictor = task.create_predictor()
    batches = []
    if is_period_usable:
        requests = build_ranking_requests(dataset, samples, period, horizon_seconds)
        validation_examples = build_ranking_examples(
            requests=requests,
            user_embeddings=_embed_users(predictor, run_predictor, requests.samples),
            predictor=predictor,
            model=model,
            feature_state=feature_state,
        )
        batches.append(validation_examples)
        del validation_examples
    windows = [] if previous_state else list_windows(dataset, horizon_seconds)
    batches += build_window_examples(
        windows,
        task.item_statistics,
        feature_state=feature_state,
        predictor=predictor,
        model=model,
        horizon_seconds=horizon_seconds,
    )
    if previous_state:
        initial_weights = previous_state.ranker_weights
    elif windows and spec.has_targets:
        # The network has learned mostly from other events, so its order is no useful prior.
        initial_weights = create_initial_weights(batches[0].features, seed, coefficients=())
    else:
        initial_weights = create_initial_weights(batches[0].features, seed)
    examples = batches[0] if len(batches) == 1 else concatenate_examples(batches)
    del batches  # frees their memory before training
    if spec.has_values and not previous_state and not examples.labels.any():
        raise TfreqError(
            "--value cannot be calibrated, because no target with a positive value follows any of "
            f"{len(examples.labels):,} sampled requests. Use a longer log."
        )
    if is_period_usable:
        weights = fit_ranker(examples, initial_weights, seed)
        return RerankerFit(
            RerankerState(feature_state, weights), examples, initial_weights, run_predictor
        )
    # No example has read the network, so the ranker must ignore it.
    network_columns = [spec.feature_names.index(name) for name in MISSING_NETWORK_FEATURES]
    weights = fit_ranker(examples, initial_weights.drop_features(network_columns), seed)
    weights = weights.drop_features(network_columns)
    return RerankerFit(RerankerState(feature_state, weights), None, weights, run_predictor)


def refit_reranker(
    fit: RerankerFit,
    task: NextItemTask,
    *,
    model: NextItemModel,
    test_embeddings: np.ndarray,
    seed: int,
) -> RerankerState:
    """Returns the reranker with its MLP retrained on both validation and test examples.

    `fit` is the result of the first fit, with its validation examples, and training restarts from
    `fit.initial_weights`. If `fit` has no examples, or if the test period is too short for the
    horizon, `fit.state` is returned unchanged.

    Args:
        model: The network that `fit` was made with, which has not trained on the test split.
        test_embeddings: Its output `[n, D]` for each test sample of `task`.
    """
    dataset = task.dataset
    horizon_seconds = task.settings.horizon_seconds
    period = find_split_period(dataset, Split.TEST)
    if fit.examples is None or not can_fit_ranker(dataset, period, horizon_seconds):
        return fit.state
    predictor = task.create_predictor()
    requests = build_ranking_requests(dataset, dataset.splits[Split.TEST], period, horizon_seconds)
    if requests.samples.request_time is None:  # the requests are the baskets of the test samples
        user_embeddings = test_embeddings[get_first_sample_indices(requests.samples)]
    else:
        user_embeddings = _embed_users(predictor, fit.run_predictor, requests.samples)
    test_examples = build_ranking_examples(
        requests=requests,
        user_embeddings=user_embeddings,
        predictor=predictor,
        model=model,
        feature_state=fit.state.features,
    )
    examples = concatenate_examples([fit.examples, test_examples])
    return RerankerState(fit.state.features, fit_ranker(examples, fit.initial_weights, seed))


def refresh_reranker(state: RerankerState, item_statistics: ItemStatistics) -> RerankerState:
    """Returns the reranker `state` with recomputed item statistics, and the same MLP weights.

    Popularity, co-visitation and the data of user-defined features and candidate generators are
    recomputed from the dataset of `item_statistics`.
    """
    features = FeatureState.compute(state.features.spec, item_statistics, previous=state.features)
    return RerankerState(features, state.ranker_weights)


def sample_user_embeddings(
    *, predictor: RetrievalPredictor, run_predictor: RunPredictor, training_samples: Samples
) -> np.ndarray | None:
    """Returns the user embeddings `[n, D]` of up to `TUNING_QUERY_COUNT` random training samples.

    An IVF index is tuned on them. Returns None for fewer than `MIN_INDEXED_ITEMS` items.
    """
    if predictor.histories.schema.catalog.num_ranked < MIN_INDEXED_ITEMS:
        return None
    sample_count = len(training_samples)
    rng = np.random.default_rng(0)
    indices = rng.choice(sample_count, min(sample_count, TUNING_QUERY_COUNT), replace=False)
    return _embed_users(predictor, run_predictor, training_samples[indices])


def _embed_users(
    predictor: RetrievalPredictor, run_predictor: RunPredictor, samples: Samples
) -> np.ndarray:
    """Returns the network's user embedding `[n, D]` for each of `samples`."""
    return run_predictor(create_embedding_predictor(predictor), samples)["users"]
