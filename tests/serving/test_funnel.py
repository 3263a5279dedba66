"""A funnel of two runs with different items and features, in Python and in every export."""

import copy
import dataclasses
import functools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.special
import tensorflow as tf
from numpy.testing import assert_allclose

import tfreq
from tests.helpers import (
    ROOT,
    build_tiny_bindings,
    create_task_and_network,
    generate_feature_log,
    limit_signatures,
    read_metrics,
    skip_exports,
    write_csv,
)
from tests.serving.cases import assert_outputs_close, build_request
from tests.serving.runtimes import compile_c_program, run_c_api, run_onnx, run_saved_model
from tfreq import TfreqError, evaluate, export
from tfreq.artifacts.funnel_files import FunnelFit, get_fit_path, read_funnel_fit, write_funnel_fit
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config.settings import Run
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.data.log import Split
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.ranking.funnel_ranker import FunnelRanker
from tfreq.ranking.ranking_mlp import create_initial_weights
from tfreq.serving.signature_runner import SignatureRunner
from tfreq.utils.console import Console
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.fit_funnel import find_fitting_rows
from tfreq.workflows.funnel_requests import HeldOutRequests, exclude_rows, find_test_rows
from tfreq.workflows.options import build_config
from tfreq.workflows.retrieved_negatives import retrieve_negatives

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_xla")]

RETRIEVER_FEATURES = ("category", "tags", "age", "action")
RANKER_FEATURES = ("category", "device", "action", "price")
IMPRESSION_INPUTS = (
    "impressions",
    "outcomes",
    "impression_times",
    "impressions_device",
    "impressions_price",
)
OUTPUT_NAMES = ("items", "probabilities", "scores")
CANDIDATE_COUNT = 25
HISTORY_LENGTH = 16
# The linear ranker of the case's stored fit. It orders only the requests with impressions.
COEFFICIENTS = {
    "retrieval_score": 1.0,
    "click.probabilities.logit": 2.0,
    "relative.retrieval_score.log_rank": 0.5,
    "is_in_impressions": -0.5,
    "impression.count.half_life_1_day": 1.5,
    "retriever.is_repeat": 0.7,
    "is_retrieved": -1.0,
}


def store_linear_fit(retriever_directory, ranker_directory):
    """Stores a fit with `COEFFICIENTS`, so that the funnel of the two runs fits nothing."""
    features = np.zeros((1, 1, len(COEFFICIENTS)))
    weights = create_initial_weights(features, 0, list(COEFFICIENTS.values()))
    ranker = FunnelRanker(tuple(COEFFICIENTS), weights, ("has_impressions",), True, False)
    directories = map(RunDirectory, (retriever_directory, ranker_directory))
    fit = FunnelFit(ranker, TrainedRows(row_hashes=np.uint64([0])), ())
    write_funnel_fit(get_fit_path(*directories, CANDIDATE_COUNT), fit)


def compute_linear_scores(request, items, probabilities, scores):
    """Returns the scores of the ranker with `COEFFICIENTS`, from the outputs of both models."""
    is_retrieved = (np.arange(items.shape[1]) < CANDIDATE_COUNT) & (items != "")
    ranks = np.minimum(np.arange(items.shape[1]), is_retrieved.sum(axis=1, keepdims=True)) + 1
    is_match = items[:, :, None] == request["impressions"][:, None]
    age_days = (request["now"][:, None] - request["impression_times"]) / 86_400
    columns = [
        scores,
        scipy.special.logit(probabilities),
        np.log(ranks),
        is_match.any(axis=2),
        np.log1p(np.sum(is_match * 0.5 ** age_days[:, None], axis=2)),
        is_retrieved & np.array(list(map(np.isin, items, request["history"]))),
        is_retrieved,
    ]
    pairs = zip(COEFFICIENTS.values(), columns, strict=True)
    totals = sum(coefficient * column for coefficient, column in pairs)
    totals = np.where(request["impressions"][:, :1] != "", totals, 0)
    return np.where(items != "", totals, -np.inf)


