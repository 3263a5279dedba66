"""Compares several models or settings, each with several seeds, on one dataset."""

import gc
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Unpack

import numpy as np
import pyarrow as pa

from tfreq.artifacts import migrations
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.artifacts.trained_model import TrainedModel
from tfreq.config import Config
from tfreq.config.settings import DATA_PATH_KEYS
from tfreq.data.inputs import HISTORY
from tfreq.errors import TfreqError
from tfreq.evaluation.comparison import VariantResult, build_comparison_table, format_comparison
from tfreq.metrics.estimates import average_over_seeds
from tfreq.models.registry import BUILT_IN_MODELS, ModelReference, get_model_name
from tfreq.serving.recommender import Recommender
from tfreq.training import cluster
from tfreq.utils import storage
from tfreq.utils.console import Console
from tfreq.utils.fingerprints import check_fingerprint
from tfreq.workflows.data_source import open_data_source
from tfreq.workflows.evaluate import evaluate
from tfreq.workflows.finished_run import FinishedRun, check_reusable
from tfreq.workflows.options import Path, Table, TrainingOptions, build_config, get_frame
from tfreq.workflows.run_context import create_run_context
from tfreq.workflows.training_run import run_training
from tfreq.workflows.variants import SearchSpace, build_variants, list_task_models

# The size of the request whose latency is measured, and the number of timed calls.
CANDIDATE_COUNT = 100
TIMED_CALL_COUNT = 30


def compare(
    data: Table,
    config: Path,
    out: Path,
    *,
    models: Sequence[ModelReference] | str = (),
    ablations: bool = False,
    sweep: SearchSpace | None = None,
    seeds: int = 3,
    quiet: bool = False,
    **options: Unpack[TrainingOptions],
) -> pa.Table:
    """Trains several models or settings on one log, as `python -m tfreq.compare` does.

    The result is an Arrow table with a row for each `variant`. It has the test metrics, each
    with the half-width of its 95% interval as `<metric>_margin`; `delta`, `delta_margin` and `p`,
    from a paired test of the AUC, the NDCG or value@k against the first row; the `verdict` of that
    test, which is `ahead`, `behind`, `within_noise` or `too_few_users`; and `best_epoch`,
    `train_seconds` and `request_ms`. If a comparison was interrupted, the same call resumes it.

    Args:
        data, config: As for `tfreq.fit`.
        out: The directory that holds the runs.
        models: The names or classes of the models, or `"all"` for every model of the config's task.
        ablations: Whether to also train the first model with each of its components turned off.
        sweep: Settings of the first model and the values to try, one setting at a time, such as
            `{"HyTiFRec.gamma": [0.1, 0.5]}`.
        seeds: How many runs each variant gets.
        quiet: Whether to print nothing.
        options: `model`, `epochs`, `seed`, `columns`, `where`, `target`, `value`, `horizon` and
            `bindings`, as for `tfreq.fit`.
    """
    model_names = [
        get_model_name(model) for model in ([models] if isinstance(models, str) else models)
    ]
    compares_all = model_names == ["all"]
    other_models = list(BUILT_IN_MODELS) if compares_all else model_names
    base_config = build_config(data, config, {"Run.refit": False}, other_models, **options)
    if compares_all:
        model_names = list_task_models(base_config)
    variants = build_variants(base_config, model_names, ablations, sweep or {}, seeds)
    output_directory = os.path.expanduser(out)
    console = Console(quiet)
    frame = get_frame(data)
    run_directories = _train_variants(variants, frame, output_directory, console)
    results = {}
    with console.track_progress("Scoring", len(run_directories)) as advance:
        for name, seed_directories in run_directories.items():
            results[name] = _score_variant(seed_directories, base_config, frame)
            advance()
    text = format_comparison(results, seeds)
    storage.write_bytes(storage.join(output_directory, "comparison.md"), text + "\n")
    console.log_info("", text)
    return build_comparison_table(results)


