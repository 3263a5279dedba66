"""Time-frequency ranking models: HyTiFRec for the next item, FEDIN for click-through rate."""

import importlib
from typing import TYPE_CHECKING, Any

from tfreq.errors import TfreqError, UnknownValueWarning

if TYPE_CHECKING:
    from tfreq.workflows.fit import fit
    from tfreq.workflows.funnel import Funnel
    from tfreq.workflows.model import Model, load

__all__ = ["Funnel", "Model", "TfreqError", "UnknownValueWarning", "fit", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `--help` and `layers` need no TensorFlow."""
    if name in ("layers", "models", "workflows"):
        return importlib.import_module(f"tfreq.{name}")
    if name in __all__:
        return getattr(importlib.import_module("tfreq.workflows"), name)
    raise AttributeError(f"module 'tfreq' has no attribute {name!r}")
