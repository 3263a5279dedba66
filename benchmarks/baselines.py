"""Compares a config's model with the baselines, which get its sizes and its dropout."""

import inspect
import json
from pathlib import Path
from typing import Any

from benchmarks.recording import Recorder, create_parser
from benchmarks.runs import add_set_option
from tfreq.utils.runtime import import_tensorflow_quietly

SHARED_SETTINGS = ("width", "field_width", "max_length", "num_blocks", "num_layers", "dropout")


def build_equal_size_bindings(settings: dict[str, Any], model_names: list[str]) -> list[str]:
    """Returns bindings that copy the `SHARED_SETTINGS` in `settings` to each named model."""
    from tfreq.models.registry import find_model

    depth = settings.get("num_blocks", 1)  # FEDIN always has one block
    sizes = {**settings, "num_blocks": depth, "num_layers": depth}
    return [
        f"{model.__name__}.{setting} = {sizes[setting]!r}"
        for model in map(find_model, model_names)
        for setting in inspect.signature(model).parameters
        if setting in SHARED_SETTINGS
    ]


def format_p_value(p_value: float | None) -> str | None:
    """Formats a p-value as text, because the tables show a small one as a bound."""
    if p_value is None:
        return None
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def main() -> None:
    """Records `baselines`: a row for each variant, and one for popularity."""
    parser = create_parser(__doc__)
    parser.add_argument("--config", required=True)
    parser.add_argument("--data")
    parser.add_argument("--out", required=True, help="the directory that holds the runs")
    parser.add_argument("--models", nargs="+", help="by default, all of the config's task")
    parser.add_argument("--ablations", action="store_true")
    parser.add_argument("--seeds", type=int, default=1)
    add_set_option(parser)
    arguments = parser.parse_args()

    import_tensorflow_quietly()
    from tfreq.models.registry import BUILT_IN_MODELS
    from tfreq.workflows.compare import compare
    from tfreq.workflows.options import build_config
    from tfreq.workflows.variants import list_task_models

    config = build_config(
        arguments.data,
        arguments.config,
        other_models=list(BUILT_IN_MODELS),
        bindings=arguments.bindings,
    )
    task_model_names = list_task_models(config)
    model_names = arguments.models or task_model_names
    if not set(model_names) <= set(task_model_names):
        parser.error(f"--models must be among {task_model_names}, got {model_names}")
    size_bindings = build_equal_size_bindings(dict(config.model_settings), model_names)
    comparison = compare(
        arguments.data,
        arguments.config,
        arguments.out,
        models=model_names,
        ablations=arguments.ablations,
        seeds=arguments.seeds,
        bindings=[*size_bindings, *arguments.bindings, "Run.report = False"],
    )

    recorder = Recorder(arguments.save)
    dataset_name = Path(arguments.data or arguments.config).stem
    for values in comparison.to_pylist():
        case = {"dataset": dataset_name, "variant": values.pop("variant")}
        recorder.record("baselines", case, values | {"p": format_p_value(values["p"])})
    first_run = Path(arguments.out, model_names[0], f"seed-{config.training.seed}")
    metrics = json.loads((first_run / "metrics.json").read_text())
    case = {"dataset": dataset_name, "variant": "popularity"}
    recorder.record("baselines", case, metrics["popularity"])


if __name__ == "__main__":
    main()
