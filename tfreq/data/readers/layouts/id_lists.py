"""Lists of item ids in one cell: splitting them, and distinguishing them from single ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.readers.detection.column_statistics import compute_fraction, count_distinct
from tfreq.data.readers.tables import LIST_TYPES, Table, quote_identifier, quote_literal
from tfreq.errors import TfreqError

# The brackets and quotes of a list that Python, NumPy or JSON printed are separators too.
SEPARATOR_PATTERN = r"""[\s|,;^\[\]'"]+"""
# In a list with one of these separators, an id may contain spaces and commas.
PIPE_PATTERN = r"\s*[|^]\s*"
PRINTED_LIST_PATTERN = r"""^\[\s*(\d+|'[^']*'|"[^"]*")([,\s]+(\d+|'[^']*'|"[^"]*"))+\s*\]$"""
MIN_LIST_COUNT = 10


def build_split_sql(table: Table, column: str, pattern: str = SEPARATOR_PATTERN) -> str:
    """Returns SQL that splits a cell of `column` at the regex `pattern` into a list of text ids.

    A list column is only cast to text. Empty ids are removed, and an empty text cell gives NULL.
    """
    if table.get_type(column) in LIST_TYPES:
        ids = f"{quote_identifier(column)}::varchar[]"
    else:
        ids = f"regexp_split_to_array({table.build_value_sql(column)}, {quote_literal(pattern)})"
    return f"list_filter({ids}, lambda id: id != '')"


def choose_separator_pattern(cells: pa.Array) -> str:
    """Returns the regex at which to split `cells`, which are lists of ids written as text.

    It matches only `|` and `^` if any cell has one. Otherwise it also matches whitespace, commas,
    semicolons, brackets and quotes.
    """
    has_pipes = pc.any(pc.match_substring_regex(cells, PIPE_PATTERN)).as_py()
    return PIPE_PATTERN if has_pipes else SEPARATOR_PATTERN


def split_ids(cells: pa.Array, pattern: str) -> pa.ListArray:
    """Splits each string in `cells` at the regex `pattern`, and returns a list of ids for each.

    Leading and trailing separators are ignored.
    """
    trimmed = pc.replace_substring_regex(cells, f"^(?:{pattern})|(?:{pattern})$", "")
    return pc.split_pattern_regex(trimmed, pattern)


def check_single_ids(table_name: str, column: str, cells: pa.Array) -> None:
    """Raises `TfreqError` if `cells`, the first values of the item column, look like lists of ids.

    This is a heuristic: at least 20% of the distinct cells must have several ids, and titles and
    composite keys such as `shop|7` are accepted.
    """
    if (example := _find_id_list_example(pc.unique(cells.drop_null()))) is not None:
        raise TfreqError(
            f"The item column {column} of {table_name} holds lists, such as {example[:80]!r}, but "
            "a row must have one item id. If they are the displayed items, name the column "
            "impressions, and pass the column of the clicked item as --column item=NAME. "
            "Otherwise write one row for each item."
        )


def _find_id_list_example(cells: pa.Array) -> str | None:
    """Returns an example of the distinct `cells` if they look like lists of ids, and else None.

    They do if over 20% are printed lists such as `[1, 2]`, or if at least 20%, and
    `MIN_LIST_COUNT`, split into interchangeable parts: the same ids occur first and last, or long
    lists have ids of one format. A title or a composite key such as `shop|7` also has separators,
    but its parts have a fixed number or a fixed position.
    """
    is_printed_list = pc.match_substring_regex(cells, PRINTED_LIST_PATTERN)
    if compute_fraction(is_printed_list) > 0.2:
        return str(cells.filter(is_printed_list)[0].as_py())
    pattern = choose_separator_pattern(cells)
    lists = split_ids(cells, pattern)
    lengths = np.asarray(pc.list_value_length(lists))
    is_multiple = lengths > 1
    if is_multiple.sum() < max(MIN_LIST_COUNT, 0.2 * len(cells)):
        return None
    ids = lists.filter(is_multiple).flatten()
    has_digits = compute_fraction(pc.match_substring_regex(ids, r"\d")) > 0.9
    has_fixed_length = lengths.min() == lengths.max()
    if (pattern != PIPE_PATTERN and not has_digits) or (has_fixed_length and lengths[0] < 3):
        return None
    ends = np.cumsum(lengths[is_multiple])
    first_ids = pc.unique(ids.take(ends - lengths[is_multiple]))
    last_ids = pc.unique(ids.take(ends - 1))
    shared_count = pc.sum(pc.is_in(first_ids, last_ids)).as_py()
    is_unordered = shared_count > 0.3 * max(len(first_ids), len(last_ids), MIN_LIST_COUNT)
    # The lists of a large catalog share few ids, but all ids have one format, such as `N123`.
    format_count = count_distinct(pc.replace_substring_regex(ids, r"\d+", "0"))
    is_uniform = format_count == 1 and lengths.mean() > 4
    if is_unordered or is_uniform:
        return str(cells.filter(is_multiple)[0].as_py())
    return None
