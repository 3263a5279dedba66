"""Spectral initialization of the item embeddings, so that co-visited items start close together.

From random embeddings, a network on sparse data first learns only popularity. It may stay on that
plateau for so many epochs that training stops early.
"""

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf

from tfreq.data.examples.content import normalize_rows
from tfreq.features.item_statistics import SparseMatrix
from tfreq.tensors.large_tables import get_device_copies, write_rows

# More iterations would leave only the coarsest structure, and validate worse.
ITERATION_COUNT = 6
# The weight of an item's previous vector in each iteration.
SELF_LOOP_WEIGHT = 0.3
# The norm of the embeddings, as a multiple of the mean norm of the random ones.
NORM_MULTIPLIER = 2.0
# Whitening raises smaller eigenvalues to this fraction of the largest.
MIN_RELATIVE_EIGENVALUE = 1e-4


def initialize_from_covisitation(table: keras.Variable, covisitation: SparseMatrix) -> None:
    """Overwrites the embeddings in `table` with spectral vectors of the co-visitation graph.

    Args:
        table: `[rows, D]`, randomly initialized. An item without neighbors keeps its row.
        covisitation: The weight of each pair of item indices.
    """
    row_count = table.shape[0]
    graph = covisitation[:row_count, :row_count].astype("float32")
    graph = graph + graph.T
    rows = np.flatnonzero(graph.sum(axis=1))
    if not len(rows):
        return
    variables = get_device_copies(table)
    random_vectors = variables[0].sparse_read(rows).numpy()
    vectors = _compute_spectral_vectors(graph[rows][:, rows], random_vectors)
    vectors *= NORM_MULTIPLIER * np.linalg.norm(random_vectors, axis=1).mean()
    for variable in variables:
        write_rows(variable, tf.constant(rows), tf.constant(vectors))
        variable.read_value_no_copy()  # so that later reads of the whole table do not copy it


def _compute_spectral_vectors(graph: SparseMatrix, vectors: np.ndarray) -> np.ndarray:
    """Returns a unit-length spectral embedding `[n, D]` for each node of the sparse `graph`.

    It runs `ITERATION_COUNT` steps of subspace iteration on the degree-normalized graph, starting
    from `vectors` `[n, D]`. The result is mean-centered before it is scaled to length 1.
    """
    degrees = graph.sum(axis=1)
    # Adding the mean degree keeps small isolated components from taking up the dimensions.
    normalizer = scipy.sparse.diags_array((degrees + degrees.mean()) ** -0.5)
    graph = normalizer @ graph @ normalizer
    for _ in range(ITERATION_COUNT):
        vectors = _orthonormalize_columns(graph @ vectors + SELF_LOOP_WEIGHT * vectors)
    vectors = graph @ vectors
    return normalize_rows(vectors - vectors.mean(axis=0))


def _orthonormalize_columns(vectors: np.ndarray) -> np.ndarray:
    """Returns `vectors` `[n, D]` with orthonormal columns, by symmetric whitening.

    Unlike QR, that has no arbitrary signs on which workers could differ. Directions below
    `MIN_RELATIVE_EIGENVALUE` of the largest eigenvalue stay shorter than 1.
    """
    eigenvalues, eigenvectors = np.linalg.eigh((vectors.T @ vectors).astype("float64"))
    singular_values = np.sqrt(np.maximum(eigenvalues, MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]))
    return vectors @ (eigenvectors / singular_values @ eigenvectors.T).astype("float32")
