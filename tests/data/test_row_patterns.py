"""No row leaks its outcome: paired rows, logs sorted by item id, and placeholder users."""

import functools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.log import RowRole
from tfreq.data.preprocessing.executors import LocalExecutor
from tfreq.data.preprocessing.partitioning import Partitioner
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.data.vocabulary import lookup_ids
from tfreq.errors import TfreqError
from tfreq.utils.ids import NUM_RESERVED_IDS

pytestmark = pytest.mark.usefixtures("reuse_database")

START_TIME = 1_704_067_200
DAY = 86_400


def generate_impressions(user_count=200, item_count=300, row_count=4000, click_rate=0.15):
    """Generates random labeled impressions, five minutes apart."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": rng.integers(user_count, size=row_count).astype(str),
            "item": rng.integers(item_count, size=row_count).astype(str),
            "time": START_TIME + 300 * np.arange(row_count),
            "label": (rng.random(row_count) < click_rate).astype(int),
        }
    )


def write_clicks_as_rows(impressions, min_delay=1, max_delay=20):
    """Returns the `impressions` with label 0, and a second row for each click after a delay."""
    clicks = impressions[impressions["label"] == 1].copy()
    delays = np.random.default_rng(1).integers(min_delay, max_delay + 1, size=len(clicks))
    clicks["time"] += delays
    rows = pd.concat([impressions.assign(label=0), clicks])
    return rows.sort_values("time", kind="stable", ignore_index=True)


def drop_repeated_impressions(impressions):
    """Returns only the first impression of each user and item."""
    return impressions.drop_duplicates(["user", "item"], ignore_index=True)


def load_frame(frame, numbered=False, **settings):
    """Loads `frame` as a log, with the `Source` `settings`."""
    return load_log(Source(**settings), frame, keep_all_rows=numbered)


def convert_to_frame(log):
    """Returns the rows of `log` as a data frame, with decoded ids and features."""
    columns = {name: array for name, array in log.rows.items() if name not in ("user", "item")}
    columns["user"] = log.users.take(log.rows["user"]).to_pylist()
    columns["item"] = log.items.take(log.rows["item"]).to_pylist()
    for feature, (values, codes) in log.features.items():
        columns[feature.name] = np.array([*values.to_pylist(), None])[codes]
    return pd.DataFrame(columns)


def assert_same_rows(log, expected_log):
    """Asserts that both logs have the same rows in the same order."""
    pd.testing.assert_frame_equal(convert_to_frame(log), convert_to_frame(expected_log))


@functools.cache
def load_distinct_impressions():
    """Returns the log of the default impressions, with each pair of user and item only once."""
    return load_frame(drop_repeated_impressions(generate_impressions()))


def get_pattern(log):
    """Returns the pattern of row pairs that was detected in `log`."""
    return log.decisions["row_pairs"]


def load_partitions(frame, directory, partition_count=4, **settings):
    """Writes `frame` into `directory`, and returns the log of each partition."""
    frame.to_csv(directory / "log.csv", index=False)
    source = Source(str(directory / "log.csv"), **settings)
    partitioner = Partitioner(LocalExecutor(), source, partition_count)
    return list(partitioner.apply(lambda _, log: log)[1].values())


def assert_partitions_match(partitions, expected_log):
    """Asserts that `partitions` together have the rows of `expected_log`, in any order."""
    actual = pd.concat(map(convert_to_frame, partitions))
    expected = convert_to_frame(expected_log)
    names = list(expected.columns)
    pd.testing.assert_frame_equal(
        actual.sort_values(names, ignore_index=True), expected.sort_values(names, ignore_index=True)
    )


@pytest.mark.parametrize(
    "delays", [(0, 0), (-3, -1), (-5, 20), (1, 20), (3600, 20_000), (DAY, 5 * DAY)]
)
def test_click_labels_its_impression_after_any_delay(delays):
    impressions = drop_repeated_impressions(generate_impressions())
    rows = write_clicks_as_rows(impressions, *delays).sample(frac=1, random_state=0)
    assert_same_rows(load_frame(rows), load_distinct_impressions())


@pytest.mark.parametrize(("user_count", "item_count"), [(200, 300), (50, 12), (5, 3)])
def test_click_labels_latest_of_repeated_impressions(user_count, item_count):
    impressions = generate_impressions(user_count, item_count)
    rows = write_clicks_as_rows(impressions)
    double_clicks = rows[rows["label"] == 1][::3]
    rows = pd.concat([rows, double_clicks.assign(time=double_clicks["time"] + 2)])
    assert_same_rows(load_frame(rows), load_frame(impressions))


def test_clicks_label_dense_impressions_after_minutes():
    impressions = generate_impressions(user_count=5, item_count=5, row_count=2000)
    assert_same_rows(
        load_frame(write_clicks_as_rows(impressions, 60, 250)), load_frame(impressions)
    )


def test_impression_right_after_a_click_stays_unclicked():
    impressions = drop_repeated_impressions(generate_impressions())
    clicked = impressions[impressions["label"] == 1]
    impressions = pd.concat([impressions, clicked.assign(time=clicked["time"] + 21, label=0)])
    assert_same_rows(load_frame(write_clicks_as_rows(impressions)), load_frame(impressions))


def test_two_late_clicks_label_two_impressions():
    impressions = drop_repeated_impressions(generate_impressions())
    clicked = impressions[impressions["label"] == 1][:20]
    impressions = pd.concat([impressions, clicked.assign(time=clicked["time"] + 1000)])
    rows = write_clicks_as_rows(impressions, DAY, DAY)
    assert_same_rows(load_frame(rows), load_frame(impressions))


@pytest.mark.parametrize("max_delay", [1, DAY])
def test_click_labels_its_impression_without_times(max_delay):
    impressions = drop_repeated_impressions(generate_impressions())
    rows = write_clicks_as_rows(impressions, 1, max_delay).drop(columns="time")
    assert_same_rows(load_frame(rows), load_frame(impressions.drop(columns="time")))


def test_merged_row_has_inputs_of_impression_and_outcomes_of_click():
    impressions = drop_repeated_impressions(generate_impressions())
    rng = np.random.default_rng(2)
    is_clicked = impressions["label"] == 1
    impressions["device"] = rng.choice(["phone", None], len(impressions))
    impressions["sample_weight"] = rng.choice([0.5, 2.0], len(impressions))
    impressions["bought"] = impressions["label"] * rng.integers(2, size=len(impressions))
    impressions["dwell"] = np.where(is_clicked, "long", None)
    rows = write_clicks_as_rows(impressions)
    rows.loc[rows["label"] == 1, ["device", "sample_weight"]] = ["desk", None]
    rows.loc[rows["label"] == 0, ["bought", "dwell"]] = [0, None]
    scopes = {"device": "request", "bought": "label", "dwell": "event"}
    features = [{"name": name, "scope": scope} for name, scope in scopes.items()]
    log = load_frame(rows, features=features)
    assert_same_rows(log, load_frame(impressions, features=features))


@pytest.mark.parametrize("impression_weight", [1.0, None])
def test_click_weight_applies_if_impressions_have_none(impression_weight):
    impressions = generate_impressions()
    rows = write_clicks_as_rows(impressions)
    rows["sample_weight"] = np.where(rows["label"], 3.0, impression_weight).astype(float)
    impressions["sample_weight"] = np.where(impressions["label"], 3.0, 1.0)
    assert_same_rows(load_frame(rows), load_frame(impressions))


def test_click_in_later_split_file_labels_its_impression(tmp_path):
    impressions = drop_repeated_impressions(generate_impressions())
    logs = []
    for frame in write_clicks_as_rows(impressions, 1, DAY), impressions:
        directory = tmp_path / str(len(logs))
        directory.mkdir()
        is_early = frame["time"] < START_TIME + 10 * DAY
        frame[is_early].to_csv(directory / "train.csv", index=False)
        frame[~is_early].to_csv(directory / "test.csv", index=False)
        logs.append(load_log(Source(str(directory))))
    assert_same_rows(*logs)


@pytest.mark.parametrize(
    ("rates", "time_resolution"),
    [((0.05, 0.05), 7 * DAY), ((0.05, 0.05), None), ((0.5, 0.03), 1), ((0.1, 0.4), 1)],
)
@pytest.mark.parametrize(("user_count", "item_count"), [(200, 300), (20, 3)])
def test_repeated_impressions_stay_separate(user_count, item_count, rates, time_resolution):
    rows = generate_impressions(user_count, item_count)
    is_recent = rows.groupby(["user", "item"])["time"].diff() < DAY
    click_rates = np.where(is_recent, rates[1], rates[0])
    rows["label"] = (np.random.default_rng(3).random(len(rows)) < click_rates).astype(int)
    if time_resolution:
        rows["time"] -= rows["time"] % time_resolution
    else:
        del rows["time"]
    log = load_frame(rows)
    assert len(log) == len(rows)
    assert get_pattern(log) == "none"


def test_partly_paired_clicks_need_a_setting():
    impressions = drop_repeated_impressions(generate_impressions())
    rows = pd.concat([impressions[:2000], write_clicks_as_rows(impressions[2000:])])
    with pytest.raises(TfreqError, match=r"second row after its impression.*Source\.row_pairs"):
        load_frame(rows)
    assert_same_rows(load_frame(rows, row_pairs="merge"), load_distinct_impressions())
    assert len(load_frame(rows, row_pairs="separate")) == len(rows)


def test_short_log_follows_earlier_decision_and_long_log_overrules_it():
    impressions = generate_impressions()
    rows = write_clicks_as_rows(impressions)
    paired_settings = {"earlier_decisions": load_frame(rows).decisions}
    short_rows = write_clicks_as_rows(impressions[-30:])
    assert len(load_frame(short_rows)) > 30
    assert_same_rows(load_frame(short_rows, **paired_settings), load_frame(impressions[-30:]))
    expected_log = load_frame(impressions)
    assert_same_rows(load_frame(impressions, **paired_settings), expected_log)
    assert_same_rows(load_frame(rows, earlier_decisions=expected_log.decisions), expected_log)


@pytest.mark.parametrize("dropped_columns", [[], ["time"]])
def test_prediction_gives_click_row_the_sample_of_its_impression(dropped_columns):
    impressions = drop_repeated_impressions(generate_impressions())
    impressions["key"] = np.arange(len(impressions))
    rows = write_clicks_as_rows(impressions, 1, DAY)
    schema = Data().prepare_training(load_frame(impressions)).schema

    def list_samples(frame):
        """Returns the target, history length and times of each row's example, in file order."""
        log = load_frame(frame.drop(columns=dropped_columns), numbered=True)
        samples = EncodedLog.encode_for_trained_model(log, schema).build_samples(
            log.get_scored_mask()
        )
        samples = samples[np.argsort(log.rows["row"][samples.row])]
        columns = [samples.target, samples.lengths]
        if samples.impression_range is not None:
            assert np.array_equal(log.get_input_times()[samples.row], frame["time"])
            columns += [samples.time, np.diff(samples.impression_range)[:, 0]]
        return np.column_stack(columns)

    assert np.array_equal(list_samples(rows), list_samples(impressions)[rows["key"]])


