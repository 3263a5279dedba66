"""The settings of the next-item task."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import pydantic

from tfreq.errors import TfreqError
from tfreq.utils.durations import parse_duration
from tfreq.utils.validation import FractionBelowOne, PositiveInt, validate_fields


@dataclasses.dataclass(frozen=True)
class NextItem:
    """The loss, the reranker and the metrics of the next-item task.

    Args:
        ks: The cutoffs of the metrics. Training stops early on the NDCG at the largest one.
        exclude_seen: Whether the items in a user's history are left out of recommendations. By
            default they are, if fewer than 2% of the training events are repeats.
        sampled_softmax: Whether training compares the target with a sample of the items instead of
            all of them. By default it does so for a large catalog.
        sampled_above: The number of items above which the softmax is sampled by default.
        num_sampled: How many negatives a batch shares under the sampled softmax.
        label_smoothing: The fraction of the target's probability that is spread over all items.
        unknown_rate: The fraction of ids that training replaces by the unknown id, so that the
            model learns what to do with ids that it has never seen.
        mask_seen_above: If seen items are excluded, and the items have more than this many
            training events on average, the seen items are also left out of the training softmax.
        memory: Whether the model has a reranker, which rescores candidates by the user's whole
            history, recent popularity and co-visitation. It is fitted on the validation rows.
        times: Whether the model reads the times of the events and of the request, if the log has
            times.
        covisitation_start: Whether co-visited items start with similar embeddings, and not with
            random ones. `next_item.gin` turns it on.
        item_dropout: The dropout rate of the embeddings of the items that training scores.
        lookahead: A user's next three training events are additional targets of a history. The
            first has this fraction of the true targets' weight, and the others less.
        split_baskets: The fraction of training baskets of which a random part is moved into the
            history, so that the network also learns which items come together. It needs times.
        ranking_features: Your own `RankingFeature` classes, as `my_module.MyFeature`. The reranker
            reads them beside the built-in ones.
        candidate_generators: Your own `CandidateGenerator` classes, named likewise. The reranker
            scores their candidates too.
        horizon: A duration such as `7d` or `12h`. The model then predicts all targets within that
            time of a request, and not only the next one. `--horizon` sets it.
        non_target_weight: Under `Source.target`, the weight with which the other rows train the
            network, relative to a target.
    """

    ks: Annotated[Sequence[PositiveInt], pydantic.Field(min_length=1)] = (5, 10, 20)
    exclude_seen: bool | None = None
    sampled_softmax: bool | None = None
    sampled_above: int = 30_000
    num_sampled: PositiveInt = 2048
    label_smoothing: FractionBelowOne = 0.0
    unknown_rate: FractionBelowOne = 0.01
    mask_seen_above: float | None = None
    memory: bool = True
    times: bool = True
    covisitation_start: bool = False
    item_dropout: FractionBelowOne = 0.0
    lookahead: FractionBelowOne = 0.0
    split_baskets: FractionBelowOne = 0.0
    ranking_features: Sequence[str] = ()
    candidate_generators: Sequence[str] = ()
    horizon: str | None = None
    non_target_weight: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.3

    def __post_init__(self) -> None:
        """Validates the type and the range of every setting."""
        validate_fields(self)
        self._check_class_names("ranking_features", self.ranking_features)
        self._check_class_names("candidate_generators", self.candidate_generators)
        if self.horizon is not None:
            parse_duration(self.horizon, "NextItem.horizon")

    @property
    def horizon_seconds(self) -> float | None:
        """The setting `horizon` in seconds, or None."""
        return None if self.horizon is None else parse_duration(self.horizon, "NextItem.horizon")

    def _check_class_names(self, setting: str, names: Sequence[str]) -> None:
        """Validates `names`, the custom reranker classes that the setting named `setting` lists.

        Raises `TfreqError` if a name repeats, or if there are names while the reranker is off.
        """
        if len(set(names)) < len(names):
            raise TfreqError(f"NextItem.{setting} must list distinct class names, not {names!r}.")
        if names and not self.memory:
            raise TfreqError(
                f"NextItem.{setting} = {names!r} needs the reranker, but NextItem.memory is False."
            )

    def resolve_exclude_seen(self, default: bool) -> bool:
        """Returns whether items in a user's history are excluded from the recommendations.

        That is the setting `exclude_seen`, or `default` if it is None.
        """
        return default if self.exclude_seen is None else self.exclude_seen
