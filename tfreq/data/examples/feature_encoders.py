"""Feature encoders: how one feature's raw values become the ids that a model reads."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.examples.content import (
    PcaProjection,
    compute_digests,
    select_distinct_values,
)
from tfreq.data.features import Feature
from tfreq.data.id_normalization import build_alias_table, is_missing, normalize_values
from tfreq.data.log import Column
from tfreq.data.vocabulary import extend_vocabulary, is_in, lookup_ids
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING, UNKNOWN, FieldSize

# TensorFlow flushes subnormal numbers, which are closer to zero than this, to zero.
MIN_NORMAL_FLOAT = np.finfo("float32").tiny


@dataclasses.dataclass(frozen=True)
class FeatureEncoder:
    """Maps one feature's raw values to ids. A missing or rare value becomes `UNKNOWN`.

    Attributes:
        vocabulary: The known values, or for a numeric feature the boundaries of its buckets.
        slot_count: The number of ids for each raw value. A multi-valued feature pads unused slots.
        is_static: False for an attribute that depends on its row's label. See `data.attributes`.
    """

    feature: Feature
    vocabulary: pa.Array
    slot_count: int = 1
    is_static: bool = True

    @classmethod
    def fit(
        cls,
        feature: Feature,
        values: pa.Array,
        counts: np.ndarray,
        min_count: int,
        base: "FeatureEncoder | None" = None,
    ) -> "FeatureEncoder":
        """Fits a vocabulary to the distinct raw `values` and their `counts` in training.

        A numeric feature gets quantile bucket boundaries instead, or keeps those of `base`. An
        auxiliary label gets the fixed vocabulary `["1"]`.

        Args:
            min_count: A rarer value gets no id.
            base: An earlier encoder, whose ids are kept.
        """
        values = values.filter(counts > 0)
        counts = counts[counts > 0]
        if feature.scope == "label":
            return cls(feature, pa.array(["1"]))
        if feature.kind == "numeric":
            return base or cls(feature, _compute_bucket_boundaries(values, counts, feature.buckets))
        slot_count = 1
        if feature.kind == "multi":
            tokens = _split_tokens(feature, values)
            values = tokens.texts
            counts = counts[tokens.value_indices]
            slot_count = tokens.slot_count
        encoded = normalize_values(values).dictionary_encode()
        counts = np.bincount(encoded.indices.to_numpy(), counts, len(encoded.dictionary))
        vocabulary = encoded.dictionary.filter(counts >= min_count)
        vocabulary = vocabulary.filter(pc.invert(is_missing(vocabulary)))
        if not base:
            return cls(feature, vocabulary, slot_count)
        new_values = vocabulary.filter(base._lookup_ids(vocabulary) == UNKNOWN)
        return cls(
            feature,
            extend_vocabulary(base.vocabulary, new_values),
            max(base.slot_count, slot_count),
        )

    def extend_for_values(self, values: pa.Array) -> Self:
        """Returns an encoder with enough id columns for the longest multi-valued entry of `values`.

        An entry counts with at most `feature.max_values` tokens. The vocabulary does not change, so
        learned weights stay valid. The encoder of a single-valued feature is returned as it is.
        """
        if self.feature.kind != "multi":
            return self
        slot_count = _split_tokens(self.feature, values, self.vocabulary).slot_count
        return dataclasses.replace(self, slot_count=max(self.slot_count, slot_count))

    @property
    def has_string_vocabulary(self) -> bool:
        """Whether the vocabulary holds raw strings, and not bucket boundaries or value hashes."""
        return self.feature.kind in ("categorical", "multi")

    @property
    def id_count(self) -> int:
        """The number of ids, including those reserved for padding and unknown values."""
        id_count = NUM_RESERVED_IDS + len(self.vocabulary)
        return id_count + 1 if self.feature.kind == "numeric" else id_count

    @property
    def size(self) -> FieldSize:
        """The number of ids, or for a multi-valued feature `(id count, max values per entry)`."""
        return (self.id_count, self.slot_count) if self.feature.kind == "multi" else self.id_count

    @property
    def missing_id(self) -> int:
        """The id of a missing value."""
        return PADDING if self.feature.kind == "multi" else UNKNOWN

    def encode(self, column: Column) -> np.ndarray:
        """Returns the vocabulary or bucket ids of `column`, as `[entries, ids per entry]`.

        Only a multi-valued feature has several ids per entry, which are padded or truncated.
        """
        # The code `MISSING`, which is -1, selects the extra row at the end.
        ids = np.full((len(column.values) + 1, self.slot_count), self.missing_id, dtype="int32")
        if self.feature.kind == "multi":
            tokens = _split_tokens(self.feature, column.values, self.vocabulary)
            has_slot = tokens.slots < self.slot_count
            token_ids = self._lookup_ids(tokens.texts)
            ids[tokens.value_indices[has_slot], tokens.slots[has_slot]] = token_ids[has_slot]
        elif self.feature.kind == "numeric":
            numbers = _parse_numbers(column.values)
            buckets = np.searchsorted(self.vocabulary.to_numpy(), numbers, side="right")
            ids[:-1, 0] = np.where(np.isnan(numbers), UNKNOWN, NUM_RESERVED_IDS + buckets)
        else:
            ids[:-1, 0] = np.maximum(self._lookup_ids(column.values), UNKNOWN)
        return ids[column.codes]

    def _lookup_ids(self, values: pa.Array) -> np.ndarray:
        """Returns the vocabulary id of each string in `values`, or `UNKNOWN`.

        An alias of a known value, such as `7.0` for `7`, gets that value's id. A token for a
        missing value gets `PADDING`.
        """
        aliases, alias_ids = build_alias_table(self.vocabulary, is_id_vocabulary=False)
        alias_indices = pc.index_in(values, aliases).fill_null(-1).to_numpy()
        return np.append(alias_ids, UNKNOWN)[alias_indices]


@dataclasses.dataclass(frozen=True)
class ContentEncoder(FeatureEncoder):
    """Gives each distinct text or vector an id, which is its row in a table that is not learned.

    Such a row needs no training, so the vocabulary can also grow after training.

    Attributes:
        vocabulary: A digest of each raw value.
        projection: Projects the raw vectors to `vectors`.
        vectors: `[ids, dimensions]`, with zeros for the reserved ids.
    """

    _: dataclasses.KW_ONLY
    projection: PcaProjection
    vectors: np.ndarray

    @classmethod
    def fit(
        cls,
        feature: Feature,
        values: pa.Array,
        counts: np.ndarray,
        min_count: int,
        base: FeatureEncoder | None = None,
    ) -> "ContentEncoder":
        """Fits a PCA to the texts or vectors with a positive count, and projects all `values`.

        If `base` is a `ContentEncoder`, its projection and ids are kept, and only new values are
        added. `min_count` is ignored.
        """
        if isinstance(base, ContentEncoder):
            if feature.encoder != base.feature.encoder:
                base.projection.load_embedder(feature)  # raises unless it is the same text encoder
            return dataclasses.replace(base, feature=feature).extend_for_values(values)
        projection = PcaProjection.fit(feature, select_distinct_values(values.filter(counts > 0)))
        reserved_vectors = np.zeros((NUM_RESERVED_IDS, projection.dimensions), "float32")
        vocabulary = pa.array([], pa.string())
        encoder = cls(feature, vocabulary, projection=projection, vectors=reserved_vectors)
        return encoder.extend_for_values(values)

    def extend_for_values(self, values: pa.Array) -> Self:
        """Returns an encoder that also has an id and a vector for each non-missing raw value."""
        values = select_distinct_values(values)
        digests = compute_digests(values)
        is_new = lookup_ids(digests, self.vocabulary) == UNKNOWN
        if not is_new.any():
            return self
        new_vectors = self.projection.apply(self.feature, values.filter(is_new))
        return dataclasses.replace(
            self,
            vocabulary=extend_vocabulary(self.vocabulary, digests.filter(is_new)),
            vectors=np.concatenate([self.vectors, new_vectors]),
        )

    @property
    def size(self) -> FieldSize:
        """The tuple `(id count, 1 id per value, vector dimensions)`, for a model's constructor."""
        return len(self.vectors), 1, self.projection.dimensions

    def _lookup_ids(self, values: pa.Array) -> np.ndarray:
        """Returns the id of each raw value, by its digest."""
        return lookup_ids(compute_digests(values), self.vocabulary)