def test_partitions_too_small_to_decide_merge_as_whole_log(tmp_path):
    impressions = generate_impressions(row_count=150)
    partitions = load_partitions(write_clicks_as_rows(impressions), tmp_path)
    assert_partitions_match(partitions, load_frame(impressions))


def generate_typed_rows(second_fraction=0.5, row_count=2000):
    """Generates untimed purchases, of which `second_fraction` are followed by a `play` row."""
    first_rows = drop_repeated_impressions(generate_impressions(row_count=row_count))
    first_rows = first_rows[["user", "item"]].assign(what="purchase")
    second_rows = first_rows.sample(frac=second_fraction, random_state=0).assign(what="play")
    rows = pd.concat([first_rows, second_rows]).sort_index(kind="stable", ignore_index=True)
    return rows.assign(device=np.random.default_rng(0).choice(["a", "b", "c"], len(rows)))


@pytest.mark.parametrize(
    ("second_fraction", "features"),
    [(0.05, []), (0.5, [{"name": "what", "scope": "event"}]), (1.0, [])],
)
def test_second_row_of_another_type_is_history_but_no_target(second_fraction, features):
    rows = generate_typed_rows(second_fraction)
    log = load_frame(rows, features=features)
    is_target = log.get_role_mask(RowRole.TARGET)
    assert log.get_role_mask(RowRole.HISTORY).sum() == len(rows)
    assert is_target.sum() == np.sum(rows["what"] == "purchase")
    dataset = Data().prepare_training(log)
    assert dataset.repeat_fraction == 0
    for samples in dataset.splits.values():
        samples = samples[samples.lengths > 0]
        assert not np.any(dataset.events.items[samples.end - 1] == samples.target)


