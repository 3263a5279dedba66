"""Translates the command-line flags in a message to the arguments of the Python API.

Messages are written once, with flags. Text that comes from the user is never translated.
"""

import json
import re
import shlex
from collections.abc import Iterable

# Each of these flags has an argument of the same name, with underscores for hyphens.
PLAIN_FLAGS = (
    "ablations",
    "candidates",
    "config",
    "data",
    "epochs",
    "format",
    "horizon",
    "init-from",
    "items",
    "k",
    "model",
    "models",
    "negatives-from",
    "now",
    "num-candidates",
    "out",
    "partitions",
    "recall",
    "rerank-data",
    "run",
    "seed",
    "seeds",
    "signature",
    "space",
    "spark",
    "sweep",
    "target",
    "trials",
    "value",
    "where",
    "withdraw-unlisted",
)
ARGUMENT_BY_FLAG = {flag: flag.replace("-", "_") for flag in PLAIN_FLAGS} | {
    "column": "columns",
    "set": "bindings",
    "refit": "refit=True",
    "no-refit": "refit=False",
    "export": "export=True",
    "no-export": "export=False",
    "rerank-order": "order",
    "rerank": "ranker",
    "rerank-model": "model",
}

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_FLAG_END = r"(?=[.,:;)`]*(?:\s|$))"
# An unquoted column name may have spaces, so it ends where the sentence continues.
_COLUMN_END = r"(?=[.,;:)`](?:\s|$)|\s+--|\n|$| (?:to|with|or|and|if|so|as|for|instead|says)\b)"
_COLUMN_VALUE = rf"(?:{_QUOTED}|\w+=(?:{_QUOTED}|NAME\b|(?!\S)|\S.*?{_COLUMN_END}))"
_TOKEN = re.compile(
    rf"""(?P<verbatim>
        (?<!\w){_QUOTED}(?!\w)                    # a quoted value
        | python\ -m\ .*                          # a command to paste into a shell
        | (?<=[,:]\ )--[\w-]+(?=[,.)]|$)          # an entry of a list of column names
    )
    | (?<![^\s(`])(?:
        (?P<columns>--column\ (?-x:{_COLUMN_VALUE})(?:\ --column\ (?-x:{_COLUMN_VALUE}))*)
        | --set\ (?P<binding>{_QUOTED})
        | --(?P<condition_flag>where|target)\ (?P<condition>{_QUOTED})
        | --model\ (?P<model>\w+(?:\.\w+)+)
        | --(?P<flag>{"|".join(ARGUMENT_BY_FLAG)}){_FLAG_END}
    )""",
    re.VERBOSE | re.MULTILINE,
)


def translate_flags(message: str, user_texts: Iterable[str] = ()) -> str:
    """Rewrites the command-line flags in `message` as the equivalent Python API arguments.

    For example, `--init-from` becomes `init_from`. Quoted values, shell commands and occurrences of
    `user_texts` are left unchanged.

    Args:
        message: An error message or a line of output.
        user_texts: Values that `message` may contain without quotes, such as paths.
    """
    if "--" not in message:
        return message
    user_spans = [
        match.span()
        for text in user_texts
        if "--" in text and text.removeprefix("--") not in ARGUMENT_BY_FLAG
        for match in re.finditer(re.escape(text), message)
    ]

    def translate_token(token: re.Match[str]) -> str:
        """Returns the Python argument that replaces one command-line flag matched in the message.

        A match that is quoted, a shell command or user-supplied text is returned unchanged.
        """
        is_user_text = any(start <= token.start() < end for start, end in user_spans)
        if is_user_text or token["verbatim"]:
            return token[0]
        is_in_backticks = message.endswith("`", 0, token.start())
        if token["flag"] and not is_in_backticks:
            return f"`{ARGUMENT_BY_FLAG[token['flag']]}`"
        return _format_flag_as_argument(token)

    return _TOKEN.sub(translate_token, message)


def _format_flag_as_argument(token: re.Match[str]) -> str:
    """Returns Python API syntax for the command-line flag and value in the regex match `token`.

    For example, `--where 'a > 0'` gives `where='a > 0'`, and `--column user=id` gives
    `columns={"user": "id"}`.
    """
    if token["flag"]:
        return ARGUMENT_BY_FLAG[token["flag"]]
    if token["binding"]:
        return f"bindings=[{token['binding']}]"
    if token["condition"]:
        return f"{token['condition_flag']}={token['condition']}"
    if token["model"]:
        return f'model="{token["model"]}"'
    values = re.findall(rf"--column ({_COLUMN_VALUE})", token["columns"])
    return f"columns={{{', '.join(map(_format_column_entry, values))}}}"


def _format_column_entry(value: str) -> str:
    """Converts the `--column` value `ROLE=NAME` to the dict entry `"ROLE": "NAME"`, as text.

    An empty name gives `"ROLE": None`.
    """
    if re.fullmatch(rf"(\w+=)?{_QUOTED}", value) and "\\" not in value:
        value = shlex.split(value)[0]
    role, _, name = value.partition("=")
    return f'"{role}": {json.dumps(name, ensure_ascii=False) if name else None}'
