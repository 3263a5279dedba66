"""The boundary of the Python API: it checks keywords, and its messages name arguments."""

import contextlib
import contextvars
import functools
import inspect
import os
import typing
from collections.abc import Callable, Iterable, Iterator

from tfreq.errors import TfreqError
from tfreq.utils.flag_names import translate_flags

type MessageFormatter = Callable[[str], str]

# The outermost entry point sets it: a command, or a function of the Python API.
_message_formatter = contextvars.ContextVar[MessageFormatter | None]("formatter", default=None)


def wrap_api_function[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorates a public API function with argument checks and Python-style messages.

    A call that does not fit the signature raises `TfreqError`. Command-line flags in its errors and
    console output, such as `--init-from`, are rewritten as argument names (`init_from`).
    """

    @functools.wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Checks the arguments against the wrapped API function's signature, and calls it.

        Command-line flags in its errors and output are rewritten as Python argument names, unless
        an enclosing API call or command has already chosen the message style.
        """
        _check_arguments(function, args, kwargs)
        if _message_formatter.get():
            return function(*args, **kwargs)

        def format_for_python(message: str) -> str:
            """Rewrites the command-line flags in `message` as Python argument names.

            Text that repeats one of the API call's string or path arguments is left unchanged.
            """
            return translate_flags(message, _iterate_texts([*args, *kwargs.values()]))

        with _use_message_formatter(format_for_python):
            try:
                return function(*args, **kwargs)
            except TfreqError as error:
                error.args = (format_for_python(str(error)),)
                raise

    return call_function


def disable_flag_translation() -> contextlib.AbstractContextManager[None]:
    """Returns a context manager in which messages keep command-line flags such as `--init-from`.

    Python API calls otherwise rewrite them as argument names (`init_from`). Command-line entry
    points run in it.
    """
    return _use_message_formatter(str)


def format_message(message: str) -> str:
    """Returns `message` with its flags as Python argument names, if within a Python API call.

    In a command-line run, or outside any API call, `message` is returned unchanged.
    """
    formatter = _message_formatter.get()
    return formatter(message) if formatter else message


@contextlib.contextmanager
def _use_message_formatter(formatter: MessageFormatter) -> Iterator[None]:
    """Context manager that sets `formatter` as the function that rewrites user-facing messages."""
    token = _message_formatter.set(formatter)
    try:
        yield
    finally:
        _message_formatter.reset(token)


def _iterate_texts(arguments: Iterable[object]) -> Iterator[str]:
    """Yields the strings and paths among `arguments`, as strings."""
    for argument in arguments:
        if isinstance(argument, str | os.PathLike):
            yield os.fspath(argument)


def _check_arguments(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> None:
    """Raises `TfreqError` unless `args` and `kwargs` fit the signature of `function`."""
    signature, keywords = _inspect_signature(function)
    for name in kwargs:
        if keywords is not None and name not in keywords:
            raise TfreqError(
                f"{function.__name__}() has no argument `{name}`. Its arguments are: "
                f"{', '.join(keywords)}."
            )
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TfreqError(f"Invalid call of {function.__name__}(): {error}.") from None


@functools.cache
def _inspect_signature(
    function: Callable[..., object],
) -> tuple[inspect.Signature, list[str] | None]:
    """Returns the signature of `function`, and the keyword argument names that it accepts.

    The names include the keys of `**kwargs: Unpack[...]`. They are None for any other `**kwargs`.
    """
    signature = inspect.signature(function)
    keywords: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            keywords.append(name)
        elif typing.get_origin(parameter.annotation) is typing.Unpack:
            (options_type,) = typing.get_args(parameter.annotation)
            keywords.extend(typing.get_type_hints(options_type))
        else:
            return signature, None
    return signature, [name for name in keywords if name != "self"]
