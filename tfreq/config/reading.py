"""Builds a `Config` from a gin file or a stored text, and from the user's overrides."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfreq.artifacts import migrations
from tfreq.config import gin_syntax
from tfreq.config.gin_syntax import Binding, get_class_name
from tfreq.config.parameters import get_all_parameters
from tfreq.config.settings import SETTINGS_CLASSES, Config, resolve_model_name
from tfreq.errors import TfreqError
from tfreq.models import MODELS
from tfreq.models.registry import BUILT_IN_MODELS, find_model
from tfreq.tasks.registry import find_task_class

# The shipped configs are inside the package in a wheel, and beside it in a checkout.
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IS_WHEEL = (_PACKAGE_DIRECTORY / "configs").is_dir()
SHIPPED_CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY if _IS_WHEEL else _PACKAGE_DIRECTORY.parent
) / "configs"
_INCLUDE_DIRECTORIES = (SHIPPED_CONFIG_DIRECTORY, SHIPPED_CONFIG_DIRECTORY.parent)
_SET_FLAG = "--set"

type Values = Mapping[str, Any]
type Columns = Mapping[str, str | None]


def read_config(
    name: str | Path,
    bindings: Sequence[str] = (),
    values: Values | None = None,
    columns: Columns | None = None,
    other_models: Sequence[str] = (),
) -> Config:
    """Reads a gin file and applies `bindings`, `values` and `columns`, in that order.

    Args:
        name: The path of the file, or the name of a shipped config.
        bindings: gin statements, such as `Training.epochs = 3`.
        values: Settings by `Name.setting`. A value of None is ignored.
        columns: Column names by role, which are added to `Source.columns`.
        other_models: Models to which the caller will switch the config. Their settings are
            accepted too.
    """
    file_bindings = list(gin_syntax.parse_file(_find_config_file(name), _INCLUDE_DIRECTORIES))
    return _build_config(file_bindings, bindings, values, columns, other_models, may_import=True)


def parse_config(
    text: str,
    bindings: Sequence[str] = (),
    values: Values | None = None,
    columns: Columns | None = None,
    may_import: bool = False,
) -> Config:
    """Builds a `Config` from the gin `text` that a run stored, and from overrides.

    The overrides apply in this order: the gin statements `bindings`, the `values` by
    `Name.setting`, and the column names `columns` by role. A model that is not part of tfreq is
    imported only with `may_import`.
    """
    file_bindings = list(gin_syntax.parse_text(text, origin="config.gin"))
    return _build_config(
        file_bindings, bindings, values, columns, other_models=(), may_import=may_import
    )


def parse_stored_values(text: str) -> dict[str, Any]:
    """Parses a stored config into values by `Name.setting`, without defaults or validation."""
    return _collect_values(gin_syntax.parse_text(text, origin="config.gin"))


def check_setting_keys(keys: Iterable[str], config: Config) -> None:
    """Raises `TfreqError` unless each of `keys` is a setting of a class that `config` uses."""
    bindings = [Binding(key, value=None, location=key) for key in keys]
    _check_settings_exist(bindings, [config.model])
    _check_settings_are_used(bindings, [config])


def _find_config_file(name: str | Path) -> Path:
    """Returns the path `name` if it is a file, or else that of tfreq's bundled config `name`.

    A bundled config may be written `configs/x.gin`, `x.gin` or `x`. Raises `TfreqError` if there is
    neither.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped_path = SHIPPED_CONFIG_DIRECTORY / f"{path.name.removesuffix('.gin')}.gin"
    if str(path.parent) in (".", "configs") and shipped_path.is_file():
        return shipped_path
    shipped_names = ", ".join(sorted(file.stem for file in SHIPPED_CONFIG_DIRECTORY.glob("*.gin")))
    raise TfreqError(f"The config {name} does not exist. The shipped ones are: {shipped_names}.")


