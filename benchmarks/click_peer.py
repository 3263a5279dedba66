"""What a team builds for clicks without a neural network: LightGBM on point-in-time counts.

The oldest 80% of the rows train, the next 10% stop the training, and the newest 10% test. Every
count reads only rows strictly before the impression's time. A user's counts are always current, as
a request can carry them. An item's are either frozen where training ends, or live.
"""

from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd

NON_FEATURE_COLUMNS = ("user", "item", "time", "label", "split")
TRAIN, VALID, TEST = range(3)
PRIOR_IMPRESSION_COUNT = 3
LIGHTGBM_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.08,
    "min_data_in_leaf": 100,
    "verbose": -1,
    "num_threads": 1,
}


def read_impressions(path: Path) -> pd.DataFrame:
    """Reads a CSV log, and adds the column `split`, which is `TRAIN`, `VALID` or `TEST`."""
    rows = pd.read_csv(path)
    split_times = np.quantile(rows["time"], [0.8, 0.9], method="higher")
    return rows.assign(split=np.searchsorted(split_times, rows["time"], side="right"))


def compute_count_features(
    rows: pd.DataFrame, keys: list[str], is_counted: pd.Series
) -> list[pd.Series]:
    """Computes each row's count features from the earlier `is_counted` rows with the same `keys`.

    They are the impression count, the smoothed click rate and, if all rows are counted, the seconds
    since the last impression.
    """
    counts = rows.assign(impressions=is_counted.astype(int), clicks=rows["label"] * is_counted)
    counts = counts.groupby([*keys, "time"], dropna=False)[["impressions", "clicks"]].sum()
    prior_counts = (counts.groupby(keys, dropna=False).cumsum() - counts).reset_index()
    prior_counts["time_delta"] = prior_counts.groupby(keys, dropna=False)["time"].diff()
    row_counts = rows[[*keys, "time"]].merge(prior_counts, how="left")
    base_rate = rows["label"][rows["split"] == TRAIN].mean()
    smoothed_clicks = row_counts["clicks"] + PRIOR_IMPRESSION_COUNT * base_rate
    click_rate = smoothed_clicks / (row_counts["impressions"] + PRIOR_IMPRESSION_COUNT)
    features = [row_counts["impressions"], click_rate]
    if is_counted.all():
        features.append(row_counts["time_delta"])
    return features


def predict_test_clicks(rows: pd.DataFrame, feature_names: list[str], live: bool) -> np.ndarray:
    """Trains LightGBM, and returns the click probabilities of the test rows."""
    all_rows = pd.Series(True, rows.index)
    categorical_names = [
        name for name in feature_names if not pd.api.types.is_float_dtype(rows[name])
    ]
    columns = compute_count_features(rows, ["user"], all_rows)
    for name in ["item", *categorical_names]:
        columns += compute_count_features(rows, ["user", name], all_rows)
    item_rows = all_rows if live else rows["split"] == TRAIN
    for name in ["item", *categorical_names]:
        columns += compute_count_features(rows, [name], item_rows)
    columns += [rows[name] for name in feature_names if name not in categorical_names]

    features = np.array(columns, "float32").T
    labels = rows["label"].to_numpy()
    split = rows["split"].to_numpy()
    model = lightgbm.train(
        LIGHTGBM_SETTINGS,
        train_set=lightgbm.Dataset(features[split == TRAIN], labels[split == TRAIN]),
        num_boost_round=600,
        valid_sets=[lightgbm.Dataset(features[split == VALID], labels[split == VALID])],
        callbacks=[lightgbm.early_stopping(30, verbose=False)],
    )
    return np.asarray(model.predict(features[split == TEST]))
