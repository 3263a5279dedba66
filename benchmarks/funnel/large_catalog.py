"""A model with a million items, for the benchmarks of search."""

import dataclasses
import functools

import numpy as np
import pyarrow as pa

from benchmarks.runs import train_or_reuse
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.schema import Schema
from tfreq.training.model_building import resize_model
from tfreq.utils.ids import NUM_RESERVED_IDS

ITEM_COUNT = 1_020_000
CATEGORY_COUNT = 300
USER_COUNT = 153_000
EVENTS_PER_USER = 20
HISTORY_LENGTH = 10
BINDINGS = [
    "Training.batch_size = 1024",
    "NextItem.num_sampled = 1024",
    f"HyTiFRec.max_length = {HISTORY_LENGTH}",
    "TimeSplit.valid_share = 0.005",
    "TimeSplit.test_share = 0.005",
    "Data.max_eval_samples = 2000",
    "Run.refit = False",
    "Run.report = False",
]


def generate_long_tailed_log() -> pa.Table:
    """Generates a log in which each user has two favorite categories.

    Two thirds of the events follow Zipf's law within a category. The others go through all its
    items in turn, so that nearly every item occurs.
    """
    rng = np.random.default_rng(0)
    shape = (USER_COUNT, EVENTS_PER_USER)
    category_size = ITEM_COUNT // CATEGORY_COUNT
    favorites = rng.integers(CATEGORY_COUNT, size=(USER_COUNT, 2))
    categories = np.take_along_axis(favorites, rng.integers(2, size=shape), axis=1).ravel()
    popularity_ranks = (category_size ** rng.random(len(categories))).astype(int) - 1
    tail_rows = rng.permutation(len(categories))[:ITEM_COUNT]
    tail_rows = tail_rows[np.argsort(categories[tail_rows], kind="stable")]
    popularity_ranks[tail_rows] = np.arange(ITEM_COUNT) % category_size
    times = 1_700_000_000 + np.sort(rng.integers(30 * 86_400, size=shape), axis=1)
    columns = {
        "user": np.repeat(np.arange(USER_COUNT), EVENTS_PER_USER),
        "item": categories * category_size + popularity_ranks,
        "category": categories,
        "time": times.ravel(),
    }
    return pa.table(columns)


def train_retriever(run_path: str) -> RunDirectory:
    """Trains the next-item model for one epoch, unless `run_path` already holds it."""
    log = generate_long_tailed_log()
    return train_or_reuse(log, "next_item", run_path, quiet=False, epochs=1, bindings=BINDINGS)


@functools.cache
def get_histories(user_count: int) -> np.ndarray:
    """Returns the newest item ids `[user_count, HISTORY_LENGTH]` of the log's first users."""
    items = generate_long_tailed_log()["item"].to_numpy().reshape(USER_COUNT, EVENTS_PER_USER)
    return items[:user_count, -HISTORY_LENGTH:].astype(str).astype(object)


def expand_catalog(trained: TrainedModel, factor: int) -> TrainedModel:
    """Returns `trained` with `factor` times its items: copies with noise on their embeddings."""
    catalog = trained.schema.catalog
    item_count = catalog.num_embedded
    row_count = catalog.num_embedding_rows
    copy_indices = np.arange((factor - 1) * item_count)
    source_rows = NUM_RESERVED_IDS + copy_indices % item_count
    copy_ids = pa.array(ITEM_COUNT + copy_indices).cast(pa.string())
    ids = pa.concat_arrays([catalog.ids[:item_count], copy_ids])
    attributes = np.concatenate([catalog.attributes[:row_count], catalog.attributes[source_rows]])
    schema = Schema(Catalog(ids, len(ids), attributes), trained.schema.encoders)
    network = resize_model(trained.model, schema, trained.task.get_size_arguments(schema))

    rng = np.random.default_rng(0)
    embeddings = network.items.tables[0].embeddings
    table = embeddings.numpy()
    noise_scale = table[:row_count].std()
    for start in range(row_count, len(table), item_count):
        noise = rng.standard_normal((item_count, table.shape[1]), "float32")
        table[start : start + item_count] = table[NUM_RESERVED_IDS:row_count] + noise_scale * noise
    embeddings.assign(table)
    return dataclasses.replace(trained, schema=schema, model=network)
