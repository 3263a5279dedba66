"""The ranker of a funnel: the shared `RankingMLP`, on named columns from both of its models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import tensorflow as tf

from tfreq.features.funnel_features import IS_RETRIEVED
from tfreq.ranking.ranking_mlp import RankerWeights
from tfreq.retrieval.filters import NO_SCORE
from tfreq.tensors.named_columns import NamedColumns


@dataclasses.dataclass(frozen=True)
class FunnelRanker:
    """A fitted funnel ranker, and the kinds of requests on which it has won in validation.

    A request is complete if it has all optional inputs that the validation log had. The requests
    of a kind on which the ranker has not won keep the retriever's order.

    Attributes:
        feature_names: The ranker's input columns, in order.
        weights: The ranker's weights.
        input_flag_names: The 0/1 columns, such as `has_impressions`, that are all 1 for a complete
            request.
        ranks_complete, ranks_incomplete: Whether the ranker orders the requests of that kind.
    """

    feature_names: tuple[str, ...]
    weights: RankerWeights
    input_flag_names: tuple[str, ...]
    ranks_complete: bool
    ranks_incomplete: bool

    @property
    def adds_impression_items(self) -> bool:
        """Whether the items of a request's newest impressions are candidates too."""
        return IS_RETRIEVED in self.feature_names

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restores a ranker from the result of `to_arrays`. Other keys are ignored."""
        return cls(
            feature_names=tuple(arrays["feature_names"].tolist()),
            weights=RankerWeights.from_arrays(arrays),
            input_flag_names=tuple(arrays["input_flag_names"].tolist()),
            ranks_complete=bool(arrays["ranks_complete"]),
            ranks_incomplete=bool(arrays["ranks_incomplete"]),
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns all fields as named arrays. The names are part of the stored format."""
        return self.weights.to_arrays() | {
            "feature_names": np.array(self.feature_names, str),
            "input_flag_names": np.array(self.input_flag_names, str),
            "ranks_complete": np.array(self.ranks_complete),
            "ranks_incomplete": np.array(self.ranks_incomplete),
        }

    def create_scorer(self) -> Callable[[NamedColumns], tf.Tensor]:
        """Creates a function from the candidates' columns to their final scores `[B, C]`.

        If the ranker does not order a request, its retrieved candidates all get 0, so a stable sort
        keeps their order, and the others get `NO_SCORE`. Call this method outside of `tf.function`.
        """
        score_features = self.weights.create_scorer()

        def score_candidates(columns: NamedColumns) -> tf.Tensor:
            """Returns the scores `[B, C]` for `columns`, which has all of the ranker's names."""
            scores = score_features(columns.select(*self.feature_names))
            is_complete = tf.ones_like(scores)
            for name in self.input_flag_names:
                is_complete *= columns.select(name)[..., 0]
            is_ranked = is_complete * float(self.ranks_complete)
            is_ranked += (1 - is_complete) * float(self.ranks_incomplete)
            is_retrieved = columns.select(IS_RETRIEVED)[..., 0]
            return tf.where(is_ranked + is_retrieved > 0, scores * is_ranked, NO_SCORE)

        return score_candidates
