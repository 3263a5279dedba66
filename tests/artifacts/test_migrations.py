"""The format of a run decides how it loads, and with which settings it resumes."""

import json
import shutil

import numpy as np
import pytest

import tfreq
from tests.helpers import ROOT, build_tiny_bindings
from tfreq import TfreqError
from tfreq.artifacts import migrations
from tfreq.artifacts.run_directory import RunDirectory
from tfreq.config import check_same_config, read_config, resolve_run_config

STORED_DIRECTORY = ROOT / "tests/runs/stored"


def create_unfinished_run(path, config_text, format_version):
    """Returns a run directory with a config, a format version and an empty `checkpoints/`."""
    (path / "checkpoints").mkdir()
    (path / "config.gin").write_text(config_text)
    (path / "run.json").write_text(json.dumps({"format_version": format_version}))
    return RunDirectory(path)


def remove_setting(config_text, key):
    """Returns `config_text` without the line of the setting `key`."""
    lines = config_text.splitlines(keepends=True)
    assert any(line.startswith(key) for line in lines)
    return "".join(line for line in lines if not line.startswith(key))


@pytest.mark.parametrize(
    ("version", "remedy"),
    [(2, "never released"), (4, "never released"), (99, "Upgrade"), (None, "Upgrade")],
)
def test_unsupported_format_is_rejected(version, remedy, tmp_path):
    run_directory = create_unfinished_run(tmp_path, "", version)
    message = f"format version {version}, .* versions 1, 5, 6.*{remedy}"
    with pytest.raises(TfreqError, match=message):
        tfreq.load(tmp_path)
    with pytest.raises(TfreqError, match=message):
        run_directory.check_writable()


# Release 053a9a6 stamped version 5 on a format 1 run that it resumed.
@pytest.mark.parametrize("stored_version", [1, 5])
def test_format_1_run_resumes_with_its_original_settings(stored_version, tmp_path):
    stored_text = (STORED_DIRECTORY / "v1-hytifrec/config.gin").read_text()
    run_directory = create_unfinished_run(tmp_path, stored_text, stored_version)
    config = read_config("next_item", build_tiny_bindings("hytifrec"))
    assert not config.get_values()["HyTiFRec.use_attention"]

    resolved = resolve_run_config(run_directory, config)

    expected = {"HyTiFRec.use_attention": True, "NextItem.memory": False, "NextItem.times": False}
    assert resolved.training_config.get_values().items() >= expected.items()
    assert resolved.training_config.source.ties == "file"
    assert resolved.test_config.source.ties == "basket"
    assert resolved.text == stored_text
    assert resolved.run_format.select_monitors(["AUC"]) == ("GAUC", "AUC")


@pytest.mark.parametrize(
    ("changed_values", "difference"),
    [
        ({"Training.seed": 1}, r"- Training.seed = 0\n\+ Training.seed = 1"),
        ({"Run.model": "sasrec"}, r"- Run.model = 'hytifrec'\n\+ Run.model = 'sasrec'"),
    ],
)
def test_format_1_run_rejects_another_config(changed_values, difference, tmp_path):
    stored_text = (STORED_DIRECTORY / "v1-hytifrec/config.gin").read_text()
    run_directory = create_unfinished_run(tmp_path, stored_text, format_version=1)
    config = read_config("next_item", build_tiny_bindings("hytifrec")).override_settings(
        changed_values
    )
    with pytest.raises(TfreqError, match=f"other config:\n{difference}"):
        resolve_run_config(run_directory, config)


def test_format_5_run_rejects_another_learning_rate(tmp_path):
    config = read_config("click")
    stored_text = remove_setting(config.text, "Source.earlier_decisions")
    run_directory = create_unfinished_run(tmp_path, stored_text, format_version=5)
    assert resolve_run_config(run_directory, config).test_config is None
    with pytest.raises(TfreqError, match=r"\+ Training.learning_rate = 0.5"):
        resolve_run_config(run_directory, config.override_settings({"Training.learning_rate": 0.5}))


def test_setting_missing_from_stored_config_counts_as_its_default(tmp_path):
    config = read_config("click")
    stored_text = remove_setting(config.text, "Click.cross_layers")
    run_directory = create_unfinished_run(tmp_path, stored_text, migrations.FORMAT_VERSION)

    assert resolve_run_config(run_directory, config).training_config == config
    check_same_config(run_directory, config.text)
    with pytest.raises(TfreqError, match=r"- Click.cross_layers = 2\n\+ Click.cross_layers = 3"):
        check_same_config(run_directory, config.override_settings({"Click.cross_layers": 3}).text)


def test_old_run_without_checkpoints_restarts_in_current_format(tmp_path):
    run_path = shutil.copytree(STORED_DIRECTORY / "v1-unfinished", tmp_path / "run")
    shutil.rmtree(run_path / "checkpoints")
    run_directory = RunDirectory(run_path)

    resolved = resolve_run_config(run_directory, read_config("click"))
    run_directory.initialize_run(resolved.text)

    assert resolved.run_format.select_monitors(["AUC"]) == ("AUC",)
    assert run_directory.read_format() is migrations.CURRENT_FORMAT


def test_warm_start_retains_architecture_of_format_1_network():
    parent = RunDirectory(STORED_DIRECTORY / "v1-hytifrec").load_model()
    config_values = read_config("next_item").get_values()
    assert migrations.get_retained_model_settings(parent.model, config_values) == {
        "HyTiFRec.max_length": 6,
        "HyTiFRec.use_attention": True,
        "HyTiFRec.use_shortcut": False,
    }


@pytest.mark.parametrize(
    ("variable_width", "expected"), [(2, [[1, 3], [2, 6]]), (1, [[2], [4]]), (0, [[], []])]
)
def test_full_optimizer_moments_become_row_wise(variable_width, expected):
    moments = np.array([[1.0, 3.0], [2.0, 6.0]])
    assert migrations.migrate_checkpoint_array(moments, (2, variable_width)).tolist() == expected
