"""Logs that other programs export give the same examples as a clean table, or an error."""

import bz2
import functools
import json
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from tests.helpers import generate_sequential_log
from tfreq import TfreqError
from tfreq.config import read_config
from tfreq.data.log import Split
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source

pytestmark = pytest.mark.usefixtures("reuse_database")

LOG = generate_sequential_log()
LABELED_LOG = LOG.assign(label=np.random.default_rng(0).integers(2, size=len(LOG)))


def prepare_dataset(data, **settings):
    """Loads a data frame or a path, and prepares it with the default settings."""
    if isinstance(data, pd.DataFrame):
        return Data().prepare_training(load_log(Source(**settings), data))
    return Data().prepare_training(load_log(Source(str(data), **settings)))


@functools.cache
def compute_default_digest():
    """Returns the digest of the examples of `LOG`."""
    return prepare_dataset(LOG).compute_fingerprint()


def assert_same_dataset(data, expected=LOG, **settings):
    """Asserts that `data` gives the examples of `expected`, and returns its printed summary."""
    dataset = prepare_dataset(data, **settings)
    digest = (
        compute_default_digest()
        if expected is LOG
        else prepare_dataset(expected).compute_fingerprint()
    )
    assert dataset.compute_fingerprint() == digest
    return "\n".join(dataset.summary)


