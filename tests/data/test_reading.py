"""Variants of a file give the same log as the clean one, or an error that names the cause."""

import datetime
import gzip
import json
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tfreq import TfreqError
from tfreq.data.attributes import find_first_rows, gather_values, is_row_attribute
from tfreq.data.readers import cache, reading, scanning
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source

pytestmark = pytest.mark.usefixtures("reuse_database")

DAY = 86_400
START = 1_704_067_200  # 2024-01-01
# Out of order, with a basket, and ids that would be equal as numbers.
ROWS = [
    ("007", "z", START + 20 * DAY + 3600),
    ("7", "é", START + 2 * DAY),
    ("007", "b", START + 4 * DAY),
    ("007", "a", START + 4 * DAY),
    ("7", "1.0", START + 40 * DAY + 60),
    ("Nan", "1", START),
]
EXPECTED_ROWS = sorted(ROWS, key=lambda row: (row[0], row[2], row[1]))


def build_csv(header="user,item,time", separator=",", format_time=str, rows=ROWS):
    """Returns `rows` as delimited text, with each time written by `format_time`."""
    lines = [header.replace(",", separator)] if header else []
    lines += [separator.join([user, item, format_time(time)]) for user, item, time in rows]
    return "\n".join(lines) + "\n"


def create_time_formatter(pattern, hours=0):
    """Returns a function that formats Unix seconds by `pattern`, in a zone `hours` east of UTC."""
    zone = datetime.timezone(datetime.timedelta(hours=hours))
    return lambda time: format(datetime.datetime.fromtimestamp(time, zone), pattern)


def list_rows(log):
    """Returns the user, the item and any time of each row, with each basket sorted by value."""
    columns = [log.users.take(log.rows["user"]), log.items.take(log.rows["item"])]
    times = [log.rows["time"].tolist()] if "time" in log.rows else []
    rows = list(zip(*(column.to_pylist() for column in columns), *times, strict=True))
    if log.uses_file_order:
        return rows
    group_indices = np.cumsum(log.mark_timestamp_group_starts())
    return [
        row for _, row in sorted(zip(group_indices, rows, strict=True))
    ]  # a basket has no order


def get_feature_values(log):
    """Returns the values of each feature: per row, or per user or item for an attribute."""
    values_by_name = {}
    for feature, column in log.features.items():
        if is_row_attribute(log, feature):
            column = gather_values(log, feature, find_first_rows(log, feature))
        values = [*column.values.to_pylist(), None]
        values_by_name[feature.name] = [values[code] or None for code in column.codes]
    return values_by_name


@pytest.fixture
def read_file(tmp_path):
    """A function that writes `content` to a file, and loads that as a log."""

    def write_and_load(content, name="log.csv", **settings):
        """Writes `content` to the file `name`, and loads it with the `Source` `settings`."""
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_log(Source(str(tmp_path / name), **settings))

    return write_and_load


