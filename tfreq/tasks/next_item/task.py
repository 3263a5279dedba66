"""The next-item task: its training batches and its softmax loss."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import NO_SAMPLE, Dataset, Samples
from tfreq.data.examples.schema import Schema
from tfreq.data.inputs import HISTORY, TRAINING_ONLY_SCOPES
from tfreq.data.log import Split
from tfreq.data.preprocessing.requirements import PreprocessingRequirements
from tfreq.errors import TfreqError
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.user_history import TIME_DROPOUT_RATE
from tfreq.layers.ops.packing import Packing
from tfreq.models import NextItemModel, SequenceModel
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tasks.batches import EVALUATION_RANDOM, TrainingStep
from tfreq.tasks.dataset_checks import check_items_recur, check_user_signal
from tfreq.tasks.next_item.augmentation import add_lookahead_targets, split_baskets
from tfreq.tasks.next_item.baskets import (
    gather_basket_targets,
    get_max_basket_size,
    group_by_basket,
)
from tfreq.tasks.next_item.embedding_initialization import initialize_from_covisitation
from tfreq.tasks.next_item.horizon import HorizonLabeler, check_horizon_supported, move_requests
from tfreq.tasks.next_item.predictors import RetrievalPredictor
from tfreq.tasks.next_item.reranking import create_predictor
from tfreq.tasks.next_item.settings import NextItem
from tfreq.tasks.next_item.softmax import SoftmaxLoss
from tfreq.tasks.task import Task
from tfreq.tensors.batch import Batch


class NextItemTask(Task):
    """Predicts which of all items comes next, with a softmax loss.

    Attributes:
        item_statistics: Popularity and co-visitation of the training rows, computed on first use.
        softmax: Samples the negatives and computes the loss.
    """

    name = "next_item"
    settings_class = NextItem
    fixed_settings = ("ks", "exclude_seen", "horizon")
    model_base = NextItemModel
    clicks_only = True
    item_lists = (HISTORY,)
    retrieves = True

    settings: NextItem

    def __init__(
        self, dataset: Dataset, settings: NextItem, exclude_seen: bool | None = None
    ) -> None:
        super().__init__(dataset, settings, exclude_seen)
        self.exclude_seen = settings.resolve_exclude_seen(self.exclude_seen)
        _check_next_item_schema(self.schema)
        uses_timestamps = bool(
            settings.times
            and dataset.events.has_request_time
            and self.build_input_spec(self.schema).time_inputs
        )
        # One item more than the metrics need reveals a tie at the last rank.
        list_length = max(settings.ks) + 1
        self._predictor = RetrievalPredictor(
            dataset, list_length, self.exclude_seen, uses_timestamps
        )
        # `initialize_from_data` turns this off if the network does not read timestamps.
        self._splits_baskets = uses_timestamps and settings.split_baskets > 0
        self.item_statistics = ItemStatistics(dataset)
        # `initialize_from_data` turns this off if the network would see the later targets.
        self._trains_on_horizon = True
        if horizon_seconds := settings.horizon_seconds:
            check_horizon_supported(dataset)
            for split in Split.VALID, Split.TEST:
                samples = self.splits[split]
                self.splits[split] = move_requests(
                    dataset, samples, horizon_seconds, EVALUATION_RANDOM
                )
        self._prepare_training_samples()
        weights = self.splits[Split.TRAIN].weight
        if dataset.events.is_target is not None and weights is not None and weights.any():
            self._mean_weight = float(weights.mean())
        self.softmax = SoftmaxLoss(dataset, settings, self.exclude_seen)

    def copy_for_partition(self, dataset: Dataset) -> Self:
        """Returns a copy of this task for `dataset`, another partition of the same log.

        It keeps the maximum number of targets per basket, so that batch shapes stay the same. It
        drops the training samples whose target item has no embedding.
        """
        basket_width = self._basket_width
        task = super().copy_for_partition(dataset)
        task._predictor = dataclasses.replace(self._predictor, histories=dataset)
        task._prepare_training_samples()
        task.grouped_samples = group_by_basket(task.splits[Split.TRAIN], basket_width)
        return task

    @staticmethod
    def get_preprocessing_requirements(settings: NextItem) -> PreprocessingRequirements:
        """Returns what the preprocessing job `tfreq.prepare` must do for a next-item model.

        Only clicked log rows may become samples. `settings` is ignored.
        """
        return PreprocessingRequirements(clicks_only=True)

    def build_model_arguments(self, start_from: SequenceModel | None) -> dict[str, Any]:
        """Returns the network's constructor arguments that the data and the settings decide.

        They are the table sizes, and `timed=True` if the network reads timestamps. A warm start
        reads timestamps if the parent network `start_from` does.
        """
        arguments = self.get_size_arguments(self.schema)
        reads_timestamps = start_from.timed if start_from else self._predictor.use_timestamps
        if reads_timestamps:
            arguments["timed"] = True
        return arguments

    def initialize_from_data(self, model: NextItemModel, is_new: bool) -> None:
        """Assigns the data-derived weights of `model` before training: the items' content vectors.

        If `is_new` and the flag `NextItem.covisitation_start` are true, it also initializes the
        item embeddings from co-visitation. For a model that reads no timestamps, it turns off the
        augmentation that moves some simultaneous targets into the history.
        """
        super().initialize_from_data(model, is_new)
        self._splits_baskets &= model.timed
        self._trains_on_horizon = model.objective != "cloze"
        if is_new and self.settings.covisitation_start:
            # Not `self.item_statistics`, whose cache would keep the matrix in RAM during training.
            covisitation = ItemStatistics(self.dataset).covisitation_matrix
            initialize_from_covisitation(model.items.tables[0].embeddings, covisitation)

    @functools.cached_property
    def grouped_samples(self) -> Samples:
        """The training samples, merged where they share a user, history and features.

        Each merged example has at most `MAX_BASKET_SIZE` targets.
        """
        return group_by_basket(self.splits[Split.TRAIN])

    def compute_loss(
        self, model: NextItemModel, batch: Batch, packing: Packing | None
    ) -> tf.Tensor:
        """Computes the softmax loss `[B]` of each basket: the targets that share one history."""
        user_embeddings = model.encode(batch["inputs"], training=True, packing=packing)
        return self.softmax.compute_loss(model, user_embeddings, batch)

    def create_predictor(self, reranker_state: RerankerState | None = None) -> RetrievalPredictor:
        """Creates the predictor of the top `items` and `scores`, with timestamps if they are on.

        With a `reranker_state` it reranks, and otherwise the network alone scores.
        """
        return create_predictor(self._predictor, reranker_state)

    def create_default_predictor(
        self, reranker_state: RerankerState | None = None
    ) -> RetrievalPredictor:
        """Creates the predictor of the top `items` and `scores` for requests without timestamps.

        Those are the requests of `serving_default`. With a `reranker_state` it reranks.
        """
        predictor = dataclasses.replace(self._predictor, use_timestamps=False)
        return create_predictor(predictor, reranker_state)

    def check_learnable(self) -> None:
        """Raises `TfreqError` if the dataset has no signal about items, or none about users.

        That is so if no training item occurs twice, or if all training histories are empty and
        there is no context feature.
        """
        check_items_recur(self.dataset)
        check_user_signal(self.dataset, self.splits[Split.TRAIN].lengths)

    def list_notes(self) -> list[str]:
        """Lists console notes on seen items, the softmax, and items without an embedding."""
        catalog = self.catalog
        exclusion = "excluded from" if self.exclude_seen else "not excluded from"
        notes = [
            *self._describe_dropped_samples("their item is too rare to have an embedding"),
            f"Seen items are {exclusion} recommendations; {self.dataset.repeat_fraction:.1%} of "
            f"the training {'events' if self.dataset.events.is_target is None else 'targets'} are "
            "repeats",
            *self.softmax.describe_settings(),
        ]
        if cold_count := int(catalog.is_recommendable[catalog.num_embedding_rows :].sum()):
            notes.append(
                f"{cold_count:,} items without an embedding are recommended by their attributes"
            )
        is_unscored = ~catalog.is_recommendable[self.splits[Split.TEST].target]
        if is_unscored.any():
            consequence = "they count as misses"
            if self.settings.memory:
                consequence = "only the reranker finds them"
            notes.append(
                f"{is_unscored.mean():.1%} of the test targets are new or rare items. The network "
                f"cannot score them, so {consequence}"
            )
        return notes

    @functools.cached_property
    def _basket_width(self) -> int:
        """The padded number of targets per example: the most that share one training history.

        It is at most `MAX_BASKET_SIZE`, because larger groups are split.
        """
        return get_max_basket_size(self.grouped_samples)

    def _prepare_training_samples(self) -> None:
        """Drops the training samples whose item has no embedding, and weights the non-targets.

        With a horizon, it also indexes the later targets of the training samples.
        """
        samples = self.splits[Split.TRAIN]
        has_embedding = self.catalog.has_embedding(samples.target)
        if not has_embedding.all():
            samples = samples[has_embedding]
        if samples.is_target is not None:
            weights = np.where(samples.is_target, 1, self.settings.non_target_weight)
            if samples.weight is not None:
                weights = weights * samples.weight
            samples = dataclasses.replace(samples, weight=weights.astype("float32"))
        self.splits[Split.TRAIN] = samples
        horizon_seconds = self.settings.horizon_seconds
        self._horizon_labeler = (
            HorizonLabeler(self.dataset, horizon_seconds) if horizon_seconds else None
        )

    def _add_targets(
        self, batch: Batch, rows: Samples, sample_keys: np.ndarray, step: TrainingStep | None
    ) -> None:
        """Adds the time between history events to `batch`, and in training targets and negatives.

        The time deltas are bucketed, and added only if timestamps are used. `batch` is changed in
        place, and `step` is None for evaluation. Training also sets the example weights, and
        applies the augmentations that are on: dropping timestamps, moving some simultaneous targets
        into the history, and adding the user's later items as targets.
        """
        length = batch["inputs"][HISTORY.name].shape[1]
        if not step:
            batch["inputs"] |= self._predictor.build_time_inputs(rows, length)
            return
        settings = self.settings
        train_samples = self.splits[Split.TRAIN]
        width = self._basket_width
        time_dropout_uniform = step.random.draw_uniform("times", sample_keys, 1)[:, 0]
        batch["inputs"] |= self._predictor.build_time_inputs(rows, length, time_dropout_uniform)
        targets = gather_basket_targets(rows, train_samples, width)
        weights = targets.weights.sum(axis=1)
        horizon_targets = None
        if self._horizon_labeler and self._trains_on_horizon:
            uniform = step.random.draw_uniform("horizon", sample_keys, 1)[:, 0]
            horizon_targets = self._horizon_labeler.sample_targets(targets, rows, uniform)
            weights += horizon_targets.weights.sum(axis=1)
        batch["weight"] = np.float32((sample_keys != NO_SAMPLE) * weights / self._mean_weight)
        if step.allows_augmentation and self._splits_baskets and width > 1:
            is_split = step.random.draw_bernoulli(settings.split_baskets, "split", sample_keys)
            # Only a sample that keeps all its timestamps shows the network where the split is.
            is_split &= time_dropout_uniform >= TIME_DROPOUT_RATE
            uniform = step.random.draw_uniform("basket", sample_keys, width + 1)
            batch["inputs"], targets = split_baskets(
                batch["inputs"], targets, is_split, uniform, self.catalog
            )
            if horizon_targets:  # an item that is now in the history is no label
                is_moved = np.arange(width) < (targets.weights > 0).argmax(axis=1)[:, None]
                horizon_targets = horizon_targets.exclude_items(targets.items, is_moved)
        if step.allows_augmentation and settings.lookahead:
            targets = add_lookahead_targets(targets, rows, train_samples, settings.lookahead)
        if horizon_targets:
            targets = targets.concatenate(horizon_targets)
        batch |= self.softmax.build_loss_inputs(self.dataset.training_events, rows, *targets, step)


def _check_next_item_schema(schema: Schema) -> None:
    """Raises `TfreqError` if `schema` has click-only features, or fewer than two embedded items.

    Those features have the scope `candidate`, `label` or `position`.
    """
    if schema.get_field_sizes("candidate"):
        raise TfreqError(
            "A next-item model ranks all items, so it takes no candidate features. For a "
            "fixed property of an item, use the scope 'item'."
        )
    if schema.get_field_sizes(*TRAINING_ONLY_SCOPES):
        raise TfreqError("Features with the scope 'label' or 'position' are for click models.")
    if schema.catalog.num_embedded < 2:
        raise TfreqError(
            "Training knows fewer than two items. Check the item column and Data.min_count."
        )
