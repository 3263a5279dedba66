"""Parses labels, numbers, weights, values and lists from the distinct raw values of a column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.features import Feature
from tfreq.data.id_normalization import NUMBER_PATTERN, is_missing, normalize_values
from tfreq.data.readers.values.decimal_commas import convert_decimal_commas
from tfreq.data.readers.values.vector_values import normalize_vectors
from tfreq.errors import BadValueError

CLICK_EVENT_NAMES = "click clicks clicked tap tapped"
NON_CLICK_EVENT_NAMES = (
    "impression impressions imp impr exposure expose exposed show shown display displayed served "
    "view viewed skip skipped ignore ignored no_click noclick non_click nonclick not_clicked "
    "unclicked"
)
LABELS = {
    **dict.fromkeys(CLICK_EVENT_NAMES.split(), 1),
    **dict.fromkeys(NON_CLICK_EVENT_NAMES.split(), 0),
    **dict.fromkeys(("1", "true", "t", "yes", "y"), 1),
    **dict.fromkeys(("0", "-1", "false", "f", "no", "n"), 0),
}
IGNORE_LABEL_HINT = " If this column does not hold clicks, pass --column label= to ignore it."
# In a numeric column, these are missing values in any letter case.
MISSING_NUMBER_TOKENS = pa.array(["nan", "na", "n/a", "#n/a", "null", "none"])


def parse_labels(texts: pa.Array, hint: str = IGNORE_LABEL_HINT) -> np.ndarray:
    """Parses click labels such as `1`, `false`, `click` or `impression` into an int8 0/1 array.

    Raises:
        BadValueError: If one of `texts` is not in `LABELS`. The message ends with `hint`.
    """
    without_decimal_comma = pc.replace_substring_regex(texts, r"^(-?[01]),00?$", r"\1")
    values = normalize_values(pc.utf8_lower(without_decimal_comma))
    labels = [LABELS.get(value) for value in values.to_pylist()]
    if None in labels:
        raise BadValueError(
            texts[labels.index(None)].as_py(),
            f"is not a label. Write 1 and 0, or true and false.{hint}",
        )
    return np.array(labels, dtype="int8")


def normalize_numbers(texts: pa.Array) -> pa.Array:
    """Validates numbers, and rewrites them so that they can be cast to floats.

    Missing values become `nan`, booleans become 1 and 0, and decimal commas become points. The
    result is still text. Any other non-numeric value raises `BadValueError`.
    """
    texts = convert_decimal_commas(texts)
    lowercase = pc.utf8_lower(texts)
    texts = pc.if_else(pc.equal(lowercase, "true"), "1", texts)
    texts = pc.if_else(pc.equal(lowercase, "false"), "0", texts)
    is_absent = pc.or_(is_missing(texts), pc.is_in(lowercase, MISSING_NUMBER_TOKENS))
    is_number = pc.match_substring_regex(texts, rf"{NUMBER_PATTERN}|(?i)^[-+]?inf(inity)?$")
    invalid_texts = texts.filter(pc.invert(pc.or_(is_absent, is_number)))
    if len(invalid_texts):
        raise BadValueError(
            invalid_texts[0].as_py(),
            "is not a number. Write numbers like 1234.5, with a decimal point and without units "
            "or thousands separators.",
        )
    return pc.if_else(is_absent, "nan", texts)


def parse_numbers(texts: pa.Array) -> np.ndarray:
    """Returns `texts` as float64 values, with NaN for missing values."""
    return pc.cast(normalize_numbers(texts), pa.float64()).to_numpy(zero_copy_only=False)


def parse_weights(texts: pa.Array) -> np.ndarray:
    """Returns `texts` as float32 sample weights, which must be finite and non-negative."""
    weights = parse_numbers(texts).astype("float32")
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        raise BadValueError(
            texts[np.argmin(is_valid)].as_py(), "is not a weight. Use a number of 0 or more."
        )
    return weights


def parse_values(texts: pa.Array) -> np.ndarray:
    """Returns `texts` as float32 values for `Source.value`: finite numbers, or NaN if missing."""
    numbers = parse_numbers(texts)
    is_too_large = np.abs(numbers) > np.finfo("float32").max
    if is_too_large.any():
        raise BadValueError(
            texts[np.argmax(is_too_large)].as_py(), "is too large for --value. Use a finite number."
        )
    return numbers.astype("float32")


def normalize_feature_values(feature: Feature, texts: pa.Array) -> pa.Array:
    """Validates the raw `texts` of `feature`, and returns them as text in a canonical form.

    Labels become 0 or 1 (0 if missing), decimal commas become points, vectors become
    comma-separated numbers, and printed lists of a multi-valued feature are joined by its
    separator. Other values are unchanged. An invalid value raises `BadValueError`.
    """
    if feature.equals is not None:
        is_equal = pc.equal(
            normalize_values(texts), normalize_values(pa.array([feature.equals]))[0]
        )
        return is_equal.fill_null(False).cast(pa.int8()).cast(texts.type)
    if feature.scope == "label":
        labels = parse_labels(pc.if_else(is_missing(texts), "0", texts), hint="")
        return pa.array(labels).cast(texts.type)
    if feature.kind == "numeric":
        return normalize_numbers(texts)
    if feature.kind == "vector":
        return normalize_vectors(texts, feature.separator)
    if feature.kind == "multi":
        texts = unwrap_printed_lists(texts, feature.separator)
        _check_list_separator(feature, texts)
    return texts


def unwrap_printed_lists(texts: pa.Array, separator: str) -> pa.Array:
    """Rewrites printed lists as their elements, each followed by `separator`.

    The lists may be those of Python, NumPy, JSON or PostgreSQL: `['a', 'b']`, `[1 2]`, `{a,b}`.
    """
    is_printed_list = pc.match_substring_regex(texts, r"(?s)^(\[[^\[\]]*\]|\{[^{}]*\})$")
    if not pc.any(is_printed_list).as_py():
        return texts
    contents = pc.utf8_slice_codeunits(texts, 1, -1)
    is_numeric = pc.match_substring_regex(contents, r"^[-\d.\s]+$")
    contents = pc.if_else(is_numeric, pc.replace_substring_regex(contents, r"\s+", ","), contents)
    element_pattern = r"""[\s,]*(?:'([^']*)'|"([^"]*)"|([^,]+))"""
    escaped_separator = separator.replace("\\", "\\\\")
    joined = pc.replace_substring_regex(contents, element_pattern, rf"\1\2\3{escaped_separator}")
    return pc.if_else(is_printed_list, joined, texts)


def _check_list_separator(feature: Feature, texts: pa.Array) -> None:
    """Raises `BadValueError` if a multi-valued `feature` seems to use another list separator.

    The evidence is that none of `texts` has `feature.separator`, and that one of `,;|^` occurs in
    over half of them and splits them into elements of which under 75% are distinct.
    """
    if feature.max_values == 1 or pc.any(pc.match_substring(texts, feature.separator)).as_py():
        return
    for separator in ",;|^":
        lists = texts.filter(pc.match_substring(texts, separator))
        elements = pc.utf8_trim_whitespace(pc.split_pattern(texts, separator).flatten())
        if 2 * len(lists) > len(texts) and len(pc.unique(elements)) < 0.75 * len(elements):
            settings = f"'scope': {feature.scope!r}, 'kind': 'multi', 'separator': {separator!r}"
            raise BadValueError(
                lists[0].as_py(),
                f"looks like a list separated by {separator!r}, but this feature is split at "
                f"{feature.separator!r}. Give the separator in Source.features, as in "
                f"[{{'name': {feature.name!r}, {settings}}}].",
            )
