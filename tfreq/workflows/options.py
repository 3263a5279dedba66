"""The arguments that several workflows share, and the config that they make."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from tfreq import config as configs
from tfreq.config import Config
from tfreq.data.readers.loading import FRAME_PATH
from tfreq.models.registry import ModelReference, get_model_name
from tfreq.workflows.prepared_settings import apply_prepared_settings

type Path = str | os.PathLike[str]
# A path, or a pandas, Polars or Arrow table.
type Table = Any


class ReadingOptions(TypedDict, total=False):
    """The keyword arguments that change how a log is read, as `fit` describes them."""

    columns: Mapping[str, str | None] | None
    where: str | None
    bindings: Sequence[str]


class TargetOptions(ReadingOptions, total=False):
    """The keyword arguments that change what is predicted, as `fit` describes them."""

    target: str | None
    value: str | None
    horizon: str | None


class TrainingOptions(TargetOptions, total=False):
    """The keyword arguments that change what is trained, as `fit` describes them."""

    model: ModelReference | None
    epochs: int | None
    seed: int | None


def get_path(data: Table) -> str | None:
    """Returns `data` as a path string, or None if it is a table or None."""
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


def get_frame(data: Table) -> Table:
    """Returns `data` if it is a table, or None if it is a path."""
    return data if get_path(data) is None else None


def get_source_path(data: Table) -> str | None:
    """Returns the path `data` as the value of the setting `Source.path`, or None for None.

    A data frame gives the placeholder `FRAME_PATH`, so that no config keeps the path of a log that
    was not read.
    """
    return get_path(data) if get_frame(data) is None else FRAME_PATH


def build_config(
    data: Table,
    config: Path,
    values: Mapping[str, Any] | None = None,
    other_models: Sequence[str] = (),
    *,
    columns: Mapping[str, str | None] | None = None,
    where: str | None = None,
    target: str | None = None,
    value: str | None = None,
    horizon: str | None = None,
    bindings: Sequence[str] = (),
    model: ModelReference | None = None,
    epochs: int | None = None,
    seed: int | None = None,
) -> Config:
    """Reads the gin file `config`, and applies the arguments of a workflow to it.

    Args:
        data: The log, as a path or a table.
        config: A gin file, or the name of a shipped one.
        values: Settings by `Name.setting`. None leaves a setting as it is.
        other_models: Models whose settings the config may have, beside those of `Run.model`.
        columns, where, target, value, horizon, bindings, model, epochs, seed: As `tfreq.fit`
            takes them.
    """
    overrides = {
        "Source.path": get_source_path(data),
        "Source.where": where,
        "Source.target": target,
        "Source.value": value,
        "NextItem.horizon": horizon,
        "Run.model": get_model_name(model) if model else None,
        "Training.epochs": epochs,
        "Training.seed": seed,
        **(values or {}),
    }
    parsed = configs.read_config(os.fspath(config), bindings, overrides, columns, other_models)
    return apply_prepared_settings(parsed)
