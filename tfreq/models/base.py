"""The base class of all models: history embedding, input padding and serialization."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
from keras import ops

from tfreq.layers.common.checks import check_positive
from tfreq.layers.common.field_embedding import FieldEmbedding
from tfreq.layers.ops.masking import Tensor, align_right, mask_padding
from tfreq.layers.ops.packing import Packing
from tfreq.layers.ops.ragged import is_ragged, pad_sequences
from tfreq.utils.ids import PADDING, FieldSize
from tfreq.utils.literals import is_literal

type Inputs = Mapping[str, Tensor]

# Constructor arguments that Keras serializes itself.
KERAS_ARGUMENTS = ("name", "dtype", "trainable")


class AttributeOverride(NamedTuple):
    """A temporary value for one attribute of a layer."""

    layer: keras.layers.Layer
    attribute: str
    value: Any


class SequenceModel(keras.Model):
    """The base class of models that read a history of items.

    An item is F ids: its own, then those of its attributes. The inputs are a dict of integer
    tensors. An input without any feature is omitted.

    - `history` `[B, L, F]`: oldest first, with item id 0 as padding at any position. A history
      longer than `max_length` is truncated to its newest items.
    - `events` `[B, L, num_slots]`: the features of each past event.
    - `context` `[B, num_slots]`: the features of the user and the request.

    Each input may also be a list or a ragged tensor whose rows differ in length.

    The `*_sizes` arguments give each field's number of table rows, including the padding row, or
    `(rows, num_slots)` for a multi-valued field.
    """

    # The key of the model's training objective in `tfreq.tasks.objectives`.
    objective = "each_sample"
    # The number of positions that the model appends to a history, such as a mask token.
    num_extra_positions = 0
    # Whether the model reads the time deltas of a history.
    timed = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Records the constructor arguments, so that no subclass has to define `get_config`."""
        model = super().__new__(cls, *args, **kwargs)
        config = _bind_config(cls.__init__, args, kwargs)
        # Bypasses Keras's attribute tracking, which `__init__` has not set up yet.
        object.__setattr__(model, "_constructor_config", config)
        return model

    def __init__(
        self,
        items: FieldEmbedding,
        event_sizes: Sequence[FieldSize],
        max_length: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(max_length=max_length)
        self.max_length = max_length
        self.items = items
        self.events = FieldEmbedding(
            event_sizes,
            width=items.output_width,
            summed=True,
            stddev=items.stddev,
            dtype=self.dtype_policy,
        )

    def build(self, input_shape: Any = None) -> None:
        """Builds any unbuilt sublayer by a call on example inputs. `input_shape` is ignored."""
        if not all(layer.built for layer in self._flatten_layers(include_self=False)):
            self.call(self.create_example_inputs())

    def create_example_inputs(self) -> dict[str, Tensor]:
        """Returns valid model inputs for one user with one event."""
        return {
            "history": ops.ones((1, 1, self.items.num_slots), "int32"),
            "events": ops.ones((1, 1, self.events.num_slots), "int32"),
            "context": ops.ones((1, self.context.num_slots), "int32"),
        }

    def check_output_shape(
        self, method_name: str, output: Tensor, *expected_shape: str | int
    ) -> None:
        """Raises a `ValueError` if a subclass's method returned the wrong rank or last dimension.

        Args:
            method_name: The name of the overridden method, for the error message.
            output: The tensor that the method returned.
            expected_shape: A name for each leading axis, and then the size of the last axis.
        """
        has_expected_rank = len(output.shape) == len(expected_shape)
        if not has_expected_rank or output.shape[-1] not in (expected_shape[-1], None):
            raise ValueError(
                f"{type(self).__name__}.{method_name} must return the shape "
                f"[{', '.join(map(str, expected_shape))}], not {list(output.shape)}."
            )

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Pads any ragged inputs, and then calls the model."""
        return super().__call__(pad_ragged_inputs(inputs), *args, **kwargs)

    @staticmethod
    def get_item_arguments(num_rows: int, attribute_sizes: Sequence[FieldSize]) -> dict[str, Any]:
        """Returns the constructor arguments that size the item and attribute embedding tables.

        `num_rows` is the number of embedding rows of the item table, and `attribute_sizes` has the
        vocabulary size of each item attribute. A subclass must override this method.
        """
        raise NotImplementedError

    @staticmethod
    def is_embedding_table(variable: keras.Variable) -> bool:
        """Returns whether `variable` is an embedding table, which is one named `embeddings`."""
        return variable.name == "embeddings"

    def concatenate_history_ids(self, inputs: Inputs) -> Tensor:
        """Concatenates the ids of each history event: the item's, then those of the event features.

        The item's ids include those of its attributes. The result is
        `[batch, length, ids per event]`.
        """
        ids = inputs["history"]
        if self.events.sizes:
            ids = ops.concatenate([ids, ops.cast(inputs["events"], ids.dtype)], axis=-1)
        return ids

    def align_history_ids(self, inputs: Inputs) -> Tensor:
        """Returns the item and feature ids of each history's newest `max_length` events.

        The result is `[batch, max_length, ids per event]`, with all padding moved to the front.
        """
        ids = self.concatenate_history_ids(inputs)
        aligned_ids, _ = align_right(ids, ops.not_equal(ids[:, :, 0], PADDING), self.max_length)
        return aligned_ids

    def embed_events(self, ids: Tensor) -> Tensor:
        """Embeds each history event as its item's embedding plus those of its event features.

        The last axis of `ids` holds the ids of the item and its attributes, then those of any event
        features. The result is `[..., width]`.
        """
        if not self.events.sizes:
            return self.items(ids)
        num_item_slots = self.items.num_slots
        return self.items(ids[..., :num_item_slots]) + self.events(ids[..., num_item_slots:])

    def embed_history(self, inputs: Inputs, packing: Packing | None) -> tuple[Tensor, Tensor]:
        """Embeds the newest `max_length` events of each history, and returns `(embeddings, mask)`.

        They are `[batch, max_length, width]` and `[batch, max_length]`. The padding is moved to the
        front, and the mask is False there. With `packing` (sequence packing), each tensor row holds
        several histories, and the leading axes are `[rows, row_length]`.
        """
        ids = self.align_history_ids(inputs)
        if packing:
            ids = packing.pack(ids)
        return self.embed_events(ids), ops.not_equal(ids[:, :, 0], PADDING)

    def embed_items(self, items: Tensor) -> Tensor:
        """Returns the embeddings `[..., width]` of `items`.

        The last axis of `items` holds an item's own id, then the ids of its attributes.
        """
        return self.items(items)

    def compute_target_scores(self, inputs: Inputs) -> Tensor:
        """Computes the dot product of each candidate's embedding with each history event's.

        The candidates are `inputs["candidates"]`. The result is for analysis, not for ranking.

        Returns:
            The dot products `[B, C, max_length]`, with 0 at padding.
        """
        # The base implementation, because an override may append positions.
        history, mask = SequenceModel.embed_history(self, inputs, None)
        candidates = self.embed_items(inputs["candidates"])
        return ops.einsum("bcd,bld->bcl", candidates, mask_padding(history, mask))

    def get_branch_overrides(self) -> dict[str, list[AttributeOverride]]:
        """Maps each parallel branch of the network, by name, to the overrides that run it alone.

        An override is a `(layer, attribute, value)` assignment. A branch's overrides disable all
        other branches, for an ablation such as FEDIN's "time" branch without its "frequency"
        branch. By default a model has no branches, and the dict is empty.
        """
        return {}

    # The branch that `isolate_branch` runs alone. A function that was traced for another is stale.
    isolated_branch: str | None = None

    @contextlib.contextmanager
    def isolate_branch(self, branch: str) -> Iterator[None]:
        """Context manager that disables all parallel branches of the network except `branch`.

        It is for ablation, and affects whatever runs or is traced in the `with` block. `branch` is
        a name such as FEDIN's "time" or "frequency".
        """
        with contextlib.ExitStack() as stack:
            for layer, attribute, value in self.get_branch_overrides()[branch]:
                stack.callback(setattr, layer, attribute, getattr(layer, attribute))
                setattr(layer, attribute, value)
            stack.callback(setattr, self, "isolated_branch", self.isolated_branch)
            self.isolated_branch = branch
            yield

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments, for serialization."""
        return super().get_config() | self._constructor_config


def pad_ragged_inputs(inputs: Any) -> Any:
    """Pads lists and ragged tensors of ids, also inside a dict. Other inputs are unchanged."""
    if isinstance(inputs, Mapping):
        return {name: pad_ragged_inputs(ids) for name, ids in inputs.items()}
    if not is_ragged(inputs):
        return inputs
    padded_ids, _ = pad_sequences(inputs, "int32")
    return padded_ids


def _bind_config(
    constructor: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Returns a model's Keras config: the arguments of a call to `constructor`, by name.

    `args` and `kwargs` are the call's arguments. Omitted parameters are included if their default
    is a literal. Lists become tuples. `name`, `dtype` and `trainable` (`KERAS_ARGUMENTS`) are
    excluded, because Keras serializes them itself.
    """
    signature = inspect.signature(constructor)
    arguments = {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if is_literal(parameter.default)
    }
    # None takes the position of `self`.
    _, *passed_arguments = signature.bind_partial(None, *args, **kwargs).arguments.items()
    for name, value in passed_arguments:
        if signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD:
            arguments.update(value)
        else:
            arguments[name] = value
    return {
        name: _convert_lists_to_tuples(value)
        for name, value in arguments.items()
        if name not in KERAS_ARGUMENTS
    }


def _convert_lists_to_tuples(value: Any) -> Any:
    """Converts lists to tuples recursively, so that a config equals its JSON round trip."""
    if isinstance(value, list | tuple):
        return tuple(map(_convert_lists_to_tuples, value))
    return value
