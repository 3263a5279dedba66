"""Training objectives: how samples become batches and losses. A model names one in `OBJECTIVES`."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import NO_SAMPLE, Samples
from tfreq.data.examples.sampling import ItemSampler
from tfreq.data.inputs import HISTORY, get_aligned_groups
from tfreq.data.log import Split
from tfreq.data.preprocessing.row_keys import ROW_KEY_LIMIT
from tfreq.layers.ops.packing import Packing, gather_positions
from tfreq.tasks.batches import TrainingStep
from tfreq.tensors.batch import Batch
from tfreq.utils.ids import PADDING


class LastPositionObjective:
    """Predicts each sample at the end of its history. It is the base class of all objectives.

    Attributes:
        samples: The training samples of `task`, with a basket grouped into one.
        examples: The examples that batches consist of. Each takes one forward pass.
        sample_count: The number of training samples in an epoch, before any grouping.
    """

    def __init__(self, task: Any, model: Any) -> None:
        self.task = task
        self.model = model
        self.samples: Samples = task.grouped_samples
        self.examples = self.samples
        self.sample_count = len(task.splits[Split.TRAIN])

    def build_batch(
        self, indices: np.ndarray, max_lengths: np.ndarray, step: TrainingStep
    ) -> Batch:
        """Builds one replica's training batch.

        Args:
            indices: `[B]`, indices of examples, or `NO_SAMPLE` for padding.
            max_lengths: `[B]`, the maximum history length of each example in the batch.
            step: Provides the random numbers.
        """
        return self.task.build_batch(self.examples, indices, self.model.max_length, step)

    def compute_loss(self, batch: Batch, packing: Packing | None) -> tf.Tensor:
        """Computes the task's loss for each sample of `batch`, `[B]`, without sample weights."""
        return self.task.compute_loss(self.model, batch, packing)


class AuxiliaryNegativesObjective(LastPositionObjective):
    """Adds the input `other_items`: a uniformly sampled negative for each history position."""

    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        self._sampler = ItemSampler(np.arange(task.catalog.num_embedding_rows) != PADDING)

    def build_batch(
        self, indices: np.ndarray, max_lengths: np.ndarray, step: TrainingStep
    ) -> Batch:
        """Builds a training batch whose input `other_items` has a negative per history position.

        Each is sampled uniformly, and differs from the history's item at that position.
        """
        batch = super().build_batch(indices, max_lengths, step)
        history_items = batch["inputs"]["history"][..., 0]
        keys = self.examples.get_random_keys(indices)
        uniform = step.random.draw_uniform("others", keys, history_items.shape[1])
        negatives = self._sampler.sample_items(uniform, excluded_items=history_items)
        batch["inputs"]["other_items"] = self.task.catalog.gather_fields(negatives)
        return batch


class ContrastiveObjective(LastPositionObjective):
    """Adds a contrastive loss between a sample and a positive: a sample with the same target.

    For that loss the sample is encoded a second time, with a different dropout mask.
    """

    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        self._order_by_target = np.argsort(self.samples.target, kind="stable")
        self._sorted_positions = np.argsort(self._order_by_target)
        self._target_counts = np.bincount(self.samples.target)
        self._target_starts = np.cumsum(self._target_counts) - self._target_counts

    def sample_positives(self, indices: np.ndarray, step: TrainingStep) -> np.ndarray:
        """Returns the index of a random other sample with the same target, for each of `indices`.

        A sample is its own positive only if no other sample has its target.
        """
        targets = self.samples.target[indices]
        starts = self._target_starts[targets]
        counts = self._target_counts[targets]
        keys = self.examples.get_random_keys(indices)
        uniform = step.random.draw_uniform("partner", keys, 1)[:, 0]
        shifts = 1 + (uniform * (counts - 1)).astype(int)
        offsets = (self._sorted_positions[indices] - starts + shifts) % counts
        return np.where(indices == NO_SAMPLE, NO_SAMPLE, self._order_by_target[starts + offsets])

    def build_batch(
        self, indices: np.ndarray, max_lengths: np.ndarray, step: TrainingStep
    ) -> Batch:
        """Builds a training batch that pairs each sample with a positive: one with the same target.

        The entry `positives` has their inputs, and `positive_slots` the index of each sample's
        positive among them. They are sorted by history length, as the batch is, so they nearly fit
        the same packing. With packing, one that is longer than its entry of `max_lengths` loses its
        oldest events.
        """
        positives = self.sample_positives(indices, step)
        lengths = self.samples[positives].lengths * (positives != NO_SAMPLE)
        order = np.argsort(lengths, kind="stable")
        batch = super().build_batch(indices, max_lengths, step)
        batch["positives"] = super().build_batch(positives[order], max_lengths, step)["inputs"]
        batch["positive_slots"] = np.argsort(order).astype("int32")
        return batch

    def compute_loss(self, batch: Batch, packing: Packing | None) -> tf.Tensor:
        """Computes the task's loss plus the model's contrastive loss, `[B]`."""
        anchors = self.model.encode(batch["inputs"], training=True, packing=packing)
        positives = self.model.encode(batch["positives"], training=True, packing=packing)
        positives = tf.gather(positives, batch["positive_slots"])
        contrastive_loss = self.model.compute_contrastive_loss(
            anchors, positives, batch["weight"] > 0
        )
        return super().compute_loss(batch, packing) + contrastive_loss


