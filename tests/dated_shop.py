"""A synthetic shop whose purchases follow price drops and stock."""

import numpy as np
import pandas as pd

START = 1_700_006_400
DAY = 86_400
CATEGORY_COUNT = 4


def generate_shop(event_count, user_count=100, item_count=40, day_count=60, seed=0):
    """Returns purchases, labeled impressions, and a daily snapshot of each item's attributes.

    Every three days, an item is discounted with probability 0.2, and sold out with probability 0.3.
    Users prefer one category and discounted items, and never buy what is sold out.
    """
    rng = np.random.default_rng(seed)
    periods = np.arange(day_count) // 3
    is_discounted = (rng.random((day_count, item_count)) < 0.2)[periods]
    is_in_stock = (rng.random((day_count, item_count)) > 0.3)[periods]
    prices = np.round(rng.lognormal(3, 0.7, item_count) * np.where(is_discounted, 0.7, 1), 2)
    item_ids = np.array([f"i{index}" for index in range(item_count)])
    categories = np.arange(item_count) % CATEGORY_COUNT
    snapshots = pd.DataFrame(
        {
            "item": np.tile(item_ids, day_count),
            "date": START + DAY * np.repeat(np.arange(day_count), item_count),
            "category": np.tile(categories, day_count),
            "price": prices.ravel(),
            "availability": np.where(is_in_stock, "in stock", "sold out").ravel(),
        }
    )
    users = rng.integers(user_count, size=event_count)
    seconds = np.sort(rng.choice(day_count * DAY, event_count, replace=False))
    days = seconds // DAY
    is_preferred = categories == users[:, None] % CATEGORY_COUNT
    weights = is_in_stock[days] * (1 + 5 * is_discounted[days]) * (1 + 3 * is_preferred)
    events = pd.DataFrame({"user": users, "time": START + seconds})
    purchased_items = np.argmax(weights / rng.exponential(size=weights.shape), axis=1)
    displayed_items = rng.integers(item_count, size=event_count)
    displayed_weights = weights[np.arange(event_count), displayed_items]
    labels = rng.random(event_count) < displayed_weights / (displayed_weights + 6)
    purchases = events.assign(item=item_ids[purchased_items])
    impressions = events.assign(item=item_ids[displayed_items], label=labels.astype(int))
    return purchases, impressions, snapshots
