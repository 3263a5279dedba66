"""click.gin beside LightGBM on a log of impressions, under the protocol of `click_peer.py`.

A log is a CSV file with the columns user, item, time and label. Its other columns are features: of
the item if they never change for one, and otherwise of the request. This needs LightGBM.
"""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.special
import tensorflow as tf

import tfreq
from benchmarks import click_peer
from benchmarks.recording import Recorder, average_values, create_parser
from benchmarks.runs import add_set_option
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.evaluation.task_evaluation import ALL_SAMPLES
from tfreq.metrics.scores import compute_click_metrics
from tfreq.tensors.batch import Batch
from tfreq.training.prediction_runner import PredictionRunner
from tfreq.workflows.evaluate import evaluate
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.options import build_config

RECORDED_METRICS = ("AUC", "GAUC", "logloss", "ECE")
# The names of the baselines of metrics.json in the results.
BASELINE_NAMES = {
    "counters": "regression",
    "counters without the newest outcomes": "long_term_regression",
}
ABLATION_BATCH_SIZE = 512


def select_metrics(prefix: str, metrics: Mapping[str, Any]) -> dict[str, float]:
    """Returns those `RECORDED_METRICS` that `metrics` defines, under keys like `<prefix>_auc`."""
    return {
        f"{prefix}_{name.lower()}": metrics[name]
        for name in RECORDED_METRICS
        if metrics.get(name) is not None
    }


def declare_feature(rows: pd.DataFrame, column: str) -> dict[str, str]:
    """Returns the entry of `Source.features` for `column`, with its scope and kind inferred."""
    is_item_attribute = rows.groupby("item")[column].nunique().max() < 2
    kind = "numeric" if pd.api.types.is_float_dtype(rows[column]) else "categorical"
    return {"name": column, "scope": "item" if is_item_attribute else "request", "kind": kind}


def score_peer(rows: pd.DataFrame, feature_names: list[str], live: bool) -> dict[str, float]:
    """Trains LightGBM, and returns its test metrics."""
    test_rows = rows[rows["split"] == click_peer.TEST]
    logits = scipy.special.logit(click_peer.predict_test_clicks(rows, feature_names, live))
    users, _ = pd.factorize(test_rows["user"])
    metrics = compute_click_metrics(test_rows["label"].to_numpy(), logits, users)
    return select_metrics("lightgbm", metrics)


def remove_count_inputs(batch: Batch, _: np.ndarray) -> None:
    """Turns `batch` into requests that bring neither impressions nor live counts."""
    batch["inputs"]["counters"] = {"keys": batch["inputs"]["counters"]["keys"]}


def score_ablations(directory: RunDirectory) -> dict[str, float]:
    """Returns the test metrics of a run with one input, tower or step changed at a time."""
    run = FinishedRun(directory, directory.load_model(), quiet=True)
    tested = evaluate(run)
    samples = tested.samples
    model: Any = run.trained.model
    runner = PredictionRunner(
        tf.distribute.get_strategy(),
        tested.evaluation.task.create_predictor(None),
        model,
        samples,
        ABLATION_BATCH_SIZE,
    )
    sequence, dcn, recent_feedback = np.moveaxis(tested.outputs["tower_logits"], -1, 0)
    no_feedback = np.zeros_like(recent_feedback)
    base_logits = scipy.special.logit(model.counters.base_rates.numpy())
    logits_by_variant = {
        "without_impressions": runner.run(modify_batch=remove_count_inputs)["all_labels"],
        "without_dcn": model.blend_tower_logits([sequence, sequence, recent_feedback]),
        "dcn_only": model.blend_tower_logits([dcn, dcn, recent_feedback]),
        "without_recent_feedback": model.blend_tower_logits([sequence, dcn, no_feedback]),
        "full_recent_feedback": model.calibrate_logits(
            model.side_towers.blend(sequence, dcn, no_feedback) + recent_feedback
        ),
        "uncalibrated": model.side_towers.blend(sequence, dcn, recent_feedback) + base_logits,
    }
    scores: dict[str, float] = {}
    for variant, logits in logits_by_variant.items():
        click_logits = np.asarray(logits)[:, 0, 0]
        metrics = compute_click_metrics(samples.outcomes[:, 0], click_logits, samples.user)
        scores |= select_metrics(variant, metrics)
    return scores


