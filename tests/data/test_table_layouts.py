"""Lists, data frames, pre-joined examples and directories give the same log as a plain file."""

import decimal
import functools
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tfreq import TfreqError
from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.features import Feature
from tfreq.data.id_normalization import build_alias_table
from tfreq.data.log import Column
from tfreq.data.preprocessing.executors import LocalExecutor
from tfreq.data.preprocessing.partitioning import Partitioner
from tfreq.data.readers.loading import load_log, materialize_frame
from tfreq.data.readers.source import Source
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING

pytestmark = pytest.mark.usefixtures("reuse_database")

ROW_COUNT = 1200
RNG = np.random.default_rng(0)
LOG = pd.DataFrame(
    {
        "user_id": RNG.integers(40, size=ROW_COUNT),
        "item_id": RNG.integers(1, 100, size=ROW_COUNT),
        "timestamp": 1_704_067_200 + 600 * np.arange(ROW_COUNT),
    }
)
LABELED_LOG = LOG.assign(label=RNG.integers(2, size=ROW_COUNT))
NOISE = RNG.integers(1000, size=ROW_COUNT)
DISPLAYED_ITEMS = [
    RNG.permutation([item, *(item + RNG.choice(98, 3, replace=False)) % 99 + 1]).tolist()
    for item in LOG["item_id"]
]


def read_log(data, **settings):
    """Loads a data frame or a path as a log, with the `Source` `settings`."""
    if hasattr(data, "columns"):
        return load_log(Source(**settings), data)
    return load_log(Source(str(data), **settings))


def get_contents(log):
    """Returns the decoded rows and the feature names of `log`, for comparison."""
    contents = {name: values.tolist() for name, values in log.rows.items()}
    contents["user"] = log.users.take(log.rows["user"]).to_pylist()
    contents["item"] = log.items.take(log.rows["item"]).to_pylist()
    return contents | {"features": get_feature_names(log)}


def get_feature_names(log):
    """Returns the names of the features of `log`."""
    return [feature.name for feature in log.features]


@functools.cache
def get_default_contents():
    """Returns the contents of `LOG`, which is loaded once."""
    return get_contents(read_log(LOG))


def assert_same_log(data, expected):
    """Asserts that `data` and `expected` load as logs with equal contents."""
    contents = get_default_contents() if expected is LOG else get_contents(read_log(expected))
    assert get_contents(read_log(data)) == contents


def save_files(directory, **frames):
    """Writes each of `frames` as a CSV file in `directory`, and returns `directory`."""
    directory.mkdir(exist_ok=True)
    for name, frame in frames.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    return directory


def join_ids(ids, separator="|"):
    """Returns `ids` as one text, joined by `separator`."""
    return separator.join(map(str, ids))


def test_tracker_placeholder_is_a_missing_item():
    placeholders = np.array(["(not set)", "(none)", "<null>"])[NOISE % 3]
    frame = LOG.assign(item_id=LOG["item_id"].astype(str).where(NOISE > 80, placeholders))
    assert_same_log(frame, LOG[NOISE > 80])


def test_stored_vocabulary_keeps_the_id_of_a_placeholder():
    vocabulary = pa.array(["a", "(not set)"])
    texts, ids = build_alias_table(vocabulary, is_id_vocabulary=True)
    assert ids[texts.index("(not set)").as_py()] == NUM_RESERVED_IDS + 1
    assert ids[texts.index("(none)").as_py()] == PADDING
    encoder = FeatureEncoder(Feature("tags", "item", "multi"), vocabulary, 2)
    column = Column(pa.array(["(none)|(not set)|a"]), np.array([0]))
    assert encoder.encode(column).tolist() == [[NUM_RESERVED_IDS + 1, NUM_RESERVED_IDS]]


