"""The papers' eight public datasets: where to download each, and how to read its raw file."""

import dataclasses
import os
from typing import Any

from tfreq.data.features import Feature
from tfreq.data.readers.formats import files
from tfreq.data.readers.formats.sequence_files import is_sequence_file
from tfreq.data.readers.formats.store_path import parse_path
from tfreq.data.readers.formats.unpacking import InputFile
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError


@dataclasses.dataclass(frozen=True)
class PublicDataset:
    """A public dataset, with the settings that reproduce its published protocol.

    Attributes:
        credit: Its name and its authors.
        homepage: The page that describes it.
        file: A glob pattern for the name of the raw file.
        settings: `Source` settings for the raw file.
        url: A direct download, where there is one without a login.
        user_file: A user table, which is read if it is beside the raw file.
    """

    credit: str
    homepage: str
    file: str
    settings: dict[str, Any]
    url: str | None = None
    user_file: str | None = None


def _create_item_features(**columns: str) -> tuple[Feature, ...]:
    """Returns one categorical item `Feature` for each `feature_name="column_name"` argument."""
    return tuple(Feature(name, "item", column=column) for name, column in columns.items())


def _create_amazon_dataset(category: str) -> PublicDataset:
    """Returns the download URL and reading presets of the 5-core Amazon reviews in `category`."""
    return PublicDataset(
        credit="Amazon reviews, 2014 (McAuley et al.)",
        homepage="https://cseweb.ucsd.edu/~jmcauley/datasets/amazon/links.html",
        file=f"reviews_{category}*.json",
        settings=FIVE_CORE_SETTINGS,
        url=f"https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_{category}_5.json.gz",
    )


FIVE_CORE_SETTINGS = {"repeats": "keep", "min_user_events": 5, "min_item_events": 5}
TMALL_USER_FEATURES = (Feature("age_range", "user"), Feature("gender", "user"))
TIANCHI_URL = "https://tianchi.aliyun.com/dataset/dataDetail?dataId="

DATASETS = {
    "taobao": PublicDataset(
        credit="Taobao user behaviour (Alibaba)",
        homepage=f"{TIANCHI_URL}649",
        file="UserBehavior.csv",
        settings={
            "column_names": ("user", "item", "category", "behaviour", "time"),
            "features": _create_item_features(category="category"),
            "keep": {"behaviour": "pv"},
            "repeats": "keep",
            # The period that the dataset covers. A few rows are years away from it.
            "since": "2017-11-25T00:00:00+08:00",
            "until": "2017-12-03T23:59:59+08:00",
            "min_user_events": 4,
        },
    ),
    "tmall": PublicDataset(
        credit="Tmall repeat buyers, IJCAI 2015 (Alibaba)",
        homepage=f"{TIANCHI_URL}42",
        file="user_log_format1.csv",
        settings={
            "features": _create_item_features(
                category="cat_id", seller="seller_id", brand="brand_id"
            ),
            "time_format": "%m%d",
            "year": 2015,
            "keep": {"action_type": 0},
            "min_user_events": 4,
        },
        user_file="user_info_format1.csv",
    ),
    "alipay": PublicDataset(
        credit="Alipay, IJCAI 2016 (Alibaba)",
        homepage=f"{TIANCHI_URL}53",
        file="ijcai2016_taobao.csv",
        settings={
            "features": _create_item_features(category="cat_ID"),
            "time_format": "%Y%m%d",
            "keep": {"act_ID": 0},
            "repeats": "keep",
            "min_user_events": 4,
        },
    ),
    "beauty": _create_amazon_dataset("Beauty"),
    "sports": _create_amazon_dataset("Sports_and_Outdoors"),
    "yelp": PublicDataset(
        credit="Yelp Open Dataset (Yelp)",
        homepage="https://www.yelp.com/dataset",
        file="yelp_academic_dataset_review.json",
        settings={"since": "2019-01-01", "until": "2019-12-31", **FIVE_CORE_SETTINGS},
    ),
    "lastfm": PublicDataset(
        credit="Last.fm, HetRec 2011 (Cantador, Brusilovsky and Kuflik)",
        homepage="https://grouplens.org/datasets/hetrec-2011/",
        file="user_taggedartists-timestamps.dat",
        settings=FIVE_CORE_SETTINGS | {"repeats": "first"},
        url="https://files.grouplens.org/datasets/hetrec2011/hetrec2011-lastfm-2k.zip",
    ),
    "ml-1m": PublicDataset(
        credit="MovieLens 1M (GroupLens)",
        homepage="https://grouplens.org/datasets/movielens/1m/",
        file="ratings.dat",
        settings=FIVE_CORE_SETTINGS,
        url="https://files.grouplens.org/datasets/movielens/ml-1m.zip",
    ),
}


