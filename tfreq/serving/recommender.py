"""The online methods of the Python API: they take raw ids and return arrays."""

import numpy as np

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.inputs import CANDIDATES, HISTORY, ITEMS, K
from tfreq.errors import TfreqError
from tfreq.retrieval.brute_force import check_k
from tfreq.retrieval.ivf_index import IVFIndex
from tfreq.serving.requests import as_list
from tfreq.serving.serving_module import ServingModule
from tfreq.serving.signature import DEFAULT_SIGNATURE, RECOMMEND_SIGNATURE
from tfreq.serving.signature_runner import (
    Rows,
    SignatureRunner,
    add_time_inputs,
    build_recommend_request,
)
from tfreq.serving.task_serving import get_task_serving
from tfreq.tasks.click.values import EXPECTED_VALUES
from tfreq.utils.public_api import wrap_api_function


class Recommender(SignatureRunner):
    """Serves a trained model in this process, with the results of its export.

    Args:
        trained: The model.
        index: The IVF index for approximate search. Without one, the search is exact.
    """

    def __init__(self, trained: TrainedModel, index: IVFIndex | None = None) -> None:
        self.task = trained.task.name
        self.model = trained.model
        self._trained = trained
        self._index = index
        self._score_name = get_task_serving(trained.task).score_name

    def _create_servable(self) -> ServingModule:
        """Creates the `ServingModule` that provides the trained model's serving signatures."""
        return ServingModule(self._trained, index=self._index)

    @wrap_api_function
    def recommend(
        self,
        histories: Rows,
        k: int = 10,
        times: Rows | None = None,
        now: Rows | None = None,
        *,
        candidates: Rows | None = None,
        exclude_seen: bool | None = None,
        allow: Rows | None = None,
        block: Rows | None = None,
        **features: Rows,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the best items and their scores, as two arrays of shape `[histories, k]`.

        If fewer than `k` items can be recommended, a row ends in empty strings.

        Args:
            histories: For each user, the ids of their items. Without `times`, oldest first.
            k: How many items each user gets.
            times: For each user, the time of each event of their history, as datetimes or in
                any form that a log may have. The events are sorted by them.
            now: For each user, the time of the request, or one time for all. It needs `times`, or
                for a click model `impressions`. It must not be before the newest of `times`.
            candidates: For each user, the items to choose from. A click model needs them, and its
                scores are click probabilities, or expected values if it was trained with `value`. A
                next-item model ranks all items instead.
            exclude_seen: Whether the items of a user's history are left out. By default this is as
                in the run's evaluation.
            allow: For each user, a list of the only items that may be returned, or None for no
                restriction. An empty list allows nothing.
            block: For each user, a list of items that must not be returned, or None.
            features: The values of the model's features, and the inputs of its count features.
                `only_<attribute>` lists, for each user, the accepted values of that item attribute.
        """
        if exclude_seen is None:
            exclude_seen = self._trained.exclude_seen
        request = build_recommend_request(histories, k, exclude_seen, allow, block)
        request[CANDIDATES.name] = candidates
        outputs = self.run_signature(
            RECOMMEND_SIGNATURE, request, add_time_inputs(features, times, now)
        )
        return outputs["items"], outputs.get(EXPECTED_VALUES, outputs[self._score_name])

    @wrap_api_function
    def rank(
        self,
        histories: Rows,
        candidates: Rows,
        times: Rows | None = None,
        now: Rows | None = None,
        **features: Rows,
    ) -> np.ndarray:
        """Returns a click model's probabilities, as an array of shape `[histories, candidates]`.

        If the lists of candidates differ in length, the shorter rows end in zeros.

        Args:
            histories, times, now: As for `recommend`.
            candidates: For each user, the items to score.
            features: The values of the model's features. A model with count features also takes
                `impressions`, `outcomes` and `impression_times`, with `now`.
        """
        request = {HISTORY.name: histories, CANDIDATES.name: candidates}
        outputs = self.run_signature(
            DEFAULT_SIGNATURE, request, add_time_inputs(features, times, now)
        )
        return outputs[self._score_name]

    @wrap_api_function
    def rank_labels(
        self, histories: Rows, candidates: Rows, now: Rows | None = None, **features: Rows
    ) -> dict[str, np.ndarray]:
        """Returns a click model's probabilities `[histories, candidates]` for each of its labels.

        The click's array is called `probabilities`, and that of a label `like` is called
        `probabilities_like`. A model that was trained with `value` adds `expected_values`. The
        arguments are those of `rank`.
        """
        request = {HISTORY.name: histories, CANDIDATES.name: candidates}
        return self.run_signature(DEFAULT_SIGNATURE, request, add_time_inputs(features, None, now))

    @wrap_api_function
    def user_vectors(
        self, histories: Rows, times: Rows | None = None, now: Rows | None = None, **features: Rows
    ) -> np.ndarray:
        """Returns a next-item model's vector for each user.

        The network's score of an item is the dot product of this vector with the item's. The
        reranker is applied after that, so `recommend` gives other scores.
        """
        if "user_vector" not in self._signatures:
            raise TfreqError(
                "This model has no user vector, because what it reads from a history depends on "
                "the candidate. Next-item models have one."
            )
        request = {HISTORY.name: histories}
        outputs = self.run_signature("user_vector", request, add_time_inputs(features, times, now))
        return outputs["vectors"]

    @wrap_api_function
    def item_vectors(self, items: Rows) -> np.ndarray:
        """Returns the embeddings `[items, D]` of the raw item ids `items`."""
        return self.run_signature("item_vectors", {ITEMS.name: items}, {})["vectors"]

    @wrap_api_function
    def similar_items(self, items: Rows, k: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `k` nearest other items by cosine, and the cosines, for each item.

        The row of an unknown item holds only empty strings.
        """
        items = as_list(items, "items")
        check_k(k)
        outputs = self.run_signature(
            "similar_items", {ITEMS.name: items, K.name: [k] * len(items)}, {}
        )
        return outputs["items"], outputs["scores"]

    @property
    def items(self) -> list[str]:
        """The ids of all items that the network can score."""
        catalog = self._trained.schema.catalog
        return catalog.get_raw_ids(np.flatnonzero(catalog.is_recommendable)).to_pylist()
