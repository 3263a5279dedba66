"""The base class of the two tasks."""

import abc
import copy
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import NO_SAMPLE, Dataset, Samples
from tfreq.data.examples.schema import Schema
from tfreq.data.inputs import Input, InputSpec
from tfreq.data.log import Split
from tfreq.data.preprocessing.requirements import PreprocessingRequirements
from tfreq.errors import TfreqError
from tfreq.layers.ops.packing import Packing
from tfreq.models import SequenceModel
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tasks.batches import Predictor, TrainingStep, build_user_inputs
from tfreq.tensors.batch import Batch
from tfreq.utils.ids import PADDING, UNKNOWN

# Excluding seen items gains more than it loses while less than this fraction of events are repeats.
MAX_REPEAT_FRACTION_FOR_EXCLUSION = 0.02


class Task(abc.ABC):
    """Turns a dataset into batches for a network, and defines the loss on them.

    The class attributes hold for the task on any data.

    Args:
        dataset: The samples of the three splits, with their events and schema.
        settings: An instance of `settings_class`.
        exclude_seen: Whether items in a user's history are never recommended, if that is already
            decided. Otherwise they are excluded if users rarely repeat an item in training.

    Attributes:
        name: The task's name in stored runs.
        settings_class: The dataclass of the task's settings.
        fixed_settings: The settings that define the metrics. Runs that differ in them are not
            comparable.
        model_base: The base class of the task's networks.
        model_suffix: Ends the name of a model whose encoder the other task has too.
        clicks_only: Whether only clicked rows are samples.
        item_lists: The inputs that are lists of items.
        retrieves: Whether the model chooses among all items, and not among a request's candidates.
        splits: The samples that the task can use, by split.
    """

    name: ClassVar[str]
    settings_class: ClassVar[type]
    fixed_settings: ClassVar[tuple[str, ...]]
    model_base: ClassVar[type[SequenceModel]]
    model_suffix: ClassVar[str] = ""
    clicks_only: ClassVar[bool]
    item_lists: ClassVar[tuple[Input, ...]]
    retrieves: ClassVar[bool]

    def __init__(self, dataset: Dataset, settings: Any, exclude_seen: bool | None = None) -> None:
        self.dataset = dataset
        self.settings = settings
        self.schema = dataset.schema
        self.catalog = dataset.schema.catalog
        if exclude_seen is None:
            exclude_seen = dataset.repeat_fraction < MAX_REPEAT_FRACTION_FOR_EXCLUSION
        self.exclude_seen = exclude_seen
        self.splits = dict(dataset.splits)
        self._retrieved_negatives: np.ndarray | None = None
        weights = self.splits[Split.TRAIN].weight
        self._mean_weight = 1.0 if weights is None or not len(weights) else float(weights.mean())
        if not self._mean_weight:
            raise TfreqError("Every training sample has weight 0. Check the weight column.")

    def copy_for_partition(self, dataset: Dataset) -> Self:
        """Returns a copy of this task for `dataset`, another partition (shard) of the same log."""
        task = copy.copy(self)
        task.dataset = dataset
        task.splits = dict(dataset.splits)
        return task

    @staticmethod
    @abc.abstractmethod
    def get_preprocessing_requirements(settings: Any) -> PreprocessingRequirements:
        """Returns what the preprocessing job `tfreq.prepare` must do for this task's `settings`.

        That is which log rows become samples, and which impression counts and negatives it
        precomputes.
        """

    @classmethod
    def build_input_spec(cls, schema: Schema) -> InputSpec:
        """Builds the description of all inputs of this task's models for `schema`."""
        return InputSpec(cls.item_lists, schema.features)

    @classmethod
    def get_size_arguments(cls, schema: Schema) -> dict[str, Any]:
        """Returns the network's constructor arguments for the item and feature vocabulary sizes."""
        arguments = cls.model_base.get_item_arguments(
            schema.catalog.num_embedding_rows, schema.get_field_sizes("item")
        )
        for group in cls.build_input_spec(schema).groups:
            arguments[group.sizes_argument] = schema.get_field_sizes(*group.scopes)
        return arguments

    @staticmethod
    def get_inherited_settings(model: Any) -> dict[str, Any]:
        """Returns the settings, by `Name.setting`, that a warm start from `model` must keep.

        The base class returns none.
        """
        return {}

    @abc.abstractmethod
    def build_model_arguments(self, start_from: SequenceModel | None) -> dict[str, Any]:
        """Returns the network's constructor arguments that the data decides, such as table sizes.

        For a warm start, `start_from` is the parent network, whose optional layers are kept.
        """

    def initialize_from_data(self, model: Any, is_new: bool) -> None:
        """Assigns the items' precomputed text and vector features to `model`, before training.

        Subclasses assign more. `is_new` is False if the model starts from another one's weights.
        """
        model.items.set_content(self.schema.get_content_tables())

    @property
    def grouped_samples(self) -> Samples:
        """The training samples, with those that share one history merged into one example.

        The base class merges none, and returns the training split as it is.
        """
        return self.splits[Split.TRAIN]

    def build_batch(
        self, samples: Samples, indices: np.ndarray, length: int, step: TrainingStep | None = None
    ) -> Batch:
        """Builds the batch of `samples[indices]`, with the newest `length` events of each history.

        It has the network's `inputs`, each sample's `weight`, and the task's targets. A training
        batch also has random ids replaced by `UNKNOWN`, at the rate of the setting `unknown_rate`.

        Args:
            samples: The samples of one split.
            indices: `[B]`, with `NO_SAMPLE` as padding.
            length: The length of the histories in the batch.
            step: The training step, which seeds the random numbers. None gives an evaluation batch.
        """
        rows = samples.gather_batch(indices)
        is_sample = indices != NO_SAMPLE
        sample_keys = samples.get_random_keys(indices)
        events = self.dataset.training_events if step else self.dataset.events
        weight = is_sample if rows.weight is None else is_sample * rows.weight / self._mean_weight
        batch: Batch = {
            "inputs": build_user_inputs(self.schema, events, rows, length),
            "weight": weight.astype("float32"),
        }
        self._add_targets(batch, rows, sample_keys, step)
        if step and self.settings.unknown_rate:
            self._apply_id_dropout(batch["inputs"], sample_keys, step)
        return batch

    @abc.abstractmethod
    def compute_loss(self, model: Any, batch: Batch, packing: Packing | None) -> tf.Tensor:
        """Computes the loss of each sample, `[B]`. XLA compiles it."""

    @abc.abstractmethod
    def create_predictor(self, reranker_state: RerankerState | None = None) -> Predictor:
        """Creates the predictor for held-out samples, as requests with all optional inputs.

        Without a `reranker_state`, the outputs are those of the network alone.
        """

    @abc.abstractmethod
    def create_default_predictor(self, reranker_state: RerankerState | None = None) -> Predictor:
        """Creates the predictor that mimics a request to the export's `serving_default` signature.

        Such a request has no optional inputs, such as timestamps or the user's impressions.
        """

    @abc.abstractmethod
    def check_learnable(self) -> None:
        """Raises `TfreqError` if a model of this task can learn nothing from the dataset."""

    def check_retrieved_negatives_supported(self) -> None:
        """Raises `TfreqError` unless training can use negatives from a retriever."""
        raise TfreqError("Negatives from a retriever are for click models.")

    def add_retrieved_negatives(self, pools: np.ndarray) -> Self:
        """Returns a copy of this task that also uses a retriever's candidates as hard negatives.

        Raises `TfreqError` if the task does not support them.

        Args:
            pools: `[training samples, pool size]` item indices, with padding at the end.
        """
        self.check_retrieved_negatives_supported()
        task = copy.copy(self)
        task._retrieved_negatives = pools
        return task

    @abc.abstractmethod
    def list_notes(self) -> list[str]:
        """Lists console notes on what the task decided for the dataset, such as dropped samples."""

    def count_samples(self, split: Split) -> int:
        """Counts the samples of a split. For training, that includes all partitions."""
        return self.dataset.count_samples(split, self.splits[split])

    def describe(self) -> list[str]:
        """Returns the lines that summarize the data on the console and in the report."""
        train_count, validation_count, test_count = map(self.count_samples, self.splits)
        catalog = self.catalog
        return [
            *self.dataset.summary,
            f"Samples: {train_count:,} train, {validation_count:,} validation, {test_count:,} test",
            f"Items: {len(catalog.ids):,}, of which {catalog.num_embedded:,} have an embedding",
            *self.list_notes(),
        ]

    @abc.abstractmethod
    def _add_targets(
        self, batch: Batch, rows: Samples, sample_keys: np.ndarray, step: TrainingStep | None
    ) -> None:
        """Adds the task-specific inputs and the targets of the samples `rows` to `batch`, in place.

        `sample_keys` `[B]` seed each sample's random numbers. `step` is None for evaluation.
        """

    def _apply_id_dropout(self, inputs: Batch, sample_keys: np.ndarray, step: TrainingStep) -> None:
        """Replaces the fraction `unknown_rate` of the ids in `inputs` by `UNKNOWN`, in place.

        Each id in a top-level integer array is replaced independently with that probability, which
        is a task setting. Padding is kept.
        """
        rate = self.settings.unknown_rate
        for name, ids in inputs.items():
            if isinstance(ids, np.ndarray) and ids.dtype.kind == "i":
                is_dropped = step.random.draw_bernoulli(rate, name, sample_keys, *ids.shape[1:])
                np.putmask(ids, is_dropped & (ids != PADDING), UNKNOWN)

    def _describe_dropped_samples(self, reason: str) -> list[str]:
        """Returns a console note on how many samples the task dropped for `reason`, or [] if none.

        For a dataset of several partitions, the note gives no number.
        """
        dropped_count = sum(
            len(self.dataset.splits[split]) - len(samples) for split, samples in self.splits.items()
        )
        if not dropped_count:
            return []
        amount = "Some" if self.dataset.partition_count > 1 else f"{dropped_count:,}"
        return [f"{amount} rows are not used as samples, because {reason}"]
