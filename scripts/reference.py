"""Writes docs/settings.md and docs/api.md from the code. `make docs` runs it."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path

import tfreq
from tfreq import layers, workflows
from tfreq.config.parameters import get_declared_parameters
from tfreq.config.settings import SETTINGS_CLASSES
from tfreq.data.features import Feature
from tfreq.data.readers.source import Source
from tfreq.models import MODELS, ClickModel, NextItemModel

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
GENERATED_NOTICE = "<!-- `make docs` writes this page from the docstrings. Edit those instead. -->"
SETTINGS_INTRODUCTION = """# Settings

Set these in a gin file, with `--set 'Name.setting = value'`, or with `bindings=[...]` in Python.
[Training](training.md#changing-settings) shows how. The defaults here are those of the classes, and
the shipped configs [change some of them](training.md#the-defaults). Each entry of `Source.features`
is a dictionary with the keys of [Feature](#feature). A value of the wrong type or out of range is
rejected before the log is read."""
API_INTRODUCTION = """# API reference

[Using tfreq from Python](python.md) and [Layers and models](models.md) have examples. The arguments
of the models are listed with the [settings](settings.md).

The functions and methods of `tfreq` and `tfreq.workflows` report an invalid log, setting, run or
request as a `tfreq.TfreqError`, which is a `ValueError`. Layers and models are Keras classes: built
or called directly, they can raise a plain `ValueError` or the errors of Keras. So can the code of a
model of your own."""
MODEL_METHODS = (
    "recommend",
    "rank",
    "rank_labels",
    "user_vectors",
    "item_vectors",
    "similar_items",
    "items",
    "evaluate",
    "predict",
    "export",
    "reranked_by",
)
FUNNEL_METHODS = ("recommend", "evaluate", "export")
WORKFLOW_FUNCTIONS = ("prepare", "compare", "tune", "analyse")
HOOKS_BY_BASE_CLASS = {
    NextItemModel: ("summarise",),
    ClickModel: ("summarise", "interest", "interest_width"),
}
LINE_WIDTH = 100


def parse_docstring(documented: object) -> dict[str, str]:
    """Returns the sections of a docstring by heading. The leading text has the key ""."""
    docstring = inspect.cleandoc(documented.__doc__ or "")
    summary, *parts = re.split(r"(?m)^([A-Z][\w ]+):\n", docstring)
    sections = {"": summary.strip()}
    for heading, body in zip(parts[::2], parts[1::2], strict=True):
        sections[heading] = textwrap.dedent(body)
    return sections


def parse_descriptions(documented: object, heading: str = "Args") -> dict[str, str]:
    """Returns the `names: description` entries under `heading`, each on one line."""
    section = parse_docstring(documented).get(heading, "")
    entries = re.findall(r"(?m)^([\w, ]+): (.*(?:\n +.*)*)", section)
    return {names: " ".join(description.split()) for names, description in entries}


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Formats a Markdown table."""
    lines = []
    for row in [header, ["---"] * len(header), *rows]:
        escaped_values = [value.replace("|", "\\|") for value in row]
        lines.append(f"| {' | '.join(escaped_values)} |")
    return "\n".join(lines)


def format_settings_section(configurable: type) -> str:
    """Formats the summary of a settings or model class, and the table of its settings."""
    descriptions = {}
    for base in reversed(configurable.__mro__):
        for names, description in parse_descriptions(base).items():
            descriptions.update(dict.fromkeys(names.split(", "), description))
    rows = []
    for name, parameter in get_declared_parameters(configurable).items():
        default = "" if parameter.default is parameter.empty else f"`{parameter.default!r}`"
        rows.append([f"`{name}`", default, descriptions[name]])
    summary = parse_docstring(configurable)[""]
    if configurable in MODELS:
        summary = summary.partition("\n\n")[0]
    table = format_table(["Setting", "Default", "Meaning"], rows)
    return f"## {configurable.__name__}\n\n{summary}\n\n{table}"


def format_signature(name: str, function: Callable[..., object]) -> str:
    """Formats the signature of a function or a constructor as a code block, without types."""
    signature = inspect.signature(function.__init__ if isinstance(function, type) else function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    call = f"{name}{inspect.Signature(parameters)}"
    return f"```text\n{textwrap.fill(call, LINE_WIDTH, subsequent_indent='    ')}\n```"


def format_api_section(
    heading_level: int, name: str, documented: object, include_signature: bool = True
) -> str:
    """Formats the reference entry of one class, function or property."""
    paragraphs = [f"{'#' * heading_level} {name}"]
    if include_signature and callable(documented):
        paragraphs.append(format_signature(name, documented))
    sections = parse_docstring(documented)
    paragraphs.append(sections[""])
    for heading, column_name in (("Args", "Argument"), ("Attributes", "Attribute")):
        descriptions = parse_descriptions(documented, heading)
        if descriptions:
            rows = [[f"`{names}`", description] for names, description in descriptions.items()]
            paragraphs.append(format_table([column_name, "Meaning"], rows))
    for heading in ("Returns", "Raises"):
        if heading in sections:
            paragraphs.append(f"**{heading}:** {' '.join(sections[heading].split())}")
    return "\n\n".join(paragraphs)


def format_member_sections(documented_class: type, member_names: Iterable[str]) -> list[str]:
    """Formats the reference entries of a class's methods and properties."""
    return [
        format_api_section(
            3, f"{documented_class.__name__}.{name}", getattr(documented_class, name)
        )
        for name in member_names
    ]


def build_settings_sections() -> list[str]:
    """Returns the sections of docs/settings.md."""
    configurables = [*SETTINGS_CLASSES, *MODELS]
    configurables.insert(configurables.index(Source) + 1, Feature)
    return [SETTINGS_INTRODUCTION, *map(format_settings_section, configurables)]


def build_api_sections() -> list[str]:
    """Returns the sections of docs/api.md."""
    sections = [
        API_INTRODUCTION,
        format_api_section(2, "tfreq.fit", tfreq.fit),
        format_api_section(2, "tfreq.load", tfreq.load),
        format_api_section(2, "tfreq.Model", tfreq.Model, include_signature=False),
        *format_member_sections(tfreq.Model, MODEL_METHODS),
        format_api_section(2, "tfreq.Funnel", tfreq.Funnel, include_signature=False),
        *format_member_sections(tfreq.Funnel, FUNNEL_METHODS),
    ]
    for name in WORKFLOW_FUNCTIONS:
        sections.append(format_api_section(2, f"tfreq.workflows.{name}", getattr(workflows, name)))
    for base, hook_names in HOOKS_BY_BASE_CLASS.items():
        sections.append(format_api_section(2, f"tfreq.models.{base.__name__}", base))
        sections += format_member_sections(base, hook_names)
    for name in layers.__all__:
        sections.append(format_api_section(2, f"tfreq.layers.{name}", getattr(layers, name)))
    return sections


def build_pages() -> dict[str, str]:
    """Returns the text of each generated page, by file name."""
    sections_by_page = {"settings.md": build_settings_sections(), "api.md": build_api_sections()}
    return {
        file_name: "\n\n".join([GENERATED_NOTICE, *sections]) + "\n"
        for file_name, sections in sections_by_page.items()
    }


if __name__ == "__main__":
    for file_name, text in build_pages().items():
        (DOCS_DIRECTORY / file_name).write_text(text, encoding="utf-8")
