"""Only targets are held out, and the other rows of those periods never reach training."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import write_csv
from tests.preprocessing.cases import load_dataset
from tests.preprocessing.test_prepared_data import assert_same_dataset
from tfreq.data.examples.splitters import DateCut, LeaveOneOut, TimeSplit
from tfreq.data.log import IS_TARGET, Split
from tfreq.data.preprocessing.manifest import REFIT
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError, TooFewRowsError
from tfreq.utils.ids import NUM_RESERVED_IDS
from tfreq.workflows import prepare
from tfreq.workflows.data_source import should_refit_on_all_rows
from tfreq.workflows.options import build_config

START = 1_704_067_200
PURCHASE = "event = 'purchase'"
BASKET_ITEM = ["user", "time", "item"]


def generate_shop_log(row_count=1500):
    """Returns a log with baskets, duplicate lines, returns and blank prices."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"user": rng.integers(12, size=row_count)})
    frame["time"] = START + 86_400 * rng.integers(40, size=row_count)
    frame["item"] = [f"i{index}" for index in rng.integers(8, size=row_count)]
    frame["event"] = rng.choice(["view", "cart", "purchase"], row_count)
    frame["coupon"] = rng.choice(["a", "b"], row_count)
    frame["price"] = rng.choice([-2, 1, 4, 8, np.nan], row_count)
    return frame


def read_shop_log(frame, **settings):
    features = [{"name": "coupon", "scope": "event"}]
    return load_log(Source(target=PURCHASE, value="price", features=features, **settings), frame)


def list_samples(dataset, log, split):
    """Returns the samples of `split` as a frame with the raw ids."""
    samples = dataset.splits[split]
    columns = {
        "user": log.users.take(samples.user).cast("int64"),
        "item": dataset.schema.catalog.ids.take(samples.target - NUM_RESERVED_IDS),
        "is_target": samples.is_target,
        "price": samples.value,
    }
    return pd.DataFrame({name: np.asarray(column) for name, column in columns.items()})


@pytest.mark.parametrize("repeats", ["collapse", "keep"])
def test_each_purchase_is_one_sample_with_the_sum_of_its_lines(repeats):
    frame = generate_shop_log()
    log = read_shop_log(frame, repeats=repeats)
    dataset = Data().prepare_training(log, clicks_only=True)
    samples = pd.concat([list_samples(dataset, log, split) for split in dataset.splits])
    purchases = frame[frame["event"] == "purchase"]
    expected = purchases.groupby(BASKET_ITEM, as_index=False)["price"].sum(min_count=1)
    names = ["user", "item", "price"]
    np.testing.assert_equal(
        samples[samples["is_target"]].sort_values(names)[names].to_numpy().tolist(),
        expected.sort_values(names)[names].to_numpy().tolist(),
    )
    assert f"{len(expected):,} rows are targets" in dataset.summary
    events = dataset.events
    assert np.nansum(events.values) == frame["price"].sum()
    assert np.nansum(events.values[events.is_target]) == purchases["price"].sum()


@pytest.mark.parametrize("clicks_only", [True, False])
@pytest.mark.parametrize("splitter", [TimeSplit(), LeaveOneOut(), DateCut("2024-02-01", 99, 99)])
def test_training_reads_nothing_after_the_first_held_out_target(splitter, clicks_only):
    log = read_shop_log(generate_shop_log())
    dataset = Data(splitter).prepare_training(log, clicks_only)
    validation = dataset.splits[Split.VALID]
    assert validation.is_target.all()
    assert dataset.splits[Split.TEST].is_target.all()
    assert dataset.splits[Split.TRAIN].is_target.all() != clicks_only

    is_held_out = np.zeros(len(log), dtype=bool)
    for user, end in zip(validation.user, validation.end, strict=True):
        is_held_out[end : dataset.events_end[user]] = True
    assert np.any(is_held_out & ~log.rows[IS_TARGET])
    assert not dataset.train_event_mask[is_held_out].any()
    assert not is_held_out[dataset.splits[Split.TRAIN].end].any()
    assert not dataset.trained_rows.compute_trained_mask(log)[
        is_held_out & ~log.rows[IS_TARGET]
    ].any()
    assert dataset.popularity.sum() == dataset.train_event_mask.sum()


def test_periods_do_not_depend_on_the_target():
    frame = generate_shop_log()
    frame = frame[(frame["event"] != "purchase") | (frame["time"] > START + 20 * 86_400)]
    summaries = [
        Data().prepare_training(load_log(source, frame), clicks_only=True).summary
        for source in (Source(), Source(target=PURCHASE))
    ]
    plain, targeted = ([line for line in lines if "by time" in line] for lines in summaries)
    assert len(plain) == 1
    assert targeted == plain


