"""The base class of click models, which score the candidates that come with a request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keras import ops

from tfreq.layers.common.calibration import Calibration
from tfreq.layers.common.checks import check_positive, check_rate
from tfreq.layers.common.count_features import CountFeatureLayer, CountInputs
from tfreq.layers.common.dense import MLP
from tfreq.layers.common.field_embedding import FieldEmbedding
from tfreq.layers.common.item_values import ItemValues
from tfreq.layers.common.side_towers import SideTowers
from tfreq.layers.ops.masking import Tensor, mask_padding
from tfreq.layers.ops.packing import Packing
from tfreq.models.base import Inputs, SequenceModel
from tfreq.utils.ids import FieldSize

# Scales the position biases, and so their effective learning rate. A position's bias must be
# learned before the network can mistake it for relevance.
POSITION_BIAS_SCALE = 30.0


class CandidateVectors(NamedTuple):
    """What a click model knows about each candidate. Each tensor is `[B, C, width]`.

    Attributes:
        items: The candidates' item vectors.
        features: The context, the candidate features and the long-term count features, as far as
            the model has them.
        recent_counts: The recent count features, or None in a model without count features.
        history_sum: The sum of the history's vectors, or None in a model without count features.
    """

    items: Tensor
    features: list[Tensor]
    recent_counts: Tensor | None = None
    history_sum: Tensor | None = None

    def slice_candidates(self, start: Tensor, stop: Tensor) -> "CandidateVectors":
        """Returns a copy with only the candidates `start:stop` of every request in the batch.

        It slices axis 1 of each embedding and feature tensor `[batch, candidates, width]`.
        """

        def slice_tensor(vectors: Tensor | None) -> Tensor | None:
            """Slices the candidate axis of `vectors`, unless it is None."""
            return None if vectors is None else vectors[:, start:stop]

        return CandidateVectors(
            items=slice_tensor(self.items),
            features=[slice_tensor(vectors) for vectors in self.features],
            recent_counts=slice_tensor(self.recent_counts),
            history_sum=slice_tensor(self.history_sum),
        )


class ClickModel(SequenceModel):
    """The base class of click models.

    An MLP reads the user's interest in a candidate, the candidate itself, and all other features.
    A subclass defines `interest`, and `summarise` if part of its computation needs no candidate.

    The inputs also hold `candidates` `[B, C, F]`, and `candidate_features` `[B, C, slots]` if there
    are any. The output is the click logits `[B, C]`.

    Args:
        item_sizes: The number of table rows of each of an item's F fields, padding included.
        context_sizes, event_sizes, candidate_sizes: The same for the features of the user and the
            request, of the events, and of the candidates.
        field_width: The width of each field's embedding.
        head_units: The widths of the hidden layers of the final MLP.
        dropout: The dropout rate.
        max_length: How many of the newest events of a history are read.
        num_labels: How many outcomes it predicts. The first is the click.
        position_sizes: The number of table rows of each feature that gives a display position.
        counter_sizes: The number of table rows of each count key. With any sizes, the model
            computes count features from the input `counters`.
        live: Whether the count features include real-time counts.
        num_crosses: The cross layers of the DCN tower, which a model with count features has.
        calibrated: Whether the logits have a scale and a shift that are fitted after training.
        num_item_values: The number of item indices whose value is stored, or 0 to store none. With
            values, serving ranks by the click probability times the item's value.
    """

    def __init__(
        self,
        item_sizes: Sequence[FieldSize],
        context_sizes: Sequence[FieldSize] = (),
        event_sizes: Sequence[FieldSize] = (),
        candidate_sizes: Sequence[FieldSize] = (),
        field_width: int = 32,
        head_units: Sequence[int] = (512, 256, 128),
        dropout: float = 0.1,
        max_length: int = 100,
        num_labels: int = 1,
        position_sizes: Sequence[FieldSize] = (),
        counter_sizes: Sequence[int] = (),
        live: bool = False,
        num_crosses: int = 0,
        calibrated: bool = False,
        num_item_values: int = 0,
        **kwargs: Any,
    ) -> None:
        check_positive(item_sizes=len(item_sizes), field_width=field_width)
        check_rate(dropout=dropout)
        policy = kwargs.get("dtype")
        items = FieldEmbedding(item_sizes, field_width, dtype=policy)
        super().__init__(items, event_sizes, max_length, **kwargs)
        # The names of the attributes that hold layers are part of the weights file.
        self.context = FieldEmbedding(context_sizes, field_width, dtype=policy)
        self.candidate_features = FieldEmbedding(candidate_sizes, field_width, dtype=policy)
        self.calibrated = calibrated
        self.counters = (
            CountFeatureLayer(counter_sizes, num_labels, live) if counter_sizes else None
        )
        self.head = MLP((*head_units, num_labels), dropout, dtype=policy)
        input_layers = (self.items, self.context, self.candidate_features, self.counters)
        feature_width = sum(layer.output_width for layer in input_layers if layer)
        self.head.build((None, self.interest_width() + feature_width))
        if self.counters:
            self.side_towers = SideTowers(
                input_width=feature_width + self.items.output_width,
                recent_width=self.counters.recent_width,
                num_labels=num_labels,
                num_crosses=num_crosses,
                dropout=dropout,
                dtype=policy,
            )
        self.position_biases = None
        if position_sizes:
            self.position_biases = FieldEmbedding(
                position_sizes, num_labels, summed=True, stddev=0.0, dtype="float32"
            )
        if calibrated:
            self.calibration = Calibration(num_labels)
        self.item_values = ItemValues(num_item_values) if num_item_values else None

    @staticmethod
    def get_item_arguments(num_rows: int, attribute_sizes: Sequence[FieldSize]) -> dict[str, Any]:
        """Returns the constructor argument `item_sizes`, the sizes of an item's embedding tables.

        It is `num_rows` for the item ids, followed by `attribute_sizes`.
        """
        return {"item_sizes": (num_rows, *attribute_sizes)}

    def create_example_inputs(self) -> dict[str, Tensor]:
        """Returns placeholder model inputs for one user with one event and one candidate."""
        return super().create_example_inputs() | {
            "candidates": ops.ones((1, 1, self.items.num_slots), "int32"),
            "candidate_features": ops.ones((1, 1, self.candidate_features.num_slots), "int32"),
        }

    def interest_width(self) -> int:
        """Returns the width of the interest vector: by default, that of an item embedding.

        That is the user's representation for one candidate, which the `interest` method returns and
        the final MLP reads. A subclass with another width overrides this method.
        """
        return self.items.output_width

    def summarise(self, history: Tensor, mask: Tensor, training: bool) -> Any:
        """Precomputes what the model needs from the embedded `history` `[batch, length, width]`.

        This method is the candidate-independent step, which runs once per request. Its result is
        passed to `interest` as `summary`. The newest event is last, and the padding is in front,
        where `mask` `[batch, length]` is False. By default it returns the history and the mask
        unchanged.
        """
        return history, mask

    def interest(self, summary: Any, candidates: Tensor, training: bool) -> Tensor:
        """Computes the user's representation for each candidate. A subclass must override it.

        An example is target attention over the history. `summary` is the candidate-independent
        encoding of the history that `summarise` returned, and `candidates` is the item embeddings
        `[batch, candidates, width]`. The result, which the final MLP reads, is
        `[batch, candidates, interest_width]`.
        """
        raise TypeError(
            f"{type(self).__name__} must define interest(summary, candidates, training)."
        )

    def compute_auxiliary_loss(self, inputs: Inputs, summary: Any) -> Tensor | float:
        """Returns an extra loss `[batch]` that training adds to the cross-entropy, by default 0.

        A subclass may override it. `summary` is the model's encoding of the history in `inputs`.
        """
        return 0.0

    def encode(self, inputs: Inputs, training: bool = False, packing: Packing | None = None) -> Any:
        """Embeds the history in `inputs`, and returns its candidate-independent encoding.

        The encoding is what the model's `summarise` method returns, by default the embeddings and
        their mask. It is computed once per request, and reused for all candidates. `packing`, a
        sequence packing layout, is ignored here, but an override may use it to skip padding.
        """
        history, mask = self.embed_history(inputs, None)
        return self.summarise(history, mask, training)

    def embed_candidates(self, inputs: Inputs) -> CandidateVectors:
        """Computes each candidate's dense inputs for scoring, each `[batch, candidates, width]`.

        They are its item embedding, and the embeddings of any context and candidate features. If
        the model uses count features (logarithms and smoothed log odds of impression and click
        counts), the result also has those, and the sum of the embeddings of the history's newest
        `max_length` events.
        """
        items = self.embed_items(inputs["candidates"])
        features = []
        if self.context.sizes:
            features.append(broadcast_to_candidates(items, self.context(inputs["context"])))
        if self.candidate_features.sizes:
            features.append(self.candidate_features(inputs["candidate_features"]))
        if not self.counters:
            return CandidateVectors(items, features)
        long_term_counts, recent_counts = self.counters(self._get_count_inputs(inputs))
        features.append(ops.cast(long_term_counts, self.compute_dtype))
        history, mask = SequenceModel.embed_history(self, inputs, None)
        history_sum = ops.sum(mask_padding(history, mask), axis=1)
        return CandidateVectors(
            items,
            features,
            recent_counts=ops.cast(recent_counts, self.compute_dtype),
            history_sum=broadcast_to_candidates(items, history_sum),
        )

    def _get_count_inputs(self, inputs: Inputs) -> CountInputs:
        """Returns the input of the layer that computes features from impression and click counts.

        It is `inputs["counters"]` if present. Otherwise it has only the candidates' item ids, with
        padding for the other counted features, such as a category. The layer then reads the
        precomputed counts in its weights, and no past impressions of the user.
        """
        if "counters" in inputs:
            return inputs["counters"]
        assert self.counters
        item_ids = ops.cast(inputs["candidates"][..., :1], "int32")
        feature_key_count = len(self.counters.sizes) - 1
        return {"keys": ops.pad(item_ids, [(0, 0), (0, 0), (0, feature_key_count)])}

    def score(self, summary: Any, vectors: CandidateVectors, training: bool = False) -> Tensor:
        """Returns the final click logits `[batch, candidates]`, after any calibration.

        `summary` is the encoded history, and `vectors` has the candidates' embeddings and features.
        """
        return self.score_labels(summary, vectors, training)[:, :, 0]

    def score_labels(
        self, summary: Any, vectors: CandidateVectors, training: bool = False
    ) -> Tensor:
        """Returns the final logits `[batch, candidates, num_labels]` of every predicted label.

        The click is first, followed by any others, such as a purchase. The logits of the model's
        subnetworks are combined if it has several, and calibrated if it has a calibration.
        `summary` is the encoded history, and `vectors` has the candidates' embeddings and features.
        """
        return self.blend_tower_logits(self.compute_tower_logits(summary, vectors, training))

    def compute_tower_logits(
        self, summary: Any, vectors: CandidateVectors, training: bool = False
    ) -> list[Tensor]:
        """Returns a list of the uncalibrated logits of each tower (scoring subnetwork).

        Each is `[batch, candidates, num_labels]`. The first tower is the main MLP, which reads the
        encoded history `summary` and the candidates' embeddings and features, `vectors`. A model
        that uses impression and click counts as features has two more: a DCNv2 network, and an MLP
        that corrects the logits from the user's recent clicks and other labels.
        """
        interest = self.interest(summary, vectors.items, training)
        self.check_output_shape("interest", interest, "users", "candidates", self.interest_width())
        head_inputs = ops.concatenate([interest, vectors.items, *vectors.features], axis=-1)
        tower_logits = [self.head(head_inputs, training=training)]
        if self.counters:
            towers = self.side_towers
            features = ops.concatenate(
                [vectors.items, *vectors.features, vectors.history_sum], axis=-1
            )
            tower_logits += [
                towers(features, training=training),
                towers.compute_recent_feedback_logits(features, vectors.recent_counts),
            ]
        return [ops.cast(logits, "float32") for logits in tower_logits]

    def blend_tower_logits(self, tower_logits: Sequence[Tensor]) -> Tensor:
        """Combines the logits of the model's towers (scoring subnetworks), and calibrates them.

        A model that uses impression and click counts as features has three towers, and takes a
        weighted sum of their logits. Any other model has one tower. A model without a calibration
        (Platt scaling) skips that step. The result is `[batch, candidates, num_labels]`.
        """
        logits = self.side_towers.blend(*tower_logits) if self.counters else tower_logits[0]
        return self.calibrate_logits(logits)

    def calibrate_logits(self, logits: Tensor) -> Tensor:
        """Applies the model's Platt scaling to `logits` `[..., num_labels]`, if it is calibrated.

        Otherwise it returns `logits` unchanged.
        """
        return self.calibration(logits) if self.calibrated else logits

    def compute_position_bias(self, positions: Tensor) -> Tensor:
        """Returns the learned position bias `[..., num_labels]` that training adds to the logits.

        The last axis of `positions` has the ids of the features that say where an item was
        displayed. The bias is `POSITION_BIAS_SCALE` times the sum of their embeddings. The model
        must have been constructed with `position_sizes`.
        """
        assert self.position_biases
        return POSITION_BIAS_SCALE * self.position_biases(positions)

    def call(self, inputs: Inputs, training: bool = False) -> Tensor:
        """Scores each candidate in `inputs`, and returns the click logits `[batch, candidates]`."""
        return self.score(self.encode(inputs, training), self.embed_candidates(inputs), training)


def broadcast_to_candidates(candidates: Tensor, vectors: Tensor) -> Tensor:
    """Broadcasts each request's vector `[B, width]` to its `candidates`, as `[B, C, width]`."""
    return vectors[:, None] + ops.zeros_like(candidates[:, :, :1])
