"""Requests and labels under a horizon, against a scan of each user's events."""

import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.tasks.cases import create_first_step, create_next_item_task
from tests.tasks.shop_logs import DAY_SECONDS, START_TIMESTAMP, generate_shop_log, prepare_purchases
from tfreq import TfreqError
from tfreq.data.examples.splitters import LeaveOneOut
from tfreq.data.log import Split
from tfreq.tasks.next_item import calibration_requests
from tfreq.tasks.next_item.horizon import TargetEvents, get_target_times
from tfreq.tasks.next_item.ranking_requests import (
    build_ranking_requests,
    can_fit_ranker,
    find_split_period,
)
from tfreq.tasks.next_item.settings import NextItem
from tfreq.tasks.next_item.training_windows import list_windows
from tfreq.training.second_stage import check_second_stage

HORIZON_SECONDS = 2 * DAY_SECONDS


@pytest.fixture(scope="module")
def dataset():
    return prepare_purchases(generate_shop_log(), value="price")


def list_later_purchases(dataset, user, start_time, end_time):
    """Returns the items that `user` purchases from `start_time` until before `end_time`."""
    events = dataset.events
    users = np.searchsorted(dataset.events_end, np.arange(len(events.items)), "right")
    is_in_window = (events.times >= start_time) & (events.times < end_time)
    return events.items[(users == user) & is_in_window & events.is_target].tolist()


@pytest.mark.parametrize(("text", "seconds"), [("7d", 604_800), ("1.5h", 5400), ("30m", 1800)])
def test_horizon_is_parsed_to_seconds(text, seconds):
    assert NextItem(horizon=text).horizon_seconds == seconds


@pytest.mark.parametrize("text", ["7", "0d", "-1d", "a week", "1M", ""])
def test_invalid_horizon_is_rejected(text):
    with pytest.raises(TfreqError, match=r"NextItem\.horizon must be a positive number"):
        NextItem(horizon=text)


def test_horizon_needs_consecutive_splits():
    dataset = prepare_purchases(generate_shop_log(), split=LeaveOneOut())
    with pytest.raises(TfreqError, match="needs a split by time"):
        create_next_item_task(dataset, horizon="2d")


@pytest.mark.parametrize("split", [Split.VALID, Split.TEST])
def test_held_out_request_precedes_its_target_within_horizon_and_split(dataset, split):
    samples = create_next_item_task(dataset, horizon="2d").splits[split]
    times = dataset.events.times
    target_times = get_target_times(dataset.events, dataset.splits[split])
    leads = target_times - samples.request_time
    assert_array_equal(samples.target, dataset.splits[split].target)
    assert leads.min() >= 0
    assert 0.5 * HORIZON_SECONDS < leads.max() < HORIZON_SECONDS
    assert samples.request_time.min() >= target_times.min()
    assert (times[samples.end - 1] < samples.request_time)[samples.lengths > 0].all()
    assert (times[samples.end] >= samples.request_time).all()


def test_network_labels_are_the_training_purchases_within_the_horizon(dataset):
    task = create_next_item_task(dataset, horizon="2d", unknown_rate=0.0, non_target_weight=0.25)
    baskets = task.grouped_samples
    indices = np.arange(len(baskets))[::-7][:300]
    batch = task.build_batch(baskets, indices, 4, create_first_step())
    training_end = np.nextafter(dataset.events.times[dataset.train_event_mask].max(), np.inf)
    for row, index in enumerate(indices):
        time = dataset.events.times[baskets.end[index]]
        end_time = min(time + HORIZON_SECONDS, training_end)
        expected_items = list_later_purchases(dataset, baskets.user[index], time, end_time)
        own_weight, *weights = batch["target_weights"][row]
        items = batch["targets"][row, 1:, 0][np.array(weights) > 0]
        assert items.tolist() == expected_items
        if expected_items:
            expected_weight = 1 if baskets.is_target[index] else 0.25
            assert own_weight / sum(weights) == pytest.approx(expected_weight)


@pytest.mark.parametrize(
    ("horizon_seconds", "value"), [(HORIZON_SECONDS, "price"), (30 * DAY_SECONDS, None)]
)
def test_ranker_labels_are_the_purchases_within_horizon_and_split(horizon_seconds, value):
    dataset = prepare_purchases(generate_shop_log(), value=value)
    end_time = dataset.test_start_time
    period = find_split_period(dataset, Split.VALID)
    requests = build_ranking_requests(dataset, dataset.splits[Split.VALID], period, horizon_seconds)
    samples = requests.samples
    assert samples.request_time.min() > dataset.events.times[dataset.train_event_mask].max()
    for index, time in enumerate(samples.request_time):
        window_end = min(time + horizon_seconds, end_time)
        expected = list_later_purchases(dataset, samples.user[index], time, window_end)
        assert requests.items[index][requests.weights[index] > 0].tolist() == expected
        assert expected or requests.exposures[index] > 0


