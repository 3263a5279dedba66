"""Writes tests/runs/format_5: runs of the released commit 053a9a6, and the answers that they give.

Run it with that commit's code, and never with a later one:

    git worktree add ../released 053a9a6
    PYTHONPATH=../released python scripts/store_format_5_runs.py OUTPUT_DIRECTORY

`runs.zip` holds the run directories, their logs and the prepared data. `NAME.json` holds the
arguments of `tfreq.fit` for the run `NAME`, its metrics, and requests with their outputs. For an
unfinished run, the metrics and outputs are those of the same run without interruption.
"""

import contextlib
import json
import shutil
import signal
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import tfreq
from tests.helpers import tiny, without_exports  # PYTHONPATH selects those of the released commit
from tfreq.runs.checkpoints import Checkpoints
from tfreq.training.signals import Stopped

START_TIME = 1_704_067_200
DAY_SECONDS = 86_400
LOG_SECONDS = 20 * DAY_SECONDS
NOW = START_TIME + LOG_SECONDS + 600
LOGGED_ITEM_COUNT = 40
CATEGORY_COUNT = 4
CATEGORY_FEATURE = {"name": "category", "scope": "item"}
ITEM_TABLE_FEATURES = [
    CATEGORY_FEATURE,
    {"name": "tags", "scope": "item", "kind": "multi"},
    {"name": "image", "scope": "item", "kind": "vector"},
]
IMPRESSION_FEATURES = [
    CATEGORY_FEATURE,
    {"name": "device", "scope": "request"},
    {"name": "bought", "scope": "label"},
    {"name": "slot", "scope": "position"},
]
CLICK_REQUEST = {
    "histories": [["i1", "i22", "unknown", "i1"], []],
    "candidates": [["i3", "i4", "i22", "other"]] * 2,
}
IMPRESSION_INPUTS = {
    "impressions": [["i3", "i22", "other", "i3", "i8"], []],
    "outcomes": [[0, 1, 0, 1, 1], []],
    "impression_times": [[NOW - age for age in (900_000, 200_000, 4000, 600, 9)], []],
    "now": NOW,
}


def generate_item_table(rng):
    """Returns the attributes of the logged items, and of four items without events."""
    centroids = rng.normal(size=(CATEGORY_COUNT, 3))
    rows = []
    for item in range(LOGGED_ITEM_COUNT + 4):
        vector = centroids[item % CATEGORY_COUNT] + 0.5 * rng.normal(size=3)
        rows.append(
            {
                "item": f"i{item}",
                "category": f"c{item % CATEGORY_COUNT}",
                "tags": f"t{item % 3}|t{3 + item % 2}",
                "image": "" if item == 7 else "|".join(f"{value:.2f}" for value in vector),
            }
        )
    return pd.DataFrame(rows)


def generate_events(rng):
    """Returns a log without labels that has sessions, baskets and repeats."""
    rows = []
    for user in range(50):
        history = []
        for time in np.sort(START_TIME + rng.integers(LOG_SECONDS - 3600, size=5)):
            category = rng.integers(CATEGORY_COUNT)
            for _ in range(rng.integers(2, 6)):
                item = category + CATEGORY_COUNT * int(10 * rng.random() ** 2)
                if history and rng.random() < 0.3:
                    item = rng.choice(history)
                history.append(item)
                rows.append({"user": f"u{user}", "item": f"i{item}", "time": time})
                time += rng.choice([0, 20, 300])
    return pd.DataFrame(rows).sort_values("time", kind="stable")


