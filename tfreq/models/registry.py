"""Model lookup by name: `fedin` for a built-in model, and `my_package.MyModel` for a custom one."""

import importlib
import sys

from tfreq.errors import TfreqError
from tfreq.models import MODELS, ClickModel, NextItemModel, SequenceModel

BUILT_IN_MODELS = {model_class.__name__.lower(): model_class for model_class in MODELS}

# A model's name or its class.
type ModelReference = str | type[SequenceModel]


def get_model_name(model: ModelReference) -> str:
    """Returns the name that identifies `model`. A string is returned unchanged.

    A built-in class has its lowercase class name, and any other class `module.ClassName`. Raises a
    `TfreqError` if `model` is neither a string nor a class.
    """
    if isinstance(model, str):
        return model
    if not isinstance(model, type):
        raise TfreqError(f"`model` must be a model's name or its class. Received: {model=}")
    if model in MODELS:
        return model.__name__.lower()
    return f"{model.__module__}.{model.__qualname__}"


def find_model(model: ModelReference, may_import: bool = True) -> type[SequenceModel]:
    """Returns the model class that `model` names.

    Args:
        model: A built-in name in any case, a class name with its module, or a class.
        may_import: Whether the module of a custom model may be imported. It must be False for a
            name that comes from a run directory, and not from the user.

    Raises:
        TfreqError: If there is no such model, if its import is forbidden or fails, or if the class
            is not a module-level subclass of `NextItemModel` or `ClickModel`.
    """
    name = get_model_name(model)
    module_name, _, class_name = name.rpartition(".")
    if module_name:
        return _find_custom_model(module_name, class_name, may_import)
    if name.lower() not in BUILT_IN_MODELS:
        raise TfreqError(
            f"The model {name!r} is none of: {', '.join(BUILT_IN_MODELS)}. A model of your own is "
            "named with its module, as in my_package.MyModel."
        )
    return BUILT_IN_MODELS[name.lower()]


def _find_custom_model(module_name: str, class_name: str, may_import: bool) -> type[SequenceModel]:
    """Returns the user-defined model class `class_name` of the module `module_name`.

    A module that is not loaded yet is imported only if `may_import` is True. Raises a `TfreqError`
    if the import raises an `ImportError` or a `TypeError`, or if the class is missing, is local to
    a function, or is not a subclass of `NextItemModel` or `ClickModel`.
    """
    name = f"{module_name}.{class_name}"
    if "<locals>" in name:
        raise TfreqError(f"Define {class_name} at the top of a module, so that it can be reloaded.")
    if may_import and module_name not in sys.modules:
        try:
            importlib.import_module(module_name)
        except (ImportError, TypeError) as error:
            raise TfreqError(f"Cannot import the model {name}: {error}") from None

    model_class = None
    if module_name in sys.modules:
        # `getattr` could run the module's `__getattr__`, which may import other modules.
        model_class = vars(sys.modules[module_name]).get(class_name)
    if model_class is None and not may_import:
        raise TfreqError(
            f"This run has the model {name}, which is not part of tfreq. Loading a run imports no "
            f"code unless you name it. If you trust that code, pass --model {name}."
        )
    if model_class is None:
        raise TfreqError(f"The module {module_name} has no model {class_name}.")
    if not isinstance(model_class, type) or not issubclass(model_class, NextItemModel | ClickModel):
        raise TfreqError(f"{name} must be a subclass of tfreq.models.NextItemModel or ClickModel.")
    return model_class