def _build_config(
    file_bindings: Sequence[Binding],
    statements: Sequence[str],
    values: Values | None,
    columns: Columns | None,
    other_models: Sequence[str],
    may_import: bool,
) -> Config:
    """Builds a validated `Config` from a gin file's assignments and the user's overrides.

    The overrides apply in this order: the `--set` `statements`, the `values` by `Name.setting`, and
    the column names `columns` by role. Raises `TfreqError` if a setting does not exist, or if a
    statement sets a class that is used neither by this config nor with one of `other_models`. A
    custom model is imported only with `may_import`.
    """
    overrides = _parse_overrides(statements)
    file_values = migrations.migrate_config_values(_collect_values(file_bindings))
    merged_values = gin_syntax.expand_macros(file_values | _collect_values(overrides))
    merged_values |= {key: value for key, value in (values or {}).items() if value is not None}
    if columns:
        merged_values["Source.columns"] = {**(merged_values.get("Source.columns") or {}), **columns}

    file_model_name = str(file_values.get("Run.model"))
    if file_model := BUILT_IN_MODELS.get(file_model_name.lower()):
        merged_values = resolve_model_name(merged_values, find_task_class(file_model))
    model_names = [merged_values.get("Run.model"), *other_models]
    models = [find_model(name, may_import) for name in model_names if isinstance(name, str)]

    # A custom model that the overrides replace is not imported, so its settings are not checked.
    file_class_name = file_model_name.rpartition(".")[2]
    if all(model.__name__ != file_class_name for model in (*MODELS, *models)):
        file_bindings = [
            binding for binding in file_bindings if get_class_name(binding.key) != file_class_name
        ]
    _check_settings_exist([*file_bindings, *overrides], models)

    config = Config.from_values(merged_values, may_import)
    other_configs = [config.override_settings({"Run.model": name}) for name in other_models]
    # A file that an override includes may have settings for other models, like any file.
    direct_overrides = [binding for binding in overrides if binding.location.startswith(_SET_FLAG)]
    _check_settings_are_used(direct_overrides, [config, *other_configs])
    return config


def _parse_overrides(statements: Sequence[str]) -> list[Binding]:
    """Parses the gin statements of `--set`. They may include files of the working directory."""
    if isinstance(statements, str):
        raise TfreqError(f"The bindings must be a list of settings, such as [{statements!r}].")
    include_directories = [Path(), *_INCLUDE_DIRECTORIES]
    bindings: list[Binding] = []
    for text in statements:
        bindings += gin_syntax.parse_text(text, f"{_SET_FLAG} {text!r}", include_directories)
    return bindings


def _collect_values(bindings: Iterable[Binding]) -> dict[str, Any]:
    """Returns {setting key: value} for the gin assignments `bindings`. The last value wins."""
    return {binding.key: binding.value for binding in bindings}


def _check_settings_exist(bindings: Iterable[Binding], models: Sequence[type]) -> None:
    """Raises `TfreqError` if one of the gin assignments `bindings` names an unknown setting.

    The known settings are those of tfreq's settings classes, its built-in models and the model
    classes `models`. Macro definitions are not checked.
    """
    valid_keys = [
        f"{configurable.__name__}.{name}"
        for configurable in (*SETTINGS_CLASSES, *MODELS, *models)
        for name in get_all_parameters(configurable)
    ]
    for binding in bindings:
        if get_class_name(binding.key) and binding.key not in valid_keys:
            similar_keys = difflib.get_close_matches(binding.key, valid_keys, n=1)
            hint = f" Did you mean {similar_keys[0]}?" if similar_keys else ""
            raise TfreqError(f"{binding.location}: there is no setting {binding.key}.{hint}")


def _check_settings_are_used(bindings: Iterable[Binding], configs: Sequence[Config]) -> None:
    """Raises `TfreqError` if a gin assignment configures a class that none of `configs` uses.

    An example is a setting of another model than the one that is trained.
    """
    used_class_names = {get_class_name(key) for config in configs for key in config.get_values()}
    used_class_names |= {config.model.__name__ for config in configs}
    for binding in bindings:
        class_name = get_class_name(binding.key)
        if class_name and class_name not in used_class_names:
            raise TfreqError(
                f"{binding.location} changes {class_name}, which this run does not use."
            )