def write_csv(path, frame, **options):
    """Writes `frame` to `path`, creates its directory if needed, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False, **options)
    return path


def test_every_file_of_a_directory_is_read_or_reported(tmp_path):
    chunks = [LOG[i::7] for i in range(7)]
    csv_contents = [chunk.to_csv(index=False).encode() for chunk in chunks]
    (tmp_path / "order_items.csv").write_bytes(csv_contents[0])
    (tmp_path / "a.csv.zst").write_bytes(pa.compress(csv_contents[1], "zstd", asbytes=True))
    (tmp_path / "b.csv.bz2").write_bytes(bz2.compress(csv_contents[2]))
    (tmp_path / "c.csv.xz").write_bytes(lzma.compress(csv_contents[3]))
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        archive.writestr("inner/d.csv", csv_contents[4])
        archive.writestr("photo.jpg", "?")
    workbook = openpyxl.Workbook()
    for chunk in chunks[5:]:
        sheet = workbook.create_sheet()
        dated = chunk.assign(time=pd.to_datetime(chunk["time"], unit="s"))
        for row in dated.columns, *dated.itertuples(index=False):
            sheet.append(list(row))
    workbook.save(tmp_path / "e.xlsx")
    other_files = {
        "products.csv": "item,brand\n1,x\n",
        "old.avro": "?",
        "none.csv": "",
        "_SUCCESS": "",
    }
    for name, content in other_files.items():
        (tmp_path / name).write_text(content)
    summary = assert_same_dataset(tmp_path)
    assert all(name in summary for name in (*other_files, "photo.jpg"))


def test_workbook_skips_a_cover_sheet_but_not_a_headerless_one(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as workbook:
        pd.DataFrame({"Exported from the shop": []}).to_excel(
            workbook, sheet_name="About", index=False
        )
        LOG.to_excel(workbook, sheet_name="Clicks", index=False)
    assert "no user or item column: About" in assert_same_dataset(path)
    with pd.ExcelWriter(path, mode="a") as workbook:
        LOG.to_excel(workbook, sheet_name="More", index=False, header=False)
    with pytest.raises(TfreqError, match="More has no user column"):
        prepare_dataset(path)


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_spark_partition_directories_are_read(file_format, tmp_path):
    for time, rows in LOG.groupby("time"):
        (directory := tmp_path / f"time={time}").mkdir()
        getattr(rows.drop(columns="time"), f"to_{file_format}")(
            directory / f"part-0.{file_format}", index=False
        )
        (directory / f".part-0.{file_format}.crc").write_bytes(b"crc\0")
        if time > LOG["time"].min() + 4 * 3600:
            break
    (tmp_path / "_SUCCESS").touch()
    for path in tmp_path, tmp_path / "*":
        assert_same_dataset(path, LOG[LOG["time"] <= time])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_needs_the_encoding_setting(encoding, tmp_path):
    log = LOG.assign(item="é€" + LOG["item"].astype(str))
    path = write_csv(tmp_path / "log.csv", log, encoding=encoding)
    assert_same_dataset(path, log, encoding=encoding)
    with pytest.raises(TfreqError, match=r"Source\.encoding"):
        prepare_dataset(path)


def test_float_ids_of_one_file_match_integer_ids_of_another(tmp_path):
    write_csv(tmp_path / "log/1.csv", LOG[:500])
    write_csv(tmp_path / "log/2.csv", LOG[500:].astype(float))
    assert_same_dataset(tmp_path / "log")
    items = write_csv(tmp_path / "items.csv", pd.DataFrame({"item": np.arange(40.0), "brand": "x"}))
    assert "has 100% of the log's items" in str(prepare_dataset(LOG, item_table=str(items)).summary)


def test_recbole_side_tables_are_found(tmp_path):
    names = {"user": "user_id:token", "item": "item_id:token", "time": "timestamp:float"}
    write_csv(tmp_path / "shop.inter", LOG.rename(columns=names), sep="\t")
    (tmp_path / "shop.item").write_text("item_id:token\tcategory:token\n1\ta\n")
    (tmp_path / "shop.user").write_text("user_id:token\tgender:token\n1\tF\n")
    summary = prepare_dataset(tmp_path).summary
    assert "Features: category (item), gender (user)" in summary
    assert "Not read" not in str(summary)


def test_lists_of_events_are_flattened(tmp_path):
    renamed = LOG.rename(columns={"item": "aid", "time": "ts"})
    lines = [
        json.dumps({"session": int(user), "events": rows[["aid", "ts"]].to_dict("records")})
        for user, rows in renamed.groupby("user")
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    assert_same_dataset(tmp_path / "log.jsonl")
    assert_same_dataset(LOG.groupby("user").agg(list).reset_index())


def test_mind_impression_lists_and_histories_are_flattened(tmp_path):
    log = LABELED_LOG.assign(time=LOG["time"] // 200_000 * 200_000)
    entries = log["item"].astype(str) + "-" + log["label"].astype(str)
    lists = (
        entries.groupby([log["user"], log["time"]]).agg(" ".join).reset_index(name="impressions")
    )
    assert_same_dataset(write_csv(tmp_path / "log.tsv", lists, sep="\t"), log)

    lists.insert(2, "history", np.where(lists["user"] == 0, "old older", ""))
    lists.to_csv(tmp_path / "behaviors.tsv", sep="\t", header=False)
    dataset = prepare_dataset(tmp_path / "behaviors.tsv")
    first = dataset.splits[Split.TRAIN][np.arange(1)]
    history = dataset.events.items[first.start[0] : first.end[0]]
    assert dataset.schema.catalog.get_raw_ids(history).to_pylist() == ["old", "older"]


def test_mind_history_precedes_the_earliest_impression(tmp_path):
    # As text, November 10 sorts before November 9.
    times = ["11/10/2019 9:00:00 AM", "11/9/2019 9:00:00 AM", "11/14/2019 1:00:00 PM"]
    lines = [f"{index}\tU1\t{time}\told\tN{index}-1 N9-0\n" for index, time in enumerate(times)]
    (tmp_path / "behaviors.tsv").write_text("".join(lines))
    log = load_log(Source(str(tmp_path / "behaviors.tsv")))
    assert log.items[log.rows["item"][0]].as_py() == "old"
    assert log.rows["time"][0] <= pd.Timestamp("2019-11-09 09:00").timestamp()


def test_blank_labels_are_zero_only_if_no_label_is_zero(tmp_path):
    blanks = LABELED_LOG.assign(label=LABELED_LOG["label"].replace(0, np.nan))
    assert "blank labels count as 0" in assert_same_dataset(blanks, LABELED_LOG)
    pending = LABELED_LOG.assign(label=LABELED_LOG["label"].where(LOG.index > 9))
    assert "10 without a label" in assert_same_dataset(pending, LABELED_LOG[10:])


@pytest.mark.parametrize(
    ("where", "query"),
    [
        ("quantity > 0", "quantity > 0"),
        ("Quantity between -1 and 10 AND not (kind = 'a')", "-1 <= quantity <= 10 and kind != 'a'"),
        ("\"kind\" in ('a', 'it''s') or quantity <> item", "kind != 'c' or quantity != item"),
        ("kind like 'it%' and quantity is not null", 'kind == "it\'s"'),
    ],
)
def test_where_selects_the_same_rows_as_pandas(where, query, tmp_path):
    rng = np.random.default_rng(0)
    log = LOG.assign(quantity=rng.integers(-5, 30, len(LOG)))
    log["kind"] = rng.choice(["a", "it's", "c"], len(LOG))
    assert_same_dataset(write_csv(tmp_path / "log.csv", log), log.query(query), where=where)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("price > 0", "names the column 'price'"),
        ("item > 0; select 1", "Cannot understand"),
        ("item in (select 1)", "Cannot understand"),
        ("item > 0) or (item < 0", "lacks a bracket"),
        ("kind > 0", "'1,500' in kind is not a number"),
    ],
)
def test_invalid_where_condition_is_rejected(where, message):
    with pytest.raises(TfreqError, match=message):
        prepare_dataset(LOG.assign(kind="1,500"), where=where)


def test_most_precise_time_column_is_used_unless_columns_disagree():
    log = LOG.drop(columns="time").assign(date=pd.to_datetime(LOG["time"], unit="s").dt.date)
    assert_same_dataset(log.assign(logged=1000 * LOG["time"]))
    assert "time=date" in str(prepare_dataset(log.assign(shipped=LOG["time"] + 400_000)).summary)
    with pytest.raises(TfreqError, match="times in date and in event_time_ms"):
        prepare_dataset(log.assign(event_time_ms=1000 * LOG["time"][::-1].to_numpy()))


def test_order_column_breaks_timestamp_ties():
    timestamps = pd.to_datetime(LOG["time"], unit="s").dt
    log = LOG.assign(date=timestamps.date, time=timestamps.hour.astype(str) + ":00").sample(frac=1)
    actual = prepare_dataset(log, columns={"time": "date", "order": "time"})
    expected = prepare_dataset(LOG)
    assert np.array_equal(actual.events.items, expected.events.items)
    assert len({end for samples in actual.splits.values() for end in samples.end}) == len(LOG)


def test_crawler_and_time_outlier_are_dropped():
    crawler = pd.DataFrame({"user": -1, "item": 0, "time": LOG["time"].max() + np.arange(200)})
    outlier = pd.DataFrame({"user": [0], "item": 0, "time": 4_070_908_800})
    summary = assert_same_dataset(pd.concat([LOG, crawler, outlier]))
    assert "200 of users who look like crawlers ('-1')" in summary
    assert "1 with a time far after" in summary
    kept = pd.concat(
        [generate_sequential_log(users=100), crawler.assign(time=LOG["time"][0] + np.arange(200))]
    )
    assert prepare_dataset(kept, crawlers="keep").repeat_fraction < 0.02


def test_view_and_purchase_in_one_basket_are_two_events_and_one_target():
    log = pd.concat([LOG.assign(action="view"), LOG[::5].assign(action="buy")])
    dataset = prepare_dataset(log, features=[{"name": "action", "scope": "event"}])
    assert len(dataset.events.items) == len(log)
    assert sum(map(len, dataset.splits.values())) == len(LOG)
    assert f"{len(LOG[::5])} rows whose item is in their basket twice" in str(dataset.summary)
    assert dataset.repeat_fraction == 0


def test_overlapping_files_are_deduplicated_only_with_times(tmp_path):
    for directory, log in {"timed": LABELED_LOG, "untimed": LOG.drop(columns="time")}.items():
        write_csv(tmp_path / directory / "a.csv", log[:500])
        write_csv(tmp_path / directory / "b.csv", log[450:])
    assert "50 that are also in a later file" in assert_same_dataset(
        tmp_path / "timed", LABELED_LOG
    )
    with pytest.raises(TfreqError, match=r"a\.csv and b\.csv overlap"):
        prepare_dataset(tmp_path / "untimed")


def test_overlapping_splits_are_deduplicated_only_with_times(tmp_path):
    for directory, train in {"both": LABELED_LOG, "clean": LABELED_LOG[:600]}.items():
        for name, rows in (
            ("train", train),
            ("valid", LABELED_LOG[600:700]),
            ("test", LABELED_LOG[700:]),
        ):
            write_csv(tmp_path / directory / f"{name}.csv", rows)
            write_csv(
                tmp_path / f"untimed-{directory}/{name}.csv",
                rows.drop(columns="time").sample(frac=1),
            )
    assert_same_dataset(tmp_path / "both", tmp_path / "clean")
    with pytest.raises(TfreqError, match=r"train\.csv and valid\.csv overlap: 100 rows"):
        prepare_dataset(tmp_path / "untimed-both")


def test_validation_split_is_taken_from_train_file_if_absent(tmp_path):
    write_csv(tmp_path / "train.csv", LOG[:500])
    write_csv(tmp_path / "test.csv", LOG[500:])
    train, valid, test = map(len, prepare_dataset(tmp_path).splits.values())
    assert (train + valid, test) == (500, len(LOG) - 500)
    assert valid == pytest.approx(50, abs=3)
    write_csv(tmp_path / "more.csv", LOG[:1])
    with pytest.raises(TfreqError, match=r"but not more\.csv"):
        prepare_dataset(tmp_path)


def write_prejoined_splits(directory, history_column, separator):
    """Writes pre-joined examples with histories of three items, as one file per split."""
    histories = [[str(index % 7 + step) for step in range(3)] for index in range(len(LOG))]
    examples = LABELED_LOG.drop(columns="time")
    examples[history_column] = [separator.join(history) for history in histories]
    for index, split in enumerate(["train", "valid", "test"]):
        write_csv(directory / f"{split}.csv", examples[index::3])
    return directory


@pytest.fixture(scope="module")
def prejoined_digest(tmp_path_factory):
    """The digest of the pre-joined examples in FuxiCTR's format."""
    directory = write_prejoined_splits(tmp_path_factory.mktemp("expected"), "item_his", "^")
    return prepare_dataset(directory).compute_fingerprint()


