"""Hive partitions: directories such as `date=2024-01-31` below `--data`, as constant columns."""

import dataclasses
import re
import urllib.parse
from pathlib import Path

from tfreq.data.readers.tables import Table, quote_identifier, quote_literal

NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
# The lookbehinds exclude an archive or a workbook with "=" in its name.
PARTITION_PATTERN = re.compile(r"([^=]+)=([^=]*)(?<!\.zip|\.xls|\.ods)(?<!\.xls[xm])", re.I)


def parse_partitions(directory: Path, root: Path) -> dict[str, str | None]:
    """Parses the Hive partitions (`key=value` directory names) between `root` and `directory`.

    Returns:
        The value of each key, with None for Hive's null. It is empty if `directory` is outside
        `root`.
    """
    if not directory.is_relative_to(root):
        return {}
    matches = filter(None, map(PARTITION_PATTERN.fullmatch, directory.relative_to(root).parts))
    return {
        urllib.parse.unquote(key): None if value == NULL_VALUE else urllib.parse.unquote(value)
        for key, value in (match.groups() for match in matches)
    }


def add_partition_columns(table: Table, partitions: dict[str, str | None]) -> Table:
    """Returns `table` with a constant text column for each Hive partition key in `partitions`.

    It replaces an existing column of the same name, in any letter case.
    """
    if not partitions:
        return table
    expressions = {name.lower(): quote_identifier(name) for name in table.columns}
    column_names = {name.lower(): name for name in [*partitions, *table.columns]}
    for key, value in partitions.items():
        constant = "null" if value is None else quote_literal(value)
        expressions[key.lower()] = (
            f"{constant}::varchar as {quote_identifier(column_names[key.lower()])}"
        )
    relation = table.relation.project(", ".join(expressions.values()))
    return dataclasses.replace(table, relation=relation)
