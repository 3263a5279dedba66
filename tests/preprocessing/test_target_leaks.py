"""Under a target, a horizon, a value and dated attributes, nothing reads a later row or version."""

import numpy as np
import pandas as pd
import pytest

from tests.evaluation.cases import HOUR, PURCHASE_CONDITION, START_TIME, generate_shop_log
from tests.helpers import write_csv
from tests.tasks.cases import create_first_step, create_next_item_task
from tfreq.data.examples.samples import concatenate_samples
from tfreq.data.examples.splitters import TimestampSplitter
from tfreq.data.log import Split
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.evaluation.next_item_requests import build_cutoff_requests
from tfreq.evaluation.next_item_target_baselines import TargetBaselines, sum_training_targets
from tfreq.features.item_values import estimate_item_values
from tfreq.tasks.next_item.ranking_requests import build_ranking_requests, find_split_period

VALIDATION_START = START_TIME + 280 * HOUR
TEST_START = START_TIME + 340 * HOUR
HORIZON_SECONDS = 24 * HOUR
FEATURES = [
    {"name": "stock", "scope": "item"},
    {"name": "list_price", "scope": "item", "kind": "numeric"},
    {"name": "segment", "scope": "user"},
    {"name": "device", "scope": "request"},
]


def generate_tables(seed):
    """Returns a shop's log, and item versions. Users and times are the same for every `seed`."""
    rng = np.random.default_rng(seed)
    skeleton = generate_shop_log(row_count=2400, user_count=60)[["user", "time"]]
    log = generate_shop_log(seed, row_count=len(skeleton)).assign(**skeleton)
    log["segment"] = rng.choice(list("abc"), len(log))
    log["device"] = rng.choice(list("xyz"), len(log))
    # These purchases make the splits start at the same times in every log.
    anchors = log[:2].assign(time=[VALIDATION_START, TEST_START], event="purchase", user=0)
    version_times = START_TIME + HOUR * np.arange(-0.5, 400, 10)
    versions = pd.MultiIndex.from_product(
        [sorted(set(log["item"])), version_times.astype(int)], names=["item", "valid_from"]
    ).to_frame(index=False)
    versions["stock"] = rng.choice(["low", "high", "none"], len(versions))
    versions["list_price"] = rng.uniform(1, 50, len(versions)).round(2)
    return pd.concat([log, anchors], ignore_index=True), versions


def create_task(directory, change_time=np.inf):
    """Creates the task on a log whose rows and item versions are others from `change_time` on.

    The other rows differ in their items, types, values and features.
    """
    log, versions = generate_tables(seed=1)
    other_log, other_versions = generate_tables(seed=2)
    log = log.where(log["time"] < change_time, other_log)
    versions = versions.where(versions["valid_from"] < change_time, other_versions)
    source = Source(
        target=PURCHASE_CONDITION,
        value="price",
        features=FEATURES,
        item_table=str(write_csv(versions, directory / "items.csv")),
    )
    data = Data(TimestampSplitter(VALIDATION_START, TEST_START))
    dataset = data.prepare_training(load_log(source, log), clicks_only=True)
    return create_next_item_task(dataset, horizon=f"{HORIZON_SECONDS}s", lookahead=0.5)


def read_training_inputs(task):
    """Returns a batch of all training samples with their labels, and the items' statistics."""
    samples = task.grouped_samples
    batch = task.build_batch(samples, np.arange(len(samples)), 20, create_first_step())
    statistics = task.item_statistics
    return [batch, sum_training_targets(statistics), estimate_item_values(statistics)]


def read_requests(task, samples):
    """Returns the network's inputs for the requests `samples`, and the baselines' ranks."""
    batch = task.create_predictor().build_batch(samples, np.arange(len(samples)), 50)
    ranks = TargetBaselines(task, max_rank=20).rank_targets(samples)
    return [batch, samples.request_time, samples.target, ranks]


def read_validation_requests(task):
    """Returns what the model and the baselines read for the moved validation requests."""
    return read_requests(task, task.splits[Split.VALID])


def read_ranker_requests(task):
    """Returns the requests of the validation period that the ranker trains on, with labels."""
    dataset = task.dataset
    samples, items, weights, values, exposures = build_ranking_requests(
        dataset,
        dataset.splits[Split.VALID],
        find_split_period(dataset, Split.VALID),
        HORIZON_SECONDS,
    )
    batch = task.create_predictor().build_batch(samples, np.arange(len(samples)), 50)
    is_label = weights > 0
    return [batch, samples.request_time, items[is_label], values[is_label], weights, exposures]


def read_cutoff_requests(task):
    """Returns what the model and the baselines read for each user's request at the cutoff."""
    requests = build_cutoff_requests(task.dataset, HORIZON_SECONDS)
    samples = concatenate_samples(requests.samples, requests.calibration.unlabeled)
    return read_requests(task, samples[np.argsort(samples.user)])


def read_cutoff_labels(task):
    """Returns the labels of the requests at the cutoff."""
    return list(build_cutoff_requests(task.dataset, HORIZON_SECONDS).labels)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return create_task(tmp_path_factory.mktemp("items"))


@pytest.mark.parametrize(
    ("read_inputs", "first_unread_time"),
    [
        (read_training_inputs, VALIDATION_START),
        (read_validation_requests, TEST_START),
        (read_ranker_requests, TEST_START),
        (read_cutoff_requests, TEST_START),
        (read_cutoff_labels, TEST_START + HORIZON_SECONDS),
    ],
)
def test_later_rows_and_versions_change_nothing(task, read_inputs, first_unread_time, tmp_path):
    expected = read_inputs(task)
    np.testing.assert_equal(read_inputs(create_task(tmp_path, first_unread_time)), expected)
    # The control: earlier rows are read.
    earlier_task = create_task(tmp_path, first_unread_time - 5 * HOUR)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(read_inputs(earlier_task), expected)


def test_moved_requests_read_no_row_from_their_request_time_on(task):
    samples = task.splits[Split.TEST]
    times = task.dataset.events.times
    target_times = times[task.dataset.splits[Split.TEST].end]
    assert (times[samples.end - 1] < samples.request_time).all()
    assert (times[samples.end] >= samples.request_time).all()
    assert (samples.request_time >= TEST_START).all()
    assert (target_times - samples.request_time < HORIZON_SECONDS).all()
