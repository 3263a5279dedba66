"""The builders of the public datasets, and any TensorFlow dataset as a source."""

import dataclasses
import functools
import gzip
import http.server
import shutil
import threading

import numpy as np
import pytest

from tests.data.test_public_datasets import RAW_FORMATS, write_raw_files
from tests.data.test_reading import get_feature_values, list_rows
from tfreq import TfreqError
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.public_datasets import DATASETS
from tfreq.data.readers.source import Source

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def tfds(tmp_path, monkeypatch):
    """The TFDS module, with a temporary data directory."""
    import tensorflow_datasets

    # It reads TFDS_DATA_DIR only once, when it is imported.
    monkeypatch.setattr(tensorflow_datasets.core.constants, "DATA_DIR", str(tmp_path))
    return tensorflow_datasets


@pytest.fixture(autouse=True)
def server_directory(tmp_path, monkeypatch):
    """The directory of a local HTTP server that replaces every download URL."""
    (directory := tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name, dataset in DATASETS.items():
            url = dataset.url and f"http://127.0.0.1:{server.server_port}/{get_download_name(name)}"
            monkeypatch.setitem(DATASETS, name, dataclasses.replace(dataset, url=url))
        yield directory
        server.shutdown()


@pytest.fixture
def manual_directory(tmp_path):
    """TFDS's directory for manual downloads."""
    (directory := tmp_path / "downloads/manual").mkdir(parents=True)
    return directory


def get_download_name(name):
    """Returns the file name in the download URL of the dataset `name`."""
    return DATASETS[name].url.rpartition("/")[2]


def build_and_load(name):
    """Builds the TFDS dataset of the public dataset `name`, and loads it as a log."""
    return load_log(Source(f"tfds:tfreq_{name.replace('-', '')}"))


def write_download(name, raw_directory, directory):
    """Writes the raw file of `name` into `directory`, compressed as its site offers it."""
    write_raw_files(name, raw_directory)
    if (path := directory / get_download_name(name)).suffix == ".gz":
        path.write_bytes(gzip.compress((raw_directory / RAW_FORMATS[name].file_name).read_bytes()))
    else:
        shutil.make_archive(path.with_suffix(""), "zip", raw_directory.parent, raw_directory.name)


@pytest.mark.parametrize("name", DATASETS)
def test_builder_gives_the_same_log_as_the_raw_file(name, manual_directory):
    write_raw_files(name, manual_directory)
    expected_log = load_log(Source(str(manual_directory), name))
    for suffix in (
        ".zip.md5",
        ".part",
        ".0",
    ):  # files that sites and browsers leave beside a download
        (manual_directory / f"{RAW_FORMATS[name].file_name}{suffix}").write_text("0123\n")
    log = build_and_load(name)
    assert list_rows(log) == list_rows(expected_log)
    assert {*get_feature_values(log)} == {*get_feature_values(expected_log)}


@pytest.mark.parametrize("is_manual", [False, True])
@pytest.mark.parametrize("name", ["beauty", "lastfm"])
def test_compressed_download_is_unpacked(
    name, is_manual, server_directory, manual_directory, tmp_path
):
    write_download(name, tmp_path / "raw", manual_directory if is_manual else server_directory)
    assert list_rows(build_and_load(name)) == list_rows(
        load_log(Source(str(tmp_path / "raw"), name))
    )


def test_missing_or_corrupt_download_is_reported(server_directory, manual_directory):
    (manual_directory / "UserBehavior.csv.zip.md5").write_text("0123\n")
    with pytest.raises(TfreqError, match=r"Download UserBehavior\.csv from https://tianchi"):
        build_and_load("taobao")
    with pytest.raises(TfreqError, match=r"Cannot load the TFDS dataset tfreq_lastfm: .* 404"):
        build_and_load("lastfm")
    (server_directory / "ml-1m.zip").write_text("<html>Try again later</html>")
    with pytest.raises(TfreqError, match="Cannot load the TFDS dataset tfreq_ml1m"):
        build_and_load("ml-1m")


def test_two_matching_raw_files_are_rejected(manual_directory):
    write_raw_files("beauty", manual_directory)
    (manual_directory / "reviews_Beauty.json").write_text("{}\n")
    with pytest.raises(TfreqError, match=r"reviews_Beauty\.json and reviews_Beauty_5\.json"):
        build_and_load("beauty")


def test_any_tfds_dataset_of_events_is_a_source(tfds):
    class SyntheticRatings(tfds.core.GeneratorBasedBuilder):
        """Three ratings of one user, with one event per example."""

        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            """Returns the features."""
            features = {"user_id": np.str_, "movie_id": np.str_, "timestamp": np.int64}
            features["genres"] = tfds.features.Sequence(np.int64)
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            """Returns the one split."""
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            """Yields the key and the features of each rating."""
            for index in range(3):
                yield (
                    index,
                    {
                        "user_id": "u",
                        "movie_id": f"m{index}",
                        "timestamp": index,
                        "genres": [*range(index)],
                    },
                )

    log = load_log(Source("tfds:synthetic_ratings@train"))
    assert list_rows(log) == [("u", "m0", 0), ("u", "m1", 1), ("u", "m2", 2)]
    assert set(get_feature_values(log)["genres"]) == {None, "0", "0|1"}
