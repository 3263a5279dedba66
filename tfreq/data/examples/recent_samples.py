"""Samples around the start of the test period, which are selected without reading any label."""

import numpy as np

from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.samples import Samples
from tfreq.data.examples.splitters import SplitAssignment
from tfreq.data.log import Split


def build_recent_samples(
    encoded: EncodedLog, assignment: SplitAssignment, test_start_time: float | None
) -> Samples | None:
    """Builds a sample for each event from `test_start_time` on, and each user's last earlier one.

    The test split has only targets. These samples also give the requests that no target follows,
    and the features that each user had at the start of the test period.

    Returns:
        None without timestamps or test rows, and if a training or validation row is not older than
        `test_start_time`.
    """
    if test_start_time is None or not encoded.events.has_request_time:
        return None
    rows = encoded.log.rows
    in_test_period = rows["time"] >= test_start_time
    if np.isin(assignment.splits[in_test_period], [Split.TRAIN, Split.VALID]).any():
        return None
    earlier_rows = np.flatnonzero(encoded.is_event & ~in_test_period)
    is_last_of_user = np.diff(rows["user"][earlier_rows], append=-1) != 0
    row_mask = encoded.is_event & in_test_period
    row_mask[earlier_rows[is_last_of_user]] = True
    return encoded.build_samples(row_mask)
