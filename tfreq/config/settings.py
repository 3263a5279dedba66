"""All settings of a run, as typed objects."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfreq.config.gin_syntax import Reference, format_gin_text, get_class_name
from tfreq.config.parameters import build_arguments
from tfreq.data.examples.splitters import DateCut, LeaveOneOut, Splitter, TimeSplit
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.public_datasets import DATASETS, get_default_path, get_preset_setting_names
from tfreq.data.readers.source import Source
from tfreq.errors import TfreqError
from tfreq.models import SequenceModel
from tfreq.models.registry import BUILT_IN_MODELS, find_model
from tfreq.retrieval.ivf_index import DEFAULT_RECALL, check_recall
from tfreq.tasks.registry import TASKS, find_task_class
from tfreq.tasks.task import Task
from tfreq.training.settings import Training
from tfreq.utils.literals import convert_numpy_to_python, is_literal
from tfreq.utils.validation import validate_fields


@dataclasses.dataclass(frozen=True)
class Run:
    """What is trained, and what happens around the training.

    Args:
        model: The name of a model of tfreq in lower case, or `my_package.MyModel`. The model
            decides the task. Over a config with a click model, `sasrec` means `sasrecclick`, and
            likewise for the other encoders.
        init_from: The directory of a finished run, whose weights and ids this run starts from.
        negatives_from: The directory of a finished next-item run. On a log of clicks alone, a
            click model then also trains on that run's candidates as hard negatives.
        negatives_model: The name of that run's model, if it is not part of tfreq.
        refit: Whether the tested model goes on to train on the validation and test rows, so that
            the exported one has seen the newest events.
        report: Whether the run writes `report.html`.
        export: Whether the run writes a SavedModel. Without one, it can still be loaded, evaluated
            and exported later. `--no-export` turns it off.
        recall: The fraction of the top 100 items that the export's search in a large catalog must
            find. With 1, the search is always exact.
    """

    model: str | None = None
    init_from: str | None = None
    negatives_from: str | None = None
    negatives_model: str | None = None
    refit: bool = True
    report: bool = True
    recall: float = DEFAULT_RECALL
    export: bool = True

    def __post_init__(self) -> None:
        validate_fields(self)
        check_recall(self.recall)


SPLITTER_CLASSES = (TimeSplit, LeaveOneOut, DateCut)
# Every configurable class but the models. Their names and their fields' names are the documented
# settings, and so are also the keys of a stored `config.gin`.
SETTINGS_CLASSES = (
    Run,
    Source,
    Data,
    *SPLITTER_CLASSES,
    Training,
    *(task.settings_class for task in TASKS.values()),
)
DATA_PATH_KEYS = ("Source.path", "Source.item_table", "Source.user_table")
# The data may move, and the other settings here change no weight.
_KEYS_OUTSIDE_FINGERPRINT = (
    *DATA_PATH_KEYS,
    "Training.checkpoint_seconds",
    "Run.report",
    "Run.export",
    "Run.recall",
)
_RETRIEVED_NEGATIVES_KEYS = (
    "Run.negatives_from",
    "Run.negatives_model",
    "Click.retrieved_negatives",
)
# Matches `s3:`, `tfds:` and the like, but not a drive letter.
_URL_SCHEME_PATTERN = re.compile(r"\w\w+:")


@dataclasses.dataclass(frozen=True)
class Config:
    """All settings of one run.

    Attributes:
        task: The class of the task, which follows from the model.
        task_settings: An instance of the task's `settings_class`.
        model: The class of the model.
        model_settings: The arguments of the model's constructor, apart from the table sizes.
        explicit_values: The values that the user set, by `Name.setting`. Some may be for other
            models.
    """

    run: Run
    source: Source
    data: Data
    training: Training
    task: type[Task]
    task_settings: Any
    model: type[SequenceModel]
    model_settings: dict[str, Any]
    explicit_values: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def from_values(cls, values: Mapping[str, Any], may_import: bool = True) -> "Config":
        """Builds a validated config from the defaults and the user's values.

        Args:
            values: The values that the user set, by `Name.setting`.
            may_import: Whether a class that is not part of tfreq may be imported.
        """
        explicit_values = convert_numpy_to_python(dict(values))
        _check_values_are_literals(explicit_values)
        values = _make_paths_absolute(explicit_values)
        run = Run(**build_arguments(Run, values))
        if not run.model:
            raise TfreqError("No model was named. Pass --model, or set Run.model in the config.")
        model = find_model(run.model, may_import)
        task = find_task_class(model)
        assert task
        _check_next_item_settings(values, task)
        return cls(
            run=run,
            source=_build_source(values, task),
            data=_build_data_settings(values),
            training=Training(**build_arguments(Training, values)),
            task=task,
            task_settings=task.settings_class(**build_arguments(task.settings_class, values)),
            model=model,
            model_settings=build_arguments(model, values),
            explicit_values=explicit_values,
        )

    def override_settings(self, values: Mapping[str, Any]) -> "Config":
        """Returns a revalidated copy of this config with `values`, by `Name.setting`, applied."""
        return Config.from_values({**self.explicit_values, **resolve_model_name(values, self.task)})

    def reset_settings(self, keys: Sequence[str]) -> "Config":
        """Returns a copy in which the settings `keys` have their defaults."""
        return Config.from_values(
            {key: value for key, value in self.explicit_values.items() if key not in keys}
        )

    def get_values(self) -> dict[str, Any]:
        """Returns every setting that the run uses, defaults included, by `Name.setting`.

        Of the `Source` settings that a named dataset predefines, only those that the user overrode
        are included.
        """
        values = {}
        for settings in (self.run, self.source, self.data, self.training, self.task_settings):
            values.update(_get_field_values(settings))
        for name, value in self.model_settings.items():
            values[f"{self.model.__name__}.{name}"] = value
        if splitter := self.data.split:
            values["Data.split"] = Reference(type(splitter).__name__)
            values.update(_get_field_values(splitter))
        # A stored setting would override the dataset's preset, so those of the preset are omitted.
        del values["Source.stated"], values["Source.keeps_label"]
        for name in get_preset_setting_names(self.source.dataset):
            if name not in self.source.stated:
                del values[f"Source.{name}"]
        return values

    @property
    def text(self) -> str:
        """The gin text that a run stores as `config.gin`."""
        return format_gin_text(self.get_values())

    @property
    def fingerprint(self) -> str:
        """The config as gin text for comparing runs, without settings that cannot change results.

        Data paths are an example of those. It is not a hash.
        """
        return compute_config_fingerprint(self.text)


def compute_config_fingerprint(text: str) -> str:
    """Returns the gin `text` without the lines of settings that cannot change a run's results.

    The result is text, not a hash, and is equal for equivalent configs. It omits the data paths,
    the checkpoint interval, `Run.report` and `Run.export` (optional outputs), `Run.recall` (the
    target recall of approximate search), and the hard negative settings if
    `Run.negatives_from` is None.
    """
    ignored_keys: tuple[str, ...] = _KEYS_OUTSIDE_FINGERPRINT
    if "Run.negatives_from = None" in text:
        ignored_keys += _RETRIEVED_NEGATIVES_KEYS
    return "\n".join(line for line in text.splitlines() if not line.startswith(ignored_keys))


def resolve_model_name(values: Mapping[str, Any], task: type[Task] | None) -> dict[str, Any]:
    """Returns a copy of `values` with `Run.model` set to that model's variant for `task`.

    For example, `sasrec` becomes `sasrecclick` for the click task. The name is unchanged if no
    built-in model is such a variant.
    """
    suffix = task.model_suffix if task else ""
    variant_name = f"{values.get('Run.model')}{suffix}".lower()
    if variant_name in BUILT_IN_MODELS:
        return {**values, "Run.model": variant_name}
    return dict(values)


def _get_field_values(settings: Any) -> dict[str, Any]:
    """Returns the fields of the dataclass instance `settings`, by `Name.setting`."""
    class_name = type(settings).__name__
    return {
        f"{class_name}.{field.name}": getattr(settings, field.name)
        for field in dataclasses.fields(settings)
    }


def _check_values_are_literals(values: Mapping[str, Any]) -> None:
    """Raises `TfreqError` if one of the settings `values` cannot be stored as gin text.

    Each must be a Python literal, or a gin reference to a class, such as `@TimeSplit()`.
    """
    for key, value in values.items():
        if not (is_literal(value) or isinstance(value, Reference)):
            raise TfreqError(
                f"{key} cannot be {value!r}. A run stores its settings as text, so each must "
                "be a finite number, a string, True, False or None, or a list or dict of those."
            )


def _check_next_item_settings(values: Mapping[str, Any], task: type[Task]) -> None:
    """Raises `TfreqError` if `values` has a horizon, which a click `task` cannot use."""
    if (horizon := values.get("NextItem.horizon")) and not task.retrieves:
        raise TfreqError(
            f"--horizon needs a next-item model, but {values['Run.model']} is a click model, "
            f"which predicts the label of one impression. Remove NextItem.horizon = {horizon!r}, "
            "or use the config next_item."
        )


def _make_paths_absolute(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` with absolute local paths, so that a stored config works from anywhere.

    This covers the data files, `Run.init_from` and `Run.negatives_from`. URLs are unchanged. A
    named dataset without `Source.path` gets its default path.
    """
    values = dict(values)
    dataset_name = str(values.get("Source.dataset"))
    if not values.get("Source.path") and dataset_name in DATASETS:
        values["Source.path"] = get_default_path(dataset_name)
    for key in (*DATA_PATH_KEYS, "Run.init_from", "Run.negatives_from"):
        path = values.get(key)
        if isinstance(path, str) and path and not _URL_SCHEME_PATTERN.match(path):
            values[key] = os.path.abspath(os.path.expanduser(path))
    return values


