"""The click task: its batches of candidates and its pointwise loss."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.inputs import CANDIDATES, HISTORY, TRAINING_ONLY_SCOPES
from tfreq.data.log import Split
from tfreq.data.preprocessing.requirements import PreprocessingRequirements
from tfreq.errors import TfreqError
from tfreq.features.count_features import CountFeatures, get_count_mode
from tfreq.layers.ops.packing import Packing
from tfreq.models import ClickModel, SequenceModel
from tfreq.ranking.calibration import initialize_base_rates
from tfreq.ranking.reranker_state import RerankerState
from tfreq.tasks.batches import EVALUATION_RANDOM, Predictor, TrainingStep, build_candidate_inputs
from tfreq.tasks.click.default_request import DefaultRequestPredictor
from tfreq.tasks.click.loss import compute_click_loss
from tfreq.tasks.click.negatives import (
    ActiveItemNegativeSampler,
    CatalogNegativeSampler,
    sample_from_pools,
)
from tfreq.tasks.click.scoring import ClickPredictor
from tfreq.tasks.click.settings import Click
from tfreq.tasks.click.skip_gram import SkipGramSampler
from tfreq.tasks.click.values import (
    EXPECTED_VALUES,
    apply_dated_values,
    build_value_arguments,
    compute_expected_values,
    get_item_values,
    initialize_item_values,
)
from tfreq.tasks.dataset_checks import check_items_recur, check_user_signal
from tfreq.tasks.task import Task
from tfreq.tensors.batch import Batch, Outputs
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING

PARTITIONED_NEGATIVES_NOTE = (
    "Negatives come from the items that some of the users chose, which favors popular ones. "
    "Compare these scores only with those on the same prepared data"
)


class ClickTask(Task):
    """Predicts whether a user clicks a candidate, with binary cross-entropy.

    Attributes:
        has_labels: Whether the log has labels. Otherwise all rows are clicks, and negatives are
            sampled.
        count_features: Builds the count inputs, if the dataset and the settings have them.
    """

    name = "click"
    settings_class = Click
    fixed_settings = ("negatives", "sampling", "coin_flip", "whole_catalogue")
    model_base = ClickModel
    model_suffix = "click"
    clicks_only = False
    item_lists = (HISTORY, CANDIDATES)
    retrieves = False

    settings: Click

    def __init__(self, dataset: Dataset, settings: Click, exclude_seen: bool | None = None) -> None:
        super().__init__(dataset, settings, exclude_seen)
        labels = self.splits[Split.TRAIN].label
        self.has_labels = labels is not None
        self.count_features = CountFeatures(
            dataset, settings.counters, self.build_input_spec(self.schema)
        )
        if labels is not None:
            _check_labels_vary(labels, self.splits[Split.TRAIN].is_target is not None)
            return
        _check_negatives_can_be_sampled(dataset)
        is_time_aware = dataset.events.times is not None and not settings.whole_catalogue
        sampler_class = ActiveItemNegativeSampler if is_time_aware else CatalogNegativeSampler
        self._negative_sampler = sampler_class(dataset, settings.sampling == "popularity")
        self._drop_samples_without_negatives()

    def copy_for_partition(self, dataset: Dataset) -> Self:
        """Returns a copy of this task for `dataset`, another partition (shard) of the same log.

        The copy counts that partition's impressions. For a log without labels, it drops the samples
        for which no negative can be drawn.
        """
        task = super().copy_for_partition(dataset)
        input_spec = self.build_input_spec(self.schema)
        task.count_features = CountFeatures(dataset, self.settings.counters, input_spec)
        if not self.has_labels:
            task._drop_samples_without_negatives()
        return task

    @staticmethod
    def get_preprocessing_requirements(settings: Click) -> PreprocessingRequirements:
        """Returns what the preprocessing job `tfreq.prepare` must precompute for a click model.

        That is which impression and click counts, and how many negatives by which sampling method.
        """
        negative_count = 0 if settings.whole_catalogue else settings.negatives
        return PreprocessingRequirements(
            clicks_only=False,
            count_mode=settings.counters,
            negative_count=negative_count,
            sampling=settings.sampling,
        )

    @staticmethod
    def get_inherited_settings(model: ClickModel) -> dict[str, Any]:
        """Returns the setting that a warm start from `model` must keep: `{"Click.counters": mode}`.

        The mode says whether the model reads no, stored or real-time impression and click counts.
        """
        return {"Click.counters": get_count_mode(model)}

    def build_model_arguments(self, start_from: SequenceModel | None) -> dict[str, Any]:
        """Returns the click network's constructor arguments that the data and the settings decide.

        They are the vocabulary sizes, the label count, the size of any table of item values, the
        cross layers, calibration, and the features that count impressions and clicks. A warm start
        keeps the last three as the parent network `start_from` has them.
        """
        arguments = {
            "num_labels": 1 + len(self.schema.auxiliary_labels),
            "position_sizes": self.schema.get_field_sizes("position"),
            "num_crosses": self.settings.cross_layers,
            "calibrated": self.has_labels and self.settings.calibrate,
            **self.count_features.build_model_arguments(start_from),
            **build_value_arguments(self.dataset, start_from),
        }
        if start_from:  # it keeps the parts that it has, and gets no others
            parent_config = start_from.get_config()
            for name in "num_crosses", "calibrated":
                arguments[name] = parent_config.get(name, 0)
        return self.get_size_arguments(self.schema) | arguments

    def initialize_from_data(self, model: ClickModel, is_new: bool) -> None:
        """Assigns the data-derived weights of `model` before training.

        They are the items' content vectors, the impression and label counts of any count features,
        any item values, and, if `is_new` and the log has labels, each label's positive rate.
        """
        super().initialize_from_data(model, is_new)
        if is_new and self.has_labels:
            initialize_base_rates(model, self.splits[Split.TRAIN].base_rates)
        self.count_features.initialize_snapshot(model)
        negative_count = 1 if self.settings.coin_flip else self.settings.negatives
        initialize_item_values(model, self.dataset, 0 if self.has_labels else negative_count)

    def select_candidates(
        self, rows: Samples, sample_keys: np.ndarray, random: StatelessRandom | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the candidate item indices and labels of the samples `rows`, `[B, C]` each.

        With labels, the one candidate is the sample's item. A log without labels adds sampled
        negatives, or with `Click.coin_flip` replaces each item by one negative with probability
        0.5. `sample_keys` and `random` seed them. Without `random` they are those for evaluation,
        which are the same in every run.
        """
        targets = rows.target[:, None]
        if rows.label is not None:
            return targets, rows.label[:, None]
        is_training = random is not None
        random = random or EVALUATION_RANDOM
        draw_uniform = functools.partial(
            random.draw_uniform, "negatives", sample_keys, self.settings.negatives
        )
        negatives = self._negative_sampler.sample(rows, draw_uniform, is_training)
        if self.settings.coin_flip:
            is_kept = random.draw_uniform("coin", sample_keys, 1) < 0.5
            return np.where(is_kept, targets, negatives[:, :1]), is_kept
        items = np.concatenate([targets, negatives], axis=1)
        return items, np.broadcast_to(np.arange(items.shape[1]) == 0, items.shape)

    def compute_loss(self, model: ClickModel, batch: Batch, packing: Packing | None) -> tf.Tensor:
        """Computes each sample's loss `[B]`: binary cross-entropy, plus any auxiliary losses."""
        return compute_click_loss(model, batch, packing, self.settings)

    def create_predictor(self, reranker_state: RerankerState | None = None) -> Predictor:
        """Creates the predictor that computes the click logits of held-out samples' candidates.

        `reranker_state` is ignored, because a click model has no reranker.
        """
        return HeldOutClickPredictor(self)

    def create_default_predictor(self, reranker_state: RerankerState | None = None) -> Predictor:
        """Creates a predictor of click logits for requests that have no optional inputs.

        Like the export's `serving_default` signature, it reads neither the user's impressions nor
        real-time counts. `reranker_state` is ignored.
        """
        return DefaultRequestPredictor(self.create_predictor())

    def check_learnable(self) -> None:
        """Raises `TfreqError` if the dataset has no signal about items, or none about users.

        The first holds if no training item occurs twice and there are no features. Without labels,
        only item features count. The second is checked only without labels, and holds if all
        training histories are empty and there is no context feature. It also raises if no
        sample has the event type that an auxiliary label selects with `equals`.
        """
        # One partition, or the new rows of a warm start, may lack a rare type.
        is_whole_log = self.dataset.trained_rows.split_after is None
        if self.has_labels and is_whole_log and self.dataset.partition_count == 1:
            _check_event_types_occur(self.dataset)
        has_no_features = not self.schema.encoders
        if has_no_features or (not self.has_labels and not self.schema.get_field_sizes("item")):
            check_items_recur(self.dataset)
        if not self.has_labels:
            check_user_signal(self.dataset, self.splits[Split.TRAIN].lengths)

    def check_retrieved_negatives_supported(self) -> None:
        """Raises `TfreqError` if the log has labels or `Click.coin_flip` is on.

        Training can use hard negatives from a retriever in neither case.
        """
        if self.has_labels or self.settings.coin_flip:
            raise TfreqError(
                "Negatives from a retriever need a log of clicks alone, and no Click.coin_flip. A "
                "log with labels already says which items were shown and not clicked."
            )

    def list_notes(self) -> list[str]:
        """Lists console notes on the impression and click count features, or on sampled negatives.

        The notes on negatives are for a log without labels, and mention any dropped samples.
        """
        if self.has_labels:
            return self.count_features.describe()
        notes = [
            *self._describe_dropped_samples("no second item was active yet at their time"),
            f"The log has no labels, so {self.settings.sampling} negatives are drawn. The "
            "output is a score that ranks the items, and no probability",
        ]
        is_partitioned = self.dataset.partition_count > 1
        if is_partitioned and isinstance(self._negative_sampler, ActiveItemNegativeSampler):
            notes.append(PARTITIONED_NEGATIVES_NOTE)
        return notes

    def _drop_samples_without_negatives(self) -> None:
        """Removes the samples for which no negative can be sampled, from all splits."""
        for split, samples in self.dataset.splits.items():
            has_negative = self._negative_sampler.can_sample(samples, split == Split.TRAIN)
            if not has_negative.all():
                self.splits[split] = samples[has_negative]

    def _add_targets(
        self, batch: Batch, rows: Samples, sample_keys: np.ndarray, step: TrainingStep | None
    ) -> None:
        """Adds the candidates of the samples `rows` and their labels to `batch`, in place.

        It also adds any display positions, and the inputs of the impression and click count
        features. A training batch, for which `step` is not None, also gets a retriever's hard
        negatives and skip-gram (item2vec) pairs, if they are on. It gets no skip-gram pairs while
        the count features are on.
        """
        random = step.random if step else None
        items, labels = self.select_candidates(rows, sample_keys, random)
        if step and self._retrieved_negatives is not None:
            negative_count = self.settings.retrieved_negatives
            uniform = step.random.draw_uniform("retrieved", sample_keys, negative_count)
            hard_negatives = sample_from_pools(self._retrieved_negatives[sample_keys], uniform)
            items = np.concatenate([items, hard_negatives], axis=1)
            batch["retrieved"] = hard_negatives != PADDING
        batch["inputs"] |= build_candidate_inputs(self.schema, rows, items)
        outcomes = rows.outcomes[:, None] if self.has_labels else labels[..., None]
        batch["labels"] = np.float32(outcomes)
        self.count_features.add_inputs(batch["inputs"], rows, sample_keys, random)
        if rows.features["position"].size:
            batch["positions"] = rows.features["position"][:, None]
        if step and self.settings.neighbour_weight and not self.count_features.is_enabled:
            batch["neighbours"] = self._skip_gram_sampler.sample(
                self.dataset, rows, sample_keys, step
            )

    @functools.cached_property
    def _skip_gram_sampler(self) -> SkipGramSampler:
        """The cached sampler of item pairs and negatives for the skip-gram loss.

        It is built on first use in training, because a log that is only scored may have no clicks.
        """
        return SkipGramSampler(self.dataset)


