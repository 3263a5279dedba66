"""A small synthetic log, so that the library can be tried without a download."""

import numpy as np
import pyarrow as pa

ITEMS_PER_CATEGORY = 20
RANDOM_CATEGORY_PROBABILITY = 0.2
START_TIMESTAMP = 1_700_000_000
DURATION_SECONDS = 30 * 86_400


def generate_demo_log(
    user_count: int = 1000, item_count: int = 600, events_per_user: int = 30, seed: int = 0
) -> pa.Table:
    """Generates a table with the columns `user`, `item`, `category` and `time`.

    Each user alternates periodically between two preferred categories, and a fraction of the events
    has a random category. Within a category, items with a low index are more popular.
    """
    rng = np.random.default_rng(seed)
    shape = (user_count, events_per_user)
    category_count = item_count // ITEMS_PER_CATEGORY
    preferred_categories = rng.integers(category_count, size=(user_count, 2))
    run_lengths = rng.integers(1, 5, size=(user_count, 1))
    phases = np.arange(events_per_user) // run_lengths % 2
    categories = np.take_along_axis(preferred_categories, phases, axis=1)
    is_random = rng.random(shape) < RANDOM_CATEGORY_PROBABILITY
    categories[is_random] = rng.integers(category_count, size=is_random.sum())
    ranks = (ITEMS_PER_CATEGORY * rng.random(shape) ** 2).astype(int)
    items = categories * ITEMS_PER_CATEGORY + ranks
    times = START_TIMESTAMP + np.sort(rng.integers(DURATION_SECONDS, size=shape), axis=1)
    return pa.table(
        {
            "user": [f"u{user}" for user in np.repeat(np.arange(user_count), events_per_user)],
            "item": [f"i{item}" for item in items.ravel()],
            "category": [f"c{category}" for category in categories.ravel()],
            "time": times.ravel(),
        }
    )