def replace_subnormal_boundaries(boundaries: np.ndarray) -> pa.Array:
    """Returns the sorted distinct float32 bucket `boundaries`, without subnormal numbers.

    Runtimes compare those differently, so a positive one becomes `MIN_NORMAL_FLOAT` and a negative
    one 0.
    """
    bits = boundaries.view("int32")  # as a float, a subnormal number may already read as zero
    is_subnormal = (bits & 0x7FFFFFFF) < MIN_NORMAL_FLOAT.view("int32")
    replacements = np.where(bits > 0, MIN_NORMAL_FLOAT, 0)
    return pa.array(np.unique(np.where(is_subnormal, replacements, boundaries)), pa.float32())


def _parse_numbers(values: pa.Array) -> np.ndarray:
    """Converts raw `values` to float32, with subnormal numbers flushed to zero."""
    numbers = pc.cast(values, pa.float64()).to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):
        return np.where(np.abs(numbers) < MIN_NORMAL_FLOAT, 0, numbers).astype("float32")


def _compute_bucket_boundaries(values: pa.Array, counts: np.ndarray, bucket_count: int) -> pa.Array:
    """Returns the boundaries of about `bucket_count` quantile buckets for a numeric feature.

    `values` are weighted by `counts`. A value that would fill more than two buckets gets a bucket
    to itself.
    """
    numbers = _parse_numbers(values)
    is_finite = np.isfinite(numbers)
    numbers, number_indices = np.unique(numbers[is_finite], return_inverse=True)
    counts = np.bincount(number_indices, counts[is_finite])
    is_frequent = _find_frequent_values(counts, bucket_count)
    # The indices of the numbers that end a bucket: the frequent ones, and those just before them.
    last_indices = [np.flatnonzero(is_frequent), np.flatnonzero(is_frequent[1:])]
    other_indices = np.flatnonzero(~is_frequent)
    if len(other_indices):
        other_bucket_count = bucket_count - is_frequent.sum()
        quantiles = np.arange(1, other_bucket_count) / other_bucket_count
        weights = counts[other_indices]
        last_indices.append(
            np.quantile(other_indices, quantiles, weights=weights, method="inverted_cdf")
        )
    last_numbers = numbers[np.unique(np.concatenate(last_indices)).astype(int)]
    next_numbers = np.nextafter(last_numbers, np.float32("inf"))
    return replace_subnormal_boundaries(np.where(last_numbers == 0, MIN_NORMAL_FLOAT, next_numbers))


