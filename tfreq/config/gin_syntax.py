"""Parses gin text into values, and formats values as gin text.

Only gin's parser is used. Its global registry belongs to the caller, who may use gin too.
"""

import dataclasses
import itertools
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from tfreq.data.readers.tables import translate_read_errors
from tfreq.errors import TfreqError


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@Name()`: an instance of the class `name`, built from that class's settings."""

    name: str

    def __repr__(self) -> str:
        return f"@{self.name}()"


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%NAME`: the value that was last assigned to `NAME`."""

    name: str


class Binding(NamedTuple):
    """One assignment in a config.

    Attributes:
        key: `Name.setting`, or the name of a macro.
        value: The assigned value, which may contain a `Reference` or a `Macro`.
        location: The file and line, or the flag, for error messages.
    """

    key: str
    value: Any
    location: str


class _ParserDelegate(config_parser.ParserDelegate):
    """Makes gin's parser return references and macros unresolved."""

    def configurable_reference(self, name: str, evaluate: bool) -> Reference:
        """Returns an unresolved `Reference` for `@name` or `@name()` in gin text.

        gin's parser calls it. `evaluate`, which tells those two forms apart, is ignored.
        """
        return Reference(name.removeprefix("tfreq."))

    def macro(self, name: str) -> Macro:
        """Returns an unresolved `Macro` for `%name` in gin text. gin's parser calls it."""
        return Macro(name)


def parse_file(
    path: Path, include_directories: Sequence[Path], including_files: Sequence[Path] = ()
) -> Iterator[Binding]:
    """Yields the assignments of the gin file `path` in order, with those of included files.

    An included file is searched in the directory of `path`, and then in `include_directories`. The
    search skips `including_files`, the files that are already being parsed.
    """
    with translate_read_errors(path):
        text = path.read_text(encoding="utf-8-sig")
    return parse_text(
        text,
        origin=str(path),
        include_directories=[path.parent, *include_directories],
        including_files=[*including_files, path.resolve()],
    )


def parse_text(
    text: str,
    origin: str,
    include_directories: Sequence[Path] = (),
    including_files: Sequence[Path] = (),
) -> Iterator[Binding]:
    """Yields the bindings of gin `text` in order, with those of included files.

    An `import` statement is ignored, because no setting needs one.

    Args:
        text: The gin statements.
        origin: The name of the text in error messages.
        include_directories: The directories in which to search for included files.
        including_files: The resolved paths of the files that are being parsed. The search skips
            them, so that a user's `click.gin` can include the shipped file of the same name.
    """
    for statement in _parse_statements(text, origin):
        location = _format_location(text, origin, statement.location.line_num)
        if isinstance(statement, config_parser.IncludeStatement):
            path = _find_include(statement.filename, include_directories, including_files)
            if path is None:
                raise TfreqError(
                    f"{location}: the included file {statement.filename} does not exist."
                )
            yield from parse_file(path, include_directories, including_files)
        elif isinstance(statement, config_parser.BindingStatement):
            yield _create_binding(statement, location)


def _parse_statements(text: str, origin: str) -> list[Any]:
    """Returns gin's statements for `text`, and reports a syntax error as `TfreqError`."""
    try:
        return list(config_parser.ConfigParser(text, _ParserDelegate()))
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        message = getattr(error, "msg", error.args[0])
        cause = message.splitlines()[0].rstrip(".")
        location = _format_location(text, origin, getattr(error, "lineno", None))
        raise TfreqError(
            f"{location}: {cause}. Write a setting as Name.setting = value, with text in quotes."
        ) from None


def _format_location(text: str, origin: str, line_number: int | None) -> str:
    """Returns `origin` for an error message, with `line_number` if `text` has several lines."""
    if line_number and "\n" in text:
        return f"{origin}, line {line_number}"
    return origin


def _find_include(
    file_name: str, directories: Sequence[Path], excluded_files: Sequence[Path]
) -> Path | None:
    """Returns the first file `file_name` in `directories` that is not in `excluded_files`.

    Returns None if there is no such file.
    """
    for directory in directories:
        path = directory / file_name
        if path.is_file() and path.resolve() not in excluded_files:
            return path
    return None


def _create_binding(statement: config_parser.BindingStatement, location: str) -> Binding:
    """Converts a parsed gin assignment to a `Binding` of its key, its value and `location`.

    The key is `Name.setting` without the module path, or a macro's name. Raises `TfreqError` if a
    setting has a gin scope.
    """
    if not statement.arg_name:
        macro_name = "/".join(filter(None, (statement.scope, statement.selector)))
        return Binding(macro_name, statement.value, location)
    if statement.scope:
        raise TfreqError(f"{location}: tfreq has no gin scopes. Remove `{statement.scope}/`.")
    class_name = statement.selector.rpartition(".")[2]
    return Binding(f"{class_name}.{statement.arg_name}", statement.value, location)


def expand_macros(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `Name.setting` entries of `values`, with each gin `%MACRO` replaced.

    The macros' definitions are the entries without a dot in their key, which are left out. Raises
    `TfreqError` if a macro is undefined or refers to itself.
    """

    def expand_value(value: Any, enclosing_macros: tuple[str, ...] = ()) -> Any:
        """Returns `value` with each gin macro in it replaced by its definition, recursively.

        `enclosing_macros` are those that are being expanded. Raises `TfreqError` if a macro is
        among them, which is a cycle, or is undefined.
        """
        if isinstance(value, Macro):
            if value.name not in values or value.name in enclosing_macros:
                raise TfreqError(f"The gin macro %{value.name} has no value.")
            return expand_value(values[value.name], (*enclosing_macros, value.name))
        if isinstance(value, dict):
            return {
                expand_value(key, enclosing_macros): expand_value(element, enclosing_macros)
                for key, element in value.items()
            }
        if type(value) in (list, tuple):
            return type(value)(expand_value(element, enclosing_macros) for element in value)
        return value

    return {key: expand_value(value) for key, value in values.items() if "." in key}


def format_gin_text(values: Mapping[str, Any]) -> str:
    """Formats the settings `values`, by `Name.setting`, as gin text with one line for each.

    Consecutive settings of the same class form a paragraph.
    """
    paragraphs = []
    for _, keys in itertools.groupby(values, key=get_class_name):
        paragraphs.append("".join(f"{key} = {values[key]!r}\n" for key in keys))
    return "\n".join(paragraphs)


def get_class_name(key: str) -> str:
    """Returns `Name` for the key `Name.setting`, and an empty string for the name of a macro."""
    return key.rpartition(".")[0]
