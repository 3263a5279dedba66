"""The base class of all exports: its signatures, and how one is traced and called."""

import abc
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import keras
import numpy as np
import tensorflow as tf

from tfreq.data.inputs import CANDIDATES, EXAMPLES, NUM_CANDIDATES, TIMES, Input, K
from tfreq.data.times import is_calendar_time
from tfreq.errors import TfreqError
from tfreq.layers.ops import fourier
from tfreq.serving.context import Request
from tfreq.serving.encoding import Vocabularies
from tfreq.serving.event_order import sort_events
from tfreq.serving.examples import parse_examples
from tfreq.serving.limits import MAX_PAIRS, validate_request
from tfreq.serving.optional_inputs import fill_omitted_inputs

DEFAULT_SIGNATURE = "serving_default"
RECOMMEND_SIGNATURE = "recommend"
# The Python API splits a call into requests of at most this many rows.
MAX_REQUEST_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Signature:
    """A serving function with the specification of its inputs.

    Attributes:
        function: Computes the outputs from the validated and sorted inputs.
        inputs: The inputs of a request.
        variable_inputs: Variables whose values are read from additional inputs of these names.
        optional_groups: The groups of `inputs` that a caller may omit. Only ONNX supports that.
    """

    function: Callable[[Request], Request]
    inputs: tuple[Input, ...]
    variable_inputs: dict[str, keras.Variable] = dataclasses.field(default_factory=dict)
    optional_groups: tuple[tuple[Input, ...], ...] = ()


class Servable(abc.ABC):
    """The base class of what can be exported: a single model, or a funnel of two.

    Each input and each output has one row for each user, as TF Serving's batching requires.

    Attributes:
        for_onnx: Whether it uses only operations that ONNX has.
        signature_functions: The functions of the base signatures, by name.
        required_inputs: The inputs of every base signature.
        request_options: The request options, which `recommend` takes too.
        filter_inputs: The attribute filters, which `recommend_filtered` takes in addition.
        optional_groups: The groups of optional inputs. Each is named after its first input.
        attribute_inputs: The inputs that override the stored attributes of items.
        stage_vocabularies: The vocabularies of each of its models.
        trained_until: The time of the newest training row, if the log had timestamps.
    """

    for_onnx: bool
    signature_functions: Mapping[str, Callable[[Request], Request]]
    required_inputs: tuple[Input, ...]
    request_options: tuple[Input, ...]
    filter_inputs: tuple[Input, ...]
    optional_groups: tuple[tuple[Input, ...], ...]
    attribute_inputs: tuple[Input, ...] = ()
    stage_vocabularies: tuple[Vocabularies, ...]
    trained_until: float | None

    @property
    @abc.abstractmethod
    def variables(self) -> list[keras.Variable]:
        """All variables that the exported serving signatures may read."""

    @abc.abstractmethod
    def create_tracing_context(self) -> AbstractContextManager[None]:
        """Returns the context manager in which each serving signature is traced into a graph."""

    @property
    def optional_inputs(self) -> tuple[Input, ...]:
        """The inputs that a request may omit, such as `times` or `impressions`, each once."""
        return merge_inputs(*self.optional_groups)

    @property
    def has_unix_times(self) -> bool:
        """Whether requests use Unix timestamps, not relative ones such as seconds since a start.

        It is True if the newest training timestamp, read as Unix time, is from 1990 to 2040, or if
        the training log had no timestamps.
        """
        return self.trained_until is None or is_calendar_time(self.trained_until)

    def build_signatures(self) -> dict[str, Signature]:
        """Builds all serving signatures of the export, by name.

        TF Serving requires every input of a signature, so each base signature, such as `recommend`,
        gets a variant per group of optional inputs, such as `recommend_with_times`. The variants
        are cumulative: each also takes the inputs of all earlier groups. If the model can filter
        items by attribute, `recommend_filtered` takes the inputs of `recommend`, all optional
        inputs and the filters. `serving_examples` takes serialized `tf.Example`s.
        """
        signatures = {}
        for name, function in self.signature_functions.items():
            inputs = self.required_inputs
            if name == RECOMMEND_SIGNATURE:
                inputs += self.request_options
            signatures[name] = Signature(function, inputs)
            for group in self.optional_groups:
                inputs = merge_inputs(inputs, group)
                signatures[_get_variant_name(name, group)] = Signature(function, inputs)
            if name == RECOMMEND_SIGNATURE and self.filter_inputs:
                signatures["recommend_filtered"] = Signature(function, inputs + self.filter_inputs)
        signatures["serving_examples"] = Signature(self._serve_examples, (EXAMPLES,))
        return signatures

    def _serve_examples(self, request: Request) -> Request:
        """Computes the outputs of `serving_default` for serialized `tf.Example`s."""
        # The history is sorted by `times` even if the model does not read them.
        inputs = merge_inputs(self.required_inputs, self.optional_inputs, [TIMES])
        parsed = parse_examples(request[EXAMPLES.name], inputs)
        sorted_request = sort_events(parsed, inputs, self.has_unix_times, self.for_onnx)
        return self.signature_functions[DEFAULT_SIGNATURE](sorted_request)

    def trace(self, signature: Signature) -> tf.types.experimental.ConcreteFunction:
        """Traces `signature` into a graph that validates, sorts and serves a request.

        The graph does not use XLA, which TF Serving disables by default.
        """

        def serve_request(**request: tf.Tensor) -> Request:
            """Validates `request`, sorts its events by time, and returns the signature's outputs.

            `request` has the raw input tensors by name. In an ONNX export, omitted optional inputs
            are first filled with missing values, and `request` also has the values of the variables
            in `signature.variable_inputs`.
            """
            variable_values = [
                (variable, request.pop(name))
                for name, variable in signature.variable_inputs.items()
            ]
            if signature.optional_groups:
                request = fill_omitted_inputs(request, signature.optional_groups)
            request = validate_request(request, signature.inputs, self.for_onnx)
            request = sort_events(request, signature.inputs, self.has_unix_times, self.for_onnx)
            with (
                self.create_tracing_context(),
                fourier.force_method("matrix"),
                keras.StatelessScope(variable_values),
            ):
                outputs = signature.function(request)
            return {name: tf.identity(tensor, name) for name, tensor in outputs.items()}

        tensor_specs = {
            spec.name: tf.TensorSpec([None] * spec.rank, spec.dtype, spec.name)
            for spec in signature.inputs
        }
        for name, variable in signature.variable_inputs.items():
            tensor_specs[name] = tf.TensorSpec(variable.shape, variable.dtype, name)
        return tf.function(serve_request, autograph=False).get_concrete_function(**tensor_specs)


