"""FEDIN's figure 4: the scores when history events are dropped or replaced by random items."""

import functools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfreq.data.examples.samples import Samples
from tfreq.data.examples.sampling import ItemSampler
from tfreq.data.examples.split_assigner import subsample_users
from tfreq.evaluation.sections import Chart, Section, Series
from tfreq.evaluation.task_evaluation import TaskEvaluation
from tfreq.metrics.estimates import Estimate
from tfreq.models import SequenceModel
from tfreq.tasks.batches import EVALUATION_RANDOM
from tfreq.tasks.task import Task
from tfreq.tensors.batch import Batch
from tfreq.training.prediction_runner import PredictionRunner
from tfreq.utils.ids import PADDING

NOISE_RATES = (0.0, 0.2, 0.4, 0.6, 0.8)
NOISE_KINDS = ("drop", "replace")
# A model scores its samples nine times, so a larger test split is subsampled to about this size.
MAX_SAMPLES = 10_000

# Scores by the kind of noise, and then by its rate.
type NoiseCurves = dict[str, dict[float, Estimate]]


def corrupt_histories(
    task: Task, kind: str, rate: float, batch: Batch, indices: np.ndarray
) -> None:
    """Corrupts each history event of `batch` with probability `rate`, in place.

    The `kind` `drop` turns the event into padding, and `replace` into a random item. The noise
    depends only on the sample `indices`, so all models get the same, and each rate includes the
    noise of the lower ones. `batch` is a batch of network inputs, and `indices` has each batch
    entry's index in its split.
    """
    history = batch["inputs"]["history"]
    length = history.shape[1]
    is_corrupted = EVALUATION_RANDOM.draw_uniform("hit", indices, length) < rate
    is_corrupted &= history[..., 0] != PADDING
    if kind == "drop":
        history[is_corrupted] = PADDING
        return
    uniform = EVALUATION_RANDOM.draw_uniform("choice", indices, length)[is_corrupted]
    random_items = ItemSampler(task.dataset.in_log).sample_items(uniform)
    history[is_corrupted] = task.catalog.gather_fields(random_items)


def measure_noise_curves(
    model: SequenceModel, evaluation: TaskEvaluation, samples: Samples, metric: str, batch_size: int
) -> NoiseCurves:
    """Measures `metric` while history events are dropped or replaced by random items.

    The network is scored without a reranker, on a subsample of about `MAX_SAMPLES` of the `samples`
    at most. The result is indexed by `drop` or `replace`, and then by each of `NOISE_RATES`.
    """
    task = evaluation.task
    samples = samples[subsample_users(samples.user, np.ones(len(samples), dtype=bool), MAX_SAMPLES)]
    predictor = task.create_predictor()
    runner = PredictionRunner(tf.distribute.get_strategy(), predictor, model, samples, batch_size)

    def estimate_score(kind: str, rate: float) -> Estimate:
        """Returns the test metric when a fraction `rate` of the history events is corrupted.

        `kind` says whether they are dropped or replaced by random items.
        """
        outputs = runner.run(modify_batch=functools.partial(corrupt_histories, task, kind, rate))
        return evaluation.build_results(samples, outputs).estimate_metrics()[metric]

    clean_score = estimate_score("drop", 0.0)
    return {
        kind: {rate: estimate_score(kind, rate) if rate else clean_score for rate in NOISE_RATES}
        for kind in NOISE_KINDS
    }


def build_noise_section(curves_by_model: Mapping[str, NoiseCurves], metric: str) -> Section:
    """Builds the report section of `metric` by the fraction of corrupted history events.

    It has a table, and a chart each for dropped and for replaced events with a line for each model.
    """
    table = [["", "Noise", f"{metric} without", *(f"Δ at {rate}" for rate in NOISE_RATES[1:])]]
    charts = []
    for kind in NOISE_KINDS:
        series = {}
        for name, curves in curves_by_model.items():
            clean_score, *noisy_scores = curves[kind].values()
            changes = [f"{score - clean_score:+}" for score in noisy_scores]
            table.append([name, kind, format(clean_score), *changes])
            series[name] = Series.from_estimates(curves[kind])
        charts.append(Chart(f"Fraction of the events: {kind}", metric, series))
    note = (
        "The events of the test histories are dropped, or replaced by random items. The scores are "
        "those of the network alone, without a reranker."
    )
    return Section("Noise", note, charts, table)