class FunnelCase:
    """Two finished runs on one log, and a request for each click that both have held out."""

    def __init__(self, log, retriever_directory, ranker_directory):
        self.log = log
        self.retriever_directory = retriever_directory
        self.ranker_directory = ranker_directory
        self.run_arguments = ("--run", retriever_directory, "--rerank", ranker_directory)
        self.run_arguments += ("--num-candidates", CANDIDATE_COUNT)
        self.retriever = tfreq.load(retriever_directory)
        self.ranker = tfreq.load(ranker_directory)
        store_linear_fit(retriever_directory, ranker_directory)
        self.funnel = self.retriever.reranked_by(self.ranker, CANDIDATE_COUNT)
        self.clicks = log[log["label"] == 1]
        test_start_time = max(
            rows["time"].quantile(0.9, interpolation="higher") for rows in (log, self.clicks)
        )
        self.test_rows = self.clicks[self.clicks["time"] >= test_start_time]
        row_count = len(self.test_rows)
        self.request = build_request(log, self.test_rows, is_click=True)
        self.request["times"] = np.float64(
            [self.get_history_times(row) for row in self.test_rows.itertuples()]
        )
        for name in ("allow", "block", "only_category", "only_tags"):
            self.request[name] = np.full((row_count, 1), "", object)
        self.request["k"] = np.full(row_count, 5, "int32")
        self.request["num_candidates"] = np.full(row_count, CANDIDATE_COUNT, "int32")
        self.request["exclude_seen"] = np.full(row_count, self.retriever._trained.exclude_seen)

    def get_history_times(self, row):
        """Returns the times of the user's clicks before `row`, padded to `HISTORY_LENGTH`."""
        clicks = self.clicks
        times = clicks["time"][(clicks["user"] == row.user) & (clicks["time"] < row.time)]
        return np.pad(times, (0, HISTORY_LENGTH - len(times)))

    def append_impression_items(self, request, items, scores):
        """Returns the retriever's outputs, followed by the shown items that pass the filters."""
        categories = self.log.groupby("item")["category"].first()
        impression_items = np.full_like(request["impressions"], "")
        for index, impressions in enumerate(request["impressions"]):
            excluded = {"", *items[index], *request["block"][index]}
            if request["exclude_seen"][index]:
                excluded.update(request["history"][index])
            allowed_categories = set(request["only_category"][index]) - {""} or set(categories)
            row = [
                item
                for item in dict.fromkeys(impressions[::-1])
                if item not in excluded and categories[item] in allowed_categories
            ]
            impression_items[index, : len(row)] = row
        lowest_scores = np.where(items != "", scores, np.inf).min(axis=1, keepdims=True)
        impression_scores = np.broadcast_to(lowest_scores, impression_items.shape)
        return np.hstack([items, impression_items]), np.hstack([scores, impression_scores])

    def recommend_in_two_steps(self, request, k, by_click=False):
        """Returns the funnel's expected outputs, from separate calls of the two models."""
        retriever_inputs = select_inputs(request, "times", "age", "block", "only_category")
        items, scores = self.retriever.recommend(
            request["history"], CANDIDATE_COUNT, **retriever_inputs
        )
        if not by_click:
            items, scores = self.append_impression_items(request, items, scores)
        ranker_inputs = select_inputs(request, "device", *IMPRESSION_INPUTS)
        ranker_inputs["now"] = np.where(request["impressions"][:, 0] != "", request["now"], np.nan)
        probabilities = self.ranker.rank(request["history"], items, **ranker_inputs)
        final_scores = compute_linear_scores(request, items, probabilities, scores)
        order = np.argsort(-(probabilities if by_click else final_scores), kind="stable")[:, :k]
        outputs = zip(OUTPUT_NAMES, (items, probabilities, scores), strict=True)
        return {name: np.take_along_axis(values, order, 1) for name, values in outputs}


