"""`--target` and `--value` are read into the log, and survive its cleaning."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import write_csv
from tfreq.data.features import Feature
from tfreq.data.log import IS_TARGET, VALUE, RowRole
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError

pytestmark = pytest.mark.usefixtures("reuse_database")

START = 1_704_067_200
PURCHASE = "event = 'purchase'"


def build_frame(row_count=60, **columns):
    """Returns the log of one user with a new item every hour, and `columns` repeated to fit."""
    frame = pd.DataFrame({"user": "u", "item": [f"i{index}" for index in range(row_count)]})
    frame["time"] = START + 3600 * np.arange(row_count)
    for name, values in columns.items():
        frame[name] = [values[index % len(values)] for index in range(row_count)]
    return frame


def list_features(log):
    return [(feature.name, feature.scope, feature.kind) for feature in log.features]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (PURCHASE, [False, True, False]),
        ("event != 'view'", [False, True, False]),
        ("not (event = 'view')", [False, True, False]),
        ("event is null", [False, False, True]),
    ],
)
def test_blank_cell_is_no_target(target, expected):
    log = load_log(Source(target=target), build_frame(3, event=["view", "purchase", ""]))
    assert log.rows[IS_TARGET].tolist() == expected
    assert list_features(log) == [("event", "event", "categorical")]


@pytest.mark.parametrize(
    ("values", "comparison", "kind"),
    [
        ([1, 2.5, 4, 5], ">= 4", "categorical"),
        ([0, 0, 19.99], "> 0", "numeric"),
        ([0], "> 0", "numeric"),
        (range(100, 160), "in (101, 102)", "categorical"),
        (["a", None], "is not null", "categorical"),
    ],
)
def test_kind_of_event_feature_follows_values_and_operator(values, comparison, kind):
    frame = build_frame(**{"Item Score": values})
    log = load_log(Source(target=f'"item score" {comparison}'), frame)
    assert list_features(log) == [("item_score", "event", kind)]


def test_condition_reads_decimal_commas_unless_they_are_ambiguous():
    log = load_log(Source(target="rating >= 4"), build_frame(3, rating=["4,5", "3,5", "4"]))
    assert log.rows[IS_TARGET].tolist() == [True, False, True]
    with pytest.raises(TfreqError, match="'1,234' in rating is not a number"):
        load_log(Source(target="rating >= 4"), build_frame(3, rating=["1,234"]))


def test_no_column_becomes_a_second_feature():
    frame = build_frame(event=["view", "purchase"], category=["a"], paid=[1.25], due=[1.25, 7.75])
    target = f"{PURCHASE} and category = 'a' and paid < due and user = 'u' and item != 'i1'"
    log = load_log(Source(target=f"{target} and time < '2024-01-01 06:00'"), frame)
    assert np.flatnonzero(log.rows[IS_TARGET]).tolist() == [3, 5]
    assert [feature.name for feature in log.features] == ["category", "event", "paid", "due"]

    features = [Feature("action", "event", column="event"), Feature("paid", "item", column="item")]
    log = load_log(Source(target=f"{PURCHASE} and paid > 0", features=features), frame)
    assert [feature.name for feature in log.features] == ["action", "paid", "event_paid"]


def test_condition_on_label_keeps_skipped_rows_in_history():
    frame = build_frame(clicked=[0, 0, 1])
    log = load_log(Source(target="clicked = 1"), frame)
    assert "label" not in log.rows
    assert log.get_role_mask(RowRole.HISTORY).all()
    assert log.rows[IS_TARGET].tolist() == (frame["clicked"] == 1).tolist()
    assert list_features(log) == [("clicked", "event", "categorical")]


def test_impression_rows_are_an_event_type():
    log = load_log(Source(target="event = 'click'"), build_frame(event=["impression", "click"]))
    assert log.rows[IS_TARGET].tolist() == [False, True] * 30


def test_click_model_keeps_label_and_non_clicks():
    frame = build_frame(clicked=[0, 0, 1], page=["home", "cart"])
    log = load_log(Source(target="clicked = 1", keeps_label=True), frame)
    assert log.rows["label"].tolist() == frame["clicked"].tolist()
    assert log.rows[IS_TARGET].all()
    assert {feature.scope for feature in log.features} == {"event"}
    with pytest.raises(TfreqError, match="combines the label column clicked with other"):
        load_log(Source(target="clicked = 1 and page = 'home'", keeps_label=True), frame)


def test_merged_click_gives_its_impression_the_target_and_value():
    frame = build_frame(4, label=[0, 1], event=["", "purchase", "", ""], price=[None, 5, 2, None])
    frame["item"] = ["a", "a", "b", "b"]
    log = load_log(Source(target=PURCHASE, value="price", row_pairs="merge"), frame)
    assert log.rows[IS_TARGET].tolist() == [True, False]
    assert log.rows[VALUE].tolist() == [5, 2]


def test_untimed_pair_of_rows_is_one_target():
    frame = build_frame(3, event=["view", "purchase", "view"], price=[9, 5, 2])
    frame = frame.drop(columns="time").assign(item=["a", "a", "b"])
    log = load_log(Source(target=PURCHASE, value="price", row_pairs="merge"), frame)
    assert log.get_role_mask(RowRole.TARGET).tolist() == [True, False, True]
    assert log.rows[IS_TARGET].tolist() == [True, False, False]
    np.testing.assert_equal(log.rows[VALUE], [5, np.nan, 2])


def test_first_purchase_is_no_repeat_of_a_view():
    frame = build_frame(4, event=["view", "purchase"]).assign(item="a")
    log = load_log(Source(target=PURCHASE, repeats="first"), frame)
    assert log.rows[IS_TARGET].tolist() == [False, True]


def test_values_may_be_negative_blank_or_have_decimal_commas():
    frame = build_frame(5, age=["-12,5", "", "1.234,5", "N/A", "3"])
    log = load_log(Source(value="Age"), frame)
    np.testing.assert_equal(log.rows[VALUE], [-12.5, np.nan, 1234.5, np.nan, 3])
    assert not log.features


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"value": "price"}, r"line 3, column price: '\$4' is not a number"),
        ({"value": "total"}, "line 2, column total: 'inf' is too large for --value"),
        ({"value": "cost"}, "--value names the column 'cost'.*columns are: user, item"),
        ({"value": "time"}, "time is the time column"),
        ({"target": "event = purchase"}, "--target names the column 'purchase'.*single quotes"),
        ({"target": "purchase"}, "Cannot understand this part of --target"),
        ({"target": "event > 3"}, "'view' in event is not a number, but --target"),
    ],
)
def test_bad_settings_are_rejected(settings, message, tmp_path):
    frame = build_frame(2, event=["view"], price=["3", "$4"], total=["inf"])
    with pytest.raises(TfreqError, match=message):
        load_log(Source(str(write_csv(frame, tmp_path / "log.csv")), **settings))


def test_condition_is_not_evaluated_on_dropped_rows():
    frame = build_frame(3, rating=["5", "unrated", "1"])
    log = load_log(Source(target="rating >= 4", where="rating != 'unrated'"), frame)
    assert log.rows[IS_TARGET].tolist() == [True, False]


def test_copies_in_overlapping_files_are_not_summed(tmp_path):
    frame = build_frame(120, price=[1, 2, 4]).assign(user=np.arange(120) % 7)
    write_csv(frame[:80], tmp_path / "a.csv")
    write_csv(frame[40:], tmp_path / "b.csv")
    log = load_log(Source(str(tmp_path), value="price"))
    assert log.rows[VALUE].sum() == frame["price"].sum()


def test_value_from_item_table_counts_each_line(tmp_path):
    items = write_csv(pd.DataFrame({"item": ["i0", "i1"], "price": [3, 5]}), tmp_path / "items.csv")
    frame = build_frame(3).iloc[[0, 1, 1, 2]]
    log = load_log(Source(value="price", item_table=str(items)), frame)
    np.testing.assert_equal(log.rows[VALUE], [3, 10, np.nan])


def test_fields_of_nested_events_can_be_targets():
    events = [{"aid": index, "ts": START + index, "type": "clicks"} for index in range(3)]
    events[2]["type"] = "orders"
    log = load_log(
        Source(target="type = 'orders'"), pd.DataFrame([{"session": 1, "events": events}])
    )
    assert log.rows[IS_TARGET].tolist() == [False, False, True]
    assert list_features(log) == [("type", "event", "categorical")]
