"""HyTiFRec and FEDIN give the outputs of their training graph in every runtime."""

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss, roc_auc_score
from tensorflow_serving.apis import prediction_log_pb2

from tests.helpers import (
    PAPER_MODELS,
    evaluate_run,
    limit_signatures,
    read_metrics,
    run_python,
    write_csv,
)
from tests.serving.cases import (
    assert_outputs_close,
    build_request,
    build_single_request,
    train_exported_run,
)
from tests.serving.runtimes import (
    compile_c_program,
    run_c_api,
    run_onnx_session,
    run_saved_model,
)
from tfreq import TfreqError, export, predict
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.examples.item_tables import ItemTable
from tfreq.data.vocabulary import lookup_ids
from tfreq.serving import saved_model
from tfreq.serving.recommender import Recommender
from tfreq.workflows.evaluate import evaluate
from tfreq.workflows.finished_run import FinishedRun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=PAPER_MODELS, ids=lambda model_class: model_class.__name__)
def case(request, tmp_path_factory):
    return train_exported_run(request.param, tmp_path_factory.mktemp(request.param.__name__))


@pytest.fixture(scope="module")
def finished_run(case):
    directory = RunDirectory(case.run)
    return FinishedRun(directory, directory.load_model(), quiet=True)


@pytest.fixture(scope="module")
def run_evaluation(finished_run):
    return evaluate(finished_run)


@pytest.fixture(scope="module")
def training_outputs(case, run_evaluation):
    """The outputs of the training graph for the test rows, named as in a signature."""
    outputs = run_evaluation.outputs
    if case.is_click:
        clicked, bought = tf.unstack(tf.sigmoid(outputs["all_labels"]), axis=-1)
        return {"probabilities": clicked.numpy(), "probabilities_bought": bought.numpy()}
    item_ids = run_evaluation.evaluation.task.catalog.ids.to_numpy(zero_copy_only=False)
    return {"items": item_ids[outputs["items"][:, :10] - 2], "scores": outputs["scores"][:, :10]}


@pytest.fixture(scope="module")
def call_onnx(case, tmp_path_factory):
    """Runs a request on the run's one ONNX file, because a conversion takes many seconds.

    A next-item file holds `recommend`, whose options default to those of `serving_default` here.
    """
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    if case.is_click:
        case.model.export(path)
    else:
        flags = ["--run", case.run, "--format", "onnx", "--signature", "recommend", "--out", path]
        _, stderr = run_python("-m", "tfreq.export", *flags)
        assert stderr == ""
    session = onnxruntime.InferenceSession(path)

    def call_session(request):
        """Returns the outputs of the file for `request`."""
        row_count = len(request["history"])
        options = {"k": np.full(row_count, 10, "int32"), "exclude_seen": np.ones(row_count, bool)}
        options |= dict.fromkeys(["allow", "block"], np.empty((row_count, 0), object))
        return run_onnx_session(session, options | request)

    return call_session


def serialize_example(request, row):
    """Returns one `row` of `request` as a serialized `tf.Example`, without history padding."""
    example = tf.train.Example()
    history_length = np.sum(request["history"][row] != "")
    for name, rows in request.items():
        values = np.asarray(rows[row])
        if name in ("history", "action", "moods", "times"):
            values = values[:history_length]
        values = np.array([*map("|".join, values)]) if values.ndim == 2 else np.ravel(values)
        feature = example.features.feature[name]
        if values.dtype == "float32":
            feature.float_list.value.extend(values)
        elif values.dtype == "float64":
            feature.int64_list.value.extend(values.astype(int))
        else:
            feature.bytes_list.value.extend(value.encode() for value in values)
    return example.SerializeToString()


def test_python_matches_training(case, training_outputs):
    features = dict(case.request)
    history = features.pop("history")
    if case.is_click:
        outputs = case.model.rank_labels(history, **features)
        assert_allclose(case.model.rank(history, **features), outputs["probabilities"])
    else:
        items, scores = case.model.recommend(history, **features)
        outputs = {"items": items, "scores": scores}
    assert_outputs_close(outputs, training_outputs)


def test_c_api_matches_training(case, training_outputs, tmp_path):
    # Only one signature, because the C API optimizes the functions of all of them when it loads.
    with limit_signatures(case.full_signature):
        directory = case.model.export(tmp_path / "served")
    outputs = run_c_api(compile_c_program(tmp_path), directory, case.request, case.full_signature)
    assert_outputs_close(outputs, training_outputs)


