"""IVF search against NumPy's exact search, on clustered embeddings."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.helpers import TINY_MODELS, limit_signatures
from tests.serving.runtimes import run_onnx, run_saved_model
from tfreq import TfreqError
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.data.examples.catalog import Catalog
from tfreq.data.examples.feature_encoders import FeatureEncoder
from tfreq.data.examples.item_tables import ItemAvailability
from tfreq.data.examples.schema import Schema
from tfreq.data.features import Feature
from tfreq.models import HyTiFRec
from tfreq.models.construction import construct_model
from tfreq.retrieval.ivf_clustering import build_inverted_lists
from tfreq.serving import onnx, saved_model
from tfreq.serving.index_tuning import build_tuned_index
from tfreq.serving.recommender import Recommender
from tfreq.serving.serving_module import ServingModule
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.utils.console import Console
from tfreq.utils.ids import NUM_RESERVED_IDS, PADDING, UNKNOWN

ITEM_COUNT = 80_000
ITEM_IDS = np.arange(ITEM_COUNT)
COLOR_NAMES = ["red", "blue", "rare"]
COLOR_INDICES = np.where(ITEM_IDS % 4000 == 7, 2, ITEM_IDS % 2)
IS_WITHDRAWN = ITEM_IDS % 10 == 3
HISTORIES = np.random.default_rng(1).integers(ITEM_COUNT, size=(60, 1)).astype(str)


def create_untrained_model(embeddings):
    """Returns a next-item model with these id `embeddings`, colors and withdrawn items."""
    attributes = np.int32([PADDING, UNKNOWN, *COLOR_INDICES + NUM_RESERVED_IDS])[:, None]
    catalog = Catalog(pa.array(ITEM_IDS).cast(pa.string()), ITEM_COUNT, attributes)
    schema = Schema(catalog, (FeatureEncoder(Feature("color", "item"), pa.array(COLOR_NAMES)),))
    arguments = NextItemTask.get_size_arguments(schema) | TINY_MODELS["hytifrec"]
    arguments["width"] = embeddings.shape[1]
    network = construct_model(lambda **options: HyTiFRec(**arguments | options), 0, "float32")
    network.items.tables[0].embeddings.assign(np.pad(embeddings, [(NUM_RESERVED_IDS, 0), (0, 0)]))
    availability = ItemAvailability(schema, np.append([False, False], ~IS_WITHDRAWN))
    return TrainedModel(NextItemTask, network, schema, exclude_seen=True, availability=availability)


@pytest.fixture(scope="module")
def trained():
    rng = np.random.default_rng(0)
    cluster_centers = rng.normal(size=(200, 8))
    noise = rng.normal(0, 0.1, (ITEM_COUNT, 8))
    return create_untrained_model(cluster_centers[ITEM_IDS // 400] + noise)


@pytest.fixture(scope="module")
def index(trained):
    return build_tuned_index(trained, 0.96, Console(quiet=True))


@pytest.fixture(scope="module")
def recommender(trained, index):
    return Recommender(trained, index)


@pytest.fixture(scope="module")
def exact_scores(recommender):
    """The scores `[histories, items]` of all items, with minus infinity for withdrawn ones."""
    scores = recommender.user_vectors(HISTORIES) @ recommender.item_vectors(ITEM_IDS.astype(str)).T
    return np.where(IS_WITHDRAWN, -np.inf, scores)


def compute_recall(items, scores):
    """Returns the fraction of each row's top `scores` whose items are among that row's `items`."""
    k = items.shape[1]
    top_items = np.argpartition(-scores, k)[:, :k]
    return np.mean(list(map(np.isin, top_items, items.astype(int))))


def test_reported_recall_holds_for_other_users_and_scores_are_exact(
    index, recommender, exact_scores
):
    items, scores = recommender.recommend(HISTORIES, 100, exclude_seen=False)
    assert index.scan_budget < ITEM_COUNT / 10
    assert 0.94 < index.recall < 1
    assert compute_recall(items, exact_scores) == pytest.approx(index.recall, abs=0.03)
    assert_allclose(scores, np.take_along_axis(exact_scores, items.astype(int), 1), atol=1e-4)
    single_row_items, _ = recommender.recommend(HISTORIES[7:8], 100, exclude_seen=False)
    assert single_row_items.tolist() == items[7:8].tolist()
    assert len(recommender.recommend([], 5)[0]) == 0


def test_long_block_list_still_gives_k_results(recommender, exact_scores):
    scores = exact_scores[:5].copy()
    blocked_items = np.argsort(-scores)[:, :9000]
    np.put_along_axis(scores, blocked_items, -np.inf, axis=1)
    items, _ = recommender.recommend(HISTORIES[:5], 50, block=blocked_items, exclude_seen=False)
    assert compute_recall(items, scores) > 0.85
    assert np.isfinite(np.take_along_axis(scores, items.astype(int), 1)).all()


@pytest.mark.parametrize(("color", "k", "min_recall"), [("blue", 50, 0.94), ("rare", 20, 1)])
def test_attribute_filter_still_gives_k_results(recommender, exact_scores, color, k, min_recall):
    has_color = np.equal(COLOR_INDICES, COLOR_NAMES.index(color))
    only_color = [[color]] * len(HISTORIES)
    items, _ = recommender.recommend(HISTORIES, k, only_color=only_color, exclude_seen=False)
    assert has_color[items.astype(int)].all()
    assert compute_recall(items, np.where(has_color, exact_scores, -np.inf)) >= min_recall


def test_allow_list_is_scored_completely(recommender):
    allow = [[5, 70_000, 5, 13, "new"], None, [], [5, 6]]
    only_color = [None, None, None, ["red"]]
    items, _ = recommender.recommend(HISTORIES[:4], 3, allow=allow, only_color=only_color)
    assert [set(row) - {""} for row in items[[0, 2, 3]]] == [{"5", "70000"}, set(), {"6"}]
    assert all(items[1])


def test_more_lists_are_probed_until_k_items_are_found(trained, index):
    sparse_lists = index.items * (np.arange(index.items.shape[1]) % 8 == 0)
    sparse_index = dataclasses.replace(index, items=sparse_lists, scan_budget=1)
    items, _ = Recommender(trained, sparse_index).recommend(HISTORIES, 100)
    assert items.all()


@pytest.mark.parametrize(("max_float32_size", "dtype"), [(10**6, tf.float32), (1000, tf.float16)])
def test_very_large_embedding_table_is_stored_once(
    trained, index, recommender, max_float32_size, dtype, tmp_path, monkeypatch
):
    monkeypatch.setattr("tfreq.serving.serving_module.MAX_STORED_VECTOR_VALUES", 1000)
    monkeypatch.setattr("tfreq.serving.serving_module.MAX_FULL_PRECISION_VALUES", max_float32_size)
    with limit_signatures("serving_default", "similar_items"):
        export_path = saved_model.export(ServingModule(trained, index=index), str(tmp_path))
    loaded = tf.saved_model.load(export_path)
    table_shape = (ITEM_COUNT + NUM_RESERVED_IDS, 8)
    assert [table.dtype for table in loaded.variables_read if table.shape == table_shape] == [dtype]
    response = run_saved_model(loaded, {"history": HISTORIES})
    assert_allclose(response["scores"], recommender.recommend(HISTORIES)[1], rtol=2e-3)
    response = run_saved_model(loaded, {"items": ["5"], "k": [3]}, "similar_items")
    assert_allclose(response["scores"], recommender.similar_items(["5"], 3)[1], rtol=2e-3)


@pytest.mark.slow
def test_onnx_matches_python_and_no_loop_copies_a_table(trained, index, recommender, tmp_path):
    import onnx as onnx_library

    service = ServingModule(trained, for_onnx=True, index=index)
    path = onnx.export(service, str(tmp_path / "model.onnx"), "recommend_filtered")
    filters = {
        "allow": [[""], [""], ["5"], [""]],
        "block": [[""], [""], [""], ["7"]],
        "only_color": [[""], ["red"], [""], ["rare"]],
    }
    request = {name: np.array(values, object) for name, values in filters.items()}
    request["history"] = HISTORIES[:4].astype(object)
    request["k"] = np.full(4, 30, "int32")
    request["exclude_seen"] = np.ones(4, bool)
    response = run_onnx(path, request)
    items, scores = recommender.recommend(HISTORIES[:4], 30, **filters)
    assert response["items"].tolist() == items.tolist()
    assert_allclose(response["scores"], scores, atol=1e-4)
    loops = [node for node in onnx_library.load(path).graph.node if node.op_type == "Loop"]
    assert loops
    assert not [name for loop in loops for name in loop.input if name.startswith("table__")]


def test_search_stays_exact_for_unclustered_embeddings(capsys):
    rng = np.random.default_rng(0)
    trained = create_untrained_model(rng.normal(size=(ITEM_COUNT, 32)))
    trained = dataclasses.replace(trained, query_embeddings=np.float32(rng.normal(size=(128, 32))))
    assert build_tuned_index(trained, 0.96, Console()) is None
    assert "The search is exact" in capsys.readouterr().out


def test_recall_of_one_keeps_exact_search_and_percentage_is_rejected(trained):
    assert build_tuned_index(trained, 1, Console()) is None
    with pytest.raises(TfreqError, match=r"from 0\.5 to 1, not 95"):
        build_tuned_index(trained, 95, Console())


@pytest.mark.parametrize("item_count", [1, 7, 3000])
def test_each_item_is_in_one_list_despite_duplicate_embeddings(item_count, monkeypatch):
    monkeypatch.setattr("tfreq.retrieval.ivf_clustering.SAMPLE_SIZE", 100)
    embeddings = np.float32(
        np.random.default_rng(0).integers(2, size=(item_count + NUM_RESERVED_IDS, 3))
    )
    items = np.arange(NUM_RESERVED_IDS, item_count + NUM_RESERVED_IDS, dtype="int32")
    lists = build_inverted_lists(embeddings.__getitem__, items, queries=np.eye(3, dtype="float32"))
    assert np.sort(lists.items[lists.items > PADDING]).tolist() == items.tolist()
    assert np.isfinite(lists.centroids).all()