def get_default_path(dataset: str) -> str:
    """Returns a public dataset's default directory: `$TFREQ_DATA/<dataset>` or `data/<dataset>`."""
    return str(parse_path(os.environ.get("TFREQ_DATA", "data")) / dataset)


def resolve_source(source: Source) -> tuple[files.FileListing, Source]:
    """Lists the log files of `source`, and fills in the settings that those files imply.

    Returns the file listing and an updated `source`. A public dataset's raw files add its preset
    settings, and a RecBole `.inter` file adds the `.item` and `.user` tables beside it. It raises
    `TfreqError` if no data is given or found.
    """
    if source.dataset:
        return _resolve_public_dataset(source, source.dataset)
    if not source.path:
        raise TfreqError("No data was given. Pass --data with a file, a directory or a glob.")
    listing = files.find_files(source.path)
    source = dataclasses.replace(source, stated=())
    return listing, _apply_presets(source, _find_recbole_side_tables(listing))


def get_preset_setting_names(dataset: str | None) -> set[str]:
    """Returns the names of the reader settings for which the public `dataset` may supply values.

    They are field names of `Source`, such as "columns". The set is empty for an unknown dataset.
    """
    if dataset not in DATASETS:
        return set()
    names = set(DATASETS[dataset].settings)
    if DATASETS[dataset].user_file:
        names.add("user_table")
    return names


def _resolve_public_dataset(source: Source, name: str) -> tuple[files.FileListing, Source]:
    """Returns the file listing of the public dataset `name`, and `source` with its presets.

    The presets (columns, filters and features of the published protocol) are not applied to
    benchmark files with one line per user, which are already filtered. It raises `TfreqError` if
    `name` is unknown or the files are not found.
    """
    if name not in DATASETS:
        raise TfreqError(f"Source.dataset must be one of {', '.join(DATASETS)}, not {name!r}.")
    dataset = DATASETS[name]
    path = source.path or get_default_path(name)
    try:
        listing = files.find_files(path, event_file_patterns=[dataset.file])
    except TfreqError as error:
        raise TfreqError(
            f"{error} Download {dataset.file} from {dataset.url or dataset.homepage} into "
            f"$TFREQ_DATA/{name} (by default data/{name}), or pass --data."
        ) from None
    source = dataclasses.replace(source, path=path)
    first_path = listing.paths[0]
    # The benchmarks' files, with one line per user, are already filtered.
    if is_sequence_file(InputFile(first_path, first_path), source):
        return listing, source
    presets = dict(dataset.settings)
    if dataset.user_file and (user_table := first_path.with_name(dataset.user_file)).exists():
        presets["user_table"] = str(user_table)
        presets["features"] += TMALL_USER_FEATURES
    return listing, _apply_presets(source, presets)


def _find_recbole_side_tables(listing: files.FileListing) -> dict[str, str]:
    """Finds the `.item` and `.user` attribute files beside a log in RecBole's `.inter` format.

    Returns their paths under the `Source` setting names "item_table" and "user_table". The result
    is empty for any other format.
    """
    if files.get_format_suffix(listing.paths[0]) != ".inter":
        return {}
    settings_by_suffix = {".item": "item_table", ".user": "user_table"}
    return {
        settings_by_suffix[files.get_format_suffix(path)]: str(path)
        for path in listing.skipped
        if files.get_format_suffix(path) in settings_by_suffix
    }


def _apply_presets(source: Source, presets: dict[str, Any]) -> Source:
    """Returns a copy of the reader settings `source`, with a dataset's default values filled in.

    `presets` maps setting names to those values. A setting is not overwritten if it differs from
    the `Source` default, or if the user set it explicitly (it is listed in `source.stated`).
    """
    defaults = Source()
    changes = {
        name: value
        for name, value in presets.items()
        if name not in source.stated and getattr(source, name) == getattr(defaults, name)
    }
    return dataclasses.replace(source, **changes)