def test_only_properties_of_the_item_or_user_are_default_features():
    order_tags = np.array(["gift, priority", "gift", "returned, gift, wholesale", None])
    frame = LOG.assign(
        Tags=order_tags[NOISE % 4],
        seller=np.where(NOISE % 2, "outlet", None),
        gender=NOISE % 2,
        brand=(LOG["item_id"] % 7).where(NOISE % 3 > 0),
        category=LOG["item_id"] % 9 + (LOG.index > 900),
        age=18 + LOG["user_id"] + (LOG.index > 600),
    )
    assert get_feature_names(read_log(frame)) == ["brand", "category", "age"]


@pytest.mark.parametrize(
    "format_list", [join_ids, json.dumps, list, lambda ids: join_ids(ids, " ")]
)
def test_impression_column_gives_the_non_clicks(format_list):
    rows = LOG.assign(IMPRESSION=list(map(format_list, DISPLAYED_ITEMS)), brand=LOG["item_id"] % 5)
    expected = LOG.assign(item_id=DISPLAYED_ITEMS, clicked_id=LOG["item_id"]).explode("item_id")
    expected["label"] = expected["item_id"] == expected.pop("clicked_id")
    assert_same_log(rows, expected)


def test_empty_label_setting_ignores_the_impression_column():
    rows = LOG.assign(impressions=list(map(join_ids, DISPLAYED_ITEMS)))
    assert len(read_log(rows, columns={"label": None})) == ROW_COUNT


def test_clicks_on_one_list_share_its_non_clicks():
    rows = pd.DataFrame({"user": "u", "item": ["a", "b", None], "time": [1, 1, 2]})
    contents = get_contents(read_log(rows.assign(impressions=["a|b|c", "a|b|c", "d|e"])))
    labels = sorted(zip(contents["item"], contents["label"], strict=True))
    assert labels == [("a", 1), ("b", 1), ("c", 0), ("d", 0), ("e", 0)]


def test_click_without_a_time_is_in_no_history_of_its_own_list():
    rows = pd.DataFrame({"user": ["u"], "item": "a", "impressions": "b|a|c"})
    assert get_contents(read_log(rows))["item"] == ["b", "c", "a"]


def test_item_feature_beside_an_impression_column_is_an_error():
    rows = LOG.assign(impressions=list(map(join_ids, DISPLAYED_ITEMS)), brand=1)
    with pytest.raises(TfreqError, match="describes only the clicked item"):
        read_log(rows, features=[Feature("brand", "item")])


def test_impression_list_without_an_item_column_needs_labels():
    rows = pd.DataFrame({"user": ["u"], "time": 1, "impressions": "a-1|b-0"})
    assert sorted(read_log(rows).items.to_pylist()) == ["a", "b"]
    with pytest.raises(TfreqError, match="no column says which were clicked"):
        read_log(rows.assign(impressions="a|b", chosen_id="a"))


@pytest.mark.parametrize("format_list", [join_ids, json.dumps, lambda ids: join_ids(ids, ",")])
def test_list_in_the_item_column_is_an_error(format_list):
    with pytest.raises(TfreqError, match=r"item column item_id .* holds lists"):
        read_log(LOG.assign(item_id=list(map(format_list, DISPLAYED_ITEMS))))


@pytest.mark.parametrize(
    "format_id",
    [
        lambda item: f"{item % 10}|{item // 10}",
        lambda item: f"{item % 3}|{item % 7}|{item}",
        lambda item: f"Model {item}, size {item % 5}" + " (new)" * (item % 2),
        lambda item: f"[{item}]",
    ],
)
def test_item_id_may_contain_separators(format_id):
    assert len(read_log(LOG.assign(item_id=LOG["item_id"].map(format_id))).items) == 99