def select_inputs(request, *names):
    """Returns the inputs `names` of `request`, and those that both models read."""
    return {name: request[name] for name in ("now", "action", *names)}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    directory = tmp_path_factory.mktemp("funnel")
    log, features = generate_feature_log(labelled=True)
    log["bought"] = 0
    path = write_csv(log, directory / "log.csv")
    stages = [("hytifrec", RETRIEVER_FEATURES, 1), ("sumpooling", RANKER_FEATURES, 10)]
    for model_name, feature_names, min_count in stages:
        model_features = [feature for feature in features if feature["name"] in feature_names]
        bindings = build_tiny_bindings(
            model_name, f"Source.features = {model_features}", f"Data.min_count = {min_count}"
        )
        with skip_exports():
            tfreq.fit(path, "click", directory / model_name, bindings=bindings, quiet=True)
    return FunnelCase(log, directory / "hytifrec", directory / "sumpooling")


@pytest.fixture(scope="module")
def filtered_request(case):
    """The case's request, with blocked items and with a category filter in most rows."""
    row_count = len(case.test_rows)
    categories = [["c0", ""], ["", ""], ["c1", "c2"]] * row_count
    return case.request | {
        "block": np.array([["i1", "i2"]] * row_count, object),
        "only_category": np.array(categories[:row_count], object),
    }


@pytest.mark.parametrize("order", ["fitted", "click"])
def test_python_api_equals_separate_calls(case, filtered_request, order):
    assert set(case.retriever.items) != set(case.ranker.items)
    names = ("times", "age", "device", "block", "only_category", *IMPRESSION_INPUTS)
    inputs = select_inputs(filtered_request, *names)
    funnel = case.retriever.reranked_by(case.ranker, CANDIDATE_COUNT, order=order)
    outputs = funnel.recommend(filtered_request["history"], 5, **inputs)
    expected = case.recommend_in_two_steps(filtered_request, k=5, by_click=order == "click")
    assert_outputs_close(dict(zip(OUTPUT_NAMES, outputs, strict=True)), expected)


def test_onnx_equals_separate_calls(case, filtered_request, tmp_path, command):
    path = tmp_path / "funnel.onnx"
    command(export, *case.run_arguments, "--out", path, "--signature", "recommend_filtered")
    expected = case.recommend_in_two_steps(filtered_request, k=5)
    assert_outputs_close(run_onnx(path, filtered_request), expected)


def test_saved_model_equals_separate_calls_and_checks_limits(
    case, filtered_request, tmp_path, command
):
    options = ("--out", tmp_path / "export", "--k", 4)
    with limit_signatures("recommend_filtered", "with_impressions"):
        command(export, *case.run_arguments, *options)
    path = tmp_path / "export/1"
    program = compile_c_program(tmp_path)
    actual = run_c_api(program, path, filtered_request, "recommend_filtered")
    assert_outputs_close(actual, case.recommend_in_two_steps(filtered_request, k=5))

    loaded = tf.saved_model.load(path)
    no_impressions = {"impressions": np.full_like(case.request["impressions"], "")}
    for request in (case.request, case.request | no_impressions):
        actual = run_saved_model(loaded, request, "with_impressions")
        assert_outputs_close(actual, case.recommend_in_two_steps(request, k=4))

    two_rows = {name: values[:2] for name, values in filtered_request.items()}
    two_rows |= {"k": [1, 3], "num_candidates": [9, 2]}
    items = run_saved_model(loaded, two_rows, "recommend_filtered")["items"]
    assert (items != "").sum(axis=1).tolist() == [1, 3]

    many_rows = {name: np.repeat(values[:1], 101, 0) for name, values in filtered_request.items()}
    for count, message in ((1000, "100,000 candidates in all"), (0, "num_candidates must be")):
        many_rows["num_candidates"] = [count] * 101
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            run_saved_model(loaded, many_rows, "recommend_filtered")


