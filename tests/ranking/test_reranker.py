"""The reranker's state, its training examples, and the checks of a user's own components."""

import io
import sys

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers import generate_click_log
from tfreq import TfreqError
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.features.components import get_class_name
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.ranking_feature import RankingFeature
from tfreq.features.statistics_snapshot import COUNT_SMOOTHING
from tfreq.features.user_history import UserHistory
from tfreq.ranking.candidate_pipeline import CandidateBatch, CandidatePipeline
from tfreq.ranking.example_sampling import sample_examples
from tfreq.ranking.ranking_mlp import create_initial_weights
from tfreq.ranking.reranker_spec import PRIMARY_FEATURE_NAMES, create_spec
from tfreq.ranking.reranker_state import FeatureState, RerankerState
from tfreq.retrieval.brute_force import Retriever
from tfreq.retrieval.generators import CandidateGenerator
from tfreq.tasks.next_item.settings import NextItem
from tfreq.tensors.constant_tables import create_constant_table
from tfreq.training.reranker_fitting import refresh_reranker
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING


class EventCount(RankingFeature):
    """The candidate's number of training events."""

    names = ("event_count",)

    def compute_item_tables(self, events):
        return {"counts": np.bincount(events.items, minlength=events.item_count)}

    def compute(self, request, candidates):
        return {"event_count": self.look_up("counts", candidates.items)}


class NextIndex(CandidateGenerator):
    """Proposes the item whose index follows that of the user's newest item."""

    item_index_tables = ("successors",)

    def compute_item_tables(self, events):
        successors = np.roll(np.arange(events.item_count), -1)
        successors[:NUM_RESERVED_IDS] = PADDING
        return {"successors": successors}

    def generate(self, request):
        return self.look_up("successors", request.history.items[:, :1])


def prepare_dataset(log):
    """Returns the next-item dataset of the pandas frame `log`."""
    return Data().prepare_training(load_log(Source(features=()), log), clicks_only=True)


def create_state(dataset, feature_classes=(), generator_classes=()):
    """Returns a reranker with an unfitted ranker, and with these classes of the user."""
    spec = create_spec(
        dataset.schema,
        feature_classes=list(map(get_class_name, feature_classes)),
        generator_classes=list(map(get_class_name, generator_classes)),
    )
    weights = create_initial_weights(np.zeros((1, 1, len(spec.feature_names))), seed=0)
    return RerankerState(FeatureState.compute(spec, ItemStatistics(dataset)), weights)


def reload_state(state):
    """Returns `state` after a round trip through an npz file without pickles."""
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **state.to_arrays())
    return RerankerState.from_arrays(np.load(io.BytesIO(file.getvalue())))


def compute_features(state, schema, history_items):
    """Returns one request's features, as `{feature name: {item index: value}}`."""
    embeddings = create_constant_table(
        np.ones((schema.catalog.num_ranked, 2), "float32"), "float32"
    )
    retriever = Retriever.from_table(schema.catalog, embeddings)
    candidates = CandidatePipeline(state.features, schema, retriever).run(
        user_embeddings=tf.ones([1, 2]),
        history=UserHistory.from_request(tf.constant([history_items]), times=None, now=None),
        k=tf.constant([10]),
        excluded=tf.zeros([0, 2], tf.int32),
    )
    items = candidates.items.numpy()[0].tolist()
    columns = zip(state.features.spec.feature_names, candidates.features.numpy()[0].T, strict=True)
    return {name: dict(zip(items, values, strict=True)) for name, values in columns}


@pytest.fixture(scope="module")
def dataset():
    return prepare_dataset(generate_click_log())


@pytest.fixture(scope="module")
def busy_dataset():
    """The log of `dataset`, with four times as many users."""
    log = generate_click_log()
    repeated_log = log.loc[log.index.repeat(4)]
    repeated_log["user"] += np.tile(list("abcd"), len(log))
    return prepare_dataset(repeated_log)


def test_refresh_rescales_decayed_popularity_but_not_total(dataset, busy_dataset):
    def sum_counts(state):
        """Returns the total and the three decayed counts, summed over all items."""
        log_counts = state.features.statistics.log_statistics[:, :4]
        return np.sum(np.exp(log_counts) - COUNT_SMOOTHING, axis=0)

    state = create_state(dataset)
    assert_allclose(sum_counts(create_state(busy_dataset)) / sum_counts(state), 4, rtol=0.05)
    for previous in state, state.drop_tables(), reload_state(state):
        refreshed = refresh_reranker(previous, ItemStatistics(busy_dataset))
        assert_allclose(sum_counts(refreshed) / sum_counts(state), [4, 1, 1, 1], rtol=0.05)


