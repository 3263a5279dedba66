"""What ranking features and candidate generators share: item tables, and lookup by class name."""

import importlib
import os
import sys
from collections.abc import Mapping
from typing import ClassVar

import keras
import numpy as np
import tensorflow as tf

from tfreq.data.examples.schema import Schema
from tfreq.errors import TfreqError
from tfreq.features.item_statistics import ItemStatistics
from tfreq.features.statistics_snapshot import extend_item_rows, replace_oov_indices
from tfreq.features.training_events import TrainingEvents
from tfreq.tensors.constant_tables import create_constant_table

# The environment variable with the comma-separated modules that loading a run may import.
TRUSTED_MODULES_VARIABLE = "TFREQ_TRUSTED_MODULES"

# Arrays with a row for each item index, by name. They are int32 if their values are item indices,
# and float32 otherwise.
type ItemTables = dict[str, np.ndarray]


class RerankerComponent:
    """The base class of ranking features and candidate generators. It takes no arguments.

    Attributes:
        item_index_tables: The names of the tables whose values are item indices.
    """

    item_index_tables: ClassVar[tuple[str, ...]] = ()

    def compute_item_tables(self, events: TrainingEvents) -> Mapping[str, np.ndarray]:
        """Computes the per-item arrays that this ranking feature or candidate generator reads.

        Override it to return arrays `[events.item_count, ...]` by name, for `look_up`. The default
        returns none. They are stored with the run, and computed again whenever the model is
        retrained or its statistics are refreshed from a newer log.
        """
        return {}

    def compute_tables(self, statistics: ItemStatistics) -> ItemTables:
        """Computes the per-item arrays of this component from `statistics`, by name.

        The default calls `compute_item_tables` with the events in memory, which are a sample of the
        users of prepared data. Override this instead to read all of `statistics.iterate_events()`.
        """
        events = TrainingEvents.from_dataset(statistics.dataset, statistics.end_time)
        return dict(self.compute_item_tables(events))

    @property
    def has_item_tables(self) -> bool:
        """Whether the class overrides `compute_item_tables` or `compute_tables`."""
        return (
            type(self).compute_item_tables is not RerankerComponent.compute_item_tables
            or type(self).compute_tables is not RerankerComponent.compute_tables
        )

    def build(self, schema: Schema, item_tables: ItemTables) -> None:
        """Creates a non-trainable lookup table from each stored per-item array in `item_tables`.

        It is called before any graph is traced. Items that the catalog has gained since the arrays
        were computed get the row of the unknown item.
        """
        self._item_count = schema.catalog.size
        self._tables: dict[str, keras.Variable] = {}
        for name, table in item_tables.items():
            self.add_table(name, extend_item_rows(table, self._item_count), table.dtype.name)

    def add_table(self, name: str, values: np.ndarray, dtype: str) -> None:
        """Stores `values`, with a row for each item index, as the non-trainable table `name`.

        Call it only from `build`.
        """
        self._tables[name] = create_constant_table(values, dtype)

    @property
    def variables(self) -> list[keras.Variable]:
        """The variables of this component's per-item lookup tables, which an export must store."""
        return list(self._tables.values())

    def get_table(self, name: str) -> tf.Tensor:
        """Returns the whole per-item lookup table `name` as a tensor `[items, ...]`."""
        return tf.convert_to_tensor(self._tables[name].value)

    def look_up(self, name: str, items: tf.Tensor) -> tf.Tensor:
        """Returns the rows of the per-item lookup table `name` for the item indices `items`.

        An index beyond the catalog gets the row of the unknown item.
        """
        return tf.gather(self._tables[name].value, replace_oov_indices(items, self._item_count))


def compute_checked_tables(component: RerankerComponent, statistics: ItemStatistics) -> ItemTables:
    """Returns the per-item arrays of `component.compute_tables`, validated and cast, by name.

    Those named in `component.item_index_tables` become int32, and the others float32. Raises
    `TfreqError` if an array lacks one row for each item index, has NaN or infinite values, or
    should hold item indices and has other values. `component` is a ranking feature or a candidate
    generator, and `statistics` describes the training events.
    """
    tables = {}
    for name, values in component.compute_tables(statistics).items():
        table = np.asarray(values, "int32" if name in component.item_index_tables else "float32")
        description = f"The table {name!r} of {get_class_name(type(component))}"
        if table.shape[:1] != (statistics.item_count,):
            raise TfreqError(
                f"{description} has the shape {table.shape}, but needs events.item_count="
                f"{statistics.item_count} rows."
            )
        if not np.isfinite(table).all():
            raise TfreqError(f"{description} has NaN or infinite values.")
        if name in component.item_index_tables and not np.isin(table, range(len(table))).all():
            raise TfreqError(f"{description} has values that are not item indices.")
        tables[name] = table
    return tables


def get_class_name(component: str | type) -> str:
    """Returns the name `module.Class` of the class `component`. A string is returned unchanged.

    Settings and stored runs refer to custom classes by that name. Raises `TfreqError` if
    `component` is neither a class nor a string.
    """
    if isinstance(component, str):
        return component
    if not isinstance(component, type):
        raise TfreqError(f"Expected a class or its name, as in my_module.MyClass: {component!r}.")
    return f"{component.__module__}.{component.__qualname__}"


def find_component_class[Component: RerankerComponent](
    name: str, base_class: type[Component], may_import: bool
) -> type[Component]:
    """Returns the subclass of `base_class` that `name`, as in `module.Class`, refers to.

    Raises `TfreqError` if the name is malformed, if its module may not or cannot be imported, or if
    it is no such subclass.

    Args:
        may_import: Whether the module may be imported. Pass False for a name that comes from a run
            directory: the user must then have imported the module, or listed it as trusted.
    """
    module_name, _, class_name = name.rpartition(".")
    if "<locals>" in name:
        raise TfreqError(f"Define {class_name} at the top of a module, so that it can be reloaded.")
    if not module_name:
        raise TfreqError(f"Name the class {name!r} with its module, as in my_module.{name}.")
    if module_name not in sys.modules:
        trusted_modules = os.environ.get(TRUSTED_MODULES_VARIABLE, "").replace(" ", "").split(",")
        if not may_import and module_name not in trusted_modules:
            raise TfreqError(
                f"This run's reranker needs {name}, which is not part of tfreq. Loading a run "
                f"imports no code unless you name it. If you trust that code, import {module_name} "
                f"first, or set {TRUSTED_MODULES_VARIABLE}={module_name}."
            )
        try:
            importlib.import_module(module_name)
        except (ImportError, TypeError) as error:
            raise TfreqError(f"Cannot import {name}: {error}") from None
    component_class = vars(sys.modules[module_name]).get(class_name)
    if component_class is None:
        raise TfreqError(f"The module {module_name} has no class {class_name}.")
    if not isinstance(component_class, type) or not issubclass(component_class, base_class):
        raise TfreqError(f"{name} must be a subclass of {get_class_name(base_class)}.")
    return component_class