class CausalObjective(LastPositionObjective):
    """Predicts many samples in one forward pass of a causal model.

    The samples are grouped into windows of up to `max_length` consecutive events. An example is
    the history of a window's newest sample. Each other sample of the window is predicted at the
    position where its history ends.
    """

    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        self._samples_by_window, self._window_starts = _group_into_windows(
            self.samples, model.max_length, self._find_ungroupable_samples()
        )
        self._window_sizes = np.diff(self._window_starts, append=len(self.samples))
        self.examples = self.samples[self._samples_by_window[self._window_starts]]

    def build_batch(
        self, indices: np.ndarray, max_lengths: np.ndarray, step: TrainingStep
    ) -> Batch:
        """Builds a batch that predicts N targets at many positions of B histories, unaugmented.

        Returns:
            A batch whose `weight` is `[N]`. Its entry `predicted` is a batch of the N samples
            without their histories. `prediction_slots` and `prediction_ages`, `[N]` each, say in
            which history each is predicted, and how many positions before its end.
        """
        step = dataclasses.replace(step, allows_augmentation=False)
        batch = super().build_batch(indices, max_lengths, step)
        slots, offsets = self._select_predictions(indices, np.maximum(max_lengths, 1), step)
        windows = indices[slots]
        mask = (windows != NO_SAMPLE) & (offsets < self._window_sizes[windows])
        positions = np.where(mask, self._window_starts[windows] + offsets, 0)
        sample_indices = np.where(mask, self._samples_by_window[positions], NO_SAMPLE)
        ages = np.where(mask, self.examples.end[windows] - self.samples.end[sample_indices], 0)
        # With a history length of 0, the batch still has the samples' targets and context.
        predicted = self.task.build_batch(self.samples, sample_indices, 0, step)
        for name in HISTORY.name, *(group.name for group in get_aligned_groups(HISTORY.name)):
            predicted["inputs"].pop(name, None)
        return batch | {
            "weight": predicted["weight"],
            "predicted": predicted,
            "prediction_slots": slots.astype("int32"),
            "prediction_ages": ages.astype("int32"),
        }

    def compute_loss(self, batch: Batch, packing: Packing | None) -> tf.Tensor:
        """Computes the softmax loss `[N]` of the N targets predicted along the batch's histories.

        One forward pass encodes each history, and each target is scored from the state at its
        position.
        """
        states = self.model.compute_states(batch["inputs"], True, packing)
        users = gather_positions(
            states, batch["prediction_slots"], batch["prediction_ages"], packing
        )
        users = self.model.add_context(users, batch["predicted"]["inputs"])
        return self.task.softmax.compute_loss(self.model, users, batch["predicted"])

    def _find_ungroupable_samples(self) -> np.ndarray:
        """Returns a mask of the training samples with an empty history.

        They cannot be predicted at a position of a longer history, so each needs its own forward
        pass.
        """
        return self.samples.lengths == 0

    def _select_predictions(
        self, indices: np.ndarray, max_counts: np.ndarray, step: TrainingStep
    ) -> tuple[np.ndarray, np.ndarray]:
        """Lists the N targets to predict in a batch, as (history index, offset) arrays, `[N]` each.

        The targets along one history share a forward pass, and offset 0 is the newest. History b
        has `max_counts[b]` entries in every batch, so that the shapes are static. An offset past
        its oldest target is padding. `indices` and `step` are ignored here.
        """
        slots, offsets = np.nonzero(np.arange(self.model.max_length) < max_counts[:, None])
        return slots, offsets