def generate_impressions(rng, user_count):
    """Returns a log whose clicks depend on the item, the position and the user's session."""
    item_logits = rng.normal(size=LOGGED_ITEM_COUNT)
    rows = []
    for user in range(user_count):
        for session_start in START_TIME + rng.integers(LOG_SECONDS - 3600, size=4):
            session_logit = 2 * rng.normal()
            device = rng.choice(["phone", "desk"])
            for index, item in enumerate(rng.integers(LOGGED_ITEM_COUNT, size=8)):
                slot = rng.integers(3)
                label = item_logits[item] + session_logit - 0.5 * slot > rng.logistic()
                rows.append(
                    {
                        "user": f"u{user}",
                        "item": f"i{item}",
                        "time": session_start + 60 * index,
                        "label": int(label),
                        "bought": int(label and rng.random() < 0.4),
                        "category": f"c{item % CATEGORY_COUNT}",
                        "device": device,
                        "slot": slot,
                    }
                )
    return pd.DataFrame(rows).sort_values("time", kind="stable")


def build_next_item_requests():
    """Returns pairs of a method of `tfreq.Model` and its arguments."""
    untimed = {"histories": [["i1", "i22", "i7", "i1", "i5"], ["i2", "i41", "unknown"], []]}
    event_ages = [[900_000, 90_000, 90_000, 400, 30], [5000, 70, 20], []]
    without_now = untimed | {"times": [[NOW - age for age in ages] for ages in event_ages]}
    timed = without_now | {"now": NOW}
    id_filters = {"allow": [None, ["i2", "i3", "i42"], None], "block": [["i9"], ["i3"], ["i0"]]}
    attribute_filters = {"only_category": [["c1"], None, ["c0"]], "only_tags": [None, ["t0"], None]}
    return [
        ("user_vectors", timed),
        ("recommend", timed | {"k": 50}),
        ("recommend", without_now | {"k": 5}),
        ("recommend", untimed | {"k": 5}),
        ("recommend", timed | id_filters | {"k": 5, "exclude_seen": True}),
        ("recommend", timed | attribute_filters | {"k": 5}),
    ]


def build_frozen_counters_requests():
    """Returns pairs of a method of `tfreq.Model` and its arguments."""
    full = CLICK_REQUEST | IMPRESSION_INPUTS
    filters = {"block": [["i3"], None], "only_category": [None, ["c0", "c2"]]}
    return [("rank", full), ("rank", CLICK_REQUEST), ("recommend", full | filters | {"k": 3})]


def build_live_counters_requests():
    """Returns pairs of a method of `tfreq.Model` and its arguments."""
    without_live_counts = {
        **CLICK_REQUEST,
        **IMPRESSION_INPUTS,
        "device": ["phone", "desk"],
        "impressions_device": [["phone", "desk", "", "phone", "desk"], []],
        "outcomes_bought": [[0, 1, 0, 0, 1], []],
    }
    full = dict(without_live_counts)
    for scale, window in enumerate(["10min", "hour", "day", "ever"], start=1):
        full[f"live_impressions_{window}"] = [[scale * count for count in (3, 0, 9, 6)]] * 2
        full[f"live_clicks_{window}"] = [[scale * count for count in (1, 0, 7, 2)]] * 2
    return [("rank_labels", full), ("rank_labels", without_live_counts)]


def convert_to_json(outputs):
    """Returns an array, or a tuple or dict of arrays, as lists with floats of six decimals."""
    if isinstance(outputs, dict):
        return {name: convert_to_json(array) for name, array in outputs.items()}
    if isinstance(outputs, tuple):
        return [convert_to_json(array) for array in outputs]
    if outputs.dtype.kind == "f":
        return outputs.astype("float64").round(6).tolist()
    return outputs.tolist()


def store_finished_run(name, fit_arguments, requests):
    """Trains the run `name`, and writes `name`.json."""
    metrics = tfreq.fit(out=name, **fit_arguments)
    model = tfreq.load(name)
    calls = []
    for method, arguments in requests:
        outputs = convert_to_json(getattr(model, method)(**arguments))
        calls.append({"method": method, "arguments": arguments, "outputs": outputs})
    expected = {"fit_arguments": fit_arguments, "metrics": metrics, "calls": calls}
    Path(f"{name}.json").write_text(json.dumps(expected) + "\n")


