"""Unknown ids are reported, and ids that are spelled differently from the model's are rejected."""

import functools

import numpy as np
import pandas as pd
import pytest

from tfreq.data.examples.id_coverage import check_id_coverage
from tfreq.data.preprocessing.executors import LocalExecutor
from tfreq.data.preprocessing.partitioned_id_coverage import check_partitioned_id_coverage
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError

START = 1_704_067_200
ROW_COUNT = 2000
END = START + 600 * ROW_COUNT
FEATURES = [{"name": "device", "scope": "request"}]


def generate_log(format_id="{:05}".format, start=START, item_count=200, seed=0):
    """Returns a random log whose item ids are `format_id` of an index."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": rng.integers(100, size=ROW_COUNT),
            "item": [format_id(index) for index in rng.integers(1, item_count, size=ROW_COUNT)],
            "time": start + 600 * np.arange(ROW_COUNT),
            "device": "phone",
        }
    )


def read_frame(frame):
    """Reads `frame` as a log with one request feature."""
    return load_log(Source(features=FEATURES), frame)


@functools.cache
def read_default_log():
    """Reads the log that most tests train on."""
    return read_frame(generate_log())


def check_frame(frame, training_frame=None, **settings):
    """Checks the ids of `frame` against a schema that is fitted on `training_frame`."""
    training_log = read_default_log() if training_frame is None else read_frame(training_frame)
    dataset = Data(**settings).prepare_training(training_log)
    return check_id_coverage(read_frame(frame), dataset.schema, dataset.trained_rows)


def test_training_log_has_no_unknown_items_even_below_min_count():
    coverage = check_frame(generate_log(), min_count=10)
    assert coverage.fractions == {"items": 0, "values": {"device": 0}}


def test_fractions_of_unknown_items_and_values_are_reported():
    later = generate_log("new{}".format, END)
    later["device"] = ["tv", "phone", None, None] * (ROW_COUNT // 4)
    coverage = check_frame(pd.concat([generate_log(), later]))
    assert coverage.fractions["items"] == 0.5
    assert coverage.fractions["values"]["device"] == pytest.approx(1 / 6)
    assert "50.0% of the rows (such as 'new" in coverage.lines[0]


@pytest.mark.parametrize("start", [START, END])
def test_lost_leading_zeros_are_rejected_with_examples(start):
    with pytest.raises(TfreqError, match=r"'(\d+)' for '0+\1'"):
        check_frame(generate_log(int, start))


def test_leading_zeros_lost_by_a_minority_of_ids_are_rejected():
    training_frame = generate_log("{:03}".format, item_count=800)
    with pytest.raises(TfreqError, match="spelled differently"):
        check_frame(training_frame.astype({"item": int}), training_frame)


@pytest.mark.parametrize("format_id", ["SKU-{:05}".format, lambda index: 7919 * index + 10**6])
@pytest.mark.parametrize("dropped_columns", [[], ["time"]])
def test_unknown_ids_in_the_training_period_are_rejected(format_id, dropped_columns):
    frame = generate_log(format_id).drop(columns=dropped_columns)
    with pytest.raises(TfreqError, match=r"'00\d\d\d'"):
        check_frame(frame, generate_log().drop(columns=dropped_columns))


def test_complete_turnover_is_accepted():
    assert check_frame(generate_log("new{}".format, END)).fractions["items"] == 1


def test_turnover_on_the_last_day_of_a_log_of_dates_is_accepted():
    frames = [generate_log("old{}".format), generate_log("new{}".format, END)]
    older, newer = (frame.assign(time=frame["time"] // 86_400 * 86_400) for frame in frames)
    newer.loc[:50, "time"] = older["time"].max()
    assert check_frame(newer, older).fractions["items"] == 1


def test_new_ids_with_another_prefix_are_accepted():
    training_frame = generate_log("old{}".format).drop(columns="time")
    frame = generate_log(lambda index: f"old{index}" if index < 100 else f"new{index}")
    assert check_frame(frame.drop(columns="time"), training_frame).fractions["items"] > 0.4


def test_turnover_without_times_is_accepted():
    frames = [generate_log(format_id).drop(columns="time") for format_id in (str, "n{}".format)]
    assert check_frame(pd.concat(frames), frames[0]).fractions["items"] == 0.5


def test_long_history_before_the_training_period_is_accepted():
    older = [generate_log("old{}".format, START - 10**6 * index) for index in range(2, 60)]
    assert check_frame(pd.concat([*older, generate_log()])).fractions["items"] > 0.98


def test_case_sensitive_new_ids_are_accepted():
    def format_id(index):
        """Returns an id that differs from many others only in case."""
        return "".join("abAB"[index >> shift & 3] for shift in (0, 2, 4, 6))

    later = generate_log(format_id, END, item_count=256)
    assert check_frame(later, generate_log(format_id)).fractions["items"] > 0.1


def test_partitions_give_the_same_report():
    dataset = Data().prepare_training(read_default_log())
    frame = pd.concat([generate_log(), generate_log("new{}".format, END).assign(device="tv")])
    logs = [read_frame(frame[frame["user"] % 2 == index]) for index in range(2)]
    coverage = check_partitioned_id_coverage(
        LocalExecutor(), logs.__getitem__, [0, 1], dataset.schema, dataset.trained_rows
    )
    assert coverage == check_frame(frame)
