"""The estimated value of a target event on each item."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from tfreq.data.log import IS_TARGET, VALUE
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.item_values import estimate_item_values
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN

ITEM_COUNT = 50
ROW_COUNT = 2000
PRICES = 10.0 + 3 * np.arange(ITEM_COUNT)
TIMES = 1_700_000_000 + 600 * np.arange(ROW_COUNT)
ITEMS = np.random.default_rng(0).integers(ITEM_COUNT, size=ROW_COUNT)
# Every fourth row is a purchase, but item 0 is only viewed.
IS_PURCHASE = (np.arange(ROW_COUNT) % 4 == 0) & (ITEMS > 0)


def build_dataset(values):
    """Returns the dataset of the rows above with `values`, of which the first 80% train."""
    frame = pd.DataFrame({"user": np.arange(ROW_COUNT) // 20, "item": ITEMS, "time": TIMES})
    log = load_log(Source(features=()), frame)
    rows = np.searchsorted(TIMES, log.rows["time"])
    log.rows |= {IS_TARGET: IS_PURCHASE[rows], VALUE: np.float32(values)[rows]}
    return Data().prepare_training(log, clicks_only=True)


def estimate_by_raw_id(values, end_time=None):
    """Returns the estimates for the rows above with `values`, in the order of the raw item ids."""
    dataset = build_dataset(values)
    estimates = estimate_item_values(ItemStatistics(dataset, end_time))[NUM_RESERVED_IDS:]
    return estimates[np.argsort(np.array(dataset.schema.catalog.ids.to_pylist(), int))]


def test_fixed_prices_are_exact_also_for_an_item_that_was_only_viewed():
    np.testing.assert_allclose(estimate_by_raw_id(PRICES[ITEMS]), PRICES, rtol=1e-5)


@pytest.mark.parametrize("view_value", [0, np.nan])
def test_views_without_revenue_do_not_lower_the_value(view_value):
    estimates = estimate_by_raw_id(np.where(IS_PURCHASE, PRICES[ITEMS], view_value))
    np.testing.assert_allclose(estimates[1:], PRICES[1:], rtol=1e-5)
    assert estimates[0] == pytest.approx(PRICES.mean(), rel=0.15)


def test_new_prices_outweigh_old_ones_but_not_before_the_end_time():
    values = PRICES[ITEMS] * np.where(TIMES[800] <= TIMES, 2, 1)
    assert np.median(estimate_by_raw_id(values) / PRICES) == pytest.approx(2, abs=0.1)
    np.testing.assert_allclose(estimate_by_raw_id(values, TIMES[800]), PRICES, rtol=1e-5)


def test_noise_is_shrunk_to_the_global_mean():
    values = np.random.default_rng(1).exponential(20, ROW_COUNT)
    weights = IS_PURCHASE[:1600] * 2 ** (np.arange(1600) / 160)
    sums = np.bincount(ITEMS[:1600], weights * values[:1600])
    unshrunk_means = sums[1:] / np.bincount(ITEMS[:1600], weights)[1:]
    assert estimate_by_raw_id(values).std() < unshrunk_means.std() / 2


def test_an_item_that_nobody_clicked_gets_the_price_of_its_impressions():
    frame = pd.DataFrame({"user": np.arange(ROW_COUNT) // 20, "item": ITEMS, "time": TIMES})
    frame = frame.assign(clicked=IS_PURCHASE.astype(int), price=PRICES[ITEMS])
    frame.loc[1600:, "price"] = 10**6  # These rows are held out.
    dataset = Data().prepare_training(load_log(Source(features=(), value="price"), frame))
    estimates = estimate_item_values(ItemStatistics(dataset))[NUM_RESERVED_IDS:]
    raw_ids = np.array(dataset.schema.catalog.ids.to_pylist(), int)
    np.testing.assert_allclose(estimates, PRICES[raw_ids], rtol=1e-5)


def test_item_table_overrides_the_log_and_no_value_gives_ones():
    dataset = build_dataset(np.full(ROW_COUNT, np.nan))
    table_values = np.full(dataset.schema.catalog.size, np.nan, "float32")
    table_values[5] = 7
    catalog = dataclasses.replace(dataset.schema.catalog, values=table_values)
    schema = dataclasses.replace(dataset.schema, catalog=catalog)
    estimates = estimate_item_values(ItemStatistics(dataclasses.replace(dataset, schema=schema)))
    assert estimates.dtype == np.float32
    assert estimates[[UNKNOWN, 4, 5]].tolist() == [1, 1, 7]