def test_onnx_matches_training(case, call_onnx, training_outputs):
    assert_outputs_close(call_onnx(case.request), training_outputs)


def test_onnx_without_optional_inputs_matches_serving_default(case, call_onnx):
    required = {
        name: case.request[name] for name in case.session.signatures["serving_default"].inputs
    }
    expected = case.call_export("serving_default")
    assert_outputs_close(call_onnx(required), expected)
    assert_outputs_close(call_onnx(required | {"now": case.request["now"]}), expected)
    if case.is_click:
        with pytest.raises(Exception, match="impressions_needs_"):
            call_onnx(required | {"impressions": case.request["impressions"]})


def test_exports_sort_shuffled_events(case, call_onnx, training_outputs):
    prefixes = ("history", "action", "moods", "times")
    if case.is_click:
        prefixes = ("impression", "outcomes")
    order = np.random.default_rng(0).permutation(case.request["history"].shape[1])
    shuffled = {
        name: rows[:, order] if name.startswith(prefixes) else rows
        for name, rows in case.request.items()
    }
    assert_outputs_close(call_onnx(shuffled), training_outputs)
    assert_outputs_close(case.call_export(**shuffled), training_outputs)


def test_onnx_matches_saved_model_on_edge_cases(case, call_onnx):
    for overrides in (
        {},
        {"history": [[]]},
        {"history": [["new"] * 70], "candidates": [["i1", "", "x"] * 50]},
        {"history": [["i1", "", "x", "i2"] * 900], "times": [range(0, 36_000, 10)], "now": [1e5]},
        {"now": [2e9], "candidates": [[]]},
        {
            "impressions": [["i3", "", "x", "i2"] * 100],
            "outcomes": [[1, 0, 1, np.nan] * 100],
            "impression_times": [[np.nan, *range(399)]],
            "now": [500],
            "candidates": [["i3", "x", "y"]],
        },
    ):
        request = build_single_request(k=[10], exclude_seen=[True], **overrides)
        assert_outputs_close(call_onnx(request), case.call_export(**request))


def test_onnx_rejects_invalid_requests(case, call_onnx):
    with pytest.raises(Exception, match="needs_at_least_one_row"):
        call_onnx({name: rows[:0] for name, rows in build_single_request().items()})
    with pytest.raises(Exception, match="history_may_have_at_most"):
        call_onnx(build_single_request(history=[["i1"] * 10_001]))
    if not case.is_click:
        with pytest.raises(Exception, match="now_must_not_be_before"):
            call_onnx(case.request | {"now": case.request["now"] - 1e8})


def test_metrics_of_exported_outputs_equal_stored_metrics(case, run_evaluation):
    outputs = case.call_export()
    stored_metrics = read_metrics(case.run)["test"]
    if case.is_click:
        probabilities = outputs["probabilities"][:, 0]
        metrics = {
            "AUC": roc_auc_score(case.rows["label"], probabilities),
            "logloss": log_loss(case.rows["label"], probabilities),
            "bought_logloss": log_loss(case.rows["bought"], outputs["probabilities_bought"][:, 0]),
        }
    else:
        hits = outputs["items"] == case.rows[["item"]].to_numpy()
        metrics = {
            "HR@10": hits.sum(1).mean(),
            "NDCG@10": (hits / np.log2(np.arange(2, 12))).sum(1).mean(),
        }
    assert min(metrics.values()) > 0
    assert metrics == pytest.approx({name: stored_metrics[name] for name in metrics}, abs=1e-6)
    assert run_evaluation.compute_metrics() == pytest.approx(stored_metrics, abs=1e-6)


