"""The `compare` and `tune` commands, run in this process."""

import re

import numpy as np
import pytest

from tests.helpers import (
    build_tiny_bindings,
    format_set_flags,
    generate_click_log,
    read_metrics,
    write_csv,
)
from tfreq import analyse, compare, tune
from tfreq.config import read_config
from tfreq.training.loop import TrainingLoop
from tfreq.workflows import training_run
from tfreq.workflows.variants import build_variants, list_task_models

pytestmark = pytest.mark.usefixtures("no_export", "no_xla")


@pytest.fixture
def run_flags(tmp_path):
    """The flags for a tiny click config, a log, and `tmp_path/out` as the output directory."""
    config_path = tmp_path / "tiny.gin"
    bindings = [*build_tiny_bindings("din"), *build_tiny_bindings("sumpooling")]
    config_path.write_text("\n".join(bindings))
    log_path = write_csv(generate_click_log(), tmp_path / "log.csv")
    return ["--config", config_path, "--data", log_path, "--out", tmp_path / "out"]


def compute_mean_auc(variant_directory):
    """Returns the mean test AUC of a variant's runs with seeds 0 and 1."""
    runs = [variant_directory / f"seed-{seed}" for seed in (0, 1)]
    return np.mean([read_metrics(run)["test"]["AUC"] for run in runs])


@pytest.mark.slow
def test_compare_trains_only_missing_runs_and_rejects_other_settings(command, run_flags, tmp_path):
    flags = [*run_flags, "--models", "sumpooling", "din"]
    flags += format_set_flags(["DIN.attention_units = 2"])
    assert command(compare, *flags, "--seeds", 1).count("Training ") == 2
    printed = command(compare, *flags, "--seeds", 2)
    assert printed.count("Training ") == 2

    din_auc = compute_mean_auc(tmp_path / "out/din")
    difference = din_auc - compute_mean_auc(tmp_path / "out/sumpooling")
    din_row = (tmp_path / "out/comparison.md").read_text().splitlines()[3]
    assert re.match(rf"\| din +\| {din_auc:.4f} ± .*\| \{difference:+.4f} ±", din_row)
    assert re.search(r"\| (ahead|behind|within noise) +\|", din_row)
    assert din_row in printed

    with pytest.raises(SystemExit, match=r"other config:\n- Training.epochs = 2"):
        command(compare, *flags, "--epochs", 3)
    other_log_path = write_csv(generate_click_log(seed=1), tmp_path / "other.csv")
    with pytest.raises(SystemExit, match="other data"):
        command(compare, *flags, "--data", other_log_path)


def test_compare_rejects_a_sweep_that_changes_the_test_samples(command, run_flags):
    with pytest.raises(SystemExit, match="cannot be varied"):
        command(compare, *run_flags, "--sweep", "Click.negatives = [1, 2]")


def test_compare_rejects_models_of_different_tasks(command, run_flags):
    with pytest.raises(SystemExit, match="cannot be compared"):
        command(compare, *run_flags, "--models", "din", "bsarec")


def test_variants_cover_models_ablations_sweeps_and_seeds():
    config = read_config("taobao", ["Training.seed = 5"])
    assert len(build_variants(config, list_task_models(config), False, {}, 1)) == 9
    variants = build_variants(config, [], True, {"FEDIN.top_k": [1, 2]}, 2)
    expected_names = ["fedin", "without_frequency_branch", "without_gate", "FEDIN.top_k=2"]
    assert list(variants)[::2] == expected_names
    assert [variant.training.seed for variant in variants["without_gate"]] == [5, 6]
    assert not variants["without_gate"][1].model_settings["use_gate"]


@pytest.mark.slow
def test_tune_resumes_and_never_scores_test_samples(command, run_flags, tmp_path, monkeypatch):
    monkeypatch.delattr(training_run, "predict_held_out")
    flags = [*run_flags, "--space", "Training.learning_rate = [0.0, 0.01, 1e30]"]
    run_loop = TrainingLoop.run

    def run_and_interrupt(*arguments):
        run_loop(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "run", run_and_interrupt)
        with pytest.raises(SystemExit):
            command(tune, *flags, "--seed", 1)
    printed = command(tune, *flags, "--seed", 1)
    assert printed.count("Resuming from") == 1
    assert printed.count("The trial failed") == 1
    assert read_config(tmp_path / "out/best.gin").training.learning_rate == 0.01
    assert "Training " not in command(tune, *flags, "--seed", 1)

    printed = command(analyse, "--sweep", tmp_path / "out", "--out", tmp_path / "sweep.html")
    assert re.findall(r"^\| (0\.\d+) ", printed, re.MULTILINE) == ["0.0", "0.01"]
    with pytest.raises(SystemExit, match="began with other config"):
        command(tune, *flags)
