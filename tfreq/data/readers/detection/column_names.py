"""Detects the role of a column, such as user, item or time, from its name."""

import functools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from tfreq.data.features import Feature
from tfreq.errors import TfreqError

# For each role, the normalized names that are detected, in order of preference.
DEFAULT_COLUMN_NAMES = {
    "user": "userid user uid useid customerid customer visitorid clientid memberid reviewerid "
    "accountid sessionid session",
    "item": "itemid item iid iteid productid product movieid articleid artistid businessid "
    "trackid songid videoid bookid contentid adid sku asin aid",
    "time": "timestamp datetime eventtime eventtimestamp impressiontime unixtime unixreviewtime "
    "createdat time ts date eventdate orderdate invoicedate timestampms timems tsms eventts",
    "label": "label clk click clicked isclick isclicked",
    "weight": "sampleweight",
    # These roles must be set in `Source.columns`.
    "order": "",
    "history": "",
}

# Only static attributes are features by default: another column may describe what followed a click.
ITEM_ATTRIBUTE_NAMES = "category categoryid cat catid cateid cid brand brandid seller sellerid"
ITEM_LIST_ATTRIBUTE_NAMES = "genre genres categories tags"
USER_ATTRIBUTE_NAMES = "age agerange gender occupation"


@functools.lru_cache(maxsize=2**16)
def normalize_name(name: str) -> str:
    """Normalizes a column name: `userId`, `User ID` and `user_id:token` all become `userid`."""
    without_recbole_type = re.sub(r":(token|float)(_seq)?$", "", name.strip().lower())
    return re.sub(r"[\W_]", "", without_recbole_type)


def find_column(columns: Sequence[str], names: Iterable[str]) -> str | None:
    """Returns the one of `columns` that matches the earliest of `names` with a match, or None.

    For each name, an exact match is preferred to one that ignores case, punctuation and RecBole's
    type suffix.
    """
    for name in names:
        if name in columns:
            return name
        for column in columns:
            if normalize_name(column) == normalize_name(name):
                return column
    return None


def find_feature_column(columns: Sequence[str], feature: Feature) -> str | None:
    """Returns the one of `columns` that `feature` is read from, or None if it is absent.

    It must match `feature.column` or, if that is unset, `feature.name`. Case and punctuation may
    differ.
    """
    return find_column(columns, [feature.column or feature.name])


def index_by_normalized_name(columns: Sequence[str]) -> dict[str, str]:
    """Maps each normalized name (lowercase, no punctuation) to the first of `columns` with it.

    This makes many lookups in one table fast.
    """
    return {normalize_name(column): column for column in reversed(columns)}


def format_column_option(role: str, column: str) -> str:
    """Returns the command-line option that assigns `role` to `column`."""
    return f"--column {shlex.quote(f'{role}={column}')}"


def find_role_column(
    columns: Sequence[str], role: str, configured_columns: Mapping[str, str | None]
) -> str | None:
    """Returns the one of `columns` that has `role`, such as "user", "item" or "time", or None.

    If `configured_columns` has the role, only that name is looked up, and an empty one disables the
    role. Otherwise the names in `DEFAULT_COLUMN_NAMES` are tried, such as `user_id`.
    """
    if role not in configured_columns:
        return find_column(columns, DEFAULT_COLUMN_NAMES[role].split())
    name = configured_columns[role]
    return find_column(columns, [name]) if name else None


def find_role_columns(
    columns: Sequence[str],
    configured_columns: Mapping[str, str | None],
    required_roles: Sequence[str],
    table_name: str,
) -> dict[str, str]:
    """Maps each role, such as "user", "item", "time" or "label", to its column among `columns`.

    A name in `configured_columns` overrides `DEFAULT_COLUMN_NAMES`. Roles without a column are left
    out, and a column that is configured for one role is not detected for another.

    Raises:
        TfreqError: If a required or configured column is absent, or if the detected time column is
            named `time` and there is a `date` column too.
    """
    role_columns = {}
    for role in DEFAULT_COLUMN_NAMES:
        column = find_role_column(columns, role, configured_columns)
        configured_name = configured_columns.get(role)
        if column and (role in configured_columns or column not in configured_columns.values()):
            role_columns[role] = column
        elif role in required_roles or configured_name:
            problem = f"no column {configured_name!r}" if configured_name else f"no {role} column"
            raise TfreqError(
                f"{table_name} has {problem}. Its columns are: {', '.join(columns)}. Name the "
                f"right one with --column {role}=NAME. If there is no header, set "
                "Source.column_names."
            )
    time_column = role_columns.get("time", "")
    date_column = find_column(columns, ["date"])
    if "time" not in configured_columns and normalize_name(time_column) == "time" and date_column:
        raise TfreqError(
            f"{table_name} has both a date and a time column. Use --column time=NAME to select the "
            "one with the event's timestamp. If the time column holds only the time of day, pass "
            f"--column time={date_column} --column order={time_column}"
        )
    return role_columns


def detect_attribute_features(columns: Iterable[str]) -> list[Feature]:
    """Returns a feature for each column that is named like a common item or user attribute.

    Examples are `category`, `brand` and `genres` for items, and `age` and `gender` for users.
    """
    features = []
    for column in columns:
        name = normalize_name(column)
        without_recbole_type = column.split(":")[0]
        if name in ITEM_ATTRIBUTE_NAMES.split():
            features.append(Feature.from_column(without_recbole_type, "item"))
        elif name in ITEM_LIST_ATTRIBUTE_NAMES.split():
            features.append(Feature.from_column(without_recbole_type, "item", "multi"))
        elif name in USER_ATTRIBUTE_NAMES.split():
            features.append(Feature.from_column(without_recbole_type, "user"))
    return features
