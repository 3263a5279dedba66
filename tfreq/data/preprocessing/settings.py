"""The settings of preprocessing, and the datasets that they give for a log in memory."""

import dataclasses

from tfreq.data.examples.datasets import build_dataset
from tfreq.data.examples.encoded_log import EncodedLog
from tfreq.data.examples.samples import Dataset
from tfreq.data.examples.schema import Schema
from tfreq.data.examples.split_assigner import SplitAssigner
from tfreq.data.examples.splitters import Splitter
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import InteractionLog, Split
from tfreq.data.preprocessing import target_checks
from tfreq.data.preprocessing.in_memory import InMemoryPartitions
from tfreq.data.preprocessing.job import Partitions, PreprocessingJob
from tfreq.data.preprocessing.split_summary import summarize_splits
from tfreq.utils.validation import NonNegativeFloat, UnboundedPositiveInt, validate_fields


@dataclasses.dataclass(frozen=True)
class Data:
    """How a log becomes samples.

    Args:
        split: `@TimeSplit()`, `@LeaveOneOut()` or `@DateCut()`. By default, files named train,
            valid and test are the splits, a log with times is split by time, and any other log
            leave-one-out.
        min_count: An item or a feature value that occurs less often than this in training gets no
            embedding of its own, and is read as unknown.
        max_eval_samples: A larger validation or test split is subsampled to about this many
            samples, by keeping a fixed random set of its users.
        replay: The number of old samples that a warm start replays for each new one.
        recommend_new_items: Whether an item that has no embedding can be recommended by the
            attributes that an item table gives it.
    """

    split: Splitter | None = None
    min_count: UnboundedPositiveInt = 1
    max_eval_samples: UnboundedPositiveInt = 200_000
    replay: NonNegativeFloat = 1.0
    recommend_new_items: bool = True

    def __post_init__(self) -> None:
        """Validates the type and the range of every setting."""
        validate_fields(self)

    def create_job[R](self, partitions: Partitions[R], clicks_only: bool) -> PreprocessingJob[R]:
        """Creates the job that preprocesses `partitions` with these settings."""
        return PreprocessingJob(
            partitions=partitions,
            clicks_only=clicks_only,
            splitter=self.split,
            replay=self.replay,
            min_count=self.min_count,
            recommend_new_items=self.recommend_new_items,
        )

    def prepare_training(
        self,
        log: InteractionLog,
        clicks_only: bool = False,
        base: Schema | None = None,
        split_after: float | None = None,
        parent_rows: TrainedRows | None = None,
    ) -> Dataset:
        """Splits `log`, fits the vocabularies, and builds the training, validation and test data.

        With `clicks_only`, non-clicked impressions are no targets. If `split_after` is set, only
        the rows after that time are split. For a warm start, `base` is the parent's schema, whose
        ids are kept, and `parent_rows` records its training rows: their end replaces `split_after`,
        and none is held out.
        """
        return self._create_job_for_log(log, clicks_only).prepare_training(
            base, split_after, parent_rows
        )

    def prepare_refit(
        self,
        log: InteractionLog,
        clicks_only: bool,
        schema: Schema,
        tested_rows: TrainedRows,
        all_rows: bool,
    ) -> Dataset:
        """Builds the dataset for a refit: further training after the test, with no held-out rows.

        The ids of the model's `schema` are kept. Unless `all_rows`, the rows in `tested_rows`,
        which it has already trained on, are no samples. With `clicks_only`, neither are non-clicked
        impressions.
        """
        job = self._create_job_for_log(log, clicks_only)
        return job.prepare_refit(schema, tested_rows, all_rows)

    def prepare_recount(self, log: InteractionLog, clicks_only: bool, schema: Schema) -> Dataset:
        """Builds a dataset of all log rows, to refresh a model's item statistics without training.

        The statistics are, for example, popularity and impression and click counts. No row is held
        out. New items are added to `schema` without an embedding.
        """
        encoded = EncodedLog.encode_for_trained_model(log, schema, is_test=False)
        job = self._create_job_for_log(encoded.log, clicks_only)
        stage, trained_rows = job.assign_refit_splits(None, TrainedRows(), all_rows=True)
        (assignment,) = stage.map(lambda _, assignment: assignment)
        return build_dataset(encoded, assignment, trained_rows, self.max_eval_samples)

    def prepare_test(
        self,
        log: InteractionLog,
        clicks_only: bool,
        schema: Schema,
        trained_rows: TrainedRows,
        check_rows: bool = True,
    ) -> Dataset:
        """Builds the dataset to test a trained model on. No new item or value gets an embedding.

        Args:
            check_rows: Whether to leave out the rows that the model has trained on.
        """
        encoded = EncodedLog.encode_for_trained_model(log, schema)
        assigner = SplitAssigner(encoded.log, self.split, clicks_only)
        assignment = assigner.assign_for_testing(trained_rows, check_rows)
        summary = summarize_splits(encoded.log, assignment, with_validation=False)
        if splits := target_checks.find_splits_without_targets(summary, [Split.TEST]):
            value_counts = target_checks.count_event_values(encoded.log, assignment)
            raise target_checks.build_no_targets_error(summary, splits, [value_counts])
        return build_dataset(encoded, assignment, trained_rows, self.max_eval_samples)

    def _create_job_for_log(
        self, log: InteractionLog, clicks_only: bool
    ) -> PreprocessingJob[Dataset]:
        """Creates a preprocessing job that runs in memory, with `log` as its only partition."""
        return self.create_job(InMemoryPartitions(log, self.max_eval_samples), clicks_only)
