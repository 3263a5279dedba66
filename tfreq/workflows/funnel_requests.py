"""The log of a funnel, its rows that both runs have held out, and the requests for them."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfreq.data.examples.encoded_log import EncodedLog, align_item_ids
from tfreq.data.examples.samples import Events, Samples, compute_newest_positions, gather_padded
from tfreq.data.examples.schema_fitting import fit_schema
from tfreq.data.examples.split_assigner import SplitAssigner, subsample_users
from tfreq.data.examples.trained_rows import TrainedRows, hash_rows
from tfreq.data.features import Feature
from tfreq.data.inputs import NUM_CANDIDATES, K
from tfreq.data.log import InteractionLog, Split
from tfreq.errors import TfreqError
from tfreq.features.funnel_features import NEWEST_IMPRESSION_COUNT
from tfreq.metrics.scores import find_target_ranks
from tfreq.serving.log_requests import LogRequestBuilder
from tfreq.serving.serving_module import ServingModule
from tfreq.serving.signature import Servable
from tfreq.tasks.batches import EVALUATION_RANDOM
from tfreq.tasks.next_item.horizon import move_requests, search_events
from tfreq.utils.ids import NUM_RESERVED_IDS
from tfreq.workflows.data_source import open_data_source
from tfreq.workflows.evaluate import select_model_to_test
from tfreq.workflows.finished_run import FinishedRun

# If no more than this fraction of the retriever's held-out rows is held out from both runs, the
# metrics would be noise.
MIN_HELD_OUT_FRACTION = 0.05


class HeldOutRows(NamedTuple):
    """A `mask` of the target rows of `log`, and the runs with models that have not seen them."""

    log: InteractionLog
    mask: np.ndarray
    retriever: FinishedRun
    ranker: FinishedRun


class HeldOutRequests:
    """The requests that a server would have received for a sample of held-out `rows`.

    Under the retriever's horizon, each request is at an earlier time than its target.

    Args:
        max_count: About how many rows are sampled, as whole users.

    Attributes:
        samples: One sample for each request.
        target_ids: `[n]`, the raw id of each request's target.
        values: `[n]`, the value of each target, with 0 for a blank. None without a value column.
        is_target_in_impressions: `[n]`, whether each target is in its newest impressions.
    """

    def __init__(self, rows: HeldOutRows, max_count: int) -> None:
        config = rows.retriever.config
        log = align_item_ids(rows.retriever.trained.schema, rows.log)
        encoded = EncodedLog.from_log(log, fit_schema(log, np.ones(len(log), dtype=bool), 1))
        max_count = min(config.data.max_eval_samples, max_count)
        self._log = log
        self._retriever = rows.retriever.trained
        self._console = rows.retriever.console
        self._row_mask = subsample_users(log.rows["user"], rows.mask, max_count)
        samples = encoded.build_samples(self._row_mask)
        if horizon_seconds := config.task_settings.horizon_seconds:
            samples = move_requests(encoded, samples, horizon_seconds, EVALUATION_RANDOM)
            samples = _drop_later_impressions(encoded, samples)
        item_ids = encoded.schema.catalog.ids.to_numpy(False)
        self.samples = samples
        self.target_ids = item_ids[samples.target - NUM_RESERVED_IDS]
        self.values = None if samples.value is None else np.nan_to_num(samples.value)
        self.is_target_in_impressions = _find_targets_in_impressions(encoded, samples)
        self._builder = LogRequestBuilder(log, encoded)

    def iterate_responses(
        self, servable: Servable, candidate_count: int, indices: np.ndarray, title: str
    ) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Asks `servable` for `candidate_count` items for each of the requests at `indices`.

        It yields the indices of each batch, and the outputs of the signature `recommend`, under a
        progress bar with `title`.
        """
        if not len(indices):
            return
        specs = [spec for spec in (K, NUM_CANDIDATES) if spec in servable.request_options]
        options = dict.fromkeys(specs, candidate_count)
        batches = self._builder.iterate_recommendations(servable, self.samples[indices], options)
        with self._console.track_progress(title, len(indices)) as advance:
            for positions, response in batches:
                yield indices[positions], response
                advance(len(positions))

    def rank_targets(
        self, servable: Servable, candidate_count: int, indices: np.ndarray, title: str
    ) -> np.ndarray:
        """Returns the position of each target in its response, from 1, as `[n]`.

        It is infinite if the response lacks the target, and for the requests outside `indices`. The
        arguments are those of `iterate_responses`.
        """
        ranks = np.full(len(self.samples), np.inf)
        list_scores = -np.arange(candidate_count)
        for batch, response in self.iterate_responses(servable, candidate_count, indices, title):
            ranks[batch] = find_target_ranks(response["items"], list_scores, self.target_ids[batch])
        return ranks

    def rank_by_retriever(self, candidate_count: int) -> np.ndarray:
        """Returns the rank of each target among the retriever's top items, or infinity, as `[n]`.

        A funnel cannot find a missing target unless `is_target_in_impressions`, so the click model
        need not score those requests.
        """
        indices = np.arange(len(self.samples))
        return self.rank_targets(
            ServingModule(self._retriever), candidate_count, indices, "Retrieving"
        )

    def record_rows(self) -> TrainedRows:
        """Returns a record that identifies the sampled rows, also within a later log."""
        times = self._log.rows.get("time")
        end_time = None if times is None else float(times[self._row_mask].max())
        return TrainedRows(end_time, np.sort(hash_rows(self._log)[self._row_mask]))