CSV_VARIANTS = {
    "clean": build_csv(),
    "semicolons": build_csv(separator=";"),
    "tabs": build_csv(separator="\t"),
    "mark and CRLF": "\ufeff" + build_csv().replace("\n", "\r\n"),
    "title rows": "Export of clicks, 2024\nsep=,\n,,\n\n" + build_csv(),
    "empty rows": build_csv().replace("\n7,", "\n\n,,\n7,") + ",,\n\n",
    "no last newline": build_csv().strip(),
    "spaces": build_csv(separator=" , "),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in build_csv().splitlines()),
    "other names": build_csv("userId,ITEM_ID,Time Stamp"),
    "RecBole": build_csv("user_id:token,item_id:token,timestamp:float", "\t"),
    "RecBole in capitals": build_csv("USER_ID:TOKEN,ITEM_ID:TOKEN,TIMESTAMP:FLOAT", "\t"),
    "RecBole with quotes": "\n".join(
        '"' + line.replace(",", '"\t"') + '"'
        for line in build_csv("user_id:token,item_id:token,timestamp:float").splitlines()
    ),
    "joined files": build_csv(rows=ROWS[:2])
    + build_csv(rows=ROWS[2:4])
    + "\ufeff"
    + build_csv(rows=ROWS[4:]),
    "milliseconds": build_csv(format_time=lambda time: str(time * 1000)),
    "nanoseconds": build_csv(format_time=lambda time: str(time * 10**9)),
    "mixed units": build_csv(format_time=lambda time: str(time * 1000 if time % DAY else time)),
    "ISO": build_csv(format_time=create_time_formatter("%Y-%m-%d %H:%M:%S")),
    "ISO with a zone": build_csv(format_time=create_time_formatter("%Y-%m-%dT%H:%M:%S+08:00", 8)),
    "year first": build_csv(format_time=create_time_formatter("%Y/%m/%d %H:%M")),
    "day first": build_csv(format_time=create_time_formatter("%d.%m.%Y %H:%M")),
    "month first": build_csv(format_time=create_time_formatter("%m/%d/%Y %I:%M:%S %p")),
    "packed": build_csv(format_time=create_time_formatter("%Y%m%d%H%M%S")),
    "rows twice": build_csv(rows=[row for row in ROWS for _ in range(2)]),
    "a database's NULL": build_csv() + "NULL,a,1\nb,\\N,1\n",
    "words for no value": build_csv() + "NA,a,1\nb,nan,1\nNone,a,1\nb,a,NaT\n",
    "day numbers": build_csv(format_time=lambda time: f"{time / DAY + 25_569:.6f}"),
    "Spark's quoting": build_csv(
        "user,item,time,title", format_time=lambda time: f'{time},"a \\", b"'
    ),
    "prose": build_csv(
        "user,item,time,title", format_time=lambda time: f'{time},"a, b\nc, d, ""e"", f"'
    ),
    "month names": build_csv(format_time=create_time_formatter("%d-%b-%Y %H:%M")),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_the_same_rows(read_file, variant):
    assert list_rows(read_file(CSV_VARIANTS[variant])) == EXPECTED_ROWS


def test_other_file_formats_and_frames_give_the_same_rows(read_file, tmp_path):
    frame = pd.DataFrame(ROWS, columns=["user", "item", "time"])
    dated = frame.assign(time=pd.to_datetime(frame["time"], unit="s"))
    lines = "\n".join(map(json.dumps, frame.to_dict("records")))
    ratings = "".join(f"{user}::{item}::5::{time}\n" for user, item, time in ROWS)
    logs = [
        read_file(gzip.compress(build_csv().encode()), "log.csv.gz"),
        read_file(lines, "log.jsonl"),
        read_file(dated.to_parquet(), "it's [a] log.parquet"),
        read_file(build_csv().encode("latin-1"), encoding="latin-1"),
        read_file(build_csv(header=""), column_names=("user", "item", "time")),
        read_file(ratings, "ratings.dat"),
        read_file("\ufeff" + ratings, "ratings.DAT"),
        read_file(
            build_csv("Who,What,When"), columns={"user": "who", "item": "What", "time": "When"}
        ),
        *(load_log(Source(), table) for table in (dated, pl.from_pandas(frame), pa.table(frame))),
    ]
    assert [list_rows(log) for log in logs] == [EXPECTED_ROWS] * len(logs)


def test_directory_and_glob_read_all_data_files(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "BATCH_ROW_COUNT", 2)
    (tmp_path / "part-2.csv").write_text(build_csv(rows=ROWS[:3]))
    (tmp_path / "part-10.csv").write_text(build_csv("uid,iid,ts", ";", rows=ROWS[3:]))
    (tmp_path / "README.txt").write_text("Clicks of 2024")
    (tmp_path / "_SUCCESS").touch()
    for path in tmp_path, tmp_path / "part-*.csv":
        assert list_rows(load_log(Source(str(path)))) == EXPECTED_ROWS


def test_float_id_column_of_a_frame_gives_integer_ids():
    log = load_log(Source(), pd.DataFrame({"user": [7, None, 70], "item": [1, 2, 3]}))
    assert list_rows(log) == [("7", "1"), ("70", "3")]
    assert log.dropped_row_counts == {"without a user": 1}


def test_float_id_column_of_a_csv_file_gives_integer_ids(read_file):
    assert list_rows(read_file("user,item\n7.0,1\n,2\n70.0,3\n")) == [("7", "1"), ("70", "3")]