class HeldOutClickPredictor:
    """Scores the candidates of a task's held-out samples, sampled negatives included."""

    def __init__(self, task: ClickTask) -> None:
        self._task = task

    def deduplicate(self, samples: Samples) -> tuple[Samples, np.ndarray | slice]:
        """Returns `samples` unchanged, because each has its own candidates."""
        return samples, slice(None)

    def build_batch(self, samples: Samples, indices: np.ndarray, length: int) -> Batch:
        """Builds the evaluation batch of `samples[indices]`, with their candidates and labels.

        Each history has its newest `length` events.
        """
        return self._task.build_batch(samples, indices, length)

    def build_predict_function(
        self, model: ClickModel, packing: Packing | None
    ) -> Callable[[Batch], Batch]:
        """Builds the function from a batch to the logits of its candidates."""
        return ClickPredictor.build_predict_function(model, packing)

    def postprocess(self, model: ClickModel, samples: Samples, outputs: Outputs) -> Outputs:
        """Returns `outputs`, with the candidates' `expected_values` if `model` has item values."""
        if not model.item_values:
            return outputs
        sample_keys = samples.get_random_keys(np.arange(len(samples)))
        items, _ = self._task.select_candidates(samples, sample_keys)
        values = get_item_values(model, self._task.catalog)[items]
        values = apply_dated_values(values, self._task.catalog, items, samples.attribute_time)
        return outputs | {
            EXPECTED_VALUES: compute_expected_values(model, outputs["logits"], values)
        }


