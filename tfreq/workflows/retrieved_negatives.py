"""Hard negatives for a click model: what a next-item run retrieves at the time of each click."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config.settings import Run
from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.id_normalization import resolve_id_aliases
from tfreq.data.log import InteractionLog, Split
from tfreq.data.times import format_time
from tfreq.data.vocabulary import lookup_ids
from tfreq.errors import TfreqError
from tfreq.retrieval.ivf_index import DEFAULT_RECALL
from tfreq.serving.batch_job import ChunkedInference
from tfreq.serving.batch_prediction import add_missing_features, encode_log, extend_catalog
from tfreq.serving.funnel import DEFAULT_CANDIDATE_COUNT
from tfreq.serving.index_tuning import build_tuned_index
from tfreq.tasks.next_item.predictors import RetrievalPredictor
from tfreq.tasks.next_item.reranking import create_predictor
from tfreq.tasks.task import Task
from tfreq.utils.console import Console
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING

# The number of retrieved items that are kept for each click. Each epoch samples from them.
POOL_SIZE = 32
# Gives inference batches of 256 samples.
BATCH_SIZE = 64


def retrieve_negatives(task: Task, log: InteractionLog, run: Run, console: Console) -> np.ndarray:
    """Samples hard negatives for each training click from a next-item model's top items.

    Up to `POOL_SIZE` are drawn at random, from items whose first training event precedes the click
    (without timestamps, from any training items). A click whose item that model does not retrieve
    gets none. Otherwise the click model would learn that the items least like the retriever's
    choice are the clicked ones.

    Args:
        task: The click task.
        log: The log from which its dataset was built.
        run: The settings that name the next-item run.
        console: Shows the progress and a summary.

    Returns:
        Item indices `[training samples, POOL_SIZE]`, padded at the end.
    """
    task.check_retrieved_negatives_supported()
    retriever = _load_retriever(run, task, log)
    samples = task.splits[Split.TRAIN]
    first_seen_times, request_times = _get_availability_times(task.dataset, samples)
    pools = np.zeros((len(samples), POOL_SIZE), "int32")
    rng = np.random.default_rng(0)
    for rows, items in _retrieve_items(retriever, task.dataset, log, samples, console):
        is_target = items == samples.target[rows, None]
        is_available = first_seen_times[items] < request_times[rows, None]
        is_usable = ~is_target & is_available & is_target.any(axis=1, keepdims=True)
        usable_first = np.argsort(rng.random(items.shape) - is_usable)[:, :POOL_SIZE]
        pools[rows] = np.take_along_axis(items * is_usable, usable_first, axis=1)
    console.log_info(
        f"{pools.any(axis=1).mean():.1%} of the clicks get negatives from the retriever"
    )
    return pools


def _load_retriever(run: Run, task: Task, log: InteractionLog) -> TrainedModel:
    """Loads the next-item model of `run.negatives_from`, which retrieves hard negatives.

    If that run continued training after its test (a refit), the model from before is loaded. It
    raises `TfreqError` if that is a click model, or has trained on a test row of `task` in `log`.
    """
    directory = RunDirectory(run.negatives_from)
    model_name = run.negatives_model
    retriever = directory.load_before_refit(model_name) or directory.load_model(model_name)
    if not retriever.task.retrieves:
        raise TfreqError(
            f"Negatives come from a next-item run, but {directory.path} is a click run."
        )
    trained_rows = retriever.rows
    test_rows = task.splits[Split.TEST].row
    if (
        test_rows is not None
        and len(test_rows)
        and trained_rows.compute_trained_mask(log)[test_rows].any()
    ):
        until = f", until {format_time(trained_rows.end_time)}" if trained_rows.end_time else ""
        raise TfreqError(
            f"The retriever in {directory.path} has trained on test rows of this log{until}, so "
            "its negatives would reveal them. Train both runs on the same log, with the same split."
        )
    return retriever


def _get_availability_times(dataset: Dataset, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Returns the timestamps of each item's first training event, and of each sample's target.

    The shapes are `[items]` and `[n]`. They serve to exclude negatives that did not exist yet at
    the time of a click, which a model could recognize by their age alone. An item outside training
    gets infinity. Without timestamps, training items get minus infinity and samples 0, so those
    items are always available.
    """
    times = dataset.events.times
    if not dataset.events.has_request_time or times is None:
        return np.where(dataset.in_training, -np.inf, np.inf), np.zeros(len(samples))
    first_seen_times = np.full(len(dataset.in_training), np.inf)
    is_training_event = dataset.train_event_mask
    training_items = dataset.events.items[is_training_event]
    np.minimum.at(first_seen_times, training_items, times[is_training_event])
    return first_seen_times, times[samples.end]


