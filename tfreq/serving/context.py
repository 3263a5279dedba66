"""The interface between a task's signature functions and the model that is being served."""

from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.schema import Schema
from tfreq.retrieval.filters import ItemFilter
from tfreq.serving.encoding import Vocabularies
from tfreq.utils.ids import UNKNOWN

# Tensors by name: the raw inputs of a signature, or its outputs.
type Request = dict[str, tf.Tensor]


class ServingContext(Protocol):
    """What a signature function may use of a trained model, inside a graph.

    Attributes:
        model: The network.
        schema, catalog: The model's vocabularies and items, outside the graph.
        vocabularies: The same as lookup tables.
        trained_until: The time of the newest training row.
        item_filter: The filter for withdrawn items and for attribute values.
        reranker: The reranker of a next-item model, or None.
        k: The list length for a request without the input `k`.
        exclude_seen: The default for a request without the input `exclude_seen`.
    """

    model: Any
    schema: Schema
    catalog: Catalog
    vocabularies: Vocabularies
    trained_until: float | None
    item_filter: ItemFilter
    reranker: Any
    k: int
    exclude_seen: bool

    def lookup_items(self, raw_ids: tf.Tensor) -> tf.Tensor:
        """Returns the catalog index of each of the item ids `raw_ids`.

        An id outside the catalog gets `UNKNOWN`, and a missing value such as "" gets `PADDING`.
        """

    def encode_request(self, request: Request) -> tuple[Request, Request]:
        """Encodes the raw values of `request` with the model's vocabularies.

        Returns two dicts: the network's input tensors, and the catalog indices of the request's
        lists of item ids (such as `history` and `candidates`), by input name.
        """

    def get_shared_graph(self, function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        """Returns `function` as a cached `tf.function`, with the network as its first argument.

        Calling the result with `*tensors` computes `function(network, *tensors)`. All serving
        signatures share it, so that it is not traced again for each.
        """

    def encode_attribute_filter(self, request: Request) -> tf.Tensor | None:
        """Encodes the request's item attribute filters, the inputs `only_<attribute>`.

        Each lists the values that a recommended item may have. Returns a 0/1 mask of the accepted
        values, `[B, values of all attributes]`, or None if there are no such inputs.
        """

    def retrieve_top_k(
        self, queries: tf.Tensor, k: tf.Tensor | None, *filters: tf.Tensor
    ) -> Request:
        """Returns the raw ids `items` and the `scores` of the top items for each user embedding.

        `queries` is `[B, D]`. `k` `[B]` is each user's list length, or None for the default, and
        shorter lists are padded. `filters` are up to three tensors: the excluded (batch index, item
        index) pairs, the allowed pairs, and the mask of accepted item attribute values.
        """

    def decode_top_k(
        self, items: tf.Tensor, scores: tf.Tensor, k: tf.Tensor, oov_ids: tf.Tensor | None = None
    ) -> Request:
        """Converts ranked item indices into the outputs `items` (raw ids) and `scores`.

        Args:
            items: Item indices `[B, n]`, best first.
            scores: Their scores `[B, n]`.
            k: `[B]`. Each user's results after the first `k` become padding.
            oov_ids: The raw ids for the indices past the end of the catalog.
        """


# Computes the outputs of a signature from its inputs.
type SignatureFunction = Callable[[ServingContext, Request], Request]


def assign_oov_indices(
    item_indices: Request, request: Request, start_index: int
) -> tuple[Request, tf.Tensor]:
    """Gives each distinct out-of-vocabulary (OOV) item id of a request a temporary item index.

    Ids outside the catalog all map to `UNKNOWN`, so filters could not tell them apart otherwise.

    Args:
        item_indices: The catalog indices `[B, n]` of some item lists, by name.
        request: Holds the raw ids of those lists under the same names.
        start_index: The first index that no catalog item has.

    Returns:
        The new `item_indices`, and the raw id of each index from `start_index` on.
    """
    flat_indices = tf.concat([tf.reshape(indices, [-1]) for indices in item_indices.values()], 0)
    flat_ids = tf.concat([tf.reshape(request[name], [-1]) for name in item_indices], axis=0)
    is_oov = tf.equal(flat_indices, UNKNOWN)
    oov_ids, oov_codes = tf.unique(
        tf.concat([[""], tf.gather(flat_ids, tf.where(is_oov)[:, 0])], axis=0)
    )
    oov_indices = start_index + tf.gather(oov_codes, tf.cumsum(tf.cast(is_oov, tf.int32)))
    flat_indices = tf.where(is_oov, oov_indices, flat_indices)
    offset = 0
    new_indices = {}
    for name, indices in item_indices.items():
        # A gather, because ONNX cannot reshape to a length of 0.
        row_count, length = tf.unstack(tf.shape(indices))
        positions = offset + length * tf.range(row_count)[:, None] + tf.range(length)
        new_indices[name] = tf.gather(flat_indices, positions)
        offset += row_count * length
    return new_indices, oov_ids