def _drop_later_impressions(encoded: EncodedLog, samples: Samples) -> Samples:
    """Returns `samples` with only the impressions that precede their `request_time`."""
    impressions = encoded.impressions
    if not impressions or samples.impression_range is None or samples.request_time is None:
        return samples
    starts, ends = samples.impression_range.T
    events = Events(impressions.items, features={}, times=impressions.times)
    ends = search_events(events, starts, ends, samples.request_time)
    return dataclasses.replace(samples, impression_range=np.column_stack([starts, ends]))


def _find_targets_in_impressions(encoded: EncodedLog, samples: Samples) -> np.ndarray:
    """Returns whether each sample's item is in its last `NEWEST_IMPRESSION_COUNT` impressions."""
    if not encoded.impressions or samples.impression_range is None:
        return np.zeros(len(samples), bool)
    starts, ends = samples.impression_range.T
    positions, mask = compute_newest_positions(starts, ends, NEWEST_IMPRESSION_COUNT)
    items = gather_padded(encoded.impressions.items, positions, mask)
    return np.any(items == samples.target[:, None], axis=1)


def read_funnel_log(retriever: FinishedRun, ranker: FinishedRun) -> InteractionLog:
    """Reads the log of `retriever`, with the request features that either run's model uses.

    These are all features except item attributes and display positions. If only `ranker` uses a
    feature, the log may lack the columns of that feature's scope, such as `user`. Prepared data
    gives the sample of users that it stores.
    """
    retriever_features = _get_request_features(retriever)
    ranker_features = _get_request_features(ranker)
    optional_scopes = tuple(
        feature.scope for name, feature in ranker_features.items() if name not in retriever_features
    )

    def read_raw_log() -> InteractionLog:
        """Reads the log's files. Its value column may be that of `ranker`, if it has that log."""
        shares_log = ranker.source.path == retriever.source.path
        return retriever.read_log(
            optional_scopes,
            features=list((ranker_features | retriever_features).values()),
            item_table=None,
            user_table=retriever.source.user_table or ranker.source.user_table,
            value=retriever.source.value or (ranker.source.value if shares_log else None),
        )

    return open_data_source(retriever.config, read_log=read_raw_log).read_log()


def _get_request_features(run: FinishedRun) -> dict[str, Feature]:
    """Returns the features of the run's model by name, without item attributes and positions."""
    features = run.trained.schema.features
    return {
        feature.name: feature for feature in features if feature.scope not in ("item", "position")
    }