def measure_seed(
    path: Path, seed: int, bindings: list[str], with_ablations: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """Trains one run. Returns its test metrics and seconds, and the scores of its ablations."""
    ablation_scores: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_path = Path(temporary_directory, "run")
        start_time = time.perf_counter()
        metrics = tfreq.fit(path, "click", run_path, seed=seed, bindings=bindings, quiet=True)
        seconds = time.perf_counter() - start_time
        if with_ablations:
            baseline_scores = metrics["baselines"][ALL_SAMPLES]["scores"]
            for baseline, prefix in BASELINE_NAMES.items():
                ablation_scores |= select_metrics(prefix, baseline_scores[baseline])
            ablation_scores |= select_metrics("full", metrics["test"])
            ablation_scores |= score_ablations(RunDirectory(run_path))
    test_metrics = {name: value for name, value in metrics["test"].items() if value is not None}
    return test_metrics | {"seconds": seconds, "epochs": metrics["epochs"]}, ablation_scores


def record_labels(
    recorder: Recorder, log_name: str, label_names: list[str], metrics: dict[str, float]
) -> None:
    """Records `impressions_labels`: a row for the click, and one for each auxiliary label."""
    prefixes = {"click": ""} | {name: f"{name}_" for name in label_names}
    for label, prefix in prefixes.items():
        values = {name.lower(): metrics.get(prefix + name) for name in RECORDED_METRICS}
        recorder.record("impressions_labels", {"log": log_name, "label": label}, values)


def main() -> None:
    """Records `impressions`, or `impressions_labels`, and the first seed's ablations."""
    parser = create_parser(__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add_set_option(parser)
    parser.add_argument("--labels", nargs="*", default=[], help="columns with auxiliary labels")
    parser.add_argument("--parts", action="store_true", help="also score without each part")
    parser.add_argument("--peers", action="store_true", help="also score LightGBM")
    arguments = parser.parse_args()
    rows = click_peer.read_impressions(arguments.log)
    excluded_columns = {*click_peer.NON_FEATURE_COLUMNS, *arguments.labels}
    feature_names = [column for column in rows.columns if column not in excluded_columns]
    features = [declare_feature(rows, column) for column in feature_names]
    features += [{"name": column, "scope": "label"} for column in arguments.labels]
    bindings = [f"Source.features = {features}", *arguments.bindings]
    config = build_config(arguments.log, "click", bindings=bindings)
    counts = config.get_values()["Click.counters"]

    recorder = Recorder(arguments.save)
    case = {"log": arguments.log.stem, "settings": "; ".join(arguments.bindings)}
    description = {"model": config.run.model, "counts": counts}
    seed_metrics: list[dict[str, float]] = []
    for seed in arguments.seeds:
        with_ablations = arguments.parts and not seed_metrics
        metrics, ablation_scores = measure_seed(arguments.log, seed, bindings, with_ablations)
        seed_metrics.append(metrics)
        if with_ablations:
            recorder.record("impressions_ablations", case, description | ablation_scores)
    metrics = average_values(seed_metrics)
    if arguments.labels:
        record_labels(recorder, arguments.log.stem, arguments.labels, metrics)
        return
    values = description | {"row_count": len(rows)} | select_metrics("tfreq", metrics)
    values |= {"seconds": metrics["seconds"], "epochs": metrics["epochs"]}
    if arguments.peers:
        values |= score_peer(rows, feature_names, live=counts == "live")
    recorder.record("impressions", case, values)


if __name__ == "__main__":
    main()
