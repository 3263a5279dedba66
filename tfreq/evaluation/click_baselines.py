"""Baselines for a log with labels: each item's click rate, and regressions on count features."""

import numpy as np

from tfreq.data.examples.samples import Dataset, Samples
from tfreq.features.staleness import StalenessSampler
from tfreq.layers.common.count_features import (
    PRIOR_IMPRESSION_COUNT,
    CountFeatureLayer,
    CountInputs,
)
from tfreq.metrics.logistic_regression import fit_logistic_regression
from tfreq.tasks.batches import EVALUATION_RANDOM

MAX_REGRESSION_SAMPLES = 30_000
CHUNK_SAMPLE_COUNT = 1024


def compute_click_rates(dataset: Dataset) -> np.ndarray:
    """Computes each item's click-through rate in the training samples, as `[items]`.

    The rates are smoothed by adding `PRIOR_IMPRESSION_COUNT` impressions at the global rate.
    """
    clicks, impressions = dataset.count_training_clicks()
    prior_clicks = PRIOR_IMPRESSION_COUNT * (clicks.sum() / impressions.sum())
    return (clicks + prior_clicks) / (impressions + PRIOR_IMPRESSION_COUNT)


def score_with_count_features(
    staleness_sampler: StalenessSampler, train_samples: Samples, test_samples: Samples
) -> dict[str, np.ndarray]:
    """Scores `test_samples` with two logistic regressions on impression and click counts.

    One reads all count-based features of the click model. The other leaves out those that say
    whether the user's newest impressions were clicked. Both are fitted on at most
    `MAX_REGRESSION_SAMPLES` evenly spaced `train_samples`. For these, `staleness_sampler` takes the
    counts from a random earlier time, as it does in the model's training.

    Returns:
        The scores `[n]` of each regression, by the name of the baseline.
    """
    input_builder = staleness_sampler.input_builder
    label_count = train_samples.outcomes.shape[1]
    layer = CountFeatureLayer(
        input_builder.schema.count_table_sizes, label_count, input_builder.live
    )
    layer.base_rates.assign(train_samples.base_rates)
    layer.set_snapshot(staleness_sampler.tables, staleness_sampler.max_staleness_seconds)

    def compute_features(inputs: CountInputs) -> np.ndarray:
        """Computes the `[n, F]` impression and click count features of the raw count `inputs`.

        The long-term features come first, and those of the user's newest impressions last.
        """
        return np.concatenate(layer.call(inputs), axis=-1)[:, 0]

    stride = len(train_samples) // MAX_REGRESSION_SAMPLES + 1
    train_indices = np.arange(0, len(train_samples), stride)
    train_features = np.concatenate(
        [
            compute_features(
                staleness_sampler.sample_inputs(train_samples[chunk], chunk, EVALUATION_RANDOM)
            )
            for chunk in _split_into_chunks(train_indices)
        ]
    )
    clicks = train_samples[train_indices].outcomes[:, 0]
    feature_counts = {
        "counters": train_features.shape[1],
        "counters without the newest outcomes": layer.output_width,
    }
    weights = np.zeros((train_features.shape[1], len(feature_counts)))
    for column, feature_count in enumerate(feature_counts.values()):
        coefficients = fit_logistic_regression(
            train_features[:, :feature_count], clicks, prior_weights=np.zeros(feature_count + 1)
        )
        weights[:feature_count, column] = coefficients[:-1]
    scores = np.concatenate(
        [
            compute_features(input_builder.build_inputs(test_samples[chunk])) @ weights
            for chunk in _split_into_chunks(np.arange(len(test_samples)))
        ]
    )
    return dict(zip(feature_counts, scores.T, strict=True))


def _split_into_chunks(indices: np.ndarray) -> list[np.ndarray]:
    """Splits `indices` into chunks of at most `CHUNK_SAMPLE_COUNT`."""
    return np.array_split(indices, len(indices) // CHUNK_SAMPLE_COUNT + 1)
