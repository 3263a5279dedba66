"""A sample reads only what was known strictly before it, for both tasks and every splitter."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from tests.helpers import generate_sequential_log
from tests.tasks.cases import create_click_task
from tfreq import TfreqError
from tfreq.data.examples import trained_rows
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.splitters import DateCut, LeaveOneOut, TimeSplit
from tfreq.data.log import InteractionLog, Split
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.features import staleness
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.offline_count_inputs import OfflineCountInputBuilder
from tfreq.features.statistics_snapshot import StatisticsSnapshot
from tfreq.features.user_history import UserHistory, compute_time_delta_buckets
from tfreq.tasks.batches import TrainingStep, build_candidate_inputs, build_user_inputs
from tfreq.utils.ids import NUM_RESERVED_IDS

FEATURES = [
    {"name": "brand", "scope": "item"},
    {"name": "age", "scope": "user", "kind": "numeric"},
    {"name": "action", "scope": "event"},
    {"name": "words", "scope": "request", "kind": "multi"},
]
SPLITTERS = {
    "time": TimeSplit(),
    "leave-one-out": LeaveOneOut(),
    "date": DateCut("1970-01-01T00:00:30", before=50, after=4),
    "files": None,
}


def generate_frame(rng, row_count, has_labels):
    """Returns a log with many equal times, whose attributes change at random to expose leaks."""
    frame = pd.DataFrame({"user": rng.integers(8, size=row_count)})
    frame["item"] = rng.integers(60, size=row_count)
    frame["time"] = rng.integers(40, size=row_count)
    for name in "brand", "age", "action":
        frame[name] = rng.integers(500, size=row_count)
    frame["words"] = ["|".join(map(str, pair)) for pair in rng.integers(500, size=(row_count, 2))]
    frame["file"] = rng.choice(["train", "train", "valid", "test"], row_count)
    return frame.assign(label=rng.integers(2, size=row_count)) if has_labels else frame


def generate_distinct_frame(rng, row_count, has_labels):
    """Returns the result of `generate_frame` without rows that repeat a user, item and time."""
    return generate_frame(rng, row_count, has_labels).drop_duplicates(["user", "item", "time"])


def read_frame(frame, splitter_name, directory) -> InteractionLog:
    """Reads `frame`. For the splitter "files", it is first written to one file for each split."""
    if splitter_name != "files":
        return load_log(Source(features=FEATURES), frame)
    for name, rows in frame.groupby("file"):
        rows.to_csv(directory / f"{name}.csv", index=False)
    return load_log(Source(str(directory), features=FEATURES))


def build_count_inputs(encoded: EncodedLog, sample: Samples):
    """Builds the count inputs of one sample, without padding and without raw item indices.

    The indices of untrained items depend on the log, so only matches with the target are kept.
    """
    inputs = OfflineCountInputBuilder(
        encoded.schema, encoded.impressions, 0.0, live=True
    ).build_inputs(sample)
    if encoded.impressions:
        mask = inputs["impressions"][..., 0] > 0
        inputs |= {name: inputs[name][mask] for name in ("impressions", "outcomes", "ages")}
        inputs["impressions"][:, 0] = inputs["impressions"][:, 0] == sample.target
    return inputs | {"keys": inputs["keys"][..., 1:]}


def build_reranker_inputs(encoded: EncodedLog, sample: Samples):
    """Builds the time inputs of one sample, and the history that the reranker reads."""
    history = UserHistory.from_samples(encoded.events, sample, 100)
    mask = history.items > 0
    return {
        "gaps": compute_time_delta_buckets(encoded.events, sample, 100, None, None),
        "history_ids": encoded.schema.catalog.get_raw_ids(history.items[mask]).to_numpy(False),
        "history_times": history.times[mask],
        "now": history.now,
    }


def build_model_inputs(row, log: InteractionLog, schema: Schema):
    """Builds all that a model of either task reads for the sample of the frame's `row`."""
    encoded = EncodedLog.encode_for_trained_model(log, schema)
    schema = encoded.schema
    samples = encoded.build_samples()
    is_match = log.users.take(samples.user).to_numpy(False) == str(row["user"])
    is_match &= log.rows["time"] == row["time"]
    is_match &= schema.catalog.get_raw_ids(samples.target).to_numpy(False) == str(row["item"])
    sample = samples[np.flatnonzero(is_match)[:1]]
    inputs = build_user_inputs(schema, encoded.events, sample, 50)
    inputs |= build_candidate_inputs(schema, sample, sample.target[:, None])
    inputs |= build_count_inputs(encoded, sample)
    if "label" not in log.rows:
        inputs |= build_reranker_inputs(encoded, sample)
        assert inputs["now"] == row["time"]
    return {name: values.tolist() for name, values in inputs.items()}


