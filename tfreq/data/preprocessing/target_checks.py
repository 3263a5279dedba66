"""The error for a log in which no row, or no held-out row, meets `Source.target`."""

import collections
from collections.abc import Sequence

import numpy as np

from tfreq.data.examples.splitters import SplitAssignment
from tfreq.data.log import InteractionLog, Split
from tfreq.data.preprocessing.split_summary import SplitSummary
from tfreq.errors import TooFewRowsError

MAX_LISTED_VALUE_COUNT = 10
HELD_OUT_NAMES = {Split.VALID: "validation", Split.TEST: "test"}

# The number of rows with each value, by the name of a feature's column.
type ValueCounts = dict[str, collections.Counter[str]]


def find_splits_without_targets(summary: SplitSummary, splits: Sequence[Split]) -> list[Split]:
    """Returns those of the held-out `splits` that have no sample, if `Source.target` is set."""
    if summary.assignment.target_count is None:
        return []
    return [split for split in splits if not summary.sample_counts[split]]


def count_event_values(log: InteractionLog, assignment: SplitAssignment) -> ValueCounts:
    """Counts the most frequent values of each event feature of `log`. `assignment` is unused.

    The columns of the target condition are among these features.
    """
    value_counts: ValueCounts = {}
    for feature, (values, codes) in log.features.items():
        if feature.scope == "event":
            counts = np.bincount(codes[codes >= 0], minlength=len(values))
            indices = np.argsort(-counts, kind="stable")[: MAX_LISTED_VALUE_COUNT + 1]
            counts_by_value = {values[index].as_py(): int(counts[index]) for index in indices}
            value_counts[feature.column or feature.name] = +collections.Counter(counts_by_value)
    return value_counts


def build_no_targets_error(
    summary: SplitSummary, empty_splits: Sequence[Split], partition_counts: Sequence[ValueCounts]
) -> TooFewRowsError:
    """Builds the error for `empty_splits`, which lists the values of the log's event features.

    Args:
        partition_counts: The result of `count_event_values` for each partition.
    """
    assignment = summary.assignment
    if assignment.target_count:
        names = " or ".join(HELD_OUT_NAMES[split] for split in empty_splits)
        lines = [f"No {names} row meets --target. Use a wider condition or a longer log."]
        lines += assignment.summary
    else:
        lines = ["No row meets --target. Text is compared exactly, with its letter case."]
    for column in partition_counts[0]:
        counts = sum((counts[column] for counts in partition_counts), collections.Counter[str]())
        values = [repr(value) for value, _ in counts.most_common(MAX_LISTED_VALUE_COUNT)]
        if len(counts) > len(values):
            values.append("...")
        lines.append(f"The values of the column {column} are: {', '.join(values) or 'all blank'}")
    return TooFewRowsError("\n".join(lines))