def _train_variants(
    variants: Mapping[str, Sequence[Config]], frame: Table, output_directory: str, console: Console
) -> dict[str, list[RunDirectory]]:
    """Trains each config of `variants` that has no finished run in `output_directory` yet.

    `variants` has a config for each seed, by the name of the compared model or setting. The result
    has their run directories in the same structure. Mixing next-item and click models, or resuming
    with other configs or data, raises `TfreqError`.
    """
    if len({configs[0].task for configs in variants.values()}) > 1:
        raise TfreqError("Next-item models and click models cannot be compared with each other.")
    directories: dict[str, list[RunDirectory]] = {name: [] for name in variants}
    runs = []
    for name, configs in variants.items():
        for config in configs:
            path = storage.join(output_directory, name, f"seed-{config.training.seed}")
            directories[name].append(RunDirectory(path))
            runs.append((RunDirectory(path), config))
    _check_resumable(runs, frame, output_directory)
    strategy = cluster.create_default_strategy()
    # Seed by seed, so that an interrupted comparison has every variant.
    for directory, config in sorted(runs, key=lambda run: run[1].training.seed):
        if not directory.is_finished:
            console.log_info("", directory.path)
            run_training(create_run_context(config, directory.path, strategy, console.quiet), frame)
            gc.collect()
    return directories


def _check_resumable(
    runs: Sequence[tuple[RunDirectory, Config]], frame: Table, output_directory: str
) -> None:
    """Raises `TfreqError` if `output_directory` holds a comparison with other configs or data.

    A new comparison records the fingerprint of its data.
    """
    _, first_config = runs[0]
    data_fingerprint = open_data_source(first_config, frame).compute_identity(first_config)
    fingerprint_path = storage.join(output_directory, "data.txt")
    with migrations.explain_incomparable_runs([directory.read_format() for directory, _ in runs]):
        for directory, config in runs:
            check_reusable(directory, config)
        if not storage.exists(fingerprint_path):
            storage.write_bytes(fingerprint_path, data_fingerprint)
        stored_fingerprint = storage.read_bytes(fingerprint_path).decode()
        check_fingerprint(
            "The comparison in this directory", "data", stored_fingerprint, data_fingerprint
        )


def _score_variant(
    directories: Sequence[RunDirectory], config: Config, frame: Table
) -> VariantResult:
    """Tests the runs in `directories`, which differ only in their seed, and averages them.

    The result has the mean test metrics, best epoch and training time, and the request latency of
    the last run. `config` and `frame` locate the log. Undefined test metrics raise `TfreqError`.
    """
    data_paths = {key: value for key, value in config.get_values().items() if key in DATA_PATH_KEYS}
    seed_estimates = []
    seed_metrics = []
    for directory in directories:
        run = FinishedRun(
            directory, directory.load_model(), frame, quiet=True, moved_paths=data_paths
        )
        tested = evaluate(run)
        estimates = tested.predictions.estimate_metrics()
        if tested.evaluation.decision_metric not in estimates:
            raise TfreqError(
                f"The test score of {directory.path} is undefined: its test samples are all of one "
                "class, its scores are not finite, or no user with an event before the test period "
                "has a target within the horizon."
            )
        seed_estimates.append(estimates)
        seed_metrics.append(storage.read_json(directory.metrics_path))
    return VariantResult(
        estimates={
            name: average_over_seeds([estimates[name] for estimates in seed_estimates])
            for name in seed_estimates[0]
        },
        best_epoch=statistics.mean(metrics["best_epoch"] for metrics in seed_metrics),
        train_seconds=statistics.mean(metrics["train_seconds"] for metrics in seed_metrics),
        request_seconds=_measure_latency(run.trained),
        decision_metric=tested.evaluation.decision_metric,
    )


def _measure_latency(trained: TrainedModel) -> float:
    """Measures the median seconds of a request for one user with a history of maximum length.

    It times `TIMED_CALL_COUNT` in-process calls of the signature `serving_default`. A click model
    scores `CANDIDATE_COUNT` candidates in each.
    """
    recommender = Recommender(trained)
    history_length = trained.model.max_length
    raw_ids = trained.schema.catalog.ids[: history_length + CANDIDATE_COUNT].to_numpy(False)
    request = {}
    for item_list in trained.task.item_lists:
        length = history_length if item_list is HISTORY else CANDIDATE_COUNT
        request[item_list.name] = np.resize(raw_ids, (1, length)).tolist()
    durations = []
    for _ in range(TIMED_CALL_COUNT):
        start_time = time.perf_counter()
        recommender.run_signature("serving_default", request, {})
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)