def test_second_rows_stay_targets_with_times_or_with_the_setting():
    rows = generate_typed_rows()
    timed_rows = rows.assign(time=START_TIME + np.arange(len(rows)))
    assert load_frame(timed_rows).get_role_mask(RowRole.TARGET).sum() == len(rows)
    assert load_frame(rows, row_pairs="separate").get_role_mask(RowRole.TARGET).sum() == len(rows)


@pytest.mark.parametrize("type_count", [1, 3, 5])
def test_repeats_with_random_types_stay_targets(type_count):
    rows = generate_typed_rows()
    rows["what"] = np.random.default_rng(1).integers(type_count, size=len(rows))
    assert load_frame(rows).get_role_mask(RowRole.TARGET).sum() == len(rows)


def test_doubled_rows_without_types_need_a_setting():
    rows = generate_typed_rows(1.0)[["user", "item"]]
    with pytest.raises(TfreqError, match=r"one event as two rows.*Source\.row_pairs"):
        load_frame(rows)
    assert load_frame(rows, row_pairs="merge").get_role_mask(RowRole.TARGET).sum() == len(rows) // 2
    assert len(load_frame(rows, repeats="first")) == len(rows) // 2


def test_partitions_exclude_second_rows_as_whole_log(tmp_path):
    rows = generate_typed_rows(0.03)
    log = load_frame(rows)
    assert get_pattern(log) == "types"
    assert_partitions_match(load_partitions(rows, tmp_path), log)


