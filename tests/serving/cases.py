"""A trained run on a log with every kind of feature, and requests built without the library."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import tfreq
from tests.helpers import (
    CONFIGS,
    add_label_and_position,
    build_tiny_bindings,
    generate_feature_log,
    write_csv,
)
from tests.serving.runtimes import SessionModel
from tfreq.models import ClickModel

PADDED_LENGTH = 16
WINDOW_SECONDS = {"10min": 600, "hour": 3600, "day": 86_400, "ever": np.inf}
# The numeric inputs that are aligned with `impressions`, and their columns in the log.
IMPRESSION_COLUMNS = {
    "outcomes": "label",
    "outcomes_bought": "bought",
    "impressions_price": "price",
    "impression_times": "time",
}
LIVE_COUNT_INPUTS = [
    f"live_{event_type}_{window}"
    for window in WINDOW_SECONDS
    for event_type in ("impressions", "clicks")
]
# All other inputs are strings.
INPUT_DTYPES = {
    **dict.fromkeys([*LIVE_COUNT_INPUTS, *IMPRESSION_COLUMNS, "age", "price"], "float32"),
    **dict.fromkeys(["impression_times", "times", "now"], "float64"),
    "k": "int32",
    "exclude_seen": bool,
}


@dataclasses.dataclass
class ExportedRun:
    """A finished run, its log, its test `rows`, and the `request` for those rows."""

    run: Path
    is_click: bool
    log: pd.DataFrame
    rows: pd.DataFrame
    request: dict

    def __post_init__(self):
        self.full_signature = "with_impressions" if self.is_click else "with_times"
        self.score_name = "probabilities" if self.is_click else "scores"
        self.export = self.run / "saved_model/1"
        self.session = SessionModel(self.export)
        self.model = tfreq.load(self.run)

    def call_export(self, signature=None, **overrides):
        """Runs `request`, with these `overrides`, on the SavedModel's full or named signature."""
        return self.session.run_request(signature or self.full_signature, self.request | overrides)


def build_single_request(**overrides):
    """Builds a one-row request for any signature, with missing values for all features."""
    request = {
        "history": [["i1", "i2"]],
        "candidates": [["i3", "i4", "i5"]],
        "impressions": [[]],
        "k": [3],
        "exclude_seen": [False],
        "allow": [[]],
        "block": [[]],
    } | overrides
    history_length = len(request["history"][0])
    candidate_count = len(request["candidates"][0])
    impression_count = len(request["impressions"][0])
    missing_values = {
        "age": [np.nan],
        "device": [""],
        "words": [[""]],
        "now": [np.nan],
        "action": [[""] * history_length],
        "moods": np.full((1, history_length, 1), ""),
        "times": [[np.nan] * history_length],
        **{name: [[np.nan] * candidate_count] for name in ["price", *LIVE_COUNT_INPUTS]},
        **{name: [[np.nan] * impression_count] for name in IMPRESSION_COLUMNS},
        "impressions_device": [[""] * impression_count],
        "impressions_words": np.full((1, impression_count, 1), ""),
    }
    return to_arrays(missing_values | request)


def to_arrays(request):
    """Converts each input of `request` into an array of the input's dtype."""
    return {name: np.array(rows, INPUT_DTYPES.get(name, object)) for name, rows in request.items()}


def pad_list(values, length=PADDED_LENGTH, padding=""):
    """Returns `values` as a list that is padded at its end."""
    return [*values, *[padding] * (length - len(values))]


def pad_token_lists(values, token_count):
    """Splits multi-valued strings, and pads them to `[PADDED_LENGTH, token_count]`."""
    token_lists = [pad_list(value.split("|"), token_count) for value in values]
    return pad_list(token_lists, padding=[""] * token_count)


def build_request(log, rows, is_click):
    """Builds the full request at the time of each of `rows` from the raw `log`."""
    histories = []
    for index, row in rows.iterrows():
        if is_click:
            is_history = (log["time"] < row["time"]) & (log["label"] == 1)
        else:
            is_history = log.index < index
        histories.append(log[is_history & (log["user"] == row["user"])])
    request = {
        "history": [pad_list(history["item"]) for history in histories],
        "action": [pad_list(history["action"]) for history in histories],
        "moods": [pad_token_lists(history["moods"], 3) for history in histories],
        "device": rows["device"],
        "words": [["", *pad_list(words.split("|"), 2)] for words in rows["words"]],
        "age": rows["age"],
        "now": rows["time"],
    }
    if is_click:
        request |= {"candidates": rows[["item"]], "price": rows[["price"]]}
        request |= build_impression_inputs(log, rows) | build_live_count_inputs(log, rows)
    else:
        request["times"] = [pad_list(history["time"], padding=0) for history in histories]
    return to_arrays(request)


def build_impression_inputs(log, rows):
    """Builds the inputs that hold each user's impressions before the time of each of `rows`."""
    tables = [
        log[(log["time"] < row.time) & (log["user"] == row.user)] for row in rows.itertuples()
    ]
    inputs = {
        "impressions": [pad_list(table["item"]) for table in tables],
        "impressions_device": [pad_list(table["device"]) for table in tables],
        "impressions_words": [pad_token_lists(table["words"], 2) for table in tables],
    }
    for name, column in IMPRESSION_COLUMNS.items():
        inputs[name] = [pad_list(table[column], padding=0) for table in tables]
    return inputs


def build_live_count_inputs(log, rows):
    """Counts all users' impressions and clicks of each row's item in each window before the row."""
    inputs = {name: [] for name in LIVE_COUNT_INPUTS}
    for row in rows.itertuples():
        impressions = log[(log["time"] < row.time) & (log["item"] == row.item)]
        for window, seconds in WINDOW_SECONDS.items():
            labels = impressions["label"][impressions["time"] >= row.time - seconds]
            inputs[f"live_impressions_{window}"].append([len(labels)])
            inputs[f"live_clicks_{window}"].append([labels.sum()])
    return inputs


def train_exported_run(model_class, directory):
    """Trains a tiny `model_class` in `directory`, and returns it with its test request."""
    name = model_class.__name__.lower()
    is_click = issubclass(model_class, ClickModel)
    log, features = generate_feature_log(labelled=is_click)
    if is_click:
        log, features = add_label_and_position(log, features)
    task_binding = "Click.counters = 'live'" if is_click else "NextItem.exclude_seen = True"
    bindings = build_tiny_bindings(
        name, f"Source.features = {features}", "Data.min_count = 5", task_binding
    )
    path = write_csv(log, directory / "log.csv")
    tfreq.fit(path, CONFIGS[name], directory / "run", bindings=bindings, quiet=True)
    rows = log[log["time"] >= log["time"].quantile(0.9, interpolation="higher")]
    rows = rows.sort_values(["user", "time"])  # The order of the samples.
    return ExportedRun(directory / "run", is_click, log, rows, build_request(log, rows, is_click))


def assert_outputs_close(actual, expected):
    """Asserts that two sets of outputs have the same items, and scores that agree to 1e-4."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if name == "items":
            assert actual[name].tolist() == values.tolist()
        else:
            assert_allclose(actual[name], values, atol=1e-4)
