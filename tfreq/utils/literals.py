"""Python literals: the values that can be stored as text and parsed back unchanged."""

import ast
from typing import Any

import numpy as np


def is_literal(value: Any) -> bool:
    """Returns whether `repr(value)` is a Python literal."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True


def convert_numpy_to_python(value: Any) -> Any:
    """Converts the NumPy scalars and arrays in `value` to Python numbers and lists, recursively."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {
            convert_numpy_to_python(key): convert_numpy_to_python(element)
            for key, element in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(convert_numpy_to_python(element) for element in value)
    return value