def test_recommend_applies_k_allow_and_block(case, call_onnx):
    candidates = [[*case.model.items, "", "new", "i1"]]
    request = build_single_request(candidates=candidates, k=[200])
    padded_ranking = list(case.call_export("recommend", **request)["items"][0])
    ranking = padded_ranking[: padded_ranking.index("")]
    assert padded_ranking == ranking + [""] * (200 - len(ranking))
    assert len(ranking) == len(set(ranking))
    assert ("new" in ranking) == case.is_click
    ranking = [item for item in ranking if item != "new"]
    assert set(case.model.items) <= set(ranking) <= set(case.log["item"])

    first, second, third, fourth = ranking[:4]
    for options, expected in [
        ({"block": [[second, "new"]]}, [first, third, fourth]),
        ({"allow": [[fourth, "", second, "other"]]}, [second, fourth, ""]),
        ({"allow": [["other"]]}, ["", "", ""]),
        ({"allow": [["i1", "i2", first]], "block": [[first]], "exclude_seen": [True]}, [""] * 3),
    ]:
        request = build_single_request(candidates=candidates, **options)
        assert case.call_export("recommend", **request)["items"].tolist() == [expected]
        if not case.is_click:  # test_values.py converts a click model's `recommend`.
            assert call_onnx(request)["items"].tolist() == [expected]

    two_rows = {name: np.concatenate([rows, rows]) for name, rows in build_single_request().items()}
    items = case.call_export("recommend", **two_rows | {"k": [1, 2]})["items"]
    assert (items != "").tolist() == [[True, False], [True, True]]


def test_scores_ignore_padding_and_old_events(case):
    def score_history(history):
        """Returns the top scores for one `history`."""
        request = build_single_request(history=[history])
        return case.call_export("recommend", **request)[case.score_name]

    newest = ["i1", "i2", "i3", "i4", "i5", "i6"]
    if not case.is_click:  # The reranker reads 1,000 events.
        newest = ["i7"] * (1000 - len(newest)) + newest
    longest = ["i9"] * (10_000 - len(newest)) + newest
    assert_allclose(score_history(longest), score_history(newest), atol=1e-5)
    assert_allclose(score_history(["", "i1", "", "i2", ""]), score_history(["i1", "i2"]), atol=1e-5)
    assert_allclose(score_history([]), score_history(["", ""]), atol=1e-5)
    for history in [], ["never seen", "é"]:
        assert np.abs(score_history(history)).max() < 100


def test_saved_model_rejects_oversized_requests(case):
    example = tf.train.Example()
    example.features.feature["history"].bytes_list.value.extend([b"i1"] * 500_000)
    with pytest.raises(tf.errors.InvalidArgumentError, match="history may have at most"):
        case.call_export("serving_examples", examples=[example.SerializeToString(), *[b""] * 1000])
    violations = [
        ({"history": [["i1"] * 10_001]}, "history may have at most 10,000"),
        ({"k": [2**30]}, "k must be from 1 to 1,000"),
        ({"k": [1, 1]}, "same number of rows"),
        ({"block": [["i1"] * 100_001]}, "block may have at most"),
    ]
    if case.is_click:
        violations.append(({"candidates": [["i1"] * 10_001]}, "candidates may"))
    for overrides, message in violations:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            case.call_export("recommend", **build_single_request(**overrides))


def test_new_item_gets_attributes_from_request_or_item_table(case, tmp_path, command):
    is_rare = ~case.log["item"].isin(case.model.items) & (case.log["tags"] != "")
    rare_row = case.log[is_rare].dropna().iloc[0]
    history_attributes = {
        "history_category": [[rare_row["category"]]],
        "history_tags": [[rare_row["tags"].split("|")]],
        "history_size": [[rare_row["size"]]],
    }
    missing_candidate_attributes = {
        "candidates_category": [[""] * 3],
        "candidates_tags": [[[""]] * 3],
        "candidates_size": [[np.nan] * 3],
    }
    # The reranker has statistics of the rare item too, so only the network is compared.
    signature = "serving_default" if case.is_click else "user_vector"
    output_name = "probabilities" if case.is_click else "vectors"
    expected = case.call_export(signature, **build_single_request(history=[[rare_row["item"]]]))
    request = build_single_request(history=[["new"]])
    without_attributes = case.call_export(signature, **request)
    assert not np.allclose(without_attributes[output_name], expected[output_name])

    outputs = case.call_export(
        "with_attributes", **request, **history_attributes, **missing_candidate_attributes
    )
    if case.is_click:
        assert_outputs_close(outputs, expected)
    else:
        vectors = case.model.user_vectors([["new"]], **history_attributes)
        assert_allclose(vectors, expected["vectors"], atol=1e-5)
        _, scores = case.model.recommend([["new"]], **history_attributes)
        assert_allclose(scores, outputs["scores"], atol=1e-5)

    item_table = pd.DataFrame([rare_row]).assign(item="new")[["item", "category", "tags", "size"]]
    table_path = write_csv(item_table, tmp_path / "items.csv")
    (tmp_path / "served/4").mkdir(parents=True)
    with limit_signatures(signature):
        command(export, "--run", case.run, "--out", tmp_path / "served", "--items", table_path)
    assert sorted(path.name for path in (tmp_path / "served").iterdir()) == ["4", "5"]
    refreshed = tf.saved_model.load(tmp_path / "served/5")
    assert_outputs_close(run_saved_model(refreshed, request, signature), expected)


