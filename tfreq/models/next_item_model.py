"""The base class of next-item models."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import ops

from tfreq.layers.common.block import Block
from tfreq.layers.common.checks import check_positive
from tfreq.layers.common.encoder import SequenceEncoder
from tfreq.layers.common.field_embedding import FieldEmbedding
from tfreq.layers.ops.masking import Tensor
from tfreq.layers.ops.packing import Packing, get_reverse_positions
from tfreq.models.base import Inputs, SequenceModel, pad_ragged_inputs
from tfreq.utils.ids import UNKNOWN, FieldSize
from tfreq.utils.time_delta_buckets import TIME_DELTA_ROW_COUNT


class NextItemModel(SequenceModel):
    """The base class of next-item models. A logit is the dot product of user and item embeddings.

    A subclass defines `summarise`, which turns an embedded history into the user embedding. The
    built-in models instead `stack` an encoder, which can skip the padding.

    Without features, the input may be just the item ids `[B, L]`. The output is the logits
    `[B, num_items]`. With item attributes, it is the logits `[B, n]` of the input `items` `[n, F]`.

    Args:
        num_items: The number of rows of the item table, including the padding row.
        width: The width of the embeddings and of the encoder.
        max_length: The number of newest events of a history that the model reads.
        attribute_sizes, event_sizes, context_sizes: The number of table rows of each feature of the
            items, of the events, and of the user and the request.
        timed: Whether the model reads the input `gaps` `[B, L]`: for each event, the bucket of the
            time until the next event, or until the request. Without that input, all are unknown.
    """

    def __init__(
        self,
        num_items: int,
        width: int = 64,
        max_length: int = 50,
        attribute_sizes: Sequence[FieldSize] = (),
        event_sizes: Sequence[FieldSize] = (),
        context_sizes: Sequence[FieldSize] = (),
        timed: bool = False,
        **kwargs: Any,
    ) -> None:
        check_positive(num_items=num_items, width=width)
        create_embedding = functools.partial(
            FieldEmbedding, width=width, summed=True, stddev=0.02, dtype=kwargs.get("dtype")
        )
        items = create_embedding((num_items, *attribute_sizes))
        super().__init__(items, event_sizes, max_length, **kwargs)
        self.num_items = num_items
        self.width = width
        self.context = create_embedding(context_sizes)
        self.timed = timed
        if timed:
            self.gaps = create_embedding((TIME_DELTA_ROW_COUNT,))

    @staticmethod
    def get_item_arguments(num_rows: int, attribute_sizes: Sequence[FieldSize]) -> dict[str, Any]:
        """Returns the constructor arguments that size the item and attribute embedding tables.

        `num_rows`, the item vocabulary size with padding, becomes `num_items`. `attribute_sizes`
        has the vocabulary size of each item attribute, and keeps its name.
        """
        return {"num_items": num_rows, "attribute_sizes": attribute_sizes}

    def create_example_inputs(self) -> dict[str, Tensor]:
        """Returns valid model inputs for one user with one event, and one item to score."""
        items = ops.ones((1, self.items.num_slots), "int32")
        return super().create_example_inputs() | {"items": items}

    def concatenate_history_ids(self, inputs: Inputs) -> Tensor:
        """Concatenates each history event's item and feature ids, as `[batch, length, ids]`.

        If the model reads time deltas (`timed`), the last id is the bucket of the time until the
        next event or the request. It comes from `inputs["gaps"]`, and is `UNKNOWN` without that
        input.
        """
        ids = super().concatenate_history_ids(inputs)
        if not self.timed:
            return ids
        buckets = inputs["gaps"] if "gaps" in inputs else ops.zeros_like(ids[:, :, 0]) + UNKNOWN
        return ops.concatenate([ids, ops.cast(buckets, ids.dtype)[:, :, None]], axis=-1)

    def embed_events(self, ids: Tensor) -> Tensor:
        """Embeds each history event's `ids` as the sum of its item and event feature embeddings.

        If the model reads time deltas (`timed`), the last id is the event's time delta bucket,
        whose embedding is added too. The result is `[..., width]`.
        """
        if not self.timed:
            return super().embed_events(ids)
        return super().embed_events(ids[..., :-1]) + self.gaps(ids[..., -1:])

    def summarise(self, history: Tensor, mask: Tensor, training: bool) -> Tensor:
        """Encodes each embedded history as one user embedding, and returns them as `[B, width]`.

        This method is the model's sequence encoder. A subclass overrides it, unless it sets
        `self.encoder`. The default raises a `TypeError`.

        Args:
            history: The embedded events `[B, L, width]`, with padding first and the newest last.
            mask: `[B, L]`, False at padding.
            training: Whether the call is part of a training step.
        """
        raise TypeError(f"{type(self).__name__} must define summarise(history, mask, training).")

    def stack(
        self,
        create_block: Callable[[int], Block],
        num_blocks: int,
        dropout: float,
        use_skip_connection: bool = False,
    ) -> None:
        """Sets `self.encoder` to a stack of `num_blocks` encoder blocks, and builds the model.

        A subclass calls it at the end of its constructor. `create_block` returns the unbuilt block
        for a block index. The encoder adds position embeddings before the first block. With
        `use_skip_connection`, a weighted sum of the history's embeddings is added to the user
        embedding, but not to the hidden states that are computed for all positions.
        """
        self.encoder = SequenceEncoder(
            create_block,
            num_blocks=num_blocks,
            max_length=self.max_length + self.num_extra_positions,
            width=self.width,
            dropout=dropout,
            use_skip_connection=use_skip_connection,
            dtype=self.dtype_policy,
        )
        self.build()

    def compute_states(
        self,
        inputs: Inputs,
        training: bool,
        packing: Packing | None,
        newest_only: bool = False,
        **block_inputs: Tensor,
    ) -> Tensor:
        """Embeds the histories in `inputs`, and returns the sequence encoder's hidden states.

        They are `[batch, length, width]`, or `[batch, width]` with `newest_only`, which computes
        only each history's newest position. With `packing` (sequence packing), each tensor row of
        the full result holds several histories. Every encoder block also receives `block_inputs`.
        Only the newest `max_length` events are read, and an empty history is read as one event with
        the padding id.
        """
        history, mask = self.embed_history(inputs, packing)
        # An empty history is read as one event with the padding id, so its output is learned too.
        mask = ops.logical_or(mask, get_reverse_positions(history, packing) == 0)
        return self.encoder(
            history,
            mask=mask,
            training=training,
            packing=packing,
            newest_only=newest_only,
            **block_inputs,
        )

    def add_context(self, user_embeddings: Tensor, inputs: Inputs) -> Tensor:
        """Adds the embeddings of any user and request features to `user_embeddings`."""
        if not self.context.sizes:
            return user_embeddings
        return user_embeddings + self.context(inputs["context"])

    def encode(
        self, inputs: Inputs | Tensor, training: bool = False, packing: Packing | None = None
    ) -> Tensor:
        """Encodes each user's history and context features as a user embedding `[batch, width]`.

        Args:
            inputs: A dict of the model's inputs, or the histories' item ids `[batch, length]`.
            training: Whether to apply dropout.
            packing: A sequence packing layout, which lets the encoder skip padding. It does not
                change the result if it reserves enough positions for each history. It is ignored
                if the model overrides `summarise`.
        """
        inputs = pad_ragged_inputs(inputs)
        if not isinstance(inputs, Mapping):
            inputs = {"history": ops.expand_dims(inputs, -1)}
        overrides_summarise = type(self).summarise is not NextItemModel.summarise
        if hasattr(self, "encoder") and not overrides_summarise:
            user_embeddings = self.compute_states(inputs, training, packing, newest_only=True)
        else:
            history, mask = self.embed_history(inputs, None)
            user_embeddings = self.summarise(history, mask, training)
            self.check_output_shape("summarise", user_embeddings, "users", self.width)
        return self.add_context(user_embeddings, inputs)

    def embed_all_items(self, items: Tensor | None = None) -> Tensor:
        """Returns the embeddings of all items, `[num_items, width]`.

        A model with item attributes needs `items` `[num_items, fields]`, each item's id and then
        its attribute ids, and raises a `ValueError` without it. Any other model ignores `items`.
        """
        if self.items.num_slots == 1:
            return ops.cast(self.items.tables[0].embeddings, self.compute_dtype)
        if items is None:
            raise ValueError("With attributes, the inputs need the `items` to score, as [n, F].")
        return self.embed_items(items)

    def call(self, inputs: Inputs | Tensor, training: bool = False) -> Tensor:
        """Returns the float32 next-item logits: the dot products of user and item embeddings.

        They are `[batch, num_items]`, or in a model with item attributes, `[batch, n]` for the n
        items in `inputs["items"]`.
        """
        items = inputs.get("items") if isinstance(inputs, Mapping) else None
        item_embeddings = self.embed_all_items(items)
        user_embeddings = self.encode(inputs, training)
        return ops.cast(ops.einsum("bd,id->bi", user_embeddings, item_embeddings), "float32")
