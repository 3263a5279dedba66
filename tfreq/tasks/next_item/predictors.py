"""Predicts each sample's top items by the scores of the next-item network alone."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import Samples, UserEvents
from tfreq.data.inputs import HISTORY
from tfreq.features.user_history import compute_time_delta_buckets
from tfreq.layers.ops.packing import Packing
from tfreq.models import NextItemModel
from tfreq.retrieval.brute_force import Retriever
from tfreq.retrieval.ivf_index import IVFIndex
from tfreq.retrieval.ivf_search import ApproximateRetriever
from tfreq.tasks.batches import RAGGED_KEY, build_user_inputs
from tfreq.tasks.next_item.baskets import find_basket_boundaries
from tfreq.tensors.batch import Batch, Outputs, cache_on_model, compile_with_xla

# The items of this many newest events are excluded: as many as a serving request may have.
MAX_EXCLUDED_EVENTS = HISTORY.max_length or 0


@dataclasses.dataclass(frozen=True)
class RetrievalPredictor:
    """The predictor whose outputs are the network's top `k` `items` and their `scores`.

    Attributes:
        exclude_seen: Whether the items of a sample's history are excluded.
        use_timestamps: Whether the model is given timestamps.
        now: The request time of all samples. By default, it is each sample's own time.
        index: An IVF index for approximate search. By default, the search is exact.
    """

    histories: UserEvents
    k: int
    exclude_seen: bool
    use_timestamps: bool = False
    now: float | None = None
    index: IVFIndex | None = None

    def find_exclusion_starts(self, samples: Samples) -> np.ndarray:
        """Returns, for each sample, the start of the event range whose items are excluded as seen.

        The range ends at `samples.end`, and is empty unless `self.exclude_seen`. It has at most
        `MAX_EXCLUDED_EVENTS` events, unless the sample's history ends with its user's last event.
        """
        if not self.exclude_seen:
            return samples.end
        # A user's last sample excludes the whole history: those pairs are no more than the events.
        is_last_sample = samples.end == self.histories.events_end[samples.user]
        limited_starts = np.maximum(samples.start, samples.end - MAX_EXCLUDED_EVENTS)
        return np.where(is_last_sample, samples.start, limited_starts)

    def list_excluded_pairs(self, samples: Samples) -> np.ndarray:
        """Returns the (sample index, item index) pairs `[n, 2]` of the excluded seen items.

        They are the items of each sample's history, or none unless `self.exclude_seen`. Only the
        newest `MAX_EXCLUDED_EVENTS` events count, unless the history ends with its user's last
        event.
        """
        starts = self.find_exclusion_starts(samples)
        return self.histories.events.list_history_items(starts, samples.end)

    def build_filter_inputs(self, samples: Samples) -> Batch:
        """Returns the batch entry with the (sample, item) pairs of the excluded seen items."""
        return {RAGGED_KEY: {"seen": self.list_excluded_pairs(samples)}}

    def build_time_inputs(
        self, samples: Samples, length: int, uniform_samples: np.ndarray | None = None
    ) -> Batch:
        """Returns `{"gaps": [B, length]}`, the bucketed time after each history event.

        The dict is empty if timestamps are not used. `uniform_samples` has a number in [0, 1) for
        each sample, for timestamp dropout. None disables that.
        """
        if not self.use_timestamps:
            return {}
        events = self.histories.events
        buckets = compute_time_delta_buckets(events, samples, length, self.now, uniform_samples)
        return {"gaps": buckets}

    def deduplicate(self, samples: Samples) -> tuple[Samples, np.ndarray]:
        """Returns the distinct requests among `samples`, and each sample's index among them.

        Adjacent samples with the same user, history and features need only one prediction.
        """
        starts = find_basket_boundaries(samples)
        return samples[starts[:-1]], np.repeat(np.arange(len(starts) - 1), np.diff(starts))

    def build_batch(self, samples: Samples, indices: np.ndarray, length: int) -> Batch:
        """Builds the batch of the samples at `indices`, with their newest `length` events."""
        rows = samples.gather_batch(indices)
        inputs = build_user_inputs(self.histories.schema, self.histories.events, rows, length)
        inputs |= self.build_time_inputs(rows, length)
        return {"inputs": inputs, **self.build_filter_inputs(rows)}

    def build_predict_function(
        self, model: NextItemModel, packing: Packing | None
    ) -> Callable[[Batch], Batch]:
        """Returns the function that maps a batch to its top `items` and `scores`."""
        encode_users = compile_user_encoder(model, packing)
        retriever = (
            self.create_retriever(model) if self.index else self._create_lazy_retriever(model)
        )

        @tf.function(autograph=False, reduce_retracing=True)
        def retrieve_items(user_embeddings: tf.Tensor, excluded: tf.Tensor) -> Batch:
            """Returns each user's top k `items` and `scores`, by name.

            The `excluded` (user, item) pairs are skipped.
            """
            items, scores = retriever.retrieve_top_k(user_embeddings, self.k, excluded)
            return {"items": items, "scores": scores}

        return lambda batch: retrieve_items(
            encode_users(batch["inputs"]), batch[RAGGED_KEY]["seen"]
        )

    def postprocess(self, model: NextItemModel, samples: Samples, outputs: Outputs) -> Outputs:
        """Returns `outputs` as they are, because retrieval needs no postprocessing."""
        return outputs

    def create_retriever(self, model: NextItemModel) -> Retriever:
        """Creates a top-k retriever over the item embeddings of `model`.

        It searches the IVF index `self.index` if there is one, and otherwise all items. It can also
        look up the embeddings of single items, as the reranker needs.
        """
        retriever = Retriever.from_model(self.histories.schema.catalog, model)
        return ApproximateRetriever.from_index(retriever, self.index) if self.index else retriever

    def _create_lazy_retriever(self, model: NextItemModel) -> Retriever:
        """Creates an exact retriever that embeds the items chunk by chunk, in every search.

        The embeddings of all items would take as much memory as the model's own table.
        """
        embed_items = compile_with_xla(lambda items: tf.cast(model.embed_items(items), tf.float32))
        catalog = self.histories.schema.catalog
        fields = tf.constant(catalog.gather_fields(np.arange(catalog.num_ranked)))
        return Retriever(catalog, lambda chunk: embed_items(fields[chunk]))


@cache_on_model
def compile_user_encoder(
    model: NextItemModel, packing: Packing | None
) -> Callable[[Batch], tf.Tensor]:
    """Returns a compiled function from the network's inputs to float32 user embeddings."""
    return compile_with_xla(
        lambda inputs: tf.cast(model.encode(inputs, packing=packing), tf.float32)
    )