@pytest.mark.parametrize(
    "names", [("train.txt", "val.txt", "test.txt"), ("x_train/a.txt", "dev/a.txt", "x.test.txt")]
)
def test_files_named_after_splits_are_read_in_split_order(names, tmp_path):
    for name, line in zip(names, ["u a b", "u c", "u d"], strict=True):
        (tmp_path / "log" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "log" / name).write_text(line)
    assert load_log(Source(str(tmp_path / "log"))).rows["part"].tolist() == [0, 0, 1, 2]
    (tmp_path / "log" / names[1]).unlink()
    assert [item for _, item in list_rows(load_log(Source(str(tmp_path / "log"))))] == [
        "a",
        "b",
        "d",
    ]


def test_attribute_that_only_a_later_row_has_stays_missing(read_file):
    log = read_file("user,item,time,label,category\nu,x,1,0,\nv,x,2,1,toys\n")
    assert get_feature_values(log) == {"category": [None]}


def test_side_table_without_matching_ids_is_rejected(read_file, tmp_path):
    (tmp_path / "items.csv").write_text("id,genres\nother,x|y|z\n")
    with pytest.raises(TfreqError, match="No item of the log is in"):
        read_file(build_csv(), item_table=str(tmp_path / "items.csv"))


def test_json_attribute_map_is_read_as_item_tags(read_file, tmp_path):
    path = tmp_path / "Shop_item2attributes.json"

    def read_tags(content):
        """Returns the tags of the items x, y and z, given the attribute map `content`."""
        path.write_text(content, encoding="utf-8-sig")
        return get_feature_values(read_file("user,item\nu,x\nu,y\nu,z\n", item_table=str(path)))[
            "tags"
        ]

    assert read_tags('{"y": [3, 1, 3], "x": ["é", 1.50], "z": []}') == ["é|1.50", "3|1", None]
    for content, cause in (
        ('{"x": [1], "x": [2]}', "item 'x' twice"),
        ('{"x": 1}', "must map each item to a list"),
        ('[["x", [1]]]', "must map each item to a list"),
        ('{"x": [1', "Cannot read .* line 1"),
    ):
        with pytest.raises(TfreqError, match=cause):
            read_tags(content)


def test_sequence_file_needs_one_line_per_user(read_file):
    with pytest.raises(TfreqError, match="a user on several lines"):
        read_file("1 10 5 881250949\n1 11 4 881250950\n", "log.txt")
    log = read_file("\ufeffu1 3  1 2 \r\n\r\nu2 007\r\n", "log.txt")
    assert list_rows(log) == [("u1", "3"), ("u1", "1"), ("u1", "2"), ("u2", "007")]


