"""The baselines' scores and auxiliary losses equal their equations."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax

from tests.helpers import BASELINES, build_model_inputs, create_tiny_model, generate_histories
from tests.layers.cases import randomize_weights
from tests.layers.reference import embed_fields
from tests.models import baseline_reference as reference
from tfreq import models
from tfreq.config import read_config
from tfreq.layers.ops.packing import Packing
from tfreq.models.baselines.fearec_block import compute_block_band
from tfreq.models.baselines.hstu_block import compute_elapsed_buckets
from tfreq.utils.ids import NUM_RESERVED_IDS, UNKNOWN
from tfreq.utils.time_delta_buckets import TIME_DELTA_ROW_COUNT

MAX_LENGTH = 12
LENGTHS = np.array([1, 2, 2, 4, 9, 14])


def create_random_model(model_class, **arguments):
    """Returns a tiny model with two blocks or layers and random weights."""
    for name in {"num_blocks", "num_layers"} & inspect.signature(model_class).parameters.keys():
        arguments[name] = 2
    model = create_tiny_model(model_class, max_length=MAX_LENGTH, **arguments)
    randomize_weights(model, np.random.default_rng(0))
    # DIN's moving variance must be positive.
    for weight in model.non_trainable_weights:
        weight.assign(np.abs(weight.numpy()))
    return model


@pytest.mark.parametrize(
    ("model_class", "arguments"),
    [
        *((model_class, {}) for model_class in BASELINES),
        (models.FEARec, {"lag_factor": 2.0}),
        (models.DIFF, {"fusion": "sum"}),
        (models.DIFF, {"fusion": "gate"}),
    ],
)
def test_padded_and_packed_logits_equal_reference(model_class, arguments):
    model = create_random_model(model_class, **arguments)
    # With one event, FEARec's lags tie in pairs, so a small top k would be ambiguous.
    lengths = np.maximum(LENGTHS, 2 if arguments else 1)
    inputs = build_model_inputs(model, generate_histories(lengths, 14))
    packing = Packing(np.minimum(lengths + 1, MAX_LENGTH) + model.num_extra_positions)
    packed_summary = model.encode(inputs, packing=packing)
    if isinstance(model, models.NextItemModel):
        expected = [reference.compute_next_item_logits(model, row[row > 0]) for row in inputs]
        packed_logits = np.array(packed_summary) @ np.array(model.embed_all_items()).T
    else:
        expected = [
            [reference.compute_click_logit(model, row[row[:, 0] > 0], item) for item in candidates]
            for row, candidates in zip(inputs["history"], inputs["candidates"], strict=True)
        ]
        packed_logits = model.score(packed_summary, model.embed_candidates(inputs))
    assert_allclose(model(inputs), expected, atol=1e-4)
    assert_allclose(packed_logits, expected, atol=1e-4)


def test_timed_hstu_equals_reference_at_every_position():
    model = create_random_model(models.HSTU, timed=True)
    history = generate_histories(LENGTHS, 14)
    buckets = np.random.default_rng(0).integers(
        NUM_RESERVED_IDS, TIME_DELTA_ROW_COUNT, history.shape
    ) * (history > 0)
    buckets[-1, -4] = UNKNOWN
    buckets[1, -1] = UNKNOWN
    inputs = {"history": history[..., None], "gaps": buckets}
    packing = Packing(np.minimum(LENGTHS + 1, MAX_LENGTH))
    padded_states = np.array(model.compute_states(inputs, training=False, packing=None))
    packed_states = np.array(model.compute_states(inputs, training=False, packing=packing))
    padded_users = np.array(model.encode(inputs))
    packed_users = np.array(model.encode(inputs, packing=packing))
    for row, length in enumerate(np.minimum(LENGTHS, MAX_LENGTH)):
        embeddings = embed_fields(model.items, inputs["history"][row, -length:])
        expected = reference.compute_hstu_states(model, embeddings, buckets[row, -length:])
        packed_indices = packing.newest_indices[row] - np.arange(length)[::-1]
        assert_allclose(padded_states[row, -length:], expected, atol=1e-4)
        assert_allclose(packed_states.reshape(-1, model.width)[packed_indices], expected, atol=1e-4)
        assert_allclose(padded_users[row], expected[-1], atol=1e-4)
        assert_allclose(packed_users[row], expected[-1], atol=1e-4)


def test_elapsed_buckets_stay_exact_when_prefix_sums_overflow():
    """The prefix sum passes 2**31 among the last deltas. Only spans from the first overflow."""
    delta_buckets = np.array([TIME_DELTA_ROW_COUNT - 1] * 42 + [3, 2, 4, 27, 27, 3, 3, 5], "int32")
    actual = np.array(compute_elapsed_buckets(delta_buckets[None]))[0]
    for i, j in zip(*np.tril_indices(len(delta_buckets)), strict=True):
        if j > 0:
            assert actual[i, j] == reference.compute_elapsed_bucket(delta_buckets[j : i + 1])


@pytest.mark.parametrize(
    ("band_ratio", "expected_bands"),
    [(0.6, [(10, 26), (0, 16)]), (0.3, [(13, 26), (0, 13)]), (0.6, [(0, 26)])],
)
def test_fearec_bands_descend_and_cover_all_bins(band_ratio, expected_bands):
    num_blocks = len(expected_bands)
    bands = [compute_block_band(index, num_blocks, 26, band_ratio) for index in range(num_blocks)]
    assert bands == expected_bands


@pytest.mark.parametrize("model_class", [models.DuoRec, models.FEARec])
def test_contrastive_loss_excludes_padding_rows(model_class):
    model = create_tiny_model(model_class, temperature=2.0)
    anchors, positives = np.random.default_rng(0).normal(size=(2, 4, 8)).astype("float32")
    mask = np.arange(4) > 0
    views = np.vstack([anchors[mask], positives[mask]])
    logits = views @ views.T / 2 - 1e9 * np.eye(6)
    info_nce = -log_softmax(logits, axis=1)[np.arange(6), (np.arange(6) + 3) % 6]
    expected = 0.1 * info_nce.mean()
    if model_class is models.FEARec:
        expected += 0.1 * np.abs(np.fft.rfft((anchors - positives)[mask], norm="ortho")).mean()
    losses = model.compute_contrastive_loss(anchors, positives, mask)
    assert np.mean(losses[1:]) == pytest.approx(expected, abs=1e-5)


def test_dien_auxiliary_loss_equals_reference():
    model = create_random_model(models.DIEN, auxiliary_weight=0.5)
    inputs = build_model_inputs(model, generate_histories([0, 1, 5], MAX_LENGTH))
    random_items = generate_histories([MAX_LENGTH] * 3, MAX_LENGTH, seed=1)
    inputs["other_items"] = build_model_inputs(model, random_items)["history"]
    positives = embed_fields(model.items, inputs["history"][2, -5:])
    negatives = embed_fields(model.items, inputs["other_items"][2, -5:])
    hidden = reference.apply_gru(model.extraction, positives)[:-1]
    positive_probabilities = expit(np.sum(hidden * positives[1:], axis=1))
    negative_probabilities = expit(np.sum(hidden * negatives[1:], axis=1))
    expected = 0.5 * np.mean(-np.log(positive_probabilities) - np.log(1 - negative_probabilities))
    assert_allclose(
        model.compute_auxiliary_loss(inputs, model.encode(inputs)), [0, 0, expected], atol=1e-5
    )


def test_diff_alignment_loss_equals_reference():
    model = create_random_model(models.DIFF, alignment_weight=2.0)
    inputs = build_model_inputs(model, generate_histories([0, 9], MAX_LENGTH))
    embeddings = embed_fields(model.items, inputs["history"][1, -9:])
    ids, attributes = np.split(embeddings, 2, axis=1)
    ids /= np.linalg.norm(ids, axis=1, keepdims=True)
    attributes /= np.linalg.norm(attributes, axis=1, keepdims=True)
    log_probabilities = log_softmax(ids @ attributes.T / 0.1, axis=1)
    log_probabilities += log_softmax(attributes @ ids.T / 0.1, axis=1)
    has_same_attributes = attributes @ attributes.T > 1 - 1e-6
    expected = -2 * np.sum(has_same_attributes * log_probabilities) / (MAX_LENGTH * 9)
    assert_allclose(model.compute_auxiliary_loss(inputs, None), [0, expected], rtol=1e-4)


def test_dice_statistics_exclude_padding():
    model = create_tiny_model(models.DIN)
    inputs = build_model_inputs(model, generate_histories([0, 2, 3], 6))
    model(inputs, training=True)
    hidden = []
    for row, candidates in zip(inputs["history"], inputs["candidates"], strict=True):
        behaviors = embed_fields(model.items, row[row[:, 0] > 0])
        for candidate in embed_fields(model.items, candidates):
            hidden.extend(reference.compute_din_hidden(model, behaviors, candidate))
    assert_allclose(model.attention.moving_mean, 0.1 * np.mean(hidden, axis=0), atol=1e-7)


def test_shared_model_name_resolves_by_task_of_config():
    next_item_config = read_config("beauty", values={"Run.model": "SASRec"})
    click_config = read_config("taobao", values={"Run.model": "SASRec"})
    assert next_item_config.model is models.SASRec
    assert click_config.model is models.SASRecClick
    assert "Run.model = 'sasrecclick'" in click_config.text
