"""A row with a distant time changes no other user's inputs, and not the default `now`."""

import numpy as np
import pytest

from tests.data.test_time_rules import TIME_1900, TIME_2099, TIMES, build_frame
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.schema_fitting import fit_schema
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.data.time_range import TimeHistogram, find_time_range
from tfreq.errors import TfreqError
from tfreq.features.offline_count_inputs import OfflineCountInputBuilder
from tfreq.workflows.prediction_time import choose_now


def build_count_inputs(times):
    """Returns the count inputs of the first `len(TIMES)` rows. Any others belong to one user."""
    frame = build_frame(times)
    frame["item"] %= 7
    frame["label"] = frame.index % 2
    frame.loc[len(TIMES) :, "user"] = 99
    log = load_log(Source(), frame, keep_all_rows=True)
    encoded = EncodedLog.from_log(log, fit_schema(log, np.ones(len(log), dtype=bool), 1))
    time_range = find_time_range(TimeHistogram.from_times(log.rows["time"]))
    counting = OfflineCountInputBuilder(
        encoded.schema, encoded.impressions, TIMES[-1], True, time_range
    )
    inputs = counting.build_inputs(encoded.build_samples(log.rows["row"] < len(TIMES)))
    inputs["ages"] *= inputs["impressions"][..., 0] > 0
    return inputs


def test_outliers_do_not_change_count_inputs_of_other_users():
    expected = build_count_inputs(TIMES)
    actual = build_count_inputs([*TIMES, TIME_1900, TIME_2099])
    assert expected["ages"].max() == TIMES[1950] - TIMES[0]
    for name in "ages", "live", "staleness":
        np.testing.assert_array_equal(actual[name], expected[name])


def test_now_defaults_to_one_step_after_the_log_and_may_not_precede_it():
    assert choose_now(None, end_time=1000, previous_time=900) == 1100
    assert choose_now(None, end_time=1000, previous_time=-np.inf) == 1000
    assert choose_now(1000, end_time=1000, previous_time=900) == 1000
    with pytest.raises(TfreqError, match="`now` is 500, which is before the end of the log"):
        choose_now(500, end_time=1000, previous_time=900)