def _check_labels_vary(labels: np.ndarray, has_target_condition: bool) -> None:
    """Raises `TfreqError` if all training `labels` are equal.

    `has_target_condition` says whether `Source.target` has selected the rows of the `labels`.
    """
    if not len(labels) or labels.min() < labels.max():
        return
    if has_target_condition:
        raise TfreqError(
            f"Every row that meets --target has the label {labels[0]}, and the other rows are only "
            "history. To predict an outcome such as a purchase, pass its column as "
            "--column label=NAME."
        )
    raise TfreqError(
        f"Every training label is {labels[0]}. If the log holds only clicks, pass "
        "--column label= to ignore the column, and negatives will be drawn."
    )


def _check_event_types_occur(dataset: Dataset) -> None:
    """Raises `TfreqError` if no row of `dataset` has the value `equals` of an auxiliary label."""
    label_ids = np.concatenate([samples.features["label"] for samples in dataset.splits.values()])
    positive_counts = np.count_nonzero(label_ids == NUM_RESERVED_IDS, axis=0)
    for encoder, count in zip(dataset.schema.get_encoders("label"), positive_counts, strict=True):
        feature = encoder.feature
        if feature.equals is not None and not count:
            raise TfreqError(
                f"The label {feature.name!r} has equals={feature.equals!r}, but no sample has that "
                f"value in the column {feature.column or feature.name}. Text is compared exactly."
            )


def _check_negatives_can_be_sampled(dataset: Dataset) -> None:
    """Raises `TfreqError` if negatives cannot be sampled for `dataset`, which has no labels.

    That is so if it has auxiliary labels, positions or candidate features, or fewer than two items.
    """
    if dataset.schema.get_field_sizes(*TRAINING_ONLY_SCOPES):
        raise TfreqError(
            "Further labels and positions need a label column for the click itself. Name it "
            "with --column label=NAME."
        )
    if dataset.schema.get_field_sizes("candidate"):
        raise TfreqError(
            "Candidate features need a label column. Without one, negatives are drawn, and the "
            "model would recognize them by their missing features. For a fixed property of an "
            "item, use the scope 'item'."
        )
    if dataset.in_log.sum() < 2:
        raise TfreqError("Negatives cannot be drawn from a log of one item.")
