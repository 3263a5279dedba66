"""The examples in docstrings and in the manual run, and the generated references are current."""

import doctest
import importlib
import re
import runpy
import shlex
import sys
import types

import numpy as np
import pytest

from tests.helpers import (
    ROOT,
    TINY_MODELS,
    build_tiny_bindings,
    disable_xla,
    generate_feature_log,
    limit_signatures,
    read_metrics,
    write_csv,
)
from tests.tasks.shop_logs import generate_shop_log
from tfreq import config, layers, models

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The tutorial has its own test. tests/ranking/test_own_components.py covers extending.md.
SEPARATELY_TESTED_PAGES = ("tutorial.md", "extending.md")
PUBLIC_CLASSES = [*(getattr(layers, name) for name in layers.__all__), *models.MODELS]
# For each config, a model that compiles faster than its default one.
FAST_MODELS = {"next_item": "sasrec", "click": "sumpooling"}


def extract_code_blocks(page, language_pattern):
    """Returns the language and the code of each fenced block whose language matches the regex."""
    return re.findall(rf"```({language_pattern})\n(.*?)```", page.read_text(), re.DOTALL)


def list_pages_with(language, excluded_names=()):
    """Returns a pytest parameter for each page that has a code block in `language`."""
    return [
        pytest.param(page, id=page.name)
        for page in PAGES
        if page.name not in excluded_names and extract_code_blocks(page, language)
    ]


def parse_commands(script):
    """Yields the module and the arguments of each tfreq command in a shell `script`."""
    for line in script.replace("\\\n", "").splitlines():
        if match := re.search(r"python -m (tfreq\.\w+|tfx_pipeline\.run) (.*)", line):
            yield importlib.import_module(match[1]), shlex.split(match[2], comments=True)


def list_heading_anchors(page):
    """Returns the anchors that GitHub gives to the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def build_speedup_bindings(page, config_name):
    """Returns bindings that turn off slow-to-compile parts, unless the examples are about them."""
    code = "".join(block for _, block in extract_code_blocks(page, "python"))
    bindings = []
    if config_name == "next_item" and page.name not in ("next-item.md", "targets.md"):
        bindings.append("NextItem.memory = False")
    if config_name == "next_item" and "times=" not in code:
        bindings.append("NextItem.times = False")
    if config_name == "click" and "Click.counters" not in code:
        bindings.append("Click.counters = 'none'")
    return bindings


@pytest.fixture
def script_globals(tmp_path, monkeypatch):
    """The globals of a new importable module, with an empty directory as the current one."""
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("script")
    monkeypatch.setitem(sys.modules, "script", script)
    return vars(script)


@pytest.mark.parametrize("public_class", PUBLIC_CLASSES)
def test_docstring_examples_pass(public_class):
    module = importlib.import_module(public_class.__module__)
    result = doctest.testmod(module, extraglobs={"np": np})
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("page", list_pages_with("gin"))
def test_gin_examples_change_the_config(page):
    for _, example in extract_code_blocks(page, "gin"):
        assert config.read_config("click", [example]) != config.read_config("click")


@pytest.mark.parametrize("page", list_pages_with("sh"))
def test_commands_have_valid_options(page):
    for _, script in extract_code_blocks(page, "sh"):
        for module, arguments in parse_commands(script):
            options = module.create_parser().parse_args(arguments)
            if not hasattr(options, "config"):
                continue
            is_bundled_config = "/" not in options.config.removeprefix("configs/")
            if is_bundled_config:
                assert config.read_config(options.config)


@pytest.mark.slow
@pytest.mark.usefixtures("no_export")
@pytest.mark.parametrize("page", list_pages_with("python", SEPARATELY_TESTED_PAGES))
def test_python_examples_run_in_order_with_tiny_models(page, script_globals, monkeypatch):
    click_log, _ = generate_feature_log(labelled=False)
    impression_log, _ = generate_feature_log(labelled=True)
    write_csv(click_log, "clicks.csv")
    write_csv(generate_shop_log(user_count=30), "events.csv")
    write_csv(impression_log, "impressions.csv")
    read_config = config.read_config

    def read_tiny_config(name, bindings, values, columns, other_models):
        model = values["Run.model"] or FAST_MODELS[name]
        bindings = [*bindings, *build_speedup_bindings(page, name)]
        for built_in_model in {model, *other_models} & TINY_MODELS.keys():
            _, *size_bindings = build_tiny_bindings(built_in_model, epochs=1)
            bindings += size_bindings
        return read_config(name, bindings, values | {"Run.model": model}, columns, other_models)

    monkeypatch.setattr(config, "read_config", read_tiny_config)
    with disable_xla():
        for _, example in extract_code_blocks(page, "python"):
            exec(example, script_globals)
    assert script_globals.keys() & {"metrics", "model"}


@pytest.mark.slow
def test_tutorial_runs_unchanged_and_beats_popularity(script_globals, command):
    with limit_signatures("serving_default"):
        for language, block in extract_code_blocks(ROOT / "docs/tutorial.md", "python|sh"):
            if language == "python":
                exec(block, script_globals)
            else:
                for module, arguments in parse_commands(block):
                    command(module, *arguments)
    metrics = read_metrics("runs/shop")
    assert metrics["test"]["HR@10"] > 5 * metrics["popularity"]["HR@10"]
    assert {"p12", "p13"} <= set(script_globals["served"][0])


def test_generated_references_are_current():
    build_pages = runpy.run_path(ROOT / "scripts/reference.py")["build_pages"]
    for name, expected_text in build_pages().items():
        text = (ROOT / "docs" / name).read_text(encoding="utf-8")
        assert text == expected_text, f"docs/{name} is out of date. Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert anchor in list_heading_anchors(path)
