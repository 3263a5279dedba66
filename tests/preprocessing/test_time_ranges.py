"""Partitions drop the same time outliers as a log in memory."""

import numpy as np
import pytest

from tests.data.test_time_rules import DAY, START, TIME_2099, TIMES, YEAR, build_frame
from tfreq.data.preprocessing.executors import LocalExecutor
from tfreq.data.preprocessing.partitioning import Partitioner
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source


@pytest.mark.parametrize(
    ("extra_times", "dropped_count"),
    [([0, TIME_2099], 2), (START - 60 * DAY * np.arange(1, 9), 0), ([0] * 150, 150)],
    ids=["outliers", "sparse start", "placeholders"],
)
def test_partitions_drop_what_the_whole_log_drops(extra_times, dropped_count, tmp_path):
    frame = build_frame([*TIMES, *extra_times, START + YEAR])
    frame.loc[frame["time"] == 0, "user"] = 999
    frame.to_csv(tmp_path / "log.csv", index=False)
    source = Source(str(tmp_path / "log.csv"))
    log = load_log(source)
    partitioner = Partitioner(LocalExecutor(), source, partitions=4)
    log_metadata, times = partitioner.apply(lambda _, partition: partition.rows["time"])
    assert sorted(np.concatenate(list(times.values()))) == sorted(log.rows["time"])
    assert log_metadata.dropped_row_counts == log.dropped_row_counts
    assert sum(log.dropped_row_counts.values()) == dropped_count + 1
