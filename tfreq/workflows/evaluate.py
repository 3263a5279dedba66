"""Tests a finished run, on its own test split or on a newer log."""

import dataclasses
import functools

import numpy as np

from tfreq.artifacts import migrations
from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.examples.split_assigner import SplitAssigner
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import InteractionLog, Split
from tfreq.errors import TfreqError
from tfreq.evaluation.held_out_predictions import HeldOutPredictions
from tfreq.evaluation.registry import create_evaluation
from tfreq.evaluation.results import Results
from tfreq.evaluation.task_evaluation import TaskEvaluation
from tfreq.metrics.scores import Metrics
from tfreq.serving.task_serving import get_optional_inputs
from tfreq.tensors.batch import Outputs
from tfreq.utils import storage
from tfreq.workflows.data_source import open_data_source
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.parent_model import limit_embedded_items
from tfreq.workflows.prepared_settings import apply_prepared_settings
from tfreq.workflows.stored_rows import restore_row_keys


@dataclasses.dataclass(frozen=True)
class RunEvaluation:
    """The `predictions` of a finished `run` for the test period of a log."""

    run: FinishedRun
    predictions: HeldOutPredictions

    @property
    def evaluation(self) -> TaskEvaluation:
        """Computes the metrics of the run's task."""
        return self.predictions.evaluation

    @property
    def samples(self) -> Samples:
        """The test samples."""
        return self.predictions.samples

    @property
    def outputs(self) -> Outputs:
        """The model's outputs for the test samples."""
        return self.predictions.outputs

    def compute_metrics(self) -> Metrics:
        """Computes the test metrics of the stored predictions, by name.

        If the model takes timestamps or past impressions as optional inputs, it predicts again
        without them, as the default serving signature does. Those metrics are added with the prefix
        `serving_default_`.
        """
        task = self.evaluation.task
        trained = self.run.trained
        metrics = self.predictions.compute_metrics()
        if get_optional_inputs(trained):
            predictor = task.create_default_predictor(trained.reranker_state)
            outputs = self.run.run_predictor("Testing serving_default", predictor, self.samples)
            metrics |= self.evaluation.compute_serving_default_metrics(self.samples, outputs)
        return metrics

    def build_results(self) -> Results:
        """Converts the test predictions to a table with a row for each scored item.

        Metrics with confidence intervals can be computed from any subset of its rows.
        """
        return self.evaluation.build_results(self.samples, self.outputs)


def evaluate(run: FinishedRun) -> RunEvaluation:
    """Runs the model of the finished `run` on test samples, and returns them with its outputs.

    The samples are the log rows that are newer than the run's whole log, or else its test split. If
    the refit (further training after the test) has used them, `run.trained` is replaced by the
    model from before the refit. A log without a test sample raises `TfreqError`.
    """
    dataset = _build_test_dataset(run)
    run.extend_schema(dataset.schema)
    task = run.config.task(dataset, run.config.task_settings, run.trained.exclude_seen)
    samples = task.splits[Split.TEST]
    if not len(samples):
        cause = (
            "The log has no test sample: its rows are too few, or not newer than what the model "
            "was trained on."
        )
        raise TfreqError("\n".join([cause, *dataset.summary]))
    run.console.log_info(*dataset.summary, f"Samples: {len(samples):,}")
    predictor = task.create_predictor(run.trained.reranker_state)
    run_model = functools.partial(run.run_predictor, "Testing", predictor)
    return RunEvaluation(run, HeldOutPredictions.predict(create_evaluation(task), run_model))


def _build_test_dataset(run: FinishedRun) -> Dataset:
    """Builds the dataset to test `run` on, from its log or from the shards of `tfreq.prepare`.

    If the refit (further training after the test) has used those log rows, `run.trained` is
    replaced by the model from before the refit.
    """
    apply_prepared_settings(run.config)  # rejects settings that differ from those of prepared data
    data_source = open_data_source(run.config, read_log=lambda: run.read_log(()))
    trained_rows, check_rows = select_model_to_test(run, data_source.read_log())
    dataset = data_source.build_test_dataset(
        run.config,
        run.trained.schema,
        trained_rows,
        check_rows,
        run_metrics=storage.read_json(run.directory.metrics_path),
    )
    return limit_embedded_items(dataset, run.trained)


def select_model_to_test(
    run: FinishedRun, log: InteractionLog, scorable_mask: np.ndarray | None = None
) -> tuple[TrainedRows, bool]:
    """Sets `run.trained` to the model from before the refit, if the refit has trained on `log`.

    The refit is the further training after a run's test, which includes the test rows. The model is
    replaced if the earlier one is stored, and `log` is the run's own or has only log rows that the
    refit model has trained on. It raises `TfreqError` if `log` is the run's own, and only the refit
    model is stored.

    Args:
        run: The finished run.
        log: The log to test on.
        scorable_mask: A mask of the rows of `log` to be scored, or None for all. With a mask, the
            refit model is replaced if it has trained on more than half of those rows.

    Returns:
        The record of the log rows that the selected model has trained on, and whether the test
        split must be checked against it.
    """
    before_refit = run.directory.load_before_refit(type(run.trained.model))
    if before_refit and (not run.has_new_data or _has_seen_rows(run, log, scorable_mask)):
        run.console.log_info(
            "Testing the model from before the refit, because the other saw these rows"
        )
        run.trained = before_refit
    rows = run.trained.rows
    if rows.is_refit and not run.has_new_data:
        raise TfreqError(
            "This run was refit on all its rows, so none is left to test on. Pass a log with "
            "newer rows as --data."
        )
    check_rows = True
    if run.has_new_data:
        rows = restore_row_keys(rows, run.directory)
    elif not run.directory.read_format().stores_row_keys:
        # The run stored only a time, which says nothing about its own split by user or by file.
        assigner = SplitAssigner(log, run.config.data.split, run.config.task.clicks_only)
        check_rows = assigner.splits_by_time
    return migrations.align_time_units(rows, log), check_rows


def _has_seen_rows(run: FinishedRun, log: InteractionLog, scorable_mask: np.ndarray | None) -> bool:
    """Returns whether the model of `run` has trained on every row of `log`.

    With `scorable_mask`, it returns whether it has trained on more than half of the masked rows.
    Log rows are matched by hash or by timestamp, so a match means that the model may have trained
    on them.
    """
    is_seen = run.trained.rows.compute_trained_mask(log)
    if scorable_mask is None:
        return bool(is_seen.all())
    return bool(2 * is_seen[scorable_mask].sum() > scorable_mask.sum())