def _find_frequent_values(counts: np.ndarray, bucket_count: int) -> np.ndarray:
    """Returns a mask of the numeric values frequent enough for a quantile bucket of their own.

    A value qualifies if its count exceeds twice the mean bucket size. The test is repeated without
    the qualifying values and their buckets, until no more qualify.
    """
    is_frequent = np.zeros(len(counts), dtype=bool)
    while True:
        remaining_buckets = bucket_count - is_frequent.sum()
        remaining_rows = counts[~is_frequent].sum()
        is_new = ~is_frequent & (counts * remaining_buckets > 2 * remaining_rows)
        if not is_new.any():
            return is_frequent
        is_frequent |= is_new


class _Tokens(NamedTuple):
    """The tokens of multi-valued raw values, each with its value's index and its slot there."""

    texts: pa.Array
    value_indices: np.ndarray
    slots: np.ndarray

    @property
    def slot_count(self) -> int:
        """The number of id columns: the most tokens in one multi-valued entry, at least 1."""
        return int(self.slots.max(initial=0)) + 1


def _split_tokens(
    feature: Feature, values: pa.Array, vocabulary: pa.Array | None = None
) -> _Tokens:
    """Splits the raw `values` of a multi-valued feature into tokens.

    Returns the token strings, the index in `values` of each, and its position within that value. At
    most `feature.max_values` tokens of a value are kept.

    A token that denotes a missing value is skipped, unless the stored `vocabulary` has it.
    """
    lists = pc.split_pattern(values, feature.separator)
    texts = pc.utf8_trim_whitespace(lists.flatten())
    is_present = pc.invert(is_missing(texts)).to_numpy(zero_copy_only=False)
    if vocabulary is not None and len(stored_markers := vocabulary.filter(is_missing(vocabulary))):
        is_present = is_present | is_in(texts, stored_markers)
    value_indices = pc.list_parent_indices(lists).to_numpy()[is_present]
    slots = np.arange(len(value_indices)) - np.searchsorted(value_indices, value_indices)
    is_kept = slots < feature.max_values
    return _Tokens(texts.filter(is_present).filter(is_kept), value_indices[is_kept], slots[is_kept])
