"""An ambiguous user, time or label column is an error, and an unambiguous one is not."""

import shlex

import numpy as np
import pandas as pd
import pytest

from tfreq import TfreqError
from tfreq.data.preprocessing.executors import LocalExecutor
from tfreq.data.preprocessing.partitioning import Partitioner
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.reading import adapt_source_to_candidates
from tfreq.data.readers.source import Source

pytestmark = pytest.mark.usefixtures("reuse_database")

START_TIMESTAMP = 1_704_067_200
SECONDS_PER_DAY = 86_400
ROW_COUNT = 600
RNG = np.random.default_rng(0)
USERS = RNG.integers(40, size=ROW_COUNT)
ITEMS = RNG.integers(50, size=ROW_COUNT)
LABELS = RNG.integers(2, size=ROW_COUNT)
NOISE = RNG.integers(1, 4000, size=ROW_COUNT)
TIMESTAMPS = START_TIMESTAMP + 3001 * np.arange(ROW_COUNT)
IDS = pd.DataFrame({"user_id": USERS, "item_id": ITEMS})
LOG = IDS.assign(timestamp=TIMESTAMPS)


def format_times(timestamps):
    """Formats Unix `timestamps` as UTC dates with times."""
    return pd.to_datetime(timestamps, unit="s").strftime("%Y-%m-%d %H:%M:%S")


EVENT_TIMES = format_times(TIMESTAMPS)
SIGNUP_TIMES = format_times(START_TIMESTAMP - 86_000 * USERS)
RELEASE_TIMES = format_times(START_TIMESTAMP - 86_000 * ITEMS)
LATER_TIMES = format_times(TIMESTAMPS + 3 * SECONDS_PER_DAY + 100 * NOISE)


def read_frame(frame, **settings):
    """Loads `frame` as a log, with the `Source` `settings`."""
    return load_log(Source(**settings), frame)


def get_error_message(frame):
    """Returns the message of the error that loading `frame` must raise."""
    with pytest.raises(TfreqError) as error:
        read_frame(frame)
    return str(error.value)


def build_sparse_user_frame(filled_column, blank):
    """Returns a log whose `user_id` is `blank` for half of the users, beside `filled_column`."""
    user_ids = [str(user) if user % 2 else blank for user in USERS]
    return LOG.assign(user_id=user_ids, **{filled_column: USERS})


@pytest.mark.parametrize(
    ("name", "blank"),
    [
        ("user_pseudo_id", "(not set)"),
        ("anonymousId", None),
        ("session_id", "(not set)"),
        ("device_id", None),
    ],
)
def test_sparse_user_column_beside_a_filled_one_is_an_error(name, blank):
    message = get_error_message(build_sparse_user_frame(name, blank))
    assert f"are user_id, {name}. Pass --column user={name}" in message


def test_column_setting_or_filter_resolves_a_sparse_user_column():
    frame = build_sparse_user_frame("session_id", "(not set)")
    assert len(read_frame(frame, columns={"user": "session_id"})) == ROW_COUNT
    assert len(read_frame(frame, columns={"user": "user_id"})) == np.sum(USERS % 2)
    assert len(read_frame(frame, where="user_id like '%1'")) == np.sum(USERS % 10 == 1)


def test_user_columns_that_group_rows_differently_are_an_error():
    assert "user_id and customer_id" in get_error_message(LOG.assign(customer_id=NOISE % 30))
    frame = LOG.rename(columns={"user_id": "customer_id"}).assign(uid=np.arange(ROW_COUNT))
    assert "uid and customer_id" in get_error_message(frame)


def test_file_without_the_user_column_of_the_others_is_an_error(tmp_path):
    LOG.assign(session_id=NOISE).to_csv(tmp_path / "a.csv", index=False)
    LOG.rename(columns={"user_id": "session_id"}).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(TfreqError, match="--column user=session_id"):
        load_log(Source(str(tmp_path)))


@pytest.mark.parametrize(
    "columns",
    [
        {"created_at": SIGNUP_TIMES, "purchased_at": EVENT_TIMES},
        {"created_at": SIGNUP_TIMES, "paid_at": EVENT_TIMES},
        {"created_at": RELEASE_TIMES, "when": TIMESTAMPS * 1000},
        {"created_at": LATER_TIMES, "viewed_at": EVENT_TIMES},
        {"date": SIGNUP_TIMES.str[:10], "bought_on": EVENT_TIMES.str[:10]},
        {"created_at": format_times(START_TIMESTAMP - USERS), "viewed_at": START_TIMESTAMP + NOISE},
        {"timestamp": START_TIMESTAMP - 9 * SECONDS_PER_DAY, "event_at": EVENT_TIMES},
        {"time": NOISE, "viewed_at": EVENT_TIMES},
        {"time": NOISE, "end_time": EVENT_TIMES},
        {"timestamp": NOISE / 7, "watched": EVENT_TIMES},
        {"timestamp": LATER_TIMES, "event_time": EVENT_TIMES},
    ],
    ids=" ".join,
)
def test_time_column_beside_a_better_one_is_an_error(columns):
    default_name, other_name = columns
    frame = IDS.assign(**columns)
    assert f"times in {default_name} and in {other_name}" in get_error_message(frame)


def test_column_setting_resolves_conflicting_time_columns():
    frame = IDS.assign(created_at=SIGNUP_TIMES, purchased_at=EVENT_TIMES)
    log = read_frame(frame, columns={"time": "purchased_at"})
    assert sorted(log.rows["time"]) == list(TIMESTAMPS)


