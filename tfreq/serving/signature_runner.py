"""Calls the signatures of an export from Python, with lists of any lengths."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfreq.data.inputs import CANDIDATES, EXAMPLES, HISTORY, NOW, TIMES, Input, K
from tfreq.errors import TfreqError
from tfreq.retrieval.brute_force import check_k
from tfreq.serving.context import Request
from tfreq.serving.requests import MATCH_NOTHING, as_list, broadcast_to_rows, build_request_arrays
from tfreq.serving.signature import (
    RECOMMEND_SIGNATURE,
    Servable,
    Signature,
    call_in_batches,
    merge_inputs,
)
from tfreq.serving.unknown_values import UnknownValueChecker

# A list, an array, a tensor or a ragged tensor, with an entry for each user.
type Rows = Any


class SignatureRunner(abc.ABC):
    """Runs signatures in this process, with the results of an export, for any number of rows."""

    @abc.abstractmethod
    def _create_servable(self) -> Servable:
        """Creates the object whose serving signatures are run: one model, or a two-stage pair."""

    @functools.cached_property
    def _servable(self) -> Servable:
        """The cached object whose serving signatures are run: one model, or a two-stage pair."""
        return self._create_servable()

    @functools.cached_property
    def _signatures(self) -> dict[str, Signature]:
        """The serving signatures that can be run, such as `recommend`, by name."""
        return self._servable.build_signatures()

    @functools.cached_property
    def _traced_functions(self) -> dict[tuple[str, ...], Callable[..., Request]]:
        """The cache of traced serving graphs. A key is (signature name, *input names)."""
        return {}

    @functools.cached_property
    def _value_checker(self) -> UnknownValueChecker:
        """The checker that warns about a request's feature values that the vocabularies lack."""
        return UnknownValueChecker(self._servable)

    def run_signature(
        self, name: str, request: Mapping[str, Rows], features: Mapping[str, Rows]
    ) -> dict[str, np.ndarray]:
        """Runs the serving signature `name` in this process, on lists of raw Python values.

        The signature is extended by the optional inputs and filters that `features` has. Invalid
        arguments raise `TfreqError`, and unknown feature values cause a warning.

        Args:
            name: The name of a base signature.
            request: The item lists and the request options.
            features: The caller's keyword arguments: features, optional inputs and filters.

        Returns:
            The outputs of the signature, each with one entry per batch entry of `request`.
        """
        servable = self._servable
        signature = self._signatures[name]
        filters = servable.filter_inputs if name == RECOMMEND_SIGNATURE else ()
        _check_feature_names(features, servable, filters)
        _check_candidates(request, takes_candidates=CANDIDATES in signature.inputs)

        arguments = {**request, **features}
        inputs = signature.inputs
        if optional_groups := _select_optional_groups(servable, features):
            inputs = merge_inputs(inputs, *optional_groups)
            arguments[NOW.name] = _get_request_times(arguments, optional_groups)
        if TIMES.name in features:  # The history is sorted even if the model reads no times.
            inputs = merge_inputs(inputs, [TIMES])
        if any(spec.name in features for spec in filters):
            inputs += filters
            for spec in filters:
                arguments[spec.name] = _build_allow_lists(arguments.get(spec.name), spec.name)
        inputs += tuple(spec for spec in servable.attribute_inputs if spec.name in features)

        arrays = build_request_arrays(inputs, arguments, servable.trained_until)
        self._value_checker.check_request(arrays, inputs)
        return call_in_batches(self._trace_signature(name, inputs), arrays)

    def run_examples(self, examples: list[bytes]) -> dict[str, np.ndarray]:
        """Runs the signature `serving_examples` on serialized `tf.Example`s."""
        function = self._trace_signature("serving_examples", (EXAMPLES,))
        return call_in_batches(function, {EXAMPLES.name: np.array(examples, object)})

    def _trace_signature(self, name: str, inputs: tuple[Input, ...]) -> Callable[..., Request]:
        """Returns the serving signature `name` traced into a graph that takes the request `inputs`.

        The graph is cached, so each combination of `name` and `inputs` is traced once.
        """
        key = (name, *(spec.name for spec in inputs))
        if key not in self._traced_functions:
            signature = Signature(self._signatures[name].function, inputs)
            self._traced_functions[key] = self._servable.trace(signature)
        return self._traced_functions[key]


