"""Runs the reranker on samples, to predict their top items."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfreq.data.examples.item_tables import ItemAvailability
from tfreq.data.examples.samples import Samples
from tfreq.features.event_types import find_event_slots
from tfreq.features.request import MAX_HISTORY_LENGTH
from tfreq.features.user_history import UserHistory
from tfreq.layers.ops.packing import Packing
from tfreq.models import NextItemModel
from tfreq.ranking.reranker import Reranker
from tfreq.ranking.reranker_state import RerankerState
from tfreq.retrieval.filters import ItemFilter
from tfreq.tasks.next_item.predictors import RetrievalPredictor, compile_user_encoder
from tfreq.tensors.batch import Batch, Outputs

REQUEST_BATCH_SIZE = 128


class RequestBatch(NamedTuple):
    """The arguments of `CandidatePipeline.run` for some samples, as NumPy arrays."""

    user_embeddings: np.ndarray
    history: UserHistory
    k: np.ndarray
    excluded: np.ndarray


@dataclasses.dataclass(frozen=True)
class UserEmbeddingPredictor(RetrievalPredictor):
    """The predictor whose only output, `users`, has the network's embedding of each sample."""

    def build_filter_inputs(self, samples: Samples) -> Batch:
        """Returns no seen-item filter, because this predictor only computes user embeddings."""
        return {}

    def build_predict_function(
        self, model: NextItemModel, packing: Packing | None
    ) -> Callable[[Batch], Batch]:
        """Returns the function that maps a batch to its user embeddings."""
        encode_users = compile_user_encoder(model, packing)
        return lambda batch: {"users": encode_users(batch["inputs"])}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RerankingPredictor(UserEmbeddingPredictor):
    """The predictor whose outputs are `users`, and the reranker's top `items` and `scores`."""

    reranker_state: RerankerState

    def postprocess(self, model: NextItemModel, samples: Samples, outputs: Outputs) -> Outputs:
        """Adds the reranker's top `items` and `scores` to the user embeddings in `outputs`.

        Items that only the log being scored has (`catalog.is_unverified`) are never returned.
        """
        schema = self.histories.schema
        retriever = self.create_retriever(model)
        is_unverified = schema.catalog.is_unverified
        if is_unverified is not None:
            item_filter = ItemFilter(ItemAvailability(schema, ~is_unverified))
            retriever = dataclasses.replace(retriever, item_filter=item_filter)
        reranker = Reranker(self.reranker_state, schema, retriever)
        items = np.empty((len(samples), self.k), "int32")
        scores = np.empty((len(samples), self.k), "float32")
        for indices in group_by_length(samples, np.arange(len(samples))):
            requests = build_requests(self, model, samples[indices], outputs["users"][indices])
            items[indices], scores[indices] = reranker.rerank(*requests)
        return outputs | {"items": items, "scores": scores}


def create_predictor(
    predictor: RetrievalPredictor, reranker_state: RerankerState | None
) -> RetrievalPredictor:
    """Returns a predictor like `predictor` that reranks with `reranker_state`, if there is one."""
    if reranker_state is None:
        return RetrievalPredictor(**_get_predictor_fields(predictor))
    return RerankingPredictor(**_get_predictor_fields(predictor), reranker_state=reranker_state)


def create_embedding_predictor(predictor: RetrievalPredictor) -> UserEmbeddingPredictor:
    """Returns a predictor like `predictor` that outputs only the user embeddings."""
    return UserEmbeddingPredictor(**_get_predictor_fields(predictor))


def group_by_length(samples: Samples, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the sample `indices` in batches of similar history length, to save padding."""
    sorted_indices = indices[np.argsort(samples.lengths[indices], kind="stable")]
    for start in range(0, len(sorted_indices), REQUEST_BATCH_SIZE):
        yield sorted_indices[start : start + REQUEST_BATCH_SIZE]


def build_requests(
    predictor: RetrievalPredictor,
    model: NextItemModel,
    samples: Samples,
    user_embeddings: np.ndarray,
) -> RequestBatch:
    """Builds the reranker's arguments for `samples`: user embeddings, histories, k and seen items.

    A history has at most `MAX_HISTORY_LENGTH` events. Its timestamps are NaN unless both
    `predictor` and `model` use timestamps.
    """
    length = int(np.clip(samples.lengths.max(), 1, MAX_HISTORY_LENGTH))
    feature_slots = find_event_slots(predictor.histories.schema).values()
    history = UserHistory.from_samples(
        predictor.histories.events, samples, length, predictor.now, feature_slots
    )
    if not (predictor.use_timestamps and model.timed):
        history = history.mask_times(np.zeros(len(samples)))
    k = np.full(len(samples), predictor.k, "int32")
    return RequestBatch(
        user_embeddings, history, k, excluded=predictor.list_excluded_pairs(samples)
    )


def _get_predictor_fields(predictor: RetrievalPredictor) -> dict[str, Any]:
    """Returns `predictor`'s values of the dataclass fields of `RetrievalPredictor`, by name."""
    return {
        field.name: getattr(predictor, field.name)
        for field in dataclasses.fields(RetrievalPredictor)
    }
