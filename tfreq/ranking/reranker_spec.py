"""The names of the features and candidate generators that a reranker reads."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from tfreq.data.examples.schema import Schema
from tfreq.errors import TfreqError
from tfreq.features.components import RerankerComponent, find_component_class
from tfreq.features.event_types import EventType, convert_types_to_arrays, restore_event_types
from tfreq.features.ranking_feature import COOCCURRENCE_GENERATOR, RankingFeature
from tfreq.features.registry import COOCCURRENCE_FEATURES, VALUE_FEATURES, create_built_in_features
from tfreq.features.similarity_features import (
    AttributeSimilarityFeatures,
    ContentSimilarityFeatures,
)
from tfreq.features.value_features import LOG_VALUE
from tfreq.retrieval.generators import (
    BEST_SELLER_GENERATOR,
    BUILT_IN_GENERATORS,
    CandidateGenerator,
)

# The ranker's first columns. Its initial weights rank by the first one, and break ties by the
# others. Negative sampling favors the candidates that any of them ranks high.
PRIMARY_FEATURE_NAMES = (
    "retrieval_logit",
    "user_item.event.count.half_life_30_events",
    "covisitation_long",
    "item.event.count.half_life_3_percent",
)
# The lists of the base reranker, which never change. A new built-in feature follows them.
_BASE_CANDIDATE_FEATURE_NAMES = (
    *PRIMARY_FEATURE_NAMES,
    "user_item.event.count.half_life_3_events",
    "user_item.event.count.half_life_300_events",
    "user_item.event.count.half_life_1_basket",
    "user_item.event.count.half_life_10_baskets",
    "user_item.event.count.half_life_30_minutes",
    "user_item.event.count.half_life_1_day",
    "user_item.event.count.half_life_14_days",
    "user_item.event.count.all_time",
    "is_repeat",
    "last_log_age_events",
    "last_log_age_baskets",
    "last_log_age_seconds",
    "mean_log_age_baskets",
    "mean_log_age_seconds",
    "total_dwell_time",
    "log_count_after_newest_item",
    "log_count_before_newest_item",
    "last_dwell_time",
    "last_is_after_newest_item",
    "last_is_before_newest_item",
    "covisitation_short",
    "is_retrievable",
    "has_embedding",
    "item.event.count.all_time",
    "item.event.count.half_life_10_percent",
    "item.event.count.half_life_1_percent",
    "item.event.count_per_user.all_time",
    "embedding_similarity_short",
    "embedding_similarity_long",
)
_BASE_USER_FEATURE_NAMES = (
    "user.event.count.all_time",
    "distinct_item_fraction",
    "log_basket_count",
    "log_seconds_since_last_event",
    "has_timestamps",
    "log_last_time_delta",
    "log_newest_item_count",
    "has_request_time",
)
_BASE_GENERATOR_NAMES = ("user_history", "covisitation", "popularity", "network")


@dataclasses.dataclass(frozen=True)
class RerankerSpec:
    """What a reranker consists of, by name.

    Attributes:
        feature_names: The ranker's input columns, in order.
        feature_classes: The user's `RankingFeature` classes, as `module.Class`.
        generator_names: The built-in candidate generators, and the user's as `module.Class`.
        event_types: The types by which features count events.
        has_targets: Whether only some events are targets, which features count as one more type.
    """

    feature_names: tuple[str, ...]
    feature_classes: tuple[str, ...]
    generator_names: tuple[str, ...]
    event_types: tuple[EventType, ...] = ()
    has_targets: bool = False

    @property
    def has_values(self) -> bool:
        """Whether the reranker's scores are expected values."""
        return LOG_VALUE in self.feature_names

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restores the ranking feature and candidate generator names from saved `arrays`."""
        return cls(
            feature_names=tuple(arrays["feature_names"].tolist()),
            feature_classes=tuple(arrays["feature_classes"].tolist()),
            generator_names=tuple(arrays["generator_names"].tolist()),
            event_types=restore_event_types(arrays),
            has_targets="has_targets" in arrays,
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the ranking feature and candidate generator names as named arrays, for saving."""
        optional_arrays = convert_types_to_arrays(self.event_types)
        if self.has_targets:
            optional_arrays["has_targets"] = np.array(True)
        return optional_arrays | {
            "feature_names": np.array(self.feature_names, str),
            "feature_classes": np.array(self.feature_classes, str),
            "generator_names": np.array(self.generator_names, str),
        }

    def list_user_modules(self) -> tuple[str, ...]:
        """Returns the sorted module names of custom ranking features and candidate generators."""
        generator_classes = set(self.generator_names) - BUILT_IN_GENERATORS.keys()
        class_names = {*self.feature_classes, *generator_classes}
        return tuple(sorted({name.rpartition(".")[0] for name in class_names}))

    def check_classes(self) -> None:
        """Raises `TfreqError` unless each custom ranking feature and generator class can be loaded.

        Its module must be imported already, or be listed in `TFREQ_TRUSTED_MODULES`.
        """
        for name in self.feature_classes:
            find_component_class(name, RankingFeature, may_import=False)
        self.create_generators()

    def create_feature_groups(self, schema: Schema) -> dict[str, RankingFeature]:
        """Instantiates each `RankingFeature` class that computes a feature that the ranker reads.

        The dict key is the group's built-in name, or `module.Class` for a custom one.
        """
        groups = self._create_all_feature_groups(may_import=False)
        return {
            name: group
            for name, group in groups.items()
            if not set(group.list_names(schema)).isdisjoint(self.feature_names)
        }

    def create_generators(self) -> dict[str, CandidateGenerator]:
        """Instantiates the candidate generators, by name."""
        generators = {}
        for name in self.generator_names:
            generator_class = BUILT_IN_GENERATORS.get(name)
            if generator_class is None:
                generator_class = find_component_class(name, CandidateGenerator, may_import=False)
            generators[name] = generator_class()
        return generators

    def create_components(self, schema: Schema) -> dict[str, RerankerComponent]:
        """Instantiates the spec's `RankingFeature` and `CandidateGenerator` classes, by name."""
        return {**self.create_feature_groups(schema), **self.create_generators()}

    def _create_all_feature_groups(self, may_import: bool) -> dict[str, RankingFeature]:
        """Instantiates the built-in feature groups and the user's `feature_classes`, by name."""
        groups = create_built_in_features(self.event_types, self.has_targets)
        for name in self.feature_classes:
            groups[name] = find_component_class(name, RankingFeature, may_import)()
        return groups


