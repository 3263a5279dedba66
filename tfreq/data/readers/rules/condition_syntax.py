"""The tokens of a `--where` or `--target` condition."""

import re

IDENTIFIER_PATTERN = r"""[^\W\d]\w*|"(?:[^"]|"")+"|`[^`]+`"""
NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
STRING_PATTERN = r"'(?:[^']|'')*'"
CONSTANT_PATTERN = rf"{NUMBER_PATTERN}|{STRING_PATTERN}|(?:true|false)\b"
TOKEN_PATTERN = re.compile(
    rf"""\s*(?:
        (?P<connective>(?:and|or|not)\b|[()])
        | (?P<column>{IDENTIFIER_PATTERN}) \s* (?:
            (?P<null>is\s+(?:not\s+)?null\b)
            | (?P<operator><=|>=|<>|!=|==?|<|>|(?:not\s+)?i?like\b)
                \s* (?P<value>{CONSTANT_PATTERN}|{IDENTIFIER_PATTERN})
            | (?P<within>(?:not\s+)?in)
                \s* [(\[] (?P<values>(?:\s*(?:{CONSTANT_PATTERN})\s*,?)+) [)\]]
            | (?P<between>(?:not\s+)?between)
                \s+ (?P<ends>(?:{CONSTANT_PATTERN}) \s+and\s+ (?:{CONSTANT_PATTERN}))
        ))\s*""",
    re.IGNORECASE | re.VERBOSE,
)


def list_condition_columns(condition: str) -> list[str]:
    """Returns the distinct names of the columns that `condition` compares, in order."""
    identifiers = []
    for token in TOKEN_PATTERN.finditer(condition):
        if token["column"]:
            identifiers.append(token["column"])
        if is_column_comparison(token):
            identifiers.append(token["value"])
    return list(dict.fromkeys(map(strip_identifier_quotes, identifiers)))


def list_matched_columns(condition: str) -> list[str]:
    """Returns the columns that `condition` matches to literals with `=`, `!=`, `in` or `like`."""
    return [
        strip_identifier_quotes(token["column"])
        for token in TOKEN_PATTERN.finditer(condition)
        if (token["within"] or token["operator"])
        and not is_ordering_comparison(token)
        and not is_column_comparison(token)
    ]


def is_column_comparison(token: re.Match[str]) -> bool:
    """Returns whether the right side of the comparison `token` is a column, and no literal."""
    return bool(token["value"]) and not re.fullmatch(CONSTANT_PATTERN, token["value"], re.I)


def is_ordering_comparison(token: re.Match[str]) -> bool:
    """Returns whether the operator of the comparison `token` is `<`, `>=`, `between` or similar."""
    return bool(token["between"]) or token["operator"] in ("<", "<=", ">", ">=")


def strip_identifier_quotes(identifier: str) -> str:
    """Returns a column name without the double quotes or backticks around `identifier`."""
    return identifier[1:-1].replace('""', '"') if identifier[0] in '"`' else identifier