@pytest.mark.parametrize(
    "columns",
    [
        {"timestamp": TIMESTAMPS, "created_at": SIGNUP_TIMES, "release_date": RELEASE_TIMES},
        {"timestamp": TIMESTAMPS, "event_date": RELEASE_TIMES},
        {"created_at": EVENT_TIMES, "updated_at": LATER_TIMES, "shipped_at": LATER_TIMES},
        {"created_at": EVENT_TIMES, "viewed_at": format_times(TIMESTAMPS - 5)},
        {"created_at": EVENT_TIMES, "purchased_at": LATER_TIMES.where(NOISE % 3 > 0)},
        {"created_at": EVENT_TIMES, "order_estimated_date": LATER_TIMES},
        {"time": TIMESTAMPS, "order_id": 10**9 + NOISE, "impression_number": 10**9 + NOISE},
        {"timestamp": TIMESTAMPS, "account_id": ITEMS // 3},
        {"time": np.arange(ROW_COUNT), "member_from": SIGNUP_TIMES},
        {"time": np.arange(ROW_COUNT), "viewed_at": EVENT_TIMES},
        {"time": TIMESTAMPS / SECONDS_PER_DAY + 25_569, "paid_at": LATER_TIMES},
        {"timestamp": TIMESTAMPS, "session_id": NOISE, "visitor_id": NOISE % 30},
        {"timestamp": TIMESTAMPS, "customer_id": USERS + 1000, "account_id": USERS // 4},
        {"timestamp": TIMESTAMPS, "is_mobile": LABELS, "purchased": LABELS, "clicks": NOISE},
        {"timestamp": TIMESTAMPS, "target": ITEMS, "rating": NOISE % 6},
        {"timestamp": TIMESTAMPS, "event": np.array(["view", "click", "purchase"])[NOISE % 3]},
        {"timestamp": TIMESTAMPS, "type": np.array(["movie", "show"])[LABELS]},
        {"timestamp": TIMESTAMPS, "is_click": LABELS, "target": 1 - LABELS, "label": LABELS},
    ],
    ids=" ".join,
)
def test_unambiguous_columns_are_read(columns):
    log = read_frame(IDS.assign(**columns))
    assert len(log) == ROW_COUNT
    assert f"user=user_id, item=item_id, time={next(iter(columns))}" in log.notes[0]


def test_few_blank_users_beside_a_session_id_are_dropped():
    frame = LOG.assign(user_id=LOG["user_id"].where(NOISE % 20 > 0), session_id=NOISE)
    assert read_frame(frame).dropped_row_counts == {"without a user": np.sum(NOISE % 20 == 0)}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("clicks", (0, 1)),
        ("target", (0.0, 1.0)),
        ("Was Clicked", ("no", "yes")),
        ("y", (-1, 1)),
        ("converted", (False, True)),
        ("click_flag", (None, 1)),
        ("event_type", ("impression", "click")),
        ("action", ("Shown", "Clicked")),
        ("status", ("skipped", "clicked")),
        ("link_clicked", (0, 1)),
        ("what", ("IMPRESSION", "CLICK")),
    ],
)
def test_unrecognized_label_column_is_an_error_whose_option_works(name, values):
    frame = LOG.assign(**{name: [values[label] for label in LABELS]})
    assert f"--column {shlex.quote(f'label={name}')}" in get_error_message(frame)
    assert read_frame(frame, columns={"label": name}).rows["label"].sum() == LABELS.sum()


def test_empty_label_setting_ignores_an_outcome_column():
    assert len(read_frame(LOG.assign(clicks=LABELS), columns={"label": None})) == ROW_COUNT


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("clicks", (0, 1, 2)),
        ("event_name", ("view_item_list", "select_item", "purchase")),
        ("Event Type", ("impression", "click", "purchase")),
    ],
)
def test_suggested_where_condition_removes_the_non_clicks(name, values):
    frame = LOG.assign(**{name: [values[index] for index in NOISE % 3]})
    arguments = shlex.split(get_error_message(frame).rpartition("--where")[2])
    condition = arguments[0].removesuffix(".")
    assert len(read_frame(frame, where=condition)) == np.sum(NOISE % 3 > 0)


def test_label_columns_that_disagree_are_an_error():
    message = get_error_message(LOG.assign(label=LABELS, clicked=NOISE % 2))
    assert "--column label=label or --column label=clicked" in message


def test_non_clicks_after_the_first_rows_are_an_error_also_in_partitions(tmp_path):
    frame = pd.concat([LOG] * 12).assign(event_type=["click"] * 6000 + ["impression"] * 1200)
    frame.to_parquet(tmp_path / "log.parquet", index=False)
    source = Source(str(tmp_path / "log.parquet"))
    with pytest.raises(TfreqError, match=r"1,200 of 7,200 rows.*--column label=event_type"):
        load_log(source)
    with pytest.raises(TfreqError, match=r"1,200 of 7,200 rows.*--column label=event_type"):
        Partitioner(LocalExecutor(), source, partitions=2).apply(lambda _, log: len(log))


def test_candidates_need_no_label(tmp_path):
    LOG.assign(event_type="impression").to_csv(tmp_path / "candidates.csv", index=False)
    source = adapt_source_to_candidates(Source(str(tmp_path / "candidates.csv")))
    assert len(load_log(source, keep_all_rows=True)) == ROW_COUNT
