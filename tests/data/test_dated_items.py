"""Item tables with a time column: the as-of join, leaks, updates and errors."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from tfreq.data.examples import dated_attributes
from tfreq.data.examples.item_tables import ItemAvailability, ItemTable
from tfreq.data.examples.schema_files import read_schema, write_schema
from tfreq.data.examples.schema_fitting import extend_schema
from tfreq.data.examples.splitters import LeaveOneOut
from tfreq.data.log import VALUE, Split
from tfreq.data.log_files import read_log, write_log
from tfreq.data.preprocessing.prepared_data import PreparedData
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.data.timeline import Timeline
from tfreq.data.vocabulary import lookup_ids
from tfreq.errors import TfreqError
from tfreq.serving.encoding import Vocabularies
from tfreq.tasks.batches import build_candidate_inputs, build_user_inputs
from tfreq.tensors.timeline_table import TimelineTable
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING, UNKNOWN
from tfreq.workflows import prepare

START = 1_700_006_400  # 2023-11-15, at midnight
DAY = 86_400


def generate_tables(seed=0):
    """Returns 40 days of events, and unsorted versions with repeats, blanks and late starts."""
    rng = np.random.default_rng(seed)
    events = pd.DataFrame(
        {
            "user": rng.integers(20, size=400),
            "item": [f"i{index}" for index in rng.integers(13, size=400)],
            "time": START + rng.integers(160, size=400) * (DAY // 4),
        }
    ).drop_duplicates(["user", "time"])
    versions = pd.DataFrame(
        {
            "item": [f"i{index}" for index in rng.integers(12, size=200)],
            "valid_from": START + rng.integers(45, size=200) * DAY,
            "price": rng.choice([1, 2.5, 4, np.nan], size=200),
            "status": rng.choice(["sold out", "in stock", ""], size=200),
        }
    )
    return events, versions.drop_duplicates(["item", "valid_from"])


def read_tables(tmp_path, events, versions, **settings):
    path = tmp_path / "items.csv"
    versions.to_csv(path, index=False)
    return load_log(Source(item_table=str(path), **settings), events)


def join_with_pandas(items, times, versions):
    requests = pd.DataFrame({"item": items, "time": times.astype(int)}).reset_index()
    joined = pd.merge_asof(
        requests.sort_values("time"),
        versions.sort_values("valid_from"),
        left_on="time",
        right_on="valid_from",
        by="item",
    )
    return joined.sort_values("index")


def encode_with_pandas(schema, item_indices, times, versions):
    """Returns the ids of `price` and `status` that an independent as-of join gives."""
    items = schema.catalog.get_raw_ids(item_indices).to_pylist()
    joined = join_with_pandas(items, times, versions)
    price, status = (encoder.vocabulary.to_pylist() for encoder in schema.encoders)
    price_ids = NUM_RESERVED_IDS + np.digitize(joined["price"], price)
    status_ids = {value: NUM_RESERVED_IDS + index for index, value in enumerate(status)}
    return np.column_stack(
        [
            np.where(joined["price"].isna(), UNKNOWN, price_ids),
            joined["status"].map(status_ids).fillna(UNKNOWN),
        ]
    )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    log = read_tables(tmp_path_factory.mktemp("dated"), *generate_tables(), value="price")
    return Data().prepare_training(log)


@pytest.mark.parametrize("seed", range(4))
def test_values_histories_and_candidates_match_merge_asof(tmp_path, seed):
    events, versions = generate_tables(seed)
    log = read_tables(tmp_path, events, versions, value="price")
    items = log.items.take(log.rows["item"]).to_pylist()
    expected_values = join_with_pandas(items, log.rows["time"], versions)["price"]
    np.testing.assert_array_equal(log.rows[VALUE], expected_values)

    dataset = Data().prepare_training(log)
    schema = dataset.schema
    samples = dataset.splits[Split.TEST]
    newest_events = samples.end - 1
    history = build_user_inputs(schema, dataset.events, samples, 3)["history"]
    expected_history = encode_with_pandas(
        schema, dataset.events.items[newest_events], dataset.events.times[newest_events], versions
    )
    np.testing.assert_array_equal(history[:, -1, 1:], expected_history)

    candidates = np.tile(np.arange(NUM_RESERVED_IDS, schema.catalog.size), (len(samples), 1))
    for request_time in None, samples.time - 3 * DAY:
        rows = dataclasses.replace(samples, request_time=request_time)
        fields = build_candidate_inputs(schema, rows, candidates)["candidates"]
        times = np.repeat(samples.time if request_time is None else request_time, fields.shape[1])
        expected_fields = encode_with_pandas(schema, candidates.ravel(), times, versions)
        np.testing.assert_array_equal(fields[..., 1:].reshape(-1, 2), expected_fields)


@pytest.mark.parametrize("version_count", [0, 1, 7, 300])
def test_numpy_and_graph_lookups_match_linear_search(version_count):
    rng = np.random.default_rng(version_count)
    keys = rng.integers(5, size=version_count)
    times = rng.permutation(version_count).astype(float)
    values = rng.integers(1, 4, size=version_count, dtype="int32")
    timeline = Timeline.from_rows(keys, times, values, key_count=6)
    query_keys = rng.integers(6, size=200, dtype="int32")
    query_times = np.append(rng.integers(-1, version_count + 1, size=190), [np.nan] * 10)
    expected = []
    for key, time in zip(query_keys, query_times, strict=True):
        mask = (keys == key) & ~(times > time)
        expected.append(values[mask][np.argmax(times[mask])] if mask.any() else 0)
    assert timeline.look_up(query_keys, query_times, 0).tolist() == expected
    assert TimelineTable(timeline).look_up(query_keys, query_times)[0].numpy().tolist() == expected


@pytest.mark.parametrize("splitter", [None, LeaveOneOut()])
def test_later_versions_change_no_training_input(tmp_path, splitter):
    events, versions = generate_tables()
    settings = Data(split=splitter)
    original = settings.prepare_training(read_tables(tmp_path, events, versions, value="price"))
    is_late = versions["valid_from"] > original.trained_rows.end_time
    assert is_late.sum() > 10
    versions.loc[is_late, ["price", "status"]] = [999, "recalled"]
    versions.loc[-1] = ["i12", versions["valid_from"].max(), 5, "in stock"]
    changed = settings.prepare_training(read_tables(tmp_path, events, versions, value="price"))

    def list_training_inputs(dataset):
        schema = dataset.schema
        catalog = schema.catalog
        samples = dataset.splits[Split.TRAIN]
        return [
            [encoder.vocabulary.to_pylist() for encoder in schema.encoders],
            [catalog.attributes, catalog.values, catalog.is_recommendable],
            build_user_inputs(schema, dataset.training_events, samples, 8),
            build_candidate_inputs(schema, samples, samples.target[:, None]),
        ]

    np.testing.assert_equal(list_training_inputs(changed), list_training_inputs(original))
    assert changed.compute_fingerprint() != original.compute_fingerprint()


def test_catalog_reads_no_version_after_oldest_held_out_row(tmp_path):
    events, versions = generate_tables()
    events = events[(events["user"] > 0) | (events["time"] < START + 20 * DAY)]
    versions = versions[(versions["item"] != "i0") | (versions["valid_from"] > START + 20 * DAY)]
    log = read_tables(tmp_path, events, versions)
    catalog = Data(split=LeaveOneOut()).prepare_training(log).schema.catalog
    attributes = dict(zip(catalog.ids.to_pylist(), catalog.attributes[2:].tolist(), strict=True))
    assert attributes["i0"] == [UNKNOWN, UNKNOWN]
    assert min(attributes["i1"]) > UNKNOWN


def test_daily_snapshots_are_compacted(tmp_path):
    events, _ = generate_tables()
    days = pd.date_range("2023-11-15", periods=40)
    versions = pd.DataFrame({"item": "i1", "date": days, "price": [3] * 30 + [2] * 10})
    timeline = read_tables(tmp_path, events, versions).item_versions["price"].timeline
    assert timeline.times.tolist() == [START, START + 30 * DAY]


@pytest.mark.parametrize(
    "texts",
    [
        ["2023-11-15", "2023-11-16"],
        ["2023-11-15T01:00:00+01:00", "2023-11-16T00:00:00Z"],
        [20231115, 20231116],
        [START * 1000, (START + DAY) * 1000],
        ["15/11/2023", "16/11/2023"],
    ],
)
def test_version_times_are_parsed_like_log_times(tmp_path, texts):
    versions = pd.DataFrame({"item": "i1", "Updated At": texts, "stock": [1, 0]})
    log = read_tables(tmp_path, generate_tables()[0], versions)
    assert log.item_versions["stock"].timeline.times.tolist() == [START, START + DAY]


def test_parquet_timestamps_and_named_time_column(tmp_path):
    versions = pd.DataFrame({"item": ["i1"], "since": pd.to_datetime(["2023-11-16"]), "price": 2})
    versions.to_parquet(tmp_path / "items.parquet")
    source = Source(item_table=str(tmp_path / "items.parquet"), item_table_time="since")
    log = load_log(source, generate_tables()[0])
    assert log.item_versions["price"].timeline.times.tolist() == [START + DAY]


@pytest.mark.parametrize("copy_count", [1, 2])
def test_table_without_changes_is_not_dated(tmp_path, copy_count):
    table = pd.DataFrame({"item": ["i1", "i2"], "date": "soon", "brand": "a", "price": [3, 1e9]})
    log = read_tables(
        tmp_path, generate_tables()[0], pd.concat([table] * copy_count), value="price"
    )
    schema = Data().prepare_training(log).schema
    assert [feature.name for feature in schema.features] == ["brand"]
    assert schema.catalog.versions is None
    values = pd.Series(schema.catalog.values[NUM_RESERVED_IDS:], schema.catalog.ids.to_pylist())
    assert values.dropna().to_dict() == {"i1": 3, "i2": 1e9}


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"date": ["2023-11-15"] * 2}, {}, "'i1' twice.*price and the same date, 2023-11-15"),
        ({"date": ["2023-11-15", ""]}, {}, "'i1' with a blank date"),
        ({"date": ["2023-11-15", "soon"]}, {}, "line 3, column date.*soon"),
        ({"date": ["2025-01-01", "2025-01-02"]}, {}, "oldest version.*2025-01-01"),
        ({"since": [1, 2]}, {"value": "price"}, "twice.*Source.item_table_time"),
        ({"date": [1, 2]}, {"item_table_time": "since"}, "no such column"),
        ({"date": [1, 2]}, {"columns": {"time": None}}, "log has no time column"),
        ({"date": [1, 2]}, {"columns": {"time": None}, "value": "price"}, "log has no time"),
    ],
)
def test_invalid_tables_raise_clear_errors(tmp_path, columns, settings, message):
    versions = pd.DataFrame({"item": "i1", "price": [1, 2], **columns})
    with pytest.raises(TfreqError, match=message):
        Data().prepare_training(read_tables(tmp_path, generate_tables()[0], versions, **settings))


def test_log_and_schema_keep_versions_in_files(tmp_path, dataset):
    log = read_tables(tmp_path, *generate_tables(), value="price")
    write_log(str(tmp_path / "log.arrow"), log)
    restored = Data().prepare_training(read_log(str(tmp_path / "log.arrow")))
    schema = read_schema(write_schema(restored.schema, str(tmp_path)), str(tmp_path))
    restored = dataclasses.replace(restored, schema=schema)
    assert restored.compute_fingerprint() == dataset.compute_fingerprint()
    assert schema.catalog.versions.catalog_time == dataset.trained_rows.end_time


@pytest.mark.parametrize("time_column", [{}, {"valid_from": START + 50 * DAY}])
def test_later_table_updates_values_and_filters_but_not_history(tmp_path, dataset, time_column):
    path = tmp_path / "update.csv"
    update = {"item": ["i1", "new"], "price": [77, 5], "status": ["recalled", "in stock"]}
    pd.DataFrame(update | time_column).to_csv(path, index=False)
    original = dataset.schema
    table = ItemTable.read(original, Source(value="price"), str(path))
    schema = table.apply_to_schema(original)
    ids = schema.catalog.ids.to_pylist()
    indices = [NUM_RESERVED_IDS + ids.index(item) for item in ("i1", "new")]
    assert schema.catalog.values[indices].tolist() == [77, 5]
    assert schema.catalog.is_recommendable[indices].all()
    np.testing.assert_array_equal(schema.catalog.attributes[:-1], original.catalog.attributes)
    events = dataset.events
    np.testing.assert_array_equal(
        schema.gather_attributes(events.items, events.times), events.item_attributes
    )
    filter_schema = table.build_availability(schema, is_complete=False).schema
    statuses = ["", "", *filter_schema.encoders[1].vocabulary.to_pylist()]
    status_ids = filter_schema.catalog.attributes[indices, 1]
    assert [statuses[status_id] for status_id in status_ids] == ["recalled", "in stock"]


def test_filters_read_newest_versions(dataset):
    schema = dataset.schema
    items = np.arange(NUM_RESERVED_IDS, schema.catalog.size)
    expected = encode_with_pandas(schema, items, items * 0 + 2 * START, generate_tables()[1])
    np.testing.assert_array_equal(ItemAvailability(schema).schema.catalog.attributes[2:], expected)


def test_warm_start_keeps_versions_that_newer_table_lacks(tmp_path, dataset):
    events, versions = generate_tables()
    newer_versions = versions[versions["valid_from"] > START + 20 * DAY]
    log = read_tables(tmp_path, events[::-1], newer_versions, value="price")
    updated = Data().prepare_training(log, base=dataset.schema)
    schema = updated.schema
    expected = encode_with_pandas(schema, updated.events.items, updated.events.times, versions)
    np.testing.assert_array_equal(updated.events.item_attributes, expected)

    features = dataset.schema.features
    log = read_tables(tmp_path, events, versions.drop_duplicates("item"), features=features)
    with pytest.raises(TfreqError, match=r"has versions of .*Source\.item_table_time"):
        Data().prepare_training(log, base=dataset.schema)


def test_limit_drops_oldest_versions_and_never_substitutes_later_ones(dataset, monkeypatch):
    monkeypatch.setattr(dated_attributes, "MAX_STORED_VERSION_COUNT", 40)
    schema = dated_attributes.limit_versions(dataset.schema)
    assert 30 <= len(schema.catalog.versions.ids["price"].times) <= 40
    events = dataset.events
    attributes = schema.gather_attributes(events.items, events.times)
    is_changed = attributes != events.item_attributes
    assert is_changed.any()
    assert (attributes[is_changed] == UNKNOWN).all()
    assert not is_changed[events.times == events.times.max()].any()


def test_prediction_reads_undated_table_as_newest_version(tmp_path, dataset):
    table = pd.DataFrame({"item": ["i1"], "price": 4, "status": ""})
    log = read_tables(tmp_path, generate_tables()[0], table, features=dataset.schema.features)
    schema = extend_schema(dataset.schema, log)
    events = dataset.events
    np.testing.assert_array_equal(
        schema.gather_attributes(events.items, events.times), events.item_attributes
    )
    item = lookup_ids(pa.array(["i1"]), schema.catalog.ids)
    expected = encode_with_pandas(schema, item, np.ones(1), table.assign(valid_from=0))
    np.testing.assert_array_equal(schema.gather_attributes(item, np.nan), expected)
    with pytest.raises(TfreqError, match="has versions of"):
        extend_schema(dataset.schema, log, is_test=True)


def test_request_reads_versions_by_its_times_unless_it_overrides_them(dataset):
    schema = dataset.schema
    vocabularies = Vocabularies(schema, schema, first_placeholder=None, decodes_all_items=False)
    items = np.append([PADDING, UNKNOWN], dataset.events.items[2:40]).astype("int32")[None]
    times = dataset.events.times[None, :40]

    def read_attributes(list_name, **request):
        tensors = {name: tf.constant(values) for name, values in request.items()}
        return vocabularies.get_item_fields(items, tensors, list_name).numpy()[..., 1:]

    expected = schema.gather_attributes(items, times)
    np.testing.assert_array_equal(read_attributes("history", times=times), expected)
    np.testing.assert_array_equal(
        read_attributes("candidates", now=times[:, 9]), schema.gather_attributes(items, times[0, 9])
    )
    np.testing.assert_array_equal(
        read_attributes("history"), schema.gather_attributes(items, np.inf)
    )
    expected[0, 5, 1] = NUM_RESERVED_IDS + 1
    statuses = [[""] * 5 + ["sold out"] + [""] * 34]
    attributes = read_attributes("history", times=times, history_status=statuses)
    np.testing.assert_array_equal(attributes, expected)


def test_prepared_data_matches_merge_asof(tmp_path):
    events, versions = generate_tables()
    events.to_csv(tmp_path / "log.csv", index=False)
    versions.to_csv(tmp_path / "items.csv", index=False)
    bindings = [f"Source.item_table = '{tmp_path}/items.csv'"]
    output_directory = tmp_path / "prepared"
    prepare(
        tmp_path / "log.csv",
        "next_item",
        output_directory,
        value="price",
        bindings=bindings,
        partitions=2,
        quiet=True,
    )
    prepared = PreparedData(str(output_directory)).load_dataset("tested", 1000)
    assert prepared.schema.catalog.versions.catalog_time == prepared.trained_rows.end_time
    for index in range(prepared.partition_count):
        partition = prepared.read_partition(index, range(prepared.shard_count))
        events = partition.events
        expected = encode_with_pandas(prepared.schema, events.items, events.times, versions)
        np.testing.assert_array_equal(events.item_attributes, expected)
        items = prepared.schema.catalog.get_raw_ids(events.items).to_pylist()
        expected_values = join_with_pandas(items, events.times, versions)["price"]
        np.testing.assert_array_equal(events.values, expected_values)
