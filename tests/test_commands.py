"""The commands work as a user runs them, also from an installed wheel."""

import contextlib
import shutil

import pytest

from tests.helpers import (
    ROOT,
    build_tiny_bindings,
    format_set_flags,
    generate_click_log,
    read_metrics,
    run_python,
    write_csv,
)
from tfreq import TfreqError, evaluate, train
from tfx_pipeline import run as pipeline_command

OPTIONAL_PACKAGES = ("tf_keras", "tensorflow_datasets", "tf2onnx", "pandas", "jax")
# The training command, which compiles as it would for a large log.
TRAIN_WITH_XLA = """
from tfreq.utils.runtime import import_tensorflow_for_command
import_tensorflow_for_command()
from tfreq import train
from tfreq.training import compilation

compilation.MIN_XLA_POSITION_COUNT = 0
train.main()
"""


@pytest.mark.parametrize("command_name", ["train", "evaluate", "predict", "export"])
def test_help_imports_no_slow_package(command_name):
    output, import_log = run_python("-X", "importtime", "-m", f"tfreq.{command_name}", "--help")
    assert output.startswith(f"usage: python -m tfreq.{command_name}")
    for package_name in ("tensorflow", "keras", "pydantic"):
        assert package_name not in import_log


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (train, ["--config", "click", "--data", "no.csv"], "no.csv does not exist"),
        (train, ["--config", "configs/no.gin"], "The shipped ones are: alipay"),
        (evaluate, ["--run", "no"], "is not a run directory"),
    ],
)
def test_invalid_argument_exits_with_one_line_and_writes_nothing(
    module, arguments, message, command, tmp_path, capsys
):
    with contextlib.chdir(tmp_path), pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        command(module, *arguments)
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def install_wheel(directory):
    """Builds the wheel in `directory`, and returns the path at which it is unpacked."""
    source_directory = directory / "source"
    site_directory = directory / "site"
    ignore_top_level = shutil.ignore_patterns(".*", "runs", "*.egg-info", "tests")
    shutil.copytree(
        ROOT,
        source_directory,
        ignore=lambda parent, names: ignore_top_level(parent, names) if parent == str(ROOT) else (),
    )
    build_script = "from setuptools import build_meta; build_meta.build_wheel('..')"
    run_python("-c", build_script, cwd=source_directory)
    shutil.unpack_archive(next(directory.glob("*.whl")), site_directory, "zip")
    return site_directory


@pytest.mark.slow
def test_wheel_trains_without_extras_and_with_empty_stderr(tmp_path):
    site_directory = install_wheel(tmp_path)
    for package_name in OPTIONAL_PACKAGES:
        (site_directory / f"{package_name}.py").write_text(
            f"raise ModuleNotFoundError('no {package_name}', name='{package_name}')"
        )
    log_path = write_csv(
        generate_click_log().rename(columns={"user": "[Who]"}), tmp_path / "log.csv"
    )
    arguments = ["--config", "configs/beauty.gin", "--data", log_path, "--column", "user=[Who]"]
    arguments += [
        "--epochs",
        1,
        *format_set_flags(build_tiny_bindings("hytifrec", "HyTiFRec.use_attention = False")),
    ]
    user_environment = {"PYTHONPATH": str(site_directory), "XLA_FLAGS": "", "TF_XLA_FLAGS": ""}

    output, errors = run_python(
        "-c", TRAIN_WITH_XLA, *arguments, cwd=tmp_path, env=user_environment
    )

    assert errors == ""
    for expected_text in ("Read 1,", "Seen items are excluded", "| popularity"):
        assert expected_text in output
    assert read_metrics(tmp_path / "runs/beauty")["epochs"] == 1


@pytest.mark.slow
def test_accelerator_benchmark_runs_on_jax_cpu():
    arguments = ["--names", "hytifrec", "LearnableHybridFilter", "--lengths", 6]
    arguments += ["--methods", "fft", "--precisions", "bfloat16", "--batch", 2, "--seconds", 0]
    output, _ = run_python("-m", "benchmarks.accelerator", *arguments, env={"JAX_PLATFORMS": "cpu"})
    for table_row in output.splitlines()[-2:]:
        throughput = table_row.split(" | ")[2]
        assert float(throughput.replace(",", "")) > 0


def test_pipeline_without_tfx_names_the_install_command(tmp_path):
    parser = pipeline_command.create_parser()
    arguments = parser.parse_args(["--config", "demo", "--root", str(tmp_path)])
    with pytest.raises(TfreqError, match="make tfx"):
        pipeline_command.run_pipeline(arguments)
