"""The file with a stage's totals over all partitions, and the names of its arrays in format 1."""

import dataclasses
import itertools

import numpy as np

from tfreq.data.array_files import read_arrays, write_arrays
from tfreq.data.examples.trained_rows import TrainedRows

TOTALS_FILE = "totals.arrays"

# The names of the totals of each item.
POPULARITY = "sum popularity"
VOCABULARY_ROWS = "sum in_training"
IMPRESSIONS = "sum shown"
CLICKS = "sum clicked"
ALL_ROWS = "sum in_log"
_ITEM_TOTAL_PREFIX = "sum "

_COUNT_TABLE = "counters {}"
_ROW_HASHES = "keys"
_VALIDATED_ROW_HASHES = "validated keys"


def format_recent_total_name(half_life: float) -> str:
    """Returns the stored array name of the time-decayed item counts for `half_life`."""
    return f"sum recent {half_life}"


@dataclasses.dataclass(frozen=True)
class StageTotals:
    """The arrays that describe all partitions of a stage.

    Attributes:
        item_totals: `[item indices]`, by one of the names above.
        count_tables: The snapshot of the count features, for each count key.
        trained_rows: The file has only its row hashes, and the manifest has the rest.
    """

    item_totals: dict[str, np.ndarray]
    count_tables: list[np.ndarray]
    trained_rows: TrainedRows


def write_totals(path: str, totals: StageTotals) -> int:
    """Writes the per-item counts, the count feature tables and the trained rows' hashes to `path`.

    Returns the file's checksum. Count features are past impression and click counts by item or
    feature value.
    """
    arrays = dict(totals.item_totals)
    for index, table in enumerate(totals.count_tables):
        arrays[_COUNT_TABLE.format(index)] = table
    rows = totals.trained_rows
    if rows.row_hashes is not None:
        arrays[_ROW_HASHES] = rows.row_hashes
    if rows.with_validation and rows.with_validation.row_hashes is not None:
        arrays[_VALIDATED_ROW_HASHES] = rows.with_validation.row_hashes
    return write_arrays(path, arrays)


def read_totals(path: str, trained_rows: TrainedRows) -> StageTotals:
    """Reads the per-item counts, the count feature tables and the trained rows' hashes at `path`.

    `trained_rows` comes from the manifest, which stores no hashes. The result has a copy with them.
    Count features are past impression and click counts by item or feature value.
    """
    arrays, _ = read_arrays(path)
    item_totals = {
        name: array.astype("float32" if "recent" in name else "int64")
        for name, array in arrays.items()
        if name.startswith(_ITEM_TOTAL_PREFIX)
    }
    table_names = map(_COUNT_TABLE.format, itertools.count())
    count_tables = [arrays[name] for name in itertools.takewhile(arrays.__contains__, table_names)]
    with_validation = trained_rows.with_validation
    if with_validation:
        row_hashes = arrays.get(_VALIDATED_ROW_HASHES)
        with_validation = dataclasses.replace(with_validation, row_hashes=row_hashes)
    trained_rows = dataclasses.replace(
        trained_rows, row_hashes=arrays.get(_ROW_HASHES), with_validation=with_validation
    )
    return StageTotals(item_totals, count_tables, trained_rows)