def replace_future(frame, row, rng):
    """Returns `frame` with other rows from the time of `row` on, and another outcome for `row`."""
    has_labels = "label" in frame
    future = generate_frame(rng, 200, has_labels)
    future["item"] += 30
    future = future[(future["time"] >= row["time"]) & (future["item"] != row["item"])]
    changed_row = frame.loc[[row.name]].assign(action=-1)
    if has_labels:
        changed_row["label"] = 1 - row["label"]
    changed = pd.concat([future, changed_row, frame[frame["time"] < row["time"]]])
    return changed.sample(frac=1, random_state=0)


@pytest.mark.parametrize("splitter_name", SPLITTERS)
@pytest.mark.parametrize("has_labels", [False, True])
def test_model_inputs_do_not_depend_on_simultaneous_or_later_rows(
    has_labels, splitter_name, tmp_path
):
    seed = list(SPLITTERS).index(splitter_name)
    rng = np.random.default_rng(seed)
    frame = generate_distinct_frame(rng, 400, has_labels)
    log = read_frame(frame, splitter_name, tmp_path)
    dataset = Data(SPLITTERS[splitter_name]).prepare_training(log, clicks_only=not has_labels)

    times = log.rows["time"]
    users = log.rows["user"]
    is_event = log.rows["label"] > 0 if has_labels else np.ones(len(log), dtype=bool)
    samples = dataset.splits[Split.TEST]
    for index, start, end in zip(samples.row, samples.start, samples.end, strict=True):
        is_earlier = (users == users[index]) & (times < times[index])
        assert np.flatnonzero(is_earlier[is_event]).tolist() == list(range(start, end))

    for _, row in frame[frame["time"] > 10].sample(3, random_state=seed).iterrows():
        changed_log = read_frame(replace_future(frame, row, rng), splitter_name, tmp_path)
        expected = build_model_inputs(row, log, dataset.schema)
        assert build_model_inputs(row, changed_log, dataset.schema) == expected


def select_held_out_rows(frame, splitter_name):
    """Returns the mask of the rows of `frame` that the named splitter holds out."""
    masks = {
        "time": frame["time"] >= frame["time"].quantile(0.8, interpolation="higher"),
        "leave-one-out": frame.groupby("user")["time"].rank(method="dense", ascending=False) <= 2,
        "date": frame["time"] >= 30,
        "files": frame["file"] != "train",
    }
    return masks[splitter_name]


def get_vocabularies(dataset: Dataset):
    """Returns the ids and attributes of the embedded items, and the encoders."""
    catalog = dataset.schema.catalog
    embedded_ids = catalog.ids[: catalog.num_embedded].to_pylist()
    return (
        embedded_ids,
        catalog.attributes[: catalog.num_embedding_rows].tolist(),
        dataset.schema.encoders,
    )


def compute_item_statistics(dataset: Dataset):
    """Computes the reranker's statistics of the embedded items."""
    row_count = dataset.schema.catalog.num_embedding_rows
    snapshot = StatisticsSnapshot.from_statistics(ItemStatistics(dataset))
    return [table[:row_count].round(4).tolist() for table in snapshot]