def test_item_table_may_clear_or_lengthen_a_multi_valued_attribute(finished_run, tmp_path):
    table = pd.DataFrame({"item": ["i1", "i2"], "tags": ["", "t0|t1|t2|t3|t4"]})
    schema = finished_run.trained.schema
    item_table = ItemTable.read(
        schema, finished_run.source, write_csv(table, tmp_path / "tags.csv")
    )
    catalog = item_table.apply_to_schema(schema).catalog
    tags = catalog.attributes[lookup_ids(pa.array(["i1", "i2"]), catalog.ids), 1:-1]
    assert np.count_nonzero(tags, axis=1).tolist() == [0, 5]


def test_serialized_examples_match_full_signature(case):
    examples = [serialize_example(case.request, row) for row in range(len(case.rows))]
    assert_outputs_close(
        case.call_export("serving_examples", examples=examples), case.call_export()
    )
    outputs = case.call_export("serving_examples", examples=[b""])
    assert all(len(rows) == 1 for rows in outputs.values())


def test_exported_vectors_reproduce_similar_items_and_network_scores(case, finished_run):
    item_count = len(case.model.items)
    catalog = case.call_export("catalogue", index=np.arange(item_count + 1))
    assert catalog["items"].tolist() == [*case.model.items, ""]
    items = catalog["items"][:item_count]
    vectors = catalog["vectors"][:item_count]
    assert_allclose(case.model.item_vectors(items), vectors, atol=1e-6)
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = unit_vectors @ unit_vectors[0]
    neighbors = np.argsort(-cosines)[1:5]
    similar_items, similarities = case.model.similar_items(items[:1], k=4)
    assert similar_items[0].tolist() == items[neighbors].tolist()
    assert_allclose(similarities[0], cosines[neighbors], atol=1e-5)
    if not case.is_click:
        user_vector = case.call_export("user_vector", **build_single_request())["vectors"][0]
        network = Recommender(finished_run.trained.drop_reranker())
        _, scores = network.recommend([["i1", "i2"]], 3, exclude_seen=False)
        assert_allclose(scores[0], np.sort(vectors @ user_vector)[::-1][:3], atol=1e-5)


def test_every_signature_has_a_valid_warm_up_request(case):
    names = set()
    for record in tf.data.TFRecordDataset(str(case.export / saved_model.WARM_UP_PATH)):
        request = prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
        tensors = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        outputs = case.session.run_tensors(request.model_spec.signature_name, tensors)
        assert all(len(rows) == 1 for rows in outputs.values())
        names.add(request.model_spec.signature_name)
    assert names == set(case.session.signatures) - {"__saved_model_init_op"}


def test_failed_export_leaves_no_version(case, tmp_path, monkeypatch):
    def write_until_disk_is_full(service, signatures, directory):
        """Fails after it has created the version's directory."""
        directory.mkdir()
        raise OSError("No space left on device")

    monkeypatch.setattr(saved_model, "write", write_until_disk_is_full)
    with pytest.raises(TfreqError, match="No space left"):
        case.model.export(tmp_path)
    assert not list(tmp_path.iterdir())


def test_python_rejects_invalid_arguments(case):
    candidates = {"candidates": [["i1"]]} if case.is_click else {}
    invalid_calls = [
        (["i1"], {}, "needs a list"),
        ([["i1"]], {"k": 0}, "k must be"),
        ([["i1"]], {"color": ["red"]}, "no feature 'color'"),
        ([["i1"]], {"action": [["view", "buy"]]}, "one value for each id"),
        ([["i1"]], {"age": ["old"]}, "wrong value"),
        ([["i1"] * 10_001], {}, "refused: history may have at most"),
    ]
    if case.is_click:
        invalid_calls += [
            ([["i1"]], {"outcomes": [[1]]}, "`outcomes` needs `impressions`"),
            ([["i1"]], {"impressions": [["i1"]], "now": 5}, "`impressions` needs `outcomes`"),
        ]
    for histories, arguments, message in invalid_calls:
        with pytest.raises(TfreqError, match=message):
            case.model.recommend(histories, **candidates, **arguments)


