"""The Python function that searches for the best settings."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any, Unpack

import pyarrow as pa

from tfreq.config import Config
from tfreq.errors import TfreqError
from tfreq.utils import storage
from tfreq.utils.console import Console
from tfreq.workflows.data_source import open_data_source
from tfreq.workflows.options import Path, Table, TrainingOptions, build_config, get_frame
from tfreq.workflows.variants import SearchSpace, validate_space

# The learning rates of the papers, and that of next_item.gin.
LEARNING_RATES = {"Training.learning_rate": [5e-4, 1e-3, 2e-3, 4e-3]}
PAPER_SPACES: dict[str, SearchSpace] = {
    "HyTiFRec": {
        "HyTiFRec.gamma": [0.1, 0.3, 0.5, 0.7, 0.9],
        "HyTiFRec.window": [(0, end) for end in range(1, 6)],
        "HyTiFRec.num_heads": [1, 2, 4],
        "HyTiFRec.num_blocks": [1, 2],
        **LEARNING_RATES,
    },
    "FEDIN": {"FEDIN.patch_size": [2, 5, 10, 20], "FEDIN.top_k": [1, 2, 3, 4, 5]},
}


def tune(
    data: Table,
    config: Path,
    out: Path,
    *,
    space: SearchSpace | None = None,
    trials: int = 20,
    quiet: bool = False,
    **options: Unpack[TrainingOptions],
) -> pa.Table:
    """Searches for the settings that validate best, as `python -m tfreq.tune` does.

    The result is an Arrow table with a row for each trial, best first. The columns are the
    settings, the validation `metric` and its `score`, and the `best_epoch`. The best config is
    written to `<out>/best.gin`. If a search was interrupted, the same call resumes it. It needs the
    `tune` extra.

    Args:
        data, config: As for `tfreq.fit`.
        out: The directory that holds the trials.
        space: The settings to search and their values, such as `{"FEDIN.top_k": [1, 3, 5]}`. By
            default they are those that the model's paper searched.
        trials: How many different settings to try in all.
        quiet: Whether to print nothing.
        options: `model`, `epochs`, `seed`, `columns`, `where`, `target`, `value`, `horizon` and
            `bindings`, as for `tfreq.fit`.
    """
    if not importlib.util.find_spec("optuna"):
        raise TfreqError("Tuning needs the tune extra: pip install '.[tune]' in tfreq's checkout.")
    from tfreq.workflows.search import HyperparameterSearch

    out = os.path.expanduser(out)
    if not storage.is_local(out):
        raise TfreqError("--out holds an SQLite file, so it must be a local or a shared directory.")
    base_config = build_config(data, config, **options)
    space = validate_space(space or get_default_space(base_config), base_config)
    data_source = open_data_source(base_config, get_frame(data))
    return HyperparameterSearch(base_config, space, data_source, out, Console(quiet)).run(trials)


def get_default_space(config: Config) -> SearchSpace:
    """Returns the default hyperparameter search space for the model of `config`, by setting.

    For HyTiFRec and FEDIN it is that of their papers, without `num_heads` if attention is turned
    off. Other models vary the learning rate and any dropout.
    """
    model_name = config.model.__name__
    space: dict[str, Sequence[Any]] = {}
    if model_name in PAPER_SPACES:
        space |= PAPER_SPACES[model_name]
    else:
        if "dropout" in config.model_settings:
            space[f"{model_name}.dropout"] = [0.1, 0.3, 0.5]
        space |= LEARNING_RATES
    if config.model_settings.get("use_attention") is False:
        space.pop(f"{model_name}.num_heads", None)
    return space
