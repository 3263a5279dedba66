"""The training loop: epochs, validation, early stopping and checkpoints."""

import math
import time
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfreq.errors import BadSettingsError
from tfreq.metrics.scores import Metrics
from tfreq.training.checkpoints import Checkpoints, TrainingState
from tfreq.training.cluster import gather_from_replicas
from tfreq.training.early_stopping import (
    count_epochs_without_gain,
    get_monitored_score,
    is_improvement,
)
from tfreq.training.process_signals import TrainingInterrupted, defer_stop_signals
from tfreq.training.summaries import SummaryWriter, open_summary_writer
from tfreq.training.trainer import HOST_SYNC_INTERVAL, Progress, Trainer
from tfreq.utils.console import Console, format_metrics
from tfreq.utils.runtime import reuse_freed_memory


class TrainingLoop:
    """Trains a model epoch by epoch from the position in `state`, until it stops improving.

    Args:
        trainer: Runs the steps of an epoch.
        state: A new state, or that of the checkpoint to resume from. It is updated in place.
        checkpoints: Where the checkpoints and the best weights are stored.
        validate: Returns the validation metrics of the model, which has the averaged weights
            during the call. If None, all epochs are trained and the last one counts as the best.
        monitors: Names of validation metrics. The first one that is defined selects the best
            epoch and stops training early.
        logged_metrics: Names of additional validation metrics to print after each epoch.
        summary_directory: Where the TensorBoard summaries are written.
        console: Shows the progress.
    """

    def __init__(
        self,
        trainer: Trainer,
        state: TrainingState,
        checkpoints: Checkpoints,
        *,
        validate: Callable[[], Metrics] | None,
        monitors: Sequence[str],
        logged_metrics: Sequence[str],
        summary_directory: str,
        console: Console,
    ) -> None:
        self.state = state
        self._trainer = trainer
        self._settings = trainer.settings
        self._checkpoints = checkpoints
        self._validate = validate
        self._monitors = monitors
        self._logged_metrics = logged_metrics
        self._summary_directory = summary_directory
        self._console = console
        self._last_save_time = time.perf_counter()
        self._is_compiled = False

    def run(self) -> None:
        """Trains until `Training.epochs` or early stopping, resuming from a checkpoint if any.

        The network ends with the moving average of its weights as of the epoch with the best
        validation score, or as of the last epoch without validation.

        Raises:
            TrainingInterrupted: If any worker received SIGINT or SIGTERM. The state is saved first.
            BadSettingsError: If the loss is not finite, or no monitored metric is defined.
        """
        state = self.state
        if state.latest_file_name:
            self._console.log_info(f"Resuming from epoch {state.epoch + 1}, step {state.step}")
            self._checkpoints.read_arrays(
                state.latest_file_name, self._trainer.get_state_variables()
            )
        self._trainer.offset_dropout_seeds()
        is_chief = self._checkpoints.is_chief
        with (
            open_summary_writer(self._summary_directory, is_chief) as write_summary,
            reuse_freed_memory(),
            defer_stop_signals() as received_signals,
        ):
            while not self._is_finished():
                self._train_epoch(received_signals)
                self._finish_epoch(write_summary)
        # This is also a barrier that waits for the chief, which may still be writing.
        if signal_number := self._gather_stop_signal(received_signals):
            raise TrainingInterrupted(signal_number)
        assert state.best_file_name
        self._checkpoints.read_arrays(state.best_file_name, self._trainer.get_weight_variables())

    def _is_finished(self) -> bool:
        """Returns whether training has reached `Training.epochs` or should stop early.

        It stops early after `Training.patience` epochs without a relative gain in the validation
        score of more than `Training.min_gain`, and never without validation.
        """
        if self.state.epoch >= self._settings.epochs:
            return True
        if not self._validate:
            return False
        scores = [get_monitored_score(metrics, self._monitors) for metrics in self.state.history]
        epoch_count = count_epochs_without_gain(scores, self._settings.min_gain)
        return epoch_count >= self._settings.patience

    def _gather_stop_signal(self, received_signals: Sequence[int]) -> int:
        """Returns the highest number of a SIGINT or SIGTERM that any worker received, or 0.

        `received_signals` are this worker's. It blocks until all workers have called it.
        """
        return max(gather_from_replicas(self._trainer.strategy, max(received_signals, default=0)))

    def _train_epoch(self, received_signals: list[int]) -> None:
        """Runs the remaining steps of the current epoch, with periodic checkpoints.

        Once any worker has a SIGINT or SIGTERM in `received_signals`, it saves a checkpoint and
        raises `TrainingInterrupted`. A loss that is not finite raises `BadSettingsError`.
        """
        state = self.state
        trainer = self._trainer
        start = Progress(
            epoch=state.epoch,
            step=state.step,
            finished_partitions=state.finished_partitions,
            partition_start_step=state.partition_start_step,
        )
        pending_losses: list[tf.Tensor] = []
        step_start_time = time.perf_counter()
        title = f"Epoch {state.epoch + 1}"
        step_count = trainer.epoch_plan.step_count
        with self._console.track_progress(title, step_count, state.step) as advance:
            for result in trainer.train_epoch(start, lambda: bool(received_signals)):
                self._record_progress(result.progress)
                pending_losses.append(result.loss)
                is_checkpoint_due = self._get_unsaved_seconds() >= self._settings.checkpoint_seconds
                should_save = result.should_stop or is_checkpoint_due
                if should_save or state.step % HOST_SYNC_INTERVAL == 1:
                    self._flush_losses(pending_losses)
                advance()
                self._record_step_time(time.perf_counter() - step_start_time)
                if should_save:
                    self._save_checkpoint()
                if result.should_stop:
                    raise TrainingInterrupted(self._gather_stop_signal(received_signals))
                step_start_time = time.perf_counter()
        self._flush_losses(pending_losses)

    def _record_progress(self, progress: Progress) -> None:
        """Copies the position in training, `progress`, to the state that the next checkpoint saves.

        That is the epoch, the step, the number of the epoch's finished dataset partitions, and the
        step at which the current partition began.
        """
        self.state.epoch = progress.epoch
        self.state.step = progress.step
        self.state.finished_partitions = progress.finished_partitions
        self.state.partition_start_step = progress.partition_start_step

    def _record_step_time(self, seconds: float) -> None:
        """Adds the duration `seconds` and the mean samples per step to the throughput totals.

        The first step of this loop is skipped, because it includes compilation.
        """
        if self._is_compiled:
            self.state.timed_samples += self._trainer.samples_per_step
            self.state.timed_seconds += seconds
        self._is_compiled = True

    def _flush_losses(self, pending_losses: list[tf.Tensor]) -> None:
        """Adds the latest steps' `pending_losses` to the epoch's loss sum, and empties the list.

        Raises `BadSettingsError` if one of them is not finite.
        """
        state = self.state
        first_step = state.step - len(pending_losses) + 1
        for step, loss in enumerate(map(float, pending_losses), first_step):
            if not math.isfinite(loss):
                raise BadSettingsError(
                    f"The loss became {loss} in epoch {state.epoch + 1}, step {step}. Try a lower "
                    "Training.learning_rate."
                )
            state.loss_sum += loss
        pending_losses.clear()

    def _finish_epoch(self, write_summary: SummaryWriter) -> None:
        """Ends an epoch: validates, saves a checkpoint, and logs the epoch's metrics.

        Validation uses the moving average of the weights, which is also saved if its score is the
        best so far. Without validation, the latest epoch counts as the best.
        """
        state = self.state
        # A signal is deferred to the end of validation, and SIGKILL may follow before then.
        if self._get_unsaved_seconds() > self._settings.checkpoint_seconds / 5:
            self._save_checkpoint()
        metrics: Metrics = {"loss": state.loss_sum / self._trainer.epoch_plan.sample_count}
        self._record_progress(Progress(state.epoch + 1))
        state.loss_sum = 0.0
        with self._trainer.use_averaged_weights():
            if self._validate:
                metrics |= self._validate()
                score = get_monitored_score(metrics, self._monitors)
            else:
                score = float(state.epoch)
            is_best = is_improvement(score, state.best_score)
            if is_best:
                self._save_best_weights(score)
        state.history.append(metrics)
        write_summary(state.epoch, metrics)
        self._save_checkpoint()
        text = format_metrics(metrics, ["loss", *self._logged_metrics, *self._monitors])
        marker = "  *" if is_best and self._validate else ""
        self._console.log_info(
            f"Epoch {state.epoch:>3}  {text}  {state.elapsed_seconds:5.0f} s{marker}"
        )

    def _save_best_weights(self, score: float) -> None:
        """Records the last finished epoch as the best, with its `score`.

        `score` is the validation score, or the epoch number without validation. It also writes the
        model's current weights to the checkpoint file `best-<epoch>.arrays`.
        """
        state = self.state
        state.best_epoch = state.epoch
        state.best_score = score
        state.best_file_name = f"best-{state.epoch}.arrays"
        self._checkpoints.write_arrays(
            state.best_file_name, self._trainer.get_weight_variables()[0]
        )

    def _get_unsaved_seconds(self) -> float:
        """Returns the seconds since the last checkpoint, or since this loop was created."""
        return time.perf_counter() - self._last_save_time

    def _save_checkpoint(self) -> None:
        """Saves a checkpoint of the training state and of the model and optimizer variables.

        It first adds the time since the last checkpoint to `state.elapsed_seconds`.
        """
        now = time.perf_counter()
        self.state.elapsed_seconds += now - self._last_save_time
        self._last_save_time = now
        self._checkpoints.save(self.state, self._trainer.get_state_variables()[0])
