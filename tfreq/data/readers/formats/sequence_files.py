"""Reads the text formats of sequential recommendation papers: item sequences and attribute maps."""

import itertools
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tfreq.data.readers.detection.column_names import find_role_column
from tfreq.data.readers.formats import files
from tfreq.data.readers.formats.unpacking import InputFile
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError
from tfreq.utils import storage

_SAMPLED_LINE_COUNT = 20
_DELIMITER_PATTERN = re.compile(r"[,;|\t]")


def is_sequence_file(file: InputFile, source: Source) -> bool:
    """Returns whether `file` is a `.txt` file whose first 20 non-empty lines have no delimiter.

    The delimiters are comma, semicolon, `|` and tab. Such a file is assumed to have one line `user
    item item ...` per user. The result is False if `source.column_names` is set.
    """
    if files.get_format_suffix(file.path) != ".txt" or source.column_names:
        return False
    with storage.fetch_local_copy(str(file.path)) as local_path:
        all_lines = InputFile(file.name, Path(local_path)).iterate_lines()
        lines = list(itertools.islice(filter(str.strip, all_lines), _SAMPLED_LINE_COUNT))
    return bool(lines) and not any(_DELIMITER_PATTERN.search(line.strip()) for line in lines)


def read_sequence_file(file: InputFile, source: Source) -> pa.Table:
    """Reads lines of the form `user item item ...` as one (`user`, `item`) row per event.

    Raises:
        TfreqError: If the first line is a header, or if a user has several lines while the lines
            average more than one item.
    """
    file.check_size()
    lines = [line.strip() for line in file.iterate_lines() if line.strip()]
    first_tokens = lines[0].split()
    if all(
        find_role_column(first_tokens, role, source.configured_columns) for role in ("user", "item")
    ):
        raise TfreqError(
            f"{file.name} has a header with spaces between its columns. Use commas or tabs."
        )
    tokens = pc.utf8_split_whitespace(pa.array(lines, pa.string()))
    users = pc.list_element(tokens, 0)
    item_lists = pc.list_slice(tokens, 1)
    items = item_lists.flatten()
    if len(pc.unique(users)) < len(users) and len(items) > len(users):
        raise TfreqError(
            f"{file.name} has a user on several lines, but a .txt file with spaces must have one "
            "line for each user: user item item ... If each line is an event, separate the columns "
            "with commas or tabs, and add a header."
        )
    return pa.table({"user": users.take(pc.list_parent_indices(item_lists)), "item": items})


def is_attribute_map(file: InputFile) -> bool:
    """Returns whether `file` has the name of an S3-Rec attribute map, `*item2attributes.json`."""
    return files.strip_compression_suffix(file.path).name.lower().endswith("item2attributes.json")


def read_attribute_map(file: InputFile) -> pa.Table:
    """Reads S3-Rec's `{"item": [attribute, ...], ...}` as the columns `item` and `tags`.

    Each item's tags are deduplicated. Another JSON structure raises `TfreqError`.
    """
    file.check_size()
    with file.open_text() as text:
        # Pairs preserve an item that occurs twice, and strings preserve the exact form of an id.
        pairs = json.load(text, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    if not isinstance(pairs, tuple) or not all(_is_string_list(tags) for _, tags in pairs):
        raise TfreqError(f'{file.name} must map each item to a list, as in {{"7": [1, 2]}}.')
    items = pa.array([item for item, _ in pairs], pa.string())
    unique_tags = pa.array([list(dict.fromkeys(tags)) for _, tags in pairs], pa.list_(pa.string()))
    return pa.table({"item": items, "tags": unique_tags})


def _is_string_list(value: object) -> bool:
    """Returns whether `value` is a list that contains only strings."""
    return isinstance(value, list) and all(isinstance(element, str) for element in value)
