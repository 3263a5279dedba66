"""Argument and shape validation, with messages that give the name and the value."""

from collections.abc import Sequence

type Shape = Sequence[int | None]


def check_positive(**arguments: int | None) -> None:
    """Raises a `ValueError` unless each argument is a positive integer or None."""
    for name, value in arguments.items():
        if value is not None and (value != int(value) or value < 1):
            raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")


def check_rate(**arguments: float) -> None:
    """Raises a `ValueError` unless each argument is a dropout rate, in `[0, 1)`."""
    for name, value in arguments.items():
        if not 0 <= value < 1:
            raise ValueError(f"`{name}` must be in [0, 1). Received: {name}={value!r}")


def check_fraction(**arguments: float) -> None:
    """Raises a `ValueError` unless each argument is in `[0, 1]`."""
    for name, value in arguments.items():
        if not 0 <= value <= 1:
            raise ValueError(f"`{name}` must be in [0, 1]. Received: {name}={value!r}")


def get_sequence_width(shape: Shape) -> int:
    """Returns the width of a sequence `shape` `[batch, length, width]`.

    Raises a `ValueError` if the rank is not 3, or if the width is unknown.
    """
    if len(shape) != 3 or shape[2] is None:
        raise ValueError(f"Expected a sequence [batch, length, width]. Received: shape={shape}")
    return shape[2]


def resolve_max_length(max_length: int | None, shape: Shape) -> int:
    """Returns `max_length`, or if it is None, the length in `shape` `[batch, length, width]`.

    Raises a `ValueError` if both are unknown, or if the length in `shape` exceeds `max_length`.
    """
    resolved_length = max_length or shape[1]
    if not resolved_length:
        raise ValueError(f"Set `max_length` when the input length is unknown. Received: {shape=}")
    check_length(shape, resolved_length)
    return resolved_length


def check_length(shape: Shape, max_length: int) -> None:
    """Raises a `ValueError` if the length L of the shape `[B, L, D]` exceeds `max_length`."""
    length = shape[1]
    if length is not None and length > max_length:
        raise ValueError(
            f"The input has {length} positions, more than max_length={max_length}. "
            "Keep the newest positions, or build the layer with a larger `max_length`."
        )
