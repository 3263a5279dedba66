"""No sample sees its future, and each splitter follows its protocol."""

import numpy as np
import pandas as pd
import pytest

from tfreq import TfreqError
from tfreq.data.examples.samples import Dataset
from tfreq.data.examples.splitters import DateCut, LeaveOneOut, TimeSplit
from tfreq.data.log import Split
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN


def generate_frame(seed, has_labels=False):
    """Returns a log with many equal times, in which each row's item is its row index."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"user": rng.integers(12, size=300), "item": np.arange(300)})
    frame["time"] = rng.integers(40, size=300)
    return frame.assign(label=rng.integers(2, size=300)) if has_labels else frame


def read_frame(frame, features=None):
    """Reads `frame` as a log that keeps repeats, and that orders equal times by row."""
    return load_log(Source(features=features, repeats="keep", ties="file"), frame)


def build_dataset(frame, splitter=None, features=None, **settings) -> Dataset:
    """Reads and preprocesses `frame`, with the `settings` of `Data`."""
    return Data(splitter, **settings).prepare_training(read_frame(frame, features))


def list_raw_samples(dataset: Dataset, split):
    """Returns the history and the target of each sample of `split`, as raw item ids."""
    raw_ids = ["", "?", *dataset.schema.catalog.ids.to_pylist()]
    samples = dataset.splits[split]
    return [
        ([raw_ids[item] for item in dataset.events.items[start:end]], raw_ids[target])
        for start, end, target in zip(samples.start, samples.end, samples.target, strict=True)
    ]


def list_raw_targets(dataset: Dataset, split):
    """Returns the raw id of each target of `split`."""
    return [target for _, target in list_raw_samples(dataset, split)]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("has_labels", [False, True])
def test_history_has_exactly_the_earlier_events(seed, has_labels):
    frame = generate_frame(seed, has_labels)
    log = read_frame(frame)
    sorted_frame = frame.sort_values("time", kind="stable")
    users, times, rows = sorted_frame[["user", "time", "item"]].to_numpy().T
    expected_histories = {}
    for user, time, row in zip(users, times, rows, strict=True):
        is_earlier = times < time
        if has_labels:
            is_earlier &= sorted_frame["label"].to_numpy() == 1
        else:
            is_earlier |= (times == time) & (rows < row)
        expected_histories[str(row)] = [str(item) for item in rows[is_earlier & (users == user)]]

    for splitter in None, LeaveOneOut(), DateCut("1970-01-01T00:00:30", before=5, after=4):
        dataset = Data(splitter).prepare_training(log)
        targets = []
        for split in Split.TRAIN, Split.VALID, Split.TEST:
            assert dataset.count_samples(split)
            for history, target in list_raw_samples(dataset, split):
                assert history == expected_histories[target]
                targets.append(target)
        assert len(set(targets)) == len(targets)


@pytest.mark.parametrize("seed", range(2))
def test_default_splits_follow_each_other_in_time(seed):
    frame = generate_frame(seed)
    dataset = build_dataset(frame)
    train, validation, test = (
        frame["time"][[int(target) for target in list_raw_targets(dataset, split)]]
        for split in dataset.splits
    )
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert len(train) + len(validation) + len(test) == len(frame)
    assert dataset.schema.catalog.num_embedded == len(train) == dataset.popularity.sum()


def test_held_out_rows_do_not_affect_vocabularies_or_training_samples():
    frame = generate_frame(0)
    frame["item"] %= 40
    frame = frame.assign(
        price=frame["time"] * 2.0, kind=frame["time"] % 3, category=frame["item"] % 5
    )
    features = [
        {"name": "price", "scope": "request", "kind": "numeric"},
        {"name": "kind", "scope": "event"},
        {"name": "category", "scope": "item"},
    ]
    dataset = build_dataset(frame, features=features)
    is_held_out = frame["time"] > dataset.trained_rows.end_time
    frame.loc[is_held_out, ["item", "price", "kind", "category"]] += 1000
    changed_dataset = build_dataset(frame, features=features)

    def get_training_inputs(dataset: Dataset):
        """Returns the embedded items, the vocabularies, and the training samples."""
        catalog = dataset.schema.catalog
        return (
            sorted(catalog.ids[: catalog.num_embedded].to_pylist()),
            [sorted(encoder.vocabulary.to_pylist()) for encoder in dataset.schema.encoders],
            dataset.splits[Split.TRAIN].features["context"].tolist(),
            list_raw_samples(dataset, Split.TRAIN),
        )

    assert get_training_inputs(dataset) == get_training_inputs(changed_dataset)


def test_rare_and_new_items_use_the_unknown_embedding_and_keep_their_attributes():
    items = ["a", "a", "rare", "a", "b", "b", "a", "b", "a", "new"]
    frame = pd.DataFrame({"user": "u", "item": items, "time": range(10), "brand": "x"})
    catalog = build_dataset(frame, min_count=2).schema.catalog
    assert catalog.ids.to_pylist() == ["a", "b", "rare", "new"]
    assert catalog.gather_fields(np.arange(6)).tolist() == [
        [0, 0], [UNKNOWN, UNKNOWN], [2, 2], [3, 2], [UNKNOWN, 2], [UNKNOWN, 2],
    ]  # fmt: skip


def test_leave_one_out_with_a_window_follows_the_hytifrec_protocol():
    log = read_frame(pd.DataFrame({"user": "u", "item": list("abcdefg")}))
    dataset = Data(LeaveOneOut(window=3, all_items_known=True)).prepare_training(log)
    assert list_raw_samples(dataset, Split.TRAIN) == [([], "c"), (["c"], "d"), (["c", "d"], "e")]
    assert list_raw_samples(dataset, Split.VALID) == [(list("abcde"), "f")]
    assert list_raw_samples(dataset, Split.TEST) == [(list("abcdef"), "g")]
    assert dataset.schema.catalog.num_embedded == 7
    assert Data().prepare_training(log).schema.catalog.num_embedded == 5


def test_date_cut_follows_the_fedin_protocol():
    frame = pd.DataFrame({"user": "u", "item": list("abcdefghi"), "time": range(9)})
    dataset = build_dataset(frame, DateCut("1970-01-01T08:00:04+08:00", before=2, after=4))
    targets = [list_raw_targets(dataset, split) for split in dataset.splits]
    assert targets == [["c", "d"], ["f", "g"], ["h", "i"]]


def test_time_split_needs_only_three_distinct_times():
    frame = pd.DataFrame({"user": "u", "item": range(30), "time": np.repeat([1, 2, 3], 10)})
    assert [len(samples) for samples in build_dataset(frame).splits.values()] == [10, 10, 10]
    with pytest.raises(TfreqError, match="only 2 different times"):
        build_dataset(frame[:20], TimeSplit())


def write_prejoined_examples(path, rng):
    """Writes examples with sliding histories, and returns the history and the target of each."""
    lines = ["clk,uid,iid,cid,iid_his,cid_his,age"]
    examples = []
    for user in range(5):
        events = [str(item) for item in rng.choice([1, 11, 111, 2], size=30)]
        for end in [*range(20), 19, 25, 3, 0]:
            history = events[max(end - 8, 0) : end]
            target = str(rng.integers(5000))
            items = "^".join(history)
            categories = "^".join(f"c{item}" for item in history)
            lines.append(f"{end % 2},{user},{target},c{target},{items},{categories},{user}")
            examples.append((history, target))
    path.write_text("\n".join(lines))
    return examples


def test_prejoined_examples_keep_their_histories_and_deduplicate_events(tmp_path):
    rng = np.random.default_rng(0)
    expected = [
        write_prejoined_examples(tmp_path / f"{name}.csv", rng)
        for name in ("train", "valid", "test")
    ]
    dataset = Data().prepare_training(load_log(Source(str(tmp_path))))
    assert [list_raw_samples(dataset, split) for split in dataset.splits] == expected
    assert len(dataset.events.items) < 3 * 5 * 32
    features = [(feature.name, feature.scope) for feature in dataset.schema.features]
    assert features == [("cid", "item"), ("age", "request")]
    categories = dataset.schema.encoders[0].vocabulary.to_pylist()
    catalog = dataset.schema.catalog
    for item, (category_id,) in zip(
        catalog.ids, catalog.attributes[NUM_RESERVED_IDS:], strict=True
    ):
        assert category_id == UNKNOWN or categories[category_id - NUM_RESERVED_IDS] == f"c{item}"
    with pytest.raises(TfreqError, match="cannot be split"):
        Data().prepare_training(load_log(Source(str(tmp_path / "train.csv"))))


def test_histories_of_impression_lists_have_only_earlier_clicks(tmp_path):
    times = pd.to_datetime([1_700_000_000 + 60 * minute for minute in range(4)], unit="s")
    impression_lists = {
        "user_id": 1,
        "article_id": None,
        "impression_time": times[1:],
        "article_ids_inview": [[2, 3], [4, 5], [6, 7]],
        "article_ids_clicked": [[2], [5], [7]],
    }
    pd.DataFrame(impression_lists).to_parquet(tmp_path / "behaviors.parquet")
    earlier_clicks = {
        "user_id": 1,
        "article_id_fixed": [[9, 2]],
        "impression_time_fixed": [list(times[:2])],
    }
    pd.DataFrame(earlier_clicks).to_parquet(tmp_path / "history.parquet")
    dataset = Data().prepare_training(load_log(Source(str(tmp_path))))
    assert list_raw_samples(dataset, Split.TRAIN) == [(["9"], "2"), (["9"], "3")]
    assert list_raw_samples(dataset, Split.TEST) == [(["9", "2", "5"], "6"), (["9", "2", "5"], "7")]
    assert dataset.splits[Split.VALID].label.sum() == 1


def test_warm_start_keeps_ids_and_splits_only_newer_rows():
    frame = generate_frame(0)
    frame["item"] %= 70
    parent = build_dataset(frame[frame["time"] < 25])
    parent_end_time = parent.trained_rows.end_time
    log = read_frame(frame[::-1])
    dataset = Data(replay=0).prepare_training(log, base=parent.schema, split_after=parent_end_time)
    embedded_count = parent.schema.catalog.num_embedded
    catalog = dataset.schema.catalog
    assert catalog.num_embedded > embedded_count
    assert catalog.ids[:embedded_count] == parent.schema.catalog.ids[:embedded_count]
    assert sum(map(len, dataset.splits.values())) == (frame["time"] > parent_end_time).sum()


def test_large_test_split_is_subsampled_by_whole_users():
    log = read_frame(generate_frame(0))
    all_samples = Data().prepare_training(log).splits[Split.TEST]
    subsample = Data(max_eval_samples=10).prepare_training(log).splits[Split.TEST]
    assert 10 <= len(subsample) < len(all_samples)
    assert np.isin(all_samples.user, subsample.user).sum() == len(subsample)
