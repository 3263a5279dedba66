"""Models with a dated item table: what they learn, and that serving joins as evaluation does."""

import numpy as np
import pytest

import tfreq
from tests.dated_shop import DAY, START, generate_shop
from tests.helpers import build_tiny_bindings

PURCHASES, IMPRESSIONS, SNAPSHOTS = generate_shop(2000)


def fit_model(directory, log, config, model, **options):
    SNAPSHOTS.to_csv(directory / "items.csv", index=False)
    bindings = build_tiny_bindings(model, f"Source.item_table = '{directory}/items.csv'", epochs=1)
    tfreq.fit(log, config, directory / "run", bindings=bindings, export=False, **options)
    return tfreq.load(directory / "run")


def get_snapshot(time):
    """Returns the row of each item that is valid at `time`, by item id."""
    return SNAPSHOTS[SNAPSHOTS["date"] <= time].groupby("item").last()


@pytest.fixture(scope="module")
def recommender(tmp_path_factory):
    return fit_model(tmp_path_factory.mktemp("dated"), PURCHASES, "next_item", "sasrec")


@pytest.mark.parametrize("day", [20, 41, 58])
def test_reranker_prefers_items_that_are_in_stock_and_discounted_at_request_time(recommender, day):
    now = START + day * DAY
    events = PURCHASES[(PURCHASES["time"] < now) & (PURCHASES["user"] < 10)].groupby("user")
    items, _ = recommender.recommend(
        events["item"].agg(list), k=3, times=events["time"].agg(list), now=now
    )
    rows = get_snapshot(now).loc[np.ravel(items)]
    assert (rows["availability"] == "in stock").mean() > 0.95
    regular_prices = SNAPSHOTS.groupby("item")["price"].max()[rows.index]
    assert (rows["price"] < regular_prices).mean() > 0.6


def test_click_serving_matches_batch_prediction_of_past_impressions(tmp_path):
    model = fit_model(tmp_path, IMPRESSIONS, "click", "sumpooling", value="price")
    predictions = model.predict(IMPRESSIONS, quiet=True).to_pandas()
    rows = IMPRESSIONS[-300::30]
    impressions = [
        IMPRESSIONS[(IMPRESSIONS["user"] == row.user) & (IMPRESSIONS["time"] < row.time)]
        for row in rows.itertuples()
    ]
    clicks = [table[table["label"] == 1] for table in impressions]
    outputs = model.rank_labels(
        [table["item"] for table in clicks],
        [[item] for item in rows["item"]],
        times=[table["time"] for table in clicks],
        now=rows["time"],
        impressions=[table["item"] for table in impressions],
        outcomes=[table["label"] for table in impressions],
        impression_times=[table["time"] for table in impressions],
    )
    expected = predictions.loc[rows.index]
    probabilities = np.ravel(outputs["probabilities"])
    np.testing.assert_allclose(probabilities, expected["probability"], atol=1e-5)
    prices = [get_snapshot(row.time).loc[row.item, "price"] for row in rows.itertuples()]
    for expected_values in np.ravel(outputs["expected_values"]), expected["expected_value"]:
        np.testing.assert_allclose(expected_values, probabilities * prices, rtol=1e-3)
