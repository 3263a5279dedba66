"""Detects logs in which more than one column may identify the user."""

import re

from tfreq.data.readers.detection.column_names import (
    DEFAULT_COLUMN_NAMES,
    format_column_option,
    normalize_name,
)
from tfreq.data.readers.detection.column_statistics import (
    Head,
    count_changes,
    is_constant_per_key,
    is_variable_within_key,
)
from tfreq.data.readers.detection.row_checks import RowCheck
from tfreq.data.readers.tables import Table
from tfreq.errors import TfreqError

# The ids of a browser, device or visit, which trackers also assign to anonymous users.
ANONYMOUS_ID_PATTERN = re.compile(
    r"(user|ga|full|domain|network)?"
    r"(pseudo|anonymous|anon|guest|visitor|client|cookie|browser|device|distinct|install"
    r"|installation|appinstance|amplitude|tracking|session|visit)(user)?(id|uuid|key|token|hash)"
    r"|(user)?session|visitor|cookie|fingerprint|(domain|network)userid|idfa|idfv|gaid"
)
PERSON_ID_PATTERN = re.compile(
    r"(user|customer|cust|member|account|buyer|shopper|subscriber|person|profile|reviewer)"
    r"(id|uuid|key|no|number)"
)
MAX_MISSING_USER_FRACTION = 0.1
MAX_MISSING_USER_ROW_COUNT = 10
MIN_CHANGE_COUNT = 20


def build_user_checks(user: str, item: str, unused_columns: list[str]) -> list[RowCheck]:
    """Builds validation checks that detect a `user` column which is too often empty.

    There is one check for each of `unused_columns` that is named like a person, device or session
    id, and so may be the better user column. It counts the rows that have this id and an `item`,
    but no `user`. It fails if they exceed both `MAX_MISSING_USER_FRACTION` of all rows and
    `MAX_MISSING_USER_ROW_COUNT`.
    """
    candidates = [name for name in unused_columns if _is_person_id(name) or _is_anonymous_id(name)]
    candidates.sort(key=lambda name: "session" in normalize_name(name))
    return [
        RowCheck(
            columns=(user, item, name),
            build_condition=_build_missing_user_condition,
            message=(
                f"the user column {user} is blank and {name} is filled. The candidates for the "
                f"user column are {', '.join([user, *candidates])}. Pass "
                f"{format_column_option('user', name)} to keep these rows, or "
                f"{format_column_option('user', user)} to drop them."
            ),
            max_fraction=MAX_MISSING_USER_FRACTION,
            max_row_count=MAX_MISSING_USER_ROW_COUNT,
        )
        for name in candidates
    ]


def check_user_column(
    table_name: str, head: Head, user: str, item: str, unused_columns: list[str]
) -> None:
    """Raises `TfreqError` if one of `unused_columns` could be the user id instead of `user`.

    That column must be named like a person's id, and group the rows of `head` (the first rows)
    differently: each of the two columns varies among the rows that share a value of the other, or
    `user` is named `uid` and is unique per row. Nested ids, such as the sessions of a user or the
    users of an account, are not ambiguous, and neither is the id of an item's owner.
    """
    for name in filter(_is_person_id, unused_columns):
        ids = head[user]
        other_ids = head[name]
        if not is_variable_within_key(other_ids, ids, MIN_CHANGE_COUNT):
            continue
        if is_constant_per_key(head[item], other_ids, MIN_CHANGE_COUNT):
            continue
        # `uid` is also a usual name for the unique id of a row.
        is_row_id = normalize_name(user) == "uid" and count_changes(ids, other_ids)[1] == 0
        if is_row_id or is_variable_within_key(ids, other_ids, MIN_CHANGE_COUNT):
            raise TfreqError(
                f"{table_name} has two candidates for the user column, {user} and {name}, and "
                f"they group the rows differently. Pass {format_column_option('user', user)} or "
                f"{format_column_option('user', name)}."
            )


def _is_anonymous_id(column: str) -> bool:
    """Returns whether `column` is named like the id of a browser, device or visit."""
    return bool(ANONYMOUS_ID_PATTERN.fullmatch(normalize_name(column)))


def _is_person_id(column: str) -> bool:
    """Returns whether `column` is named like the id of a person or an account."""
    if _is_anonymous_id(column):
        return False
    name = normalize_name(column)
    return name in DEFAULT_COLUMN_NAMES["user"].split() or bool(PERSON_ID_PATTERN.fullmatch(name))


def _build_missing_user_condition(table: Table, user: str, item: str, candidate: str) -> str:
    """Returns SQL that tests whether a row lacks `user`, but has `candidate` and `item`."""
    has_candidate = f"{table.build_value_sql(candidate)} is not null"
    has_item = f"{table.build_value_sql(item)} is not null"
    return f"if({table.build_value_sql(user)} is null, {has_candidate} and {has_item}, false)"