def test_sampled_examples_keep_targets_and_estimate_candidate_count():
    rng = np.random.default_rng(0)
    shape = (300, 500)
    candidates = CandidateBatch(
        items=np.broadcast_to(np.arange(500), shape),
        is_eligible=rng.random(shape) < 0.9,
        features=rng.normal(size=(*shape, len(PRIMARY_FEATURE_NAMES))),
    )
    targets = rng.integers(600, size=(300, 2))
    examples = sample_examples(candidates, PRIMARY_FEATURE_NAMES, targets, np.ones((300, 2)), rng)

    is_eligible = np.pad(candidates.is_eligible, [(0, 0), (0, 100)])
    target_counts = np.take_along_axis(is_eligible, targets, axis=1).sum(axis=1)
    assert_array_equal(examples.labels.sum(axis=1), target_counts[target_counts > 0])
    assert np.exp(examples.logit_offsets).sum(axis=1).mean() == pytest.approx(450, rel=0.02)


def test_stored_user_components_read_their_training_tables(dataset):
    state = reload_state(create_state(dataset, [EventCount], [NextIndex]))
    oov_index = dataset.schema.catalog.size + 3
    features = compute_features(state, dataset.schema, history_items=[oov_index, 7])

    counts = features["event_count"]
    assert counts.pop(oov_index) == 0
    assert counts == {item: dataset.popularity[item] for item in counts}
    is_proposed = features[f"proposed_by.{__name__}.NextIndex"]
    assert [item for item, flag in is_proposed.items() if flag] == [8]


def test_refresh_recomputes_user_tables(dataset, busy_dataset):
    state = create_state(dataset, [EventCount]).drop_tables()
    tables = refresh_reranker(state, ItemStatistics(busy_dataset)).features.item_tables
    assert_array_equal(tables[get_class_name(EventCount)]["counts"], busy_dataset.popularity)


def test_remapping_moves_rows_and_translates_item_indices(dataset):
    item_count = dataset.schema.catalog.size
    index_map = np.array([0, 1, *range(item_count, NUM_RESERVED_IDS, -1)])
    state = create_state(dataset, [EventCount], [NextIndex])
    tables = state.remap_items(index_map, item_count + 1).features.item_tables
    assert_array_equal(tables[get_class_name(EventCount)]["counts"][index_map], dataset.popularity)
    assert tables[get_class_name(NextIndex)]["successors"][index_map[7]] == index_map[8]


def test_loading_imports_only_trusted_modules(dataset, tmp_path, monkeypatch):
    (tmp_path / "shop_features.py").write_text(f"from {__name__} import EventCount\n")
    monkeypatch.syspath_prepend(tmp_path)
    state = create_state(dataset, ["shop_features.EventCount"])
    del sys.modules["shop_features"]

    with pytest.raises(TfreqError, match="set TFREQ_TRUSTED_MODULES=shop_features"):
        reload_state(state)
    assert "shop_features" not in sys.modules
    monkeypatch.setenv("TFREQ_TRUSTED_MODULES", "other_module, shop_features")
    assert reload_state(state).features.spec == state.features.spec
    del sys.modules["shop_features"]


@pytest.mark.parametrize(
    ("class_name", "message"),
    [
        ("EventCount", "with its module"),
        ("no_such_module.EventCount", "Cannot import no_such_module.EventCount"),
        (f"{__name__}.Missing", "has no class Missing"),
        (f"{__name__}.NextIndex", "must be a subclass of .*RankingFeature"),
        (f"{__name__}.function.<locals>.Local", "at the top of a module"),
    ],
)
def test_invalid_class_name_is_rejected(dataset, class_name, message):
    with pytest.raises(TfreqError, match=message):
        create_spec(dataset.schema, [class_name])


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("names", "event_count", "names must be a non-empty tuple"),
        ("names", ("is_repeat",), "Several ranking features have the name 'is_repeat'"),
        ("compute_item_tables", lambda self, events: {"counts": [1]}, "needs events.item_count"),
        (
            "compute_item_tables",
            lambda self, events: {"counts": np.full(events.item_count, np.nan)},
            "NaN or infinite",
        ),
        ("compute", lambda *_: {"event_count": tf.zeros([1])}, r"Expected \[B, C\]"),
        ("compute", lambda *_: {"renamed": tf.zeros([1, 1])}, "reads the feature 'event_count'"),
    ],
)
def test_invalid_feature_class_is_rejected(dataset, monkeypatch, attribute, value, message):
    monkeypatch.setattr(EventCount, attribute, value)
    with pytest.raises(TfreqError, match=message):
        compute_features(create_state(dataset, [EventCount]), dataset.schema, history_items=[7])


def test_user_components_require_reranker():
    with pytest.raises(TfreqError, match=r"NextItem\.memory is False"):
        NextItem(memory=False, ranking_features=["shop.Margin"])