def _build_source(values: Mapping[str, Any], task: type[Task]) -> Source:
    """Builds `Source`, the settings for reading the log, from `values` by `Name.setting`.

    A known dataset, selected by `Source.dataset`, comes with preset settings. The names of those
    that `values` override are recorded in the result's `stated`. `keeps_label` follows from `task`.
    """
    arguments = build_arguments(Source, values)
    preset_names = get_preset_setting_names(arguments["dataset"])
    overridden_names = sorted(name for name in preset_names if f"Source.{name}" in values)
    return Source(**arguments, stated=overridden_names, keeps_label=not task.clicks_only)


def _build_data_settings(values: Mapping[str, Any]) -> Data:
    """Builds the `Data` settings from `values`, with `Data.split` as a splitter instance."""
    splitter = _build_splitter(values)
    return Data(**build_arguments(Data, {**values, "Data.split": splitter}))


def _build_splitter(values: Mapping[str, Any]) -> Splitter | None:
    """Builds the train/validation/test splitter that `values["Data.split"]` names.

    If that value is absent or None, it builds `TimeSplit` or else `LeaveOneOut` if `values` has a
    setting of that class, and otherwise returns None. Raises `TfreqError` if `Data.split` names no
    splitter class.
    """
    reference = values.get("Data.split")
    if not reference:
        class_names = {get_class_name(key) for key in values}
        for default_class in (TimeSplit, LeaveOneOut):
            if default_class.__name__ in class_names:
                return default_class(**build_arguments(default_class, values))
        return None
    for splitter_class in SPLITTER_CLASSES:
        if reference == Reference(splitter_class.__name__):
            return splitter_class(**build_arguments(splitter_class, values))
    choices = ", ".join(
        repr(Reference(splitter_class.__name__)) for splitter_class in SPLITTER_CLASSES
    )
    raise TfreqError(f"Data.split must be one of {choices}, not {reference!r}.")
