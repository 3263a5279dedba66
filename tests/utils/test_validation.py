"""Settings are checked against their annotations, and errors name the setting and the value."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, Protocol

import numpy as np
import pytest
from pydantic import Field

from tfreq import TfreqError
from tfreq.utils.validation import FractionBelowOne, NonNegativeFloat, PositiveInt, validate_value


class Splitter(Protocol):
    """An annotation that cannot be checked at run time."""


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        (0, PositiveInt, "must be greater than or equal to 1, not 0."),
        (1.0, FractionBelowOne, "must be less than 1, not 1.0."),
        (float("nan"), NonNegativeFloat, "must be greater than or equal to 0, not nan."),
        (2.5, int | str, "must be int or str, not 2.5."),
        ("False", bool | None, "must be bool, not 'False'."),
        ("ab", Sequence[str], "must be a list, not 'ab'."),
        ("c", Literal["a", "b"], "must be 'a' or 'b', not 'c'."),
        ((), Annotated[Sequence[int], Field(min_length=1)], "must have at least 1 item, not ()."),
        ((5, 0), Sequence[PositiveInt], "cannot be (5, 0): 0 must be greater than or equal to 1."),
    ],
)
def test_error_names_setting_requirement_and_value(value, annotation, message):
    with pytest.raises(TfreqError, match=f"^Class.setting {re.escape(message)}$"):
        validate_value("Class.setting", value, annotation)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (1, float),
        (np.int64(3), PositiveInt),
        ([1, 2], Sequence[int]),
        (object(), Splitter | None),
        (1, "UndefinedName"),
    ],
)
def test_compatible_value_is_accepted(value, annotation):
    assert validate_value("Class.setting", value, annotation) is None
