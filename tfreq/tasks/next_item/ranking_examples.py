"""Runs the candidate pipeline on labeled requests, to build the ranker's training examples."""

import numpy as np

from tfreq.features.network_features import EMBEDDING_SIMILARITIES, MISSING_LOGIT, RETRIEVAL_LOGIT
from tfreq.features.registry import VALUE_FEATURES
from tfreq.features.statistics_snapshot import extend_item_rows
from tfreq.features.user_history import TIME_DROPOUT_RATE
from tfreq.features.value_features import LOG_VALUE
from tfreq.models import NextItemModel
from tfreq.ranking.candidate_pipeline import CandidateBatch, CandidatePipeline, trace_for_requests
from tfreq.ranking.example_sampling import (
    concatenate_examples,
    count_example_candidates,
    sample_examples,
)
from tfreq.ranking.listwise_loss import RankingExamples
from tfreq.ranking.reranker_state import FeatureState
from tfreq.tasks.next_item.labeled_requests import RankingRequests
from tfreq.tasks.next_item.predictors import RetrievalPredictor
from tfreq.tasks.next_item.reranking import build_requests, group_by_length

# Under a horizon a target is a label of several requests, so each needs fewer negatives.
HORIZON_NEGATIVE_COUNT = 40
# A candidate's loss is weighted by this power of its item's value. With 1, a few costly items would
# decide the fit, and with 0, they would count no more than the cheapest.
VALUE_POWER = 0.5
# The features of one split's or window's examples take at most this much memory. That holds the
# default 50,000 validation samples with the base features. Beyond it, requests are sampled.
MAX_EXAMPLE_BYTES = 2**30
# The features of an item that the network cannot score.
MISSING_NETWORK_FEATURES = {
    RETRIEVAL_LOGIT: MISSING_LOGIT,
    **dict.fromkeys((*EMBEDDING_SIMILARITIES, "is_retrievable", "has_embedding"), 0.0),
}


def build_ranking_examples(
    *,
    requests: RankingRequests,
    user_embeddings: np.ndarray | None,
    predictor: RetrievalPredictor,
    model: NextItemModel,
    feature_state: FeatureState,
) -> RankingExamples:
    """Builds the ranker's training examples from `requests`.

    It skips a request without an exposure if none of its targets is an eligible candidate. If the
    model reads timestamps, a fraction is repeated with masked timestamps, so that the ranker also
    learns to score requests that have none. With values, costly candidates weigh more.

    Args:
        user_embeddings: The network's output `[n, D]` for each of the `requests`. If None, the
            network proposes no candidate, and all get the `MISSING_NETWORK_FEATURES`.
    """
    rng = np.random.default_rng(0)
    schema = predictor.histories.schema
    uses_network = user_embeddings is not None
    if user_embeddings is None:
        item_embedding = model.embed_items(schema.catalog.all_fields[:1])
        user_embeddings = np.zeros((len(requests.samples), item_embedding.shape[-1]), "float32")
    pipeline = CandidatePipeline(
        feature_state, schema, predictor.create_retriever(model), uses_network
    )
    run_pipeline = trace_for_requests(pipeline.run, schema=schema)
    feature_names = feature_state.spec.feature_names
    has_values = feature_state.spec.has_values
    labels = requests.weights
    if has_values:
        labels = labels * _fill_values(requests, feature_state, schema.catalog.size)

    dropout_rate = TIME_DROPOUT_RATE if model.timed else 0.0
    negative_count = None if requests.samples.request_time is None else HORIZON_NEGATIVE_COUNT
    candidate_count = count_example_candidates(requests.items.shape[1], negative_count)
    bytes_per_request = 4 * candidate_count * len(feature_names) * (1 + dropout_rate)
    selected = rng.permutation(len(requests.samples))[: int(MAX_EXAMPLE_BYTES / bytes_per_request)]
    time_dropout_indices = selected[rng.random(len(selected)) < dropout_rate]
    batches = []
    for request_indices, masks_times in [(selected, False), (time_dropout_indices, True)]:
        for indices in group_by_length(requests.samples, request_indices):
            rows = requests.samples[indices]
            arguments = build_requests(predictor, model, rows, user_embeddings[indices])
            if masks_times:
                history = arguments.history.mask_times(dropout_rate * rng.random(len(rows)))
                arguments = arguments._replace(history=history)
            candidates = CandidateBatch(*(tensor.numpy() for tensor in run_pipeline(*arguments)))
            examples = sample_examples(
                candidates,
                feature_names,
                requests.items[indices],
                labels[indices],
                rng,
                exposures=requests.exposures[indices] if has_values else None,
                negative_count=negative_count,
            )
            batches.append(examples)
    examples = concatenate_examples(batches)
    if not uses_network:
        network_columns = [feature_names.index(name) for name in MISSING_NETWORK_FEATURES]
        examples.features[..., network_columns] = list(MISSING_NETWORK_FEATURES.values())
    if not has_values:
        return examples
    log_values = examples.features[..., feature_names.index(LOG_VALUE)]
    return _weight_by_value(examples, log_values, label_sum=requests.weights[selected].sum())


def _fill_values(
    requests: RankingRequests, feature_state: FeatureState, item_count: int
) -> np.ndarray:
    """Returns the targets' values `[n, M]`. A blank is the item's usual value, and a refund 0."""
    item_values = extend_item_rows(feature_state.item_tables[VALUE_FEATURES]["values"], item_count)
    values = np.where(np.isnan(requests.values), item_values[requests.items], requests.values)
    return np.maximum(values, 0)


def _weight_by_value(
    examples: RankingExamples, log_values: np.ndarray, label_sum: float
) -> RankingExamples:
    """Returns `examples` in which `exp(score)` times the candidate's value predicts its label.

    Each candidate's loss is weighted by the `VALUE_POWER` of its value, whose logarithm is in
    `log_values` `[n, C]`. Labels and exposures are scaled so that the labels add up to `label_sum`.
    """
    assert examples.exposures is not None
    labels = examples.labels * np.exp((VALUE_POWER - 1) * log_values)
    scale = np.float32(label_sum / labels.sum() if labels.any() else 1)
    return examples._replace(
        labels=labels * scale,
        logit_offsets=examples.logit_offsets + VALUE_POWER * log_values,
        exposures=examples.exposures * scale,
    )