def store_unfinished_run(name, fit_arguments, requests):
    """Writes `name`.json from a finished run, and replaces that run by an interrupted one.

    SIGTERM stops it one step into epoch 2.
    """
    store_finished_run(name, fit_arguments, requests)
    shutil.rmtree(name)
    save_checkpoint = Checkpoints.save

    def save_and_request_stop(checkpoints, state, variables):
        """Saves the checkpoint, and sends the stop signal at the chosen step."""
        save_checkpoint(checkpoints, state, variables)
        if state.epoch == 1 and state.step == 0:
            signal.raise_signal(signal.SIGTERM)

    with (
        mock.patch.object(Checkpoints, "save", save_and_request_stop),
        contextlib.suppress(Stopped),
    ):
        tfreq.fit(out=name, **fit_arguments)


def store_next_item_runs():
    """Stores a refit run and an unfinished one, with reranker, times, content and item table."""
    rng = np.random.default_rng(0)
    generate_item_table(rng).to_csv("items.csv", index=False)
    generate_events(rng).to_csv("events.csv", index=False)
    bindings = tiny(
        "hytifrec", "Source.item_table = 'items.csv'", f"Source.features = {ITEM_TABLE_FEATURES}"
    )
    fit_arguments = {"data": "events.csv", "config": "next_item", "bindings": bindings}
    requests = build_next_item_requests()
    store_finished_run("next_item", fit_arguments | {"refit": True}, requests)
    store_unfinished_run("next_item_unfinished", fit_arguments, requests[:2])


def store_gauc_run():
    """Stores the checkpoint of a click run on a log without labels, which stops by GAUC."""
    # With this seed, the validation AUC peaks in another epoch than GAUC.
    bindings = tiny("sumpooling", "Training.learning_rate = 0.1", "Training.seed = 1", epochs=20)
    fit_arguments = {"data": "events.csv", "config": "click", "bindings": bindings}
    store_unfinished_run("click_unfinished", fit_arguments, [("rank", CLICK_REQUEST)])


def store_live_counters_run():
    """Stores a click run with live counters, side towers, two labels, positions and calibration."""
    log = generate_impressions(np.random.default_rng(1), user_count=40)
    log.to_csv("impressions.csv", index=False)
    bindings = tiny(
        "fedin",
        f"Source.features = {IMPRESSION_FEATURES}",
        "Click.counters = 'live'",
        "Click.cross_layers = 1",
    )
    fit_arguments = {"data": "impressions.csv", "config": "click", "bindings": bindings}
    store_finished_run("click_live", fit_arguments, build_live_counters_requests())


def store_prepared_run():
    """Stores prepared data, and a click run with frozen counters that was trained on it."""
    log = generate_impressions(np.random.default_rng(2), user_count=12)
    log = log[["user", "item", "time", "label", "category"]]
    tfreq.workflows.prepare(log, "click", "prepared", partitions=1, refit=False)
    fit_arguments = {"data": "prepared", "config": "click", "bindings": tiny("sumpooling")}
    store_finished_run("click_prepared", fit_arguments, build_frozen_counters_requests())


def write_outputs(output_directory):
    """Archives the current directory, without temporary paths, lock files and TensorBoard logs."""
    output_directory.mkdir(parents=True)
    for path in list(Path().glob("*.json")):
        shutil.move(path, output_directory)
    for path in Path().glob("*/config.gin"):
        path.write_text(path.read_text().replace(str(Path.cwd()), "/data"))
    with zipfile.ZipFile(output_directory / "runs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(Path().rglob("*")):
            if path.is_file() and not {".lock", "tensorboard"} & set(path.parts):
                archive.write(path)


def main():
    """Trains the runs, and writes them with their outputs to the directory in `sys.argv`."""
    assert not hasattr(tfreq, "UnknownValueWarning"), f"{tfreq.__file__} is later than 053a9a6"
    output_directory = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), without_exports():
        store_next_item_runs()
        store_gauc_run()
        store_live_counters_run()
        store_prepared_run()
        write_outputs(output_directory)


if __name__ == "__main__":
    main()
