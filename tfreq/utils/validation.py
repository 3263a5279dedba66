"""Checks settings against their type annotations and range constraints, with pydantic."""

import dataclasses
import functools
import operator
import re
import types
import typing
from typing import Annotated, Any

import pydantic
from pydantic import Field
from pydantic_core import ErrorDetails, SchemaError

from tfreq.errors import TfreqError
from tfreq.utils.literals import convert_numpy_to_python

# TensorFlow takes counts and seeds as int32.
PositiveInt = Annotated[int, Field(ge=1, lt=2**31)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**31)]
# For a limit that only NumPy compares with, and that a user may set very high to disable it.
UnboundedPositiveInt = Annotated[int, Field(ge=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]

_STRICT_CONFIG = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
_EXPECTED_TYPES_BY_ERROR = {
    "bool_type": "bool",
    "float_type": "a number",
    "int_type": "int",
    "sequence_str": "a list",
    "string_type": "str",
}


def validate_fields(settings: Any) -> None:
    """Checks every field of the dataclass instance `settings` against its annotation.

    Raises:
        TfreqError: For the first invalid field. The message names `Class.field` and the value.
    """
    for field in dataclasses.fields(settings):
        key = f"{type(settings).__name__}.{field.name}"
        validate_value(key, getattr(settings, field.name), field.type)


def validate_value(name: str, value: Any, annotation: Any) -> None:
    """Raises `TfreqError`, naming `name` and `value`, unless `value` fits `annotation`.

    Nothing is converted. As in Python, a bool passes as an int and an int as a float, so False can
    switch a rate off. A string passes as no other type. An annotation that pydantic cannot check
    at run time, such as a protocol, accepts any value.
    """
    adapter = _create_adapter(annotation)
    if adapter is None:
        return
    value = convert_numpy_to_python(value)
    errors = _find_errors(adapter, value)
    if isinstance(value, bool) and not _find_errors(adapter, int(value)):
        return
    if errors:
        raise TfreqError(_format_errors(name, value, errors))


def get_outer_type(annotation: Any) -> Any:
    """Returns `annotation` without its type arguments, as `tuple | None` for `tuple[int] | None`.

    The result is `Any` for an annotation that names no class, such as a string or a `Literal`.
    """
    if isinstance(annotation, types.UnionType):
        return functools.reduce(operator.or_, map(get_outer_type, typing.get_args(annotation)))
    outer_type = typing.get_origin(annotation) or annotation
    return outer_type if isinstance(outer_type, type) else Any


def _find_errors(adapter: pydantic.TypeAdapter[Any], value: Any) -> list[ErrorDetails]:
    """Returns the errors of validating `value` with `adapter`, which are none if it is valid."""
    try:
        adapter.validate_python(value)
    except pydantic.ValidationError as error:
        return error.errors()
    return []


@functools.cache
def _create_adapter(annotation: Any) -> pydantic.TypeAdapter[Any] | None:
    """Returns a strict validator for `annotation`, or None if pydantic cannot build one."""
    try:
        adapter = pydantic.TypeAdapter(annotation, config=_STRICT_CONFIG)
        adapter.rebuild()  # raises for an unresolved forward reference
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, SchemaError):
        return None
    return adapter


def _format_errors(name: str, value: Any, errors: list[ErrorDetails]) -> str:
    """Returns one error message that says what the setting `name` must be, and its `value`.

    `errors` are pydantic's. Only those about the first invalid element are reported. A union type
    has one for each member, and they are joined with "or".
    """
    invalid_input = errors[0]["input"]
    requirements = [
        _describe_requirement(error) for error in errors if error["input"] is invalid_input
    ]
    requirement = " or ".join(dict.fromkeys(requirements)).replace(" or be ", " or ")
    if repr(invalid_input) == repr(value):
        return f"{name} must {requirement}, not {value!r}."
    return f"{name} cannot be {value!r}: {invalid_input!r} must {requirement}."


def _describe_requirement(error: ErrorDetails) -> str:
    """Converts a pydantic `error` to a phrase that follows "must", such as "be a number"."""
    if expected_type := _EXPECTED_TYPES_BY_ERROR.get(error["type"]):
        return f"be {expected_type}"
    # pydantic words a message as "Input should be ..." or "Value should have ...".
    return re.sub(r"^\w+ should | after validation|, not \d+$", "", error["msg"])
