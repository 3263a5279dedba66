"""Helpers for all tests: synthetic logs, tiny models, subprocesses and shortcuts through a run."""

import contextlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

import tfreq
from tfreq.data.readers.demo import generate_demo_log
from tfreq.models import MODELS, ClickModel
from tfreq.serving import saved_model
from tfreq.workflows.data_source import open_data_source
from tfreq.workflows.run_context import create_run_context
from tfreq.workflows.run_steps import create_network, create_training_task

ROOT = Path(__file__).parent.parent

# The keys of CLASS_NAMES, CONFIGS and TINY_MODELS are the values of `Run.model`.
CLASS_NAMES = {model.__name__.lower(): model.__name__ for model in MODELS}
CONFIGS = {
    model.__name__.lower(): "click" if issubclass(model, ClickModel) else "next_item"
    for model in MODELS
}
PAPER_MODELS = [model for model in MODELS if model.__name__ in ("HyTiFRec", "FEDIN")]
BASELINES = [model for model in MODELS if model not in PAPER_MODELS]
TINY_SIZES = {
    "width": 8,
    "field_width": 4,
    "max_length": 6,
    "num_blocks": 1,
    "num_layers": 1,
    "dropout": 0.1,
    "patch_size": 3,
    "patch_units": 4,
    "spectral_units": (4,),
    "attention_units": 4,
    "head_units": (16,),
}
TINY_MODELS = {
    model.__name__.lower(): {
        name: size
        for name, size in TINY_SIZES.items()
        if name in inspect.signature(model).parameters
    }
    for model in MODELS
}
# The vocabulary sizes of a model from `create_tiny_model`.
ITEM_COUNT = 30
CATEGORY_COUNT = 7


def build_tiny_bindings(model, *overrides, epochs=2):
    """Returns the gin bindings of a short run of a tiny `model`, without a report or a refit.

    The first binding selects the model. `overrides` come last, and so take precedence.
    """
    model_bindings = [
        f"{CLASS_NAMES[model]}.{name} = {value!r}" for name, value in TINY_MODELS[model].items()
    ]
    return [
        f"Run.model = {model!r}",
        *model_bindings,
        f"Training.epochs = {epochs}",
        "Training.batch_size = 64",
        "Training.min_steps = 1",
        "Training.learning_rate = 0.01",
        "Run.report = False",
        "Run.refit = False",
        *overrides,
    ]


def create_tiny_model(model_class, **settings):
    """Creates a tiny model with seed 0. A click model has two item fields: id and category."""
    keras.utils.set_random_seed(0)
    is_click_model = issubclass(model_class, ClickModel)
    vocabulary_sizes = (ITEM_COUNT, CATEGORY_COUNT) if is_click_model else ITEM_COUNT
    tiny_settings = TINY_MODELS[model_class.__name__.lower()]
    return model_class(vocabulary_sizes, **(tiny_settings | settings))


def generate_histories(lengths, width, seed=0):
    """Returns random left-padded histories of these `lengths`, of shape [len(lengths), width]."""
    item_indices = np.random.default_rng(seed).integers(2, ITEM_COUNT, size=(len(lengths), width))
    reverse_positions = np.arange(width)[::-1]
    mask = reverse_positions < np.array(lengths)[:, None]
    return item_indices * mask


def build_model_inputs(model, history):
    """Returns the inputs of a tiny `model` for `history`, with two candidates for a click model."""
    if not isinstance(model, ClickModel):
        return history
    items = {"history": history, "candidates": np.tile([3, 8], (len(history), 1))}
    return {name: np.stack([ids, ids % CATEGORY_COUNT], axis=-1) for name, ids in items.items()}


def generate_click_log(users=120, items=100, events=14, seed=0):
    """Returns a log without labels. A fifth of its rows are dropped, to vary history lengths."""
    log = generate_demo_log(users, items, events, seed).to_pandas()
    is_kept = np.random.default_rng(seed).random(len(log)) < 0.8
    return log[is_kept].reset_index(drop=True)


def generate_sequential_log(users=50, items=40, events=16):
    """Returns a log in which each user's item ids count up, so that no user repeats an item.

    The rows are in time order, and their times are whole hours.
    """
    rng = np.random.default_rng(0)
    hours = np.sort([rng.choice(500, events, replace=False) for _ in range(users)])
    item_ids = (rng.integers(items, size=(users, 1)) + np.arange(events)) % items
    log = pd.DataFrame({"user": np.repeat(np.arange(users), events), "item": item_ids.ravel()})
    log["time"] = 1_704_067_200 + 3600 * hours.ravel()
    return log.sort_values("time", kind="stable", ignore_index=True)


