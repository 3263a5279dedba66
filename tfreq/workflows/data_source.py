"""Where a run's datasets come from: a log in memory, or prepared data."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, override

from tfreq.artifacts import migrations
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import Config
from tfreq.data.examples.id_coverage import check_id_coverage
from tfreq.data.examples.samples import Dataset
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import InteractionLog
from tfreq.data.preprocessing.manifest import REFIT, TESTED
from tfreq.data.preprocessing.prepared_data import PreparedData
from tfreq.data.readers.loading import load_log
from tfreq.errors import TfreqError, TooFewRowsError
from tfreq.utils.console import Console
from tfreq.workflows.prepared_settings import (
    build_settings_error,
    is_prepared_for,
    open_prepared_data,
)


class DataSource(abc.ABC):
    """Builds the datasets of a run. Methods take the config, because a search varies it."""

    @property
    @abc.abstractmethod
    def decisions(self) -> dict[str, Any]:
        """The options that were detected when the log was read, such as the roles of its columns.

        They are stored with the model, so that a later log is read in the same way.
        """

    @abc.abstractmethod
    def read_log(self) -> InteractionLog:
        """Returns the interaction log in memory, whose rows `Samples.row` indexes.

        For shards written by `tfreq.prepare`, it has only the rows of a sample of the users.
        """

    @abc.abstractmethod
    def compute_identity(self, config: Config) -> str:
        """Returns a text fingerprint of the data, which is the same for both tasks.

        A comparison or a search stores it, to detect that it is resumed on other data.
        """

    @abc.abstractmethod
    def check_ids(self, parent: TrainedModel, console: Console) -> dict[str, Any]:
        """Checks the data's item ids and feature values against the vocabularies of `parent`.

        `parent` is the model that a warm start continues. The fractions that it does not know are
        printed, and returned as entries for `metrics.json`. Prepared data was checked before, and
        returns none.

        Raises:
            TfreqError: If the item ids are formatted differently from those of `parent`.
        """

    @abc.abstractmethod
    def check_refit(self, config: Config) -> None:
        """Raises `TfreqError` if `config` asks for a refit, and the data has no dataset for one.

        A refit continues training after the test, on the validation and test rows or on all log
        rows.
        """

    @abc.abstractmethod
    def is_refit_on_all_rows(self, config: Config) -> bool:
        """Returns whether the refit, which continues training after the test, uses all log rows.

        Otherwise it trains only on the held-out (validation and test) rows.
        """

    @abc.abstractmethod
    def build_training_dataset(
        self, config: Config, parent: TrainedModel | None = None, split_after: float | None = None
    ) -> Dataset:
        """Returns the dataset to train, validate and test a model on.

        Args:
            parent: The model that a warm start begins with. Only newer rows are held out.
            split_after: Without a parent, all log rows up to this time are training rows, and only
                the later ones are split.
        """

    @abc.abstractmethod
    def build_refit_dataset(self, config: Config, tested: TrainedModel) -> Dataset:
        """Returns the dataset on which the model `tested` continues to train after its test.

        It has no validation or test split: it trains on the log rows that were held out for those,
        either alone or with all other log rows.
        """

    @abc.abstractmethod
    def build_recount_dataset(self, config: Config, parent: TrainedModel) -> Dataset:
        """Returns the dataset from which the item statistics of `parent` are recomputed.

        These are popularity and co-visitation, or impression and click counts. A warm start needs
        it when it exports the weights of `parent`, the model that it started from, instead of its
        own.
        """

    @abc.abstractmethod
    def build_test_dataset(
        self,
        config: Config,
        schema: Schema,
        trained_rows: TrainedRows,
        check_rows: bool = True,
        run_metrics: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Returns the dataset to test a trained model on.

        Args:
            schema, trained_rows: The model's vocabularies, and its record of the log rows that it
                has trained on.
            check_rows: Whether to leave out the rows that the model has trained on.
            run_metrics: The run's `metrics.json`. Prepared data has a fixed test split, so it must
                be the data that these metrics name. None skips this check.
        """


