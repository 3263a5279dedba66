"""Line endings, quotes, decimal commas, Hive partitions and wide tables."""

import gzip
import json
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.data.test_reading import get_feature_values, list_rows
from tfreq import TfreqError
from tfreq.data.readers.formats import limits
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.data.readers.values import raw_values

pytestmark = pytest.mark.usefixtures("reuse_database")

FRAME = pd.DataFrame({"user": ["u", "u", "v"], "item": ["a", "b", "a"], "time": [1, 2, 3]})
EXPECTED_ROWS = [("u", "a", 1), ("u", "b", 2), ("v", "a", 3)]


def write_frame(path, frame=FRAME):
    """Writes `frame` in the format that the suffix of `path` names, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        writers = {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
        writers[path.suffix](path, index=False)
    return path


def load_text(path, content, **settings):
    """Writes `content` to `path`, compressed if that ends in `.gz`, and loads it as a log."""
    encoded = content.encode()
    path.write_bytes(gzip.compress(encoded) if path.suffix == ".gz" else encoded)
    return load_log(Source(str(path), **settings))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.csv", "user,item,time\r\nu,a,1\r\nu,b,2\nv,a,3\n"),
        ("log.csv.gz", "Title\r\nuser,item,time\nu,a,1\ru,b,2\r\nv,a,3"),
        ("log.csv", 'Title\r\nuser,item,time\n"u",a,1\r\nu,b,2\r\nv,a,3\r\n'),
        ("log.csv", "user,item,time\r\r\nu,a,1\r\r\nu,b,2\r\r\nv,a,3\r\r\n"),
        ("log.csv", "user,item,time\nu,a,1\n   \nu,b,2\n\t\nv,a,3\n "),
        ("log.tsv", "user\titem\ttime\nu\ta\t1\n \t\nu\tb\t2\nv\ta\t3\n"),
        ("ratings.dat", "u::a::5::1\r\n  \nu::b::5::2\nv::a::5::3\n"),
        ("log.jsonl", FRAME.to_json(orient="records", lines=True).replace("\n", "\r\n  \n", 1)),
    ],
)
def test_irregular_lines_are_read_as_clean(name, content, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 5)
    assert list_rows(load_text(tmp_path / name, content)) == EXPECTED_ROWS


@pytest.mark.parametrize("last_line", ["", " \n"])
def test_line_breaks_in_quoted_cells_are_preserved(last_line, tmp_path):
    content = f'user,item,brand\r\nu,a,"x\n \r\ny"\r\n{last_line}'
    assert get_feature_values(load_text(tmp_path / "log.csv", content)) == {"brand": ["x\n \r\ny"]}


def test_line_numbers_count_whitespace_lines(tmp_path):
    with pytest.raises(TfreqError, match="line 5, column time"):
        load_text(tmp_path / "log.csv", "Title\nuser,item,time\r\nu,a,1\n  \nu,b,soon\n")


@pytest.mark.parametrize("later_title", ["plain", '6"', '"another', 'a "b" c'])
def test_unclosed_quote_error_names_line_and_setting(later_title, tmp_path):
    titles = ['"two\nlines"', '"5 inch nails', *["plain"] * 30, later_title, "plain"]
    content = "user\ttitle\titem\n" + "".join(f"u\t{title}\ta\n" for title in titles)
    with pytest.raises(TfreqError, match=r"left open in line 4.*Source\.quote") as error:
        load_text(tmp_path / "log.tsv", content)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["12,5", "-3", "", "1,5E+03"], [12.5, -3, np.nan, 1500]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["1,234", "1234,567"], [1.234, 1234.567]),
        (["1.234,5", "2.000", "1.000.000", "3,125"], [1234.5, 2000, 1e6, 3.125]),
        (["12,5", "12.25"], [12.5, 12.25]),
        (["1.234", "5"], [1.234, 5]),
    ],
)
def test_unambiguous_decimal_commas_are_parsed(texts, expected):
    np.testing.assert_array_equal(raw_values.parse_numbers(pa.array(texts)), expected)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["1,234", "999"], "'1,234' is ambiguous"),
        (["1,234", "2.5", "3,5"], "'1,234' is ambiguous"),
        (["1.234", "2,5"], "'1.234' is ambiguous"),
        (["1,234,567"], "'1,234,567' is not a number"),
        (["1,234.5", "2,5"], "'1,234.5' is not a number"),
    ],
)
def test_ambiguous_separators_are_rejected(texts, message):
    with pytest.raises(TfreqError, match=message):
        raw_values.parse_numbers(pa.array(texts))


def test_decimal_commas_are_parsed_in_features_weights_and_labels(tmp_path):
    content = "user;item;label;sample_weight;price\nu;a;1,0;0,5;9,99\nu;b;0,0;2;1,125\n"
    features = [{"name": "price", "scope": "item", "kind": "numeric"}]
    log = load_text(tmp_path / "log.csv", content, features=features)
    assert get_feature_values(log) == {"price": ["9.99", "1.125"]}
    assert log.rows["weight"].tolist() == [0.5, 2]
    assert log.rows["label"].tolist() == [1, 0]


@pytest.mark.parametrize("extension", ["csv", "parquet", "jsonl"])
def test_only_partitions_below_the_data_path_are_columns(extension, tmp_path):
    directory = tmp_path / "user=alice/logs"
    path = write_frame(directory / f"_brand=a%20b/part.{extension}")
    with zipfile.ZipFile(archive_path := directory.with_name("item=x.zip"), "w") as archive:
        archive.write(path, path.relative_to(directory))
    (directory / "_temporary").mkdir()
    write_frame(directory / "_temporary/_brand=c" / path.name, FRAME.assign(user="w"))
    for location in directory, directory / "_brand=*", archive_path, directory.parent / "*.zip":
        log = load_log(Source(str(location)))
        assert list_rows(log) == EXPECTED_ROWS
        assert get_feature_values(log) == {"brand": ["a b", "a b"]}
    for location in path, path.parent, path.with_name("*"):
        log = load_log(Source(str(location)))
        assert list_rows(log) == EXPECTED_ROWS
        assert not log.features


def test_side_table_ignores_partitions_above_it(tmp_path):
    items = pd.DataFrame({"item": ["a", "b"], "brand": ["x", "y"]})
    path = write_frame(tmp_path / "brand=z/items.parquet", items)
    assert get_feature_values(load_log(Source(item_table=str(path)), FRAME)) == {
        "brand": ["x", "y"]
    }


def test_hive_default_partition_is_missing(tmp_path):
    for user in "007", "__HIVE_DEFAULT_PARTITION__":
        write_frame(tmp_path / f"user={user}/part.parquet", FRAME[:1].drop(columns="user"))
    log = load_log(Source(str(tmp_path)))
    assert list_rows(log) == [("007", "a", 1)]
    assert log.dropped_row_counts == {"without a user": 1}


@pytest.mark.parametrize("extension", ["csv", "parquet", "jsonl", "xlsx"])
def test_wide_table_is_read(extension, tmp_path):
    unused = pd.DataFrame('a "b"', index=FRAME.index, columns=range(250)).add_prefix("f")
    path = write_frame(tmp_path / f"log.{extension}", unused.join(FRAME))
    assert list_rows(load_log(Source(str(path)))) == EXPECTED_ROWS


def test_json_array_may_exceed_the_line_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 60)
    monkeypatch.setattr(limits, "CHUNK_BYTES", 16)
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as archive:
        archive.writestr("log.json", json.dumps(FRAME.to_dict("records")))
    assert list_rows(load_log(Source(str(tmp_path / "log.zip")))) == EXPECTED_ROWS
