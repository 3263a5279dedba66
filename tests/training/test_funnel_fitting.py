"""A funnel's ranker: its columns, its fit, and the validation that decides what it serves."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
from numpy.testing import assert_allclose, assert_equal

from tfreq import TfreqError
from tfreq.artifacts.funnel_files import FunnelFit, read_funnel_fit, write_funnel_fit
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.features.funnel_features import (
    compute_logits,
    compute_relative_columns,
    compute_signed_log,
)
from tfreq.tensors.named_columns import NamedColumns
from tfreq.training.funnel_fitting import CandidateLists, fit_funnel_ranker

pytestmark = pytest.mark.usefixtures("no_xla")

NAMES = (
    "retrieval_score",
    "signal",
    "relative.signal",
    "is_retrieved",
    "has_times",
    "has_impressions",
)
SHAPE = (400, 12)


@pytest.fixture(autouse=True)
def limit_steps(monkeypatch):
    monkeypatch.setattr("tfreq.training.ranker_training.MAX_STEP_COUNT", 100)


def generate_lists(signal_name, has_impressions, weights=None, retrieved_count=SHAPE[1]):
    """Returns lists whose targets follow the first column, and `signal_name` in the first half.

    `has_impressions` is that column's value in the first half. It is 0 in the second.
    """
    rng = np.random.default_rng(0)
    is_first_half = np.arange(SHAPE[0])[:, None] < SHAPE[0] // 2
    columns = {name: rng.normal(size=SHAPE) for name in NAMES}
    columns["retrieval_score"] = -np.sort(-columns["retrieval_score"])
    columns["is_retrieved"] = np.ones(SHAPE) * (np.arange(SHAPE[1]) < retrieved_count)
    columns["has_times"] = np.ones(SHAPE)
    columns["has_impressions"] = np.ones(SHAPE) * is_first_half * has_impressions
    utilities = columns["retrieval_score"] + rng.gumbel(size=SHAPE)
    if signal_name:
        utilities += 3 * columns[signal_name] * is_first_half
    return CandidateLists(
        feature_names=NAMES,
        features=np.stack(list(columns.values()), axis=-1).astype("float32"),
        is_candidate=np.ones(SHAPE, bool),
        target_columns=utilities.argmax(axis=1),
        weights=np.ones(SHAPE[0]) if weights is None else weights,
        users=np.arange(SHAPE[0]) // 2,
    )


def test_ranker_serves_only_the_requests_on_which_it_wins(tmp_path):
    lists = generate_lists("relative.signal", has_impressions=True)

    ranker, gains = fit_funnel_ranker(lists, cutoff=5)

    assert gains["complete"].value > 0.1
    assert ranker.feature_names == ("retrieval_score", "signal", "relative.signal", NAMES[-1])
    path = str(tmp_path / "fit.npz")
    write_funnel_fit(path, FunnelFit(ranker, TrainedRows(5.0, np.uint64([1, 2])), ("Text.",)))
    columns = NamedColumns({NAMES: tf.constant(lists.features)})
    scores = ranker.create_scorer()(columns).numpy()
    assert_equal(read_funnel_fit(path).ranker.create_scorer()(columns).numpy(), scores)
    assert np.mean(scores[:200].argmax(axis=1) == lists.target_columns[:200]) > 0.5
    assert not scores[200:].any()


def test_validation_adds_impression_items_but_no_useless_relative_columns():
    lists = generate_lists("signal", has_impressions=True, retrieved_count=4)
    ranker, _ = fit_funnel_ranker(lists, cutoff=5)
    assert ranker.adds_impression_items
    assert ranker.feature_names == ("retrieval_score", "signal", "is_retrieved", "has_impressions")


@pytest.mark.parametrize(
    ("signal_name", "weights"), [(None, None), ("signal", np.repeat([1e-4, 1], 200))]
)
def test_noise_and_gains_without_value_keep_the_retrieval_order(signal_name, weights):
    lists = generate_lists(signal_name, has_impressions=False, weights=weights)
    ranker, gains = fit_funnel_ranker(lists, cutoff=5)
    assert ranker is None
    assert abs(gains["complete"].value) < 0.05


def test_corrupt_fit_names_its_file(tmp_path):
    (tmp_path / "fit.npz").write_bytes(b"PK\x03\x04 damaged")
    with pytest.raises(TfreqError, match=r"fit\.npz is corrupt"):
        read_funnel_fit(str(tmp_path / "fit.npz"))


def test_relative_columns_ignore_padding():
    rng = np.random.default_rng(0)
    values = rng.integers(-20, 20, (30, 9)).astype("float32") / 4
    lengths = rng.integers(1, 10, 30)
    is_candidate = np.arange(9) < lengths[:, None]

    columns = compute_relative_columns("x", tf.constant(values), tf.constant(is_candidate))

    for index, length in enumerate(lengths):
        row = values[index, :length]
        expected = {
            "relative.x.log_rank": np.log(scipy.stats.rankdata(-row, "ordinal")),
            "relative.x.minus_mean": row - row.mean(),
            "relative.x.minus_max": row - row.max(),
        }
        for name, expected_values in expected.items():
            assert_allclose(columns[name][index, :length], expected_values, atol=1e-5)


def test_transforms_are_finite_and_increasing():
    probabilities = np.float32([0, 0.001, 0.3, 0.99, 1])
    logits = compute_logits(probabilities).numpy()
    assert np.isfinite(logits).all()
    assert_allclose(logits[1:-1], scipy.special.logit(probabilities[1:-1]), atol=1e-3)
    assert (np.diff(compute_signed_log(np.float32([-5, -1e-3, 0, 1e-6, 2, 1e9]))) > 0).all()