@dataclasses.dataclass(frozen=True)
class LogDataSource(DataSource):
    """A log in memory, which is preprocessed for each dataset."""

    log: InteractionLog

    @property
    @override
    def decisions(self) -> dict[str, Any]:
        """The options that were detected when the log was read, such as its columns' roles."""
        return self.log.decisions

    @override
    def read_log(self) -> InteractionLog:
        """Returns the whole log."""
        return self.log

    @override
    def compute_identity(self, config: Config) -> str:
        """Returns a text fingerprint of the log: its summary, its sample counts and a hash.

        Non-clicked impressions count as samples too, so that the text is the same for both tasks.
        """
        return config.data.prepare_training(self.log).compute_identity()

    @override
    def check_ids(self, parent: TrainedModel, console: Console) -> dict[str, Any]:
        """Prints the fractions of the log's items and feature values that `parent` does not know.

        They are returned under the key `unknown_fractions`. Item ids in another format than those
        of the model `parent` raise `TfreqError`.
        """
        coverage = check_id_coverage(self.log, parent.schema, parent.rows)
        console.log_info(*coverage.lines)
        return {"unknown_fractions": coverage.fractions}

    @override
    def check_refit(self, config: Config) -> None:
        """Does nothing, because an in-memory log always supports a refit.

        A refit continues training after the test, on the validation and test rows or on all log
        rows.
        """

    @override
    def is_refit_on_all_rows(self, config: Config) -> bool:
        """Returns whether the refit, which continues training after the test, uses all log rows.

        It does if `config` has weight decay on the embeddings and is not a warm start. Otherwise it
        trains only on the held-out (validation and test) rows.
        """
        return should_refit_on_all_rows(config)

    @override
    def build_training_dataset(
        self, config: Config, parent: TrainedModel | None = None, split_after: float | None = None
    ) -> Dataset:
        """Splits the log into training, validation and test samples, and fits its vocabularies.

        In a warm start, they extend the vocabularies of the model `parent`, and only rows that it
        has not trained on are held out. `split_after` limits the split to the rows after that time.
        """
        clicks_only = config.task.clicks_only
        if not parent:
            return config.data.prepare_training(self.log, clicks_only, split_after=split_after)
        parent_rows = migrations.align_time_units(parent.rows.get_learned_rows(), self.log)
        return config.data.prepare_training(
            self.log, clicks_only, parent.schema, split_after, parent_rows
        )

    @override
    def build_refit_dataset(self, config: Config, tested: TrainedModel) -> Dataset:
        """Builds the dataset on which the model `tested` continues to train after its test.

        It trains on all log rows if `config` has weight decay on the embeddings and is not a warm
        start, and otherwise only on the held-out (validation and test) rows.
        """
        all_rows = self.is_refit_on_all_rows(config)
        return config.data.prepare_refit(
            self.log, config.task.clicks_only, tested.schema, tested.rows, all_rows
        )

    @override
    def build_recount_dataset(self, config: Config, parent: TrainedModel) -> Dataset:
        """Builds a dataset for recomputing the item statistics of the trained model `parent`.

        These are popularity and co-visitation, or impression and click counts. All log rows are
        training rows, and the vocabularies extend those of `parent`.
        """
        return config.data.prepare_refit(
            self.log, config.task.clicks_only, parent.schema, parent.rows, all_rows=True
        )

    @override
    def build_test_dataset(
        self,
        config: Config,
        schema: Schema,
        trained_rows: TrainedRows,
        check_rows: bool = True,
        run_metrics: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Builds the dataset to test a trained model on, encoded with the model's `schema`.

        Its test samples are the log rows that are newer than the model's whole log, or else the
        test split. With `check_rows`, `trained_rows` are left out. `run_metrics` is not used.
        """
        return config.data.prepare_test(
            self.log, config.task.clicks_only, schema, trained_rows, check_rows
        )


@dataclasses.dataclass(frozen=True)
class PreparedDataSource(DataSource):
    """Prepared data, whose stored stages are the datasets."""

    prepared: PreparedData

    @property
    def path(self) -> str:
        """The directory that holds the prepared data."""
        return self.prepared.directory.path

    @property
    @override
    def decisions(self) -> dict[str, Any]:
        """The options that were detected when the log was prepared, such as its columns' roles."""
        return self.prepared.manifest.decisions

    @override
    def read_log(self) -> InteractionLog:
        """Reads the log rows of the sample of users that is stored beside the shards."""
        return self.prepared.read_sample(
            TESTED if TESTED in self.prepared.manifest.stages else REFIT
        )

    @override
    def compute_identity(self, config: Config) -> str:
        """Returns a text fingerprint of the prepared data: a summary, sample counts and a hash."""
        return self.prepared.load_dataset(TESTED, config.data.max_eval_samples).compute_identity()

    @override
    def check_ids(self, parent: TrainedModel, console: Console) -> dict[str, Any]:
        """Returns an empty dict: `tfreq.prepare` has already checked the ids against `parent`."""
        return {}

    @override
    def check_refit(self, config: Config) -> None:
        """Raises `TfreqError` if `config` asks for a refit, and the shards were written without.

        A refit continues training after the test, on the validation and test rows or on all log
        rows. `tfreq.prepare` must have written a dataset for it.
        """
        if config.run.refit and not self.prepared.manifest.refit_rows:
            raise TfreqError(
                f"{self.path} was prepared without a refit. Pass --no-refit here too, or prepare "
                "the log again."
            )

    @override
    def is_refit_on_all_rows(self, config: Config) -> bool:
        """Returns whether the refit, which continues training after the test, uses all log rows.

        Otherwise it trains only on the held-out (validation and test) rows. That was decided when
        `tfreq.prepare` wrote the shards, so `config` is not used.
        """
        return self.prepared.manifest.refit_rows == "all"

    @override
    def build_training_dataset(
        self, config: Config, parent: TrainedModel | None = None, split_after: float | None = None
    ) -> Dataset:
        """Loads the training, validation and test splits from the shards of `tfreq.prepare`.

        It raises `TfreqError` if they lack impression and click counts or sampled negatives that
        `config` needs, or were not written for a warm start from the model `parent`. `split_after`
        is not used.
        """
        self._check_requirements(config)
        if parent and not is_prepared_for(self.prepared, parent):
            raise TfreqError(
                f"{self.path} was prepared for another model than the one that is now in "
                f"{config.run.init_from}. Prepare the log again."
            )
        return self.prepared.load_dataset(TESTED, config.data.max_eval_samples)

    @override
    def build_refit_dataset(self, config: Config, tested: TrainedModel) -> Dataset:
        """Loads the shards on which a model continues to train after its test (the refit).

        Their training split has the former validation and test rows, either alone or with all other
        log rows, as `tfreq.prepare` decided. `tested` is not used.
        """
        return self.prepared.load_dataset(REFIT, config.data.max_eval_samples)

    @override
    def build_recount_dataset(self, config: Config, parent: TrainedModel) -> Dataset:
        """Loads the shards from which a model's item statistics are recomputed.

        These are popularity and co-visitation, or impression and click counts. It is the refit
        dataset, which also counts the validation and test rows, or the training dataset if
        `tfreq.prepare` wrote no other. `parent` is not used.
        """
        stage = REFIT if self.prepared.manifest.refit_rows else TESTED
        return self.prepared.load_dataset(stage, config.data.max_eval_samples)

    @override
    def build_test_dataset(
        self,
        config: Config,
        schema: Schema,
        trained_rows: TrainedRows,
        check_rows: bool = True,
        run_metrics: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Loads the shards of `tfreq.prepare`, to test a trained model on their test split.

        It raises `TfreqError` if there is no test split, or if `run_metrics`, the content of the
        run's `metrics.json`, records that the run was trained on other data. The split is fixed, so
        `schema`, `trained_rows` and `check_rows` are not used.
        """
        try:
            dataset = self.prepared.load_dataset(TESTED, config.data.max_eval_samples)
        except TooFewRowsError:
            raise TfreqError(
                f"{self.path} has too few new rows for a test split. Pass a log as --data."
            ) from None
        if run_metrics is not None and not dataset.provenance.items() <= run_metrics.items():
            raise TfreqError(
                f"{self.path} holds other data than the run was trained on. Pass a log as --data."
            )
        return dataset

    def _check_requirements(self, config: Config) -> None:
        """Raises `TfreqError` if `tfreq.prepare` did not store the inputs that `config` needs.

        These are the impression and click counts, and enough negatives of the same sampling method.
        """
        stored = self.prepared.manifest.requirements
        required = config.task.get_preprocessing_requirements(config.task_settings)
        if required.count_mode not in (stored.count_mode, "none") and stored.count_mode != "live":
            difference = f"counters = {stored.count_mode!r}, and not {required.count_mode!r}"
            raise build_settings_error(self.path, difference)
        has_negatives = (
            required.negative_count <= stored.negative_count
            and required.sampling == stored.sampling
        )
        if required.negative_count and not has_negatives:
            difference = f"{stored.negative_count} {stored.sampling} negatives beside each click"
            raise build_settings_error(self.path, difference)


def open_data_source(
    config: Config, frame: Any = None, read_log: Callable[[], InteractionLog] | None = None
) -> DataSource:
    """Returns the `DataSource` of `config`: its interaction log in memory, or prepared data.

    Prepared data is a directory of training shards that `tfreq.prepare` has written.

    Args:
        frame: A table, a log or a data source that replaces the config's source.
        read_log: A function that replaces `load_log`. It is not called for prepared data.
    """
    if isinstance(frame, DataSource):
        return frame
    if isinstance(frame, InteractionLog):
        return LogDataSource(frame)
    if frame is None and (prepared := open_prepared_data(config)):
        return PreparedDataSource(prepared)
    return LogDataSource(read_log() if read_log else load_log(config.source, frame))


def should_refit_on_all_rows(config: Config) -> bool:
    """Returns whether the refit (training after the test) uses all log rows or only held-out ones.

    It is True, for all rows, if `config` has weight decay on the embeddings and is not a warm
    start. Without that decay, another epoch on the old rows would overfit them.
    """
    return bool(config.training.embedding_decay) and not config.run.init_from
