"""A log in an object store is read exactly like the same files on a disk."""

import gzip
import pickle
import re
import zipfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

from tests.data.test_reading import get_feature_values, list_rows
from tests.helpers import generate_sequential_log
from tfreq import TfreqError
from tfreq.data.readers import cache, public_datasets
from tfreq.data.readers.formats.opening import open_tables
from tfreq.data.readers.loading import compute_source_fingerprint, load_log
from tfreq.data.readers.source import Source
from tfreq.data.readers.tables import open_workspace
from tfreq.utils import storage


@pytest.fixture(scope="module")
def local_root(tmp_path_factory):
    """A directory with small logs in many layouts."""
    root = tmp_path_factory.mktemp("logs")
    log = generate_sequential_log(users=6, events=6)

    def create_path(name):
        """Returns the path `name` below `root`, after creating its parent directories."""
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    for user, rows in log.groupby("user"):
        partition_path = create_path(f"hive/user={user}/part-0.parquet")
        rows.drop(columns="user").to_parquet(partition_path, index=False)
    create_path("hive/_SUCCESS").touch()

    for name, rows in {"train": log[:20], "valid": log[20:28], "test": log[28:]}.items():
        content = gzip.compress(rows.to_csv(index=False).encode())
        create_path(f"split/{name}.csv.gz").write_bytes(content)

    log.to_csv(create_path("shop/log.csv"), index=False)
    items = pd.DataFrame({"item": range(40), "category": "c"})
    items.to_csv(create_path("shop/items.csv"), index=False)
    pd.DataFrame({"user": range(6), "gender": "f"}).to_parquet(create_path("users.parquet"))
    with zipfile.ZipFile(create_path("log.zip"), "w") as archive:
        archive.write(root / "shop/log.csv", "inner/log.csv")
        archive.writestr("README", "text")
    create_path("beauty/Beauty.txt").write_text("1 1 2 3\n2 2 3 4\n")

    history_time, impression_time = pd.to_datetime([1_700_000_000, 1_700_000_060], unit="s")
    behaviors = {
        "user_id": 1,
        "article_ids_inview": [[2, 3]],
        "article_ids_clicked": [[2]],
        "article_id": None,
        "impression_time": impression_time,
    }
    history = {"user_id": 1, "article_id_fixed": [[9]], "impression_time_fixed": [[history_time]]}
    pd.DataFrame(behaviors).to_parquet(create_path("news/behaviors.parquet"))
    pd.DataFrame(history).to_parquet(create_path("news/history.parquet"))
    return root


@pytest.fixture(scope="module")
def remote_root(request, local_root):
    """A copy of `local_root` in the store whose fixture the test's parameter names."""
    directory = request.getfixturevalue(request.param).generate_directory_url()
    for path in storage.list_files(str(local_root)):
        storage.write_bytes(path.replace(str(local_root), directory), storage.read_bytes(path))
    return directory


def patch_storage_with_spy(function, monkeypatch):
    """Wraps a function of `storage` in a mock that counts its calls, and returns the mock."""
    spy = mock.Mock(wraps=function)
    monkeypatch.setattr(storage, function.__name__, spy)
    return spy


def load_comparable_log(root, relative_paths):
    """Loads a log below `root`, and returns its contents without any mention of `root`."""
    dataset = "beauty" if relative_paths["path"] == "beauty" else None
    paths = {setting: f"{root}/{path}" for setting, path in relative_paths.items()}
    log = load_log(Source(dataset=dataset, **paths))
    return {
        "rows": list_rows(log),
        "features": get_feature_values(log),
        "splits": list(log.rows.get("part", ())),
        "notes": [note.replace(str(root), "") for note in log.notes],
    }


# The stores differ in their listings, so only those layouts are repeated for Cloud Storage.
@pytest.mark.parametrize(
    ("remote_root", "relative_paths"),
    [
        ("minio", {"path": "hive"}),
        ("minio", {"path": "hive/"}),
        ("minio", {"path": "hive/user=[12]"}),
        ("minio", {"path": "**/part-*.parquet"}),
        ("minio", {"path": "split"}),
        ("minio", {"path": "shop"}),
        ("minio", {"path": "shop/log.csv"}),
        ("minio", {"path": "log.zip"}),
        ("minio", {"path": "news"}),
        ("minio", {"path": "beauty"}),
        ("minio", {"path": "shop", "item_table": "shop/items.csv", "user_table": "users.parquet"}),
        ("gcs", {"path": "hive/"}),
        ("gcs", {"path": "hive/user=[12]"}),
        ("gcs", {"path": "shop/log.csv"}),
        ("gcs", {"path": "news"}),
    ],
    indirect=["remote_root"],
    scope="module",
    ids=lambda value: value if isinstance(value, str) else " ".join(value.values()),
)
def test_remote_log_equals_local_log(remote_root, relative_paths, local_root):
    expected = load_comparable_log(local_root, relative_paths)
    assert load_comparable_log(remote_root, relative_paths) == expected


@pytest.mark.parametrize("remote_root", ["minio", "gcs"], indirect=True)
def test_opening_one_listed_file_downloads_only_that_file(remote_root, monkeypatch):
    download_spy = patch_storage_with_spy(storage.download, monkeypatch)
    metadata_spy = patch_storage_with_spy(storage.get_metadata, monkeypatch)
    listing, source = public_datasets.resolve_source(Source(f"{remote_root}/hive"))
    path = pickle.loads(pickle.dumps(listing.paths))[3]  # as Spark sends it to a worker
    assert Path(str(path)) == path == listing.paths[3]
    with open_workspace() as reader_workspace:
        (table,) = open_tables(reader_workspace, path, source, ("user", "item"), {})
        assert table.relation.project("user").distinct().fetchall() == [("3",)]
    assert table.name == f"{remote_root}/hive/user=3/part-0.parquet"
    assert download_spy.call_count == 1
    assert metadata_spy.call_count == 1


def test_changed_object_invalidates_cache_and_fingerprint(remote_directory, monkeypatch):
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 0)
    download_spy = patch_storage_with_spy(storage.download, monkeypatch)
    source = Source(remote_directory)
    fingerprints = set()
    for item in "ab":
        storage.write_bytes(f"{remote_directory}/log.csv", f"user,item\nu,{item}\n")
        for _ in range(2):
            assert load_log(source).items.to_pylist() == [item]
            fingerprints.add(compute_source_fingerprint(source))
    assert len(fingerprints) == download_spy.call_count == 2


@pytest.mark.parametrize(
    ("path", "item_table", "message"),
    [
        ("none", None, "{}/none does not exist"),
        ("*.tsv", None, "{}/*.tsv does not exist"),
        ("bad.csv", None, "{}/bad.csv, line 3"),
        ("split", None, "files in {}/split say"),
        ("split/train.csv", "none.csv", "Cannot read {}/none.csv"),
    ],
)
def test_error_names_the_url(path, item_table, message, minio):
    directory = minio.generate_directory_url()
    valid_content = "user,item,time\nu,a,2024-01-01\n"
    storage.write_bytes(f"{directory}/bad.csv", f"{valid_content}u,b,soon\n")
    for name in ("train", "test", "other"):
        storage.write_bytes(f"{directory}/split/{name}.csv", valid_content)
    item_table_url = f"{directory}/{item_table}" if item_table else None
    with pytest.raises(TfreqError, match=re.escape(message.format(directory))):
        load_log(Source(f"{directory}/{path}", item_table=item_table_url))
