"""Reports the values of a Python request that are not in the model's vocabularies.

New values are normal in production, so they only cause a warning. It is an error if a filter can
match no item and differs from a known value only in case, because that is a misspelling.
"""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.id_normalization import build_alias_table
from tfreq.data.inputs import Input
from tfreq.errors import TfreqError, UnknownValueWarning
from tfreq.serving.requests import MATCH_NOTHING
from tfreq.serving.signature import Servable

# A larger vocabulary holds ids, of which most requests have new ones.
MAX_FEATURE_VOCABULARY_SIZE = 100_000
# Limits the log of a server, and the registry in which Python keeps each distinct warning.
MAX_DISTINCT_WARNINGS_PER_INPUT = 20
MAX_LISTED_VALUES = 8
PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}/"


@dataclasses.dataclass
class _Vocabulary:
    """The vocabulary of one input.

    Attributes:
        values: The canonical values.
        accepted: Those values with all their aliases.
        warned: The distinct warnings that were issued for the input.
    """

    values: list[str]
    accepted: set[str]
    warned: set[str] = dataclasses.field(default_factory=set)


class UnknownValueChecker:
    """Checks the categorical features and the attribute filters of requests to `servable`."""

    def __init__(self, servable: Servable) -> None:
        self._stages = servable.stage_vocabularies
        self._filters = servable.filter_inputs
        self._vocabularies: dict[Input, _Vocabulary | None] = {}

    def check_request(self, arrays: Mapping[str, np.ndarray], inputs: Sequence[Input]) -> None:
        """Warns about feature and filter values in `arrays` that the model's vocabularies lack.

        Only item attribute filters, and string features with at most `MAX_FEATURE_VOCABULARY_SIZE`
        values, are checked. Raises `TfreqError` if a user's attribute filter has no known value,
        and one of its values differs from a known one only in letter case.
        """
        for spec in inputs:
            if spec not in self._vocabularies:
                self._vocabularies[spec] = self._build_vocabulary(spec)
            if not (vocabulary := self._vocabularies[spec]):
                continue
            if not (unknown := set(arrays[spec.name].flat) - vocabulary.accepted):
                continue
            if spec in self._filters:
                _check_filter_case(spec.name, arrays[spec.name], vocabulary)
                _warn_about_unknown_values(
                    spec.name, unknown, vocabulary, "No item matches such a value."
                )
            else:
                _warn_about_unknown_values(
                    spec.name, unknown, vocabulary, "Such a value is read as unknown."
                )

    def _build_vocabulary(self, spec: Input) -> _Vocabulary | None:
        """Returns the values of the request input `spec` that cause no unknown-value warning.

        The result has the sorted vocabulary `values`, merged over the served models, and the set
        `accepted`, which adds their aliases (such as `7.0` for `7`), the missing-value tokens and
        the sentinel `MATCH_NOTHING`. Returns None, so that the input is not checked, unless it is
        an item attribute filter or a string feature with at most `MAX_FEATURE_VOCABULARY_SIZE`
        values.
        """
        if not (encoders := self._find_encoders(spec)):
            return None
        vocabulary = _Vocabulary(values=[], accepted={MATCH_NOTHING})
        for encoder in encoders:
            vocabulary.values += encoder.vocabulary.to_pylist()
            vocabulary.accepted.update(
                build_alias_table(encoder.vocabulary, is_id_vocabulary=False)[0].to_pylist()
            )
        vocabulary.values = sorted(set(vocabulary.values))
        return vocabulary

    def _find_encoders(self, spec: Input) -> list[FeatureEncoder]:
        """Returns the feature encoders against whose vocabularies the input `spec` is checked.

        An attribute filter `only_<attribute>` has that attribute's encoder. A string feature has
        one for each served model that reads it, unless its vocabulary has more than
        `MAX_FEATURE_VOCABULARY_SIZE` values. Any other input has none.
        """
        if spec in self._filters:
            encoders = self._stages[0].schema.encoders
            return [encoder for encoder in encoders if spec.name == f"only_{encoder.feature.name}"]
        return [
            encoder
            for stage in self._stages
            for encoder in stage.schema.encoders
            if spec.feature and encoder.feature.name == spec.feature.name
            if encoder.has_string_vocabulary
            and len(encoder.vocabulary) <= MAX_FEATURE_VOCABULARY_SIZE
        ]


def _check_filter_case(name: str, rows: np.ndarray, vocabulary: _Vocabulary) -> None:
    """Raises `TfreqError` if the attribute filter `name` has a value in the wrong letter case.

    `rows` has each user's accepted values. A user's list is checked only if none of its values is
    in `vocabulary`.
    """
    value_by_folded = {value.casefold(): value for value in vocabulary.values}
    for row in rows:
        values = [value for value in row if value]
        if not vocabulary.accepted.isdisjoint(values):
            continue
        for value in values:
            if known_value := value_by_folded.get(value.casefold()):
                raise TfreqError(
                    f"`{name}` has the unknown value {value!r}, which matches no item. Values are "
                    f"case-sensitive, and the model has {known_value!r}."
                )


def _warn_about_unknown_values(
    name: str, unknown: set[str], vocabulary: _Vocabulary, effect: str
) -> None:
    """Warns that the request input `name` has the values `unknown`, which `vocabulary` lacks.

    `effect` is a sentence on how such values are treated. After `MAX_DISTINCT_WARNINGS_PER_INPUT`
    distinct messages for an input, new ones are suppressed.
    """
    message = (
        f"`{name}` has values that the model does not know: {_format_values(sorted(unknown))}. "
        f"{effect} The known values are: {_format_values(vocabulary.values)}."
    )
    if len(vocabulary.warned) < MAX_DISTINCT_WARNINGS_PER_INPUT:
        vocabulary.warned.add(message)
    if message in vocabulary.warned:
        warnings.warn(message, UnknownValueWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))


def _format_values(values: Sequence[str]) -> str:
    """Formats the first `MAX_LISTED_VALUES` of `values` for a message."""
    listed = ", ".join(map(repr, values[:MAX_LISTED_VALUES])) or "none"
    omitted_count = len(values) - MAX_LISTED_VALUES
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed
