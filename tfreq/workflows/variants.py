"""Derives the configs of a comparison or a search from one base config."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfreq.config import Config
from tfreq.config.reading import check_setting_keys
from tfreq.config.settings import SPLITTER_CLASSES
from tfreq.errors import TfreqError
from tfreq.models.registry import BUILT_IN_MODELS
from tfreq.utils.literals import convert_numpy_to_python

# For each setting, by `Name.setting`, the values to try.
type SearchSpace = Mapping[str, Sequence[Any]]

# The prefixes of the settings that decide which samples are held out.
FIXED_PREFIXES = (
    "Run.",
    "Source.",
    *(f"{splitter.__name__}." for splitter in SPLITTER_CLASSES),
    "Data.split",
    "Data.max_eval",
)


def validate_space(space: SearchSpace, config: Config) -> SearchSpace:
    """Checks the values to try for each setting, and returns `space` without NumPy types.

    It raises `TfreqError` for a setting that is unknown or would make the metrics incomparable,
    such as the split, and for values that are not a non-empty list or are invalid in `config`.
    """
    space = convert_numpy_to_python(dict(space))
    task_prefix = config.task.settings_class.__name__
    fixed_task_keys = [f"{task_prefix}.{name}" for name in config.task.fixed_settings]
    for key, values in space.items():
        if key.startswith(FIXED_PREFIXES) or key in fixed_task_keys:
            raise TfreqError(f"{key} cannot be varied, because the scores would not be comparable.")
        if "." not in key or not isinstance(values, list | tuple | range) or not values:
            raise TfreqError(
                f"A setting to vary is a Name.setting with a list of values, not {key}: {values!r}."
            )
        check_setting_keys([key], config)
        for value in values:  # an invalid value raises now, and not after hours of training
            config.override_settings({key: value})
    return space


def list_task_models(config: Config) -> list[str]:
    """Lists the config's model, and then all other built-in models of its task."""
    built_in_names = [
        name
        for name, model_class in BUILT_IN_MODELS.items()
        if issubclass(model_class, config.task.model_base)
    ]
    return list(dict.fromkeys([str(config.run.model), *built_in_names]))


def build_variants(
    base: Config, models: Sequence[str], ablations: bool, sweep: SearchSpace, seed_count: int
) -> dict[str, list[Config]]:
    """Builds the configs to compare: for each variant's name, a list with one for each seed.

    The variants are the `models`, and then the first of them with one component turned off at a
    time (if `ablations`), and with one value of `sweep` at a time. Without `models`, the model of
    `base` is used. The first is the reference for the others. Fewer than two variants, or no seed,
    raise `TfreqError`.
    """
    model_configs = [base.override_settings({"Run.model": name}) for name in models] or [base]
    reference = model_configs[0]
    variants = {str(config.run.model): config for config in model_configs}
    if ablations:
        variants |= _build_ablations(reference)
    for key, values in validate_space(sweep, reference).items():
        for value in values:
            name = re.sub(r"[^\w.=-]+", "_", f"{key}={value}")
            variants[name] = reference.override_settings({key: value})
    if seed_count < 1 or len(variants) < 2:
        raise TfreqError(
            "There is nothing to compare. Name two --models, or pass --ablations or a --sweep, "
            "with at least one seed."
        )
    return {
        name: [
            config.override_settings({"Training.seed": config.training.seed + offset})
            for offset in range(seed_count)
        ]
        for name, config in variants.items()
    }


def _build_ablations(config: Config) -> dict[str, Config]:
    """Builds one ablation of `config` for each enabled model setting `use_<part>`, set to False.

    The keys are `without_<part>`. A model without such a setting raises `TfreqError`.
    """
    model_name = config.model.__name__
    switches = [
        name for name, value in config.model_settings.items() if name.startswith("use_") and value
    ]
    if not switches:
        raise TfreqError(
            f"{model_name} has no ablations, which are settings named use_<part>. HyTiFRec and "
            "FEDIN have them."
        )
    return {
        name.replace("use_", "without_"): config.override_settings({f"{model_name}.{name}": False})
        for name in switches
    }