def create_base_spec(schema: Schema) -> RerankerSpec:
    """Returns the names of the base set of ranking features and candidate generators, as a spec.

    The set is a fixed list of built-in ones, plus the similarity features of the item attributes in
    `schema`. Every reranker starts with them. One that was saved without such names has exactly
    these.
    """
    feature_names = (
        *_BASE_CANDIDATE_FEATURE_NAMES,
        *AttributeSimilarityFeatures().list_names(schema),
        *ContentSimilarityFeatures().list_names(schema),
        *_BASE_USER_FEATURE_NAMES,
    )
    return RerankerSpec(feature_names, feature_classes=(), generator_names=_BASE_GENERATOR_NAMES)


def create_spec(
    schema: Schema,
    feature_classes: Sequence[str] = (),
    generator_classes: Sequence[str] = (),
    *,
    event_types: Sequence[EventType] = (),
    has_targets: bool = False,
    has_values: bool = False,
    has_horizon: bool = False,
) -> RerankerSpec:
    """Returns the names of a new reranker's ranking features and candidate generators.

    They are the built-in and the custom ones. It imports the modules of `feature_classes` and
    `generator_classes`, so their names must come from the user. Raises `TfreqError` for an invalid
    class, or for invalid or duplicate feature names.

    Args:
        has_targets: Whether only some of the events are targets.
        has_values: Whether the events have values, by whose expectation the reranker ranks.
        has_horizon: Whether the targets may be long after the request.
    """
    for name in generator_classes:
        find_component_class(name, CandidateGenerator, may_import=True)
    uses_cooccurrence = has_targets and has_horizon
    is_used = {
        BEST_SELLER_GENERATOR: has_targets or has_values,
        COOCCURRENCE_GENERATOR: uses_cooccurrence,
    }
    built_in_names = [name for name in BUILT_IN_GENERATORS if is_used.get(name, True)]
    generator_names = (*built_in_names, *generator_classes)
    spec = RerankerSpec(
        (), tuple(feature_classes), generator_names, tuple(event_types), has_targets
    )
    groups = spec._create_all_feature_groups(may_import=True)
    if not has_values:
        del groups[VALUE_FEATURES]
    if not uses_cooccurrence:
        del groups[COOCCURRENCE_FEATURES]
    names: list[str] = []
    for group_name, group in groups.items():
        if group_name in feature_classes and not _is_name_tuple(group.list_names(schema)):
            raise TfreqError(
                f"{group_name}.names must be a non-empty tuple of strings, not "
                f"{group.list_names(schema)!r}."
            )
        names.extend(group.list_names(schema))
    names.extend(list_proposal_features(generator_names))
    duplicates = [name for name, count in collections.Counter(names).items() if count > 1]
    if duplicates:
        raise TfreqError(f"Several ranking features have the name {duplicates[0]!r}.")
    ordered_names = dict.fromkeys([*create_base_spec(schema).feature_names, *names])
    return dataclasses.replace(spec, feature_names=tuple(ordered_names))


def list_proposal_features(generator_names: Sequence[str]) -> dict[str, str]:
    """Returns `{"proposed_by.NAME": NAME}` for each candidate generator beyond the base set.

    Each key names a ranking feature that says whether that generator proposed the candidate.
    """
    return {
        f"proposed_by.{name}": name for name in generator_names if name not in _BASE_GENERATOR_NAMES
    }


def _is_name_tuple(names: object) -> bool:
    """Returns whether `names` is a non-empty tuple or list of strings."""
    if not isinstance(names, tuple | list) or not names:
        return False
    return all(isinstance(name, str) for name in names)
