"""The structure of the package, as docs/architecture.md describes it."""

import ast
import re

import pytest

from tests.helpers import ROOT
from tfreq.data import inputs
from tfreq.data.features import RESERVED_NAMES
from tfreq.data.readers import cache

# From the top down. A module may import from its own package and from those below.
PACKAGE_ORDER = [
    "tfx_pipeline",
    "tfreq",
    "tfreq.workflows",
    "tfreq.config",
    "tfreq.serving",
    "tfreq.evaluation",
    "tfreq.artifacts",
    "tfreq.training",
    "tfreq.tasks",
    "tfreq.ranking",
    "tfreq.retrieval",
    "tfreq.features",
    "tfreq.tensors",
    "tfreq.metrics",
    "tfreq.data.preprocessing",
    "tfreq.data.examples",
    "tfreq.data.readers",
    "tfreq.data",
    "tfreq.models",
    "tfreq.layers",
    "tfreq.layers.hytifrec",
    "tfreq.layers.fedin",
    "tfreq.layers.common",
    "tfreq.layers.ops",
    "tfreq.utils",
    "tfreq.errors",
]
# This reader's documented path is outside the package that it belongs to.
PACKAGE_OVERRIDES = {"tfreq.data.tfds": "tfreq.data.readers"}
# The modules that may refer to one of the two tasks by name.
TASK_SPECIFIC_MODULES = (
    "tfreq.tasks",
    "tfreq.training.reranker_fitting",
    "tfreq.training.second_stage",
    "tfreq.evaluation.registry",
    "tfreq.evaluation.click_",
    "tfreq.evaluation.next_item_",
    "tfreq.serving.task_serving",
)
# In these, "click" is the name of a column, of an event type or of a funnel's order.
CLICK_EVENT_MODULES = (
    "tfreq.cli",
    "tfreq.serving.funnel",
    "tfreq.workflows.funnel",
    "tfreq.workflows.fit_funnel",
    "tfreq.artifacts.migrations.run_formats",
    "tfreq.data.readers.detection",
    "tfreq.features.count_feature_names",
)
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for package in ("tfreq", "tfx_pipeline")
    for path in sorted((ROOT / package).rglob("*.py"))
}


def get_level(module):
    """Returns the index in `PACKAGE_ORDER` of the innermost package that contains `module`."""
    for prefix, package in PACKAGE_OVERRIDES.items():
        if module.startswith(prefix):
            return PACKAGE_ORDER.index(package)
    packages = [package for package in PACKAGE_ORDER if f"{module}.".startswith(f"{package}.")]
    return PACKAGE_ORDER.index(max(packages, key=len))


def list_imports(module):
    """Lists the absolute names that `module` imports."""
    names = []
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


@pytest.fixture(scope="module")
def imports_by_module():
    return {module: list_imports(module) for module in MODULE_PATHS}


def find_importers(imports_by_module, library):
    """Returns the modules that import the top-level package `library`."""
    return {
        module
        for module, names in imports_by_module.items()
        if any(name.partition(".")[0] == library for name in names)
    }


def test_imports_run_one_way(imports_by_module):
    upward_imports = [
        (module, name)
        for module, names in imports_by_module.items()
        for name in names
        if name.startswith(("tfreq", "tfx_pipeline")) and get_level(name) < get_level(module)
    ]
    assert not upward_imports


def test_only_one_module_imports_gin(imports_by_module):
    assert find_importers(imports_by_module, "gin") == {"tfreq.config.gin_syntax"}


def test_networks_and_layers_do_not_import_tensorflow(imports_by_module):
    importers = find_importers(imports_by_module, "tensorflow")
    assert not [module for module in importers if get_level(module) >= get_level("tfreq.models")]


@pytest.mark.parametrize("task_name", ["ClickTask", "NextItemTask", '"click"', '"next_item"'])
def test_only_task_specific_modules_name_a_task(task_name):
    for module, path in MODULE_PATHS.items():
        if not module.startswith(TASK_SPECIFIC_MODULES + CLICK_EVENT_MODULES):
            code = re.sub(r'(?s)""".*?"""', "", path.read_text())
            assert task_name not in code, module


def test_feature_names_cannot_collide_with_request_inputs():
    request_inputs = [inputs.HISTORY, inputs.CANDIDATES, *inputs.REQUEST_OPTIONS]
    assert {spec.name for spec in request_inputs} <= RESERVED_NAMES


def test_cache_key_covers_the_code_of_all_readers():
    reader_levels = (get_level("tfreq.data.readers"), get_level("tfreq.data"))
    reader_paths = {
        path.resolve()
        for module, path in MODULE_PATHS.items()
        if get_level(module) in reader_levels
    }
    assert reader_paths <= set(cache.READER_CODE_DIRECTORY.resolve().rglob("*.py"))