def generate_untimed_rows():
    """Generates random rows with only integer user and item ids."""
    return generate_impressions()[["user", "item"]].astype(int)


@pytest.mark.parametrize(
    ("id_format", "sort_columns", "ascending"),
    [("{}", ["user", "item"], False), ("{:x}z", ["item"], True)],
)
def test_log_sorted_by_item_text_is_rejected(sort_columns, id_format, ascending):
    rows = generate_untimed_rows()
    rows["item"] = rows["item"].map(id_format.format)
    rows = rows.sort_values(sort_columns, ascending=ascending)
    with pytest.raises(TfreqError, match=r"order of the item ids.*Source\.ties = 'file'"):
        load_frame(rows)


@pytest.mark.parametrize(("id_format", "ascending"), [("{}", True), ("item-{}", False)])
def test_log_sorted_by_item_number_is_rejected_unless_order_is_stated(id_format, ascending):
    rows = generate_untimed_rows().sort_values(["user", "item"], ascending=ascending)
    rows = pd.concat([rows, generate_untimed_rows()[:10]])
    rows["item"] = rows["item"].map(id_format.format)
    with pytest.raises(TfreqError, match="scending numeric order"):
        load_frame(rows)
    assert len(load_frame(rows, ties="file")) == len(rows)
    assert len(load_frame(rows, numbered=True)) == len(rows)


def test_files_sorted_separately_and_partitions_are_rejected(tmp_path):
    rows = generate_untimed_rows()
    (tmp_path / "days").mkdir()
    for day in range(3):
        rows[day::3].sort_values("item").to_csv(tmp_path / "days" / f"{day}.csv", index=False)
    with pytest.raises(TfreqError, match="order of the item ids"):
        load_log(Source(str(tmp_path / "days")))
    with pytest.raises(TfreqError, match="order of the item ids"):
        load_partitions(rows[:200].sort_values("item"), tmp_path)


def test_log_sorted_by_item_within_orders_is_rejected():
    rows = generate_impressions(user_count=100, item_count=2000)[["user", "item"]].astype(int)
    rows["basket"] = np.arange(len(rows)) // 1000
    rows = rows.sort_values(["user", "basket", "item"]).drop(columns="basket")
    with pytest.raises(TfreqError, match="order of the item ids"):
        load_frame(rows)


def test_log_sorted_by_item_title_is_rejected(tmp_path):
    rows = generate_untimed_rows()
    rows["title"] = np.random.default_rng(5).permutation(300)[rows["item"]]
    with pytest.raises(TfreqError, match="rows of each item are adjacent"):
        load_frame(rows.sort_values("title"))
    with pytest.raises(TfreqError, match="rows of each item are adjacent"):
        load_partitions(rows.sort_values("title"), tmp_path)


def test_ids_that_count_up_in_equal_steps_are_accepted():
    users = np.repeat(np.arange(60), 10)
    rows = pd.DataFrame({"user": users, "item": 7 * users + 3 * (np.arange(600) % 10)})
    assert len(load_frame(rows)) == len(rows)


def test_partitions_drop_a_trailing_row_as_whole_log(tmp_path):
    rows = generate_impressions()
    outlier_row = rows[-1:].assign(time=rows["time"].max() + 5 * DAY)
    partitions = load_partitions(pd.concat([rows, outlier_row]), tmp_path)
    assert_partitions_match(partitions, load_frame(rows))


def test_ids_that_grow_with_release_date_are_accepted():
    rows = generate_untimed_rows()
    rows["item"] += np.arange(len(rows))
    assert len(load_frame(rows)) == len(rows)