def generate_feature_log(labelled):
    """Returns a log with features of several scopes and kinds, and its `Source.features`.

    The columns have missing values. If `labelled`, the log also has a label and a price, which is
    a candidate feature that predicts the label.
    """
    log = generate_click_log()
    rng = np.random.default_rng(1)
    item_indices = log["item"].str[1:].astype(int)
    user_indices = log["user"].str[1:].astype(int)
    log["tags"] = [
        "|".join(f"t{index % divisor}" for divisor in (2, 5, 7)[: index % 4])
        for index in item_indices
    ]
    log["size"] = item_indices.where(item_indices % 9 > 0) * 1.5
    log["age"] = user_indices % 50 + 18.0
    log["device"] = rng.choice(["phone", "desk", ""], len(log))
    log["words"] = rng.choice(["a|b", "c", ""], len(log))
    log["action"] = rng.choice(["view", "buy"], len(log))
    log["moods"] = rng.choice(["x|y", "y", ""], len(log))
    log["sample_weight"] = rng.choice([0.5, 2.0], len(log))
    features = [
        {"name": "category", "scope": "item", "kind": "categorical"},
        {"name": "tags", "scope": "item", "kind": "multi"},
        {"name": "size", "scope": "item", "kind": "numeric"},
        {"name": "age", "scope": "user", "kind": "numeric"},
        {"name": "device", "scope": "request", "kind": "categorical"},
        {"name": "words", "scope": "request", "kind": "multi"},
        {"name": "action", "scope": "event", "kind": "categorical"},
        {"name": "moods", "scope": "event", "kind": "multi"},
    ]
    if labelled:
        log["price"] = rng.random(len(log)).round(2)
        log["label"] = (log["price"] + 0.3 * rng.normal(size=len(log)) < 0.7).astype(int)
        features.append({"name": "price", "scope": "candidate", "kind": "numeric"})
    return log, features


def add_label_and_position(log, features):
    """Returns a labeled result of `generate_feature_log` with an auxiliary label and a position."""
    log = log.assign(
        bought=log["label"] * (log["price"] < 0.3),
        slot=np.random.default_rng(2).integers(3, size=len(log)),
    )
    added_features = [{"name": "bought", "scope": "label"}, {"name": "slot", "scope": "position"}]
    return log, [*features, *added_features]


def write_csv(log: pd.DataFrame, path):
    """Writes `log` without its index, and returns `path` as a string."""
    log.to_csv(path, index=False)
    return str(path)


def format_set_flags(bindings):
    """Returns the command-line arguments that pass each of `bindings` with `--set`."""
    return [argument for binding in bindings for argument in ("--set", binding)]


def start_python(*arguments, env=None, **options):
    """Starts a Python subprocess with piped output, and with TensorFlow's default log level.

    `env` adds environment variables, and `options` go to `subprocess.Popen`.
    """
    environment = dict(os.environ)
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    environment["PYTHONPATH"] = str(ROOT)
    environment.update(env or {})
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def wait_for_process(process, code=0):
    """Returns the stdout and stderr of `process`. It must exit with `code`, unless that is None."""
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.kill()
    if code is not None:
        assert process.returncode == code, f"{process.returncode}\n{stdout}\n{stderr}"
    return stdout, stderr


def run_python(*arguments, code=0, **options):
    """Runs a Python subprocess that must exit with `code`, and returns its stdout and stderr."""
    return wait_for_process(start_python(*arguments, **options), code)


@contextlib.contextmanager
def skip_exports():
    """Makes runs omit their SavedModel, which takes a third of a tiny run's time."""
    with (
        mock.patch("tfreq.workflows.run_storage.ServingModule"),
        mock.patch("tfreq.serving.saved_model.export"),
    ):
        yield


def limit_signatures(*names):
    """Returns a context in which SavedModels get only the signatures in `names`.

    Tracing all signatures takes longer than a tiny run.
    """
    write_saved_model = saved_model.write

    def write_selected_signatures(service, signatures, directory):
        selected = {name: signature for name, signature in signatures.items() if name in names}
        write_saved_model(service, selected, directory)

    return mock.patch.object(saved_model, "write", write_selected_signatures)


def disable_xla():
    """Returns a context in which new `tf.function`s run as plain graphs, without XLA.

    It suits tests that compile many tiny models, and that check what a workflow does with them.
    """
    create_function = tf.function

    def create_plain_function(*arguments, **options):
        return create_function(*arguments, **(options | {"jit_compile": False}))

    return mock.patch.object(tf, "function", create_plain_function)


def create_task_and_network(config, output_directory, data=None, strategy=None):
    """Returns the task and the untrained network of a run, without writing anything.

    `data` is a table or a log that replaces the config's source.
    """
    context = create_run_context(config, output_directory, strategy, quiet=True)
    task = create_training_task(context, open_data_source(context.config, data))
    return task, create_network(context, task, context.parent)


def read_metrics(run):
    """Returns the content of `metrics.json` in the run directory `run`."""
    return json.loads((Path(run) / "metrics.json").read_text())


def evaluate_run(run, data=None, **options):
    """Loads the run directory `run`, and returns its metrics on `data` or its own log by name."""
    return tfreq.load(run).evaluate(data, **options).to_pylist()[0]
