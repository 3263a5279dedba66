"""Ranking features that compare a candidate's attributes and content with the recent items'."""

import tensorflow as tf

from tfreq.data.examples.feature_encoders import ContentEncoder
from tfreq.data.examples.schema import Schema
from tfreq.features.components import ItemTables
from tfreq.features.ranking_feature import Candidates, RankingFeature
from tfreq.features.request import RECENT_WEIGHTS, RankingRequest, list_recent_names
from tfreq.tensors.named_columns import ColumnBlocks
from tfreq.utils.ids import UNKNOWN

CONTENT_SIMILARITIES = list_recent_names("content_similarity")
NEAR_DUPLICATES = list_recent_names("content_near_duplicate")


class AttributeSimilarityFeatures(RankingFeature):
    """For each categorical item attribute, the weight of the recent events with the same value."""

    def list_names(self, schema: Schema) -> tuple[str, ...]:
        """Returns the attribute similarity feature names: two for each categorical item attribute.

        The two are for a short and a long recency half-life. Multi-valued attributes have none.
        """
        return tuple(
            name
            for attribute in find_categorical_slots(schema)
            for name in _format_names(attribute)
        )

    def build(self, schema: Schema, item_tables: ItemTables) -> None:
        """Creates the lookup table of each item's single-valued categorical attribute ids."""
        super().build(schema, item_tables)
        slots = find_categorical_slots(schema)
        self._attribute_names = list(slots)
        values = schema.catalog.attributes[:, list(slots.values())]
        self.add_table("attributes", values, "int32")

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Counts the user's recent items that share each candidate's attribute value, by recency.

        It reads the newest `RECENT_EVENT_COUNT` events, and newer ones have larger weights. Each
        single-valued categorical attribute gives `[B, C, 2]`, for a short and a long half-life,
        keyed by the two feature names. An unknown value matches nothing.
        """
        matches = match_recent_attributes(
            self.look_up("attributes", candidates.items),
            self.look_up("attributes", request.recent_items),
        )
        return {
            _format_names(attribute): tf.matmul(is_match, RECENT_WEIGHTS)
            for attribute, is_match in zip(self._attribute_names, matches, strict=True)
        }


class ContentSimilarityFeatures(RankingFeature):
    """The cosines between the content vectors of the candidate and of the recent items."""

    names = (*CONTENT_SIMILARITIES, *NEAR_DUPLICATES, "max_content_similarity")

    def list_names(self, schema: Schema) -> tuple[str, ...]:
        """Returns the content similarity feature names, or () without text or vector features."""
        encoders = schema.get_encoders("item")
        has_content = any(isinstance(encoder, ContentEncoder) for encoder in encoders)
        return self.names if has_content else ()

    def build(self, schema: Schema, item_tables: ItemTables) -> None:
        """Creates the table of each item's unit vector, from its text and vector features."""
        super().build(schema, item_tables)
        content = schema.build_content_vectors()
        assert content is not None
        self.add_table("content", content, "float32")

    def compute(self, request: RankingRequest, candidates: Candidates) -> ColumnBlocks:
        """Computes the similarity of each candidate's content vector to those of the recent items.

        They are the items of the newest `RECENT_EVENT_COUNT` events. Returns tensors by feature
        name: recency-weighted sums of the cosines and of the fourth powers of the positive ones,
        which detect near duplicates, and the maximum cosine.
        """
        candidate_vectors = self.look_up("content", candidates.items)
        recent_vectors = self.look_up("content", request.recent_items)
        cosines = tf.matmul(candidate_vectors, recent_vectors, transpose_b=True)
        # The fourth power leaves only close matches, such as another size of the same product.
        close_matches = tf.square(tf.square(tf.maximum(cosines, 0.0)))
        return {
            CONTENT_SIMILARITIES: tf.matmul(cosines, RECENT_WEIGHTS),
            NEAR_DUPLICATES: tf.matmul(close_matches, RECENT_WEIGHTS),
            "max_content_similarity": tf.reduce_max(cosines, axis=-1),
        }


def find_categorical_slots(schema: Schema) -> dict[str, int]:
    """Returns the column in `catalog.attributes` of each categorical item attribute, by name."""
    return {
        encoder.feature.name: slots.start
        for encoder, slots in schema.iterate_slots("item")
        if encoder.feature.kind == "categorical"
    }


def match_recent_attributes(
    candidate_values: tf.Tensor, recent_values: tf.Tensor
) -> list[tf.Tensor]:
    """Compares the attribute ids of the candidates `[B, C, A]` and the recent items `[B, R, A]`.

    Returns a tensor `[B, C, R]` for each attribute, with 1 where both have one known value.
    """
    matches = []
    for column in range(candidate_values.shape[-1]):
        values = candidate_values[:, :, column, None]
        is_match = tf.equal(values, recent_values[:, None, :, column]) & (values > UNKNOWN)
        matches.append(tf.cast(is_match, tf.float32))
    return matches


def _format_names(attribute: str) -> tuple[str, ...]:
    """Returns the names of the two similarity features of the item attribute named `attribute`."""
    return list_recent_names(f"attribute_similarity_{attribute}")
