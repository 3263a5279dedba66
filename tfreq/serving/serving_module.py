"""One trained model as a set of signatures: those of its task, and those of every model."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.dated_attributes import limit_versions
from tfreq.data.examples.item_tables import ItemAvailability
from tfreq.data.inputs import INDEX, ITEMS, REQUEST_OPTIONS, K
from tfreq.ranking.reranker import Reranker
from tfreq.retrieval.brute_force import (
    Retriever,
    build_item_embedding_table,
    check_k,
    compute_item_embeddings,
)
from tfreq.retrieval.filters import NO_SCORE, ItemFilter
from tfreq.retrieval.ivf_index import IVFIndex
from tfreq.retrieval.ivf_search import ApproximateRetriever
from tfreq.serving.context import Request
from tfreq.serving.encoding import Vocabularies
from tfreq.serving.half_precision import HalfPrecisionTable
from tfreq.serving.signature import DEFAULT_SIGNATURE, Servable, Signature
from tfreq.serving.task_serving import get_task_serving, list_optional_groups
from tfreq.tensors.constant_tables import create_constant_table, gather_rows
from tfreq.tensors.large_tables import (
    is_large,
    iterate_row_chunks,
    release_memory_if_large,
    write_chunks,
)
from tfreq.tensors.rowwise import compute_max_count, to_row_pairs
from tfreq.utils.ids import PADDING, UNKNOWN

# If the item vectors have more values than this, an export with approximate search stores only the
# embeddings, and each request computes the few vectors that it needs.
MAX_STORED_VECTOR_VALUES = 2**27
# Above this many values, such an export stores the embeddings in half precision.
MAX_FULL_PRECISION_VALUES = 2**28


class ServingModule(Servable):
    """Serves one trained model. It implements `ServingContext` for its task's signature functions.

    Args:
        trained: The model.
        k: The length of the lists that `serving_default` returns.
        for_onnx: Whether to use only operations that ONNX has.
        index: The IVF index for approximate search. Without one, the search is exact.
        previous_stage: The vocabularies of the previous stage, if this is the second stage of a
            funnel.
    """

    def __init__(
        self,
        trained: TrainedModel,
        k: int = 10,
        for_onnx: bool = False,
        index: IVFIndex | None = None,
        previous_stage: Vocabularies | None = None,
    ) -> None:
        check_k(k)
        trained = dataclasses.replace(trained, schema=limit_versions(trained.schema))
        self.k = k
        self.for_onnx = for_onnx
        self.task = trained.task
        self.model: Any = trained.model
        self.schema = trained.schema
        self.catalog = trained.schema.catalog
        self.exclude_seen = trained.exclude_seen
        self.trained_until = trained.rows.end_time
        self._input_spec = trained.task.build_input_spec(trained.schema)
        self._shared_graphs: dict[object, Callable[..., tf.Tensor]] = {}

        availability = trained.availability or ItemAvailability(trained.schema)
        first_placeholder = None
        if for_onnx:
            first_placeholder = len(previous_stage.placeholder_entries) if previous_stage else 0
        release_memory_if_large([self.catalog.size])
        self.vocabularies = Vocabularies(
            schema=self.schema,
            filter_schema=availability.schema,
            first_placeholder=first_placeholder,
            decodes_all_items=bool(trained.reranker_state),
            stores_values=not self.task.retrieves,
        )
        self.stage_vocabularies = (self.vocabularies,)
        self.item_filter = ItemFilter(availability)
        self._build_retrievers(trained, index)

        functions = get_task_serving(self.task).signature_functions
        self.signature_functions = {
            name: functools.partial(function, self) for name, function in functions.items()
        }
        self.required_inputs = self._input_spec.required
        self.request_options = REQUEST_OPTIONS
        self.optional_groups = list_optional_groups(trained)
        self.attribute_inputs = self._input_spec.get_attribute_inputs(
            self.required_inputs + self.optional_inputs
        )
        filtered_features = [encoder.feature for encoder, _ in availability.filter_attributes]
        self.filter_inputs = self._input_spec.get_filter_inputs(filtered_features)

    def _build_retrievers(self, trained: TrainedModel, index: IVFIndex | None) -> None:
        """Sets the attributes for top-k search: item vectors, their norms, retrievers and reranker.

        The approximate retriever is built only with an `index`, and the reranker only if `trained`
        has one. With an `index`, item vectors of more than `MAX_STORED_VECTOR_VALUES` values are
        computed per request instead of stored, and above `MAX_FULL_PRECISION_VALUES` the id
        embeddings are kept in float16. A click model with more than `LARGE_TABLE_ROW_COUNT` items
        also computes them per request.
        """
        shape = (self.catalog.num_ranked, self.model.items.output_width)
        indexed_value_count = math.prod(shape) if index else 0
        self._half_precision_table = None
        if indexed_value_count > MAX_FULL_PRECISION_VALUES:
            self._half_precision_table = HalfPrecisionTable(self.model)
        # A click model searches only for similar items, which is not worth a second large table.
        is_large_click_model = is_large(shape) and not self.task.retrieves
        if indexed_value_count > MAX_STORED_VECTOR_VALUES or is_large_click_model:
            self._vector_tables = []
            get_vectors = functools.partial(
                compute_item_embeddings, self.model, self.vocabularies.fields
            )
        else:
            self._vector_tables = [build_item_embedding_table(self.model, self.catalog)]
            get_vectors = functools.partial(gather_rows, self._vector_tables[0])
        self._exact_retriever = Retriever(
            self.catalog, get_vectors, not self.for_onnx, self.item_filter
        )
        self._inverse_norms = _compute_inverse_norms(get_vectors, shape)
        self._approximate_retriever = None
        if index:
            self._approximate_retriever = ApproximateRetriever.from_index(
                self._exact_retriever, index
            )
        self.retriever = self._approximate_retriever or self._exact_retriever
        self.reranker = None
        if trained.reranker_state:
            self.reranker = Reranker(trained.reranker_state, trained.schema, self.retriever)
        returnable_items = np.flatnonzero(self._exact_retriever.is_returnable)
        self._returnable_items = create_constant_table(returnable_items, "int32")

    @property
    def variables(self) -> list[keras.Variable]:
        """All variables that the model's serving signatures may read, without duplicates."""
        components = (
            self.model,
            self.vocabularies,
            self.item_filter,
            self._approximate_retriever,
            self.reranker,
            self._half_precision_table,
        )
        variables: list[keras.Variable] = []
        for component in components:
            if component:
                variables += component.variables
        variables += [*self._vector_tables, self._inverse_norms, self._returnable_items]
        return list({id(variable): variable for variable in variables}.values())

    def create_tracing_context(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context manager in which a serving signature is traced.

        Inside it, the model reads the float16 copy of its item id embeddings, if there is one.
        """
        if self._half_precision_table:
            return self._half_precision_table.replace_embeddings()
        return contextlib.nullcontext()

    def build_signatures(self) -> dict[str, Signature]:
        """Builds all serving signatures of the model, by name.

        Beside the scoring and recommendation signatures, there are `item_vectors`, `catalogue` and
        `similar_items`. If items have attributes other than text and vectors, there are also
        variants of `serving_default` whose inputs override the stored attribute values.
        """
        signatures = super().build_signatures() | {
            "item_vectors": Signature(self._serve_item_vectors, (ITEMS,)),
            "catalogue": Signature(self._serve_catalog, (INDEX,)),
            "similar_items": Signature(self._serve_similar_items, (ITEMS, K)),
        }
        function = self.signature_functions[DEFAULT_SIGNATURE]
        if attributes := self._input_spec.get_attribute_inputs(self.required_inputs):
            signatures["with_attributes"] = Signature(function, self.required_inputs + attributes)
        if self._input_spec.get_attribute_inputs(self.optional_inputs):
            name = f"with_{self.optional_groups[-1][0].name}_and_attributes"
            signatures[name] = Signature(
                function, self.required_inputs + self.optional_inputs + self.attribute_inputs
            )
        return signatures

    def lookup_items(self, raw_ids: tf.Tensor) -> tf.Tensor:
        """Returns the catalog index of each of the item ids `raw_ids`.

        An id outside the catalog gets `UNKNOWN`, and a missing value such as "" gets `PADDING`.
        """
        return self.vocabularies.lookup_items(raw_ids)

    def encode_request(self, request: Request) -> tuple[Request, Request]:
        """Encodes the raw values of `request` with the model's vocabularies.

        Returns two dicts: the network's input tensors, and the catalog indices of the request's
        lists of item ids (such as `history` and `candidates`), by input name.
        """
        item_indices = {
            spec.name: self.lookup_items(request[spec.name]) for spec in self._input_spec.item_lists
        }
        inputs = {
            name: self.vocabularies.get_item_fields(indices, request, name)
            for name, indices in item_indices.items()
        }
        for group in self._input_spec.groups:
            if (features := self.vocabularies.encode_features(request, *group.scopes)) is not None:
                inputs[group.name] = features
        return inputs, item_indices

    def get_shared_graph(self, function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        """Returns `function` as a cached `tf.function`, with the network as its first argument.

        Calling the result with `*tensors` computes `function(network, *tensors)`. All serving
        signatures share it, so that it is not traced again for each.
        """
        if function not in self._shared_graphs:
            self._shared_graphs[function] = tf.function(
                lambda *tensors: function(self.model, *tensors), autograph=False
            )
        return self._shared_graphs[function]

    def encode_attribute_filter(self, request: Request) -> tf.Tensor | None:
        """Encodes the request's item attribute filters, the inputs `only_<attribute>`.

        Each lists the values that a recommended item may have. Returns a 0/1 mask of the accepted
        values, `[B, values of all attributes]`, or None if there are no such inputs.
        """
        if not self.filter_inputs or self.filter_inputs[0].name not in request:
            return None
        attributes = self.item_filter.availability.filter_attributes
        allowed_ids = [
            self.vocabularies.lookup_tokens(encoder, request[spec.name])
            for (encoder, _), spec in zip(attributes, self.filter_inputs, strict=True)
        ]
        return self.item_filter.build_attribute_filter(allowed_ids)

    def retrieve_top_k(
        self, queries: tf.Tensor, k: tf.Tensor | None, *filters: tf.Tensor
    ) -> Request:
        """Returns the raw ids `items` and the `scores` of the top items for each user embedding.

        `queries` is `[B, D]`. `k` `[B]` is each user's list length, or None for the default, and
        shorter lists are padded. `filters` are up to three tensors: the excluded (batch index, item
        index) pairs, the allowed pairs, and the mask of accepted item attribute values.
        """
        items, scores = self.retriever.retrieve_top_k(
            queries, self.k if k is None else compute_max_count(k), *filters
        )
        if k is None:
            return {"items": self.vocabularies.decode_items(items), "scores": scores}
        return self.decode_top_k(items, scores, k)

    def decode_top_k(
        self, items: tf.Tensor, scores: tf.Tensor, k: tf.Tensor, oov_ids: tf.Tensor | None = None
    ) -> Request:
        """Converts ranked item indices `[B, n]` into the outputs `items` (raw ids) and `scores`.

        Each user's results after the first `k` become "" and `NO_SCORE`. `oov_ids` has the raw ids
        for the indices past the end of the catalog.
        """
        is_in_top_k = tf.range(tf.shape(items)[1]) < k[:, None]
        items = tf.where(is_in_top_k, items, PADDING)
        scores = tf.where(is_in_top_k, scores, NO_SCORE)
        is_in_catalog = items < self.catalog.size
        raw_ids = self.vocabularies.decode_items(tf.where(is_in_catalog, items, PADDING))
        if oov_ids is not None:
            oov_indices = tf.maximum(items - self.catalog.size, 0)
            raw_ids = tf.where(is_in_catalog, raw_ids, tf.gather(oov_ids, oov_indices))
        return {"items": raw_ids, "scores": scores}

    def _serve_item_vectors(self, request: Request) -> Request:
        """Returns {"vectors": the embeddings `[B, D]`} of the raw ids `request["items"]` `[B]`."""
        fields = self.vocabularies.get_item_fields(self.lookup_items(request[ITEMS.name]), {}, "")
        return {"vectors": self.model.embed_items(fields)}

    def _serve_catalog(self, request: Request) -> Request:
        """Returns the raw ids `items` and the `vectors` of the items at `request["index"]` `[B]`.

        The index counts the items that can be recommended, so that a client can list them all. An
        index out of range gives "" and a zero vector.
        """
        index = request[INDEX.name]
        exists = (index >= 0) & (index < self._returnable_items.shape[0])
        items = tf.gather(self._returnable_items.value, tf.where(exists, index, 0))
        items = tf.where(exists, items, PADDING)
        vectors = self._exact_retriever.embed_items(items) * tf.cast(exists, tf.float32)[:, None]
        return {"items": self.vocabularies.decode_items(items), "vectors": vectors}

    def _serve_similar_items(self, request: Request) -> Request:
        """Returns the `k` nearest other `items`, and their cosine `scores`, for each request item.

        The search is exact, even with an IVF index. The results are all padding for an item of
        which neither the id nor any attribute value has an embedding.
        """
        query_items = self.lookup_items(request[ITEMS.name])
        fields = self.vocabularies.get_item_fields(query_items, {}, "")
        cosine_retriever = dataclasses.replace(
            self._exact_retriever, score_scales=self._inverse_norms
        )
        items, scores = cosine_retriever.retrieve_top_k(
            tf.math.l2_normalize(self.model.embed_items(fields), axis=1),
            compute_max_count(request[K.name]),
            excluded=to_row_pairs(query_items[:, None], query_items[:, None] > PADDING),
        )
        # An item has no neighbors if neither its id nor any attribute is in a vocabulary.
        has_embedding = tf.reduce_max(fields, axis=1) > UNKNOWN
        return self.decode_top_k(items, scores, tf.where(has_embedding, request[K.name], 0))


def _compute_inverse_norms(
    get_vectors: Callable[[tf.Tensor], tf.Tensor], shape: tuple[int, int]
) -> keras.Variable:
    """Returns a constant `[items]` with the inverse L2 norm of each item vector.

    `get_vectors` maps item indices to their vectors, and is called in chunks. `shape` is the item
    count and the vector width.
    """
    item_count = shape[0]

    def compute_chunk(rows: tf.Tensor | None) -> tf.Tensor:
        """Returns the inverse L2 norms of the item vectors at indices `rows`, or all for None."""
        vectors = get_vectors(tf.range(item_count) if rows is None else rows)
        return tf.math.rsqrt(tf.maximum(tf.einsum("id,id->i", vectors, vectors), 1e-24))

    inverse_norms = create_constant_table(tf.zeros(item_count), "float32")
    write_chunks([inverse_norms.value], map(compute_chunk, iterate_row_chunks(shape)))
    return inverse_norms
