"""From the raw values of a text or vector feature to the short vectors that a model reads."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.features import Feature
from tfreq.data.id_normalization import is_missing
from tfreq.data.readers.values import vector_values
from tfreq.data.readers.values.text_encoder import TextEncoder
from tfreq.errors import TfreqError

MAX_DIMENSIONS = 128
# The number of raw vectors that are held in memory together, and that the PCA is fitted on.
CHUNK_VALUE_COUNT = 50_000
# A component with less than this fraction of the first one's variance is rounding noise.
MIN_VARIANCE_FRACTION = 1e-10

# Maps raw values to their full vectors, `[values, raw dimensions]`.
type Embedder = Callable[[pa.Array], np.ndarray]


class PcaProjection(NamedTuple):
    """A PCA projection: a raw vector x becomes `(x - mean) @ basis`, of about unit length.

    Attributes:
        mean: `[raw dimensions]`.
        basis: `[raw dimensions, dimensions]`.
        fingerprint: That of the text encoder which made the raw vectors, or an empty string.
    """

    mean: np.ndarray
    basis: np.ndarray
    fingerprint: str

    @classmethod
    def fit(cls, feature: Feature, values: pa.Array) -> "PcaProjection":
        """Fits a PCA to the vectors of `values`, the training items' distinct texts or vectors.

        It uses a deterministic sample of at most `CHUNK_VALUE_COUNT` values, and keeps at most
        `MAX_DIMENSIONS` components. Raises `TfreqError` if `values` is empty.
        """
        if not len(values):
            raise TfreqError(
                f"No item of the training rows has a value for the feature {feature.name!r}. "
                "Check its column, or leave the feature out."
            )
        embed, fingerprint = _create_embedder(feature)
        # In the order of their digests, the sample is random, and no other row can change it.
        sample = values.take(pc.sort_indices(compute_digests(values))[:CHUNK_VALUE_COUNT])
        vectors = embed(sample).astype("float64")
        mean = vectors.mean(axis=0)
        vectors -= mean
        variances, axes = np.linalg.eigh(vectors.T @ vectors / len(vectors))
        variances = variances[::-1]
        significant_count = np.sum(variances > MIN_VARIANCE_FRACTION * variances[0])
        dimensions = np.clip(significant_count, 1, MAX_DIMENSIONS)
        axes = axes[:, ::-1][:, :dimensions]
        # The sign of an eigenvector is arbitrary, and workers must agree on one.
        axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(dimensions)])
        scale = np.sqrt(variances[:dimensions].sum()) or 1
        return cls(mean, axes / scale, fingerprint)

    @property
    def dimensions(self) -> int:
        """The length of a projected vector."""
        return self.basis.shape[1]

    def apply(self, feature: Feature, values: pa.Array) -> np.ndarray:
        """Converts raw texts or vectors to PCA-projected vectors, as `[values, dimensions]`.

        Raises `TfreqError` if the text encoder or the vector length differs from that of the fit.
        """
        embed = self.load_embedder(feature)
        chunks = []
        for start in range(0, len(values), CHUNK_VALUE_COUNT):
            vectors = embed(values[start : start + CHUNK_VALUE_COUNT])
            if vectors.shape[1] != len(self.mean):
                raise TfreqError(
                    f"The vectors of the feature {feature.name!r} have {vectors.shape[1]} numbers, "
                    f"but the run was trained on vectors of {len(self.mean)}."
                )
            chunks.append(((vectors - self.mean) @ self.basis).astype("float32"))
        return np.concatenate(chunks)

    def load_embedder(self, feature: Feature) -> Embedder:
        """Returns the function that converts raw values of `feature` to unprojected vectors.

        Raises `TfreqError` if the feature's text encoder is not the one that the PCA was fitted
        with.
        """
        embed, fingerprint = _create_embedder(feature)
        if fingerprint != self.fingerprint:
            raise TfreqError(
                f"The text encoder {feature.encoder!r} differs from the one that the run used for "
                f"the feature {feature.name!r}, so their vectors are not comparable. Use the "
                "earlier encoder's files, or train a new run without a warm start."
            )
        return embed


def select_distinct_values(values: pa.Array) -> pa.Array:
    """Returns the distinct raw `values` that are not missing."""
    return pc.unique(values.filter(pc.invert(is_missing(values))))


def compute_digests(values: pa.Array) -> pa.Array:
    """Computes a short digest of each raw value, which may have thousands of characters."""
    digests = (hashlib.blake2b(value.as_buffer(), digest_size=12).hexdigest() for value in values)
    return pa.array(digests, pa.string())


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scales each vector of `vectors` `[n, dimensions]` to unit L2 norm. Zero vectors stay zero."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def _create_embedder(feature: Feature) -> tuple[Embedder, str]:
    """Returns a function that converts raw values of `feature` to vectors, and a fingerprint.

    For a text feature, it runs the text encoder, which the fingerprint identifies. For a vector
    feature, it parses the numbers, and the fingerprint is empty.
    """
    if feature.kind == "vector":
        return vector_values.parse_vectors, ""
    encoder = TextEncoder(feature.encoder)
    return lambda values: encoder.encode(values.to_pylist()), encoder.fingerprint