def test_empty_requests_and_allow_lists_return_no_items(case):
    no_candidates = {"candidates": []} if case.is_click else {}
    assert len(case.model.recommend([], **no_candidates)[0]) == 0
    candidates = {"candidates": [["i1", "i2"]] * 3} if case.is_click else {}
    items, _ = case.model.recommend([[]] * 3, k=2, allow=[[], ["i2"], None], **candidates)
    assert (items != "").sum(axis=1).tolist() == [0, 1, 2]


def test_unknown_item_has_no_similar_items(case):
    assert case.model.similar_items(["typo"], k=2)[0].tolist() == [["", ""]]


def test_predict_matches_saved_model(case, tmp_path, command):
    log = case.log.sample(frac=1, random_state=0).replace({"user": {"u1": "=1+1"}})
    log_path = write_csv(log.drop(columns="category"), tmp_path / "log.csv")
    flags = ["--run", case.run, "--data", log_path, "--out", tmp_path / "out.csv"]
    command(predict, *flags, "--k", 3, "--now", 2_000_000_000)
    predictions = pd.read_csv(tmp_path / "out.csv")
    assert "'=1+1" in set(predictions["user"])

    next_rows = case.log.groupby("user").tail(1).assign(time=2e9, device="", words="")[2:]
    if case.is_click:
        next_rows = pd.concat([next_rows, next_rows[:1].assign(user="newcomer")])
    next_rows.index = [len(case.log)] * len(next_rows)
    expected = case.call_export(**build_request(case.log, next_rows, case.is_click))
    if not case.is_click:
        items = predictions.pivot(index="user", columns="rank", values="item")
        assert items.loc[next_rows["user"]].to_numpy().tolist() == expected["items"][:, :3].tolist()
        return

    assert predictions["item"].tolist() == log["item"].tolist()
    test_probabilities = predictions.set_index(log.index)["probability"][case.rows.index]
    assert_allclose(test_probabilities, case.call_export()["probabilities"][:, 0], atol=1e-4)
    candidates = next_rows.drop(columns=["label", "action", "moods", "bought", "slot"])
    candidates_path = write_csv(candidates, tmp_path / "candidates.csv")
    table = case.model.predict(log_path, candidates=candidates_path, now=2e9).to_pandas()
    assert_allclose(table["probability"], expected["probabilities"][:, 0], atol=1e-4)
    assert_allclose(table["probability_bought"], expected["probabilities_bought"][:, 0], atol=1e-4)


def test_evaluate_scores_only_new_rows_of_a_newer_log(case, capsys):
    new_rows = case.log[:200].assign(time=lambda rows: rows["time"] + 40 * 86_400)
    metrics = evaluate_run(case.run, pd.concat([case.log, new_rows]))
    assert "Samples: 200\n" in capsys.readouterr().err
    assert metrics.keys() == read_metrics(case.run)["test"].keys()


def test_histories_may_be_lists_arrays_tensors_or_ragged_tensors(case):
    histories = [["i1", "i2", "i3"], [], ["i4"]]
    padded_histories = [["i1", "i2", "i3"], [""] * 3, ["", "", "i4"]]
    actions = [["view", "buy", "view"], [], ["buy"]]

    def score_histories(convert, rows, **features):
        """Returns the top scores for `rows` in the container that `convert` creates."""
        candidates = {"candidates": convert([["i5", "i6"]] * 3)} if case.is_click else {}
        return case.model.recommend(convert(rows), 2, **candidates, **features)[1]

    expected = score_histories(list, histories)
    for convert in np.array, tf.constant, pd.DataFrame:
        assert_allclose(score_histories(convert, padded_histories), expected, atol=1e-6)
    with_features = score_histories(list, histories, action=actions, age=[20, 30, 60])
    assert not np.allclose(with_features, expected)
    for convert in tf.ragged.constant, pa.array, pd.Series:
        features = {"action": convert(actions), "age": tf.constant([20, 30, 60])}
        assert_allclose(score_histories(convert, histories, **features), with_features, atol=1e-6)
