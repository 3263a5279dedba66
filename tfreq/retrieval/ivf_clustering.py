"""Partitions the items into short inverted lists, whose members score alike for any query."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from tfreq.utils.ids import PADDING

CLUSTER_COUNT = 512
K_MEANS_ITERATIONS = 6
POWER_ITERATIONS = 2
# The number of points from which the centroids, or a principal axis, are estimated.
SAMPLE_SIZE = 65_536
CHUNK_SIZE = 2**15

# Returns the vectors `[n, D]` of n indices.
type VectorLookup = Callable[[np.ndarray], np.ndarray]


class InvertedLists(NamedTuple):
    """A partition of the items into lists of one length.

    Attributes:
        items: Item indices `[lists, length]`, with padding at the end.
        centroids: `[lists, D]`, the mean embedding of each list.
        radii: `[lists]`, the typical difference between the scores of a list's centroid and of its
            most distant item.
    """

    items: np.ndarray
    centroids: np.ndarray
    radii: np.ndarray


def build_inverted_lists(
    get_embeddings: VectorLookup, items: np.ndarray, queries: np.ndarray
) -> InvertedLists:
    """Partitions the item indices `items` into the equally long inverted lists of an IVF index.

    Returns each list's padded items, centroid and radius. It runs k-means and then bisects each
    cluster. Distances are measured by the scores that typical `queries` `[n, D]` give.
    """
    rng = np.random.default_rng(0)
    # After this projection, a distance is the root mean square difference of two items' scores.
    projection = np.linalg.qr(queries / np.float32(len(queries) ** 0.5), "r").T

    def project_items(indices: np.ndarray) -> np.ndarray:
        """Returns the embeddings of the items at `indices`, projected for clustering.

        A distance between them is the RMS difference of two items' scores over the typical queries.
        """
        return get_embeddings(indices) @ projection

    # Longer lists are coarser, but a query scores the centroid of every list.
    list_length = max(2 ** round(math.log2(len(items)) / 2) // 8, 1)
    lists = []
    centroids = []
    radii = []
    for cluster in _cluster_items(project_items, items, rng):
        # Most items may be in one cluster, so only a chunk of it is in memory at a time.
        for chunk in _split_recursively(project_items, cluster, list_length, max_size=SAMPLE_SIZE):
            embeddings = get_embeddings(chunk)
            points = embeddings @ projection
            for rows in _split_recursively(
                points.__getitem__, np.arange(len(chunk)), list_length, max_size=list_length
            ):
                padding = [PADDING] * (list_length - len(rows))
                lists.append(np.append(chunk[rows], padding).astype("int32"))
                centroid = embeddings[rows].mean(axis=0)
                centroids.append(centroid)
                offsets = (embeddings[rows] - centroid) @ projection
                radii.append(np.linalg.norm(offsets, axis=1).max())
    return InvertedLists(
        np.array(lists), np.array(centroids, "float32"), np.array(radii, "float32")
    )


def _cluster_items(
    get_points: VectorLookup, items: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Returns the non-empty k-means clusters of `items`. The centroids are fitted on a sample."""
    sample = rng.choice(items, min(SAMPLE_SIZE, len(items)), replace=False)
    centroids = _fit_k_means(get_points(sample), rng)
    labels = np.concatenate(
        [_find_nearest_centroids(get_points(chunk), centroids) for chunk in _split_chunks(items)]
    )
    clusters = np.split(items[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels)))
    return [cluster for cluster in clusters if len(cluster)]


def _split_chunks(indices: np.ndarray) -> list[np.ndarray]:
    """Splits `indices` into nearly equal chunks of at most `CHUNK_SIZE`."""
    return np.array_split(indices, len(indices) // CHUNK_SIZE + 1)


def _fit_k_means(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns up to `CLUSTER_COUNT` centroids of `points` `[n, D]`, by weighted k-means.

    A point's weight is its squared distance from the mean, because outlying items score highest. It
    runs `K_MEANS_ITERATIONS` iterations, without a convergence test.
    """
    weights = np.square(points - points.mean(axis=0)).sum(axis=1, dtype="float64") + 1e-12
    count = min(CLUSTER_COUNT, len(points))
    centroids = points[rng.choice(len(points), count, replace=False, p=weights / weights.sum())]
    for _ in range(K_MEANS_ITERATIONS):
        coordinates = (_find_nearest_centroids(points, centroids), np.arange(len(points)))
        membership = scipy.sparse.csr_array((weights, coordinates), shape=(count, len(points)))
        totals = membership.sum(axis=1)
        has_members = totals > 0
        centroids[has_members] = (membership @ points)[has_members] / totals[has_members, None]
    return centroids


def _find_nearest_centroids(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Returns the index of the centroid with the least Euclidean distance to each point."""
    similarities = points @ centroids.T
    similarities -= np.square(centroids).sum(axis=1) / 2
    return similarities.argmax(axis=1)


def _split_recursively(
    get_points: VectorLookup, indices: np.ndarray, list_length: int, max_size: int
) -> Iterator[np.ndarray]:
    """Yields groups of at most `max_size` of the `indices`, by recursive bisection.

    Each split is along the principal axis of the group's vectors, which `get_points` returns. The
    size of all groups but one is a multiple of `list_length`.
    """
    stack = [indices]
    while stack:
        group = stack.pop()
        if len(group) <= max_size:
            yield group
            continue
        sorted_group = group[np.argsort(-_project_on_principal_axis(get_points, group))]
        split_index = max(len(group) // (2 * list_length), 1) * list_length
        stack.append(sorted_group[:split_index])
        stack.append(sorted_group[split_index:])


def _project_on_principal_axis(get_points: VectorLookup, indices: np.ndarray) -> np.ndarray:
    """Returns the coordinate of each point on the principal axis, estimated by power iteration."""
    sample = get_points(indices[:: len(indices) // SAMPLE_SIZE + 1])
    centered = sample - sample.mean(axis=0)
    coordinates = centered @ centered[np.square(centered).sum(axis=1).argmax()]
    for _ in range(POWER_ITERATIONS):
        axis = coordinates @ centered / (np.abs(coordinates).max() + 1e-12)
        coordinates = centered @ axis
    if len(sample) == len(indices):
        return coordinates
    return np.concatenate([get_points(chunk) @ axis for chunk in _split_chunks(indices)])