@pytest.mark.parametrize("splitter_name", SPLITTERS)
@pytest.mark.parametrize("has_labels", [False, True])
def test_vocabularies_and_item_statistics_do_not_depend_on_held_out_rows(
    has_labels, splitter_name, tmp_path
):
    frame = generate_distinct_frame(np.random.default_rng(0), 400, has_labels)
    is_held_out = select_held_out_rows(frame, splitter_name)
    changed = frame.copy()
    changed.loc[is_held_out, ["brand", "age", "action"]] += 1000
    changed.loc[is_held_out, "item"] = np.arange(100, 100 + is_held_out.sum())
    changed.loc[is_held_out, "words"] = "x|y|z"
    data = Data(SPLITTERS[splitter_name])
    dataset, changed_dataset, reversed_dataset = (
        data.prepare_training(read_frame(rows, splitter_name, tmp_path), clicks_only=not has_labels)
        for rows in (frame, changed, changed[::-1])
    )
    assert get_vocabularies(changed_dataset) == get_vocabularies(dataset)
    assert get_vocabularies(reversed_dataset) == get_vocabularies(dataset)
    assert compute_item_statistics(changed_dataset) == compute_item_statistics(dataset)


@pytest.mark.parametrize("splitter_name", SPLITTERS)
def test_training_counts_exclude_held_out_and_later_labels(splitter_name, tmp_path):
    frame = generate_distinct_frame(np.random.default_rng(0), 600, has_labels=True)
    log = read_frame(frame, splitter_name, tmp_path)
    data = Data(SPLITTERS[splitter_name])

    def build_early_count_inputs(labels):
        """Builds the count inputs of the training samples up to time 20, with these `labels`."""
        dataset = data.prepare_training(dataclasses.replace(log, rows=log.rows | {"label": labels}))
        samples = dataset.splits[Split.TRAIN]
        indices = np.flatnonzero(samples.time <= 20)
        task = create_click_task(dataset, counters="live")
        inputs = task.build_batch(samples, indices, 1, TrainingStep(StatelessRandom(0, 0), 0))[
            "inputs"
        ]["counters"]
        inputs["outcomes"] *= inputs["impressions"][..., :1] > 0
        return {name: values.tolist() for name, values in inputs.items()}

    labels = log.rows["label"]
    expected = build_early_count_inputs(labels)
    is_unavailable = ~data.prepare_training(log).train_impression_mask | (log.rows["time"] >= 20)
    assert build_early_count_inputs(labels ^ is_unavailable) == expected
    assert build_early_count_inputs(labels ^ ~is_unavailable) != expected


def test_impressions_of_one_list_are_hidden_from_each_other_despite_an_order_column():
    rows = np.arange(60)
    frame = pd.DataFrame(
        {"user": 1, "item": rows % 7, "time": rows // 3, "slot": rows % 3, "label": rows % 2}
    )
    samples = (
        Data()
        .prepare_training(load_log(Source(columns={"order": "slot"}), frame))
        .splits[Split.TRAIN]
    )
    assert samples.impression_range[:, 1].tolist() == (3 * samples.time).tolist()


@pytest.mark.parametrize("scope", ["item", "user"])
@pytest.mark.parametrize("non_click_brand", ["", "unknown", "acme"])
def test_attribute_of_a_row_does_not_reveal_its_label(scope, non_click_brand, monkeypatch):
    monkeypatch.setattr(staleness, "RARE_ID_IMPRESSION_COUNT", 0)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(1500, size=(2000, 2)), columns=["user", "item"])
    frame = frame.assign(time=range(2000), label=rng.integers(2, size=2000))
    frame["brand"] = np.where(frame["label"], "acme", non_click_brand)
    dataset = Data().prepare_training(
        load_log(Source(features=[{"name": "brand", "scope": scope}]), frame)
    )
    brand_id = NUM_RESERVED_IDS + dataset.schema.encoders[0].vocabulary.to_pylist().index("acme")
    task = create_click_task(dataset, unknown_rate=0)
    for split, samples in task.splits.items():
        step = TrainingStep(StatelessRandom(0, 0), 0) if split == Split.TRAIN else None
        inputs = task.build_batch(samples, np.arange(len(samples)), 1, step)["inputs"]
        is_click = samples.label == 1
        ids = inputs["candidates"][:, 0, 1] if scope == "item" else inputs["context"][:, 0]
        has_brand = ids == brand_id
        assert has_brand[is_click].mean() == pytest.approx(has_brand[~is_click].mean(), abs=0.12)
        is_static = non_click_brand == "acme"
        assert has_brand[is_click].all() == is_static
        if scope == "item":
            has_key = inputs["counters"]["keys"][:, 0, 1] == brand_id
            assert has_key[is_click].mean() == pytest.approx(has_key[~is_click].mean(), abs=0.12)


