"""One user's top 100 of a million items and of ten million, and the latency of the funnel."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.funnel import large_catalog
from benchmarks.measurement import (
    WARM_UP_CALL_COUNT,
    call_in_subprocess,
    read_peak_memory_gb,
    run_json_command,
    summarize_latency,
)
from benchmarks.recording import Recorder
from benchmarks.serving import Predict, create_untrained_model, load_onnx_model, load_saved_model
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.retrieval.brute_force import build_item_embedding_table
from tfreq.retrieval.ivf_index import DEFAULT_RECALL, RECALL_CUTOFF
from tfreq.serving import onnx, saved_model
from tfreq.serving.funnel import FunnelService
from tfreq.serving.index_tuning import build_tuned_index
from tfreq.serving.recommender import Recommender
from tfreq.serving.serving_module import ServingModule
from tfreq.serving.signature import Servable
from tfreq.utils.console import Console

USER_COUNT = 300

# The ids of each user's top items.
type ItemLists = list[list[str]]


def send_requests(predict: Predict) -> tuple[ItemLists, dict[str, float]]:
    """Sends one request for each user. Returns the items, if responses have any, and latencies."""
    histories = large_catalog.get_histories(USER_COUNT)
    for history in histories[:WARM_UP_CALL_COUNT]:
        predict({"history": history[None]})
    item_lists = []
    durations = []
    for history in histories:
        start_time = time.perf_counter()
        response = predict({"history": history[None]})
        durations.append(time.perf_counter() - start_time)
        if "items" in response:
            item_lists.append(response["items"][0].astype(str).tolist())
    return item_lists, summarize_latency(durations)


def compute_recall(exact_items: ItemLists, retrieved_items: ItemLists) -> float:
    """Computes the fraction of the users' `exact_items` that are among their `retrieved_items`."""
    return float(np.mean(list(map(np.isin, exact_items, retrieved_items))))


def iterate_exports(
    create_module: Callable[..., Servable], signature_name: str = "serving_default"
) -> Iterator[tuple[str, Predict]]:
    """Exports one signature of `create_module(for_onnx=...)`, and yields it in each runtime."""
    with tempfile.TemporaryDirectory() as directory:
        module = create_module(for_onnx=False)
        path = Path(directory, "1")
        signature = module.build_signatures()[signature_name]
        saved_model.write(module, {signature_name: signature}, path)
        yield "SavedModel", load_saved_model(str(path), signature_name)
        onnx_path = onnx.export(create_module(for_onnx=True), f"{path}.onnx", signature_name)
        yield "ONNX", load_onnx_model(onnx_path)


def measure_faiss(python: str, network: TrainedModel, target_recall: float) -> dict[str, float]:
    """Measures FAISS on the vectors of `network`, in the interpreter `python`."""
    users = Recommender(network).user_vectors(large_catalog.get_histories(USER_COUNT))
    items = build_item_embedding_table(network.model, network.schema.catalog).numpy()
    script = Path(__file__).with_name("faiss_peer.py")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "vectors.npz")
        np.savez(path, users=users, items=items)
        return run_json_command([python, script, path, target_recall])


def record_million_items(recorder: Recorder, run: RunDirectory, faiss_python: str | None) -> None:
    """Records `search`: exact and approximate, without and with the reranker, and FAISS."""
    trained = run.load_model()
    network = trained.drop_reranker()
    index = build_tuned_index(trained, DEFAULT_RECALL, Console())
    approximate_recalls = []
    for suffix, model in {"": network, ", with the reranker": trained}.items():
        exact_items: ItemLists = []
        for search_kind, search_index in {"Exact": None, "Approximate": index}.items():
            create_module = functools.partial(
                ServingModule, model, k=RECALL_CUTOFF, index=search_index
            )
            for runtime, predict in iterate_exports(create_module):
                items, values = send_requests(predict)
                if not exact_items:
                    exact_items = items
                values["recall"] = compute_recall(exact_items, items)
                if search_kind == "Approximate":
                    approximate_recalls.append(values["recall"])
                case = {"request": search_kind + suffix, "runtime": runtime}
                recorder.record("search", case, values)
    for runtime, predict in iterate_exports(
        functools.partial(ServingModule, network), "user_vector"
    ):
        _, values = send_requests(predict)
        recorder.record("search", {"request": "User vector alone", "runtime": runtime}, values)
    if faiss_python:
        values = measure_faiss(faiss_python, network, round(approximate_recalls[0], 3))
        recorder.record("search", {"request": "Search alone", "runtime": "FAISS"}, values)


def export_expanded_model(run_path: str, directory: str) -> tuple[ItemLists, dict[str, float]]:
    """Exports a run with ten times its items. Returns exact search's items, and the cost."""
    trained = large_catalog.expand_catalog(RunDirectory(run_path).load_model(), factor=10)
    start_time = time.perf_counter()
    index = build_tuned_index(trained, DEFAULT_RECALL, Console(stderr=True))
    saved_model.export(ServingModule(trained, k=RECALL_CUTOFF, index=index), directory)
    values = {
        "export_seconds": time.perf_counter() - start_time,
        "export_peak_gb": read_peak_memory_gb(),
    }
    histories = large_catalog.get_histories(USER_COUNT)
    exact_items, _ = Recommender(trained).recommend(histories, RECALL_CUTOFF)
    return exact_items.tolist(), values


def serve_export(path: str) -> tuple[ItemLists, dict[str, float]]:
    """Loads and queries a SavedModel. Returns its items, latencies and the process's peak."""
    items, values = send_requests(load_saved_model(path))
    return items, values | {"serving_peak_gb": read_peak_memory_gb()}


def record_ten_million_items(recorder: Recorder, run: RunDirectory) -> None:
    """Records `search_ten_million`, with the export and the serving in separate processes."""
    with tempfile.TemporaryDirectory() as directory:
        exact_items, export_values = call_in_subprocess(
            export_expanded_model, run_path=run.path, directory=directory
        )
        items, serving_values = call_in_subprocess(serve_export, path=f"{directory}/1")
    values = {"recall": compute_recall(exact_items, items), **serving_values, **export_values}
    recorder.record("search_ten_million", {"runtime": "SavedModel"}, values)


def record_funnel_latency(recorder: Recorder, run: RunDirectory) -> None:
    """Records `funnel_latency`. The click model's random weights cost what trained ones do."""
    retriever = run.load_model()
    ranker = create_untrained_model("click", large_catalog.ITEM_COUNT)
    index = build_tuned_index(retriever, DEFAULT_RECALL, Console(quiet=True))
    create_module = functools.partial(FunnelService, retriever, ranker, index=index)
    for runtime, predict in iterate_exports(create_module):
        _, values = send_requests(predict)
        recorder.record("funnel_latency", {"runtime": runtime}, values)
