"""A small random log of impressions, with a request feature and a second label."""

import numpy as np
import pandas as pd

from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source

FEATURES = [{"name": "tab", "scope": "request"}, {"name": "liked", "scope": "label"}]


def generate_impressions(row_count=900, user_count=12):
    """Returns a table of impressions in which every column is random."""
    rng = np.random.default_rng(0)
    sizes = {"user": user_count, "item": 15, "tab": 3, "label": 2, "liked": 2, "time": 600}
    table = pd.DataFrame({name: rng.integers(size, size=row_count) for name, size in sizes.items()})
    return table.assign(time=1.7e9 + table["time"] * 600)


def build_dataset(table, features=FEATURES):
    """Returns the dataset of `table`, with the default split."""
    return Data().prepare_training(load_log(Source(features=features), table))
