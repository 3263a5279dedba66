"""A shop's log with event types and values, and the next-item task on it."""

import numpy as np
import pandas as pd

from tests.tasks.cases import create_next_item_task
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source

HOUR = 3600
START_TIME = 1_700_000_000
PURCHASE_CONDITION = "event = 'purchase'"


def generate_shop_log(seed=0, row_count=4000, user_count=150, item_count=40):
    """Returns random views and purchases over 400 hours, in baskets of two rows.

    Users, items and types are independent. A row's `price` varies around that of its item.
    """
    rng = np.random.default_rng(seed)
    basket_count = row_count // 2
    items = rng.integers(item_count, size=row_count)
    return pd.DataFrame(
        {
            "user": rng.integers(user_count, size=basket_count).repeat(2),
            "item": [f"i{item}" for item in items],
            "time": START_TIME + HOUR * rng.integers(400, size=basket_count).repeat(2),
            "event": rng.choice(["view", "view", "purchase"], row_count),
            "price": ((1 + items) * rng.uniform(0.5, 1.5, row_count)).round(2),
        }
    )


def create_shop_task(log, horizon=None, target=PURCHASE_CONDITION, features=(), **data_settings):
    """Creates the next-item task on `log`, with the value `price`. Seen items are eligible."""
    source = Source(target=target, value="price", features=features, repeats="keep")
    interaction_log = load_log(source, log)
    dataset = Data(**data_settings).prepare_training(interaction_log, clicks_only=True)
    return create_next_item_task(dataset, horizon=horizon, exclude_seen=False)
