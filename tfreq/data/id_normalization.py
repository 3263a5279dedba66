"""Normalization of ids and feature values: which strings are aliases, and which are missing.

Readers normalize the ids of a file. Vocabularies apply the same rules through an alias table, in
which training, the Python API, the SavedModel and ONNX all look values up.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.errors import BadValueError
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING

# What databases, data frames and spreadsheets write for a missing value. The comparison is case
# sensitive, because "Nan" is a name.
MISSING_VALUE_TOKENS = (
    *("", "NULL", "null", "Null", "(null)", "\\N", "NA", "N/A", "n/a", "#N/A", "<NA>"),
    *("nan", "NaN", "NAN", "NaT", "None", "undefined"),
    *("(NULL)", "<null>", "<NULL>", "[null]", "[NULL]", "(blank)", "(empty)", "(unknown)"),
    # Google Analytics and other trackers.
    *("(not set)", "(not_set)", "(not provided)", "(none)", "(other)", "(data deleted)"),
)
NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
SCIENTIFIC_NOTATION_PATTERN = r"^-?\d([.,]\d+[eE]\+?|[eE]\+)\d+$"
# A spreadsheet keeps 15 digits of a number, and a float 15 or 16.
TRUNCATED_ID_PATTERN = r"^\d{15}0+$"
# Fewer long ids than this may all end in 0 without having been truncated.
MIN_TRUNCATED_ID_COUNT = 20
# A spreadsheet evaluates a value that starts with one of these, unless an apostrophe precedes it.
FORMULA_PREFIX_PATTERN = r"'*[-+=@\t\r]"
FORMULA_ERRORS = ("#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!")
MAX_EXACT_FLOAT = 2**53

# Pairs of a pattern and a replacement that turn a normalized value into an alias, by precedence.
ID_ALIAS_RULES = [(r"^(-?\d+)$", r"\1.0")]
VALUE_ALIAS_RULES = [
    *ID_ALIAS_RULES,
    (r"^(-?\d+)$", r"\1.00"),
    (r"^(-?\d+\.\d)$", r"\10"),
    (r"^(-?\d+\.\d*[1-9])0+$", r"\1"),
    ("^true$", "True"),
    ("^true$", "TRUE"),
    ("^false$", "False"),
    ("^false$", "FALSE"),
]


def is_missing(texts: pa.Array) -> pa.Array:
    """Returns a mask of the `texts` that are missing-value tokens, such as "", "NULL" or "N/A"."""
    return pc.is_in(texts, pa.array(MISSING_VALUE_TOKENS))


def normalize_ids(texts: pa.Array, is_csv: bool) -> pa.Array:
    """Undoes what pandas and spreadsheets do to a column of user or item ids.

    If all ids are integers, a zero fraction is removed (`7.0` becomes `7`). Otherwise, in a CSV
    file, the apostrophe that escapes a formula is removed. Two raw values may give the same id.

    Args:
        texts: The raw values. They are returned as the same object if they need no change.
        is_csv: Whether they come from a CSV file, in which formulas may be escaped.

    Raises:
        BadValueError: If a spreadsheet has rounded an id, or replaced it with an error value.
    """
    if _match_all(texts, r"^\d{1,15}$"):
        return texts
    _reject_rounded_ids(texts)
    error_values = texts.filter(pc.is_in(texts, pa.array(FORMULA_ERRORS)))
    if len(error_values):
        raise BadValueError(
            error_values[0].as_py(),
            "is a spreadsheet's error value, so the id that belongs here is lost. Export the data "
            "again, with this column as text.",
        )
    # One missing value makes pandas write a whole column of ids as 7.0, 8.0 and so on.
    if _match_all(texts, r"^-?\d+(\.0+|,0)?$"):
        return pc.replace_substring_regex(texts, r"[.,]0+$", "")
    if is_csv and pc.any(pc.starts_with(texts, "'")).as_py():
        return pc.replace_substring_regex(texts, f"^'({FORMULA_PREFIX_PATTERN})", r"\1")
    return texts


def escape_formulas(texts: pa.Array) -> pa.Array:
    """Prefixes an apostrophe to the `texts` that a spreadsheet would execute, such as `=A1`.

    This prevents formula injection in CSV output. Numbers such as `-5` are left unchanged.
    """
    escaped = pc.replace_substring_regex(texts, f"^({FORMULA_PREFIX_PATTERN})", r"'\1")
    return pc.if_else(pc.match_substring_regex(texts, NUMBER_PATTERN), texts, escaped)


def normalize_values(texts: pa.Array) -> pa.Array:
    """Returns feature values as a vocabulary stores them: `18.0` as `18`, and `True` as `true`."""
    texts = strip_zero_fraction(texts)
    lowercase = pc.utf8_lower(texts)
    is_boolean = pc.is_in(lowercase, pa.array(["true", "false"]))
    return pc.if_else(is_boolean, lowercase, texts)


def build_alias_table(vocabulary: pa.Array, is_id_vocabulary: bool) -> tuple[pa.Array, np.ndarray]:
    """Builds a lookup table from strings to the embedding indices of `vocabulary`.

    Besides each entry, it has the entry's aliases: other ways to write it, such as `7.0` for `7`,
    or `True` for `true`. An entry takes precedence over an equal alias of another.
    `is_id_vocabulary` means that the entries are user or item ids, which have fewer aliases than
    feature values.

    Returns the distinct strings, and a parallel array of indices: the position in `vocabulary` plus
    `NUM_RESERVED_IDS`, or `PADDING` for a missing-value token such as "NULL" that is not itself an
    entry.
    """
    indices = NUM_RESERVED_IDS + np.arange(len(vocabulary), dtype="int32")
    normalized = (
        strip_zero_fraction(vocabulary) if is_id_vocabulary else normalize_values(vocabulary)
    )
    alias_columns = [normalized]
    for pattern, replacement in ID_ALIAS_RULES if is_id_vocabulary else VALUE_ALIAS_RULES:
        alias_columns.append(pc.replace_substring_regex(normalized, pattern, replacement))

    key_chunks = [vocabulary]
    index_chunks = [indices]
    for aliases in alias_columns:
        is_alias = pc.not_equal(aliases, vocabulary).to_numpy(zero_copy_only=False)
        key_chunks.append(aliases.filter(is_alias))
        index_chunks.append(indices[is_alias])
    key_chunks.append(pa.array(MISSING_VALUE_TOKENS))
    index_chunks.append(np.full(len(MISSING_VALUE_TOKENS), PADDING, dtype="int32"))

    keys = pa.concat_arrays(key_chunks)
    is_first = pc.index_in(keys, keys).to_numpy() == np.arange(len(keys))
    return keys.filter(is_first), np.concatenate(index_chunks)[is_first]


def resolve_id_aliases(ids: pa.Array, vocabulary: pa.Array) -> pa.Array:
    """Replaces each of `ids` that is an alias of a `vocabulary` entry with that entry.

    An alias is another notation of an integer id, such as `7.0` for `7`. An id that matches no
    entry is unchanged.
    """
    if pc.all(pc.is_in(ids, vocabulary)).as_py():
        return ids
    aliases, indices = build_alias_table(vocabulary, is_id_vocabulary=True)
    entry_indices = pa.array(indices - NUM_RESERVED_IDS, mask=indices == PADDING)
    entries = vocabulary.take(entry_indices.take(pc.index_in(ids, aliases)))
    return pc.coalesce(entries, ids)


def convert_to_text(value: Any) -> str:
    """Converts a scalar id or feature value to the string that reading it from a file would give.

    For example, 7.0 gives "7", True gives "true", and None and NaN give "".

    Raises:
        TypeError: If `value` is a collection.
        ValueError: If `value` is a float that is too large to be an exact integer.
    """
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str):
        return value.strip(" ")
    if isinstance(value, Iterable):
        raise TypeError(f"a list where one value belongs: {value!r}")
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        if MAX_EXACT_FLOAT <= abs(float(value)) < np.inf:
            raise ValueError(f"{value!r} is too large for a float to hold all its digits")
        return "" if np.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None or str(value) in ("<NA>", "NaT") else str(value)


def strip_zero_fraction(texts: pa.Array) -> pa.Array:
    """Rewrites integers such as `7.0` and `7.00` as `7`."""
    return pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")


def _match_all(texts: pa.Array, pattern: str) -> bool:
    """Returns whether all `texts` match the regular expression `pattern`."""
    return pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py()


def _reject_rounded_ids(texts: pa.Array) -> None:
    """Raises `BadValueError` if the ids in `texts` look as if a spreadsheet has rounded them.

    That is the case if one matches `SCIENTIFIC_NOTATION_PATTERN`, as `1.2E+15` does, or if at least
    `MIN_TRUNCATED_ID_COUNT` have 16 or more digits and all of those have only zeros after the 15th.
    """
    rounded_ids = texts.filter(pc.match_substring_regex(texts, SCIENTIFIC_NOTATION_PATTERN))
    if not len(rounded_ids):
        long_ids = texts.filter(pc.match_substring_regex(texts, r"^\d{16,}$"))
        if len(long_ids) >= MIN_TRUNCATED_ID_COUNT and _match_all(long_ids, TRUNCATED_ID_PATTERN):
            rounded_ids = long_ids
    if len(rounded_ids):
        raise BadValueError(
            rounded_ids[0].as_py(),
            "is an id that a spreadsheet has rounded, so different ids have become one. Export "
            "the data again, with this column as text.",
        )