def save_examples(directory, format_history, log=LOG):
    """Saves pre-joined examples with histories of at most 4 items and their categories."""
    histories = []
    events_by_user = {}
    for user, item in zip(log["user_id"], log["item_id"], strict=True):
        histories.append(events_by_user.setdefault(user, [])[-4:])
        events_by_user[user].append(item)
    examples = log.assign(
        item_his=[format_history(items) for items in histories],
        cid=log["item_id"] % 3,
        cid_his=[format_history([item % 3 for item in items]) for items in histories],
    )
    return save_files(
        directory, train=examples[:800], valid=examples[800:1000], test=examples[1000:]
    )


@pytest.fixture(scope="module")
def unpadded_contents(tmp_path_factory):
    """The contents of pre-joined examples whose histories have no padding."""
    directory = save_examples(tmp_path_factory.mktemp("unpadded"), lambda ids: join_ids(ids, " "))
    return get_contents(read_log(directory))


@pytest.mark.parametrize(
    "pad",
    [
        lambda ids: [*ids, 0, 0, 0, 0][:4],
        lambda ids: [-1, -1, -1, -1, *ids][-4:],
        lambda ids: [*ids, 100, 100, 100, 100][:4],
        lambda ids: ids or [0],
    ],
)
def test_padding_is_removed_from_histories(pad, unpadded_contents, tmp_path):
    padded = save_examples(tmp_path, lambda ids: join_ids(pad(ids), " "))
    assert get_contents(read_log(padded)) == unpadded_contents


def test_padding_is_removed_in_partitions(unpadded_contents, tmp_path):
    padded = save_examples(tmp_path, lambda ids: join_ids([*ids, 0, 0, 0, 0][:4], "^"))
    partitioner = Partitioner(LocalExecutor(), Source(str(padded)), partitions=1)
    _, contents = partitioner.apply(lambda _, log: get_contents(log))
    assert contents[0] == unpadded_contents


def test_item_0_is_not_padding(tmp_path):
    zero_based = save_examples(tmp_path / "0", join_ids, LOG.assign(item_id=LOG["item_id"] % 9))
    one_based = save_examples(tmp_path / "1", join_ids, LOG.assign(item_id=LOG["item_id"] % 9 + 1))
    assert len(read_log(zero_based)) == len(read_log(one_based))


def test_undeclared_column_of_a_target_row_is_no_feature(tmp_path):
    log = LABELED_LOG.assign(rating=NOISE % 5, brand=LOG["item_id"] % 7, age=LOG["user_id"])
    examples = save_examples(tmp_path, join_ids, log.assign(device=NOISE % 2)) / "train.csv"
    assert get_feature_names(read_log(examples)) == ["age", "device", "cid"]
    declared = read_log(examples, features=[Feature("rating", "request")])
    assert get_feature_names(declared) == ["rating"]


def test_index_of_a_frame_is_read_as_columns():
    frame = LOG.sample(frac=1, random_state=0)
    assert_same_log(frame.set_index("timestamp"), LOG)
    assert_same_log(frame.set_index(["user_id", "item_id"]), LOG)
    assert_same_log(frame.set_index("user_id", drop=False), LOG)
    times = pd.to_datetime(frame["timestamp"], unit="s").rename(None)
    assert_same_log(frame.drop(columns="timestamp").set_index(times), LOG)
    assert list(frame.columns) == list(LOG.columns)


