"""A finished run, with what is needed to read a log as it read its own."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import Config, parse_config
from tfreq.data.examples.id_coverage import check_id_coverage
from tfreq.data.examples.samples import Samples
from tfreq.data.examples.schema import Schema
from tfreq.data.features import Scope
from tfreq.data.log import InteractionLog
from tfreq.data.readers.loading import load_log
from tfreq.errors import TfreqError
from tfreq.models.registry import get_model_name
from tfreq.tasks.batches import Predictor
from tfreq.tensors.batch import Outputs
from tfreq.training.model_building import resize_model_for_schema
from tfreq.training.prediction_runner import PredictionRunner
from tfreq.utils.console import Console
from tfreq.utils.fingerprints import check_fingerprint
from tfreq.workflows.options import Table, get_frame, get_source_path

PERIOD_SETTINGS = ("Source.since", "Source.until")


def check_reusable(directory: RunDirectory, config: Config) -> None:
    """Raises `TfreqError` if `directory` holds a finished run with another config than `config`."""
    if directory.is_finished:
        stored_fingerprint = parse_config(directory.read_config()).fingerprint
        check_fingerprint(
            f"The run in {directory.path}", "config", stored_fingerprint, config.fingerprint
        )


class FinishedRun:
    """A stored run that is about to evaluate or to predict on a log.

    Args:
        directory: The run directory.
        trained: The run's model.
        data: Another log than the run's own.
        quiet: Whether to print nothing.
        moved_paths: Where the run's own log and tables are now, as settings. `data` is then that
            log, and not a new one.
        columns, where, bindings: Changes to how the log is read, as `tfreq.fit` takes them.

    Attributes:
        config: The run's config, with those changes.
        source: How the log is read: with the run's features and its recorded decisions.
        has_new_data: Whether the log is another one than the run was trained on.
    """

    def __init__(
        self,
        directory: RunDirectory,
        trained: TrainedModel,
        data: Table = None,
        quiet: bool = False,
        moved_paths: Mapping[str, Any] | None = None,
        *,
        columns: Mapping[str, str | None] | None = None,
        where: str | None = None,
        bindings: Sequence[str] = (),
    ) -> None:
        self.directory = directory
        self.trained = trained
        self.console = Console(quiet, stderr=True)
        self.has_new_data = data is not None and moved_paths is None
        self._frame = get_frame(data)
        config_text = directory.read_config()
        model_setting = {"Run.model": get_model_name(type(trained.model))}
        if self.has_new_data:  # the period that the run was trained on says nothing about it
            stored_config = parse_config(config_text, values=model_setting)
            period_keys = [key for key in PERIOD_SETTINGS if stored_config.explicit_values.get(key)]
            config_text = stored_config.reset_settings(period_keys).text
        values = {
            "Source.path": get_source_path(data),
            "Source.where": where,
            **model_setting,
            **(moved_paths or {}),
        }
        self.config = parse_config(config_text, bindings, values, columns)
        self.source = dataclasses.replace(
            self.config.source,
            features=trained.schema.features,
            earlier_decisions=trained.decisions or self.config.source.earlier_decisions,
        )

    def read_log(
        self, optional: tuple[Scope, ...], numbered: bool = False, **settings: Any
    ) -> InteractionLog:
        """Reads the log to evaluate or predict on, with the features and options of this run.

        It prints the fractions of unknown ids. It raises `TfreqError` if the log lacks the label
        column that the run had, or formats its item ids differently.

        Args:
            optional: The feature scopes, such as `user` or `request`, whose columns the log may
                lack.
            numbered: Whether each log row records its row number in the input files.
            settings: Overrides for the run's `Source` settings, which say how a log is read.
        """
        source = dataclasses.replace(self.source, **settings)
        log = load_log(source, self._frame, ("item", "position", *optional), numbered)
        self.check_labels(log.rows.keys())
        self.console.log_info(*check_id_coverage(log, self.trained.schema, self.trained.rows).lines)
        return log

    def check_labels(self, roles: Collection[str]) -> None:
        """Raises `TfreqError` if the run was trained with labels, and a log has no label column.

        `roles` names the log's columns by role, such as `user` or `label`. A log passes if the
        run's column mapping has a `label` entry, as when the user has stated with `--column label=`
        that it has no labels.
        """
        if self.trained.is_labeled and "label" not in (*roles, *(self.source.columns or ())):
            raise TfreqError(
                "This run was trained on impressions with labels, and this log has no label "
                "column, so each of its rows would count as a click. To score impressions, pass "
                "the labeled log as --data and the impressions as --candidates. If all rows are "
                "clicks, say so with --column label="
            )

    def extend_schema(self, schema: Schema) -> None:
        """Replaces this run's model with one whose embedding tables fit the sizes in `schema`.

        `schema` adds the text and vector attributes of new items. Without any, the network is
        unchanged.
        """
        model = resize_model_for_schema(self.trained.model, self.trained.task, schema)
        self.trained = dataclasses.replace(self.trained, model=model)

    def run_predictor(self, title: str, predictor: Predictor, samples: Samples) -> Outputs:
        """Runs `predictor` with the run's model on `samples`, under a progress bar with `title`."""
        strategy = tf.distribute.get_strategy()
        batch_size = self.config.training.batch_size
        runner = PredictionRunner(strategy, predictor, self.trained.model, samples, batch_size)
        return runner.run_with_progress(self.console, title)