def test_final_decisions_disable_pattern_detection():
    settings = {"earlier_decisions": {"is_final": True}}
    for rows in (
        write_clicks_as_rows(generate_impressions()),
        generate_untimed_rows().sort_values("item"),
    ):
        assert len(load_frame(rows, **settings)) == len(rows)
    assert len(load_frame(generate_anonymous_rows(), **settings)) < 2000


@pytest.mark.parametrize("steps", [[1], [1, 1, 2, 5], [11, 22], range(1, 20)])
@pytest.mark.parametrize(("item_count", "id_format"), [(40, "{}"), (5000, "p{}")])
def test_ids_that_count_up_modulo_n_are_accepted(steps, item_count, id_format):
    rng = np.random.default_rng(0)
    items = rng.integers(item_count, size=(300, 1)) + rng.choice(steps, (300, 15)).cumsum(axis=1)
    rows = pd.DataFrame({"user": np.repeat(np.arange(300), 15), "item": items.ravel() % item_count})
    rows["item"] = rows["item"].map(id_format.format)
    assert len(load_frame(rows)) == len(rows)


@pytest.mark.parametrize("item_count", [300, 100_000, 10**9])
def test_ids_numbered_by_first_appearance_are_accepted(item_count):
    rows = generate_impressions(item_count=item_count)[["user", "item"]]
    rows = rows.sort_values("user", kind="stable")
    rows["item"] = pd.factorize(rows["item"])[0]
    assert len(load_frame(rows)) == len(rows)


def generate_anonymous_rows(fraction=0.82, user_id="visitor"):
    """Generates impressions, of which `fraction` have the user `user_id`."""
    rows = generate_impressions(row_count=8000)
    rows.loc[np.random.default_rng(4).random(len(rows)) < fraction, "user"] = user_id
    return rows


@pytest.mark.parametrize(("fraction", "user_id"), [(0.82, "visitor"), (0.1, "-1")])
def test_placeholder_rows_are_impressions_without_history(fraction, user_id):
    rows = generate_anonymous_rows(fraction, user_id)
    log = load_frame(rows)
    assert len(log) == len(rows)
    assert np.bincount(log.rows["user"]).max() < 100
    for samples in Data().prepare_training(log).splits.values():
        anonymous = samples[np.array(log.users.take(samples.user).to_pylist()) == user_id]
        assert len(anonymous) > 0.8 * fraction * len(samples)
        assert not anonymous.lengths.any()
        assert not np.diff(anonymous.impression_range).any()
    for ids in pa.array([user_id]), pa.array([user_id] * len(rows)):
        assert lookup_ids(ids, log.users)[0] - NUM_RESERVED_IDS not in log.rows["user"]


def test_placeholder_is_remembered_for_short_log():
    rows = generate_anonymous_rows()
    log = load_frame(rows[-50:], earlier_decisions=load_frame(rows).decisions)
    assert np.bincount(log.rows["user"]).max() <= 2


def test_heavy_user_that_is_no_placeholder_is_dropped():
    rows = generate_anonymous_rows()
    is_crawler = rows["user"] == "visitor"
    assert len(load_frame(rows.drop(columns="label"))) == np.sum(~is_crawler)
    assert len(load_frame(rows.assign(label=rows["label"] * ~is_crawler))) == np.sum(~is_crawler)
    assert np.bincount(load_frame(rows, crawlers="keep").rows["user"]).max() == is_crawler.sum()
    rows = generate_anonymous_rows(0.1, "robot")
    assert len(load_frame(rows)) == np.sum(rows["user"] != "robot")


@pytest.mark.parametrize("is_paired", [False, True])
def test_placeholder_is_spread_over_partitions(is_paired, tmp_path):
    impressions = generate_anonymous_rows()
    rows = write_clicks_as_rows(impressions) if is_paired else impressions
    partitions = load_partitions(rows, tmp_path)
    assert max(map(len, partitions)) < 0.4 * len(impressions)
    assert_partitions_match(partitions, load_frame(impressions))


def test_later_log_reuses_earlier_columns_that_it_has():
    rows = pd.DataFrame({"user": np.arange(200) % 9, "item": np.arange(200) ** 2 % 17})
    rows["created_at"] = 1_704_067_200 + 600 * np.arange(200)
    decisions = load_frame(rows).decisions
    wider_rows = rows.assign(timestamp=rows["created_at"].to_numpy()[::-1])
    assert_same_rows(load_frame(wider_rows, earlier_decisions=decisions), load_frame(rows))
    renamed_rows = rows.rename(columns={"created_at": "timestamp"})
    assert_same_rows(load_frame(renamed_rows, earlier_decisions=decisions), load_frame(rows))