def _retrieve_items(
    retriever: TrainedModel,
    dataset: Dataset,
    log: InteractionLog,
    samples: Samples,
    console: Console,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields, for each chunk of `samples`, the top items of the next-item model `retriever`.

    Each pair has the chunk's indices into `samples` `[n]`, and its items `[n, k]`. The items are
    indices into the catalog of `dataset`, and padding if that lacks them. A large catalog is
    searched approximately, as in an export.
    """
    index = build_tuned_index(retriever, DEFAULT_RECALL, Console(quiet=True))
    retriever_log = _select_retriever_features(log, retriever)
    retriever = extend_catalog(retriever, retriever_log)
    histories = encode_log(retriever, retriever_log)
    # Samples keep their rows only if the log has context features. Otherwise any row will do.
    log_rows = np.zeros(len(samples), int) if samples.row is None else samples.row
    requests = dataclasses.replace(
        histories.build_samples(np.ones(len(log), bool))[log_rows],
        user=samples.user,
        start=samples.start,
        end=samples.end,
    )
    network_predictor = RetrievalPredictor(
        histories,
        k=DEFAULT_CANDIDATE_COUNT,
        exclude_seen=retriever.exclude_seen,
        use_timestamps=histories.events.has_request_time,
        index=index,
    )
    predictor = create_predictor(network_predictor, retriever.reranker_state)
    item_map = _map_item_indices(retriever, dataset)
    inference = ChunkedInference(retriever.model, BATCH_SIZE, console, "Retrieving negatives")
    order = np.argsort(samples.lengths, kind="stable")
    start = 0
    for chunk, outputs in inference.predict_chunks(predictor, requests[order], predictor.k):
        yield order[start : start + len(chunk)], item_map[outputs["items"]]
        start += len(chunk)


def _select_retriever_features(log: InteractionLog, retriever: TrainedModel) -> InteractionLog:
    """Returns `log` with exactly the feature columns that the model `retriever` reads.

    Those that `log` lacks are filled with missing values. So are all item features, so that the
    retriever reads its stored attributes.
    """
    features = retriever.schema.features
    shared_keys = {(feature.name, feature.scope, feature.kind) for feature in features}
    columns = {
        feature: column
        for feature, column in log.features.items()
        if feature.scope != "item" and (feature.name, feature.scope, feature.kind) in shared_keys
    }
    side_table_features = [
        feature.name for feature in columns if feature.name in log.side_table_features
    ]
    shared_log = dataclasses.replace(log, features=columns, side_table_features=side_table_features)
    return add_missing_features(shared_log, features)


def _map_item_indices(retriever: TrainedModel, dataset: Dataset) -> np.ndarray:
    """Returns, for each item index of `retriever`, that of `dataset`, or padding if it has none."""
    retriever_ids = retriever.schema.catalog.ids
    indices = lookup_ids(
        retriever_ids, resolve_id_aliases(dataset.schema.catalog.ids, retriever_ids)
    )
    indices = np.where(indices >= NUM_RESERVED_IDS, indices, PADDING)
    return np.append(np.full(NUM_RESERVED_IDS, PADDING), indices).astype("int32")