def test_leave_one_out_holds_out_the_last_two_purchases():
    frame = pd.DataFrame({"user": [1] * 6 + [2] * 2, "item": list("fbdcaegh")})
    frame["event"] = ["view", "purchase", "view", "purchase", "view", "view", "view", "purchase"]
    log = read_shop_log(frame.assign(price=1, coupon="a"))
    dataset = Data().prepare_training(log, clicks_only=True)
    items = ["".join(list_samples(dataset, log, split)["item"]) for split in dataset.splits]
    assert items == ["fgh", "b", "c"]
    assert dataset.train_event_mask.tolist() == [True] + [False] * 5 + [True] * 2

    refit = Data().prepare_refit(log, True, dataset.schema, dataset.trained_rows, all_rows=False)
    assert "".join(list_samples(refit, log, Split.TRAIN)["item"]) == "bdcae"


def test_predefined_test_file_scores_only_targets(tmp_path):
    frame = generate_shop_log().drop_duplicates(BASKET_ITEM)
    is_test = frame["time"] >= START + 35 * 86_400
    write_csv(frame[~is_test], tmp_path / "train.csv")
    write_csv(frame[is_test], tmp_path / "test.csv")
    log = read_shop_log(None, path=str(tmp_path))
    dataset = Data().prepare_training(log, clicks_only=True)
    assert len(dataset.splits[Split.TEST]) == np.sum(is_test & (frame["event"] == "purchase"))
    assert not dataset.train_event_mask[log.rows["part"] > Split.TRAIN].any()


def test_newer_log_hides_all_its_new_rows_from_the_counts():
    frame = generate_shop_log()
    end_time = START + 30 * 86_400
    trained = Data().prepare_training(read_shop_log(frame[frame["time"] <= end_time]), True)
    dataset = Data().prepare_test(read_shop_log(frame), True, trained.schema, trained.trained_rows)
    assert dataset.splits[Split.TEST].is_target.all()
    np.testing.assert_equal(dataset.train_event_mask, dataset.events.times <= end_time)


def test_purchase_of_a_viewed_item_is_a_repeat():
    frame = pd.DataFrame({"user": 1, "time": START + 60 * np.arange(400)})
    frame["item"] = np.arange(400) - (np.arange(400) % 40 == 39)
    frame["event"] = np.where(frame["item"].duplicated(), "purchase", "view")
    fractions = [
        Data().prepare_training(load_log(Source(target=target), frame), True).repeat_fraction
        for target in (None, PURCHASE)
    ]
    assert fractions == pytest.approx([1 / 40, 1])


def test_missing_targets_are_reported_with_the_values_of_the_column(tmp_path):
    frame = generate_shop_log()
    path = write_csv(frame, tmp_path / "log.csv")
    with pytest.raises(
        TooFewRowsError, match=r"No row meets (?s:.*)column event are: .*'purchase'"
    ):
        prepare(path, "next_item", tmp_path / "data", target="event = 'buy'", partitions=2)
    frame.loc[frame["time"] > START + 20 * 86_400, "event"] = "view"
    with pytest.raises(TooFewRowsError, match="No validation or test row meets --target"):
        Data().prepare_training(read_shop_log(frame), clicks_only=True)


def test_prepared_data_matches_the_log_in_memory(tmp_path):
    path = write_csv(generate_shop_log(), tmp_path / "log.csv")
    options = {"target": f"{PURCHASE} and coupon in ('a', 'b')", "value": "price", "horizon": "2d"}
    directory = tmp_path / "data"
    prepare(path, "next_item", directory, partitions=2, quiet=True, **options)
    config = build_config(path, "next_item", **options)
    log = load_log(config.source)
    expected = config.data.prepare_training(log, clicks_only=True)
    dataset = load_dataset(directory)
    assert_same_dataset(dataset, expected)
    assert dataset.summary == expected.summary
    expected_refit = config.data.prepare_refit(
        log, True, expected.schema, expected.trained_rows, should_refit_on_all_rows(config)
    )
    assert_same_dataset(load_dataset(directory, REFIT), expected_refit)

    assert build_config(directory, "next_item").fingerprint == config.fingerprint
    assert build_config(directory, "next_item", horizon="1d").task_settings.horizon == "1d"
    with pytest.raises(TfreqError, match=r"prepared with Source\.value = 'price', and not 'cost'"):
        build_config(directory, "next_item", value="cost")