def test_metrics_match_recommendations_for_held_out_clicks(case, command):
    output = command(evaluate, *case.run_arguments)
    metrics = json.loads(output)
    response = case.recommend_in_two_steps(case.request, k=CANDIDATE_COUNT)
    hits = response["items"] == case.test_rows[["item"]].to_numpy()
    retrieved = case.recommend_in_two_steps(case.request, k=CANDIDATE_COUNT, by_click=True)
    retrieval_hits = retrieved["items"] == case.test_rows[["item"]].to_numpy()
    retrieval_hits = np.take_along_axis(retrieval_hits, np.argsort(-retrieved["scores"]), 1)
    assert 0 < metrics["recall"] == pytest.approx(hits.any(axis=1).mean())
    for name, ordered_hits in (("NDCG@10", hits), ("retrieval_NDCG@10", retrieval_hits)):
        gains = ordered_hits[:, :10] / np.log2(np.arange(2, 12))
        assert metrics[name] == pytest.approx(gains.sum(axis=1).mean())


def test_evaluation_rejects_log_without_held_out_clicks(case):
    old_rows = case.log[case.log["time"] < case.log["time"].median()]
    with pytest.raises(TfreqError, match="Only 0 clicks of the log are held out from both"):
        case.funnel.evaluate(old_rows, quiet=True)


def open_runs(case):
    """Returns the retriever's and the click model's `FinishedRun`."""
    models = (case.retriever, case.ranker)
    return [FinishedRun(model._directory, model._trained, quiet=True) for model in models]


def test_funnel_is_fitted_once_and_waits_for_a_log(case, tmp_path, monkeypatch):
    directory = shutil.copytree(case.retriever_directory, tmp_path / "run")
    shutil.rmtree(directory / "funnels")
    config_path = directory / "config.gin"
    config_path.write_text(config_path.read_text().replace("log.csv", "moved.csv"))
    retriever = tfreq.load(directory)
    funnel = retriever.reranked_by(case.ranker, CANDIDATE_COUNT)
    histories = case.request["history"]

    with pytest.warns(UserWarning, match=r"next-item model's order.*moved\.csv.*with `data`"):
        items, probabilities, _ = funnel.recommend(histories, 5)
    assert items.tolist() == retriever.recommend(histories, 5)[0].tolist()
    assert_allclose(probabilities, case.ranker.rank(histories, items), atol=1e-5)
    assert not (directory / "funnels").exists()

    monkeypatch.setattr("tfreq.training.ranker_training.MAX_STEP_COUNT", 20)
    (metrics,) = funnel.evaluate(case.log, quiet=True).to_pylist()
    (path,) = (directory / "funnels").iterdir()
    fit = read_funnel_fit(str(path))
    assert fit.rows.end_time < case.test_rows["time"].min()
    assert len(fit.summary) == 2
    assert metrics["delta"] >= -metrics["delta_margin"]

    monkeypatch.delattr("tfreq.workflows.fit_funnel.fit_funnel")
    reopened = retriever.reranked_by(case.ranker, CANDIDATE_COUNT)
    assert reopened._get_fit(quiet=True).summary == fit.summary


def test_fitting_rows_are_neither_trained_nor_tested_on(case):
    retriever, ranker = open_runs(case)
    end_time = case.log["time"].max()
    new_rows = case.clicks[:200].assign(time=end_time + 1 + np.arange(200))
    trained_until = max(run.trained.rows.end_time for run in (retriever, ranker))

    def find_times(*tables):
        """Returns the times of the rows to fit on, and of the test rows, in the joined tables."""
        log = load_log(Source(), pd.concat(tables).drop(columns="bought"))
        rows = find_fitting_rows(log, retriever, ranker)
        fitted_rows = HeldOutRequests(rows, 10_000).record_rows()
        test_rows = exclude_rows(find_test_rows(log, retriever, ranker), fitted_rows)
        return log.rows["time"][rows.mask], log.rows["time"][test_rows.mask]

    times, test_times = find_times(case.log)
    assert trained_until < times.min() < times.max() < test_times.min()
    assert find_times(case.log, new_rows)[0].tolist() == times.tolist()

    ranker.trained = dataclasses.replace(ranker.trained, rows=TrainedRows(end_time, None, end_time))
    with pytest.raises(TfreqError, match="Only 0 validation clicks"):
        find_times(case.log)
    times, test_times = find_times(case.log, new_rows)
    assert len(times) == len(test_times) == 100
    assert end_time < times.min() < times.max() < test_times.min()


