"""The declaration of a feature: its name, what it describes and the type of its values."""

import dataclasses
import keyword
import re
import typing
from typing import Literal

from tfreq.errors import TfreqError

Scope = Literal["user", "item", "request", "candidate", "event", "label", "position"]
Kind = Literal["categorical", "multi", "numeric", "text", "vector"]
# The scopes of the features that count features are keyed by.
COUNT_FEATURE_SCOPES: tuple[Scope, ...] = "item", "request", "candidate"

# A feature's name is a serving input and a keyword argument, so it must differ from these.
RESERVED_NAMES = {
    "allow",
    "block",
    "candidates",
    "exclude_seen",
    "histories",
    "history",
    "items",
    "k",
    "self",
}


@dataclasses.dataclass(frozen=True)
class Feature:
    """An input of the model besides the item id, such as an item's brand or a user's age.

    Args:
        name: The feature's name in serving requests. It starts with a lower-case letter, and may
            contain lower-case letters, digits and underscores.
        scope: What the feature describes. `item` and `user` are for static attributes. `request`
            is for the context of a request, such as the device. `candidate` is for an item as it
            was displayed, such as its price. `event` is for each event of a history, such as its
            action. Two scopes are only for training a click model, and are in no request. `label`
            is an auxiliary label to predict, such as a purchase. `position` is the position at
            which an item was displayed.
        kind: The type of its values. A `categorical` feature has one value in a cell, and a `multi`
            feature has a list of values. A `numeric` feature has a number, which is put into a
            bucket. A `text` feature has free text, such as a title, and a `vector` feature has a
            list of numbers, such as the embedding of an image. These two are only for items.
        column: The column to read the feature from. By default, it is the column called `name`.
        separator: The text that separates the values in a cell of a `multi` or `vector` feature.
        max_values: The largest number of values that are read from a cell of a `multi` feature.
            Later values are ignored.
        buckets: The largest number of buckets for a `numeric` feature. Their boundaries are
            quantiles of the training rows.
        encoder: The pretrained model that turns a `text` feature into vectors. It is a directory,
            or the name of a model on the Hugging Face Hub, that has `tokenizer.json` and
            `onnx/model.onnx`.
        equals: For a `label` whose column holds event types, the type that counts as 1, such as
            `dislike`. Every other value counts as 0.
    """

    name: str
    scope: Scope
    kind: Kind = "categorical"
    column: str | None = None
    separator: str = "|"
    max_values: int = 32
    buckets: int = 32
    encoder: str = "Xenova/all-MiniLM-L6-v2"
    equals: str | None = None

    def __post_init__(self) -> None:
        """Validates the name, the scope, the kind and the limits."""
        if not _is_valid_feature_name(self.name):
            raise TfreqError(
                f"A feature cannot be named {self.name!r}. A name consists of lower-case letters, "
                "digits and _, and must not be a Python keyword or the name of a serving input. "
                "Choose another name, and give the name of its column as 'column'."
            )
        self._check_choice("scope", self.scope, typing.get_args(Scope))
        self._check_choice("kind", self.kind, typing.get_args(Kind))
        if self.is_content and self.scope != "item":
            raise TfreqError(
                f"Feature {self.name!r} has kind {self.kind!r}, which only items can have. Its "
                f"scope must be 'item', not {self.scope!r}."
            )
        if self.scope == "label" and self.kind != "categorical":
            raise TfreqError(
                f"Feature {self.name!r} is a label, so it holds 1 and 0. Leave its kind out."
            )
        if self.equals is not None and (self.scope != "label" or not isinstance(self.equals, str)):
            raise TfreqError(
                f"Feature {self.name!r} has equals={self.equals!r} and scope {self.scope!r}. Only "
                "a label can have 'equals', and it must be text."
            )
        if self.max_values < 1 or self.buckets < 2 or not self.separator:
            raise TfreqError(
                f"Feature {self.name!r} needs a separator that is not empty, max_values of at "
                f"least 1 and buckets of at least 2. It has {self.separator!r}, "
                f"{self.max_values} and {self.buckets}."
            )

    def _check_choice(self, setting: str, value: str, choices: tuple[str, ...]) -> None:
        """Raises `TfreqError` unless the `value` of `setting` is one of `choices`."""
        if value not in choices:
            raise TfreqError(
                f"Feature {self.name!r} has {setting} {value!r}, which is not one of "
                f"{', '.join(choices)}."
            )

    def to_arguments(self) -> dict[str, typing.Any]:
        """Returns the constructor arguments as files store them, which omit an unset `equals`."""
        arguments = dataclasses.asdict(self)
        if self.equals is None:
            del arguments["equals"]
        return arguments

    @property
    def is_content(self) -> bool:
        """Whether this is a text or vector feature, which uses pretrained vectors as its input."""
        return self.kind in ("text", "vector")

    @classmethod
    def from_column(cls, column: str, scope: Scope, kind: Kind = "categorical") -> "Feature":
        """Creates a feature that reads `column`, named after it in lower snake case."""
        name = re.sub(r"[^a-z0-9]+", "_", column.lower()).strip("_")
        if not _is_valid_feature_name(name):
            name = f"feature_{name}"
        return cls(name, scope, kind, column)


def _is_valid_feature_name(name: str) -> bool:
    """Returns whether `name` is lower snake case and cannot collide with a serving input.

    It must not be a Python keyword, be in `RESERVED_NAMES`, or start with `history_` or
    `candidates_`.
    """
    # Requests pass item attributes as history_<name> and candidates_<name>.
    is_well_formed = re.fullmatch(r"(?!history_|candidates_)[a-z][a-z0-9_]*", name)
    return bool(is_well_formed) and name not in RESERVED_NAMES and not keyword.iskeyword(name)