class ClozeObjective(CausalObjective):
    """Masks a random fraction of each window's targets in the history, and predicts them there.

    An epoch repeats each window, so that it trains on about as many samples as other objectives.
    """

    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        self._mask_rate = model.mask_rate
        self._repeat_count = round(1 / self._mask_rate)
        window_count = len(self.examples)
        windows = np.tile(np.arange(window_count), self._repeat_count)
        self.examples = self.examples[windows]
        if self.examples.key is not None:  # a different key gives each repeat different masks
            repeat_indices = np.repeat(np.arange(self._repeat_count), window_count)
            self.examples.key[:] += repeat_indices * ROW_KEY_LIMIT
        self._window_starts = self._window_starts[windows]
        self._window_sizes = self._window_sizes[windows]

    def build_batch(
        self, indices: np.ndarray, max_lengths: np.ndarray, step: TrainingStep
    ) -> Batch:
        """Builds a cloze batch, which masks random history positions and predicts their items.

        The input `masked`, `[B, max_length + 1]`, is 1 at each such position. The weights are
        rescaled so that a sample's expected total in an epoch is its own weight.
        """
        batch = super().build_batch(indices, max_lengths, step)
        masked = np.zeros((len(indices), self.model.max_length + 1), dtype="int32")
        masked[batch["prediction_slots"], -1 - batch["prediction_ages"]] = 1
        batch["inputs"]["masked"] = masked
        batch["weight"] = batch["weight"] / np.float32(self._mask_rate * self._repeat_count)
        return batch

    def _find_ungroupable_samples(self) -> np.ndarray:
        """Returns a mask of the samples whose target cannot be hidden by masking one position.

        Of several clicks with one timestamp, only the first is at the position where their history
        ends. The others would stay visible.
        """
        next_items = self.task.dataset.events.items.take(self.samples.end, mode="clip")
        mask = next_items != self.samples.target
        if self.samples.basket_range is not None:
            mask |= np.diff(self.samples.basket_range)[:, 0] > 1
        return mask

    def _select_predictions(
        self, indices: np.ndarray, max_counts: np.ndarray, step: TrainingStep
    ) -> tuple[np.ndarray, np.ndarray]:
        """Selects random samples to mask and predict, each with probability `model.mask_rate`.

        Returns two arrays `[N]`: the index in the batch of each one's history, and its offset among
        the targets along that history, where 0 is the newest. An offset past the oldest target is
        padding.
        """
        max_length = self.model.max_length
        offsets = np.arange(max_length)
        sizes = self._window_sizes[indices, None]
        keys = self.examples.get_random_keys(indices)
        # Offsets past the end of the window sort last.
        sort_keys = step.random.draw_uniform("masked", keys, max_length) + (offsets >= sizes)
        # Stochastic rounding gives every sample the same probability of being masked.
        counts = np.floor(self._mask_rate * sizes + step.random.draw_uniform("rounding", keys, 1))
        masked_offsets = np.where(offsets < counts, np.argsort(sort_keys, axis=1), max_length)
        max_masked_counts = np.ceil(self._mask_rate * max_counts)
        slots, ranks = super()._select_predictions(indices, max_masked_counts, step)
        return slots, masked_offsets[slots, ranks]


def _group_into_windows(
    samples: Samples, max_length: int, ungroupable_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Groups `samples` into windows: sets that one forward pass of a causal model can predict.

    The histories in a window start at the same event, and end at different ones within a span of
    `max_length` events. Each sample in `ungroupable_mask` gets a separate window.

    Returns:
        The sample indices, window by window and newest first, and each window's start among them.
    """
    order = np.lexsort((-samples.end, samples.start))
    starts = samples.start[order]
    ends = samples.end[order]
    positions = np.arange(len(samples))
    is_new_start = np.append(True, starts[1:] != starts[:-1])
    is_new_history = is_new_start | np.append(True, ends[1:] != ends[:-1])
    # A position predicts only one sample, so samples with equal histories get different windows.
    duplicate_ranks = positions - np.maximum.accumulate(positions * is_new_history)
    newest_ends = ends[np.maximum.accumulate(positions * is_new_start)]
    window_numbers = np.where(
        ungroupable_mask[order], -1 - positions, (newest_ends - ends) // max_length
    )
    keys = np.stack([window_numbers, duplicate_ranks, starts])
    window_order = np.lexsort(keys)
    is_new_window = np.any(keys[:, window_order[1:]] != keys[:, window_order[:-1]], axis=0)
    return order[window_order], np.flatnonzero(np.append(True, is_new_window))


# By the value of a model's attribute `objective`.
OBJECTIVES: dict[str, type[LastPositionObjective]] = {
    "each_sample": LastPositionObjective,
    "with_other_items": AuxiliaryNegativesObjective,
    "contrastive": ContrastiveObjective,
    "all_positions": CausalObjective,
    "cloze": ClozeObjective,
}