AMBIGUOUS_DATES = "user,item,time\na,x,01/02/2024\na,y,03/01/2024\n"
INVALID_INPUTS = [
    (build_csv() + "a,b\n" + build_csv(""), "Line: 8"),
    (build_csv() + "a,b,1,2\n", "Line: 8"),
    ("Title\n" + build_csv() + "\na,b,soon\n", r"line 10, column time: 'soon' is not a time"),
    (
        build_csv(format_time=create_time_formatter("%Y-%m-%d")) + "a,b,2024-13-45\n",
        "line 8, column time: '2024-13-45'",
    ),
    (build_csv() + "a,b,1.70407E+09\n", r"line 8, column time: '1.70407E\+09'"),
    (AMBIGUOUS_DATES, "could be day first or month first.*Source.time_format"),
    (build_csv(format_time=create_time_formatter("%d%m%Y")), "dates with the year last"),
    (build_csv(format_time=create_time_formatter("%y%m%d%H")), "year of two digits.*%y%m%d%H"),
    (
        build_csv("user,item,t_dat", format_time=create_time_formatter("%Y-%m-%d")),
        "--column time=t_dat",
    ),
    (build_csv("user,item,when"), "--column time=when"),
    ('user\titem\tname\na\tb\t"5 in\na\tc\tx\na\td\t6"\n', "left open in line 2.*Source.quote"),
    (build_csv().encode("utf-16"), "Source.encoding"),
    (build_csv().encode("utf-16-le"), "Source.encoding"),
    ("user,item\na,1.23457e+15\n", "line 2.*spreadsheet has rounded"),
    ('user,item\na,b\n"1,23457E+15",b\n', "line 3, column user.*spreadsheet has rounded"),
    ("user,item\n" + "".join(f"{10**14 + i}000,a\n" for i in range(30)), "has rounded"),
    ("user,item,label,past\na,b,1,c^d\na,c,0,c^d\n", "--column history=past"),
    ("user,item,label\na,b,\n", "Every label is blank"),
    (
        build_csv("who,item,time"),
        "no user column. Its columns are: who, item, time.*--column user=",
    ),
    ("user,item,label\na,b,1\na,c,5\n", "line 3, column label: '5' is not a label"),
    ("user,item,sample_weight\na,b,-1\n", "line 2.*not a weight"),
    (build_csv().encode("latin-1"), "UTF-8"),
    ("user,item,date,time\na,b,2024-01-01,2300\n", "both a date and a time column"),
    ("user,item\na,1.23457E+15\n", "line 2.*spreadsheet has rounded"),
    ("clk,uid,iid,IID_HIS\n1,u,c,a^b\n1,v,d,x^y^\n", "line 3: IID_HIS has a blank item"),
    ("user,item\na,b\r\n  \nc\nc,d\n", "(?s)Line: 4.*must have 2 cells"),
    ("user,item\na,b\n#REF!,b\n", "line 3, column user.*error value"),
    ("user,item\na,b\0\n", "NUL bytes"),
    ("time,impressions\n1,a-1 b-0\n", r"Its columns are: time, item, label\."),
    ("", "is empty"),
    ("user,item\n", "No row"),
]


@pytest.mark.parametrize(("content", "message"), INVALID_INPUTS)
def test_invalid_input_raises_an_error_with_its_cause(read_file, content, message):
    with pytest.raises(TfreqError, match=message):
        read_file(content)


@pytest.mark.parametrize(
    ("name", "content"), [("log.xlsx", ""), ("ratings.dat", ""), ("log.jsonl", "\n")]
)
def test_empty_file_is_reported_as_empty(read_file, name, content):
    with pytest.raises(TfreqError, match="is empty"):
        read_file(content, name)


def test_repeated_header_is_dropped(read_file):
    log = read_file("user,item\nuser,b\nuser,item\nc,item\n")
    assert list_rows(log) == [("user", "b"), ("c", "item")]
    assert log.dropped_row_counts == {"that repeat the header": 1}


def test_decimal_labels_are_parsed(read_file):
    assert read_file("user,item,label\na,b,1.00\na,c,0.000\n").rows["label"].tolist() == [1, 0]


def test_frame_index_is_not_a_feature_of_prejoined_examples(read_file):
    log = read_file(",Unnamed: 0,clk,uid,iid,iid_his,device,\n0,0,1,u,c,a^b,web,\n")
    assert get_feature_values(log) == {"device": [None, None, "web"]}


def test_movielens_item_table_is_decoded_as_latin_1(read_file, tmp_path):
    (path := tmp_path / "movies.dat").write_bytes("1::Léon::Comédie\n".encode("latin-1"))
    log = read_file("7::1::5::1\n", "ratings.dat", item_table=str(path))
    assert get_feature_values(log) == {"genres": ["Comédie"]}


def test_time_format_resolves_ambiguous_dates(read_file):
    assert [row[1] for row in list_rows(read_file(AMBIGUOUS_DATES, time_format="%d/%m/%Y"))] == [
        "y",
        "x",
    ]
    assert [row[1] for row in list_rows(read_file(AMBIGUOUS_DATES, time_format="%m/%d/%Y"))] == [
        "x",
        "y",
    ]


