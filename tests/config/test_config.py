"""gin files and bindings become typed, validated settings."""

import dataclasses

import gin
import pytest

from tfreq import TfreqError
from tfreq.config import SHIPPED_CONFIG_DIRECTORY, Run, parse_config, read_config
from tfreq.data.examples.splitters import TimeSplit
from tfreq.training.settings import Training


@pytest.mark.parametrize(
    ("config_name", "disabled_parts"),
    [
        ("next_item", ["NextItem.memory = False", "NextItem.times = False"]),
        ("click", ["Click.counters = 'none'", "Click.calibrate = False"]),
    ],
)
def test_plain_protocol_restores_class_defaults(config_name, disabled_parts, caplog):
    plain_config = read_config(config_name, ["include 'protocols/plain.gin'"])
    default_config = parse_config(f"Run.model = {plain_config.run.model!r}", disabled_parts)
    assert plain_config.model_settings == default_config.model_settings
    assert plain_config.task_settings == default_config.task_settings
    training = plain_config.training
    assert training == Training(
        batch_size=training.batch_size,
        epochs=training.epochs,
        patience=training.patience,
        embedding_l2=training.embedding_l2,
    )
    assert not caplog.records


@pytest.mark.parametrize("shipped_name", ["taobao", "demo"])
def test_user_config_with_shipped_name_does_not_shadow_nested_includes(tmp_path, shipped_name):
    (tmp_path / "click.gin").write_text(f"include '{shipped_name}.gin'")
    assert read_config(tmp_path / "click.gin") == read_config(shipped_name)


@pytest.mark.parametrize(
    ("config_name", "table_sizes", "part_names"),
    [
        ("lastfm", 9, ["attention", "learnable_filter", "window_filter", "filter_residual"]),
        ("click", [9], ["time_branch", "frequency_branch", "target_spectrum", "gate"]),
    ],
)
def test_each_ablation_binding_changes_the_parameter_count(config_name, table_sizes, part_names):
    full_config = read_config(config_name)
    class_name = full_config.model.__name__
    ablated_configs = [
        read_config(config_name, [f"{class_name}.use_{part_name} = False"])
        for part_name in part_names
    ]
    parameter_counts = {
        config.model(table_sizes, **config.model_settings).count_params()
        for config in (full_config, *ablated_configs)
    }
    assert len(parameter_counts) == 1 + len(part_names)


@pytest.mark.parametrize(
    "path", sorted(SHIPPED_CONFIG_DIRECTORY.glob("*.gin")), ids=lambda path: path.stem
)
def test_stored_text_round_trips(path):
    config = read_config(path)
    assert parse_config(config.text) == config
    assert parse_config(config.text).text == config.text


def test_text_reflects_typed_settings():
    config = dataclasses.replace(read_config("click"), training=Training(epochs=7))
    assert "\nTraining.epochs = 7\n" in config.text


def test_macros_blocks_includes_and_references_are_resolved(tmp_path):
    (tmp_path / "base.gin").write_text("include 'click.gin'\nUNITS = 8")
    (tmp_path / "custom.gin").write_text(
        "import tfreq\ninclude 'base.gin'\nFEDIN.head_units = (%UNITS, 2)\n"
        "Data.split = @TimeSplit()\ntfreq.TimeSplit.test_share = 0.2\nTraining:\n  epochs = 3\n"
    )
    config = read_config(tmp_path / "custom.gin", ["UNITS = 4"])
    assert config.model_settings["head_units"] == (4, 2)
    assert config.data.split == TimeSplit(test_share=0.2)
    assert config.training.epochs == 3


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("include 'no.gin'", "line 2: the included file no.gin does not exist"),
        ("Training.epochs = %EPOCHS", "%EPOCHS has no value"),
        ("Training.epochs = (3", "text in quotes"),
        ("Training.epoch = 3", "line 2: there is no setting Training.epoch. Did you mean"),
        ("train/Training.epochs = 3", "no gin scopes"),
        ("Data.split = 'time'", "Data.split must be one of @TimeSplit"),
        ("Data.split = @DateCut()", "DateCut.cut has no default"),
        ("Training.epochs = 0", "Training.epochs must be .*, not 0"),
        ("FEDIN.use_gate = 'False'", "FEDIN.use_gate must be bool, not 'False'"),
        ("FEDIN.head_units = (8, 'x')", "FEDIN.head_units cannot be .*'x' must be int"),
    ],
)
def test_invalid_statement_is_reported(statement, message, tmp_path):
    (tmp_path / "custom.gin").write_text(f"Run.model = 'fedin'\n{statement}\n")
    with pytest.raises(TfreqError, match=message):
        read_config(tmp_path / "custom.gin")


def test_settings_class_validates_direct_construction():
    with pytest.raises(TfreqError, match=r"Run.refit must be bool, not 'no'"):
        Run(refit="no")


def test_global_gin_registry_is_neither_read_nor_changed():
    @gin.configurable("Training", module="caller")
    def get_epochs(epochs=0):
        """Returns the caller's own `Training.epochs`."""
        return epochs

    gin.parse_config("Training.epochs = 77")
    gin.finalize()
    try:
        assert read_config("click", ["Training.patience = 1"]).training.epochs == 50
        assert get_epochs() == 77
        assert gin.config_is_locked()
    finally:
        gin.clear_config()


def test_non_literal_value_is_rejected():
    with pytest.raises(TfreqError, match="stores its settings as text"):
        read_config("click").override_settings({"FEDIN.head_units": [len]})