def test_moved_requests_have_no_later_impressions(case):
    retriever, ranker = open_runs(case)
    retriever.config = retriever.config.override_settings({"NextItem.horizon": "30d"})
    log = load_log(Source(), case.log.drop(columns="bought"))

    samples = HeldOutRequests(find_test_rows(log, retriever, ranker), 10_000).samples

    assert (samples.request_time < samples.time).any()
    is_earlier = log.rows["time"] < samples.request_time[:, None]
    expected_counts = np.sum(is_earlier & (log.rows["user"] == samples.user[:, None]), axis=1)
    assert np.diff(samples.impression_range)[:, 0].tolist() == expected_counts.tolist()


def test_only_a_funnel_of_released_runs_keeps_the_click_order(case):
    retriever = tfreq.load(ROOT / "tests/runs/stored/v5-next_item")
    released_ranker = tfreq.load(ROOT / "tests/runs/stored/v5-click")
    assert retriever.reranked_by(released_ranker)._order == "click"
    assert retriever.reranked_by(case.ranker)._order == "fitted"
    with pytest.raises(TfreqError, match="'fitted' or 'click', not 'best'"):
        retriever.reranked_by(released_ranker, order="best")


def test_few_rows_newer_than_ranker_log_do_not_replace_its_test_rows(case):
    new_rows = case.log[:2].assign(time=2e9, label=1)
    table = pd.concat([case.log, new_rows]).drop(columns="bought")
    log = load_log(Source(), table, keep_all_rows=True)
    retriever, ranker = open_runs(case)
    trained_rows = dataclasses.replace(retriever.trained.rows, log_end_time=2e9)
    retriever.trained = dataclasses.replace(retriever.trained, rows=trained_rows)
    assert find_test_rows(log, retriever, ranker).mask.sum() >= len(case.test_rows)


def test_stages_must_be_retriever_then_ranker(case):
    with pytest.raises(TfreqError, match="first stage must be a next-item run"):
        case.ranker.reranked_by(case.ranker)
    with pytest.raises(TfreqError, match="must be a click run"):
        case.retriever.reranked_by(case.retriever_directory)


def export_in_memory(model, monkeypatch, **options):
    """Returns a copy of `model` that serves what `model.export(**options)` would write."""
    monkeypatch.setattr("tfreq.serving.saved_model.export", lambda service, _: service)
    exported = copy.copy(model)
    for name, attribute in vars(SignatureRunner).items():
        if isinstance(attribute, functools.cached_property):
            vars(exported).pop(name, None)
    exported._servable = model.export("unused", **options)
    return exported


def test_item_table_withdraws_items_and_adds_filter_values(case, monkeypatch, capsys):
    history = [["i1", "i2", "unlisted"]]
    items, scores = case.retriever.recommend(history, 120, exclude_seen=False)
    original_scores = dict(zip(items[0], scores[0], strict=True))
    table = pd.DataFrame({"item": [item for item in case.retriever.items if item != "i1"][:40]})
    table["category"] = ["sale"] * 3 + ["c0"] * 37

    retriever = export_in_memory(
        case.retriever, monkeypatch, items=table[["item"]], withdraw_unlisted=True
    )
    items, scores = retriever.recommend(history, 120, exclude_seen=False)
    assert set(items[0]) == {*table["item"], ""}
    assert_allclose(scores[0, :40], [original_scores[item] for item in items[0, :40]], atol=1e-5)
    assert "withdraws 60 items" in capsys.readouterr().out

    funnel = export_in_memory(case.funnel, monkeypatch, items=table, withdraw_unlisted=True)
    categories = [["sale", "nonsense"], [], None]
    items, _, _ = funnel.recommend(history * 3, 5, exclude_seen=False, only_category=categories)
    assert set(items[0]) == {*table["item"][:3], ""}
    assert set(items[1]) == {""}
    assert set(items[2]) <= set(table["item"])


def test_item_table_must_keep_one_item(case):
    with pytest.raises(TfreqError, match="all would be withdrawn"):
        case.retriever.export("unused", items=pd.DataFrame({"item": ["x"]}), withdraw_unlisted=True)