@pytest.mark.parametrize("sampling", ["uniform", "popularity"])
def test_negatives_are_earlier_items_that_are_as_new_as_the_click(sampling):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"user": rng.integers(300, size=8000), "time": np.arange(8000)})
    frame["item"] = frame["time"] // 40 + rng.integers(50, size=8000)
    first_times = frame.groupby("item")["time"].min()
    dataset = Data().prepare_training(load_log(Source(), frame))
    catalog = dataset.schema.catalog
    raw_ids = catalog.ids.cast("int32").to_numpy()
    task = create_click_task(dataset, sampling=sampling)
    for split, samples in task.splits.items():
        random = StatelessRandom(0, 0) if split == Split.TRAIN else None
        item_indices = task.select_candidates(samples, np.arange(len(samples)), random)[0]
        positives, negatives = raw_ids[item_indices - NUM_RESERVED_IDS].T
        click_times = dataset.events.times[samples.end]
        assert (first_times[negatives] < click_times).all()
        assert (negatives != positives).all()
        assert np.mean(negatives >= click_times // 40) > 0.8
        differs_in_embedding = np.diff(catalog.has_embedding(item_indices))
        assert differs_in_embedding.mean() < 0.02


def load_log_with_user_suffix(frame, suffix) -> InteractionLog:
    """Loads `frame` with `suffix` after each user id, and with one user id that is no number."""
    frame = frame.assign(user=frame["user"].astype(str) + suffix)
    return load_log(Source(), pd.concat([frame, frame[:1].assign(user="bob")]))


@pytest.mark.parametrize(("parent_suffix", "suffix"), [("", ".0"), (".0", ""), (".0", ".0")])
def test_parent_rows_are_recognized_in_another_user_id_format(parent_suffix, suffix):
    frame = generate_sequential_log().drop(columns="time")
    parent = Data().prepare_training(load_log_with_user_suffix(frame, parent_suffix))
    is_trained = parent.trained_rows.compute_trained_mask(load_log_with_user_suffix(frame, suffix))
    assert is_trained.sum() == parent.count_samples(Split.TRAIN)


def test_stored_hashes_of_unnormalized_user_ids_are_recognized(monkeypatch):
    log = load_log_with_user_suffix(generate_sequential_log().drop(columns="time"), ".0")
    with monkeypatch.context() as patch:
        patch.setattr(trained_rows, "strip_zero_fraction", lambda ids: ids)
        parent = Data().prepare_training(log)
    assert parent.trained_rows.compute_trained_mask(log).sum() == parent.count_samples(Split.TRAIN)


def build_prejoined_dataset(directory, **examples_by_split) -> Dataset:
    """Builds a dataset in which 30 users each have one `(history, target)` in each split."""
    for name, (history, target) in examples_by_split.items():
        lines = [f"{user},{target},{'^'.join(history)}" for user in range(30)]
        (directory / f"{name}.csv").write_text("\n".join(["user,item,item_his", *lines]))
    return Data().prepare_training(load_log(Source(str(directory))))


def test_prejoined_training_history_masks_a_held_out_target(tmp_path):
    dataset = build_prejoined_dataset(
        tmp_path, train=("abcd", "e"), valid=("x", "y"), test=("ab", "c")
    )
    samples = dataset.splits[Split.TRAIN]
    is_visible = dataset.train_event_mask[samples.start[0] : samples.end[0]]
    assert is_visible.tolist() == [True, True, False, True]


def test_prejoined_history_that_ends_with_its_target_is_rejected(tmp_path):
    with pytest.raises(TfreqError, match="own item at the end"):
        build_prejoined_dataset(tmp_path, train=("ab", "b"), valid=("xy", "y"), test=("ac", "c"))
