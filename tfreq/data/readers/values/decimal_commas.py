"""Numbers with a decimal comma, such as `12,5` and `1.234,5`."""

import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.id_normalization import NUMBER_PATTERN
from tfreq.errors import BadValueError

COMMA_NUMBER = r"^[-+]?\d*,\d+([eE][-+]?\d+)?$"
GROUPED_COMMA_NUMBER = r"^[-+]?[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})$"
UNAMBIGUOUS_COMMA_NUMBER = r"^[-+]?(\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d{3})$"
# The separator in these is either a decimal or a thousands separator.
AMBIGUOUS_COMMA_NUMBER = r"^[-+]?[1-9]\d{0,2},\d{3}$"
AMBIGUOUS_POINT_NUMBER = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"


def convert_decimal_commas(texts: pa.Array) -> pa.Array:
    """Rewrites numbers such as `12,5` and `1.234,5` in `texts` as `12.5` and `1234.5`.

    `texts` are the distinct values of one column.

    `1,234` has a decimal comma only if another value certainly has one and no value has a decimal
    point. Beside decimal commas, `1.234` is 1234 only if another value groups its thousands and
    none certainly has a decimal point.

    Raises:
        BadValueError: The other values do not decide what the separator of a value means.
    """
    if not pc.any(pc.match_substring(texts, ",")).as_py():
        return texts

    def match(pattern: str) -> pa.Array:
        """Returns a mask of the `texts` that match `pattern`."""
        return pc.match_substring_regex(texts, pattern)

    is_grouped = match(GROUPED_COMMA_NUMBER)
    has_comma = pc.or_(match(COMMA_NUMBER), is_grouped)
    is_ambiguous_comma = match(AMBIGUOUS_COMMA_NUMBER)
    is_ambiguous_point = match(AMBIGUOUS_POINT_NUMBER)
    has_point = pc.and_(match(NUMBER_PATTERN), pc.match_substring(texts, "."))
    uses_commas = pc.any(pc.and_not(has_comma, is_ambiguous_comma)).as_py()
    uses_points = pc.any(pc.and_not(has_point, is_ambiguous_point)).as_py()
    if uses_points or not uses_commas:
        _reject_ambiguous(texts.filter(is_ambiguous_comma))
    if uses_commas and (uses_points or not pc.any(is_grouped).as_py()):
        _reject_ambiguous(texts.filter(is_ambiguous_point))
    if not uses_commas:
        return texts
    converted = pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
    return pc.if_else(pc.or_(has_comma, is_ambiguous_point), converted, texts)


def _reject_ambiguous(texts: pa.Array) -> None:
    """Raises `BadValueError`, quoting the first of the ambiguous numbers `texts`, if there is any.

    `texts` are numbers such as `1,234`, whose separator may be a decimal or a thousands separator.
    """
    if len(texts):
        raise BadValueError(
            texts[0].as_py(),
            "is ambiguous: its separator may be a decimal or a thousands separator, and the other "
            "values of the column do not decide it. Write numbers like 1234.5, with a decimal "
            "point and without thousands separators.",
        )
