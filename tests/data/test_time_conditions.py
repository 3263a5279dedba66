"""`--where` compares times as times, in whichever form a column has them."""

import numpy as np
import pandas as pd
import pytest

from tests.data.test_time_rules import DAY, START, TIMES, build_frame, format_times, read_times
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError

pytestmark = pytest.mark.usefixtures("reuse_database")

TIME_COLUMNS = {
    "seconds": TIMES,
    "mixed units": TIMES * np.where(TIMES % 7, 1000, 1),
    "day numbers": TIMES / DAY + 25_569,
    "packed": format_times(TIMES, "%Y%m%d%H%M%S"),
    "ISO": format_times(TIMES, "%Y-%m-%dT%H:%M:%S"),
    "dotted": format_times(TIMES, "%d.%m.%Y %H:%M"),
    "zoned": format_times(TIMES, "%F %T %z", "America/New_York"),
    "timestamps": pd.to_datetime(TIMES, unit="s", utc=True).tz_convert("Asia/Tokyo"),
}


@pytest.mark.parametrize("times", TIME_COLUMNS.values(), ids=TIME_COLUMNS)
def test_where_compares_times(times):
    where = (
        "time < '2024-01-05' or time between '2024-01-10 01:00+01:00' and '20240111' "
        f"or time in ('15.01.2024', '2024-01-16') or time >= {START + 27 * DAY}"
    )
    days = (TIMES - START) / DAY
    is_kept = (days < 4) | ((days >= 9) & (days <= 10)) | np.isin(days, [14, 15]) | (days >= 27)
    assert read_times(times, where=where) == list(TIMES[is_kept])


def test_where_compares_other_date_columns():
    frame = build_frame(TIMES).assign(shipped=TIME_COLUMNS["dotted"][::-1], version="1.2.10")
    source = Source(columns={"time": "time"}, where="shipped < '2024-01-05' and version = '1.2.10'")
    assert len(load_log(source, frame)) == 4 * 72
    assert len(load_log(Source(columns={"time": "time"}, where="shipped > time"), frame)) == 1000


def test_where_reads_a_constant_in_the_format_of_the_column():
    assert len(read_times(TIME_COLUMNS["dotted"], where="time < '05.01.2024'")) == 4 * 72
    assert len(read_times(np.arange(2000), where="time < '300'")) == 300


@pytest.mark.parametrize(
    ("times", "where", "message"),
    [
        (TIMES, "time < '05.01.2024'", "could be day first or month first"),
        (TIMES, "time < 'yesterday'", "value that is no time"),
        (TIMES, "time < '2024-13-01'", "is not a time"),
        (np.arange(2000), "time < '2024-01-05'", "holds counters"),
    ],
)
def test_where_rejects_an_unusable_time(times, where, message):
    with pytest.raises(TfreqError, match=message):
        read_times(times, where=where)