def test_truncated_gzip_file_is_rejected(read_file):
    content = gzip.compress(
        build_csv(rows=[(f"u{i}", f"i{i * i}", i) for i in range(30_000)]).encode()
    )
    with pytest.raises(TfreqError, match="Cannot read"):
        read_file(content[: len(content) // 2], "log.csv.gz")


def test_filters_count_dropped_rows_by_reason(read_file):
    rows = ["a,x,pv,1", "a,y,pv,2", "b,x,pv,3", "b,y,pv,4", "b,y,it's,5", "b,z,pv,6", "c,z,pv,7"]
    content = "user,item,kind,time\n" + "\n".join([*rows, "c,x,pv,99999999"])
    log = read_file(
        content, keep={"kind": "pv"}, until="1971-01-01", min_user_events=2, min_item_events=2
    )
    assert [row[:2] for row in list_rows(log)] == [("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")]
    assert log.read_row_count == 8
    assert list(log.dropped_row_counts.values()) == [1, 1, 1, 1]
    assert len(read_file(content, keep={"time": [1.0, 2]})) == 2
    assert list_rows(read_file(content, keep={"kind": ["it's"]})) == [("b", "y", 5)]


def test_features_come_from_the_log_side_tables_and_timestamps(read_file, tmp_path):
    (tmp_path / "items.csv").write_text("item_id;genres\ny;a|b\nnew;c\n")
    (tmp_path / "users.jsonl").write_text('{"user": "v", "age": 30}\n')
    content = "user,item,time,brand,dwell\nu,x,9,late,1\nv,x,5,early,2\nv,y,6,,3\n"
    tables = {
        "item_table": str(tmp_path / "items.csv"),
        "user_table": str(tmp_path / "users.jsonl"),
    }
    log = read_file(content, **tables)
    assert log.items.to_pylist() == ["x", "y", "new"]
    assert get_feature_values(log) == {
        "brand": ["early", None, None],
        "genres": [None, "a|b", "c"],
        "age": [None, "30"],
    }
    assert "Columns not used: dwell" in log.notes
    hours = read_file(
        build_csv(), features=[{"name": name, "scope": "request"} for name in ("hour", "weekday")]
    )
    assert get_feature_values(hours) == {"hour": list("001000"), "weekday": list("446250")}
    with pytest.raises(TfreqError, match="line 2, column brand: 'late' is not a number"):
        read_file(content, features=[{"name": "brand", "scope": "item", "kind": "numeric"}])
    with pytest.raises(TfreqError, match="no column 'color'"):
        read_file(content, features=[{"name": "color", "scope": "item"}])


def test_cache_is_reused_until_the_file_or_a_setting_changes(read_file, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 0)
    read_files = mock.Mock(wraps=reading.read_files)
    monkeypatch.setattr(reading, "read_files", read_files)
    content = "user,item,brand\nu,x,a\nu,y,b\n"
    path = str(tmp_path / "log.csv")
    parsed_log = read_file(content)
    cached_log = load_log(Source(path))
    assert read_files.call_count == 1
    assert list_rows(cached_log) == list_rows(parsed_log)
    assert get_feature_values(cached_log) == get_feature_values(parsed_log)
    assert cached_log.describe() == parsed_log.describe()
    assert cached_log.rows["item"].flags.writeable
    assert list_rows(read_file(content.replace("y", "z")))[1] == ("u", "z")
    assert len(load_log(Source(path, keep={"brand": "a"}))) == 1


def test_unwritable_cache_directory_is_ignored(read_file, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 0)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TFREQ_CACHE", str(tmp_path / "file"))
    assert list_rows(read_file(build_csv())) == EXPECTED_ROWS


def test_corrupt_cache_entry_is_rebuilt(read_file, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 0)
    monkeypatch.setenv("TFREQ_CACHE", str(tmp_path / "cache"))
    read_file(build_csv())
    (path,) = (tmp_path / "cache").glob("*/*")
    content = path.read_bytes()
    path.write_bytes(content.replace(b"Columns", b"Corrupt"))
    assert list_rows(load_log(Source(str(tmp_path / "log.csv")))) == EXPECTED_ROWS
    assert path.read_bytes() == content


def test_sorting_equals_a_stable_sort():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"user": rng.integers(300, size=120_000), "item": np.arange(120_000)})
    frame["time"] = rng.integers(50, size=len(frame))
    expected = frame.assign(first=pd.factorize(frame["user"])[0])
    expected = expected.sort_values(["first", "time"], kind="stable")
    assert np.array_equal(load_log(Source(ties="file"), frame).rows["item"], expected["item"])
