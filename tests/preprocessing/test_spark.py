"""Preprocessing and prediction on a Spark cluster, with the log and the results on MinIO."""

import concurrent.futures
import importlib.util
import io
from unittest import mock

import pandas as pd
import pyspark
import pytest

import tfreq
from tests.helpers import (
    ROOT,
    build_tiny_bindings,
    generate_click_log,
    generate_feature_log,
    skip_exports,
)
from tests.preprocessing.cases import generate_log_and_bindings
from tests.servers import wait_until
from tfreq import TfreqError
from tfreq.data.preprocessing import stored_stage
from tfreq.data.preprocessing.prepared_data import PreparedData
from tfreq.utils import storage
from tfreq.workflows import prepare

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(spark):
    """The cluster with one context for all tests, because starting executors takes long."""
    settings = pyspark.SparkConf().setMaster(spark.url).set("spark.log.level", "FATAL")
    with pyspark.SparkContext(appName="tests", conf=settings):
        yield spark


def upload_log(frame, directory):
    """Writes `frame` as two CSV files below `directory`, and returns the log's path."""
    for index in range(2):
        storage.write_bytes(f"{directory}/log/{index}.csv", frame[index::2].to_csv(index=False))
    return f"{directory}/log"


def read_files(directory):
    """Returns the content of each file below `directory` but the lock, by relative path."""
    paths = [path for path in storage.list_files(str(directory)) if "/.lock" not in path]
    return {path.removeprefix(str(directory)): storage.read_bytes(path) for path in paths}


def assert_same_predictions(directory, expected, sort_columns):
    """Asserts that `directory` is complete, and has the rows of the table `expected`."""
    files = read_files(directory)
    del files["/_SUCCESS"]
    actual = pd.concat(pd.read_parquet(io.BytesIO(content)) for content in files.values())
    pd.testing.assert_frame_equal(
        actual.sort_values(sort_columns, ignore_index=True),
        expected.to_pandas().sort_values(sort_columns, ignore_index=True),
        atol=1e-4,
    )


def test_spark_gives_the_files_and_predictions_of_one_machine(cluster, minio, tmp_path):
    directory = minio.generate_directory_url()
    frame, bindings = generate_log_and_bindings(has_labels=True, has_auxiliary_labels=True)
    log = upload_log(frame, directory)
    options = {"partitions": 2, "bindings": bindings, "refit": False}
    options |= {"target": "action = 'buy'", "value": "price"}
    prepare(log, "click", tmp_path / "data", **options)
    prepare(log, "click", f"{directory}/data", spark=cluster.url, **options)
    assert read_files(f"{directory}/data") == read_files(tmp_path / "data")

    with skip_exports():
        bindings = build_tiny_bindings("sumpooling", epochs=1)
        tfreq.fit(f"{directory}/data", "click", f"{directory}/run", bindings=bindings)
    model = tfreq.load(f"{directory}/run")
    model.predict(log, out=f"{directory}/out", spark=cluster.url, partitions=2)
    assert_same_predictions(f"{directory}/out", model.predict(log), ["user", "time", "item"])

    storage.write_bytes(f"{directory}/other_job/_temporary/0", "another Spark job's output")
    for name in "out", "other_job":
        with pytest.raises(TfreqError, match="is not empty"):
            model.predict(log, out=f"{directory}/{name}", partitions=2)


def test_spark_gives_the_recommendations_of_one_machine(cluster, tmp_path):
    frame, _ = generate_feature_log(False)
    model = tfreq.load(ROOT / "tests/runs/stored/v5-next_item")
    model.predict(frame, out=tmp_path, spark=cluster.url, partitions=2)
    assert_same_predictions(tmp_path, model.predict(frame), ["user", "rank"])


def test_worker_error_is_raised_without_a_traceback(cluster, tmp_path):
    frame = generate_click_log().astype({"time": str})
    frame.loc[700, "time"] = "soon"
    with pytest.raises(TfreqError, match=r"column time: 'soon' is not a time") as error:
        prepare(frame, "next_item", tmp_path, spark=cluster.url, partitions=2)
    assert "Traceback" not in str(error.value)


def test_lost_worker_does_not_change_the_files(cluster, tmp_path):
    options = {"data": generate_click_log(), "config": "next_item", "partitions": 2, "refit": False}
    prepare(out=tmp_path / "local", **options)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        job = pool.submit(prepare, out=tmp_path / "data", spark=cluster.url, **options)
        wait_until(lambda: any(tmp_path.glob("data/shards/0*")), "the first shard")
        cluster.kill_worker()
        assert not job.done()
        job.result()
    assert read_files(tmp_path / "data") == read_files(tmp_path / "local")


def test_store_outage_leaves_an_unfinished_directory(minio, monkeypatch, tmp_path):
    frame = generate_click_log()
    out = minio.generate_directory_url()
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    write_totals = stored_stage.write_totals

    def kill_store_and_write(path, totals):
        """Stops the object store, and then tries to write the totals to it."""
        minio.kill()
        return write_totals(path, totals)

    with (
        mock.patch.object(stored_stage, "write_totals", kill_store_and_write),
        pytest.raises(TfreqError, match="Cannot write"),
    ):
        prepare(frame, "next_item", out, refit=False)
    minio.start()
    with pytest.raises(TfreqError, match="not finished"):
        PreparedData(out)
    for directory in out, tmp_path:
        prepare(frame, "next_item", directory, refit=False)
    assert read_files(out) == read_files(tmp_path)


def test_missing_spark_extra_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TfreqError, match=r"spark extra: pip install"):
        prepare(generate_click_log(), "next_item", tmp_path, spark="local[1]")