def test_column_that_duckdb_cannot_read_becomes_text():
    frame = LOG.assign(
        band=pd.cut(LOG["user_id"], 3),
        month=pd.Period("2024-01"),
        sparse=pd.arrays.SparseArray(NOISE),
        mixed=[1, "a"] * (ROW_COUNT // 2),
        arrow=pd.array(NOISE, dtype="int64[pyarrow]"),
    )
    assert_same_log(frame, LOG)
    log = read_log(frame, features=[Feature("band", "user")])
    assert log.features[Feature("band", "user")].values[2].as_py() == "(26.0, 39.0]"
    assert isinstance(frame["band"].dtype, pd.CategoricalDtype)
    objects = pl.Series("x", [object()] * ROW_COUNT, dtype=pl.Object)
    assert_same_log(pl.from_pandas(LOG).with_columns(objects), LOG)
    decimals = pa.array([decimal.Decimal(1)] * ROW_COUNT, pa.decimal256(50, 2))
    assert_same_log(pa.table(LOG).append_column("x", decimals), LOG)


def test_item_table_may_be_a_frame_with_its_ids_in_the_index():
    items = pd.DataFrame({"item_id": range(100), "brand": pd.cut(np.arange(100), 4)})
    with materialize_frame(items.set_index("item_id"), "items") as path:
        log = read_log(LOG, item_table=path)
    assert [len(column.values) for column in log.features.values()] == [4]


def test_tables_without_events_are_skipped_and_named(tmp_path):
    others = {
        "prices": LOG.drop(columns="user_id").assign(price=NOISE / 10),
        "customers": pd.DataFrame({"user_id": range(40), "created_at": "2020-01-01"}),
        "category_tree": pd.DataFrame({"categoryid": range(20), "parentid": 1, "depth": 2}),
    }
    save_files(tmp_path, events=LOG, **others)
    log = read_log(tmp_path)
    assert get_contents(log) == get_default_contents()
    assert all(f"{name}.csv" in log.notes[-1] for name in others)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("events_2", ["a", "b", "c"]),
        ("march", ["buyer_no", "item_id", "timestamp"]),
        ("march", ["kunde", "artikel", "zeit"]),
        ("march", ["7", "12", "1704067200"]),
    ],
)
def test_log_file_with_other_column_names_is_not_skipped(name, columns, tmp_path):
    save_files(tmp_path, events_1=LOG, **{name: LOG.set_axis(columns, axis=1)})
    with pytest.raises(TfreqError, match=rf"{name}\.csv has no user column"):
        read_log(tmp_path)


ROW_ORDERS = {
    "by user": lambda rows: rows.sort_values("user_id", kind="stable"),
    "by item": lambda rows: rows.sort_values(["user_id", "item_id"]),
    "shuffled": lambda rows: rows.sample(frac=1, random_state=len(rows)),
}


@pytest.mark.parametrize(
    ("order", "first_end"), [("by user", 700), ("by item", 1000), ("shuffled", 700)]
)
def test_overlap_is_detected_in_any_row_order(order, first_end, tmp_path):
    files = {"a": LABELED_LOG[:first_end], "b": LABELED_LOG[500:]}
    files = {name: ROW_ORDERS[order](rows) for name, rows in files.items()}
    assert_same_log(save_files(tmp_path / "timed", **files), LABELED_LOG)
    untimed = {name: rows[["user_id", "item_id"]] for name, rows in files.items()}
    with pytest.raises(TfreqError, match=r"a\.csv and b\.csv overlap"):
        read_log(save_files(tmp_path / "untimed", **untimed))


def test_overlapping_baskets_are_dropped_if_file_order_breaks_ties(tmp_path):
    log = LOG.assign(timestamp=LOG["timestamp"] // 86_400 * 86_400).drop_duplicates()
    save_files(tmp_path, a=log[:1000], b=log[500:])
    assert len(read_log(tmp_path, ties="file")) == len(log)


@pytest.mark.parametrize("items", [NOISE % 5, NOISE % 40, LOG.groupby("user_id").cumcount() % 3])
def test_repeated_events_in_two_files_are_no_overlap(items, tmp_path):
    log = LOG.assign(item_id=items)
    untimed = log.drop(columns="timestamp")
    by_period = save_files(tmp_path / "periods", a=untimed[:700], b=untimed[700:])
    assert len(read_log(by_period)) == ROW_COUNT
    dated = log.assign(timestamp=log["timestamp"] // 86_400 * 86_400, label=NOISE % 2)
    by_device = save_files(tmp_path / "devices", a=dated[NOISE < 500], b=dated[NOISE >= 500])
    assert len(read_log(by_device)) == ROW_COUNT
