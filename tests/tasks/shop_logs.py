"""Logs of views, carts and purchases, and the datasets that predict their purchases."""

import numpy as np
import pandas as pd

from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source

START_TIMESTAMP = 1_704_067_200
DAY_SECONDS = 86_400
PURCHASE = "event = 'purchase'"


def get_price(item):
    """Returns the price of the item named `i<number>`: 10 for an even number, and else 1."""
    return 1.0 if int(item[1:]) % 2 else 10.0


def generate_shop_log(user_count=150, session_count=8, seed=0):
    """Returns 80 days of sessions, in each of which a user views four items and carts one of them.

    Half of the carted items are purchased 2 to 24 hours later. No other item ever is.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for user in range(user_count):
        for day in rng.choice(80, session_count, replace=False):
            start_time = START_TIMESTAMP + DAY_SECONDS * day + rng.integers(DAY_SECONDS)
            items = [f"i{number}" for number in rng.choice(40, 4, replace=False)]
            carted_index = rng.integers(4)
            for index, item in enumerate(items):
                event = "cart" if index == carted_index else "view"
                rows.append((user, item, start_time + 60 * index, event))
            if rng.random() < 0.5:
                delay = rng.integers(7200, DAY_SECONDS)
                rows.append((user, items[carted_index], start_time + delay, "purchase"))
    log = pd.DataFrame(rows, columns=["user", "item", "time", "event"])
    log["price"] = log["item"].map(get_price)
    log["category"] = log["item"].map(lambda item: f"c{int(item[1:]) % 3}")
    return log


def prepare_purchases(log, value=None, **settings):
    """Returns the dataset whose targets are the purchases of `log`. `settings` are `Data`'s."""
    interaction_log = load_log(Source(target=PURCHASE, value=value), log)
    return Data(**settings).prepare_training(interaction_log, clicks_only=True)
