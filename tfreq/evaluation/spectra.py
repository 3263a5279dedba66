"""Report sections on a model's inputs and filters in the frequency domain."""

from typing import Any

import numpy as np
import scipy.special
from keras import ops

from tfreq.evaluation.results import Results
from tfreq.evaluation.sections import Chart, Section, Series
from tfreq.layers import TargetAwareSpectralFilter
from tfreq.layers.hytifrec.hybrid_filter import HybridFilter
from tfreq.metrics.estimates import estimate_mean
from tfreq.models import SequenceModel
from tfreq.tasks.task import Task

MAX_ROWS = 4096
BATCH_SIZE = 256
# A shorter history has too few frequency bins.
MIN_HISTORY_LENGTH = 4
HISTOGRAM_BIN_COUNT = 24


def compute_spectral_entropy(signals: np.ndarray) -> np.ndarray:
    """Computes the entropy, in bits, of the power spectrum of each row of `signals` `[n, L]`.

    Each row is a sequence of length `L`, and its spectrum is normalized to sum to 1. The result is
    `[n]`.
    """
    power = np.abs(np.fft.rfft(signals)) ** 2 + 1e-30
    return scipy.special.entr(power / power.sum(-1, keepdims=True)).sum(-1) / np.log(2)


def build_attention_entropy_sections(
    model: SequenceModel, task: Task, results: Results
) -> list[Section]:
    """Builds a report section on the spectral entropy of an item's attention over the history.

    It compares positive with negative items, as figure 1 of the FEDIN paper does. It uses up to
    `MAX_ROWS` random scored items of `results` whose history has at least `MIN_HISTORY_LENGTH`
    events. The list has that one section, or is empty unless both classes occur.
    """
    history_lengths = results.samples.lengths[results.sample_indices]
    rows = np.flatnonzero(history_lengths >= MIN_HISTORY_LENGTH)
    rows = np.random.default_rng(0).permutation(rows)[:MAX_ROWS]
    items, is_positive = results.select_labeled_items(rows)
    if is_positive.all() or not is_positive.any():
        return []
    scores = _compute_target_attention_scores(
        model, task, results, results.sample_indices[rows], items
    )
    mask = np.arange(model.max_length)[::-1] < history_lengths[rows, None]
    centered_scores = (scores - scores.sum(1, keepdims=True) / mask.sum(1, keepdims=True)) * mask
    users = results.get_users(rows)
    table = [["Scores", "Positives", "Negatives", "Difference"]]
    charts = []
    for name, signals in ("As they are", scores), ("Less their mean", centered_scores):
        entropy = compute_spectral_entropy(signals)
        edges = np.linspace(entropy.min(), entropy.max() + 1e-6, HISTOGRAM_BIN_COUNT + 1)
        means = []
        series = {}
        for label, in_class in ("positives", is_positive), ("negatives", ~is_positive):
            means.append(estimate_mean(entropy[in_class], users[in_class], users.max() + 1))
            fractions = np.histogram(entropy[in_class], edges)[0] / in_class.sum()
            series[label] = Series((edges[1:] + edges[:-1]) / 2, fractions)
        table.append([name, *map(format, means), f"{means[0] - means[1]:+}"])
        charts.append(Chart(f"Entropy in bits, of the scores {name.lower()}", "Fraction", series))
    note = (
        "The target's attention scores along the history, as a power spectrum. A low entropy means "
        "that a few frequencies hold most of the power. Without the mean, only periodicity is left."
    )
    return [Section("Spectral entropy of target attention", note, charts, table)]


def _compute_target_attention_scores(
    model: SequenceModel,
    task: Task,
    results: Results,
    sample_indices: np.ndarray,
    items: np.ndarray,
) -> np.ndarray:
    """Computes the attention score `[n, L]` of each of `items` for each event of a history.

    `items[i]` attends to the history of the sample `results.samples[sample_indices[i]]`.
    """
    chunks = []
    for start in range(0, len(items), BATCH_SIZE):
        chunk = slice(start, start + BATCH_SIZE)
        batch = task.build_batch(results.samples, sample_indices[chunk], model.max_length)
        inputs = batch["inputs"]
        inputs["candidates"] = task.catalog.gather_fields(items[chunk, None])
        scores = ops.convert_to_numpy(model.compute_target_scores(inputs))
        chunks.append(scores[:, 0].astype("float64"))
    return np.concatenate(chunks)


def build_filter_response_sections(model: SequenceModel) -> list[Section]:
    """Builds a report section that charts each learned spectral filter's gain by frequency.

    The list has that one section, or none if `model` has no HyTiFRec or FEDIN filter. A curve is
    the mean over channels. FEDIN's filter is not linear, so its curve shows the weight magnitudes
    of its first layer.
    """
    series_by_class: dict[str, dict[str, Series]] = {}
    for layer in model._flatten_layers():
        gains = _compute_filter_gains(layer)
        if gains is None:
            continue
        series = series_by_class.setdefault(type(layer).__name__.lstrip("_"), {})
        bins = np.arange(gains.shape[1])
        series[f"filter {len(series) + 1}"] = Series(bins, gains.mean(0), gains.std(0))
    if not series_by_class:
        return []
    note = (
        "How strongly each frequency passes: the mean over channels, and its standard deviation. "
        f"Bin k repeats every {model.max_length}/k events."
    )
    charts = [
        Chart(f"Frequency bin of {class_name}", "Gain", series)
        for class_name, series in series_by_class.items()
    ]
    return [Section("Learned filters", note, charts)]


def _compute_filter_gains(layer: Any) -> np.ndarray | None:
    """Computes the magnitude `[channels, frequency bins]` of a spectral filter's response.

    A `HybridFilter`'s response includes its residual connection, if it has one. FEDIN's filter is
    not linear, so the magnitudes of its first kernel are used. The result is None unless `layer` is
    a `HybridFilter` or a `TargetAwareSpectralFilter`.
    """
    if isinstance(layer, TargetAwareSpectralFilter):
        # This filter is not linear, so its gain is how strongly its first layer reads each bin.
        first_layer = layer.complex_mlp[0]
        return np.hypot(first_layer.real_kernel.numpy(), first_layer.imaginary_kernel.numpy()).T
    if not isinstance(layer, HybridFilter):
        return None
    real, imaginary = np.split(ops.convert_to_numpy(layer.compute_frequency_response()), 2, axis=1)
    alpha = layer.sqrt_alpha.numpy()[:, None] ** 2 if layer.use_residual else 0
    return np.abs((real + 1j * imaginary) * (1 - alpha) + alpha)