def test_items_must_pass_filters_on_all_attributes(case):
    catalog = case.log.drop_duplicates("item").set_index("item")
    passes = catalog["category"].isin(["c0", "c1"]) & catalog["tags"].str.contains("t3|t4")
    expected = set(catalog.index[passes]) & set(case.retriever.items)
    assert expected
    filters = {"only_category": [["c0", "c1"]], "only_tags": [["t3", "t4"]]}
    items, _ = case.retriever.recommend([["i1", "i70", "new"]], 50, exclude_seen=False, **filters)
    assert set(items[0]) - {""} == expected

    candidates = [["i1", "i70", "new"]]
    items, _ = case.ranker.recommend([[]], 3, candidates=candidates, only_category=[["c0"]])
    assert items.tolist() == [["i1", "", ""]]


def test_newer_log_refreshes_popularity_and_snapshot(case, monkeypatch):
    end_time = case.log["time"].max()
    new_rows = case.log[:300].assign(item="fad", label=1, time=end_time + 1 + np.arange(300))
    log = pd.concat([case.log, new_rows])

    service = export_in_memory(case.funnel, monkeypatch, data=log)._servable

    ranker = service.ranking_stage
    assert ranker.trained_until == end_time + 300
    item_indices = ranker.lookup_items(tf.constant(["fad", "i1"]))
    all_time_counts = ranker.model.counters.tables[0].numpy()[item_indices, -1]
    labels = log[log["item"] == "i1"]["label"]
    assert all_time_counts.tolist() == [[300, 300], [len(labels), labels.sum()]]
    assert case.ranker.model.counters.tables[0].numpy()[:, -1, 0].sum() < len(case.log)
    items, _ = export_in_memory(case.retriever, monkeypatch, data=log).recommend([[]], 120)
    assert "fad" in items


def test_refresh_rejects_older_log(case):
    old_rows = case.log[case.log["time"] < case.log["time"].median()]
    with pytest.raises(TfreqError, match="has no row as new"):
        case.ranker.export("unused", data=old_rows)


def test_retrieved_negatives_exclude_target_and_future_items(case, tmp_path):
    table = case.clicks[["user", "item", "time"]]
    config = build_config(table, "click", bindings=build_tiny_bindings("sumpooling"))
    log = load_log(config.source, table)
    task, _ = create_task_and_network(config, tmp_path / "unused", log)
    settings = Run(negatives_from=str(case.retriever_directory))

    pools = retrieve_negatives(task, log, settings, Console(quiet=True))

    samples = task.splits[Split.TRAIN]
    sample_indices, pool_indices = np.nonzero(pools)
    assert len(sample_indices) > 10 * len(samples)
    assert (pools != samples.target[:, None]).all()
    negatives = task.catalog.get_raw_ids(pools[sample_indices, pool_indices]).to_pylist()
    first_times = table.groupby("item")["time"].min()[negatives].to_numpy()
    assert (first_times < task.dataset.events.times[samples.end[sample_indices]]).all()


def fit_with_retrieved_negatives(case, table, output_directory, **options):
    """Trains a tiny click model on `table`, with negatives from the case's retriever."""
    with skip_exports():
        tfreq.fit(
            table,
            "click",
            output_directory,
            bindings=build_tiny_bindings("sumpooling"),
            negatives_from=case.retriever_directory,
            quiet=True,
            **options,
        )


def test_click_model_trains_and_refits_with_retrieved_negatives(case, tmp_path):
    fit_with_retrieved_negatives(case, case.clicks[["user", "item", "time"]], tmp_path, refit=True)
    assert read_metrics(tmp_path)["test"]["AUC"] > 0.5


def test_retrieved_negatives_reject_leaking_or_labeled_log(case, tmp_path):
    table = case.clicks[["user", "item", "time"]]
    old_rows = table[table["time"] < table["time"].median()]
    with pytest.raises(TfreqError, match="would reveal them"):
        fit_with_retrieved_negatives(case, old_rows, tmp_path)
    with pytest.raises(TfreqError, match="clicks alone"):
        fit_with_retrieved_negatives(case, case.log, tmp_path)