@pytest.mark.parametrize(
    ("name", "separator", "columns"),
    [
        ("item_history", "^", None),
        ("hist_item", "|", None),
        ("history", " ", None),
        ("past", "^", {"history": "past"}),
    ],
)
def test_history_column_may_have_other_names_and_separators(
    name, separator, columns, prejoined_digest, tmp_path
):
    write_prejoined_splits(tmp_path, name, separator)
    assert prepare_dataset(tmp_path, columns=columns).compute_fingerprint() == prejoined_digest


@pytest.mark.parametrize(
    "format_list", [str, json.dumps, lambda values: str(np.array(values)), "|".join]
)
def test_printed_lists_are_split_into_values(format_list):
    genres = [format_list(["Sci-Fi, old", "b", "c d"][: 1 + item % 3]) for item in LOG["item"]]
    (encoder,) = prepare_dataset(LOG.assign(genres=genres)).schema.encoders
    assert sorted(encoder.vocabulary.to_pylist()) == ["Sci-Fi, old", "b", "c d"]


def test_list_with_another_separator_is_rejected():
    tags = [", ".join("abcdef"[item % 4 :][:3]) for item in LOG["item"]]
    with pytest.raises(TfreqError, match="'separator': ','"):
        prepare_dataset(LOG.assign(tags=tags))


def test_explicit_setting_overrides_the_dataset_preset(tmp_path):
    rows = [*LOG.itertuples(index=False), (999, 1, LOG["time"][0])]
    (tmp_path / "ratings.dat").write_text(
        "".join(f"{user}::{item}::5::{time}\n" for user, item, time in rows)
    )
    for bindings, count in ([], len(LOG)), (["Source.min_user_events = 1"], len(rows)):
        config = read_config("ml1m", bindings, {"Source.path": str(tmp_path)})
        (tmp_path / "config.gin").write_text(config.text)
        for loaded_config in config, read_config(tmp_path / "config.gin"):
            assert len(load_log(loaded_config.source)) == count