def build_recommend_request(
    histories: Rows, k: int, exclude_seen: bool, allow: Rows | None, block: Rows | None
) -> dict[str, Rows]:
    """Builds a request for the signature `recommend` from the arguments of `Model.recommend`."""
    histories = as_list(histories, "histories")
    check_k(k)
    return {
        HISTORY.name: histories,
        "allow": _build_allow_lists(allow, "allow"),
        "block": _build_block_lists(block),
        K.name: [k] * len(histories),
        "exclude_seen": [exclude_seen] * len(histories),
    }


def add_time_inputs(
    features: Mapping[str, Rows], times: Rows | None, now: Rows | None
) -> dict[str, Rows]:
    """Returns `features` with the inputs `times` and `now` added, unless they are None."""
    time_inputs = {TIMES.name: times, NOW.name: now}
    return {**features, **{name: rows for name, rows in time_inputs.items() if rows is not None}}


def _select_optional_groups(
    servable: Servable, features: Mapping[str, Rows]
) -> list[tuple[Input, ...]]:
    """Returns the groups of optional inputs that the caller's keyword arguments `features` use.

    A group is a tuple of inputs that go together, such as `times` and `now`. It is used if
    `features` has any of its inputs other than `now`.
    """
    return [
        group
        for group in servable.optional_groups
        if any(spec.name in features for spec in group if spec != NOW)
    ]


def _get_request_times(
    arguments: Mapping[str, Rows], optional_groups: list[tuple[Input, ...]]
) -> Rows | None:
    """Returns the request time `arguments["now"]`, with a scalar repeated for each history.

    Returns None if there is no `now`, or if `arguments` has neither `times` nor `impressions`, the
    first inputs of `optional_groups`. A request time alone would tell a click model that the user
    has had no impression.
    """
    now = arguments.get(NOW.name)
    has_events = any(arguments.get(group[0].name) is not None for group in optional_groups)
    if now is None or not has_events:
        return None
    return broadcast_to_rows(now, arguments[HISTORY.name])


def _check_feature_names(
    features: Mapping[str, Rows], servable: Servable, filters: tuple[Input, ...]
) -> None:
    """Raises `TfreqError` if the keyword arguments `features` have a name that is not accepted.

    Accepted are the model's features, its optional inputs, its item attribute overrides, the
    `filters`, and the timestamp inputs `times` and `now`.
    """
    time_inputs = (TIMES, NOW)
    inputs = [spec for spec in servable.required_inputs if spec.feature]
    inputs += [
        spec
        for spec in (*servable.optional_inputs, *servable.attribute_inputs)
        if spec not in time_inputs
    ]
    names = [spec.name for spec in (*inputs, *filters)]
    if unknown_names := features.keys() - names - {spec.name for spec in time_inputs}:
        raise TfreqError(
            f"The model has no feature {min(unknown_names)!r}. It has: "
            f"{', '.join(names) or 'none'}."
        )


def _check_candidates(request: Mapping[str, Rows], takes_candidates: bool) -> None:
    """Raises `TfreqError` unless `request` has `candidates` exactly if `takes_candidates`.

    A click model's signatures require candidate items to score. A next-item model's rank the whole
    catalog, and take none.
    """
    has_candidates = request.get(CANDIDATES.name) is not None
    if takes_candidates and not has_candidates:
        raise TfreqError("A click model needs `candidates`: a list of items for each history.")
    if has_candidates and not takes_candidates:
        raise TfreqError(
            "Candidates are for click models. To restrict a next-item model to some items, use "
            "recommend(histories, allow=...)."
        )


def _build_allow_lists(rows: Rows | None, name: str) -> Rows | None:
    """Converts each user's list of allowed values from the Python API's form to a signature's.

    None, which allows everything, becomes `[]`. An empty list, which allows nothing, becomes
    `[MATCH_NOTHING]`. `name` is the argument's name for errors. Returns None if `rows` is None.
    """
    if rows is None:
        return None
    return [
        [] if row is None else as_list(row, name) or [MATCH_NOTHING] for row in as_list(rows, name)
    ]


def _build_block_lists(rows: Rows | None) -> Rows | None:
    """Returns each user's blocked item ids in `rows` as a list, with `[]` for a user's None.

    Returns None if `rows` itself is None.
    """
    if rows is None:
        return None
    return [[] if row is None else as_list(row, "block") for row in as_list(rows, "block")]
