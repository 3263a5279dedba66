"""The eight public datasets, on generated files in their raw formats."""

import datetime
import itertools
import json
from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.data.test_reading import get_feature_values, list_rows
from tfreq import TfreqError
from tfreq.config import SHIPPED_CONFIG_DIRECTORY, read_config
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.public_datasets import DATASETS

pytestmark = pytest.mark.usefixtures("reuse_database")


def format_date(start_date, day_offset, pattern):
    """Formats the date that is `day_offset` days after the ISO date `start_date`."""
    date = datetime.date.fromisoformat(start_date) + datetime.timedelta(days=day_offset)
    return format(date, pattern)


def format_taobao_line(user, item, step, is_kept):
    """Returns a Taobao row: a page view if `is_kept`, and otherwise a purchase."""
    return f"{user},{item},{item % 3},{'pv' if is_kept else 'buy'},{1511971200 + step * 43200}"


def format_tmall_line(user, item, step, is_kept):
    """Returns a Tmall row: a click if `is_kept`, and otherwise a purchase."""
    date = format_date("2015-10-09", step, "%m%d")
    return f"{user},{item},{item % 3},{item % 2},,{date},{0 if is_kept else 2}"


def format_alipay_line(user, item, step, is_kept):
    """Returns an Alipay row: a click if `is_kept`, and otherwise a purchase."""
    date = format_date("2015-10-26", step, "%Y%m%d")
    return f"{user},9,{item},{item % 3},{0 if is_kept else 1},{date}"


def format_amazon_line(user, item, step, is_kept):
    """Returns an Amazon review if `is_kept`, and otherwise ""."""
    review = {"reviewerID": f"A{user}", "asin": f"00{item}", "unixReviewTime": 10**9 + step}
    return json.dumps(review | {"helpful": [0, 1], "reviewTime": "01 1, 2014"}) if is_kept else ""


def format_yelp_line(user, item, step, is_kept):
    """Returns a Yelp review: of 2019 if `is_kept`, and otherwise of 2018."""
    date = f"{2019 if is_kept else 2018}-03-0{step + 1} 10:00:00"
    return json.dumps({"user_id": f"-{user}", "business_id": f"b{item}", "date": date})


def format_lastfm_line(user, item, step, is_kept):
    """Returns a Last.fm row, whose tag depends on `is_kept`."""
    return f"{user}\t{item}\t{int(is_kept)}\t{1238536800000 + 1000 * step}"


def format_movielens_line(user, item, step, is_kept):
    """Returns a MovieLens rating if `is_kept`, and otherwise ""."""
    return f"{user}::{item}::5::{978300000 + step}" if is_kept else ""


class RawFormat(NamedTuple):
    """The raw file of a public dataset."""

    file_name: str
    format_line: Callable[..., str]
    header: str = ""


RAW_FORMATS = {
    "taobao": RawFormat("UserBehavior.csv", format_taobao_line),
    "tmall": RawFormat(
        "user_log_format1.csv",
        format_tmall_line,
        header="user_id,item_id,cat_id,seller_id,brand_id,time_stamp,action_type",
    ),
    "alipay": RawFormat(
        "ijcai2016_taobao.csv", format_alipay_line, header="use_ID,sel_ID,ite_ID,cat_ID,act_ID,time"
    ),
    "beauty": RawFormat("reviews_Beauty_5.json", format_amazon_line),
    "sports": RawFormat("reviews_Sports_and_Outdoors.json", format_amazon_line),
    "yelp": RawFormat("yelp_academic_dataset_review.json", format_yelp_line),
    "lastfm": RawFormat(
        "user_taggedartists-timestamps.dat",
        format_lastfm_line,
        header="userID\tartistID\ttagID\ttimestamp",
    ),
    "ml-1m": RawFormat("ratings.dat", format_movielens_line),
}


def write_raw_files(name, directory):
    """Writes 6 users with 8 events each, rows that the presets drop, and a user with one event."""
    file_name, format_line, header = RAW_FORMATS[name]
    lines = [header]
    for is_kept, user, step in itertools.product([True, False], range(6), range(8)):
        lines.append(format_line(user, (user + step) % 8, step, is_kept))
    lines.append(format_line(user=9, item=1, step=1, is_kept=True))
    directory.mkdir(exist_ok=True)
    (directory / file_name).write_text("\n".join(filter(None, lines)) + "\n")
    (directory / "other.csv").write_text("not,the,log\n")
    if name == "tmall":
        (directory / "user_info_format1.csv").write_text("user_id,age_range,gender\n0,3,\n1,4,1\n")


@pytest.mark.parametrize("name", DATASETS)
def test_shipped_config_reads_the_raw_file_of_its_dataset(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TFREQ_DATA", str(tmp_path))
    config = read_config(name.replace("-", ""))
    with pytest.raises(TfreqError, match=r"does not exist. Download .* from https://"):
        load_log(config.source)
    write_raw_files(name, tmp_path / name)
    log = load_log(config.source)
    assert [int(item[-1]) for _, item, _ in list_rows(log)[8:16]] == [1, 2, 3, 4, 5, 6, 7, 0]
    dataset = config.data.prepare_training(log)
    assert [len(samples) for samples in dataset.splits.values()] == [36, 6, 6]
    if name == "tmall":
        assert list(get_feature_values(log)) == [
            "category",
            "seller",
            "brand",
            "age_range",
            "gender",
        ]


@pytest.mark.parametrize(
    "path", sorted(SHIPPED_CONFIG_DIRECTORY.glob("*.gin")), ids=lambda path: path.stem
)
def test_operative_config_reproduces_the_shipped_config(path, tmp_path):
    config = read_config(path)
    (tmp_path / "config.gin").write_text(config.text)
    assert read_config(tmp_path / "config.gin") == config
