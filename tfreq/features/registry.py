"""The built-in groups of ranking features. A new run's reranker reads all that apply to its log."""

from collections.abc import Sequence

from tfreq.features.conversion_features import ConversionFeatures
from tfreq.features.dated_features import DatedAttributeFeatures
from tfreq.features.event_type_features import UserEventTypeFeatures
from tfreq.features.event_types import EventType
from tfreq.features.history_features import UserFeatures, UserItemFeatures
from tfreq.features.item_features import (
    CooccurrenceFeatures,
    CovisitationFeatures,
    ItemStatisticFeatures,
)
from tfreq.features.network_features import NetworkFeatures
from tfreq.features.ranking_feature import RankingFeature
from tfreq.features.similarity_features import (
    AttributeSimilarityFeatures,
    ContentSimilarityFeatures,
)
from tfreq.features.value_features import ValueFeatures

VALUE_FEATURES = "value_features"
COOCCURRENCE_FEATURES = "cooccurrence_features"
# A run stores a group's item tables under its key.
BUILT_IN_FEATURES: dict[str, type[RankingFeature]] = {
    "network_features": NetworkFeatures,
    "user_item_features": UserItemFeatures,
    "covisitation_features": CovisitationFeatures,
    "item_statistic_features": ItemStatisticFeatures,
    "attribute_similarity_features": AttributeSimilarityFeatures,
    "content_similarity_features": ContentSimilarityFeatures,
    "user_features": UserFeatures,
    VALUE_FEATURES: ValueFeatures,
    COOCCURRENCE_FEATURES: CooccurrenceFeatures,
    "dated_attribute_features": DatedAttributeFeatures,
}


def create_built_in_features(
    event_types: Sequence[EventType], has_targets: bool
) -> dict[str, RankingFeature]:
    """Instantiates `BUILT_IN_FEATURES` and the groups that count events by type, by name."""
    groups = {name: group_class() for name, group_class in BUILT_IN_FEATURES.items()}
    groups["user_event_type_features"] = UserEventTypeFeatures(event_types)
    groups["conversion_features"] = ConversionFeatures(event_types, has_targets)
    return groups