def _get_variant_name(base_name: str, optional_group: Sequence[Input]) -> str:
    """Returns the name of the signature `base_name` extended by the inputs `optional_group`.

    The suffix is the name of the group's first input: for example `recommend_with_times`, or just
    `with_times` for `serving_default`.
    """
    return f"{base_name}_with_{optional_group[0].name}".removeprefix(f"{DEFAULT_SIGNATURE}_")


def merge_inputs(*groups: Iterable[Input]) -> tuple[Input, ...]:
    """Concatenates `groups` of inputs, keeping the first input of each name."""
    input_by_name: dict[str, Input] = {}
    for group in groups:
        for spec in group:
            input_by_name.setdefault(spec.name, spec)
    return tuple(input_by_name.values())


def call_in_batches(
    function: Callable[..., Request], arrays: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Calls the traced serving signature `function` on `arrays`, split along the batch axis.

    Each call has at most `MAX_REQUEST_ROWS` batch entries, and fewer if it would otherwise exceed
    `MAX_PAIRS` candidates.

    Returns:
        The concatenated outputs. The ids in `items` are Python strings.

    Raises:
        TfreqError: If the signature rejects a request.
    """
    batch_size = _choose_batch_size(arrays)
    row_count = len(next(iter(arrays.values())))
    batch_outputs = []
    try:
        for start in range(0, max(row_count, 1), batch_size):
            rows = slice(start, start + batch_size)
            tensors = {name: _to_tensor(array[rows]) for name, array in arrays.items()}
            batch_outputs.append(function(**tensors))
    except tf.errors.InvalidArgumentError as error:
        if violated_rule := re.search(r"assertion failed: \[(.*?)\]", error.message):
            raise TfreqError(f"The request is refused: {violated_rule[1]}.") from None
        raise
    outputs = {
        name: np.concatenate([batch[name].numpy() for batch in batch_outputs])
        for name in batch_outputs[0]
    }
    if "items" in outputs:
        outputs["items"] = np.asarray(np.frompyfunc(bytes.decode, 1, 1)(outputs["items"]))
    return outputs


def _choose_batch_size(arrays: Mapping[str, np.ndarray]) -> int:
    """Returns how many batch entries of `arrays` to send per request: 1 to `MAX_REQUEST_ROWS`.

    It is the largest number with which a request has at most `MAX_PAIRS` candidates in total. For a
    two-stage recommender, each entry counts as the maximum of `k` and `num_candidates`.
    """
    candidate_count = arrays[CANDIDATES.name].shape[1] if CANDIDATES.name in arrays else 1
    # A single model may have a feature of this name, but that is never int32.
    if NUM_CANDIDATES.name in arrays and arrays[NUM_CANDIDATES.name].dtype == NUM_CANDIDATES.dtype:
        candidate_count = max(arrays[spec.name].max(initial=1) for spec in (K, NUM_CANDIDATES))
    return int(np.clip(MAX_PAIRS // max(candidate_count, 1), 1, MAX_REQUEST_ROWS))


def _to_tensor(array: np.ndarray) -> tf.Tensor:
    """Converts `array` into a tensor. An array of objects holds strings, even if it is empty."""
    return tf.constant(array, tf.string if array.dtype == object else tf.as_dtype(array.dtype))
