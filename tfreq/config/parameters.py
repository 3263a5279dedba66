"""Derives the settings of a class from the parameters of its constructor."""

import inspect
from collections.abc import Mapping
from typing import Any

from tfreq.data.inputs import SIZE_ARGUMENTS
from tfreq.errors import TfreqError
from tfreq.models import SequenceModel
from tfreq.utils.literals import is_literal
from tfreq.utils.validation import get_outer_type, validate_value

# These are no settings: the data determines the sizes, and `Config.from_values` the others.
_DERIVED_PARAMETERS = {*SIZE_ARGUMENTS, "stated", "keeps_label"}
_VARIADIC_KINDS = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


def get_declared_parameters(configurable: type) -> dict[str, inspect.Parameter]:
    """Returns the constructor parameters of the class `configurable` that a config may set.

    They are by name, without `*args`, `**kwargs` and those that tfreq derives itself, such as
    vocabulary sizes.
    """
    signature = inspect.signature(configurable.__init__)  # type: ignore[misc]
    parameters_after_self = list(signature.parameters.values())[1:]
    return {
        parameter.name: parameter
        for parameter in parameters_after_self
        if parameter.kind not in _VARIADIC_KINDS and parameter.name not in _DERIVED_PARAMETERS
    }


def get_all_parameters(configurable: type) -> dict[str, inspect.Parameter]:
    """Returns the constructor parameters of `configurable` that a config may set, by name.

    For a model class they include those of its base classes below `SequenceModel`, to which it
    passes its keyword arguments.
    """
    parameters = {}
    for base in reversed(configurable.__mro__):
        if issubclass(base, SequenceModel) and base is not SequenceModel:
            parameters.update(get_declared_parameters(base))
    return parameters | get_declared_parameters(configurable)


def build_arguments(configurable: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the constructor arguments of `configurable`: its defaults, updated from `values`.

    A default is omitted if it is not a Python literal, or if only a base class declares it.

    Args:
        configurable: A settings class or a model class.
        values: Settings of any classes, by `Name.setting`.

    Raises:
        TfreqError: If a value does not fit its annotation, or a required one is missing.
    """
    declared_parameters = get_declared_parameters(configurable)
    arguments = {name: parameter.default for name, parameter in declared_parameters.items()}
    for name, parameter in get_all_parameters(configurable).items():
        key = f"{configurable.__name__}.{name}"
        if key in values:
            _validate_argument(key, values[key], parameter, configurable)
            arguments[name] = values[key]
        elif name not in declared_parameters:
            continue
        elif parameter.default is parameter.empty:
            raise TfreqError(f"{key} has no default, so it must be set.")
        elif not is_literal(parameter.default):
            # A default such as a function cannot be stored, and the constructor applies it anyway.
            del arguments[name]
    return arguments


def _validate_argument(
    key: str, value: Any, parameter: inspect.Parameter, configurable: type
) -> None:
    """Raises `TfreqError` unless the `value` of the setting `key` fits `parameter`'s annotation.

    gin accepts any literal, and the string "False" would count as true. Of a custom model, only the
    outer type is checked, because its annotations may be inexact, as `tuple[int]` for a pair. A
    parameter without an annotation accepts any value, and the parameter's own default is always
    accepted.
    """
    annotation = parameter.annotation
    if annotation is parameter.empty or value is parameter.default:
        return
    if not configurable.__module__.startswith("tfreq."):
        annotation = get_outer_type(annotation)
    validate_value(key, value, annotation)