def find_validation_rows(
    log: InteractionLog, retriever: FinishedRun, ranker: FinishedRun
) -> HeldOutRows:
    """Returns the validation rows of `retriever` that neither run's network has trained on.

    The result has each run's model from before its refit, if the refit has used these rows. It
    raises `TfreqError` if at most `MIN_HELD_OUT_FRACTION` of the validation rows remain.
    """
    retriever = copy.copy(retriever)
    retriever.has_new_data = False
    retriever_rows, check_split = select_model_to_test(retriever, log)
    # The log may have grown since the run, which would move its splits.
    is_old = np.ones(len(log), bool)
    if retriever_rows.log_end_time is not None and "time" in log.rows:
        is_old = log.rows["time"] <= retriever_rows.log_end_time
    retriever_mask = np.zeros(len(log), bool)
    if is_old.any():
        old_log = dataclasses.replace(log, rows=dict(log.rows), features={})
        old_log.select_rows(is_old)
        splits = _assign_splits(retriever, old_log, retriever_rows, check_split)
        retriever_mask[is_old] = splits == Split.VALID
    if retriever_rows.with_validation:
        retriever_mask &= _find_trained_rows(retriever, log, retriever_rows.with_validation)

    ranker, ranker_rows = _select_ranker_model(ranker, log, retriever_mask)
    mask = retriever_mask & ~_find_trained_rows(ranker, log, ranker_rows)
    if mask.sum() <= MIN_HELD_OUT_FRACTION * retriever_mask.sum():
        raise TfreqError(f"Only {mask.sum():,} validation clicks are held out from both runs.")
    return HeldOutRows(log, mask, retriever, ranker)


def find_test_rows(log: InteractionLog, retriever: FinishedRun, ranker: FinishedRun) -> HeldOutRows:
    """Returns the rows of `log` that are test rows for both `retriever` and `ranker`.

    The result has each run's model from before its refit, if the refit has used these rows. It
    raises `TfreqError` if at most `MIN_HELD_OUT_FRACTION` of the retriever's test rows remain.
    """
    retriever = copy.copy(retriever)
    retriever_rows, check_split = select_model_to_test(retriever, log)
    retriever_mask = _assign_splits(retriever, log, retriever_rows, check_split) == Split.TEST
    ranker, ranker_rows = _select_ranker_model(ranker, log, retriever_mask)
    is_newer_than_ranker_log = _assign_splits(ranker, log, ranker_rows) == Split.TEST
    ranker_splits = _assign_splits(ranker, log, dataclasses.replace(ranker_rows, log_end_time=None))
    mask = retriever_mask & (is_newer_than_ranker_log | (ranker_splits == Split.TEST))
    if mask.sum() <= MIN_HELD_OUT_FRACTION * retriever_mask.sum():
        raise TfreqError(
            f"Only {mask.sum():,} clicks of the log are held out from both runs. Pass a log with "
            "newer rows as --data."
        )
    return HeldOutRows(log, mask, retriever, ranker)


def exclude_rows(rows: HeldOutRows, excluded: TrainedRows) -> HeldOutRows:
    """Returns `rows` without those that `excluded` records, or raises if none would remain."""
    mask = rows.mask & ~_find_trained_rows(rows.retriever, rows.log, excluded)
    if not mask.any():
        raise TfreqError(
            "The funnel's ranker was fitted on all held-out clicks of the log. Pass a log with "
            "newer rows as --data."
        )
    return rows._replace(mask=mask)


def _select_ranker_model(
    ranker: FinishedRun, log: InteractionLog, mask: np.ndarray
) -> tuple[FinishedRun, TrainedRows]:
    """Returns a copy of `ranker` with the model for the rows `mask`, and the rows that it saw."""
    ranker = copy.copy(ranker)
    # `log` need not be the one that the ranker was trained on.
    ranker.has_new_data = True
    trained_rows, _ = select_model_to_test(ranker, log, mask)
    return ranker, trained_rows


def _find_trained_rows(run: FinishedRun, log: InteractionLog, rows: TrainedRows) -> np.ndarray:
    """Returns a mask of the rows of `log` that `rows` records, with the item ids of `run`."""
    return rows.compute_trained_mask(align_item_ids(run.trained.schema, log))


def _assign_splits(
    run: FinishedRun, log: InteractionLog, trained_rows: TrainedRows, check_split: bool = True
) -> np.ndarray:
    """Returns the split of each row of `log` for a test of the model of `run`.

    The test rows are those that are newer than the model's whole log, or else the test split. With
    `check_split`, the rows that `trained_rows` records as trained on are left out.
    """
    log = align_item_ids(run.trained.schema, log)
    assigner = SplitAssigner(log, run.config.data.split, run.config.task.clicks_only)
    return assigner.assign_for_testing(trained_rows, check_split).splits