def test_subsampled_calibration_requests_keep_the_purchase_rate(dataset, monkeypatch):
    def compute_purchase_rate():
        samples = dataset.splits[Split.VALID]
        requests = build_ranking_requests(dataset, samples, period, None)
        return requests.weights[requests.exposures > 0].sum() / requests.exposures.sum()

    times = dataset.events.times
    period = find_split_period(dataset, Split.VALID)
    expected = dataset.events.is_target[~dataset.train_event_mask & (times < period.end)]
    assert compute_purchase_rate() == pytest.approx(expected.mean(), rel=0.01)
    monkeypatch.setattr(calibration_requests, "MAX_CALIBRATION_REQUESTS", 20)
    assert compute_purchase_rate() == pytest.approx(expected.mean(), rel=0.01)


def test_sampled_labels_represent_every_target_equally(dataset):
    target_events = TargetEvents(dataset, dataset.train_event_mask)
    uniform = (np.arange(1000) + 0.5) / 1000
    positions, weights = target_events.sample_positions(np.tile([3, 13], (1000, 1)), uniform, 4)
    totals = collections.Counter()
    for position, weight in zip(positions.ravel(), weights.ravel(), strict=True):
        totals[position] += weight / 1000
    assert sorted(totals) == target_events.positions[3:13].tolist()
    assert_allclose(list(totals.values()), 1, atol=0.01)


def test_leave_one_out_requests_keep_the_purchase_rate():
    log = generate_shop_log()
    dataset = prepare_purchases(log, value="price", split=LeaveOneOut())
    requests = build_ranking_requests(dataset, dataset.splits[Split.VALID], None, None)
    rate = requests.weights.sum() / requests.exposures.sum()
    assert rate == pytest.approx(np.mean(log["event"] == "purchase"), rel=0.25)


@pytest.mark.parametrize(("day_count", "horizon_days"), [(10, 1), (30, 7), (80, 30)])
def test_short_validation_period_is_replaced_by_windows_with_whole_horizons(
    day_count, horizon_days
):
    log = generate_shop_log(user_count=600)
    days = (log["time"] - START_TIMESTAMP) // DAY_SECONDS
    log = log.assign(time=START_TIMESTAMP + DAY_SECONDS * days)[days < day_count]
    dataset = prepare_purchases(log, value="price")
    horizon_seconds = horizon_days * DAY_SECONDS
    assert not can_fit_ranker(dataset, find_split_period(dataset, Split.VALID), horizon_seconds)
    period, samples = list_windows(dataset, horizon_seconds)[0]
    requests = build_ranking_requests(dataset, samples, period, horizon_seconds)
    assert period.label_end <= dataset.events.times[~dataset.train_event_mask].min()
    # A user purchases once in 20 days, and more often after a session.
    daily_rate = requests.weights.sum() / requests.exposures.sum() / horizon_days
    assert 0.03 < daily_rate < 0.05 + 0.5 / horizon_days


def test_horizon_longer_than_the_log_is_rejected_with_a_value(dataset):
    with pytest.raises(TfreqError, match="--horizon 100d is too long"):
        check_second_stage(create_next_item_task(dataset, horizon="100d"), is_warm_start=False)


def test_value_without_a_positive_number_is_rejected():
    dataset = prepare_purchases(generate_shop_log().assign(price=0.0), value="price")
    with pytest.raises(TfreqError, match="no positive number"):
        check_second_stage(create_next_item_task(dataset), is_warm_start=False)


def test_horizon_labels_do_not_depend_on_the_scale_of_the_weights():
    def build_label_weights(weight):
        dataset = prepare_purchases(generate_shop_log(user_count=30).assign(weight=weight))
        task = create_next_item_task(dataset, horizon="2d")
        batch = task.build_batch(task.grouped_samples, np.arange(200), 4, create_first_step())
        return batch["weight"][:, None] * batch["target_weights"]

    assert_allclose(build_label_weights(100.0), build_label_weights(1.0), rtol=1e-5)


def test_item_that_a_basket_split_moves_into_the_history_is_no_horizon_label():
    log = generate_shop_log(user_count=30).assign(event="purchase")
    log["time"] -= log["time"] % DAY_SECONDS
    log["item"] = np.arange(len(log)) % 200  # no user repeats an item
    task = create_next_item_task(
        prepare_purchases(log.drop(columns="category")),
        horizon="2d",
        split_baskets=0.9,
        unknown_rate=0.0,
    )
    batch = task.build_batch(task.grouped_samples, np.arange(100), 8, create_first_step())
    is_newest_item = batch["targets"][..., 0] == batch["inputs"]["history"][:, -1:, 0]
    assert is_newest_item.any()
    assert not batch["target_weights"][is_newest_item].any()
